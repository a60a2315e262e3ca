"""The options and habits that the query and control commands have in common."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchyard.cli.common.columns import ColumnLayout, parse_letter_format, parse_named_format
from batchyard.cli.common.command import Command
from batchyard.cli.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues
from batchyard.client.values import at_least, one_of, words
from batchyard.client.views.context import ViewContext
from batchyard.client.views.field import FieldTable, R
from batchyard.sched.model.replies import Refused

NO_FEDERATION = "there are no federations"
NO_BURST_BUFFERS = "there are no burst buffers"
DATA_PARSERS = ("v0.0.42", "v0.0.43", "v0.0.44", "v0.0.45")  # they agree on the fields that we give

CLUSTERS = Option("clusters", "M", "NAMES", "all, or this cluster's name", words, variables=("SLURM_CLUSTERS",))
VERBOSE = Option("verbose", "v", help="say what is being done", accumulates=True)
LISTING_OPTIONS = (
    Option("hide", help="leave out hidden partitions, as is the default"),
    Option("iterate", "i", "SECONDS", "print again at this interval", at_least(1)),
    Option("long", "l", help="show more fields"),
    Option("noconvert", help="leave sizes in MiB"),
    Option("noheader", "h", help="print no heading"),
)


def query_options(prefix: str) -> tuple[Option, ...]:
    """For a command whose variables start with this prefix."""
    parser = one_of("", "list", "latest", *DATA_PARSERS)
    return (
        CLUSTERS,
        Option("federation", refused=NO_FEDERATION, variables=(f"{prefix}_FEDERATION",)),
        Option("json", "", "PARSER", "print whole records as JSON", parser, implicit_value=""),
        Option("local", help="show this cluster only, as is always so", variables=(f"{prefix}_LOCAL",)),
        VERBOSE,
        Option("yaml", metavar="PARSER", implicit_value="latest", refused="use --json, which YAML readers accept"),
    )


def parse(command: Command, argv: list[str], console: Console) -> tuple[OptionValues, list[str]]:
    values, operands = command.parse(argv, console)
    if values.get("json") == "list":
        write_lines(DATA_PARSERS)
        raise SystemExit(0)
    return values, operands


def refuse_operands(operands: list[str]) -> None:
    if operands:
        raise Failure(f"Unrecognized option: {operands[0]}")


@contextmanager
def reported_as(prefix: str, console: Console) -> Iterator[None]:
    """Tools tell an outage from a job's end by how the first line starts."""
    try:
        yield
    except Refused as refused:
        console.bare(f"{prefix}: {refused.message}")
        raise Failure(refused.detail) from None


def chosen_layout(values: OptionValues, table: FieldTable[R], default: str) -> ColumnLayout[R]:
    """The last of -o and -O counts."""
    for name in reversed(values):
        if name in ("format", "Format") and values[name]:
            return (parse_letter_format if name == "format" else parse_named_format)(values[name], table)
    return parse_letter_format(default, table)


def preamble(context: ViewContext, layout: ColumnLayout[R]) -> list[str]:
    values = context.values
    if values.get("noheader"):
        return []
    stamp = [time.ctime(context.now)] if "long" in values or "iterate" in values else []
    return [*stamp, *([f"CLUSTER: {context.name}"] if values.get("clusters") else []), layout.heading()]


def repeat(values: OptionValues, listing: Callable[[], list[str]]) -> int:
    write_lines(listing())
    while "iterate" in values:
        write_lines([""])
        time.sleep(values["iterate"])
        write_lines(listing())
    return 0
