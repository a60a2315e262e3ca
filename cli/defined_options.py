"""What sbatch, salloc and srun say first under --verbose: the options in force, in Slurm's layout.

A parsed value need not resemble its text, so the sources of options are scanned again, by a table that keeps the text.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

from batchyard.cli.common.console import Console
from batchyard.client.options import CommandLine, Option, OptionTable, OptionValues
from batchyard.client.submit import parsers
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.script import read_directives
from batchyard.conf.values.times import format_duration, format_time
from batchyard.sched.model.environment import resource_limit_variables

SplitComponents = Callable[[OptionTable, CommandLine, object], list[CommandLine]]

_WIDTH = 20  # of the names
_RULE = f"{'-' * _WIDTH} {'-' * _WIDTH}"
_DEBUG_VERBOSITY = 2


def _show_duration(text: str) -> str:
    return format_duration(parsers.duration(text) or None)


def _show_time(text: str) -> str:
    return format_time(parsers.point_in_time(text))


_SHOWN_AS: dict[str, Callable[[str], str]] = {
    "begin": _show_time,
    "deadline": _show_time,
    "exclusive": lambda text: text or "exclusive",
    "no-kill": lambda text: "set" if text == "on" else text,
    "notify": lambda url: "set",  # the URL is a secret
    "time": _show_duration,
    "time-min": _show_duration,
}


def show_defined_options(
    table: OptionTable, split: SplitComponents, context: SubmitContext, console: Console, script: bytes = b""
) -> None:
    """List each component's options. `split` parts the command line into components."""
    textual = OptionTable(tuple(map(_keeping_text, table.options)), table.options_first)
    from_environment = textual.from_environment(context.environ)
    from_command_line = [line.values for line in split(textual, textual.scan(context.argv[1:]), None)]
    ignore_foreign = "ignore-pbs" in from_environment | from_command_line[0]
    from_script = read_directives(textual, script, "", context.without_warnings(), ignore_foreign)
    no_options: OptionValues = {}
    for in_script, given in zip_longest(from_script, from_command_line, fillvalue=no_options):
        _show_component(in_script | from_environment | given, console)
    if console.verbosity >= _DEBUG_VERBOSITY:
        _show_propagated(context, console)


def _keeping_text(option: Option) -> Option:
    """The value is a tuple, so that the repeats of an option that accumulates are joined."""
    show = _SHOWN_AS.get(option.name, str)
    return replace(option, parse=lambda text: (show(text),), takes_context=False)


def _show_component(values: OptionValues, console: Console) -> None:
    console.say("defined options")
    console.say(_RULE)
    for name, value in sorted(values.items()):
        if isinstance(value, tuple):
            console.say(f"{name:{_WIDTH}}: {','.join(value) or 'set'}")
        elif value:  # a flag's count
            console.say(f"{name:{_WIDTH}}: {value if name == 'verbose' else 'set'}")
    console.say(_RULE)
    console.say("end of defined options")


def _show_propagated(context: SubmitContext, console: Console) -> None:
    """What the job is offered of the submitting process, beside its variables."""
    for name, limit in resource_limit_variables(context.resource_limits).items():
        console.say(f" propagating {name.removeprefix('SLURM_')}={limit}", "debug")
    console.say(f" propagating SLURM_PRIO_PROCESS={context.nice}", "debug")
    console.say(f" propagating UMASK={context.umask:04o}", "debug")
