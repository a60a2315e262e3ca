"""The process that talks to the drivers, so that one that hangs or crashes takes only this process with it.

Its standard input is a socket. For each detector that a line there names, it writes back a DetectorResult as a line of
JSON.
"""

import os
import sys
from collections.abc import Callable

import msgspec

from batchyard.daemon.slurmd.detection import nvidia, sysfs
from batchyard.daemon.slurmd.detection.detected import GPU_READINGS, DetectedDevice, DetectorResult

_DETECTORS: dict[str, Callable[[], list[DetectedDevice]]] = {
    "nvml": nvidia.detect_with_nvml,
    "nvidia": nvidia.detect_from_proc,
    "rsmi": sysfs.detect_amd,
    "oneapi": sysfs.detect_intel,
    "nrt": sysfs.detect_neuron,
    "tpu": sysfs.detect_tpu,
}


def _run_detector(detector: str) -> DetectorResult:
    try:
        if detector == GPU_READINGS:
            return DetectorResult(readings=nvidia.readings() | sysfs.amd_readings())
        return DetectorResult(tuple(_DETECTORS[detector]()))
    except (OSError, ValueError) as error:
        return DetectorResult(error=f"detection failed: {error}")


def main() -> None:
    for line in sys.stdin:
        for detector in line.split():
            os.write(sys.stdin.fileno(), msgspec.json.encode(_run_detector(detector)) + b"\n")


if __name__ == "__main__":
    main()
