"""Which records the conditions of a `where` choose. Terms with one key are alternatives, and all keys must hold."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from batchyard.sched.model.accounts import Account, Association, EditOption, Qos, User
from batchyard.sched.policy.accounts.attributes import SETTERS, E, applied, items
from batchyard.sched.policy.accounts.registry import AccountingDatabase, place_of


def _parent_name(registry: AccountingDatabase, association: Association) -> list[str]:
    return [parent.account] if not association.user and (parent := registry.parent(association)) else []


# What a record has under each key that is compared by name.
_NAMED: dict[type, dict[str, Callable[[AccountingDatabase, Any], Collection[str]]]] = {
    Association: {
        "Cluster": lambda _, each: [each.cluster],
        "Account": lambda _, each: [each.account],
        "User": lambda _, each: [each.user],
        "Partition": lambda _, each: [each.partition],
        "ID": lambda _, each: [str(each.id)],
        "Parent": _parent_name,
        "QOS": lambda registry, each: registry.inherited(each).qos,
        "DefaultQOS": lambda registry, each: [registry.inherited(each).default_qos],
    },
    Account: {"Account": lambda _, each: [each.name]},
    User: {
        "User": lambda _, each: [each.name],
        "DefaultAccount": lambda registry, each: [own.account for own in registry.of_user(each.name) if own.is_default],
        "WCKeys": lambda _, each: each.wckeys,
    },
    Qos: {
        "Name": lambda _, each: [each.name],
        "ID": lambda _, each: [str(each.id)],
        "Preempt": lambda _, each: each.preempt,
    },
}


def keys(kind: type) -> list[str]:
    return list(_NAMED[kind] | SETTERS[kind])


def names(terms: Iterable[EditOption], key: str) -> list[str]:
    """All that are given under a key. An empty value stands for the empty name."""
    given = (name for term in terms if term.key == key for name in items(term.value) or [""])
    return list(dict.fromkeys(name if key == "User" else name.lower() for name in given))


def narrows_associations(where: Iterable[EditOption], kind: type) -> bool:
    return any(term.key in keys(Association) and term.key not in keys(kind) for term in where)


def choose(registry: AccountingDatabase, records: Iterable[E], kind: type[E], where: Sequence[EditOption]) -> list[E]:
    """By those of the conditions that are for this kind of record."""
    chosen = list(records)
    for key in dict.fromkeys(term.key for term in where):
        if get := _NAMED[kind].get(key):
            wanted = set(names(where, key))
            chosen = [each for each in chosen if not wanted.isdisjoint(get(registry, each))]
        elif key in SETTERS[kind]:  # it holds if setting it would change nothing
            terms = [EditOption(key, term.value, "+" * (key == "Flags")) for term in where if term.key == key]
            values = [[term] for whole in terms for term in _alternatives(whole)]
            chosen = [each for each in chosen if any(applied(each, value) == each for value in values)]
    return chosen


def _alternatives(term: EditOption) -> list[EditOption]:
    whole = "TRES" in term.key or term.key in ("Comment", "Description", "PreemptMode")
    return [term] if whole else [EditOption(term.key, item, term.sign) for item in items(term.value) or [""]]


def accounts(registry: AccountingDatabase, where: Sequence[EditOption]) -> list[Account]:
    return _by_name(registry, registry.accounts, Account, "Account", where)


def users(registry: AccountingDatabase, where: Sequence[EditOption]) -> list[User]:
    return _by_name(registry, registry.users, User, "User", where)


def qos(registry: AccountingDatabase, where: Sequence[EditOption]) -> list[Qos]:
    return sorted(_by_name(registry, registry.qos, Qos, "Name", where), key=lambda each: each.id)


def _by_name(
    registry: AccountingDatabase, table: dict[str, E], kind: type[E], key: str, where: Sequence[EditOption]
) -> list[E]:
    return choose(registry, [table[name] for name in sorted(names(where, key) or table) if name in table], kind, where)


def associations(
    registry: AccountingDatabase, among: Iterable[Association], where: Sequence[EditOption]
) -> list[Association]:
    return sorted(choose(registry, among, Association, where), key=place_of)
