"""Whether a job's dependencies are met, and which jobs to look at again when one changes."""

from enum import Enum, auto

from msgspec.structs import replace

from batchyard.conf import ranges
from batchyard.conf.dependency import Dependencies, Dependency
from batchyard.sched.model.job import Job, State
from batchyard.sched.model.replies import Refused
from batchyard.sched.world import World

PROBLEM = "Job dependency problem"


class Verdict(Enum):
    MET = auto()
    UNMET = auto()
    NEVER = auto()


def check(world: World, dependencies: Dependencies, job: int = 0) -> None:
    for item in dependencies.items:
        if item.kind in ("afterok", "afternotok", "aftercorr") and item.job not in world.jobs:
            age = world.settings.min_job_age
            raise Refused(PROBLEM, f"job {item.job} does not exist, or ended more than MinJobAge={age} seconds ago")
    reached, frontier = set[int](), [item.job for item in dependencies.items]
    while job and frontier:
        if (other := frontier.pop()) == job:
            raise Refused("Circular job dependency")
        if other not in reached and other in world.jobs:
            reached.add(other)
            frontier += [item.job for item in world.jobs[other].waiting_for.items]


def review(world: World, job: Job) -> tuple[Verdict, float | None]:
    """Drops the dependencies that are met. Also gives the time at which one will be met by time alone."""
    waiting = job.waiting_for
    if not waiting.items:
        return Verdict.MET, None
    judged = {item: _judge(world, job, item) for item in waiting.items}
    verdicts = [verdict for verdict, _ in judged.values()]
    left = tuple(item for item, (verdict, _) in judged.items() if verdict is not Verdict.MET)
    if waiting.any and Verdict.MET in verdicts:
        left = ()
    if left != waiting.items:
        job.waiting_for = replace(waiting, items=left)
        world.save(job)
    if not left:
        return Verdict.MET, None
    if (all if waiting.any else any)(verdict is Verdict.NEVER for verdict in verdicts):
        return Verdict.NEVER, None
    for item in left:
        key = (job.owner.uid, job.spec.name) if item.kind == "singleton" else item.job
        world.dependents.setdefault(key, {}).setdefault(_task(job, item), set()).add(job.id)
    return Verdict.UNMET, min((time for _, time in judged.values() if time), default=None)


def wake_dependents(world: World, job: Job) -> None:
    """Each woken job signs up again if it still has to wait."""
    keys: list[int | tuple[int, str]] = [job.id, job.array_id]
    for key in keys + [(job.owner.uid, job.spec.name)] * job.finished:
        by_task = world.dependents.get(key, {})
        for task in list(by_task) if job.pending_tasks and job.finished else (None, job.task_id):
            for dependent in by_task.pop(task, ()):
                world.revisit(dependent)
        if not by_task:
            world.dependents.pop(key, None)


def _task(job: Job, item: Dependency) -> int | None:
    return job.task_id if item.kind == "aftercorr" else item.task


def _judge(world: World, job: Job, item: Dependency) -> tuple[Verdict, float]:
    if item.kind == "singleton":
        others = (world.jobs[other] for other in world.namesakes[job.owner.uid, job.spec.name] if other != job.id)
        mine = job.array_id or job.id
        ahead = any(other.holds_nodes or (other.array_id or other.id) < mine for other in others)
        return Verdict.UNMET if ahead else Verdict.MET, 0
    began, finished, failed = _progress(world, item.job, _task(job, item))
    if item.kind == "after":
        due = began + item.delay if began else 0
        return (Verdict.MET, 0) if 0 < due <= world.now else (Verdict.UNMET, due)
    wants_success = item.kind in ("afterok", "aftercorr")
    if wants_success and failed:
        return Verdict.NEVER, 0
    if not finished:
        return Verdict.UNMET, 0
    return Verdict.NEVER if item.kind == "afternotok" and not failed else Verdict.MET, 0


def _progress(world: World, target: int, task: int | None) -> tuple[float, bool, bool]:
    """When a job, a task or a whole array started or was cancelled; whether it has finished; whether it failed."""
    job, array = world.jobs.get(target), world.arrays.get(target)
    if job and array and (task is None or not ranges.contains(job.spec.array, task)):
        began = 0 if array.pending else job.start_time or job.end_time
        return began, array.finished, job.array_failed
    if job and array and task is not None and not ranges.contains(job.pending_tasks, task):
        if task not in array.tasks:  # it has left memory, so only the array's summary can tell
            return job.submit_time, True, job.array_failed
        job = world.jobs[array.tasks[task]]
    if not job:
        return 1, True, True
    return job.start_time or job.end_time, job.finished, job.finished and job.state is not State.COMPLETED
