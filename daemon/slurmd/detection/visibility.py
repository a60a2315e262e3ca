"""A slurmd that was started under CUDA_VISIBLE_DEVICES or the like hands out only what that variable names.

The other devices stay in the node's list, with a fault that says why.
"""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.conf.accelerators import AcceleratorKind
from batchyard.conf.records import Device
from batchyard.daemon.slurmd.detection.detected import DetectedDevice

_HIDDEN_FAULT = "slurmd was started with it left out of "  # followed by the variable's name
# Neuron has ranges, as in 0-3, and Level Zero has parts of GPUs, as in 0.1.
_INDEXES = re.compile(r"(?P<first>\d{1,4})(?:-(?P<last>\d{1,4})|\.\d+)?", re.A)
_UUID_PREFIX = re.compile(r"\w[\w/-]*", re.A)


def is_hidden(device: Device) -> bool:
    return device.fault.startswith(_HIDDEN_FAULT)


def restrict_detected(kind: AcceleratorKind, detected: Sequence[DetectedDevice]) -> list[DetectedDevice]:
    """The devices, with a fault on each that the variable of their kind leaves out."""
    if kind.variable not in os.environ:
        return list(detected)
    entries = _variable_entries(kind)
    visible: set[str] = set()
    for entry in entries:
        named = _devices_named_by(entry, detected)
        if named is None:  # as in CUDA, a bad entry ends the list
            break
        visible.update(each.key for each in named)
    if any(isinstance(entry, str) for entry in entries):
        detected = [each.named_by_uuid() for each in detected]
    return [each if each.key in visible else each.with_fault(_HIDDEN_FAULT + kind.variable) for each in detected]


def _devices_named_by(entry: int | str, detected: Sequence[DetectedDevice]) -> list[DetectedDevice] | None:
    """A GPU's index or UUID names all its MIG slices. None for an unknown index, or a prefix of several UUIDs."""
    if isinstance(entry, int):
        return [each for each in detected if each.first_index == entry] or None
    named = [each for each in detected if each.device.uuid.startswith(entry) or each.parent.startswith(entry)]
    uuids = {each.parent if each.parent.startswith(entry) else each.device.uuid for each in named}
    return named if len(uuids) <= 1 else None


def restrict_configured(kind: AcceleratorKind, devices: Sequence[Device]) -> list[Device]:
    """With nothing detected, the entries are some of the devices' indexes, or else stand for the devices in order."""
    entries = list(dict.fromkeys(_variable_entries(kind)))
    fault = _HIDDEN_FAULT + kind.variable
    if not entries and all(map(_is_stand_in, devices)):  # a job without GPUs may still run a virtual cluster
        return list(devices)
    if set(entries) <= {device.index for device in devices}:
        return [device if device.index in entries else replace(device, fault=fault) for device in devices]
    visible = []
    for device, entry in zip(devices, entries, strict=False):
        if isinstance(entry, int):
            visible.append(replace(device, index=entry))
        else:
            visible.append(replace(device, uuid=entry, flags=(*device.flags, "env_uuid")))
    hidden = [replace(device, fault=fault) for device in devices[len(visible) :]]
    return visible + hidden


def _is_stand_in(device: Device) -> bool:
    """Whether it has plain files, as the GPUs of a virtual node do."""
    return bool(device.files) and all(map(os.path.isfile, device.files))


def _variable_entries(kind: AcceleratorKind) -> list[int | str]:
    """Indexes and the beginnings of UUIDs, up to the first word that is neither, such as -1 or NoDevFiles."""
    entries: list[int | str] = []
    for word in map(str.strip, os.environ[kind.variable].split(",")):
        if indexes := _INDEXES.fullmatch(word):
            first = int(indexes["first"])
            last = int(indexes["last"] or first)
            entries += range(first, last + 1)
        elif kind.takes_uuids and _UUID_PREFIX.fullmatch(word) and word.lower() not in ("none", "nodevfiles"):
            entries.append(word)
        else:
            break
    return entries
