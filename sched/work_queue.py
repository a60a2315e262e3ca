"""Long work that follows from changes to jobs, and of which only the latest for each subject matters."""

from collections import OrderedDict
from collections.abc import Hashable

from batchyard.sched.slicing import Work


class WorkQueue:
    """The subjects take turns, so that short work does not wait for long work."""

    def __init__(self) -> None:
        self._work: OrderedDict[Hashable, Work[None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._work)

    def put(self, subject: Hashable, work: Work[None]) -> None:
        """It replaces what is left of the subject's earlier work, so repeated changes never pile up."""
        self._work[subject] = work

    def step(self) -> None:
        subject, work = next(iter(self._work.items()))
        self._work.move_to_end(subject)
        try:
            next(work)
        except StopIteration:
            if self._work[subject] is work:
                del self._work[subject]
