"""sprio: the parts of each pending job's priority."""

from collections.abc import Callable
from typing import NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import ColumnLayout, parse_letter_format, parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, parse_list, parse_users
from batchyard.client.views.context import user_name
from batchyard.client.views.field import NULL, Field, FieldTable, sort_rows
from batchyard.client.views.job_selection import JobSelection, parse_job_ids
from batchyard.conf.records import Settings
from batchyard.sched.model.calls import JobFilter, ListJobs
from batchyard.sched.model.fairshare import (
    MAX_JOBS_PER_FACTOR_QUERY,
    MAX_PRIORITY,
    ListPriorityFactors,
    PriorityFactorList,
    PriorityFactors,
)
from batchyard.sched.model.filenames import sluid
from batchyard.sched.model.job import Job

COMMAND = Command(
    "sprio",
    "Usage: sprio [OPTIONS]",
    (
        Option("format", "o", "FORMAT", "the columns, each %[.][WIDTH]LETTER", variables=("SPRIO_FORMAT",)),
        Option("jobs", "j", "IDS", "only these jobs", parse_job_ids, accumulates=True),
        Option("long", "l", help="show every factor"),
        Option("noheader", "h", help="print no heading"),
        Option("norm", "n", help="show the factors before their weights"),
        Option("partition", "p", "NAMES", "only in these partitions", parse_list, accumulates=True),
        Option("sibling", refused=query.NO_FEDERATION, variables=("SPRIO_SIBLING",)),
        Option("sort", "S", "LETTERS", "the order, with - for descending"),
        Option("user", "u", "USERS", "only these users' jobs", parse_users, accumulates=True, aliases=("users",)),
        Option("weights", "w", help="show the weights, and no jobs"),
        *(option for option in query.query_options("SPRIO") if option.name not in ("json", "yaml")),
        *help_options(),
    ),
)

# By the letter of the factor as it is; the capital has its weight. Each has its heading, its field and its weight's.
_FACTORS = {
    "a": ("AGE", "age", "weight_age"),
    "b": ("ASSOC", "association", "weight_association"),
    "f": ("FAIRSHARE", "fairshare", "weight_fairshare"),
    "j": ("JOBSIZE", "size", "weight_size"),
    "p": ("PARTITION", "partition_factor", "weight_partition"),
    "q": ("QOS", "qos", "weight_qos"),
}


class Row(NamedTuple):
    job: Job
    factors: PriorityFactors
    settings: Settings


def _factor_fields(letter: str, heading: str, name: str, weight: str) -> tuple[Field[Row], Field[Row]]:
    def weighted(row: Row) -> float:
        return float(getattr(row.factors, name) * getattr(row.settings, weight))

    return (
        Field(f"Norm{heading}", heading, lambda row: getattr(row.factors, name), letter, show="{:.7f}".format),
        Field(f"Weighted{heading}", heading, weighted, letter.upper(), show="{:.0f}".format),
    )


def _tres_field(name: str, letter: str, weigh: Callable[[float], float], digits: int) -> Field[Row]:
    def parts(row: Row) -> dict[str, float]:
        weights = dict(row.settings.weight_tres)
        return {key: part * weigh(weights.get(key, 0)) for key, part in row.factors.tres.items() if part}

    def text(row: Row) -> str:
        return ",".join(f"{key}={part:.{digits}f}" for key, part in parts(row).items())

    return Field(name, "TRES", text, letter, unset="", order=lambda row: sum(parts(row).values()))


FIELDS: FieldTable[Row] = FieldTable(
    Field("Account", "ACCOUNT", lambda row: row.job.spec.account, "o"),
    Field("Cluster", "CLUSTER", lambda row: row.settings.cluster_name, "c"),
    Field("JobID", "JOBID", lambda row: row.job.id, "i"),
    Field("Nice", "NICE", lambda row: row.job.spec.nice, "N"),
    Field("Partition", "PARTITION", lambda row: row.factors.partition, "r"),
    Field("Priority", "PRIORITY", lambda row: row.factors.priority, "Y"),
    Field("NormPriority", "PRIORITY", lambda row: row.factors.priority / MAX_PRIORITY, "y", show="{:.14f}".format),
    Field("QOSName", "QOSNAME", lambda row: row.job.spec.qos, "n"),
    Field("Site", "SITE", lambda row: row.job.spec.site_factor, "S"),
    Field("SLUID", "SLUID", lambda row: sluid(row.job), "s"),
    Field("User", "USER", lambda row: row.job.owner.name or row.job.owner.uid, "u"),
    *(field for letter, factor in _FACTORS.items() for field in _factor_fields(letter, *factor)),
    _tres_field("NormTRES", "t", lambda _: 1, 2),
    _tres_field("WeightedTRES", "T", float, 0),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    query.refuse_operands(operands)
    context = CommandContext(values)
    settings = context.configuration.settings
    if settings.priority_type != "priority/multifactor":
        raise Failure(f"You are not running a supported priority plugin ({settings.priority_type})")
    layout = parse_letter_format(values.get("format") or _default_format(values, settings), FIELDS)
    order = parse_sort_order(f"{values.get('sort', '')},i", FIELDS)
    lines = _echo(values) if values.get("verbose") else []
    heading = [] if values.get("noheader") else [layout.heading()]
    if values.get("weights"):
        lines += [*heading, _weights(layout, context)]
    elif (rows := _rows(context)) or not ("jobs" in values or "user" in values):
        rows = [row for row in rows if row.factors.partition in values.get("partition", [row.factors.partition])]
        lines += heading + layout.lines(sort_rows(rows, order))
    else:
        lines.append("Unable to find jobs matching user/id(s) specified")
    write_lines(lines)
    return 0


def _default_format(values: OptionValues, settings: Settings) -> str:
    long, norm = values.get("long"), values.get("norm")
    letters = [letter for letter, (_, _, weight) in _FACTORS.items() if long or getattr(settings, weight)]
    columns = ["%.15i %9r", *["%.8u"] * bool(long or "user" in values), *["%.8o"] * bool(long)]
    columns.append("%10y" if norm else "%.10Y %.10S")
    for letter in letters:
        columns += ["%.10n"] * bool(long and letter == "q")
        columns.append(f"%10{letter}" if norm else f"%.10{letter.upper()}")
    columns += ["%.11N"] * bool(long and not norm)
    columns += ["%20t" if norm else "%.20T"] * bool(long or settings.weight_tres)
    return " ".join(columns)


def _rows(context: CommandContext) -> list[Row]:
    values, settings = context.values, context.configuration.settings
    running = ("RUNNING", "SUSPENDED") * ("calculate_running" in settings.priority_flags)
    refs = JobSelection(values.get("jobs", ())).whole_jobs
    wanted = JobFilter(jobs=refs, uids=values.get("user", ()), states=("PENDING", *running))
    jobs = {job.id: job for job in context.rpc.list_jobs(ListJobs(wanted)).jobs}
    ids = tuple(jobs)
    calls = (
        ListPriorityFactors(ids[start : start + MAX_JOBS_PER_FACTOR_QUERY])
        for start in range(0, len(ids), MAX_JOBS_PER_FACTOR_QUERY)
    )
    found = (each for call in calls for each in context.rpc.call(call, PriorityFactorList).factors)
    return [Row(jobs[each.job], each, settings) for each in found]


def _weights(layout: ColumnLayout[Row], context: CommandContext) -> str:
    settings, tres = context.configuration.settings, dict(context.configuration.shown).get("PriorityWeightTRES", NULL)
    cells = {letter: str(getattr(settings, weight)) for letter, (_, _, weight) in _FACTORS.items()}
    cells |= {"t": tres if settings.weight_tres else ""}
    cells |= {letter.upper(): cell for letter, cell in cells.items()} | {"i": "Weights", "S": "1"}
    return layout.fill(*(cells.get(field.letter, "") for field in layout.fields))


def _echo(values: OptionValues) -> list[str]:
    asked = {
        "format": values.get("format"),
        "job_flag": str(int("jobs" in values)),
        "jobs": ",".join(map(format_job_ref, values.get("jobs", ()))),
        "partition": ",".join(values.get("partition", ())),
        "users": ",".join(map(user_name, values.get("user", ()))),
        "verbose": values["verbose"],
    }
    return ["-" * 29, *(f"{name:10} = {value or NULL}" for name, value in asked.items()), "-" * 29, "", ""]
