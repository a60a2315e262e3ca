"""Long work, done a slice at a time, so that the controller's loop goes on answering.

Long work is a generator that yields wherever it may be interrupted. Any event may come between two of its steps, so
after a yield it looks each job or node up again. A Backlog takes steps until its TimeSlice is spent, in turn for each
user, so a user with much work cannot starve another.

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
WorkLabel = Rpc | str  # what some work is for, as sdiag names it after a long pause

SLICE_SECONDS = 0.01
_BATCH_SIZE = 100


class TimeSlice:
    """The time that the current piece of long work may still take. The core has no clock, so its caller gives one."""

    def __init__(self, clock: Callable[[], float] | None = None, work_on: Callable[[WorkLabel], object] = id) -> None:
        self.clock = clock  # reads seconds; None if no slice ever ends
        self.work_on = work_on  # is told what the time is spent on from now; the default ignores that
        self._end = 0.0

    def begin(self, seconds: float = SLICE_SECONDS) -> None:
        if self.clock:
            self._end = self.clock() + seconds

    def charge(self, seconds: float) -> None:
        """Shorten the slice by what a step will cost after it, such as the storing of a large record."""
        self._end -= seconds

    @property
    def spent(self) -> bool:
        return self.clock is not None and self.clock() >= self._end


class _BacklogItem(NamedTuple):
    label: WorkLabel
    work: Work[None]


class Backlog:
    """The work that has begun and not ended. The users take turns, and so do the items of one user."""

    def __init__(self) -> None:
        self._by_user: dict[Hashable, deque[_BacklogItem]] = {}  # the user whose turn is next comes first

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def add(self, user: Hashable, label: WorkLabel, work: Work[None]) -> None:
        self._by_user.setdefault(user, deque()).append(_BacklogItem(label, work))

    def has_work_for(self, user: Hashable) -> bool:
        return user in self._by_user

    def start(self, user: Hashable, label: WorkLabel, work: Work[None], time_slice: TimeSlice) -> None:
        """Do the work now, as far as the current slice allows, and add the rest."""
        for _ in work:
            if time_slice.spent:
                self.add(user, label, work)
                return

    def advance(self, time_slice: TimeSlice, seconds: float = SLICE_SECONDS) -> None:
        """Begin a slice, and take steps until it is spent, but at least one."""
        time_slice.begin(seconds)
        label = None
        while self._by_user:
            user, items = next(iter(self._by_user.items()))
            if items[0].label is not label:
                label = items[0].label
                time_slice.work_on(label)
            self._step(user, items)
            if time_slice.spent:
                return

    def _step(self, user: Hashable, items: deque[_BacklogItem]) -> None:
        """Take one step of the user's first item. Then the item and the user each go to the back of their line."""
        item = items.popleft()
        try:
            next(item.work)
        except StopIteration:
            pass
        else:
            items.append(item)
        finally:
            del self._by_user[user]
            if items:
                self._by_user[user] = items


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
    """Do all of the work now, and return its result."""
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
