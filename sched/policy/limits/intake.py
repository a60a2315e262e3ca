"""What the limits mean for a job when it is submitted or updated."""

from collections.abc import Collection, Hashable, Iterator

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.fairshare import tres
from batchyard.sched.policy.limits.claims import TOLERANCE, TresRequest, cost_per_unit, used_up, violates_alone
from batchyard.sched.policy.limits.rules import TIME_LIMIT_KINDS, EffectiveLimits, LimitKind
from batchyard.sched.state.cluster import ClusterState

VIOLATION = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def fitted(cluster: ClusterState, spec: JobSpec, uid: int) -> JobSpec:
    """Where the user left the time limit or the number of nodes open, the limits narrow it."""
    for terms, partition in _terms(cluster, spec, uid):
        if not terms.running:
            continue
        claim = _claim(cluster, terms, spec, partition)
        if spec.time_limit is None or spec.time_min:
            longest = _longest(cluster, claim)
            if max(60, spec.time_min) <= longest < claim.seconds:
                spec = replace(spec, time_limit=int(longest))
        sizes = (rule for rule in terms.running if rule.measure in (LimitKind.SIZE, LimitKind.HELD))
        most = int(min((rule.amount for rule in sizes if rule.tres == "node"), default=0))
        if claim.tres["node"] <= most < spec.request.max_nodes:
            spec = replace(spec, request=replace(spec.request, max_nodes=most))
    return spec


def check(cluster: ClusterState, spec: JobSpec, uid: int, tasks: int, counted: Collection[Hashable]) -> None:
    """`counted` are the holders that have these tasks already."""
    reasons = []
    for terms, partition in _terms(cluster, spec, uid):
        for rule in terms.submitting:
            if rule.holder not in counted and cluster.limits.tallies[rule.holder].submitted + tasks > rule.amount:
                raise Refused(VIOLATION, rule.reason)
        reasons.append(_denial(cluster, _claim(cluster, terms, spec, partition)) if terms.denies else "")
    if reasons and (any if cluster.settings.enforce_part_limits == "ALL" else all)(reasons):
        raise Refused(VIOLATION, next(filter(None, reasons)))


def _terms(cluster: ClusterState, spec: JobSpec, uid: int) -> Iterator[tuple[EffectiveLimits, PartitionConf]]:
    for partition in filter(None, map(cluster.node_table.partitions.get, spec.partitions)):
        yield cluster.limits.terms(spec, uid, partition), partition


def _claim(cluster: ClusterState, terms: EffectiveLimits, spec: JobSpec, partition: PartitionConf) -> TresRequest:
    return cluster.limits.claim(terms, spec, tres.sched_class_in(cluster, spec, partition))


def _longest(cluster: ClusterState, claim: TresRequest) -> float:
    """In seconds, and whole minutes."""
    timed = (rule for rule in claim.terms.running if rule.measure in TIME_LIMIT_KINDS)
    rates = ((rule, claim.tres.get(rule.tres, 0) * cost_per_unit(cluster, rule, claim.terms, 1)) for rule in timed)
    return min(((rule.amount / rate + TOLERANCE) // 60 * 60 for rule, rate in rates if rate), default=claim.seconds)


def _denial(cluster: ClusterState, claim: TresRequest) -> str:
    for rule in claim.terms.running:
        spent = rule.measure is LimitKind.TIME_USED and claim.tres.get(rule.tres) and used_up(cluster, rule)
        if spent or violates_alone(cluster, rule, claim):
            return rule.reason
    return ""
