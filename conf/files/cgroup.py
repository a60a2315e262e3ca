"""The keys of cgroup.conf."""

from batchyard.conf.files.keys import Key, Table, retired
from batchyard.conf.files.values import MEBIBYTES, NUMBER, PERCENT, boolean, choice, number

_BOOLEAN = boolean("yes", "no")

CGROUP = Table(
    "cgroup.conf",
    "",
    Key("AllowedRAMSpace", PERCENT, "100", "allowed_ram_space"),
    Key("AllowedSwapSpace", PERCENT, "0", "allowed_swap_space"),
    Key("CgroupJobIdPaths", _BOOLEAN, "no"),
    Key("CgroupMountpoint", default="/sys/fs/cgroup"),
    Key("CgroupPlugin", choice("autodetect", "cgroup/v1", "cgroup/v2", "disabled"), "autodetect", "plugin"),
    Key("CgroupSlice", default="system.slice"),
    Key("ConstrainCores", _BOOLEAN, "no", "constrain_cores"),
    Key("ConstrainDevices", _BOOLEAN, "no", "constrain_devices"),
    Key("ConstrainRAMSpace", _BOOLEAN, "no", "constrain_ram_space"),
    Key("ConstrainSwapSpace", _BOOLEAN, "no", "constrain_swap_space"),
    Key("EnableControllers", _BOOLEAN, "no"),
    Key("EnableExtraControllers"),
    Key("IgnoreSystemd", _BOOLEAN, "no"),
    Key("IgnoreSystemdOnFailure", _BOOLEAN, "no"),
    Key("MaxRAMPercent", PERCENT, "100", "max_ram_percent"),
    Key("MaxSwapPercent", PERCENT, "100", "max_swap_percent"),
    Key("MemorySwappiness", number(high=100), "", "memory_swappiness"),
    Key("MinRAMSpace", MEBIBYTES._replace(show="{}MB".format), "30", "min_ram_space"),
    Key("SignalChildrenProcesses", _BOOLEAN, "no"),
    Key("SystemdTimeout", NUMBER._replace(show="{} ms".format), "1000"),
    *retired("""
        AllowedDevicesFile AllowedKmemSpace CgroupAutomount CgroupReleaseAgentDir ConstrainKmemSpace MaxKmemPercent
        MinKmemSpace TaskAffinity
    """),
)
