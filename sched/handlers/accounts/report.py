"""The lines in which sacctmgr tells what a command has changed. Scripts match their headings, so those are Slurm's."""

from collections import defaultdict
from collections.abc import Iterable

from batchyard.sched.model.accounts import Account, AnyEntry, Association, EditOption, IdCounters, Qos, User
from batchyard.sched.state.accounting_database import AccountingDatabase

_KINDS = {Qos: "QOS(s)", Account: "Account(s)", User: "User(s)", Association: "Association(s)"}


def describe(association: Association, account_width: int = 20) -> str:
    """Name an association as sacctmgr does: `C = cluster A = account U = user P = partition`."""
    text = f"C = {association.cluster:<10} A = {association.account:<{account_width}}"
    if association.user:
        text += f" U = {association.user:<9}"
    if association.partition:
        text += f" P = {association.partition}"
    return text.rstrip()


def describe_with_parent(database: AccountingDatabase, association: Association) -> str:
    parent = database.parent(association)
    if association.user or not parent:
        return describe(association)
    return f"{describe(association)} of {parent.account}"


def describe_settings(settings: Iterable[EditOption]) -> list[str]:
    return [f"{option.key:<13} {option.sign}= {option.value}" for option in settings]


def describe_changes(database: AccountingDatabase) -> list[str]:
    """Report all that differs from the last commit, in a section for each verb and kind of record."""
    sections: dict[str, list[str]] = defaultdict(list)
    for old, new in database.uncommitted():
        entry = new or old
        if not entry or isinstance(entry, IdCounters):
            continue
        kind = _KINDS[type(entry)]
        if not new:
            sections[f"Deleting {kind}"].append(_name_of(entry))
        elif not old:
            sections[f"Adding {kind}"].append(_name_of(entry))
        else:
            sections[f"Changed {kind}"].append(_name_of(entry))
    lines = []
    for heading, names in sections.items():
        lines.append(f" {heading}")
        lines += [f"  {name}" for name in names]
    return lines


def _name_of(entry: AnyEntry) -> str:
    return describe(entry) if isinstance(entry, Association) else entry.key
