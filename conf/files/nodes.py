"""The lines of slurm.conf that define nodes: NodeName, DownNodes, and NodeType.

A NodeType line declares all the nodes that the type may come to have, as cloud nodes.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.conf.files import parameters
from batchyard.conf.files.gres import GresConf, GresConfEntry, build_node_gres, format_node_gres, parse_node_gres
from batchyard.conf.files.ignored_keys import NO_PORT
from batchyard.conf.files.key_table import (
    ConfLine,
    Key,
    KeyTable,
    KeyValuePair,
    ParsedValue,
    ParsedValues,
    parameter_list,
)
from batchyard.conf.files.problems import ConfReport, FilePosition, did_you_mean
from batchyard.conf.files.support import harmless, loss
from batchyard.conf.files.value_types import (
    DECIMAL_PATTERN,
    HOSTS,
    LIST,
    MAX_16,
    MAX_PORT,
    MEBIBYTES,
    NAME,
    NUMBER_OR_UNLIMITED,
    PATH,
    ValueType,
    choice,
    duration,
    number,
    number_or_max,
    parse_integer,
    timeout,
)
from batchyard.conf.records import GresCounter, Hardware, LaunchTemplate, NodeConf, NodeType, node_name_prefix
from batchyard.conf.values import hostlist
from batchyard.conf.values.binding import parse_cpu_bind_default
from batchyard.conf.values.labels import parse_labels
from batchyard.conf.values.topology import parse_node_units

MAX_NODES = 65536


def _parse_node_names(text: str) -> tuple[str, ...]:
    names = tuple(map(NAME.parse, hostlist.expand(text)))
    if not names:
        raise ValueError("it names no node")
    if "ALL" in names:
        raise ValueError("ALL cannot be a node's name")
    return names


def _parse_ports(text: str) -> tuple[int, ...]:
    as_host_list = text if "[" in text else f"[{text}]"
    return tuple(parse_integer(port, high=MAX_PORT) for port in hostlist.expand(as_host_list))


def _parse_topology(text: str) -> str:
    parse_node_units(text)  # whether these units exist is checked once the topologies are read
    return text


_COUNT = number(1, MAX_16)
_UNAVAILABLE_STATES = ("DOWN", "DRAIN", "FAIL", "FUTURE")
_STATE_SYNONYMS = {"failing": "FAIL", "drained": "DRAIN", "draining": "DRAIN"}
_STATE = choice(
    "UNKNOWN", "CLOUD", *_UNAVAILABLE_STATES, synonyms=_STATE_SYNONYMS | dict.fromkeys(("idle", "busy"), "UNKNOWN")
)
_NO_SPECIALIZED_CPUS = loss("jobs also get the CPUs that this keeps for the system")

NODE = KeyTable(
    "slurm.conf",
    "NodeName",
    Key("NodeName", ValueType(_parse_node_names), field="name"),
    Key("BcastAddr", HOSTS, support=harmless("files are not broadcast")),
    Key("Boards", _COUNT, "1", "boards"),
    Key("CoresPerSocket", _COUNT, "1", "cores_per_socket"),
    Key("CoreSpecCount", NUMBER_OR_UNLIMITED, "0", support=_NO_SPECIALIZED_CPUS),
    Key("CpuBind", ValueType(parse_cpu_bind_default), field="cpu_bind"),
    Key("CPUs", _COUNT, field="cpus", aliases=("Procs",)),
    Key("CpuSpecList", support=_NO_SPECIALIZED_CPUS),
    Key("Features", LIST, field="features", aliases=("Feature",)),
    Key("Gres", ValueType(parse_node_gres), field="gres"),
    Key("Labels", ValueType(parse_labels), field="labels", note="ours: KEY=VALUE,... for --select"),
    Key("MemSpecLimit", MEBIBYTES, "0", "reserved_memory"),
    Key("NodeAddr", HOSTS, field="address", support=harmless("nodes call the controller, so it is only shown")),
    Key("NodeHostname", HOSTS, field="hostname"),
    parameter_list("Parameters", parameters.NODE),
    Key("Port", ValueType(_parse_ports), field="port", support=NO_PORT),
    Key("RealMemory", MEBIBYTES, "1", "memory"),
    Key("Reason", field="reason"),
    Key("RestrictedCoresPerGPU", number(0, MAX_16), "0", "restricted_cores_per_gpu"),
    Key("Sockets", _COUNT, field="sockets", aliases=("SocketsPerBoard",)),
    Key("State", _STATE, "UNKNOWN", "state"),
    Key("SuspendTime", timeout(), field="suspend_time"),
    Key("ThreadsPerCore", _COUNT, "1", "threads_per_core"),
    Key("TmpDisk", MEBIBYTES, "0", "tmp_disk"),
    Key("Topology", ValueType(_parse_topology), field="topology"),
    Key("Weight", number_or_max(), "1", "weight"),
)

DOWN_NODES = KeyTable(
    "slurm.conf",
    "DownNodes",
    Key("DownNodes", HOSTS, field="nodes"),
    Key("Reason", field="reason"),
    Key("State", choice(*_UNAVAILABLE_STATES, synonyms=_STATE_SYNONYMS), "DOWN", "state"),
)


class _HardwareCache:
    """Matches a line's hardware with gres.conf once for all the nodes that are alike, which then share one object."""

    def __init__(self, gres_conf: GresConf, report: ConfReport) -> None:
        self._gres_conf = gres_conf
        self._report = report
        self._by_inputs: dict[tuple[Hardware, tuple[GresCounter, ...], tuple[GresConfEntry, ...], bool], Hardware] = {}
        self._distinct: dict[Hardware, Hardware] = {}  # different inputs may still give equal hardware

    def with_gres(
        self, node: str, base: Hardware, declared: tuple[GresCounter, ...], position: FilePosition
    ) -> Hardware:
        entries = self._gres_conf.entries(node)
        autodetect = self._gres_conf.detector(node) != "off"
        inputs = base, declared, entries, autodetect
        if known := self._by_inputs.get(inputs):
            return known
        hardware = base
        try:
            gres = build_node_gres(declared, entries, autodetect)
            hardware = replace(base, devices=gres.devices, counters=gres.counters)
        except ValueError as error:
            self._report.error(position, f"{node}: {error}")
        hardware = self._distinct.setdefault(hardware, hardware)
        self._by_inputs[inputs] = hardware
        return hardware


class NodeBuilder:
    """Makes nodes from their lines."""

    def __init__(self, gres_conf: GresConf, default_port: int, report: ConfReport) -> None:
        self.gres_positions: dict[str, FilePosition] = {}  # where each generic resource first appears
        self._gres_conf = gres_conf
        self._default_port = default_port
        self._report = report
        self._hardware_cache = _HardwareCache(gres_conf, report)

    def read_lines(self, lines: Iterable[ConfLine]) -> dict[str, NodeConf]:
        """Read the NodeName lines. One for DEFAULT gives values to those after it."""
        nodes: dict[str, NodeConf] = {}
        defined_at: dict[str, FilePosition] = {}
        defaults = ParsedValues()
        for line in lines:
            values = ParsedValues(defaults | NODE.read_line(line, self._report))
            names = values.pop("NodeName", None)
            if not names:
                continue
            if names.text.upper() == "DEFAULT":
                defaults = values
                continue
            repeated = []
            for node in self.build_nodes(names.value, values, names.position):
                if node.name in nodes:
                    repeated.append(node.name)
                else:
                    nodes[node.name] = node
                    defined_at[node.name] = names.position
            if repeated:
                first = defined_at[repeated[0]]
                message = f"{hostlist.compress(repeated)} is already defined at {first.path}:{first.line}"
                self._report.error(names.position, message)
        return nodes

    def build_nodes(self, names: Sequence[str], values: ParsedValues, position: FilePosition) -> Iterator[NodeConf]:
        """The nodes of one line."""
        hostnames = self._value_for_each_node(values, "NodeHostname", default=names)
        addresses = self._value_for_each_node(values, "NodeAddr", default=hostnames)
        ports = self._value_for_each_node(values, "Port", default=[self._default_port] * len(names))
        base_hardware = _hardware_without_gres(values, position, self._report)
        declared_gres = values.value("Gres", ())
        for gres in declared_gres:
            self.gres_positions.setdefault(gres.name, values["Gres"].position)
        common = {
            "gres": format_node_gres(declared_gres),
            "weight": values.value("Weight", 1),
            "state": values.value("State", "UNKNOWN"),
            "reason": values.value("Reason", ""),
            "labels": values.value("Labels", ()),
            "cpu_bind": values.value("CpuBind", ""),
            "suspend_time": values.value("SuspendTime"),
            "topology": values.value("Topology"),
        }
        for name, hostname, address, port in zip(names, hostnames, addresses, ports, strict=True):
            hardware = self._hardware_cache.with_gres(name, base_hardware, declared_gres, position)
            yield NodeConf(name, hostname, address, port, hardware, autodetect=self._gres_conf.detector(name), **common)

    def _value_for_each_node(self, values: ParsedValues, key: str, default: Sequence[Any]) -> Sequence[Any]:
        """A key may list a value for each node of its line, or one for all of them, as when they share a host."""
        node_count = len(default)
        given: Sequence[Any] = values.value(key) or default
        if len(given) == 1:
            return list(given) * node_count
        if len(given) < node_count:
            self._report.error(values[key].position, f"{key} has {len(given)} values for {node_count} nodes")
            return default
        return given[:node_count]


class _CpuLayout(NamedTuple):
    cpus: int
    boards: int
    sockets: int  # over all boards
    cores_per_socket: int
    threads_per_core: int


def _hardware_without_gres(values: ParsedValues, position: FilePosition, report: ConfReport) -> Hardware:
    memory = values.value("RealMemory", 1)
    reserved_memory = values.value("MemSpecLimit", 0)
    if reserved_memory and reserved_memory >= memory:
        report.error(position, f"MemSpecLimit={reserved_memory} leaves nothing of RealMemory={memory}")
    layout = _cpu_layout(values, position, report)
    if layout.cpus > MAX_16:
        report.error(position, f"a node has at most {MAX_16} CPUs")
    return Hardware(
        **layout._asdict(),
        memory=memory,
        reserved_memory=reserved_memory,
        tmp_disk=values.value("TmpDisk", 0),
        restricted_cores_per_gpu=values.value("RestrictedCoresPerGPU", 0),
        features=values.value("Features", ()),
    )


def _cpu_layout(values: ParsedValues, position: FilePosition, report: ConfReport) -> _CpuLayout:
    """What the line leaves out is worked out from the rest."""
    cpus = values.value("CPUs", 0)
    boards = values.value("Boards", 1)
    cores = values.value("CoresPerSocket", 1)
    threads = values.value("ThreadsPerCore", 1)
    sockets_per_board = values.value("Sockets", max(cpus // (boards * cores * threads), 1))
    sockets = boards * sockets_per_board
    total_threads = sockets * cores * threads
    if cpus in (0, sockets, sockets * cores, total_threads):  # CPUs may count sockets or cores instead of threads
        return _CpuLayout(cpus or total_threads, boards, sockets, cores, threads)
    if "CoresPerSocket" not in values and cpus % total_threads == 0:
        cores = cpus // total_threads
        report.warn(position, f"CoresPerSocket is missing; CPUs={cpus} makes it {cores}")
        return _CpuLayout(cpus, boards, sockets, cores, threads)
    report.warn(position, f"CPUs={cpus} does not fit the sockets, cores and threads, so it is {total_threads}")
    return _CpuLayout(total_threads, boards, sockets, cores, threads)


def define_nodes(pairs: Iterable[KeyValuePair], default_port: int, gres_conf: GresConf | None = None) -> list[NodeConf]:
    """The nodes of one NodeName line that is in no file. Raises ValueError."""
    report = ConfReport()
    nodes = NodeBuilder(gres_conf or GresConf((), report), default_port, report).read_lines([list(pairs)])
    report.raise_on_error_or_loss()
    if not nodes:
        raise ValueError("it names no node")
    return list(nodes.values())


def check_nodes_exist(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no node {hostlist.compress(unknown)}{did_you_mean(unknown[0], known)}")


def apply_down_nodes(nodes: dict[str, NodeConf], lines: Iterable[ConfLine], report: ConfReport) -> None:
    for line in lines:
        values = DOWN_NODES.read_line(line, report)
        state = values.value("State", "DOWN")
        reason = values.value("Reason", "Set in slurm.conf")
        names = values.value("DownNodes", ())
        if names == ("ALL",):
            names = tuple(nodes)
        with report.catching(line[0].position):
            check_nodes_exist(names, nodes)
            for name in names:
                nodes[name] = replace(nodes[name], state=state, reason=reason)


# Node types

_LAUNCH_TIMEOUTS = {"local": 30, "command": 600, "slurm": 86400}  # by provider; an outer cluster's queue may be long
_HARDWARE_KEYS = (
    "Boards CoresPerSocket CPUs Features Gres Labels MemSpecLimit RealMemory Sockets ThreadsPerCore TmpDisk Weight"
)
_PROVIDERS_BY_KEY = {  # for the keys that only some providers can honour
    "Image": ("command",),
    "Program": ("command",),
    "RunOptions": ("command",),
    "OuterCommands": ("slurm",),
    "OuterConf": ("slurm",),
    "ProviderOptions": ("command", "slurm"),
}
_REQUIRED_KEY_BY_PROVIDER = {"command": "Program", "slurm": "MaxTime"}
_PATH_FIELDS = ("program", "outer_conf", "outer_commands")  # a relative one starts from the directory of slurm.conf
_MIN_LIFETIME = 120  # seconds


def _parse_node_type_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,49}", text) or text.upper() == "ALL":
        raise ValueError(f"{text!r} cannot name nodes: use up to 50 letters, digits, _ . and -, with a letter first")
    return text


def _parse_price(text: str) -> float:
    if not re.fullmatch(DECIMAL_PATTERN, text):
        raise ValueError(f"{text!r} is not a number such as 0.35")
    return float(text)


NODE_TYPE = KeyTable(
    "slurm.conf",
    "NodeType",
    Key("NodeType", ValueType(_parse_node_type_name), field="name", note="ours, as are all the keys of its line"),
    *(NODE[name]._replace(note="") for name in _HARDWARE_KEYS.split()),
    Key("IdleTime", timeout(), "300", "idle_time"),
    Key("Image", field="image"),
    Key("InitCommands", field="init_commands"),
    Key("LaunchTimeout", timeout(), field="launch_timeout"),
    Key("MaxNodes", number(0, MAX_NODES), field="max_nodes"),
    Key("MaxTime", duration("UNLIMITED"), field="lifetime"),
    Key("MinNodes", number(0, MAX_NODES), "0", "min_nodes"),
    Key("OuterCommands", PATH, field="outer_commands"),
    Key("OuterConf", PATH, field="outer_conf"),
    Key("Price", ValueType(_parse_price), "0", "price"),
    Key("Program", PATH, field="program"),
    Key("Provider", choice(*_LAUNCH_TIMEOUTS), field="provider"),
    Key("ProviderOptions", field="options"),
    Key("RunOptions", field="run_options"),
    Key("SetupCommands", field="setup_commands"),
)


def build_node_types(
    lines: Iterable[ConfLine], nodes: dict[str, NodeConf], builder: NodeBuilder, directory: str, report: ConfReport
) -> tuple[NodeType, ...]:
    """Read the NodeType lines, and add the types' nodes to `nodes`."""
    node_types: dict[str, NodeType] = {}
    defaults = ParsedValues()
    for line in lines:
        own_values = NODE_TYPE.read_line(line, report)
        parsed_name = own_values.pop("NodeType", None)
        if not parsed_name:
            continue
        name = parsed_name.value
        values = ParsedValues(defaults | own_values)
        if name.upper() == "DEFAULT":
            defaults = values
            continue
        if not NODE_TYPE.were_all_read(line[1:], values):
            continue
        with report.catching(parsed_name.position):
            if name in node_types or name in nodes:
                raise ValueError(f"{name} is already the name of a node or node type")
            _check_node_type(name, values, own_values)
            node_type = _build_node_type(name, values, directory)
            if len(nodes) + node_type.max_nodes > MAX_NODES:
                raise ValueError(f"a cluster has at most {MAX_NODES} nodes, with the MaxNodes of every type")
            node_types[name] = node_type
            for node in _nodes_of_type(node_type, values, parsed_name.position, builder):
                is_new = nodes.setdefault(node.name, node) is node
                if not is_new or node.name in node_types:
                    raise ValueError(f"{node.name}, a node of this type, is already defined")
    return tuple(node_types.values())


def _provider_honours(provider: str, key: str) -> bool:
    return key not in _PROVIDERS_BY_KEY or provider in _PROVIDERS_BY_KEY[key]


def _check_node_type(name: str, values: ParsedValues, own_values: ParsedValues) -> None:
    """`values` include those of the DEFAULT line, and `own_values` do not."""
    for key in ("Provider", "MaxNodes"):
        if key not in values:
            raise ValueError(f"NodeType {name} needs {key}")
    provider = values.value("Provider")
    required_key = _REQUIRED_KEY_BY_PROVIDER.get(provider)
    if required_key and required_key not in values:
        raise ValueError(f"NodeType {name} needs {required_key} for Provider={provider}")
    for key, providers in _PROVIDERS_BY_KEY.items():
        if provider not in providers and own_values.value(key):  # a DEFAULT line's key may be meant for other types
            raise ValueError(f"{key} needs Provider={' or '.join(providers)}")
    if values.value("MinNodes", 0) > values.value("MaxNodes"):
        raise ValueError("MinNodes is above MaxNodes")
    if values.value("LaunchTimeout") == 0:
        raise ValueError("LaunchTimeout is at least 1 second, or INFINITE")
    lifetime = values.value("MaxTime")
    if lifetime and lifetime < _MIN_LIFETIME:
        raise ValueError("MaxTime is at least 2 minutes, since a node takes no job in its last")


def _build_node_type(name: str, values: ParsedValues, directory: str) -> NodeType:
    provider = values.value("Provider")
    honoured = ParsedValues({key: parsed for key, parsed in values.items() if _provider_honours(provider, key)})
    fields = NODE_TYPE.record_fields(honoured)
    for field in _PATH_FIELDS:
        if field in fields:
            fields[field] = os.path.join(directory, fields[field])
    fields.setdefault("launch_timeout", float(_LAUNCH_TIMEOUTS[provider]))
    template_fields = {field: value for field, value in fields.items() if field in LaunchTemplate.__struct_fields__}
    type_fields = {field: value for field, value in fields.items() if field in NodeType.__struct_fields__}
    return NodeType(name, LaunchTemplate(**template_fields), **type_fields)


def _nodes_of_type(
    node_type: NodeType, values: ParsedValues, position: FilePosition, builder: NodeBuilder
) -> Iterator[NodeConf]:
    values = ParsedValues(values)
    if node_type.launch_template.provider == "local":
        values["NodeHostname"] = ParsedValue(("localhost",), "")
    prefix = node_name_prefix(node_type.name)
    names = [f"{prefix}{number}" for number in range(1, node_type.max_nodes + 1)]
    for node in builder.build_nodes(names, values, position):
        # With these weights, jobs fill the fixed nodes first, and CPU work goes to the types without accelerators.
        weight = values.value("Weight", 3 if node.hardware.devices else 2)
        yield replace(node, type=node_type.name, state="CLOUD", weight=weight)
