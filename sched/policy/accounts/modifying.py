"""`sacctmgr modify`."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.sched.model.accounts import ROOT, Account, AccountingEdit, AdminLevel, Association, EditOption, User
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.policy.accounts import selection
from batchyard.sched.policy.accounts.attributes import INVALID, applied, concerning, factor
from batchyard.sched.policy.accounts.draft import AccountingTransaction, label, one_name


def clusters(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    draft.require(AdminLevel.ADMINISTRATOR)
    roots = selection.associations(draft.registry, draft.registry.children(0), edit.where)
    _associations(draft, roots, edit.settings, "Modified cluster defaults for associations...")


def qos(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    draft.require(AdminLevel.ADMINISTRATOR)
    chosen, usage = selection.qos(draft.registry, edit.where), _raw_usage(edit.settings)
    for each in chosen:
        draft.set_qos(each, edit.settings)
        if usage is not None:
            draft.resets.append((each.name, usage))
    draft.report("Modified qos...", (each.name for each in chosen))


def accounts(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    registry, parent = draft.registry, one_name(edit.settings, "Parent")
    chosen, associations = chosen_accounts(draft, edit.where)
    if concerning(Account, edit.settings):
        for account in chosen:
            draft.require_charge(registry.find(draft.cluster, account.name))
            registry.put(applied(account, edit.settings))
        draft.report("Modified accounts...", (account.name for account in chosen))
    if parent:
        associations = [move(draft, each, parent) for each in associations]
    _associations(draft, associations, edit.settings, "Modified account associations...")


def users(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    default, new_name = one_name(edit.settings, "DefaultAccount"), _new_name(edit.settings)
    chosen, associations = chosen_users(draft, edit.where)
    _associations(draft, associations, edit.settings, "Modified user associations...")
    if not (default or new_name or concerning(User, edit.settings)):
        return
    ids = {each.id for each in associations}
    for user in chosen:
        if user.name != draft.caller or new_name:
            draft.require(AdminLevel.OPERATOR)
        draft.set_user(user, edit.settings)
        places = {each.cluster for each in draft.registry.of_user(user.name) if each.id in ids} or {draft.cluster}
        for cluster in sorted(places) if default else ():
            draft.make_default(user.name, cluster, default)
        if new_name:
            _rename(draft, draft.registry.users[user.name], new_name)
    draft.report("Modified users...", (user.name for user in chosen))


def chosen_accounts(
    draft: AccountingTransaction, where: Sequence[EditOption]
) -> tuple[list[Account], list[Association]]:
    """With their own associations, or their users' if the conditions name users or partitions."""
    registry = draft.registry
    chosen = {account.name: account for account in selection.accounts(registry, where)}
    of_users = any(name for key in ("User", "Partition") for name in selection.names(where, key))
    among = registry.associations.values() if of_users else registry.of_user("")
    associations = selection.associations(registry, (each for each in among if each.account in chosen), where)
    if selection.narrows_associations(where, Account):
        chosen = {each.account: chosen[each.account] for each in associations}
    return list(chosen.values()), associations


def chosen_users(draft: AccountingTransaction, where: Sequence[EditOption]) -> tuple[list[User], list[Association]]:
    registry = draft.registry
    chosen = {user.name: user for user in selection.users(registry, where)}
    associations = selection.associations(registry, (own for name in chosen for own in registry.of_user(name)), where)
    if selection.narrows_associations(where, User):
        chosen = {each.user: chosen[each.user] for each in associations}
    return list(chosen.values()), associations


def move(draft: AccountingTransaction, association: Association, name: str) -> Association:
    registry, parent = draft.registry, draft.account(association.cluster, name)
    draft.require_charge(registry.parent(association))
    draft.require_charge(parent)
    if association.user:
        raise Refused(INVALID, "a user's association cannot move: add a new one")
    if any(each.id == association.id for each in registry.lineage(parent)):
        raise Refused(INVALID, f"account {association.account} cannot go beneath itself")
    registry.put(moved := replace(association, parent=parent.id))
    for each in registry.subtrees([moved]) if moved != association else ():
        draft.require_shallow(each)
    return moved


def _associations(
    draft: AccountingTransaction, chosen: list[Association], settings: Sequence[EditOption], heading: str
) -> None:
    registry, usage, keys = draft.registry, _raw_usage(settings), {term.key for term in settings}
    if not (concerning(Association, settings) or keys & {"Parent", "RawUsage"}):
        return
    if usage is not None:
        draft.require(AdminLevel.OPERATOR)
        if usage:
            raise Refused("Bad RawUsage value", "an association's usage can only be set to 0")
        draft.resets += [(each.id, 0) for each in chosen if each.cluster == draft.cluster]
    for each in chosen:
        draft.require_charge(registry.parent(each))
    changed = [draft.set_association(each, settings) for each in chosen]
    for each in map(registry.inherited, registry.subtrees(changed)) if keys & {"QOS", "DefaultQOS"} else ():
        if each.default_qos and each.default_qos not in each.qos:
            detail = f"DefQOS = {each.default_qos} {label(each)}"
            raise Refused("These associations don't have access to their default qos", detail)
    draft.report(heading, map(label, changed))


def _raw_usage(settings: Sequence[EditOption]) -> float | None:
    try:
        return next((factor(term.value) for term in reversed(settings) if term.key == "RawUsage"), None)
    except ValueError as error:
        raise Refused("Bad RawUsage value", str(error)) from None


def _new_name(settings: Sequence[EditOption]) -> str:
    return one_name([EditOption("User", term.value) for term in settings if term.key == "NewName"], "User")


def _rename(draft: AccountingTransaction, user: User, name: str) -> None:
    registry = draft.registry
    draft.require(user.level)
    if user.name == ROOT:
        raise Refused(ACCESS_DENIED, "root cannot be renamed")
    if name in registry.users or registry.of_user(name):
        raise Refused(INVALID, f"there is a user {name} already")
    registry.drop(user)
    registry.put(replace(user, name=name))
    for each in registry.of_user(user.name):
        registry.put(replace(each, user=name))
    for account in [each for each in registry.accounts.values() if user.name in each.coordinators]:
        registry.put(replace(account, coordinators=tuple(sorted({*account.coordinators, name} - {user.name}))))
