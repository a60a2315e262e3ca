"""Which keys each edit takes, and who carries it out."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from batchyard.sched.model.accounts import Account, Association, Edit, Entity, Level, Qos, User, Verb
from batchyard.sched.model.replies import ACCESS_DENIED, Refused
from batchyard.sched.policy.accounts import adding, deleting, modifying
from batchyard.sched.policy.accounts.attributes import SETTERS
from batchyard.sched.policy.accounts.draft import Draft
from batchyard.sched.policy.accounts.selection import keys, names


class Form(NamedTuple):
    run: Callable[[Draft, Edit], None]
    where: Collection[str]
    settings: Collection[str] = ()


CONDITIONS = {
    Entity.ACCOUNT: [*keys(Account), *keys(Association)],
    Entity.CLUSTER: ["Cluster", *SETTERS[Association]],
    Entity.COORDINATOR: ["User", "Account"],
    Entity.QOS: keys(Qos),
    Entity.USER: ["User", "Account", *keys(User), *keys(Association)],
}
_ACCOUNT = [*SETTERS[Account], *SETTERS[Association]]
_USER = ["DefaultAccount", *SETTERS[User], *SETTERS[Association]]
_ADDITIONS = {
    Entity.ACCOUNT: Form(adding.accounts, ["Account", "Cluster", "Parent"], _ACCOUNT),
    Entity.CLUSTER: Form(adding.clusters, ["Cluster"], SETTERS[Association]),
    Entity.COORDINATOR: Form(adding.coordinators, ["User", "Account"]),
    Entity.QOS: Form(adding.qos, ["Name"], SETTERS[Qos]),
    Entity.USER: Form(adding.users, ["User", "Account", "Cluster", "Partition"], _USER),
}
FORMS = {
    Verb.ADD: _ADDITIONS,
    Verb.LOAD: _ADDITIONS,
    Verb.MODIFY: {
        entity: Form(run, CONDITIONS[entity], settings)
        for entity, run, settings in (
            (Entity.ACCOUNT, modifying.accounts, ["Parent", *_ACCOUNT, "RawUsage"]),
            (Entity.CLUSTER, modifying.clusters, [*SETTERS[Association]]),
            (Entity.QOS, modifying.qos, [*SETTERS[Qos], "RawUsage"]),
            (Entity.USER, modifying.users, [*_USER, "NewName", "RawUsage"]),
        )
    },
    Verb.DELETE: {
        entity: Form(run, CONDITIONS[entity])
        for entity, run in (
            (Entity.ACCOUNT, deleting.accounts),
            (Entity.CLUSTER, deleting.clusters),
            (Entity.COORDINATOR, deleting.coordinators),
            (Entity.QOS, deleting.qos),
            (Entity.USER, deleting.users),
        )
    },
}


def carry_out(draft: Draft, edit: Edit) -> None:
    if not (form := FORMS[edit.verb].get(edit.entity)):
        raise Refused(f"No valid entity in {edit.verb} command")
    for terms, known in ((edit.where, form.where), (edit.settings, form.settings)):
        if unknown := [term.key for term in terms if term.key not in known]:
            raise Refused(f"Unknown option: {unknown[0]}")
    if edit.verb is Verb.LOAD:
        draft.require(Level.ADMINISTRATOR)
    if not (draft.level or is_own_default(draft, edit) or _is_coordinator(draft)):
        raise Refused(ACCESS_DENIED, "that takes an administrator, an operator or a coordinator")
    form.run(draft, edit)


def is_own_default(draft: Draft, edit: Edit) -> bool:
    own = (edit.verb, edit.entity, names(edit.where, "User")) == (Verb.MODIFY, Entity.USER, [draft.caller])
    return own and all(term.key in ("DefaultAccount", "DefaultWCKey") for term in edit.settings)


def _is_coordinator(draft: Draft) -> bool:
    return any(draft.registry.coordinates(draft.caller, each) for each in draft.registry.of_user(""))
