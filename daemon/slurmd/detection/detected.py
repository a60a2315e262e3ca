"""An accelerator as its driver describes it."""

import math
import re
from typing import Any

from msgspec.structs import replace

from batchyard.conf.accelerators import AcceleratorKind
from batchyard.conf.records import Device, Record
from batchyard.sched.model.telemetry import GpuReading

SWITCH = "switch"  # the peer of every link that ends at a switch
GPU_READINGS = "readings"  # the probe is asked for these as if for a detector

_SOLD_SIZES = (4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 128, 141, 144, 180, 192, 256, 288)  # GiB
_MIN_REPORTED_FRACTION = 0.92  # of the size that a GPU is sold with
_MIG_PROFILE = re.compile(r"\d+g\.(?P<gib>\d+)gb")


class DetectedDevice(Record, frozen=True):
    """These are saved in the spool, so the names of the fields must not change."""

    device: Device  # its index is the one by which CUDA or its like knows it now
    address: str = ""  # where it is attached
    cpus: tuple[int, ...] = ()  # the kernel's numbers of the CPUs near it
    peers: dict[str, int] = {}  # how many links lead to each address
    parent: str = ""  # the UUID of the GPU that it is a MIG slice of
    first_index: int = 0  # the index that it had when it was first seen
    position: int | None = None  # among the node's devices, once it has one
    has_memory_errors: bool = False  # by a count that its driver may forget
    built_in: bool = False  # it is a processor's own graphics

    @property
    def key(self) -> str:
        return self.device.uuid or self.address

    def is_same_as(self, other: "DetectedDevice") -> bool:
        """The UUID decides where both have one. Some GPUs have none, and /proc shows none until a GPU is first used."""
        if self.device.uuid and other.device.uuid:
            return self.device.uuid == other.device.uuid
        return self.address == other.address and self.parent == other.parent

    def with_device_fields(self, **changes: Any) -> "DetectedDevice":
        return replace(self, device=replace(self.device, **changes))

    def with_fault(self, fault: str) -> "DetectedDevice":
        return self.with_device_fields(fault=fault)

    def named_by_uuid(self) -> "DetectedDevice":
        """Jobs will be told its UUID, and not its index."""
        flags = dict.fromkeys((*self.device.flags, "env_uuid"))
        return self.with_device_fields(flags=tuple(flags))


class DetectorResult(Record, frozen=True):
    devices: tuple[DetectedDevice, ...] = ()
    error: str = ""
    readings: dict[str, GpuReading] = {}  # for GPU_READINGS, by `reading_key`


DeviceScan = dict[str, DetectorResult]  # by detector


def make_device(kind: AcceleratorKind, index: int, model: str, memory: int = 0, **fields: Any) -> Device:
    """The Device for what a driver reports: with a model that gres.conf could spell, and the memory as it is sold."""
    model = re.sub(r"[^a-z0-9.-]+", "_", model.lower()).strip("_.-")
    flags = (kind.flag,) if kind.flag else ()
    return Device(kind.name, index=index, model=model, flags=flags, memory=_memory_as_sold(model, memory), **fields)


def _memory_as_sold(model: str, reported: int) -> int:
    """The memory that a GPU is sold with, which is what people mean by `--gpu-mem=80G`. Both sizes are in MiB.

    A driver reports less. Firmware keeps a little, so an H100 80GB has 81,559 MiB. ECC takes a sixteenth of GDDR
    memory, so a 48 GB L40S has 46,068.
    """
    if profile := _MIG_PROFILE.search(model):
        return int(profile["gib"]) * 1024
    if reported < 1024:
        return reported
    gib = reported / 1024
    for size in _SOLD_SIZES:
        if size * _MIN_REPORTED_FRACTION <= gib <= size:
            return size * 1024
    return math.ceil(gib) * 1024


def reading_key(device: Device) -> str:
    return device.uuid or ",".join(device.files)


def memory_error_fault(errors: int) -> str:
    """The fault of a device with this many uncorrectable errors; empty for none."""
    if not errors:
        return ""
    return f"{errors} uncorrectable memory {'error' if errors == 1 else 'errors'}"
