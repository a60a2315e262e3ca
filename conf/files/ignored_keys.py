"""The global keys of slurm.conf that nothing reads, each with the reason that this is harmless, or with the loss.

A key that only tunes another is harmless: the loss is reported once, for the key that turns the feature on.
"""

from batchyard.conf.files.key_table import Key, retired_keys
from batchyard.conf.files.parameters import NO_CLOCKS, PROLOG
from batchyard.conf.files.support import OFF, UNKNOWN, Support, SupportByValue, harmless, loss, same_support
from batchyard.conf.files.value_types import (
    FLAGS,
    LOG_LEVEL,
    NUMBER_OR_UNLIMITED,
    SECONDS,
    YES_NO,
    ValueType,
    number,
    number_or_unlimited,
    respelling,
)

NO_BACKUP = loss("no backup controller takes over when the first fails")
NO_PORT = harmless("nodes call the controller, and open no port")
NO_SPANK = loss("jobs run without their SPANK plugins")

_BUILT_IN_STORE = harmless("history and accounts are in the built-in store; `sacctmgr load` brings accounts over")
_OWN_AUTHENTICATION = harmless("the kernel identifies users, and daemons share a cluster key")
_OWN_ENCRYPTION = harmless("what daemons and srun send between hosts is always encrypted, with CURVE")
_NO_TOKENS = harmless("no token is accepted, so nobody gets in by one")
_NO_PLUGINS = harmless("nothing is loaded as a plugin")
_OWN_TIMEOUTS = harmless("requests and launches are repeated until they are answered")
_NO_PROFILES = harmless("energy, network and file system use and profiles are not recorded, which changes no job")
_LOGGING = harmless("each daemon has one log, in one format")
_FRESH_GROUPS = harmless("a user's groups come with each request")
_ONE_CONTROLLER = harmless("all hosts call the first SlurmctldHost")
_STORAGE = ValueType(
    str, respell=respelling(filetxt="accounting_storage/slurmdbd", mysql="accounting_storage/slurmdbd")
)


def _only_tunes(key: str) -> Support:
    return harmless(f"it only tunes {key}")


def _unchecked_keys(names: str, support: Support) -> list[Key]:
    """Keys without a default, whose values go unchecked."""
    return [Key(name, support=support) for name in names.split()]


def _plugin_key(name: str, support: Support) -> Key:
    return Key(name, support=support, values={"none": OFF})


def _list_key(name: str, values: SupportByValue, others: Support = UNKNOWN) -> Key:
    return Key(name, support=others, values=values, is_list=True)


_HARMLESS = [
    Key("AccountingStoragePort", NUMBER_OR_UNLIMITED, "6819", support=_BUILT_IN_STORE),
    Key("AccountingStorageType", _STORAGE, support=_BUILT_IN_STORE),
    Key("MaxDBDMsgs", NUMBER_OR_UNLIMITED, "10000", support=_BUILT_IN_STORE),
    *_unchecked_keys(
        "AccountingStorageBackupHost AccountingStorageHost AccountingStorageParameters AccountingStoragePass",
        _BUILT_IN_STORE,
    ),
    Key("AuthType", default="auth/munge", support=_OWN_AUTHENTICATION),
    Key("CredType", default="cred/munge", aliases=("CryptoType",), support=_OWN_AUTHENTICATION),
    Key("HashPlugin", default="hash/k12", support=_OWN_AUTHENTICATION),
    Key("AuthInfo", support=_OWN_AUTHENTICATION),
    *_unchecked_keys("AuthAltParameters AuthAltTypes SlurmctldHttpAuthParameters SlurmdHttpAuthParameters", _NO_TOKENS),
    *_unchecked_keys(
        "CertgenParameters CertgenType CertmgrParameters CertmgrType TLSParameters TLSType", _OWN_ENCRYPTION
    ),
    *_unchecked_keys("HttpParserType PluginDir UrlParserType", _NO_PLUGINS),
    Key("BatchStartTimeout", SECONDS, "10", support=_OWN_TIMEOUTS),
    Key("MessageTimeout", SECONDS, "10", support=_OWN_TIMEOUTS),
    Key("TCPTimeout", SECONDS, "2", support=_OWN_TIMEOUTS),
    Key("AcctGatherNodeFreq", SECONDS, "0", support=_NO_PROFILES),
    *_unchecked_keys(
        "AcctGatherEnergyType AcctGatherFilesystemType AcctGatherInterconnectType AcctGatherProfileType", _NO_PROFILES
    ),
    Key("LogTimeFormat", default="iso8601_ms", support=_LOGGING),
    Key("SlurmctldSyslogDebug", LOG_LEVEL, support=_LOGGING),
    Key("SlurmdSyslogDebug", LOG_LEVEL, support=_LOGGING),
    Key("SlurmSchedLogFile", support=_LOGGING),
    Key("SlurmSchedLogLevel", NUMBER_OR_UNLIMITED, "0", support=_LOGGING),
    Key("GroupUpdateForce", NUMBER_OR_UNLIMITED, "1", support=_FRESH_GROUPS),
    Key("GroupUpdateTime", SECONDS, "600", support=_FRESH_GROUPS),
    Key("BackupAddr", support=_ONE_CONTROLLER),
    Key("SlurmctldAddr", support=_ONE_CONTROLLER),
    Key("SlurmctldTimeout", SECONDS, "120", support=_ONE_CONTROLLER),
    Key("AllowSpecResourcesUsage", YES_NO, "0", support=_only_tunes("CoreSpecCount")),
    Key("CliFilterParameters", support=_only_tunes("CliFilterPlugins")),
    Key("HealthCheckInterval", SECONDS, "0", support=_only_tunes("HealthCheckProgram")),
    Key("HealthCheckNodeState", default="ANY", support=_only_tunes("HealthCheckProgram")),
    Key("HealthCheckTimeout", SECONDS, "60", support=_only_tunes("HealthCheckProgram")),
    Key("JobCompPort", NUMBER_OR_UNLIMITED, "0", support=_only_tunes("JobCompType")),
    *_unchecked_keys(
        "JobCompHost JobCompLoc JobCompParams JobCompPass JobCompPassScript JobCompUser", _only_tunes("JobCompType")
    ),
    Key("MCSParameters", support=_only_tunes("MCSPlugin")),
    Key("PrEpParameters", support=_only_tunes("PrEpPlugins")),
    Key("PrioritySiteFactorParameters", support=_only_tunes("PrioritySiteFactorPlugin")),
    Key("SchedulerTimeSlice", SECONDS, "30", support=_only_tunes("PreemptMode=GANG")),
    Key("SwitchParameters", support=_only_tunes("SwitchType")),
    Key("X11Parameters", support=harmless("each step has an authority file of its own")),
    Key("CompleteWait", SECONDS, "0", support=harmless("it only changes which nodes are free when a job is placed")),
    Key("CpuFreqGovernors", default="OnDemand,Performance,UserSpace", support=harmless(NO_CLOCKS)),
    Key("DataParserParameters", support=harmless("--json has one format")),
    Key(
        "EioTimeout",
        NUMBER_OR_UNLIMITED,
        "60",
        support=harmless("a step's streams close when its last process has gone"),
    ),
    Key(
        "EpilogMsgTime",
        number_or_unlimited(" usec"),
        "2000",
        support=harmless("the controller takes reports in batches"),
    ),
    Key(
        "InactiveLimit",
        SECONDS,
        "0",
        support=harmless("the job of a dead srun or salloc is cancelled at once, but that of a stopped one stays"),
    ),
    Key("JobAcctGatherType", support=harmless("the use of every task is always sampled")),
    Key("LicenseParameters", support=harmless("there are no remote licences")),
    Key(
        "MaxJobId", NUMBER_OR_UNLIMITED, "67043328", support=harmless("job ids go on rising, and are never used twice")
    ),
    Key("PriorityParameters", support=harmless("neither PriorityType has parameters")),
    Key("ProctrackType", default="proctrack/cgroup", support=harmless("no process can leave its step")),
    Key("SlurmdUser", default="root", support=harmless("slurmd runs as the user who starts it")),
    Key("TmpFS", default="/tmp", support=harmless("a node's TmpDisk is taken as the conf gives it")),
    Key("TrackWCKey", YES_NO, "0", support=harmless("a job's WCKey is always recorded")),
    Key("TreeWidth", NUMBER_OR_UNLIMITED, "16", support=harmless("the controller talks to every node itself")),
    Key(
        "UnkillableStepTimeout",
        SECONDS,
        "60",
        support=harmless("a job keeps its resources until its last process has gone"),
    ),
]

_LOSSES = [
    Key("AccountingStorageExternalHost", support=loss("no slurmdbd gets this cluster's records")),
    Key("BackupController", support=NO_BACKUP),
    _plugin_key("BurstBufferType", loss("jobs start without their data staged")),
    Key("CpuFreqDef", support=loss(NO_CLOCKS)),
    Key("FederationParameters", support=loss("there are no federations")),
    Key("GpuFreqDef", support=loss("GPU clocks are left as they are")),
    Key("HealthCheckProgram", support=loss("it never runs, so a sick node goes on taking jobs")),
    _plugin_key("JobCompType", loss("no record of a finished job is sent there; sacct has them")),
    _plugin_key("MCSPlugin", loss("jobs with different labels share nodes, and their users see each other's jobs")),
    _plugin_key("NamespaceType", loss("jobs share /tmp and /dev/shm, and what they leave there stays"))._replace(
        aliases=("JobContainerType",)
    ),
    Key("PlugStackConfig", support=NO_SPANK),
    _plugin_key("PrioritySiteFactorPlugin", loss("priorities lack the site's factor")),
    Key("PropagatePrioProcess", number(0, 2), "0", support=loss("tasks have the nice value of slurmd")),
    Key("RebootProgram", support=loss("it never runs, and a request for a reboot is refused")),
    *_unchecked_keys(
        "SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg", loss("it does not run when the controller starts or stops")
    ),
    _plugin_key("SwitchType", loss("jobs get no network or IMEX channel of their own")),
    Key("UnkillableStepProgram", support=loss("it does not run when a process cannot be killed")),
    Key("UsePAM", YES_NO, "0", support=loss("PAM neither admits jobs nor sets their resource limits")),
    Key("VSizeFactor", number_or_unlimited(" percent"), "0", support=loss("virtual memory is not limited")),
]

_BY_VALUE = [
    _list_key(
        "AccountingStoreFlags",
        {
            **same_support("job_comment job_extra", harmless("it is always kept")),
            **same_support("job_env job_script", loss("it is kept only until MinJobAge after the job's end")),
            "no_stdio": harmless("the paths of a job's streams are kept all the same"),
        },
    ),
    _list_key(
        "CliFilterPlugins",
        {
            "cli_filter/none": OFF,
            "cli_filter/lua": loss("jobs skip the site's Lua filter"),
            "cli_filter/syslog": loss("submissions are not written to syslog"),
            "cli_filter/user_defaults": loss("jobs do not get the options in ~/.slurm/defaults"),
        },
        others=loss("jobs skip this filter"),
    ),
    _list_key(
        "DebugFlags",
        {"AuditRPCs": loss("requests are not logged with their senders")},
        others=harmless("SlurmctldDebug and SlurmdDebug alone choose what is logged"),
    ),
    _list_key(
        "JobSubmitPlugins",
        {
            "job_submit/lua": loss("jobs skip the site's Lua rules"),
            "job_submit/all_partitions": loss("a job that names no partition goes only to the default one"),
            "job_submit/require_timelimit": loss("a job without a time limit is accepted"),
        },
        others=loss("jobs skip this plugin's rules"),
    ),
    _list_key("PrEpPlugins", {"prep/script": harmless("prologs and epilogs always run")})._replace(
        default="prep/script"
    ),
    _list_key("PrologFlags", PROLOG)._replace(type=FLAGS, field="prolog_flags"),
    _list_key(
        "ScronParameters",
        {"enable": loss("there is no scrontab, so its jobs never run"), "explicit_scancel": _only_tunes("scrontab")},
    ),
    _list_key(
        "TopologyParam",
        {
            **same_support("RoutePart RouteTree", harmless("the controller talks to every node itself")),
            **same_support(
                "BlockAsNodeRank SwitchAsNodeRank",
                harmless("tasks are always ranked in the topology's order, and lists of nodes are sorted by name"),
            ),
            "Dragonfly": loss("a job is kept to few leaf switches, and not spread over many"),
            "TopoMaxSizeUnroll": harmless("every size in a range of nodes is tried"),
            "TopoOptional": loss("a job never spans nodes that have no switch in common"),
        },
    ),
]

_RETIRED = [
    *retired_keys("""
        AccountingStorageLoc AccountingStorageUser AccountingStoreJobComment AcctGatherInfinibandType CacheGroups
        DefaultStorageHost DefaultStorageLoc DefaultStoragePass DefaultStoragePort DefaultStorageType
        DefaultStorageUser DynAllocPort ExtSensorsFreq ExtSensorsType FastSchedule GetEnvTimeout JobCheckpointDir
        JobCredentialPrivateKey JobCredentialPublicCertificate KeepAliveTime LaunchType Layouts MsgAggregationParams
        PowerParameters RoutePlugin SbcastParameters SchedulerAuth SchedulerPort SchedulerRootFilter
    """),
    *retired_keys(
        "CheckpointType ChosLoc CoreSpecPlugin PowerPlugin SlurmctldPlugstack SlurmdPlugstack",
        loss("jobs run without it"),
    ),
    *retired_keys("MemLimitEnforce", loss("jobs may pass their memory; write JobAcctGatherParams=OverMemoryKill")),
    *retired_keys("SallocDefaultCommand", loss("salloc starts a shell; write LaunchParameters=use_interactive_step")),
]

IGNORED_KEYS = [*_HARMLESS, *_LOSSES, *_BY_VALUE, *_RETIRED]
