"""A partition's keys, for slurm.conf and `scontrol update` alike. Pure, since the scheduler imports it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf

from msgspec.structs import replace

from batchyard.conf.files.global_keys.ignored_keys import NO_DEFAULT_BINDING
from batchyard.conf.files.global_keys.policy_keys import PREEMPT_MODE, PREEMPT_MODE_CLASSES, WEIGHTS
from batchyard.conf.files.global_keys.setting_keys import CPUS_PER_GPU
from batchyard.conf.files.keys import Key, Pair, Setting, Table, Values
from batchyard.conf.files.power import patience
from batchyard.conf.files.problems import Report, did_you_mean
from batchyard.conf.files.support import loss
from batchyard.conf.files.values import (
    GPU_SHARE,
    HOSTS,
    MAX_16,
    NAME,
    NULL,
    NUMBER,
    Kind,
    allowance,
    boolean,
    choice,
    duration,
    integer,
    number,
    split,
)
from batchyard.conf.records import ANY_FEATURE, NodeSetConf, PartitionConf
from batchyard.conf.values import hostlist


def _oversubscribe(text: str) -> str:
    mode, colon, jobs = text.partition(":")
    mode = choice("NO", "YES", "FORCE", "EXCLUSIVE").parse(mode)
    return f"{mode}:{number(1, MAX_16).parse(jobs) if colon else 4}" if mode in ("YES", "FORCE") else mode


def _overrun(text: str) -> float | None:
    if text.upper() == "NONE":
        return None
    return inf if NUMBER.parse(text) is None else 60 * integer(text, high=MAX_16)


def _show_overrun(seconds: float | None) -> str:
    return "NONE" if seconds is None else "UNLIMITED" if seconds == inf else str(int(seconds) // 60)


def _members(everyone: str, fold: Callable[[str], str] = str) -> Kind:
    return Kind(
        lambda text: () if text.upper() == everyone.upper() else split(fold(text)),
        lambda names: ",".join(names) or everyone,
    )


_ALLOC_NODES = Kind(
    lambda text: () if text.upper() == "ALL" else HOSTS.parse(text), lambda names: hostlist.compress(names) or "ALL"
)
_CONSUMABLES = choice("NONE", "CR_Core", "CR_Core_Memory", "CR_Socket", "CR_Socket_Memory")
_CONSUMABLE = Kind(
    lambda text: _CONSUMABLES.parse(text).lower().replace("none", ""), lambda name: name.upper() or "NONE"
)
_BOOLEAN = boolean("YES", "NO")
_EXCLUSIVE = choice("NO", "NODE", "USER", "TOPO", synonyms={"none": "NO"})
_PREEMPT_MODE = PREEMPT_MODE._replace(show=lambda modes: ",".join(modes or ()).upper() or "OFF")
_PRIORITY = number(0, MAX_16)
_STATE = choice("UP", "DOWN", "DRAIN", "INACTIVE")
_NO_TOPOLOGY = loss("jobs share the switches or blocks that they expect to have alone")

# In the order in which scontrol shows them.
PARTITION = Table(
    "slurm.conf",
    "PartitionName",
    Key("PartitionName", NAME, field="name"),
    Key("AllowGroups", _members("ALL"), field="allow_groups"),
    Key("AllowAccounts", _members("ALL", str.lower), field="allow_accounts"),
    Key("DenyAccounts", _members(NULL, str.lower), field="deny_accounts"),
    Key("AllowQos", _members("ALL"), field="allow_qos"),
    Key("DenyQos", _members(NULL), field="deny_qos"),
    Key("AllocNodes", _ALLOC_NODES, field="alloc_nodes"),
    Key("Alternate", Kind(lambda text: text and NAME.parse(text), lambda name: name or NULL), field="alternate"),
    Key("Default", _BOOLEAN, field="default"),
    Key("CpuBind", support=NO_DEFAULT_BINDING),
    Key("QoS", Kind(lambda text: "" if text == "N/A" else text.lower(), lambda name: name or "N/A"), field="qos"),
    Key("DefaultTime", duration("NONE"), field="default_time"),
    Key("DisableRootJobs", _BOOLEAN, field="disable_root_jobs"),
    Key("Exclusive", _EXCLUSIVE, field="exclusive", values={"TOPO": _NO_TOPOLOGY}),
    Key("GraceTime", number(), field="grace_time"),
    Key("Hidden", _BOOLEAN, field="hidden"),
    Key("MaxNodes", NUMBER, field="max_nodes"),
    Key("MaxTime", duration("UNLIMITED"), field="max_time"),
    Key("MinNodes", number(), field="min_nodes"),
    Key("LLN", _BOOLEAN, field="least_loaded"),
    Key("MaxCPUsPerNode", NUMBER, field="max_cpus_per_node"),
    Key("MaxCPUsPerSocket", NUMBER, field="max_cpus_per_socket"),
    Key("Nodes", HOSTS._replace(show=lambda names: hostlist.compress(names) or NULL), field="nodes"),
    Key("PriorityJobFactor", _PRIORITY, field="job_factor"),
    Key("PriorityTier", _PRIORITY, field="priority_tier"),
    Key("RootOnly", _BOOLEAN, field="root_only"),
    Key("ReqResv", _BOOLEAN, field="requires_reservation"),
    Key("OverSubscribe", Kind(_oversubscribe, str), field="oversubscribe", aliases=("Shared",)),
    Key("OverTimeLimit", Kind(_overrun, _show_overrun), field="over_time_limit"),
    Key("PreemptMode", _PREEMPT_MODE, "OFF", "preempt_mode", values=PREEMPT_MODE_CLASSES, is_list=True),
    Key("State", _STATE, field="state"),
    Key("SelectTypeParameters", _CONSUMABLE, field="select_parameters"),
    Key("JobDefaults", field="default_cpus_per_gpu"),
    Key("DefMemPerCPU", allowance(NULL), field="default_mem_per_cpu", rival="DefMemPerNode"),
    Key("DefMemPerNode", allowance("UNLIMITED"), field="default_mem_per_node", rival="DefMemPerCPU"),
    Key("MaxMemPerCPU", allowance(NULL), field="max_mem_per_cpu", rival="MaxMemPerNode"),
    Key("MaxMemPerNode", allowance("UNLIMITED"), field="max_mem_per_node", rival="MaxMemPerCPU"),
    Key("TRESBillingWeights", WEIGHTS, field="billing_weights"),
    Key("Topology", support=loss("its jobs are placed by the cluster's one topology")),
    Key("PowerDownOnIdle", boolean("YES", NULL), field="power_down_on_idle"),
    Key("ResumeTimeout", patience(), field="resume_timeout"),
    Key("SuspendTime", patience(), field="suspend_time"),
    Key("SuspendTimeout", patience(), field="suspend_timeout"),
    Key("MinGpuShare", GPU_SHARE, field="min_gpu_share", note="ours: it replaces the cluster's"),
    Key("DefCpuPerGPU", CPUS_PER_GPU, field="default_cpus_per_gpu"),
    Key("DefMemPerGPU", allowance(NULL), field="default_mem_per_gpu"),
    Key("ExclusiveTopo", _BOOLEAN, "no", support=_NO_TOPOLOGY),
    Key("ExclusiveUser", _BOOLEAN, field="exclusive", note="the old way to write Exclusive=USER"),
    Key("Priority", _PRIORITY, field="priority_tier", note="the old way to set PriorityTier and PriorityJobFactor"),
)

_JOB_DEFAULTS = ("DefCpuPerGPU", "DefMemPerGPU")
_NOT_SHOWN = ("PartitionName", "ExclusiveTopo", "ExclusiveUser", "Priority", *_JOB_DEFAULTS)
_SHOWN_WHEN_UNSET = {"Nodes": NULL, "JobDefaults": NULL}


def update_partition(
    partition: PartitionConf, values: Mapping[str, str], all_nodes: Sequence[str], sets: Iterable[NodeSetConf] = ()
) -> PartitionConf:
    """Applies the `Key=Value` pairs of `scontrol update` or `create`. `Nodes+` and `Nodes-` stand for += and -=."""
    changes = {key: text for key, text in values.items() if re.fullmatch(r"nodes[+-]?", key, re.I)}
    report = Report()
    settings = PARTITION.read((Pair(key, text) for key, text in values.items() if key not in changes), report)
    if refusals := report.refusals():
        raise ValueError("; ".join(refusals))
    settings.pop("PartitionName", None)
    if changes:
        members = NodeSetConf("", partition.nodes, partition.dynamic_features)
        known = {each.name: each for each in sets} | {name: NodeSetConf(name, (name,)) for name in all_nodes}
        known.setdefault("ALL", NodeSetConf("ALL", tuple(all_nodes), (ANY_FEATURE,)))
        for key, text in changes.items():
            members = _change_nodes(members, key[len("nodes") :], text, known)
        chosen = set(members.nodes)
        settings["Nodes"] = Setting(tuple(name for name in all_nodes if name in chosen), "")
        partition = replace(partition, dynamic_features=members.dynamic_features)
    return apply(partition, settings)


def apply(partition: PartitionConf, values: Values) -> PartitionConf:
    """The partition with these settings, and with `shown` to match."""
    values = _modernised(values, partition)
    shown = dict(partition.shown) | {name: PARTITION[name].show(setting) for name, setting in values.items()}
    fields = PARTITION.fields(values)
    for rival in filter(None, (PARTITION[name].rival for name in values)):
        shown.pop(rival, None)
        if field := PARTITION[rival].field:
            fields[field] = None
    partition = replace(partition, **fields)
    return replace(partition, shown=_shown(partition, shown))


def require_nodes(names: Iterable[str], known: Collection[str]) -> list[str]:
    names = list(names)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no node {hostlist.compress(unknown)}{did_you_mean(unknown[0], known)}")
    return names


def _change_nodes(members: NodeSetConf, operator: str, text: str, known: Mapping[str, NodeSetConf]) -> NodeSetConf:
    """Once some are taken out, no dynamic node joins by itself, or it would be back at once."""
    names = hostlist.expand(text)
    signed = [name[0] in "+-" for name in names]
    if any(signed) and (operator or not all(signed)):
        raise ValueError("in Nodes, either every name or none starts with + or -")
    nodes, joins = (set(members.nodes), members.dynamic_features) if operator or any(signed) else (set(), ())
    for sign in "+-":
        chosen = [name.lstrip("+-") for name in names if (name[0] if any(signed) else operator or "+") == sign]
        words = ["ALL"] if [name.upper() for name in chosen] == ["ALL"] else require_nodes(chosen, known)
        for each in map(known.__getitem__, words):
            (nodes.update if sign == "+" else nodes.difference_update)(each.nodes)
            joins = joins + each.dynamic_features if sign == "+" else ()
    return NodeSetConf("", tuple(nodes), joins)


def _modernised(given: Values, partition: PartitionConf) -> Values:
    """Turns the keys that stand for others into those others. An explicit key wins."""
    values = Values(given)
    implied: dict[str, str] = {}
    if priority := values.pop("Priority", None):
        implied |= {"PriorityTier": priority.text, "PriorityJobFactor": priority.text}
    if job_defaults := values.pop("JobDefaults", None):
        implied |= _job_defaults(job_defaults.text)
    if "OverSubscribe" in values and partition.exclusive == "NODE":
        implied["Exclusive"] = "NO"
    if (user := values.pop("ExclusiveUser", None)) and (user.value or partition.exclusive == "USER"):
        implied["Exclusive"] = "USER" if user.value else "NO"
    if values.value("OverSubscribe") == "EXCLUSIVE":
        implied["Exclusive"] = "NODE"
    if values.value("Exclusive") == "TOPO":  # its loss is accepted, and whole nodes are the nearest to it
        values["Exclusive"] = Setting("NODE", "NODE")
    for name, text in implied.items():
        values.setdefault(name, Setting(PARTITION[name].kind.parse(text), text))
    if values.value("Exclusive") == "NODE" or values.value("OverSubscribe") == "EXCLUSIVE":
        values["OverSubscribe"] = Setting("NO", "NO")
    return values


def _job_defaults(text: str) -> dict[str, str]:
    """The list replaces both defaults."""
    defaults = dict.fromkeys(_JOB_DEFAULTS, "0")
    for item in split(text):
        name, _, value = item.partition("=")
        kind = PARTITION[name := choice(*_JOB_DEFAULTS).parse(name)].kind
        defaults[name] = (kind.mend and kind.mend(value)) or value
    return defaults


def _shown(partition: PartitionConf, texts: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Keys with a field of their own are shown from it; the others from `texts`."""
    amounts = ((name, getattr(partition, PARTITION[name].field)) for name in _JOB_DEFAULTS)
    texts["JobDefaults"] = ",".join(f"{name}={amount}" for name, amount in amounts if amount) or NULL
    shown = {}
    for key in PARTITION.keys:
        if key.field and key.kind.show:
            text = key.kind.show(getattr(partition, key.field))
        else:
            text = texts.get(key.name, NULL)
        if text == NULL:
            text = _SHOWN_WHEN_UNSET.get(key.name) or key.show()
        if key.name not in _NOT_SHOWN and (text != NULL or key.name in _SHOWN_WHEN_UNSET):
            shown[key.name] = text
    for per_cpu in shown.keys() & {"DefMemPerCPU", "MaxMemPerCPU"}:
        del shown[PARTITION[per_cpu].rival]
    return tuple(shown.items())
