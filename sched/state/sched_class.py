"""SchedClass: all that is known about one request in one partition. It holds until the configuration changes.

policy/sched_classes.py works it out, once for all the jobs that make the same request.
"""

from collections.abc import Hashable
from copy import copy
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, union
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.state.topology import Topology

_LOG_LENGTH = 64  # a cache that has not looked at the log for more entries than this may have to start afresh


class PlacementOption(NamedTuple):
    """One way to place a request, such as with its --prefer features, or only on GPUs that are shared already."""

    nodes: NodeBitmap
    resolved: ResolvedRequest


class IdleNodesFitResult(NamedTuple):
    """An answer of `sched_classes.fits_within`: whether a request would fit on these nodes, were they idle."""

    nodes: NodeBitmap
    fits: bool


class FreedNodeLog:
    """The nodes that have gained room, in order of time, so that each FullNodeCache can catch up when it is used."""

    def __init__(self) -> None:
        self.position = 0  # how many entries there have ever been
        self._entries: list[int] = []  # the latest ones

    def append(self, nodes: NodeBitmap) -> None:
        self.position += 1
        self._entries.append(nodes)
        if len(self._entries) > 2 * _LOG_LENGTH:
            del self._entries[:_LOG_LENGTH]

    def freed_since(self, position: int) -> NodeBitmap:
        """For an earlier position. If the log no longer reaches back so far, the answer is all nodes."""
        count = self.position - position
        return union(self._entries[-count:]) if count <= len(self._entries) else ALL_BITS


class FullNodeCache:
    """The nodes that had no room for any part of a request, and have freed nothing since. They need no second look."""

    def __init__(self) -> None:
        # The key is an option's ResolvedRequest. Where a reservation withheld part of the node, it is the pair of that
        # and the ReservationAccess.
        self.nodes: dict[Hashable, int] = {}
        self._log_position = 0

    def add(self, key: Hashable, nodes: NodeBitmap) -> None:
        self.nodes[key] = self.nodes.get(key, 0) | nodes

    def catch_up(self, log: FreedNodeLog) -> None:
        """Forgets the nodes that have gained room since the last call."""
        if self.nodes and self._log_position != log.position:
            freed = log.freed_since(self._log_position)
            self.nodes = {key: full & ~freed for key, full in self.nodes.items() if full & ~freed}
        self._log_position = log.position


class SchedClass:
    def __init__(
        self,
        resolved: ResolvedRequest,
        partition: PartitionConf,
        topology: Topology,
        options: list[PlacementOption],
        required: NodeBitmap,
    ) -> None:
        self.resolved = resolved
        self.partition = partition.name
        self.tier = partition.priority_tier
        self.options = options  # the best comes first
        self.nodes = union(option.nodes for option in options)  # that could each take a part of the request
        self.topology = topology  # that of its partition
        self.exclusive_topo = False  # it shares no leaf switch or base block; `nodes` then has all the nodes of those
        self.required = required  # the nodes that it must have
        self.advance_reservation = ""  # the name of the one that it would run in
        self.least_loaded = False  # it prefers the nodes with the most idle CPUs
        self.jobs_per_cpu = 0  # under OverSubscribe, how many jobs of the partition may share each of its CPUs
        self.depends_on_cotenants = False  # what a node offers it depends on who else is there: see oversubscribe.py
        self.needs_no_licenses = True
        self.min_cpus = 1  # that each of its nodes must have free
        self.min_gpus = 0  # whole ones, that each of its nodes must have free
        self.fits_when_idle = False  # on its nodes, were they all idle and in service

        # Caches.
        self.last_idle_fit: IdleNodesFitResult | None = None
        self.full_nodes = FullNodeCache()

    def copy_without_caches(self) -> "SchedClass":
        copied = copy(self)
        copied.last_idle_fit = None
        copied.full_nodes = FullNodeCache()
        return copied

    @property
    def nodes_not_known_full(self) -> NodeBitmap:
        """An option that only joins shared GPUs is left out, since a later option has all its nodes."""
        options = (option for option in self.options if not option.resolved.rules.only_shared_gpus)
        return union(option.nodes & ~self.full_nodes.nodes.get(option.resolved, 0) for option in options)
