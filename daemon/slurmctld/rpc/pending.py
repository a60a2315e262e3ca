"""The RPCs that await their last response.

An RPC arrives at the controller's own local socket, or is forwarded from that of another host. Either way it gets an
`rpc_id`, which is all that the core and the handlers know of its origin.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec import Raw

from batchyard.client.transport.codec import encode
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common import link
from batchyard.daemon.common.rpc_server import LocalRpcServer
from batchyard.sched.model.events import RpcClosed
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import AnyAnswer

NO_RPC = 0  # an id that no RPC has, so a reply to it goes nowhere


@dataclass(slots=True)
class _PendingRpc:
    host: str  # whose RPC server has the connection
    connection_id: int  # at that server
    uid: int
    on_abandoned: Callback | None = None


class PendingRpcs:
    """`on_request` gets each new RPC. `on_closed` is told of each that ends before its last response."""

    def __init__(
        self,
        loop: EventLoop,
        conf: str,
        send_to_host: Callable[[str, link.ForwardedResponse], object],
        on_request: Callable[[int, Identity, RpcRequest], object],
        on_closed: Callable[[RpcClosed], object],
    ) -> None:
        self._send_to_host = send_to_host
        self._on_request = on_request
        self._on_closed = on_closed
        self._rpc_ids = itertools.count(NO_RPC + 1)
        self._by_id: dict[int, _PendingRpc] = {}
        self._ids_by_host: dict[str, dict[int, int]] = {}  # and then by connection id
        self._server = LocalRpcServer(loop, conf, "", partial(self.open, CONTROLLER), partial(self.close, CONTROLLER))

    def __contains__(self, rpc_id: int) -> bool:
        return rpc_id in self._by_id

    def host_of(self, rpc_id: int) -> str:
        return self._by_id[rpc_id].host

    def uid_of(self, rpc_id: int) -> int:
        return self._by_id[rpc_id].uid

    def is_congested(self, rpc_id: int) -> bool:
        """Whether its command is behind with reading. That is known only for the controller's own connections."""
        rpc = self._by_id[rpc_id]
        return rpc.host == CONTROLLER and self._server.connections[rpc.connection_id].congested

    def open(self, host: str, connection_id: int, caller: Identity, request: RpcRequest) -> None:
        rpc_id = next(self._rpc_ids)
        self._by_id[rpc_id] = _PendingRpc(host, connection_id, caller.uid)
        self._ids_by_host.setdefault(host, {})[connection_id] = rpc_id
        self._on_request(rpc_id, caller, request)

    def reply(self, rpc_id: int, answer: AnyAnswer, last: bool = True) -> None:
        """An answer to an RPC that has ended is dropped."""
        rpc = self._by_id.get(rpc_id)
        if not rpc:
            return
        if last:
            del self._by_id[rpc_id]
            del self._ids_by_host[rpc.host][rpc.connection_id]
        response = RpcResponse(answer, last)
        if rpc.host == CONTROLLER:
            self._server.respond(rpc.connection_id, response, last)
        else:
            self._send_to_host(rpc.host, link.ForwardedResponse(rpc.connection_id, Raw(encode(response)), last))

    def on_abandoned(self, rpc_id: int, callback: Callback) -> None:
        """Have this called if the RPC ends before its last response."""
        self._by_id[rpc_id].on_abandoned = callback

    def close(self, host: str, connection_id: int, client_exited: bool = True) -> None:
        """The connection has ended before the RPC's last response."""
        rpc_id = self._ids_by_host.get(host, {}).pop(connection_id, None)
        if rpc_id is None:
            return
        rpc = self._by_id.pop(rpc_id)
        if rpc.on_abandoned:
            rpc.on_abandoned()
        self._on_closed(RpcClosed(rpc_id, client_exited))

    def drop_host(self, host: str) -> None:
        """End every RPC that came through this host. Their commands live on, and will repeat them."""
        for connection_id in list(self._ids_by_host.get(host, ())):
            if host == CONTROLLER:
                self._server.disconnect(connection_id)
            self.close(host, connection_id, client_exited=False)
        self._ids_by_host.pop(host, None)
