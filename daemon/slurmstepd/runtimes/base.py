"""What the supervisor needs of whatever runs a step's tasks."""

from typing import Protocol

from batchyard.daemon.slurmstepd.exec import ExecSpec


class TaskRuntime(Protocol):
    """One is made for each step on each node. All its methods run in the supervisor, and none after a fork."""

    def prepare(self) -> None:
        """Set up what the tasks share, before the first one starts.

        An OSError means that the node is at fault, so the step is launched again and the job is not charged with it.
        """

    def wrap(self, spec: ExecSpec) -> ExecSpec:
        """The spec that runs this task or task epilog inside what was prepared."""

    def oom_kills(self) -> int:
        """How many of the step's processes the kernel has killed for lack of memory."""

    def clean_up(self) -> None:
        """Undo `prepare`, once the last process has gone. It is also called if `prepare` failed or never ran."""
