"""The jobs that wait only for nodes, grouped so that a pass looks at few of them.

A lane holds the jobs of one shape, so one failed fit skips them all. A territory holds the lanes that could use the
same nodes, so one job that must wait for those nodes skips them all.
"""

import heapq
import itertools
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.demand import Demand

Rank = tuple[int, int]  # lowest first: minus the priority, and the job's id


class Attempt(NamedTuple):
    nodes: int
    demand: Demand


class Shape:
    """What is known about a request in a partition. It holds until the configuration changes."""

    def __init__(self, demand: Demand, partition: PartitionConf, attempts: list[Attempt], required: int) -> None:
        self.demand, self.partition, self.tier = demand, partition.name, partition.priority_tier
        self.attempts, self.required = attempts, required  # the best way to place it comes first
        self.nodes = reduce(or_, (attempt.nodes for attempt in attempts), 0)  # that could each take a part of it
        self.least_loaded = False
        self.least_cpus, self.least_gpus = 1, 0  # on any one node
        self.fits = False  # on all of them, were they idle and well
        self.fits_within = -1, False  # the same, as they are, for the last set of usable nodes


class Lane:
    def __init__(self, shape: Shape, territory: "Territory") -> None:
        self.shape, self.territory = shape, territory
        self.members: dict[int, Rank] = {}
        self.listed: Rank | None = None  # the rank under which it stands in its territory
        self.full: dict[Demand, int] = {}  # nodes that had no room for any part of it, and have freed nothing since
        self.tried = 0, 0  # a job, and the nodes that were not enough for it and have freed nothing since
        self.seen_freed = 0  # how much of the queue's record of freed nodes these two take into account
        self._heap: list[Rank] = []

    def add(self, rank: Rank) -> None:
        self.members[rank[1]] = rank
        heapq.heappush(self._heap, rank)

    def head(self) -> Rank | None:
        while self._heap and self.members.get(self._heap[0][1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None


class Territory:
    def __init__(self, tier: int, nodes: int) -> None:
        self.tier, self.nodes, self.size = tier, nodes, 0
        self._heads: list[tuple[Rank, int, Lane]] = []
        self._order = itertools.count()

    def offer(self, lane: Lane) -> None:
        """Lets the lane take its turn."""
        head = lane.head()
        if head and (lane.listed is None or head < lane.listed):
            lane.listed = head
            heapq.heappush(self._heads, (head, next(self._order), lane))

    def first(self) -> tuple[Rank, Lane] | None:
        while self._heads:
            rank, _, lane = self._heads[0]
            if lane.listed is rank and lane.head() is rank:
                return rank, lane
            heapq.heappop(self._heads)
            if lane.listed is rank:
                lane.listed = None
                self.offer(lane)
        return None

    def set_aside(self, lane: Lane) -> None:
        """Until it is offered again."""
        lane.listed = None


class Queue:
    _FREED_KEPT = 64  # a lane that has not looked for longer starts afresh

    def __init__(self) -> None:
        self.changed = False
        self.places: dict[int, list[Lane]] = {}
        self.territories: dict[tuple[int, int], Territory] = {}
        self.blocked: dict[int, str] = {}  # the reasons that the last pass gave; every other job waits its turn
        self._lanes: dict[Shape, Lane] = {}
        self._freed: list[int] = []  # sets of nodes, the latest last
        self._forgotten = 0

    def place(self, rank: Rank, shapes: Iterable[Shape]) -> None:
        job, shapes = rank[1], list(shapes)
        if [(lane.shape, lane.members[job]) for lane in self.places.get(job, ())] == [(each, rank) for each in shapes]:
            return
        self.remove(job)
        self.changed = True
        lanes = self.places[job] = [self._lanes.get(shape) or self._new_lane(shape) for shape in shapes]
        for lane in lanes:
            lane.add(rank)
            lane.territory.offer(lane)

    def remove(self, job: int) -> None:
        self.changed |= job in self.blocked
        for lane in self.places.pop(job, ()):
            del lane.members[job]
            if not lane.members:
                del self._lanes[lane.shape]
                lane.territory.size -= 1
                if not lane.territory.size:
                    del self.territories[lane.shape.tier, lane.shape.nodes]

    def note_freed(self, nodes: int) -> None:
        self._freed.append(nodes)
        if len(self._freed) > 2 * self._FREED_KEPT:
            del self._freed[: self._FREED_KEPT]
            self._forgotten += self._FREED_KEPT

    def catch_up(self, lane: Lane) -> None:
        """Makes the lane forget what it knew of the nodes that have freed something since it last looked."""
        start, lane.seen_freed = lane.seen_freed - self._forgotten, self._forgotten + len(self._freed)
        freed = -1 if start < 0 else 0
        for nodes in self._freed[max(start, 0) :] if start >= 0 and (lane.full or lane.tried[1]) else ():
            freed |= nodes
        if freed & lane.shape.nodes:
            lane.full, lane.tried = {demand: bits & ~freed for demand, bits in lane.full.items()}, (0, 0)

    def _new_lane(self, shape: Shape) -> Lane:
        key = shape.tier, shape.nodes
        territory = self.territories.get(key) or self.territories.setdefault(key, Territory(*key))
        territory.size += 1
        return self._lanes.setdefault(shape, Lane(shape, territory))
