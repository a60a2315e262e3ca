"""What a supervisor tells of its work under srun's --slurmd-debug."""

from collections.abc import Callable

from batchyard.daemon.slurmstepd.local_step import LocalStep

_LEVELS = ("quiet", "fatal", "error", "info", "verbose", "debug", "debug2", "debug3", "debug4", "debug5")


class StepLog:
    """`show` puts a line on the step's standard error. Errors are always shown, and do not pass through here."""

    def __init__(self, local: LocalStep, show: Callable[[str], object]) -> None:
        level = local.program.slurmd_debug
        self.level = _LEVELS[int(level)] if level in set("0123456789") else level
        self._shown_levels = _LEVELS[: _LEVELS.index(self.level) + 1] if self.level in _LEVELS else ()
        self._node = local.context.node
        self._show = show

    @property
    def is_verbose(self) -> bool:
        return "verbose" in self._shown_levels

    def verbose(self, text: str) -> None:
        if self.is_verbose:
            self._show(f"{self._node}: {text}")

    def debug(self, text: str) -> None:
        if "debug" in self._shown_levels:
            self._show(f"{self._node}: debug: {text}")
