"""What this machine really has, in the terms of Slurm's conf files."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from batchyard.conf import ranges
from batchyard.conf.accelerators import AMD, DETECTED, KINDS, NVIDIA
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config, Device, Hardware, NodeConf
from batchyard.daemon.node.detection import census, limits, listed, matching, prober, system, visibility
from batchyard.daemon.node.detection.card import Survey
from batchyard.daemon.node.detection.census import Census

_ALL_DETECTORS = [kind.detectors[0] for kind in KINDS if kind.detectors]
_BUILT_IN_MEMORY = 2048  # MiB; an AMD GPU with no more is taken for a processor's own graphics


def cpu_order() -> list[tuple[int, int, int]]:
    """The socket, core and number of each CPU that this process may use, in the order of Slurm's CPU ids."""

    def read(cpu: int, name: str, default: int) -> int:
        text = system.text(system.path(f"/sys/devices/system/cpu/cpu{cpu}/topology/{name}"))
        return int(text) if text.isdecimal() else default

    cpus = os.sched_getaffinity(0)
    return sorted((read(cpu, "physical_package_id", 0), read(cpu, "core_id", cpu), cpu) for cpu in cpus)


def detectors(node: NodeConf) -> list[str]:
    """Those of the node's AutoDetect that could find something that it offers."""
    devices = node.hardware.devices
    wanted = {"off": [], "full": _ALL_DETECTORS}.get(node.autodetect, [node.autodetect])
    real = any(file.startswith(str(system.path("/dev/nvidia"))) for device in devices for file in device.files)
    if not wanted and real and NVIDIA.variable in os.environ:  # only the driver knows which files that names
        wanted = ["nvml"]
    return [detector for detector in wanted if any(device.name == DETECTED[detector].name for device in devices)]


def stand_ins(config: Config | None) -> Survey:
    path = Path(config.path).with_name(listed.FILE) if config else None
    return {"nvml": listed.read(path)} if path and path.exists() else {}


def match(node: NodeConf, cards: Census) -> tuple[tuple[Device, ...], Census]:
    return matching.match(node.hardware.devices, cards, partial(_cores, node.hardware, cpu_order() if cards else []))


def devices_of(node: NodeConf, config: Config | None = None) -> tuple[Device, ...]:
    """The configured devices, as detection completes them now."""
    return match(node, census.updated({}, stand_ins(config) or prober.survey(detectors(node))))[0]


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
    """A job that asks for a GPU should not get a processor's own graphics where there is a real card."""
    found = [card.device for card in matching.cards_of(census.updated({}, prober.survey(_ALL_DETECTORS)))]
    proper = [device for device in found if AMD.flag not in device.flags or not 0 < device.memory <= _BUILT_IN_MEMORY]
    offered = proper if any(device.name == AMD.name for device in proper) else found
    return [device for device in offered if not visibility.is_hidden(device)]
