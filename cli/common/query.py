"""What the commands that query the controller have in common: options, their context, and how they print."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import ColumnLayout, parse_letter_format, parse_named_format
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import at_least, one_of, parse_job_refs, parse_list, parse_text
from batchyard.client.views.context import DisplayOptions, ViewContext, Viewer
from batchyard.client.views.data_parser import DATA_PARSERS, DataParserFormat
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import NULL, FieldTable, R
from batchyard.client.views.resources import SizeFormat
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import Refused

NO_FEDERATION = "there are no federations"
NO_BURST_BUFFERS = "there are no burst buffers"

CLUSTERS = Option("clusters", "M", "NAMES", "all, or this cluster's name", parse_list, variables=("SLURM_CLUSTERS",))
VERBOSE = Option("verbose", "v", help="say what is being done", accumulates=True)
LISTING_OPTIONS = (
    Option("hide", help="leave out hidden partitions, as is the default"),
    Option("iterate", "i", "SECONDS", "print again at this interval", at_least(1)),
    Option("long", "l", help="show more fields"),
    Option("noconvert", help="leave sizes in MiB"),
    Option("noheader", "h", help="print no heading"),
)


def _parse_data_parser(text: str) -> DataParserFormat:
    """Reads `v0.0.44+complex` and the like. `list` is answered here, and ends the command as --help does."""
    if text.lower() == "list":
        write_lines(f"data_parser/{name}" for name in DATA_PARSERS)
        raise SystemExit(0)
    name, *parameters = text.removeprefix("data_parser/").split("+")
    name = one_of("", "latest", *DATA_PARSERS)(name)
    parameters = list(map(one_of("complex", "fast"), parameters))  # `fast` leaves out checks that are never made here
    return DataParserFormat(name if name in DATA_PARSERS else DATA_PARSERS[-1], complex="complex" in parameters)


def query_options(prefix: str) -> tuple[Option, ...]:
    """The options of every query command, for one whose environment variables start with this prefix."""
    return (
        CLUSTERS,
        Option("federation", refused=NO_FEDERATION, variables=(f"{prefix}_FEDERATION",)),
        Option("json", "", "PARSER", "print whole records as JSON", _parse_data_parser, implicit_value=""),
        Option("local", help="show this cluster only, as is always so", variables=(f"{prefix}_LOCAL",)),
        VERBOSE,
        Option("yaml", "", "PARSER", "print whole records as YAML", _parse_data_parser, implicit_value=""),
    )


def parse(command: Command, argv: list[str], console: Console) -> tuple[OptionValues, list[str]]:
    """The options and the operands. --yaml gives the same document as --json, so commands see it as that option."""
    values, operands = command.parse(argv, console)
    if "yaml" in values:
        values["json"] = values.pop("yaml")._replace(yaml=True)
    return values, operands


def parse_accounted_ids(text: str) -> tuple[JobRef, ...]:
    """The ids of sacct and sstat, which have their own words for a bad one."""
    try:
        return parse_job_refs(text)
    except ValueError:
        raise Failure(f"Bad job/step specified: {parse_text(text)}", level="fatal") from None


def refuse_operands(operands: list[str]) -> None:
    if operands:
        raise Failure(f"Unrecognized option: {operands[0]}")


class CommandContext(ViewContext):
    """The ViewContext of a command: the viewer is this process's user. Options and variables set the display."""

    def __init__(self, values: OptionValues, rpc: RpcClient | None = None) -> None:
        self.values = values
        self.rpc = rpc or RpcClient()
        viewer = Viewer(os.getuid(), os.getgid(), tuple(os.getgroups()))
        super().__init__(self.rpc, viewer, time.time(), _display_options(values))
        for name in values.get("clusters", ()):
            if name.lower() not in ("all", self.cluster_name.lower()):
                raise Failure(f"No cluster '{name}' known by database: the only one is {self.cluster_name}")

    def json_lines(self, argv: list[str], body: dict[str, Any], cluster_name: str | None = None) -> list[str]:
        """The output of --json or --yaml. Give the cluster's name if the controller cannot be asked for it."""
        from batchyard.client.views.data_parser.document import encode_document

        form: DataParserFormat = self.values["json"]
        document = encode_document(
            body,
            viewer=self.viewer,
            cluster_name=self.cluster_name if cluster_name is None else cluster_name,
            command=[parse_text(word) for word in argv],
            form=form,
            compact=os.environ.get("SLURM_YAML" if form.yaml else "SLURM_JSON") == "compact",
        )
        return [document]


def _display_options(values: OptionValues) -> DisplayOptions:
    length = os.environ.get("SLURM_BITSTR_LEN", "")
    is_valid_length = length.isdecimal() and len(length) < 10
    return DisplayOptions(
        sizes=SizeFormat(convert=not values.get("noconvert"), fixed_unit=values.get("units", "").upper()),
        time_format=os.environ.get("SLURM_TIME_FORMAT", ""),
        max_task_list_length=int(length) if is_valid_length else DisplayOptions().max_task_list_length,
        expand_patterns=bool(values.get("expand-patterns")),
        show_hidden=bool(values.get("all")) and not values.get("hide"),
    )


@contextmanager
def reported_as(prefix: str, console: Console) -> Iterator[None]:
    """Reports a refusal with Slurm's prefix, by which tools tell an outage from the end of a job."""
    try:
        yield
    except Refused as refused:
        console.say_unprefixed(f"{prefix}: {refused.message}")
        raise Failure(refused.detail) from None


def chosen_layout(values: OptionValues, table: FieldTable[R], default_format: str) -> ColumnLayout[R]:
    """The layout that -o or -O asks for. If both are given, the last counts."""
    for name in reversed(values):
        if name == "format" and values[name]:
            return parse_letter_format(values[name], table)
        if name == "Format" and values[name]:
            return parse_named_format(values[name], table)
    return parse_letter_format(default_format, table)


def header_lines(context: CommandContext, layout: ColumnLayout[R]) -> list[str]:
    values = context.values
    if values.get("noheader"):
        return []
    lines = []
    if "long" in values or "iterate" in values:
        lines.append(time.ctime(context.now))
    if values.get("clusters"):
        lines.append(f"CLUSTER: {context.cluster_name}")
    lines.append(layout.heading())
    return lines


def option_lines(options: dict[str, object]) -> list[str]:
    """The options in force, as squeue and sprio repeat them under --verbose. None and "" are not set."""
    rule = "-" * 29
    lines = [printable(f"{name:10} = {NULL if value in (None, '') else value}") for name, value in options.items()]
    return [rule, *lines, rule, "", ""]


def print_repeatedly(values: OptionValues, listing: Callable[[], list[str]]) -> int:
    """Prints the listing once, or with --iterate until the command is interrupted."""
    write_lines(listing())
    while "iterate" in values:
        write_lines([""])
        time.sleep(values["iterate"])
        write_lines(listing())
    return 0
