"""`batchyard logs`: shows and follows a job's output."""

import os
import select
from typing import NamedTuple

import click

from batchyard.cli.batchyard.insight.log_printer import LogPrinter
from batchyard.cli.batchyard.insight.wait import describe_end, describe_never_starting, report_outages
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.insight.job_arguments import resolve_job
from batchyard.client.insight.output_files import is_shared_by_tasks, output_paths
from batchyard.client.rpc_client import HistoryClient, RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref
from batchyard.client.views.escaping import printable
from batchyard.client.watch import JobKey, JobWatch, format_job_key, has_ended, has_failed
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.filenames import appends_output
from batchyard.sched.model.job import Job, JobKind, JobRef, JobState
from batchyard.sched.model.step import BATCH_STEP, step_label

_POLL_INTERVAL = 0.2  # seconds between looks at the files; no kernel tells of what another host writes


@click.command("logs")
@click.argument("job", metavar="[JOB[.STEP]]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Wait for the job to start, and go on until it has finished.")
@click.option("-e", "--stderr", is_flag=True, help="Show its standard error, where that has a file of its own.")
@click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="Begin with each file's last N lines.")
@click.option("--failed", is_flag=True, help="Show only the tasks that have ended without completing.")
@click.pass_obj
def command(console: Console, job: str | None, follow: bool, stderr: bool, lines: int | None, failed: bool) -> int:
    """Show the output of a job, a task or a step. For an array, each line begins with its task.

    JOB is an id or a job's name. Without it, the output of your last job is shown.
    """
    rpc = HistoryClient()
    logs = _JobLogs(console, rpc, resolve_job(rpc, job, os.getuid()), stderr, lines, failed)
    return logs.follow() if follow else logs.show()


class _RunFiles(NamedTuple):
    run: int
    printers: list[LogPrinter]


class _JobLogs:
    """The output files of one job, of the tasks of one array, or of one step of those."""

    def __init__(
        self, console: Console, rpc: RpcClient, ref: JobRef, stderr: bool, last_lines: int | None, only_failed: bool
    ) -> None:
        self._console = console
        self._step_id = ref.step
        self._job_label = format_job_ref(JobRef(ref.id, ref.tasks))
        self._stderr = stderr
        self._last_lines = last_lines
        self._only_failed = only_failed
        self._rpc = rpc
        self._loop = EventLoop()
        self._watch = JobWatch(self._rpc, self._loop, [ref], self._check_jobs)

        self._printers: dict[bytes, LogPrinter] = {}  # by path, since tasks and runs may share a file
        self._latest_runs: dict[JobKey, _RunFiles] = {}  # of the jobs that have started
        self._running: dict[JobKey, None] = {}  # the jobs whose files are polled, as an ordered set
        self._unreadable: set[LogPrinter] = set()  # Each of these has been reported once.

    def show(self) -> int:
        started = {key: job for key, job in self._watch.jobs.items() if job.start_time or job.run}
        started = {key: job for key, job in started.items() if self._is_selected(job)}
        for key, job in started.items():
            self._find_files(key, job, following=False)
            self._copy_output(key, job, job_has_ended=True)
        if not started and self._watch.unfinished and not self._only_failed:
            raise Failure(f"job {self._job_label} has not started yet; --follow waits for it")
        return self._exit_status()

    def follow(self) -> int:
        stdout_poller = select.poll()
        stdout_poller.register(1, select.POLLERR)

        def poll_files() -> None:
            if stdout_poller.poll(0):  # The reader has gone, as `grep -m1` does, and the job may not write for long.
                raise BrokenPipeError
            self._check_jobs(list(self._running))
            self._loop.after(_POLL_INTERVAL, poll_files)

        def is_done() -> bool:
            has_no_files = bool(self._latest_runs) and not self._printers
            return self._watch.is_over or has_no_files

        if self._watch.states[JobState.PENDING] == len(self._watch.jobs):
            label = self._job_label
            self._console.info(f"waiting for job {label} to start; `batchyard why {label}` says what for")
        self._check_jobs(list(self._watch.jobs))
        if not self._only_failed:
            self._last_lines = None  # All of a later file is new.
        poll_files()
        report_outages(self._watch, self._loop)
        self._loop.run(until=is_done)
        never_starting = list(describe_never_starting(self._watch))
        if never_starting and not self._printers:
            raise Failure(*never_starting)
        for line in never_starting:
            self._console.info(line)
        return self._exit_status()

    def _is_selected(self, job: Job) -> bool:
        return not self._only_failed or has_failed(job)

    def _check_jobs(self, keys: list[JobKey]) -> None:
        """Copies the new output of jobs that have changed or are running."""
        for key in dict.fromkeys(keys):
            job = self._watch.jobs[key]
            if not self._is_selected(job):
                continue
            if job.holds_nodes:
                self._running[key] = None
            else:
                self._running.pop(key, None)
            is_known_run = key in self._latest_runs and self._latest_runs[key].run == job.run
            if job.start_time and not is_known_run:
                self._find_files(key, job, following=True)
            self._copy_output(key, job, has_ended(job))
            if has_ended(job) and job.state is not JobState.COMPLETED:
                self._console.info(describe_end(key, job))

    def _find_files(self, key: JobKey, job: Job, following: bool) -> None:
        """Sets up a printer for each file of the job's present run."""
        needs_task_label = len(self._watch.jobs) > 1
        if job.spec.kind is JobKind.BATCH and self._step_id in (None, BATCH_STEP):
            paths = output_paths(job, stderr=self._stderr)
            truncates = following and not (job.spec.append or appends_output(job))
            if paths and is_shared_by_tasks(job, paths[0]):
                needs_task_label = False  # All tasks write to one file, so a line could be any task's.
        else:
            history = self._rpc.list_jobs(ListJobHistory((job.id,)))
            steps = [step for step in history.steps if step.job == job.id and self._step_id in (None, step.id)]
            if not steps:
                return  # The step may yet start.
            paths = list(dict.fromkeys(path for step in steps for path in output_paths(job, step, self._stderr)))
            truncates = False
        for path in paths:
            if path not in self._printers:
                if len(paths) > 1:
                    label = printable(os.path.basename(path))
                else:
                    label = format_job_key(key) if needs_task_label else ""
                self._printers[path] = LogPrinter(path, os.fsencode(label), self._last_lines, self._console)
            self._printers[path].on_run_started(job, truncates)
        self._latest_runs[key] = _RunFiles(job.run, [self._printers[path] for path in paths])

    def _copy_output(self, key: JobKey, job: Job, job_has_ended: bool) -> None:
        if key not in self._latest_runs:
            return
        for printer in self._latest_runs[key].printers:
            if printer in self._unreadable:
                continue
            error = printer.copy_new_output(job_has_ended)
            is_missing = isinstance(error, FileNotFoundError)
            if not error or (is_missing and not job_has_ended):  # A running job may yet create its file.
                continue
            self._unreadable.add(printer)
            hint = f"; the job wrote it on {job.batch_host}" if is_missing and job.nodes else ""
            self._console.error(job.failure or f"{os.fsdecode(printer.path)}: {error.strerror}{hint}")

    def _exit_status(self) -> int:
        """Raises a Failure that says why, if there was no file to show."""
        if self._printers:
            return 1 if self._unreadable else 0
        label = self._job_label
        step_id = self._step_id
        jobs = self._watch.jobs.values()
        if not any(map(self._is_selected, jobs)):
            raise Failure(f"no task of job {label} has failed" if len(jobs) > 1 else f"job {label} has not failed")
        if not any(job.start_time for job in jobs if self._is_selected(job)):
            raise Failure(f"job {label} never started")
        if step_id is not None and not self._latest_runs:
            raise Failure(f"job {label} has no step {step_label(step_id)}")
        name = f"job {label}" if step_id is None else f"step {label}.{step_label(step_id)}"
        message = f"{name} has no output file: its output is thrown away, or goes wherever its srun's does"
        if step_id not in (None, BATCH_STEP) and any(job.spec.kind is JobKind.BATCH for job in jobs):
            message += f"; try `batchyard logs {label}`"
        raise Failure(message)
