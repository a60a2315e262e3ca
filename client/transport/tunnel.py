"""Carries a step's streams between hosts, over ZeroMQ with keys that were made for the step.

Each end of the tunnel is a thread, so srun and the supervisor see plain Unix sockets. Flow control is by credit: the
far end acknowledges each chunk once it has written it, and at most `_WINDOW` chunks are unacknowledged in each
direction.
"""

import socket
import threading
from collections.abc import Callable

import zmq

from batchyard.client.transport import curve
from batchyard.client.transport.channel import connect
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import TunnelAddress

LocalAddress = str | tuple[str, int]  # of a Unix socket, or a host and a TCP port

# The first byte of a message says what it is.
_DATA = b"d"
_CREDIT = b"c"
_END = b"e"

_CHUNK_BYTES = 256 << 10
_WINDOW = 8  # chunks
_MAX_FRAME_BYTES = _CHUNK_BYTES + 1024  # also in the handshake, which a peer without the key can send
_CONNECT_TIMEOUT = 30  # seconds for a supervisor to get through to its srun
_BIND_ATTEMPTS = 1000


class _TunnelEnd:
    """Moves bytes between one local socket and the far end of the tunnel."""

    def __init__(self, loop: EventLoop, local: socket.socket, send: Callable[[bytes], object]) -> None:
        self.open = True
        self._loop = loop
        self._local = local
        self._send = send  # to the far end
        self._credit = _WINDOW
        self._unwritten: list[bytes] = []  # the far end's messages
        local.setblocking(False)
        loop.on_readable(local.fileno(), self._read_local)

    def receive(self, message: bytes) -> None:
        """Take a message from the far end."""
        if not self.open:
            return
        if message == _CREDIT:
            self._credit += 1
            self._loop.on_readable(self._local.fileno(), self._read_local)
        else:
            self._unwritten.append(message)
            self._loop.on_writable(self._local.fileno(), self._write_local)

    def close(self) -> None:
        if self.open:
            self._loop.on_readable(self._local.fileno(), None)
            self._loop.on_writable(self._local.fileno(), None)
            self._local.close()
            self.open = False

    def _read_local(self) -> None:
        try:
            data = self._local.recv(_CHUNK_BYTES)
        except OSError:
            data = b""
        self._send(_DATA + data if data else _END)
        self._credit -= 1
        if not data or not self._credit:
            self._loop.on_readable(self._local.fileno(), None)

    def _write_local(self) -> None:
        message = self._unwritten.pop(0)
        if message == _END:
            self._send(_END)  # tells the far end that all of its data has arrived
            self.close()
            return
        data = message[len(_DATA) :]
        try:
            written = self._local.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            written = len(data)
        if written < len(data):
            self._unwritten.insert(0, _DATA + data[written:])
        else:
            self._send(_CREDIT)
        if not self._unwritten:
            self._loop.on_writable(self._local.fileno(), None)


def start_tunnel_server(local_address: LocalAddress, address: str, ports: tuple[int, int] | None) -> TunnelAddress:
    """srun's end: each supervisor that comes through appears as a connection to srun's local socket."""
    loop = EventLoop()
    server_key, server_secret = zmq.curve_keypair()
    client_key, client_secret = zmq.curve_keypair()
    context: curve.ZmqContext = zmq.Context()
    raw = curve.server_socket(context, loop, server_secret, client_key)
    _configure(raw, address)
    port = _bind(raw, address, ports)
    ends: dict[bytes, _TunnelEnd] = {}  # by ZeroMQ's id of the peer

    def receive(frames: list[bytes]) -> None:
        peer = frames[0]
        if peer not in ends:
            try:
                local = connect(local_address) if isinstance(local_address, str) else _connect_by_tcp(local_address)
            except OSError:
                router.send(peer, _END)
                return
            ends[peer] = _TunnelEnd(loop, local, lambda data: router.send(peer, data))
        ends[peer].receive(frames[-1])

    router = curve.ZmqChannel(loop, raw, receive)
    threading.Thread(target=loop.run, kwargs={"until": lambda: False}, daemon=True).start()
    return TunnelAddress(address, port, server_key, client_key, client_secret)


def _connect_by_tcp(address: tuple[str, int]) -> socket.socket:
    sock = socket.create_connection(address, _CONNECT_TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return sock


def connect_to_tunnel(tunnel: TunnelAddress) -> socket.socket:
    """A supervisor's end. The socket closes once srun has had everything, or if the connection fails."""
    thread_socket, caller_socket = socket.socketpair()
    carry_through_tunnel(thread_socket, tunnel)
    return caller_socket


def carry_through_tunnel(local: socket.socket, tunnel: TunnelAddress) -> None:
    """Join a connection to the far end of the tunnel, until either side closes it."""
    context: curve.ZmqContext = zmq.Context.instance()  # a context of its own would hang when it is collected
    loop = EventLoop()
    try:
        raw = curve.client_socket(context, tunnel.server_key, tunnel.client_key, tunnel.client_secret)
        _configure(raw, tunnel.address)
        monitor = raw.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        raw.connect(f"{_url(tunnel.address)}:{tunnel.port}")
    except zmq.ZMQError as error:
        raise OSError(f"cannot reach its srun at {tunnel.address}: {error}") from None
    end = _TunnelEnd(loop, local, lambda data: dealer.send(data))
    connect_timeout = loop.after(_CONNECT_TIMEOUT, end.close)

    def receive(frames: list[bytes]) -> None:
        connect_timeout.cancel()
        end.receive(frames[0])

    curve.ZmqChannel(loop, monitor, lambda _: loop.after(1, end.close))  # the last messages may still be unread
    dealer = curve.ZmqChannel(loop, raw, receive)
    threading.Thread(target=loop.run, kwargs={"until": lambda: not end.open}, daemon=True).start()


def _configure(raw: curve.ZmqSocket, address: str) -> None:
    raw.ipv6 = ":" in address
    raw.maxmsgsize = _MAX_FRAME_BYTES


def _url(address: str) -> str:
    return f"tcp://[{address}]" if ":" in address else f"tcp://{address}"


def _bind(raw: curve.ZmqSocket, address: str, ports: tuple[int, int] | None) -> int:
    """Listen on any free port, or on one within SrunPortRange. Returns the port."""
    try:
        if ports is None:
            return raw.bind_to_random_port(_url(address))
        first_port, last_port = ports
        return raw.bind_to_random_port(_url(address), first_port, last_port + 1, _BIND_ATTEMPTS)
    except zmq.ZMQBaseError as error:
        raise OSError(f"cannot listen on {address} for the step's other hosts: {error}") from None
