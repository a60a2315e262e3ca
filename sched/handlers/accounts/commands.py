"""Checks one of sacctmgr's commands, and passes it to the function for its verb and entity.

`load` is `add`, except that it also modifies what exists already. The records that every cluster starts with (the
account root, the user root in it, and the QOS normal) are never deleted: naming one is an error, and a command that
only happens to match one passes over it.
"""

from collections.abc import Callable

from batchyard.sched.handlers.accounts import accounts, clusters, qos, users
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import COMMAND_KEYS, names_under
from batchyard.sched.model.accounts import AccountingEdit, AdminLevel, EditEntity, EditVerb
from batchyard.sched.model.replies import ACCESS_DENIED, Refused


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


_COMMANDS: dict[tuple[EditVerb, EditEntity], Callable[[AccountingTransaction, AccountingEdit], None]] = {
    (EditVerb.ADD, EditEntity.CLUSTER): clusters.add_clusters,
    (EditVerb.MODIFY, EditEntity.CLUSTER): clusters.modify_clusters,
    (EditVerb.DELETE, EditEntity.CLUSTER): clusters.delete_clusters,
    (EditVerb.ADD, EditEntity.QOS): qos.add_qos,
    (EditVerb.MODIFY, EditEntity.QOS): qos.modify_qos,
    (EditVerb.DELETE, EditEntity.QOS): qos.delete_qos,
    (EditVerb.ADD, EditEntity.ACCOUNT): accounts.add_accounts,
    (EditVerb.MODIFY, EditEntity.ACCOUNT): accounts.modify_accounts,
    (EditVerb.DELETE, EditEntity.ACCOUNT): accounts.delete_accounts,
    (EditVerb.ADD, EditEntity.USER): users.add_users,
    (EditVerb.MODIFY, EditEntity.USER): users.modify_users,
    (EditVerb.DELETE, EditEntity.USER): users.delete_users,
    (EditVerb.ADD, EditEntity.COORDINATOR): users.add_coordinators,
    (EditVerb.DELETE, EditEntity.COORDINATOR): users.delete_coordinators,
}
