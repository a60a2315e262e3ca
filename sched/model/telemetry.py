"""How busy accelerators are."""

from batchyard.conf.records import Record


class DeviceUse(Record, frozen=True):
    device: int  # its position in the node's hardware
