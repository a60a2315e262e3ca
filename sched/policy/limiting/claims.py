"""Whether what a job would take breaks a rule."""

from collections.abc import Sequence
from typing import NamedTuple

from batchyard.sched.model.shares import JOBS, Tres
from batchyard.sched.policy.limiting.rules import Measure, Rule, Terms
from batchyard.sched.policy.limiting.tally import Tally
from batchyard.sched.world import World

SLACK = 1e-6  # for the rounding of fractions
_HALF_MINUTE = 30  # so that a moment's decay does not let in job after job, each to be ended at once


class Claim(NamedTuple):
    terms: Terms
    tres: Tres
    seconds: float
    nodes: dict[str, Tres] | None = None  # once it is placed; their shares only if some rule asks


def breaks_alone(world: World, rule: Rule, claim: Claim) -> bool:
    """Even if no other job ran, or ever had."""
    count = claim.tres.get(rule.tres, 0)
    if rule.measure is Measure.LEAST_SIZE:
        return not claim.nodes and count < rule.amount - SLACK
    if rule.measure is Measure.NODE_SIZE:
        shares = claim.nodes.values() if claim.nodes else ()
        count = max((each.get(rule.tres, 0) for each in shares), default=count / claim.tres["node"])
    return count * weight(world, rule, claim.terms, claim.seconds) > rule.amount + SLACK


def weight(world: World, rule: Rule, terms: Terms, seconds: float) -> float:
    """What a job must have room for under this rule, for each unit of the TRES."""
    if rule.measure is Measure.TIME_USED:
        return seconds * terms.safe_factor * ("safe" in world.settings.enforce)
    if rule.measure is Measure.TIME and rule.tres == JOBS:
        return seconds
    return seconds * terms.usage_factor if rule.measure in (Measure.TIME, Measure.TIME_TO_RUN) else 1


def breaks_with(world: World, rule: Rule, claim: Claim, tally: Tally, others: Sequence[Claim] = ()) -> bool:
    """Beside the jobs of the tally, and these others that are to start."""
    name, claims = rule.tres, (claim, *others)
    if not claim.tres.get(name):
        return False
    if rule.measure is Measure.HELD and name == "node":
        nodes = {node for each in claims for node in each.nodes or () if node not in tally.nodes}
        return len(tally.nodes) + len(nodes) > rule.amount + SLACK
    if rule.measure is Measure.HELD:
        taken = tally.held.get(name, 0)
    elif rule.measure is Measure.TIME_TO_RUN:
        taken = tally.to_run(name, world.now)
    elif rule.measure is not Measure.TIME_USED:
        return False
    elif "safe" in world.settings.enforce:
        taken = world.ledger.meter(rule.meter).read(name, world.now) + tally.to_run(name, world.now)
    else:
        return used_up(world, rule)
    wanted = sum(each.tres.get(name, 0) * weight(world, rule, each.terms, each.seconds) for each in claims)
    return taken + wanted > rule.amount + SLACK


def used_up(world: World, rule: Rule) -> bool:
    return world.ledger.meter(rule.meter).read(rule.tres, world.now) > rule.amount - _HALF_MINUTE
