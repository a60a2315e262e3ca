"""sprio: the factors of each pending job's priority."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import ColumnLayout, parse_letter_format, parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, parse_job_refs, parse_list, parse_users
from batchyard.client.views.context import user_name
from batchyard.client.views.field import NULL, Field, FieldTable, sort_rows
from batchyard.client.views.job_selection import JobSelection
from batchyard.conf.records import Settings
from batchyard.sched.model.calls import JobFilter, ListJobs
from batchyard.sched.model.fairshare import (
    MAX_JOBS_PER_FACTOR_QUERY,
    MAX_PRIORITY,
    ListPriorityFactors,
    PriorityFactorList,
    PriorityFactors,
)
from batchyard.sched.model.job import Job
from batchyard.sched.model.sluid import original_sluid
from batchyard.sched.model.tres import Tres

COMMAND = Command(
    "sprio",
    "Usage: sprio [OPTIONS]",
    (
        Option("format", "o", "FORMAT", "the columns, each %[.][WIDTH]LETTER", variables=("SPRIO_FORMAT",)),
        Option("helpformat", help="list the letters of --format"),
        Option("jobs", "j", "IDS", "only these jobs", parse_job_refs, accumulates=True),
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


class _FactorColumn(NamedTuple):
    letter: str  # of the factor as it is; the capital stands for the factor times its weight
    heading: str
    factor: str  # the field of PriorityFactors
    weight: str  # the field of Settings


_FACTORS = (
    _FactorColumn("a", "AGE", "age", "weight_age"),
    _FactorColumn("b", "ASSOC", "association", "weight_association"),
    _FactorColumn("f", "FAIRSHARE", "fairshare", "weight_fairshare"),
    _FactorColumn("j", "JOBSIZE", "size", "weight_size"),
    _FactorColumn("p", "PARTITION", "partition_factor", "weight_partition"),
    _FactorColumn("q", "QOS", "qos", "weight_qos"),
)


class SprioRow(NamedTuple):
    """A job in one of its partitions."""

    job: Job
    factors: PriorityFactors
    settings: Settings


def _factor_fields(column: _FactorColumn) -> tuple[Field[SprioRow], Field[SprioRow]]:
    """Return the fields of a factor before and after its weight."""

    def normalized(row: SprioRow) -> float:
        return float(getattr(row.factors, column.factor))

    def weighted(row: SprioRow) -> float:
        return normalized(row) * float(getattr(row.settings, column.weight))

    return (
        Field(f"Norm{column.heading}", column.heading, normalized, column.letter, show="{:.7f}".format),
        Field(f"Weighted{column.heading}", column.heading, weighted, column.letter.upper(), show="{:.0f}".format),
    )


def _normalized_tres(row: SprioRow) -> Tres:
    return {name: factor for name, factor in row.factors.tres.items() if factor}


def _weighted_tres(row: SprioRow) -> Tres:
    weights = dict(row.settings.weight_tres)
    return {name: factor * weights.get(name, 0) for name, factor in _normalized_tres(row).items()}


def _tres_field(name: str, letter: str, get: Callable[[SprioRow], Tres], digits: int) -> Field[SprioRow]:
    """It shows each TRES, and sorts by their sum."""

    def text(row: SprioRow) -> str:
        return ",".join(f"{tres}={value:.{digits}f}" for tres, value in get(row).items())

    return Field(name, "TRES", text, letter, unset="", order=lambda row: sum(get(row).values()))


FIELDS: FieldTable[SprioRow] = FieldTable(
    Field("Account", "ACCOUNT", lambda row: row.job.spec.account, "o"),
    Field("Cluster", "CLUSTER", lambda row: row.settings.cluster_name, "c"),
    Field("JobID", "JOBID", lambda row: row.job.id, "i"),
    Field("Nice", "NICE", lambda row: row.job.spec.nice, "N"),
    Field("Partition", "PARTITION", lambda row: row.factors.partition, "r"),
    Field("Priority", "PRIORITY", lambda row: row.factors.priority, "Y"),
    Field("NormPriority", "PRIORITY", lambda row: row.factors.priority / MAX_PRIORITY, "y", show="{:.14f}".format),
    Field("QOSName", "QOSNAME", lambda row: row.job.spec.qos, "n"),
    Field("Site", "SITE", lambda row: row.job.spec.site_factor, "S"),
    Field("SLUID", "SLUID", lambda row: original_sluid(row.job), "s"),
    Field("User", "USER", lambda row: row.job.owner.name or row.job.owner.uid, "u"),
    *(field for column in _FACTORS for field in _factor_fields(column)),
    _tres_field("NormTRES", "t", _normalized_tres, digits=2),
    _tres_field("WeightedTRES", "T", _weighted_tres, digits=0),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    query.refuse_operands(operands)
    if "helpformat" in values:
        write_lines(f"%{field.letter}  {field.name}" for field in FIELDS)
        return 0
    context = CommandContext(values)
    settings = context.configuration.settings
    if settings.priority_type != "priority/multifactor":
        raise Failure(f"You are not running a supported priority plugin ({settings.priority_type})")
    layout = parse_letter_format(values.get("format") or _default_format(values, settings), FIELDS)
    order = parse_sort_order(f"{values.get('sort', '')},i", FIELDS)  # the job id breaks ties
    preamble = _verbose_lines(values) if values.get("verbose") else []
    heading = [] if values.get("noheader") else [layout.heading()]
    if values.get("weights"):
        write_lines([*preamble, *heading, _weights_line(layout, context)])
        return 0
    rows = _fetch_rows(context)
    is_filtered = "jobs" in values or "user" in values
    if is_filtered and not rows and not _list_jobs(context, JobFilter()):  # Slurm says this only if no job waits at all
        write_lines([*preamble, "Unable to find jobs matching user/id(s) specified"])
        return 0
    if "partition" in values:
        rows = [row for row in rows if row.factors.partition in values["partition"]]
    write_lines([*preamble, *heading, *layout.lines(sort_rows(rows, order))])
    return 0


def _default_format(values: OptionValues, settings: Settings) -> str:
    """Show the factors that have a weight; with --long, all."""
    long = values.get("long")
    norm = values.get("norm")
    columns = ["%.15i %9r"]
    if long or "user" in values:
        columns.append("%.8u")
    if long:
        columns.append("%.8o")
    columns.append("%10y" if norm else "%.10Y %.10S")
    for factor in _FACTORS:
        if long and factor.letter == "q":
            columns.append("%.10n")
        if long or getattr(settings, factor.weight):
            columns.append(f"%10{factor.letter}" if norm else f"%.10{factor.letter.upper()}")
    if long and not norm:
        columns.append("%.11N")
    if long or settings.weight_tres:
        columns.append("%20t" if norm else "%.20T")
    return " ".join(columns)


def _list_jobs(context: CommandContext, wanted: JobFilter) -> list[Job]:
    """Those of the jobs whose priority is still worked out."""
    flags = context.configuration.settings.priority_flags
    states = ("PENDING", "RUNNING", "SUSPENDED") if "calculate_running" in flags else ("PENDING",)
    return context.rpc.list_jobs(ListJobs(replace(wanted, states=states))).jobs


def _fetch_rows(context: CommandContext) -> list[SprioRow]:
    """List the jobs, and then ask for their factors in batches."""
    values = context.values
    settings = context.configuration.settings
    wanted = JobFilter(jobs=JobSelection(values.get("jobs", ())).whole_jobs, uids=values.get("user", ()))
    jobs = {job.id: job for job in _list_jobs(context, wanted)}
    job_ids = tuple(jobs)
    rows = []
    for start in range(0, len(job_ids), MAX_JOBS_PER_FACTOR_QUERY):
        batch = ListPriorityFactors(job_ids[start : start + MAX_JOBS_PER_FACTOR_QUERY])
        for factors in context.rpc.call(batch, PriorityFactorList).factors:
            rows.append(SprioRow(jobs[factors.job], factors, settings))
    return rows


def _weights_line(layout: ColumnLayout[SprioRow], context: CommandContext) -> str:
    """Put each weight in the column of its factor."""
    settings = context.configuration.settings
    weights = {factor.letter: str(getattr(settings, factor.weight)) for factor in _FACTORS}
    if settings.weight_tres:
        weights["t"] = dict(context.configuration.shown).get("PriorityWeightTRES", NULL)
    cells = {"i": "Weights", "S": "1"}
    for letter, weight in weights.items():
        cells[letter] = weight
        cells[letter.upper()] = weight
    return layout.fill(*(cells.get(field.letter, "") for field in layout.fields))


def _verbose_lines(values: OptionValues) -> list[str]:
    """Repeat the options, as Slurm's sprio does under --verbose."""
    options = {
        "format": values.get("format"),
        "job_flag": "1" if "jobs" in values else "0",
        "jobs": ",".join(map(format_job_ref, values.get("jobs", ()))),
        "partition": ",".join(values.get("partition", ())),
        "users": ",".join(map(user_name, values.get("user", ()))),
        "verbose": values["verbose"],
    }
    return query.option_lines(options)
