"""Sends files to nodes, for sbcast and srun --bcast.

The controller has each node start a receiver (daemon/slurmd/broadcast_receiver.py), which connects to this command as a
supervisor connects to srun. Each message goes to all the receivers, and the next follows when all have answered. So the
slowest node sets the pace, and every node has checked a file's destination before any has written it.
"""

import errno
import os
import re
import signal
import socket
import stat
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport import broadcast_messages
from batchyard.client.transport.broadcast_messages import BeginFile, EndFile, FileBlock, FileTimes, ToReceiver
from batchyard.client.transport.channel import Channel, accept_connections
from batchyard.client.transport.codec import decoder, encode
from batchyard.client.transport.listener import listen_for_nodes
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings
from batchyard.sched.model.broadcast import StartBroadcast, libraries_directory
from batchyard.sched.model.replies import Done

DEFAULT_BLOCK_SIZE = 1 << 20  # bytes
DEFAULT_TIMEOUT = 60  # seconds
LOCAL_FAILURE_STATUS = 255  # as in Slurm, whose status for a node's failure is the errno

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LDD_PATH = re.compile(rb"^\s*(?:\S+ => )?(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
_FASTEST_COMPRESSION = 1
_decode = decoder(broadcast_messages.FromReceiver)


class BroadcastOptions(NamedTuple):
    force: bool
    preserve: bool
    compress: bool
    send_libs: bool
    exclude: tuple[str, ...]  # the directories whose libraries are not sent
    block_size: int = DEFAULT_BLOCK_SIZE
    timeout: float = DEFAULT_TIMEOUT  # for the nodes to answer one message


class BroadcastTarget(NamedTuple):
    job: int | None  # None needs no allocation
    paths: Mapping[str, bytes]  # the destination on each node
    hosts: tuple[str, ...]  # the nodes' host ids, if they are known


def options_with_defaults(
    values: OptionValues, exclude: tuple[str, ...] | None, settings: Settings
) -> BroadcastOptions:
    """BcastParameters and BcastExclude give what the command's own options leave open."""
    parameters = [parameter.lower() for parameter in settings.bcast_parameters]
    return BroadcastOptions(
        force=bool(values.get("force")),
        preserve=bool(values.get("preserve")),
        compress=values.get("compress", "compression=lz4" in parameters),
        send_libs=values.get("send-libs", "send_libs" in parameters),
        exclude=settings.bcast_exclude if exclude is None else exclude,
    )


def default_directory(settings: Settings) -> bytes:
    """DestDir of BcastParameters; empty if it is not set."""
    for parameter in reversed(settings.bcast_parameters):
        name, _, value = parameter.partition("=")
        if name.lower() == "destdir":
            return os.fsencode(value)
    return b""


def broadcast(
    source: bytes,
    target: BroadcastTarget,
    options: BroadcastOptions,
    settings: Settings,
    client: RpcClient,
    loop: EventLoop,
) -> None:
    """Raises Failure or Refused."""
    with open_source(source) as file:
        libraries = shared_libraries(source, options.exclude) if options.send_libs else []
        receivers = _Receivers(loop, settings, target, options.timeout)
        try:
            receivers.start(client)
            for library in libraries:  # first, so that the program never exists without them
                name = os.path.basename(library)
                paths = {node: os.path.join(libraries_directory(path), name) for node, path in target.paths.items()}
                with open_source(library) as library_file:
                    _send_file(library_file, paths, options, receivers, makes_directory=True)
            _send_file(file, target.paths, options, receivers, makes_directory=False)
        finally:
            receivers.close()


def open_source(path: bytes) -> BinaryIO:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        return open(path, "rb")
    except OSError as error:
        raise Failure(f"Can't open `{os.fsdecode(path)}`: {error.strerror}", status=LOCAL_FAILURE_STATUS) from None


def shared_libraries(program: bytes, exclude: Sequence[str]) -> list[bytes]:
    """As ldd finds them. A file that is not a dynamic executable has none."""
    import subprocess  # slow to import, and every srun imports this module

    listing = subprocess.run(["ldd", os.path.abspath(program)], stdin=subprocess.DEVNULL, capture_output=True).stdout
    prefixes = tuple(os.path.join(os.fsencode(directory), b"") for directory in exclude)
    return [path for path in _LDD_PATH.findall(listing) if not path.startswith(prefixes)]


def _send_file(
    file: BinaryIO,
    paths: Mapping[str, bytes],
    options: BroadcastOptions,
    receivers: "_Receivers",
    makes_directory: bool,
) -> None:
    status = os.fstat(file.fileno())
    mode = stat.S_IMODE(status.st_mode) if options.preserve else status.st_mode & 0o777
    times = FileTimes(status.st_atime_ns, status.st_mtime_ns) if options.preserve else None
    receivers.exchange(lambda node: BeginFile(paths[node], mode, options.force, times, makes_directory))
    while data := file.read(options.block_size):
        if options.compress:
            data = zlib.compress(data, _FASTEST_COMPRESSION)
        receivers.send_to_all(FileBlock(data, options.compress))
    receivers.send_to_all(EndFile())


class _Receivers:
    """The connections to the receivers. A method that waits raises Failure, with a line for each node that failed."""

    def __init__(self, loop: EventLoop, settings: Settings, target: BroadcastTarget, timeout: float) -> None:
        self._loop = loop
        self._target = target
        self._timeout = timeout
        self._listener = listen_for_nodes(settings, target.hosts)
        self._channels: dict[str, Channel] = {}  # by node
        self._unanswered: set[str] = set()
        self._failures: dict[str, broadcast_messages.WriteFailed] = {}  # by node

    def start(self, client: RpcClient) -> None:
        nodes = tuple(self._target.paths)
        client.call(StartBroadcast(self._target.job, nodes, encode(self._listener.address)), Done)
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                self._loop.on_signal(number, _fail_on_signal)
        accept_connections(self._loop, self._listener.sock, self._accept)
        self._await_answers()

    def send_to_all(self, message: ToReceiver) -> None:
        self.exchange(lambda _node: message)

    def exchange(self, message_for: Callable[[str], ToReceiver]) -> None:
        for node, channel in self._channels.items():
            channel.send(message_for(node))
        self._await_answers()

    def close(self) -> None:
        self._loop.on_readable(self._listener.sock.fileno(), None)
        self._listener.sock.close()
        for channel in self._channels.values():
            channel.close()

    def _await_answers(self) -> None:
        self._unanswered = self._target.paths.keys() - self._failures.keys()
        timer = self._loop.after(self._timeout, self._on_timeout)
        self._loop.run(until=lambda: not self._unanswered)
        timer.cancel()
        if self._failures:
            lines = [f"REQUEST_FILE_BCAST({node}): {failure.text}" for node, failure in sorted(self._failures.items())]
            raise Failure(*lines, status=max(failure.errno for failure in self._failures.values()))

    def _on_timeout(self) -> None:
        for node in list(self._unanswered):
            self._fail(node, errno.ETIMEDOUT, f"no answer within {self._timeout} seconds; see its slurmd's log")

    def _fail(self, node: str, number: int, text: str) -> None:
        self._unanswered.discard(node)
        self._failures.setdefault(node, broadcast_messages.WriteFailed(number, text))

    def _accept(self, sock: socket.socket) -> None:
        node: str | None = None  # known from the first message

        def receive(message: broadcast_messages.FromReceiver) -> None:
            nonlocal node
            if node is None:
                if not isinstance(message, broadcast_messages.ReceiverHello) or not self._is_expected(message):
                    channel.close()
                    return
                node = message.node
                self._channels[node] = channel
            if isinstance(message, broadcast_messages.WriteFailed):
                self._fail(node, message.errno, message.text)
            self._unanswered.discard(node)

        def closed() -> None:
            if node is not None:
                self._fail(node, errno.ECONNRESET, "the connection was lost")

        channel = Channel(self._loop, sock, _decode, receive, closed)

    def _is_expected(self, hello: broadcast_messages.ReceiverHello) -> bool:
        """A repeated RPC starts a second receiver on each node, which is sent away."""
        is_new = hello.node in self._target.paths and hello.node not in self._channels
        return is_new and hello.token == self._listener.address.token


def _fail_on_signal() -> None:
    raise Failure("the broadcast was interrupted")
