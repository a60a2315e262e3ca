"""Long work, done a slice at a time, so that the controller's loop goes on answering.

Long work is a generator that yields wherever it may be interrupted. Any event may come between two of its steps, so
after a yield it looks each job or node up again. A Backlog takes steps until its TimeSlice is spent, in turn for each
user, so one user's work delays another's by no more than a share.

Work that is kept as state, such as the jobs to advance, needs no generator. Its loop tests `TimeSlice.spent`, and
leaves the rest for the next Tick.

Where a slice ends must never decide a result. Without a clock no slice ends, so a simulation stays repeatable.
"""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
Work = Generator[None, None, T]

SLICE_SECONDS = 0.01
_BATCH_SIZE = 100


class TimeSlice:
    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self.clock = clock  # in seconds
        self._end = 0.0

    def begin(self) -> None:
        if self.clock:
            self._end = self.clock() + SLICE_SECONDS

    @property
    def spent(self) -> bool:
        return self.clock is not None and self.clock() >= self._end


class Backlog:
    """The work that has begun and not ended. The users take turns, and so do the pieces of one user's work."""

    def __init__(self) -> None:
        self._by_user: dict[Hashable, deque[Work[None]]] = {}  # the user whose turn is next comes first

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def add(self, user: Hashable, work: Work[None]) -> None:
        self._by_user.setdefault(user, deque()).append(work)

    def advance(self, time_slice: TimeSlice) -> None:
        """Begins a slice, and takes at least one step in it."""
        time_slice.begin()
        while self._by_user:
            self._step(next(iter(self._by_user)))
            if time_slice.spent:
                return

    def _step(self, user: Hashable) -> None:
        queue = self._by_user[user]
        work = queue.popleft()
        try:
            next(work)
        except StopIteration:
            pass
        else:
            queue.append(work)
        finally:
            del self._by_user[user]
            if queue:
                self._by_user[user] = queue


def finish(work: Work[T]) -> T:
    """Does all of the work now."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


def batches(items: Iterable[T], size: int = _BATCH_SIZE) -> Iterator[list[T]]:
    """The items as they are now, in lists that are each a step's worth of cheap work."""
    remaining = iter(list(items))
    return iter(lambda: list(islice(remaining, size)), [])
