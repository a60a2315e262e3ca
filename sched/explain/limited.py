"""The limit of an association or a QOS that a job waits for, with its numbers."""

from collections.abc import Iterator
from math import ceil

from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain import room
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.words import BECAUSE, NEVER, START, few
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy import limits
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.fairshare import fairshare_factor
from batchyard.sched.policy.limits import (
    TOLERANCE,
    TresRequest,
    cost_per_unit,
    violates_alone,
    violates_with_others,
)
from batchyard.sched.state.limits import TIME_LIMIT_KINDS, EffectiveLimits, LimitKind, TresLimit
from batchyard.sched.state.timeline import FOREVER
from batchyard.sched.state.usage import counter_name, job_counter_name

_NOUNS = {JOB_COUNT: "job", "cpu": "CPU", "node": "node"}
_SCOPES = {
    LimitKind.MAX_PER_JOB: "allows a job {}",
    LimitKind.MIN_PER_JOB: "wants a job to have at least {}",
    LimitKind.MAX_PER_NODE: "allows a job {} on a node",
    LimitKind.TIME_PER_JOB: "allows a job {}",
    LimitKind.IN_USE: "allows {} at a time",
    LimitKind.TIME_TO_RUN: "allows running jobs {} still to run",
    LimitKind.TIME_USED: "allows {} in all",
}
_TAKEN = {LimitKind.IN_USE: "in use", LimitKind.TIME_TO_RUN: "taken", LimitKind.TIME_USED: "used"}


def terms_of(case: Case) -> EffectiveLimits:
    return effective_limits(case.cluster, case.job.spec, case.job.owner.uid, case.partition)


def concerns(case: Case) -> bool:
    known = case.partition_name in case.cluster.node_table.partitions
    return known and any(rule.reason == case.reason for rule in terms_of(case).on_start)


def threshold(case: Case) -> Iterator[Line]:
    share = "" if case.hides("usage") else f", {fairshare_factor(case.cluster, case.job):.3f},"
    yield Line(
        BECAUSE, f"its fair share{share} is below its QOS's UsageThreshold of {terms_of(case).usage_threshold:g}"
    )
    yield Line(START, "when past usage has decayed enough")


def limit(case: Case) -> Iterator[Line]:
    cluster, terms = case.cluster, terms_of(case)
    grant = case.outlook.choose(-1) if case.queued else None
    claim = limits.tres_request(cluster, case.job, terms, case.sched_class, grant)
    rules = [rule for rule in terms.on_start if rule.reason == case.reason]  # several accounts may have a say
    alone = [rule for rule in rules if violates_alone(cluster, rule, claim)]
    beside = [rule for rule in rules if violates_with_others(cluster, rule, claim, cluster.limits.groups[rule.group])]
    rule = (alone or beside or rules)[0]
    yield Line(BECAUSE, _sentence(case, rule, claim, bool(alone)))
    if not case.queued:
        yield NEVER
    elif alone or rule.kind not in _TAKEN:
        yield Line(START, "when it can be placed on other nodes, where it takes less")
    elif rule.kind is LimitKind.TIME_USED:
        yield Line(START, "when past usage has decayed or is reset")
    else:
        yield from _fellows(case, rule, claim)


def _sentence(case: Case, rule: TresLimit, claim: TresRequest, alone: bool) -> str:
    setter, open_to_caller = _setter(case, rule)
    if not open_to_caller:
        return f"it would pass the limit {rule.name} of {setter}"
    each = " for each user" * rule.name.endswith("User") + " for each account" * rule.name.endswith("Account")
    text = f"{setter} {_SCOPES[rule.kind].format(_amount(rule, rule.amount))}{each} ({rule.name})"
    own = (
        rule.group in (job_counter_name(case.job), (rule.counter, case.caller.uid))
        and case.job.owner.uid == case.caller.uid
    )
    if rule.kind in _TAKEN and not alone and (own or not (case.hides("usage") or case.hides("jobs"))):
        text += f"; {_TAKEN[rule.kind]}: {_amount(rule, _taken(case, rule))}"
    count = claim.tres.get(rule.tres, 0)
    if rule.kind is LimitKind.MAX_PER_NODE:
        count = max(
            (each.get(rule.tres, 0) for each in (claim.by_node or {}).values()), default=count / claim.tres["node"]
        )
    if (
        rule.kind in TIME_LIMIT_KINDS
        and claim.seconds >= FOREVER
        and cost_per_unit(case.cluster, rule, claim.limits, 1)
    ):
        return f"{text}; it has no time limit"
    need = count * cost_per_unit(case.cluster, rule, claim.limits, claim.seconds)
    silent = (rule.kind is LimitKind.IN_USE and rule.tres == JOB_COUNT) or (
        rule.kind is LimitKind.TIME_USED and not need
    )
    return text if silent else f"{text}; it asks for {_amount(rule, need)}"


def _setter(case: Case, rule: TresLimit) -> tuple[str, bool]:
    """Who has set it, and whether sacctmgr would show the caller that."""
    cluster = case.cluster
    for each in cluster.assoc_mgr.lineage(case.job.spec.association):
        if counter_name(each) == rule.counter:
            own = case.job.owner.uid == case.caller.uid and (each.user or rule.name.startswith("Max"))
            private = each.parent and (case.hides("accounts") or case.hides("users"))
            if private and not (own or cluster.assoc_mgr.coordinates(case.caller, each.account)):
                return "one of its accounts", False
            return (
                f"the association of {each.user} with {each.account}" if each.user else f"account {each.account}",
                True,
            )
    return f"QOS {rule.counter.removeprefix('qos ')}", True


def _taken(case: Case, rule: TresLimit) -> float:
    cluster, tally = case.cluster, case.cluster.limits.groups[rule.group]
    if rule.kind is LimitKind.IN_USE:
        return len(tally.nodes) if rule.tres == "node" else tally.tres.get(rule.tres, 0)
    if rule.kind is LimitKind.TIME_TO_RUN:
        return tally.time_to_run(rule.tres, cluster.now)
    promised = tally.time_to_run(rule.tres, cluster.now) * ("safe" in cluster.settings.enforce)
    return cluster.usage.counter(rule.counter).read_for_limit(rule.tres, cluster.now) + promised


def _amount(rule: TresLimit, amount: float) -> str:
    if rule.kind not in TIME_LIMIT_KINDS:
        return _count(rule.tres, amount)
    return format_elapsed(amount) if rule.tres == JOB_COUNT else f"{round(amount / 60)} {_short(rule.tres)}-minutes"


def _count(tres: str, amount: float) -> str:
    if tres == "mem":
        return f"{format_memory(ceil(amount - TOLERANCE))} of memory"
    whole = round(amount)
    if tres in _NOUNS and abs(amount - whole) < TOLERANCE:
        return counted(whole, _NOUNS[tres])
    return f"{round(amount, 3):.15g} {_short(tres)}"


def _short(tres: str) -> str:
    return _NOUNS.get(tres) or tres.rpartition("/")[2]


def _fellows(case: Case, rule: TresLimit, claim: TresRequest) -> Iterator[Line]:
    """The running jobs that count against the limit, and the start once enough of them have ended."""
    cluster, stakes = case.cluster, case.cluster.limits.jobs
    fellows: list[tuple[Job, float]] = []
    for _, other in cluster.timeline.ends:
        if other in stakes and rule.group in stakes[other].groups and (count := stakes[other].tres.get(rule.tres)):
            fellows.append((cluster.jobs[other], count))
    yield from few(case.holder(job, _count(rule.tres, count)) for job, count in fellows)
    if rule.kind is not LimitKind.IN_USE:
        yield Line(START, "when these have less time left")
        return
    excess = sum(count for _, count in fellows) + claim.tres.get(rule.tres, 0) - rule.amount
    for job, count in fellows:
        if excess > TOLERANCE:
            case.earliest, excess = cluster.timeline.end_of[job.id], excess - count
    yield from room.start(case)
