"""The global keys of slurm.conf."""

import re
from typing import NamedTuple

from batchyard.conf.files.global_keys import parameters as classes
from batchyard.conf.files.global_keys.ignored_keys import IGNORED_KEYS, NO_PORT
from batchyard.conf.files.global_keys.metrics_keys import METRICS_KEYS
from batchyard.conf.files.global_keys.policy_keys import POLICY_KEYS
from batchyard.conf.files.keys import Key, Table, parameters
from batchyard.conf.files.power import POWER_KEYS
from batchyard.conf.files.support import WORKS, each, harmless, loss
from batchyard.conf.files.values import (
    GPU_SHARE,
    LEVEL,
    LIST,
    MAX_16,
    NAME,
    NULL,
    ONE_ZERO,
    PATH,
    SECONDS,
    YES_NO,
    Kind,
    allowance,
    ceiling,
    choice,
    choices,
    ids,
    integer,
    limit,
    number,
    port_range,
    respelling,
    split,
)
from batchyard.conf.records import Settings
from batchyard.conf.values.gres import parse_licenses

_CONSUMABLES = ("CR_CPU", "CR_CPU_Memory", "CR_Core", "CR_Core_Memory", "CR_Socket", "CR_Socket_Memory", "CR_Memory")
_SELECT_FLAGS = choices(
    *_CONSUMABLES,
    *("CR_ONE_TASK_PER_CORE", "CR_CORE_DEFAULT_DIST_BLOCK", "CR_LLN", "CR_Pack_Nodes", "LL_SHARED_GRES"),
    *("MULTIPLE_SHARING_GRES_PJ", "ENFORCE_BINDING_GRES", "ONE_TASK_PER_SHARING_GRES", "CR_NO_DIST_TOPO_BLOCK"),
)
_TASK_PLUGIN = choice("task/affinity", "task/cgroup", "task/none")


class Controller(NamedTuple):
    host: str
    address: str = ""

    def __str__(self) -> str:
        return f"{self.host}({self.address})" if self.address else self.host


def gres_name(text: str) -> str:
    """The names with a meaning of their own ignore case."""
    return text.lower() if text.lower() in ("gpu", "mps", "nic", "shard") else text


def _controllers(text: str) -> tuple[Controller, ...]:
    matches = [re.fullmatch(r"([\w.:-]+)(?:\(([\w.:%-]+)\))?", item) for item in split(text)]
    if not matches or not all(matches):
        raise ValueError(f"{text!r} is not HOST or HOST(ADDRESS)")
    return tuple(Controller(*match.groups("")) for match in matches if match)


def _select_parameters(text: str) -> tuple[str, ...]:
    flags: tuple[str, ...] = _SELECT_FLAGS.parse(text)
    if len(chosen := [name for name in _CONSUMABLES if name.lower() in flags]) > 1:
        raise ValueError(f"{' and '.join(chosen)} exclude each other")
    return flags


def _task_plugins(text: str) -> tuple[str, ...]:
    names = (_TASK_PLUGIN.parse(item).removeprefix("task/") for item in split(text))
    return tuple(name for name in names if name != "none")


def _task_interval(text: str) -> int:
    intervals = {"task": 30}
    for item in split(text.lower()):
        kind, _, seconds = item.rpartition("=")
        intervals[choice("task", "energy", "network", "filesystem").parse(kind or "task")] = integer(seconds)
    return intervals["task"]


_CLUSTER = Kind(lambda text: NAME.parse(text).lower(), str)
_DELAY = ceiling(unit=" sec")
_ENFORCE = choice(
    "NO",
    "ALL",
    "ANY",
    synonyms=dict.fromkeys(("yes", "true", "up", "1"), "ANY") | dict.fromkeys(("false", "down", "0"), "NO"),
)
_GRES_TYPES = Kind(lambda text: tuple(map(gres_name, split(text))))
_MPI = Kind(lambda text: text.lower().removeprefix("mpi/"))
_PRIVATE = choices(
    "none", "accounts", "cloud", "events", "jobs", "nodes", "partitions", "reservations", "usage", "users"
)._replace(show=",".join)
_RLIMITS = choices("ALL", "NONE", "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_SCRIPTS = Kind(lambda text: (text,) if text else ())
_SELECT = choice("select/cons_tres", "select/linear")._replace(mend=respelling(cons_res="select/cons_tres"))
_SRUN_PORTS = Kind(lambda text: port_range(text) if any(port_range(text)) else None)
CPUS_PER_GPU = Kind(lambda text: integer(text, high=MAX_16) or None, lambda value: str(value or NULL))

_NO_PMIX = loss("srun serves only PMI-1 and PMI-2, so a program that needs this one starts as separate ranks or fails")
_NOT_PRIVATE = {"cloud": harmless("cloud nodes are always shown"), "events": harmless("sacctmgr lists no events")}
_IN_ORDER = each(
    "CR_CORE_DEFAULT_DIST_BLOCK CR_NO_DIST_TOPO_BLOCK", harmless("cores and nodes are always taken in order")
)
_OTHER_SAMPLES = each("energy filesystem network", harmless("only the use of tasks is sampled"))

_SUPPORTED = [
    Key("AcceptLoss", LIST, field="accepted_losses", repeats=True, note="ours: the losses that the site accepts"),
    Key("ClusterName", _CLUSTER, "cluster", "cluster_name"),
    parameters("CommunicationParameters", classes.COMMUNICATION, "communication_parameters"),
    Key("ControlAddr", NAME, "", "controller_address", note="the old way to give SlurmctldHost's address"),
    Key("DefCpuPerGPU", CPUS_PER_GPU, "", "default_cpus_per_gpu"),
    Key("DefMemPerCPU", allowance(NULL), "", "default_mem_per_cpu", rival="DefMemPerNode"),
    Key("DefMemPerGPU", allowance(NULL), "", "default_mem_per_gpu"),
    Key("DefMemPerNode", allowance("UNLIMITED"), "0", "default_mem_per_node", rival="DefMemPerCPU"),
    parameters("DependencyParameters", classes.DEPENDENCY, "dependency_parameters"),
    Key("DisableRootJobs", YES_NO, "no", "disable_root_jobs"),
    Key("EnforcePartLimits", _ENFORCE, "NO", "enforce_part_limits"),
    Key("Epilog", _SCRIPTS, "", "epilog", repeats=True),
    Key("EpilogSlurmctld", _SCRIPTS, "", "controller_epilog", repeats=True),
    Key("EpilogTimeout", SECONDS, "", "epilog_timeout"),
    Key("FirstJobId", number(1, 0x3FFFFFF), "1", "first_job_id"),
    Key("GresTypes", _GRES_TYPES, "", "gres_types"),
    Key("InteractiveStepOptions", default=Settings().interactive_step_options, field="interactive_step_options"),
    Key("JobAcctGatherFrequency", Kind(_task_interval), "30", "sample_interval", values=_OTHER_SAMPLES, is_list=True),
    parameters("JobAcctGatherParams", classes.JOB_ACCT_GATHER, "gather_parameters"),
    Key("JobFileAppend", ONE_ZERO, "0", "job_file_append"),
    Key("JobRequeue", ONE_ZERO, "1", "job_requeue"),
    Key("KillOnBadExit", ONE_ZERO, "0", "kill_on_bad_exit"),
    Key("KillWait", _DELAY, "30", "kill_wait"),
    parameters("LaunchParameters", classes.LAUNCH, "launch_parameters"),
    Key("Licenses", Kind(parse_licenses), "", "licenses"),
    Key("MailDomain", field="mail_domain"),
    Key("MailProg", default="/bin/mail", field="mail_program"),
    Key("MaxArraySize", ceiling(high=4_000_001), "1001", "max_array_size"),
    Key("MaxBatchRequeue", ceiling(), "5", "max_batch_requeue"),
    Key("MaxJobCount", ceiling(1), "10000", "max_job_count"),
    Key("MaxStepCount", ceiling(1), "40000", "max_step_count"),
    Key("MaxTasksPerNode", ceiling(1, MAX_16), "512", "max_tasks_per_node"),
    Key("MinGpuShare", GPU_SHARE, "0", "min_gpu_share", note="ours: the smallest part of a GPU that a job may ask for"),
    Key("MinJobAge", _DELAY, "300", "min_job_age"),
    Key("MpiDefault", _MPI, "", "mpi_default", support=_NO_PMIX, values=each("none pmi2", WORKS)),
    Key("OverTimeLimit", limit(" min"), "0", "over_time_limit"),
    Key("PrivateData", _PRIVATE, "none", "private_data", values=_NOT_PRIVATE, is_list=True),
    Key("Prolog", _SCRIPTS, "", "prolog", repeats=True),
    Key("PrologEpilogTimeout", SECONDS, "INFINITE", "prolog_timeout"),
    Key("PrologSlurmctld", _SCRIPTS, "", "controller_prolog", repeats=True),
    Key("PrologTimeout", SECONDS, "", "prolog_timeout"),
    Key("PropagateResourceLimits", _RLIMITS, "ALL", "propagate_limits"),
    Key("PropagateResourceLimitsExcept", _RLIMITS, "", "propagate_limits_except"),
    Key("RequeueExit", ids(255), "", "requeue_exit"),
    Key("RequeueExitHold", ids(255), "", "requeue_exit_hold"),
    Key("ReturnToService", number(0, 2), "0", "return_to_service"),
    Key("SelectType", _SELECT, "select/cons_tres", "select_type"),
    Key(
        "SelectTypeParameters",
        Kind(_select_parameters, _SELECT_FLAGS.show),
        "CR_Core_Memory",
        "select_parameters",
        values=_IN_ORDER,
        is_list=True,
    ),
    Key("SlurmctldDebug", LEVEL, "info", "controller_debug"),
    Key(
        "SlurmctldHost",
        Kind(_controllers),
        field="controller_host",
        aliases=("ControlMachine",),
        repeats=True,
    ),
    Key("SlurmctldLogFile", field="controller_log_file"),
    parameters("SlurmctldParameters", classes.SLURMCTLD, "controller_parameters"),
    Key("SlurmctldPidFile", PATH, "/var/run/slurmctld.pid", "controller_pid_file"),
    Key(
        "SlurmctldPort",
        Kind(lambda text: port_range(text)[0]),
        "6817",
        "controller_port",
        note="the first port of a range; 0 opens no TCP port",
    ),
    Key("SlurmdDebug", LEVEL, "info", "node_debug"),
    Key("SlurmdLogFile", field="node_log_file"),
    parameters("SlurmdParameters", classes.SLURMD, "node_parameters"),
    Key("SlurmdPidFile", PATH, "/var/run/slurmd.pid", "node_pid_file"),
    Key("SlurmdPort", number(0, 65535), "6818", "node_port", support=NO_PORT),
    Key("SlurmdSpoolDir", PATH, "/var/spool/slurmd", "spool_dir"),
    Key("SlurmdTimeout", _DELAY, "300", "node_timeout"),
    Key("SlurmUser", NAME, "root", "slurm_user"),
    Key("SrunEpilog", field="srun_epilog"),
    Key("SrunPortRange", _SRUN_PORTS, "0-0", "srun_port_range"),
    Key("SrunProlog", field="srun_prolog"),
    Key("StateSaveLocation", PATH, "/var/spool", "state_save_location"),
    Key("TaskEpilog", field="task_epilog"),
    Key(
        "TaskPlugin",
        Kind(_task_plugins),
        "",
        "task_plugins",
        values={"task/cgroup": harmless("cgroup.conf holds without it")},
        is_list=True,
    ),
    Key("TaskProlog", field="task_prolog"),
    Key("WaitTime", _DELAY, "0", "wait_time"),
]

SETTINGS = Table(
    "slurm.conf",
    "",
    *sorted(
        [*_SUPPORTED, *POLICY_KEYS, *POWER_KEYS, *METRICS_KEYS, *IGNORED_KEYS],
        key=lambda key: key.name.lower(),
    ),
)
