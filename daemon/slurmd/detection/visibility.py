"""A daemon that was started under CUDA_VISIBLE_DEVICES or the like hands out only what that names."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.conf.accelerators import AcceleratorKind
from batchyard.conf.records import Device
from batchyard.daemon.slurmd.detection.detected import DetectedDevice

_HIDDEN = "slurmd was started with it left out of "
_NUMBERS = re.compile(r"(\d{1,4})(?:-(\d{1,4})|\.\d+)?", re.A)  # Neuron has ranges, and Level Zero parts of cards


def is_hidden(device: Device) -> bool:
    return device.fault.startswith(_HIDDEN)


def of_cards(kind: AcceleratorKind, cards: Sequence[DetectedDevice]) -> list[DetectedDevice]:
    """The cards, with a fault on each that is left out."""
    if kind.variable not in os.environ:
        return list(cards)
    entries, named = _entries(kind), set[str]()
    for entry in entries:
        if isinstance(entry, int):
            matches = [card for card in cards if card.first_index == entry]
            if not matches:  # as in CUDA, a bad index ends the list
                break
        else:
            matches = [card for card in cards if card.device.uuid.startswith(entry) or card.parent.startswith(entry)]
            if len({card.parent if card.parent.startswith(entry) else card.device.uuid for card in matches}) > 1:
                break
        named.update(card.key for card in matches)
    if any(isinstance(entry, str) for entry in entries):
        cards = [card.named_by_uuid() for card in cards]
    return [card if card.key in named else card.but(fault=_HIDDEN + kind.variable) for card in cards]


def of_devices(kind: AcceleratorKind, devices: Sequence[Device]) -> list[Device]:
    """With nothing detected, the entries are some of the devices' indexes, or else stand for the devices in order."""
    entries, fault = list(dict.fromkeys(_entries(kind))), _HIDDEN + kind.variable
    if not entries and all(map(_is_stand_in, devices)):  # a job without GPUs may still run a virtual cluster
        return list(devices)
    if set(entries) <= {device.index for device in devices}:
        return [device if device.index in entries else replace(device, fault=fault) for device in devices]
    named = [
        replace(device, index=entry)
        if isinstance(entry, int)
        else replace(device, uuid=entry, flags=(*device.flags, "env_uuid"))
        for device, entry in zip(devices, entries, strict=False)
    ]
    return named + [replace(device, fault=fault) for device in devices[len(named) :]]


def _is_stand_in(device: Device) -> bool:
    return bool(device.files) and all(map(os.path.isfile, device.files))


def _entries(kind: AcceleratorKind) -> list[int | str]:
    """Indexes and the beginnings of UUIDs, up to the first word that is neither, such as -1 or NoDevFiles."""
    entries: list[int | str] = []
    for word in map(str.strip, os.environ[kind.variable].split(",")):
        if numbers := _NUMBERS.fullmatch(word):
            entries += range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1)
        elif kind.takes_uuids and re.fullmatch(r"\w[\w/-]*", word, re.A) and word.lower() not in ("none", "nodevfiles"):
            entries.append(word)
        else:
            break
    return entries
