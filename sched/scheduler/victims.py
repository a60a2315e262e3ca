"""Chooses the victims that must give way for a preemptor to fit. Nothing is changed here.

Every question about room goes to an AvailabilityWindow that assumes the victims gone. So the rules that choose the
victims are the rules that place the job, and the choice comes with that placement. Jobs that are leaving already count
as gone too, or every pass would preempt more.

Method: a job that fits on one node gets the cheapest set of victims among the nodes that are compared. Any other job
takes the cheapest nodes until it fits, and then spares each victim on them that it can do without.

Invariant: the job fits without the victims. Their set is minimal, unless the final check of `_spare_victims_in_place`
fails, and for a job on one node it is optimal within the bounded search.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice
from math import inf
from typing import NamedTuple

from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import preemption
from batchyard.sched.policy.preemption import PreemptMode
from batchyard.sched.scheduler.availability import Assume, AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.pending_queue import JobClass

_EXTRA_NODES = 64  # that are compared, beyond those that the job needs
_MAX_EXHAUSTIVE = 6  # with up to so many candidates on a node, every set of them is tried

Victims = dict[int, PreemptMode]  # by job id
_Cost = tuple[float, ...]  # of a set of victims; the lowest is best


class VictimChoice(NamedTuple):
    victims: Victims
    selection: Selection  # what the preemptor gets when they have given way
    starts_at_once: bool  # no job has to leave first

    @property
    def evicts(self) -> bool:
        """Whether some victim is cancelled or requeued."""
        return any(mode is not PreemptMode.SUSPEND for mode in self.victims.values())


class _PreemptableNode(NamedTuple):
    """A node on which preemption makes room for at least a part of the job."""

    node: Node
    candidates: Victims


class _VictimLoss(NamedTuple):
    """What preempting one job costs."""

    class_priority: int
    gpus: float
    cpus: int
    elapsed: float


class VictimSearch:
    """One search, for a job that does not fit on these nodes as things are. Without `may_evict` it only suspends."""

    def __init__(
        self, cluster: ClusterState, job: Job, job_class: JobClass, nodes: NodeBitmap, may_evict: bool
    ) -> None:
        self.first_exemption_end = inf  # when PreemptExemptTime ends for a job that the search had to pass over
        self._cluster = cluster
        self._job = job
        self._sched_class = job_class.sched_class
        self._duration = job_class.key.duration
        self._may_evict = may_evict
        self._priority_by_preemption_class = preemption.preemptable_classes(cluster, job, job_class.sched_class)
        self._losses: dict[int, _VictimLoss] = {}  # a cache, by job id
        ends = cluster.timeline.ends
        past_their_end = (job_id for _, job_id in islice(ends, bisect_right(ends, (cluster.now, inf))))
        self._leaving = dict.fromkeys((*cluster.preemption.leaving, *past_their_end), Assume.ENDED)
        self._nodes = nodes & self._window_without({}).access.nodes

    def choose(self) -> VictimChoice | None:
        victims = self._minimal_victims()
        if victims is None:
            return None
        only_suspends = all(mode is PreemptMode.SUSPEND for mode in victims.values())
        if only_suspends and (choice := self.start_at_once(victims)):
            return choice
        selection = self._fit_without(victims)
        return VictimChoice(victims, selection, starts_at_once=False) if selection else None

    def start_at_once(self, suspended: Victims) -> VictimChoice | None:
        """The choice with which the job starts now, if suspending these is enough while no other job has left."""
        now = self._cluster.now
        assumed = dict.fromkeys(suspended, Assume.SUSPENDED)
        window = AvailabilityWindow(self._cluster, self._job, self._sched_class, now, now + self._duration, (), assumed)
        selection = window.choose(self._nodes_with_room(assumed))
        return VictimChoice(suspended, selection, starts_at_once=True) if selection else None

    # The search.

    def _minimal_victims(self) -> Victims | None:
        """The result is empty if the jobs that are leaving make enough room, and None if no victims would."""
        resolved = self._sched_class.resolved
        if self._leaving and self._fit_without({}):
            return {}
        license_holders = self._candidates_for_licenses()
        if license_holders is None:
            return None
        further_nodes = self._preemptable_nodes()
        compared = list(islice(further_nodes, _EXTRA_NODES + 2 * max(resolved.min_nodes, resolved.tasks)))
        if resolved.min_nodes == 1:
            victims = self._cheapest_on_one_node(compared, license_holders)
            if victims is not None:
                return self._spare_victims(victims, ALL_BITS)

        def victims_on_first(count: int) -> Victims:
            victims = dict(license_holders)
            for each in compared[:count]:
                victims |= each.candidates
            return victims

        def is_enough(count: int) -> bool:
            return bool(self._fit_without(victims_on_first(count)))

        compared.sort(key=lambda each: self._cost(each.candidates))
        if not is_enough(len(compared)):
            further = list(further_nodes)
            compared += further
            if not further or not is_enough(len(compared)):
                return None
        needed = bisect_left(range(len(compared)), True, key=is_enough)
        return self._spare_victims_in_place(victims_on_first(needed))

    def _candidates_for_licenses(self) -> Victims | None:
        """None if the job lacks licenses and may not reclaim them. A suspended job would keep its licenses."""
        cluster = self._cluster
        if not self._window_without({}).lacks_licenses():
            return {}
        if (
            "reclaim_licenses" not in cluster.settings.preempt_parameters
            or self._sched_class.resolved.request.any_license
        ):
            return None
        candidates = self._candidates_among(cluster.licenses.holders)
        return {job_id: mode for job_id, mode in candidates.items() if mode is not PreemptMode.SUSPEND}

    def _preemptable_nodes(self) -> Iterator[_PreemptableNode]:
        """The nodes that the job names come first, and then those of the jobs in the lowest preemption classes."""
        cluster = self._cluster
        lowest_first = sorted(self._priority_by_preemption_class, key=self._priority_by_preemption_class.__getitem__)
        job_ids = (job_id for name in lowest_first for job_id in cluster.preemption.running.get(name, ()))
        unseen = self._nodes
        for nodes in chain([self._sched_class.required], map(self._nodes_denied_by, job_ids)):
            if not unseen:
                return
            if not nodes & unseen:
                continue
            for node in cluster.node_table.in_order(nodes & unseen):
                candidates = self._candidates_among(self._jobs_denying(node))
                if candidates and self._window_without(candidates).node_fit(node):
                    yield _PreemptableNode(node, candidates)
            unseen &= ~nodes

    def _nodes_denied_by(self, job_id: int) -> NodeBitmap:
        """Where a running job may be in the way: on its own nodes, and under --exclusive=topo on their neighbours."""
        cluster = self._cluster
        nodes = cluster.node_table.blocked_by_job.get(job_id) or cluster.allocations[job_id].nodes
        return self._sched_class.topology.with_leaves_of(nodes) if self._sched_class.exclusive_topo else nodes

    def _jobs_denying(self, node: Node) -> list[int]:
        """The converse of `_nodes_denied_by`."""
        node_table = self._cluster.node_table
        nodes = self._sched_class.topology.with_leaves_of(node.bit) if self._sched_class.exclusive_topo else node.bit
        holders = [job_id for each in node_table.nodes_of(nodes) for job_id in each.resources.holders]
        return holders + [job_id for job_id, blocked in node_table.blocked_by_job.items() if blocked & nodes]

    def _cheapest_on_one_node(self, compared: list[_PreemptableNode], license_holders: Victims) -> Victims | None:
        best: Victims | None = None
        for node, candidates in compared:
            all_of_them = license_holders | candidates
            if len(candidates) <= _MAX_EXHAUSTIVE:
                sizes = range(len(candidates) + 1)
                sets = [
                    license_holders | dict(each) for size in sizes for each in combinations(candidates.items(), size)
                ]
            elif self._fit_without(all_of_them, node.bit):
                sets = [self._spare_victims(all_of_them, node.bit)]
            else:
                continue
            best_cost = (inf,) if best is None else self._cost(best)
            cheaper = sorted((each for each in sets if self._cost(each) < best_cost), key=self._cost)
            if cheaper and self._fit_without(all_of_them, node.bit):
                best = next((each for each in cheaper if self._fit_without(each, node.bit)), best)
        return best

    def _spare_victims(self, victims: Victims, nodes: NodeBitmap) -> Victims:
        """Spares each victim that the job can do without on these nodes, the costliest first."""
        for spared in self._costliest_first(victims):
            rest = {job_id: mode for job_id, mode in victims.items() if job_id != spared}
            if self._fit_without(rest, nodes):
                victims = rest
        return victims

    def _spare_victims_in_place(self, victims: Victims) -> Victims | None:
        """As `_spare_victims`, on the nodes that the job would get, and without the allocator where that is possible.

        The shortcuts look only at a victim's own nodes, so the result is checked once as a whole. If the job does not
        fit then, no victim is spared.
        """
        cluster = self._cluster
        sched_class = self._sched_class
        selection = self._fit_without(victims)
        if not selection:
            return None
        nodes = cluster.node_table.bitmap_of(allocation.node for allocation in selection.placement)
        if sched_class.exclusive_topo or not cluster.node_table.blocked_by_job.keys().isdisjoint(victims):
            return self._spare_victims(victims, nodes)  # a victim may be in the way from a node that the job leaves
        needs_every_node = len(selection.placement) == sched_class.resolved.min_nodes
        # If every node takes the same fixed part of the job, the job fits as long as each node has room for that part.
        each_node_decides = (
            needs_every_node and sched_class.resolved.nothing_to_divide and sched_class.needs_no_licenses
        )
        assumed = self._assumptions(victims)
        window = self._window(victims, assumed)

        def still_fits(victim_nodes: NodeBitmap) -> bool:
            if needs_every_node and not all(map(window.node_fit, cluster.node_table.in_order(victim_nodes))):
                return False
            # A victim that has none of these nodes can only have been in the way of the job's licenses.
            is_elsewhere = sched_class.needs_no_licenses and not victim_nodes
            return each_node_decides or is_elsewhere or bool(window.choose(nodes))

        needed = dict(victims)
        for job_id in self._costliest_first(victims):
            assumption = assumed.pop(job_id)  # from here on the window counts the job as running
            if still_fits(cluster.allocations[job_id].nodes & nodes):
                del needed[job_id]
            else:
                assumed[job_id] = assumption
        return needed if self._fit_without(needed) else victims

    # Who may be a victim.

    def _candidates_among(self, job_ids: Iterable[int]) -> Victims:
        modes = {job_id: self._mode_for(self._cluster.jobs[job_id]) for job_id in job_ids}
        return {job_id: mode for job_id, mode in modes.items() if mode}

    def _mode_for(self, victim: Job) -> PreemptMode | None:
        """How the job could be preempted now, if it could. A heterogeneous job is preempted whole, or not at all."""
        if not (victim.het_id and victim.active):
            return self._own_mode(victim)
        modes = [self._own_mode(each) for each in self._cluster.components_of(victim) if each.active]
        return next(mode for mode in PreemptMode if mode in modes) if all(modes) else None

    def _own_mode(self, victim: Job) -> PreemptMode | None:
        cluster = self._cluster
        if not victim.active or victim.grace_end_time:
            return None
        if preemption.preemption_class(cluster, victim) not in self._priority_by_preemption_class:
            return None
        mode = preemption.preempt_mode(cluster, victim, self._job)
        if mode is None:
            return None
        if mode is PreemptMode.SUSPEND:
            return mode if victim.state is JobState.RUNNING else None
        exemption_end = preemption.exempt_until(cluster, victim)
        if exemption_end > cluster.now:
            self.first_exemption_end = min(self.first_exemption_end, exemption_end)
            return None
        return mode if self._may_evict and self._leaves_before_deadline(victim) else None

    def _leaves_before_deadline(self, victim: Job) -> bool:
        spec = self._job.spec
        last_start = spec.deadline - (spec.time_min or spec.time_limit or 0)
        return not spec.deadline or self._cluster.now + self._seconds_to_leave([victim.id]) < last_start

    def _seconds_to_leave(self, evicted: list[int]) -> float:
        """The longest wait for these victims, and for the jobs that are leaving already.

        With nobody to evict, the job is taken to start now: the main pass tries it afresh when the others have left.
        """
        cluster = self._cluster
        if not evicted:
            return 0
        graces: list[float] = [preemption.grace_time(cluster, cluster.jobs[job_id]) for job_id in evicted]
        graces += [grace_end - cluster.now for grace_end in cluster.preemption.leaving.values()]
        return max(graces) + cluster.settings.kill_wait

    # What the victims would free.

    def _assumptions(self, victims: Victims) -> dict[int, Assume]:
        return self._leaving | {
            job_id: Assume.SUSPENDED if mode is PreemptMode.SUSPEND else Assume.ENDED
            for job_id, mode in victims.items()
        }

    def _window(self, victims: Victims, assumed: dict[int, Assume]) -> AvailabilityWindow:
        """It includes the longest wait for the victims, so that a late start runs into no advance reservation."""
        now = self._cluster.now
        wait = self._seconds_to_leave([job_id for job_id, mode in victims.items() if mode is not PreemptMode.SUSPEND])
        end = now + wait + self._duration
        return AvailabilityWindow(self._cluster, self._job, self._sched_class, now, end, (), assumed)

    def _window_without(self, victims: Victims) -> AvailabilityWindow:
        return self._window(victims, self._assumptions(victims))

    def _fit_without(self, victims: Victims, nodes: NodeBitmap = ALL_BITS) -> Selection | None:
        assumed = self._assumptions(victims)
        return self._window(victims, assumed).choose(nodes & self._nodes_with_room(assumed))

    def _nodes_with_room(self, gone: Iterable[int]) -> NodeBitmap:
        """The nodes that are worth a look: those that may have room now, and those of the jobs assumed gone."""
        cluster = self._cluster
        nodes = cluster.node_table.with_at_least(self._sched_class.min_cpus, self._sched_class.min_gpus)
        for job_id in gone:
            nodes |= cluster.allocations[job_id].nodes
        return nodes & self._nodes

    # What the victims would cost.

    def _costliest_first(self, victims: Victims) -> list[int]:
        return sorted(victims, key=lambda job_id: self._cost([job_id]), reverse=True)

    def _cost(self, job_ids: Iterable[int]) -> _Cost:
        """The lowest preemption class is best, then the fewest GPUs, CPUs and jobs, and then the least lost work."""
        class_priority = -1
        gpus = elapsed = 0.0
        cpus = count = 0
        for job_id in job_ids:
            loss = self._losses.get(job_id) or self._add_loss(job_id)
            class_priority = max(class_priority, loss.class_priority)
            gpus += loss.gpus
            cpus += loss.cpus
            count += 1
            elapsed += loss.elapsed
        if "youngest_first" in self._cluster.settings.preempt_parameters:
            return class_priority, elapsed, gpus, cpus, count
        return class_priority, gpus, cpus, count, elapsed

    def _add_loss(self, job_id: int) -> _VictimLoss:
        job = self._cluster.jobs[job_id]
        loss = self._losses[job_id] = _VictimLoss(
            class_priority=self._priority_by_preemption_class[preemption.preemption_class(self._cluster, job)],
            gpus=sum(gres.gpus for allocation in job.placement for gres in allocation.gres),
            cpus=sum(allocation.cpu_count for allocation in job.placement),
            elapsed=job.elapsed(self._cluster.now),
        )
        return loss
