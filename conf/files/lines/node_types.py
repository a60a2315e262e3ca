"""The NodeType lines of slurm.conf. Each declares all the nodes that the type may come to have."""

import os
import re
from collections.abc import Iterable, Iterator
from math import inf
from typing import Any

from msgspec.structs import replace

from batchyard.conf.files.keys import Key, Pair, Setting, Table, Values
from batchyard.conf.files.lines.nodes import MOST_NODES, NODE, NodeBuilder
from batchyard.conf.files.power import patience
from batchyard.conf.files.problems import Place, Report
from batchyard.conf.files.values import PATH, Kind, choice, duration, number
from batchyard.conf.records import LaunchTemplate, NodeConf, NodeType, node_name_prefix

_LAUNCH_TIMEOUTS = {"local": 30, "command": 600, "slurm": 86400}  # by provider; an outer queue may be long
_HARDWARE = (
    "Boards CoresPerSocket CPUs Features Gres Labels MemSpecLimit RealMemory Sockets ThreadsPerCore TmpDisk Weight"
)
# The keys that only some providers can honour, and those that a provider cannot do without.
_ONLY_FOR = {
    **dict.fromkeys(("Image", "Program", "RunOptions"), ("command",)),
    **dict.fromkeys(("OuterCommands", "OuterConf"), ("slurm",)),
    "ProviderOptions": ("command", "slurm"),
}
_NEEDED = {"command": "Program", "slurm": "MaxTime"}


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,49}", text) or text.upper() == "ALL":
        raise ValueError(f"{text!r} cannot name nodes: use up to 50 letters, digits, _ . and -, with a letter first")
    return text


def _price(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}", text):
        raise ValueError(f"{text!r} is not a number such as 0.35")
    return float(text)


NODE_TYPE = Table(
    "slurm.conf",
    "NodeType",
    Key("NodeType", Kind(_name), field="name", note="ours, as are all the keys of its line"),
    *(NODE[name]._replace(note="") for name in _HARDWARE.split()),
    Key("IdleTime", patience(), "300", "idle_time"),
    Key("Image", field="image"),
    Key("InitCommands", field="init_commands"),
    Key("LaunchTimeout", patience(), field="launch_timeout"),
    Key("MaxNodes", number(0, MOST_NODES), field="max_nodes"),
    Key("MaxTime", duration("UNLIMITED"), field="lifetime"),
    Key("MinNodes", number(0, MOST_NODES), "0", "min_nodes"),
    Key("OuterCommands", PATH, field="outer_commands"),
    Key("OuterConf", PATH, field="outer_conf"),
    Key("Price", Kind(_price), "0", "price"),
    Key("Program", PATH, field="program"),
    Key("Provider", choice(*_LAUNCH_TIMEOUTS), field="provider"),
    Key("ProviderOptions", field="options"),
    Key("RunOptions", field="run_options"),
    Key("SetupCommands", field="setup_commands"),
)


def build_types(
    lines: Iterable[list[Pair]], nodes: dict[str, NodeConf], builder: NodeBuilder, folder: str, report: Report
) -> tuple[NodeType, ...]:
    """Adds the types' nodes to `nodes`."""
    types: dict[str, NodeType] = {}
    defaults = Values()
    for line in lines:
        own = NODE_TYPE.read_line(line, report)
        if not (heading := own.pop("NodeType", None)):
            continue
        values = Values(defaults | own)
        if heading.value.upper() == "DEFAULT":
            defaults = values
        elif all(NODE_TYPE[pair.key].name in values for pair in line[1:] if pair.key in NODE_TYPE and pair.value):
            with report.catching(heading.place):
                if heading.value in types or heading.value in nodes:
                    raise ValueError(f"{heading.value} is already the name of a node or node type")
                kind = _type(heading.value, values, own, folder)
                if len(nodes) + kind.max_nodes > MOST_NODES:
                    raise ValueError(f"a cluster has at most {MOST_NODES} nodes, with the MaxNodes of every type")
                types[kind.name] = kind
                for node in _nodes(kind, values, heading.place, builder):
                    if nodes.setdefault(node.name, node) is not node or node.name in types:
                        raise ValueError(f"{node.name}, a node of this type, is already defined")
    return tuple(types.values())


def _type(name: str, values: Values, own: Values, folder: str) -> NodeType:
    provider = values.value("Provider")
    for key in ("Provider", "MaxNodes", _NEEDED.get(provider, "Provider")):
        if key not in values:
            raise ValueError(f"NodeType {name} needs {key}" + f" for Provider={provider}" * (key in _NEEDED.values()))
    foreign = [key for key, providers in _ONLY_FOR.items() if provider not in providers]
    if stated := [key for key in foreign if own.value(key)]:  # a DEFAULT line may be meant for other types
        raise ValueError(f"{stated[0]} needs Provider={' or '.join(_ONLY_FOR[stated[0]])}")
    if values.value("MinNodes", 0) > values.value("MaxNodes"):
        raise ValueError("MinNodes is above MaxNodes")
    if values.value("LaunchTimeout") == 0:
        raise ValueError("LaunchTimeout is at least 1 second, or INFINITE")
    if (values.value("MaxTime") or inf) < 120:
        raise ValueError("MaxTime is at least 2 minutes, since a node takes no job in its last")
    fields = NODE_TYPE.fields(Values({key: each for key, each in values.items() if key not in foreign}))
    for path in fields.keys() & {"program", "outer_conf", "outer_commands"}:
        fields[path] = os.path.join(folder, fields[path])
    fields.setdefault("launch_timeout", float(_LAUNCH_TIMEOUTS[provider]))
    return NodeType(
        name,
        LaunchTemplate(**_among(fields, LaunchTemplate.__struct_fields__)),
        **_among(fields, NodeType.__struct_fields__),
    )


def _among(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def _nodes(kind: NodeType, values: Values, place: Place, builder: NodeBuilder) -> Iterator[NodeConf]:
    here = {"NodeHostname": Setting(("localhost",), "")} if kind.launch_template.provider == "local" else {}
    names = [f"{node_name_prefix(kind.name)}{number}" for number in range(1, kind.max_nodes + 1)]
    for node in builder.nodes(names, Values(values | here), place):
        # Jobs then fill the fixed nodes first, and CPU work the types without accelerators.
        weight = values.value("Weight", 3 if node.hardware.devices else 2)
        yield replace(node, type=kind.name, state="CLOUD", weight=weight)
