"""Long work, done a slice at a time, so that the controller's loop goes on answering.

Long work is a generator that yields wherever it may be interrupted. Any event may come between two of its steps, so
after a yield it looks each job or node up again. A Backlog takes steps until its TimeSlice is spent, in turn for each
user, so one user's work delays another's by no more than a share.

Work that is kept as state, such as the jobs to advance, needs no generator. Its loop tests `TimeSlice.spent`, and
leaves the rest for the next Tick.

Where a slice ends must never decide a result. Without a clock no slice ends, so a simulation stays repeatable.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from batchyard.sched.model.messages import Rpc

T = TypeVar("T")
Work = Generator[None, None, T]
Cause = Rpc | str  # what some work is for, as sdiag names it after a pause

SLICE_SECONDS = 0.01
_BATCH_SIZE = 100


class TimeSlice:
    """Whoever runs the core may lend it a clock, and be told what the time is being spent on."""

    def __init__(self, clock: Callable[[], float] | None = None, work_on: Callable[[Cause], object] = id) -> None:
        self.clock = clock  # in seconds
        self.work_on = work_on
        self._end = 0.0

    def begin(self, seconds: float = SLICE_SECONDS) -> None:
        if self.clock:
            self._end = self.clock() + seconds

    def charge(self, seconds: float) -> None:
        """For what a step will cost after the slice, such as storing a large record."""
        self._end -= seconds

    @property
    def spent(self) -> bool:
        return self.clock is not None and self.clock() >= self._end


class _Task(NamedTuple):
    cause: Cause
    work: Work[None]


class Backlog:
    """The work that has begun and not ended. The users take turns, and so do the tasks of one user."""

    def __init__(self) -> None:
        self._by_user: dict[Hashable, deque[_Task]] = {}  # the user whose turn is next comes first

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def add(self, user: Hashable, cause: Cause, work: Work[None]) -> None:
        self._by_user.setdefault(user, deque()).append(_Task(cause, work))

    def has_work_for(self, user: Hashable) -> bool:
        return user in self._by_user

    def start(self, user: Hashable, cause: Cause, work: Work[None], time_slice: TimeSlice) -> None:
        """Does the work now, as far as the current slice allows, and adds the rest."""
        for _ in work:
            if time_slice.spent:
                self.add(user, cause, work)
                return

    def advance(self, time_slice: TimeSlice, seconds: float = SLICE_SECONDS) -> None:
        """Begins a slice, and takes at least one step in it."""
        time_slice.begin(seconds)
        cause = None
        while self._by_user:
            user, tasks = next(iter(self._by_user.items()))
            if tasks[0].cause is not cause:
                cause = tasks[0].cause
                time_slice.work_on(cause)
            self._step(user, tasks)
            if time_slice.spent:
                return

    def _step(self, user: Hashable, tasks: deque[_Task]) -> None:
        task = tasks.popleft()
        try:
            next(task.work)
        except StopIteration:
            pass
        else:
            tasks.append(task)
        finally:
            del self._by_user[user]
            if tasks:
                self._by_user[user] = tasks


class WorkQueue(OrderedDict[Hashable, Work[None]]):
    """Long work by subject, where only the latest work for each subject matters.

    The subjects take turns, so that short work does not wait for long work.
    """

    def put(self, subject: Hashable, work: Work[None]) -> None:
        """This replaces what is left of the subject's earlier work, so repeated changes never pile up."""
        self[subject] = work

    def step(self) -> None:
        subject, work = next(iter(self.items()))
        self.move_to_end(subject)
        try:
            next(work)
        except StopIteration:
            if self[subject] is work:
                del self[subject]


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
