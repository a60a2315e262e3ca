"""`scontrol setdebug`: a log level, for the controller or for some nodes, that lasts until the conf is next read."""

from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.records import LOG_LEVELS
from batchyard.conf.values import hostlist
from batchyard.daemon.common import link, process
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.sched.handlers import queries
from batchyard.sched.handlers.nodes import named_nodes
from batchyard.sched.model import calls
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import BAD_ARGUMENT, Done, Refused


class LogLevelHandler:
    def __init__(self, engine: Engine, send_to_host: Callable[[str, link.ToNode], bool], rpcs: PendingRpcs) -> None:
        self._engine = engine
        self._send_to_host = send_to_host
        self._rpcs = rpcs
        self._level: str | None = None  # the controller's, while it overrides SlurmctldDebug

    def set_log_level(self, rpc_id: int, caller: Identity, rpc: calls.SetLogLevel) -> None:
        self._engine.cluster.auth.require_administrator(caller)
        if rpc.level not in LOG_LEVELS:
            raise Refused(BAD_ARGUMENT, f"the levels are {', '.join(LOG_LEVELS)}")
        if rpc.nodes:
            self._set_on_nodes(rpc.nodes, rpc.level)
        else:
            process.set_log_level(rpc.level)
            self._level = rpc.level
        self._rpcs.reply(rpc_id, Done())

    def _set_on_nodes(self, names: tuple[str, ...], level: str) -> None:
        unreached = []
        for node in named_nodes(self._engine.cluster, names):
            if not self._send_to_host(node.name, link.SetNodeLogLevel(level)):
                unreached.append(node.name)
        if unreached:
            detail = f"there is no connection to {hostlist.compress(unreached)}"
            raise Refused("Failed to change debug level on one or more nodes", detail)

    def on_reconfigure(self) -> None:
        self._level = None
        process.set_log_level(self._engine.config.settings.controller_debug)

    def read_config(self, rpc_id: int, caller: Identity, rpc: calls.ReadConfig) -> None:
        """The core's answer, with the level that is in force."""
        reply = queries.read_config(self._engine.cluster, RpcReceived(rpc_id, caller, rpc), rpc)
        if self._level:
            shown = dict(reply.shown) | {"SlurmctldDebug": self._level}
            reply = replace(reply, shown=tuple(shown.items()))
        self._rpcs.reply(rpc_id, reply)
