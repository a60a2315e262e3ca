"""What sacctmgr does to QOSs."""

from msgspec.structs import replace

from batchyard.sched.handlers.accounts.report import describe, describe_settings
from batchyard.sched.handlers.accounts.settings import INVALID_ARGUMENT, has_settings_for, parse_raw_usage
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import names_under, required_names, select_qos
from batchyard.sched.model.accounts import NORMAL_QOS, AccountingEdit, AdminLevel, EditVerb, Qos
from batchyard.sched.model.replies import Refused


def add_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    database = txn.database
    names = required_names(edit.where, "Name", "qos to add")
    if edit.verb is not EditVerb.LOAD:
        names = [name for name in names if name not in database.qos]
    for name in names:
        qos = database.qos.get(name) or Qos(database.new_qos_id(), name, description=name)
        txn.put_qos(qos, edit.settings)
    txn.report("Adding QOS(s)", names)
    if names:
        txn.report("Settings", describe_settings(edit.settings))


def modify_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    chosen = select_qos(txn.database, edit.where)
    raw_usage = parse_raw_usage(edit.settings)
    is_for_local_cluster = txn.local_cluster in txn.target_clusters(edit.where)
    if names_under(edit.where, "Cluster") and has_settings_for(Qos, edit.settings):
        raise Refused(INVALID_ARGUMENT, "a QOS is the same on every cluster, so Cluster goes only with RawUsage")
    for qos in chosen:
        txn.put_qos(qos, edit.settings)
        if raw_usage is not None and is_for_local_cluster:
            txn.qos_usage_resets[qos.name] = raw_usage
    txn.report("Modified qos...", (qos.name for qos in chosen))


def delete_qos(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """Delete QOSs, and take their names off the lists of associations and of other QOSs."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    if NORMAL_QOS in names_under(edit.where, "Name"):
        raise Refused("You are not allowed to remove the QOS normal", "it is that of every job that has no other")
    database = txn.database
    deleted = dict.fromkeys(qos.name for qos in select_qos(database, edit.where) if qos.name != NORMAL_QOS)
    for association in list(database.associations.values()):
        if association.default_qos in deleted:
            detail = f"DefQOS = {association.default_qos} {describe(association)}"
            raise Refused("Associations listed below have these as their Default QOS", detail)
        kept = tuple(item for item in association.qos if item.lstrip("+-") not in deleted)
        if kept != association.qos:
            database.put(replace(association, qos=kept))
    for qos in list(database.qos.values()):
        if qos.name in deleted:
            database.delete(qos)
        else:
            database.put(replace(qos, preempt=tuple(name for name in qos.preempt if name not in deleted)))
    txn.report("Deleting QOS(s)...", deleted)
