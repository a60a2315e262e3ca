"""What the supervisor needs of whatever runs a step's tasks."""

from collections.abc import Callable
from typing import Protocol

from batchyard.client.transport.loop import Callback
from batchyard.daemon.slurmstepd.exec import ExecSpec


class TaskRuntime(Protocol):
    """One is made for each step on each node. All its methods run in the supervisor, and none after a fork."""

    # The supervisor's children that are the runtime's. The step's signals spare them and their descendants.
    own_pids: set[int]

    def prepare(self) -> None:
        """Set up the node's part of what the tasks share.

        An OSError means that the node is at fault, so the step is launched again and the job is not charged with it.
        """

    def start(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        """Set up the job's part, without blocking, and then call one of the two. A failure is the job's fault."""

    def wrap(self, spec: ExecSpec) -> ExecSpec:
        """The spec that runs this task inside what was set up."""

    def wrap_epilog(self, spec: ExecSpec) -> ExecSpec:
        """The same for a task epilog or a StepService, which stay outside any container."""

    def stop(self) -> None:
        """Make the processes of `own_pids` end, since no task is left. It may be called more than once."""

    def oom_kills(self) -> int:
        """How many of the step's processes the kernel has killed for lack of memory."""

    def clean_up(self) -> None:
        """Undo `prepare`, once the last process has gone. It is also called if `prepare` failed or never ran."""
