"""The receiver: a program that writes the files of one sbcast or srun --bcast on one node, as the job's user.

It connects to the command, and ends when that closes the connection. Each file is written under a temporary name, and
renamed when it is whole. So a file is either as it was or complete, and a broadcast that fails leaves no part of one.
"""

import contextlib
import errno
import filecmp
import os
import signal
import socket
import sys
import tempfile
import zlib

import msgspec

from batchyard.client.transport import broadcast_messages, step_io
from batchyard.client.transport.broadcast_messages import MAX_BLOCK_SIZE, BeginFile, EndFile, FileBlock
from batchyard.client.transport.channel import FrameReader, connect, encode_frame, host_id, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.program import SrunAddress
from batchyard.sched.model.broadcast import ReceiveBroadcast

_SILENCE_TIMEOUT = 3600  # seconds; the command's host may have gone without closing the connection


class _IncomingFile:
    """Each method raises OSError."""

    def __init__(self, header: BeginFile) -> None:
        self._header = header
        self._path = os.path.realpath(header.path)  # a link stays, and its target is replaced
        if os.path.lexists(header.path) and not header.force:
            raise _error(errno.EEXIST)
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise _error(errno.EISDIR if os.path.isdir(self._path) else errno.EEXIST)
        directory = os.path.dirname(self._path)
        if header.makes_directory:
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, 0o700)
            if os.stat(directory).st_uid != os.getuid():  # its owner could swap the libraries
                raise _error(errno.EACCES)
        fd, self._temporary_path = tempfile.mkstemp(prefix=b".sbcast-", dir=directory)
        self._file = open(fd, "wb")  # noqa: SIM115

    def write(self, block: FileBlock) -> None:
        data = block.data
        if block.is_compressed:
            data = zlib.decompressobj().decompress(data, MAX_BLOCK_SIZE)
        self._file.write(data)

    def commit(self) -> None:
        header = self._header
        self._file.flush()
        os.fchmod(self._file.fileno(), header.mode)
        if header.times:
            os.utime(self._file.fileno(), ns=(header.times.accessed_ns, header.times.modified_ns))
        self._file.close()
        if header.force or not os.path.lexists(self._path):
            os.replace(self._temporary_path, self._path)
        elif not filecmp.cmp(self._temporary_path, self._path, shallow=False):
            # The same content would be from another node of this broadcast, which shares the file system.
            raise _error(errno.EEXIST)

    def discard(self) -> None:
        """Remove what is left under the temporary name."""
        with contextlib.suppress(OSError):
            os.unlink(self._temporary_path)
        with contextlib.suppress(OSError):
            self._file.close()


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class _Receiver:
    def __init__(self, sender: socket.socket) -> None:
        self._sender = sender
        self._file: _IncomingFile | None = None

    def run(self) -> None:
        frames = FrameReader(decoder(broadcast_messages.ToReceiver))
        try:
            while True:
                for message in frames.receive(self._sender):
                    self._sender.sendall(encode_frame(self._answer(message)))
        except (EOFError, ConnectionError):
            pass
        finally:
            self._discard_file()

    def _answer(self, message: broadcast_messages.ToReceiver) -> broadcast_messages.FromReceiver:
        try:
            match message:
                case BeginFile():
                    self._discard_file()
                    self._file = _IncomingFile(message)
                case FileBlock() if self._file:
                    self._file.write(message)
                case EndFile() if self._file:
                    self._file.commit()
                    self._discard_file()
        except OSError as error:
            self._discard_file()
            return broadcast_messages.WriteFailed(error.errno or errno.EIO, error.strerror or str(error))
        return broadcast_messages.WriteDone()

    def _discard_file(self) -> None:
        if self._file:
            self._file.discard()
            self._file = None


def _connect(address: SrunAddress, sender_uid: int) -> socket.socket:
    if address.host_id != host_id() and address.tunnel:
        from batchyard.client.transport import tunnel  # brings in ZeroMQ, which no broadcast on one host needs

        return tunnel.connect_to_tunnel(address.tunnel)
    sock = connect(step_io.srun_address(address.number))
    if peer_credentials(sock).uid != sender_uid:  # anyone can take the socket's name once the command has gone
        raise OSError("its sbcast has gone")
    return sock


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.umask(0o077)
    node = sys.argv[1]
    command = msgspec.json.decode(sys.stdin.buffer.read(), type=ReceiveBroadcast)
    address: SrunAddress = decoder(SrunAddress)(command.address)
    try:
        sender = _connect(address, command.sender_uid)
        sender.settimeout(_SILENCE_TIMEOUT)
        sender.sendall(encode_frame(broadcast_messages.ReceiverHello(address.token, node)))
        _Receiver(sender).run()
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
