"""What became of a job, in plain terms: the library behind `batchyard why`, `logs`, `top`, mail and the Python API.

Nothing here prints. Files are read with the rights of the calling process.

In reading order:
    job_arguments  From what a user typed (an id, a job's name, or nothing) to jobs.
    why            The entry point: a Report on any job, array or step.
    report         The Report, and its plain text.
    ended_job      Why one job or step ended, from its history.
    output_files   Where a job's output is, and how to read and follow such a file.
"""
