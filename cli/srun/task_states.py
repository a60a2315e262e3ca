"""Which of a step's tasks still run and how the others have ended, and the words for that."""

import signal
from collections.abc import Collection, Iterable, Iterator

from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.step import OUT_OF_MEMORY, worst_exit


class TaskStates:
    """Tasks are known by their ranks."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.running = set(ranks)
        self.worst_exit = SUCCESS
        self._succeeded: set[int] = set()
        self._failed: set[int] = set()

    @property
    def any_has_ended(self) -> bool:
        return bool(self._succeeded or self._failed)

    def on_end(self, ranks: Collection[int], exit: Exit) -> None:
        self.running.difference_update(ranks)
        (self._failed if exit.status else self._succeeded).update(ranks)
        self.worst_exit = worst_exit(self.worst_exit, exit)

    def describe(self) -> Iterator[str]:
        """A line for each state that some task is in."""
        ranks_by_state = {"running": self.running, "exited abnormally": self._failed, "exited": self._succeeded}
        for state, ranks in ranks_by_state.items():
            if ranks:
                yield f"{describe_tasks(ranks)}: {state}"


def describe_tasks(ranks: Collection[int]) -> str:
    noun = "tasks" if len(ranks) > 1 else "task"
    return f"{noun} {format_ids(ranks)}"


def describe_failure(exit: Exit) -> str | None:
    if exit == OUT_OF_MEMORY:
        return "Out Of Memory"
    return signal.strsignal(exit.signal) if exit.signal else f"Exited with exit code {exit.code}"
