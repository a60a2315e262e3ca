"""topology/tree: places a request beneath the lowest switch that can hold it, and there on the fewest leaf switches.

Method:
1. Switches are tried level by level, from the leaves upwards. Counting the nodes in a bitmap rules most of them out.
2. Beneath a switch, the largest leaves are taken until one more is enough. That one is the smallest that is (best fit).
3. `fit` places the request on the nodes of those leaves.

Only the leaves that come into question have their nodes looked at. A leaf is represented by the bitmap of its nodes.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add
from typing import NamedTuple

from batchyard.conf.records import Amount, TopologyUnit
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import OnFull, fit
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import NodeBitmap, set_bits, union
from batchyard.sched.model.resolved_request import ANY_NUMBER, ResolvedRequest
from batchyard.sched.model.resources import Placement

ResourcesOfNodes = Callable[[int], Iterable[NodeResources]]  # for a bitmap of nodes, in order of preference

_Supply = tuple[float, ...]  # a number of nodes, and then what they supply of `ResolvedRequest.totals`
_ROUNDING_SLACK = 1e-9


class Switch(NamedTuple):
    nodes: NodeBitmap  # all that are beneath it
    leaves: list[int]


class SwitchTree:
    def __init__(
        self, units: Sequence[TopologyUnit], bitmap_of: Callable[[Iterable[str]], int], nodes_by_weight: list[int]
    ) -> None:
        self.nodes_by_weight = nodes_by_weight  # the nodes of each Weight, the lightest first
        self.nodes = 0  # all that are beneath any switch
        self.levels: list[list[Switch]] = []  # the leaves first
        unplaced = {unit.name: unit for unit in units}
        switches: dict[str, Switch] = {}
        while level := [unit for unit in unplaced.values() if all(child in switches for child in unit.children)]:
            for unit in level:
                del unplaced[unit.name]
                nodes = bitmap_of(unit.nodes)
                children = [switches[child] for child in unit.children]
                attached_directly = nodes & ~union(child.nodes for child in children)
                leaves = [attached_directly, *(leaf for child in children for leaf in child.leaves)]
                switches[unit.name] = Switch(nodes, list(dict.fromkeys(filter(None, leaves))))
                self.nodes |= nodes
            self.levels.append([switches[unit.name] for unit in level])


class _SwitchCandidate(NamedTuple):
    """The lowest tuple is the best switch of its level."""

    leaves_needed: int
    weights_needed: int  # how many of the Weights, from the lightest, it takes to have enough nodes
    node_count: int
    position: int
    leaves: list[int]


class SwitchSearch:
    """One search among `nodes`, which include the required ones. `resources_of` may be asked about a node twice."""

    def __init__(
        self,
        tree: SwitchTree,
        resolved: ResolvedRequest,
        nodes: NodeBitmap,
        required: NodeBitmap,
        resources_of: ResourcesOfNodes,
        on_full: OnFull | None = None,
    ) -> None:
        self._tree = tree
        self._resolved = resolved
        self._nodes = nodes
        self._required = required
        self._resources_of = resources_of
        self._on_full = on_full
        self._max_leaves = resolved.request.switches or ANY_NUMBER
        self._node_count = resolved.min_nodes  # the size of placement that is being looked for
        self._supplies: dict[int, _Supply] = {}  # by leaf

    def run(self) -> Placement | None:
        resolved = self._resolved
        if resolved.min_nodes > 1 and not any(self._candidate_switches()):
            return None
        without_tree = self._fit(self._nodes)
        if not without_tree:
            return None
        # A range of sizes gets as many nodes as it would without a tree, or else as many as any switch has for it.
        placement = self._largest_placement(max(resolved.min_nodes, min(resolved.target_nodes, len(without_tree))))
        if placement or resolved.min_nodes > 1:
            return placement
        return self._fit_on_unconnected_node()

    def _largest_placement(self, max_nodes: int) -> Placement | None:
        """A binary search over the number of nodes, which starts with the maximum."""
        best = None
        low = self._resolved.min_nodes
        high = self._node_count = max_nodes
        while low <= high:
            if placement := self._fit_beneath_best_switch():
                best = placement
                low = self._node_count + 1
            else:
                high = self._node_count - 1
            self._node_count = (low + high + 1) // 2
        return best

    def _fit_on_unconnected_node(self) -> Placement | None:
        for index in set_bits(self._nodes & ~self._tree.nodes):
            node = 1 << index
            if not self._required & ~node and (placement := self._fit(node)):
                return placement
        return None

    def _fit_beneath_best_switch(self) -> Placement | None:
        for leaves in self._candidate_switches():
            if placement := self._fit_on_fewest_leaves(leaves):
                return placement
        return None

    def _candidate_switches(self) -> Iterator[list[int]]:
        """The leaves of each switch that has enough nodes, the best switch first."""
        nodes = self._nodes
        required = self._required
        weights = self._tree.nodes_by_weight
        min_nodes = max(self._node_count, self._resolved.nodes_lower_bound)
        for level in self._tree.levels:
            candidates: list[_SwitchCandidate] = []
            for beneath, leaves in level:
                offered = beneath & nodes
                if not offered or offered.bit_count() < min_nodes or required & offered != required:
                    continue
                leaves_needed = weights_needed = 1
                if len(leaves) > 1:
                    largest_first = sorted([leaf & nodes for leaf in leaves], key=int.bit_count, reverse=True)
                    leaves_needed = bitmaps_needed(largest_first, min_nodes)
                if len(weights) > 1:
                    weights_needed = bitmaps_needed([each & offered for each in weights], min_nodes)
                if leaves_needed <= self._max_leaves:
                    candidates.append(
                        _SwitchCandidate(leaves_needed, weights_needed, offered.bit_count(), len(candidates), leaves)
                    )
            for candidate in sorted(candidates):
                yield [leaf & nodes for leaf in candidate.leaves if leaf & nodes]

    def _fit_on_fewest_leaves(self, leaves: list[int]) -> Placement | None:
        if len(leaves) == 1:
            return self._fit(leaves[0])
        chosen_nodes = 0
        chosen_leaves = 0
        supply: _Supply = (0.0,) * (1 + len(self._resolved.totals))
        for leaf in leaves:
            if leaf & self._required & ~chosen_nodes:
                chosen_nodes |= leaf
                chosen_leaves += 1
                supply = _add_supplies(supply, self._supply_of(leaf))
        if chosen_leaves > self._max_leaves:
            return None
        if self._coverage(supply) >= 1 and (placement := self._fit(chosen_nodes)):
            return placement

        smallest_first = sorted((leaf for leaf in leaves if leaf & ~chosen_nodes), key=int.bit_count)
        largest_first = self._by_falling_supply(list(smallest_first))
        while chosen_leaves < self._max_leaves and (largest := next(largest_first, None)):
            supply_with_largest = _add_supplies(supply, self._supply_of(largest))
            if self._coverage(supply_with_largest) >= 1:
                for last in smallest_first:
                    if self._completes(supply, last) and (placement := self._fit(chosen_nodes | last)):
                        return placement
                # The amounts suffice, so the request wants something else, such as features or contiguous nodes.
                if not self._resolved.request.switches:
                    return self._fit(union(leaves))
            chosen_nodes |= largest
            chosen_leaves += 1
            supply = supply_with_largest
            smallest_first.remove(largest)
        return None

    def _by_falling_supply(self, leaves: list[int]) -> Iterator[int]:
        """Sorts lazily by an upper bound, so that a leaf's nodes are looked at only when it might be the next."""
        heap = [(-self._coverage(self._supply_bound(leaf)), position, leaf) for position, leaf in enumerate(leaves)]
        heapq.heapify(heap)
        while heap:
            minus_estimate, position, leaf = heapq.heappop(heap)
            coverage = self._coverage(self._supply_of(leaf))
            if coverage >= -minus_estimate:
                yield leaf
            elif coverage:
                heapq.heappush(heap, (-coverage, position, leaf))

    def _completes(self, supply: _Supply, leaf: int) -> bool:
        """Whether the leaf makes the supply enough. The bound is asked first, since it costs no look at any node."""
        if self._coverage(_add_supplies(supply, self._supply_bound(leaf))) < 1:
            return False
        return self._coverage(_add_supplies(supply, self._supply_of(leaf))) >= 1

    def _coverage(self, supply: _Supply) -> float:
        """The fraction of the request that is supplied, in whatever is scarcest. It is above 0 if there is any node."""
        needs = self._node_count, *self._resolved.totals
        fraction = min(have / float(need) for have, need in zip(supply, needs, strict=True) if need)
        node_count = supply[0]
        return fraction + _ROUNDING_SLACK if node_count else fraction

    def _supply_bound(self, leaf: int) -> _Supply:
        return tuple(leaf.bit_count() * float(per_node) for per_node in (1, *self._resolved.max_per_node))

    def _supply_of(self, leaf: int) -> _Supply:
        if leaf not in self._supplies:
            rows: list[tuple[Amount, ...]] = [(0,) * (1 + len(self._resolved.totals))]
            for node in self._resources_of(leaf):
                node_fit = NodeFit(self._resolved, node)
                if not node_fit.shortage:
                    rows.append((1, *node_fit.capacity()))
                elif self._on_full:
                    self._on_full(node)
            self._supplies[leaf] = tuple(float(sum(column)) for column in zip(*rows, strict=True))
        return self._supplies[leaf]

    def _fit(self, nodes: NodeBitmap) -> Placement | None:
        placement = fit(self._resolved, self._resources_of(nodes), self._on_full)
        if isinstance(placement, FitFailure) or len(placement) < self._node_count:
            return None
        return placement


def _add_supplies(first: _Supply, second: _Supply) -> _Supply:
    return tuple(map(add, first, second))


def bitmaps_needed(bitmaps: list[int], node_count: int) -> int:
    """How many of the bitmaps, in their order, it takes to have so many nodes; all plus one if they have too few."""
    total = 0
    for count, bits in enumerate(bitmaps, start=1):
        total += bits.bit_count()
        if total >= node_count:
            return count
    return len(bitmaps) + 1
