"""Modifying and deleting associations, which change only through their cluster, account or user."""

from collections.abc import Sequence

from batchyard.sched.handlers.accounts.report import describe, describe_with_parent
from batchyard.sched.handlers.accounts.settings import has_settings_for, parse_raw_usage
from batchyard.sched.handlers.accounts.transaction import AccountingTransaction
from batchyard.sched.model.accounts import ROOT, AdminLevel, Association, EditOption
from batchyard.sched.model.replies import Refused


def modify_associations(
    txn: AccountingTransaction, associations: list[Association], settings: Sequence[EditOption], heading: str
) -> None:
    database = txn.database
    raw_usage = parse_raw_usage(settings)
    keys = {option.key for option in settings}
    if not (has_settings_for(Association, settings) or keys & {"Parent", "RawUsage"}):
        return
    if raw_usage is not None:
        txn.require_level(AdminLevel.OPERATOR)
        if raw_usage != 0:
            raise Refused("Raw usage can only be set to 0 (zero)")
        txn.association_usage_resets += [each.id for each in associations if each.cluster == txn.local_cluster]
    for association in associations:
        txn.require_coordinator(database.parent(association))
    changed = [txn.put_association(association, settings) for association in associations]
    if keys & {"QOS", "DefaultQOS"}:
        for descendant in map(database.with_inherited, database.subtrees(changed)):
            if descendant.default_qos and descendant.default_qos not in descendant.qos:
                detail = f"DefQOS = {descendant.default_qos} {describe(descendant)}"
                raise Refused("These associations don't have access to their default qos", detail)
    txn.report_modified(heading, (describe_with_parent(database, association) for association in changed))


def delete_associations(txn: AccountingTransaction, tops: list[Association]) -> list[Association]:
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
    return deleted


def is_built_in(association: Association) -> bool:
    """Whether it is one of the two that a cluster starts with: the account root's, and the user root's in that."""
    return association.account == ROOT and association.user in ("", ROOT) and not association.partition
