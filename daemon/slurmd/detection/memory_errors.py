"""Keeps a GPU withdrawn after uncorrectable memory errors, even once its driver has forgotten them.

Without persistence mode, NVIDIA's driver clears its count when the card's last client leaves. That looks just like a
reset. So the fault is kept in the spool, until the machine reboots or an administrator deletes that file.
"""

from pathlib import Path

from msgspec.structs import replace

from batchyard.conf.records import Record
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, DeviceScan


class MemoryErrors(Record, frozen=True):
    boot: str = ""
    faults: dict[str, str] = {}  # by UUID

    def with_those_of(self, survey: DeviceScan, boot: str) -> "MemoryErrors":
        cards = (card for finding in survey.values() for card in finding.cards)
        seen = {card.device.uuid: card.device.fault for card in cards if card.has_memory_errors}
        remembered = self.faults if boot == self.boot else {}
        faults = remembered | seen
        return MemoryErrors(boot, faults) if faults else MemoryErrors()

    def applied_to(self, survey: DeviceScan, file: Path) -> DeviceScan:
        def marked(card: DetectedDevice) -> DetectedDevice:
            if fault := self.faults.get(card.device.uuid):
                return card.but(fault=f"{fault}; after a reset, delete {file}")
            return card

        return {name: replace(finding, cards=tuple(map(marked, finding.cards))) for name, finding in survey.items()}
