"""Chooses the least that must give way for a job to fit. It changes nothing.

Every question about room goes to an Outlook in which the victims are gone, so the rules that choose the victims are the
rules that place the job, and the choice comes with that placement. Jobs that are already leaving count as gone too, or
every pass would preempt more.

A job that fits on one node gets the cheapest set of victims among the nodes that are compared. Any other job takes the
cheapest nodes until it fits, and then spares each victim on them that it can do without.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import combinations, islice
from math import inf
from typing import NamedTuple

from batchyard.sched.lifecycle import limit_enforcement
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy.preemption import SUSPEND
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.pending_queue import JobClass

_SPARE_NODES = 64  # that are compared, beyond those that it needs
_ALL_SUBSETS = 6  # with up to so many candidates on a node, every set of them is tried

Victims = dict[int, str]  # each with its mode
Cost = tuple[float, ...]


class Choice(NamedTuple):
    victims: Victims
    grant: Selection  # what the job gets when they have given way
    at_once: bool  # no job has to leave first

    @property
    def evicts(self) -> bool:
        return any(mode != SUSPEND for mode in self.victims.values())


class _Offer(NamedTuple):
    """A node on which preemption makes room for at least a part of the job."""

    node: Node
    candidates: Victims


class _Loss(NamedTuple):
    """What preempting one job costs."""

    standing: int
    gpus: float
    cpus: int
    seconds: float


def choose(cluster: ClusterState, job: Job, job_class: JobClass, nodes: int) -> Choice | None:
    """For a job that does not fit on these nodes as things are."""
    if (
        not nodes
        or not cluster.preemption.classes_below(job, job_class.sched_class)
        or _fits_elsewhere(cluster, job, job_class)
    ):
        return None
    return _Search(cluster, job, job_class, nodes, may_evict=True).choice()


def confirm(cluster: ClusterState, job: Job, job_class: JobClass, nodes: int) -> Choice | None:
    """For a job that has given notice to its victims, and may now only suspend others."""
    search = _Search(cluster, job, job_class, nodes, may_evict=False)
    return search.choice_at_once({}) or search.choice()


def _fits_elsewhere(cluster: ClusterState, job: Job, job_class: JobClass) -> bool:
    for other in cluster.queue.classes_of[job.id]:
        if other is job_class or other.blocked or limit_enforcement.block_on_limit(cluster, job, other.sched_class):
            continue
        nodes = (
            other.sched_class.nodes
            if cluster.settings.backfill
            else other.sched_class.nodes & ~job_class.sched_class.nodes
        )
        if AvailabilityWindow(cluster, job, other.sched_class, cluster.now, cluster.now + other.key.duration).grant(
            nodes
        ):
            return True
    return False


class _Search:
    def __init__(self, cluster: ClusterState, job: Job, job_class: JobClass, nodes: int, may_evict: bool) -> None:
        self._cluster, self._job, self._lane = cluster, job, job_class
        self._may_evict = may_evict
        self._below = cluster.preemption.classes_below(job, job_class.sched_class)
        self._losses: dict[int, _Loss] = {}
        ends = cluster.timeline.ends
        overdue = (other for _, other in islice(ends, bisect_right(ends, (cluster.now, inf))))
        self._leaving = dict.fromkeys((*cluster.preemption.leaving, *overdue), False)
        self._nodes = nodes & self._outlook({}).access.nodes

    def choice(self) -> Choice | None:
        victims = self._least()
        if victims is None:
            return None
        if all(mode == SUSPEND for mode in victims.values()) and (choice := self.choice_at_once(victims)):
            return choice
        grant = self._grant(victims)
        return Choice(victims, grant, at_once=False) if grant else None

    def choice_at_once(self, suspended: Victims) -> Choice | None:
        cluster, job_class = self._cluster, self._lane
        gone = dict.fromkeys(suspended, True)
        outlook = AvailabilityWindow(
            cluster, self._job, job_class.sched_class, cluster.now, cluster.now + job_class.key.duration, gone=gone
        )
        grant = outlook.grant(self._with_room(gone))
        return Choice(suspended, grant, at_once=True) if grant else None

    def _least(self) -> Victims | None:
        cluster, demand = self._cluster, self._lane.sched_class.resolved
        if self._leaving and self._grant({}):
            return {}
        licensees: Victims = {}
        if self._outlook({}).licenses() is None:
            if "reclaim_licenses" not in cluster.settings.preempt_parameters or demand.request.any_license:
                return None
            licensees = {
                job: mode for job, mode in self._candidates(cluster.licenses.holders).items() if mode != SUSPEND
            }
        offers = self._offers()
        compared = list(islice(offers, _SPARE_NODES + 2 * max(demand.min_nodes, demand.tasks)))
        if demand.min_nodes == 1 and (victims := self._cheapest_on_one_node(compared, licensees)) is not None:
            return self._pruned(victims, -1)
        compared.sort(key=lambda offer: self._cost(offer.candidates))
        if not self._grant(_united(licensees, compared)):
            further = list(offers)
            compared += further
            if not further or not self._grant(_united(licensees, compared)):
                return None
        counts = range(len(compared))
        needed = bisect_left(counts, True, key=lambda count: bool(self._grant(_united(licensees, compared[:count]))))
        return self._pruned_in_place(_united(licensees, compared[:needed]))

    def _candidates(self, holders: Iterable[int]) -> Victims:
        """Those of these jobs that it may preempt now."""
        rules, found = self._cluster.preemption, Victims()
        for other in map(self._cluster.jobs.__getitem__, holders):
            if not other.active or other.grace_end_time or rules.class_of(other) not in self._below:
                continue
            mode = rules.mode(other, self._job)
            possible = other.state is JobState.RUNNING if mode == SUSPEND else mode and self._may_evict
            if possible and (mode == SUSPEND or self._can_wait_for(other)):
                found[other.id] = mode
        return found

    def _can_wait_for(self, victim: Job) -> bool:
        spec = self._job.spec
        last_start = spec.deadline - (spec.time_min or spec.time_limit or 0)
        return not spec.deadline or self._cluster.now + self._time_to_leave([victim.id]) < last_start

    def _time_to_leave(self, evicted: list[int]) -> float:
        cluster = self._cluster
        if not evicted:
            return 0
        graces: list[float] = [cluster.preemption.grace(cluster.jobs[victim]) for victim in evicted]
        graces += [time - cluster.now for time in cluster.preemption.leaving.values()]
        return max(graces) + cluster.settings.kill_wait

    def _offers(self) -> Iterator[_Offer]:
        """The nodes that it names come first, and then those of the lowest classes."""
        cluster, left = self._cluster, self._nodes
        classes = sorted(self._below, key=self._below.__getitem__)
        jobs = (job for name in classes for job in cluster.preemption.running.get(name, ()))
        groups = (cluster.allocations[job].nodes for job in jobs)
        group: int | None = self._lane.sched_class.required
        while left and group is not None:
            for node in cluster.node_table.in_order(group & left) if group & left else ():
                candidates = self._candidates(node.resources.holders)
                if candidates and self._outlook(candidates).room(node):
                    yield _Offer(node, candidates)
            left &= ~group
            group = next(groups, None)

    def _cheapest_on_one_node(self, offers: list[_Offer], licensees: Victims) -> Victims | None:
        best: Victims | None = None
        for node, candidates in offers:
            if len(candidates) > _ALL_SUBSETS:
                if not self._grant(licensees | candidates, node.bit):
                    continue
                sets = [self._pruned(licensees | candidates, node.bit)]
            else:
                sizes = range(len(candidates) + 1)
                sets = [licensees | dict(each) for size in sizes for each in combinations(candidates.items(), size)]
            bound = (inf,) if best is None else self._cost(best)
            cheaper = sorted((each for each in sets if self._cost(each) < bound), key=self._cost)
            if cheaper and self._grant(licensees | candidates, node.bit):
                best = next((each for each in cheaper if self._grant(each, node.bit)), best)
        return best

    def _pruned(self, victims: Victims, nodes: int) -> Victims:
        """Spares each victim that it can do without on these nodes, the dearest first."""
        for job in self._dearest_first(victims):
            rest = {other: mode for other, mode in victims.items() if other != job}
            if self._grant(rest, nodes):
                victims = rest
        return victims

    def _pruned_in_place(self, victims: Victims) -> Victims | None:
        """As `_pruned`, on the nodes that the job would now get. Mostly a look at a victim's own nodes decides."""
        cluster, sched_class = self._cluster, self._lane.sched_class
        if not (grant := self._grant(victims)):
            return None
        nodes = cluster.node_table.bitmap_of(share.node for share in grant.placement)
        every_node_counts = len(grant.placement) == sched_class.resolved.min_nodes
        room_is_enough = every_node_counts and sched_class.resolved.nothing_to_divide and sched_class.needs_no_licenses
        gone, kept = self._gone(victims), dict(victims)
        outlook = self._outlook(victims, gone)
        for job in self._dearest_first(victims):
            suspended = gone.pop(job)
            shared = cluster.allocations[job].nodes & nodes
            if every_node_counts and not all(map(outlook.room, cluster.node_table.in_order(shared))):
                gone[job] = suspended
            elif room_is_enough or (sched_class.needs_no_licenses and not shared) or outlook.grant(nodes):
                del kept[job]
            else:
                gone[job] = suspended
        return kept if self._grant(kept) else victims

    def _gone(self, victims: Victims) -> dict[int, bool]:
        return self._leaving | {job: mode == SUSPEND for job, mode in victims.items()}

    def _outlook(self, victims: Victims, gone: dict[int, bool] | None = None) -> AvailabilityWindow:
        """It reaches to the job's end after the longest wait for these victims, so that no reservation is met then."""
        cluster, job_class = self._cluster, self._lane
        wait = self._time_to_leave([job for job, mode in victims.items() if mode != SUSPEND])
        end = cluster.now + wait + job_class.key.duration
        return AvailabilityWindow(
            cluster, self._job, job_class.sched_class, cluster.now, end, gone=gone or self._gone(victims)
        )

    def _grant(self, victims: Victims, nodes: int = -1) -> Selection | None:
        gone = self._gone(victims)
        return self._outlook(victims, gone).grant(nodes & self._with_room(gone))

    def _with_room(self, gone: Iterable[int]) -> int:
        """The nodes that are worth a look."""
        cluster, sched_class = self._cluster, self._lane.sched_class
        nodes = cluster.node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
        for job in gone:
            nodes |= cluster.allocations[job].nodes
        return nodes & self._nodes

    def _dearest_first(self, victims: Victims) -> list[int]:
        return sorted(victims, key=lambda job: self._cost([job]), reverse=True)

    def _cost(self, victims: Iterable[int]) -> Cost:
        """The lowest standing, then the fewest GPUs, CPUs and jobs, and then the least work that is lost."""
        standing, gpus, cpus, count, seconds = -1, 0.0, 0, 0, 0.0
        for job in victims:
            loss = self._losses.get(job) or self._losses.setdefault(job, self._loss(self._cluster.jobs[job]))
            standing = max(standing, loss.standing)
            gpus += loss.gpus
            cpus += loss.cpus
            count += 1
            seconds += loss.seconds
        if "youngest_first" in self._cluster.settings.preempt_parameters:
            return standing, seconds, gpus, cpus, count
        return standing, gpus, cpus, count, seconds

    def _loss(self, job: Job) -> _Loss:
        standing = self._below[self._cluster.preemption.class_of(job)]
        gpus = sum(each.gpus for share in job.placement for each in share.gres)
        cpus = sum(share.cpu_count for share in job.placement)
        return _Loss(standing, gpus, cpus, job.elapsed(self._cluster.now))


def _united(licensees: Victims, offers: list[_Offer]) -> Victims:
    victims = dict(licensees)
    for offer in offers:
        victims |= offer.candidates
    return victims
