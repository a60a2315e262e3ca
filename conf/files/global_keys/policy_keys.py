"""The keys of slurm.conf for scheduling, priority, accounts and preemption."""

import re

from batchyard.conf.files.global_keys.parameters import ONLY_A_TREE, PREEMPT, SCHEDULER
from batchyard.conf.files.keys import Key, parameters
from batchyard.conf.files.support import each, harmless, loss
from batchyard.conf.files.values import (
    FLAGS,
    NULL,
    YES_NO,
    Kind,
    allowance,
    choice,
    choices,
    duration,
    integer,
    limit,
    number,
    split,
)
from batchyard.conf.records import Weights

_IMPLIED = {
    "all": ("associations", "limits", "qos", "safe", "wckeys"),
    "limits": ("associations", "limits"),
    "none": (),
    "qos": ("associations", "qos"),
    "safe": ("associations", "limits", "safe"),
    "wckeys": ("associations", "wckeys"),
}
_ENFORCED = choices(*_IMPLIED, "associations", "nojobs", "nosteps")
_ALWAYS_TRACKED = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")
_PRIORITY_FLAGS = choices(
    *("ACCRUE_ALWAYS", "CALCULATE_RUNNING", "DEPTH_OBLIVIOUS", "FAIR_TREE", "NO_FAIR_TREE", "INCR_ONLY"),
    *("MAX_TRES", "MAX_TRES_GRES", "SMALL_RELATIVE_TO_TIME"),
    *(f"NO_NORMAL_{factor}" for factor in ("ALL", "ASSOC", "PART", "QOS", "TRES")),
)
_PREEMPT_MODES = choices("OFF", "CANCEL", "GANG", "REQUEUE", "SUSPEND", "PRIORITY", "WITHIN", "ON")
_PREEMPT_TYPE = choice("preempt/none", "preempt/partition_prio", "preempt/qos")
_SCHEDULER = choice("sched/backfill", "sched/builtin")
_COUNTED = {"bf_max_job_test": "backfill_tries", "bf_plan_depth": "backfill_depth", "batch_sched_delay": "batch_delay"}


def _weights(text: str) -> Weights:
    weights = {}
    for item in split(text.lower()):
        if not (match := re.fullmatch(r"([\w/:.+-]+)=(-?(?:[0-9]{1,10}\.?[0-9]*|\.[0-9]+))([kmgtp]?)", item)):
            raise ValueError(f"{item!r} is not TRES=WEIGHT")
        unit = 1024 ** ("kmgtp".index(match[3]) + 1 - 2 * (match[1] == "mem")) if match[3] else 1
        weights[match[1]] = float(match[2]) / unit
    return tuple(weights.items())


def _enforce(text: str) -> tuple[str, ...]:
    return tuple(sorted({each for name in _ENFORCED.parse(text) for each in _IMPLIED.get(name, (name,))}))


def _parameters(text: str) -> tuple[str, ...]:
    backfill_counts(flags := FLAGS.parse(text))
    return tuple(flags)


def backfill_counts(parameters: tuple[str, ...]) -> dict[str, int]:
    pairs = (each.partition("=") for each in parameters)
    counted = ((name, value) for name, _, value in pairs if name in _COUNTED)
    return {_COUNTED[name]: integer(value, int(name.startswith("bf_")), 1_000_000) for name, value in counted}


WEIGHTS = Kind(_weights)
PREEMPT_MODE = Kind(
    lambda text: tuple(mode for mode in _PREEMPT_MODES.parse(text) if mode != "off"),
    lambda modes: ",".join(modes).upper() or "OFF",
)
PREEMPT_MODE_CLASSES = {
    "GANG": harmless("SUSPEND works without it; it is a loss only where OverSubscribe lets jobs share a CPU"),
    "ON": loss("it preempts no job; write CANCEL, REQUEUE or SUSPEND"),
}
_TIME = duration("00:00:00")

POLICY_KEYS = [
    Key(
        "AccountingStorageEnforce",
        Kind(_enforce, lambda flags: ",".join(flags) or "none"),
        "none",
        "enforce",
        values=each("nojobs nosteps", harmless("history is kept all the same")),
        is_list=True,
    ),
    Key(
        "AccountingStorageTRES",
        Kind(
            lambda text: tuple(each for each in split(text.lower()) if each not in _ALWAYS_TRACKED),
            lambda names: ",".join((*_ALWAYS_TRACKED, *names)),
        ),
        "cpu",
        "tracked_tres",
        values=each("fs/lustre ic/ofed ic/sysfs", harmless("its use is not sampled, which changes no job")),
        is_list=True,
    ),
    Key("FairShareDampeningFactor", number(1, 65535), "1", "dampening_factor"),
    Key("MaxMemPerCPU", allowance(NULL), "", "max_mem_per_cpu", rival="MaxMemPerNode"),
    Key("MaxMemPerNode", allowance("UNLIMITED"), "0", "max_mem_per_node", rival="MaxMemPerCPU"),
    Key("PreemptExemptTime", _TIME, "0", "preempt_exempt_time"),
    Key("PreemptMode", PREEMPT_MODE, "OFF", "preempt_mode", values=PREEMPT_MODE_CLASSES, is_list=True),
    parameters("PreemptParameters", PREEMPT, "preempt_parameters"),
    Key(
        "PreemptType",
        Kind(
            lambda text: _PREEMPT_TYPE.parse(text).partition("/")[2].replace("none", ""),
            lambda name: f"preempt/{name}" if name else NULL,
        ),
        field="preempt_type",
    ),
    Key("PriorityCalcPeriod", _TIME, "5", "priority_period"),
    Key("PriorityDecayHalfLife", _TIME, "7-0", "decay_half_life"),
    Key("PriorityFavorSmall", YES_NO, "no", "priority_favor_small"),
    Key("PriorityFlags", _PRIORITY_FLAGS, "", "priority_flags"),
    Key("PriorityMaxAge", _TIME, "7-0", "priority_max_age"),
    Key("PriorityType", choice("priority/basic", "priority/multifactor"), "priority/multifactor", "priority_type"),
    Key(
        "PriorityUsageResetPeriod",
        choice("NONE", "NOW", "DAILY", "WEEKLY", "MONTHLY", "QUARTERLY", "YEARLY"),
        "NONE",
        "usage_reset_period",
    ),
    Key("PriorityWeightAge", number(), "0", "weight_age"),
    Key("PriorityWeightAssoc", number(), "0", "weight_association"),
    Key("PriorityWeightFairshare", number(), "0", "weight_fairshare"),
    Key("PriorityWeightJobSize", number(), "0", "weight_size"),
    Key("PriorityWeightPartition", number(), "0", "weight_partition"),
    Key("PriorityWeightQOS", number(), "0", "weight_qos"),
    Key("PriorityWeightTRES", WEIGHTS, "", "weight_tres"),
    Key("ResvOverRun", limit(" min"), "0", "reservation_over_run"),
    parameters("SchedulerParameters", SCHEDULER, "scheduler_parameters", Kind(_parameters)),
    Key(
        "SchedulerType",
        Kind(
            lambda text: _SCHEDULER.parse(text) == "sched/backfill",
            lambda on: "sched/backfill" if on else "sched/builtin",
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
        values=each(
            "topology/block topology/ring topology/torus3d topology/3d_torus",
            loss(f"{ONLY_A_TREE}, so a job may get any nodes"),
        ),
    ),
]
