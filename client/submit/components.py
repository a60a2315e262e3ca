"""The components of a heterogeneous job or step, as a command line gives them: options, with colons in between.

A job that is not heterogeneous has one component.
"""

from collections.abc import Iterable, Sequence

from batchyard.client.errors import Failure
from batchyard.client.options import CommandLine, OptionTable, OptionValues
from batchyard.sched.model.job import MAX_HET_COMPONENTS

SEPARATOR = ":"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These options hold for the later components too, unless those have their own.
_PROPAGATED = _names("""
    account acctg-freq begin chdir clusters comment deadline delay-boot dependency distribution error exclude export
    hold input job-name kill-on-bad-exit label mem nice no-kill no-requeue open-mode output priority profile propagate
    qos requeue reservation signal slurmd-debug task-epilog task-prolog time time-min unbuffered wckey
""")
# These are about the command as a whole, in whichever component they stand.
_OF_WHOLE_COMMAND = _names("""
    bell disable-status epilog export-file get-user-env gid help ignore-pbs ignore-signals immediate jobid kill-command
    mpi no-bell no-shell notify parsable prolog pty quiet quit-on-interrupt snapshot test-only uid usage verbose version
    wait wait-all-nodes wrap x11
""")
_OTHER_MEMORY_OPTIONS = ("mem-per-cpu", "mem-per-gpu")


def split_options(table: OptionTable, first: CommandLine, context: object) -> list[CommandLine]:
    """For sbatch and salloc, where only the last component has operands. A colon among those is an operand too."""
    lines = [first]
    while lines[-1].operands[:1] == [SEPARATOR]:
        values, (_, *rest) = lines.pop()
        lines += [CommandLine(values, []), table.scan(rest, context)]
        check_count(lines)
    return _with_options_of_whole_command(lines)


def split_commands(table: OptionTable, first: CommandLine, context: object) -> list[CommandLine]:
    """For srun, where a colon also ends a command. A component that has no command takes the next one's."""
    lines = [first]
    while SEPARATOR in lines[-1].operands:
        values, operands = lines.pop()
        end = operands.index(SEPARATOR)
        lines += [CommandLine(values, operands[:end]), table.scan(operands[end + 1 :], context)]
        check_count(lines)
    for offset in reversed(range(len(lines) - 1)):
        if not lines[offset].operands:
            lines[offset] = lines[offset]._replace(operands=lines[offset + 1].operands)
    return _with_options_of_whole_command(lines)


def check_count(components: Sequence[object]) -> None:
    if len(components) > MAX_HET_COMPONENTS:
        raise Failure(f"a heterogeneous job or step has at most {MAX_HET_COMPONENTS} components")


def _with_options_of_whole_command(lines: list[CommandLine]) -> list[CommandLine]:
    common = options_of_whole_command(line.values for line in lines)
    return [line._replace(values=line.values | common) for line in lines]


def options_of_whole_command(components: Iterable[OptionValues]) -> OptionValues:
    return {name: value for values in components for name, value in values.items() if name in _OF_WHOLE_COMMAND}


def propagated_options(previous: OptionValues, own: OptionValues) -> OptionValues:
    """What a component that has the `own` options takes over from the one before it."""
    propagated = {name: value for name, value in previous.items() if name in _PROPAGATED}
    if any(name in own for name in _OTHER_MEMORY_OPTIONS):
        propagated.pop("mem", None)
    return propagated


def with_propagated_options(lines: list[CommandLine]) -> list[CommandLine]:
    result = lines[:1]
    for values, operands in lines[1:]:
        result.append(CommandLine(propagated_options(result[-1].values, values) | values, operands))
    return result
