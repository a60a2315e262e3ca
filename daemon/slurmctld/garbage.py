"""Keeps the pauses of Python's garbage collector short.

The collector counts objects made minus objects freed. Work that replaces many objects, such as updating every job,
leaves that count low while the young generation grows, and the collection that comes at last takes hundreds of
milliseconds. So the young generations are also collected after every so much work.
"""

import gc
import time

_CPU_SECONDS_BETWEEN = 0.1


class YoungCollector:
    def __init__(self) -> None:
        self._due = time.thread_time() + _CPU_SECONDS_BETWEEN

    def collect_if_due(self) -> None:
        if time.thread_time() >= self._due:
            gc.collect(1)
            self._due = time.thread_time() + _CPU_SECONDS_BETWEEN
