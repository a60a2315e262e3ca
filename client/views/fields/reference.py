"""Every field that a format can name, for the compatibility page."""

from typing import Any

from batchyard.client.views.field import FieldTable
from batchyard.client.views.fields.accounting import ACCOUNTING_FIELDS, STATUS_FIELDS
from batchyard.client.views.fields.job import JOB_FIELDS
from batchyard.client.views.fields.node_group import NODE_GROUP_FIELDS
from batchyard.client.views.fields.step import STEP_FIELDS

_TABLES: dict[str, FieldTable[Any]] = {
    "squeue": JOB_FIELDS,
    "squeue --steps": STEP_FIELDS,
    "sinfo": NODE_GROUP_FIELDS,
    "sacct": ACCOUNTING_FIELDS,
    "sstat": STATUS_FIELDS,
}


def field_reference() -> list[tuple[str, str, str]]:
    """The command, the field with any letter of its own, and "supported" or "no effect"."""
    return [
        (
            command,
            f"{field.name} (%{field.letter})" if field.letter else field.name,
            "no effect" if field.no_effect else "supported",
        )
        for command, table in _TABLES.items()
        for field in sorted(table, key=lambda field: field.name.lower())
    ]
