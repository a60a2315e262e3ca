"""The limit on how many tasks of an array run at once, as in `--array=1-100%4`.

A throttled array's pending records stay in the queue, in lanes of their own. Those lanes are parked while the array is
at its limit, so a task's start or end costs the same however many records wait.
"""

from collections.abc import Sequence

from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Wait
from batchyard.sched.state.timeline import Plan

REASON = "JobArrayTaskLimit"


def lane_owner(job: Job) -> tuple[int, ...]:
    """What sets the job's lanes apart from those of the jobs that are otherwise like it."""
    return (job.array_id, job.spec.array_throttle) if job.array_id and job.spec.array_throttle else ()


def check(cluster: ClusterState, job: Job, planned: Sequence[Plan] = ()) -> Wait | None:
    """A task that waits for the jobs that it has preempted has taken its place already."""
    if not (job.array_id and job.spec.array_throttle):
        return None
    array = cluster.arrays[job.array_id]
    nominated = sum(plan.nominated and plan.job != job.id and plan.job in array.pending for plan in planned)
    return _wait(job.array_id) if len(array.running) + nominated >= job.spec.array_throttle else None


def note_queued(cluster: ClusterState, job: Job) -> None:
    wait = check(cluster, job)
    for lane in cluster.queue.places[job.id]:
        cluster.arrays[job.array_id].throttles[lane.key] = job.spec.array_throttle
        if wait and not lane.wait:
            cluster.queue.park(lane, wait)


def note_running(cluster: ClusterState, array_id: int) -> None:
    """The number of the array's tasks that hold nodes may have changed."""
    array, queue, wait = cluster.arrays[array_id], cluster.queue, _wait(array_id)
    array.throttles = {key: limit for key, limit in array.throttles.items() if key in queue.lanes}
    is_full = {queue.lanes[key]: limit <= len(array.running) for key, limit in array.throttles.items()}
    if any(lane.wait == wait and not full for lane, full in is_full.items()):
        queue.unpark([wait.cause])
    for lane, full in is_full.items():
        if full and not lane.wait:
            queue.park(lane, wait)
        first = lane.best[-1]
        cluster.jobs[first].reason = queue.reason(first)


def _wait(array_id: int) -> Wait:
    return Wait(REASON, (REASON, array_id))
