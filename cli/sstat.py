"""sstat: what running steps have used so far."""

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import REPORT_OPTIONS, ReportLayout, helpformat_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, help_options
from batchyard.client.values import format_job_ref, parse_job_refs
from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.fields.accounting import MEASURED_FIELDS, SSTAT_FIELDS
from batchyard.client.views.job_selection import JobSelection
from batchyard.client.views.job_view import JobView, StepView
from batchyard.sched.model.calls import StatSteps
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.step import BATCH_STEP, INTERACTIVE_STEP

# Slurm's default format has a few other fields in the middle of the measured ones.
_MEASURED = [field.name for field in MEASURED_FIELDS]
_FIRST_DISK_FIELD = _MEASURED.index("MaxDiskRead")
_DEFAULT_FORMAT = (
    "JobID",
    *_MEASURED[:_FIRST_DISK_FIELD],
    *("NTasks", "AveCPUFreq", "ReqCPUFreqMin", "ReqCPUFreqMax", "ReqCPUFreqGov", "ConsumedEnergy"),
    *_MEASURED[_FIRST_DISK_FIELD:],
)

COMMAND = Command(
    "sstat",
    "Usage: sstat [OPTIONS] -j JOB[.STEP][,...]",
    (
        Option("allsteps", "a", help="show all of a job's steps, and not only the first"),
        Option("jobs", "j", "IDS", "the jobs or steps", parse_job_refs, accumulates=True),
        Option("pidformat", "i", refused="the nodes do not report process ids"),
        *REPORT_OPTIONS,
        query.VERBOSE,
        *help_options("h"),
    ),
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    if "helpformat" in values:
        write_lines(helpformat_lines(SSTAT_FIELDS))
        return 0
    refs = values.get("jobs", ()) + COMMAND.by_name["jobs"].read(",".join(operands))
    if not refs:
        raise Failure("You didn't give me any jobs to stat.")
    layout = ReportLayout(values.get("format") or _DEFAULT_FORMAT, SSTAT_FIELDS, values)
    context = CommandContext(values)
    rows = [row for ref in refs for row in _measure_steps(ref, context, console)]
    write_lines(layout.lines(rows))
    return 0


def _measure_steps(ref: JobRef, context: CommandContext, console: Console) -> list[AccountingRow]:
    """A row for each running step that the id names. Without -a, a bare job id names its first numbered step."""
    console.info(f"measuring {format_job_ref(ref)}", 1)
    try:
        found = context.rpc.list_jobs(StatSteps(JobRef(ref.id, ref.tasks)))
    except Refused as refused:
        if refused.message != BAD_JOB:
            raise
        console.error(f"couldn't get steps for job {ref.id}")
        return []
    rows = []
    for job, steps in JobSelection([ref]).with_steps(found):
        view = JobView.of(job, context)
        if ref.step is None and "allsteps" not in context.values:
            steps = [step for step in steps if step.id not in (BATCH_STEP, INTERACTIVE_STEP)][:1]
        rows += [AccountingRow(view, StepView(step, view), [step]) for step in steps]
    if not rows:
        console.error(f"No steps running for job {format_job_ref(ref)}")
    return rows
