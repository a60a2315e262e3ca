"""From slurm.conf and the files beside it to a `Config`."""

import os
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.files import syntax
from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.combinations import classify_combinations
from batchyard.conf.files.devices import GresConf
from batchyard.conf.files.global_keys.metrics_keys import check_metrics
from batchyard.conf.files.global_keys.setting_keys import SETTINGS
from batchyard.conf.files.global_keys.settings import build_settings, classify_backups, complete, show_settings
from batchyard.conf.files.keys import Pair, Setting, Table, Values, retired
from batchyard.conf.files.lines.node_types import NODE_TYPE, build_types
from batchyard.conf.files.lines.nodes import DOWN_NODES, NODE, NodeBuilder, define_nodes, mark_down
from batchyard.conf.files.lines.partition_lines import NODE_SET, NodeSets, build_partitions
from batchyard.conf.files.lines.partitions import PARTITION
from batchyard.conf.files.other_files import classify_other_files
from batchyard.conf.files.power import POWER_ACTION, build_actions, mark_changeable
from batchyard.conf.files.problems import ConfError, Finding, Place, Problem, Report, did_you_mean
from batchyard.conf.files.reader import Reader
from batchyard.conf.files.support import Label, harmless, loss
from batchyard.conf.files.topology import build_topology, check_tree
from batchyard.conf.records import CgroupConf, Config, NodeConf, Settings
from batchyard.conf.values import hostlist

_FRONT_END = Table(
    "slurm.conf", "FrontendName", *retired("FrontendName", loss("batch scripts run on the job's first node"))
)

_MOST_WARNINGS = 10
_PROCESSORS = {"CPUs", "Boards", "Sockets", "CoresPerSocket", "ThreadsPerCore"}
RECORDS = (NODE, NODE_TYPE, DOWN_NODES, NODE_SET, PARTITION, POWER_ACTION, _FRONT_END)


class Loaded(NamedTuple):
    config: Config
    warnings: list[Problem]
    findings: list[Finding]  # the class of every setting and file


def load(path: str) -> Loaded:
    """Reads nothing but the conf files. Raises ConfError with all that is wrong in them.

    A loss is no error here, so that commands can still reach and stop a cluster whose files have gained one.
    """
    report = Report()
    config = _build(path, report)
    findings = _accept_losses(report.findings(), config, report)
    if report.of("error"):
        raise ConfError(report.of("error", "warning"), findings)
    return Loaded(config, report.of("warning"), findings)


def load_strictly(path: str) -> Loaded:
    """For the daemons: a loss is an error, or once accepted a warning."""
    loaded = load(path)
    first: dict[str, Finding] = {}
    for found in loaded.findings:
        if found.support.label in (Label.LOSS, Label.ACCEPTED):
            first.setdefault(found.name, found)
    problems = list(map(_as_problem, first.values()))
    if any(problem.severity == "error" for problem in problems):
        raise ConfError([*loaded.warnings, *problems], loaded.findings)
    return loaded._replace(warnings=[*loaded.warnings, *problems])


def _as_problem(found: Finding) -> Problem:
    path, line = found.place
    message = f"{found.name} is not supported: {found.support.why}"
    if found.support.label is Label.ACCEPTED:
        return Problem(path, line, "warning", message)
    return Problem(path, line, "error", f"{message} (remove it, or add AcceptLoss={found.name} to slurm.conf)")


def _accept_losses(findings: list[Finding], config: Config, report: Report) -> list[Finding]:
    """A key or file in AcceptLoss stands for all its values."""
    accepted = {name.lower() for name in config.accepted_losses}
    unused = set(accepted)
    relabelled = []
    for found in findings:
        names = accepted.intersection((found.name.lower(), found.key.lower()))
        if names and found.support.label is Label.LOSS:
            unused -= names
            found = found._replace(support=found.support._replace(label=Label.ACCEPTED))
        relabelled.append(found)
    if needless := [name for name in config.accepted_losses if name.lower() in unused]:
        report.warn(Place(config.path), f"AcceptLoss names what is no loss here: {','.join(needless)}")
    return relabelled


def load_node(config: Config, name: str, found: str, stated: str) -> NodeConf:
    """A dynamic node: the node line that was found for its machine, under what is stated. Raises ValueError."""
    report = Report()
    gres = GresConf(Reader(os.path.dirname(config.path), report).optional("gres.conf"), report)
    lines = (
        [p for line in syntax.parse(text, "", report) if isinstance(line, list) for p in line]
        for text in (found, stated)
    )
    machine, own = lines
    named = {NODE[pair.key].name for pair in own if pair.key in NODE}
    if errors := [error.message for error in report.of("error")] + [
        f"{key} cannot be set" for key in named & {"NodeName", "Port"}
    ]:
        raise ValueError(errors[0])
    detects = "Gres" not in named and gres.leaves_gpus_open(name)
    replaced = {"NodeName", *named, *(_PROCESSORS if named & _PROCESSORS else ()), *["Gres"] * (not detects)}
    pairs = [Pair("NodeName", name), *(pair for pair in machine if NODE[pair.key].name not in replaced), *own]
    node = define_nodes(pairs, config.settings.node_port, gres)[0]
    return replace(node, autodetect="full") if detects and node.gres and node.autodetect == "off" else node


def _build(path: str, report: Report) -> Config:
    folder = os.path.dirname(path)
    reader = Reader(folder, report)
    lines = _by_table(reader.required(path), report)
    if not lines and report.of("error"):
        return Config()

    values = SETTINGS.read_settings(lines[SETTINGS], report)
    complete(values, path, report)
    classify_backups(lines[SETTINGS], report)
    actions = build_actions(lines[POWER_ACTION], values, report)
    for line in lines[_FRONT_END]:
        _FRONT_END.read(line[:1], report)

    gres = GresConf(reader.optional("gres.conf"), report)
    builder = NodeBuilder(gres, values.value("SlurmdPort", Settings().node_port), report)
    nodes = builder.build(lines[NODE])
    mark_down(nodes, lines[DOWN_NODES], report)
    types = build_types(lines[NODE_TYPE], nodes, builder, os.path.abspath(folder), report)
    nodes = {name: nodes[name] for name in sorted(nodes, key=hostlist.sort_key)}
    if any(plugin.endswith("helpers") for plugin in values.value("NodeFeaturesPlugins", ())):
        mark_changeable(nodes, reader.optional("helpers.conf"), report)
    elif os.path.lexists(helpers := os.path.join(folder, "helpers.conf")):
        report.classify(Place(helpers), "helpers.conf", harmless("Slurm reads it only for NodeFeaturesPlugins"))
    gres.warn_of_unused(nodes, builder.gres_places)
    _declare_gres(values, builder.gres_places, report)
    most = max(len(nodes), values.value("MaxNodeCount", 0))
    values["MaxNodeCount"] = Setting(most, str(most))
    for table in (NODE, PARTITION):
        if not (lines[table] or (table is NODE and most)):
            report.warn(Place(path), f"there is no {table.record} line, so no job can run")

    sets = NodeSets(nodes, [kind.name for kind in types], lines[NODE_SET], report)
    with report.catching(values["SuspendExcNodes"].place if "SuspendExcNodes" in values else Place(path)):
        for words, _ in values.value("SuspendExcNodes", ()) if most == len(nodes) else ():  # or they may come later
            sets.resolve(words)
    cgroup = CGROUP.read_settings(reader.optional("cgroup.conf"), report)
    settings = build_settings(values, os.path.abspath(folder), [action.name for action in actions])
    config = Config(
        path=os.path.realpath(path),
        settings=settings,
        nodes=tuple(nodes.values()),
        partitions=build_partitions(lines[PARTITION], sets, values, report),
        cgroup=CgroupConf(**CGROUP.fields(cgroup)),
        topology=build_topology(reader.optional("topology.conf"), nodes, settings.topology_plugin, report),
        shown=show_settings(values),
        cgroup_shown=tuple(CGROUP.show(cgroup)),
        gres_types=values.value("GresTypes", ()),
        node_types=types,
        node_sets=tuple(sets.sets.values()),
        power_actions=actions,
        accepted_losses=values.value("AcceptLoss", ()),
    )
    check_metrics(settings, values, report)
    check_tree(config, report)
    classify_combinations(config, values, report)
    classify_other_files(folder, settings, report)
    return config


def _by_table(lines: list[list[Pair]], report: Report) -> defaultdict[Table, list[list[Pair]]]:
    """Sorts the lines of slurm.conf by the key that opens them."""
    grouped = defaultdict(list)
    for line in lines:
        table = next((table for table in RECORDS if table.opens(line)), SETTINGS)
        if table is SETTINGS and line[0].key and line[0].key not in SETTINGS:
            report.error(line[0].place, _cannot_open(line[0].key))
        else:
            grouped[table].append(line)
    return grouped


def _cannot_open(key: str) -> str:
    if homes := [table.record for table in RECORDS if key in table]:
        return f"{key} belongs on a line that starts with {' or '.join(homes)}; is a \\ missing from the line above?"
    if key in CGROUP:
        return f"{key} belongs in cgroup.conf"
    openers = [*(table.record for table in RECORDS), *(key.name for key in SETTINGS.keys if not key.retired)]
    return f"unknown key {key}{did_you_mean(key, openers)}"


def _declare_gres(values: Values, places: dict[str, Place], report: Report) -> None:
    """Adds to GresTypes what the nodes have and it leaves out."""
    declared = values.value("GresTypes", ())
    missing = sorted(places.keys() - set(declared))
    for name in missing[:_MOST_WARNINGS]:
        report.warn(places[name], f"{name} is not in GresTypes, and is added to it{did_you_mean(name, declared)}")
    if missing:
        values["GresTypes"] = Setting((*declared, *missing), ",".join((*declared, *missing)))
