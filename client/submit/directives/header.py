"""The options that a batch script gives itself."""

from collections.abc import Iterator

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.submit.directives import bsub, pbs
from batchyard.client.submit.directives.script import directives
from batchyard.client.submit.job_spec import NO_HETEROGENEOUS
from batchyard.client.submit.pasted import lookalike

_FOREIGN = {"#PBS": pbs.translate, "#BSUB": bsub.translate}


def read_header(command: Command, script: bytes, name: str, console: Console, ignore_foreign: bool) -> OptionValues:
    """#SBATCH lines beat those of other schedulers."""
    values = _scan(command, list(directives(script, name, "#SBATCH", console)), name)
    if ignore_foreign or "ignore-pbs" in values:
        return values
    for prefix, translate in _FOREIGN.items():
        if prefix.encode() in script:
            words = [word for _, word in directives(script, name, prefix)]
            try:
                values = command.scan(translate(words, console))[0] | values
            except Failure as failure:
                raise Failure(f"{failure.lines[0]} ({name}: from a {prefix} line, which --ignore-pbs skips)") from None
    return values


def _scan(command: Command, numbered: list[tuple[int, str]], name: str) -> OptionValues:
    reached = 0

    def words() -> Iterator[str]:
        nonlocal reached
        for reached, (_, word) in enumerate(numbered):  # noqa: B007  the scan stops at a fault, and leaves it here
            yield word

    def place(position: int) -> str:
        line, word = numbered[position]
        return "; ".join(filter(None, [f"{name}: line {line}", lookalike(word)]))

    try:
        values, stray = command.scan(words())
    except Failure as failure:
        failure.lines[0] += f" ({place(reached)})"
        raise
    if not stray:
        return values
    if stray[0].lower() in ("hetjob", "packjob"):
        raise Failure(NO_HETEROGENEOUS)
    raise Failure(f"Invalid directive found in batch script: {stray[0]} ({place(-len(stray))})")
