"""What is asked for, and what is held. Sizes are in MiB."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta, field
from msgspec.structs import replace

from batchyard.conf.records import Amount, Device, Gres, Record
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.bitmaps import NO_BITS, Bits

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Size = Annotated[int, Meta(ge=0, le=2**48)]


class ResourceRequest(Record, frozen=True, cache_hash=True):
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
    switches: Count = 0  # the most leaf switches
    oversubscribe: bool = False
    use_min_nodes: bool = False
    gpu_memory: Size = 0  # that each GPU must have
    gres_flags: tuple[str, ...] = ()
    tres_per_task: str = ""  # as it was spelt, which is how the job sees it
    select: tuple[str, ...] = ()  # a selector of labels, and then its fallbacks
    placement: str = ""  # or pack, spread, strict-pack, strict-spread
    licenses: tuple[Gres, ...] = ()
    licenses_per_task: tuple[Gres, ...] = ()
    any_license: bool = False  # one of `licenses` is enough

    @property
    def gres(self) -> tuple[Gres, ...]:
        return self.gres_per_job + self.gres_per_node + self.gres_per_socket + self.gres_per_task


class GpuFraction(Record, frozen=True, order=True):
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
    counters: dict[str, Amount] = {}
    fractions: tuple[GpuFraction, ...] = field(default=(), name="parts")  # of GPUs that are not among `devices`

    @property
    def touched_devices(self) -> int:
        """Those that it has all or a part of."""
        return self.devices | sum({1 << part.device for part in self.fractions})

    def without(self, others: Iterable["Resources"]) -> "Resources":
        """A device of which a part is taken is no longer whole, and its rest is a part."""
        cpus, memory, devices = int(self.cpus), self.memory, int(self.devices)
        counters, parts = self.counters, self.fractions
        for other in others:
            cpus, memory, devices = cpus & ~other.cpus, memory - other.memory, devices & ~other.devices
            if other.counters:
                counters = counters | {key: counters[key] - n for key, n in other.counters.items() if key in counters}
            for part in other.fractions:
                if devices >> part.device & 1:
                    devices, parts = (
                        devices ^ 1 << part.device,
                        tuple(sorted((*parts, replace(part, amount=part.whole)))),
                    )
                parts = tuple(
                    replace(rest, amount=rest.amount - part.amount) if rest.device == part.device else rest
                    for rest in parts
                )
        return Resources(Bits(cpus), memory, Bits(devices), counters, parts)

    def intersection(self, other: "Resources") -> "Resources":
        """What both have."""
        parts = {part.device: part for part in self.fractions if other.devices >> part.device & 1}
        parts |= {part.device: part for part in other.fractions if self.devices >> part.device & 1}
        mine = {(part.device, part.name): part for part in self.fractions}
        parts |= {
            part.device: min(part, mine[key]) for part in other.fractions if (key := (part.device, part.name)) in mine
        }
        counters = self.counters
        if counters is not other.counters:
            counters = {key: min(count, other.counters.get(key, 0)) for key, count in counters.items()}
        cpus, devices = Bits(self.cpus & other.cpus), Bits(self.devices & other.devices)
        return Resources(cpus, min(self.memory, other.memory), devices, counters, tuple(sorted(parts.values())))

    def plus(self, other: "Resources") -> "Resources":
        """With the other's generic resources too."""
        counters = {
            key: self.counters.get(key, 0) + other.counters.get(key, 0) for key in self.counters | other.counters
        }
        parts = {part.device: part for part in self.fractions}
        for part in other.fractions:
            parts[part.device] = (
                replace(part, amount=part.amount + parts[part.device].amount) if part.device in parts else part
            )
        return Resources(
            self.cpus, self.memory, Bits(self.devices | other.devices), counters, tuple(sorted(parts.values()))
        )


class GresAllocation(Record, frozen=True):
    """Generic resources of one name and type, in words that outlive the configuration."""

    name: str
    type: str = ""
    count: Amount = 1
    indexes: tuple[int, ...] = ()  # empty for a counter
    fractions: tuple[tuple[int, Amount, int], ...] = field(default=(), name="parts")
    # where devices are shared: the index, what is held, and of what

    @property
    def gpus(self) -> float:
        """How many whole GPUs it comes to."""
        if self.fractions:
            return sum(float(held) / whole for _, held, whole in self.fractions) * (self.name in ("gpu", *SHARED_GRES))
        return float(self.count) * (self.name == "gpu")


class NodeAllocation(Record, frozen=True):
    """What a job or step has on one node."""

    node: str
    tasks: int = 1
    resources: Resources = Resources()
    gres: tuple[GresAllocation, ...] = ()

    @property
    def cpu_count(self) -> int:
        return self.resources.cpus.bit_count()


Placement = tuple[NodeAllocation, ...]


class Selection(NamedTuple):
    placement: Placement
    licenses: tuple[Gres, ...]


def device_capacity(device: Device, name: str) -> int:
    """What all of a device comes to, when its parts are counted under this name."""
    return {"shard": device.shards, "mps": device.mps}.get(name, 1)
