"""Which jobs and steps a list of ids stands for."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.client.values import job_refs
from batchyard.conf.values import ranges
from batchyard.sched.model.filenames import SLUID_DIGITS, SLUID_RUN_BITS
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS, Step


def parse_job_ids(text: str) -> tuple[JobRef, ...]:
    """A list of job ids or SLUIDs, each with any tasks and step."""
    if re.search(r"[0-9]\+[0-9]", text):
        raise ValueError(f"Invalid job id {text}: heterogeneous jobs are not supported")
    return job_refs(re.sub(rf"\bs([{SLUID_DIGITS}]{{13}})\b", _job_of_sluid, text))


def _job_of_sluid(match: re.Match[str]) -> str:
    number = 0
    for digit in match[1]:
        number = number * len(SLUID_DIGITS) + SLUID_DIGITS.index(digit)
    return str(number >> SLUID_RUN_BITS)


def exact_ref(job: Job, step: int | None = None) -> JobRef:
    """Names this record alone, which its id does not if that is also its array's."""
    if job.task_id is not None:
        return JobRef(job.array_id, ((job.task_id, job.task_id, 1),), step)
    return JobRef(job.array_id or job.id, job.pending_tasks, step)


class JobSelection:
    """No ids select everything."""

    def __init__(self, refs: Iterable[JobRef]) -> None:
        self._by_id: dict[int, list[JobRef]] = {}
        for ref in refs:
            self._by_id.setdefault(ref.id, []).append(ref)

    @property
    def whole_jobs(self) -> tuple[JobRef, ...]:
        """The ids without their steps, as the controller's filter takes them."""
        return tuple(JobRef(ref.id, ref.tasks) for refs in self._by_id.values() for ref in refs)

    def steps_named(self, job: Job) -> set[int | None]:
        """None stands for the job itself."""
        return {ref.step for ref in self._refs(job)} if self._by_id else {None}

    def jobs(self, jobs: Iterable[Job]) -> list[Job]:
        """Those selected, with an array's pending record cut down to the tasks named."""
        if not self._by_id:
            return list(jobs)
        return [_narrowed(job, refs) for job in jobs if (refs := self._refs(job))]

    def with_steps(self, listing: JobsReply) -> list[tuple[Job, list[Step]]]:
        steps: dict[tuple[int, int], list[Step]] = {}
        for step in sorted(listing.steps, key=lambda step: step.id):
            if step.id not in HOOKS:
                steps.setdefault((step.job, step.run), []).append(step)
        named = ((job, self.steps_named(job)) for job in self.jobs(listing.jobs))
        return [
            (job, [step for step in steps.get((job.id, job.run), ()) if None in ids or step.id in ids])
            for job, ids in named
        ]

    def _refs(self, job: Job) -> list[JobRef]:
        refs = [ref for number in {job.id, job.array_id} for ref in self._by_id.get(number, ())]
        return [ref for ref in refs if not ref.tasks or (ref.id == job.array_id and _tasks_in(job, [ref]))]


def _tasks_in(job: Job, refs: list[JobRef]) -> list[int]:
    own = ranges.members(job.pending_tasks) if job.task_id is None else [job.task_id]
    return [task for task in own if any(ranges.contains(ref.tasks, task) for ref in refs)]


def _narrowed(job: Job, refs: list[JobRef]) -> Job:
    if not job.pending_tasks or not all(ref.tasks for ref in refs):
        return job
    tasks = _tasks_in(job, refs)
    if len(tasks) == 1:
        return replace(job, task_id=tasks[0], pending_tasks=())
    return replace(job, pending_tasks=tuple((task, task, 1) for task in tasks))
