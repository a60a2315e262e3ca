"""NVIDIA's GPUs, through NVML or from the driver's files in /proc."""

import functools
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pynvml
from msgspec.structs import replace

from batchyard.conf.accelerators import NVIDIA
from batchyard.daemon.slurmd.detection import system
from batchyard.daemon.slurmd.detection.detected import SWITCH, DetectedDevice, device, ecc_fault
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

_MASK_WORDS = 128  # of 64 CPUs each
_MOST_FOR_DISPLAY = 1 << 30  # bytes; a process that both draws and computes, and holds no more, is part of a desktop
_RECENT = 2  # seconds; NVML samples each process at least once in one
_LOST = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
}
_START_AFRESH = "import ctypes; print(ctypes.CDLL('libnvidia-ml.so.1').nvmlInitWithFlags(0))"
_start = functools.cache(pynvml.nvmlInit)  # once, since it takes seconds where no persistence daemon runs
_peers_by_uuid: dict[str, dict[str, int]] = {}


def from_proc() -> list[DetectedDevice]:
    """The folders are named by PCI address, which is also NVML's order."""
    cards: list[DetectedDevice] = []
    for folder in sorted(system.path("/proc/driver/nvidia/gpus").glob("*")):
        facts = system.table(folder / "information", ":")
        file, uuid = system.path(f"/dev/nvidia{facts.get('Device Minor', '?')}"), facts.get("GPU UUID", "?")
        # A container sees all the host's cards here, but has the files of only its own.
        if file.exists() and "Yes" not in (facts.get("GPU Excluded"), facts.get("Blacklisted")):
            gpu = device(NVIDIA, len(cards), facts.get("Model", ""), files=(str(file),), uuid=uuid * ("?" not in uuid))
            cards.append(
                DetectedDevice(gpu, folder.name, system.near_cpus(system.path("/sys/bus/pci/devices") / folder.name))
            )
    return cards


def from_nvml() -> list[DetectedDevice]:
    try:
        _check_driver()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:  # a container may have CUDA's library and not NVML's
            return from_proc()
        if cards_in_proc := from_proc():
            return [card.but(fault=_driver_fault(error.value)) for card in cards_in_proc]
        raise OSError(_driver_fault(error.value)) from None
    cards: list[DetectedDevice] = []
    index, countable = 0, True
    for number in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            gpu = _gpu(handle, index)
            sliced = _is_sliced(handle)
            cards += list(_slices(handle, gpu)) if sliced else [gpu]
            index, countable = index + 1, countable and not sliced and gpu.device.fault not in _LOST.values()
        except pynvml.NVMLError as error:
            # CUDA skips a card that it may not open. Whether it counts a broken one, nobody can say.
            countable &= error.value == pynvml.NVML_ERROR_NO_PERMISSION
    return cards if countable else [card.named_by_uuid() for card in cards]


def _check_driver() -> None:
    """Raises what a new job would meet. After an upgrade, the library that we loaded earlier still works."""
    if not _start.cache_info().currsize:
        _start()
        return
    printed = subprocess.run([sys.executable, "-IS", "-c", _START_AFRESH], capture_output=True).stdout.strip()
    if status := int(printed) if printed else pynvml.NVML_ERROR_UNKNOWN:
        raise pynvml.NVMLError(status)


def _driver_fault(status: int) -> str:
    if status == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "the driver and its libraries differ in version, as after an upgrade without a reboot"
    return f"the driver does not start (NVML error {status})"


def readings() -> dict[str, GpuReading]:
    """By UUID. Of a MIG slice, NVML tells only the memory."""
    _ask(_start)
    found = {}
    for number in range(_ask(pynvml.nvmlDeviceGetCount, default=0)):
        if card := _ask(pynvml.nvmlDeviceGetHandleByIndex, number):
            for handle in _parts(card) if _is_sliced(card) else [card]:
                rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
                memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
                if (rates or memory) and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
                    load = GpuLoad(rates and rates.gpu, memory and memory.used)
                    same_pids = system.has_host_pids()
                    processes = _ask(_processes, handle) if rates and same_pids else None
                    found[uuid] = GpuReading(load, processes, _compute_memory(handle), same_pids)
    return found


def _compute_memory(handle: object) -> dict[int, int | None]:
    """By pid. A compositor or a remote desktop opens a small compute context too, and is left out."""
    drawing = {each.pid for each in _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle, default=())}
    direct = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle, default=())
    through_mps = _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle, default=())
    return {
        each.pid: each.usedGpuMemory
        for each in (*direct, *through_mps)
        if each.pid not in drawing or (each.usedGpuMemory or 0) > _MOST_FOR_DISPLAY
    }


def _processes(handle: object) -> dict[int, GpuLoad]:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - _RECENT) * 1e6))
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND):  # both mean that none was busy
            raise
        samples = []
    busy = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return {each.pid: GpuLoad(busy.get(each.pid, 0), each.usedGpuMemory) for each in running}


def _is_sliced(handle: object) -> bool:
    return bool(_ask(pynvml.nvmlDeviceGetMigMode, handle, default=[0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _parts(handle: object) -> list[object]:
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle, default=0))
    return [part for place in places if (part := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place))]


def _ask(query: Callable[..., Any], *arguments: object, default: Any = None) -> Any:
    """For the many things that some cards or drivers cannot tell."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second: the driver is too old for the query
        return default


def _gpu(handle: object, index: int) -> DetectedDevice:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    address = _address(_ask(pynvml.nvmlDeviceGetPciInfo, handle))
    if system.path("/dev/dxg").exists():  # under WSL, all cards are behind that one file
        files: tuple[str, ...] = ()
    elif (minor := _ask(pynvml.nvmlDeviceGetMinorNumber, handle)) is None:
        files = next((card.device.files for card in from_proc() if card.address == address), ())
    else:
        files = (str(system.path(f"/dev/nvidia{minor}")),)
    mask = _ask(pynvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS, default=())
    cpus = tuple(64 * place + bit for place, word in enumerate(mask) if word for bit in range(64) if word >> bit & 1)
    if uuid not in _peers_by_uuid:
        _peers_by_uuid[uuid] = Counter(_link_ends(handle))
    memory_errors = _memory_errors(handle)
    fault = _fault(handle) or ecc_fault(memory_errors)
    gpu = device(NVIDIA, index, _name(handle), files=files, uuid=uuid, memory=_memory(handle), fault=fault)
    return DetectedDevice(gpu, address, cpus, _peers_by_uuid[uuid], has_memory_errors=memory_errors > 0)


def _name(handle: object) -> str:
    try:
        return str(pynvml.nvmlDeviceGetName(handle))
    except UnicodeDecodeError:  # WSL's 555 driver answers with junk
        return ""


def _address(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else ""


def _memory(handle: object) -> int:
    info = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(info.total) >> 20 if info else 0


def _link_ends(handle: object) -> Iterator[str]:
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            if _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield SWITCH
            elif pci := _ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                yield _address(pci)


def _memory_errors(handle: object) -> int:
    kind, since = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return int(_ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, since, default=0))


def _fault(handle: object) -> str:
    try:
        _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
    except pynvml.NVMLError:  # only cards since the A100 remap rows
        pending = failed = False
    if failed:
        return "it has run out of spare memory rows, and must be replaced"
    if pending:
        return "it needs a reset, to remap a faulty memory row"
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return _LOST.get(error.value, "")
    return ""


def _slices(handle: object, gpu: DetectedDevice) -> Iterator[DetectedDevice]:
    minors = system.table(system.path("/proc/driver/nvidia-caps/mig-minors"))
    minor = "".join(gpu.device.files).rpartition("nvidia")[2]
    for part in _parts(handle):
        instance = f"gpu{minor}/gi{pynvml.nvmlDeviceGetGpuInstanceId(part)}"
        rights = (f"{instance}/access", f"{instance}/ci{pynvml.nvmlDeviceGetComputeInstanceId(part)}/access")
        files = [system.path(f"/dev/nvidia-caps/nvidia-cap{minors[each]}") for each in rights if each in minors]
        described = device(
            *(NVIDIA, gpu.device.index, pynvml.nvmlDeviceGetName(part).replace(" MIG ", " ")),
            files=(*gpu.device.files, *map(str, files)),
            uuid=pynvml.nvmlDeviceGetUUID(part),
            memory=_memory(part),
            fault=gpu.device.fault,
        )
        yield replace(gpu, device=described, peers={}, parent=gpu.device.uuid)
