"""Measures the pauses of the controller's loop, for sdiag.

A pause is one turn of the loop: from when it wakes until it next looks at its sockets. Each part of the controller says
when it begins to work, and the one that took most of a turn is named as its cause.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable

from batchyard.daemon.slurmctld.diagnostics.call_names import name_of
from batchyard.sched.model.statistics import RECENT_SECONDS, Pause
from batchyard.sched.state.slicing import Cause

CONNECTIONS = "connections"  # the cause of whatever no part has claimed


class _Longest:
    """The longest of the recent pauses, by one measure."""

    def __init__(self, measure: Callable[[Pause], int]) -> None:
        self._measure = measure
        self._candidates: deque[Pause] = deque()  # each is shorter and later than the one before it

    def add(self, pause: Pause) -> None:
        candidates, length = self._candidates, self._measure(pause)
        while candidates and self._measure(candidates[-1]) <= length:
            candidates.pop()
        candidates.append(pause)

    def at(self, now: float) -> Pause:
        while self._candidates and self._candidates[0].time < now - RECENT_SECONDS:
            self._candidates.popleft()
        return self._candidates[0] if self._candidates else Pause()


class PauseMeter:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)  # of this turn, by cause
        self._cause, self._since = CONNECTIONS, 0.0
        self._cpu_before = time.thread_time()
        self.reset()

    def reset(self) -> None:
        self.by_elapsed = _Longest(lambda pause: pause.elapsed)
        self.by_cpu = _Longest(lambda pause: pause.cpu)

    def begin_turn(self) -> None:
        self._cause, self._since = CONNECTIONS, time.perf_counter()

    def work_on(self, cause: Cause) -> None:
        """The time from now on is this cause's."""
        now = time.perf_counter()
        if self._since:
            self._seconds[self._cause] += now - self._since
            self._since = now
        self._cause = cause if isinstance(cause, str) else name_of(cause)[1]

    def end_turn(self, now: float) -> None:
        self.work_on(CONNECTIONS)
        seconds, cpu = self._seconds, time.thread_time()
        if seconds:  # the controller's start is no turn
            cause = max(seconds, key=seconds.__getitem__)
            pause = Pause(now, round(sum(seconds.values()) * 1e6), round((cpu - self._cpu_before) * 1e6), cause)
            self.by_elapsed.add(pause)
            self.by_cpu.add(pause)
        seconds.clear()
        self._cpu_before = cpu
