"""What the scheduler asks about the limits of associations and QOS."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from batchyard.sched.lifecycle import throttle
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Share
from batchyard.sched.policy.fairshare import tres
from batchyard.sched.policy.limits import gpus
from batchyard.sched.policy.limits.claims import Claim, breaks_alone, breaks_with
from batchyard.sched.policy.limits.enforcement import CLOCK
from batchyard.sched.policy.limits.rules import Measure, Terms
from batchyard.sched.scheduler.outlook import Grant
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Wait
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.timeline import LICENSES, Plan

THRESHOLD = "QOSUsageThreshold"


class Breach(NamedTuple):
    reason: str
    cause: Hashable
    timed: bool = True  # time alone may end it


def obstacle(
    cluster: ClusterState, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Wait | None:
    """The wait for the limit that it would break, which may be its array's throttle."""
    if job.spec.array_throttle and (wait := throttle.obstacle(cluster, job, planned)):
        return wait
    found = cluster.enforcement.active and breach(cluster, job, shape, grant, planned)
    return cluster.enforcement.wait(*found) if found else None


def breach(
    cluster: ClusterState, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Breach | None:
    """Without a grant, it goes by the least that the job can come to. `planned` jobs count as running."""
    enforcement = cluster.enforcement
    terms = enforcement.terms(job.spec, job.owner.uid, cluster.node_table.partitions[shape.partition])
    if terms.threshold and cluster.priorities.fair_share(job) < terms.threshold:
        return Breach(THRESHOLD, CLOCK)
    if not terms.running:
        return None
    claim = claim_of(cluster, job, terms, shape, grant)
    others = [_planned(cluster, plan) for plan in planned if plan.job != job.id and plan.job in cluster.queue.places]
    for rule in terms.running:
        if grant and breaks_alone(cluster, rule, claim):  # another time, it may be placed on other nodes
            return Breach(rule.reason, CLOCK)
        fellows = [other for other in others if rule.holder in other.terms.holders]
        if breaks_with(cluster, rule, claim, tally := enforcement.tallies[rule.holder], fellows):
            return Breach(rule.reason, tally, timed=rule.measure is not Measure.HELD)
    return None


def claim_of(cluster: ClusterState, job: Job, terms: Terms, shape: Shape, grant: Grant | None) -> Claim:
    least = cluster.enforcement.claim(terms, job.spec, shape)
    return cluster.enforcement.placed(least, shape.partition, *grant) if grant else least


def _planned(cluster: ClusterState, plan: Plan) -> Claim:
    job = cluster.jobs[plan.job]
    terms = cluster.enforcement.terms(job.spec, job.owner.uid, cluster.node_table.partitions[plan.lane.shape.partition])
    placement = [Share(name, resources=resources) for name, resources in plan.shares.items() if name != LICENSES]
    shared = gpus.shared_gpus(cluster, placement)
    counted = gpus.rounded_up(tres.planned(cluster, plan), shared)
    return Claim(terms, counted, plan.end - plan.start, {share.node: {} for share in placement}, shared)
