"""squeue: the jobs and steps that the controller holds."""

import time
from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import ColumnLayout, parse_sort_order
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, parse_job_refs, parse_list, parse_nodes, parse_text, parse_users
from batchyard.client.views.context import user_name
from batchyard.client.views.field import Field, SortField, sort_rows
from batchyard.client.views.fields.job import JOB_FIELDS, PER_TASK_FIELDS, STEP_FIELDS
from batchyard.client.views.job_selection import JobSelection, JobWithSteps, parse_job_states, state_flag
from batchyard.client.views.job_view import JobView, StepView, spell_out
from batchyard.conf.location import short_hostname
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.calls import JobFilter, ListExpectedStarts, ListJobs
from batchyard.sched.model.feed import UNFINISHED_STATES
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, ExpectedStarts, JobsReply, Refused

# The default formats that options choose. If several are given, the first here counts.
_FORMATS_BY_OPTION = {
    "only-job-state": "%.18i %.2t",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_JOB_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_STEP_FORMAT = "%.15i %.8j %.9P %.8u %.9M %N"
_EXPECTED_START_FIELDS = ("StartTime", "SchedNodes")  # a pending job has these only if the controller is asked to plan


def _parse_ids(text: str) -> tuple[JobRef, ...]:
    try:
        return parse_job_refs(text)
    except ValueError:
        raise Failure(f"Invalid job id: {parse_text(text)}") from None


COMMAND = Command(
    "squeue",
    "Usage: squeue [OPTIONS]",
    (
        Option(
            "account",
            "A",
            "NAMES",
            "only jobs of these accounts",
            parse_list,
            aliases=("accounts",),
            variables=("SQUEUE_ACCOUNT",),
        ),
        Option("all", "a", help="include hidden partitions", variables=("SQUEUE_ALL",)),
        Option("array", "r", help="give each pending array task a line", variables=("SQUEUE_ARRAY",)),
        Option("expand-patterns", help="fill in %j and the like in file names"),
        Option("Format", "O", "FIELDS", "the fields, each NAME[:[.][WIDTH][SUFFIX]]", variables=("SQUEUE_FORMAT2",)),
        Option("format", "o", "FORMAT", "the fields, each %[.][WIDTH]LETTER", variables=("SQUEUE_FORMAT",)),
        Option("jobs", "j", "IDS", "only these jobs", _parse_ids, implicit_value="", accumulates=True),
        Option(
            "licenses",
            "L",
            "NAMES",
            "only jobs that ask for these licences",
            parse_list,
            variables=("SQUEUE_LICENSES",),
        ),
        Option("me", help="only your jobs"),
        Option("name", "n", "NAMES", "only jobs with these names", parse_list, variables=("SQUEUE_NAMES",)),
        Option("nodelist", "w", "NODES", "only jobs on these nodes", parse_nodes, aliases=("nodes",)),
        Option("notme", help="only the jobs of others"),
        Option("only-job-state", help="show ids and states alone"),
        Option(
            "partition",
            "p",
            "NAMES",
            "only these partitions",
            parse_list,
            aliases=("partitions",),
            variables=("SQUEUE_PARTITION",),
        ),
        Option("priority", "P", help="list a pending job once for each partition", variables=("SQUEUE_PRIORITY",)),
        Option("qos", "q", "NAMES", "only jobs of these qualities of service", parse_list, variables=("SQUEUE_QOS",)),
        Option("reservation", "R", "NAMES", "only jobs of these reservations", parse_list),
        Option("running-over", "", "TIME", "only jobs that have run for longer", parse_seconds),
        Option("running-under", "", "TIME", "only jobs that have run for less", parse_seconds),
        Option("sibling", refused=query.NO_FEDERATION, variables=("SQUEUE_SIBLING",)),
        Option(
            "sort", "S", "FIELDS", "sort by these letters of --format; -LETTER descends", variables=("SQUEUE_SORT",)
        ),
        Option("start", help="show when and where pending jobs are expected to start"),
        Option("states", "t", "STATES", "only these states, or all", parse_job_states, variables=("SQUEUE_STATES",)),
        Option("steps", "s", "IDS", "list steps: all, or these", _parse_ids, implicit_value="", accumulates=True),
        Option(
            "user",
            "u",
            "USERS",
            "only jobs of these users",
            parse_users,
            aliases=("users",),
            variables=("SQUEUE_USERS",),
        ),
        *query.LISTING_OPTIONS,
        *query.query_options("SQUEUE"),
        *help_options(),
    ),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    # The ids are an optional value, so in `-j 7` they arrive as an operand.
    id_option = "jobs" if "jobs" in values else "steps"
    if operands and id_option in values:
        values[id_option] += COMMAND.by_name[id_option].read(operands.pop(0))
    query.refuse_operands(operands)
    selection = JobSelection(_given_ids(values))
    is_verbose = values.get("verbose") and "json" not in values
    if is_verbose:
        write_lines(_option_lines(values))

    def listing() -> list[str]:
        with query.reported_as("slurm_load_jobs error", console):
            context = CommandContext(values)
            found = _load_jobs(context, selection)
            if is_verbose:
                records = found.steps if "steps" in values else found.jobs
                write_lines([time.ctime(context.now), f"last_update_time={int(context.now)} records={len(records)}"])
            if "steps" in values:
                return _list_steps(context, selection.with_steps(found), argv)
            return _list_jobs(context, selection.jobs(found.jobs), argv)

    return query.print_repeatedly(values, listing)


def _option_lines(values: OptionValues) -> list[str]:
    def flag(name: str) -> str:
        return "true" if values.get(name) else "false"

    def listed(name: str) -> str:
        return ",".join(values.get(name, ()))

    return query.option_lines(
        {
            "all": flag("all"),
            "array": flag("array"),
            "format": values.get("format") or values.get("Format"),
            "iterate": values.get("iterate", 0),
            "job_flag": int("jobs" in values),
            "jobs": ",".join(map(format_job_ref, values.get("jobs", ()))),
            "licenses": listed("licenses"),
            "local": flag("local"),
            "names": listed("name"),
            "nodes": hostlist.compress(values.get("nodelist", ())),
            "only_job_state": flag("only-job-state"),
            "partitions": listed("partition"),
            "priority": flag("priority"),
            "reservation": listed("reservation"),
            "sort": values.get("sort"),
            "start_flag": int("start" in values),
            "states": listed("states"),
            "step_flag": int("steps" in values),
            "steps": ",".join(map(format_job_ref, values.get("steps", ()))),
            "users": ",".join(map(user_name, values.get("user", ()))),
            "verbose": values["verbose"],
        }
    )


def _given_ids(values: OptionValues) -> tuple[JobRef, ...]:
    return (*values.get("jobs", ()), *values.get("steps", ()))


def _load_jobs(context: CommandContext, selection: JobSelection) -> JobsReply:
    """The jobs that pass all the filters."""
    values = context.values
    default_states = ("PENDING",) if "start" in values else UNFINISHED_STATES
    job_filter = JobFilter(
        jobs=selection.whole_jobs,
        uids=(context.viewer.uid,) if "me" in values else values.get("user", ()),
        lower_case_names=() if "steps" in values else _lower_case(values, "name"),
        partitions=values.get("partition", ()),
        accounts=_lower_case(values, "account"),
        states=values.get("states") or default_states,
        nodes=_resolve_node_names(context),
        licenses=values.get("licenses", ()),
        reservations=values.get("reservation", ()),
    )
    found = context.rpc.list_jobs(ListJobs(job_filter, steps="steps" in values))
    ids = _given_ids(values)
    # As in Slurm, an unknown id is an error only if it is the only one, and only in the full listing of jobs.
    must_exist = len(ids) == 1 and "only-job-state" not in values and "steps" not in values
    if must_exist and not found.jobs and not _job_exists(context, ids[0]):
        raise Refused(BAD_JOB)
    jobs = [job for job in found.jobs if _passes_local_filters(job, context)]
    if not ids and not job_filter.partitions:  # Naming a job or a partition shows it even if it is hidden.
        jobs = [job for job in jobs if context.is_visible(job)]
    return JobsReply(jobs, found.steps)


def _lower_case(values: OptionValues, option: str) -> tuple[str, ...]:
    """The names that an option lists, where those match in any case."""
    return tuple(name.lower() for name in values.get(option, ()))


def _job_exists(context: CommandContext, ref: JobRef) -> bool:
    """For an array task, it is enough that the array exists."""
    return bool(context.rpc.list_jobs(ListJobs(JobFilter(jobs=(JobRef(ref.id, run=ref.run),)))).jobs)


def _resolve_node_names(context: CommandContext) -> tuple[str, ...]:
    """The nodes of --nodelist. A word that is no node's name stands for all the nodes on the host of that name."""
    names = []
    for word in context.values.get("nodelist", ()):
        confs = [node.conf for node in context.node_listing.nodes]
        matches = [conf.name for conf in confs if conf.name == word]
        if not matches:
            hosts = (word, short_hostname()) if word == "localhost" else (word,)
            matches = [conf.name for conf in confs if conf.hostname in hosts]
        if not matches:
            raise Failure(f"Invalid node name {word}")
        names += matches
    return tuple(names)


def _passes_local_filters(job: Job, context: CommandContext) -> bool:
    """Applies the filters that the controller does not."""
    values = context.values
    if "notme" in values and job.owner.uid == context.viewer.uid:
        return False
    if values.get("qos") and job.spec.qos.lower() not in _lower_case(values, "qos"):
        return False
    if values.get("states") and (flag := state_flag(job)) and flag not in values["states"]:
        return False  # the controller has matched the state that the flag hides
    if "running-over" in values or "running-under" in values:
        minimum: float = values.get("running-over", -1)
        maximum: float = values.get("running-under", inf)
        return job.state is JobState.RUNNING and minimum < job.elapsed(context.now) < maximum
    return True


def _list_steps(context: CommandContext, jobs: list[JobWithSteps], argv: list[str]) -> list[str]:
    values = context.values
    views = [StepView(step, JobView.of(job, context)) for job, steps in jobs for step in steps]
    if names := _lower_case(values, "name"):
        views = [view for view in views if view.name.lower() in names or view.parent.job.spec.name.lower() in names]
    if nodes := set(_resolve_node_names(context)):
        views = [view for view in views if not nodes.isdisjoint(view.step.nodes)]
    if "json" in values:
        from batchyard.client.views.data_parser.jobs import dump_steps

        return context.json_lines(["squeue", *argv], dump_steps(views, context))
    layout = query.chosen_layout(values, STEP_FIELDS, _STEP_FORMAT)
    order = parse_sort_order(f"{values.get('sort', 'P')},i", STEP_FIELDS)
    return query.header_lines(context, layout) + layout.lines(sort_rows(views, order))


def _list_jobs(context: CommandContext, jobs: list[Job], argv: list[str]) -> list[str]:
    values = context.values
    if "only-job-state" in values:
        jobs = list(map(_with_plain_task_list, jobs))
    views = [JobView.of(job, context) for job in jobs]
    if "json" in values:
        from batchyard.client.views.data_parser.jobs import dump_job_states, dump_jobs

        if "start" in values:
            _fetch_expected_starts(context, jobs)
        body = dump_job_states(views) if "only-job-state" in values else dump_jobs(views, context)
        return context.json_lines(["squeue", *argv], body)
    default_format = next((text for option, text in _FORMATS_BY_OPTION.items() if option in values), _JOB_FORMAT)
    layout = query.chosen_layout(values, JOB_FIELDS, default_format)
    if "start" in values or any(field.name in _EXPECTED_START_FIELDS for field in layout.fields):
        _fetch_expected_starts(context, jobs)
    return [*query.header_lines(context, layout), *_job_lines(layout, _split_and_sort(views, context))]


def _with_plain_task_list(job: Job) -> Job:
    """--only-job-state lists an array's pending tasks with neither a step nor the throttle."""
    if not job.pending_tasks:
        return job
    return replace(job, pending_tasks=spell_out(job.pending_tasks), spec=replace(job.spec, array_throttle=0))


def _fetch_expected_starts(context: CommandContext, jobs: list[Job]) -> None:
    if any(job.state is JobState.PENDING and job.eligible_time for job in jobs):
        reply = context.rpc.call(ListExpectedStarts(), ExpectedStarts)
        context.expected_starts = {expected.job: expected for expected in reply.starts}


def _sort_order(context: CommandContext) -> list[SortField[JobView]]:
    values = context.values
    default = "S" if "start" in values else "P,t,-p"
    order = parse_sort_order(values.get("sort", default), JOB_FIELDS)
    if not values.get("priority"):
        return order

    # With --priority, sorting by priority follows the scheduler, which looks at the partition's tier first.
    def tier_and_priority(view: JobView) -> tuple[int, int]:
        partition = context.partitions.get(view.partition)
        tier = partition.priority_tier if partition else 0
        return tier, view.job.priority

    by_tier = Field("TierAndPriority", "", tier_and_priority)
    return [SortField(by_tier, key.descending) if key.field.name.startswith("Priority") else key for key in order]


def _split_by_partition(view: JobView, wanted: tuple[str, ...]) -> list[JobView]:
    return [replace(view, partition=name) for name in view.partition.split(",") if not wanted or name in wanted]


def _split_and_sort(views: list[JobView], context: CommandContext) -> list[JobView]:
    """One view for each line, in order.

    Records are sorted before --array splits them into tasks, of which there may be millions. The tasks need a sort of
    their own only if the order depends on a field in which they differ.
    """
    values = context.values
    order = _sort_order(context)
    if values.get("priority"):
        views = [line for view in views for line in _split_by_partition(view, values.get("partition", ()))]
    views = sort_rows(sorted(views, key=lambda view: view.id_order), order)
    if not values.get("array"):
        return views
    views = [task for view in views for task in view.split_by_task()]
    if any(key.field.name in PER_TASK_FIELDS for key in order):
        return sort_rows(views, order)
    return views


def _job_lines(layout: ColumnLayout[JobView], views: list[JobView]) -> Iterator[str]:
    """Formats the lines. For successive tasks of one pending array, only the cells that differ are made again."""
    per_task_fields = [(index, field) for index, field in enumerate(layout.fields) if field.name in PER_TASK_FIELDS]
    last_job = None
    last_partition = ""
    cells: list[str] = []
    for view in views:
        if view.job is last_job and view.partition == last_partition:
            for index, field in per_task_fields:
                cells[index] = field.text(view)
        else:
            last_job = view.job
            last_partition = view.partition
            cells = layout.cells(view)
        yield layout.fill(*cells)
