"""Chooses the least that must give way for a job to fit, and makes it give way."""

import signal
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import combinations, islice
from math import inf

from batchyard.sched.fleet import Node
from batchyard.sched.jobs import control, transitions
from batchyard.sched.model.calls import Scope
from batchyard.sched.model.job import Job, State
from batchyard.sched.policy.limiting import limits
from batchyard.sched.policy.preemption.rules import SUSPEND
from batchyard.sched.scheduling import planning
from batchyard.sched.scheduling.outlook import Grant, Outlook
from batchyard.sched.scheduling.queue import Lane, Rank
from batchyard.sched.scheduling.timeline import Plan
from batchyard.sched.steps import running
from batchyard.sched.world import World

_AT_ONCE = 100  # waiting jobs whose victims' graces run together
_SPARE_NODES = 64  # that are compared, beyond those that it needs
_ALL_SUBSETS = 6  # with up to so many candidates on a node, every set of them is tried

Victims = dict[int, str]  # each with its mode


def make_room(world: World, lane: Lane, nodes: int) -> bool:
    """For the lane's first job, and for those behind it for as long as that helps. Says whether it may fit at once."""
    plans: list[Plan] = []
    for rank, each in _in_turn(lane):
        search = _Search(world, world.jobs[rank[-1]], each, nodes, plans)
        if (victims := search.least()) is None or not (grant := search.grant(victims)):
            return False
        if limits.obstacle(world, search.job, each.shape, grant, plans):
            return False
        for victim, mode in victims.items():
            if mode != SUSPEND:
                _give_notice(world, world.jobs[victim], mode, search.job)
        sleepers = {victim: mode for victim, mode in victims.items() if mode == SUSPEND}
        if sleepers and not plans and search.outlook(sleepers, leaving=False).grant(nodes):
            for job in (world.jobs[each] for each in sleepers):
                job.suspended_by, job.preempt_time = search.job.id, world.now
                control.set_suspended(world, job, True)
            return True
        plans.append(planning.plan_of(world, search.job, rank, each, search.outlook(victims), grant))
    return False


def _in_turn(lane: Lane) -> Iterator[tuple[Rank, Lane]]:
    yield lane.first(1)[0], lane  # most often that is all, so the rest is not sorted before it is wanted
    lanes = [each for _, _, each in lane.territory.turns[:_AT_ONCE]]
    turns = sorted(((rank, each) for each in lanes for rank in each.first(_AT_ONCE)), key=lambda turn: turn[0])
    yield from turns[1:_AT_ONCE]


def _give_notice(world: World, victim: Job, mode: str, job: Job) -> None:
    grace, warning = world.preemption.grace(victim), victim.spec.warning
    victim.preempt_time, victim.evict_time, victim.evict_mode = world.now, world.now + grace, mode
    world.touch(victim, f"is preempted by job {job.id}")
    if warning and "send_user_signal" in world.settings.preempt_parameters and "signal" not in victim.alerts:
        victim.alerts += ("signal",)
        running.signal_job(world, victim, warning.signal, Scope.BATCH if warning.batch_only else Scope.STEPS)
    elif grace and victim.state is State.RUNNING:
        for number in (signal.SIGCONT, signal.SIGTERM):
            running.signal_job(world, victim, number, Scope.STEPS)
    if not grace:
        transitions.evict(world, victim)


class _Search:
    def __init__(self, world: World, job: Job, lane: Lane, nodes: int, plans: list[Plan]) -> None:
        self.job, self._world, self._lane, self._nodes, self._plans = job, world, lane, nodes, plans
        self._leaving: list[int] = []
        self._below = world.preemption.classes_below(job, lane.shape)

    def outlook(self, victims: Victims, leaving: bool = True) -> Outlook:
        """Jobs that are on their way out count as gone, or every pass would evict more."""
        world, lane = self._world, self._lane
        gone = dict.fromkeys(self._leaving if leaving else (), False) | {
            job: mode == SUSPEND for job, mode in victims.items()
        }
        return Outlook(world, self.job, lane.shape, world.now, world.now + lane.key.duration, self._plans, gone)

    def grant(self, victims: Victims, nodes: int = -1) -> Grant | None:
        return self.outlook(victims).grant(self._nodes & nodes)

    def least(self) -> Victims | None:
        world, shape = self._world, self._lane.shape
        if not self._below or not self._nodes or self._fits_elsewhere():
            return None
        ended = islice(world.timeline.ends, bisect_right(world.timeline.ends, (world.now, inf)))
        self._leaving = [*world.preemption.leaving, *(job for _, job in ended)]
        if self.grant({}):
            return {}
        first: Victims = {}
        if self.outlook({}).licenses() is None:
            if "reclaim_licenses" not in world.settings.preempt_parameters or shape.demand.request.any_license:
                return None
            first = self._candidates(world.licenses.holders)
        offers = list(islice(self._offers(first), _SPARE_NODES + 2 * max(shape.demand.min_nodes, shape.demand.tasks)))
        alone = [victims for _, victims, _ in offers if victims is not None]
        if alone and shape.demand.min_nodes == 1:
            return self._pruned(min(alone, key=self._cost))
        chosen = dict(first)
        for *_, everyone in sorted(offers, key=lambda offer: self._cost(offer[1] or offer[2])):
            if self.grant(chosen):
                break
            chosen |= everyone
        return self._pruned(chosen) if self.grant(chosen) else None

    def _fits_elsewhere(self) -> bool:
        world, job = self._world, self.job
        for lane in world.queue.places[job.id]:
            if lane is not self._lane and not lane.wait and not limits.obstacle(world, job, lane.shape):
                nodes = lane.shape.nodes & (-1 if world.settings.backfill else ~self._lane.shape.nodes)
                if Outlook(world, job, lane.shape, world.now, world.now + lane.key.duration).grant(nodes):
                    return True
        return False

    def _candidates(self, holders: Iterable[int]) -> Victims:
        rules, jobs = self._world.preemption, map(self._world.jobs.__getitem__, holders)
        below = (each for each in jobs if each.active and not each.evict_time and rules.class_of(each) in self._below)
        modes = ((each, rules.mode(each, self.job)) for each in below)
        return {each.id: mode for each, mode in modes if mode and (mode != SUSPEND or each.state is State.RUNNING)}

    def _offers(self, first: Victims) -> Iterator[tuple[Node, Victims | None, Victims]]:
        """Each node where preemption makes room: the least that lets the whole job run there, and all that may go."""
        world, nodes = self._world, 0
        for name in sorted(self._below, key=self._below.__getitem__):
            for job in world.preemption.running.get(name, ()):
                fresh = world.allocations[job].nodes & self._nodes & ~nodes
                nodes |= fresh
                for node in world.fleet.in_order(fresh) if fresh else ():
                    everyone = self._candidates(node.pool.holders)
                    if everyone and self.outlook(everyone).room(node):
                        yield node, self._least_on(node, everyone, first), everyone

    def _least_on(self, node: Node, everyone: Victims, first: Victims) -> Victims | None:
        if not self.grant(first | everyone, node.bit):
            return None
        if len(everyone) > _ALL_SUBSETS:
            return self._pruned(first | everyone, node.bit)
        subsets = (dict(each) for size in range(len(everyone) + 1) for each in combinations(everyone.items(), size))
        return next(first | each for each in sorted(subsets, key=self._cost) if self.grant(first | each, node.bit))

    def _pruned(self, victims: Victims, nodes: int = -1) -> Victims:
        """Spares each that it can do without, the dearest first."""
        for job in sorted(victims, key=lambda job: self._cost({job: ""}), reverse=True):
            if self.grant(rest := {other: mode for other, mode in victims.items() if other != job}, nodes):
                victims = rest
        return victims

    def _cost(self, victims: Victims) -> tuple[float, ...]:
        """The lowest standing, then the fewest GPUs, CPUs and jobs, and then the least work that is lost."""
        world, jobs = self._world, [self._world.jobs[job] for job in victims]
        shares = [share for job in jobs for share in job.placement]
        standing = max((self._below[world.preemption.class_of(job)] for job in jobs), default=-1)
        size = sum(each.gpus for share in shares for each in share.gres), sum(s.cpu_count for s in shares), len(jobs)
        lost = sum(job.elapsed(world.now) for job in jobs)
        return (
            (standing, lost, *size)
            if "youngest_first" in world.settings.preempt_parameters
            else (standing, *size, lost)
        )
