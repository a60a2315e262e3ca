"""From job options, #SBATCH lines and an explicit context to the records that the controller is sent.

sbatch, salloc, srun and the Python API share this library. It never reads this process's environment or identity, and
prints nothing: all that comes from a SubmitContext. Problems are raised as Failure.

    context               what a submission takes from whoever submits it
    job_options           the table of options; adding one takes a row there and a field of a record
    parsers               the parsers of the options' values
    task_options          those of --mpi, --mem-bind and the options of a broadcast
    value_errors          the words and the exit status with which a value is refused
    program_paths         where a script or a command is looked for
    components            the components of a heterogeneous job, and the options that pass from one to the next
    job_spec              from the options' values to a ResourceRequest and a JobSpec
    batch                 a whole batch job: its script, its options from three sources, and its payload
    snapshot              --snapshot: takes it, and turns the job's paths to the copy
    script                a batch script and its #SBATCH lines
    foreign_directives    #PBS and #BSUB lines
    lookalikes            advice on typographic characters that were pasted into options
    job_environment       the variables that a job takes from its submitter
    exports               the rule by which a rerun makes that environment again
    container             the container options, and the Container that they make
    retry                 --retry and its siblings
    notify                --notify: checks its URLs, and keeps them from other users
    resubmission          the spec and the payload of a rerun
    target_cluster        the checks on the cluster that is to take the job
"""
