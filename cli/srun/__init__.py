"""srun: runs a step, in the job that it is inside or in a job of its own.

The controller places the step and has it launched. Each node's supervisor then connects straight to srun, and the
tasks' streams, signals and exits pass over those connections.

    main                 the options, and the choice of job
    het_groups           where the components of a heterogeneous step run
    launch               one step, from its request to its exit status
    step_records         from the options to the StepSpec, the Program and the environment
    step_subscription    asking the controller for the step, and following it
    running_step         output, input, signals and the ends of the tasks
    task_states          which tasks still run
    asynchronous         --async, which hands the step over and returns
    supervisors          the connections to the step's supervisors
    streams              srun's own standard streams, files and terminal
    multiprog            the file of --multi-prog
    bcast                --bcast
    x11                  --x11
    mpi                  whether a step gets PMI or PMIx
    pmi                  the PMI server
    pmix                 joins the nodes' PMIx servers into one job
"""
