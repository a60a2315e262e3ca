"""What this machine really has, in the terms of Slurm's conf files."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from batchyard.conf.accelerators import DETECTED, KINDS
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config, Device, Hardware, NodeConf
from batchyard.conf.values import ranges
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd.detection import history, limits, listed, matching, prober, system, visibility
from batchyard.daemon.slurmd.detection.detected import DeviceScan
from batchyard.daemon.slurmd.detection.history import KnownDevices
from batchyard.daemon.slurmd.detection.matching import MatchedDevices

_ALL_DETECTORS = [kind.detectors[0] for kind in KINDS if kind.detectors]
_DEVICE_FILES = {"nvml": "/dev/nvidia", "rsmi": "/dev/dri/renderD", "oneapi": "/dev/dri/renderD"}  # how they begin


def cpu_order() -> list[tuple[int, int, int]]:
    """The socket, core and number of each CPU that this process may use, in the order of Slurm's CPU ids."""

    def read(cpu: int, name: str, default: int) -> int:
        text = system.text(system.path(f"/sys/devices/system/cpu/cpu{cpu}/topology/{name}"))
        return int(text) if text.isdecimal() else default

    cpus = os.sched_getaffinity(0)
    return sorted((read(cpu, "physical_package_id", 0), read(cpu, "core_id", cpu), cpu) for cpu in cpus)


def detectors(node: NodeConf) -> list[str]:
    """Those that could find something that the node offers.

    A maker's device file in gres.conf calls for its detector even without AutoDetect. Only the driver knows by what
    number or UUID a job must be told of the card behind that file.
    """
    devices = node.hardware.devices
    if node.autodetect == "off":
        files = [file for device in devices for file in device.files]
        starts = {detector: str(system.path(start)) for detector, start in _DEVICE_FILES.items()}
        wanted = [detector for detector, start in starts.items() if any(file.startswith(start) for file in files)]
    else:
        wanted = _ALL_DETECTORS if node.autodetect == "full" else [node.autodetect]
    return [detector for detector in wanted if any(device.name == DETECTED[detector].name for device in devices)]


def stand_ins(config: Config | None) -> DeviceScan:
    path = Path(config.path).with_name(listed.FILE) if config else None
    return {"nvml": listed.read(path)} if path and path.exists() else {}


def match(node: NodeConf, cards: KnownDevices, config: Config | None = None) -> MatchedDevices:
    cores = partial(_cores, node.hardware, cpu_order() if cards else [])
    if stand_ins(config):  # whose files need not exist
        return matching.match(node.hardware.devices, cards, cores, autodetect=True)
    found = matching.match(node.hardware.devices, cards, cores, autodetect=node.autodetect != "off")
    return MatchedDevices(tuple(map(_withdrawn_if_missing, found.devices)), found.census)


def _withdrawn_if_missing(device: Device) -> Device:
    missing = [file for file in device.files if not os.path.exists(file)]
    if missing and not device.fault:
        return replace(device, fault=f"its device file {missing[0]} does not exist")
    return device


def devices_of(node: NodeConf, config: Config | None = None) -> tuple[Device, ...]:
    """The configured devices, as detection completes them now."""
    survey = stand_ins(config) or prober.survey(detectors(node))
    return match(node, history.updated({}, survey), config).devices


def with_stand_in_files(node: NodeConf, config: Config) -> NodeConf:
    """Gives the made-up devices of a Provider=local node an empty file each, which ConstrainDevices can then hide."""
    local = any(kind.name == node.type and kind.launch_template.provider == "local" for kind in config.node_types)
    if not (local and config.cgroup.constrain_devices and node.autodetect == "off"):
        return node
    folder = Path(node.path(config.settings.spool_dir), "dev")
    folder.mkdir(parents=True, exist_ok=True)
    devices = list(node.hardware.devices)
    for position, device in enumerate(devices):
        if not device.files:
            file = folder / f"{device.name}{device.index}"
            file.touch()
            file.chmod(0o666)
            devices[position] = replace(device, files=(str(file),))
    return replace(node, hardware=replace(node.hardware, devices=tuple(devices)))


def _cores(hardware: Hardware, order: list[tuple[int, int, int]], cpus: Sequence[int]) -> tuple[int, ...]:
    """None where all would be, since that says nothing."""
    count, near = hardware.sockets * hardware.cores_per_socket, set(cpus)
    real = {core: index for index, core in enumerate(dict.fromkeys(cpu[:2] for cpu in order))}
    if len(real) == count:
        cores = {real[cpu[:2]] for cpu in order if cpu[2] in near}
    else:  # the conf has another shape, and its CPUs are laid over the real ones in order
        width = max(1, hardware.cpus // count)
        cores = {cpu // width for cpu in range(hardware.cpus) if order[cpu % len(order)][2] in near}
    return tuple(sorted(cores)) if len(cores) < count else ()


def gres_line(device: Device) -> str:
    facts = {
        "Name": device.name,
        "Type": device.type or "(null)",
        "Count": 1,
        "Index": device.index,
        "File": ",".join(device.files),
        "Cores": ranges.format_ids(device.cores),
        "Links": ",".join(map(str, device.links)),
        "Flags": ",".join(device.flags),
        "Model": device.model,
        "Memory": device.memory or "",
        "UUID": device.uuid,
        "Withdrawn": device.fault and f'"{device.fault}"',
    }
    return " ".join(["Gres", *(f"{key}={value}" for key, value in facts.items() if value != "")])


def node_line() -> str:
    """This machine as a line of slurm.conf."""
    order, cpus = cpu_order(), limits.cpus()
    sockets, cores = len({socket for socket, _, _ in order}), len({cpu[:2] for cpu in order})
    if cpus < len(order) or cpus % cores or cores % sockets:  # a quota, efficiency cores or a partial cpuset
        sockets, cores = 1, cpus
    offers = Counter(f"{device.name}:{device.model}".rstrip(":") for device in _worth_offering())
    gres = ",".join(f"{offer}:{count}" for offer, count in offers.items())
    return (
        f"NodeName={short_hostname()} CPUs={cpus} Boards=1 SocketsPerBoard={sockets}"
        f" CoresPerSocket={cores // sockets} ThreadsPerCore={cpus // cores}"
        f" RealMemory={limits.memory()}" + f" Gres={gres}" * bool(gres)
    )


def _worth_offering() -> list[Device]:
    """Warns of whatever makes the list doubtful or short."""
    survey = prober.survey(_ALL_DETECTORS)
    nvml_failed = bool(survey["nvml"].error)
    if nvml_failed:  # the kernel's list may still say which cards there are
        survey["nvml"] = prober.survey(["nvidia"])["nvidia"]
    if nvml_failed and not survey["nvml"].cards:
        log.warning("NVIDIA's GPUs are left out for that; a personal cluster looks again after `batchyard down`")
    cards = matching.cards_of(history.updated({}, survey))
    if any(card.device.name == "gpu" and not card.built_in for card in cards):
        cards = [card for card in cards if not card.built_in]  # a job that asks for a GPU means a real card
    for fault, count in Counter(card.device.fault for card in cards if card.device.fault).items():
        log.warning("%d of this machine's %d accelerators cannot be used: %s", count, len(cards), fault)
    return [card.device for card in cards if not visibility.is_hidden(card.device)]
