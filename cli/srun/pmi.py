"""The process management interface, versions 1 and 2, through which the ranks of an MPI program find each other.

Each supervisor only relays its tasks' bytes, so the one key-value store and the one barrier are here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

Pairs = dict[str, object]

_MAX_VALUE = 1024
_MAX_MAPPING = _MAX_VALUE - 64  # MPICH's buffer for a whole reply is no larger than the one for a value


@dataclass
class _Block:
    """Consecutive ranks, of which each of some consecutive nodes has the same number."""

    first_node: int
    nodes: int
    tasks_per_node: int


def process_mapping(ranks: tuple[tuple[int, ...], ...]) -> str | None:
    """Which node each rank is on, or None if that is too long to say: MPICH then compares the ranks' host names."""
    node_of = {rank: node for node, on_node in enumerate(ranks) for rank in on_node}
    nodes = [node_of[rank] for rank in sorted(node_of)]
    mapping = _vector(nodes)
    if len(mapping) > _MAX_MAPPING:  # a reader repeats a vector that covers too few ranks
        mapping = _vector(nodes[: _period(nodes)])
    return mapping if len(mapping) <= _MAX_MAPPING else None


def _vector(nodes: list[int]) -> str:
    blocks: list[_Block] = []
    for node, group in groupby(nodes):
        tasks = len(list(group))
        last = blocks[-1] if blocks else None
        if last and last.first_node + last.nodes == node and last.tasks_per_node == tasks:
            last.nodes += 1
        else:
            blocks.append(_Block(node, 1, tasks))
    listed = ",".join(f"({block.first_node},{block.nodes},{block.tasks_per_node})" for block in blocks)
    return f"(vector,{listed})"


def _period(items: list[int]) -> int:
    """The length of the shortest prefix whose repeats give the list, by the Knuth-Morris-Pratt failure function."""
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + 1 if items[border] == item else 0)
    return len(items) - borders[-1]


class PmiServer:
    def __init__(
        self,
        name: str,
        ranks: tuple[tuple[int, ...], ...],
        send: Callable[[int, bytes], object],
        abort: Callable[[int], object],
    ) -> None:
        self.active: dict[int, int] = {}  # the version that each rank speaks, from its init until its finalize
        self._name, self._send, self._abort = name, send, abort
        self._node_of = {rank: node for node, on_node in enumerate(ranks) for rank in on_node}
        self._size = len(self._node_of)
        self._store = {"universeSize": str(self._size)}
        if mapping := process_mapping(ranks):
            self._store["PMI_process_mapping"] = mapping
        self._node_store: dict[tuple[int, str], str] = {}
        self._node_waiters: list[tuple[int, dict[str, str]]] = []
        self._at_barrier: list[tuple[int, dict[str, str]]] = []
        self._unread: dict[int, str] = {}

    def receive(self, rank: int, data: bytes) -> None:
        text = self._unread.pop(rank, "") + data.decode("latin-1")
        while text:
            if self.active.get(rank) == 2:  # a length in six characters, then key=value; pairs
                if not text[:6].strip().isdecimal() or len(text) < (end := 6 + int(text[:6])):
                    break
                pairs = [(k, v.replace(";;", ";")) for k, v in re.findall(r"([^=;]+)=((?:;;|[^;])*);", text[6:end])]
            else:
                if not (end := text.find("\n") + 1):
                    break
                pairs = re.findall(r"(\S+?)=(\S*)", text[:end])
            text = text[end:]
            self._serve(rank, dict(pairs))
        self._unread[rank] = text

    def _reply(self, rank: int, request: dict[str, str], command: str, pairs: Pairs | None = None) -> None:
        pairs = {"rc": 0} | (pairs or {})
        if request.get("cmd") == "init" or self.active.get(rank) != 2:
            text = " ".join(f"{key}={value}" for key, value in ({"cmd": command} | pairs).items()) + "\n"
        else:
            pairs = {
                "cmd": f"{request.get('cmd')}-response",
                **{k: request[k] for k in request.keys() & {"thrid"}},
                **pairs,
            }
            text = "".join(f"{key}={str(value).replace(';', ';;')};" for key, value in pairs.items())
            text = f"{len(text):<6}{text}"
        self._send(rank, text.encode("latin-1"))

    def _serve(self, rank: int, request: dict[str, str]) -> None:
        command, key, node = request.get("cmd", ""), request.get("key", ""), self._node_of[rank]
        waits = request.get("wait", "").upper() == "TRUE"
        facts: dict[str, tuple[str, Pairs]] = {
            "get_maxes": ("maxes", {"kvsname_max": 256, "keylen_max": 64, "vallen_max": _MAX_VALUE}),
            "get_appnum": ("appnum", {"appnum": -1}),
            "get_my_kvsname": ("my_kvsname", {"kvsname": self._name}),
            "get_universe_size": ("universe_size", {"size": self._size}),
            "job-getid": ("", {"jobid": self._name}),
            "fullinit": (
                "",
                {"pmi-version": 2, "pmi-subversion": 0, "rank": rank, "size": self._size, "appnum": -1}
                | {"debugged": "FALSE", "pmiverbose": "FALSE"},
            ),
        }
        match command:
            case "init":
                version = self.active[rank] = 2 if request.get("pmi_version") == "2" else 1
                self._reply(rank, request, "response_to_init", {"pmi_version": version, "pmi_subversion": 2 - version})
            case "put" | "kvs-put":
                self._store[key] = request.get("value", "")
                self._reply(rank, request, "put_result")
            case "get" if key in self._store:
                self._reply(rank, request, "get_result", {"value": self._store[key]})
            case "kvs-get" | "info-getjobattr":
                self._reply(rank, request, "", _found(self._store.get(key)))
            case "barrier_in" | "kvs-fence":
                self._at_barrier.append((rank, request))
                if len(self._at_barrier) == self._size:
                    arrived, self._at_barrier = self._at_barrier, []
                    for waiter in arrived:
                        self._reply(*waiter, "barrier_out")
            case "info-putnodeattr":
                self._node_store[node, key] = request.get("value", "")
                self._reply(rank, request, "")
                waiters, self._node_waiters = self._node_waiters, []
                for waiter in waiters:
                    self._serve(*waiter)
            case "info-getnodeattr" if waits and (node, key) not in self._node_store:
                self._node_waiters.append((rank, request))
            case "info-getnodeattr":
                self._reply(rank, request, "", _found(self._node_store.get((node, key))))
            case "finalize":
                self._reply(rank, request, "finalize_ack")
                self.active.pop(rank, None)
            case "abort":
                self._abort(rank)
            case _:
                self._reply(rank, request, *facts.get(command, (f"{command}_result", {"rc": 1})))


def _found(value: str | None) -> Pairs:
    return {"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}
