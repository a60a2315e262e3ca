"""What the scheduler asks about the limits of associations and QOS."""

from collections.abc import Sequence

from batchyard.sched.model.job import Job
from batchyard.sched.policy.shares import tres
from batchyard.sched.policy.shares.claims import Claim, breaks_alone, breaks_with
from batchyard.sched.policy.shares.enforcement import CLOCK
from batchyard.sched.policy.shares.rules import Measure
from batchyard.sched.scheduling.outlook import Grant
from batchyard.sched.scheduling.queue import Wait
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.timeline import LICENSES, Plan
from batchyard.sched.world import World


def obstacle(
    world: World, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Wait | None:
    """Without a grant, it goes by the least that the job can come to. `planned` jobs count as running."""
    enforcement = world.enforcement
    if not enforcement.active:
        return None
    partition = world.fleet.partitions[shape.partition]
    terms = enforcement.terms(job.spec, job.owner.uid, partition)
    if terms.threshold and world.priorities.fair_share(job) < terms.threshold:
        return enforcement.wait("QOSUsageThreshold", CLOCK)
    if not terms.running:
        return None
    claim = enforcement.claim(terms, job.spec, shape)
    if grant:
        each = any(rule.measure is Measure.NODE_SIZE for rule in terms.running)
        nodes = {share.node: tres.held(world, partition, (share,)) if each else {} for share in grant.placement}
        claim = Claim(terms, tres.held(world, partition, *grant), claim.seconds, nodes)
    others = [_planned(world, plan) for plan in planned if plan.job != job.id and plan.job in world.queue.places]
    for rule in terms.running:
        if grant and breaks_alone(world, rule, claim):  # another time, it may be placed on other nodes
            return enforcement.wait(rule.reason, CLOCK)
        fellows = [other for other in others if rule.holder in other.terms.holders]
        if breaks_with(world, rule, claim, tally := enforcement.tallies[rule.holder], fellows):
            return enforcement.wait(rule.reason, tally, timed=rule.measure is not Measure.HELD)
    return None


def _planned(world: World, plan: Plan) -> Claim:
    job = world.jobs[plan.job]
    terms = world.enforcement.terms(job.spec, job.owner.uid, world.fleet.partitions[plan.lane.shape.partition])
    nodes: dict[str, dict[str, float]] = {name: {} for name in plan.shares if name != LICENSES}
    return Claim(terms, tres.planned(world, plan), plan.end - plan.start, nodes)
