"""AvailabilityWindow: what one job could have over one stretch of time.

That is what stays free throughout the window, beside:
- the running jobs, each until its latest end;
- the advance reservations that the job may not use;
- the backfill reservations that the window is given, which are those of the jobs ahead in the queue;
- the nominations of other preemptors, which keep for each what its victims give up (preempt.py);
- the CPUs of suspended victims;
- the leaf switches or base blocks of the jobs with --exclusive=topo.

Method: the use of a node grows only where a backfill reservation starts. So it is enough to look at the window's start
and at each such moment within it, and to intersect what is free at those. The allocator then fits the request into the
result, as if that were what is free now. In the common case, a window that starts now with nothing reserved on the
node, the allocator is handed the node's own NodeResources.

Invariant: every start, backfill reservation and choice of victims asks here, so all go by the same rules. A window
changes nothing but caches.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from enum import Enum, auto
from functools import reduce
from math import inf

from msgspec.structs import replace

from batchyard.conf.records import Gres
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import NO_BITS, NodeBitmap, union
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Placement, Resources, Selection
from batchyard.sched.policy import licenses, oversubscribe, preemption, reservation_access
from batchyard.sched.policy.limits import gpus_within_limits
from batchyard.sched.policy.oversubscribe import Cotenant
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import FOREVER, LICENSES, BackfillReservation


class Assume(Enum):
    """What a window assumes of a running job, to see what preempting it would free."""

    ENDED = auto()
    SUSPENDED = auto()  # it gives up only its CPUs


_NO_ASSUMPTIONS: Mapping[int, Assume] = {}


def depends_on_owner(cluster: ClusterState, sched_class: SchedClass) -> bool:
    """Whether two jobs of this SchedClass may be offered different things, with the same times and access."""
    return bool(
        sched_class.depends_on_cotenants
        or cluster.node_table.any_exclusive_user
        or cluster.preemption.suspended_victims
        or cluster.timeline.nominations
    )


def depends_only_on_times(cluster: ClusterState, sched_class: SchedClass) -> bool:
    """Whether all the jobs of this SchedClass are offered the same over the same stretch of time."""
    return not (cluster.reservations.by_name or depends_on_owner(cluster, sched_class))


class AvailabilityWindow:
    __slots__ = (
        "_assumed",
        "_cluster",
        "_only_gpus",
        "_starts_now",
        "access",
        "backfill_reservations",
        "end",
        "job",
        "sched_class",
        "start",
    )

    def __init__(
        self,
        cluster: ClusterState,
        job: Job,
        sched_class: SchedClass,
        start: float,
        end: float,
        backfill_reservations: Iterable[BackfillReservation] = (),
        assumed: Mapping[int, Assume] = _NO_ASSUMPTIONS,
    ) -> None:
        """`assumed` is by job id. It is not copied, so the caller may change it between questions."""
        self.job = job
        self.sched_class = sched_class
        self.start = start
        self.end = end
        # What the advance reservations leave to the job.
        self.access = reservation_access.access(cluster, job, sched_class, start, end)
        self._cluster = cluster
        self._assumed = assumed
        self._starts_now = start <= cluster.now and not assumed  # so nothing is free in it that is not free now
        self._only_gpus: Mapping[str, int] | None = None  # if set, the only devices of each node that are offered

        # The backfill reservations that overlap the window, and the other jobs' nominations. A job that starts now
        # with no time limit is in the way of every reservation, however late.
        horizon = inf if self._starts_now and end >= start + FOREVER else end
        self.backfill_reservations = [
            each for each in backfill_reservations if each.start < horizon and start < each.end and not each.nominated
        ]
        for nomination in cluster.timeline.nominations.values():
            if nomination.job != job.id and self._holds_at(nomination, start):
                self.backfill_reservations.append(nomination)

    # Choosing resources.

    def choose(self, nodes: NodeBitmap) -> Selection | None:
        """The resources that the job would get on some of these nodes, if it fits."""
        cluster = self._cluster
        sched_class = self.sched_class
        nodes = self._candidate_nodes(nodes)
        if nodes.bit_count() < sched_class.resolved.min_nodes or sched_class.required & ~nodes:
            return None
        chosen_licenses = self.choose_licenses()
        if chosen_licenses is None:
            return None
        sched_class.full_nodes.catch_up(cluster.timeline.freed_log)
        placement = None
        if nodes & cluster.node_table.used_outside:
            placement = self._place(nodes, avoid_outside_use=True)
        placement = placement or self._place(nodes, avoid_outside_use=False)
        if not placement:
            return None
        if cluster.limits.active and (on_counted_gpus := self._choose_on_counted_gpus(nodes, placement)):
            return on_counted_gpus
        return Selection(placement, chosen_licenses)

    def choose_licenses(self) -> tuple[Gres, ...] | None:
        """The licenses that the job would get; None if it cannot have what it asks for."""
        request = self.sched_class.resolved.request
        if not (request.licenses or request.licenses_per_task):
            return ()
        pool = self._cluster.licenses
        reservations = [each for each in self.backfill_reservations if LICENSES in each.by_node]
        moments = self._cotenants_over_time(LICENSES, pool.holders, reservations)
        free_at_each = (pool.total.without([each.resources for each in cotenants]) for cotenants in moments)
        free = reduce(Resources.intersection, free_at_each)
        withheld = self.access.withheld.get(LICENSES, Resources())
        return licenses.select_licenses(request, free.without([withheld]).counters)

    def lacks_licenses(self) -> bool:
        return self.choose_licenses() is None

    def _candidate_nodes(self, nodes: NodeBitmap) -> NodeBitmap:
        """Rules nodes out by bitmaps alone, which is far cheaper than a look at each."""
        node_table = self._cluster.node_table
        sched_class = self.sched_class
        nodes &= self.access.nodes
        if self._starts_now:
            nodes &= node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
        if self.backfill_reservations:
            nodes &= ~self.exhausted_nodes()
        if node_table.blocked_by_job or self.backfill_reservations or sched_class.exclusive_topo:
            nodes &= ~self.blocked_nodes()
        if node_table.has_node_filters:
            nodes = node_table.apply_node_filters(
                nodes & sched_class.nodes, sched_class.resolved.request.constraint, self.end
            )
        return nodes

    def _choose_on_counted_gpus(self, nodes: NodeBitmap, placement: Placement) -> Selection | None:
        """Where a fraction of one more GPU would break a limit, the job joins the GPUs that count already."""
        cluster = self._cluster
        if self._only_gpus is not None or self.start > cluster.now:
            return None
        counted_gpus = gpus_within_limits(cluster, self.job, self.sched_class, placement)
        if not counted_gpus:
            return None
        narrowed = copy(self)
        narrowed._only_gpus = counted_gpus
        return narrowed.choose(nodes & cluster.node_table.bitmap_of(counted_gpus))

    def _place(self, nodes: NodeBitmap, avoid_outside_use: bool) -> Placement | None:
        """Tries the class's options in order. `avoid_outside_use` leaves out the GPUs that other programs use."""
        node_table = self._cluster.node_table
        for suitable, resolved in self.sched_class.options:
            offered = nodes & suitable
            if resolved.rules.only_shared_gpus:
                offered &= node_table.with_shared_devices
            if self._starts_now:
                offered &= ~self._known_full_nodes(resolved)
            if offered and (placement := self._fit(resolved, offered, avoid_outside_use)):
                return placement
        return None

    def _known_full_nodes(self, resolved: ResolvedRequest) -> NodeBitmap:
        """The nodes on which an earlier window found no room for this option, and which have freed nothing since."""
        full_nodes = self.sched_class.full_nodes.nodes
        full = full_nodes.get(resolved, 0)
        if self.access.withheld:  # a node may be full only for the jobs from which a reservation withholds a part of it
            full |= full_nodes.get((resolved, self.access), 0)
        return full & ~self._cluster.node_table.freed  # the cache hears of those only at the next main pass

    def _fit(self, resolved: ResolvedRequest, offered: NodeBitmap, avoid_outside_use: bool) -> Placement | None:
        cluster = self._cluster
        sched_class = self.sched_class
        bars_devices = avoid_outside_use or self._only_gpus is not None

        def resources_of(nodes: NodeBitmap) -> Iterator[NodeResources]:
            in_order = cluster.node_table.in_order(nodes, sched_class.required, sched_class.least_loaded)
            if not bars_devices:
                return map(self.resources_of, in_order)
            return (
                self.resources_of(node).without_devices(self._barred_devices(node, avoid_outside_use))
                for node in in_order
            )

        def remember_full(resources: NodeResources) -> None:
            node = cluster.node_table.by_index[resources.index]
            if not bars_devices and (resources is node.resources or self._offers_all_jobs_the_same(node)):
                key = (resolved, self.access) if node.name in self.access.withheld else resolved
                sched_class.full_nodes.add(key, node.bit)

        return choose_placement(cluster, sched_class, resolved, offered, resources_of, remember_full)

    def _barred_devices(self, node: Node, avoid_outside_use: bool) -> int:
        barred = node.used_outside if avoid_outside_use else 0
        if self._only_gpus is not None:
            barred |= ~self._only_gpus.get(node.name, 0)
        return barred

    def _offers_all_jobs_the_same(self, node: Node) -> bool:
        """Whether the node would now offer just the same to every job of this class and access."""
        is_personal = (
            node.exclusive_user_jobs
            or self.sched_class.resolved.request.exclusive == "USER"
            or self._cluster.preemption.suspended_victims
        )
        is_reserved = any(node.name in each.by_node for each in self.backfill_reservations)
        return self._starts_now and not (is_personal or is_reserved)

    # Sets of nodes.

    def contested_nodes(self) -> NodeBitmap:
        """The nodes of which a backfill reservation or an advance reservation takes something."""
        return ~self.access.nodes | union(each.nodes for each in self.backfill_reservations)

    def blocked_nodes(self) -> NodeBitmap:
        """The nodes that --exclusive=topo keeps the job off: another job's, or its own."""
        cluster = self._cluster
        blocked = union(each.blocked for each in self.backfill_reservations)
        for job_id, nodes in cluster.node_table.blocked_by_job.items():
            if self._holds_nodes_at_start(job_id):
                blocked |= nodes
        if not self.sched_class.exclusive_topo:
            return blocked
        in_use = blocked | union(each.nodes for each in self.backfill_reservations)
        for job_id, allocation in cluster.allocations.items():
            if self._holds_nodes_at_start(job_id):
                in_use |= allocation.nodes
        return self.sched_class.topology.with_leaves_of(in_use)

    def _holds_nodes_at_start(self, job_id: int) -> bool:
        if self._assumed.get(job_id) is Assume.ENDED:
            return False
        return self.start <= self._cluster.now or self._cluster.timeline.end_of[job_id] > self.start

    def exhausted_nodes(self) -> NodeBitmap:
        """The nodes on which one backfill reservation alone leaves the job too few CPUs or GPUs."""
        size = self.sched_class.min_cpus, self.sched_class.min_gpus
        nodes = 0
        for reservation in self.backfill_reservations:
            if size not in reservation.exhausted_nodes:
                reservation.exhausted_nodes[size] = self._exhausted_by(reservation)
            nodes |= reservation.exhausted_nodes[size]
        return nodes

    def _exhausted_by(self, reservation: BackfillReservation) -> NodeBitmap:
        nodes = 0
        for name, reserved in reservation.by_node.items():
            if node := self._cluster.node_table.nodes.get(name):
                total = node.resources.total
                cpus_left = (total.cpus & ~reserved.cpus).bit_count()
                devices_left = (total.devices & ~reserved.devices).bit_count()
                if cpus_left < self.sched_class.min_cpus or devices_left < self.sched_class.min_gpus:
                    nodes |= node.bit
        return nodes

    # One node.

    def node_fit(self, node: Node) -> NodeFit | None:
        """How some part of the job fits on the node, under the least demanding option that lets it."""
        resources = self.resources_of(node)
        for suitable, resolved in reversed(self.sched_class.options):
            is_narrowed = resolved.rules.only_shared_gpus or resolved.rules.max_gpu_memory
            if suitable & node.bit and not is_narrowed:
                node_fit = NodeFit(resolved, resources)
                if not node_fit.shortage:
                    return node_fit
        return None

    def resources_of(self, node: Node) -> NodeResources:
        """The node with what stays free throughout the window. The result must not be changed."""
        cluster = self._cluster
        holders = node.resources.holders
        reservations = self.backfill_reservations
        if reservations:
            reservations = [each for each in reservations if node.name in each.by_node]
        withheld = [self.access.withheld[node.name]] if node.name in self.access.withheld else []
        if cluster.preemption.suspended_victims:
            withheld += preemption.cpus_kept_from(cluster, self.job, self.sched_class, node.name, holders)
        cotenants_matter = self.sched_class.depends_on_cotenants or node.exclusive_user_jobs
        if self._starts_now and not (reservations or withheld or cotenants_matter):
            return node.resources

        resources = node.resources.idle_copy()
        moments = self._cotenants_over_time(node.name, holders, reservations)
        if cotenants_matter or any(each.job_class.sched_class.depends_on_cotenants for each in reservations):
            free_at_each = [oversubscribe.free_for(cluster, self.job, self.sched_class, node, each) for each in moments]
        else:
            free_at_each = [resources.total.without([each.resources for each in cotenants]) for cotenants in moments]
        free = reduce(Resources.intersection, free_at_each)
        if withheld:
            withheld_devices = union(each.devices for each in withheld)
            fractions = tuple(each for each in free.fractions if not withheld_devices >> each.device & 1)
            free = replace(free.without(withheld), fractions=fractions)
        resources.free = free
        return resources

    def _cotenants_over_time(
        self, name: str, holders: dict[int, Resources], reservations: list[BackfillReservation]
    ) -> Iterator[list[Cotenant]]:
        """Who holds what on a node, or of the LICENSES: at the window's start, and at each later reservation's."""
        nominations = []
        if self._cluster.timeline.nominations:
            nominations = [each for each in reservations if each.nominated]
            reservations = [each for each in reservations if not each.nominated]
        later_starts = [each.start for each in reservations if each.start > self.start]
        for time in {self.start, *later_starts}:
            cotenants = self._running_at(time, holders)
            for each in reservations:
                if each.start <= time < each.end:
                    cotenants.append(_as_cotenant(each, name))
            yield cotenants
            if nominations:
                # Nominees may take their victims' place at any moment, so both states count.
                nominees = [_as_cotenant(each, name) for each in nominations if self._holds_at(each, time)]
                if nominees:
                    yield [
                        each for each in cotenants if each.planned_as or not self._is_leaving(each.job_id)
                    ] + nominees

    def _running_at(self, time: float, holders: dict[int, Resources]) -> list[Cotenant]:
        is_now = time <= self._cluster.now  # a job that is past its end still holds its resources now
        end_of = self._cluster.timeline.end_of
        cotenants = []
        for job_id, held in holders.items():
            if is_now or end_of[job_id] > time:
                if job_id not in self._assumed:
                    cotenants.append(Cotenant(job_id, held))
                elif self._assumed[job_id] is Assume.SUSPENDED:
                    cotenants.append(Cotenant(job_id, replace(held, cpus=NO_BITS)))
        return cotenants

    def _holds_at(self, nomination: BackfillReservation, time: float) -> bool:
        return time < nomination.end or time <= self._cluster.now

    def _is_leaving(self, job_id: int) -> bool:
        return job_id in self._cluster.preemption.leaving or self._cluster.timeline.end_of[job_id] <= self._cluster.now


def _as_cotenant(reservation: BackfillReservation, name: str) -> Cotenant:
    return Cotenant(reservation.job, reservation.by_node[name], reservation.job_class.sched_class)
