"""A daemon's door: takes calls from commands on this host, and learns from the kernel who makes them."""

import contextlib
import os
import resource
import socket
from collections.abc import Callable
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from batchyard.client.transport.channel import accept_connections, listen
from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder, encode
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.conf.location import socket_name
from batchyard.daemon.common.identities import IdentityCache, PeerCredentials
from batchyard.daemon.common.rate_limit import RpcConnection, UserRateLimiter
from batchyard.sched.model.calls import WAITING_CALLS, Ping
from batchyard.sched.model.job import Identity

MAX_CONNECTIONS = 16_384  # of one user that wait, and as many that do not
_RESERVE = 32  # descriptors that waiting calls never take, so that squeue and scancel always get in
MAX_PART = 8 << 20  # a call, a script or an environment; decoded, a call takes many times its size
_PING = RpcRequest(PROTOCOL, encode(Ping()))


class _ModestKnock(RpcRequest, array_like=True):
    blobs: Annotated[tuple[bytes, ...], Meta(max_length=8)] = ()


class _Echo:
    """Stands for the door itself among its callers. When its call has ended, all earlier ones have been dealt with."""

    congested, flushed = False, True

    def __init__(self, on_end: Callback) -> None:
        self.close = on_end

    def send(self, response: object) -> None:
        pass


class _Tagged(Struct):
    """Any call, of which only the kind is read."""

    type: str


_decode, _decode_tag = decoder(_ModestKnock), decoder(_Tagged)
_WAITING_TAGS = {kind.__struct_config__.tag for kind in WAITING_CALLS}


def _may_wait(knock: RpcRequest) -> bool:
    try:
        return _decode_tag(knock.body).type in _WAITING_TAGS
    except MalformedMessage:  # the controller refuses it, and says why
        return False


class LocalRpcServer:
    """Each connection has a number. `on_call` gets its one call, and `on_hangup` its end if the caller leaves first."""

    def __init__(
        self,
        loop: EventLoop,
        conf: str,
        well_known: str,
        on_call: Callable[[int, Identity, RpcRequest], object],
        on_hangup: Callable[[int], object],
    ) -> None:
        self.connections: dict[int, RpcConnection | _Echo] = {}
        self._loop, self._on_call, self._on_hangup, self._count = loop, on_call, on_hangup, 0
        self._intakes: dict[int, UserRateLimiter] = {}  # by uid
        self._identities = IdentityCache(loop)
        self._latest: dict[int, Identity] = {}  # of each uid
        self._room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4  # the daemon keeps the rest
        name = f"\0{socket_name(conf)}"
        accept_connections(loop, listen(f"{name}/door-{os.urandom(8).hex()}"), self._accept)
        with contextlib.suppress(OSError):
            accept_connections(loop, listen(name + well_known), self._accept)

    def respond(self, number: int, response: object, last: bool) -> None:
        if caller := self.connections.pop(number, None) if last else self.connections.get(number):
            caller.send(response)
            if last and caller.flushed:
                caller.close()

    def disconnect(self, number: int) -> None:
        """The caller will find a door and try again."""
        if caller := self.connections.pop(number, None):
            caller.close()

    def _accept(self, sock: socket.socket) -> None:
        peer = PeerCredentials.of(sock)
        if peer.uid not in self._intakes:
            self._intakes[peer.uid] = UserRateLimiter(self._loop, self._knocked, partial(self._echo, peer.uid))
        intake = self._intakes[peer.uid]
        held, self._room, self._count = intake.busy, self._room - 1, self._count + 1
        caller = RpcConnection(self._loop, sock, self._count, Identity(peer.uid, peer.gid), intake, self._closed)
        if held < min(MAX_CONNECTIONS, self._room):  # nobody takes more than they leave to the others
            self._identities.identify(peer, partial(self._identified, caller))
        else:
            caller.refuse("Too many connections", f"you have {held} open on this host, which is all that one user may")

    def _identified(self, caller: RpcConnection, identity: Identity) -> None:
        """Its request is not read until now."""
        caller.identity = self._latest[identity.uid] = identity
        self._intakes[identity.uid].add(caller)

    def _knocked(self, caller: RpcConnection, request: memoryview) -> None:
        try:
            knock = _decode(request)
        except MalformedMessage as error:
            caller.refuse("Invalid argument", f"that is not a request: {error}")
            return
        if len(request) > MAX_PART and max(map(len, (knock.body, *knock.blobs))) > MAX_PART:
            caller.refuse("Message too large", f"the limit for each part of a request is {MAX_PART >> 20} MiB")
        elif not _may_wait(knock) or self._let_wait(caller):
            self.connections[caller.number] = caller
            self._on_call(caller.number, caller.identity, knock)

    def _let_wait(self, caller: RpcConnection) -> bool:
        """Waiting calls have a limit of their own, so that they never keep out the calls that would end them."""
        waiting = caller.others_waiting
        if waiting >= min(MAX_CONNECTIONS, self._room - _RESERVE):
            caller.refuse("Too many connections", f"you have {waiting} waiting on this host, which is all that one may")
            return False
        caller.begin_waiting()
        return True

    def _echo(self, uid: int, on_end: Callback) -> None:
        self._count += 1
        self.connections[self._count] = _Echo(on_end)
        self._on_call(self._count, self._latest[uid], _PING)

    def _closed(self, number: int) -> None:
        self._room += 1
        if number in self.connections:  # told later, since an answer that is being sent may be what closed it
            self._loop.after(0, lambda: self.connections.pop(number, None) and self._on_hangup(number))
