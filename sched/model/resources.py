"""What is asked for, and what is held. Sizes are in MiB."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from msgspec import Meta

from batchyard.conf.records import Amount, Gres, Record

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Size = Annotated[int, Meta(ge=0, le=2**48)]


class Bits(int):
    """A set of small numbers. It has its own type because msgpack's integers stop at 64 bits."""

    __slots__ = ()


def ones(bits: int) -> Iterator[int]:
    """The members of a bit set, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Request(Record, frozen=True, cache_hash=True):
    """The shape of a job or step. Zero, None and empty all mean that the user did not say."""

    min_nodes: Count = 0
    max_nodes: Count = 0
    node_counts: tuple[Count, ...] = ()  # the only sizes allowed, from a list such as -N2,4,8
    ntasks: Count = 0
    ntasks_per_node: Count = 0
    ntasks_per_socket: Count = 0
    ntasks_per_core: Count = 0
    ntasks_per_gpu: Count = 0
    cpus_per_task: Count = 0
    cpus_per_gpu: Count = 0
    min_cpus: Count = 0
    mem_per_node: Size | None = None  # 0 asks for all of it
    mem_per_cpu: Size | None = None
    mem_per_gpu: Size | None = None
    gres_per_job: tuple[Gres, ...] = ()
    gres_per_node: tuple[Gres, ...] = ()
    gres_per_socket: tuple[Gres, ...] = ()
    gres_per_task: tuple[Gres, ...] = ()
    by_gpus_per_node: bool = False  # and not by --gres, which sets no SLURM_GPUS_PER_NODE
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()  # the node of each task, for the arbitrary distribution
    constraint: str = ""
    prefer: str = ""
    tmp_disk: Size = 0
    sockets_per_node: Count = 0
    cores_per_socket: Count = 0
    threads_per_core: Count = 0
    exclusive: str = ""  # or NODE, USER
    overcommit: bool = False
    contiguous: bool = False
    spread: bool = False
    use_min_nodes: bool = False

    @property
    def gres(self) -> tuple[Gres, ...]:
        return self.gres_per_job + self.gres_per_node + self.gres_per_socket + self.gres_per_task


NO_BITS = Bits()


class Part(Record, frozen=True):
    """Part of one GPU, counted as a fraction (`gpu`), in shards (`shard`) or in MPS shares (`mps`)."""

    device: int  # its position in the node's hardware
    name: str
    amount: Amount
    whole: int = 1  # what all of that GPU comes to


class Resources(Record, frozen=True):
    """Part of one node. A device's bit is its position in the node's hardware; a counter's key is "name:type"."""

    cpus: Bits = NO_BITS
    memory: int = 0
    devices: Bits = NO_BITS
    counters: dict[str, int] = {}
    parts: tuple[Part, ...] = ()  # of GPUs that are not among `devices`

    def without(self, parts: Iterable["Resources"]) -> "Resources":
        cpus, memory, devices, counters = int(self.cpus), self.memory, int(self.devices), self.counters
        for part in parts:
            cpus, memory, devices = cpus & ~part.cpus, memory - part.memory, devices & ~part.devices
            if part.counters:
                counters = {key: count - part.counters.get(key, 0) for key, count in counters.items()}
        return Resources(Bits(cpus), memory, Bits(devices), counters)


class Holding(Record, frozen=True):
    """Generic resources of one name and type, in words that outlive the configuration."""

    name: str
    type: str = ""
    count: int = 1
    indexes: tuple[int, ...] = ()  # empty for a counter


class Share(Record, frozen=True):
    """What a job or step has on one node."""

    node: str
    tasks: int = 1
    resources: Resources = Resources()
    gres: tuple[Holding, ...] = ()

    @property
    def cpu_count(self) -> int:
        return self.resources.cpus.bit_count()


Placement = tuple[Share, ...]
