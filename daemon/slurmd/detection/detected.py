"""An accelerator as its driver describes it."""

import re
from typing import Any

from msgspec.structs import replace

from batchyard.conf.accelerators import AcceleratorKind
from batchyard.conf.records import Device, Record
from batchyard.daemon.slurmd.detection.sizes import sold_memory
from batchyard.sched.model.telemetry import GpuReading

SWITCH = "switch"  # the peer of every link that ends at one
METER = "meter"  # asked like a detector, it finds readings


class DetectedDevice(Record, frozen=True):
    device: Device  # its index is the one by which its runtime knows it now
    address: str = ""  # where it is attached
    cpus: tuple[int, ...] = ()  # the kernel's numbers of those near it
    peers: dict[str, int] = {}  # how many links lead to each address
    parent: str = ""  # the UUID of the GPU that it is a slice of
    first_index: int = 0  # the one that it had when it was first seen
    position: int | None = None  # among the node's devices, once it has one
    has_memory_errors: bool = False  # by a count that its driver may forget
    built_in: bool = False  # a processor's own graphics

    @property
    def key(self) -> str:
        return self.device.uuid or self.address

    def is_same(self, other: "DetectedDevice") -> bool:
        """By UUID. Some cards have none, and /proc shows none until a card is first used."""
        if self.device.uuid and other.device.uuid:
            return self.device.uuid == other.device.uuid
        return self.address == other.address and self.parent == other.parent

    def but(self, **changes: Any) -> "DetectedDevice":
        return replace(self, device=replace(self.device, **changes))

    def named_by_uuid(self) -> "DetectedDevice":
        return self.but(flags=tuple(dict.fromkeys((*self.device.flags, "env_uuid"))))


class DetectorResult(Record, frozen=True):
    """What one detector saw."""

    cards: tuple[DetectedDevice, ...] = ()
    error: str = ""
    readings: dict[str, GpuReading] = {}  # by `identity`


DeviceScan = dict[str, DetectorResult]  # by detector


def device(kind: AcceleratorKind, index: int, model: str, memory: int = 0, **facts: Any) -> Device:
    """From what a driver reports."""
    plain = re.sub(r"[^a-z0-9.-]+", "_", model.lower()).strip("_.-")
    flags = (kind.flag,) if kind.flag else ()
    return Device(kind.name, index=index, model=plain, flags=flags, memory=sold_memory(plain, memory), **facts)


def identity(device: Device) -> str:
    return device.uuid or ",".join(device.files)


def ecc_fault(errors: int) -> str:
    return f"{errors} uncorrectable memory error{'s' * (errors > 1)}" if errors else ""
