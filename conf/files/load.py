"""From slurm.conf and the files beside it to a `Config`."""

import os
from collections import defaultdict
from typing import NamedTuple

from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.devices import GresConf
from batchyard.conf.files.keys import Key, Pair, Setting, Table, Values, retired
from batchyard.conf.files.metrics_keys import check_metrics
from batchyard.conf.files.nodes import DOWN_NODES, NODE, NodeBuilder, mark_down
from batchyard.conf.files.partition_lines import NODE_SET, NodeSets, build_partitions
from batchyard.conf.files.partitions import PARTITION
from batchyard.conf.files.problems import ConfError, Place, Problem, Report, did_you_mean
from batchyard.conf.files.reader import Reader
from batchyard.conf.files.setting_keys import SETTINGS
from batchyard.conf.files.settings import build_settings, complete, show_settings
from batchyard.conf.files.topology import build_topology, check_tree
from batchyard.conf.records import CgroupConf, Config, Settings

_POWER_ACTION = Table("slurm.conf", "PowerAction", Key("PowerAction"), Key("Location"), Key("Program"))
_FRONT_END = Table("slurm.conf", "FrontendName", *retired("FrontendName"))

_MOST_WARNINGS = 10
RECORDS = (NODE, DOWN_NODES, NODE_SET, PARTITION, _POWER_ACTION, _FRONT_END)


class Loaded(NamedTuple):
    config: Config
    warnings: list[Problem]
    inert: list[Problem]  # keys that are set, but have no effect here


def load(path: str) -> Loaded:
    """Reads nothing but the conf files. Raises ConfError with all that is wrong in them."""
    report = Report()
    config = _build(path, report)
    if report.of("error"):
        raise ConfError(report.of("error", "warning"))
    return Loaded(config, report.of("warning"), report.of("inert"))


def _build(path: str, report: Report) -> Config:
    folder = os.path.dirname(path)
    reader = Reader(folder, report)
    lines = _by_table(reader.required(path), report)
    if not lines and report.of("error"):
        return Config()

    values = SETTINGS.read_settings(lines[SETTINGS], report)
    complete(values, path, report)
    for line in lines[_POWER_ACTION]:
        _POWER_ACTION.read_line(line, report)
    for line in lines[_FRONT_END]:
        _FRONT_END.read(line[:1], report)

    gres = GresConf(reader.optional("gres.conf"), report)
    builder = NodeBuilder(gres, values.value("SlurmdPort", Settings().node_port), report)
    nodes = builder.build(lines[NODE])
    mark_down(nodes, lines[DOWN_NODES], report)
    gres.warn_of_unused(nodes, builder.gres_places)
    _declare_gres(values, builder.gres_places, report)
    values.setdefault("MaxNodeCount", Setting(len(nodes), str(len(nodes))))
    for table in (NODE, PARTITION):
        if not lines[table]:
            report.warn(Place(path), f"there is no {table.record} line, so no job can run")

    cgroup = CGROUP.read_settings(reader.optional("cgroup.conf"), report)
    config = Config(
        path=os.path.realpath(path),
        settings=build_settings(values, os.path.abspath(folder)),
        nodes=tuple(nodes.values()),
        partitions=build_partitions(lines[PARTITION], NodeSets(nodes, lines[NODE_SET], report), values, report),
        cgroup=CgroupConf(**CGROUP.fields(cgroup)),
        topology=build_topology(reader.optional("topology.conf"), nodes, report),
        shown=show_settings(values),
        cgroup_shown=tuple(CGROUP.show(cgroup)),
        gres_types=values.value("GresTypes", ()),
    )
    check_metrics(config.settings, values, report)
    check_tree(config, report)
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
