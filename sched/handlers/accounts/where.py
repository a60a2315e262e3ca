"""Which records the conditions of a `where` choose, and which keys each of sacctmgr's commands takes.

Conditions with the same key are alternatives, and every key must hold. A key is compared by name if `_NAME_GETTERS`
has it. Any other key is a setting, and holds if applying it would leave the record as it is.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from batchyard.sched.handlers.accounts.settings import (
    INVALID_ARGUMENT,
    SETTERS,
    RecordT,
    apply_settings,
    parse_name,
    split_list,
)
from batchyard.sched.model.accounts import Account, Association, EditEntity, EditOption, EditVerb, Qos, User
from batchyard.sched.model.replies import Refused
from batchyard.sched.state.accounting_database import AccountingDatabase, assoc_key

Where = Sequence[EditOption]

_MAX_NEW_ASSOCIATIONS = 100_000  # from one command, whose lists multiply


def _parent_name(database: AccountingDatabase, association: Association) -> list[str]:
    parent = database.parent(association)
    return [parent.account] if parent and not association.user else []


def _default_accounts(database: AccountingDatabase, user: User) -> list[str]:
    return [association.account for association in database.user_associations(user.name) if association.is_default]


# By kind of record and by key, the names that a record has under that key.
_NAME_GETTERS: dict[type, dict[str, Callable[[AccountingDatabase, Any], Collection[str]]]] = {
    Association: {
        "Cluster": lambda _, association: [association.cluster],
        "Account": lambda _, association: [association.account],
        "User": lambda _, association: [association.user],
        "Partition": lambda _, association: [association.partition],
        "ID": lambda _, association: [str(association.id)],
        "Parent": _parent_name,
        "QOS": lambda database, association: database.with_inherited(association).qos,
        "DefaultQOS": lambda database, association: [database.with_inherited(association).default_qos],
    },
    Account: {
        "Account": lambda _, account: [account.name],
    },
    User: {
        "User": lambda _, user: [user.name],
        "DefaultAccount": _default_accounts,
        "WCKeys": lambda _, user: user.wckeys,
    },
    Qos: {
        "Name": lambda _, qos: [qos.name],
        "ID": lambda _, qos: [str(qos.id)],
        "Preempt": lambda _, qos: qos.preempt,
    },
}


def condition_keys(kind: type) -> list[str]:
    """Return the keys by which records of this kind can be chosen."""
    return list(_NAME_GETTERS[kind] | SETTERS[kind])


class CommandKeys(NamedTuple):
    """The keys that a command takes. Their order matters, since sacctmgr gives an abbreviation to the first."""

    where: Collection[str]  # in an addition: the names, and where they go
    settings: Collection[str] = ()


CONDITION_KEYS = {
    EditEntity.ACCOUNT: [*condition_keys(Account), *condition_keys(Association)],
    EditEntity.CLUSTER: ["Cluster", *SETTERS[Association]],
    EditEntity.COORDINATOR: ["User", "Account"],
    EditEntity.QOS: condition_keys(Qos),
    EditEntity.USER: ["User", "Account", *condition_keys(User), *condition_keys(Association)],
}
_ACCOUNT_SETTINGS = [*SETTERS[Account], *SETTERS[Association]]
_USER_SETTINGS = ["DefaultAccount", *SETTERS[User], *SETTERS[Association]]
_ADD_KEYS = {
    EditEntity.ACCOUNT: CommandKeys(["Account", "Cluster", "Parent"], _ACCOUNT_SETTINGS),
    EditEntity.CLUSTER: CommandKeys(["Cluster"], SETTERS[Association]),
    EditEntity.COORDINATOR: CommandKeys(["User", "Account"]),
    EditEntity.QOS: CommandKeys(["Name"], SETTERS[Qos]),
    EditEntity.USER: CommandKeys(["User", "Account", "Cluster", "Partition"], _USER_SETTINGS),
}
_MODIFY_SETTINGS = {
    EditEntity.ACCOUNT: ["Parent", *_ACCOUNT_SETTINGS, "RawUsage"],
    EditEntity.CLUSTER: [*SETTERS[Association]],
    EditEntity.QOS: [*SETTERS[Qos], "RawUsage"],
    EditEntity.USER: [*_USER_SETTINGS, "NewName", "RawUsage"],
}
# `modify qos` also takes the cluster on which RawUsage is set.
_MODIFY_CONDITIONS = CONDITION_KEYS | {EditEntity.QOS: [*CONDITION_KEYS[EditEntity.QOS], "Cluster"]}
COMMAND_KEYS = {
    EditVerb.ADD: _ADD_KEYS,
    EditVerb.LOAD: _ADD_KEYS,
    EditVerb.MODIFY: {
        entity: CommandKeys(_MODIFY_CONDITIONS[entity], keys) for entity, keys in _MODIFY_SETTINGS.items()
    },
    EditVerb.DELETE: {entity: CommandKeys(keys) for entity, keys in CONDITION_KEYS.items()},
}


def names_under(options: Iterable[EditOption], key: str) -> list[str]:
    """Return all the names that are given under a key. An empty value stands for the empty name.

    Names are in lower case, except those of users, which must match the system's.
    """
    names: list[str] = []
    for option in options:
        if option.key == key:
            names += split_list(option.value) or [""]
    return list(dict.fromkeys(name if key == "User" else name.lower() for name in names))


def valid_names(options: Iterable[EditOption], key: str) -> list[str]:
    try:
        return [parse_name(name) for name in names_under(options, key) if name]
    except ValueError as error:
        raise Refused(INVALID_ARGUMENT, str(error)) from None


def required_names(options: Iterable[EditOption], key: str, what: str) -> list[str]:
    names = valid_names(options, key)
    if not names:
        raise Refused(f"Need name of {what}")
    return names


def single_name(options: Sequence[EditOption], key: str) -> str:
    """Return the one name under a key, or the empty name if the key is not given."""
    if not names_under(options, key):
        return ""
    names = valid_names(options, key)
    if len(names) != 1:
        raise Refused(INVALID_ARGUMENT, f"{key} takes one name")
    return names[0]


def combinations(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return each way to take one item of each of a command's lists."""
    if prod(map(len, lists)) > _MAX_NEW_ASSOCIATIONS:
        raise Refused(INVALID_ARGUMENT, f"one command adds at most {_MAX_NEW_ASSOCIATIONS} associations")
    return list(product(*lists))


def filters_associations(where: Where, kind: type) -> bool:
    """Whether some condition is on the associations of an account or a user (`kind`), and not on the record itself."""
    return any(option.key in condition_keys(Association) and option.key not in condition_keys(kind) for option in where)


def select_accounts(database: AccountingDatabase, where: Where) -> list[Account]:
    return _filter(database, _look_up(database.accounts, names_under(where, "Account")), Account, where)


def select_users(database: AccountingDatabase, where: Where) -> list[User]:
    return _filter(database, _look_up(database.users, names_under(where, "User")), User, where)


def select_qos(database: AccountingDatabase, where: Where) -> list[Qos]:
    chosen = _filter(database, _look_up(database.qos, names_under(where, "Name")), Qos, where)
    return sorted(chosen, key=lambda qos: qos.id)


def select_associations(database: AccountingDatabase, among: Iterable[Association], where: Where) -> list[Association]:
    return sorted(_filter(database, among, Association, where), key=assoc_key)


def _look_up(table: dict[str, RecordT], names: list[str]) -> list[RecordT]:
    """Return the records with these names, or all if no name is given, in the order of their names."""
    return [table[name] for name in sorted(names or table) if name in table]


def _filter(
    database: AccountingDatabase, records: Iterable[RecordT], kind: type[RecordT], where: Where
) -> list[RecordT]:
    """Keep the records that meet those of the conditions that are for their kind."""
    chosen = list(records)
    for key in dict.fromkeys(option.key for option in where):
        if get_names := _NAME_GETTERS[kind].get(key):
            wanted = set(names_under(where, key))
            chosen = [record for record in chosen if not wanted.isdisjoint(get_names(database, record))]
        elif key in SETTERS[kind]:
            settings = _alternative_settings(where, key)
            chosen = [record for record in chosen if any(apply_settings(record, [it]) == record for it in settings)]
    return chosen


def _alternative_settings(where: Where, key: str) -> list[EditOption]:
    """Return a setting for each value that the conditions accept under a key."""
    sign = "+" if key == "Flags" else ""  # a record that has the flag may have others too
    commas_are_in_value = "TRES" in key or key in ("Comment", "Description", "PreemptMode")
    values: list[str] = []
    for option in where:
        if option.key != key:
            continue
        if commas_are_in_value:
            values.append(option.value)
        else:
            values += split_list(option.value) or [""]
    return [EditOption(key, value, sign) for value in values]
