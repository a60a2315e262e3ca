"""NVIDIA's GPUs, through NVML or from the driver's files in /proc. This runs only in the probe.

A `handle` is NVML's for a GPU or for one of its MIG slices.
"""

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
from batchyard.daemon.slurmd.detection.detected import SWITCH, DetectedDevice, make_device, memory_error_fault
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

_AFFINITY_WORDS = 128  # of 64 CPUs each
_MAX_DESKTOP_MEMORY = 1 << 30  # bytes; a process that both draws and computes, and holds no more, is part of a desktop
_SAMPLE_WINDOW = 2  # seconds; NVML samples each process at least once in one
_FAULTS_OF_LOST_GPUS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
}
_PRINT_INIT_STATUS = "import ctypes; print(ctypes.CDLL('libnvidia-ml.so.1').nvmlInitWithFlags(0))"

_init_nvml = functools.cache(pynvml.nvmlInit)  # once, since it takes seconds where no persistence daemon runs
_peers_by_uuid: dict[str, dict[str, int]] = {}  # a GPU's links do not change, so they are asked for once


def _try_query(query: Callable[..., Any], *arguments: object, default: Any = None) -> Any:
    """For the many things that some GPUs or drivers cannot tell."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second: the driver is too old for the query
        return default


# Detection


def detect_from_proc() -> list[DetectedDevice]:
    """The directories are named by PCI address, which is also NVML's order."""
    gpus: list[DetectedDevice] = []
    for directory in sorted(system.path("/proc/driver/nvidia/gpus").glob("*")):
        information = system.read_table(directory / "information", ":")
        file = system.path(f"/dev/nvidia{information.get('Device Minor', '?')}")
        is_excluded = "Yes" in (information.get("GPU Excluded"), information.get("Blacklisted"))
        # A container sees all the host's GPUs here, but has the files of only its own.
        if is_excluded or not file.exists():
            continue
        uuid = information.get("GPU UUID", "")
        if "?" in uuid:  # the GPU has not been used yet
            uuid = ""
        device = make_device(NVIDIA, len(gpus), information.get("Model", ""), files=(str(file),), uuid=uuid)
        cpus = system.cpus_near(system.path("/sys/bus/pci/devices") / directory.name)
        gpus.append(DetectedDevice(device, directory.name, cpus))
    return gpus


def detect_with_nvml() -> list[DetectedDevice]:
    """A GPU in MIG mode is listed as its slices."""
    try:
        _check_driver()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return _detect_despite_nvml_error(error.value)
    found: list[DetectedDevice] = []
    cuda_index = 0
    indexes_are_reliable = True
    for number in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            gpu = _describe_gpu(handle, cuda_index)
            is_sliced = _is_in_mig_mode(handle)
            found += list(_describe_slices(handle, gpu)) if is_sliced else [gpu]
        except pynvml.NVMLError as error:
            # CUDA skips a GPU that it may not open. Whether it counts a broken one, nobody can say.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                indexes_are_reliable = False
            continue
        cuda_index += 1
        if is_sliced or gpu.device.fault in _FAULTS_OF_LOST_GPUS.values():
            indexes_are_reliable = False
    return found if indexes_are_reliable else [each.named_by_uuid() for each in found]


def _check_driver() -> None:
    """Raises the NVMLError that a new job would meet. After an upgrade, the library that was loaded still works."""
    is_initialised = _init_nvml.cache_info().currsize > 0
    if not is_initialised:
        _init_nvml()
        return
    printed = subprocess.run([sys.executable, "-IS", "-c", _PRINT_INIT_STATUS], capture_output=True).stdout.strip()
    status = int(printed) if printed else pynvml.NVML_ERROR_UNKNOWN
    if status != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(status)


def _detect_despite_nvml_error(status: int) -> list[DetectedDevice]:
    gpus = detect_from_proc()
    if status == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:  # a container may have CUDA's library and not NVML's
        return gpus
    if status == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        fault = "the driver and its libraries differ in version, as after an upgrade without a reboot"
    else:
        fault = f"the driver does not start (NVML error {status})"
    if not gpus:
        raise OSError(fault)
    return [gpu.with_fault(fault) for gpu in gpus]


def _describe_gpu(handle: object, index: int) -> DetectedDevice:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    address = _pci_address(_try_query(pynvml.nvmlDeviceGetPciInfo, handle))
    if uuid not in _peers_by_uuid:
        _peers_by_uuid[uuid] = Counter(_nvlink_peers(handle))
    memory_errors = _uncorrectable_errors(handle)
    device = make_device(
        NVIDIA,
        index,
        _model(handle),
        files=_device_files(handle, address),
        uuid=uuid,
        memory=_total_memory(handle),
        fault=_hardware_fault(handle) or memory_error_fault(memory_errors),
    )
    return DetectedDevice(
        device, address, _cpus_near(handle), _peers_by_uuid[uuid], has_memory_errors=memory_errors > 0
    )


def _describe_slices(handle: object, gpu: DetectedDevice) -> Iterator[DetectedDevice]:
    """A slice needs its GPU's device file, and the capability files of its GPU instance and its compute instance."""
    capability_minors = system.read_table(system.path("/proc/driver/nvidia-caps/mig-minors"))
    _, _, gpu_minor = "".join(gpu.device.files).rpartition("nvidia")
    for slice_handle in _slice_handles(handle):
        gpu_instance = f"gpu{gpu_minor}/gi{pynvml.nvmlDeviceGetGpuInstanceId(slice_handle)}"
        compute_instance = f"{gpu_instance}/ci{pynvml.nvmlDeviceGetComputeInstanceId(slice_handle)}"
        files = list(gpu.device.files)
        for instance in (gpu_instance, compute_instance):
            if minor := capability_minors.get(f"{instance}/access"):
                files.append(str(system.path(f"/dev/nvidia-caps/nvidia-cap{minor}")))
        device = make_device(
            NVIDIA,
            gpu.device.index,
            pynvml.nvmlDeviceGetName(slice_handle).replace(" MIG ", " "),
            files=tuple(files),
            uuid=pynvml.nvmlDeviceGetUUID(slice_handle),
            memory=_total_memory(slice_handle),
            fault=gpu.device.fault,
        )
        yield replace(gpu, device=device, peers={}, parent=gpu.device.uuid)


def _is_in_mig_mode(handle: object) -> bool:
    current, _pending = _try_query(pynvml.nvmlDeviceGetMigMode, handle, default=(None, None))
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _slice_handles(handle: object) -> list[object]:
    max_slices = _try_query(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle, default=0)
    handles = (_try_query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in range(max_slices))
    return [each for each in handles if each]


def _model(handle: object) -> str:
    try:
        return str(pynvml.nvmlDeviceGetName(handle))
    except UnicodeDecodeError:  # WSL's 555 driver answers with junk
        return ""


def _pci_address(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else ""


def _device_files(handle: object, address: str) -> tuple[str, ...]:
    if system.path("/dev/dxg").exists():  # under WSL, all GPUs are behind that one file
        return ()
    minor = _try_query(pynvml.nvmlDeviceGetMinorNumber, handle)
    if minor is None:
        return next((gpu.device.files for gpu in detect_from_proc() if gpu.address == address), ())
    return (str(system.path(f"/dev/nvidia{minor}")),)


def _cpus_near(handle: object) -> tuple[int, ...]:
    cpus = []
    for index, word in enumerate(_try_query(pynvml.nvmlDeviceGetCpuAffinity, handle, _AFFINITY_WORDS, default=())):
        cpus += [64 * index + bit for bit in range(word.bit_length()) if word & (1 << bit)]
    return tuple(cpus)


def _total_memory(handle: object) -> int:
    """In MiB."""
    info = _try_query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(info.total) >> 20 if info else 0


def _nvlink_peers(handle: object) -> Iterator[str]:
    """The address at the other end of each active link."""
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _try_query(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        peer_type = _try_query(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if peer_type == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            yield SWITCH
        elif pci := _try_query(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            yield _pci_address(pci)


def _uncorrectable_errors(handle: object) -> int:
    """Since the driver was loaded."""
    error_type = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return int(_try_query(pynvml.nvmlDeviceGetTotalEccErrors, handle, error_type, pynvml.NVML_VOLATILE_ECC, default=0))


def _hardware_fault(handle: object) -> str:
    """Empty for a GPU that is well."""
    try:
        _, _, remap_is_pending, remap_has_failed = pynvml.nvmlDeviceGetRemappedRows(handle)
    except pynvml.NVMLError:  # only GPUs since the A100 remap rows
        remap_is_pending = remap_has_failed = False
    if remap_has_failed:
        return "it has run out of spare memory rows, and must be replaced"
    if remap_is_pending:
        return "it needs a reset, to remap a faulty memory row"
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return _FAULTS_OF_LOST_GPUS.get(error.value, "")
    return ""


# Readings


def readings() -> dict[str, GpuReading]:
    """By UUID. Of a MIG slice, NVML tells only the memory."""
    _try_query(_init_nvml)
    same_pids = system.has_host_pids()
    found = {}
    for handle in _handles_of_gpus_and_slices():
        rates = _try_query(pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = _try_query(pynvml.nvmlDeviceGetMemoryInfo, handle)
        uuid = _try_query(pynvml.nvmlDeviceGetUUID, handle)
        if uuid and (rates or memory):
            load = GpuLoad(busy=rates.gpu if rates else None, memory=memory.used if memory else None)
            processes = _try_query(_load_by_pid, handle) if rates and same_pids else None
            found[uuid] = GpuReading(load, processes, _compute_memory_by_pid(handle), same_pids)
    return found


def _handles_of_gpus_and_slices() -> Iterator[object]:
    for number in range(_try_query(pynvml.nvmlDeviceGetCount, default=0)):
        if handle := _try_query(pynvml.nvmlDeviceGetHandleByIndex, number):
            yield from _slice_handles(handle) if _is_in_mig_mode(handle) else [handle]


def _compute_memory_by_pid(handle: object) -> dict[int, int | None]:
    """A compositor or a remote desktop opens a small compute context too, and is left out."""
    drawing = {each.pid for each in _try_query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle, default=())}
    direct = _try_query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle, default=())
    through_mps = _try_query(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle, default=())
    return {
        each.pid: each.usedGpuMemory
        for each in (*direct, *through_mps)
        if each.pid not in drawing or (each.usedGpuMemory or 0) > _MAX_DESKTOP_MEMORY
    }


def _load_by_pid(handle: object) -> dict[int, GpuLoad]:
    since_microseconds = int((time.time() - _SAMPLE_WINDOW) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_microseconds)
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND):  # both mean that none was busy
            raise
        samples = []
    latest_busy = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return {each.pid: GpuLoad(latest_busy.get(each.pid, 0), each.usedGpuMemory) for each in running}
