"""Every field that a format can name, for the compatibility page."""

from typing import Any

from batchyard.client.views.field import FieldTable
from batchyard.client.views.fields.accounting import SACCT_FIELDS, SSTAT_FIELDS
from batchyard.client.views.fields.job import JOB_FIELDS, STEP_FIELDS
from batchyard.client.views.fields.node import NODE_GROUP_FIELDS

_TABLES: dict[str, FieldTable[Any]] = {
    "squeue": JOB_FIELDS,
    "squeue --steps": STEP_FIELDS,
    "sinfo": NODE_GROUP_FIELDS,
    "sacct": SACCT_FIELDS,
    "sstat": SSTAT_FIELDS,
}


def field_reference() -> list[tuple[str, str, str]]:
    """For each field: its command, its name with any letter, and "supported" or "no effect"."""
    rows = []
    for command, table in _TABLES.items():
        for field in sorted(table, key=lambda field: field.name.lower()):
            name = f"{field.name} (%{field.letter})" if field.letter else field.name
            rows.append((command, name, "no effect" if field.no_effect else "supported"))
    return rows
