"""batchyard logs: shows and follows a job's output."""

import os
import select

import click
from msgspec.structs import replace

from batchyard.cli.batchyard.insight.output import output_paths
from batchyard.cli.batchyard.insight.tail import Tail
from batchyard.cli.batchyard.insight.wait import ending, named_jobs, tell_of_absence
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref
from batchyard.client.views.escaping import printable
from batchyard.client.watch import JobKey, JobWatch, format_job_key, has_ended
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import Job, JobKind, JobRef, JobState
from batchyard.sched.model.step import BATCH, step_label

_PAUSE = 0.2  # seconds between looks at the files: no kernel tells of what another host writes


@click.command("logs")
@click.argument("job", metavar="JOB[.STEP]")
@click.option("-f", "--follow", is_flag=True, help="Wait for the job to start, and go on until it has finished.")
@click.option("-e", "--stderr", is_flag=True, help="Show its standard error, where that has a file of its own.")
@click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="Begin with each file's last N lines.")
@click.pass_obj
def command(console: Console, job: str, follow: bool, stderr: bool, lines: int | None) -> int:
    """Show the output of a job, a task or a step. For an array, each line begins with its task."""
    ref, *others = named_jobs(job)
    if others:
        raise Failure("logs takes one job or array")
    logs = _Logs(console, ref, stderr, lines)
    return logs.follow() if follow else logs.show()


class _Logs:
    def __init__(self, console: Console, ref: JobRef, stderr: bool, lines: int | None) -> None:
        self._console, self._ref, self._stderr, self._lines = console, ref, stderr, lines
        self._cluster, self._loop, self._id = RpcClient(), EventLoop(), format_job_ref(JobRef(ref.id, ref.tasks))
        self._watch = JobWatch(self._cluster, self._loop, [ref], self._look)
        self._tails: dict[bytes, Tail] = {}  # tasks and runs may share a file
        self._runs: dict[JobKey, tuple[int, list[Tail]]] = {}  # the latest run that has started, and its files
        self._running: dict[JobKey, None] = {}
        self._unreadable: set[Tail] = set()

    def show(self) -> int:
        started = {key: job for key, job in self._watch.jobs.items() if job.start_time or job.run}
        for key, job in started.items():
            self._open(key, job, following=False)
            self._copy(key, job, last=True)
        if not started and self._watch.unfinished:
            raise Failure(f"job {self._id} has not started yet; --follow waits for it")
        return self._status()

    def follow(self) -> int:
        reader = select.poll()
        reader.register(1, select.POLLERR)

        def tick() -> None:
            if reader.poll(0):  # it has gone, as `grep -m1` does, and the job may not write again for long
                raise BrokenPipeError
            self._look(list(self._running))
            self._loop.after(_PAUSE, tick)

        if self._watch.states[JobState.PENDING] == len(self._watch.jobs):
            self._console.info(f"waiting for job {self._id} to start; `batchyard why {self._id}` says what for")
        self._look(list(self._watch.jobs))
        self._lines = None  # all of a later file is new
        tick()
        tell_of_absence(self._watch, self._loop)
        self._loop.run(until=lambda: not self._watch.unfinished or (self._runs and not self._tails))
        return self._status()

    def _look(self, keys: list[JobKey]) -> None:
        for key in dict.fromkeys(keys):
            job = self._watch.jobs[key]
            if job.holds_nodes:
                self._running[key] = None
            else:
                self._running.pop(key, None)
            if job.start_time and (key not in self._runs or self._runs[key][0] != job.run):
                self._open(key, job, following=True)
            self._copy(key, job, last=has_ended(job))
            if has_ended(job) and job.state is not JobState.COMPLETED:
                self._console.info(ending(key, job))

    def _open(self, key: JobKey, job: Job, following: bool) -> None:
        wanted, alone = self._ref.step, len(self._watch.jobs) == 1
        if job.spec.kind is JobKind.BATCH and wanted in (None, BATCH):
            paths, truncates = output_paths(job, stderr=self._stderr), following and not job.spec.append
            sibling = replace(job, id=job.id + 1, task_id=(job.task_id or 0) + 1)
            alone |= paths == output_paths(sibling, stderr=self._stderr)  # the lines could be any task's
        else:
            steps = self._cluster.jobs(ListJobHistory((job.id,))).steps
            if not (steps := [step for step in steps if step.job == job.id and wanted in (None, step.id)]):
                return  # it may yet start
            paths, truncates = [path for step in steps for path in output_paths(job, step, self._stderr)], False
        paths = list(dict.fromkeys(paths))
        for path in paths:
            mark = printable(os.path.basename(path)) if len(paths) > 1 else "" if alone else format_job_key(key)
            self._tails.setdefault(path, Tail(path, os.fsencode(mark), self._lines, self._console))
            self._tails[path].begin(job, truncates)
        self._runs[key] = job.run, [self._tails[path] for path in paths]

    def _copy(self, key: JobKey, job: Job, last: bool) -> None:
        for tail in self._runs[key][1] if key in self._runs else ():
            if tail not in self._unreadable and (error := tail.copy(last)):
                missing = isinstance(error, FileNotFoundError)
                if last or not missing:
                    self._unreadable.add(tail)
                    where = f"; the job wrote it on {job.nodes[0]}" if missing and job.nodes else ""
                    self._console.error(job.failure or f"{os.fsdecode(tail.path)}: {error.strerror}{where}")

    def _status(self) -> int:
        job, step = self._id, self._ref.step
        if self._tails:
            return int(bool(self._unreadable))
        if not any(each.start_time for each in self._watch.jobs.values()):
            raise Failure(f"job {job} never started")
        if step is not None and not self._runs:
            raise Failure(f"job {job} has no step {step_label(step)}")
        name = f"job {job}" if step is None else f"step {job}.{step_label(step)}"
        in_batch = step not in (None, BATCH) and any(
            each.spec.kind is JobKind.BATCH for each in self._watch.jobs.values()
        )
        hint = f"; try `batchyard logs {job}`" * in_batch
        raise Failure(f"{name} has no output file: its output is thrown away, or goes wherever its srun's does{hint}")
