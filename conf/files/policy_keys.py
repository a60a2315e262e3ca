"""The keys of slurm.conf for scheduling, priority, accounts and preemption."""

import re
from typing import NamedTuple

from batchyard.conf.files.key_table import Key, parameter_list
from batchyard.conf.files.parameters import PREEMPT, SCHEDULER
from batchyard.conf.files.support import harmless, loss, same_support
from batchyard.conf.files.value_types import (
    MAX_16,
    NULL,
    YES_NO,
    ValueType,
    choice,
    choice_list,
    duration,
    memory_limit,
    number,
    number_or_unlimited,
    parse_flags,
    parse_integer,
    split_list,
)
from batchyard.conf.records import Weights

_IMPLIED_ENFORCE_FLAGS = {
    "all": ("associations", "limits", "qos", "safe", "wckeys"),
    "limits": ("associations", "limits"),
    "none": (),
    "qos": ("associations", "qos"),
    "safe": ("associations", "limits", "safe"),
    "wckeys": ("associations", "wckeys"),
}
_ENFORCE_FLAGS = choice_list(*_IMPLIED_ENFORCE_FLAGS, "associations", "nojobs", "nosteps")
_ALWAYS_TRACKED = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")
_PRIORITY_FLAGS = choice_list(
    *("ACCRUE_ALWAYS", "CALCULATE_RUNNING", "DEPTH_OBLIVIOUS", "FAIR_TREE", "NO_FAIR_TREE", "INCR_ONLY"),
    *("MAX_TRES", "MAX_TRES_GRES", "SMALL_RELATIVE_TO_TIME"),
    *(f"NO_NORMAL_{factor}" for factor in ("ALL", "ASSOC", "PART", "QOS", "TRES")),
)
_PREEMPT_MODES = choice_list("OFF", "CANCEL", "GANG", "REQUEUE", "SUSPEND", "PRIORITY", "WITHIN", "ON")
_PREEMPT_TYPE = choice("preempt/none", "preempt/partition_prio", "preempt/qos")
_SCHEDULER_TYPE = choice("sched/backfill", "sched/builtin")
_WEIGHT_ITEM = r"(?P<tres>[\w/:.+-]+)=(?P<weight>-?(?:[0-9]{1,10}\.?[0-9]*|\.[0-9]+))(?P<suffix>[kmgtp]?)"
_SUFFIX_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}  # of 1024


class _NumericParameter(NamedTuple):
    field: str  # of Settings
    minimum: int


_NUMERIC_SCHEDULER_PARAMETERS = {
    "bf_max_job_test": _NumericParameter("backfill_tries", 1),
    "bf_plan_depth": _NumericParameter("backfill_depth", 1),
    "batch_sched_delay": _NumericParameter("batch_delay", 0),
}


def _parse_tres_weights(text: str) -> Weights:
    """A suffix says for how many units the weight is: `mem=2G` is 2 for each GiB. It is held for one unit."""
    weights = {}
    for item in split_list(text.lower()):
        match = re.fullmatch(_WEIGHT_ITEM, item)
        if not match:
            raise ValueError(f"{item!r} is not TRES=WEIGHT")
        power = 0
        if match["suffix"]:
            unit_power = _SUFFIX_POWERS["m"] if match["tres"] == "mem" else 0  # memory's unit is the MiB
            power = _SUFFIX_POWERS[match["suffix"]] - unit_power
        weights[match["tres"]] = float(match["weight"]) / 1024**power
    return tuple(weights.items())


def _parse_enforce_flags(text: str) -> tuple[str, ...]:
    flags: set[str] = set()
    for flag in _ENFORCE_FLAGS.parse(text):
        flags.update(_IMPLIED_ENFORCE_FLAGS.get(flag, (flag,)))
    return tuple(sorted(flags))


def _parse_tracked_tres(text: str) -> tuple[str, ...]:
    return tuple(name for name in split_list(text.lower()) if name not in _ALWAYS_TRACKED)


def _parse_preempt_type(text: str) -> str:
    name: str = _PREEMPT_TYPE.parse(text).removeprefix("preempt/")
    return "" if name == "none" else name


def _parse_scheduler_parameters(text: str) -> tuple[str, ...]:
    parameters = parse_flags(text)
    scheduler_parameter_fields(parameters)  # so that a bad number is reported at its line
    return parameters


def scheduler_parameter_fields(parameters: tuple[str, ...]) -> dict[str, int]:
    """The fields of Settings that items of SchedulerParameters set."""
    fields = {}
    for parameter in parameters:
        name, _, value = parameter.partition("=")
        if numeric := _NUMERIC_SCHEDULER_PARAMETERS.get(name):
            fields[numeric.field] = parse_integer(value, numeric.minimum, 1_000_000)
    return fields


CPUS_PER_GPU = ValueType(lambda text: parse_integer(text, high=MAX_16) or None, lambda value: str(value or NULL))
TRES_WEIGHTS = ValueType(_parse_tres_weights)
PREEMPT_MODE = ValueType(
    lambda text: tuple(mode for mode in _PREEMPT_MODES.parse(text) if mode != "off"),
    lambda modes: ",".join(modes).upper() or "OFF",
)
PREEMPT_MODE_SUPPORT = {
    "GANG": harmless("SUSPEND works without it; it is a loss only where OverSubscribe lets jobs share a CPU"),
    "ON": loss("it preempts no job; write CANCEL, REQUEUE or SUSPEND"),
}
_DURATION = duration("00:00:00")

POLICY_KEYS = [
    Key(
        "AccountingStorageEnforce",
        ValueType(_parse_enforce_flags, lambda flags: ",".join(flags) or "none"),
        "none",
        "enforce",
        values=same_support("nojobs nosteps", harmless("history is kept all the same")),
        is_list=True,
    ),
    Key(
        "AccountingStorageTRES",
        ValueType(_parse_tracked_tres, lambda names: ",".join((*_ALWAYS_TRACKED, *names))),
        "cpu",
        "tracked_tres",
        values=same_support("fs/lustre ic/ofed ic/sysfs", harmless("its use is not sampled, which changes no job")),
        is_list=True,
    ),
    Key("FairShareDampeningFactor", number(1, 65535), "1", "dampening_factor"),
    Key("MaxMemPerCPU", memory_limit(NULL), "", "max_mem_per_cpu", excludes="MaxMemPerNode"),
    Key("MaxMemPerNode", memory_limit("UNLIMITED"), "0", "max_mem_per_node", excludes="MaxMemPerCPU"),
    Key("PreemptExemptTime", _DURATION, "0", "preempt_exempt_time"),
    Key("PreemptMode", PREEMPT_MODE, "OFF", "preempt_mode", values=PREEMPT_MODE_SUPPORT, is_list=True),
    parameter_list("PreemptParameters", PREEMPT, "preempt_parameters"),
    Key(
        "PreemptType",
        ValueType(_parse_preempt_type, lambda name: f"preempt/{name}" if name else NULL),
        field="preempt_type",
    ),
    Key("PriorityCalcPeriod", _DURATION, "5", "priority_period"),
    Key("PriorityDecayHalfLife", _DURATION, "7-0", "decay_half_life"),
    Key("PriorityFavorSmall", YES_NO, "no", "priority_favor_small"),
    Key("PriorityFlags", _PRIORITY_FLAGS, "", "priority_flags"),
    Key("PriorityMaxAge", _DURATION, "7-0", "priority_max_age"),
    Key("PriorityType", choice("priority/basic", "priority/multifactor"), "priority/multifactor", "priority_type"),
    Key(
        "PriorityUsageResetPeriod",
        choice("NONE", "NOW", "DAILY", "WEEKLY", "MONTHLY", "QUARTERLY", "YEARLY"),
        "NONE",
        "usage_reset_period",
    ),
    Key("PriorityWeightAge", number(), "0", "weight_age"),
    Key("PriorityWeightAssoc", number(), "0", "weight_association"),
    Key("PriorityWeightFairShare", number(), "0", "weight_fairshare"),
    Key("PriorityWeightJobSize", number(), "0", "weight_size"),
    Key("PriorityWeightPartition", number(), "0", "weight_partition"),
    Key("PriorityWeightQOS", number(), "0", "weight_qos"),
    Key("PriorityWeightTRES", TRES_WEIGHTS, "", "weight_tres"),
    Key("ResvEpilog", field="reservation_epilog"),
    Key("ResvProlog", field="reservation_prolog"),
    Key("ResvOverRun", number_or_unlimited(" min"), "0", "reservation_over_run"),
    parameter_list("SchedulerParameters", SCHEDULER, "scheduler_parameters", ValueType(_parse_scheduler_parameters)),
    Key(
        "SchedulerType",
        ValueType(
            lambda text: _SCHEDULER_TYPE.parse(text) == "sched/backfill",
            lambda backfill: "sched/backfill" if backfill else "sched/builtin",
        ),
        "sched/backfill",
        "backfill",
    ),
    Key(
        "TopologyPlugin",
        choice(
            "topology/flat",
            "topology/tree",
            "topology/block",
            "topology/ring",
            "topology/torus3d",
            "topology/3d_torus",
            synonyms=dict.fromkeys(("topology/none", "topology/default", "none"), "topology/flat"),
        ),
        "topology/flat",
        "topology_plugin",
        values=same_support(
            "topology/ring topology/torus3d topology/3d_torus",
            loss("only trees and blocks steer placement, so a job may get any nodes"),
        ),
    ),
]
