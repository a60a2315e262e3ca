"""Whether what a job would take breaks a rule."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from batchyard.sched.model.tres import JOB_COUNT, Tres
from batchyard.sched.policy.limits import gpus
from batchyard.sched.policy.limits.gpus import GpuId, SharedGpus
from batchyard.sched.policy.limits.rules import EffectiveLimits, LimitKind, TresLimit
from batchyard.sched.policy.limits.tally import GroupUsage
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

TOLERANCE = 1e-6  # for the rounding of fractions
_HALF_MINUTE = 30  # so that a moment's decay does not let in job after job, each to be ended at once


class TresRequest(NamedTuple):
    terms: EffectiveLimits
    tres: Tres  # a GPU that it shares counts as a whole one
    seconds: float
    nodes: dict[str, Tres] | None = None  # once it is placed; their shares only if some rule asks
    shared: SharedGpus = {}  # likewise
    sched_class: SchedClass | None = None  # until it is placed


def violates_alone(cluster: ClusterState, rule: TresLimit, claim: TresRequest) -> bool:
    """Even if no other job ran, or ever had."""
    count = claim.tres.get(rule.tres, 0)
    if rule.measure is LimitKind.LEAST_SIZE:
        return not claim.nodes and count < rule.amount - TOLERANCE
    if rule.measure is LimitKind.NODE_SIZE:
        shares = claim.nodes.values() if claim.nodes else ()
        count = max((each.get(rule.tres, 0) for each in shares), default=count / claim.tres["node"])
    return count * cost_per_unit(cluster, rule, claim.terms, claim.seconds) > rule.amount + TOLERANCE


def cost_per_unit(cluster: ClusterState, rule: TresLimit, terms: EffectiveLimits, seconds: float) -> float:
    """What a job must have room for under this rule, for each unit of the TRES."""
    if rule.measure is LimitKind.TIME_USED:
        return seconds * terms.safe_factor * ("safe" in cluster.settings.enforce)
    if rule.measure is LimitKind.TIME and rule.tres == JOB_COUNT:
        return seconds
    return seconds * terms.usage_factor if rule.measure in (LimitKind.TIME, LimitKind.TIME_TO_RUN) else 1


def violates_with_others(
    cluster: ClusterState, rule: TresLimit, claim: TresRequest, tally: GroupUsage, others: Sequence[TresRequest] = ()
) -> bool:
    """Beside the jobs of the tally, and these others that are to start."""
    name, claims = rule.tres, (claim, *others)
    if not claim.tres.get(name):
        return False
    if rule.measure is LimitKind.HELD and name == "node":
        nodes = {node for each in claims for node in each.nodes or () if node not in tally.nodes}
        return len(tally.nodes) + len(nodes) > rule.amount + TOLERANCE
    if rule.measure is LimitKind.HELD:
        taken = tally.held.get(name, 0)
    elif rule.measure is LimitKind.TIME_TO_RUN:
        taken = tally.to_run(name, cluster.now)
    elif rule.measure is not LimitKind.TIME_USED:
        return False
    elif "safe" in cluster.settings.enforce:
        taken = cluster.usage.meter(rule.meter).used(name, cluster.now) + tally.to_run(name, cluster.now)
    else:
        return used_up(cluster, rule)
    return taken + _wanted(cluster, rule, claims, tally) > rule.amount + TOLERANCE


def _wanted(cluster: ClusterState, rule: TresLimit, claims: Sequence[TresRequest], tally: GroupUsage) -> float:
    """What the claims add to the tally. A shared GPU adds only what the holder does not have of it already."""
    name, wanted = rule.tres, 0.0
    by_gpu: dict[GpuId, float] = {}
    for claim in claims:
        each, shared = cost_per_unit(cluster, rule, claim.terms, claim.seconds), _shared_by(cluster, claim, name, tally)
        wanted += (claim.tres.get(name, 0) - len(shared)) * each
        for gpu in shared:
            by_gpu[gpu] = max(each, by_gpu.get(gpu, 0))
    for gpu, each in by_gpu.items():
        if rule.measure is not LimitKind.HELD:
            wanted += max(0, each - tally.gpu_to_run(name, gpu, cluster.now))
        elif gpu not in tally.shared.get(name, ()):
            wanted += 1
    return wanted


def _shared_by(cluster: ClusterState, claim: TresRequest, name: str, tally: GroupUsage) -> list[GpuId]:
    """The GPUs that the job shares. Before it is placed, at best those of the holder's that have room for it."""
    if not claim.sched_class or name not in tally.shared:
        return list(claim.shared.get(name, ()))
    return list(islice(gpus.joinable(cluster, claim.sched_class, name, tally.shared[name]), int(claim.tres[name])))


def used_up(cluster: ClusterState, rule: TresLimit) -> bool:
    return cluster.usage.meter(rule.meter).used(rule.tres, cluster.now) > rule.amount - _HALF_MINUTE
