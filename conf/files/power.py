"""Power saving: its keys and PowerAction lines in slurm.conf, and the features of helpers.conf."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.conf.files.key_table import ConfLine, Key, KeyTable, ParsedValues, parameter_list
from batchyard.conf.files.parameters import NO_REBOOTS, NODE_FEATURES, RECONFIG
from batchyard.conf.files.problems import ConfReport
from batchyard.conf.files.support import harmless, loss
from batchyard.conf.files.value_types import (
    HOSTS,
    LIST,
    NAME,
    ValueType,
    choice,
    choice_list,
    number_or_max,
    timeout,
)
from batchyard.conf.records import NodeConf, PowerAction
from batchyard.conf.values import hostlist

_EXCLUSION = re.compile(r"(?P<nodes>(?:[^:\[]|\[[^\]]*\])+)(?::(?P<count>\d{1,9})(?:,|$)|$)")
_EXCLUDABLE_STATES = choice_list(
    *("CLOUD", "DOWN", "DRAIN", "DYNAMIC_FUTURE", "DYNAMIC_NORM", "FAIL", "INVALID_REG", "MAINTENANCE"),
    *("NOT_RESPONDING", "PLANNED", "RESERVED"),
)
_STATE_SUPPORT = {
    "PLANNED": loss("a node on which backfill has planned a job is powered down"),
}


def _parse_excluded_nodes(text: str) -> tuple[tuple[tuple[str, ...], int | None], ...]:
    """`a[1-4]:2,b1`: each list of nodes, with how many of them stay up; None is all."""
    exclusions = []
    while text:
        match = _EXCLUSION.match(text)
        if not match:
            raise ValueError(f"{text!r} is not NODES or NODES:COUNT")
        count = int(match["count"]) if match["count"] else None
        exclusions.append((tuple(hostlist.expand(match["nodes"])), count))
        text = text[match.end() :]
    return tuple(exclusions)


EXCLUSION_KEYS = (
    Key("SuspendExcNodes", ValueType(_parse_excluded_nodes), "", "suspend_exc_nodes"),
    Key("SuspendExcParts", LIST, "", "suspend_exc_parts"),
    Key("SuspendExcStates", _EXCLUDABLE_STATES, "", "suspend_exc_states", values=_STATE_SUPPORT, is_list=True),
)
POWER_KEYS = [
    *EXCLUSION_KEYS,
    Key("MaxElasticNodes", number_or_max(), "", "max_elastic_nodes", note="ours: of all NodeType lines together"),
    Key("MaxNodeCount", number_or_max(), "", "max_node_count"),
    parameter_list("NodeFeaturesPlugins", NODE_FEATURES, "feature_plugins"),
    parameter_list("ReconfigFlags", RECONFIG, "reconfig_flags"),
    Key("ResumeFailProgram", field="resume_fail_program"),
    Key("ResumeProgram", field="resume_program"),
    Key("ResumeRate", number_or_max(unit=" nodes/min"), "300", "resume_rate"),
    Key("ResumeTimeout", timeout(" sec"), "60", "resume_timeout"),
    Key("SuspendProgram", field="suspend_program"),
    Key("SuspendRate", number_or_max(unit=" nodes/min"), "60", "suspend_rate"),
    Key("SuspendTime", timeout(" sec"), "INFINITE", "suspend_time"),
    Key("SuspendTimeout", timeout(" sec"), "30", "suspend_timeout"),
]

POWER_ACTION = KeyTable(
    "slurm.conf",
    "PowerAction",
    Key("PowerAction", NAME, field="name"),
    Key("Location", choice("slurmctld", "slurmd"), "slurmctld", "on_node"),
    Key("Program", field="argv"),
)

HELPERS = KeyTable(
    "helpers.conf",
    "",
    Key("Feature", LIST, field="changeable"),
    Key("NodeName", HOSTS, field="nodes"),
    Key("Helper", support=harmless("ResumeProgram is told a cloud node's features; for other nodes it is a loss")),
    *(Key(name, support=harmless(NO_REBOOTS)) for name in ("BootTime", "ExecTime", "Flags")),
    Key("AllowUserBoot", support=loss("any user may choose a node's features")),
    Key("MutuallyExclusive", support=loss("a job may ask for features that exclude each other")),
)


def build_power_actions(
    lines: Iterable[ConfLine], settings: ParsedValues, report: ConfReport
) -> tuple[PowerAction, ...]:
    actions: dict[str, PowerAction] = {}
    for line in lines:
        values = POWER_ACTION.read_line(line, report)
        name = values.value("PowerAction")
        if not name:
            continue
        argv = tuple(values.value("Program", "").split())
        if not argv:
            report.error(line[0].position, f"PowerAction {name} needs a Program")
        elif name in actions:
            report.error(line[0].position, f"PowerAction {name} is already defined")
        else:
            actions[name] = PowerAction(name, argv, on_node=values.value("Location") == "slurmd")
    for key in ("ResumeProgram", "ResumeFailProgram"):
        action = actions.get(settings.value(key))
        if action and action.on_node:
            report.error(settings[key].position, f"{key} cannot have Location=slurmd: the node is down by then")
    return tuple(actions.values())


def mark_changeable_features(nodes: dict[str, NodeConf], lines: Iterable[ConfLine], report: ConfReport) -> None:
    """Read helpers.conf. A feature that it names for any node is changeable on every cloud node that has it."""
    changeable: set[str] = set()
    fixed_nodes = [node for node in nodes.values() if node.state != "CLOUD"]
    features_of_fixed_nodes = {feature for node in fixed_nodes for feature in node.hardware.features}
    has_cloud_nodes = len(fixed_nodes) < len(nodes)
    for line in lines:
        values = HELPERS.read_line(line, report)
        features = values.value("Feature", ())
        changeable.update(features)
        if "Helper" in values and (features_of_fixed_nodes.intersection(features) or not has_cloud_nodes):
            never_run = loss("it never runs, so a job may get a node on which its feature is not active")
            report.classify(values["Helper"].position, "Helper", never_run)
    for name, node in nodes.items():
        own_changeable = changeable.intersection(node.hardware.features)
        if own_changeable and node.state == "CLOUD" and not node.type:
            nodes[name] = replace(node, changeable=tuple(sorted(own_changeable)))
