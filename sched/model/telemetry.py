"""How busy GPUs are, as slurmd reports it to its supervisors and to the controller.

A value of None is one that the driver does not tell.
"""

from batchyard.conf.records import Record
from batchyard.sched.model.step import StepKey

IDLE_BELOW = 5  # percent; a GPU that is less busy counts as idle


class GpuUtilization(Record, frozen=True, array_like=True, gc=False):
    """What the controller knows of a GPU's load. slurmd reports only the changes that matter."""

    device: int  # the GPU's position among the node's devices
    busy: int | None = None  # percent of the time
    memory: int | None = None  # MiB
    idle_since: float = 0  # by its node's clock; 0 unless it is idle


class GpuProcess(Record, frozen=True, array_like=True, gc=False):
    """A compute process on a GPU. Its name, uid and job are known only if slurmd can see the process."""

    device: int  # the GPU's position among the node's devices
    pid: int
    memory: int = 0  # MiB
    name: str = ""
    uid: int | None = None
    job: int | None = None  # the job that it appears to belong to
    in_container: bool = False  # slurmd is in one, so the pid is the host's and means nothing to slurmd


class GpuLoad(Record, frozen=True):
    """The load on a GPU at one moment, of one process or of all."""

    busy: int | None = None  # percent of the time
    memory: int | None = None  # bytes


class GpuReading(Record, frozen=True):
    """What the driver says of one GPU at one moment."""

    load: GpuLoad
    processes: dict[int, GpuLoad] | None = None  # by pid; None where their loads cannot be told apart
    compute: dict[int, int | None] = {}  # the bytes that each compute process holds, by its pid on the host
    same_pids: bool = False  # the host's pids are also slurmd's, which they are not in a container


class GpuReadings(Record, frozen=True, tag="Readings"):
    """The readings of all the node's GPUs, which slurmd sends to the supervisor of each step."""

    key: StepKey
    gpus: dict[int, GpuReading]  # by position
    for_job: bool  # this step counts the time of the job's whole GPUs; only one does, so that none is counted twice
