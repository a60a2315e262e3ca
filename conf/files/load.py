"""From slurm.conf and the files beside it to a `Config`."""

import os
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.files import power, topology
from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.gres import GresConf, add_detected_gres
from batchyard.conf.files.key_table import ConfLine, KeyTable, KeyValuePair, ParsedValue, ParsedValues, retired_keys
from batchyard.conf.files.nodes import (
    DOWN_NODES,
    NODE,
    NODE_TYPE,
    NodeBuilder,
    apply_down_nodes,
    build_node_types,
    define_nodes,
)
from batchyard.conf.files.oci import read_oci_conf
from batchyard.conf.files.other_files import classify_other_files
from batchyard.conf.files.parameters import MEMORY_MEASURES
from batchyard.conf.files.partitions import NODE_SET, PARTITION, NodeSetResolver, build_partitions
from batchyard.conf.files.problems import ConfError, ConfProblem, ConfReport, FilePosition, SupportFinding, did_you_mean
from batchyard.conf.files.reader import ConfReader, IncludeLine, parse_lines
from batchyard.conf.files.settings import SETTINGS, build_settings, check_metrics, format_settings, read_settings
from batchyard.conf.files.support import SupportLevel, harmless, loss
from batchyard.conf.files.value_types import is_off
from batchyard.conf.records import CgroupConf, Config, NodeConf, NodeType, PartitionConf, Settings
from batchyard.conf.values import hostlist
from batchyard.conf.values.topology import check_node_units

_FRONT_END = KeyTable(
    "slurm.conf", "FrontendName", *retired_keys("FrontendName", loss("batch scripts run on the job's first node"))
)
# The kinds of line in slurm.conf that start with a key of their own. Any other line holds a global setting.
LINE_TABLES = (NODE, NODE_TYPE, DOWN_NODES, NODE_SET, PARTITION, power.POWER_ACTION, _FRONT_END)

_MAX_GRES_WARNINGS = 10
_CPU_LAYOUT_KEYS = {"CPUs", "Boards", "Sockets", "CoresPerSocket", "ThreadsPerCore"}

_LinesByTable = defaultdict[KeyTable, list[ConfLine]]


class LoadedConf(NamedTuple):
    config: Config
    warnings: list[ConfProblem]
    findings: list[SupportFinding]  # the support level of every setting and file


def load(path: str) -> LoadedConf:
    """Read nothing but the conf files. Raises ConfError with all that is wrong in them.

    A loss is no error here, so that commands can still reach and stop a cluster whose files have gained one.
    """
    report = ConfReport()
    config = _build_config(path, report)
    findings = _apply_accept_loss(report.findings(), config, report)
    if report.errors():
        raise ConfError(report.problems(), findings)
    return LoadedConf(config, report.problems(), findings)


def load_strictly(path: str) -> LoadedConf:
    """For the daemons: a loss is an error, or a warning once it has been accepted."""
    loaded = load(path)
    losses: dict[str, SupportFinding] = {}  # the first occurrence of each
    for finding in loaded.findings:
        if finding.support.level in (SupportLevel.LOSS, SupportLevel.ACCEPTED):
            losses.setdefault(finding.name, finding)
    problems = [*loaded.warnings, *map(_loss_as_problem, losses.values())]
    if any(problem.severity == "error" for problem in problems):
        raise ConfError(problems, loaded.findings)
    return loaded._replace(warnings=problems)


def _loss_as_problem(finding: SupportFinding) -> ConfProblem:
    path, line = finding.position
    if finding.support.level is SupportLevel.ACCEPTED:
        return ConfProblem(path, line, "warning", finding.describe_loss())
    advice = f"remove it, or add AcceptLoss={finding.name} to slurm.conf"
    return ConfProblem(path, line, "error", f"{finding.describe_loss()} ({advice})")


def _apply_accept_loss(findings: list[SupportFinding], config: Config, report: ConfReport) -> list[SupportFinding]:
    """Mark the losses that AcceptLoss lists as accepted. There, a key or file stands for all its values."""
    accepted = {name.lower() for name in config.accepted_losses}
    used: set[str] = set()
    marked = []
    for finding in findings:
        names = accepted.intersection((finding.name.lower(), finding.key.lower()))
        if names and finding.support.is_loss:
            used |= names
            finding = finding._replace(support=finding.support._replace(level=SupportLevel.ACCEPTED))
        marked.append(finding)
    if unused := [name for name in config.accepted_losses if name.lower() not in used]:
        report.warn(FilePosition(config.path), f"AcceptLoss names what is no loss here: {','.join(unused)}")
    return marked


def load_dynamic_node(config: Config, name: str, detected_line: str, stated_line: str) -> NodeConf:
    """A node from the line that was detected for its machine, under the keys that were stated. Raises ValueError."""
    report = ConfReport()
    gres_conf = GresConf(ConfReader(os.path.dirname(config.path), report).read_if_present("gres.conf"), report)
    detected = _parse_pairs(detected_line, report)
    stated = _parse_pairs(stated_line, report)
    if errors := report.errors():
        raise ValueError(errors[0].message)
    stated_keys = {NODE[pair.key].name for pair in stated if pair.key in NODE}
    if "NodeName" in stated_keys:
        raise ValueError("NodeName cannot be set")

    overridden = {"NodeName", *stated_keys}
    if stated_keys & _CPU_LAYOUT_KEYS:  # a part of the detected layout would contradict the stated part
        overridden |= _CPU_LAYOUT_KEYS
    detects_gres = gres_conf.may_detect_gpus(name)
    if not detects_gres:
        overridden.add("Gres")
    elif "Gres" in stated_keys:
        stated_gres = _gres_among(stated)
        completed = add_detected_gres(stated_gres, _gres_among(detected))
        detects_gres = completed != stated_gres
        stated = [pair._replace(value=completed) if _is_gres(pair) else pair for pair in stated]
    kept = [pair for pair in detected if NODE[pair.key].name not in overridden]
    pairs = [KeyValuePair("NodeName", name), *kept, *stated]
    node = define_nodes(pairs, config.settings.node_port, gres_conf)[0]
    check_node_units(config.topologies, node.topology or "")
    if detects_gres and node.gres and node.autodetect == "off":
        return replace(node, autodetect="full")
    return node


def _is_gres(pair: KeyValuePair) -> bool:
    return pair.key.lower() == "gres"


def _gres_among(pairs: list[KeyValuePair]) -> str:
    return next((pair.value or "" for pair in reversed(pairs) if _is_gres(pair)), "")


class CloudNodeLine(NamedTuple):
    """What a cloud node states for itself. Only its Topology counts, since slurm.conf defines the rest."""

    topology: str | None
    other_keys: list[str]


def load_cloud_node_line(config: Config, stated_line: str) -> CloudNodeLine:
    """Raises ValueError."""
    report = ConfReport()
    pairs = _parse_pairs(stated_line, report)
    topology_pairs = [pair for pair in pairs if pair.key.lower() == "topology"]
    other_keys = [pair.key for pair in pairs if pair not in topology_pairs]
    values = NODE.read_pairs(topology_pairs, report)
    report.raise_on_error_or_loss()
    topology: str | None = values.value("Topology") if topology_pairs else None
    check_node_units(config.topologies, topology or "")
    return CloudNodeLine(topology, other_keys)


def _parse_pairs(text: str, report: ConfReport) -> list[KeyValuePair]:
    return [pair for line in parse_lines(text, "", report) if not isinstance(line, IncludeLine) for pair in line]


def _build_config(path: str, report: ConfReport) -> Config:
    directory = os.path.dirname(path)
    reader = ConfReader(directory, report)
    lines = _group_by_table(reader.read(path), report)
    if not lines and report.errors():
        return Config()

    values = read_settings(lines[SETTINGS], path, report)
    power_actions = power.build_power_actions(lines[power.POWER_ACTION], values, report)
    for line in lines[_FRONT_END]:
        _FRONT_END.read_pairs(line[:1], report)

    nodes, node_types = _build_nodes(lines, values, reader, report)
    max_node_count = max(len(nodes), values.value("MaxNodeCount", 0))
    values["MaxNodeCount"] = ParsedValue(max_node_count, str(max_node_count))
    if not lines[NODE] and not max_node_count:
        report.warn(FilePosition(path), "there is no NodeName line, so no job can run")
    if not lines[PARTITION]:
        report.warn(FilePosition(path), "there is no PartitionName line, so no job can run")

    settings = build_settings(values, os.path.abspath(directory), [action.name for action in power_actions])
    topologies = topology.read_topologies(reader, nodes, settings.topology_plugin, report)
    resolver = NodeSetResolver(nodes, [node_type.name for node_type in node_types], lines[NODE_SET], report, topologies)
    if max_node_count == len(nodes):  # otherwise an unknown name may be that of a dynamic node
        with report.catching(values.position("SuspendExcNodes", FilePosition(path))):
            for names, _count in values.value("SuspendExcNodes", ()):
                resolver.resolve(names)

    cgroup_values = CGROUP.read_settings(reader.read_if_present("cgroup.conf"), report)
    config = Config(
        path=os.path.realpath(path),
        settings=settings,
        nodes=tuple(nodes.values()),
        partitions=build_partitions(lines[PARTITION], resolver, values, report),
        cgroup=CgroupConf(**CGROUP.record_fields(cgroup_values)),
        topologies=topologies,
        shown=format_settings(values),
        cgroup_shown=tuple(CGROUP.format(cgroup_values)),
        gres_types=values.value("GresTypes", ()),
        node_types=node_types,
        node_sets=tuple(resolver.node_sets.values()),
        power_actions=power_actions,
        accepted_losses=values.value("AcceptLoss", ()),
        oci=read_oci_conf(reader, report),
    )
    check_metrics(settings, values, report)
    topology.check_topologies(config, report)
    _classify_combinations(config, values, report)
    classify_other_files(directory, settings, report)
    return config


def _group_by_table(lines: list[ConfLine], report: ConfReport) -> _LinesByTable:
    """Sort the lines of slurm.conf by the key that opens them."""
    grouped: _LinesByTable = defaultdict(list)
    for line in lines:
        first = line[0]
        table = next((table for table in LINE_TABLES if table.matches_line(line)), SETTINGS)
        if table is SETTINGS and first.key and first.key not in SETTINGS:
            report.error(first.position, _explain_bad_opening_key(first.key))
        else:
            grouped[table].append(line)
    return grouped


def _explain_bad_opening_key(key: str) -> str:
    if openings := [table.opening_key for table in LINE_TABLES if key in table]:
        return f"{key} belongs on a line that starts with {' or '.join(openings)}; is a \\ missing from the line above?"
    if key in CGROUP:
        return f"{key} belongs in cgroup.conf"
    valid = [table.opening_key for table in LINE_TABLES] + [known.name for known in SETTINGS.keys if not known.retired]
    return f"unknown key {key}{did_you_mean(key, valid)}"


class _NodesAndTypes(NamedTuple):
    nodes: dict[str, NodeConf]  # in the cluster's order, with those of the types
    node_types: tuple[NodeType, ...]


def _build_nodes(lines: _LinesByTable, values: ParsedValues, reader: ConfReader, report: ConfReport) -> _NodesAndTypes:
    """`values` are the global settings. This adds to their GresTypes what the nodes have and it leaves out."""
    gres_conf = GresConf(reader.read_if_present("gres.conf"), report)
    builder = NodeBuilder(gres_conf, values.value("SlurmdPort", Settings().node_port), report)
    nodes = builder.read_lines(lines[NODE])
    apply_down_nodes(nodes, lines[DOWN_NODES], report)
    node_types = build_node_types(lines[NODE_TYPE], nodes, builder, os.path.abspath(reader.directory), report)
    nodes = {name: nodes[name] for name in sorted(nodes, key=hostlist.sort_key)}

    helpers_path = os.path.join(reader.directory, "helpers.conf")
    if any(plugin.endswith("helpers") for plugin in values.value("NodeFeaturesPlugins", ())):
        power.mark_changeable_features(nodes, reader.read_if_present("helpers.conf"), report)
    elif os.path.lexists(helpers_path):
        unread = harmless("Slurm reads it only for NodeFeaturesPlugins")
        report.classify(FilePosition(helpers_path), "helpers.conf", unread)

    gres_conf.warn_of_unused_lines(nodes, builder.gres_positions)
    _complete_gres_types(values, builder.gres_positions, report)
    return _NodesAndTypes(nodes, node_types)


def _complete_gres_types(values: ParsedValues, gres_positions: dict[str, FilePosition], report: ConfReport) -> None:
    declared = values.value("GresTypes", ())
    missing = sorted(gres_positions.keys() - set(declared))
    for name in missing[:_MAX_GRES_WARNINGS]:
        hint = did_you_mean(name, declared)
        report.warn(gres_positions[name], f"{name} is not in GresTypes, and is added to it{hint}")
    if missing:
        gres_types = (*declared, *missing)
        values["GresTypes"] = ParsedValue(gres_types, ",".join(gres_types))


def _classify_combinations(config: Config, values: ParsedValues, report: ConfReport) -> None:
    """Find the settings that are harmless alone, but a loss in combination with others."""
    settings = config.settings

    oversubscribed = [partition.name for partition in config.partitions if _runs_jobs_together(partition)]
    if "gang" in settings.preempt_mode and oversubscribed:
        partitions = hostlist.compress(oversubscribed)
        not_sliced = loss(f"jobs that share a CPU in {partitions} run at once, and are not time-sliced")
        report.classify(values["PreemptMode"].position, "PreemptMode", not_sliced, "GANG")

    if "overmemorykill" in settings.gather_parameters:
        counts_more = loss("OverMemoryKill counts the PSS of each process, so it may end jobs that Slurm would spare")
        for name in MEMORY_MEASURES:
            if name.lower() in settings.gather_parameters:
                report.classify(values["JobAcctGatherParams"].position, "JobAcctGatherParams", counts_more, name)

    cgroup = config.cgroup
    needs_cgroups = cgroup.constrain_cores or cgroup.constrain_ram_space or cgroup.constrain_swap_space
    if cgroup.plugin == "disabled" and needs_cgroups:
        position = FilePosition(os.path.join(os.path.dirname(config.path), "cgroup.conf"))
        report.classify(position, "CgroupPlugin", loss("neither cores nor memory are constrained"), "disabled")

    if settings.metrics_type and not is_off(values.value("TLSType", "")):
        report.classify(values["TLSType"].position, "TLSType", loss("the metrics are served in plain HTTP"))


def _runs_jobs_together(partition: PartitionConf) -> bool:
    """OverSubscribe=FORCE:1 only lets a job preempt another by suspending it."""
    _, _, jobs_per_cpu = partition.oversubscribe.partition(":")
    return jobs_per_cpu not in ("", "1")
