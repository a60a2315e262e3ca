"""fake_gpus.conf, with which Slurm's tests describe GPUs in place of detection."""

from pathlib import Path

from batchyard.conf.accelerators import NVIDIA
from batchyard.conf.values import ranges
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmd.detection import system
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, DetectorResult, device

FILE = "fake_gpus.conf"


def read(path: Path) -> DetectorResult:
    cards: list[DetectedDevice] = []
    lines = [line for line in system.text(path).splitlines() if line.strip() and not line.startswith("#")]
    rows = [["" if field == "(null)" else field for field in map(str.strip, line.split("|"))] for line in lines]
    addresses = ["".join(row[4:5]) for row in rows]
    for line, row in zip(lines, rows, strict=True):
        try:
            model, _, cpus, links, file, uuid, flags = row + [""] * (7 - max(5, len(row)))
            near = tuple(ranges.members(ranges.parse_ranges(cpus))) if cpus else ()
            peers = dict(zip(addresses, map(int, filter(None, links.split(","))), strict=False))
        except ValueError:
            raise FatalError(f"{path}: {line!r} is not TYPE|CPU COUNT|CPUS|LINKS|FILE[|UUID[|FLAGS]]") from None
        card = DetectedDevice(
            device(NVIDIA, len(cards), model, files=tuple(file.split(",")), uuid=uuid), file, near, peers
        )
        cards.append(card.but(flags=tuple(filter(None, flags.lower().split(",")))))
    return DetectorResult(tuple(cards))
