"""What cgroup.conf makes of a job's or step's resources: the files to write in its cgroup, in their order."""

from batchyard.conf.records import CgroupConf, Settings
from batchyard.daemon.slurmstepd.containment.cgroups import V1, V2

SWAP_FILE = {V1: "memory.memsw.limit_in_bytes", V2: "memory.swap.max"}
OOM_FILE = {V1: "memory.oom_control", V2: "memory.events"}
_MEBIBYTE = 1 << 20


def counts_memory(settings: Settings) -> bool:
    return any(flag.endswith("memory") for flag in settings.select_parameters)


def memory_files(version: str, conf: CgroupConf, allocated: int, node_memory: int) -> dict[str, int]:
    """Sizes are in MiB. What was allocated no memory gets the upper bounds."""

    def bounded(percent: float, ceiling: float) -> int:
        most = node_memory * ceiling / 100
        return int(_MEBIBYTE * max(conf.min_ram_space, min(allocated * percent / 100, most) if allocated else most))

    share = conf.allowed_ram_space if conf.constrain_ram_space else 100
    ram, with_swap = (
        bounded(share, conf.max_ram_percent),
        bounded(share + conf.allowed_swap_space, conf.max_swap_percent),
    )
    if not conf.constrain_ram_space:
        ram = with_swap
    elif conf.constrain_swap_space:
        ram = min(ram, with_swap)
    soft = min(allocated * _MEBIBYTE, ram)
    if version == V2:  # not memory.high, above which a job without swap would crawl for ever
        return {"memory.max": ram, "memory.low": soft} | (
            {SWAP_FILE[V2]: with_swap - ram} if conf.constrain_swap_space else {}
        )
    files = {"memory.use_hierarchy": 1, "memory.limit_in_bytes": ram, "memory.soft_limit_in_bytes": soft or ram}
    if conf.constrain_swap_space:
        files[SWAP_FILE[V1]] = with_swap
        if conf.memory_swappiness is not None:
            files["memory.swappiness"] = conf.memory_swappiness
    return files
