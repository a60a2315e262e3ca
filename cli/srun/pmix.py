"""srun's part in PMIx: it joins the PMIx servers of the step's nodes into one job.

Each supervisor runs a server (daemon/slurmstepd/pmix/), which answers its own tasks and sends srun only what involves
other nodes. A fence is complete when every server that has one of its ranks has entered it, and each then gets the data
of them all. A server is known here by its first rank.

An MPI program cannot go on without one of its ranks. So the step is ended as soon as one rank has gone without
finalizing while another is still connected, whichever of the two comes first.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.transport import pmix_messages
from batchyard.client.transport.channel import encode_frame, frame_body, frame_size
from batchyard.client.transport.codec import MalformedMessage, decoder
from batchyard.client.transport.pmix_messages import PMIX_ERR_NOT_FOUND, DirectModex, PmixFence, PmixReply
from batchyard.sched.model.step import StepLayout

_decode = decoder(pmix_messages.FromPmixServer)


class _ForwardedModex(NamedTuple):
    asker: int  # a server
    request: int  # the asker's number
    owner: int  # the server that has the data


class PmixExchange:
    def __init__(
        self, layout: StepLayout, send: Callable[[int, bytes], object], abort: Callable[[str], object]
    ) -> None:
        self.abort_status: int | None = None  # of the first rank that aborted
        self._send = send
        self._abort = abort
        self._is_aborted = False
        self._server_of_rank = {rank: ranks[0] for ranks in layout.ranks for rank in ranks}
        self._running_ranks = {ranks[0]: set(ranks) for ranks in layout.ranks}  # by server
        self._received: dict[int, bytearray] = defaultdict(bytearray)  # by server, the start of its next message
        self._connected: set[int] = set()  # the running ranks that have connected, and have not finalized
        self._finalized: set[int] = set()
        self._lost_rank: int | None = None  # the first that ended without finalizing
        # By a fence's ranks and then by server, the entries that wait for the other servers', oldest first.
        self._fences: dict[tuple[int, ...], dict[int, deque[PmixFence]]] = defaultdict(dict)
        self._forwarded: dict[int, _ForwardedModex] = {}  # by srun's own number
        self._request_numbers = itertools.count(1)  # libpmix hands them back as pointers, so none may be 0

    def is_initialized(self, rank: int) -> bool:
        return rank in self._connected

    def receive(self, rank: int, data: bytes) -> None:
        """Serve the complete messages among the bytes of the server whose first rank this is, and keep the rest."""
        received = self._received[rank]
        received += data
        while (size := frame_size(received)) and size <= len(received):
            frame = bytes(received[:size])
            del received[:size]
            try:
                self._serve(rank, _decode(frame_body(frame)))
            except MalformedMessage as error:
                self._abort_once(f"the PMIx server of task {rank} cannot be understood: {error}")

    def on_ranks_ended(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._connected.discard(rank)
            self._running_ranks[self._server_of_rank[rank]].discard(rank)
            if rank not in self._finalized and self._lost_rank is None:
                self._lost_rank = rank
        self._abort_if_rank_is_lost()
        for number, forwarded in list(self._forwarded.items()):
            if not self._running_ranks[forwarded.owner]:  # that server ends with its last task
                self._return_modex(PmixReply(number, PMIX_ERR_NOT_FOUND))

    def _serve(self, server: int, message: pmix_messages.FromPmixServer) -> None:
        match message:
            case pmix_messages.RankConnected(rank):
                self._finalized.discard(rank)
                if rank in self._running_ranks[server]:
                    self._connected.add(rank)
                self._abort_if_rank_is_lost()
            case pmix_messages.RankFinalized(request, rank):
                self._connected.discard(rank)
                self._finalized.add(rank)
                self._post(server, PmixReply(request))
            case pmix_messages.RankAborted(request, rank, status):
                if not self._is_aborted:
                    self.abort_status = status
                self._abort_once(f"task {rank} aborted the MPI job")
                self._post(server, PmixReply(request))
            case PmixFence():
                self._enter_fence(server, message)
            case DirectModex():
                self._forward_modex(server, message)
            case PmixReply():
                self._return_modex(message)

    def _enter_fence(self, server: int, fence: PmixFence) -> None:
        if not all(rank in self._server_of_rank for rank in fence.ranks):
            self._post(server, PmixReply(fence.request, PMIX_ERR_NOT_FOUND))
            return
        servers = {self._server_of_rank[rank] for rank in fence.ranks} or self._running_ranks.keys()
        waiting = self._fences[fence.ranks]
        waiting.setdefault(server, deque()).append(fence)
        if len(waiting) < len(servers):
            return
        entered = {each: queue.popleft() for each, queue in waiting.items()}
        self._fences[fence.ranks] = {each: queue for each, queue in waiting.items() if queue}
        data = b"".join(entry.data for entry in entered.values())
        for each, entry in entered.items():
            self._post(each, PmixReply(entry.request, data=data))

    def _forward_modex(self, asker: int, modex: DirectModex) -> None:
        owner = self._server_of_rank.get(modex.rank)
        if owner is None or not self._running_ranks[owner]:
            self._post(asker, PmixReply(modex.request, PMIX_ERR_NOT_FOUND))
            return
        number = next(self._request_numbers)
        self._forwarded[number] = _ForwardedModex(asker, modex.request, owner)
        self._post(owner, DirectModex(number, modex.rank))

    def _return_modex(self, reply: PmixReply) -> None:
        if forwarded := self._forwarded.pop(reply.request, None):
            self._post(forwarded.asker, replace(reply, request=forwarded.request))

    def _abort_if_rank_is_lost(self) -> None:
        if self._lost_rank is not None and self._connected:
            self._abort_once(f"task {self._lost_rank} ended without finalizing MPI, so the others cannot go on")

    def _abort_once(self, reason: str) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self._abort(reason)

    def _post(self, server: int, message: pmix_messages.ToPmixServer) -> None:
        self._send(server, bytes(encode_frame(message)))
