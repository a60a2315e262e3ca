"""What one job could have over one stretch of time.

That is what stays free throughout beside the running jobs, the reservations, the plans that it is given, and what is
kept for preemptors. Every start, plan and choice of victims asks here, so all go by the same rules.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import reduce
from math import inf
from operator import or_
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.allocator.room import Room
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import NO_BITS, Placement, Resources
from batchyard.sched.policy import licenses, sharing
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.policy.sharing import Holder
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.timeline import FOREVER, LICENSES, Plan

_NOBODY: Mapping[int, bool] = {}


class Grant(NamedTuple):
    placement: Placement
    licenses: tuple[Gres, ...]


def is_same_for_all_users(cluster: ClusterState, shape: Shape) -> bool:
    """Whether what a job of this shape could have depends only on its times."""
    preempting = cluster.preemption.sleepers or cluster.timeline.nominated
    return not (shape.choosy or cluster.node_table.any_exclusive_user or cluster.reservations.by_name or preempting)


class Outlook:
    """`gone` are running jobs to count as ended, or where it says True, as suspended."""

    __slots__ = ("_cluster", "_gone", "_gpus", "_job", "_now", "access", "end", "plans", "shape", "start")

    def __init__(
        self,
        cluster: ClusterState,
        job: Job,
        shape: Shape,
        start: float,
        end: float,
        plans: Iterable[Plan] = (),
        gone: Mapping[int, bool] = _NOBODY,
    ) -> None:
        self._cluster, self._job, self._gone, self.shape, self.start, self.end = cluster, job, gone, shape, start, end
        self._gpus: Mapping[str, int] | None = None  # if set, the only devices of each node that are offered
        self._now = start <= cluster.now and not gone
        horizon = inf if self._now and end >= start + FOREVER else end  # with no limit, it is in every plan's way
        self.plans = [plan for plan in plans if plan.start < horizon and start < plan.end and not plan.nominated]
        if nominated := cluster.timeline.nominated:
            self.plans += [plan for plan in nominated.values() if plan.job != job.id and self._is_kept(plan, start)]
        self.access = reserving.access(cluster, job, shape, start, end)

    @property
    def encumbered(self) -> int:
        return reduce(or_, (plan.nodes for plan in self.plans), ~self.access.nodes)

    def filled(self) -> int:
        """The nodes of which one plan alone leaves too little. That is far cheaper to find than their pools."""
        nodes, size = 0, (self.shape.least_cpus, self.shape.least_gpus)
        for plan in self.plans:
            if size not in plan.filled:
                plan.filled[size] = self._filled_by(plan)
            nodes |= plan.filled[size]
        return nodes

    def _filled_by(self, plan: Plan) -> int:
        nodes, shape = 0, self.shape
        for name, share in plan.shares.items():
            if node := self._cluster.node_table.nodes.get(name):
                total = node.pool.total
                cpus, devices = total.cpus & ~share.cpus, total.devices & ~share.devices
                if cpus.bit_count() < shape.least_cpus or devices.bit_count() < shape.least_gpus:
                    nodes |= node.bit
        return nodes

    def grant(self, nodes: int) -> Grant | None:
        shape, node_table = self.shape, self._cluster.node_table
        nodes &= self.access.nodes & (node_table.with_at_least(shape.least_cpus, shape.least_gpus) if self._now else -1)
        if self.plans:
            nodes &= ~self.filled()
        if node_table.has_node_filters:
            nodes = node_table.apply_node_filters(nodes & shape.nodes, shape.demand.request.constraint, self.end)
        if nodes.bit_count() < shape.demand.min_nodes or shape.required & ~nodes:
            return None
        if (granted := self.licenses()) is None:
            return None
        self._cluster.timeline.catch_up(shape)
        placement = None
        if nodes & node_table.used_outside:
            placement = self._place(nodes, avoid_used=True)
        placement = placement or self._place(nodes, avoid_used=False)
        if not placement:
            return None
        narrowed = self._on_own_gpus(nodes, placement) if self._cluster.limits.active else None
        return narrowed or Grant(placement, granted)

    def _on_own_gpus(self, nodes: int, placement: Placement) -> Grant | None:
        """Where a share of one more GPU would break a limit, the job joins those that already count against it."""
        cluster = self._cluster
        if self._gpus is not None or self.start > cluster.now:
            return None
        if not (own := cluster.limits.own_gpus(self._job, self.shape, placement)):
            return None
        narrowed = copy(self)
        narrowed._gpus = own
        return narrowed.grant(nodes & cluster.node_table.bitmap_of(own))

    def _place(self, nodes: int, avoid_used: bool) -> Placement | None:
        """`avoid_used` leaves out the GPUs that are in use outside the cluster."""
        shape, node_table = self.shape, self._cluster.node_table
        for suitable, demand in shape.attempts:
            bits = nodes & suitable & (node_table.with_shared_devices if demand.rules.joining else -1)
            if self._now:
                full = shape.full.get(demand, 0)
                if self.access.withheld:
                    full |= shape.full.get((demand, self.access), 0)
                bits &= ~full | node_table.freed
            if bits and (placement := self._fit(demand, bits, avoid_used)):
                return placement
        return None

    def room(self, node: Node) -> Room | None:
        """For some part of the job."""
        pool = self.pool(node)
        for suitable, demand in reversed(self.shape.attempts):
            narrowed = demand.rules.joining or demand.rules.most_gpu_memory
            if suitable & node.bit and not narrowed and not (room := Room(demand, pool)).shortage:
                return room
        return None

    def pool(self, node: Node) -> Pool:
        """With what stays free throughout. It is the node's own pool where that is all that is free now."""
        plans = [plan for plan in self.plans if node.name in plan.shares] if self.plans else self.plans
        choosy, rules = bool(self.shape.choosy or node.exclusive_user_jobs), self._cluster.preemption
        withheld = [self.access.withheld[node.name]] if node.name in self.access.withheld else []
        if rules.sleepers:
            withheld += rules.kept_from(self._job, self.shape, node.name, node.pool.holders)
        if self._now and not (plans or withheld or choosy):
            return node.pool
        choosy = choosy or any(plan.lane.shape.choosy for plan in plans)
        pool, moments = node.pool.emptied(), self._moments(node.name, node.pool.holders, plans)
        if choosy:
            frees = [sharing.free_for(self._cluster, self._job, self.shape, node, holders) for holders in moments]
        else:
            frees = [pool.total.without([holder.resources for holder in holders]) for holders in moments]
        pool.free = reduce(Resources.meet, frees)
        if withheld:
            parts = (part for part in pool.free.parts if not any(each.devices >> part.device & 1 for each in withheld))
            pool.free = replace(pool.free.without(withheld), parts=tuple(parts))
        return pool

    def licenses(self) -> tuple[Gres, ...] | None:
        """Those that it would get; None if it cannot have them."""
        request, ledger = self.shape.demand.request, self._cluster.licenses
        if not (request.licenses or request.licenses_per_task):
            return ()
        plans = [plan for plan in self.plans if LICENSES in plan.shares]
        moments = self._moments(LICENSES, ledger.holders, plans)
        free = reduce(Resources.meet, (ledger.total.without([each.resources for each in held]) for held in moments))
        left: dict[str, Amount] = free.without([self.access.withheld.get(LICENSES, Resources())]).counters
        return licenses.select_licenses(request, left)

    def _moments(self, name: str, running: dict[int, Resources], plans: list[Plan]) -> Iterator[list[Holder]]:
        """Who holds what at the start, and whenever a plan starts later."""
        cluster, end_of = self._cluster, self._cluster.timeline.end_of
        nominations = [plan for plan in plans if plan.nominated] if cluster.timeline.nominated else None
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
                    holders.append(Holder(plan.job, plan.lane.shape, plan.shares[name]))
            yield holders
            if nominations and (due := [plan for plan in nominations if self._is_kept(plan, time)]):
                # Nominees may take their victims' place at any moment.
                staying = [each for each in holders if each.planned or not self._is_leaving(each.job)]
                yield staying + [Holder(plan.job, plan.lane.shape, plan.shares[name]) for plan in due]

    def _is_kept(self, nomination: Plan, time: float) -> bool:
        return time < nomination.end or time <= self._cluster.now

    def _is_leaving(self, job: int) -> bool:
        return job in self._cluster.preemption.leaving or self._cluster.timeline.end_of[job] <= self._cluster.now

    def _fit(self, demand: Demand, bits: int, avoid_used: bool) -> Placement | None:
        cluster, shape, node_table = self._cluster, self.shape, self._cluster.node_table
        narrowed = avoid_used or self._gpus is not None

        def pools(nodes: int) -> Iterator[Pool]:
            in_order = node_table.in_order(nodes, shape.required, shape.least_loaded)
            if narrowed:
                return (self.pool(node).without_devices(self._barred_devices(node, avoid_used)) for node in in_order)
            return map(self.pool, in_order)

        def mark_full(pool: Pool) -> None:
            if narrowed:
                return
            if (node := node_table.by_index[pool.index]).pool is pool or self._is_as_for_all(node):
                key = (demand, self.access) if node.name in self.access.withheld else demand
                shape.full[key] = shape.full.get(key, 0) | node.bit

        return choose_placement(cluster, shape, demand, bits, pools, mark_full)

    def _barred_devices(self, node: Node, avoid_used: bool) -> int:
        devices = node.used_outside if avoid_used else 0
        return devices if self._gpus is None else devices | ~self._gpus.get(node.name, 0)

    def _is_as_for_all(self, node: Node) -> bool:
        """Whether every job of this shape and access would be offered just the same there now."""
        personal = (
            node.exclusive_user_jobs
            or self.shape.demand.request.exclusive == "USER"
            or self._cluster.preemption.sleepers
        )
        planned = any(node.name in plan.shares for plan in self.plans)
        return self._now and not (personal or planned)
