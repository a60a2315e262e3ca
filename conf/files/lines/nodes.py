"""The NodeName and DownNodes lines of slurm.conf."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from batchyard.conf.files.devices import Entry, GresConf, equip, format_offers, parse_offers
from batchyard.conf.files.global_keys import parameters as classes
from batchyard.conf.files.global_keys.ignored_keys import NO_DEFAULT_BINDING, NO_PORT
from batchyard.conf.files.keys import Key, Pair, Table, Values, parameters
from batchyard.conf.files.lines.partitions import require_nodes
from batchyard.conf.files.power import patience
from batchyard.conf.files.problems import Place, Report
from batchyard.conf.files.support import harmless, loss
from batchyard.conf.files.values import (
    HOSTS,
    LIST,
    MAX_16,
    MEBIBYTES,
    NAME,
    NUMBER,
    Kind,
    ceiling,
    choice,
    integer,
    number,
)
from batchyard.conf.records import GresCounter, Hardware, NodeConf
from batchyard.conf.values import hostlist
from batchyard.conf.values.labels import parse_labels


def _names(text: str) -> tuple[str, ...]:
    names = tuple(map(NAME.parse, hostlist.expand(text)))
    if not names:
        raise ValueError("it names no node")
    if "ALL" in names:
        raise ValueError("ALL cannot be a node's name")
    return names


def _ports(text: str) -> tuple[int, ...]:
    return tuple(integer(port, high=65535) for port in hostlist.expand(text if "[" in text else f"[{text}]"))


MOST_NODES = 65536
_COUNT = number(1, MAX_16)
_STATES = ("DOWN", "DRAIN", "FAIL", "FUTURE")
_SYNONYMS = {"failing": "FAIL", "drained": "DRAIN", "draining": "DRAIN"}
_STATE = choice("UNKNOWN", "CLOUD", *_STATES, synonyms=_SYNONYMS | dict.fromkeys(("idle", "busy"), "UNKNOWN"))
_NO_SPECIALIZED = loss("jobs also get the CPUs that this keeps for the system")

NODE = Table(
    "slurm.conf",
    "NodeName",
    Key("NodeName", Kind(_names), field="name"),
    Key("BcastAddr", HOSTS, support=harmless("files are not broadcast")),
    Key("Boards", _COUNT, "1", "boards"),
    Key("CoresPerSocket", _COUNT, "1", "cores_per_socket"),
    Key("CoreSpecCount", NUMBER, "0", support=_NO_SPECIALIZED),
    Key("CpuBind", support=NO_DEFAULT_BINDING),
    Key("CPUs", _COUNT, field="cpus", aliases=("Procs",)),
    Key("CpuSpecList", support=_NO_SPECIALIZED),
    Key("Features", LIST, field="features", aliases=("Feature",)),
    Key("Gres", Kind(parse_offers), field="gres"),
    Key("Labels", Kind(parse_labels), field="labels", note="ours: KEY=VALUE,... for --select"),
    Key("MemSpecLimit", MEBIBYTES, "0", "reserved_memory"),
    Key("NodeAddr", HOSTS, field="address", support=harmless("nodes call the controller, so it is only shown")),
    Key("NodeHostname", HOSTS, field="hostname"),
    parameters("Parameters", classes.NODE),
    Key("Port", Kind(_ports), field="port", support=NO_PORT),
    Key("RealMemory", MEBIBYTES, "1", "memory"),
    Key("Reason", field="reason"),
    Key("RestrictedCoresPerGPU", NUMBER, "0", support=loss("jobs without GPUs can take all the cores")),
    Key("Sockets", _COUNT, field="sockets", aliases=("SocketsPerBoard",)),
    Key("State", _STATE, "UNKNOWN", "state"),
    Key("SuspendTime", patience(), field="suspend_time"),
    Key("ThreadsPerCore", _COUNT, "1", "threads_per_core"),
    Key("TmpDisk", MEBIBYTES, "0", "tmp_disk"),
    Key("Topology", support=loss("only topology.conf says where a node is")),
    Key("Weight", ceiling(), "1", "weight"),
)

DOWN_NODES = Table(
    "slurm.conf",
    "DownNodes",
    Key("DownNodes", HOSTS, field="nodes"),
    Key("Reason", field="reason"),
    Key("State", choice(*_STATES, synonyms=_SYNONYMS), "DOWN", "state"),
)


class NodeBuilder:
    """Makes nodes from their lines. Nodes that are alike get the same Hardware object."""

    def __init__(self, gres: GresConf, port: int, report: Report) -> None:
        self._gres = gres
        self._port = port
        self._report = report
        self._equipped: dict[tuple[Hardware, tuple[GresCounter, ...], tuple[Entry, ...], bool], Hardware] = {}
        self._distinct: dict[Hardware, Hardware] = {}
        self.gres_places: dict[str, Place] = {}  # where each generic resource first appears

    def build(self, lines: Iterable[list[Pair]]) -> dict[str, NodeConf]:
        nodes: dict[str, NodeConf] = {}
        places: dict[str, Place] = {}
        defaults = Values()
        for line in lines:
            values = Values(defaults | NODE.read_line(line, self._report))
            if "NodeName" not in values:
                continue
            heading = values.pop("NodeName")
            if heading.text.upper() == "DEFAULT":
                defaults = values
                continue
            repeated = []
            for node in self.nodes(heading.value, values, heading.place):
                if nodes.setdefault(node.name, node) is not node:
                    repeated.append(node.name)
                places.setdefault(node.name, heading.place)
            if repeated:
                path, number = places[repeated[0]]
                self._report.error(
                    heading.place, f"{hostlist.compress(repeated)} is already defined at {path}:{number}"
                )
        return nodes

    def nodes(self, names: Sequence[str], values: Values, place: Place) -> Iterator[NodeConf]:
        hostnames = self._column(values, "NodeHostname", names)
        addresses = self._column(values, "NodeAddr", hostnames)
        ports = self._column(values, "Port", [self._port] * len(names))
        bare = _bare_hardware(values, place, self._report)
        offers = values.value("Gres", ())
        for offer in offers:
            self.gres_places.setdefault(offer.name, values["Gres"].place)
        gres, weight, labels = format_offers(offers), values.value("Weight", 1), values.value("Labels", ())
        state, reason = values.value("State", "UNKNOWN"), values.value("Reason", "")
        idle = values.value("SuspendTime")
        for name, hostname, address, port in zip(names, hostnames, addresses, ports, strict=True):
            hardware = self._hardware(name, bare, offers, place)
            detector = self._gres.detector(name)
            yield NodeConf(name, hostname, address, port, hardware, gres, detector, weight, state, reason, labels, idle)

    def _column(self, values: Values, key: str, default: Sequence[Any]) -> Sequence[Any]:
        """A value for each node of a line. One value serves them all, as when they share a host."""
        given: Sequence[Any] = values.value(key) or default
        if 1 < len(given) < len(default):
            self._report.error(values[key].place, f"{key} has {len(given)} values for {len(default)} nodes")
            return default
        return list(given) * len(default) if len(given) == 1 else given[: len(default)]

    def _hardware(self, node: str, bare: Hardware, offers: tuple[GresCounter, ...], place: Place) -> Hardware:
        entries, detected = self._gres.entries(node), self._gres.detector(node) != "off"
        identity = bare, offers, entries, detected
        if known := self._equipped.get(identity):
            return known
        hardware = bare
        try:
            devices, counters = equip(offers, entries, detected)
            hardware = replace(bare, devices=devices, counters=counters)
        except ValueError as error:
            self._report.error(place, f"{node}: {error}")
        return self._equipped.setdefault(identity, self._distinct.setdefault(hardware, hardware))


def define_nodes(pairs: Iterable[Pair], port: int, gres: GresConf | None = None) -> list[NodeConf]:
    """From one NodeName line that is in no file. Raises ValueError."""
    report = Report()
    nodes = NodeBuilder(gres or GresConf((), report), port, report).build([list(pairs)])
    if refusals := report.refusals():
        raise ValueError("; ".join(refusals))
    if not nodes:
        raise ValueError("it names no node")
    return list(nodes.values())


def mark_down(nodes: dict[str, NodeConf], lines: Iterable[list[Pair]], report: Report) -> None:
    for line in lines:
        values = DOWN_NODES.read_line(line, report)
        state, reason = values.value("State", "DOWN"), values.value("Reason", "Set in slurm.conf")
        names = values.value("DownNodes", ())
        with report.catching(line[0].place):
            for name in nodes if names == ("ALL",) else require_nodes(names, nodes):
                nodes[name] = replace(nodes[name], state=state, reason=reason)


def _bare_hardware(values: Values, place: Place, report: Report) -> Hardware:
    """The hardware but for its generic resources."""
    memory, reserved = values.value("RealMemory", 1), values.value("MemSpecLimit", 0)
    if reserved and reserved >= memory:
        report.error(place, f"MemSpecLimit={reserved} leaves nothing of RealMemory={memory}")
    processors = _processors(values, place, report)
    if processors[0] > MAX_16:
        report.error(place, f"a node has at most {MAX_16} CPUs")
    return Hardware(*processors, memory, reserved, values.value("TmpDisk", 0), values.value("Features", ()))


def _processors(values: Values, place: Place, report: Report) -> tuple[int, int, int, int, int]:
    """CPUs, boards, sockets, cores and threads, with what the line leaves out worked out from the rest."""
    boards, cores, threads = (values.value(key, 1) for key in ("Boards", "CoresPerSocket", "ThreadsPerCore"))
    cpus = values.value("CPUs", 0)
    sockets = boards * values.value("Sockets", max(cpus // (boards * cores * threads), 1))
    product = sockets * cores * threads
    # CPUs may count sockets or cores instead of threads.
    if cpus in (0, sockets, sockets * cores, product):
        return cpus or product, boards, sockets, cores, threads
    if "CoresPerSocket" not in values and cpus % product == 0:
        report.warn(place, f"CoresPerSocket is missing; CPUs={cpus} makes it {cpus // product}")
        return cpus, boards, sockets, cpus // product, threads
    report.warn(place, f"CPUs={cpus} does not fit the sockets, cores and threads, so it is {product}")
    return product, boards, sockets, cores, threads
