"""The accounting records of a job that was shrunk while it ran.

Such a run is stored as one record, whose `resizes` say what was taken from it and when. As in Slurm, sacct shows a
record for each size that it had, so that the resources of each, times its elapsed time, add up to what the run used.
"""

from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.model.job import SUCCESS, Job, JobState
from batchyard.sched.model.resources import NodeAllocation, Placement


def records_by_size(job: Job) -> list[Job]:
    """A record for each size of the run, the earliest first. The last has the run's present state."""
    earlier = [_until_resize(job, index) for index in range(len(job.resizes))]
    return [_since_last_resize(record) for record in (*earlier, job)]


def is_earlier_size(record: Job) -> bool:
    """Whether one of `records_by_size` was ended by a resize. Its state is shown as RESIZING."""
    return record.state is JobState.RUNNING and bool(record.end_time)


def mean_held(job: Job, now: float, amount: Callable[[NodeAllocation], float]) -> float:
    """How much of a resource the run has held on average. `amount` says how much one node's allocation has."""
    elapsed = job.elapsed(now)
    mean = sum(map(amount, job.placement))
    for resize in job.resizes if elapsed else ():
        part_of_run = min(1, (resize.time - job.start_time) / elapsed)
        mean += part_of_run * sum(map(amount, resize.removed))
    return mean


def placement_before(job: Job, resize_index: int) -> Placement:
    """What the job had until that one of its resizes."""
    removed = [allocated for resize in job.resizes[resize_index:] for allocated in resize.removed]
    return tuple(sorted((*job.placement, *removed), key=lambda allocated: hostlist.sort_key(allocated.node)))


def _until_resize(job: Job, index: int) -> Job:
    resize = job.resizes[index]
    return replace(
        job,
        state=JobState.RUNNING,
        completing=False,
        end_time=resize.time,
        placement=placement_before(job, index),
        billing=resize.billing,
        resizes=job.resizes[:index],
        suspended_for=0,
        exit=SUCCESS,
        derived_exit=SUCCESS,
    )


def _since_last_resize(job: Job) -> Job:
    if not job.resizes:
        return job
    time = job.resizes[-1].time
    return replace(job, submit_time=time, eligible_time=time, start_time=time)
