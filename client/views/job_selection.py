"""Which jobs and steps a user's ids and states stand for."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.values import parse_list
from batchyard.conf.values import ranges
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS, Step, names_step, step_number

# Scripts filter by states that no job here reaches, so all of Slurm's are known.
JOB_STATE_CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
    "EXPEDITING": "EXPEDITING",
}
LIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")  # those of a job that has not ended


def parse_job_states(text: str) -> tuple[str, ...]:
    """The full names of a list of states, each given by its name or its code."""
    full_names = {word: name for name, code in JOB_STATE_CODES.items() for word in (name, code)}
    given = parse_list(text)
    if "ALL" in map(str.upper, given):
        return tuple(JOB_STATE_CODES)
    for word in given:
        if word.upper() not in full_names:
            raise ValueError(f"Invalid job state specified: {word}; the states are {', '.join(JOB_STATE_CODES)}")
    return tuple(full_names[word.upper()] for word in given)


def state_flag(job: Job) -> str:
    """What squeue and scontrol show in place of PENDING or RUNNING, such as STOPPED; empty for most jobs."""
    if job.completing:
        return ""
    if job.state is JobState.PENDING and job.reason == PendingReason.RESERVATION_DELETED:
        return "RESV_DEL_HOLD"
    return job.state_flag.value if job.state_flag else ""


def exact_ref(job: Job, step: int | None = None) -> JobRef:
    """Names this record alone. Its bare id does not if that is also the id of its array or heterogeneous job."""
    if job.het_id:
        return JobRef(job.het_id, step=step, het_offset=job.het_offset)
    return JobRef(job.array_id or job.id, job.tasks, step)


class JobWithSteps(NamedTuple):
    job: Job
    steps: list[Step]


class JobSelection:
    """The jobs, array tasks and steps that a list of ids names. An empty list selects everything."""

    def __init__(self, refs: Iterable[JobRef]) -> None:
        self._refs_by_id: dict[int, list[JobRef]] = {}
        for ref in refs:
            self._refs_by_id.setdefault(ref.id, []).append(ref)

    @property
    def whole_jobs(self) -> tuple[JobRef, ...]:
        """The ids without their steps, as the controller's filter takes them."""
        return tuple(replace(ref, step=None) for refs in self._refs_by_id.values() for ref in refs)

    def steps_named(self, job: Job) -> set[int | None]:
        """The `step` of each id that names this job. As in a JobRef, None stands for the whole job."""
        if not self._refs_by_id:
            return {None}
        return {ref.step for ref in self._refs_naming(job)}

    def sluids_naming(self, job: Job) -> list[JobRef]:
        """Those of the ids that are SLUIDs of this run."""
        return [ref for ref in self._refs_naming(job) if ref.run is not None]

    def names_only_by_sluid(self, job: Job) -> bool:
        refs = self._refs_naming(job)
        return bool(refs) and all(ref.run is not None for ref in refs)

    def jobs(self, jobs: Iterable[Job]) -> list[Job]:
        """The selected jobs. An array's pending record is cut down to the tasks that are named."""
        if not self._refs_by_id:
            return list(jobs)
        selected = []
        for job in jobs:
            if refs := self._refs_naming(job):
                selected.append(_only_named_tasks(job, refs))
        return selected

    def with_steps(self, listing: JobsReply) -> list[JobWithSteps]:
        """The selected jobs, each with its selected steps in order. Prologs and epilogs are never shown as steps."""
        steps_by_run: dict[tuple[int, int], list[Step]] = {}
        for step in sorted(listing.steps, key=lambda step: (step_number(step.id), step.id)):
            if step.id not in HOOKS:
                steps_by_run.setdefault((step.job, step.run), []).append(step)
        selected = []
        for job in self.jobs(listing.jobs):
            steps = steps_by_run.get((job.id, job.run), [])
            named = self.steps_named(job)
            if None not in named:
                steps = [step for step in steps if any(names_step(each, step.id) for each in named if each is not None)]
            selected.append(JobWithSteps(job, steps))
        return selected

    def _refs_naming(self, job: Job) -> list[JobRef]:
        refs = [ref for job_id in {job.id, job.array_id, job.het_id} for ref in self._refs_by_id.get(job_id, ())]
        refs = [ref for ref in refs if ref.admits(job)]
        return [ref for ref in refs if not ref.tasks or (ref.id == job.array_id and _named_tasks(job, [ref]))]


def _named_tasks(job: Job, refs: list[JobRef]) -> list[int]:
    """The tasks of this record that any of the ids names."""
    tasks = ranges.members(job.pending_tasks) if job.task_id is None else [job.task_id]
    return [task for task in tasks if any(ranges.contains(ref.tasks, task) for ref in refs)]


def _only_named_tasks(job: Job, refs: list[JobRef]) -> Job:
    if not job.pending_tasks or any(not ref.tasks for ref in refs):
        return job
    tasks = _named_tasks(job, refs)
    if len(tasks) == 1:
        return replace(job, task_id=tasks[0], pending_tasks=())
    return replace(job, pending_tasks=tuple((task, task, 1) for task in tasks))
