"""What sacctmgr does to accounts."""

from msgspec.structs import replace

from batchyard.sched.handlers.accounts.associations import delete_associations, modify_associations
from batchyard.sched.handlers.accounts.report import describe, describe_settings, describe_with_parent
from batchyard.sched.handlers.accounts.settings import apply_settings, has_settings_for
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import (
    Where,
    combinations,
    filters_associations,
    names_under,
    required_names,
    select_accounts,
    select_associations,
    single_name,
)
from batchyard.sched.model.accounts import ROOT, Account, AccountingEdit, AdminLevel, Association, EditVerb
from batchyard.sched.model.replies import Refused
from batchyard.sched.state.accounting_database import AccountingDatabase


def add_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    parent_name = single_name(edit.where, "Parent") or ROOT
    names = required_names(edit.where, "Account", "account to add")
    added_accounts = []
    associations = []
    for name, cluster in combinations(names, txn.target_clusters(edit.where)):
        parent = database.find(cluster, parent_name)
        if not parent:
            raise Refused(f"No parent account '{parent_name}' on cluster '{cluster}'")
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
            if account and _is_in_use(database, account):  # a coordinator may not take it over
                txn.require_level(AdminLevel.OPERATOR)
            new = Association(database.new_association_id(), cluster, name, parent=parent.id)
            txn.check_depth(new)
            associations.append(txn.put_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            associations.append(txn.put_association(txn.move_account(old, parent_name), edit.settings))
        else:
            txn.notes.append(f" Already existing account {name} on cluster {cluster}")
    txn.report("Adding Account(s)", added_accounts)
    txn.report("Associations =", map(describe, associations))
    if associations:
        txn.report("Settings", describe_settings(edit.settings))


def _is_in_use(database: AccountingDatabase, account: Account) -> bool:
    return bool(account.coordinators) or _has_associations(database, account.name)


def _has_associations(database: AccountingDatabase, name: str) -> bool:
    return any(database.find(cluster, name) for cluster in database.clusters())


def modify_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    database = txn.database
    parent_name = single_name(edit.settings, "Parent")
    accounts, associations = _accounts_and_associations(database, edit.where)
    if has_settings_for(Account, edit.settings):
        for account in accounts:
            txn.require_coordinator(database.find(txn.local_cluster, account.name))
            database.put(apply_settings(account, edit.settings))
        txn.report_modified("Modified accounts...", (account.name for account in accounts))
    if parent_name:
        associations = [txn.move_account(association, parent_name) for association in associations]
    modify_associations(txn, associations, edit.settings, "Modified account associations...")


def delete_accounts(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """Delete accounts; or only associations, if the conditions choose among those.

    All the associations beneath go too. As in Slurm, their accounts and users stay, even if they have no other.
    """
    if ROOT in names_under(edit.where, "Account"):
        raise Refused("You are not allowed to remove the root account")
    database = txn.database
    accounts, associations = _accounts_and_associations(database, edit.where)
    accounts = [account for account in accounts if account.name != ROOT]
    tops = [association for association in associations if association.account != ROOT]
    top_lines = [describe_with_parent(database, association) for association in tops]
    deletes_accounts = not filters_associations(edit.where, Account)
    if deletes_accounts and not all(_has_associations(database, account.name) for account in accounts):
        txn.require_level(AdminLevel.OPERATOR)  # no coordinator has charge of an account that is beneath no other

    deleted = delete_associations(txn, tops)
    for name in {association.account for association in deleted}:
        if not _has_associations(database, name):  # or its coordinators would return if it were added elsewhere
            database.put(replace(database.accounts[name], coordinators=()))
    if deletes_accounts:
        for account in accounts:
            database.delete(account)
        txn.report("Deleting accounts...", (account.name for account in accounts))
    else:
        txn.report("Deleting account associations...", top_lines)
    top_ids = {association.id for association in tops}
    txn.report("With all that is beneath them...", (describe(each) for each in deleted if each.id not in top_ids))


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
