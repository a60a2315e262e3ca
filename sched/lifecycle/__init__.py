"""What happens to jobs, steps and nodes over time. Verdicts come from policy/, and RPCs from handlers/.

The modules on the way of a job, in reading order:

    job_transitions    A job's phases, the table of legal transitions, and every cause of a requeue.
    advance            Does what each changed job's phase calls for.
    eligibility        Queues a pending job, or gives the reason why it must wait.
    step_creation      Fits a new step into its job, or keeps it pending.
    step_transitions   A step's launch, its phases, and the commands to its nodes.
    step_results       What follows from a node's report that a step has ended.
    notifications      Mail, the warning signal, and replies to the commands that wait.
    arrays             Splitting tasks off, finding them, summing them up, and the task limit.
    dependency_rules   What each type of dependency means.
    dependencies       Keeps every pending job's dependencies up to date.
    aftercorr          The dependency of each task on its counterpart in another array.
"""
