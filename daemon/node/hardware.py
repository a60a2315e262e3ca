"""What this machine really has."""

import glob
import os
import re
from collections import Counter

import psutil
from msgspec.structs import replace

from batchyard.conf.records import Config, Device, NodeConf

_DRIVER_FILES = "/proc/driver/nvidia/gpus/*/information"


def cpu_order() -> list[tuple[int, int, int]]:
    """The socket, core and number of each CPU that this process may use, in the order of Slurm's CPU ids."""

    def read(cpu: int, name: str) -> int:
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/{name}") as file:
                return int(file.read())
        except (OSError, ValueError):
            return cpu if name == "core_id" else 0

    return sorted((read(cpu, "physical_package_id"), read(cpu, "core_id"), cpu) for cpu in os.sched_getaffinity(0))


def _gpu(index: int, model: str, minor: int, uuid: str) -> Device:
    kind = re.sub(r"[^a-z0-9.-]+", "_", model.lower()).strip("_")
    return Device("gpu", kind, index, (f"/dev/nvidia{minor}",), flags=("nvidia_gpu_env",), uuid=uuid)


def _gpus_from_nvml() -> list[Device]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                _gpu(
                    index, pynvml.nvmlDeviceGetName(h), pynvml.nvmlDeviceGetMinorNumber(h), pynvml.nvmlDeviceGetUUID(h)
                )
                for index, h in enumerate(handles)
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def gpus_from_driver(pattern: str = _DRIVER_FILES) -> list[Device]:
    """The folders are named by PCI address, which is also NVML's order."""
    gpus: list[Device] = []
    for path in sorted(glob.glob(pattern)):
        with open(path, errors="replace") as file:
            facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in file)}
        if facts.get("Device Minor", "").isdecimal():
            gpus.append(_gpu(len(gpus), facts.get("Model", ""), int(facts["Device Minor"]), facts.get("GPU UUID", "")))
    return gpus


def detect_gpus() -> list[Device]:
    # A container sees all the host's cards in /proc, but has the files of only its own.
    found = _gpus_from_nvml() or [gpu for gpu in gpus_from_driver() if os.path.exists(gpu.files[0])]
    return [replace(gpu, index=index) for index, gpu in enumerate(found)]


def devices_of(node: NodeConf, config: Config | None = None) -> tuple[Device, ...]:
    """The configured devices. Under AutoDetect, each GPU without a file takes that of a card of its type."""
    devices = node.hardware.devices
    if node.autodetect == "off" or all(device.files for device in devices if device.name == "gpu"):
        return devices
    spare = [gpu for gpu in detect_gpus() if not any(gpu.files[0] in device.files for device in devices)]

    def complete(device: Device) -> Device:
        card = next((gpu for gpu in spare if device.type.lower() in gpu.type), None)
        if device.name != "gpu" or device.files or not card:
            return device
        spare.remove(card)
        return replace(card, type=device.type, flags=device.flags or card.flags)

    return tuple(map(complete, devices))


def node_line() -> str:
    """This machine as a line of slurm.conf."""
    cpus = cpu_order()
    sockets, cores = len({socket for socket, _, _ in cpus}), len({cpu[:2] for cpu in cpus})
    if len(cpus) % cores or cores % sockets:  # uneven, as with efficiency cores or a partial cpuset
        sockets, cores = 1, len(cpus)
    gres = ",".join(f"gpu:{kind}:{count}" for kind, count in Counter(gpu.type for gpu in detect_gpus()).items())
    return (
        f"NodeName={os.uname().nodename.partition('.')[0]} CPUs={len(cpus)} Boards=1 SocketsPerBoard={sockets}"
        f" CoresPerSocket={cores // sockets} ThreadsPerCore={len(cpus) // cores}"
        f" RealMemory={psutil.virtual_memory().total >> 20}" + f" Gres={gres}" * bool(gres)
    )
