"""The limit on how many tasks of an array run at once, as in `--array=1-100%4`.

A throttled array's pending records stay in the queue, in lanes of their own. Those lanes are parked while the array is
at its limit, so a task's start or end costs the same however many records wait.
"""

from collections.abc import Sequence

from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked
from batchyard.sched.state.timeline import BackfillReservation

REASON = "JobArrayTaskLimit"


def lane_owner(job: Job) -> tuple[int, ...]:
    """What sets the job's lanes apart from those of the jobs that are otherwise like it."""
    return (job.array_id, job.spec.array_throttle) if job.array_id and job.spec.array_throttle else ()


def check(cluster: ClusterState, job: Job, planned: Sequence[BackfillReservation] = ()) -> Blocked | None:
    """A task that waits for the jobs that it has preempted has taken its place already."""
    if not (job.array_id and job.spec.array_throttle):
        return None
    array = cluster.arrays[job.array_id]
    nominated = sum(plan.nominated and plan.job != job.id and plan.job in array.pending for plan in planned)
    return _wait(job.array_id) if len(array.running) + nominated >= job.spec.array_throttle else None


def note_queued(cluster: ClusterState, job: Job) -> None:
    wait = check(cluster, job)
    for job_class in cluster.queue.classes_of[job.id]:
        cluster.arrays[job.array_id].throttles[job_class.key] = job.spec.array_throttle
        if wait and not job_class.blocked:
            cluster.queue.block(job_class, wait)


def note_running(cluster: ClusterState, array_id: int) -> None:
    """The number of the array's tasks that hold nodes may have changed."""
    array, queue, wait = cluster.arrays[array_id], cluster.queue, _wait(array_id)
    array.throttles = {key: limit for key, limit in array.throttles.items() if key in queue.job_classes}
    is_full = {queue.job_classes[key]: limit <= len(array.running) for key, limit in array.throttles.items()}
    if any(job_class.blocked == wait and not full for job_class, full in is_full.items()):
        queue.unblock([wait.wake_on])
    for job_class, full in is_full.items():
        if full and not job_class.blocked:
            queue.block(job_class, wait)
        first = job_class.best[-1]
        cluster.jobs[first].reason = queue.reason(first)


def _wait(array_id: int) -> Blocked:
    return Blocked(REASON, (REASON, array_id))
