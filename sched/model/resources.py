"""What a job or step asks for (ResourceRequest), and what it holds on each node (NodeAllocation). Sizes are in MiB."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta, field
from msgspec.structs import replace

from batchyard.conf.records import Amount, Device, Gres, Record
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.model.bitmaps import NO_BITS, Bits

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Size = Annotated[int, Meta(ge=0, le=2**48)]

PLACEMENT_TYPES = ("pack", "spread", "strict-pack", "strict-spread")  # the values of --placement


class ResourceRequest(Record, frozen=True, cache_hash=True):
    """The resource options of a job or step. Zero, None and empty all mean that the user did not say."""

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
    gres_per_job: tuple[Gres, ...] = ()  # --gpus
    gres_per_node: tuple[Gres, ...] = ()  # --gres, --gpus-per-node
    gres_per_socket: tuple[Gres, ...] = ()  # --gpus-per-socket
    gres_per_task: tuple[Gres, ...] = ()  # --gpus-per-task, --tres-per-task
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
    exclusive: str = ""  # or NODE, USER, TOPO
    by_mcs: bool = False  # --exclusive=mcs, which is taken as USER since there are no MCS labels
    overcommit: bool = False
    contiguous: bool = False
    spread: bool = False
    switches: Count = 0  # the maximum number of leaf switches
    segment_size: Count = 0  # its nodes come in segments of this size, each within one block of the topology
    spread_segments: bool = False  # no two segments are in the same block
    consolidate_segments: bool = False  # the segments are in as few blocks as can hold them
    oversubscribe: bool = False
    use_min_nodes: bool = False
    gpu_memory: Size = 0  # that each GPU must have
    gres_flags: tuple[str, ...] = ()
    tres_per_task: str = ""  # as it was spelt, which is how the job sees it
    select: tuple[str, ...] = ()  # a selector of labels, and then its fallbacks
    placement: str = ""  # or one of PLACEMENT_TYPES
    licenses: tuple[Gres, ...] = ()
    licenses_per_task: tuple[Gres, ...] = ()
    any_license: bool = False  # one of `licenses` is enough

    @property
    def gres(self) -> tuple[Gres, ...]:
        return self.gres_per_job + self.gres_per_node + self.gres_per_socket + self.gres_per_task

    @property
    def fixed_node_count(self) -> int:
        """0 unless -N gives one number."""
        return self.min_nodes if self.min_nodes == self.max_nodes else 0


class GpuFraction(Record, frozen=True, order=True):
    """Part of one GPU."""

    device: int  # the GPU's position in the node's hardware
    name: str  # the GRES in which it is counted: gpu (as a fraction of 1), shard or mps
    amount: Amount
    whole: int = 1  # the amount that makes up the whole GPU


def device_capacity(device: Device, gres_name: str) -> int:
    """The amount of this GRES that makes up the whole device. It is 0 if the device has no shards, or no MPS."""
    return {"shard": device.shards, "mps": device.mps}.get(gres_name, 1)


class Resources(Record, frozen=True):
    """Some of the resources of one node: those that are held, or those that are free."""

    cpus: Bits = NO_BITS
    memory: int = 0
    devices: Bits = NO_BITS  # whole devices, by their position in the node's hardware
    counters: dict[str, Amount] = {}  # the GRES that have no device files, by "name:type"
    fractions: tuple[GpuFraction, ...] = field(default=(), name="parts")  # of GPUs that are not among `devices`

    @property
    def touched_devices(self) -> int:
        """The devices of which this has all or a fraction."""
        devices = int(self.devices)
        for fraction in self.fractions:
            devices |= 1 << fraction.device
        return devices

    def without(self, others: Iterable["Resources"]) -> "Resources":
        """What is left when the others are taken. A device that loses a fraction is left as a fraction."""
        cpus = int(self.cpus)
        memory = self.memory
        devices = int(self.devices)
        counters = self.counters
        fractions = self.fractions
        for other in others:
            cpus &= ~other.cpus
            memory -= other.memory
            devices &= ~other.devices
            if other.counters:
                counters = counters | {key: counters[key] - n for key, n in other.counters.items() if key in counters}
            for taken in other.fractions:
                if devices >> taken.device & 1:
                    devices &= ~(1 << taken.device)
                    fractions = tuple(sorted((*fractions, replace(taken, amount=taken.whole))))
                fractions = tuple(
                    replace(left, amount=left.amount - taken.amount) if left.device == taken.device else left
                    for left in fractions
                )
        return Resources(Bits(cpus), memory, Bits(devices), counters, fractions)

    def intersection(self, other: "Resources") -> "Resources":
        """What both have. Where one has a whole device and the other a fraction of it, that is the fraction."""
        fractions = {each.device: each for each in self.fractions if other.devices >> each.device & 1}
        own_fractions = {(each.device, each.name): each for each in self.fractions}
        for theirs in other.fractions:
            if own := own_fractions.get((theirs.device, theirs.name)):
                fractions[theirs.device] = min(theirs, own)
            elif self.devices >> theirs.device & 1:
                fractions[theirs.device] = theirs
        counters = self.counters
        if counters is not other.counters:
            counters = {key: min(count, other.counters.get(key, 0)) for key, count in counters.items()}
        return Resources(
            cpus=Bits(self.cpus & other.cpus),
            memory=min(self.memory, other.memory),
            devices=Bits(self.devices & other.devices),
            counters=counters,
            fractions=tuple(sorted(fractions.values())),
        )

    def with_gres_of(self, other: "Resources") -> "Resources":
        """These resources, and the other's devices, counters and fractions too."""
        keys = self.counters | other.counters
        counters = {key: self.counters.get(key, 0) + other.counters.get(key, 0) for key in keys}
        fractions = {each.device: each for each in self.fractions}
        for added in other.fractions:
            own = fractions.get(added.device)
            fractions[added.device] = replace(added, amount=added.amount + own.amount) if own else added
        devices = Bits(self.devices | other.devices)
        return Resources(self.cpus, self.memory, devices, counters, tuple(sorted(fractions.values())))


class GresAllocation(Record, frozen=True):
    """The GRES of one name and type that is held on a node. It stays meaningful when the configuration changes."""

    name: str
    type: str = ""
    count: Amount = 1
    indexes: tuple[int, ...] = ()  # of the devices; empty for a counter
    # Only where devices are held in fractions: each device's index, the amount held, and the device's capacity.
    fractions: tuple[tuple[int, Amount, int], ...] = field(default=(), name="parts")

    @property
    def gpus(self) -> float:
        """How many whole GPUs this comes to."""
        if self.fractions and (self.name == GPU or self.name in SHARED_GRES):
            return sum(float(held) / capacity for _, held, capacity in self.fractions)
        return float(self.count) if self.name == GPU else 0.0


class NodeAllocation(Record, frozen=True):
    """What a job or step holds on one node."""

    node: str
    tasks: int = 1
    resources: Resources = Resources()
    gres: tuple[GresAllocation, ...] = ()  # the GRES among `resources`, by name
    unused_threads: int = 0  # how many of its CPUs are held with their cores, but left idle by --threads-per-core

    @property
    def cpu_count(self) -> int:
        return self.resources.cpus.bit_count()

    @property
    def usable_cpu_count(self) -> int:
        """The CPUs that tasks may run on. A job's variables count these, and accounting counts all."""
        return self.cpu_count - self.unused_threads


Placement = tuple[NodeAllocation, ...]  # in the order of the cluster's nodes


class Selection(NamedTuple):
    """The resources that the scheduler has chosen for a job. They are not taken until the job is started."""

    placement: Placement
    licenses: tuple[Gres, ...]
