"""Every key of the conf files, and what it does here."""

from typing import Literal, NamedTuple

from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.devices import GRES
from batchyard.conf.files.global_keys.setting_keys import SETTINGS
from batchyard.conf.files.keys import ALWAYS, Key
from batchyard.conf.files.load import RECORDS
from batchyard.conf.files.power import HELPERS
from batchyard.conf.files.topology import TOPOLOGY, UNITS

Status = Literal["supported", "no effect", "refused"]

TABLES = (SETTINGS, *RECORDS, GRES, CGROUP, HELPERS, *UNITS.values(), TOPOLOGY)


class KeyInfo(NamedTuple):
    file: str
    record: str  # the key that opens the line, such as NodeName; empty for a file's own settings
    name: str
    status: Status
    note: str


def key_reference() -> list[KeyInfo]:
    return [
        KeyInfo(table.file, table.record, name, _status(key), _note(key) if name == key.name else f"same as {key.name}")
        for table in TABLES
        for key in table.keys
        for name in (key.name, *key.aliases)
    ]


def _status(key: Key) -> Status:
    if key.field and key.inert != ALWAYS:
        return "supported"
    return "refused" if key.refused else "no effect"


def _note(key: Key) -> str:
    return "retired from Slurm" if key.retired else key.note
