"""Decides which pending jobs start, where and when.

In reading order:
    main_pass       The entry point, `schedule`. Starts jobs in the order of the queue.
    job_start       The two halves of a start: `select` chooses resources and changes nothing; `commit` starts the job.
    availability    AvailabilityWindow: what stays free for one job over one stretch of time.
    backfill        Starts later jobs where that delays no job that has a backfill reservation.
    backfill_caches What a pass remembers, to be cheap.
    earliest_start  Finds the time and the resources for one backfill reservation.
    het_job         Starts, blocks and plans the components of a heterogeneous job together.
    victims         Chooses the jobs that a preemptor displaces.
    preempt         Carries preemption out, and keeps the freed resources for the preemptor.
    will_run        When a job would start: `--test-only`, `squeue --start` and `why`.
    dry_run         Whether the two passes would start a changed job now: the suggestions of `why`.
    queued_reasons  The pending reasons of the jobs that no pass has looked at.
"""
