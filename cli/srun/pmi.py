"""The process management interface, versions 1 and 2, through which the ranks of an MPI program find each other.

Each supervisor only relays its tasks' bytes, so the one key-value store and the one barrier are here.

In version 1, a message is a line of `key=value` words. A rank's first message always has that form, and may ask for
version 2. In that, a message is its length in six characters and then `key=value;` pairs, with `;;` for a semicolon.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

PmiRequest = dict[str, str]
PmiReply = dict[str, object]

_LENGTH_WIDTH = 6  # of the prefix of a message in version 2
_MAX_VALUE = 1024
_MAX_MAPPING = _MAX_VALUE - 64  # MPICH's buffer for a whole reply is no larger than the one for a value


@dataclass
class _RankBlock:
    """Consecutive ranks, of which each of some consecutive nodes has the same number."""

    first_node: int
    nodes: int
    tasks_per_node: int


def process_mapping(ranks: tuple[tuple[int, ...], ...]) -> str | None:
    """Which node each rank is on, or None if that is too long to say: MPICH then compares the ranks' host names."""
    node_of_rank = _node_of_each_rank(ranks)
    nodes = [node_of_rank[rank] for rank in sorted(node_of_rank)]
    mapping = _format_vector(nodes)
    if len(mapping) > _MAX_MAPPING:  # a reader repeats a vector that covers too few ranks
        mapping = _format_vector(nodes[: _shortest_period(nodes)])
    return mapping if len(mapping) <= _MAX_MAPPING else None


def _node_of_each_rank(ranks_by_node: tuple[tuple[int, ...], ...]) -> dict[int, int]:
    return {rank: node for node, ranks in enumerate(ranks_by_node) for rank in ranks}


def _format_vector(nodes: list[int]) -> str:
    blocks: list[_RankBlock] = []
    for node, group in groupby(nodes):
        tasks = len(list(group))
        last = blocks[-1] if blocks else None
        if last and last.first_node + last.nodes == node and last.tasks_per_node == tasks:
            last.nodes += 1
        else:
            blocks.append(_RankBlock(node, 1, tasks))
    listed = ",".join(f"({block.first_node},{block.nodes},{block.tasks_per_node})" for block in blocks)
    return f"(vector,{listed})"


def _shortest_period(items: list[int]) -> int:
    """The length of the shortest prefix whose repeats give the list, by the Knuth-Morris-Pratt failure function."""
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + 1 if items[border] == item else 0)
    return len(items) - borders[-1]


class _WaitingRequest(NamedTuple):
    rank: int
    request: PmiRequest


class PmiServer:
    def __init__(
        self,
        name: str,
        ranks: tuple[tuple[int, ...], ...],
        send: Callable[[int, bytes], object],
        abort: Callable[[str], object],
    ) -> None:
        self.abort_status: int | None = None  # PMI leaves the step's status to the exits of its tasks
        self._name = name  # of the key-value store, and of the job as PMI sees it
        self._send = send
        self._abort = abort
        self._node_of_rank = _node_of_each_rank(ranks)
        self._size = len(self._node_of_rank)
        self._versions: dict[int, int] = {}  # the version that each rank speaks, from its init until its finalize
        self._partial_messages: dict[int, str] = {}  # by rank
        self._store = {"universeSize": str(self._size)}
        if mapping := process_mapping(ranks):
            self._store["PMI_process_mapping"] = mapping
        self._node_attributes: dict[tuple[int, str], str] = {}  # by node and key
        self._waiting_for_attribute: list[_WaitingRequest] = []
        self._waiting_at_barrier: list[_WaitingRequest] = []
        self._ended_ranks: set[int] = set()

    def is_initialized(self, rank: int) -> bool:
        """Whether the rank has joined the MPI job, and has not finalized."""
        return rank in self._versions

    def receive(self, rank: int, data: bytes) -> None:
        """Serve the complete messages among a rank's bytes, and keep the rest."""
        text = self._partial_messages.pop(rank, "") + data.decode("latin-1")
        while text:
            is_version_2 = self._versions.get(rank) == 2  # an init changes this between two messages
            end = _end_of_v2_message(text) if is_version_2 else _end_of_v1_message(text)
            if end is None:
                break
            message = text[:end]
            text = text[end:]
            self._serve(rank, _parse_v2_message(message) if is_version_2 else _parse_v1_message(message))
        self._partial_messages[rank] = text

    def on_ranks_ended(self, ranks: Iterable[int]) -> None:
        self._ended_ranks.update(ranks)
        self._abort_if_barrier_is_stuck()

    def _abort_if_barrier_is_stuck(self) -> None:
        """A rank that has ended outside the barrier will never enter it."""
        if not self._ended_ranks or not self._waiting_at_barrier:
            return
        if missing := self._ended_ranks.difference(waiting.rank for waiting in self._waiting_at_barrier):
            self._waiting_at_barrier = []
            self._abort(f"task {min(missing)} ended without finalizing MPI, so the others cannot go on")

    def _serve(self, rank: int, request: PmiRequest) -> None:
        command = request.get("cmd", "")
        key = request.get("key", "")
        match command:
            case "init":
                self._initialize(rank, request)
            case "finalize":
                self._reply(rank, request, {}, "finalize_ack")
                self._versions.pop(rank, None)
            case "abort":
                self._abort(f"task {rank} aborted the MPI job")
            case "put" | "kvs-put":
                self._store[key] = request.get("value", "")
                self._reply(rank, request, {}, "put_result")
            case "barrier_in" | "kvs-fence":
                self._enter_barrier(rank, request)

            # Version 1 only
            case "get" if key in self._store:
                self._reply(rank, request, {"value": self._store[key]}, "get_result")
            case "get_maxes":
                self._reply(rank, request, {"kvsname_max": 256, "keylen_max": 64, "vallen_max": _MAX_VALUE}, "maxes")
            case "get_appnum":
                self._reply(rank, request, {"appnum": -1}, "appnum")
            case "get_my_kvsname":
                self._reply(rank, request, {"kvsname": self._name}, "my_kvsname")
            case "get_universe_size":
                self._reply(rank, request, {"size": self._size}, "universe_size")

            # Version 2 only
            case "fullinit":
                self._reply(rank, request, self._fullinit_reply(rank))
            case "job-getid":
                self._reply(rank, request, {"jobid": self._name})
            case "kvs-get" | "info-getjobattr":
                self._reply(rank, request, _lookup_reply(self._store.get(key)))
            case "info-putnodeattr":
                self._put_node_attribute(rank, request)
            case "info-getnodeattr":
                self._get_node_attribute(rank, request)

            case _:
                self._reply(rank, request, {"rc": 1}, f"{command}_result")

    def _initialize(self, rank: int, request: PmiRequest) -> None:
        if request.get("pmi_version") == "2":
            self._versions[rank] = 2
            self._reply(rank, request, {"pmi_version": 2, "pmi_subversion": 0}, "response_to_init")
        else:
            self._versions[rank] = 1
            self._reply(rank, request, {"pmi_version": 1, "pmi_subversion": 1}, "response_to_init")

    def _fullinit_reply(self, rank: int) -> PmiReply:
        return {
            "pmi-version": 2,
            "pmi-subversion": 0,
            "rank": rank,
            "size": self._size,
            "appnum": -1,
            "debugged": "FALSE",
            "pmiverbose": "FALSE",
        }

    def _enter_barrier(self, rank: int, request: PmiRequest) -> None:
        self._waiting_at_barrier.append(_WaitingRequest(rank, request))
        if len(self._waiting_at_barrier) == self._size:
            released = self._waiting_at_barrier
            self._waiting_at_barrier = []
            for waiting in released:
                self._reply(waiting.rank, waiting.request, {}, "barrier_out")
        self._abort_if_barrier_is_stuck()

    def _put_node_attribute(self, rank: int, request: PmiRequest) -> None:
        self._node_attributes[self._node_of_rank[rank], request.get("key", "")] = request.get("value", "")
        self._reply(rank, request, {})
        retried = self._waiting_for_attribute
        self._waiting_for_attribute = []
        for waiting in retried:
            self._get_node_attribute(waiting.rank, waiting.request)

    def _get_node_attribute(self, rank: int, request: PmiRequest) -> None:
        value = self._node_attributes.get((self._node_of_rank[rank], request.get("key", "")))
        if value is None and request.get("wait", "").upper() == "TRUE":
            self._waiting_for_attribute.append(_WaitingRequest(rank, request))
        else:
            self._reply(rank, request, _lookup_reply(value))

    def _reply(self, rank: int, request: PmiRequest, fields: PmiReply, v1_command: str = "") -> None:
        """In version 1 each reply has a name of its own; in version 2 it is named after its request."""
        fields = {"rc": 0, **fields}
        if self._versions.get(rank) == 2 and request.get("cmd") != "init":
            header: PmiReply = {"cmd": f"{request.get('cmd')}-response"}
            if "thrid" in request:  # the id of the thread that asked
                header["thrid"] = request["thrid"]
            text = _format_v2_message(header | fields)
        else:
            text = _format_v1_message({"cmd": v1_command, **fields})
        self._send(rank, text.encode("latin-1"))


def _lookup_reply(value: str | None) -> PmiReply:
    return {"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}


def _end_of_v1_message(text: str) -> int | None:
    return text.index("\n") + 1 if "\n" in text else None


def _parse_v1_message(message: str) -> PmiRequest:
    return dict(re.findall(r"(\S+?)=(\S*)", message))


def _format_v1_message(fields: PmiReply) -> str:
    return " ".join(f"{key}={value}" for key, value in fields.items()) + "\n"


def _end_of_v2_message(text: str) -> int | None:
    length = text[:_LENGTH_WIDTH].strip()
    if not length.isdecimal():
        return None
    end = _LENGTH_WIDTH + int(length)
    return end if end <= len(text) else None


def _parse_v2_message(message: str) -> PmiRequest:
    pairs = re.findall(r"([^=;]+)=((?:;;|[^;])*);", message[_LENGTH_WIDTH:])
    return {key: value.replace(";;", ";") for key, value in pairs}


def _format_v2_message(fields: PmiReply) -> str:
    body = "".join(f"{key}={str(value).replace(';', ';;')};" for key, value in fields.items())
    return f"{len(body):<{_LENGTH_WIDTH}}{body}"
