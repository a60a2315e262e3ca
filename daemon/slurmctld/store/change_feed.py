"""Works out which entries a saved job adds to the change feed.

The feed tells its readers each state that a run has been committed in. A store appends these entries in the same
transaction as the job's record, so the feed and the records never disagree.
"""

from batchyard.sched.model.job import Job, JobState

_PENDING = JobState.PENDING.value


def states_entered(job: Job, stored_state: str | None) -> tuple[str, ...]:
    """The states that this run has entered since it was last saved. `stored_state` is None if it never was."""
    state = job.shown_state
    if stored_state is not None:
        return () if state == stored_state else (state,)
    # A job may be submitted and started in one commit, and a reader must still see it pending first.
    entered: tuple[str, ...] = () if _was_pending_with_its_array(job) else (_PENDING,)
    if state != _PENDING:
        entered += (state,)
    return entered


def _was_pending_with_its_array(job: Job) -> bool:
    """The tasks of an array are submitted together, on the array's own record. Each later run is its own change."""
    is_split_off_task = job.array_id != 0 and job.array_id != job.id
    return is_split_off_task and job.run == 0
