"""What sacctmgr's add, modify and delete do to each kind of entity.

`load` is `add`, except that it also modifies what exists already. The records that every cluster starts with (the
account root, the user root in it, and the QOS normal) are never deleted: naming one is an error, and a command that
only happens to match one passes over it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import prod

from msgspec.structs import replace

from batchyard.sched.handlers.accounts.settings import (
    INVALID_ARGUMENT,
    apply_settings,
    has_settings_for,
    parse_factor,
    parse_name,
)
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import (
    COMMAND_KEYS,
    Where,
    filters_associations,
    names_under,
    select_accounts,
    select_associations,
    select_qos,
    select_users,
)
from batchyard.sched.model.accounts import (
    NORMAL_QOS,
    ROOT,
    Account,
    AccountingEdit,
    AdminLevel,
    Association,
    EditEntity,
    EditOption,
    EditVerb,
    Qos,
    User,
)
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.state.accounting_database import AccountingDatabase

_MAX_NEW_ASSOCIATIONS = 100_000  # from one command, whose lists multiply


def apply_edit(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """Carry out one command, or raise Refused."""
    keys = COMMAND_KEYS[edit.verb].get(edit.entity)
    if not keys:
        raise Refused(f"No valid entity in {edit.verb} command")
    unknown = [option.key for option in edit.where if option.key not in keys.where]
    unknown += [option.key for option in edit.settings if option.key not in keys.settings]
    if unknown:
        raise Refused(f"Unknown option: {unknown[0]}")
    if edit.verb is EditVerb.LOAD:
        txn.require_level(AdminLevel.ADMINISTRATOR)
    is_operator = txn.caller_level >= AdminLevel.OPERATOR
    if not (is_operator or sets_own_defaults(edit, txn.caller) or _coordinates_any_account(txn)):
        raise Refused(ACCESS_DENIED, "that takes an administrator, an operator or a coordinator")
    verb = EditVerb.ADD if edit.verb is EditVerb.LOAD else edit.verb
    _COMMANDS[verb, edit.entity](txn, edit)


def sets_own_defaults(edit: AccountingEdit, caller: str) -> bool:
    """Whether the command only sets the caller's default account or WCKey, which any user may do."""
    return (
        edit.verb is EditVerb.MODIFY
        and edit.entity is EditEntity.USER
        and names_under(edit.where, "User") == [caller]
        and all(option.key in ("DefaultAccount", "DefaultWCKey") for option in edit.settings)
    )


def _coordinates_any_account(txn: AccountingTransaction) -> bool:
    database = txn.database
    return any(database.is_coordinator(txn.caller, account) for account in database.account_associations())


# Clusters


def _add_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """The local cluster exists from the start. Guides begin by adding it, so that is no error."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    names = _required_names(edit.where, "Cluster", "cluster to add")
    if edit.verb is not EditVerb.LOAD:
        existing = set(txn.database.clusters()) - {txn.local_cluster}
        names = [name for name in names if name not in existing]
    for name in names:
        txn.put_association(txn.database.ensure_cluster(name), edit.settings)
    _report_added(txn, edit, "Cluster", [f"Name           = {name}" for name in names], [])


def _modify_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    roots = select_associations(txn.database, txn.database.root_associations(), edit.where)
    _modify_associations(txn, roots, edit.settings, "Modified cluster defaults for associations...")


def _delete_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """The local cluster is not deleted, but goes back to how it started."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    database = txn.database
    roots = select_associations(database, database.root_associations(), edit.where)
    for old in database.subtrees(roots):
        if old.cluster != txn.local_cluster or not _is_built_in(old):
            txn.delete_association(old)
        elif old.user:
            database.put(Association(old.id, old.cluster, ROOT, old.user, parent=old.parent, is_default=True))
        else:
            database.put(Association(old.id, old.cluster, ROOT, parent=old.parent, qos=(NORMAL_QOS,)))
    txn.report("Deleting clusters...", (root.cluster for root in roots))


# QOSs


def _add_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    database = txn.database
    names = _required_names(edit.where, "Name", "qos to add")
    if edit.verb is not EditVerb.LOAD:
        names = [name for name in names if name not in database.qos]
    for name in names:
        qos = database.qos.get(name) or Qos(database.new_qos_id(), name, description=name)
        txn.put_qos(qos, edit.settings)
    _report_added(txn, edit, "QOS", names, [])


def _modify_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    chosen = select_qos(txn.database, edit.where)
    raw_usage = _raw_usage(edit.settings)
    for qos in chosen:
        txn.put_qos(qos, edit.settings)
        if raw_usage is not None:
            txn.qos_usage_resets[qos.name] = raw_usage
    txn.report("Modified qos...", (qos.name for qos in chosen))


def _delete_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """Delete QOSs, and take their names off the lists of associations and of other QOSs."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    if NORMAL_QOS in names_under(edit.where, "Name"):
        raise Refused("You are not allowed to remove the QOS normal", "it is that of every job that has no other")
    database = txn.database
    deleted = dict.fromkeys(qos.name for qos in select_qos(database, edit.where) if qos.name != NORMAL_QOS)
    for association in list(database.associations.values()):
        if association.default_qos in deleted:
            detail = f"DefQOS = {association.default_qos} {_describe(association)}"
            raise Refused("You can not remove the default QOS of an association", detail)
        kept = tuple(item for item in association.qos if item.lstrip("+-") not in deleted)
        if kept != association.qos:
            database.put(replace(association, qos=kept))
    for qos in list(database.qos.values()):
        if qos.name in deleted:
            database.delete(qos)
        else:
            database.put(replace(qos, preempt=tuple(name for name in qos.preempt if name not in deleted)))
    txn.report("Deleting QOS(s)...", deleted)


# Accounts


def _add_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    parent_name = _single_name(edit.where, "Parent") or ROOT
    names = _required_names(edit.where, "Account", "account to add")
    added_accounts = []
    associations = []
    for name, cluster in _combinations(names, _target_clusters(txn, edit)):
        parent = txn.find_account(cluster, parent_name)
        txn.require_coordinator(parent)
        account = database.accounts.get(name)
        if not account:
            parent_account = database.accounts.get(parent_name, Account(parent_name))
            organization = name if parent_name == ROOT else parent_account.organization
            database.put(apply_settings(Account(name, description=name, organization=organization), edit.settings))
            added_accounts.append(name)
        elif edit.verb is EditVerb.LOAD:
            database.put(apply_settings(account, edit.settings))
        old = database.find(cluster, name)
        if not old:
            if account:  # a coordinator may not take over its coordinators, and its place on other clusters
                txn.require_level(AdminLevel.OPERATOR)
            new = Association(database.new_association_id(), cluster, name, parent=parent.id)
            txn.check_depth(new)
            associations.append(txn.put_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            associations.append(txn.put_association(txn.move_account(old, parent_name), edit.settings))
    _report_added(txn, edit, "Account", added_accounts, associations)


def _modify_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    parent_name = _single_name(edit.settings, "Parent")
    accounts, associations = _accounts_and_associations(database, edit.where)
    if has_settings_for(Account, edit.settings):
        for account in accounts:
            txn.require_coordinator(database.find(txn.local_cluster, account.name))
            database.put(apply_settings(account, edit.settings))
        txn.report("Modified accounts...", (account.name for account in accounts))
    if parent_name:
        associations = [txn.move_account(association, parent_name) for association in associations]
    _modify_associations(txn, associations, edit.settings, "Modified account associations...")


def _delete_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """Delete associations. Unless the conditions choose among those, an account that has none left goes too."""
    if ROOT in names_under(edit.where, "Account"):
        raise Refused("You are not allowed to remove the root account")
    database = txn.database
    accounts, associations = _accounts_and_associations(database, edit.where)
    deletable = [association for association in associations if association.account != ROOT]
    deleted = _delete_associations(txn, deletable, "account")
    if not filters_associations(edit.where, Account):
        in_use = {ROOT, *(association.account for association in database.account_associations())}
        emptied = {association.account for association in deleted} - in_use
        empty_before = {account.name for account in accounts} - emptied - in_use
        if empty_before:  # they are beneath no account, so no coordinator has charge of them
            txn.require_level(AdminLevel.OPERATOR)
        names = sorted(emptied | empty_before)
        for name in names:
            if name in database.accounts:
                database.delete(database.accounts[name])
        txn.report("Deleting accounts...", names)
    _delete_users_without_associations(txn, {association.user for association in deleted})


def _accounts_and_associations(database: AccountingDatabase, where: Where) -> tuple[list[Account], list[Association]]:
    """Choose accounts, with their own associations; or with their users', if users or partitions are named."""
    accounts = {account.name: account for account in select_accounts(database, where)}
    of_users = any(names_under(where, "User")) or any(names_under(where, "Partition"))
    every = database.associations.values() if of_users else database.account_associations()
    candidates = (association for association in every if association.account in accounts)
    associations = select_associations(database, candidates, where)
    if filters_associations(where, Account):
        accounts = {association.account: accounts[association.account] for association in associations}
    return list(accounts.values()), associations


# Users


def _add_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    default_account = _single_name(edit.settings, "DefaultAccount")
    names = _required_names(edit.where, "User", "user to add")
    clusters = _target_clusters(txn, edit)
    accounts = _valid_names(edit.where, "Account")
    if not accounts and default_account:
        accounts = [default_account]
    only_adds_wckeys = bool(names_under(edit.settings, "WCKeys")) and all(name in database.users for name in names)
    if not accounts and not only_adds_wckeys:
        raise Refused("Need name of account to add user to")
    partitions = _valid_names(edit.where, "Partition") or [""]

    associations = []
    for name, cluster, account, partition in _combinations(names, clusters, accounts, partitions):
        parent = txn.find_account(cluster, account)
        txn.require_coordinator(parent)
        old = database.find(cluster, account, name, partition)
        if not old:
            is_default = database.default_account(name, cluster) in ("", account)
            new_id = database.new_association_id()
            new = Association(new_id, cluster, account, name, partition, parent.id, is_default=is_default)
            associations.append(txn.put_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            associations.append(txn.put_association(old, edit.settings))

    user_settings = [replace(option, sign="+") if option.key == "WCKeys" else option for option in edit.settings]
    changed_users = []
    for name in names:
        before = database.users.get(name)
        if default_account:
            for cluster in clusters:
                if before and name != txn.caller and default_account != database.default_account(name, cluster):
                    txn.require_level(AdminLevel.OPERATOR)
                txn.set_default_account(name, cluster, default_account)
        if not associations:  # the command has not shown that the user is beneath a coordinator's account
            txn.require_level(AdminLevel.OPERATOR)
        txn.put_user(before or User(name), user_settings)
        if database.users[name] != before:
            changed_users.append(name)
    _report_added(txn, edit, "User", changed_users, associations)


def _modify_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    default_account = _single_name(edit.settings, "DefaultAccount")
    as_user = [EditOption("User", option.value) for option in edit.settings if option.key == "NewName"]
    new_name = _single_name(as_user, "User")
    users, associations = _users_and_associations(database, edit.where)
    _modify_associations(txn, associations, edit.settings, "Modified user associations...")
    if not (default_account or new_name or has_settings_for(User, edit.settings)):
        return
    chosen_ids = {association.id for association in associations}
    for user in users:
        if user.name != txn.caller or new_name:
            txn.require_level(AdminLevel.OPERATOR)
        txn.put_user(user, edit.settings)
        if default_account:
            clusters = {own.cluster for own in database.user_associations(user.name) if own.id in chosen_ids}
            for cluster in sorted(clusters) or [txn.local_cluster]:
                txn.set_default_account(user.name, cluster, default_account)
        if new_name:
            _rename_user(txn, database.users[user.name], new_name)
    txn.report("Modified users...", (user.name for user in users))


def _rename_user(txn: AccountingTransaction, user: User, new_name: str) -> None:
    database = txn.database
    txn.require_level(user.level)
    if user.name == ROOT:
        raise Refused(ACCESS_DENIED, "root cannot be renamed")
    if new_name in database.users or database.user_associations(new_name):
        raise Refused(INVALID_ARGUMENT, f"there is a user {new_name} already")
    database.delete(user)
    database.put(replace(user, name=new_name))
    for association in database.user_associations(user.name):
        database.put(replace(association, user=new_name))
    for account in list(database.accounts.values()):
        if user.name in account.coordinators:
            _set_coordinators(database, account, {*account.coordinators, new_name} - {user.name})


def _delete_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    users, associations = _users_and_associations(database, edit.where)
    if ROOT in names_under(edit.where, "User") and any(map(_is_built_in, associations)):
        raise Refused("You are not allowed to remove the user root from the root account")
    if not filters_associations(edit.where, User) and not all(database.user_associations(user.name) for user in users):
        txn.require_level(AdminLevel.OPERATOR)  # no coordinator has charge of a user who is in no account
    deletable = [association for association in associations if not _is_built_in(association)]
    _delete_associations(txn, deletable, "user")
    _delete_users_without_associations(txn, {user.name for user in users})


def _delete_users_without_associations(txn: AccountingTransaction, names: Iterable[str]) -> None:
    """Delete those of these users who have no association left, unless their AdminLevel is above the caller's."""
    database = txn.database
    deleted = []
    for name in sorted(names):
        user = database.users.get(name)
        if user and user.level <= txn.caller_level and not database.user_associations(name):
            database.delete(user)
            deleted.append(name)
    deleted_set = set(deleted)
    for account in list(database.accounts.values()):
        if not deleted_set.isdisjoint(account.coordinators):
            _set_coordinators(database, account, set(account.coordinators) - deleted_set)
    txn.report("Deleting users...", deleted)


def _users_and_associations(database: AccountingDatabase, where: Where) -> tuple[list[User], list[Association]]:
    users = {user.name: user for user in select_users(database, where)}
    candidates = (association for name in users for association in database.user_associations(name))
    associations = select_associations(database, candidates, where)
    if filters_associations(where, User):
        users = {association.user: users[association.user] for association in associations}
    return list(users.values()), associations


# Coordinators


def _add_coordinators(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    users = _required_names(edit.where, "User", "user to make a coordinator")
    accounts = _required_names(edit.where, "Account", "account to coordinate")
    added_users = []
    changed_accounts = []
    for name, user in _combinations(accounts, users):
        txn.require_coordinator(database.find(txn.local_cluster, name))
        account = database.accounts.get(name)
        if not account:
            raise Refused(f"Account '{name}' doesn't exist")
        if user not in database.users:
            raise Refused(f"User '{user}' doesn't exist")
        if user not in account.coordinators or edit.verb is EditVerb.LOAD:
            _set_coordinators(database, account, {*account.coordinators, user})
            added_users.append(user)
            changed_accounts.append(name)
    txn.report("Adding Coordinator User(s)", dict.fromkeys(added_users))
    txn.report("To Account(s) and all sub-accounts", dict.fromkeys(changed_accounts))


def _delete_coordinators(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    users = names_under(edit.where, "User")
    lines = []
    for account in select_accounts(database, edit.where):
        removed = [name for name in account.coordinators if name in users or not users]
        if removed:
            txn.require_coordinator(database.find(txn.local_cluster, account.name))
            _set_coordinators(database, account, set(account.coordinators) - set(removed))
            lines += [f"U = {name:<10} A = {account.name}" for name in removed]
    txn.report("Removed Coordinators (sub accounts not listed)...", lines)


def _set_coordinators(database: AccountingDatabase, account: Account, names: set[str]) -> None:
    database.put(replace(account, coordinators=tuple(sorted(names))))


# Associations, which change only through their cluster, account or user


def _modify_associations(
    txn: AccountingTransaction, associations: list[Association], settings: Sequence[EditOption], heading: str
) -> None:
    database = txn.database
    raw_usage = _raw_usage(settings)
    keys = {option.key for option in settings}
    if not (has_settings_for(Association, settings) or keys & {"Parent", "RawUsage"}):
        return
    if raw_usage is not None:
        txn.require_level(AdminLevel.OPERATOR)
        if raw_usage != 0:
            raise Refused("Bad RawUsage value", "an association's usage can only be set to 0")
        txn.association_usage_resets += [each.id for each in associations if each.cluster == txn.local_cluster]
    for association in associations:
        txn.require_coordinator(database.parent(association))
    changed = [txn.put_association(association, settings) for association in associations]
    if keys & {"QOS", "DefaultQOS"}:
        for descendant in map(database.with_inherited, database.subtrees(changed)):
            if descendant.default_qos and descendant.default_qos not in descendant.qos:
                detail = f"DefQOS = {descendant.default_qos} {_describe(descendant)}"
                raise Refused("These associations don't have access to their default qos", detail)
    txn.report(heading, map(_describe, changed))


def _delete_associations(txn: AccountingTransaction, tops: list[Association], entity: str) -> list[Association]:
    """Delete these associations with their descendants, and return them all."""
    database = txn.database
    for association in tops:
        txn.require_coordinator(database.parent(association))
    deleted = database.subtrees(tops)
    for association in deleted:
        txn.delete_association(association)
    for association in deleted:
        user = association.user
        cluster = association.cluster
        has_others = association.is_default and database.user_associations(user, cluster)
        if has_others and not database.default_account(user, cluster):
            detail = f"first change the default account of {user} on cluster {cluster}"
            raise Refused("You can not remove the default account of a user", detail)
    txn.report(f"Deleting {entity} associations...", map(_describe, deleted))
    return deleted


def _is_built_in(association: Association) -> bool:
    """Whether it is one of the two that a cluster starts with: the account root's, and the user root's in that."""
    return association.account == ROOT and association.user in ("", ROOT) and not association.partition


# Reading a command's options


def _valid_names(options: Iterable[EditOption], key: str) -> list[str]:
    try:
        return [parse_name(name) for name in names_under(options, key) if name]
    except ValueError as error:
        raise Refused(INVALID_ARGUMENT, str(error)) from None


def _required_names(options: Iterable[EditOption], key: str, what: str) -> list[str]:
    names = _valid_names(options, key)
    if not names:
        raise Refused(f"Need name of {what}")
    return names


def _single_name(options: Sequence[EditOption], key: str) -> str:
    """Return the one name under a key, or the empty name if the key is not given."""
    if not names_under(options, key):
        return ""
    names = _valid_names(options, key)
    if len(names) != 1:
        raise Refused(INVALID_ARGUMENT, f"{key} takes one name")
    return names[0]


def _target_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> list[str]:
    """Return the clusters that an addition names, or else all."""
    known = txn.database.clusters()
    named = _valid_names(edit.where, "Cluster")
    if unknown := set(named) - set(known):
        raise Refused(f"Cluster '{min(unknown)}' doesn't exist")
    return named or known


def _combinations(*lists: list[str]) -> list[tuple[str, ...]]:
    if prod(map(len, lists)) > _MAX_NEW_ASSOCIATIONS:
        raise Refused(INVALID_ARGUMENT, f"one command adds at most {_MAX_NEW_ASSOCIATIONS} associations")
    return list(product(*lists))


def _raw_usage(settings: Sequence[EditOption]) -> float | None:
    """Return the value of the last RawUsage, if there is one."""
    values = [option.value for option in settings if option.key == "RawUsage"]
    try:
        return parse_factor(values[-1]) if values else None
    except ValueError as error:
        raise Refused("Bad RawUsage value", str(error)) from None


# The report


def _describe(association: Association) -> str:
    """Name an association as sacctmgr does: `C = cluster A = account U = user P = partition`."""
    names = {"C": association.cluster, "A": association.account, "U": association.user, "P": association.partition}
    return " ".join(f"{letter} = {name:<10}" for letter, name in names.items() if name).rstrip()


def _report_added(
    txn: AccountingTransaction, edit: AccountingEdit, entity: str, names: list[str], associations: list[Association]
) -> None:
    txn.report(f"Adding {entity}(s)", names)
    txn.report("Associations", map(_describe, associations))
    if names or associations:
        txn.report("Settings", (f"{option.key:<14} {option.sign}= {option.value}" for option in edit.settings))


_COMMANDS: dict[tuple[EditVerb, EditEntity], Callable[[AccountingTransaction, AccountingEdit], None]] = {
    (EditVerb.ADD, EditEntity.CLUSTER): _add_clusters,
    (EditVerb.MODIFY, EditEntity.CLUSTER): _modify_clusters,
    (EditVerb.DELETE, EditEntity.CLUSTER): _delete_clusters,
    (EditVerb.ADD, EditEntity.QOS): _add_qos,
    (EditVerb.MODIFY, EditEntity.QOS): _modify_qos,
    (EditVerb.DELETE, EditEntity.QOS): _delete_qos,
    (EditVerb.ADD, EditEntity.ACCOUNT): _add_accounts,
    (EditVerb.MODIFY, EditEntity.ACCOUNT): _modify_accounts,
    (EditVerb.DELETE, EditEntity.ACCOUNT): _delete_accounts,
    (EditVerb.ADD, EditEntity.USER): _add_users,
    (EditVerb.MODIFY, EditEntity.USER): _modify_users,
    (EditVerb.DELETE, EditEntity.USER): _delete_users,
    (EditVerb.ADD, EditEntity.COORDINATOR): _add_coordinators,
    (EditVerb.DELETE, EditEntity.COORDINATOR): _delete_coordinators,
}
