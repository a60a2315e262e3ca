"""Completes a node's configured devices with the cards that were found."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.accelerators import DETECTED, kinds_of
from batchyard.conf.records import Device
from batchyard.daemon.slurmd.detection import visibility
from batchyard.daemon.slurmd.detection.detected import SWITCH, DetectedDevice
from batchyard.daemon.slurmd.detection.history import KnownDevices

_NVIDIA_FILE = re.compile(r".*/dev/nvidia(\d{1,4})", re.A)

Cores = Callable[[Sequence[int]], tuple[int, ...]]  # from the kernel's CPU numbers to Slurm's core indexes


class MatchedDevices(NamedTuple):
    devices: tuple[Device, ...]
    census: KnownDevices  # with each card's position

    @property
    def faults(self) -> int:
        return sum(bool(device.fault) for device in self.devices)


def cards_of(census: KnownDevices) -> list[DetectedDevice]:
    return [card for detector, cards in census.items() for card in visibility.of_cards(DETECTED[detector], cards)]


def match(configured: Sequence[Device], census: KnownDevices, cores: Cores, autodetect: bool) -> MatchedDevices:
    """Without `autodetect`, gres.conf is believed, and a card only says which one is behind a File."""
    if autodetect:
        chosen = _choose(configured, cards_of(census))
        sought = {DETECTED[detector] for detector in census}
    else:
        chosen = _choose_by_file(configured, cards_of(census))
        sought = set()
    devices = dict(enumerate(_numbered(configured)))
    unsought: list[int] = []
    for position, device in enumerate(configured):
        if card := chosen.get(position):
            siblings = [chosen.get(place) for place, other in enumerate(configured) if other.name == device.name]
            devices[position] = _completed(device, card, cores(card.cpus), _links(card, siblings))
        elif sought.intersection(kinds_of(device)):
            where = f" at {device.files[0]}" if device.files else ""
            devices[position] = replace(device, fault=f"detection found no such {device.name}{where}")
        else:
            unsought.append(position)
    for kind in dict.fromkeys(kind for kind in DETECTED.values() if kind.variable in os.environ):
        mine = [position for position in unsought if kind in kinds_of(devices[position])]
        devices.update(zip(mine, visibility.of_devices(kind, [devices[each] for each in mine]), strict=True))
        unsought = [position for position in unsought if position not in mine]
    positions = {card.key: position for position, card in chosen.items()}
    placed = {
        detector: [replace(card, position=positions.get(card.key)) for card in cards]
        for detector, cards in census.items()
    }
    return MatchedDevices(tuple(devices.values()), placed)


def _choose_by_file(configured: Sequence[Device], cards: list[DetectedDevice]) -> Mapping[int, DetectedDevice]:
    untyped = [replace(device, type="") for device in configured]
    return {position: card for position, card in _choose(untyped, cards).items() if configured[position].files}


def _choose(configured: Sequence[Device], cards: list[DetectedDevice]) -> Mapping[int, DetectedDevice]:
    """A card keeps the position that it has. Of the other devices, the one with the least choice picks first."""
    chosen = {
        card.position: card
        for card in cards
        if card.position is not None and card.position < len(configured) and _fits(configured[card.position], card)
    }
    spare = [card for card in cards if card not in chosen.values()]
    choice = [(sum(_fits(device, card) for card in spare), not device.type) for device in configured]
    for position, device in sorted(enumerate(configured), key=lambda pair: choice[pair[0]]):
        if position not in chosen and (fitting := [card for card in spare if _fits(device, card)]):
            chosen[position] = min(fitting, key=lambda card: _misfit(device, card))
            spare.remove(chosen[position])
    return chosen


def _fits(device: Device, card: DetectedDevice) -> bool:
    found = card.device
    typed = not found.model or all(word in found.model for word in device.type.lower().split("_"))
    return device.name == found.name and typed and set(device.files) <= set(found.files)


def _misfit(device: Device, card: DetectedDevice) -> tuple[bool, ...]:
    """So that `a10` takes an A10 before an A100, and `a100` a whole card before a slice."""
    wanted, model = device.type.lower(), card.device.model
    in_words = set(re.split("[_-]", wanted)) <= {"", *re.split("[_-]", model)}
    return visibility.is_hidden(card.device), card.built_in, wanted != model, not in_words, bool(wanted and card.parent)


def _completed(device: Device, card: DetectedDevice, cores: tuple[int, ...], links: tuple[int, ...]) -> Device:
    """What gres.conf says goes before what was found."""
    found = card.device
    stated = any(flag.endswith("_env") for flag in device.flags)
    flags = [flag for flag in found.flags if not (stated and flag.endswith("_env"))]
    return replace(
        device,
        **{field: getattr(found, field) for field in ("index", "files", "uuid", "model", "fault")},
        memory=found.memory or device.memory,
        cores=device.cores or cores,
        links=device.links or links,
        flags=tuple(dict.fromkeys((*device.flags, *flags))),
    )


def _links(card: DetectedDevice, siblings: Sequence[DetectedDevice | None]) -> tuple[int, ...]:
    def between(other: DetectedDevice) -> int:
        switched = min(card.peers.get(SWITCH, 0), other.peers.get(SWITCH, 0))
        return -1 if other is card else card.peers.get(other.address, 0) + switched

    return tuple(between(other) if other else 0 for other in siblings) if card.peers else ()


def _numbered(configured: Sequence[Device]) -> list[Device]:
    """A runtime does not count the GPUs that gres.conf's Flags give to other makers."""
    earlier, numbered = Counter[tuple[str, frozenset[str]]](), []
    for device in configured:
        makes = frozenset(kind.variable for kind in kinds_of(device) if kind.detectors)
        foreign = (n for (name, other), n in earlier.items() if name == device.name and other and not other & makes)
        if minor := _NVIDIA_FILE.fullmatch(",".join(device.files)):  # the best guess where no driver tells
            numbered.append(replace(device, index=int(minor[1])))
        else:
            numbered.append(replace(device, index=device.index - sum(foreign)) if makes else device)
        earlier[device.name, makes] += 1
    return numbered
