"""Long work that follows from changes to jobs, and of which only the latest for each subject matters."""

from collections import OrderedDict
from collections.abc import Hashable

from batchyard.sched.state.slicing import Work


class WorkQueue(OrderedDict[Hashable, Work[None]]):
    """By subject. The subjects take turns, so that short work does not wait for long work."""

    def put(self, subject: Hashable, work: Work[None]) -> None:
        """It replaces what is left of the subject's earlier work, so repeated changes never pile up."""
        self[subject] = work

    def step(self) -> None:
        subject, work = next(iter(self.items()))
        self.move_to_end(subject)
        try:
            next(work)
        except StopIteration:
            if self[subject] is work:
                del self[subject]
