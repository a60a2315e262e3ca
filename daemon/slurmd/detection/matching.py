"""Completes a node's configured devices with the ones that were detected.

Each configured device is paired with at most one detected device that fits its name, Type and File:

1. A detected device that already has a position keeps it, if it still fits there.
2. Of the other configured devices, the one that the fewest fit picks first, and takes the closest.

A configured device that detection looked for and did not find is withdrawn. One that nothing looked for is believed.
The result always has the conf's devices in the conf's order, since jobs hold them by position.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.accelerators import KIND_BY_DETECTOR, kinds_of
from batchyard.conf.records import Device
from batchyard.daemon.slurmd.detection import visibility
from batchyard.daemon.slurmd.detection.detected import SWITCH, DetectedDevice
from batchyard.daemon.slurmd.detection.history import KnownDevices

_NVIDIA_FILE = re.compile(r".*/dev/nvidia(?P<minor>\d{1,4})", re.A)

CoresOfCpus = Callable[[Sequence[int]], tuple[int, ...]]  # from the kernel's CPU numbers to Slurm's core indexes


class MatchedDevices(NamedTuple):
    devices: tuple[Device, ...]
    known: KnownDevices  # each with its position

    @property
    def fault_count(self) -> int:
        return sum(1 for device in self.devices if device.fault)


class _Mismatch(NamedTuple):
    """How far a detected device is from a configured one that it fits. The lowest is taken.

    So `a10` takes an A10 before an A100, and `a100` a whole GPU before a slice.
    """

    is_hidden: bool
    is_built_in: bool
    model_differs: bool
    has_only_parts_of_words: bool
    is_slice: bool


def all_detected(known: KnownDevices) -> list[DetectedDevice]:
    """The devices of all the detectors, with a fault on each that is hidden from slurmd."""
    return [
        device
        for detector, devices in known.items()
        for device in visibility.restrict_detected(KIND_BY_DETECTOR[detector], devices)
    ]


def match(configured: Sequence[Device], known: KnownDevices, cores_of: CoresOfCpus, autodetect: bool) -> MatchedDevices:
    """Without `autodetect`, gres.conf is believed, and detection only says which device is behind a File."""
    if autodetect:
        pairs = _pair(configured, all_detected(known))
        kinds_looked_for = {KIND_BY_DETECTOR[detector] for detector in known}
    else:
        pairs = _pair_by_file(configured, all_detected(known))
        kinds_looked_for = set()

    devices = _with_guessed_indexes(configured)
    believed: list[int] = []
    for position, device in enumerate(configured):
        if found := pairs.get(position):
            siblings = [pairs.get(other) for other in range(len(configured)) if configured[other].name == device.name]
            devices[position] = _completed(device, found, cores_of(found.cpus), _links(found, siblings))
        elif kinds_looked_for.intersection(kinds_of(device)):
            where = f" at {device.files[0]}" if device.files else ""
            devices[position] = replace(device, fault=f"detection found no such {device.name}{where}")
        else:
            believed.append(position)
    _restrict_believed(devices, believed)

    positions = {found.key: position for position, found in pairs.items()}
    positioned = {
        detector: [replace(found, position=positions.get(found.key)) for found in of_detector]
        for detector, of_detector in known.items()
    }
    return MatchedDevices(tuple(devices), positioned)


def _restrict_believed(devices: list[Device], believed: list[int]) -> None:
    """Apply slurmd's own CUDA_VISIBLE_DEVICES and its like to the devices at these positions, one variable to each."""
    for kind in dict.fromkeys(KIND_BY_DETECTOR.values()):
        if kind.variable not in os.environ:
            continue
        positions = [position for position in believed if kind in kinds_of(devices[position])]
        restricted = visibility.restrict_configured(kind, [devices[position] for position in positions])
        for position, device in zip(positions, restricted, strict=True):
            devices[position] = device
        believed = [position for position in believed if position not in positions]


def _pair_by_file(configured: Sequence[Device], detected: list[DetectedDevice]) -> Mapping[int, DetectedDevice]:
    untyped = [replace(device, type="") for device in configured]
    return {position: found for position, found in _pair(untyped, detected).items() if configured[position].files}


def _pair(configured: Sequence[Device], detected: list[DetectedDevice]) -> Mapping[int, DetectedDevice]:
    """The detected device for each position that has one."""
    pairs = {}
    for found in detected:
        if found.position is not None and found.position < len(configured) and _fits(configured[found.position], found):
            pairs[found.position] = found
    spare = [found for found in detected if found not in pairs.values()]

    def picking_order(position: int) -> tuple[int, bool]:
        device = configured[position]
        choices = sum(1 for found in spare if _fits(device, found))
        return choices, not device.type

    for position in sorted(range(len(configured)), key=picking_order):
        device = configured[position]
        fitting = [found for found in spare if _fits(device, found)]
        if position not in pairs and fitting:
            pairs[position] = min(fitting, key=lambda found: _mismatch(device, found))
            spare.remove(pairs[position])
    return pairs


def _fits(configured: Device, found: DetectedDevice) -> bool:
    model = found.device.model
    type_fits = not model or all(word in model for word in configured.type.lower().split("_"))
    return configured.name == found.device.name and type_fits and set(configured.files) <= set(found.device.files)


def _mismatch(configured: Device, found: DetectedDevice) -> _Mismatch:
    wanted = configured.type.lower()
    model = found.device.model
    wanted_words = set(re.split("[_-]", wanted)) - {""}
    return _Mismatch(
        is_hidden=visibility.is_hidden(found.device),
        is_built_in=found.built_in,
        model_differs=wanted != model,
        has_only_parts_of_words=not wanted_words.issubset(re.split("[_-]", model)),
        is_slice=bool(wanted and found.parent),
    )


def _completed(configured: Device, found: DetectedDevice, cores: tuple[int, ...], links: tuple[int, ...]) -> Device:
    """The Cores, Links and Flags of gres.conf go before those that were detected."""
    detected = found.device
    detected_flags = list(detected.flags)
    if any(flag.endswith("_env") for flag in configured.flags):
        detected_flags = [flag for flag in detected_flags if not flag.endswith("_env")]
    return replace(
        configured,
        index=detected.index,
        files=detected.files,
        uuid=detected.uuid,
        model=detected.model,
        fault=detected.fault,
        memory=detected.memory or configured.memory,
        cores=configured.cores or cores,
        links=configured.links or links,
        flags=tuple(dict.fromkeys((*configured.flags, *detected_flags))),
    )


def _links(gpu: DetectedDevice, siblings: Sequence[DetectedDevice | None]) -> tuple[int, ...]:
    """As Links in gres.conf: the number of links to each device of the same name, and -1 for the GPU itself."""
    if not gpu.peers:
        return ()
    links = []
    for other in siblings:
        if other is None:
            links.append(0)
        elif other is gpu:
            links.append(-1)
        else:
            through_switch = min(gpu.peers.get(SWITCH, 0), other.peers.get(SWITCH, 0))
            links.append(gpu.peers.get(other.address, 0) + through_switch)
    return tuple(links)


def _with_guessed_indexes(configured: Sequence[Device]) -> list[Device]:
    """The index by which each device's vendor would know it, for where no driver tells.

    The number of an NVIDIA device file is the best guess. Otherwise it is the conf's index, except that a vendor does
    not count the GPUs that gres.conf's Flags give to other vendors.
    """
    earlier: Counter[tuple[str, frozenset[str]]] = Counter()  # by name and possible vendors
    devices = []
    for device in configured:
        vendors = frozenset(kind.variable for kind in kinds_of(device) if kind.detectors)
        index = device.index
        if nvidia_file := _NVIDIA_FILE.fullmatch(",".join(device.files)):
            index = int(nvidia_file["minor"])
        elif vendors:
            for (name, their_vendors), count in earlier.items():
                if name == device.name and their_vendors and their_vendors.isdisjoint(vendors):
                    index -= count
        devices.append(replace(device, index=index))
        earlier[device.name, vendors] += 1
    return devices
