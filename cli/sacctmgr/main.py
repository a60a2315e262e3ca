"""sacctmgr's options, its subcommands, and the entities that they take."""

from collections.abc import Callable
from functools import partial

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.interactive import CommandSession, match_abbreviation, run_commands, unsupported
from batchyard.cli.sacctmgr import edits, flat_file, jobs, reservations, server, show
from batchyard.client.errors import Failure
from batchyard.client.options import Option, help_options
from batchyard.sched.model.accounts import EditEntity, EditVerb
from batchyard.sched.model.replies import ACCESS_DENIED, Refused

_NO_PRIVILEGE = "Your user doesn't have privilege to perform this action"
_NO_SERVER = "there is no database server; the controller keeps the accounts"
_REFUSED_COMMANDS = dict.fromkeys(("archive", "clear", "shutdown"), _NO_SERVER)
_COMMANDS_WITHOUT_EFFECT = {
    "reconfigure": "there is no slurmdbd.conf to read again",
    "rollup": "usage is always up to date",
}
_ENTITIES = (
    "accounts",
    "associations",
    "clusters",
    "coordinators",
    "configuration",
    "jobs",
    "problems",
    "qos",
    "reservations",
    "runawayjobs",
    "tres",
    "users",
    "wckeys",
)
_REFUSED_ENTITIES = {
    "events": "only a node's present state is kept: see sinfo -R",
    "federations": query.NO_FEDERATION,
    "instances": "past ones are not kept: see scontrol show nodes",
    "resources": "licences are set by Licenses in slurm.conf",
    "stats": _NO_SERVER,
    "transactions": "changes are noted in the controller's log",
    "txn": "changes are noted in the controller's log",
}
_NOT_LISTED = {"coordinators": "list accounts or users WithCoord", "jobs": "use sacct"}
# The entities that are not records of the accounting database.
_OWN_LISTERS: dict[str, Callable[[CommandSession, list[str]], None]] = {
    "configuration": server.show_config,
    "reservations": reservations.show_reservations,
    "runawayjobs": server.show_runaway_jobs,
}
_EDITABLE_ENTITIES = {
    "accounts": EditEntity.ACCOUNT,
    "clusters": EditEntity.CLUSTER,
    "coordinators": EditEntity.COORDINATOR,
    "qos": EditEntity.QOS,
    "users": EditEntity.USER,
}

COMMAND = Command(
    "sacctmgr",
    "Usage: sacctmgr [OPTIONS] [COMMAND]",
    (
        Option("associations", "s", help="list each account or user with its associations"),
        Option("immediate", "i", help="commit changes immediately, without asking"),
        Option("noheader", "n", help="print no heading"),
        Option("parsable", "p", help="end every value with '|'"),
        Option("parsable2", "P", help="put '|' between the values"),
        Option("quiet", "Q", help="print only listings and errors"),
        Option("readonly", "r", help="refuse every change"),
        *(option for option in query.query_options("SACCTMGR") if option.name in ("json", "verbose", "yaml")),
        *(option for option in help_options("h") if option.name != "version"),
        Option("version", "V", help="display tool version number"),
    ),
    operands="[COMMAND]",
    epilogue="""Commands, which are read from standard input if none is given:
  add ENTITY NAME... [KEY=VALUE...]            account, cluster, coordinator, qos or user
  modify ENTITY [where] ... set KEY=VALUE...   account, cluster, job, qos or user
  delete ENTITY [where] ...                    account, cluster, coordinator, qos or user
  list ENTITY [where] ... [format=FIELD,...]   also association, configuration, problem, tres or wckey
  dump CLUSTER [file=FILE]
  load FILE [cluster=NAME] [clean[=account,qos,user]]
  ping, help, version, quiet, verbose, exit

Examples:
  sacctmgr add cluster tux
  sacctmgr add account vision Fairshare=2
  sacctmgr add user ada Account=vision""",
)


def _parse_entity(verb: str, words: list[str]) -> str:
    word = words[0] if words else ""
    if word.lower() in ("acct", "accts"):
        return "accounts"
    name = match_abbreviation(word, [*_ENTITIES, *_REFUSED_ENTITIES])
    if not name:
        raise Failure(f"No valid entity in {verb} command: name one of {', '.join(_ENTITIES)}")
    if name in _REFUSED_ENTITIES:
        raise unsupported(f"{verb} {name}", _REFUSED_ENTITIES[name])
    return name


def _edit(verb: EditVerb, session: CommandSession, words: list[str]) -> None:
    name = _parse_entity(verb, words)
    if name == "jobs" and verb is EditVerb.MODIFY:
        jobs.modify_jobs(session, words[1:])
    elif name in _EDITABLE_ENTITIES:
        edits.commit(session, [edits.parse_edit(verb, _EDITABLE_ENTITIES[name], words[1:])])
    else:
        raise Failure(f"No valid entity in {verb} command: name one of {', '.join(EditEntity)}")


def _list(session: CommandSession, words: list[str]) -> None:
    name = _parse_entity("list", words)
    if name in _NOT_LISTED:
        raise Failure(f"No valid entity in list command: {_NOT_LISTED[name]}")
    if name in _OWN_LISTERS:
        _OWN_LISTERS[name](session, words[1:])
    else:
        show.show_entities(session, name, words[1:])


def _print_help(option: str, _: CommandSession) -> None:
    """Print what --help or --version would, but do not exit."""
    try:
        COMMAND.exit_if_help_requested({option: 1})
    except SystemExit:
        return


def _set_verbosity(verbosity: int, session: CommandSession) -> None:
    session.console.verbosity = verbosity


def _quit(_: CommandSession) -> None:
    raise EOFError


_COMMANDS: dict[str, Callable[[CommandSession, list[str]], None]] = {
    **dict.fromkeys(("add", "create"), partial(_edit, EditVerb.ADD)),
    **dict.fromkeys(("delete", "remove"), partial(_edit, EditVerb.DELETE)),
    **dict.fromkeys(("list", "show"), _list),
    **dict.fromkeys(("modify", "update"), partial(_edit, EditVerb.MODIFY)),
    "dump": flat_file.dump,
    "load": flat_file.load,
}
_COMMANDS_WITHOUT_ARGUMENTS: dict[str, Callable[[CommandSession], None]] = {
    "associations": lambda session: session.values.update(associations=1),
    "exit": _quit,
    "help": partial(_print_help, "help"),
    "ping": server.ping,
    "quit": _quit,
    "quiet": partial(_set_verbosity, -1),
    "readonly": lambda session: session.values.update(readonly=1),
    "verbose": partial(_set_verbosity, 1),
    "version": partial(_print_help, "version"),
}


def main(argv: list[str], console: Console) -> int:
    values, words = query.parse(COMMAND, argv, console)
    return run_commands(CommandSession(values, console, ["sacctmgr", *argv]), words, _run_subcommand)


def _run_subcommand(session: CommandSession, words: list[str]) -> int:
    try:
        _dispatch(session, words[0], words[1:])
    except Refused as refused:
        preface = _NO_PRIVILEGE if refused.message == ACCESS_DENIED else ""
        session.console.error(": ".join(part for part in (preface, refused.message, refused.detail) if part))
    except Failure as failure:
        for line in failure.lines:
            session.console.error(line)
    else:
        return 0
    return 1


def _dispatch(session: CommandSession, word: str, rest: list[str]) -> None:
    name = match_abbreviation(
        word, [*_COMMANDS, *_COMMANDS_WITHOUT_ARGUMENTS, *_COMMANDS_WITHOUT_EFFECT, *_REFUSED_COMMANDS]
    )
    if not name:
        raise Failure(f"invalid keyword: {word}")
    if name in _REFUSED_COMMANDS:
        raise unsupported(name, _REFUSED_COMMANDS[name])
    if name in _COMMANDS_WITHOUT_EFFECT:
        session.console.warn(f"{name} has no effect: {_COMMANDS_WITHOUT_EFFECT[name]}")
    elif name in _COMMANDS:
        _COMMANDS[name](session, rest)
    elif rest:
        raise Failure(f"too many arguments for keyword:{word}")
    else:
        _COMMANDS_WITHOUT_ARGUMENTS[name](session)
