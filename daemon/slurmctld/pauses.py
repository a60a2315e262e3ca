"""Measures the pauses of the controller's loop for sdiag, and keeps those of the garbage collector short.

A pause is one turn of the loop: from when it wakes until it next looks at its sockets. Each part of the controller says
when it begins to work, and the one that took most of a turn is named as its cause.
"""

import gc
import time
from collections import defaultdict, deque
from collections.abc import Callable

from batchyard.daemon.slurmctld.rpc_statistics import rpc_type_of
from batchyard.sched.model.statistics import RECENT_SECONDS, LoopPause
from batchyard.sched.state.slicing import WorkLabel

CONNECTIONS = "connections"  # the cause of whatever no part has claimed

_CPU_SECONDS_BETWEEN_COLLECTIONS = 0.1


class _RecentPauses:
    """A sliding-window maximum: the longest pause, by one measure, of the last RECENT_SECONDS."""

    def __init__(self, length_of: Callable[[LoopPause], int]) -> None:
        self._length_of = length_of
        self._candidates: deque[LoopPause] = deque()  # each is shorter and later than the one before it

    def add(self, pause: LoopPause) -> None:
        length = self._length_of(pause)
        while self._candidates and self._length_of(self._candidates[-1]) <= length:
            self._candidates.pop()
        self._candidates.append(pause)

    def longest(self, now: float) -> LoopPause:
        while self._candidates and self._candidates[0].time < now - RECENT_SECONDS:
            self._candidates.popleft()
        return self._candidates[0] if self._candidates else LoopPause()


class PauseMeter:
    def __init__(self) -> None:
        self._seconds_by_cause: dict[str, float] = defaultdict(float)  # in this turn
        self._cause = CONNECTIONS  # of the work that is being done now
        self._cause_began: float | None = None  # None until the first turn, since the controller's start is no pause
        self._cpu_at_last_turn = time.thread_time()
        self.reset()

    def reset(self) -> None:
        self.by_elapsed = _RecentPauses(lambda pause: pause.elapsed)
        self.by_cpu = _RecentPauses(lambda pause: pause.cpu)

    def begin_turn(self) -> None:
        self._cause = CONNECTIONS
        self._cause_began = time.perf_counter()

    def work_on(self, cause: WorkLabel) -> None:
        """Charge the time from now on to this cause."""
        if self._cause_began is not None:
            now = time.perf_counter()
            self._seconds_by_cause[self._cause] += now - self._cause_began
            self._cause_began = now
        self._cause = cause if isinstance(cause, str) else rpc_type_of(cause).name

    def end_turn(self, now: float) -> None:
        self.work_on(CONNECTIONS)
        seconds = self._seconds_by_cause
        cpu = time.thread_time()
        if seconds:
            elapsed_microseconds = round(sum(seconds.values()) * 1e6)
            cpu_microseconds = round((cpu - self._cpu_at_last_turn) * 1e6)
            main_cause = max(seconds, key=seconds.__getitem__)
            pause = LoopPause(now, elapsed_microseconds, cpu_microseconds, main_cause)
            self.by_elapsed.add(pause)
            self.by_cpu.add(pause)
        seconds.clear()
        self._cpu_at_last_turn = cpu


class YoungGenerationCollector:
    """Collects Python's young generations after every so much work.

    The collector itself counts objects made minus objects freed. Work that replaces many objects, such as updating
    every job, leaves that count low while the young generation grows, and the collection that comes at last takes
    hundreds of milliseconds.
    """

    def __init__(self) -> None:
        self._due_cpu_time = time.thread_time() + _CPU_SECONDS_BETWEEN_COLLECTIONS

    def collect_if_due(self) -> None:
        if time.thread_time() >= self._due_cpu_time:
            gc.collect(1)
            self._due_cpu_time = time.thread_time() + _CPU_SECONDS_BETWEEN_COLLECTIONS
