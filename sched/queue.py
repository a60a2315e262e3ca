"""The jobs that wait only for nodes, grouped into lanes of one shape so that one failed fit skips them all."""

import heapq
import itertools
from collections.abc import Callable, Iterable

from batchyard.sched.allocator.demand import Demand
from batchyard.sched.model.resources import Request

Rank = tuple[int, int]  # lowest first: minus the priority, and the job's id
LaneKey = tuple[str, Request, int]  # partition, shape and user


class Shape:
    """What is known about a request in a partition. It holds until the configuration changes."""

    def __init__(self, demand: Demand, tier: int, nodes: int, preferred: int, required: int, fits: bool) -> None:
        self.demand, self.tier, self.fits = demand, tier, fits
        self.nodes, self.preferred, self.required = nodes, preferred, required  # `nodes` could each take a part of it
        self.fits_within: tuple[int, bool] = (nodes, fits)  # the answer for the last set of usable nodes


class Lane:
    def __init__(self, key: LaneKey, shape: Shape) -> None:
        self.key, self.shape = key, shape
        self.members: dict[int, Rank] = {}
        self.listed: Rank | None = None  # the rank under which it stands among the queue's heads
        self.full = 0  # nodes that had no room for any part of it, and have freed nothing since
        self.tried = 0  # nodes that were not enough together, and have freed nothing since
        self._heap: list[Rank] = []

    def add(self, rank: Rank) -> None:
        self.members[rank[1]] = rank
        heapq.heappush(self._heap, rank)

    def head(self) -> Rank | None:
        while self._heap and self.members.get(self._heap[0][1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None


class Queue:
    def __init__(self) -> None:
        self.changed = False
        self.places: dict[int, list[Lane]] = {}
        self.blocked: dict[int, str] = {}  # the reasons that the last pass gave; every other job waits its turn
        self._lanes: dict[LaneKey, Lane] = {}
        self._heads: list[tuple[int, Rank, int, Lane]] = []
        self._remembering: set[Lane] = set()
        self._order = itertools.count()

    def place(self, rank: Rank, keys: Iterable[LaneKey], shape_of: Callable[[LaneKey], Shape]) -> None:
        job, keys = rank[1], list(keys)
        if [(lane.key, lane.members[job]) for lane in self.places.get(job, ())] == [(key, rank) for key in keys]:
            return
        self.remove(job)
        self.changed = True
        for key in keys:
            lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(key, shape_of(key)))
            lane.add(rank)
            self.places.setdefault(job, []).append(lane)
            self.offer(lane)

    def remove(self, job: int) -> None:
        for lane in self.places.pop(job, ()):
            self.changed = True
            del lane.members[job]
            if not lane.members:
                del self._lanes[lane.key]
                self._remembering.discard(lane)
        if not self._lanes:
            self._heads.clear()

    def offer(self, lane: Lane) -> None:
        """Lets the lane take its turn again."""
        head = lane.head()
        if head and (lane.listed is None or head < lane.listed):
            lane.listed = head
            heapq.heappush(self._heads, (-lane.shape.tier, head, next(self._order), lane))

    def take(self) -> tuple[Lane, int] | None:
        """The lane whose turn it is, and its first job. The caller offers it again."""
        while self._heads:
            _, rank, _, lane = heapq.heappop(self._heads)
            if lane.listed is rank:
                lane.listed = None
                if lane.head() is rank:
                    return lane, rank[1]
                self.offer(lane)
        return None

    def remember(self, lane: Lane) -> None:
        self._remembering.add(lane)

    def reopen(self, freed: int) -> None:
        for lane in self._remembering:
            if freed & lane.shape.nodes:
                lane.full &= ~freed
                lane.tried = 0
