"""What slurmd and its supervisors agree on: the node's description, a step's directory, and how a launch fails.

Supervisors outlive an upgrade of slurmd, so the names of the directory and of its files must not change.
"""

import os
import re

from msgspec import field

from batchyard.conf.records import CgroupConf, Device, OciConf, Record, Settings
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import StepKey, StepResult

# The files in a step's directory, which is in the spool.
CONTROL_SOCKET = "control"  # the supervisor listens on it for slurmd
RESULT_FILE = "result"  # made before anything runs, and filled when all has ended
SCRIPT_FILE = "slurm_script"  # the batch script
HOOK_OUTPUT_FILE = "output"  # the end of what a prolog or epilog wrote, if it failed
SUPERVISOR_PID_LINK = "supervisor"  # under OverMemoryKill, a symbolic link whose target is the supervisor's pid

# Each task has its step's directory in this variable, by which it is found if its supervisor is lost.
STEP_VARIABLE = "BATCHYARD_STEP"


class CgroupHierarchy(Record, frozen=True):
    """A cgroup beneath which jobs get theirs."""

    version: str  # cgroups.V1 or cgroups.V2
    directory: str = field(name="folder")
    controllers: tuple[str, ...]


class NodeContext(Record, frozen=True):
    """All that a supervisor knows of its node. slurmd sends it to slurmstepd once, so no supervisor reads a conf."""

    conf: str  # the path of slurm.conf
    settings: Settings
    spool: str
    node: str = CONTROLLER
    devices: tuple[Device, ...] = ()
    # How a step is kept from the devices that it does not hold: by a cgroup version, by masks, or, if empty, not.
    device_confinement: str = field(name="confinement", default="")
    cpu_numbers: tuple[int, ...] = ()  # the kernel's number for each of Slurm's CPU ids
    cpus_per_core: int = 1
    cpus_per_socket: int = 1
    commands_directory: str = field(name="commands", default="")  # holds links to sbatch, srun and the others
    hierarchies: tuple[CgroupHierarchy, ...] = ()
    cgroup: CgroupConf = CgroupConf()
    memory: int = 0  # RealMemory
    counts_swap: bool = True  # False where the kernel has no swap accounting, and the machine no swap
    scope: str = ""  # the cgroup of the systemd scope that holds the node's jobs, if there is one
    virtual_nodes: tuple[str, ...] = ()  # on a virtual cluster, the names that must lead to this machine in jobs
    host_aliases: str = ""  # the file for HOSTALIASES, where that is what makes those names resolve
    oci: OciConf | None = None

    def step_directory(self, key: StepKey) -> str:
        return os.path.join(self.spool, step_directory_name(key))

    def kernel_cpu(self, cpu_id: int) -> int:
        """The kernel's number for one of Slurm's CPU ids. A virtual node may have more CPUs than the machine."""
        return self.cpu_numbers[cpu_id % len(self.cpu_numbers)]


def step_directory_name(key: StepKey) -> str:
    return f"job{key.job}.{key.run}.{key.step}"


def parse_step_directory_name(name: str) -> StepKey | None:
    """None for the spool's other entries."""
    match = re.fullmatch(r"job(\d+)\.(\d+)\.(-?\d+)", name)
    return StepKey(*map(int, match.groups())) if match else None


def node_failure(key: StepKey, cause: str) -> StepResult:
    """The node is to blame, and nothing of the step has run. So the step can be launched again, here or elsewhere."""
    return StepResult(key, Exit(1), lost=True, failure=cause)


def spool_failure(key: StepKey, error: OSError) -> StepResult:
    return node_failure(key, f"SlurmdSpoolDir cannot be written: {error.strerror or error}")


def describe_error(error: Exception) -> str:
    """The error as valid UTF-8, which a result needs, even if it names a file whose name is not."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror
        if error.filename:
            text = f"{os.fsdecode(error.filename)}: {text}"
    return os.fsencode(text).decode(errors="backslashreplace")
