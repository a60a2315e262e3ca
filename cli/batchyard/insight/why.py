"""`batchyard why`: a job, array or step in a few plain lines."""

import gc
import os
import shutil
from collections.abc import Iterator

import click

from batchyard.cli.common.console import write_lines
from batchyard.client.insight.job_arguments import resolve_job
from batchyard.client.insight.report import Report, format_report, report_rows
from batchyard.client.insight.why import explain
from batchyard.client.rpc_client import HistoryClient
from batchyard.client.views.escaping import printable


@click.command("why", short_help="Say why a job waits and what would start it, or why it ended.")
@click.argument("job", metavar="[JOB[.STEP]]", required=False)
def command(job: str | None) -> None:
    """Say why a job or step waits and what would start it, or why it ended.

    JOB is an id, such as 7 or 7_3, or a job's name. Without it, your last job is explained. For an array, the failed
    tasks are grouped by cause.
    """
    rpc = HistoryClient()
    ref = resolve_job(rpc, job, os.getuid())
    is_terminal = os.isatty(1)
    if is_terminal:
        os.environ.setdefault("SLURM_TIME_FORMAT", "relative")  # so that most lines fit in 80 columns
    gc.disable()  # For a large array, collections among its records would take most of the time.
    try:
        report = explain(rpc, ref)
    finally:
        gc.enable()  # This process may go on to another command.
    write_lines(_styled_lines(report) if is_terminal else format_report(report))


def _styled_lines(report: Report) -> Iterator[str]:
    yield click.style(printable(report.headline), bold=True)
    for row in report_rows(report, shutil.get_terminal_size().columns):
        yield (click.style(row.margin, dim=True) + row.text).rstrip()
