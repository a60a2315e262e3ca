"""A daemon's local RPC socket. It takes requests from the commands on this host, and authenticates them.

The kernel says who is at the other end of a Unix socket, so a command needs no credentials. A connection is accepted,
its user's names are looked up (identities.py), its request is read in its turn (rate_limit.py), and the request goes
to the daemon. slurmctld answers it, and slurmd or sackd forwards it to slurmctld.

No user may hold more connections than they leave free for the others.
"""

import contextlib
import itertools
import os
import resource
import socket
from collections.abc import Callable
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from batchyard.client.transport.channel import accept_connections, listen
from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder, encode
from batchyard.client.transport.local_rpc import UNIQUE_SOCKET_PREFIX, RpcRequest
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.conf.location import socket_name
from batchyard.daemon.common.identities import IdentityCache, PeerCredentials
from batchyard.daemon.common.rate_limit import RpcConnection, UserRateLimiter
from batchyard.sched.model.calls import WAITING_CALLS, Ping
from batchyard.sched.model.job import MAX_HET_COMPONENTS, Identity

_MAX_CONNECTIONS_PER_USER = 16_384  # that wait, and as many again that do not
_RESERVED_DESCRIPTORS = 32  # waiting RPCs never take these, so that squeue and scancel always get in
_MAX_PART_BYTES = 8 << 20  # an RPC, a script or an environment; decoded, an RPC takes many times its size
_PING = RpcRequest(PROTOCOL, encode(Ping(from_rate_limit=True)))
_WAITING_TAGS = {rpc_type.__struct_config__.tag for rpc_type in WAITING_CALLS}


class _BoundedRpcRequest(RpcRequest, array_like=True):
    blobs: Annotated[tuple[bytes, ...], Meta(max_length=2 * MAX_HET_COMPONENTS)] = ()


class _RpcTag(Struct):
    """Any RPC, of which only the type is decoded."""

    type: str


class _PingConnection:
    """Stands in for a connection while a rate limiter's ping is open.

    When the ping has been answered, the controller has dealt with all of that user's earlier requests.
    """

    congested = False
    flushed = True

    def __init__(self, on_answered: Callback) -> None:
        self.close = on_answered

    def send(self, response: object) -> None:
        pass


_decode_request = decoder(_BoundedRpcRequest)
_decode_tag = decoder(_RpcTag)


class LocalRpcServer:
    """`on_request` gets a connection's id, caller and request. `on_hangup` gets the id if the caller leaves first."""

    def __init__(
        self,
        loop: EventLoop,
        conf: str,
        well_known_suffix: str,
        on_request: Callable[[int, Identity, RpcRequest], object],
        on_hangup: Callable[[int], object],
    ) -> None:
        self.connections: dict[int, RpcConnection | _PingConnection] = {}  # by id, those that await their last response
        self._loop = loop
        self._on_request = on_request
        self._on_hangup = on_hangup
        self._connection_ids = itertools.count(1)
        self._limiters: dict[int, UserRateLimiter] = {}  # by uid
        self._identities = IdentityCache(loop)
        self._last_identities: dict[int, Identity] = {}  # by uid; the pings are sent under these
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._free_descriptors = max_descriptors * 3 // 4  # the daemon keeps the rest
        name = f"\0{socket_name(conf)}"
        accept_connections(loop, listen(name + UNIQUE_SOCKET_PREFIX + os.urandom(8).hex()), self._accept)
        with contextlib.suppress(OSError):  # another daemon may have the well-known name
            accept_connections(loop, listen(name + well_known_suffix), self._accept)

    def respond(self, connection_id: int, response: object, last: bool) -> None:
        connection = self.connections.get(connection_id)
        if not connection:
            return
        if last:
            del self.connections[connection_id]
        connection.send(response)
        if last and connection.flushed:  # or else the command closes it, once it has read everything
            connection.close()

    def disconnect(self, connection_id: int) -> None:
        """The command will connect again, and repeat its request."""
        connection = self.connections.pop(connection_id, None)
        if connection:
            connection.close()

    def _accept(self, sock: socket.socket) -> None:
        peer = PeerCredentials.of_socket(sock)
        limiter = self._limiters.get(peer.uid)
        if not limiter:
            limiter = UserRateLimiter(self._loop, self._receive_request, partial(self._ping, peer.uid))
            self._limiters[peer.uid] = limiter
        already_open = limiter.active_connections
        self._free_descriptors -= 1
        unnamed = Identity(peer.uid, peer.gid)
        connection = RpcConnection(self._loop, sock, next(self._connection_ids), unnamed, limiter, self._on_closed)
        if already_open < min(_MAX_CONNECTIONS_PER_USER, self._free_descriptors):
            self._identities.identify(peer, partial(self._on_identified, connection))
        else:
            detail = f"you have {already_open} open on this host, which is all that one user may"
            connection.refuse("Too many connections", detail)

    def _on_identified(self, connection: RpcConnection, identity: Identity) -> None:
        """The connection's request is not read until now."""
        connection.identity = identity
        self._last_identities[identity.uid] = identity
        connection.limiter.add(connection)

    def _receive_request(self, connection: RpcConnection, data: memoryview) -> None:
        try:
            request: RpcRequest = _decode_request(data)
        except MalformedMessage as error:
            connection.refuse("Invalid argument", f"that is not a request: {error}")
            return
        if len(data) > _MAX_PART_BYTES and max(map(len, (request.body, *request.blobs))) > _MAX_PART_BYTES:
            detail = f"the limit for each part of a request is {_MAX_PART_BYTES >> 20} MiB"
            connection.refuse("Message too large", detail)
            return
        if _may_wait(request):
            # Waiting RPCs have a limit of their own, so that they never keep out the RPCs that would end them.
            already_waiting = connection.limiter.waiting_connections
            if already_waiting >= min(_MAX_CONNECTIONS_PER_USER, self._free_descriptors - _RESERVED_DESCRIPTORS):
                detail = f"you have {already_waiting} waiting on this host, which is all that one may"
                connection.refuse("Too many connections", detail)
                return
            connection.mark_waiting()
        self.connections[connection.id] = connection
        self._on_request(connection.id, connection.identity, request)

    def _ping(self, uid: int, on_answered: Callback) -> None:
        connection_id = next(self._connection_ids)
        self.connections[connection_id] = _PingConnection(on_answered)
        self._on_request(connection_id, self._last_identities[uid], _PING)

    def _on_closed(self, connection_id: int) -> None:
        self._free_descriptors += 1
        if connection_id in self.connections:
            # The daemon is told later, since it may be in the middle of sending the response that closed it.
            self._loop.after(0, partial(self._report_hangup, connection_id))

    def _report_hangup(self, connection_id: int) -> None:
        if self.connections.pop(connection_id, None):
            self._on_hangup(connection_id)


def _may_wait(request: RpcRequest) -> bool:
    """Whether the RPC is of a type that may stay open for as long as a job runs."""
    try:
        return _decode_tag(request.body).type in _WAITING_TAGS
    except MalformedMessage:  # the controller refuses it, and says why
        return False
