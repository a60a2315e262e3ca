"""Carries a step's streams between hosts. Each end is a thread, so srun and the supervisor see plain Unix sockets."""

import socket
import threading
from collections.abc import Callable

import zmq

from batchyard.client.transport import curve
from batchyard.client.transport.channel import connect
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import TunnelAddress

_DATA, _CREDIT, _END = b"d", b"c", b"e"
_CHUNK, _WINDOW = 256 << 10, 8  # at most this many chunks are on their way in each direction
_LARGEST_FRAME = _CHUNK + 1024  # also of the handshake, which a peer without the key can send
_PATIENCE = 30  # seconds for a supervisor to get through to its srun


class _Pump:
    """Moves bytes between one local socket and the far end, which acknowledges each chunk."""

    def __init__(self, loop: EventLoop, local: socket.socket, send: Callable[[bytes], object]) -> None:
        self.open = True
        self._loop, self._local, self._send = loop, local, send
        self._credit, self._unwritten = _WINDOW, list[bytes]()
        local.setblocking(False)
        loop.on_readable(local.fileno(), self._read)

    def receive(self, message: bytes) -> None:
        if not self.open:
            return
        if message == _CREDIT:
            self._credit += 1
            self._loop.on_readable(self._local.fileno(), self._read)
        else:
            self._unwritten.append(message)
            self._loop.on_writable(self._local.fileno(), self._write)

    def _read(self) -> None:
        try:
            data = self._local.recv(_CHUNK)
        except OSError:
            data = b""
        self._send(_DATA + data if data else _END)
        self._credit -= 1
        if not data or not self._credit:
            self._loop.on_readable(self._local.fileno(), None)

    def _write(self) -> None:
        message = self._unwritten.pop(0)
        if message == _END:  # the answering end tells the far side that all has arrived
            self._send(_END)
            self.close()
            return
        try:
            rest = message[1 + self._local.send(message[1:], socket.MSG_NOSIGNAL) :]
        except OSError:
            rest = b""
        if rest:
            self._unwritten.insert(0, _DATA + rest)
        else:
            self._send(_CREDIT)
        if not self._unwritten:
            self._loop.on_writable(self._local.fileno(), None)

    def close(self) -> None:
        if self.open:
            self._loop.on_readable(self._local.fileno(), None)
            self._loop.on_writable(self._local.fileno(), None)
            self._local.close()
            self.open = False


def start_tunnel_server(local_address: str, address: str, ports: tuple[int, int] | None) -> TunnelAddress:
    """srun's end: each supervisor that comes through appears as a connection to srun's local socket."""
    context, loop, pumps = zmq.Context(), EventLoop(), dict[bytes, _Pump]()
    (server_key, server_secret), (client_key, client_secret) = zmq.curve_keypair(), zmq.curve_keypair()
    raw = curve.server_socket(context, loop, server_secret, client_key)
    raw.ipv6, raw.maxmsgsize = ":" in address, _LARGEST_FRAME
    where = f"tcp://[{address}]" if ":" in address else f"tcp://{address}"
    try:
        port = raw.bind_to_random_port(where, ports[0], ports[1] + 1, 1000) if ports else raw.bind_to_random_port(where)
    except zmq.ZMQBaseError as error:
        raise OSError(f"cannot listen on {address} for the step's other hosts: {error}") from None

    def receive(frames: list[bytes]) -> None:
        peer, message = frames[0], frames[-1]
        if peer not in pumps:
            pumps[peer] = _Pump(loop, connect(local_address), lambda data: router.send(peer, data))
        pumps[peer].receive(message)

    router = curve.ZmqChannel(loop, raw, receive)
    threading.Thread(target=loop.run, args=(lambda: False,), daemon=True).start()
    return TunnelAddress(address, port, server_key, client_key, client_secret)


def connect_to_tunnel(tunnel: TunnelAddress) -> socket.socket:
    """A supervisor's end. The socket closes once srun has had everything, or if the connection fails."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()  # one of its own would hang when collected
    loop = EventLoop()
    try:
        raw = curve.client_socket(context, tunnel.server_key, tunnel.client_key, tunnel.client_secret)
        raw.ipv6, raw.maxmsgsize = ":" in tunnel.address, _LARGEST_FRAME
        monitor = raw.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        raw.connect(f"tcp://[{tunnel.address}]:{tunnel.port}" if raw.ipv6 else f"tcp://{tunnel.address}:{tunnel.port}")
    except zmq.ZMQError as error:
        raise OSError(f"cannot reach its srun at {tunnel.address}: {error}") from None
    ours, theirs = socket.socketpair()
    pump = _Pump(loop, ours, lambda data: dealer.send(data))
    unanswered = loop.after(_PATIENCE, pump.close)

    def receive(frames: list[bytes]) -> None:
        unanswered.cancel()
        pump.receive(frames[0])

    curve.ZmqChannel(loop, monitor, lambda _: loop.after(1, pump.close))
    dealer = curve.ZmqChannel(loop, raw, receive)
    threading.Thread(target=loop.run, args=(lambda: not pump.open,), daemon=True).start()
    return theirs
