"""What became of a job, in plain terms: the library behind `batchyard why`, `logs`, `top`, mail and the Python API.

Nothing here prints. Files are read with the rights of the calling process.

In reading order:
    job_arguments      From what a user typed (an id, a job's name, or nothing) to jobs.
    why                The entry point: a Report on any job, array or step.
    report             The Report, and its plain text.
    history            The latest run of a job, or of each task.
    ended_job          The report on one job or step that has ended.
    arrays             The report on an array's ended tasks.
    dead_dependencies  From a dependency that cannot be met to the jobs that failed.
    job_facts          The lines about a job's snapshot, retries and history.
    end_causes         What a state and an exit mean.
    failures           Groups failed tasks by cause.
    job_logs           Which of a job's files has its error.
    log_errors         Finds the error among the last lines of a log.
    folding            Folds what varies between messages of one kind.
    suspects           The node or GPU that accounts for failures.
    repair             The `batchyard rerun` command to suggest.
    resource_use       What a run used and held. `seff` shows it too.
    use_lines          The lines that compare the two, and their advice.
    output_files       Where a job's output is, and how to read and follow such a file.
"""
