"""squeue: the jobs and steps that the controller holds."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.layouts import ColumnLayout, parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import nodes, users, words
from batchyard.client.views.field import Field, SortField, sort_rows
from batchyard.client.views.fields.job import JOB_FIELDS, PER_TASK
from batchyard.client.views.fields.step import STEP_FIELDS
from batchyard.client.views.job_selection import JobSelection, parse_job_ids
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.states import job_states
from batchyard.conf.location import short_hostname
from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.calls import JobFilter, ListExpectedStarts, ListJobs
from batchyard.sched.model.feed import UNFINISHED_STATES
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.replies import BAD_JOB, ExpectedStarts, JobsReply, Refused

_FORMATS = {
    "only-job-state": "%.18i %.2t",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_JOB_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_STEP_FORMAT = "%.15i %.8j %.9P %.8u %.9M %N"

COMMAND = Command(
    "squeue",
    "Usage: squeue [OPTIONS]",
    (
        Option(
            "account",
            "A",
            "NAMES",
            "only jobs of these accounts",
            words,
            aliases=("accounts",),
            variables=("SQUEUE_ACCOUNT",),
        ),
        Option("all", "a", help="include hidden partitions", variables=("SQUEUE_ALL",)),
        Option("array", "r", help="give each pending array task a line", variables=("SQUEUE_ARRAY",)),
        Option("expand-patterns", help="fill in %j and the like in file names"),
        Option("Format", "O", "FIELDS", "the fields, each NAME[:[.][WIDTH][SUFFIX]]", variables=("SQUEUE_FORMAT2",)),
        Option("format", "o", "FORMAT", "the fields, each %[.][WIDTH]LETTER", variables=("SQUEUE_FORMAT",)),
        Option("jobs", "j", "IDS", "only these jobs", parse_job_ids, implicit_value="", accumulates=True),
        Option(
            "licenses", "L", "NAMES", "only jobs that ask for these licences", words, variables=("SQUEUE_LICENSES",)
        ),
        Option("me", help="only your jobs"),
        Option("name", "n", "NAMES", "only jobs with these names", words, variables=("SQUEUE_NAMES",)),
        Option("nodelist", "w", "NODES", "only jobs on these nodes", nodes, aliases=("nodes",)),
        Option("notme", help="only the jobs of others"),
        Option("only-job-state", help="show ids and states alone"),
        Option(
            "partition",
            "p",
            "NAMES",
            "only these partitions",
            words,
            aliases=("partitions",),
            variables=("SQUEUE_PARTITION",),
        ),
        Option("priority", "P", help="list a pending job once for each partition", variables=("SQUEUE_PRIORITY",)),
        Option("qos", "q", "NAMES", "only jobs of these qualities of service", words, variables=("SQUEUE_QOS",)),
        Option("reservation", "R", "NAMES", "only jobs of these reservations", words),
        Option("running-over", "", "TIME", "only jobs that have run for longer", parse_seconds),
        Option("running-under", "", "TIME", "only jobs that have run for less", parse_seconds),
        Option("sibling", refused=query.NO_FEDERATION, variables=("SQUEUE_SIBLING",)),
        Option(
            "sort", "S", "FIELDS", "sort by these letters of --format; -LETTER descends", variables=("SQUEUE_SORT",)
        ),
        Option("start", help="show when and where pending jobs are expected to start"),
        Option("states", "t", "STATES", "only these states, or all", job_states, variables=("SQUEUE_STATES",)),
        Option("steps", "s", "IDS", "list steps: all, or these", parse_job_ids, implicit_value="", accumulates=True),
        Option(
            "user", "u", "USERS", "only jobs of these users", users, aliases=("users",), variables=("SQUEUE_USERS",)
        ),
        *query.LISTING_OPTIONS,
        *query.query_options("SQUEUE"),
        *help_options(),
    ),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    # The ids are an optional value, so in `-j 7` they arrive as an operand.
    if operands and (name := next((name for name in ("jobs", "steps") if name in values), None)):
        values[name] += COMMAND.by_name[name].read(operands.pop(0))
    query.refuse_operands(operands)

    def listing() -> list[str]:
        with query.reported_as("slurm_load_jobs error", console):
            context = CommandContext(values)
            found, selection = _load(context)
            console.info(f"the controller sent {len(found.jobs)} jobs and {len(found.steps)} steps", 1)
            return (_list_steps if "steps" in values else _list_jobs)(context, found, selection, argv)

    return query.print_repeatedly(values, listing)


def _load(context: CommandContext) -> tuple[JobsReply, JobSelection]:
    values = context.values
    refs = (*values.get("jobs", ()), *values.get("steps", ()))
    selection = JobSelection(refs)
    wanted = JobFilter(
        jobs=selection.whole_jobs,
        uids=(os.getuid(),) if "me" in values else values.get("user", ()),
        names=values.get("name", ()),
        partitions=values.get("partition", ()),
        accounts=values.get("account", ()),
        states=values.get("states") or (("PENDING",) if "start" in values else UNFINISHED_STATES),
        nodes=_node_names(context),
        licenses=values.get("licenses", ()),
        reservations=values.get("reservation", ()),
    )
    found = context.rpc.jobs(ListJobs(wanted, steps="steps" in values))
    if (
        len(refs) == 1
        and not found.jobs
        and not context.rpc.jobs(ListJobs(JobFilter(jobs=(replace(refs[0], tasks=(), step=None),)))).jobs
    ):
        raise Refused(BAD_JOB)
    by_name = refs or wanted.partitions
    jobs = [job for job in found.jobs if _passes(job, context) and (by_name or context.is_visible(job))]
    return JobsReply(jobs, found.steps), selection


def _node_names(context: CommandContext) -> tuple[str, ...]:
    names: list[str] = []
    for word in context.values.get("nodelist", ()):
        hosts = (word, short_hostname()) if word == "localhost" else (word,)
        known = [node.conf for node in context.node_listing.nodes]
        matches = [node for node in known if node.name == word] or [node for node in known if node.hostname in hosts]
        if not matches:
            raise Failure(f"Invalid node name {word}")
        names += [node.name for node in matches]
    return tuple(names)


def _passes(job: Job, context: CommandContext) -> bool:
    """The filters that the controller does not apply."""
    values = context.values
    if ("notme" in values and job.owner.uid == os.getuid()) or job.spec.qos not in (
        values.get("qos") or [job.spec.qos]
    ):
        return False
    if "running-over" in values or "running-under" in values:
        return job.active and values.get("running-over", -1) < job.elapsed(context.now) < values.get(
            "running-under", 2**63
        )
    return True


def _list_steps(context: CommandContext, found: JobsReply, selection: JobSelection, argv: list[str]) -> list[str]:
    views = [StepView(step, JobView.of(job, context)) for job, steps in selection.with_steps(found) for step in steps]
    if "json" in context.values:
        from batchyard.client.views.data_parser import jobs

        return context.json_lines(["squeue", *argv], jobs.steps(views, context))
    layout = query.chosen_layout(context.values, STEP_FIELDS, _STEP_FORMAT)
    order = parse_sort_order(f"{context.values.get('sort', 'P')},i", STEP_FIELDS)
    return query.header_lines(context, layout) + layout.lines(sort_rows(views, order))


def _list_jobs(context: CommandContext, found: JobsReply, selection: JobSelection, argv: list[str]) -> list[str]:
    values = context.values
    views = [JobView.of(job, context) for job in selection.jobs(found.jobs)]
    if "start" in values:
        _forecast(context, [view.job for view in views])
    if "json" in values:
        from batchyard.client.views.data_parser import jobs

        body = jobs.states(views) if "only-job-state" in values else jobs.jobs(views, context)
        return context.json_lines(["squeue", *argv], body)
    default = next((text for name, text in _FORMATS.items() if name in values), _JOB_FORMAT)
    layout = query.chosen_layout(values, JOB_FIELDS, default)
    return [*query.header_lines(context, layout), *job_lines(layout, arranged(views, context))]


def _forecast(context: CommandContext, jobs: list[Job]) -> None:
    if any(job.state is JobState.PENDING for job in jobs):
        context.expected_starts = {
            each.job: each for each in context.rpc.call(ListExpectedStarts(), ExpectedStarts).forecasts
        }


def _order(context: CommandContext) -> list[SortField[JobView]]:
    values = context.values
    order = parse_sort_order(values.get("sort", "S" if "start" in values else "P,t,-p"), JOB_FIELDS)
    if not values.get("priority"):
        return order

    def rank(view: JobView) -> tuple[int, int]:
        partition = context.partitions.get(view.partition)
        return partition.priority_tier if partition else 0, view.job.priority

    by_tier = Field("Rank", "", rank)
    return [
        SortField(by_tier if field.name.startswith("Priority") else field, descending) for field, descending in order
    ]


def _per_partition(view: JobView, values: OptionValues) -> list[JobView]:
    names = view.partition.split(",")
    return [replace(view, partition=name) for name in names if name in (values.get("partition") or names)]


def arranged(views: list[JobView], context: CommandContext) -> list[JobView]:
    """One for each line, in order."""
    values, order = context.values, _order(context)
    if values.get("priority"):
        views = [each for view in views for each in _per_partition(view, values)]
    views = sort_rows(sorted(views, key=lambda view: view.position), order)
    if not values.get("array"):
        return views
    views = [task for view in views for task in view.tasks()]
    return sort_rows(views, order) if any(field.name in PER_TASK for field, _ in order) else views


def job_lines(layout: ColumnLayout[JobView], views: list[JobView]) -> Iterator[str]:
    """What the tasks of a pending array share is formatted once."""
    varying = [(index, field) for index, field in enumerate(layout.fields) if field.name in PER_TASK]
    job, partition, cells = None, "", [""]
    for view in views:
        if view.job is job and view.partition == partition:
            for index, field in varying:
                cells[index] = field.text(view)
        else:
            job, partition, cells = view.job, view.partition, layout.cells(view)
        yield layout.fill(*cells)
