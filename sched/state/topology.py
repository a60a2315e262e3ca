"""One topology of the conf, over the nodes of a NodeTable. Each partition places its jobs by one of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property

from batchyard.conf.records import TopologyConf, TopologyUnit
from batchyard.conf.values.topology import BLOCK, TREE, leaf_units, names_by_level
from batchyard.sched.allocator.blocks import BlockHierarchy
from batchyard.sched.allocator.switches import SwitchTree
from batchyard.sched.model.bitmaps import NodeBitmap, union
from batchyard.sched.model.topology import TopologyAddress


class Topology:
    """It has a tree, or blocks, or neither. A topology whose units have no nodes is as good as flat."""

    def __init__(
        self, conf: TopologyConf, bitmap_of: Callable[[Iterable[str]], NodeBitmap], nodes_by_weight: list[NodeBitmap]
    ) -> None:
        self.conf = conf
        self.leaves = [bitmap_of(unit.nodes) for unit in leaf_units(conf)]  # its leaf switches or base blocks
        self.steers_placement = conf.kind in (TREE, BLOCK) and any(unit.nodes for unit in conf.units)
        self.tree: SwitchTree | None = None
        self.blocks: BlockHierarchy | None = None
        if self.steers_placement and conf.kind == TREE:
            self.tree = SwitchTree(conf.units, bitmap_of, nodes_by_weight)
        elif self.steers_placement:
            self.blocks = BlockHierarchy(conf, bitmap_of, nodes_by_weight)

    def without_placement_rules(self) -> "Topology":
        """A copy with the same leaves, under which a job may take any nodes."""
        flat = copy(self)
        flat.tree = flat.blocks = None
        return flat

    def with_leaves_of(self, nodes: NodeBitmap) -> NodeBitmap:
        """The nodes, and all that share a leaf switch or a base block with any of them."""
        return nodes | union(leaf for leaf in self.leaves if leaf & nodes)

    @cached_property
    def leaf_of_node(self) -> dict[str, int]:
        """By name, the position of each node's leaf. A node under several leaf switches has the first."""
        positions: dict[str, int] = {}
        for position, unit in enumerate(leaf_units(self.conf)):
            for name in unit.nodes:
                positions.setdefault(name, position)
        return positions

    def addresses(self, names: Iterable[str]) -> dict[str, TopologyAddress]:
        """Of those of the nodes that are beneath a switch or in a block."""
        if not self.steers_placement:
            return {}
        addresses = {}
        for name in names:
            if units := self._units_of_node.get(name):
                addresses[name] = TopologyAddress(units[0].kind, names_by_level(units))
        return addresses

    @cached_property
    def _units_of_node(self) -> dict[str, list[TopologyUnit]]:
        units: dict[str, list[TopologyUnit]] = defaultdict(list)
        for unit in self.conf.units:
            for name in unit.nodes:
                units[name].append(unit)
        return units
