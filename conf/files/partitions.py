"""Partitions and node sets: their lines in slurm.conf, and the changes that `scontrol update` makes to a partition.

The core imports this module, so it reads no file.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from msgspec.structs import replace

from batchyard.conf.files.key_table import ConfLine, Key, KeyTable, KeyValuePair, ParsedValue, ParsedValues
from batchyard.conf.files.nodes import check_nodes_exist
from batchyard.conf.files.policy_keys import CPUS_PER_GPU, PREEMPT_MODE, PREEMPT_MODE_SUPPORT, TRES_WEIGHTS
from batchyard.conf.files.problems import ConfReport, FilePosition, did_you_mean
from batchyard.conf.files.value_types import (
    GPU_FRACTION,
    HOSTS,
    MAX_16,
    NAME,
    NULL,
    NUMBER_OR_UNLIMITED,
    ValueType,
    boolean,
    choice,
    duration,
    memory_limit,
    number,
    parse_integer,
    split_list,
    timeout,
)
from batchyard.conf.records import ANY_FEATURE, NodeConf, NodeSetConf, PartitionConf, TopologyConf
from batchyard.conf.values import hostlist
from batchyard.conf.values.binding import parse_cpu_bind_default
from batchyard.conf.values.topology import expand_hostlist_functions

_DEFAULT_JOBS_PER_CPU = 4  # for OverSubscribe=YES or FORCE without a count


def _parse_oversubscribe(text: str) -> str:
    mode_text, colon, count_text = text.partition(":")
    mode: str = choice("NO", "YES", "FORCE", "EXCLUSIVE").parse(mode_text)
    if mode not in ("YES", "FORCE"):
        return mode
    jobs_per_cpu = parse_integer(count_text, 1, MAX_16) if colon else _DEFAULT_JOBS_PER_CPU
    return f"{mode}:{jobs_per_cpu}"


def _parse_over_time_limit(text: str) -> float | None:
    """From minutes to seconds. None leaves it to the cluster's setting."""
    if text.upper() == "NONE":
        return None
    if NUMBER_OR_UNLIMITED.parse(text) is None:
        return inf
    return 60 * parse_integer(text, high=MAX_16)


def _format_over_time_limit(seconds: float | None) -> str:
    if seconds is None:
        return "NONE"
    return "UNLIMITED" if seconds == inf else str(int(seconds) // 60)


def _parse_select_parameters(text: str) -> str:
    name: str = choice("NONE", "CR_Core", "CR_Core_Memory", "CR_Socket", "CR_Socket_Memory").parse(text)
    return "" if name == "NONE" else name.lower()


def _name_list(unset: str) -> ValueType:
    """A list of groups, accounts or QOS. `unset` is how the empty list is written and shown."""
    return ValueType(
        lambda text: () if text.upper() == unset.upper() else split_list(text),
        lambda names: ",".join(names) or unset,
    )


_ALLOC_NODES = ValueType(
    lambda text: () if text.upper() == "ALL" else HOSTS.parse(text), lambda names: hostlist.compress(names) or "ALL"
)
_OPTIONAL_NAME = ValueType(lambda text: NAME.parse(text) if text else "", lambda name: name or NULL)
_BOOLEAN = boolean("YES", "NO")
_EXCLUSIVE = choice("NO", "NODE", "USER", "TOPO", synonyms={"none": "NO"})
_NODES = HOSTS._replace(format=lambda names: hostlist.compress(names) or NULL)
_PREEMPT_MODE = PREEMPT_MODE._replace(format=lambda modes: ",".join(modes or ()).upper() or "OFF")
_PRIORITY = number(0, MAX_16)
_QOS = ValueType(lambda text: "" if text == "N/A" else text.lower(), lambda name: name or "N/A")
_SELECT_PARAMETERS = ValueType(_parse_select_parameters, lambda name: name.upper() or "NONE")
_STATE = choice("UP", "DOWN", "DRAIN", "INACTIVE")

# In the order in which scontrol shows them.
PARTITION = KeyTable(
    "slurm.conf",
    "PartitionName",
    Key("PartitionName", NAME, field="name"),
    Key("AllowGroups", _name_list("ALL"), field="allow_groups"),
    Key("AllowAccounts", _name_list("ALL"), field="allow_accounts"),
    Key("DenyAccounts", _name_list(NULL), field="deny_accounts"),
    Key("AllowQos", _name_list("ALL"), field="allow_qos"),
    Key("DenyQos", _name_list(NULL), field="deny_qos"),
    Key("AllocNodes", _ALLOC_NODES, field="alloc_nodes"),
    Key("Alternate", _OPTIONAL_NAME, field="alternate"),
    Key("Default", _BOOLEAN, field="default"),
    Key("CpuBind", ValueType(parse_cpu_bind_default), field="cpu_bind"),
    Key("QoS", _QOS, field="qos"),
    Key("DefaultTime", duration("NONE"), field="default_time"),
    Key("DisableRootJobs", _BOOLEAN, field="disable_root_jobs"),
    Key("Exclusive", _EXCLUSIVE, field="exclusive"),
    Key("GraceTime", number(), field="grace_time"),
    Key("Hidden", _BOOLEAN, field="hidden"),
    Key("MaxNodes", NUMBER_OR_UNLIMITED, field="max_nodes"),
    Key("MaxTime", duration("UNLIMITED"), field="max_time"),
    Key("MinNodes", number(), field="min_nodes"),
    Key("LLN", _BOOLEAN, field="least_loaded"),
    Key("MaxCPUsPerNode", NUMBER_OR_UNLIMITED, field="max_cpus_per_node"),
    Key("MaxCPUsPerSocket", NUMBER_OR_UNLIMITED, field="max_cpus_per_socket"),
    Key("Nodes", _NODES, field="nodes"),
    Key("PriorityJobFactor", _PRIORITY, field="job_factor"),
    Key("PriorityTier", _PRIORITY, field="priority_tier"),
    Key("RootOnly", _BOOLEAN, field="root_only"),
    Key("ReqResv", _BOOLEAN, field="requires_reservation"),
    Key("OverSubscribe", ValueType(_parse_oversubscribe, str), field="oversubscribe", aliases=("Shared",)),
    Key("OverTimeLimit", ValueType(_parse_over_time_limit, _format_over_time_limit), field="over_time_limit"),
    Key("PreemptMode", _PREEMPT_MODE, "OFF", "preempt_mode", values=PREEMPT_MODE_SUPPORT, is_list=True),
    Key("Topology", _OPTIONAL_NAME, field="topology"),
    Key("State", _STATE, field="state"),
    Key("SelectTypeParameters", _SELECT_PARAMETERS, field="select_parameters"),
    Key("JobDefaults", field="default_cpus_per_gpu"),
    Key("DefMemPerCPU", memory_limit(NULL), field="default_mem_per_cpu", excludes="DefMemPerNode"),
    Key("DefMemPerNode", memory_limit("UNLIMITED"), field="default_mem_per_node", excludes="DefMemPerCPU"),
    Key("MaxMemPerCPU", memory_limit(NULL), field="max_mem_per_cpu", excludes="MaxMemPerNode"),
    Key("MaxMemPerNode", memory_limit("UNLIMITED"), field="max_mem_per_node", excludes="MaxMemPerCPU"),
    Key("TRESBillingWeights", TRES_WEIGHTS, field="billing_weights"),
    Key("PowerDownOnIdle", boolean("YES", NULL), field="power_down_on_idle"),
    Key("ResumeTimeout", timeout(), field="resume_timeout"),
    Key("SuspendTime", timeout(), field="suspend_time"),
    Key("SuspendTimeout", timeout(), field="suspend_timeout"),
    Key("MinGpuShare", GPU_FRACTION, field="min_gpu_share", note="ours: it replaces the cluster's"),
    Key("DefCpuPerGPU", CPUS_PER_GPU, field="default_cpus_per_gpu"),
    Key("DefMemPerGPU", memory_limit(NULL), field="default_mem_per_gpu"),
    Key("ExclusiveTopo", _BOOLEAN, field="exclusive", note="the old way to write Exclusive=TOPO"),
    Key("ExclusiveUser", _BOOLEAN, field="exclusive", note="the old way to write Exclusive=USER"),
    Key("Priority", _PRIORITY, field="priority_tier", note="the old way to set PriorityTier and PriorityJobFactor"),
)

NODE_SET = KeyTable(
    "slurm.conf",
    "NodeSet",
    Key("NodeSet", NAME, field="name"),
    Key("Feature", field="nodes"),
    Key("Nodes", HOSTS, field="nodes"),
)

_KEYS_INHERITED_FROM_CLUSTER = ("DisableRootJobs", "PreemptMode")
_JOB_DEFAULT_KEYS = ("DefCpuPerGPU", "DefMemPerGPU")  # which JobDefaults also sets, and under which they are shown
_KEYS_NEVER_SHOWN = ("PartitionName", "ExclusiveTopo", "ExclusiveUser", "Priority", *_JOB_DEFAULT_KEYS)
_KEYS_SHOWN_WHEN_UNSET = ("Nodes", "JobDefaults")
_NODES_BY_FEATURE = re.compile(r"feature\{(?P<feature>.+)\}", re.I)


# Reading slurm.conf


class NodeSetResolver:
    """Resolves what a list of nodes may hold: names, node sets, node types, ALL, `feature{name}` and `block{name}`."""

    def __init__(
        self,
        nodes: Mapping[str, NodeConf],
        type_names: Iterable[str],
        lines: Iterable[ConfLine],
        report: ConfReport,
        topologies: Sequence[TopologyConf] = (TopologyConf(),),
    ) -> None:
        self.node_sets: dict[str, NodeSetConf] = {}  # those of the NodeSet lines, and one for each node type
        self._nodes = nodes
        self._topologies = topologies
        for type_name in type_names:
            members = tuple(node.name for node in nodes.values() if node.type == type_name)
            self.node_sets[type_name] = NodeSetConf(type_name, members)
        for line in lines:
            values = NODE_SET.read_line(line, report)
            if name := values.value("NodeSet"):
                with report.catching(line[0].position):
                    self._define_node_set(name, values)

    def resolve(self, words: Sequence[str], name: str = "") -> NodeSetConf:
        """The nodes are in the cluster's order."""
        members: set[str] = set()
        dynamic_features: list[str] = []
        unknown = []
        for word in expand_hostlist_functions(self._topologies, words):
            if word in self._nodes:
                members.add(word)
            elif word in self.node_sets:
                members.update(self.node_sets[word].nodes)
                dynamic_features += self.node_sets[word].dynamic_features
            elif word.upper() == "ALL":
                members.update(self._nodes)
                dynamic_features.append(ANY_FEATURE)
            elif match := _NODES_BY_FEATURE.fullmatch(word):
                feature = match["feature"]
                members.update(node.name for node in self._nodes.values() if feature in node.hardware.features)
                dynamic_features.append(feature)
            else:
                unknown.append(word)
        if unknown:
            check_nodes_exist(unknown, {*self._nodes, *self.node_sets})
        in_order = tuple(node for node in self._nodes if node in members)
        return NodeSetConf(name, in_order, tuple(dict.fromkeys(dynamic_features)))

    def _define_node_set(self, name: str, values: ParsedValues) -> None:
        if name in self.node_sets or name in self._nodes:
            raise ValueError(f"{name} is already the name of a node, node set or node type")
        self.node_sets[name] = NodeSetConf(name)  # so that an error here is not reported again for each partition
        words = list(values.value("Nodes", ()))
        if feature := values.value("Feature"):
            words.append(f"feature{{{feature}}}")
        self.node_sets[name] = self.resolve(words, name)


def build_partitions(
    lines: Iterable[ConfLine], resolver: NodeSetResolver, settings: ParsedValues, report: ConfReport
) -> tuple[PartitionConf, ...]:
    """Read the PartitionName lines. One for DEFAULT gives values to those after it."""
    partitions: dict[str, PartitionConf] = {}
    defined_at: dict[str, FilePosition] = {}
    defaults = ParsedValues({name: settings[name] for name in _KEYS_INHERITED_FROM_CLUSTER if name in settings})
    for line in lines:
        values = PARTITION.with_defaults(PARTITION.read_line(line, report), defaults)
        parsed_name = values.pop("PartitionName", None)
        if not parsed_name:
            continue
        name = parsed_name.value
        if name.upper() == "DEFAULT":
            defaults = values
        elif name in defined_at:
            first = defined_at[name]
            report.error(parsed_name.position, f"partition {name} is already defined at {first.path}:{first.line}")
        else:
            defined_at[name] = parsed_name.position
            with report.catching(values.position("Nodes", parsed_name.position)):
                members = resolver.resolve(values.value("Nodes", ()))
                values["Nodes"] = ParsedValue(members.nodes, "")
                partitions[name] = _with_values(PartitionConf(name, dynamic_features=members.dynamic_features), values)

    for name, partition in partitions.items():
        if partition.alternate and partition.alternate not in partitions:
            hint = did_you_mean(partition.alternate, partitions)
            report.warn(defined_at[name], f"Alternate: there is no partition {partition.alternate}{hint}")
    default_names = [name for name, partition in partitions.items() if partition.default]
    for name in default_names[:-1]:
        report.warn(defined_at[name], f"{name} is not the default partition: the later {default_names[-1]} is")
        partitions[name] = _with_values(partitions[name], ParsedValues(Default=ParsedValue(False, "NO")))
    return tuple(partitions.values())


# Changing a partition


def update_partition(
    partition: PartitionConf, texts: Mapping[str, str], all_nodes: Sequence[str], node_sets: Iterable[NodeSetConf] = ()
) -> PartitionConf:
    """Apply the `Key=Value` pairs of `scontrol update` or `create`. `Nodes+` and `Nodes-` stand for += and -=."""
    node_changes = {key: text for key, text in texts.items() if re.fullmatch(r"nodes[+-]?", key, re.I)}
    report = ConfReport()
    pairs = [KeyValuePair(key, text) for key, text in texts.items() if key not in node_changes]
    values = PARTITION.read_pairs(pairs, report)
    report.raise_on_error_or_loss()
    values.pop("PartitionName", None)
    if node_changes:
        known = {node_set.name: node_set for node_set in node_sets}
        known |= {name: NodeSetConf(name, (name,)) for name in all_nodes}
        known.setdefault("ALL", NodeSetConf("ALL", tuple(all_nodes), (ANY_FEATURE,)))
        members = NodeSetConf("", partition.nodes, partition.dynamic_features)
        for key, text in node_changes.items():
            members = _change_members(members, key[len("nodes") :], text, known)
        member_names = set(members.nodes)
        values["Nodes"] = ParsedValue(tuple(name for name in all_nodes if name in member_names), "")
        partition = replace(partition, dynamic_features=members.dynamic_features)
    return _with_values(partition, values)


def with_nodes(partition: PartitionConf, nodes: tuple[str, ...]) -> PartitionConf:
    """The partition with exactly these nodes."""
    return _with_values(partition, ParsedValues(Nodes=ParsedValue(nodes, "")))


def _change_members(members: NodeSetConf, operator: str, text: str, known: Mapping[str, NodeSetConf]) -> NodeSetConf:
    """Apply `Nodes=a`, `Nodes+=a`, `Nodes-=a` or `Nodes=+a,-b`. `known` has what each valid name stands for."""
    names = hostlist.expand(text)
    signed_names = [name for name in names if name.startswith(("+", "-"))]
    if signed_names and (operator or signed_names != names):
        raise ValueError("in Nodes, either every name or none starts with + or -")
    if signed_names:
        added = [name.lstrip("+-") for name in names if name.startswith("+")]
        removed = [name.lstrip("+-") for name in names if name.startswith("-")]
    else:
        added = [] if operator == "-" else names
        removed = names if operator == "-" else []
        if not operator:
            members = NodeSetConf("")

    nodes = set(members.nodes)
    dynamic_features = members.dynamic_features
    for node_set in _look_up_node_sets(added, known):
        nodes.update(node_set.nodes)
        dynamic_features += node_set.dynamic_features
    for node_set in _look_up_node_sets(removed, known):
        nodes.difference_update(node_set.nodes)
        dynamic_features = ()  # or a dynamic node that is taken out would be back at once
    return NodeSetConf("", tuple(nodes), dynamic_features)


def _look_up_node_sets(names: list[str], known: Mapping[str, NodeSetConf]) -> list[NodeSetConf]:
    if len(names) == 1 and names[0].upper() == "ALL":
        return [known["ALL"]]
    check_nodes_exist(names, known)
    return [known[name] for name in names]


def _with_values(partition: PartitionConf, values: ParsedValues) -> PartitionConf:
    """The partition with these values, and with `shown` to match."""
    values = _expand_shorthand_keys(values, partition)
    texts = dict(partition.shown) | {name: PARTITION[name].format(parsed) for name, parsed in values.items()}
    fields = PARTITION.record_fields(values)
    for name in values:
        if excluded := PARTITION[name].excludes:
            texts.pop(excluded, None)
            fields[PARTITION[excluded].field] = None
    partition = replace(partition, **fields)
    return replace(partition, shown=_format_partition(partition, texts))


def _expand_shorthand_keys(given: ParsedValues, partition: PartitionConf) -> ParsedValues:
    """Turn the keys that stand for others into those others. An explicit key wins."""
    values = ParsedValues(given)
    implied: dict[str, str] = {}
    if priority := values.pop("Priority", None):
        implied["PriorityTier"] = priority.text
        implied["PriorityJobFactor"] = priority.text
    if job_defaults := values.pop("JobDefaults", None):
        implied |= _split_job_defaults(job_defaults.text)

    # OverSubscribe=EXCLUSIVE is held as Exclusive=NODE, so another OverSubscribe undoes that.
    if "OverSubscribe" in values and partition.exclusive == "NODE":
        implied["Exclusive"] = "NO"
    for old_key, exclusive in (("ExclusiveUser", "USER"), ("ExclusiveTopo", "TOPO")):  # the second overrides the first
        if parsed := values.pop(old_key, None):
            if parsed.value:
                implied["Exclusive"] = exclusive
            elif partition.exclusive == exclusive:
                implied.setdefault("Exclusive", "NO")
    if values.value("OverSubscribe") == "EXCLUSIVE":
        implied["Exclusive"] = "NODE"

    for name, text in implied.items():
        values.setdefault(name, ParsedValue(PARTITION[name].type.parse(text), text))
    if values.value("Exclusive") in ("NODE", "TOPO") or values.value("OverSubscribe") == "EXCLUSIVE":
        values["OverSubscribe"] = ParsedValue("NO", "NO")
    return values


def _split_job_defaults(text: str) -> dict[str, str]:
    """The list replaces both defaults, so one that it leaves out is unset."""
    defaults = dict.fromkeys(_JOB_DEFAULT_KEYS, "0")
    for item in split_list(text):
        name_text, _, value = item.partition("=")
        name = choice(*_JOB_DEFAULT_KEYS).parse(name_text)
        respell = PARTITION[name].type.respell
        respelt = respell(value) if respell else None
        defaults[name] = respelt or value
    return defaults


def _format_partition(partition: PartitionConf, texts: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """As `scontrol show partition` prints it. A key is shown from its field if it can be, and else from `texts`."""
    amounts = {name: getattr(partition, PARTITION[name].field) for name in _JOB_DEFAULT_KEYS}
    texts["JobDefaults"] = ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount) or NULL
    shown = {}
    for key in PARTITION.keys:
        if key.name in _KEYS_NEVER_SHOWN:
            continue
        if key.field and key.type.format:
            text = key.type.format(getattr(partition, key.field))
        else:
            text = texts.get(key.name, NULL)
        if text == NULL:
            text = key.format()  # its default
        if text != NULL or key.name in _KEYS_SHOWN_WHEN_UNSET:
            shown[key.name] = text
    for per_cpu_key in ("DefMemPerCPU", "MaxMemPerCPU"):
        if per_cpu_key in shown:  # it stands in place of the key per node, which is otherwise shown as UNLIMITED
            del shown[PARTITION[per_cpu_key].excludes]
    for allow_key, deny_key in (("AllowAccounts", "DenyAccounts"), ("AllowQos", "DenyQos")):
        if deny_key in shown:  # only the list that is enforced is shown
            del shown[allow_key if shown[allow_key] == "ALL" else deny_key]
    return tuple(shown.items())
