"""What happens to jobs, steps and nodes over time. Verdicts come from policy/, and RPCs from handlers/.

The modules on the way of a job, in reading order:

    job_transitions    A job's phases, the table of legal transitions, and every cause of a requeue.
    resize             Shrinks a running job: its nodes leave it, and are given back.
    advance            Does what each changed job's phase calls for.
    eligibility        Queues a pending job, or gives the reason why it must wait.
    lookup             Finds the records that a user names.
    step_creation      Starts a new step, or keeps it pending.
    step_placement     Fits a step into its job.
    step_retries       Tries the pending steps again.
    step_ports         The ports that steps reserve under MpiParams=ports.
    async_steps        The steps of srun --async, which have no srun.
    step_transitions   A step's launch, its phases, and the commands to its nodes.
    step_results       What follows from a node's report that a step has ended.
    notifications      Mail, --notify, the warning signal, and replies to the commands that wait.
    arrays             Splitting tasks off, finding them, summing them up, and the task limit.
    dependency_rules   What each type of dependency means.
    dependencies       Keeps every pending job's dependencies up to date.
    aftercorr          The dependency of each task on its counterpart in another array.

Nodes:

    node_transitions   A node's states, and the table of legal transitions.
    node_reports       What follows from a node's registration and its other reports.
    node_failures      What happens when a node stops responding, reboots or has other devices.
    node_power         How jobs, administrators and registrations bear on a node's power.
    node_gpu_use       What a node reports of the processes on its GPUs.

The hooks of the policies:

    association_updates    Keeps each job's association and QOS in step with sacctmgr's changes.
    usage_accounting       Charges running jobs to their associations and QOSs.
    priority_updates       Keeps the priorities of jobs up to date.
    limit_enforcement      Enforces the limits of associations and QOSs.
    reservation_schedule   What happens as reservations begin, recur and end.

Changes to the whole cluster:

    reconfigure             Changes to the configuration and to the set of nodes.
    reconfigure_conflicts   What a new configuration would take from running jobs.
    restartable             Sliced work that must start again after such a change.
    clock                   Moves the recorded times when the system's clock is set.
"""
