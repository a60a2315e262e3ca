"""fake_gpus.conf, with which Slurm's tests describe GPUs in place of detection."""

from pathlib import Path
from typing import NamedTuple

from batchyard.conf.accelerators import NVIDIA
from batchyard.conf.values import ranges
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmd.detection import system
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, DetectorResult, make_device

FILE = "fake_gpus.conf"


class _FakeGpu(NamedTuple):
    model: str
    cpus: tuple[int, ...]
    links: list[int]  # to each GPU of the file, in order
    file: str  # which also serves as its address
    uuid: str
    flags: tuple[str, ...]


def read(path: Path) -> DetectorResult:
    gpus = []
    for line in system.read_text(path).splitlines():
        if line.strip() and not line.startswith("#"):
            try:
                gpus.append(_parse_line(line))
            except ValueError:
                raise FatalError(f"{path}: {line!r} is not TYPE|CPU COUNT|CPUS|LINKS|FILE[|UUID[|FLAGS]]") from None
    addresses = [gpu.file for gpu in gpus]
    found = []
    for index, gpu in enumerate(gpus):
        device = make_device(NVIDIA, index, gpu.model, files=tuple(gpu.file.split(",")), uuid=gpu.uuid)
        peers = dict(zip(addresses, gpu.links, strict=False))
        found.append(DetectedDevice(device, gpu.file, gpu.cpus, peers).with_device_fields(flags=gpu.flags))
    return DetectorResult(tuple(found))


def _parse_line(line: str) -> _FakeGpu:
    """Raises ValueError."""
    fields = ["" if field == "(null)" else field for field in map(str.strip, line.split("|"))]
    model, _, cpus, links, file, *optional = fields
    uuid, flags = optional + [""] * (2 - len(optional))
    return _FakeGpu(
        model=model,
        cpus=tuple(ranges.members(ranges.parse_ranges(cpus))) if cpus else (),
        links=[int(count) for count in links.split(",") if count],
        file=file,
        uuid=uuid,
        flags=tuple(flag for flag in flags.lower().split(",") if flag),
    )
