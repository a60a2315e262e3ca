"""What sbatch, salloc and srun share: submitting a job, and holding an allocation for as long as a command runs."""

import os
import signal
from collections.abc import Callable

from batchyard.cli.common import caller
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.process_context import process_context
from batchyard.client.rpc_client import RpcClient, Subscription, new_token
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.target_cluster import check_cluster_name, is_personal_cluster_running
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import find_conf, named_conf
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_time
from batchyard.sched.model import calls
from batchyard.sched.model.environment import Variables, unpack
from batchyard.sched.model.job import Exit, JobSpec, JobState
from batchyard.sched.model.replies import (
    BUSY,
    AnyAnswer,
    Done,
    ExpectedStart,
    JobSubmitted,
    JobUpdate,
    Refusal,
    Refused,
    UserMessage,
)

TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_REFUSAL_PREFIXES = {
    "sbatch": "Batch job submission failed",
    "salloc": "Job submit/allocate failed",
    "srun": "Unable to allocate resources",
}


def command_context(argv: list[str], console: Console) -> SubmitContext:
    context = process_context([console.program, *argv], console.warn, caller.pid())
    return context._replace(environ=_without_coerced_locale(dict(context.environ), context.pid))


def _without_coerced_locale(environ: Variables, pid: int) -> Variables:
    """Under the C locale, Python sets LC_CTYPE as it starts (PEP 538). A job must get what its submitter had."""
    if environ.get("LC_CTYPE") != "C.UTF-8":
        return environ
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            original = unpack(file.read())
    except PermissionError:  # the submitter has capabilities that the fork server's child lacks
        return environ
    del environ["LC_CTYPE"]
    if "LC_CTYPE" in original:
        environ["LC_CTYPE"] = original["LC_CTYPE"]
    return environ


def connect_for_submission(fields: RecordFields, console: Console) -> RpcClient:
    """With no configuration, this starts the user's personal cluster if it is not running."""
    if named_conf() is None and not is_personal_cluster_running(find_conf()):
        from batchyard.cli.batchyard.personal import start_personal_cluster

        start_personal_cluster(console)
    client = RpcClient()
    check_cluster_name(client, fields.get("clusters", ()))
    return client


def submit_job(client: RpcClient, specs: list[JobSpec], console: Console, payload: tuple[bytes, ...] = ()) -> int:
    """Submit a job that has these components, and return its id."""
    try:
        submitted = client.call(calls.SubmitJob(new_token(), specs[0], tuple(specs[1:])), JobSubmitted, payload)
    except Refused as refused:
        raise Failure(f"{_REFUSAL_PREFIXES[console.program]}: {refused.message}", refused.detail) from None
    if submitted.warning:
        console.warn(submitted.warning)
    return submitted.job


def show_expected_start(client: RpcClient, call: calls.WillRun, console: Console) -> None:
    """Answer --test-only."""
    try:
        start = client.call(call, ExpectedStart)
    except Refused as refused:
        raise Failure(f"allocation failure: {refused.message}", refused.detail) from None
    console.say(
        f"Job {start.job} to start at {format_time(start.start_time)} using {start.cpus} processors"
        f" on nodes {hostlist.compress(start.nodes)} in partition {start.partition}"
    )


def immediate_timeout(immediate: int) -> int:
    """The seconds for which --immediate waits. Its value is 1 if none is given, and that means not at all."""
    return 0 if immediate == 1 else immediate


def immediate_exit_status() -> int:
    """The status with which a command ends when --immediate has given up."""
    chosen = os.environ.get("SLURM_EXIT_IMMEDIATE", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else 1


class AttachedJob:
    """A job that this process submits, waits for and releases. The controller cancels it if this process dies."""

    def __init__(self, client: RpcClient, loop: EventLoop, console: Console, specs: list[JobSpec]) -> None:
        self.id = submit_job(client, specs, console)
        self.on_revoke: Callable[[JobUpdate], object] | None = None  # called if the job ends before it is released
        self._client = client
        self._loop = loop
        self._console = console
        self._update: JobUpdate | None = None  # the controller's latest
        self._failure: Failure | None = None  # why the wait has ended without an allocation
        self._was_pending = False
        self._has_ended = False  # so the controller needs no word from us
        self._subscription = Subscription(client, loop, calls.AttachToJob(self.id), self._on_answer)

    def wait_until_running(self, immediate: int | None) -> JobUpdate:
        """Return once the job's nodes are ready. `immediate` is the value of that option."""
        self._loop.run(until=lambda: self._update or self._failure)
        for number in TERMINATING_SIGNALS:
            self._loop.on_signal(number, self._on_terminating_signal)
        # In Slurm a heterogeneous job always waits for backfill, so scripts expect the lines about that.
        if self._update and self._update.job.het_id:
            self._was_pending = True
        if self._was_pending:
            self._begin_waiting(immediate)
        self._loop.run(until=lambda: self._failure or self._is_ready())
        if self._failure:
            self.release(Exit(1))
            raise self._failure
        if self._was_pending:
            self._console.info(f"job {self.id} has been allocated resources")
        assert self._update
        return self._update

    def release(self, exit: Exit) -> None:
        self._loop.turn(wait=False)  # word of the job's end may have come already
        if not self._has_ended:
            try:
                self._client.call(calls.CompleteAllocation(self.id, exit), Done)
            except Refused as refused:
                self._console.warn(f"could not release job {self.id}: {refused.message}")
        self._subscription.close()

    def _begin_waiting(self, immediate: int | None) -> None:
        if immediate:
            timeout = immediate_timeout(immediate)
            self._loop.after(timeout, self._on_immediate_timeout)
            if not timeout:
                return
        if self._console.program == "salloc":
            self._console.info(f"Pending job allocation {self.id}")
        self._console.info(f"job {self.id} queued and waiting for resources")

    def _is_ready(self) -> bool:
        return self._update is not None and self._update.job.active and not self._update.job.awaiting_prolog

    def _on_terminating_signal(self) -> None:
        self._failure = Failure(f"Job allocation {self.id} has been revoked", level="")

    def _on_immediate_timeout(self) -> None:
        if self._update and self._update.job.state is JobState.PENDING:
            self._failure = Failure(f"Unable to allocate resources: {BUSY}", status=immediate_exit_status())

    def _on_answer(self, answer: AnyAnswer) -> None:
        if isinstance(answer, UserMessage):
            self._console.say(answer.text)
        elif isinstance(answer, Refusal):
            self._has_ended = True
            self._failure = Failure(f"Job allocation {self.id} is gone: {answer.message}")
        elif isinstance(answer, JobUpdate):
            self._on_update(answer)

    def _on_update(self, update: JobUpdate) -> None:
        self._update = update
        if update.job.state is JobState.PENDING:
            self._was_pending = True
        elif not update.job.active and not self._has_ended:
            self._has_ended = True
            self._failure = Failure(f"Job allocation {self.id} has been revoked", update.job.failure)
            if self.on_revoke:
                self.on_revoke(update)
