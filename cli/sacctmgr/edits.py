"""add, modify and delete: from words to an edit, and the question before it counts."""

import sys
from collections.abc import Sequence

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.sacctmgr.syntax import clauses, term
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import new_token
from batchyard.client.views.escaping import printable
from batchyard.sched.handlers.accounts.where import COMMAND_KEYS
from batchyard.sched.model.accounts import AccountingEdit, EditAccounts, EditEntity, EditReport, EditVerb

SUBJECTS = {
    EditEntity.ACCOUNT: "Account",
    EditEntity.CLUSTER: "Cluster",
    EditEntity.COORDINATOR: "User",
    EditEntity.QOS: "Name",
    EditEntity.USER: "User",
}
_NOTHING = {EditVerb.MODIFY: " Nothing modified", EditVerb.DELETE: " Nothing deleted"}


def parse_edit(verb: EditVerb, entity: EditEntity, words: Sequence[str]) -> AccountingEdit:
    if not (form := COMMAND_KEYS[verb].get(entity)):
        raise Failure(f"No valid entity in {verb} command: {entity}")
    given, subject = clauses(words), SUBJECTS[entity]
    if verb in (EditVerb.ADD, EditVerb.LOAD):
        terms = [term(word, [*form.where, *form.settings], subject) for word in given.where + given.settings]
        where = tuple(each for each in terms if each.key in form.where)
        return AccountingEdit(verb, entity, where, tuple(each for each in terms if each.key not in form.where))
    where = tuple(term(word, form.where, subject, "Unknown condition") for word in given.where)
    settings = tuple(term(word, form.settings, "") for word in given.settings)
    if verb is EditVerb.MODIFY and not settings:
        raise Failure("You didn't give me anything to set")
    if verb is EditVerb.DELETE and not where:
        raise Failure("No conditions given to remove, not executing")
    if signed := [each.key for each in where if each.sign]:
        raise Failure(f"A condition takes no += or -=: put 'set' before {signed[0]}")
    return AccountingEdit(verb, entity, where, settings)


def commit(session: CommandSession, edits: Sequence[AccountingEdit]) -> None:
    """Unless told not to ask, it shows a rehearsal first. Nothing is locked meanwhile."""
    if session.values.get("readonly"):
        raise Failure("Can't run this command in readonly mode")
    if "json" in session.values:
        raise Failure("--json is only for listings")
    for edit in edits:
        terms = (f"{each.key}{each.sign}={each.value}" for each in (*edit.where, *edit.settings))
        session.console.info(" ".join((edit.verb, edit.entity, *terms)), verbosity=1)
    cluster, asks = session.context().rpc, not session.values.get("immediate")
    answer = cluster.call(EditAccounts(tuple(edits), new_token(), dry_run=asks), EditReport)
    if not answer.lines:
        write_lines([_NOTHING.get(edits[0].verb, " Nothing new added.")])
        raise Failure
    for warning in answer.warnings:
        session.console.warn(warning)
    if asks or session.console.verbosity >= 0:
        write_lines(map(printable, answer.lines))
    if asks and _agreed():
        cluster.call(EditAccounts(tuple(edits), new_token()), EditReport)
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
