"""What is known about a request in a partition. It holds until the configuration changes."""

from functools import reduce
from operator import or_
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.resolved_request import ResolvedRequest


class PlacementOption(NamedTuple):
    nodes: int
    resolved: ResolvedRequest


class SchedClass:
    def __init__(
        self, demand: ResolvedRequest, partition: PartitionConf, attempts: list[PlacementOption], required: int
    ) -> None:
        self.resolved, self.partition, self.tier = demand, partition.name, partition.priority_tier
        self.options, self.required = attempts, required  # the best way to place it comes first
        self.nodes = reduce(or_, (attempt.nodes for attempt in attempts), 0)  # that could each take a part of it
        self.reservation = ""  # the one that it would run in
        self.least_loaded = False
        self.depends_on_cotenants = False  # what a node offers it depends on who else is there: see policy/sharing.py
        self.jobs_per_cpu = 0  # of its partition, where it shares its CPUs
        self.needs_no_licenses = True  # it waits for nothing but room on its nodes
        self.min_cpus, self.min_gpus = 1, 0  # that any one of its nodes must have free
        self.fits_when_idle = False  # on all of them, were they idle and well
        self.fits_within = -1, False  # the same, as they are, for the last set of usable nodes
        self.full: dict[object, int] = {}  # nodes that had no room for any part of it, and have freed nothing since
        self.seen_freed = 0  # how much of the timeline's record of freed nodes that takes into account

    @property
    def unfilled(self) -> int:
        """Its nodes but for those that `full` rules out."""
        widest = (attempt for attempt in self.options if not attempt.resolved.rules.only_shared_gpus)
        return reduce(or_, (nodes & ~self.full.get(demand, 0) for nodes, demand in widest), 0)
