"""What sacctmgr does to users, their WCKeys, and coordinators."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.sched.handlers.accounts.associations import delete_associations, is_built_in, modify_associations
from batchyard.sched.handlers.accounts.report import describe, describe_settings
from batchyard.sched.handlers.accounts.settings import INVALID_ARGUMENT, has_settings_for
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import (
    Where,
    combinations,
    filters_associations,
    names_under,
    required_names,
    select_accounts,
    select_associations,
    select_users,
    single_name,
    valid_names,
)
from batchyard.sched.model.accounts import (
    ROOT,
    Account,
    AccountingEdit,
    AdminLevel,
    Association,
    EditOption,
    EditVerb,
    User,
)
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.state.accounting_database import AccountingDatabase


def add_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    default_account = single_name(edit.settings, "DefaultAccount")
    names = required_names(edit.where, "User", "user to add")
    clusters = txn.target_clusters(edit.where)
    accounts = valid_names(edit.where, "Account")
    if default_account and default_account not in accounts:
        accounts.append(default_account)
    only_adds_wckeys = bool(names_under(edit.settings, "WCKeys")) and all(name in database.users for name in names)
    if not accounts and not only_adds_wckeys:
        raise Refused("Need name of account or wckey to add")
    partitions = valid_names(edit.where, "Partition") or [""]

    places = []
    for cluster, account in combinations(clusters, accounts):
        if parent := database.find(cluster, account):
            txn.require_coordinator(parent)
            places.append(parent)
        elif edit.verb is EditVerb.LOAD:
            raise Refused(f"No account {account} on cluster {cluster}")
        else:
            txn.notes.append(f" No account {account} on cluster {cluster}, skipping.")
    if accounts and not places:
        return
    associations = _add_associations(txn, edit, names, places, partitions)

    user_settings = [replace(option, sign="+") if option.key == "WCKeys" else option for option in edit.settings]
    new_users = []
    new_wckeys = []
    changed_users = []
    for name in names:
        before = database.users.get(name)
        if not associations:  # the command has not shown that the user is beneath a coordinator's account
            txn.require_level(AdminLevel.OPERATOR)
        if default_account:
            _set_default_on_addition(txn, name, default_account, places, is_new_user=not before)
        txn.put_user(before or User(name), user_settings)
        after = database.users[name]
        old_wckeys = before.wckeys if before else ()
        new_wckeys += [_describe_wckey(txn, name, wckey) for wckey in after.wckeys if wckey not in old_wckeys]
        if not before:
            new_users.append(name)
        elif replace(after, wckeys=before.wckeys) != before:
            changed_users.append(name)
    txn.report("Adding User(s)", new_users)
    txn.report("Associations =", map(describe, associations))
    txn.report("Wckey(s)", new_wckeys)
    txn.report("Modified users...", changed_users)
    if new_users or associations:
        txn.report("Settings", describe_settings(edit.settings))


def _add_associations(
    txn: AccountingTransaction,
    edit: AccountingEdit,
    names: list[str],
    parents: list[Association],
    partitions: list[str],
) -> list[Association]:
    """Put each user beneath each of the accounts' associations, in each partition. Return what is new or loaded."""
    database = txn.database
    associations = []
    for name, parent, partition in combinations(names, parents, partitions):
        old = database.find(parent.cluster, parent.account, name, partition)
        if not old:
            is_default = database.default_account(name, parent.cluster) in ("", parent.account)
            new_id = database.new_association_id()
            new = Association(new_id, parent.cluster, parent.account, name, partition, parent.id, is_default=is_default)
            associations.append(txn.put_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            associations.append(txn.put_association(old, edit.settings))
    return associations


def _set_default_on_addition(
    txn: AccountingTransaction, name: str, account: str, places: list[Association], is_new_user: bool
) -> None:
    """Set DefaultAccount on the clusters that have the account. Changing another user's takes an operator."""
    clusters = [parent.cluster for parent in places if parent.account == account]
    if not clusters:
        raise Refused(INVALID_ARGUMENT, f"there is no account {account} to be the default")
    for cluster in clusters:
        changes_default = not is_new_user and account != txn.database.default_account(name, cluster)
        if changes_default and name != txn.caller:
            txn.require_level(AdminLevel.OPERATOR)
        txn.set_default_account(name, cluster, account)


def _describe_wckey(txn: AccountingTransaction, user: str, wckey: str) -> str:
    return f"C = {txn.local_cluster:<10} W = {wckey:<10} U = {user}"


def modify_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    default_account = single_name(edit.settings, "DefaultAccount")
    as_user = [EditOption("User", option.value) for option in edit.settings if option.key == "NewName"]
    new_name = single_name(as_user, "User")
    users, associations = _users_and_associations(database, edit.where)
    modify_associations(txn, associations, edit.settings, "Modified user associations...")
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
    txn.report_modified("Modified users...", (user.name for user in users))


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


def delete_users(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    users, associations = _users_and_associations(database, edit.where)
    if wckeys := names_under(edit.where, "WCKeys"):
        _delete_wckeys(txn, users, wckeys)
        return
    if ROOT in names_under(edit.where, "User") and any(map(is_built_in, associations)):
        raise Refused("You are not allowed to remove the user root from the root account")
    if not filters_associations(edit.where, User) and not all(database.user_associations(user.name) for user in users):
        txn.require_level(AdminLevel.OPERATOR)  # no coordinator has charge of a user who is in no account
    deletable = [association for association in associations if not is_built_in(association)]
    deleted = delete_associations(txn, deletable)
    deleted_users = _delete_users_without_associations(txn, {user.name for user in users})
    if filters_associations(edit.where, User):
        txn.report("Deleting user associations...", (describe(each, account_width=10) for each in deleted))
        txn.report("Deleting users (No Associations)...", deleted_users)
        return
    txn.report("Deleting users...", deleted_users)
    of_users_that_stay = (each for each in deleted if each.user in database.users)
    txn.report("Deleting user associations...", (describe(each, account_width=10) for each in of_users_that_stay))


def _delete_wckeys(txn: AccountingTransaction, users: list[User], wckeys: list[str]) -> None:
    """With a condition on WCKeys, `delete user` deletes only those, and not the users who have them."""
    lines = []
    for user in users:
        lines += [_describe_wckey(txn, user.name, wckey) for wckey in user.wckeys if wckey in wckeys]
        txn.put_user(user, [EditOption("WCKeys", ",".join(wckeys), "-")])
    txn.report("Deleting user WCKeys...", lines)


def _delete_users_without_associations(txn: AccountingTransaction, names: Iterable[str]) -> list[str]:
    """Delete and return those of the users who have no association left, and no AdminLevel above the caller's."""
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
    return deleted


def _users_and_associations(database: AccountingDatabase, where: Where) -> tuple[list[User], list[Association]]:
    users = {user.name: user for user in select_users(database, where)}
    candidates = (association for name in users for association in database.user_associations(name))
    associations = select_associations(database, candidates, where)
    if filters_associations(where, User):
        users = {association.user: users[association.user] for association in associations}
    return list(users.values()), associations


# Coordinators


def add_coordinators(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """As in Slurm, adding one who is a coordinator already succeeds."""
    database = txn.database
    users = valid_names(edit.where, "User")
    accounts = valid_names(edit.where, "Account")
    if not users:
        raise Refused("You need to specify a user list here")
    if not accounts:
        raise Refused("You need to specify an account list here")
    for name in accounts:
        txn.require_coordinator(database.find(txn.local_cluster, name))
    _require_existing(database, users, accounts)
    for name in accounts:
        account = database.accounts[name]
        _set_coordinators(database, account, {*account.coordinators, *users})
    txn.report("Adding Coordinator User(s)", users)
    txn.report("To Account(s) and all sub-accounts", accounts)


def delete_coordinators(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    users = names_under(edit.where, "User")
    accounts = names_under(edit.where, "Account")
    _require_existing(database, users, accounts)
    txn.notes.append(" Removing Coordinators with user name" if users else " Removing all Coordinators")
    txn.notes += [f"  {name}" for name in users]
    txn.notes.append(" From Account(s)" if accounts else " From all accounts")
    txn.notes += [f"  {name}" for name in accounts]
    lines = []
    for account in select_accounts(database, edit.where):
        removed = [name for name in account.coordinators if name in users or not users]
        if removed:
            txn.require_coordinator(database.find(txn.local_cluster, account.name))
            _set_coordinators(database, account, set(account.coordinators) - set(removed))
            lines += [f"U = {name:<9} A = {account.name}" for name in removed]
    txn.report("Removed Coordinators (sub accounts not listed)...", lines)


def _require_existing(database: AccountingDatabase, users: list[str], accounts: list[str]) -> None:
    for name in accounts:
        if name not in database.accounts:
            raise Refused(f"You specified a non-existent account '{name}'")
    for name in users:
        if name not in database.users:
            raise Refused(f"You specified a non-existent user '{name}'")


def _set_coordinators(database: AccountingDatabase, account: Account, names: set[str]) -> None:
    database.put(replace(account, coordinators=tuple(sorted(names))))
