"""The keys of cgroup.conf."""

from batchyard.conf.files.keys import ALWAYS, Key, Table, retired
from batchyard.conf.files.values import MEBIBYTES, NUMBER, PERCENT, boolean, choice

_BOOLEAN = boolean("yes", "no")

CGROUP = Table(
    "cgroup.conf",
    "",
    Key("AllowedRAMSpace", PERCENT, "100", "allowed_ram_space", inert=ALWAYS),
    Key("AllowedSwapSpace", PERCENT, "0"),
    Key("CgroupJobIdPaths", _BOOLEAN, "no"),
    Key("CgroupMountpoint", default="/sys/fs/cgroup"),
    Key("CgroupPlugin", choice("autodetect", "cgroup/v1", "cgroup/v2", "disabled"), "autodetect", "plugin"),
    Key("CgroupSlice", default="system.slice"),
    Key("ConstrainCores", _BOOLEAN, "no", "constrain_cores", inert=ALWAYS),
    Key("ConstrainDevices", _BOOLEAN, "no", "constrain_devices"),
    Key("ConstrainRAMSpace", _BOOLEAN, "no", "constrain_ram_space", inert=ALWAYS),
    Key("ConstrainSwapSpace", _BOOLEAN, "no", "constrain_swap_space", inert=ALWAYS),
    Key("EnableControllers", _BOOLEAN, "no"),
    Key("EnableExtraControllers"),
    Key("IgnoreSystemd", _BOOLEAN, "no"),
    Key("IgnoreSystemdOnFailure", _BOOLEAN, "no"),
    Key("MaxRAMPercent", PERCENT, "100", "max_ram_percent", inert=ALWAYS),
    Key("MaxSwapPercent", PERCENT, "100"),
    Key("MemorySwappiness", NUMBER),
    Key("MinRAMSpace", MEBIBYTES._replace(show="{}MB".format), "30"),
    Key("SignalChildrenProcesses", _BOOLEAN, "no"),
    Key("SystemdTimeout", NUMBER._replace(show="{} ms".format), "1000"),
    *retired("""
        AllowedDevicesFile AllowedKmemSpace CgroupAutomount CgroupReleaseAgentDir ConstrainKmemSpace MaxKmemPercent
        MinKmemSpace TaskAffinity
    """),
)
