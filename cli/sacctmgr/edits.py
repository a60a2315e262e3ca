"""add, modify and delete: from words to an edit, and the question before it counts."""

import sys
from collections.abc import Sequence

from batchyard.cli.console import printable, write_lines
from batchyard.cli.sacctmgr.syntax import clauses, term
from batchyard.cli.scontrol.session import CommandSession
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import new_token
from batchyard.sched.model.accounts import Edit, EditAccounts, Edited, Entity, Verb
from batchyard.sched.policy.accounts.editing import FORMS

SUBJECTS = {
    Entity.ACCOUNT: "Account",
    Entity.CLUSTER: "Cluster",
    Entity.COORDINATOR: "User",
    Entity.QOS: "Name",
    Entity.USER: "User",
}
_NOTHING = {Verb.MODIFY: " Nothing modified", Verb.DELETE: " Nothing deleted"}


def parse_edit(verb: Verb, entity: Entity, words: Sequence[str]) -> Edit:
    if not (form := FORMS[verb].get(entity)):
        raise Failure(f"No valid entity in {verb} command: {entity}")
    given, subject = clauses(words), SUBJECTS[entity]
    if verb in (Verb.ADD, Verb.LOAD):
        terms = [term(word, [*form.where, *form.settings], subject) for word in given.where + given.settings]
        where = tuple(each for each in terms if each.key in form.where)
        return Edit(verb, entity, where, tuple(each for each in terms if each.key not in form.where))
    where = tuple(term(word, form.where, subject, "Unknown condition") for word in given.where)
    settings = tuple(term(word, form.settings, "") for word in given.settings)
    if verb is Verb.MODIFY and not settings:
        raise Failure("You didn't give me anything to set")
    if verb is Verb.DELETE and not where:
        raise Failure("No conditions given to remove, not executing")
    if signed := [each.key for each in where if each.sign]:
        raise Failure(f"A condition takes no += or -=: put 'set' before {signed[0]}")
    return Edit(verb, entity, where, settings)


def commit(session: CommandSession, edits: Sequence[Edit]) -> None:
    """Unless told not to ask, it shows a rehearsal first. Nothing is locked meanwhile."""
    if session.values.get("readonly"):
        raise Failure("Can't run this command in readonly mode")
    if "json" in session.values:
        raise Failure("--json is only for listings")
    for edit in edits:
        terms = (f"{each.key}{each.sign}={each.value}" for each in (*edit.where, *edit.settings))
        session.console.info(" ".join((edit.verb, edit.entity, *terms)), verbosity=1)
    cluster, asks = session.context().cluster, not session.values.get("immediate")
    answer = cluster.call(EditAccounts(tuple(edits), new_token(), rehearse=asks), Edited)
    if not answer.lines:
        write_lines([_NOTHING.get(edits[0].verb, " Nothing new added.")])
        raise Failure
    for warning in answer.warnings:
        session.console.warn(warning)
    if asks or session.console.verbosity >= 0:
        write_lines(map(printable, answer.lines))
    if asks and _agreed():
        cluster.call(EditAccounts(tuple(edits), new_token()), Edited)
    elif asks:
        write_lines([" Changes Discarded"])


def _agreed() -> bool:
    try:
        answer = input("Would you like to commit changes?\n(N/y): ")
    except EOFError:
        answer = ""
    if not sys.stdin.isatty():
        write_lines([""])
    return answer.strip().lower() in ("y", "yes")
