"""Which keys each edit takes, and who carries it out."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from batchyard.sched.model.accounts import (
    Account,
    AccountingEdit,
    AdminLevel,
    Association,
    EditEntity,
    EditVerb,
    Qos,
    User,
)
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.policy.accounts import adding, deleting, modifying
from batchyard.sched.policy.accounts.attributes import SETTERS
from batchyard.sched.policy.accounts.draft import AccountingTransaction
from batchyard.sched.policy.accounts.selection import keys, names


class Form(NamedTuple):
    run: Callable[[AccountingTransaction, AccountingEdit], None]
    where: Collection[str]
    settings: Collection[str] = ()


CONDITIONS = {
    EditEntity.ACCOUNT: [*keys(Account), *keys(Association)],
    EditEntity.CLUSTER: ["Cluster", *SETTERS[Association]],
    EditEntity.COORDINATOR: ["User", "Account"],
    EditEntity.QOS: keys(Qos),
    EditEntity.USER: ["User", "Account", *keys(User), *keys(Association)],
}
_ACCOUNT = [*SETTERS[Account], *SETTERS[Association]]
_USER = ["DefaultAccount", *SETTERS[User], *SETTERS[Association]]
_ADDITIONS = {
    EditEntity.ACCOUNT: Form(adding.accounts, ["Account", "Cluster", "Parent"], _ACCOUNT),
    EditEntity.CLUSTER: Form(adding.clusters, ["Cluster"], SETTERS[Association]),
    EditEntity.COORDINATOR: Form(adding.coordinators, ["User", "Account"]),
    EditEntity.QOS: Form(adding.qos, ["Name"], SETTERS[Qos]),
    EditEntity.USER: Form(adding.users, ["User", "Account", "Cluster", "Partition"], _USER),
}
FORMS = {
    EditVerb.ADD: _ADDITIONS,
    EditVerb.LOAD: _ADDITIONS,
    EditVerb.MODIFY: {
        entity: Form(run, CONDITIONS[entity], settings)
        for entity, run, settings in (
            (EditEntity.ACCOUNT, modifying.accounts, ["Parent", *_ACCOUNT, "RawUsage"]),
            (EditEntity.CLUSTER, modifying.clusters, [*SETTERS[Association]]),
            (EditEntity.QOS, modifying.qos, [*SETTERS[Qos], "RawUsage"]),
            (EditEntity.USER, modifying.users, [*_USER, "NewName", "RawUsage"]),
        )
    },
    EditVerb.DELETE: {
        entity: Form(run, CONDITIONS[entity])
        for entity, run in (
            (EditEntity.ACCOUNT, deleting.accounts),
            (EditEntity.CLUSTER, deleting.clusters),
            (EditEntity.COORDINATOR, deleting.coordinators),
            (EditEntity.QOS, deleting.qos),
            (EditEntity.USER, deleting.users),
        )
    },
}


def carry_out(draft: AccountingTransaction, edit: AccountingEdit) -> None:
    if not (form := FORMS[edit.verb].get(edit.entity)):
        raise Refused(f"No valid entity in {edit.verb} command")
    for terms, known in ((edit.where, form.where), (edit.settings, form.settings)):
        if unknown := [term.key for term in terms if term.key not in known]:
            raise Refused(f"Unknown option: {unknown[0]}")
    if edit.verb is EditVerb.LOAD:
        draft.require(AdminLevel.ADMINISTRATOR)
    if not (draft.level or is_own_default(draft, edit) or _is_coordinator(draft)):
        raise Refused(ACCESS_DENIED, "that takes an administrator, an operator or a coordinator")
    form.run(draft, edit)


def is_own_default(draft: AccountingTransaction, edit: AccountingEdit) -> bool:
    own = (edit.verb, edit.entity, names(edit.where, "User")) == (EditVerb.MODIFY, EditEntity.USER, [draft.caller])
    return own and all(term.key in ("DefaultAccount", "DefaultWCKey") for term in edit.settings)


def _is_coordinator(draft: AccountingTransaction) -> bool:
    return any(draft.registry.coordinates(draft.caller, each) for each in draft.registry.of_user(""))
