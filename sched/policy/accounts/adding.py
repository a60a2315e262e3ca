"""`sacctmgr add`, and `load`, which also changes what is there already."""

from itertools import product
from math import prod

from msgspec.structs import replace

from batchyard.sched.model.accounts import ROOT, Account, AccountingEdit, AdminLevel, Association, EditVerb, Qos, User
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts.attributes import INVALID, applied
from batchyard.sched.policy.accounts.draft import AccountingTransaction, label, new_names, one_name
from batchyard.sched.policy.accounts.modifying import move
from batchyard.sched.policy.accounts.selection import names

_MOST = 100_000  # associations from one command, whose lists multiply


def clusters(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    """This cluster is there from the start, but guides begin by adding it, so that is no error."""
    draft.require(AdminLevel.ADMINISTRATOR)
    taken = set() if edit.verb is EditVerb.LOAD else set(draft.registry.clusters()) - {draft.cluster}
    added = [name for name in new_names(edit.where, "Cluster", "cluster to add") if name not in taken]
    for name in added:
        draft.set_association(draft.registry.found(name), edit.settings)
    _report(draft, edit, "Cluster", [f"Name           = {name}" for name in added], [])


def qos(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    draft.require(AdminLevel.ADMINISTRATOR)
    registry = draft.registry
    wanted = new_names(edit.where, "Name", "qos to add")
    added = [name for name in wanted if name not in registry.qos or edit.verb is EditVerb.LOAD]
    for name in added:
        draft.set_qos(registry.qos.get(name) or Qos(registry.new_id("qos"), name, description=name), edit.settings)
    _report(draft, edit, "QOS", added, [])


def accounts(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    registry, above = draft.registry, one_name(edit.where, "Parent") or ROOT
    added, made = [], []
    for name, cluster in _combinations(new_names(edit.where, "Account", "account to add"), _clusters(draft, edit)):
        parent = draft.account(cluster, above)
        draft.require_charge(parent)
        if not (account := registry.accounts.get(name)):
            organization = name if above == ROOT else registry.accounts.get(above, Account(above)).organization
            registry.put(applied(Account(name, name, organization), edit.settings))
            added.append(name)
        elif edit.verb is EditVerb.LOAD:
            registry.put(applied(account, edit.settings))
        if not (old := registry.find(cluster, name)):
            if account:  # its coordinators and its other clusters are not a coordinator's to take over
                draft.require(AdminLevel.OPERATOR)
            new = Association(registry.new_id("association"), cluster, name, parent=parent.id)
            draft.require_shallow(new)
            made.append(draft.set_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            made.append(draft.set_association(move(draft, old, above), edit.settings))
    _report(draft, edit, "Account", added, made)


def users(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    registry, default = draft.registry, one_name(edit.settings, "DefaultAccount")
    people, places = new_names(edit.where, "User", "user to add"), _clusters(draft, edit)
    homes = new_names(edit.where, "Account") or [default] * bool(default)
    if not homes and not (names(edit.settings, "WCKeys") and registry.users.keys() >= set(people)):
        raise Refused("Need name of account to add user to")
    partitions, made = new_names(edit.where, "Partition") or [""], []
    for name, cluster, account, partition in _combinations(people, places, homes, partitions):
        parent = draft.account(cluster, account)
        draft.require_charge(parent)
        if not (old := registry.find(cluster, account, name, partition)):
            is_default = registry.default_account(name, cluster) in ("", account)
            number = registry.new_id("association")
            new = Association(number, cluster, account, name, partition, parent.id, is_default=is_default)
            made.append(draft.set_association(new, edit.settings))
        elif edit.verb is EditVerb.LOAD:
            made.append(draft.set_association(old, edit.settings))
    added = []
    for name in people:
        before = registry.users.get(name)
        for cluster in places if default else ():
            if before and default != registry.default_account(name, cluster) and name != draft.caller:
                draft.require(AdminLevel.OPERATOR)
            draft.make_default(name, cluster, default)
        if not made:
            draft.require(AdminLevel.OPERATOR)
        draft.set_user(before or User(name), [replace(t, sign="+") if t.key == "WCKeys" else t for t in edit.settings])
        added += [name] * (registry.users[name] != before)
    _report(draft, edit, "User", added, made)


def coordinators(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    registry, added = draft.registry, []
    people = new_names(edit.where, "User", "user to make a coordinator")
    for name, user in _combinations(new_names(edit.where, "Account", "account to coordinate"), people):
        draft.require_charge(registry.find(draft.cluster, name))
        if not (account := registry.accounts.get(name)):
            raise Refused(f"Account '{name}' doesn't exist")
        if user not in registry.users:
            raise Refused(f"User '{user}' doesn't exist")
        if user not in account.coordinators or edit.verb is EditVerb.LOAD:
            registry.put(replace(account, coordinators=tuple(sorted({*account.coordinators, user}))))
            added.append((user, name))
    draft.report("Adding Coordinator User(s)", dict.fromkeys(user for user, _ in added))
    draft.report("To Account(s) and all sub-accounts", dict.fromkeys(name for _, name in added))


def _clusters(draft: AccountingTransaction, edit: AccountingEdit) -> list[str]:
    known, wanted = draft.registry.clusters(), new_names(edit.where, "Cluster")
    if unknown := set(wanted) - set(known):
        raise Refused(f"Cluster '{min(unknown)}' doesn't exist")
    return wanted or known


def _combinations(*lists: list[str]) -> list[tuple[str, ...]]:
    if prod(map(len, lists)) > _MOST:
        raise Refused(INVALID, f"one command adds at most {_MOST} associations")
    return list(product(*lists))


def _report(
    draft: AccountingTransaction, edit: AccountingEdit, what: str, added: list[str], made: list[Association]
) -> None:
    draft.report(f"Adding {what}(s)", added)
    draft.report("Associations", map(label, made))
    if added or made:
        draft.report("Settings", (f"{term.key:<14} {term.sign}= {term.value}" for term in edit.settings))
