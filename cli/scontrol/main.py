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

Handler = Callable[[ScontrolSession, list[str]], None]  # takes the words after the subcommand's name


class Subcommand(NamedTuple):
    run: Handler
    operands: str  # for the help
    help: str
    min_operands: int = 0
    max_operands: int = sys.maxsize


def _update(session: ScontrolSession, words: list[str]) -> None:
    from batchyard.cli.scontrol.update import update

    update(session, words)


def _create(session: ScontrolSession, words: list[str]) -> None:
    from batchyard.cli.scontrol.update import create

    create(session, words)


def _delete(session: ScontrolSession, words: list[str]) -> None:
    from batchyard.cli.scontrol.update import delete

    delete(session, words)


def _power(session: ScontrolSession, words: list[str]) -> None:
    from batchyard.cli.scontrol.update_node import power_nodes

    power_nodes(session, words)


def _about_this_node(function: str) -> Handler:
    def run(session: ScontrolSession, words: list[str]) -> None:
        from batchyard.cli.scontrol import local_node

        getattr(local_node, function)(session, words)

    return run


def _job_subcommand(action: JobAction, help: str) -> Subcommand:
    return Subcommand(partial(actions.control_jobs, action), "<JOBS>", help, min_operands=1)


def _option_subcommand(help: str, **options: int) -> Subcommand:
    """A subcommand that sets options for the rest of the session."""

    def run(session: ScontrolSession, _: list[str]) -> None:
        session.values |= options
        session.console.verbosity = -1 if session.values.get("quiet") else session.values.get("verbose", 0)

    return Subcommand(run, "", f"{help} from now on", max_operands=0)


def _check_cluster_name(session: ScontrolSession, words: list[str]) -> None:
    query.CommandContext(session.values | {"clusters": tuple(words)})  # which fails for any name but this cluster's


def _show_help(_: ScontrolSession, __: list[str]) -> None:
    write_lines(_help_lines(COMMAND))


def _quit(_: ScontrolSession, __: list[str]) -> None:
    raise EOFError


# Where an abbreviation fits several, the first counts.
SUBCOMMANDS = {
    "show": Subcommand(
        show, "<ENTITY> [<ID>]", "job, step, node, partition, reservation, config, hostnames, ...", min_operands=1
    ),
    "update": Subcommand(
        _update, "<KEY=VALUE>...", "change a job, step, node, partition or reservation", min_operands=1
    ),
    "create": Subcommand(
        _create, "<KEY=VALUE>...", "add nodes, a reservation, or a partition until a reconfigure", min_operands=1
    ),
    "delete": Subcommand(_delete, "<KEY=NAME>", "remove dynamic nodes, a partition or a reservation", min_operands=1),
    "hold": _job_subcommand(JobAction.HOLD, "keep pending jobs from starting"),
    "uhold": _job_subcommand(JobAction.USER_HOLD, "hold jobs so that their owners may release them"),
    "release": _job_subcommand(JobAction.RELEASE, "undo a hold"),
    "requeue": _job_subcommand(JobAction.REQUEUE, "run batch jobs again"),
    "requeuehold": _job_subcommand(JobAction.REQUEUE_HOLD, "requeue and hold"),
    "suspend": _job_subcommand(JobAction.SUSPEND, "pause running jobs"),
    "resume": _job_subcommand(JobAction.RESUME, "undo a suspend"),
    "top": _job_subcommand(JobAction.TOP, "put jobs ahead of their owner's others"),
    "notify": Subcommand(actions.notify, "<JOB> <TEXT>", "show a text in a job's output", min_operands=2),
    "wait_job": Subcommand(
        actions.wait_job, "<JOB>", "wait until a job's nodes are ready", min_operands=1, max_operands=1
    ),
    "write": Subcommand(
        actions.write,
        "batch_script <JOB> | config [<FILE>]",
        "save a job's script, where - is stdout, or the conf",
        min_operands=1,
        max_operands=3,
    ),
    "completing": Subcommand(actions.list_completing, "", "list the jobs that are ending", max_operands=0),
    "ping": Subcommand(actions.ping, "", "say whether the controller answers", max_operands=0),
    "listjobs": Subcommand(_about_this_node("list_jobs"), "[<NODE>]", "list the jobs on this node", max_operands=1),
    "liststeps": Subcommand(_about_this_node("list_steps"), "[<NODE>]", "list the steps on this node", max_operands=1),
    "listpids": Subcommand(
        _about_this_node("list_pids"),
        "[<JOB>[.<STEP>]] [<NODE>]",
        "list the processes of jobs on this node",
        max_operands=2,
    ),
    "pidinfo": Subcommand(
        _about_this_node("show_pid_info"), "<PID>", "say which job a process belongs to", min_operands=1, max_operands=1
    ),
    "power": Subcommand(
        _power, "up|down [asap|force] <NODES>", "power nodes up or down", min_operands=2, max_operands=5
    ),
    "reconfigure": Subcommand(actions.reconfigure, "", "have the daemons read the conf files again", max_operands=0),
    "setdebug": Subcommand(
        actions.set_debug, "<LEVEL> [nodes=<NODES>]", "change a log level for now", min_operands=1, max_operands=2
    ),
    "setdebugflags": Subcommand(actions.set_debug_flags, "{+|-}<FLAG>...", "accepted, with no effect", min_operands=1),
    "shutdown": Subcommand(actions.shutdown, "[slurmctld]", "stop all daemons, or only the controller", max_operands=1),
    "version": Subcommand(
        actions.show_version, "", "show the version of Slurm whose interface this is", max_operands=0
    ),
    "help": Subcommand(_show_help, "", "show this help"),
    "quit": Subcommand(_quit, "", "stop reading commands"),
    "exit": Subcommand(_quit, "", "the same"),
    "all": _option_subcommand("include hidden partitions", all=1, hide=0),
    "hide": _option_subcommand("leave out hidden partitions", hide=1),
    "details": _option_subcommand("show more", details=1),
    "oneliner": _option_subcommand("print each record on one line", oneliner=1),
    "quiet": _option_subcommand("say less", quiet=1),
    "verbose": _option_subcommand("say more", quiet=0, verbose=1),
    "cluster": Subcommand(
        _check_cluster_name, "<NAME>", "check that this is the cluster meant", min_operands=1, max_operands=1
    ),
}
REFUSED_SUBCOMMANDS = {
    **dict.fromkeys(("reboot", "cancel_reboot"), "use `scontrol power down` and `scontrol power up`"),
    "schedloglevel": "the scheduler has no log of its own; use `batchyard why`",
    "getent": "jobs look up their users and groups as any other process does",
    "errnumstr": "errors have no numbers",
    "fsdampeningfactor": "set FairShareDampeningFactor, and reconfigure",
    "getaddrs": "use `sinfo --Node --format='%N %o'`",
    "takeover": "there is no backup controller",
    "token": "there is no JWT authentication",
}


def _help_lines(command: Command) -> Iterator[str]:
    yield from format_help(command)
    yield ""
    yield "Valid <COMMAND> values are:"
    for name, subcommand in SUBCOMMANDS.items():
        synopsis = f"{name} {subcommand.operands}"
        yield f"  {synopsis:<35} {subcommand.help}"
    yield ""
    yield "Without a command, commands are read from stdin, where !! repeats the last."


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
    help_text=_help_lines,
)


def main(argv: list[str], console: Console) -> int:
    values, words = query.parse(COMMAND, _with_debug_flags_as_operands(argv), console)
    return run_commands(ScontrolSession(values, console, ["scontrol", *argv]), words, _run_subcommand)


def _with_debug_flags_as_operands(argv: list[str]) -> list[str]:
    """Options may follow a subcommand, but the `-Steps` of `setdebugflags -Steps` is none."""
    for index, word in enumerate(argv):
        if not word.startswith("-"):
            return [*argv[:index], "--", *argv[index:]] if word.lower().startswith("setdebugf") else argv
    return argv


def _run_subcommand(session: ScontrolSession, words: list[str]) -> int:
    """Runs one subcommand, and turns its failure into lines and a status, so that the session can go on."""
    console = session.console
    name, *operands = words
    try:
        subcommand = _find_subcommand(name, len(operands))
        subcommand.run(session, operands)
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


def _find_subcommand(word: str, operand_count: int) -> Subcommand:
    name = match_abbreviation(word, [*SUBCOMMANDS, *REFUSED_SUBCOMMANDS])
    if name is None:
        raise CommandRejected(f"invalid keyword: {word}")
    if name in REFUSED_SUBCOMMANDS:
        raise unsupported(name, REFUSED_SUBCOMMANDS[name])
    subcommand = SUBCOMMANDS[name]
    if operand_count < subcommand.min_operands:
        raise CommandRejected(f"too few arguments for keyword:{word}")
    if operand_count > subcommand.max_operands:
        raise CommandRejected(f"too many arguments for keyword:{word}")
    return subcommand
