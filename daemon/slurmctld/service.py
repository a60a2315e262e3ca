"""What the controller asks of each part that answers calls, or carries effects out, by itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batchyard.conf.records import Config
from batchyard.sched.model.events import Effect
from batchyard.sched.model.job import Identity

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

# It takes the ticket, the caller and the call. It replies, now or later, or raises Refused.
Handler = Callable[[int, Identity, Any], None]
Handlers = Mapping[type, Handler]


class Service:
    """It outlives the core, which is made again after a fault, so it must keep no reference to that."""

    def __init__(self, controller: "Controller") -> None:
        self.controller = controller

    def handlers(self) -> Handlers:
        return {}

    def configure(self, config: Config) -> None:
        """The conf was read again."""

    def served(self, caller: Identity, call: object, seconds: float) -> None:
        """A call has been dealt with, for now."""

    def carry_out(self, effect: Effect) -> None:
        """One that the shell does not know."""

    def committed(self, effects: Sequence[Effect]) -> None:
        """The writes among these are on disk."""

    def close(self) -> None:
        pass
