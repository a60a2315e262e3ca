"""The keys of cgroup.conf."""

from batchyard.conf.files.key_table import Key, KeyTable, retired_keys
from batchyard.conf.files.support import harmless, loss
from batchyard.conf.files.value_types import MEBIBYTES, NUMBER_OR_UNLIMITED, PERCENT, boolean, choice, number

_BOOLEAN = boolean("yes", "no")
_OWN_CGROUP = harmless("slurmd finds its cgroups, and turns on the controllers that it needs")
_OWN_SCOPE = harmless("slurmd asks systemd for a scope, and uses its own cgroup if it gets none")

CGROUP = KeyTable(
    "cgroup.conf",
    "",
    Key("AllowedRAMSpace", PERCENT, "100", "allowed_ram_space"),
    Key("AllowedSwapSpace", PERCENT, "0", "allowed_swap_space"),
    Key("CgroupJobIdPaths", _BOOLEAN, "no", support=harmless("it only names the cgroups")),
    Key("CgroupMountpoint", default="/sys/fs/cgroup", support=_OWN_CGROUP),
    Key("CgroupPlugin", choice("autodetect", "cgroup/v1", "cgroup/v2", "disabled"), "autodetect", "plugin"),
    Key(
        "CgroupSlice", default="system.slice", support=loss("jobs are not put in this slice, so its limits do not hold")
    ),
    Key("ConstrainCores", _BOOLEAN, "no", "constrain_cores"),
    Key("ConstrainDevices", _BOOLEAN, "no", "constrain_devices"),
    Key("ConstrainRAMSpace", _BOOLEAN, "no", "constrain_ram_space"),
    Key("ConstrainSwapSpace", _BOOLEAN, "no", "constrain_swap_space"),
    Key("EnableControllers", _BOOLEAN, "no", support=_OWN_CGROUP),
    Key("EnableExtraControllers", support=loss("the cgroups of jobs lack these controllers")),
    Key("IgnoreSystemd", _BOOLEAN, "no", support=_OWN_SCOPE),
    Key("IgnoreSystemdOnFailure", _BOOLEAN, "no", support=_OWN_SCOPE),
    Key("MaxRAMPercent", PERCENT, "100", "max_ram_percent"),
    Key("MaxSwapPercent", PERCENT, "100", "max_swap_percent"),
    Key("MemorySwappiness", number(high=100), "", "memory_swappiness"),
    Key("MinRAMSpace", MEBIBYTES._replace(format="{}MB".format), "30", "min_ram_space"),
    Key("SignalChildrenProcesses", _BOOLEAN, "no", support=harmless("a signal to a step reaches all its processes")),
    Key("SystemdTimeout", NUMBER_OR_UNLIMITED._replace(format="{} ms".format), "1000", support=_OWN_SCOPE),
    *retired_keys(
        "AllowedDevicesFile AllowedKmemSpace CgroupAutomount CgroupReleaseAgentDir MaxKmemPercent MinKmemSpace"
    ),
    *retired_keys("ConstrainKmemSpace", loss("kernel memory has no limit of its own")),
    *retired_keys("TaskAffinity", loss("tasks are not bound; write TaskPlugin=task/affinity in slurm.conf")),
)
