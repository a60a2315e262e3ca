"""What a node remembers of its devices from one scan to the next: which it has had, and their memory errors.

A device that vanishes keeps its position, with a fault, so that no other device moves under a running job.
"""

from pathlib import Path

from msgspec.structs import replace

from batchyard.conf.records import Record
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, DetectorResult, DeviceScan

KnownDevices = dict[str, list[DetectedDevice]]  # by detector


def merge_scan(known: KnownDevices, scan: DeviceScan) -> KnownDevices:
    """The known devices as the scan finds them, with those that have vanished, and then the new ones."""
    return {detector: _merge_result(known.get(detector, []), result) for detector, result in scan.items()}


def present_devices(known: KnownDevices, scan: DeviceScan) -> KnownDevices:
    """Only the devices that the scan finds, each with the position that it had."""
    present: KnownDevices = {}
    for detector, devices in merge_scan({}, scan).items():
        present[detector] = []
        for device in devices:
            earlier = _find_same(device, known.get(detector, []))
            present[detector].append(replace(device, position=earlier.position if earlier else None))
    return present


def _merge_result(known: list[DetectedDevice], result: DetectorResult) -> list[DetectedDevice]:
    new = [replace(found, first_index=found.device.index) for found in result.devices]
    merged = []
    any_has_vanished = False
    for earlier in known:
        if found := _find_same(earlier, new):
            new.remove(found)
            merged.append(replace(found, first_index=earlier.first_index, position=earlier.position))
        else:
            any_has_vanished = True
            merged.append(earlier.with_fault(result.error or "it has vanished"))
    merged += new
    if any_has_vanished:  # CUDA may or may not count that one, so no index can be trusted
        return [device.named_by_uuid() for device in merged]
    return merged


def _find_same(device: DetectedDevice, candidates: list[DetectedDevice]) -> DetectedDevice | None:
    return next((candidate for candidate in candidates if candidate.is_same_as(device)), None)


class MemoryErrors(Record, frozen=True):
    """Keeps a GPU withdrawn after uncorrectable memory errors, even once its driver has forgotten them.

    Without persistence mode, NVIDIA's driver clears its count when the GPU's last client leaves. That looks just like a
    reset. So the fault is kept in the spool, until the machine reboots or an administrator deletes that file.
    """

    boot: str = ""  # the id of the boot in which they were seen
    faults: dict[str, str] = {}  # by UUID

    def updated_from(self, scan: DeviceScan, boot: str) -> "MemoryErrors":
        faults = dict(self.faults) if boot == self.boot else {}
        for result in scan.values():
            for gpu in result.devices:
                if gpu.has_memory_errors:
                    faults[gpu.device.uuid] = gpu.device.fault
        return MemoryErrors(boot, faults) if faults else MemoryErrors()

    def applied_to(self, scan: DeviceScan, file: Path) -> DeviceScan:
        """The scan with these faults in it. `file` is where they are kept."""

        def with_fault(gpu: DetectedDevice) -> DetectedDevice:
            if fault := self.faults.get(gpu.device.uuid):
                return gpu.with_fault(f"{fault}; after a reset, delete {file}")
            return gpu

        return {name: replace(result, devices=tuple(map(with_fault, result.devices))) for name, result in scan.items()}
