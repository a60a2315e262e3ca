"""The PartitionName and NodeSet lines of slurm.conf."""

import re
from collections.abc import Iterable, Mapping, Sequence

from batchyard.conf.files.keys import Key, Pair, Setting, Table, Values
from batchyard.conf.files.lines.partitions import PARTITION, apply, require_nodes
from batchyard.conf.files.problems import Place, Report, did_you_mean
from batchyard.conf.files.values import HOSTS, NAME
from batchyard.conf.records import ANY_FEATURE, NodeConf, NodeSetConf, PartitionConf

NODE_SET = Table(
    "slurm.conf",
    "NodeSet",
    Key("NodeSet", NAME, field="name"),
    Key("Feature", field="nodes"),
    Key("Nodes", HOSTS, field="nodes"),
)

_BY_FEATURE = re.compile(r"feature\{(.+)\}", re.I)


class NodeSets:
    """Resolves what a list of nodes may hold: names, node sets, node types, ALL and `feature{name}`."""

    def __init__(
        self, nodes: Mapping[str, NodeConf], types: Iterable[str], lines: Iterable[list[Pair]], report: Report
    ) -> None:
        self._nodes = nodes
        self.sets = {kind: NodeSetConf(kind, tuple(n for n in nodes if nodes[n].type == kind)) for kind in types}
        for line in lines:
            values = NODE_SET.read_line(line, report)
            if name := values.value("NodeSet"):
                with report.catching(line[0].place):
                    self._define(name, values)

    def resolve(self, words: Sequence[str], name: str = "") -> NodeSetConf:
        """Its nodes are in the cluster's order."""
        members: set[str] = set()
        unknown, joins = [], list[str]()
        for word in words:
            if word in self._nodes:
                members.add(word)
            elif word in self.sets:
                members.update(self.sets[word].nodes)
                joins += self.sets[word].dynamic_features
            elif word.upper() == "ALL":
                members.update(self._nodes)
                joins.append(ANY_FEATURE)
            elif match := _BY_FEATURE.fullmatch(word):
                members.update(node.name for node in self._nodes.values() if match[1] in node.hardware.features)
                joins.append(match[1])
            else:
                unknown.append(word)
        if unknown:
            require_nodes(unknown, {*self._nodes, *self.sets})
        return NodeSetConf(name, tuple(node for node in self._nodes if node in members), tuple(dict.fromkeys(joins)))

    def _define(self, name: str, values: Values) -> None:
        if name in self.sets or name in self._nodes:
            raise ValueError(f"{name} is already the name of a node, node set or node type")
        self.sets[name] = NodeSetConf(name)  # so that an error here is not reported again for each partition
        features = [f"feature{{{feature}}}"] if (feature := values.value("Feature")) else []
        self.sets[name] = self.resolve([*values.value("Nodes", ()), *features], name)


def build_partitions(
    lines: Iterable[list[Pair]], sets: NodeSets, settings: Values, report: Report
) -> tuple[PartitionConf, ...]:
    partitions: dict[str, PartitionConf] = {}
    places: dict[str, Place] = {}
    defaults = Values({name: settings[name] for name in ("DisableRootJobs", "PreemptMode") if name in settings})
    for line in lines:
        values = PARTITION.inherit(defaults, PARTITION.read_line(line, report))
        if "PartitionName" not in values:
            continue
        name, _, place = values.pop("PartitionName")
        if name.upper() == "DEFAULT":
            defaults = values
        elif name in places:
            report.error(place, f"partition {name} is already defined at {places[name].path}:{places[name].line}")
        else:
            places[name] = place
            with report.catching(values["Nodes"].place if "Nodes" in values else place):
                members = sets.resolve(values.value("Nodes", ()))
                values["Nodes"] = Setting(members.nodes, "")
                partitions[name] = apply(PartitionConf(name, dynamic_features=members.dynamic_features), values)
    for name, partition in partitions.items():
        if partition.alternate and partition.alternate not in partitions:
            hint = did_you_mean(partition.alternate, partitions)
            report.warn(places[name], f"Alternate: there is no partition {partition.alternate}{hint}")
    chosen = [name for name, partition in partitions.items() if partition.default]
    for name in chosen[:-1]:
        report.warn(places[name], f"{name} is not the default partition: the later {chosen[-1]} is")
        partitions[name] = apply(partitions[name], Values(Default=Setting(False, "NO")))
    return tuple(partitions.values())
