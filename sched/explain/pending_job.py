"""Explains a pending job: all the reasons for which it waits, when it is likely to start, and a suggestion.

Method: squeue shows one reason, which may hide others. So the reasons are gathered afresh, in two groups.
- The job's own reasons, such as a hold, keep it out of every partition. All of them must end.
- Each partition has one reason, and one partition is enough for a start.
Each reason gives some lines, and at most one of those is about the start. The start that is shown is the latest among
the job's own reasons and its best partition. The other lines are all shown, each once.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.explain import reasons
from batchyard.sched.explain.context import ExplanationContext
from batchyard.sched.explain.dead_ends import DependencyDeadEndSearch, first_task
from batchyard.sched.explain.suggestions import SuggestionSearch, named_pending_tasks
from batchyard.sched.lifecycle import arrays, eligibility
from batchyard.sched.model.explanation_text import BECAUSE, BEHIND, NEVER_STARTS, START, format_job_id, job_title
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.policy import limits
from batchyard.sched.scheduler.job_start import blocked_by_missing_nodes
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import DependencyStatus
from batchyard.sched.state.slicing import Work

_MAX_PARTITIONS = 3  # of one job, that are explained
_REASONS_THAT_PASS = (
    PendingReason.RESOURCES,
    PendingReason.NO_SUITABLE_BLOCK,
    PendingReason.PRIORITY,
    PendingReason.ARRAY_TASK_LIMIT,
)
_UNKNOWN_START = Line(START, "unknown")


def explain(cluster: ClusterState, caller: Identity, job: Job, rpc: Explain) -> Work[Explanation]:
    if rpc.verdict_only and job.reason in _REASONS_THAT_PASS:
        return Explanation(job)
    ref = rpc.job
    tasks = named_pending_tasks(job, ref)
    dead_ends = DependencyDeadEndSearch(cluster, caller).run(job, first_task(tasks or job.tasks))
    yield

    partitions = cluster.node_table.partitions
    reason_in = {
        name: eligibility.pending_reason_in(cluster, job, partitions.get(name)) for name in job.spec.partitions
    }
    names = sorted(reason_in, key=lambda name: bool(reason_in[name]))  # first those in which the job may queue
    is_queued = job.id in cluster.queue.classes_of

    own_reasons = [] if is_queued or job.reason in reason_in.values() else _own_reasons(cluster, job)
    own_contexts = [ExplanationContext(cluster, caller, job, reason, names[0]) for reason in own_reasons]
    by_own_reason = yield from _lines_for_each(own_contexts)
    contexts = [ExplanationContext(cluster, caller, job, reason_in[name], name) for name in names[:_MAX_PARTITIONS]]
    by_partition = yield from _lines_for_each(_with_reasons(contexts, is_queued))

    starts = [_start_among(lines) for lines in by_own_reason]
    if len(by_partition) == len(contexts):  # or else some partition has nothing against the job
        partition_starts = [_start_among(lines) for lines in by_partition]
        if len(names) > _MAX_PARTITIONS:
            partition_starts.append(_UNKNOWN_START)
        starts.append(min(partition_starts, key=_earliest_first))
    start = max(starts, key=_earliest_first, default=_UNKNOWN_START)

    lines = _distinct_lines_but_starts(by_own_reason + by_partition)
    if dead_ends.stuck_parent and start != NEVER_STARTS:
        start = NEVER_STARTS
        lines.append(Line(BECAUSE, f"job {format_job_id(dead_ends.stuck_parent)} can never start"))
        if tasks and any(item.kind == "aftercorr" for item in job.unmet_dependencies.items):
            first = next(ranges.members(tasks))
            tasks = ((first, first, 1),)  # Its other tasks wait for other parents.
            job = replace(job, pending_tasks=tasks)
    never_starts = start == NEVER_STARTS

    is_later_task = tasks and next(ranges.members(tasks)) > next(ranges.members(job.pending_tasks))
    if is_later_task:  # the lines so far are about the record's first pending task
        lines.append(Line(BEHIND, "the earlier tasks of its array"))
        if start.time:
            start = Line(START, "some time after", start.time)

    if job.het_id:
        lines.insert(
            0, Line(BECAUSE, f"it starts only together with all the {job.het_size} components of job {job.het_id}")
        )

    title = job_title(replace(job, pending_tasks=tasks))
    status = "can never start" if never_starts else "is waiting"
    suggestion = None
    # Any suggestion would drop the dependency, and so run the job without the results that it waits for.
    # A dry run tries one job by itself, and so says nothing of a heterogeneous one.
    if not (rpc.verdict_only or job.het_id or dead_ends.failed_parents or dead_ends.stuck_parent):
        suggestion = yield from SuggestionSearch(cluster, caller, job, ref).run(never_starts)
    headline = f"{title} {status}: {job.reason}"
    return Explanation(job, headline, (*lines, start), suggestion, never_starts, dead_ends.failed_parents)


def _own_reasons(cluster: ClusterState, job: Job) -> list[str]:
    """In the job's record, a hold hides a dependency, and that hides a begin time."""
    found = [job.reason]
    dependency_status = cluster.dependencies.status(job)
    if dependency_status is DependencyStatus.FAILED:
        found.append(PendingReason.DEPENDENCY_NEVER_SATISFIED)
    elif dependency_status is not DependencyStatus.MET:
        found.append(PendingReason.DEPENDENCY)
    if job.not_before > cluster.now:
        found.append(PendingReason.BEGIN_TIME)
    return [reason for reason in dict.fromkeys(found) if reason]


def _with_reasons(contexts: list[ExplanationContext], is_queued: bool) -> Iterator[ExplanationContext]:
    """Fills in the reason in each partition where the job is queued, and leaves out the partitions that have none."""
    for context in contexts:
        if context.reason:
            yield context
        elif is_queued:
            context.reason = _queued_reason(context)
            yield context


def _queued_reason(context: ExplanationContext) -> str:
    """A pass looks no further than the first job that must wait, so Priority may hide a weightier reason."""
    cluster = context.cluster
    job = context.job
    job_class = context.queue_entries[0].job_class
    blocked = (
        job_class.blocked
        or arrays.check_throttle(cluster, job)
        or limits.find_violation(cluster, job, job_class.sched_class)
        or blocked_by_missing_nodes(cluster, job_class)
    )
    if blocked:
        return blocked.reason
    if context.window.lacks_licenses():
        return PendingReason.LICENSES
    if len(job.spec.partitions) == 1:
        return job.reason
    return PendingReason.PRIORITY  # the job's own reason may be that of another partition


def _lines_for_each(contexts: Iterable[ExplanationContext]) -> Work[list[list[Line]]]:
    by_context = []
    for context in contexts:
        lines = yield from reasons.lines_for(context)
        by_context.append(lines)
        yield
    return by_context


def _distinct_lines_but_starts(by_reason: list[list[Line]]) -> list[Line]:
    return list(dict.fromkeys(line for lines in by_reason for line in lines if line.label != START))


def _start_among(lines: list[Line]) -> Line:
    return next((line for line in lines if line.label == START), _UNKNOWN_START)


def _earliest_first(start: Line) -> tuple[bool, bool, float]:
    """A sort key: the starts with a time come first, then those without one, then "never"."""
    return start == NEVER_STARTS, not start.time, start.time
