"""What the scheduler asks about the limits of associations and QOS."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import NodeAllocation, Selection
from batchyard.sched.policy.fairshare import tres
from batchyard.sched.policy.limits import gpus
from batchyard.sched.policy.limits.claims import TresRequest, violates_alone, violates_with_others
from batchyard.sched.policy.limits.enforcement import CLOCK
from batchyard.sched.policy.limits.rules import EffectiveLimits, LimitKind
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES, BackfillReservation

THRESHOLD = "QOSUsageThreshold"


class LimitViolation(NamedTuple):
    reason: str
    cause: Hashable
    timed: bool = True  # time alone may end it


def block_on_limit(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    grant: Selection | None = None,
    planned: Sequence[BackfillReservation] = (),
) -> Blocked | None:
    """The wait for the limit that it would break, which may be its array's throttle."""
    if job.spec.array_throttle and (wait := arrays.check_throttle(cluster, job, planned)):
        return wait
    found = cluster.limits.active and find_violation(cluster, job, sched_class, grant, planned)
    return cluster.limits.wait(*found) if found else None


def find_violation(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    grant: Selection | None = None,
    planned: Sequence[BackfillReservation] = (),
) -> LimitViolation | None:
    """Without a grant, it goes by the least that the job can come to. `planned` jobs count as running."""
    enforcement = cluster.limits
    terms = enforcement.terms(job.spec, job.owner.uid, cluster.node_table.partitions[sched_class.partition])
    if terms.threshold and cluster.priorities.fair_share(job) < terms.threshold:
        return LimitViolation(THRESHOLD, CLOCK)
    if not terms.running:
        return None
    claim = tres_request(cluster, job, terms, sched_class, grant)
    others = [
        _planned(cluster, plan) for plan in planned if plan.job != job.id and plan.job in cluster.queue.classes_of
    ]
    for rule in terms.running:
        if grant and violates_alone(cluster, rule, claim):  # another time, it may be placed on other nodes
            return LimitViolation(rule.reason, CLOCK)
        fellows = [other for other in others if rule.holder in other.terms.holders]
        if violates_with_others(cluster, rule, claim, tally := enforcement.tallies[rule.holder], fellows):
            return LimitViolation(rule.reason, tally, timed=rule.measure is not LimitKind.HELD)
    return None


def tres_request(
    cluster: ClusterState, job: Job, terms: EffectiveLimits, sched_class: SchedClass, grant: Selection | None
) -> TresRequest:
    least = cluster.limits.claim(terms, job.spec, sched_class)
    return cluster.limits.placed(least, sched_class.partition, *grant) if grant else least


def _planned(cluster: ClusterState, plan: BackfillReservation) -> TresRequest:
    job = cluster.jobs[plan.job]
    terms = cluster.limits.terms(
        job.spec, job.owner.uid, cluster.node_table.partitions[plan.job_class.sched_class.partition]
    )
    placement = [
        NodeAllocation(name, resources=resources) for name, resources in plan.by_node.items() if name != LICENSES
    ]
    shared = gpus.shared_gpus(cluster, placement)
    counted = gpus.rounded_up(tres.planned(cluster, plan), shared)
    return TresRequest(terms, counted, plan.end - plan.start, {share.node: {} for share in placement}, shared)
