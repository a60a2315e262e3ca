"""The global keys of slurm.conf: their table, and the way from their values to `Settings`."""

import os
import re
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from batchyard.conf.files import parameters
from batchyard.conf.files.gres import normalize_gres_name
from batchyard.conf.files.ignored_keys import IGNORED_KEYS, NO_BACKUP, NO_PORT
from batchyard.conf.files.key_table import ConfLine, Key, KeyTable, ParsedValue, ParsedValues, parameter_list
from batchyard.conf.files.policy_keys import CPUS_PER_GPU, POLICY_KEYS, scheduler_parameter_fields
from batchyard.conf.files.power import POWER_KEYS
from batchyard.conf.files.problems import ConfReport, FilePosition
from batchyard.conf.files.support import WORKS, harmless, same_support
from batchyard.conf.files.task_keys import TASK_KEYS
from batchyard.conf.files.value_types import (
    FALSE_WORDS,
    GPU_FRACTION,
    LIST,
    LOG_LEVEL,
    MAX_16,
    MAX_PORT,
    NAME,
    NULL,
    ONE_ZERO,
    PATH,
    SECONDS,
    TRUE_WORDS,
    YES_NO,
    ValueType,
    choice,
    choice_list,
    id_list,
    memory_limit,
    number,
    number_or_max,
    number_or_unlimited,
    parse_integer,
    parse_port_range,
    respelling,
    split_list,
)
from batchyard.conf.records import Settings
from batchyard.conf.values.gres import parse_licenses

_CONSUMABLES = ("CR_CPU", "CR_CPU_Memory", "CR_Core", "CR_Core_Memory", "CR_Socket", "CR_Socket_Memory", "CR_Memory")
_SELECT_FLAGS = choice_list(
    *_CONSUMABLES,
    *("CR_ONE_TASK_PER_CORE", "CR_CORE_DEFAULT_DIST_BLOCK", "CR_LLN", "CR_Pack_Nodes", "LL_SHARED_GRES"),
    *("MULTIPLE_SHARING_GRES_PJ", "ENFORCE_BINDING_GRES", "ONE_TASK_PER_SHARING_GRES", "CR_NO_DIST_TOPO_BLOCK"),
)
_TASK_PLUGIN = choice("task/affinity", "task/cgroup", "task/none")


class _ControllerHost(NamedTuple):
    host: str
    address: str = ""

    def __str__(self) -> str:
        return f"{self.host}({self.address})" if self.address else self.host


def _parse_controller_hosts(text: str) -> tuple[_ControllerHost, ...]:
    matches = [re.fullmatch(r"([\w.:-]+)(?:\(([\w.:%-]+)\))?", item) for item in split_list(text)]
    if not matches or not all(matches):
        raise ValueError(f"{text!r} is not HOST or HOST(ADDRESS)")
    return tuple(_ControllerHost(*match.groups("")) for match in matches if match)


def _parse_controller_port(text: str) -> int:
    first, _ = parse_port_range(text)
    return first


def _parse_srun_ports(text: str) -> tuple[int, int] | None:
    ports = parse_port_range(text)
    return None if ports == (0, 0) else ports


def _parse_mpi_ports(text: str) -> tuple[int, int] | None:
    """Of the items of MpiParams, only `ports` has an effect."""
    items = (item.lower().partition("=") for item in split_list(text))
    return next((parse_port_range(value) for name, _, value in items if name == "ports"), None)


def _parse_select_parameters(text: str) -> tuple[str, ...]:
    flags: tuple[str, ...] = _SELECT_FLAGS.parse(text)
    consumables = [name for name in _CONSUMABLES if name.lower() in flags]
    if len(consumables) > 1:
        raise ValueError(f"{' and '.join(consumables)} exclude each other")
    return flags


def _parse_task_plugins(text: str) -> tuple[str, ...]:
    names = (_TASK_PLUGIN.parse(item).removeprefix("task/") for item in split_list(text))
    return tuple(name for name in names if name != "none")


def _parse_task_sample_interval(text: str) -> int:
    """All the intervals of JobAcctGatherFrequency are checked, but only that for tasks is used."""
    intervals = {"task": 30}
    for item in split_list(text.lower()):
        name, _, seconds = item.rpartition("=")
        interval = parse_integer(seconds)
        intervals[choice("task", "energy", "network", "filesystem").parse(name or "task")] = interval
    return intervals["task"]


_CLUSTER_NAME = ValueType(lambda text: NAME.parse(text).lower(), str)
_SECONDS_OR_MAX = number_or_max(unit=" sec")
_ENFORCE_PART_LIMITS = choice(
    "NO",
    "ALL",
    "ANY",
    synonyms=dict.fromkeys(TRUE_WORDS, "ANY") | dict.fromkeys(FALSE_WORDS, "NO"),
)
_GRES_TYPES = ValueType(lambda text: tuple(map(normalize_gres_name, split_list(text))))
_PRIVATE_DATA = choice_list(
    "none", "accounts", "cloud", "events", "jobs", "nodes", "partitions", "reservations", "usage", "users"
)._replace(format=",".join)
_RLIMITS = choice_list(
    "ALL", "NONE", "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK"
)
_SCRIPT_PATH = ValueType(lambda text: (text,) if text else ())  # a tuple, so that repeats of the key add up
_SELECT_TYPE = choice("select/cons_tres", "select/linear")._replace(respell=respelling(cons_res="select/cons_tres"))

_MPI_PARAMETERS = {
    "ports=#-#": WORKS,
    "disable_slurm_hydra_bootstrap": harmless("Hydra's variables are never set"),
}
_PRIVATE_DATA_SUPPORT = {
    "cloud": harmless("cloud nodes are always shown"),
    "events": harmless("sacctmgr lists no events"),
}
_SELECT_FLAG_SUPPORT = {"CR_CORE_DEFAULT_DIST_BLOCK": harmless("cores are always taken in order")}
_SAMPLE_TYPE_SUPPORT = same_support("energy filesystem network", harmless("only the use of tasks is sampled"))

_GENERAL_KEYS = [
    Key("AcceptLoss", LIST, field="accepted_losses", repeats=True, note="ours: the losses that the site accepts"),
    Key("ClusterName", _CLUSTER_NAME, "cluster", "cluster_name"),
    parameter_list("CommunicationParameters", parameters.COMMUNICATION, "communication_parameters"),
    Key("ControlAddr", NAME, "", "controller_address", note="the old way to give SlurmctldHost's address"),
    Key("DefCpuPerGPU", CPUS_PER_GPU, "", "default_cpus_per_gpu"),
    Key("DefMemPerCPU", memory_limit(NULL), "", "default_mem_per_cpu", excludes="DefMemPerNode"),
    Key("DefMemPerGPU", memory_limit(NULL), "", "default_mem_per_gpu"),
    Key("DefMemPerNode", memory_limit("UNLIMITED"), "0", "default_mem_per_node", excludes="DefMemPerCPU"),
    parameter_list("DependencyParameters", parameters.DEPENDENCY, "dependency_parameters"),
    Key("DisableRootJobs", YES_NO, "no", "disable_root_jobs"),
    Key("EnforcePartLimits", _ENFORCE_PART_LIMITS, "NO", "enforce_part_limits"),
    Key("Epilog", _SCRIPT_PATH, "", "epilog", repeats=True),
    Key("EpilogSlurmctld", _SCRIPT_PATH, "", "controller_epilog", repeats=True),
    Key("EpilogTimeout", SECONDS, "", "epilog_timeout"),
    Key("FirstJobId", number(1, 0x3FFFFFF), "1", "first_job_id"),
    Key("GresTypes", _GRES_TYPES, "", "gres_types"),
    Key("InteractiveStepOptions", default=Settings().interactive_step_options, field="interactive_step_options"),
    Key(
        "JobAcctGatherFrequency",
        ValueType(_parse_task_sample_interval),
        "30",
        "sample_interval",
        values=_SAMPLE_TYPE_SUPPORT,
        is_list=True,
    ),
    parameter_list("JobAcctGatherParams", parameters.JOB_ACCT_GATHER, "gather_parameters"),
    Key("JobFileAppend", ONE_ZERO, "0", "job_file_append"),
    Key("JobRequeue", ONE_ZERO, "1", "job_requeue"),
    Key("KillOnBadExit", ONE_ZERO, "0", "kill_on_bad_exit"),
    Key("KillWait", _SECONDS_OR_MAX, "30", "kill_wait"),
    parameter_list("LaunchParameters", parameters.LAUNCH, "launch_parameters"),
    Key("Licenses", ValueType(parse_licenses), "", "licenses"),
    Key("MailDomain", field="mail_domain"),
    Key("MailProg", default="/bin/mail", field="mail_program"),
    Key("MaxArraySize", number_or_max(high=4_000_001), "1001", "max_array_size"),
    Key("MaxBatchRequeue", number_or_max(), "5", "max_batch_requeue"),
    Key("MaxJobCount", number_or_max(1), "10000", "max_job_count"),
    Key("MaxStepCount", number_or_max(1), "40000", "max_step_count"),
    Key("MaxTasksPerNode", number_or_max(1, MAX_16), "512", "max_tasks_per_node"),
    Key(
        "MinGpuShare",
        GPU_FRACTION,
        "0",
        "min_gpu_share",
        note="ours: the smallest part of a GPU that a job may ask for",
    ),
    Key("MinJobAge", _SECONDS_OR_MAX, "300", "min_job_age"),
    parameter_list("MpiParams", _MPI_PARAMETERS, "mpi_ports", ValueType(_parse_mpi_ports)),
    Key("OverTimeLimit", number_or_unlimited(" min"), "0", "over_time_limit"),
    Key("PrivateData", _PRIVATE_DATA, "none", "private_data", values=_PRIVATE_DATA_SUPPORT, is_list=True),
    Key("Prolog", _SCRIPT_PATH, "", "prolog", repeats=True),
    Key("PrologEpilogTimeout", SECONDS, "INFINITE", "prolog_timeout"),
    Key("PrologSlurmctld", _SCRIPT_PATH, "", "controller_prolog", repeats=True),
    Key("PrologTimeout", SECONDS, "", "prolog_timeout"),
    Key("PropagateResourceLimits", _RLIMITS, "ALL", "propagate_limits"),
    Key("PropagateResourceLimitsExcept", _RLIMITS, "", "propagate_limits_except"),
    Key("RequeueExit", id_list(255), "", "requeue_exit"),
    Key("RequeueExitHold", id_list(255), "", "requeue_exit_hold"),
    Key("ReturnToService", number(0, 2), "0", "return_to_service"),
    Key("SelectType", _SELECT_TYPE, "select/cons_tres", "select_type"),
    Key(
        "SelectTypeParameters",
        ValueType(_parse_select_parameters, _SELECT_FLAGS.format),
        "CR_Core_Memory",
        "select_parameters",
        values=_SELECT_FLAG_SUPPORT,
        is_list=True,
    ),
    Key("SlurmctldDebug", LOG_LEVEL, "info", "controller_debug"),
    Key(
        "SlurmctldHost",
        ValueType(_parse_controller_hosts),
        field="controller_host",
        aliases=("ControlMachine",),
        repeats=True,
    ),
    Key("SlurmctldLogFile", field="controller_log_file"),
    parameter_list("SlurmctldParameters", parameters.SLURMCTLD, "controller_parameters"),
    Key("SlurmctldPidFile", PATH, "/var/run/slurmctld.pid", "controller_pid_file"),
    Key(
        "SlurmctldPort",
        ValueType(_parse_controller_port),
        "6817",
        "controller_port",
        note="the first port of a range; 0 opens no TCP port",
    ),
    Key("SlurmdDebug", LOG_LEVEL, "info", "node_debug"),
    Key("SlurmdLogFile", field="node_log_file"),
    parameter_list("SlurmdParameters", parameters.SLURMD, "node_parameters"),
    Key("SlurmdPidFile", PATH, "/var/run/slurmd.pid", "node_pid_file"),
    Key("SlurmdPort", number(0, MAX_PORT), "6818", "node_port", support=NO_PORT),
    Key("SlurmdSpoolDir", PATH, "/var/spool/slurmd", "spool_dir"),
    Key("SlurmdTimeout", _SECONDS_OR_MAX, "300", "node_timeout"),
    Key("SlurmUser", NAME, "root", "slurm_user"),
    Key("SrunEpilog", field="srun_epilog"),
    Key("SrunPortRange", ValueType(_parse_srun_ports), "0-0", "srun_port_range"),
    Key("SrunProlog", field="srun_prolog"),
    Key("StateSaveLocation", PATH, "/var/spool", "state_save_location"),
    Key("TaskEpilog", field="task_epilog"),
    Key(
        "TaskPlugin",
        ValueType(_parse_task_plugins),
        "",
        "task_plugins",
        values={"task/cgroup": harmless("cgroup.conf holds without it")},
        is_list=True,
    ),
    Key("TaskProlog", field="task_prolog"),
    Key("WaitTime", _SECONDS_OR_MAX, "0", "wait_time"),
]

_METRICS_TYPE = choice("metrics/openmetrics", synonyms={"none": "", "metrics/none": ""})
_CLOSES_METRICS = harmless("it closes the endpoints to all, since there is no JWT")

_METRICS_KEYS = [
    Key("MetricsAuthUsers", LIST, "", "metrics_users", support=_CLOSES_METRICS),
    Key("MetricsParameters", choice_list("ignore_private_data")._replace(format=",".join), "", "metrics_parameters"),
    Key("MetricsType", _METRICS_TYPE._replace(format=lambda name: name or NULL), "", "metrics_type"),
]

_ALL_KEYS = [*_GENERAL_KEYS, *POLICY_KEYS, *POWER_KEYS, *_METRICS_KEYS, *IGNORED_KEYS, *TASK_KEYS]
SETTINGS = KeyTable("slurm.conf", "", *sorted(_ALL_KEYS, key=lambda key: key.name.lower()))

# Daemons change their working directory, so a relative path in one of these fields starts from that of slurm.conf.
_PATH_FIELDS = (
    "state_save_location",
    "spool_dir",
    "controller_pid_file",
    "node_pid_file",
    "controller_log_file",
    "node_log_file",
    "task_prolog",
    "task_epilog",
)
_PATH_LIST_FIELDS = ("prolog", "epilog", "controller_prolog", "controller_epilog")
_PATH_OR_POWER_ACTION_FIELDS = ("resume_program", "resume_fail_program", "suspend_program")

_CONFIG_FIELDS = ("accepted_losses", "gres_types")  # held by Config and not by Settings, since no command needs them
_KEYS_SHOWN_AS_SLURMCTLD_HOST = ("BackupAddr", "BackupController", "ControlAddr")
_SECRET_KEYS = ("AccountingStoragePass", "JobCompPass")  # never shown, since any user may ask for the configuration


def read_settings(lines: list[ConfLine], path: str, report: ConfReport) -> ParsedValues:
    """Read the global settings, and add those whose defaults depend on others."""
    values = SETTINGS.read_settings(lines, report)
    if "ClusterName" not in values:
        report.warn(FilePosition(path), f"there is no ClusterName, so it is {Settings().cluster_name!r}")
    if "SlurmctldHost" not in values:
        report.warn(FilePosition(path), "there is no SlurmctldHost, so it is 'localhost'")
    values["SlurmctldHost"] = ParsedValue(_controller_hosts(values), "")
    if "PrologEpilogTimeout" in values:
        values.setdefault("PrologTimeout", values["PrologEpilogTimeout"])
        values.setdefault("EpilogTimeout", values["PrologEpilogTimeout"])
    if values.value("SelectType") == "select/linear":
        values.setdefault("SelectTypeParameters", ParsedValue((), ""))
    if "contain" in values.value("PrologFlags", ()):
        warning = "PrologFlags=Contain gives each job an extern step, but no ssh login is adopted into it or confined"
        report.warn(values["PrologFlags"].position, warning)
    _classify_backup_controllers(lines, report)
    return values


def _controller_hosts(values: ParsedValues) -> tuple[_ControllerHost, ...]:
    """SlurmctldHost, with what the older keys add to it."""
    primary, *backups = values.value("SlurmctldHost", [_ControllerHost("localhost")])
    if backup := values.value("BackupController"):
        backups.append(_ControllerHost(backup, values.value("BackupAddr", "")))
    return _ControllerHost(primary.host, primary.address or values.value("ControlAddr", "")), *backups


def _classify_backup_controllers(lines: list[ConfLine], report: ConfReport) -> None:
    """Every SlurmctldHost after the first is a backup."""
    host_count = 0
    for pair in chain.from_iterable(lines):
        if pair.key in SETTINGS and SETTINGS[pair.key].name == "SlurmctldHost":
            host_count += len(split_list(pair.value or ""))
            if host_count > 1:
                report.classify(pair.position, "SlurmctldHost", NO_BACKUP)


def build_settings(values: ParsedValues, directory: str, power_actions: Collection[str]) -> Settings:
    """`directory` is that of slurm.conf, and `power_actions` are the names of its PowerAction lines."""
    fields = SETTINGS.record_fields(values)
    for name in _CONFIG_FIELDS:
        fields.pop(name, None)
    primary = values.value("SlurmctldHost")[0]
    fields["controller_host"] = primary.host
    fields["controller_address"] = primary.address or primary.host
    over_time_minutes = values.value("OverTimeLimit", 0)
    fields["over_time_limit"] = None if over_time_minutes is None else over_time_minutes * 60
    fields["prolog_timeout"] = values.value("PrologTimeout") or None
    fields["epilog_timeout"] = values.value("EpilogTimeout") or None
    fields |= scheduler_parameter_fields(values.value("SchedulerParameters", ()))

    program_fields = [name for name in _PATH_OR_POWER_ACTION_FIELDS if fields.get(name) not in power_actions]
    for name in (*_PATH_FIELDS, *program_fields):
        if fields.get(name):
            fields[name] = os.path.join(directory, fields[name])
    for name in _PATH_LIST_FIELDS:
        fields[name] = tuple(os.path.join(directory, path) for path in fields.get(name, ()))
    return Settings(**fields)


def format_settings(values: ParsedValues) -> tuple[tuple[str, str], ...]:
    """As `scontrol show config` prints them."""
    public = ParsedValues({name: parsed for name, parsed in values.items() if name not in _SECRET_KEYS})
    return tuple((name, text) for name, text in SETTINGS.format(public) if name not in _KEYS_SHOWN_AS_SLURMCTLD_HOST)


def metrics_refusal(settings: Settings) -> str | None:
    """Why nobody may read the metrics endpoints, if that is so. Over HTTP, only a JWT could say who is asking."""
    if settings.metrics_users:
        return "MetricsAuthUsers needs JWT, which is not supported"
    if "ignore_private_data" in settings.metrics_parameters:
        return None
    if any(item != "none" for item in settings.private_data):
        cause = "PrivateData"
    elif "owner_only" in settings.controller_parameters:
        cause = "SlurmctldParameters=owner_only"
    else:
        return None
    return f"{cause} needs JWT, which is not supported; MetricsParameters=ignore_private_data opens them to all"


def check_metrics(settings: Settings, values: ParsedValues, report: ConfReport) -> None:
    """Warn if metrics are asked for and cannot be served. That is no error, since the cluster itself runs well."""
    if not settings.metrics_type:
        return
    reason = metrics_refusal(settings)
    if not settings.controller_port:
        reason = "they need a TCP port, and SlurmctldPort is 0"
    elif "disable_http" in settings.communication_parameters:
        reason = "CommunicationParameters has disable_http"
    if reason:
        report.warn(values["MetricsType"].position, f"no metrics are served: {reason}")
