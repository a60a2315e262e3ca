"""What every supervisor of a node knows, and the layout of its folder in the spool."""

import errno
import re

from batchyard.conf.records import CgroupConf, Device, Record, Settings
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import Result, StepKey

CONTROL, RESULT, SCRIPT = "control", "result", "slurm_script"
MARKER = "BATCHYARD_STEP"  # in each task's environment: its folder, by which it is found if its supervisor is lost
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class Hierarchy(Record, frozen=True):
    """A cgroup beneath which jobs get theirs."""

    version: str
    folder: str
    controllers: tuple[str, ...]


class Context(Record, frozen=True):
    conf: str
    settings: Settings
    spool: str
    node: str = CONTROLLER
    devices: tuple[Device, ...] = ()
    confinement: str = ""  # how other devices are put out of reach, if they are
    cpu_numbers: tuple[int, ...] = ()  # the kernel's number for each of Slurm's CPU ids
    cpus_per_core: int = 1
    cpus_per_socket: int = 1
    commands: str = ""
    hierarchies: tuple[Hierarchy, ...] = ()
    cgroup: CgroupConf = CgroupConf()
    memory: int = 0  # RealMemory
    switches: tuple[str, ...] = ()  # above the node, from the top down
    counts_swap: bool = True  # False where the kernel has no swap accounting, and the machine no swap


def spool_failure(context: Context, key: StepKey, error: OSError) -> Result:
    """The job is not to blame, so it may run elsewhere. The next one would meet a bad disk too."""
    fault = f"SlurmdSpoolDir cannot be written: {error.strerror}" if error.errno in _DISK_FAULTS else ""
    failure = f"cannot start it in {context.spool}: {error.strerror or error}"
    return Result(key, Exit(1), lost=True, failure=failure, node_fault=fault)


def entry_name(key: StepKey) -> str:
    return f"job{key.job}.{key.run}.{key.step}"


def entry_key(name: str) -> StepKey | None:
    match = re.fullmatch(r"job(\d+)\.(\d+)\.(-?\d+)", name)
    return StepKey(*map(int, match.groups())) if match else None
