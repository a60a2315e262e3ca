"""sstat: what running steps have used so far."""

from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import REPORT_OPTIONS, ReportLayout, helpformat_lines, report_help_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, help_options
from batchyard.client.values import format_job_ref
from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.fields.accounting import MEASURED_FIELDS, SSTAT_FIELDS
from batchyard.client.views.job_selection import JobSelection, exact_ref
from batchyard.client.views.job_view import JobView, StepView
from batchyard.sched.model.calls import JobFilter, ListJobs, StatSteps
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.replies import BAD_JOB, Refused

# Slurm's default format has a few other fields in the middle of the measured ones.
_MEASURED = [field.name for field in MEASURED_FIELDS]
_FIRST_DISK_FIELD = _MEASURED.index("MaxDiskRead")
_DEFAULT_FORMAT = (
    "JobID",
    "AllocTRES",
    *_MEASURED[:_FIRST_DISK_FIELD],
    *("NTasks", "AveCPUFreq", "ReqCPUFreqMin", "ReqCPUFreqMax", "ReqCPUFreqGov", "ConsumedEnergy"),
    *_MEASURED[_FIRST_DISK_FIELD:],
)
_PID_FORMAT = ("JobID", "Nodelist", "Pids")

COMMAND = Command(
    "sstat",
    "sstat [<OPTION>] -j <job(.stepid)>",
    (
        Option("allsteps", "a", help="show all of a job's steps, and not only the first"),
        Option("jobs", "j", "IDS", "the jobs or steps", query.parse_accounted_ids, accumulates=True),
        Option("pidformat", "i", help="list the processes of each step, with a line for each node"),
        *REPORT_OPTIONS,
        query.VERBOSE,
        *help_options("h"),
    ),
    help_text=report_help_lines,
    usage_lines=("Usage: sstat [options] -j <job(.stepid)>", "\tUse --help for help"),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    if "helpformat" in values:
        write_lines(helpformat_lines(SSTAT_FIELDS))
        return 0
    refs = values.get("jobs", ()) + COMMAND.by_name["jobs"].read(",".join(operands))
    if not refs:
        raise Failure("You didn't give me any jobs to stat.")
    names = values.get("format", ())
    if "pidformat" in values:
        names = (*_PID_FORMAT, *names)
    layout = ReportLayout(names or _DEFAULT_FORMAT, SSTAT_FIELDS, values)
    context = CommandContext(values)
    views = [view for ref in refs for view in _measure_steps(ref, context, console)]
    if "pidformat" in values:
        views = [on_node for view in views for on_node in _split_by_node(view)]
    write_lines(layout.lines(AccountingRow(view.parent, view, [view.step]) for view in views))
    return 0


def _measure_steps(ref: JobRef, context: CommandContext, console: Console) -> list[StepView]:
    """The running steps that the id names. Without -a, an id that names no step stands for the first numbered one."""
    console.info(f"measuring {format_job_ref(ref)}", 1)
    job_label = format_job_ref(replace(ref, step=None))
    try:
        jobs = _named_jobs(ref, context)
        found = [context.rpc.list_jobs(StatSteps(exact_ref(job))) for job in jobs if job.holds_nodes]
    except Refused as refused:
        if refused.message != BAD_JOB:
            raise
        console.error(f"couldn't get steps for JobId={job_label}")
        return []
    views = []
    for job, steps in [run for reply in found for run in JobSelection([ref]).with_steps(reply)]:
        steps = [step for step in steps if step.start_time]
        if ref.step is None and "allsteps" not in context.values:
            steps = [step for step in steps if step.is_numbered][:1]
        views += [StepView(step, JobView.of(job, context)) for step in steps]
    if not views and found and ref.step is not None:
        console.error(f"StepId={format_job_ref(ref)} not found running.")
    elif not views:
        console.error(f"No steps running for JobId={job_label}")
    return views


def _named_jobs(ref: JobRef, context: CommandContext) -> list[Job]:
    """The id of an array names all its tasks, but as in Slurm, that of a heterogeneous job names only its leader."""
    selection = JobSelection([ref])
    jobs = selection.jobs(context.rpc.list_jobs(ListJobs(JobFilter(jobs=selection.whole_jobs))).jobs)
    if not jobs:
        raise Refused(BAD_JOB)
    return [job for job in jobs if not job.het_id or job.id == ref.record_id]


def _split_by_node(view: StepView) -> Iterator[StepView]:
    step = view.step
    for allocation in step.placement:
        processes = tuple(process for process in step.processes if process.node == allocation.node)
        yield StepView(replace(step, placement=(allocation,), processes=processes), view.parent)
