"""Bin packing of the autoscaler's demand: onto the nodes that are present, and the rest onto nodes to be launched.

The method is first-fit decreasing, on small batches of demand so that priority still decides between batches:

1. Each demand of the batch, largest first, is packed into the bins that there are.
2. While a demand of one-node jobs is left, the best node type for it is chosen (see scoring.py). Nodes of that type are
   planned, and are filled with that demand and then with the batch's smaller ones.
3. Jobs that need several nodes, and those that no single node could take, are placed over several. They get nodes
   that are present if those suffice, else new nodes of the best one type, else new nodes of any types.

A job that could run on one node is packed onto one, so that it is not spread over scraps. Every fit is the real
allocator's, on scratch copies of nodes. Nodes that are alike and equally full form one bin, so the allocator fills one
of them for all, and the cost does not grow with the number of like nodes or jobs.

Invariants: no node is in two bins, and nothing in the cluster changes. Packing stops after MAX_EFFORT.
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
from batchyard.sched.autoscale.demand import ScaleDemand
from batchyard.sched.autoscale.scoring import (
    JobsToPack,
    MultiNodeScore,
    NodeFill,
    NodeOfJob,
    ResourceVector,
    score_multi_node,
    score_single_node,
)
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, lowest_bits, set_bits, union
from batchyard.sched.model.resolved_request import ResolvedRequest, minimum_resources
from batchyard.sched.model.resources import Placement, Resources
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import PlacementOption, SchedClass
from batchyard.sched.state.slicing import Work

# Effort is counted in the allocator's tries of one node. What is left after MAX_EFFORT waits for a later decision.
MAX_EFFORT = 8000
_EFFORT_TO_SKIP_BIN = 0.02
_SCORED_DEMANDS_PER_EFFORT = 10

_BATCH_SIZE = 16  # demands
_CPUS_PER_DEVICE = 16  # what a device counts for in a job's weight, by which prices are compared


class NodeBin(NamedTuple):
    """Nodes that are alike, and that each have the same resources free."""

    nodes: NodeBitmap
    free: Resources


class LaunchOffer(NamedTuple):
    """The launchable nodes of one type that are of one NodeClass."""

    node_type: NodeType
    node_class: NodeClass
    nodes: NodeBitmap


class PlannedLaunch(NamedTuple):
    nodes: NodeBitmap
    why: str


class UnpackedJobs(NamedTuple):
    demand: ScaleDemand
    job_count: int


class _ScoredOffer(NamedTuple):
    offer: LaunchOffer
    nodes: NodeBitmap  # those of the offer that are still launchable, and that the jobs may use
    fill: NodeFill


class _MultiNodePlacement(NamedTuple):
    option: PlacementOption
    placement: Placement


class _PackingItem:
    """A demand while it is being packed."""

    def __init__(self, demand: ScaleDemand) -> None:
        sched_class = demand.sched_class
        minimum = minimum_resources(sched_class.resolved.request)
        devices = sum(float(gres.count) for gres in minimum.gres)
        self.demand = demand
        self.sched_class = sched_class
        self.jobs_left = demand.count
        self.size_order = minimum.nodes, devices, minimum.cpus, minimum.memory
        self.weight = minimum.cpus + _CPUS_PER_DEVICE * devices
        self.options = [
            PlacementOption(option.nodes & demand.allowed_nodes, _with_fewest_nodes(option.resolved))
            for option in sched_class.options
            if option.resolved.rules == sched_class.resolved.rules
        ]
        self.single_node_options: list[PlacementOption] = []
        if minimum.nodes == 1:
            self.single_node_options = [
                PlacementOption(option.nodes, _on_one_node(option.resolved)) for option in self.options
            ]
        # A cache of what one job takes of an idle node; None if it does not fit there.
        self.job_sizes: dict[tuple[NodeClass, ResolvedRequest], ResourceVector | None] = {}


def _with_fewest_nodes(resolved: ResolvedRequest) -> ResolvedRequest:
    """Nothing is launched for the upper end of a range of nodes."""
    fewest = copy(resolved)
    fewest.target_nodes = resolved.min_nodes
    return fewest


def _on_one_node(resolved: ResolvedRequest) -> ResolvedRequest:
    if resolved.max_nodes == 1:
        return resolved
    return ResolvedRequest(replace(resolved.request, max_nodes=1, placement=""), resolved.rules)


def _may_fit(free: Resources, sched_class: SchedClass) -> bool:
    """A cheap test that spares a call of the allocator."""
    return free.cpus.bit_count() >= sched_class.min_cpus and free.devices.bit_count() >= sched_class.min_gpus


class BinPacker:
    def __init__(self, cluster: ClusterState, offers: list[LaunchOffer]) -> None:
        self._cluster = cluster
        self._node_table = cluster.node_table
        self._offers = offers
        self._bins: list[NodeBin] = []  # in the order in which they are tried
        self.launchable = cluster.node_table.launchable  # and not yet planned
        self.launch_headroom = cluster.node_table.launch_headroom  # how many more may be planned
        self.effort = 0.0

        # The results.
        self.launches: list[PlannedLaunch] = []
        self.planned_nodes = 0  # of all those launches
        self.used_nodes = 0  # present or planned, onto which something was packed
        self.unmet: list[UnpackedJobs] = []

    def plan_launch(self, nodes: NodeBitmap, why: str) -> None:
        if nodes:
            self.launches.append(PlannedLaunch(nodes, why))
            self.planned_nodes |= nodes
            self.launchable &= ~nodes
            self.launch_headroom -= nodes.bit_count()

    def pack(self, demands: list[ScaleDemand], bins: list[NodeBin]) -> Work[None]:
        self._bins = bins
        for start in range(0, len(demands), _BATCH_SIZE):
            if self.effort >= MAX_EFFORT:
                break
            items = [_PackingItem(demand) for demand in demands[start : start + _BATCH_SIZE]]
            items.sort(key=lambda item: item.size_order, reverse=True)
            self.effort += len(items)
            yield from self._pack_batch(items)

    def _pack_batch(self, items: list[_PackingItem]) -> Work[None]:
        for item in items:
            if item.single_node_options:
                yield from self._fill_bins(item, ALL_BITS)
            else:
                yield from self._pack_multi_node(item)
        single_node_items = [item for item in items if item.single_node_options]
        for index, item in enumerate(single_node_items):
            while item.jobs_left and self.effort < MAX_EFFORT:
                made_progress = yield from self._open_bin(
                    [each for each in single_node_items[index:] if each.jobs_left]
                )
                if not made_progress:
                    break
            yield from self._pack_multi_node(item)

    # The allocator, on scratch copies of nodes.

    def _scratch_node(self, index: int, free: Resources | None = None) -> NodeResources:
        """A copy of a node that has `free` left, or is idle."""
        self.effort += 1
        real = self._node_table.by_index[index].resources
        scratch = NodeResources(real.name, index, real.node_class, real.total)
        scratch.free = free or scratch.total
        return scratch

    def _fit_repeatedly(self, resolved: ResolvedRequest, scratch: list[NodeResources], max_jobs: int) -> Work[int]:
        """Put jobs onto the scratch nodes until no more fit. Returns how many did."""
        for fitted in range(max_jobs):
            yield
            placement = fit(resolved, scratch)
            if isinstance(placement, FitFailure):
                return fitted
            self._consume(placement, scratch)
        return max_jobs

    def _consume(self, placement: Placement, scratch: list[NodeResources]) -> None:
        self.effort += len(placement)
        by_name = {node.name: node for node in scratch}
        for allocation in placement:
            node = by_name[allocation.node]
            node.free = node.free.without([node.node_class.consumed(allocation.resources)])

    # Jobs on one node each.

    def _fill_bins(self, item: _PackingItem, within: int) -> Work[int]:
        """Pack the item's jobs into the bins, using only the nodes `within`. Returns the nodes that got some.

        A bin that gets jobs on some of its nodes is split. The fuller part stays in front.
        """
        filled = 0
        for option in item.single_node_options:
            if not item.jobs_left:
                break
            self.effort += _EFFORT_TO_SKIP_BIN * len(self._bins)
            new_bins = []
            for nodes, free in self._bins:
                eligible = nodes & option.nodes & within if _may_fit(free, item.sched_class) else 0
                while eligible and item.jobs_left and self.effort < MAX_EFFORT:
                    scratch = self._scratch_node(next(set_bits(eligible)), free)
                    jobs_per_node = yield from self._fit_repeatedly(option.resolved, [scratch], item.jobs_left)
                    if not jobs_per_node:
                        break
                    chosen = lowest_bits(eligible, item.jobs_left // jobs_per_node)
                    item.jobs_left -= jobs_per_node * chosen.bit_count()
                    filled |= chosen
                    eligible &= ~chosen
                    nodes &= ~chosen
                    if scratch.free.cpus:
                        new_bins.append(NodeBin(chosen, scratch.free))
                if nodes:
                    new_bins.append(NodeBin(nodes, free))
            self._bins = new_bins
            yield
        self.used_nodes |= filled
        return filled

    def _open_bin(self, items: list[_PackingItem]) -> Work[bool]:
        """Plan new nodes of the type that suits the first item best, and fill them with all the items.

        Returns whether any job of the first item was packed.
        """
        best = yield from self._best_offer(items)
        if not best:
            return False
        first = items[0]
        jobs_before = first.jobs_left
        new_nodes = lowest_bits(best.nodes, min(best.fill.copies, self.launch_headroom))
        self._bins.append(NodeBin(new_nodes, best.offer.node_class.healthy))
        filled = 0
        for item in items:
            filled |= yield from self._fill_bins(item, new_nodes)
        unused = new_nodes & ~filled
        self._bins = [each for each in self._bins if not each.nodes & unused]
        packed = jobs_before - first.jobs_left
        self.plan_launch(filled, f"for {first.demand.describe(packed)}")
        return packed > 0

    def _best_offer(self, items: list[_PackingItem]) -> Work[_ScoredOffer | None]:
        """The best offer under the first of the first item's options that any offer can take."""
        if self.launch_headroom <= 0:
            return None
        for option in items[0].single_node_options:
            scored = []
            for offer in self._offers:
                if nodes := offer.nodes & self.launchable & option.nodes:
                    if fill := self._score_offer(items, option, offer, nodes):
                        scored.append(_ScoredOffer(offer, nodes, fill))
                    yield
            if scored:
                return min(scored, key=lambda each: each.fill.score)
        return None

    def _score_offer(
        self, items: list[_PackingItem], first_option: PlacementOption, offer: LaunchOffer, nodes: NodeBitmap
    ) -> NodeFill | None:
        """None if the first item does not fit on the offer's nodes."""
        jobs = []
        for item in items:
            is_first = item is items[0]
            size = self._job_size(item, [first_option] if is_first else item.single_node_options, offer, nodes)
            if size:
                jobs.append(JobsToPack(size, item.jobs_left, item.weight))
            elif is_first:
                return None
        self.effort += len(jobs) / _SCORED_DEMANDS_PER_EFFORT
        total = ResourceVector.of(offer.node_class.healthy, first_option.resolved.rules.count_memory)
        return score_single_node(offer.node_type, total, jobs)

    def _job_size(
        self, item: _PackingItem, options: list[PlacementOption], offer: LaunchOffer, nodes: NodeBitmap
    ) -> ResourceVector | None:
        """What one of the item's jobs takes of one of these idle nodes, under the first option that allows them."""
        resolved = next((option.resolved for option in options if option.nodes & nodes), None)
        if not resolved:
            return None
        key = offer.node_class, resolved
        if key not in item.job_sizes:
            placement = fit(resolved, [self._scratch_node(next(set_bits(nodes)))])
            if isinstance(placement, FitFailure):
                item.job_sizes[key] = None
            else:
                item.job_sizes[key] = ResourceVector.of(placement[0].resources, resolved.rules.count_memory)
        return item.job_sizes[key]

    # Jobs on several nodes each.

    def _pack_multi_node(self, item: _PackingItem) -> Work[None]:
        """Place the item's remaining jobs over several nodes each. Those that fit nowhere are unmet."""
        while item.jobs_left and self.effort < MAX_EFFORT:
            found = yield from self._find_multi_node_placement(item)
            if not found:
                self.unmet.append(UnpackedJobs(item.demand, item.jobs_left))
                return
            yield from self._commit_multi_node(item, found.option, found.placement)

    def _find_multi_node_placement(self, item: _PackingItem) -> Work[_MultiNodePlacement | None]:
        options = [option for option in item.options if option.resolved.max_nodes > 1]
        for option in options:
            yield
            if placement := self._place(item, option, new_nodes=0):
                return _MultiNodePlacement(option, placement)
        if self.launch_headroom > 0:
            for option in options:
                if placement := (yield from self._place_with_new_nodes(item, option)):
                    return _MultiNodePlacement(option, placement)
        return None

    def _place_with_new_nodes(self, item: _PackingItem, option: PlacementOption) -> Work[Placement | None]:
        """The best placement that adds nodes of one offer; or else any that mixes the offers."""
        offered = [nodes for offer in self._offers if (nodes := offer.nodes & self.launchable & option.nodes)]
        placements = []
        for nodes in offered:
            yield
            if placement := self._place(item, option, nodes):
                placements.append(placement)
        if placements:
            return min(placements, key=lambda placement: self._score_placement(placement, option.resolved))
        yield
        return self._place(item, option, union(offered)) if len(offered) > 1 else None

    def _nodes_are_interchangeable(self, item: _PackingItem) -> bool:
        """Whether it is all the same to the item's jobs which nodes of a bin they get."""
        sched_class = item.sched_class
        is_steered = sched_class.topology.steers_placement
        return not (is_steered or sched_class.required or sched_class.resolved.request.contiguous)

    def _place(self, item: _PackingItem, option: PlacementOption, new_nodes: NodeBitmap) -> Placement | None:
        """Place one job on the bins and, where those do not suffice, on `new_nodes`."""
        sched_class = item.sched_class
        max_per_bin = option.resolved.max_nodes if self._nodes_are_interchangeable(item) else None

        def candidates(nodes: NodeBitmap) -> Iterator[NodeResources]:
            for tier in (nodes & sched_class.required, nodes & ~sched_class.required):
                for node_bin in self._bins:
                    if _may_fit(node_bin.free, sched_class):
                        for index in islice(set_bits(node_bin.nodes & tier), max_per_bin):
                            yield self._scratch_node(index, node_bin.free)
                for node in self._node_table.in_order(new_nodes & tier):
                    yield self._scratch_node(node.resources.index)

        available = union(node_bin.nodes for node_bin in self._bins) | new_nodes
        placement = choose_placement(self._cluster, sched_class, option.resolved, option.nodes & available, candidates)
        if not placement:
            return None
        to_launch = self._node_table.bitmap_of(allocation.node for allocation in placement) & new_nodes
        return placement if to_launch.bit_count() <= max(0, self.launch_headroom) else None

    def _score_placement(self, placement: Placement, resolved: ResolvedRequest) -> MultiNodeScore:
        count_memory = resolved.rules.count_memory
        new_nodes = []
        for allocation in placement:
            bit = self._node_table.nodes[allocation.node].bit
            for offer in self._offers:
                if bit & offer.nodes & self.launchable:
                    total = ResourceVector.of(offer.node_class.healthy, count_memory)
                    used = ResourceVector.of(allocation.resources, count_memory)
                    new_nodes.append(NodeOfJob(offer.node_type, total, used))
        return score_multi_node(new_nodes)

    def _commit_multi_node(self, item: _PackingItem, option: PlacementOption, placement: Placement) -> Work[None]:
        """Fill the placement's nodes with the item's jobs, and then as many more such sets of nodes as it needs."""
        offer_bins = [NodeBin(offer.nodes & self.launchable, offer.node_class.healthy) for offer in self._offers]
        all_bins = self._bins + offer_bins
        interchangeable = self._nodes_are_interchangeable(item)
        nodes = [self._node_table.nodes[allocation.node] for allocation in placement]
        nodes.sort(key=lambda node: not node.bit & item.sched_class.required)  # the allocator wants those first
        scratch = []
        equivalents = []  # for each node of the placement, the nodes that could stand in its place
        for node in nodes:
            its_bin = next(each for each in all_bins if each.nodes & node.bit)
            scratch.append(self._scratch_node(node.resources.index, its_bin.free))
            equivalents.append(its_bin.nodes & option.nodes if interchangeable else node.bit)
            yield
        self._consume(placement, scratch)
        more_jobs = yield from self._fit_repeatedly(option.resolved, scratch, item.jobs_left - 1)
        jobs_per_set = 1 + more_jobs
        set_count = min(item.jobs_left // jobs_per_set, self._max_node_sets(equivalents))

        taken = 0
        new_bins = []
        for scratch_node, candidates in zip(scratch, equivalents, strict=True):
            chosen = lowest_bits(candidates & ~taken, set_count)
            new_bins.append(NodeBin(chosen, scratch_node.free))
            taken |= chosen
        self.effort += _EFFORT_TO_SKIP_BIN * len(self._bins) * len(placement)
        new_bins += [NodeBin(each.nodes & ~taken, each.free) for each in self._bins]
        self._bins = [each for each in new_bins if each.nodes and each.free.cpus]

        packed = jobs_per_set * set_count
        item.jobs_left -= packed
        self.used_nodes |= taken
        self.plan_launch(taken & self.launchable, f"for {item.demand.describe(packed)}")

    def _max_node_sets(self, equivalents: list[int]) -> int:
        """How many disjoint sets of nodes can be made by taking one node from each of these bitmaps."""
        count = min(nodes.bit_count() // uses for nodes, uses in Counter(equivalents).items())
        launches_per_set = sum(1 for nodes in equivalents if nodes & self.launchable)
        if launches_per_set:
            count = min(count, self.launch_headroom // launches_per_set)
        return count
