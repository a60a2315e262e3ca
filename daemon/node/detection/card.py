"""An accelerator as its driver describes it."""

import re
from typing import Any

from msgspec.structs import replace

from batchyard.conf.accelerators import Kind
from batchyard.conf.records import Device, Record
from batchyard.sched.model.telemetry import Reading

SWITCH = "switch"  # the peer of every link that ends at one
METER = "meter"  # asked like a detector, it finds readings


class Card(Record, frozen=True):
    device: Device  # its index is the one by which its runtime knows it now
    address: str = ""  # where it is attached
    cpus: tuple[int, ...] = ()  # the kernel's numbers of those near it
    peers: dict[str, int] = {}  # how many links lead to each address
    parent: str = ""  # the UUID of the GPU that it is a slice of
    first_index: int = 0  # the one that it had when it was first seen
    position: int | None = None  # among the node's devices, once it has one

    @property
    def key(self) -> str:
        return self.device.uuid if self.parent else self.address or self.device.uuid

    def but(self, **changes: Any) -> "Card":
        return replace(self, device=replace(self.device, **changes))

    def named_by_uuid(self) -> "Card":
        return self.but(flags=tuple(dict.fromkeys((*self.device.flags, "env_uuid"))))


class Finding(Record, frozen=True):
    """What one detector saw."""

    cards: tuple[Card, ...] = ()
    error: str = ""
    readings: dict[str, Reading] = {}  # by UUID


Survey = dict[str, Finding]  # by detector


def device(kind: Kind, index: int, model: str, **facts: Any) -> Device:
    plain = re.sub(r"[^a-z0-9.-]+", "_", model.lower()).strip("_.-")
    return Device(kind.name, index=index, model=plain, flags=(kind.flag,) if kind.flag else (), **facts)


def ecc_fault(errors: int) -> str:
    return f"{errors} uncorrectable memory error{'s' * (errors > 1)}" if errors else ""
