"""What every supervisor of a node knows, and the layout of its folder in the spool."""

import re

from batchyard.conf.records import CgroupConf, Device, Record, Settings
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import StepKey, StepResult

CONTROL, RESULT_FILE, SCRIPT = "control", "result", "slurm_script"
HOOK_OUTPUT = "output"  # the end of what a prolog or epilog wrote, if it failed
SUPERVISOR_PID = "supervisor"  # under OverMemoryKill, a link whose target is that number
MARKER = "BATCHYARD_STEP"  # in each task's environment: its folder, by which it is found if its supervisor is lost


class CgroupHierarchy(Record, frozen=True):
    """A cgroup beneath which jobs get theirs."""

    version: str
    folder: str
    controllers: tuple[str, ...]


class NodeContext(Record, frozen=True):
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
    hierarchies: tuple[CgroupHierarchy, ...] = ()
    cgroup: CgroupConf = CgroupConf()
    memory: int = 0  # RealMemory
    switches: tuple[str, ...] = ()  # above the node, from the top down
    counts_swap: bool = True  # False where the kernel has no swap accounting, and the machine no swap
    scope: str = ""  # the cgroup of the systemd scope that holds the node's jobs, if there is one
    virtual_nodes: tuple[str, ...] = ()  # if this node is one: the names that must lead to this machine in jobs
    host_aliases: str = ""  # the file for HOSTALIASES, where that is how they do


def not_started(key: StepKey, cause: str) -> StepResult:
    """The node is to blame, and nothing of the step has run. So it can be launched again, here or elsewhere."""
    return StepResult(key, Exit(1), lost=True, failure=cause)


def spool_failure(key: StepKey, error: OSError) -> StepResult:
    return not_started(key, f"SlurmdSpoolDir cannot be written: {error.strerror or error}")


def step_directory_name(key: StepKey) -> str:
    return f"job{key.job}.{key.run}.{key.step}"


def parse_step_directory_name(name: str) -> StepKey | None:
    match = re.fullmatch(r"job(\d+)\.(\d+)\.(-?\d+)", name)
    return StepKey(*map(int, match.groups())) if match else None
