"""topology/block: places a request within the smallest block that its size allows, or makes it wait.

The base blocks of the conf are the lowest level. Each larger BlockSize is a level above, whose blocks are runs of
adjacent base blocks. The whole topology is the last level.

The rule, for a segment of n nodes (a job without --segment is one segment):
- it lies within one block of the lowest level whose size is at least n;
- there it spans at most ceil(n / s) blocks of the level below, whose size is s.
Segments are independent of each other, unless --spread-segments or --consolidate-segments ties them.

Method:
1. `fit` places the request as if there were no blocks, which says how many nodes it takes now.
2. The blocks of the level are tried by best fit: the one with the fewest nodes that have room comes first. That keeps
   the emptier blocks for larger jobs. Counting the nodes in a bitmap rules most blocks out without a look at any node.
3. Within a block, the largest lower blocks are taken until one more is enough. That one is the smallest that is.
4. `fit` divides the request among the chosen nodes.

Invariant: a placement always keeps the rule. Where nodes have unequal room, the search may miss one that exists.
A block is represented by the bitmap of its nodes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import chain, islice
from typing import NamedTuple

from batchyard.conf.records import TopologyConf
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import OnFull, fit
from batchyard.sched.allocator.node_fit import NodeCapacity, NodeFit
from batchyard.sched.allocator.switches import ResourcesOfNodes, bitmaps_needed
from batchyard.sched.model.bitmaps import NodeBitmap, union
from batchyard.sched.model.resolved_request import ANY_NUMBER, ResolvedRequest
from batchyard.sched.model.resources import Placement


class Block(NamedTuple):
    nodes: NodeBitmap
    parts: list["Block"]  # its blocks of the level below; a base block has none


class BlockLevel(NamedTuple):
    size: int
    part_size: int  # the size of the level below; for the lowest level, its own
    blocks: list[Block]


class BlockHierarchy:
    def __init__(
        self, topology: TopologyConf, bitmap_of: Callable[[Iterable[str]], int], nodes_by_weight: list[int]
    ) -> None:
        self.nodes_by_weight = nodes_by_weight  # the nodes of each Weight, the lightest first
        self.base_size = topology.block_sizes[0]
        self.base_blocks = [bitmap_of(unit.nodes) for unit in topology.units]
        self.nodes = union(self.base_blocks)
        self.levels = [BlockLevel(self.base_size, self.base_size, [Block(nodes, []) for nodes in self.base_blocks])]
        for size in topology.block_sizes[1:]:
            lower = self.levels[-1]
            run_length = size // lower.size
            runs = [lower.blocks[start : start + run_length] for start in range(0, len(lower.blocks), run_length)]
            blocks = [Block(union(part.nodes for part in run), run) for run in runs]
            self.levels.append(BlockLevel(size, lower.size, blocks))
        highest = self.levels[-1]
        self.levels.append(BlockLevel(ANY_NUMBER, highest.size, [Block(self.nodes, highest.blocks)]))

    def level_for(self, node_count: int) -> BlockLevel:
        return next((level for level in self.levels if level.size >= node_count), self.levels[-1])


class _Attempt(NamedTuple):
    """One try of a search."""

    node_count: int
    even_shares: bool  # only nodes that hold an even share of the tasks and GRES count, so any choice of them suffices


class BlockSearch:
    """One search among `nodes`, which include the required ones. `resources_of` may be asked about a node again."""

    def __init__(
        self,
        hierarchy: BlockHierarchy,
        resolved: ResolvedRequest,
        nodes: NodeBitmap,
        required: NodeBitmap,
        resources_of: ResourcesOfNodes,
        on_full: OnFull | None = None,
    ) -> None:
        self._hierarchy = hierarchy
        self._resolved = resolved
        self._nodes = nodes
        self._required = required
        self._resources_of = resources_of
        self._on_full = on_full
        self._unread = nodes  # those that have not been looked at
        self._nodes_by_capacity: dict[NodeCapacity, NodeBitmap] = defaultdict(int)  # those that were, and have room
        self._max_large_segments: dict[NodeBitmap, int] = {}  # by the nodes offered; it spares a range its retries

    def run(self) -> Placement | None:
        without_blocks = fit(self._resolved, self._resources_of(self._nodes), self._on_full)
        if isinstance(without_blocks, FitFailure):
            return None
        for node_count in self._node_counts(len(without_blocks)):
            has_shares = node_count > 1 and any(self._resolved.totals)
            if has_shares and (placement := self._place(_Attempt(node_count, even_shares=True))):
                return placement
            if placement := self._place(_Attempt(node_count, even_shares=False)):
                return placement
        if self._resolved.min_nodes == 1:  # a node in no block is the last resort
            return self._fit([self._nodes & ~self._hierarchy.nodes], node_count=1)
        return None

    def _node_counts(self, without_blocks: int) -> Iterator[int]:
        """The sizes to try: a range from its largest down, and any other request from its smallest up."""
        resolved = self._resolved
        segment_size = resolved.request.segment_size
        if resolved.target_nodes > resolved.min_nodes:
            fewest = max(resolved.min_nodes, resolved.nodes_lower_bound)
            counts = range(without_blocks, fewest - 1, -1)
        else:  # nodes with less room may do, but only so many that the job stays within its base block or segments
            unit = segment_size or self._hierarchy.base_size
            may_grow = segment_size or without_blocks < unit
            most = divide_rounding_up(without_blocks, unit) * unit if may_grow else without_blocks
            counts = range(without_blocks, min(most, resolved.max_nodes) + 1)
        for count in counts:
            is_whole_segments = not segment_size or count <= segment_size or count % segment_size == 0
            if is_whole_segments and count in (resolved.request.node_counts or (count,)):
                yield count

    def _place(self, attempt: _Attempt) -> Placement | None:
        segment_size = self._resolved.request.segment_size
        if 0 < segment_size < attempt.node_count:
            choices = self._choices_of_segments(attempt, segment_size)
        else:
            choices = self._choices_of_one_segment(attempt, attempt.node_count, self._nodes, self._required)
        for groups in choices:
            if placement := self._fit(groups, attempt.node_count):
                return placement
        return None

    # Several segments.

    def _choices_of_segments(self, attempt: _Attempt, segment_size: int) -> Iterator[list[NodeBitmap]]:
        """Each choice is exactly the nodes of all the segments. As in Slurm, a --nodelist must name them all."""
        offered = self._required or self._nodes
        segment_count = attempt.node_count // segment_size
        scopes = [self._hierarchy.nodes]
        if self._resolved.request.consolidate_segments:
            level = self._hierarchy.level_for(self._consolidated_size(segment_count, segment_size))
            scopes = [block.nodes for block in self._best_fit_first(level, attempt.node_count, offered, self._required)]
        are_small = segment_size <= self._hierarchy.base_size
        choose_segments = self._choose_small_segments if are_small else self._choose_large_segments
        for scope in scopes:
            if segments := choose_segments(attempt, segment_size, offered & scope):
                yield segments

    def _consolidated_size(self, segment_count: int, segment_size: int) -> int:
        """The size of the base blocks that the segments take, were those idle."""
        base_size = self._hierarchy.base_size
        if segment_size > base_size or self._resolved.request.spread_segments:
            return segment_count * divide_rounding_up(segment_size, base_size) * base_size
        return divide_rounding_up(segment_count, base_size // segment_size) * base_size

    def _choose_small_segments(self, attempt: _Attempt, segment_size: int, offered: NodeBitmap) -> list[NodeBitmap]:
        """Segments that fit in a base block fill the fullest blocks first. The result is empty unless all fit."""
        wanted = attempt.node_count // segment_size
        max_per_block = 1 if self._resolved.request.spread_segments else wanted

        def segments_in(nodes: NodeBitmap) -> int:
            return min(max_per_block, nodes.bit_count() // segment_size)

        if sum(segments_in(block & offered) for block in self._hierarchy.base_blocks) < wanted:
            return []
        chosen = []
        for block in self._best_fit_first(self._hierarchy.levels[0], segment_size, offered, required=0):
            with_room = self._with_room(block.nodes & offered, attempt)
            count = min(wanted, segments_in(with_room))
            chosen.append(self._first_nodes([with_room], count * segment_size))
            wanted -= count
            if not wanted:
                return chosen
        return []

    def _choose_large_segments(self, attempt: _Attempt, segment_size: int, offered: NodeBitmap) -> list[NodeBitmap]:
        """Segments that span base blocks are placed one after another. The result is empty unless all fit."""
        wanted = attempt.node_count // segment_size
        if wanted > self._max_large_segments.get(offered, wanted):
            return []
        segments: list[NodeBitmap] = []
        left = offered
        for _ in range(wanted):
            groups = next(self._choices_of_one_segment(attempt, segment_size, left, required=0), None)
            if not groups:
                if not attempt.even_shares:
                    self._max_large_segments[offered] = len(segments)
                return []
            segment = self._first_nodes(groups, segment_size)
            segments.append(segment)
            left &= ~segment
            if self._resolved.request.spread_segments:
                left &= ~union(block for block in self._hierarchy.base_blocks if block & segment)
        return segments

    # One segment.

    def _choices_of_one_segment(
        self, attempt: _Attempt, size: int, offered: NodeBitmap, required: NodeBitmap
    ) -> Iterator[list[NodeBitmap]]:
        """Each choice is groups of nodes, in the order in which to take them. Any `size` of those keep the rule."""
        level = self._hierarchy.level_for(size)
        max_parts = divide_rounding_up(size, level.part_size)
        for block in self._best_fit_first(level, size, offered, required):
            with_room = self._with_room(block.nodes & offered, attempt)
            if with_room.bit_count() < size or required & ~with_room:
                continue
            for parts in _fewest_parts(block.parts or [block], with_room, required, size, max_parts):
                yield [base & with_room for part in parts for base in _base_blocks_by_size(part, with_room)]

    def _best_fit_first(self, level: BlockLevel, size: int, offered: NodeBitmap, required: NodeBitmap) -> list[Block]:
        """The blocks that are offered enough nodes, by Weight and then by how few nodes that is."""
        weights = self._hierarchy.nodes_by_weight

        def preference(block: Block) -> tuple[int, int]:
            nodes = block.nodes & offered
            weights_needed = bitmaps_needed([each & nodes for each in weights], size) if len(weights) > 1 else 1
            return weights_needed, nodes.bit_count()

        large_enough = (block for block in level.blocks if (block.nodes & offered).bit_count() >= size)
        return sorted((block for block in large_enough if not required & ~block.nodes), key=preference)

    # Looking at nodes.

    def _with_room(self, nodes: NodeBitmap, attempt: _Attempt) -> NodeBitmap:
        """Those of the nodes that can take a part of the request."""
        for node in self._resources_of(nodes & self._unread):
            node_fit = NodeFit(self._resolved, node)
            if not node_fit.shortage:
                self._nodes_by_capacity[node_fit.capacity()] |= 1 << node.index
            elif self._on_full:
                self._on_full(node)
        self._unread &= ~nodes

        with_room = 0
        for capacity, alike in self._nodes_by_capacity.items():
            if not attempt.even_shares or self._holds_even_share(capacity, attempt.node_count):
                with_room |= alike
        return nodes & with_room

    def _first_nodes(self, groups: list[NodeBitmap], count: int) -> NodeBitmap:
        """Group by group, and within each in order of preference."""
        preferred_first = chain.from_iterable(map(self._resources_of, groups))
        return union(1 << node.index for node in islice(preferred_first, count))

    def _holds_even_share(self, capacity: NodeCapacity, node_count: int) -> bool:
        return all(have * node_count >= need for have, need in zip(capacity, self._resolved.totals, strict=True))

    def _fit(self, groups: list[NodeBitmap], node_count: int) -> Placement | None:
        """On exactly so many nodes, of which the first groups give all that they can."""
        sized = copy(self._resolved)
        sized.min_nodes = sized.max_nodes = sized.target_nodes = node_count
        required_first = [self._required & union(groups), *(group & ~self._required for group in groups)]
        placement = fit(sized, chain.from_iterable(map(self._resources_of, required_first)), self._on_full)
        return None if isinstance(placement, FitFailure) else placement


def _fewest_parts(
    parts: list[Block], nodes: NodeBitmap, required: NodeBitmap, size: int, max_parts: int
) -> Iterator[list[Block]]:
    """Sets of at most `max_parts` that have `size` of the nodes, and all the required ones. The fewest come first."""

    def node_count(part: Block) -> int:
        return (part.nodes & nodes).bit_count()

    chosen = [part for part in parts if part.nodes & required]
    others = [part for part in parts if part.nodes & nodes and not part.nodes & required]
    missing = size - sum(map(node_count, chosen))
    if missing <= 0 and len(chosen) <= max_parts:
        yield list(chosen)
    while others and len(chosen) < max_parts:
        for last in sorted(others, key=node_count):
            if node_count(last) >= missing:
                yield [*chosen, last]
        largest = max(others, key=node_count)
        others.remove(largest)
        chosen.append(largest)
        missing -= node_count(largest)


def _base_blocks_by_size(block: Block, nodes: NodeBitmap) -> Iterator[NodeBitmap]:
    """At each level, the blocks with the most of the nodes come first, so a job that takes a few spans the fewest."""
    if not block.parts:
        yield block.nodes
    for part in sorted(block.parts, key=lambda part: -(part.nodes & nodes).bit_count()):
        yield from _base_blocks_by_size(part, nodes)
