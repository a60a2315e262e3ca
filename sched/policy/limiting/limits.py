"""What the scheduler asks about the limits of associations and QOS."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from batchyard.sched.model.job import Job
from batchyard.sched.policy.limiting.claims import Claim, breaks_alone, breaks_with
from batchyard.sched.policy.limiting.enforcement import CLOCK
from batchyard.sched.policy.limiting.rules import Measure, Terms
from batchyard.sched.policy.shares import tres
from batchyard.sched.scheduling.outlook import Grant
from batchyard.sched.scheduling.queue import Wait
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.timeline import LICENSES, Plan
from batchyard.sched.world import World

THRESHOLD = "QOSUsageThreshold"


class Breach(NamedTuple):
    reason: str
    cause: Hashable
    timed: bool = True  # time alone may end it


def obstacle(
    world: World, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Wait | None:
    """The wait for the limit that it would break."""
    found = world.enforcement.active and breach(world, job, shape, grant, planned)
    return world.enforcement.wait(*found) if found else None


def breach(
    world: World, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Breach | None:
    """Without a grant, it goes by the least that the job can come to. `planned` jobs count as running."""
    enforcement = world.enforcement
    terms = enforcement.terms(job.spec, job.owner.uid, world.fleet.partitions[shape.partition])
    if terms.threshold and world.priorities.fair_share(job) < terms.threshold:
        return Breach(THRESHOLD, CLOCK)
    if not terms.running:
        return None
    claim = claim_of(world, job, terms, shape, grant)
    others = [_planned(world, plan) for plan in planned if plan.job != job.id and plan.job in world.queue.places]
    for rule in terms.running:
        if grant and breaks_alone(world, rule, claim):  # another time, it may be placed on other nodes
            return Breach(rule.reason, CLOCK)
        fellows = [other for other in others if rule.holder in other.terms.holders]
        if breaks_with(world, rule, claim, tally := enforcement.tallies[rule.holder], fellows):
            return Breach(rule.reason, tally, timed=rule.measure is not Measure.HELD)
    return None


def claim_of(world: World, job: Job, terms: Terms, shape: Shape, grant: Grant | None) -> Claim:
    least = world.enforcement.claim(terms, job.spec, shape)
    if not grant:
        return least
    partition = world.fleet.partitions[shape.partition]
    each = any(rule.measure is Measure.NODE_SIZE for rule in terms.running)
    nodes = {share.node: tres.held(world, partition, (share,)) if each else {} for share in grant.placement}
    return Claim(terms, tres.held(world, partition, *grant), least.seconds, nodes)


def _planned(world: World, plan: Plan) -> Claim:
    job = world.jobs[plan.job]
    terms = world.enforcement.terms(job.spec, job.owner.uid, world.fleet.partitions[plan.lane.shape.partition])
    nodes: dict[str, dict[str, float]] = {name: {} for name in plan.shares if name != LICENSES}
    return Claim(terms, tres.planned(world, plan), plan.end - plan.start, nodes)
