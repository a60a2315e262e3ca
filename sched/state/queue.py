"""The jobs that could start but for what is free, grouped so that a pass looks at few of them.

A lane holds jobs that are alike in all that scheduling asks about, so one failed try skips them all. A territory holds
the lanes that could use the same nodes, in order. A lane that waits for something other than room is parked.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from batchyard.sched.state.shape import Shape

Rank = tuple[int, int, int]  # lowest first: minus the tier, minus the priority, and the job's id
NEXT_PASS = "next pass"  # the cause of a wait that only lets this pass look beyond the lane


class Wait(NamedTuple):
    reason: str
    cause: Hashable  # `Queue.unpark` of this ends it


class LaneKey(NamedTuple):
    shape: Shape
    duration: float  # the longest that it may hold its nodes
    least_duration: float  # less, with --time-min
    owner: tuple[object, ...]  # all else that policies tell jobs apart by


class Lane:
    __slots__ = ("_heap", "key", "members", "rank", "serial", "shape", "territory", "tried_in", "wait")

    def __init__(self, key: LaneKey, serial: int, territory: "Territory") -> None:
        self.key, self.shape, self.serial, self.territory = key, key.shape, serial, territory
        self.members: dict[int, Rank] = {}
        self.rank: Rank | None = None  # of its first job, while it stands in its territory
        self.wait: Wait | None = None
        self.tried_in = -1  # the last backfill pass that found no room for it
        self._heap: list[Rank] = []

    def add(self, rank: Rank) -> None:
        self.members[rank[-1]] = rank
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self.members) + 8:
            self._heap = sorted(self.members.values())
        if self.rank and rank < self.rank:
            self.tried_in = -1

    @property
    def best(self) -> Rank:
        """Of its first job, also while it is parked."""
        return self._heap[0]

    def first(self, count: int) -> list[Rank]:
        return heapq.nsmallest(count, self.members.values())

    def refile(self) -> None:
        while self._heap and self.members.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        rank, turns = self._heap[0] if self._heap and not self.wait else None, self.territory.turns
        if rank != self.rank:
            if self.rank:
                del turns[bisect_left(turns, (self.rank, self.serial))]
            if rank:
                insort(turns, (rank, self.serial, self))
            self.rank = rank


Turn = tuple[Rank, int, Lane]


class Territory:
    def __init__(self, nodes: int) -> None:
        self.nodes, self.size = nodes, 0
        self.turns: list[Turn] = []  # in order


class Queue:
    def __init__(self) -> None:
        self.changed = False  # in a way that the last pass in order has not seen
        self.edits = 0  # how often a job has come or gone, or a lane was unparked
        self.arrivals = 0  # how often a job has come, or a lane was unparked
        self.places: dict[int, list[Lane]] = {}
        self.territories: dict[int, Territory] = {}
        self.blocked: dict[int, str] = {}  # the reasons that the last pass gave; every other job waits its turn
        self.lanes: dict[LaneKey, Lane] = {}
        self._parked: dict[Hashable, set[Lane]] = {}
        self._serials = itertools.count()

    def place(self, job: int, entries: list[tuple[Rank, LaneKey]]) -> None:
        if [(lane.members[job], lane.key) for lane in self.places.get(job, ())] == entries:
            return
        self.remove(job)
        self.changed, self.edits = True, self.edits + 1
        self.arrivals += 1
        lanes = self.places[job] = [self.lanes.get(key) or self._new_lane(key) for _, key in entries]
        for lane, (rank, _) in zip(lanes, entries, strict=True):
            lane.add(rank)
            lane.refile()

    def remove(self, job: int) -> None:
        for lane in self.places.pop(job, ()):
            self.changed, self.edits = True, self.edits + 1
            del lane.members[job]
            lane.refile()
            if not lane.members:
                self._drop(lane)

    def reason(self, job: int) -> str:
        waits = [lane.wait for lane in self.places[job]]
        return waits[0].reason if waits[0] and all(waits) else self.blocked.get(job, "Priority")

    def park(self, lane: Lane, wait: Wait) -> None:
        lane.wait = wait
        self._parked.setdefault(wait.cause, set()).add(lane)
        lane.refile()

    def unpark(self, causes: Iterable[Hashable] | None = None) -> None:
        """None stands for all."""
        for cause in list(self._parked) if causes is None else causes:
            for lane in self._parked.pop(cause, ()):
                lane.wait, lane.tried_in, self.changed = None, -1, True
                self.edits += 1
                self.arrivals += 1
                lane.refile()

    def _new_lane(self, key: LaneKey) -> Lane:
        nodes = key.shape.nodes
        territory = self.territories.get(nodes) or self.territories.setdefault(nodes, Territory(nodes))
        territory.size += 1
        return self.lanes.setdefault(key, Lane(key, next(self._serials), territory))

    def _drop(self, lane: Lane) -> None:
        del self.lanes[lane.key]
        if lane.wait:
            self._parked[lane.wait.cause].remove(lane)
            if not self._parked[lane.wait.cause]:
                del self._parked[lane.wait.cause]
        lane.territory.size -= 1
        if not lane.territory.size:
            del self.territories[lane.shape.nodes]
