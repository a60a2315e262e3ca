"""What sacctmgr does to clusters. A cluster is its root association, whose settings are the defaults beneath it."""

from collections.abc import Sequence

from batchyard.sched.handlers.accounts.associations import is_built_in, modify_associations
from batchyard.sched.handlers.accounts.report import describe_settings
from batchyard.sched.handlers.accounts.settings import apply_settings
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.handlers.accounts.where import required_names, select_associations
from batchyard.sched.model.accounts import (
    NORMAL_QOS,
    ROOT,
    AccountingEdit,
    AdminLevel,
    Association,
    EditOption,
    EditVerb,
)
from batchyard.sched.model.replies import Refused


def add_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """The local cluster exists from the start. Guides begin by adding it, so that is no error."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    names = required_names(edit.where, "Cluster", "cluster to add")
    if edit.verb is not EditVerb.LOAD:
        _refuse_limits_on_past_usage(edit.settings)
        existing = set(txn.database.clusters()) - {txn.local_cluster}
        txn.notes += [f" This cluster {name} already exists.  Not adding." for name in names if name in existing]
        names = [name for name in names if name not in existing]
    for name in names:
        txn.put_association(txn.database.ensure_cluster(name), edit.settings)
    txn.report("Adding Cluster(s)", (f"Name           = {name}" for name in names))
    if names:
        txn.report("Setting", describe_settings(edit.settings))


def modify_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    txn.require_level(AdminLevel.ADMINISTRATOR)
    _refuse_limits_on_past_usage(edit.settings)
    roots = select_associations(txn.database, txn.database.root_associations(), edit.where)
    modify_associations(txn, roots, edit.settings, "Modified cluster defaults for associations...")


def _refuse_limits_on_past_usage(settings: Sequence[EditOption]) -> None:
    """They would not be enforced. Clearing one is allowed."""
    limits = apply_settings(Association(0, "", ROOT), settings).limits
    for name in ("GrpWall", "GrpTRESMins"):
        if name in limits:
            raise Refused(f"{name} is not a valid option for the root association of a cluster")


def delete_clusters(txn: AccountingTransaction, edit: AccountingEdit) -> None:
    """The local cluster is not deleted, but goes back to how it started."""
    txn.require_level(AdminLevel.ADMINISTRATOR)
    database = txn.database
    roots = select_associations(database, database.root_associations(), edit.where)
    for old in database.subtrees(roots):
        if old.cluster != txn.local_cluster or not is_built_in(old):
            txn.delete_association(old)
        elif old.user:
            database.put(Association(old.id, old.cluster, ROOT, old.user, parent=old.parent, is_default=True))
        else:
            database.put(Association(old.id, old.cluster, ROOT, parent=old.parent, qos=(NORMAL_QOS,)))
    txn.report("Deleting clusters...", (root.cluster for root in roots))
