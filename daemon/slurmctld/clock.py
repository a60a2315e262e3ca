"""The controller's time: the wall clock, except that a step of it is taken only when the core can be told."""

import time

_LEAST_STEP = 0.25  # seconds


class Clock:
    def __init__(self) -> None:
        self.offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self.offset

    def follow(self) -> float:
        """Catches up with the wall clock, and says by how much that was set."""
        before, wall, after = self.now(), time.time(), self.now()  # the process may be stopped between any two
        if before - _LEAST_STEP < wall < after + _LEAST_STEP:
            return 0
        self.offset += wall - after
        return wall - after
