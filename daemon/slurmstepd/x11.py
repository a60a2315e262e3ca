"""A node's side of --x11: a display for the step's tasks, which leads to that of their srun.

On srun's own host the tasks use its display directly. Elsewhere, the supervisor listens on loopback, and carries each
connection through a tunnel to srun. Any user of the node can connect there, and the X server would take the connection
for srun's own. So the supervisor passes a connection on only if its first message has the user's cookie.
"""

import contextlib
import errno
import hmac
import os
import socket
import struct

from batchyard.client.transport.channel import accept_connections, host_id
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import TunnelAddress, X11Display
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.sched.model.environment import Variables

_FIRST_PORT = 6000  # of display 0
_DISPLAY_NUMBERS = range(20, 1000)  # the lower ones are left to X servers and to sshd
_AUTHORITY_FILE = "xauthority"  # in the step's directory
_ANY_ADDRESS = 0xFFFF  # the family of an entry in that file that holds for every host
_AUTHORIZATION = b"MIT-MAGIC-COOKIE-1"
_COOKIE_OFFSET = 32  # in a client's first message: after a header of 12 bytes, and the padded _AUTHORIZATION
_GREETING_TIMEOUT = 10  # seconds
_MAX_UNGREETED = 64  # connections; any user may make them, and they must not use up the supervisor's descriptors


class X11Forwarder:
    """Raises OSError. `variables` are for the tasks; they are empty on a node that --x11 leaves out."""

    def __init__(self, loop: EventLoop, local: LocalStep, display: X11Display) -> None:
        self.variables: Variables = {}
        self._loop = loop
        self._cookie = display.cookie
        self._listener: socket.socket | None = None
        self._ungreeted: set[socket.socket] = set()
        if not _is_chosen(local, display.nodes):
            return
        name = display.name
        is_sruns_host = local.program.srun is not None and local.program.srun.host_id == host_id()
        if display.tunnel and not is_sruns_host:
            name = f"localhost:{self._listen(display.tunnel)}.{display.screen}"
        self.variables = {"DISPLAY": name, "XAUTHORITY": _write_authority_file(local, display.cookie)}

    def close(self) -> None:
        if self._listener:
            self._loop.on_readable(self._listener.fileno(), None)
            self._listener.close()
        for client in list(self._ungreeted):
            self._drop(client)

    def _listen(self, tunnel: TunnelAddress) -> int:
        """Returns the number of the display."""
        for number in _DISPLAY_NUMBERS:
            try:
                self._listener = socket.create_server(("127.0.0.1", _FIRST_PORT + number))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                self._listener.setblocking(False)
                accept_connections(self._loop, self._listener, lambda client: self._await_greeting(client, tunnel))
                return number
        raise OSError("--x11 finds no free display on this node")

    def _await_greeting(self, client: socket.socket, tunnel: TunnelAddress) -> None:
        if len(self._ungreeted) >= _MAX_UNGREETED:
            client.close()
            return
        self._ungreeted.add(client)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _COOKIE_OFFSET + len(self._cookie))
        self._loop.on_readable(client.fileno(), lambda: self._check_greeting(client, tunnel))
        self._loop.after(_GREETING_TIMEOUT, lambda: self._drop(client))

    def _check_greeting(self, client: socket.socket, tunnel: TunnelAddress) -> None:
        from batchyard.client.transport.tunnel import carry_through_tunnel  # brings in ZeroMQ

        with contextlib.suppress(OSError):
            greeting = client.recv(_COOKIE_OFFSET + len(self._cookie), socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if hmac.compare_digest(greeting[_COOKIE_OFFSET:], self._cookie):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                carry_through_tunnel(client.dup(), tunnel)
        self._drop(client)

    def _drop(self, client: socket.socket) -> None:
        if client in self._ungreeted:
            self._ungreeted.remove(client)
            self._loop.on_readable(client.fileno(), None)
            client.close()


def _is_chosen(local: LocalStep, nodes: str) -> bool:
    """`first` and `last` are among the nodes of the job."""
    chosen = {"all": local.job.nodes, "first": local.job.nodes[:1], "last": local.job.nodes[-1:]}
    return local.context.node in chosen[nodes]


def _write_authority_file(local: LocalStep, cookie: bytes) -> str:
    """One entry, with no address and no display number, so that it holds for any display. Returns the path."""
    fields = (b"", b"", _AUTHORIZATION, cookie)
    entry = struct.pack(">H", _ANY_ADDRESS) + b"".join(struct.pack(">H", len(field)) + field for field in fields)
    path = os.path.join(local.directory, _AUTHORITY_FILE)
    os.chmod(local.directory, 0o711)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o400)) as file:
        if os.getuid() == 0:
            os.fchown(file.fileno(), local.job.owner.uid, -1)
        file.write(entry)
    return path
