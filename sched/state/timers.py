"""Timers, such as the one by which each job is advanced at its time limit or its --begin."""

import heapq
from collections.abc import Iterator

_STALE_ENTRIES_ALLOWED = 1000  # beyond one for each timer


class TimerHeap:
    """At most one wake-up time for each key, such as a job id.

    The heap uses lazy deletion: an entry counts only while `_times` agrees with it, so a timer is cheap to move.
    """

    def __init__(self) -> None:
        self._times: dict[int, float] = {}  # by key
        self._heap: list[tuple[float, int]] = []  # of time and key

    def set(self, key: int, time: float | None) -> None:
        """None clears the timer."""
        if time is None:
            self._times.pop(key, None)
        elif self._times.get(key) != time:
            self._times[key] = time
            heapq.heappush(self._heap, (time, key))
        if len(self._heap) > 2 * len(self._times) + _STALE_ENTRIES_ALLOWED:
            self._heap = sorted((time, key) for key, time in self._times.items())

    def get(self, key: int) -> float | None:
        return self._times.get(key)

    def earliest(self) -> float | None:
        while self._heap:
            time, key = self._heap[0]
            if self._times.get(key) == time:
                return time
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: float, max_count: int) -> Iterator[int]:
        """Clear the timers that are due, earliest first, and yield their keys."""
        for _ in range(max_count):
            time = self.earliest()
            if time is None or time > now:
                return
            _, key = heapq.heappop(self._heap)
            del self._times[key]
            yield key
