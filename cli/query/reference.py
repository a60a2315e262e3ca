"""Every field that a format can name, for the compatibility page."""

from typing import Any

from batchyard.cli.query.fields.accounting import ACCOUNTING_FIELDS, STATUS_FIELDS
from batchyard.cli.query.fields.group import GROUP_FIELDS
from batchyard.cli.query.fields.job import JOB_FIELDS
from batchyard.cli.query.fields.step import STEP_FIELDS
from batchyard.cli.query.format.field import Table

_TABLES: dict[str, Table[Any]] = {
    "squeue": JOB_FIELDS,
    "squeue --steps": STEP_FIELDS,
    "sinfo": GROUP_FIELDS,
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
