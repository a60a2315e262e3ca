"""The open calls, by ticket, whether they came through the controller's own door or through a node's."""

import itertools
from collections.abc import Callable

from msgspec import Raw

from batchyard.client.transport.codec import encode
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common import link
from batchyard.daemon.common.rpc_server import LocalRpcServer
from batchyard.daemon.slurmctld.hosts.hub import Hub
from batchyard.sched.model.events import RpcClosed
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.replies import AnyAnswer


class Callers:
    def __init__(
        self,
        loop: EventLoop,
        conf: str,
        hub: Hub,
        on_call: Callable[[int, Identity, RpcRequest], object],
        on_hangup: Callable[[RpcClosed], object],
    ) -> None:
        self._hub, self._on_call, self._on_hangup = hub, on_call, on_hangup
        self._tickets = itertools.count(1)
        self._origins: dict[int, tuple[str, int]] = {}  # the door's node, and the number that it gave the call
        self._uids: dict[int, int] = {}
        self._by_door: dict[str, dict[int, int]] = {}
        self._farewells: dict[int, Callback] = {}
        self._door = LocalRpcServer(
            loop, conf, "", lambda *call: self.arrive(CONTROLLER, *call), lambda n: self.leave(CONTROLLER, n)
        )

    def __contains__(self, ticket: int) -> bool:
        return ticket in self._origins

    def arrive(self, node: str, number: int, caller: Identity, knock: RpcRequest) -> None:
        ticket = next(self._tickets)
        self._origins[ticket] = node, number
        self._uids[ticket] = caller.uid
        self._by_door.setdefault(node, {})[number] = ticket
        self._on_call(ticket, caller, knock)

    def leave(self, node: str, number: int, gone: bool = True) -> None:
        if ticket := self._by_door.get(node, {}).pop(number, None):
            del self._origins[ticket], self._uids[ticket]
            self._farewells.pop(ticket, list)()
            self._on_hangup(RpcClosed(ticket, gone))

    def on_leave(self, ticket: int, farewell: Callback) -> None:
        """For a call that ends before its last answer."""
        self._farewells[ticket] = farewell

    def cut_off(self, node: str) -> None:
        """The callers at this door will call again."""
        for number in list(self._by_door.get(node, ())):
            if node == CONTROLLER:
                self._door.disconnect(number)
            self.leave(node, number, gone=False)
        self._by_door.pop(node, None)

    def host_of(self, ticket: int) -> str:
        return self._origins[ticket][0]

    def uid_of(self, ticket: int) -> int:
        return self._uids[ticket]

    def congested(self, ticket: int) -> bool:
        node, number = self._origins[ticket]
        return node == CONTROLLER and self._door.connections[number].congested

    def reply(self, ticket: int, answer: AnyAnswer, last: bool = True) -> None:
        if ticket not in self._origins:
            return
        node, number = self._origins[ticket]
        if last:
            del self._origins[ticket], self._uids[ticket], self._by_door[node][number]
            self._farewells.pop(ticket, None)
        if node == CONTROLLER:
            self._door.respond(number, RpcResponse(answer, last), last)
        else:
            self._hub.send(node, link.ForwardedResponse(number, Raw(encode(RpcResponse(answer, last))), last))
