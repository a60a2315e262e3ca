"""A supervisor's connection to an srun or an sattach. Both listen, and the supervisor calls them."""

import contextlib
import socket
from collections.abc import Callable
from functools import partial

from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, host_id, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.client.transport.program import SrunAddress
from batchyard.daemon.slurmstepd.local_step import LocalStep

_decode = decoder(step_io.FromSrun)


class ClientConnection(Channel):
    """Connects without blocking, and sends the SupervisorHello. Raises OSError."""

    def __init__(
        self,
        loop: EventLoop,
        local: LocalStep,
        address: SrunAddress,
        on_message: Callable[["ClientConnection", step_io.FromSrun], object],
        on_close: Callback,
    ) -> None:
        self._is_remote = address.host_id != host_id()
        if self._is_remote and address.tunnel:
            from batchyard.client.transport import tunnel  # brings in ZeroMQ, which no step on one host needs

            sock = tunnel.connect_to_tunnel(address.tunnel)
        else:
            sock = _connect_on_this_host(address, local.job.owner.uid)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, step_io.LARGE_PIPE_SIZE)
        super().__init__(loop, sock, _decode, partial(on_message, self), on_close)
        self.send(step_io.SupervisorHello(address.token, local.layout.first_entry + local.node_id))

    def flush(self, then: Callback) -> None:
        """Call `then` when all that was sent has arrived.

        Through a tunnel, that is certain only when the other side has closed too. `on_close` is called instead then.
        """
        on_flushed = self._shut_down_sending if self._is_remote else then
        if not self.open:
            then()
        elif self.flushed:
            on_flushed()
        else:
            self.on_drain = on_flushed

    def _shut_down_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)


def _connect_on_this_host(address: SrunAddress, owner_uid: int) -> socket.socket:
    """Anyone can take the socket's name once its command has gone, so the listener must be the job's owner."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    if sock.connect_ex(step_io.srun_address(address.number)) == 0 and peer_credentials(sock).uid == owner_uid:
        return sock
    sock.close()
    raise OSError("its srun has gone")
