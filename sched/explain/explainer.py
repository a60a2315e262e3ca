"""Answers the calls that ask why."""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain import launches, reasons, running, steps
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.remedy import Search
from batchyard.sched.explain.words import BEHIND, NEVER, START, id_of
from batchyard.sched.lifecycle import arrays, eligibility
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import Identity, Job, JobRef, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.step import HOOKS, step_label
from batchyard.sched.policy import limits
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.scheduler import queued_reasons
from batchyard.sched.scheduler.job_start import blocked_by_missing_nodes
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import DependencyStatus
from batchyard.sched.state.slicing import Work, finish

_PARTITIONS = 3  # of one job, that are explained
_UNKNOWN = Line(START, "unknown")


class Explainer(Policy):
    def handlers(self) -> Handlers:
        return {Explain: self._explain}

    def _explain(self, event: RpcReceived, call: Explain) -> Work[Explanation]:
        return restart_on_rebuild(self.cluster, partial(_explain, self.cluster, event.caller, call.job))


def _explain(cluster: ClusterState, caller: Identity, ref: JobRef) -> Work[Explanation]:
    """It starts over if the job is changed between two steps."""
    while True:
        record = _subject(cluster, ref)
        cluster.auth.require_visible(caller, record)
        before = _standing(cluster, record)
        work = _explain_record(cluster, caller, replace(record), ref)
        while cluster.jobs.get(record.id) is record and _standing(cluster, record) == before:
            try:
                next(work)
            except StopIteration as end:
                told: Explanation = end.value
                return told
            yield


def _standing(cluster: ClusterState, job: Job) -> tuple[object, ...]:
    return job.state, job.spec, job.held, job.nomination, cluster.queue.classes_of.get(job.id)


def _explain_record(cluster: ClusterState, caller: Identity, job: Job, ref: JobRef) -> Work[Explanation]:
    queued_reasons.give_reasons(cluster, [job])
    if job.finished:
        return Explanation(job)
    if job.state is JobState.PENDING:
        told = yield from _pending(cluster, caller, job, ref)
    else:
        case = Case(cluster, caller, job, job.reason, job.partition)
        told = _started(case) if ref.step is None else _step(case, ref.step)
    whole = ref.id in cluster.arrays and not ref.tasks and ref.step is None
    return replace(told, lines=(*_array(cluster, job), *told.lines)) if whole else told


def _subject(cluster: ClusterState, ref: JobRef) -> Job:
    if (array := cluster.arrays.get(ref.id)) and not ref.tasks and ref.step is None:
        return cluster.jobs[min(array.pending or array.running or [ref.id])]
    found = arrays.find(cluster, ref) if ref.tasks else [arrays.find_one(cluster, ref)]
    if not found:
        raise Refused(BAD_JOB)
    return min(found, key=lambda job: (job.state is not JobState.PENDING, job.finished))


def _array(cluster: ClusterState, job: Job) -> Iterator[Line]:
    array, head = cluster.arrays[job.array_id], cluster.jobs[job.array_id]
    pending = len(array.pending) + sum(
        cluster.jobs[bundle].task_count - 1 for bundle in array.meta_records & array.pending
    )
    ended = ranges.count(job.spec.array) - pending - len(array.running)
    failed = ", not all of them well" * head.array_failed
    yield Line("array", f"{pending} waiting, {len(array.running)} running, {ended} ended{failed}")


def _title(job: Job) -> str:
    return f"Job {id_of(job)} ({job.spec.name})"


def _pending(cluster: ClusterState, caller: Identity, job: Job, ref: JobRef) -> Work[Explanation]:
    """What keeps it out of every queue comes first, and then how it stands in each partition."""
    known = cluster.node_table.partitions
    obstacles = {name: eligibility.pending_reason_in(cluster, job, known.get(name)) for name in job.spec.partitions}
    names, queued = sorted(obstacles, key=lambda name: bool(obstacles[name])), job.id in cluster.queue.classes_of
    own = [] if queued or job.reason in obstacles.values() else _own_reasons(cluster, job)
    everywhere = yield from _lines_of(Case(cluster, caller, job, reason, names[0]) for reason in own)
    cases = [Case(cluster, caller, job, obstacles[name], name) for name in names[:_PARTITIONS]]
    each = yield from _lines_of(_with_reason(case) for case in cases if case.reason or queued)
    starts = [_start(told) for told in everywhere]
    if len(each) == len(cases):  # or else some partition is open to it
        starts.append(min([*map(_start, each), *[_UNKNOWN] * (len(names) > len(cases))], key=_lateness))
    start = max(starts, key=_lateness, default=_UNKNOWN)
    never = start == NEVER
    lines = [*dict.fromkeys(line for told in everywhere + each for line in told if line.label != START)]
    named = ranges.split_by(job.pending_tasks, ref.tasks)[0] or job.pending_tasks
    if named and named[0][0] > job.pending_tasks[0][0]:  # all of the above is about the first task that waits
        lines.append(Line(BEHIND, "the earlier tasks of its array"))
        start = Line(START, "some time after", start.time) if start.time else start
    lines.append(start)
    title = _title(replace(job, pending_tasks=named))
    headline = f"{title} {'can never start' if never else 'is waiting'}: {job.reason}"
    remedy = yield from Search(cluster, caller, job, ref).remedy(never)
    return Explanation(job, headline, tuple(lines), remedy)


def _lines_of(cases: Iterable[Case]) -> Work[list[list[Line]]]:
    found = []
    for case in cases:
        found.append((yield from reasons.lines_for(case)))
        yield
    return found


def _own_reasons(cluster: ClusterState, job: Job) -> list[str]:
    """A hold hides a dependency, and that hides a begin time."""
    verdict = cluster.dependencies.status(job)
    dependency = {DependencyStatus.MET: "", DependencyStatus.FAILED: PendingReason.DEPENDENCY_NEVER_SATISFIED}.get(
        verdict, "Dependency"
    )
    return list(filter(None, dict.fromkeys((job.reason, dependency, "BeginTime" * (job.not_before > cluster.now)))))


def _start(told: list[Line]) -> Line:
    return next((line for line in told if line.label == START), _UNKNOWN)


def _lateness(start: Line) -> tuple[bool, bool, float]:
    return start == NEVER, not start.time, start.time


def _with_reason(case: Case) -> Case:
    """A pass looks no further than the first job that must wait, so "Priority" may hide a weightier reason."""
    if not case.reason:
        cluster, job_class = case.cluster, case.places[0].job_class
        wait = job_class.blocked or arrays.check_throttle(cluster, case.job)
        found = (
            wait
            or limits.find_violation(cluster, case.job, job_class.sched_class)
            or blocked_by_missing_nodes(cluster, job_class)
        )
        shown = case.job.reason if len(case.job.spec.partitions) == 1 else "Priority"
        case.reason = found.reason if found else "Licenses" if case.outlook.lacks_licenses() else shown
    return case


def _started(case: Case) -> Explanation:
    cluster, job = case.cluster, case.job
    lines = list(running.job_lines(case))
    if job.configuring:
        return Explanation(job, f"{_title(job)} is configuring", tuple(launches.powering_up(case)))
    if job.active and job.reason != "None":
        return Explanation(job, f"{_title(job)} is starting: {job.reason}", (*finish(reasons.lines_for(case)), *lines))
    headline = f"{_title(job)} is {job.shown_state.lower()}"
    if not (queue := cluster.allocations[job.id].pending_steps):
        return Explanation(job, headline, tuple(lines))
    spec = next(iter(queue.values())).spec
    lines += [Line("steps", f"{counted(len(queue), 'step')} waiting, first {spec.name}")]
    return Explanation(
        job, headline, (*lines, *steps.waiting_lines(cluster, job, spec)), steps.remedy(cluster, job, spec)
    )


def _step(case: Case, number: int) -> Explanation:
    """A step gets its number when it starts. Until then, those that wait count on from the last, in their order."""
    cluster, job = case.cluster, case.job
    allocation, title = cluster.allocations[job.id], f"Step {id_of(job)}.{step_label(number)}"
    if number not in HOOKS and (step := allocation.steps.get(number)):
        return Explanation(job, f"{title} ({step.spec.name}) is running", tuple(running.step_lines(case, step)))
    if number < job.next_step_id:
        return Explanation(job)
    if number - job.next_step_id >= len(allocation.pending_steps):
        raise Refused(BAD_JOB, f"job {id_of(job)} has no step {number}, started or waiting")
    spec = list(allocation.pending_steps.values())[number - job.next_step_id].spec
    lines = tuple(steps.waiting_lines(cluster, job, spec))
    return Explanation(job, f"{title} ({spec.name}) is waiting", lines, steps.remedy(cluster, job, spec))
