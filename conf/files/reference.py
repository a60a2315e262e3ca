"""Every key, value and file of the configuration, with its class."""

from collections.abc import Iterator
from typing import NamedTuple

from batchyard.conf.files import other_files
from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.devices import GRES
from batchyard.conf.files.global_keys.ignored_keys import NO_SPANK
from batchyard.conf.files.global_keys.setting_keys import SETTINGS
from batchyard.conf.files.keys import Key
from batchyard.conf.files.load import RECORDS
from batchyard.conf.files.power import HELPERS
from batchyard.conf.files.support import UNKNOWN, Support, loss
from batchyard.conf.files.topology import TOPOLOGY, UNITS

TABLES = (SETTINGS, *RECORDS, GRES, CGROUP, HELPERS, *UNITS.values(), TOPOLOGY)


class KeyInfo(NamedTuple):
    file: str
    record: str  # the key that opens the line, such as NodeName; empty for a file's own settings
    name: str  # `Key` or `Key=value`; `Key=*` stands for the values that are not listed
    support: Support


def key_reference() -> list[KeyInfo]:
    return [
        KeyInfo(table.file, table.record, name, support)
        for table in TABLES
        for key in table.keys
        for name, support in _entries(key).items()
    ]


def file_reference() -> Iterator[tuple[str, Support]]:
    yield from other_files.FILES.items()
    yield other_files.PLUGSTACK, NO_SPANK
    for name, user in other_files.PLUGIN_FILES.items():
        yield name, loss(f"only with {user}, and then the same as that")
    for key, support in other_files.SLURMDBD_LOSSES.items():
        yield f"{other_files.SLURMDBD}={key}", support


def _entries(key: Key) -> dict[str, Support]:
    if key.retired or not key.values:
        return dict.fromkeys((key.name, *key.aliases), key.own_support)
    entries = {f"{key.name}={value}": support for value, support in key.values.items()}
    if key.own_support is not UNKNOWN:
        entries |= {f"{name}=*": key.own_support for name in (key.name, *key.aliases)}
    return entries
