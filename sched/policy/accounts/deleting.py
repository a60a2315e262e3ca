"""`sacctmgr delete`. What every cluster starts with stays: naming it is an error, and otherwise it is passed over."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.sched.model.accounts import NORMAL_QOS, ROOT, Account, AccountingEdit, AdminLevel, Association, User
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts import selection
from batchyard.sched.policy.accounts.draft import AccountingTransaction, label
from batchyard.sched.policy.accounts.modifying import chosen_accounts, chosen_users


def clusters(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    """This cluster goes back to how it started."""
    draft.require(AdminLevel.ADMINISTRATOR)
    registry = draft.registry
    roots = selection.associations(registry, registry.children(0), edit.where)
    for each in registry.subtrees(roots):
        if each.cluster == draft.cluster and _is_roots(each):
            fresh = Association(each.id, each.cluster, ROOT, each.user, parent=each.parent)
            registry.put(replace(fresh, is_default=True) if each.user else replace(fresh, qos=(NORMAL_QOS,)))
        else:
            registry.drop(each)
            draft.deleted.add(each.id)
    draft.report("Deleting clusters...", (root.cluster for root in roots))


def qos(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    draft.require(AdminLevel.ADMINISTRATOR)
    if NORMAL_QOS in selection.names(edit.where, "Name"):
        raise Refused("You are not allowed to remove the QOS normal", "it is that of every job that has no other")
    registry = draft.registry
    gone = {each.name: each for each in selection.qos(registry, edit.where) if each.name != NORMAL_QOS}
    for association in list(registry.associations.values()):
        if association.default_qos in gone:
            detail = f"DefQOS = {association.default_qos} {label(association)}"
            raise Refused("You can not remove the default QOS of an association", detail)
        if (kept := tuple(item for item in association.qos if item.lstrip("+-") not in gone)) != association.qos:
            registry.put(replace(association, qos=kept))
    for each in list(registry.qos.values()):
        if each.name in gone:
            registry.drop(each)
        else:
            registry.put(replace(each, preempt=tuple(name for name in each.preempt if name not in gone)))
    draft.report("Deleting QOS(s)...", gone)


def accounts(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    if ROOT in selection.names(edit.where, "Account"):
        raise Refused("You are not allowed to remove the root account")
    registry = draft.registry
    chosen, associations = chosen_accounts(draft, edit.where)
    gone = _associations(draft, [each for each in associations if each.account != ROOT], "account")
    if not selection.narrows_associations(edit.where, Account):
        left = {ROOT, *(each.account for each in registry.of_user(""))}
        emptied = {each.account for each in gone}
        if unused := {account.name for account in chosen} - emptied - left:
            draft.require(AdminLevel.OPERATOR)
        names = sorted((emptied | unused) - left)
        for name in registry.accounts.keys() & names:
            registry.drop(registry.accounts[name])
        draft.report("Deleting accounts...", names)
    _users(draft, {each.user for each in gone})


def users(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    chosen, associations = chosen_users(draft, edit.where)
    if ROOT in selection.names(edit.where, "User") and any(map(_is_roots, associations)):
        raise Refused("You are not allowed to remove the user root from the root account")
    if not selection.narrows_associations(edit.where, User) and not all(draft.registry.of_user(u.name) for u in chosen):
        draft.require(AdminLevel.OPERATOR)
    _associations(draft, [each for each in associations if not _is_roots(each)], "user")
    _users(draft, {user.name for user in chosen})


def coordinators(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    registry, people, lines = draft.registry, selection.names(edit.where, "User"), []
    for account in selection.accounts(registry, edit.where):
        if gone := [name for name in account.coordinators if name in people or not people]:
            draft.require_charge(registry.find(draft.cluster, account.name))
            registry.put(replace(account, coordinators=tuple(sorted(set(account.coordinators) - set(gone)))))
            lines += [f"U = {name:<10} A = {account.name}" for name in gone]
    draft.report("Removed Coordinators (sub accounts not listed)...", lines)


def _is_roots(association: Association) -> bool:
    return association.account == ROOT and association.user in ("", ROOT) and not association.partition


def _associations(draft: AccountingTransaction, chosen: list[Association], what: str) -> list[Association]:
    """With all that lies beneath them."""
    registry = draft.registry
    for each in chosen:
        draft.require_charge(registry.parent(each))
    for each in (gone := registry.subtrees(chosen)):
        registry.drop(each)
        draft.deleted.add(each.id)
    for each in gone:
        others = each.is_default and registry.of_user(each.user, each.cluster)
        if others and not registry.default_account(each.user, each.cluster):
            detail = f"first change the default account of {each.user} on cluster {each.cluster}"
            raise Refused("You can not remove the default account of a user", detail)
    draft.report(f"Deleting {what} associations...", map(label, gone))
    return gone


def _users(draft: AccountingTransaction, names: Iterable[str]) -> None:
    """Those that have no association left go, unless they rank above the caller."""
    registry = draft.registry
    unplaced = (registry.users.get(name) for name in sorted(names) if not registry.of_user(name))
    gone = {user.name: user for user in unplaced if user and user.level <= draft.level}
    for user in gone.values():
        registry.drop(user)
    for account in [each for each in registry.accounts.values() if gone.keys() & each.coordinators]:
        registry.put(replace(account, coordinators=tuple(name for name in account.coordinators if name not in gone)))
    draft.report("Deleting users...", gone)
