"""Power saving: its keys and PowerAction lines in slurm.conf, and the features of helpers.conf."""

import re
from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from batchyard.conf.files.global_keys.parameters import NO_REBOOTS, NODE_FEATURES, RECONFIG
from batchyard.conf.files.keys import Key, Pair, Table, Values, parameters
from batchyard.conf.files.problems import Report
from batchyard.conf.files.support import harmless, loss
from batchyard.conf.files.values import HOSTS, LIST, NAME, SECONDS, Kind, ceiling, choice, choices, split
from batchyard.conf.records import NodeConf, PowerAction
from batchyard.conf.values import hostlist

_EXCLUSION = re.compile(r"((?:[^:\[]|\[[^\]]*\])+)(?::(\d{1,9})(?:,|$)|$)")
_EXCLUDABLE = choices(
    *("CLOUD", "DOWN", "DRAIN", "DYNAMIC_FUTURE", "DYNAMIC_NORM", "FAIL", "INVALID_REG", "MAINTENANCE"),
    *("NOT_RESPONDING", "PLANNED", "RESERVED"),
)
_MISSING_STATES = {
    "INVALID_REG": loss("such a node is only drained here, so it is powered down unless DRAIN is listed"),
    "PLANNED": loss("a node on which backfill has planned a job is powered down"),
}


def _patience(text: str) -> float:
    seconds = SECONDS.parse(text)
    return inf if seconds is None else float(seconds)


def parse_exclusions(text: str) -> tuple[tuple[tuple[str, ...], int | None], ...]:
    """`a[1-4]:2,b1`: each list of nodes, with how many of them stay up; None is all."""
    found = []
    while text:
        if not (match := _EXCLUSION.match(text)):
            raise ValueError(f"{text!r} is not NODES or NODES:COUNT")
        found.append((tuple(hostlist.expand(match[1])), int(match[2]) if match[2] else None))
        text = text[match.end() :]
    return tuple(found)


def patience(unit: str = "") -> Kind:
    """Seconds, with inf for INFINITE."""
    return Kind(
        _patience, lambda time: "(null)" if time is None else "INFINITE" if time == inf else f"{time:.0f}{unit}"
    )


PROGRAM_KEYS = ("ResumeProgram", "ResumeFailProgram", "SuspendProgram")
EXCLUSION_KEYS = (
    Key("SuspendExcNodes", Kind(parse_exclusions), "", "suspend_exc_nodes"),
    Key("SuspendExcParts", LIST, "", "suspend_exc_parts"),
    Key("SuspendExcStates", _EXCLUDABLE, "", "suspend_exc_states", values=_MISSING_STATES, is_list=True),
)
POWER_KEYS = [
    *EXCLUSION_KEYS,
    Key("MaxElasticNodes", ceiling(), "", "max_elastic_nodes", note="ours: of all NodeType lines together"),
    Key("MaxNodeCount", ceiling(), "", "max_node_count"),
    parameters("NodeFeaturesPlugins", NODE_FEATURES, "feature_plugins"),
    parameters("ReconfigFlags", RECONFIG, "reconfig_flags"),
    Key("ResumeFailProgram", field="resume_fail_program"),
    Key("ResumeProgram", field="resume_program"),
    Key("ResumeRate", ceiling(unit=" nodes/min"), "300", "resume_rate"),
    Key("ResumeTimeout", patience(" sec"), "60", "resume_timeout"),
    Key("SuspendProgram", field="suspend_program"),
    Key("SuspendRate", ceiling(unit=" nodes/min"), "60", "suspend_rate"),
    Key("SuspendTime", patience(" sec"), "INFINITE", "suspend_time"),
    Key("SuspendTimeout", patience(" sec"), "30", "suspend_timeout"),
]

POWER_ACTION = Table(
    "slurm.conf",
    "PowerAction",
    Key("PowerAction", NAME, field="name"),
    Key("Location", choice("slurmctld", "slurmd"), "slurmctld", "on_node"),
    Key("Program", field="words"),
)

HELPERS = Table(
    "helpers.conf",
    "",
    Key("Feature", Kind(split), field="changeable"),
    Key("NodeName", HOSTS, field="nodes"),
    Key("Helper", support=harmless("ResumeProgram is told a cloud node's features; for other nodes it is a loss")),
    *(Key(name, support=harmless(NO_REBOOTS)) for name in ("BootTime", "ExecTime", "Flags")),
    Key("AllowUserBoot", support=loss("any user may choose a node's features")),
    Key("MutuallyExclusive", support=loss("a job may ask for features that exclude each other")),
)


def build_actions(lines: Iterable[list[Pair]], settings: Values, report: Report) -> tuple[PowerAction, ...]:
    actions = {}
    for line in lines:
        values = POWER_ACTION.read_line(line, report)
        name, words = values.value("PowerAction"), tuple(values.value("Program", "").split())
        if name and (name in actions or not words):
            report.error(line[0].place, f"PowerAction {name} {'is already defined' if words else 'needs a Program'}")
        elif name:
            actions[name] = PowerAction(name, words, values.value("Location") == "slurmd")
    for key in PROGRAM_KEYS[:2]:
        if (action := actions.get(settings.value(key))) and action.on_node:
            report.error(settings[key].place, f"{key} cannot have Location=slurmd: the node is down by then")
    return tuple(actions.values())


def mark_changeable(nodes: dict[str, NodeConf], lines: Iterable[list[Pair]], report: Report) -> None:
    """A feature that helpers.conf names for any node is changeable on all."""
    changeable: set[str] = set()
    fixed = [node for node in nodes.values() if node.state != "CLOUD"]
    on_fixed_nodes = {feature for node in fixed for feature in node.hardware.features}
    has_cloud_nodes = len(fixed) < len(nodes)
    for line in lines:
        values = HELPERS.read_line(line, report)
        features = values.value("Feature", ())
        changeable.update(features)
        if "Helper" in values and (on_fixed_nodes.intersection(features) or not has_cloud_nodes):
            never_run = loss("it never runs, so a job may get a node on which its feature is not active")
            report.classify(values["Helper"].place, "Helper", never_run)
    for name, node in nodes.items():
        if node.state == "CLOUD" and not node.type and (own := changeable.intersection(node.hardware.features)):
            nodes[name] = replace(node, changeable=tuple(sorted(own)))
