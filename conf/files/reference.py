"""Every key, value and file of the configuration, with its support level, for docs/compatibility.py."""

from collections.abc import Iterator
from typing import NamedTuple

from batchyard.conf.files import other_files
from batchyard.conf.files.cgroup import CGROUP
from batchyard.conf.files.gres import GRES
from batchyard.conf.files.ignored_keys import NO_SPANK
from batchyard.conf.files.key_table import Key
from batchyard.conf.files.load import LINE_TABLES
from batchyard.conf.files.oci import OCI
from batchyard.conf.files.power import HELPERS
from batchyard.conf.files.settings import SETTINGS
from batchyard.conf.files.support import UNKNOWN, Support, loss
from batchyard.conf.files.topology import TOPOLOGY, UNIT_TABLES

TABLES = (SETTINGS, *LINE_TABLES, GRES, CGROUP, OCI, HELPERS, *UNIT_TABLES.values(), TOPOLOGY)


class ReferenceEntry(NamedTuple):
    file: str
    opening_key: str  # of the line, such as NodeName; empty for a file's global settings
    name: str  # `Key` or `Key=value`; `Key=*` stands for the values that are not listed
    support: Support


def key_reference() -> list[ReferenceEntry]:
    return [
        ReferenceEntry(table.file, table.opening_key, name, support)
        for table in TABLES
        for key in table.keys
        for name, support in _support_by_name(key).items()
    ]


def file_reference() -> Iterator[tuple[str, Support]]:
    yield from other_files.FILES.items()
    yield other_files.PLUGSTACK, NO_SPANK
    for name, plugin in other_files.PLUGIN_FILES.items():
        yield name, loss(f"only with {plugin}, and then the same as that")
    for key, support in other_files.SLURMDBD_LOSSES.items():
        yield f"{other_files.SLURMDBD}={key}", support


def _support_by_name(key: Key) -> dict[str, Support]:
    if key.retired or not key.values:
        return dict.fromkeys((key.name, *key.aliases), key.default_support)
    entries = {f"{key.name}={value}": support for value, support in key.values.items()}
    if key.default_support is not UNKNOWN:
        entries |= {f"{name}=*": key.default_support for name in (key.name, *key.aliases)}
    return entries
