"""Packs demand onto the nodes that there are, and the rest onto those that could be launched. It changes nothing.

Nodes that are alike and equally full form one bin, so the allocator fills one of them for all. A job that could run on
one node is packed on one, so that it is not spread over scraps.
"""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import NodeType
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.autoscale import scoring
from batchyard.sched.autoscale.scoring import Load, Score, Size, size_of
from batchyard.sched.autoscale.wants import Want
from batchyard.sched.model.bitmaps import lowest_bits, set_bits
from batchyard.sched.model.resolved_request import ResolvedRequest, minimum_resources
from batchyard.sched.model.resources import Placement, Resources
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import PlacementOption, SchedClass
from batchyard.sched.state.slicing import Work

MOST_WORK = 8000  # tries of the allocator; what is left then waits for a later decision
_BATCH = 16  # wants that are packed together, largest first
_GLANCE = 0.02  # the work of passing a bin over
_CPUS_PER_DEVICE = 16  # what a device counts for, where prices are compared


class Bin(NamedTuple):
    nodes: int
    free: Resources


class Offer(NamedTuple):
    """The nodes of one type, and of one kind of machine."""

    kind: NodeType
    machine: NodeClass
    nodes: int


class _Item:
    def __init__(self, want: Want) -> None:
        sched_class, least = want.sched_class, minimum_resources(want.sched_class.resolved.request)
        self.want, self.left, self.required = want, want.count, sched_class.required
        self.order = least.nodes, sum(float(each.count) for each in least.gres), least.cpus, least.memory
        self.work = least.cpus + _CPUS_PER_DEVICE * self.order[1]
        plain = [each for each in sched_class.options if each.resolved.rules == sched_class.resolved.rules]
        self.ways = [PlacementOption(nodes & want.allowed, _modest(demand)) for nodes, demand in plain]
        self.singles = [PlacementOption(nodes, _alone(demand)) for nodes, demand in self.ways if least.nodes == 1]
        self.sizes: dict[tuple[NodeClass, ResolvedRequest], Size | None] = {}


def _modest(demand: ResolvedRequest) -> ResolvedRequest:
    """Nothing is launched for the upper end of a range of nodes."""
    modest = copy(demand)
    modest.target_nodes = demand.min_nodes
    return modest


def _alone(demand: ResolvedRequest) -> ResolvedRequest:
    request = demand.request
    return (
        demand if demand.max_nodes == 1 else ResolvedRequest(replace(request, max_nodes=1, placement=""), demand.rules)
    )


def _is_roomy(free: Resources, sched_class: SchedClass) -> bool:
    return free.cpus.bit_count() >= sched_class.min_cpus and free.devices.bit_count() >= sched_class.min_gpus


class Packing:
    """`dormant` are the nodes that could be launched, and `room` how many of them."""

    def __init__(self, cluster: ClusterState, offers: list[Offer], dormant: int, room: int) -> None:
        self._cluster, self._nodes, self._offers = cluster, cluster.node_table.by_index, offers
        self._bins: list[Bin] = []
        self.dormant, self.room, self.work = dormant, room, 0.0
        self.used = 0  # the nodes that got something
        self.launches: list[tuple[int, str]] = []  # nodes, and why
        self.unmet: list[tuple[Want, int]] = []

    def launch(self, nodes: int, why: str) -> None:
        self.dormant, self.room = self.dormant & ~nodes, self.room - nodes.bit_count()
        self.launches += [(nodes, why)] if nodes else []

    def pack(self, wants: list[Want], bins: list[Bin]) -> Work[None]:
        self._bins = bins
        for start in range(0, len(wants), _BATCH):
            if self.work >= MOST_WORK:
                break
            batch = sorted(map(_Item, wants[start : start + _BATCH]), key=lambda item: item.order, reverse=True)
            narrow = [item for item in batch if item.singles]
            self.work += len(batch)
            for item in batch:
                yield from self._fill(item, -1) if item.singles else self._span(item)
            for index, item in enumerate(narrow):
                while item.left and self.work < MOST_WORK:
                    if not (yield from self._open([each for each in narrow[index:] if each.left])):
                        break
                yield from self._span(item)

    def _pool(self, index: int, free: Resources | None = None) -> NodeResources:
        self.work += 1
        node = self._nodes[index]
        pool = NodeResources(node.name, index, node.resources.node_class, node.resources.total)
        pool.free = free or pool.total
        return pool

    def _fill(self, item: _Item, within: int) -> Work[int]:
        """Puts its jobs each on one node of the bins, and gives those nodes. Fuller bins stay in front."""
        sched_class, filled = item.want.sched_class, 0
        for allowed, demand in item.singles:
            if not item.left:
                break
            bins, self.work = [], self.work + _GLANCE * len(self._bins)
            for nodes, free in self._bins:
                roomy = _is_roomy(free, sched_class)
                while roomy and item.left and (eligible := nodes & allowed & within) and self.work < MOST_WORK:
                    pool = self._pool(next(set_bits(eligible)), free)
                    if not (taken := (yield from self._stack(demand, [pool], item.left))):
                        break
                    chosen = lowest_bits(eligible, item.left // taken)
                    item.left, nodes, filled = item.left - taken * chosen.bit_count(), nodes & ~chosen, filled | chosen
                    bins += [Bin(chosen, pool.free)] if pool.free.cpus else []
                bins += [Bin(nodes, free)] if nodes else []
            self._bins = bins
            yield
        self.used |= filled
        return filled

    def _stack(self, demand: ResolvedRequest, pools: list[NodeResources], most: int) -> Work[int]:
        for taken in range(most):
            yield
            if isinstance(placement := fit(demand, pools), FitFailure):
                return taken
            self._consume(placement, pools)
        return most

    def _consume(self, placement: Placement, pools: list[NodeResources]) -> None:
        named, self.work = {pool.name: pool for pool in pools}, self.work + len(placement)
        for share in placement:
            pool = named[share.node]
            pool.free = pool.free.without([pool.node_class.consumed(share.resources)])

    def _open(self, items: list[_Item]) -> Work[bool]:
        """Launches what suits the first of these best, and fills it with them all."""
        for way in items[0].singles if self.room > 0 else ():
            offered = [(offer, nodes) for offer in self._offers if (nodes := offer.nodes & self.dormant & way.nodes)]
            options = []
            for offer, nodes in offered:
                if option := self._weigh(items, way, offer, nodes):
                    options.append(option)
                yield
            if options:
                _, nodes, copies, offer = min(options, key=lambda option: option[0])
                fresh, before = lowest_bits(nodes, min(copies, self.room)), items[0].left
                self._bins.append(Bin(fresh, offer.machine.healthy))
                filled = 0
                for item in items:
                    filled |= yield from self._fill(item, fresh)
                self._bins = [each for each in self._bins if not each.nodes & fresh & ~filled]
                self.launch(filled, f"for {items[0].want.describe(before - items[0].left)}")
                return before > items[0].left
        return False

    def _weigh(
        self, items: list[_Item], way: PlacementOption, offer: Offer, nodes: int
    ) -> tuple[Score, int, int, Offer] | None:
        loads = []
        for item in items:
            ways = [way] if item is items[0] else item.singles
            demand = next((each.resolved for each in ways if each.nodes & nodes), None)
            if demand and (size := self._size(item, demand, offer.machine, nodes)):
                loads.append(Load(size, item.left, item.work))
            elif item is items[0]:
                return None
        self.work += len(loads) / 10
        score, copies = scoring.of_node(
            offer.kind, size_of(offer.machine.healthy, way.resolved.rules.count_memory), loads
        )
        return score, nodes, copies, offer

    def _size(self, item: _Item, demand: ResolvedRequest, machine: NodeClass, nodes: int) -> Size | None:
        if (machine, demand) not in item.sizes:
            placement = fit(demand, [self._pool(next(set_bits(nodes)))])
            size = (
                None
                if isinstance(placement, FitFailure)
                else size_of(placement[0].resources, demand.rules.count_memory)
            )
            item.sizes[machine, demand] = size
        return item.sizes[machine, demand]

    def _span(self, item: _Item) -> Work[None]:
        """Places its jobs over several nodes; those that fit nowhere are unmet."""
        while item.left and self.work < MOST_WORK:
            if not (found := (yield from self._spanning(item))):
                self.unmet.append((item.want, item.left))
                return
            yield from self._take(item, *found)

    def _spanning(self, item: _Item) -> Work[tuple[PlacementOption, Placement] | None]:
        ways = [way for way in item.ways if way.resolved.max_nodes > 1]
        for way in ways:
            yield
            if placement := self._choose(item, way, 0):
                return way, placement
        for way in ways if self.room > 0 else ():
            fresh = [nodes for offer in self._offers if (nodes := offer.nodes & self.dormant & way.nodes)]
            options = []
            for nodes in fresh:
                yield
                if placement := self._choose(item, way, nodes):
                    options.append((self._score(placement, way.resolved), placement))
            if options:
                _, best = min(options, key=lambda option: option[0])
                return way, best
            yield
            if len(fresh) > 1 and (placement := self._choose(item, way, sum(fresh))):
                return way, placement
        return None

    def _is_indifferent(self, item: _Item) -> bool:
        """To which of the nodes of a bin it gets."""
        return not (self._cluster.node_table.tree or item.required or item.want.sched_class.resolved.request.contiguous)

    def _choose(self, item: _Item, way: PlacementOption, fresh: int) -> Placement | None:
        sched_class, required = item.want.sched_class, item.required
        most = way.resolved.max_nodes if self._is_indifferent(item) else None  # of one bin

        def pools(bits: int) -> Iterator[NodeResources]:
            for part in (bits & required, bits & ~required):
                for nodes, free in self._bins:
                    if _is_roomy(free, sched_class):
                        yield from (self._pool(index, free) for index in islice(set_bits(nodes & part), most))
                yield from (
                    self._pool(node.resources.index) for node in self._cluster.node_table.in_order(fresh & part)
                )

        present = sum(each.nodes for each in self._bins)
        placement = choose_placement(self._cluster, sched_class, way.resolved, way.nodes & (present | fresh), pools)
        launched = self._cluster.node_table.bitmap_of(share.node for share in placement or ()) & fresh
        return placement if launched.bit_count() <= max(0, self.room) else None

    def _score(self, placement: Placement, demand: ResolvedRequest) -> Score:
        nodes, counted = self._cluster.node_table.nodes, demand.rules.count_memory
        return scoring.of_nodes(
            (offer.kind, size_of(offer.machine.healthy, counted), size_of(share.resources, counted))
            for share in placement
            for offer in self._offers
            if nodes[share.node].bit & offer.nodes & self.dormant
        )

    def _take(self, item: _Item, way: PlacementOption, placement: Placement) -> Work[None]:
        """Fills these nodes with its jobs, and as many more sets of such nodes as it needs."""
        node_table, indifferent = self._cluster.node_table, self._is_indifferent(item)
        sources = [*self._bins, *(Bin(offer.nodes & self.dormant, offer.machine.healthy) for offer in self._offers)]
        pools, groups = [], []
        for node in sorted(
            (node_table.nodes[share.node] for share in placement), key=lambda n: not n.bit & item.required
        ):
            nodes, free = next(each for each in sources if each.nodes & node.bit)
            pools.append(self._pool(node.resources.index, free))
            groups.append(nodes & way.nodes if indifferent else node.bit)
            yield
        self._consume(placement, pools)
        taken = 1 + (yield from self._stack(way.resolved, pools, item.left - 1))
        copies = min(item.left // taken, *(nodes.bit_count() // each for nodes, each in Counter(groups).items()))
        if fresh := sum(bool(nodes & self.dormant) for nodes in groups):
            copies = min(copies, self.room // fresh)
        bits, filled = 0, []
        for pool, nodes in zip(pools, groups, strict=True):
            filled.append(Bin(lowest_bits(nodes & ~bits, copies), pool.free))
            bits |= filled[-1].nodes
        self.work += _GLANCE * len(self._bins) * len(placement)
        rest = (Bin(nodes & ~bits, free) for nodes, free in self._bins)
        self._bins = [each for each in (*filled, *rest) if each.nodes and each.free.cpus]
        item.left, self.used = item.left - taken * copies, self.used | bits
        self.launch(bits & self.dormant, f"for {item.want.describe(taken * copies)}")
