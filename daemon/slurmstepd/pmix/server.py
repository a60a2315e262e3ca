"""The PMIx server: a program that serves one step's tasks on one node, as the job's user.

libpmix listens for the tasks, and answers them from a thread of its own. For what it cannot settle on this node, it
makes an upcall, which comes with a callback. Each upcall here only sends a numbered request to srun and keeps the
callback. The main thread reads srun's replies, and calls the callbacks, which libpmix allows from any thread.

The supervisor kills this process when the node's last task has ended.
"""

import ctypes
import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from batchyard.client.transport import pmix_messages
from batchyard.client.transport.channel import FrameReader, encode_frame
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.pmix_messages import PMIX_ERR_NOT_FOUND, PMIX_SUCCESS, DirectModex, PmixReply
from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.pmix import library
from batchyard.daemon.slurmstepd.pmix.handshake import PmixReady, PmixRequest
from batchyard.daemon.slurmstepd.pmix.job_data import job_data, server_data
from batchyard.daemon.slurmstepd.pmix.library import PMIX_ERR_NOT_SUPPORTED, PMIX_OPERATION_SUCCEEDED, RANK_WILDCARD

OnReply = Callable[[PmixReply], object]


class PmixServer:
    """The upcalls' parameters are those of pmix_server_module_t."""

    def __init__(self, request: PmixRequest) -> None:
        self._request = request
        self._namespace = request.namespace.encode()
        self._library = library.PmixLibrary(request.namespace)
        self._srun = socket.socket(fileno=request.srun_fd)
        self._send_lock = threading.Lock()
        self._request_numbers = itertools.count(1)  # libpmix hands them back as pointers, so none may be 0
        self._awaiting_reply: dict[int, OnReply] = {}  # by the request's number
        self._lent_data: dict[int, bytes] = {}  # by the request's number, until libpmix releases it
        # ctypes frees a callback that nothing refers to.
        self._release_callback = library.ReleaseCallback(self._lent_data.pop)
        self._modex_response = library.ModexResponse(self._on_modex_response)
        self._module = library.PmixServerModule(
            library.ClientUpcall(self._on_connected),
            library.ClientUpcall(self._on_finalized),
            library.AbortUpcall(self._on_abort),
            library.FenceUpcall(self._on_fence),
            library.ModexUpcall(self._on_direct_modex),
        )

    def start(self) -> PmixReady:
        request = self._request
        own_ranks = request.layout.ranks[request.entry]
        self._library.init_server(self._module, server_data(request))
        self._library.register_namespace(len(own_ranks), job_data(request, self._library))
        return PmixReady({rank: self._library.register_client(rank) for rank in own_ranks})

    def serve(self) -> None:
        """Raises EOFError when the supervisor has gone."""
        frames = FrameReader(decoder(pmix_messages.ToPmixServer))
        while True:
            for message in frames.receive(self._srun):
                if isinstance(message, DirectModex):
                    self._fetch_modex(message)
                else:
                    self._awaiting_reply.pop(message.request)(message)

    # The upcalls

    def _on_connected(self, proc: Any, _object: int, _callback: Any, _pointer: int) -> int:
        self._send(pmix_messages.RankConnected(proc.contents.rank))
        return PMIX_OPERATION_SUCCEEDED

    def _on_finalized(self, proc: Any, _object: int, callback: Any, pointer: int) -> int:
        number = self._expect_reply(lambda reply: callback(reply.status, pointer))
        self._send(pmix_messages.RankFinalized(number, proc.contents.rank))
        return PMIX_SUCCESS

    def _on_abort(
        self, proc: Any, _object: int, status: int, _text: bytes, _procs: int, _count: int, callback: Any, pointer: int
    ) -> int:
        number = self._expect_reply(lambda reply: callback(reply.status, pointer))
        self._send(pmix_messages.RankAborted(number, proc.contents.rank, status))
        return PMIX_SUCCESS

    def _on_fence(
        self, procs: Any, count: int, _infos: int, _ninfos: int, data: int, size: int, callback: Any, pointer: int
    ) -> int:
        if any(proc.nspace != self._namespace for proc in procs[:count]):
            return PMIX_ERR_NOT_SUPPORTED
        ranks = {proc.rank for proc in procs[:count]}
        listed = () if RANK_WILDCARD in ranks else tuple(sorted(ranks))
        number = self._expect_reply(partial(self._lend_data, callback, pointer))
        self._send(pmix_messages.PmixFence(number, listed, ctypes.string_at(data, size)))
        return PMIX_SUCCESS

    def _on_direct_modex(self, proc: Any, _infos: int, _ninfos: int, callback: Any, pointer: int) -> int:
        if proc.contents.nspace != self._namespace:
            return PMIX_ERR_NOT_FOUND
        number = self._expect_reply(partial(self._lend_data, callback, pointer))
        self._send(DirectModex(number, proc.contents.rank))
        return PMIX_SUCCESS

    def _lend_data(self, callback: Any, pointer: int, reply: PmixReply) -> None:
        self._lent_data[reply.request] = reply.data
        callback(reply.status, reply.data or None, len(reply.data), pointer, self._release_callback, reply.request)

    # Another node's request for the data of a rank here

    def _fetch_modex(self, modex: DirectModex) -> None:
        try:
            self._library.request_modex(modex.rank, self._modex_response, modex.request)
        except OSError:
            self._send(PmixReply(modex.request, PMIX_ERR_NOT_FOUND))

    def _on_modex_response(self, status: int, data: int, size: int, number: int) -> None:
        self._send(PmixReply(number, status, ctypes.string_at(data, size)))

    # To srun

    def _expect_reply(self, on_reply: OnReply) -> int:
        """Returns the number for the request."""
        number = next(self._request_numbers)
        self._awaiting_reply[number] = on_reply
        return number

    def _send(self, message: pmix_messages.FromPmixServer) -> None:
        with self._send_lock:
            self._srun.sendall(encode_frame(message))


def _check_version(mpi_type: str) -> None:
    version = pmix_messages.libpmix_major_version()
    if version is None:
        raise OSError(f"{pmix_messages.LIBPMIX} is not installed there")
    if mpi_type not in ("pmix", f"pmix_v{version}"):
        raise OSError(f"its libpmix is for pmix_v{version}, and not for {mpi_type}")


def main() -> None:
    os.umask(0o077)
    # The other stores share memory with the tasks, which fails if those have another version, as in a container.
    os.environ.setdefault("PMIX_MCA_gds", "hash")
    request: PmixRequest = decoder(PmixRequest)(sys.stdin.buffer.read())
    try:
        _check_version(request.mpi_type)
        server = PmixServer(request)
        ready = server.start()
    except OSError as error:
        sys.exit(f"\n{error}")
    print(f"\n{msgspec.json.encode(ready).decode()}", flush=True)
    linux.close_standard_streams()
    server.serve()


if __name__ == "__main__":
    main()
