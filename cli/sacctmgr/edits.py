"""`sacctmgr add`, `modify` and `delete`: from words to an edit, and the question before it is committed."""

import sys
from collections.abc import Sequence

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.sacctmgr.syntax import parse_option, split_clauses
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import new_token
from batchyard.client.views.escaping import printable
from batchyard.sched.handlers.accounts.where import COMMAND_KEYS
from batchyard.sched.model.accounts import AccountingEdit, EditAccounts, EditEntity, EditReport, EditVerb

# The key that Name=, and a word without a key, stand for.
_NAME_KEYS = {
    EditEntity.ACCOUNT: "Account",
    EditEntity.CLUSTER: "Cluster",
    EditEntity.COORDINATOR: "User",
    EditEntity.QOS: "Name",
    EditEntity.USER: "User",
}
_NOTHING_DONE = {
    EditVerb.ADD: " Nothing new added.",
    EditVerb.LOAD: " Nothing new added.",
    EditVerb.MODIFY: "  Nothing modified",
    EditVerb.DELETE: " Nothing deleted",
}
_NOTHING_DONE_BY_ENTITY = {
    (EditVerb.ADD, EditEntity.USER): " Nothing added.",
    (EditVerb.DELETE, EditEntity.COORDINATOR): " Nothing removed",
}


def parse_edit(verb: EditVerb, entity: EditEntity, words: Sequence[str]) -> AccountingEdit:
    keys = COMMAND_KEYS[verb].get(entity)
    if not keys:
        raise Failure(f"No valid entity in {verb} command: {entity}")
    clauses = split_clauses(words)
    name_key = _NAME_KEYS[entity]
    if verb in (EditVerb.ADD, EditVerb.LOAD):  # these need no `set`: each key says what it is for
        all_keys = [*keys.where, *keys.settings]
        options = [parse_option(word, all_keys, name_key) for word in clauses.where + clauses.settings]
        where = tuple(option for option in options if option.key in keys.where)
        settings = tuple(option for option in options if option.key not in keys.where)
        return AccountingEdit(verb, entity, where, settings)

    where = tuple(parse_option(word, keys.where, name_key, "Unknown condition") for word in clauses.where)
    settings = tuple(parse_option(word, keys.settings, name_key="") for word in clauses.settings)
    if verb is EditVerb.MODIFY and not settings:
        raise Failure("You didn't give me anything to set")
    if verb is EditVerb.DELETE and not where:
        raise Failure("No conditions given to remove, not executing")
    for condition in where:
        if condition.sign:
            raise Failure(f"A condition takes no += or -=: put 'set' before {condition.key}")
    return AccountingEdit(verb, entity, where, settings)


def commit(session: CommandSession, edits: Sequence[AccountingEdit]) -> None:
    """Send the edits. Without --immediate, show a dry run first, and ask. Nothing is locked meanwhile."""
    console = session.console
    require_writable(session)
    for edit in edits:
        options = (f"{option.key}{option.sign}={option.value}" for option in (*edit.where, *edit.settings))
        console.info(" ".join((edit.verb, edit.entity, *options)), verbosity=1)

    rpc = session.context().rpc
    must_ask = not session.values.get("immediate")
    report = rpc.call(EditAccounts(tuple(edits), new_token(), dry_run=must_ask), EditReport)
    lines = [*report.notes, *report.lines]
    if not report.lines:
        _report_nothing_done(edits, lines)
        return
    for warning in report.warnings:
        console.warn(warning)
    if must_ask:
        if confirm(lines):
            rpc.call(EditAccounts(tuple(edits), new_token()), EditReport)
    elif console.verbosity >= 0:
        write_lines(map(printable, lines))


def _report_nothing_done(edits: Sequence[AccountingEdit], notes: list[str]) -> None:
    """That is a failure, except for a file whose content is all there already."""
    is_load = any(edit.verb is EditVerb.LOAD for edit in edits)
    verb = EditVerb.LOAD if is_load else edits[0].verb
    last_line = _NOTHING_DONE_BY_ENTITY.get((verb, edits[0].entity), _NOTHING_DONE[verb])
    write_lines(map(printable, [*notes, last_line]))
    if not is_load:
        raise Failure


def require_writable(session: CommandSession) -> None:
    if session.values.get("readonly"):
        raise Failure("Can't run this command in readonly mode")
    if "json" in session.values:
        raise Failure("--json is only for listings")


def confirm(report: list[str]) -> bool:
    """Show what would change, and ask whether to commit it."""
    write_lines(map(printable, report))
    try:
        answer = input("Would you like to commit changes?\n(N/y): ")
    except EOFError:
        answer = ""
    if not sys.stdin.isatty():  # no terminal has echoed the end of the line
        write_lines([""])
    is_confirmed = answer.strip().lower() in ("y", "yes")
    if not is_confirmed:
        write_lines([" Changes Discarded"])
    return is_confirmed
