"""The process that talks to the drivers, so that one that hangs or crashes takes only this with it.

Its input is a socket. For each detector that a line there names, it writes back a line: what that one found.
"""

import os
import sys
from collections.abc import Callable

import msgspec

from batchyard.daemon.slurmd.detection import nvidia, sysfs
from batchyard.daemon.slurmd.detection.detected import METER, DetectedDevice, DetectorResult

_DETECTORS: dict[str, Callable[[], list[DetectedDevice]]] = {
    "nvml": nvidia.from_nvml,
    "nvidia": nvidia.from_proc,
    "rsmi": sysfs.amd,
    "oneapi": sysfs.intel,
    "nrt": sysfs.neuron,
    "tpu": sysfs.tpu,
}


def _find(detector: str) -> DetectorResult:
    if detector == METER:
        return DetectorResult(readings=nvidia.readings() | sysfs.amd_readings())
    return DetectorResult(tuple(_DETECTORS[detector]()))


def main() -> None:
    for line in sys.stdin:
        for detector in line.split():
            try:
                finding = _find(detector)
            except (OSError, ValueError) as error:
                finding = DetectorResult(error=f"detection failed: {error}")
            os.write(sys.stdin.fileno(), msgspec.json.encode(finding) + b"\n")


if __name__ == "__main__":
    main()
