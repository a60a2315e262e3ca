"""What this machine really has, in the terms of Slurm's conf files."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.accelerators import KIND_BY_DETECTOR, KINDS
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config, Device, Hardware, NodeConf
from batchyard.conf.values import ranges
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd.detection import fake_gpus, history, matching, probe_client, system, visibility
from batchyard.daemon.slurmd.detection.detected import DeviceScan
from batchyard.daemon.slurmd.detection.history import KnownDevices
from batchyard.daemon.slurmd.detection.matching import MatchedDevices

_ALL_DETECTORS = [kind.detectors[0] for kind in KINDS if kind.detectors]  # those of AutoDetect=full
_DEVICE_FILE_PREFIXES = {"nvml": "/dev/nvidia", "rsmi": "/dev/dri/renderD", "oneapi": "/dev/dri/renderD"}


class KernelCpu(NamedTuple):
    """One hardware thread, by the kernel's numbers."""

    socket: int
    core: int  # within its socket
    number: int

    @property
    def physical_core(self) -> tuple[int, int]:
        """Equal for the threads of one core."""
        return self.socket, self.core


def usable_cpus() -> list[KernelCpu]:
    """The CPUs that this process may use, in the order of Slurm's CPU ids."""

    def read_topology(number: int, name: str, default: int) -> int:
        text = system.read_text(system.path(f"/sys/devices/system/cpu/cpu{number}/topology/{name}"))
        return int(text) if text.isdecimal() else default

    return sorted(
        KernelCpu(read_topology(number, "physical_package_id", 0), read_topology(number, "core_id", number), number)
        for number in os.sched_getaffinity(0)
    )


# The devices of a configured node


def detectors(node: NodeConf) -> list[str]:
    """The detectors that could find one of the node's configured devices.

    A vendor's device file in gres.conf calls for its detector even without AutoDetect. Only the driver knows by what
    number or UUID a job must be told of the GPU behind that file.
    """
    devices = node.hardware.devices
    if node.autodetect == "full":
        wanted = _ALL_DETECTORS
    elif node.autodetect == "off":
        files = [file for device in devices for file in device.files]
        wanted = [
            detector
            for detector, prefix in _DEVICE_FILE_PREFIXES.items()
            if any(file.startswith(str(system.path(prefix))) for file in files)
        ]
    else:
        wanted = [node.autodetect]
    return [
        detector for detector in wanted if any(device.name == KIND_BY_DETECTOR[detector].name for device in devices)
    ]


def fake_scan(config: Config | None) -> DeviceScan:
    """What fake_gpus.conf describes in the place of detection; empty if there is no such file."""
    if config is None:
        return {}
    path = Path(config.path).with_name(fake_gpus.FILE)
    return {"nvml": fake_gpus.read(path)} if path.exists() else {}


def detect_devices(node: NodeConf, config: Config | None = None) -> tuple[Device, ...]:
    """The configured devices, as detection completes them now."""
    scan = fake_scan(config) or probe_client.scan(detectors(node))
    return match_devices(node, history.merge_scan({}, scan), config).devices


def match_devices(node: NodeConf, known: KnownDevices, config: Config | None = None) -> MatchedDevices:
    """The configured devices, completed with the known ones. A device whose file does not exist is withdrawn."""
    cores_of = partial(_slurm_cores, node.hardware, usable_cpus() if known else [])
    if fake_scan(config):  # whose files need not exist
        return matching.match(node.hardware.devices, known, cores_of, autodetect=True)
    matched = matching.match(node.hardware.devices, known, cores_of, autodetect=node.autodetect != "off")
    return MatchedDevices(tuple(map(_withdrawn_if_missing, matched.devices)), matched.known)


def _withdrawn_if_missing(device: Device) -> Device:
    missing = [file for file in device.files if not os.path.exists(file)]
    if missing and not device.fault:
        return replace(device, fault=f"its device file {missing[0]} does not exist")
    return device


def _slurm_cores(configured: Hardware, cpus: list[KernelCpu], cpu_numbers: Sequence[int]) -> tuple[int, ...]:
    """Slurm's indexes of the cores that have these CPUs. Empty if that is every core, since it then says nothing."""
    wanted = set(cpu_numbers)
    core_count = configured.sockets * configured.cores_per_socket
    physical_cores = dict.fromkeys(cpu.physical_core for cpu in cpus)
    if len(physical_cores) == core_count:
        index_of = {core: index for index, core in enumerate(physical_cores)}
        cores = {index_of[cpu.physical_core] for cpu in cpus if cpu.number in wanted}
    else:  # the conf has another shape, and its CPUs are laid over the real ones in order
        cpus_per_core = max(1, configured.cpus // core_count)
        cpu_ids = [cpu_id for cpu_id in range(configured.cpus) if cpus[cpu_id % len(cpus)].number in wanted]
        cores = {cpu_id // cpus_per_core for cpu_id in cpu_ids}
    return tuple(sorted(cores)) if len(cores) < core_count else ()


def with_stand_in_files(node: NodeConf, config: Config) -> NodeConf:
    """Give the made-up devices of a Provider=local node an empty file each, which ConstrainDevices can then hide."""
    is_local = any(each.name == node.type and each.launch_template.provider == "local" for each in config.node_types)
    if not (is_local and config.cgroup.constrain_devices and node.autodetect == "off"):
        return node
    directory = Path(node.path(config.settings.spool_dir), "dev")
    directory.mkdir(parents=True, exist_ok=True)
    devices = list(node.hardware.devices)
    for position, device in enumerate(devices):
        if not device.files:
            file = directory / f"{device.name}{device.index}"
            file.touch()
            file.chmod(0o666)
            devices[position] = replace(device, files=(str(file),))
    return replace(node, hardware=replace(node.hardware, devices=tuple(devices)))


# What `slurmd -G` and `slurmd -C` print


def gres_line(device: Device) -> str:
    values = {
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
        "Withdrawn": f'"{device.fault}"' if device.fault else "",
    }
    return "Gres " + " ".join(f"{key}={value}" for key, value in values.items() if value != "")


def node_line(config: Config | None = None) -> str:
    """This machine as a line of slurm.conf. Given a conf, its fake_gpus.conf takes the place of detection."""
    usable = usable_cpus()
    cpus = system.available_cpus()
    sockets = len({cpu.socket for cpu in usable})
    cores = len({cpu.physical_core for cpu in usable})
    if cpus < len(usable) or cpus % cores or cores % sockets:  # a quota, efficiency cores or a partial cpuset
        sockets = 1
        cores = cpus
    line = (
        f"NodeName={short_hostname()} CPUs={cpus} Boards=1 SocketsPerBoard={sockets}"
        f" CoresPerSocket={cores // sockets} ThreadsPerCore={cpus // cores} RealMemory={system.available_memory()}"
    )
    fake = fake_scan(config)
    devices = [each.device for each in fake["nvml"].devices] if fake else _devices_worth_offering()
    if counts := Counter(f"{device.name}:{device.model}".rstrip(":") for device in devices):
        line += " Gres=" + ",".join(f"{name_and_model}:{count}" for name_and_model, count in counts.items())
    return line


def _devices_worth_offering() -> list[Device]:
    """Warns of whatever makes the list doubtful or short."""
    scan = probe_client.scan(_ALL_DETECTORS)
    if scan["nvml"].error:  # the kernel's list may still say which GPUs there are
        scan["nvml"] = probe_client.scan(["nvidia"])["nvidia"]
        if not scan["nvml"].devices:
            log.warning("NVIDIA's GPUs are left out for that; a personal cluster looks again after `batchyard down`")
    found = matching.all_detected(history.merge_scan({}, scan))
    if any(each.device.name == "gpu" and not each.built_in for each in found):
        found = [each for each in found if not each.built_in]  # a job that asks for a GPU means a discrete one
    devices = [each.device for each in found]
    for fault, count in Counter(device.fault for device in devices if device.fault).items():
        log.warning("%d of this machine's %d accelerators cannot be used: %s", count, len(devices), fault)
    return [device for device in devices if not visibility.is_hidden(device)]
