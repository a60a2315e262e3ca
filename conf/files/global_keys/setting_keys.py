"""The global keys of slurm.conf."""

import re
from typing import NamedTuple

from batchyard.conf.files.global_keys.metrics_keys import METRICS_KEYS
from batchyard.conf.files.global_keys.policy_keys import POLICY_KEYS
from batchyard.conf.files.keys import Key, Table, retired
from batchyard.conf.files.power import POWER_KEYS
from batchyard.conf.files.values import (
    FLAGS,
    GPU_SHARE,
    LEVEL,
    MAX_16,
    NAME,
    NULL,
    NUMBER,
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
from batchyard.conf.licenses import parse_licenses
from batchyard.conf.records import Settings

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


def _unset(names: str) -> list[Key]:
    """Keys without an effect or a default, whose values go unchecked."""
    return [Key(name) for name in names.split()]


def _defaulting(kind: Kind, **defaults: object) -> list[Key]:
    """Keys of one kind, without an effect."""
    return [Key(name, kind, str(default)) for name, default in defaults.items()]


_CLUSTER = Kind(lambda text: NAME.parse(text).lower(), str)
_DELAY = ceiling(unit=" sec")
_ENFORCE = choice(
    "NO",
    "ALL",
    "ANY",
    synonyms=dict.fromkeys(("yes", "true", "up", "1"), "ANY") | dict.fromkeys(("false", "down", "0"), "NO"),
)
_GRES_TYPES = Kind(lambda text: tuple(map(gres_name, split(text))))
_MPI = Kind(lambda text: text.lower().removeprefix("mpi/").replace("none", ""))
_PRIVATE = choices(
    "none", "accounts", "cloud", "events", "jobs", "nodes", "partitions", "reservations", "usage", "users"
)._replace(show=",".join)
_RLIMITS = choices("ALL", "NONE", "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_SCRIPTS = Kind(lambda text: (text,) if text else ())
_SELECT = choice("select/cons_tres", "select/linear")._replace(mend=respelling(cons_res="select/cons_tres"))
_SRUN_PORTS = Kind(lambda text: port_range(text) if any(port_range(text)) else None)
_STORAGE = Kind(str, mend=respelling(filetxt="accounting_storage/slurmdbd", mysql="accounting_storage/slurmdbd"))
CPUS_PER_GPU = Kind(lambda text: integer(text, high=MAX_16) or None, lambda value: str(value or NULL))

_SUPPORTED = [
    Key("ClusterName", _CLUSTER, "cluster", "cluster_name"),
    Key("CommunicationParameters", FLAGS, "", "communication_parameters"),
    Key("ControlAddr", NAME, "", "controller_address", note="the old way to give SlurmctldHost's address"),
    Key("DefCpuPerGPU", CPUS_PER_GPU, "", "default_cpus_per_gpu"),
    Key("DefMemPerCPU", allowance(NULL), "", "default_mem_per_cpu", rival="DefMemPerNode"),
    Key("DefMemPerGPU", allowance(NULL), "", "default_mem_per_gpu"),
    Key("DefMemPerNode", allowance("UNLIMITED"), "0", "default_mem_per_node", rival="DefMemPerCPU"),
    Key("DependencyParameters", FLAGS, "", "dependency_parameters"),
    Key("DisableRootJobs", YES_NO, "no", "disable_root_jobs"),
    Key("EnforcePartLimits", _ENFORCE, "NO", "enforce_part_limits"),
    Key("Epilog", _SCRIPTS, "", "epilog", repeats=True),
    Key("EpilogSlurmctld", _SCRIPTS, "", "controller_epilog", repeats=True),
    Key("EpilogTimeout", SECONDS, "", "epilog_timeout"),
    Key("FirstJobId", number(1, 0x3FFFFFF), "1", "first_job_id"),
    Key("GresTypes", _GRES_TYPES, "", "gres_types"),
    Key("InteractiveStepOptions", default=Settings().interactive_step_options, field="interactive_step_options"),
    Key("JobAcctGatherFrequency", Kind(_task_interval), "30", "sample_interval", note="only the task interval"),
    Key("JobAcctGatherParams", FLAGS, "", "gather_parameters", note="only DisableGPUAcct and OverMemoryKill"),
    Key("JobFileAppend", ONE_ZERO, "0", "job_file_append"),
    Key("JobRequeue", ONE_ZERO, "1", "job_requeue"),
    Key("KillOnBadExit", ONE_ZERO, "0", "kill_on_bad_exit"),
    Key("KillWait", _DELAY, "30", "kill_wait"),
    Key("LaunchParameters", FLAGS, "", "launch_parameters", note="only use_interactive_step"),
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
    Key("MpiDefault", _MPI, "", "mpi_default", inert="(?!(mpi/)?(none|pmi2)$).+", note="srun serves PMI-1 and PMI-2"),
    Key("OverTimeLimit", limit(" min"), "0", "over_time_limit"),
    Key("PrivateData", _PRIVATE, "none", "private_data", note="cloud and events hide nothing"),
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
    Key("SelectTypeParameters", Kind(_select_parameters, _SELECT_FLAGS.show), "CR_Core_Memory", "select_parameters"),
    Key("SlurmctldDebug", LEVEL, "info", "controller_debug"),
    Key(
        "SlurmctldHost",
        Kind(_controllers),
        field="controller_host",
        aliases=("ControlMachine",),
        repeats=True,
        note="only the first: there are no backup controllers",
    ),
    Key("SlurmctldLogFile", field="controller_log_file"),
    Key("SlurmctldParameters", FLAGS, "", "controller_parameters"),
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
    Key("SlurmdParameters", FLAGS, "", "node_parameters"),
    Key("SlurmdPidFile", PATH, "/var/run/slurmd.pid", "node_pid_file"),
    Key("SlurmdPort", number(0, 65535), "6818", "node_port"),
    Key("SlurmdSpoolDir", PATH, "/var/spool/slurmd", "spool_dir"),
    Key("SlurmdTimeout", _DELAY, "300", "node_timeout"),
    Key("SlurmUser", NAME, "root", "slurm_user"),
    Key("SrunEpilog", field="srun_epilog"),
    Key("SrunPortRange", _SRUN_PORTS, "0-0", "srun_port_range"),
    Key("SrunProlog", field="srun_prolog"),
    Key("StateSaveLocation", PATH, "/var/spool", "state_save_location"),
    Key("TaskEpilog", field="task_epilog"),
    Key("TaskPlugin", Kind(_task_plugins), "", "task_plugins"),
    Key("TaskProlog", field="task_prolog"),
    Key("WaitTime", _DELAY, "0", "wait_time"),
]

_REFUSED = [
    Key("BurstBufferType", refused="(?!.*none$).+", note="jobs would start without their data staged"),
    Key("CliFilterPlugins", refused=".*lua.*", note="jobs would skip the site's Lua filter"),
    Key("FederationParameters", refused=".+", note="there are no federations"),
    Key("JobSubmitPlugins", refused=".*lua.*", note="jobs would skip the site's Lua rules"),
    Key("PlugStackConfig", refused=".+", note="jobs would run without their SPANK plugins"),
]

_WITHOUT_EFFECT = [
    Key("AccountingStorageType", _STORAGE, note="history is always kept, in the built-in store"),
    Key("AuthType", default="auth/munge", note="the kernel identifies users, and daemons share a cluster key"),
    Key("CredType", default="cred/munge", aliases=("CryptoType",)),
    Key("NamespaceType", aliases=("JobContainerType",)),
    *_defaulting(YES_NO, AllowSpecResourcesUsage=0, TrackWCKey=0, UsePAM=0),
    *_defaulting(LEVEL, SlurmctldSyslogDebug="", SlurmdSyslogDebug=""),
    *_defaulting(limit(" percent"), VSizeFactor=0),
    *_defaulting(limit(" usec"), EpilogMsgTime=2000),
    *_defaulting(SECONDS, AcctGatherNodeFreq=0, BatchStartTimeout=10, CompleteWait=0, GroupUpdateTime=600),
    *_defaulting(SECONDS, HealthCheckInterval=0, HealthCheckTimeout=60, InactiveLimit=0, MessageTimeout=10),
    *_defaulting(SECONDS, SchedulerTimeSlice=30, SlurmctldTimeout=120, TCPTimeout=2, UnkillableStepTimeout=60),
    *_defaulting(NUMBER, AccountingStoragePort=6819, EioTimeout=60, GroupUpdateForce=1),
    *_defaulting(NUMBER, JobCompPort=0, MaxDBDMsgs=10000, MaxJobId=67043328, TreeWidth=16),
    *_defaulting(NUMBER, PropagatePrioProcess=0, SlurmSchedLogLevel=0),
    *_defaulting(
        Kind(str),
        BcastExclude="/lib,/usr/lib,/lib64,/usr/lib64",
        CpuFreqGovernors="OnDemand,Performance,UserSpace",
        HashPlugin="hash/k12",
        HealthCheckNodeState="ANY",
        LogTimeFormat="iso8601_ms",
        PrEpPlugins="prep/script",
        ProctrackType="proctrack/cgroup",
        SlurmdUser="root",
        TmpFS="/tmp",
    ),
    *_unset("""
        AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost AccountingStorageParameters
        AccountingStoragePass AccountingStoreFlags AcctGatherEnergyType AcctGatherFilesystemType
        AcctGatherInterconnectType AcctGatherProfileType AuthAltParameters AuthAltTypes AuthInfo BackupAddr
        BackupController BcastParameters CertgenParameters CertgenType CertmgrParameters CertmgrType
        CliFilterParameters CpuFreqDef DataParserParameters DebugFlags GpuFreqDef HealthCheckProgram HttpParserType
        JobAcctGatherType JobCompHost JobCompLoc JobCompParams JobCompPass JobCompPassScript
        JobCompType JobCompUser LicenseParameters MCSParameters MCSPlugin MpiParams
        PluginDir PrEpParameters PriorityParameters PrioritySiteFactorParameters
        PrioritySiteFactorPlugin PrologFlags RebootProgram ResvEpilog
        ResvProlog ScronParameters SlurmctldAddr SlurmctldHttpAuthParameters
        SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg SlurmdHttpAuthParameters SlurmSchedLogFile
        SwitchParameters SwitchType TaskPluginParam TLSParameters
        TLSType TopologyParam UnkillableStepProgram UrlParserType X11Parameters
    """),
]

_RETIRED = retired("""
    AccountingStorageLoc AccountingStorageUser AccountingStoreJobComment AcctGatherInfinibandType CacheGroups
    CheckpointType ChosLoc CoreSpecPlugin DefaultStorageHost DefaultStorageLoc DefaultStoragePass DefaultStoragePort
    DefaultStorageType DefaultStorageUser DynAllocPort ExtSensorsFreq ExtSensorsType FastSchedule GetEnvTimeout
    JobCheckpointDir JobCredentialPrivateKey JobCredentialPublicCertificate KeepAliveTime LaunchType Layouts
    MemLimitEnforce MsgAggregationParams PowerParameters PowerPlugin RoutePlugin SallocDefaultCommand
    SbcastParameters SchedulerAuth SchedulerPort SchedulerRootFilter SlurmctldPlugstack SlurmdPlugstack
""")

SETTINGS = Table(
    "slurm.conf",
    "",
    *sorted(
        [*_SUPPORTED, *POLICY_KEYS, *POWER_KEYS, *METRICS_KEYS, *_REFUSED, *_WITHOUT_EFFECT, *_RETIRED],
        key=lambda key: key.name.lower(),
    ),
)
