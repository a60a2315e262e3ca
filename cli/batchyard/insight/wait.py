"""`batchyard wait`: waits for jobs, and shows how far they are."""

import contextlib
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import click

from batchyard.cli.common.console import write_lines
from batchyard.client.errors import Failure
from batchyard.client.insight.job_arguments import resolve_jobs
from batchyard.client.rpc_client import HistoryClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.views.escaping import printable
from batchyard.client.watch import JobKey, JobWatch, format_job_key, has_ended
from batchyard.sched.model.explanation_text import format_tasks
from batchyard.sched.model.job import Job, JobState

_SILENT_OUTAGE = 2  # seconds for which the controller may be away before the user is told

EndedJobs = dict[JobKey, Job]


def describe_end(key: JobKey, job: Job) -> str:
    """For example, `7_3 (train) FAILED: exit code 1`."""
    text = f"{format_job_key(key)} ({job.spec.name}) {job.state}"
    if job.failure:
        text += f": {job.failure}"
    elif job.exit.signal and job.state is JobState.FAILED:
        text += f": signal {job.exit.signal}"
    elif job.exit.code:
        text += f": exit code {job.exit.code}"
    return printable(text)


def describe_never_starting(watch: JobWatch) -> Iterator[str]:
    """A line for each job or array, and reason."""
    tasks_by_cause = defaultdict(list)
    for (job_id, task), job in watch.never_starting.items():
        tasks_by_cause[job_id, job.spec.name, job.reason].append(task)
    for (job_id, name, reason), tasks in sorted(tasks_by_cause.items()):
        task_ids = [task for task in tasks if task is not None]
        label = format_tasks(job_id, task_ids) if task_ids else job_id
        yield printable(f"{label} ({name}) can never start: {reason}; `batchyard why {job_id}` says more")


def report_outages(watch: JobWatch, loop: EventLoop, seconds_away: int = 0) -> None:
    """Says so when the controller is away, since a stopped cluster would otherwise look like a job that takes long.

    It looks at the connection once a second, and makes no RPC.
    """
    seconds_away = 0 if watch.connected else seconds_away + 1
    if seconds_away == _SILENT_OUTAGE:
        # rich redirects sys.stderr, so that print() puts the line above a progress bar.
        print("batchyard: the controller is away; waiting for it", file=sys.stderr)
    loop.after(1, lambda: report_outages(watch, loop, seconds_away))


def _format_state_counts(states: Counter[str]) -> str:
    return ", ".join(f"{count} {state.lower()}" for state, count in sorted(states.items()) if count)


@click.command("wait", short_help="Wait for jobs, and fail unless all of them complete.")
@click.argument("jobs", metavar="[JOB...]", nargs=-1)
def command(jobs: tuple[str, ...]) -> int:
    """Wait until jobs, arrays or tasks have finished, and fail unless all of them have completed.

    JOB is an id or a job's name. Without one, it waits for your last job. It does not wait for a job that can never
    start. Interrupting it leaves the jobs as they are.
    """
    rpc = HistoryClient()
    refs = resolve_jobs(rpc, jobs, os.getuid())
    if any(ref.step is not None for ref in refs):
        raise Failure("wait takes jobs, and not steps")
    loop = EventLoop()
    changed: list[JobKey] = []
    watch = JobWatch(rpc, loop, refs, changed.extend)
    changed += watch.jobs
    report_outages(watch, loop)
    display = _progress_bar(watch) if os.isatty(1) else contextlib.nullcontext(_print_ended_jobs)
    with display as show:
        while changed:
            show({key: watch.jobs[key] for key in changed if has_ended(watch.jobs[key])})
            changed.clear()
            loop.run(until=lambda: changed or watch.is_over)
    write_lines(describe_never_starting(watch))
    write_lines([_format_state_counts(watch.states)])
    return 1 if watch.states[JobState.COMPLETED] < len(watch.jobs) else 0


def _print_ended_jobs(ended: EndedJobs) -> None:
    write_lines(describe_end(key, job) for key, job in ended.items())


@contextlib.contextmanager
def _progress_bar(watch: JobWatch) -> Iterator[Callable[[EndedJobs], None]]:
    """Gives a function that moves the bar on, and lists above it the jobs that ended without completing."""
    from rich import progress
    from rich.table import Column

    from batchyard.cli.batchyard.insight.drawing import Terminal

    columns = (
        progress.BarColumn(24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", table_column=Column(no_wrap=True)),
    )
    with progress.Progress(*columns, console=Terminal(), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=len(watch.jobs))

        def show(ended: EndedJobs) -> None:
            finished = len(watch.jobs) - len(watch.unfinished)
            bar.update(task, completed=finished, description=_format_state_counts(watch.states))
            lines = [describe_end(key, job) for key, job in ended.items() if job.state is not JobState.COMPLETED]
            if lines:
                bar.console.out("\n".join(lines), style="red", highlight=False)

        yield show
