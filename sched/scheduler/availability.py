"""What one job could have over one stretch of time.

That is what stays free throughout beside the running jobs, the reservations, the plans that it is given, and what is
kept for preemptors. Every start, plan and choice of victims asks here, so all go by the same rules.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import reduce
from math import inf
from operator import or_

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import NO_BITS
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Placement, Resources, Selection
from batchyard.sched.policy import licenses, oversubscribe, reservation_access
from batchyard.sched.policy.limits import gpus_within_limits
from batchyard.sched.policy.oversubscribe import Holder
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import FOREVER, LICENSES, BackfillReservation

_NOBODY: Mapping[int, bool] = {}


def is_same_for_all_users(cluster: ClusterState, sched_class: SchedClass) -> bool:
    """Whether what a job of this sched_class could have depends only on its times."""
    preempting = cluster.preemption.suspended_victims or cluster.timeline.nominations
    return not (
        sched_class.depends_on_cotenants
        or cluster.node_table.any_exclusive_user
        or cluster.reservations.by_name
        or preempting
    )


class AvailabilityWindow:
    """`gone` are running jobs to count as ended, or where it says True, as suspended."""

    __slots__ = ("_cluster", "_gone", "_gpus", "_job", "_now", "access", "end", "plans", "sched_class", "start")

    def __init__(
        self,
        cluster: ClusterState,
        job: Job,
        sched_class: SchedClass,
        start: float,
        end: float,
        plans: Iterable[BackfillReservation] = (),
        gone: Mapping[int, bool] = _NOBODY,
    ) -> None:
        self._cluster, self._job, self._gone, self.sched_class, self.start, self.end = (
            cluster,
            job,
            gone,
            sched_class,
            start,
            end,
        )
        self._gpus: Mapping[str, int] | None = None  # if set, the only devices of each node that are offered
        self._now = start <= cluster.now and not gone
        horizon = inf if self._now and end >= start + FOREVER else end  # with no limit, it is in every plan's way
        self.plans = [plan for plan in plans if plan.start < horizon and start < plan.end and not plan.nominated]
        if nominated := cluster.timeline.nominations:
            self.plans += [plan for plan in nominated.values() if plan.job != job.id and self._is_kept(plan, start)]
        self.access = reservation_access.access(cluster, job, sched_class, start, end)

    @property
    def encumbered(self) -> int:
        return reduce(or_, (plan.nodes for plan in self.plans), ~self.access.nodes)

    def filled(self) -> int:
        """The nodes of which one plan alone leaves too little. That is far cheaper to find than their pools."""
        nodes, size = 0, (self.sched_class.min_cpus, self.sched_class.min_gpus)
        for plan in self.plans:
            if size not in plan.filled:
                plan.filled[size] = self._filled_by(plan)
            nodes |= plan.filled[size]
        return nodes

    def _filled_by(self, plan: BackfillReservation) -> int:
        nodes, sched_class = 0, self.sched_class
        for name, share in plan.by_node.items():
            if node := self._cluster.node_table.nodes.get(name):
                total = node.resources.total
                cpus, devices = total.cpus & ~share.cpus, total.devices & ~share.devices
                if cpus.bit_count() < sched_class.min_cpus or devices.bit_count() < sched_class.min_gpus:
                    nodes |= node.bit
        return nodes

    def grant(self, nodes: int) -> Selection | None:
        sched_class, node_table = self.sched_class, self._cluster.node_table
        nodes &= self.access.nodes & (
            node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus) if self._now else -1
        )
        if self.plans:
            nodes &= ~self.filled()
        if node_table.has_node_filters:
            nodes = node_table.apply_node_filters(
                nodes & sched_class.nodes, sched_class.resolved.request.constraint, self.end
            )
        if nodes.bit_count() < sched_class.resolved.min_nodes or sched_class.required & ~nodes:
            return None
        if (granted := self.licenses()) is None:
            return None
        self._cluster.timeline.catch_up(sched_class)
        placement = None
        if nodes & node_table.used_outside:
            placement = self._place(nodes, avoid_used=True)
        placement = placement or self._place(nodes, avoid_used=False)
        if not placement:
            return None
        narrowed = self._on_own_gpus(nodes, placement) if self._cluster.limits.active else None
        return narrowed or Selection(placement, granted)

    def _on_own_gpus(self, nodes: int, placement: Placement) -> Selection | None:
        """Where a share of one more GPU would break a limit, the job joins those that already count against it."""
        cluster = self._cluster
        if self._gpus is not None or self.start > cluster.now:
            return None
        if not (own := gpus_within_limits(cluster, self._job, self.sched_class, placement)):
            return None
        narrowed = copy(self)
        narrowed._gpus = own
        return narrowed.grant(nodes & cluster.node_table.bitmap_of(own))

    def _place(self, nodes: int, avoid_used: bool) -> Placement | None:
        """`avoid_used` leaves out the GPUs that are in use outside the cluster."""
        sched_class, node_table = self.sched_class, self._cluster.node_table
        for suitable, demand in sched_class.options:
            bits = nodes & suitable & (node_table.with_shared_devices if demand.rules.only_shared_gpus else -1)
            if self._now:
                full = sched_class.full.get(demand, 0)
                if self.access.withheld:
                    full |= sched_class.full.get((demand, self.access), 0)
                bits &= ~full | node_table.freed
            if bits and (placement := self._fit(demand, bits, avoid_used)):
                return placement
        return None

    def room(self, node: Node) -> NodeFit | None:
        """For some part of the job."""
        pool = self.resources(node)
        for suitable, demand in reversed(self.sched_class.options):
            narrowed = demand.rules.only_shared_gpus or demand.rules.max_gpu_memory
            if suitable & node.bit and not narrowed and not (room := NodeFit(demand, pool)).shortage:
                return room
        return None

    def resources(self, node: Node) -> NodeResources:
        """With what stays free throughout. It is the node's own pool where that is all that is free now."""
        plans = [plan for plan in self.plans if node.name in plan.by_node] if self.plans else self.plans
        choosy, rules = (
            bool(self.sched_class.depends_on_cotenants or node.exclusive_user_jobs),
            self._cluster.preemption,
        )
        withheld = [self.access.withheld[node.name]] if node.name in self.access.withheld else []
        if rules.suspended_victims:
            withheld += rules.kept_from(self._job, self.sched_class, node.name, node.resources.holders)
        if self._now and not (plans or withheld or choosy):
            return node.resources
        choosy = choosy or any(plan.job_class.sched_class.depends_on_cotenants for plan in plans)
        pool, moments = node.resources.idle_copy(), self._moments(node.name, node.resources.holders, plans)
        if choosy:
            frees = [
                oversubscribe.free_for(self._cluster, self._job, self.sched_class, node, holders) for holders in moments
            ]
        else:
            frees = [pool.total.without([holder.resources for holder in holders]) for holders in moments]
        pool.free = reduce(Resources.intersection, frees)
        if withheld:
            parts = (
                part for part in pool.free.fractions if not any(each.devices >> part.device & 1 for each in withheld)
            )
            pool.free = replace(pool.free.without(withheld), fractions=tuple(parts))
        return pool

    def licenses(self) -> tuple[Gres, ...] | None:
        """Those that it would get; None if it cannot have them."""
        request, ledger = self.sched_class.resolved.request, self._cluster.licenses
        if not (request.licenses or request.licenses_per_task):
            return ()
        plans = [plan for plan in self.plans if LICENSES in plan.by_node]
        moments = self._moments(LICENSES, ledger.holders, plans)
        free = reduce(
            Resources.intersection, (ledger.total.without([each.resources for each in held]) for held in moments)
        )
        left: dict[str, Amount] = free.without([self.access.withheld.get(LICENSES, Resources())]).counters
        return licenses.select_licenses(request, left)

    def _moments(
        self, name: str, running: dict[int, Resources], plans: list[BackfillReservation]
    ) -> Iterator[list[Holder]]:
        """Who holds what at the start, and whenever a plan starts later."""
        cluster, end_of = self._cluster, self._cluster.timeline.end_of
        nominations = [plan for plan in plans if plan.nominated] if cluster.timeline.nominations else None
        if nominations:
            plans = [plan for plan in plans if not plan.nominated]
        for time in {self.start, *[plan.start for plan in plans if plan.start > self.start]}:
            holders = [
                Holder(job, None, replace(held, cpus=NO_BITS) if job in self._gone else held)
                for job, held in running.items()
                if self._gone.get(job, True) and (time <= cluster.now or end_of[job] > time)
            ]
            for plan in plans:
                if plan.start <= time < plan.end:
                    holders.append(Holder(plan.job, plan.job_class.sched_class, plan.by_node[name]))
            yield holders
            if nominations and (due := [plan for plan in nominations if self._is_kept(plan, time)]):
                # Nominees may take their victims' place at any moment.
                staying = [each for each in holders if each.planned or not self._is_leaving(each.job)]
                yield staying + [Holder(plan.job, plan.job_class.sched_class, plan.by_node[name]) for plan in due]

    def _is_kept(self, nomination: BackfillReservation, time: float) -> bool:
        return time < nomination.end or time <= self._cluster.now

    def _is_leaving(self, job: int) -> bool:
        return job in self._cluster.preemption.leaving or self._cluster.timeline.end_of[job] <= self._cluster.now

    def _fit(self, demand: ResolvedRequest, bits: int, avoid_used: bool) -> Placement | None:
        cluster, sched_class, node_table = self._cluster, self.sched_class, self._cluster.node_table
        narrowed = avoid_used or self._gpus is not None

        def pools(nodes: int) -> Iterator[NodeResources]:
            in_order = node_table.in_order(nodes, sched_class.required, sched_class.least_loaded)
            if narrowed:
                return (
                    self.resources(node).without_devices(self._barred_devices(node, avoid_used)) for node in in_order
                )
            return map(self.resources, in_order)

        def mark_full(pool: NodeResources) -> None:
            if narrowed:
                return
            if (node := node_table.by_index[pool.index]).resources is pool or self._is_as_for_all(node):
                key = (demand, self.access) if node.name in self.access.withheld else demand
                sched_class.full[key] = sched_class.full.get(key, 0) | node.bit

        return choose_placement(cluster, sched_class, demand, bits, pools, mark_full)

    def _barred_devices(self, node: Node, avoid_used: bool) -> int:
        devices = node.used_outside if avoid_used else 0
        return devices if self._gpus is None else devices | ~self._gpus.get(node.name, 0)

    def _is_as_for_all(self, node: Node) -> bool:
        """Whether every job of this sched_class and access would be offered just the same there now."""
        personal = (
            node.exclusive_user_jobs
            or self.sched_class.resolved.request.exclusive == "USER"
            or self._cluster.preemption.suspended_victims
        )
        planned = any(node.name in plan.by_node for plan in self.plans)
        return self._now and not (personal or planned)
