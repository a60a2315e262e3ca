"""Chooses the switches of a tree: the lowest that can hold a demand, and beneath it the fewest leaves, by best fit.

Counting the nodes in a bitmap rules most switches out. Only the leaves that are then in question are looked at.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add, or_

from batchyard.conf.records import Amount, TopologyUnit
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resolved_request import ANY_NUMBER, ResolvedRequest
from batchyard.sched.model.resources import Placement

ResourcesOfNodes = Callable[[int], Iterable[NodeResources]]  # of a set of nodes, in order of preference
Supply = tuple[float, ...]  # nodes, then tasks, then each need
Switch = tuple[int, list[int]]  # the nodes beneath it, and those of each of its leaves


class SwitchTree:
    def __init__(self, units: Sequence[TopologyUnit], bits: Callable[[Iterable[str]], int], weights: list[int]) -> None:
        """`weights` are the sets of nodes of each weight, the lightest first."""
        self.weights, self.nodes = weights, 0
        self.levels: list[list[Switch]] = []
        left, below = {unit.name: unit for unit in units}, dict[str, Switch]()
        while ready := [unit for unit in left.values() if all(child in below for child in unit.children)]:
            for unit in ready:
                own = nodes = bits(left.pop(unit.name).nodes)
                for child in unit.children:
                    own &= ~below[child][0]
                leaves = (own, *(leaf for child in unit.children for leaf in below[child][1]))
                below[unit.name] = nodes, list(dict.fromkeys(filter(None, leaves)))
                self.nodes |= nodes
            self.levels.append([below[unit.name] for unit in ready])


class SwitchSearch:
    """Of these nodes, which include the required ones. `pools` may be asked about any of them more than once."""

    def __init__(
        self,
        tree: SwitchTree,
        demand: ResolvedRequest,
        nodes: int,
        required: int,
        pools: ResourcesOfNodes,
        on_full: Callable[[NodeResources], object] = id,
    ) -> None:
        self._tree, self._demand, self._nodes, self._required = tree, demand, nodes, required
        self._pools, self._on_full = pools, on_full
        self._most_leaves = demand.request.switches or ANY_NUMBER
        self._size = demand.min_nodes
        self._supplies: dict[int, Supply] = {}

    def run(self) -> Placement | None:
        demand = self._demand
        if demand.min_nodes > 1 and not any(self._candidates()):
            return None
        if not (anywhere := self._fit(self._nodes)):
            return None
        # A range of sizes gets as many nodes as it would without a tree, or else as many as any switch has for it.
        best, low, high = None, demand.min_nodes, max(demand.min_nodes, min(demand.target_nodes, len(anywhere)))
        self._size = high
        while low <= high:
            if found := next(filter(None, map(self._beneath, self._candidates())), None):
                best, low = found, self._size + 1
            else:
                high = self._size - 1
            self._size = (low + high + 1) // 2
        if best or demand.min_nodes > 1:
            return best
        unconnected = (1 << index for index in set_bits(self._nodes & ~self._tree.nodes))
        return next(filter(None, (self._fit(bit) for bit in unconnected if not self._required & ~bit)), None)

    def _candidates(self) -> Iterator[list[int]]:
        """The leaves of each switch that may do, the best first."""
        nodes, required, weights = self._nodes, self._required, self._tree.weights
        least = max(self._size, self._demand.least_nodes)
        for level in self._tree.levels:
            found: list[tuple[int, int, int, int, list[int]]] = []
            for members, leaves in level:
                if (mine := members & nodes) and (count := mine.bit_count()) >= least and required & mine == required:
                    spans = _fewest(_largest([leaf & nodes for leaf in leaves]), least) if len(leaves) > 1 else 1
                    weight = _fewest([group & mine for group in weights], least) if len(weights) > 1 else 1
                    if spans <= self._most_leaves:
                        found.append((spans, weight, count, len(found), leaves))
            for *_, leaves in sorted(found):
                yield [leaf & nodes for leaf in leaves if leaf & nodes]

    def _beneath(self, leaves: list[int]) -> Placement | None:
        """Takes the largest leaves until one more is enough, and for that one the smallest that is."""
        if len(leaves) == 1:
            return self._fit(leaves[0])
        chosen, count, have = 0, 0, (0.0,) * (1 + len(self._demand.totals))
        for leaf in leaves:
            if leaf & self._required & ~chosen:
                chosen, count, have = chosen | leaf, count + 1, tuple(map(add, have, self._supply(leaf)))
        if count > self._most_leaves:
            return None
        if self._part(have) >= 1 and (placement := self._fit(chosen)):
            return placement
        left = sorted((leaf for leaf in leaves if leaf & ~chosen), key=int.bit_count)
        for _, leaf in zip(range(count, self._most_leaves), self._largest_first(left[:]), strict=False):
            if self._part(more := tuple(map(add, have, self._supply(leaf)))) >= 1:
                for last in left:
                    if self._completes(have, last) and (placement := self._fit(chosen | last)):
                        return placement
                if not self._demand.request.switches:  # it wants more than amounts, such as features or a row
                    return self._fit(reduce(or_, leaves))
            chosen, have = chosen | leaf, more
            left.remove(leaf)
        return None

    def _largest_first(self, leaves: list[int]) -> Iterator[int]:
        heap = [(-self._part(self._bound(leaf)), at, leaf) for at, leaf in enumerate(leaves)]
        heapq.heapify(heap)
        while heap:
            hoped, at, leaf = heapq.heappop(heap)
            if (real := -self._part(self._supply(leaf))) <= hoped:
                yield leaf
            elif real:
                heapq.heappush(heap, (real, at, leaf))

    def _completes(self, have: Supply, leaf: int) -> bool:
        return all(self._part(tuple(map(add, have, measure(leaf)))) >= 1 for measure in (self._bound, self._supply))

    def _part(self, supply: Supply) -> float:
        """Of the demand, in what there is least of."""
        goal = self._size, *self._demand.totals
        return min(have / float(need) for have, need in zip(supply, goal, strict=True) if need) + 1e-9 * bool(supply[0])

    def _bound(self, leaf: int) -> Supply:
        return tuple(leaf.bit_count() * float(most) for most in (1, *self._demand.max_per_node))

    def _supply(self, leaf: int) -> Supply:
        if leaf not in self._supplies:
            rows: list[tuple[Amount, ...]] = [(0,) * (1 + len(self._demand.totals))]
            for pool in self._pools(leaf):
                if (room := NodeFit(self._demand, pool)).shortage:
                    self._on_full(pool)
                else:
                    rows.append((1, *room.capacity()))
            self._supplies[leaf] = tuple(float(sum(column)) for column in zip(*rows, strict=True))
        return self._supplies[leaf]

    def _fit(self, nodes: int) -> Placement | None:
        placement = fit(self._demand, self._pools(nodes), self._on_full)
        return None if isinstance(placement, FitFailure) or len(placement) < self._size else placement


def _largest(sets: list[int]) -> list[int]:
    return sorted(sets, key=int.bit_count, reverse=True)


def _fewest(sets: list[int], nodes: int) -> int:
    """How many of the sets, in their order, have so many nodes."""
    return 1 + sum(total < nodes for total in accumulate(map(int.bit_count, sets)))
