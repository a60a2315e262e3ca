"""batchyard wait: waits for jobs, and shows how far they are."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator

import click

from batchyard.cli.common.console import write_lines
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import parse_job_ids
from batchyard.client.watch import JobKey, JobWatch, format_job_key, has_ended
from batchyard.sched.model.job import Job, JobRef, JobState

_BRIEF = 2  # seconds of the controller's absence that pass in silence


def named_jobs(text: str) -> tuple[JobRef, ...]:
    try:
        refs = parse_job_ids(text)
    except ValueError as error:
        raise Failure(str(error)) from None
    if not refs:
        raise Failure("no job is named")
    return refs


def ending(key: JobKey, job: Job) -> str:
    signal, code = job.exit.signal if job.state is JobState.FAILED else 0, job.exit.code
    detail = job.failure or (f"signal {signal}" if signal else f"exit code {code}" if code else "")
    return printable(f"{format_job_key(key)} ({job.spec.name}) {job.state}" + f": {detail}" * bool(detail))


def tell_of_absence(watch: JobWatch, loop: EventLoop, seconds: int = 0) -> None:
    """Or a cluster that was stopped would look like a job that takes long. It asks the controller nothing."""
    seconds = 0 if watch.connected else seconds + 1
    if seconds == _BRIEF:
        print("batchyard: the controller is away; waiting for it", file=sys.stderr)  # which goes above a bar
    loop.after(1, lambda: tell_of_absence(watch, loop, seconds))


def _summary(states: Counter[str]) -> str:
    return ", ".join(f"{count} {state.lower()}" for state, count in sorted(states.items()) if count)


@click.command("wait", short_help="Wait for jobs, and fail unless all of them complete.")
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
def command(jobs: tuple[str, ...]) -> int:
    """Wait until jobs, arrays or tasks have finished, and fail unless all of them have completed.

    Interrupting it leaves the jobs as they are.
    """
    refs, loop, changed = named_jobs(" ".join(jobs)), EventLoop(), list[JobKey]()
    if any(ref.step is not None for ref in refs):
        raise Failure("wait takes jobs, and not steps")
    watch = JobWatch(RpcClient(), loop, refs, changed.extend)
    changed += watch.jobs
    tell_of_absence(watch, loop)
    with _bar(watch) if os.isatty(1) else contextlib.nullcontext(_list) as show:
        while changed:
            show({key: job for key in changed if has_ended(job := watch.jobs[key])})
            changed.clear()
            loop.run(until=lambda: changed or not watch.unfinished)
    write_lines([_summary(watch.states)])
    return int(watch.states[JobState.COMPLETED] < len(watch.jobs))


def _list(ended: dict[JobKey, Job]) -> None:
    write_lines(ending(key, job) for key, job in ended.items())


@contextlib.contextmanager
def _bar(watch: JobWatch) -> Iterator[Callable[[dict[JobKey, Job]], None]]:
    """Above it are the jobs that did not complete."""
    from rich import progress
    from rich.table import Column

    from batchyard.cli.batchyard.insight.drawing import Terminal

    counts = progress.TextColumn("{task.description}", table_column=Column(no_wrap=True))
    columns = progress.BarColumn(24), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), counts
    with progress.Progress(*columns, console=Terminal(), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=len(watch.jobs))

        def show(ended: dict[JobKey, Job]) -> None:
            bar.update(task, completed=len(watch.jobs) - len(watch.unfinished), description=_summary(watch.states))
            if lines := [ending(key, job) for key, job in ended.items() if job.state is not JobState.COMPLETED]:
                bar.console.out("\n".join(lines), style="red", highlight=False)

        yield show
