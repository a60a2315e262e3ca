"""slurmstepd: the supervisor of one step on one node. Its imports set the job rate, so it imports little.

In the order of a launch:

    slurmstepd      The program. It keeps supervisors forked ahead, and gives each launch to one.
    supervisor      Takes slurmd's commands, and runs the step from its start to its result.
    local_step      Works out the step's tasks on this node, and the command and environment of each.
    binding         Chooses each task's GPUs and CPUs.
    memory_policy   Binds a task's memory, for --mem-bind.
    tasks           Starts the tasks and reaps them.
    task_children   Keeps a task from ending before its processes have, for --wait-for-children.
    stdio/          Connects their streams to files, to a terminal or to srun.
    pmix/           The node's PMIx server, for --mpi=pmix.
    x11             The tasks' display, for --x11.
    snapshot        Runs a batch script in the frozen copy of `sbatch --snapshot`.
    runtimes/       Where the tasks run: a runtime prepares for them, wraps each, and cleans up.
    service         Starts a program of ours beside the tasks: a shim or a PMIx server.
    exec            An ExecSpec holds all that one process needs, and `spawn` forks and executes it.
    accounting      Measures what the tasks use, and enforces OverMemoryKill.

Beneath those:

    node_names      Makes a virtual cluster's node names resolve in its jobs.
    containment/    Cgroups, and the ways to put a device out of reach.
    process_tree    Finds, signals and measures processes, through /proc.
    context         What slurmd tells its supervisors, and the files that they share.
    linux           The system calls that Python lacks.
"""
