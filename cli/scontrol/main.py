"""scontrol: shows and changes jobs, nodes, partitions and the controller."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.command import Command, format_help
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.interactive import match_abbreviation, run_commands, unsupported
from batchyard.cli.scontrol import actions
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession
from batchyard.cli.scontrol.show import show
from batchyard.client.errors import Failure
from batchyard.client.options import Option, help_options
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.replies import Refused

Handler = Callable[[ScontrolSession, list[str]], None]
_ANY = sys.maxsize


class Verb(NamedTuple):
    run: Handler
    operands: str
    help: str
    least: int = 0
    most: int = _ANY


def _changing(name: str, session: ScontrolSession, words: list[str]) -> None:
    from batchyard.cli.scontrol import update, update_node

    getattr(update_node if name == "power" else update, name)(session, words)


def _on_jobs(action: JobAction, help: str) -> Verb:
    return Verb(partial(actions.act, action), "<JOBS>", help, 1)


def _switch(help: str, **changes: int) -> Verb:
    def run(session: ScontrolSession, _: list[str]) -> None:
        session.values |= changes
        session.console.verbosity = -1 if session.values.get("quiet") else session.values.get("verbose", 0)

    return Verb(run, "", f"{help} from now on", most=0)


def _cluster(session: ScontrolSession, words: list[str]) -> None:
    ScontrolSession(session.values | {"clusters": tuple(words)}, session.console, session.argv).context()


def _help_command(_: ScontrolSession, __: list[str]) -> None:
    write_lines(_help(COMMAND))


def _leave(_: ScontrolSession, __: list[str]) -> None:
    raise EOFError


# Where an abbreviation fits several, the first counts.
VERBS = {
    "show": Verb(show, "<ENTITY> [<ID>]", "job, step, node, partition, reservation, config, hostnames, ...", 1),
    "update": Verb(
        partial(_changing, "update"), "<KEY=VALUE>...", "change a job, step, node, partition or reservation", 1
    ),
    "create": Verb(
        partial(_changing, "create"),
        "<KEY=VALUE>...",
        "add nodes, a reservation, or a partition until a reconfigure",
        1,
    ),
    "delete": Verb(partial(_changing, "delete"), "<KEY=NAME>", "remove dynamic nodes, a partition or a reservation", 1),
    "hold": _on_jobs(JobAction.HOLD, "keep pending jobs from starting"),
    "uhold": _on_jobs(JobAction.USER_HOLD, "hold jobs so that their owners may release them"),
    "release": _on_jobs(JobAction.RELEASE, "undo a hold"),
    "requeue": _on_jobs(JobAction.REQUEUE, "run batch jobs again"),
    "requeuehold": _on_jobs(JobAction.REQUEUE_HOLD, "requeue and hold"),
    "suspend": _on_jobs(JobAction.SUSPEND, "pause running jobs"),
    "resume": _on_jobs(JobAction.RESUME, "undo a suspend"),
    "top": _on_jobs(JobAction.TOP, "put jobs ahead of their owner's others"),
    "notify": Verb(actions.notify, "<JOB> <TEXT>", "show a text in a job's output", 2),
    "wait_job": Verb(actions.wait_job, "<JOB>", "wait until a job's nodes are ready", 1, 1),
    "write": Verb(actions.write, "batch_script <JOB> [<FILE>]", "save a job's script; - is stdout", 1, 3),
    "completing": Verb(actions.completing, "", "list the jobs that are ending", most=0),
    "ping": Verb(actions.ping, "", "say whether the controller answers", most=0),
    "power": Verb(partial(_changing, "power"), "up|down [asap|force] <NODES>", "power nodes up or down", 2, 5),
    "reconfigure": Verb(actions.reconfigure, "", "have the daemons read the conf files again", most=0),
    "shutdown": Verb(actions.shutdown, "[slurmctld]", "stop all daemons, or only the controller", most=1),
    "version": Verb(actions.version, "", "show the version of Slurm whose interface this is", most=0),
    "help": Verb(_help_command, "", "show this help"),
    "quit": Verb(_leave, "", "stop reading commands"),
    "exit": Verb(_leave, "", "the same"),
    "all": _switch("include hidden partitions", all=1, hide=0),
    "hide": _switch("leave out hidden partitions", hide=1),
    "details": _switch("show more", details=1),
    "oneliner": _switch("print each record on one line", oneliner=1),
    "quiet": _switch("say less", quiet=1),
    "verbose": _switch("say more", quiet=0, verbose=1),
    "cluster": Verb(_cluster, "<NAME>", "check that this is the cluster meant", 1, 1),
}
REFUSED_VERBS = {
    **dict.fromkeys(("reboot", "cancel_reboot"), "use `scontrol power down` and `scontrol power up`"),
    **dict.fromkeys(
        ("setdebug", "setdebugflags", "schedloglevel"), "set SlurmctldDebug or SlurmdDebug, and reconfigure"
    ),
    **dict.fromkeys(("listjobs", "liststeps", "listpids", "pidinfo", "getent"), "use `squeue --steps --nodelist=NODE`"),
    "errnumstr": "errors have no numbers",
    "fsdampeningfactor": "set FairShareDampeningFactor, and reconfigure",
    "getaddrs": "use `sinfo --Node --format='%N %o'`",
    "takeover": "there is no backup controller",
    "token": "there is no JWT authentication",
}


def _help(command: Command) -> Iterator[str]:
    yield from (*format_help(command), "", "Valid <COMMAND> values are:")
    yield from (f"  {f'{name} {verb.operands}':<35} {verb.help}" for name, verb in VERBS.items())
    yield from ("", "Without a command, commands are read from stdin, where !! repeats the last.")


COMMAND = Command(
    "scontrol",
    "Usage: scontrol [<OPTION>] [<COMMAND>]",
    (
        Option("all", "a", help="include hidden partitions", variables=("SCONTROL_ALL",)),
        Option("details", "d", help="show the CPUs, memory and devices held on each node"),
        Option("future", "F", help="include FUTURE nodes", variables=("SCONTROL_FUTURE",)),
        Option("hide", help="leave out hidden partitions, as is the default"),
        Option("oneliner", "o", help="print each record on one line"),
        Option("quiet", "Q", help="print only results and errors"),
        Option("sibling", refused=query.NO_FEDERATION, variables=("SCONTROL_SIBLING",)),
        Option("uid", "u", "USER", refused="a command acts as the user who runs it; use sudo -u"),
        *query.query_options("SCONTROL"),
        *help_options("h"),
    ),
    operands="[COMMAND]",
    help_text=_help,
)


def main(argv: list[str], console: Console) -> int:
    values, words = query.parse(COMMAND, argv, console)
    return run_commands(ScontrolSession(values, console, ["scontrol", *argv]), words, _run)


def _run(session: ScontrolSession, words: list[str]) -> int:
    console = session.console
    try:
        _verb(words[0], len(words) - 1).run(session, words[1:])
    except CommandRejected as rejected:
        for line in rejected.args:
            console.say_unprefixed(line)
    except Refused as refused:
        for line in filter(None, (refused.message, refused.detail)):
            console.error(line)
    except Failure as failure:
        for line in failure.lines:
            console.say(line, failure.level)
    else:
        return 0
    return 1


def _verb(word: str, count: int) -> Verb:
    name = match_abbreviation(word, [*VERBS, *REFUSED_VERBS])
    if name is None:
        raise CommandRejected(f"invalid keyword: {word}")
    if name in REFUSED_VERBS:
        raise unsupported(name, REFUSED_VERBS[name])
    verb = VERBS[name]
    if not verb.least <= count <= verb.most:
        raise CommandRejected(f"too {'few' if count < verb.least else 'many'} arguments for keyword:{word}")
    return verb
