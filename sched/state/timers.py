"""At most one wake-up time for each job."""

import heapq
from collections.abc import Iterator


class Timers:
    def __init__(self) -> None:
        self._times: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []

    def set(self, job: int, time: float | None) -> None:
        if time is None:
            self._times.pop(job, None)
        elif self._times.get(job) != time:
            self._times[job] = time
            heapq.heappush(self._heap, (time, job))
        if len(self._heap) > 2 * len(self._times) + 1000:
            self._heap = sorted((time, job) for job, time in self._times.items())

    def get(self, job: int) -> float | None:
        return self._times.get(job)

    def first(self) -> float | None:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def due(self, now: float, limit: int) -> Iterator[int]:
        for _ in range(limit):
            if (time := self.first()) is None or time > now:
                return
            job = heapq.heappop(self._heap)[1]
            del self._times[job]
            yield job
