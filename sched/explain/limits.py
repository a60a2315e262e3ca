"""The lines for a job that waits for a limit: one of an association or a QOS, or the throttle of its array."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain.context import ExplanationContext, estimated_start, held_by_line
from batchyard.sched.model.bitmaps import ALL_BITS
from batchyard.sched.model.explanation_text import BECAUSE, NEVER_STARTS, START, first_few
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.fairshare import fairshare_factor
from batchyard.sched.policy.limits import (
    TOLERANCE,
    TresRequest,
    cost_per_unit,
    tres_request,
    violates_alone,
    violates_with_others,
)
from batchyard.sched.state.limits import TIME_LIMIT_KINDS, EffectiveLimits, LimitKind, TresLimit
from batchyard.sched.state.timeline import FOREVER
from batchyard.sched.state.usage import QOS_PREFIX, counter_name, job_counter_name

_TRES_NOUNS = {JOB_COUNT: "job", "cpu": "CPU", "node": "node"}
_LIMIT_TEMPLATES = {
    LimitKind.MAX_PER_JOB: "allows a job {}",
    LimitKind.MIN_PER_JOB: "wants a job to have at least {}",
    LimitKind.MAX_PER_NODE: "allows a job {} on a node",
    LimitKind.TIME_PER_JOB: "allows a job {}",
    LimitKind.IN_USE: "allows {} at a time",
    LimitKind.TIME_TO_RUN: "allows running jobs {} still to run",
    LimitKind.TIME_USED: "allows {} in all",
}
# The kinds that limit a group of jobs, each with the word for what the group has so far.
_GROUP_USAGE_LABELS = {LimitKind.IN_USE: "in use", LimitKind.TIME_TO_RUN: "taken", LimitKind.TIME_USED: "used"}


class _CountedJob(NamedTuple):
    """A running job that counts against a limit."""

    job: Job
    amount: float  # of the limit's TRES


def array_throttle(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    end_of = cluster.timeline.end_of
    max_running = context.job.spec.array_throttle
    yield Line(BECAUSE, f"its array runs at most {counted(max_running, 'task')} at a time")
    running = sorted(cluster.arrays[context.job.array_id].running, key=lambda job_id: (end_of[job_id], job_id))
    yield from first_few(held_by_line(context, cluster.jobs[job_id], "a place") for job_id in running)
    if 0 < max_running <= len(running):
        context.reason_end_time = end_of[running[-max_running]]


def usage_threshold(context: ExplanationContext) -> Iterator[Line]:
    factor = "" if context.hides("usage") else f", {fairshare_factor(context.cluster, context.job):.3f},"
    threshold = _limits_of(context).usage_threshold
    yield Line(BECAUSE, f"its fair share{factor} is below its QOS's UsageThreshold of {threshold:g}")
    yield Line(START, "when past usage has decayed enough")


def is_limit_reason(context: ExplanationContext) -> bool:
    """Whether the reason is that of one of the limits that bind the job."""
    return context.partition_exists and any(limit.reason == context.reason for limit in _limits_of(context).on_start)


def violated_limit(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    limits = _limits_of(context)
    selection = context.window.choose(ALL_BITS) if context.is_queued else None
    request = tres_request(cluster, context.job, limits, context.sched_class, selection)

    # Several accounts may set limits that have the same reason. The one to name is the hardest to get past.
    candidates = [limit for limit in limits.on_start if limit.reason == context.reason]
    violated_alone = [limit for limit in candidates if violates_alone(cluster, limit, request)]
    violated_with_others = [
        limit
        for limit in candidates
        if violates_with_others(cluster, limit, request, cluster.limits.groups[limit.group])
    ]
    limit = (violated_alone or violated_with_others or candidates)[0]
    is_due_to_others = limit.kind in _GROUP_USAGE_LABELS and not violated_alone

    yield Line(BECAUSE, _describe_violation(context, limit, request, is_due_to_others))
    if not context.is_queued:
        yield NEVER_STARTS
    elif not is_due_to_others:
        yield Line(START, "when it can be placed on other nodes, where it takes less")
    elif limit.kind is LimitKind.TIME_USED:
        yield Line(START, "when past usage has decayed or is reset")
    else:
        yield from _wait_for_running_jobs(context, limit, request)


def _limits_of(context: ExplanationContext) -> EffectiveLimits:
    return effective_limits(context.cluster, context.job.spec, context.job.owner.uid, context.partition)


def _describe_violation(
    context: ExplanationContext, limit: TresLimit, request: TresRequest, is_due_to_others: bool
) -> str:
    """Who allows how much, how much of that is gone, and how much the job asks for."""
    source = _describe_source(context, limit)
    if source is None:
        return f"it would pass the limit {limit.name} of one of its accounts"
    text = f"{source} {_LIMIT_TEMPLATES[limit.kind].format(_format_limit_amount(limit, limit.amount))}"
    if limit.name.endswith("User"):
        text += " for each user"
    elif limit.name.endswith("Account"):
        text += " for each account"
    clauses = [f"{text} ({limit.name})"]
    if is_due_to_others and _can_see_group_usage(context, limit):
        usage = _format_limit_amount(limit, _group_usage(context, limit))
        clauses.append(f"{_GROUP_USAGE_LABELS[limit.kind]}: {usage}")
    if requested := _describe_request(context, limit, request):
        clauses.append(requested)
    return "; ".join(clauses)


def _describe_source(context: ExplanationContext, limit: TresLimit) -> str | None:
    """The association or QOS that sets the limit. None if sacctmgr would not show that to the caller."""
    assoc_mgr = context.cluster.assoc_mgr
    lineage = assoc_mgr.lineage(context.job.spec.association)
    association = next((each for each in lineage if counter_name(each) == limit.counter), None)
    if association is None:
        return f"QOS {limit.counter.removeprefix(QOS_PREFIX)}"
    is_private = association.parent and (context.hides("accounts") or context.hides("users"))
    # A user's own association shows the Max limits that it inherits.
    is_callers = context.job.owner.uid == context.caller.uid and (association.user or limit.name.startswith("Max"))
    if is_private and not (is_callers or assoc_mgr.coordinates(context.caller, association.account)):
        return None
    if association.user:
        return f"the association of {association.user} with {association.account}"
    return f"account {association.account}"


def _can_see_group_usage(context: ExplanationContext, limit: TresLimit) -> bool:
    uid = context.caller.uid
    groups_of_one_user = job_counter_name(context.job), (limit.counter, uid)
    if context.job.owner.uid == uid and limit.group in groups_of_one_user:
        return True
    return not (context.hides("usage") or context.hides("jobs"))


def _group_usage(context: ExplanationContext, limit: TresLimit) -> float:
    cluster = context.cluster
    group = cluster.limits.groups[limit.group]
    if limit.kind is LimitKind.IN_USE:
        return len(group.nodes) if limit.tres == "node" else group.tres.get(limit.tres, 0)
    time_to_run = group.time_to_run(limit.tres, cluster.now)
    if limit.kind is LimitKind.TIME_TO_RUN:
        return time_to_run
    time_used = cluster.usage.counter(limit.counter).read_for_limit(limit.tres, cluster.now)
    return time_used + time_to_run if "safe" in cluster.settings.enforce else time_used


def _describe_request(context: ExplanationContext, limit: TresLimit, request: TresRequest) -> str | None:
    """What the job would add to the limit's measure. None where that goes without saying."""
    cluster = context.cluster
    if limit.kind is LimitKind.IN_USE and limit.tres == JOB_COUNT:
        return None
    has_no_time_limit = request.seconds >= FOREVER
    if limit.kind in TIME_LIMIT_KINDS and has_no_time_limit and cost_per_unit(cluster, limit, request.limits, 1):
        return "it has no time limit"
    is_per_node = limit.kind is LimitKind.MAX_PER_NODE
    units = request.max_per_node(limit.tres) if is_per_node else request.tres.get(limit.tres, 0)
    amount = units * cost_per_unit(cluster, limit, request.limits, request.seconds)
    if limit.kind is LimitKind.TIME_USED and not amount:
        return None
    return f"it asks for {_format_limit_amount(limit, amount)}"


def _wait_for_running_jobs(context: ExplanationContext, limit: TresLimit, request: TresRequest) -> Iterator[Line]:
    """The running jobs that count against the limit, and the start once enough of them have ended."""
    counted_jobs = _counted_jobs(context, limit)
    yield from first_few(
        held_by_line(context, each.job, _format_tres(limit.tres, each.amount)) for each in counted_jobs
    )
    if limit.kind is not LimitKind.IN_USE:
        yield Line(START, "when these have less time left")
        return
    excess = sum(each.amount for each in counted_jobs) + request.tres.get(limit.tres, 0) - limit.amount
    for each in counted_jobs:
        if excess <= TOLERANCE:
            break
        context.reason_end_time = context.cluster.timeline.end_of[each.job.id]
        excess -= each.amount
    yield from estimated_start(context)


def _counted_jobs(context: ExplanationContext, limit: TresLimit) -> list[_CountedJob]:
    """In the order of their ends."""
    cluster = context.cluster
    counted_jobs = []
    for _, job_id in cluster.timeline.ends:
        usage = cluster.limits.jobs.get(job_id)
        if usage and limit.group in usage.groups and (amount := usage.tres.get(limit.tres)):
            counted_jobs.append(_CountedJob(cluster.jobs[job_id], amount))
    return counted_jobs


def _format_limit_amount(limit: TresLimit, amount: float) -> str:
    """The amount is in the limit's own unit: TRES, or TRES-seconds."""
    if limit.kind not in TIME_LIMIT_KINDS:
        return _format_tres(limit.tres, amount)
    if limit.tres == JOB_COUNT:
        return format_elapsed(amount)
    return f"{round(amount / 60)} {_short_tres_name(limit.tres)}-minutes"


def _format_tres(tres: str, amount: float) -> str:
    if tres == "mem":
        return f"{format_memory(ceil(amount - TOLERANCE))} of memory"
    whole = round(amount)
    if tres in _TRES_NOUNS and abs(amount - whole) < TOLERANCE:
        return counted(whole, _TRES_NOUNS[tres])
    return f"{round(amount, 3):.15g} {_short_tres_name(tres)}"


def _short_tres_name(tres: str) -> str:
    """Such as "CPU" for cpu, and "gpu" for gres/gpu."""
    _, _, name = tres.rpartition("/")
    return _TRES_NOUNS.get(tres, name)
