"""How busy accelerators are. None is what a driver does not tell."""

from batchyard.conf.records import Record
from batchyard.sched.model.step import StepKey

IDLE_BELOW = 5  # percent


class GpuUtilization(Record, frozen=True, array_like=True, gc=False):
    """What the controller knows of a GPU. It hears only of changes that matter."""

    device: int  # its position in the node's hardware
    busy: int | None = None  # percent of the time
    memory: int | None = None  # MiB
    idle_since: float = 0  # by its node's clock; 0 unless it is idle


class GpuProcess(Record, frozen=True, array_like=True, gc=False):
    """A compute process on a GPU."""

    device: int  # the GPU's position
    pid: int
    memory: int = 0  # MiB
    name: str = ""  # these three are known only if slurmd can see the process
    uid: int | None = None
    job: int | None = None  # that it appears to belong to
    in_container: bool = False  # slurmd is, so the pid is the host's


class GpuLoad(Record, frozen=True):
    """On a GPU, at one moment."""

    busy: int | None = None
    memory: int | None = None  # bytes


class GpuReading(Record, frozen=True):
    load: GpuLoad
    processes: dict[int, GpuLoad] | None = None  # by pid; None where their load cannot be told apart
    compute: dict[int, int | None] = {}  # the bytes that each compute process holds, by its pid on the host
    same_pids: bool = False  # the host's pids are also ours, which they are not in a container


class GpuReadings(Record, frozen=True, tag="Readings"):
    """What a node daemon tells each of its supervisors."""

    key: StepKey
    gpus: dict[int, GpuReading]  # by position
    for_job: bool  # one step of a job counts the time of the job's whole GPUs, so that none is counted twice
