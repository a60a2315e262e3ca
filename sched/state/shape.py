"""What is known about a request in a partition. It holds until the configuration changes."""

from functools import reduce
from operator import or_
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.demand import Demand


class Attempt(NamedTuple):
    nodes: int
    demand: Demand


class Shape:
    def __init__(self, demand: Demand, partition: PartitionConf, attempts: list[Attempt], required: int) -> None:
        self.demand, self.partition, self.tier = demand, partition.name, partition.priority_tier
        self.attempts, self.required = attempts, required  # the best way to place it comes first
        self.nodes = reduce(or_, (attempt.nodes for attempt in attempts), 0)  # that could each take a part of it
        self.reservation = ""  # the one that it would run in
        self.least_loaded = False
        self.choosy = False  # what a node offers it depends on who else is there: see policy/sharing.py
        self.jobs_per_cpu = 0  # of its partition, where it shares its CPUs
        self.plain = True  # it waits for nothing but room on its nodes
        self.least_cpus, self.least_gpus = 1, 0  # that any one of its nodes must have free
        self.fits = False  # on all of them, were they idle and well
        self.fits_within = -1, False  # the same, as they are, for the last set of usable nodes
        self.full: dict[object, int] = {}  # nodes that had no room for any part of it, and have freed nothing since
        self.seen_freed = 0  # how much of the timeline's record of freed nodes that takes into account

    @property
    def unfilled(self) -> int:
        """Its nodes but for those that `full` rules out."""
        widest = (attempt for attempt in self.attempts if not attempt.demand.rules.joining)
        return reduce(or_, (nodes & ~self.full.get(demand, 0) for nodes, demand in widest), 0)
