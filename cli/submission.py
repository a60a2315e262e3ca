"""What sbatch, salloc and srun share: submitting a job, and holding an allocation for as long as a command runs."""

import os
import signal
from collections.abc import Callable

from batchyard.cli.common import caller
from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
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
from batchyard.sched.model.job import Exit, Job, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import (
    ALREADY_DONE,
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


# Why a job waits, in the words that scripts expect, by how the job's reason begins. Other jobs only wait their turn.
_NODES_NOT_AVAILABLE = "Required node not available (down, drained or reserved)"
_WAIT_MESSAGES = {
    "JobHeld": "Job is in held state, pending scheduler release",
    PendingReason.PARTITION_DOWN: "Partition in DOWN state",
    "Partition": "Requested partition configuration not available now",
    "ReqNodeNotAvail": _NODES_NOT_AVAILABLE,
    PendingReason.NODES_DOWN: _NODES_NOT_AVAILABLE,
    PendingReason.RESERVATION: "Requested reservation not usable now",
}
_NOT_ELIGIBLE_REASONS = ("JobHeld", PendingReason.DEPENDENCY, PendingReason.BEGIN_TIME)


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


def set_verbosity(values: OptionValues, given: OptionValues, console: Console) -> None:
    """`given` are those of the options that are on the command line."""
    if "quiet" in given and "verbose" in given:
        raise Failure("don't specify both --verbose (-v) and --quiet (-Q)")
    console.verbosity = -1 if values.get("quiet") else values.get("verbose", 0)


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
    console.info(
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


def _wait_message(job: Job) -> str | None:
    return next((message for start, message in _WAIT_MESSAGES.items() if job.reason.startswith(start)), None)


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
        self.has_ended = False  # so the controller needs no word from us
        self._subscription = Subscription(client, loop, calls.AttachToJob(self.id), self._on_answer)

    def wait_until_running(self, immediate: int | None) -> JobUpdate:
        """Return once the job's nodes are ready. `immediate` is the value of that option."""
        self._loop.run(until=lambda: self._update or self._failure)
        for number in TERMINATING_SIGNALS:
            self._loop.on_signal(number, self.give_up)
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

    def give_up(self) -> None:
        """Stop waiting for the allocation, as on a signal."""
        self._failure = Failure(f"Job allocation {self.id} has been revoked.", level="")

    def release(self, exit: Exit) -> None:
        self._loop.turn(wait=False)  # word of the job's end may have come already
        if not self.has_ended:
            try:
                self._client.call(calls.CompleteAllocation(self.id, exit), Done)
            except Refused as refused:
                self._console.warn(f"could not release job {self.id}: {refused.message}")
        self._subscription.close()

    def _begin_waiting(self, immediate: int | None) -> None:
        if immediate:
            timeout = immediate_timeout(immediate)
            self._loop.after(timeout, lambda: self._on_immediate_timeout(has_waited=timeout > 0))
            if not timeout:
                return
        if self._update and (message := _wait_message(self._update.job)):
            self._console.info(message)
        if self._console.program == "salloc":
            self._console.info(f"Pending job allocation {self.id}")
        self._console.info(f"job {self.id} queued and waiting for resources")

    def _is_ready(self) -> bool:
        return self._update is not None and self._update.job.active and not self._update.job.awaiting_prolog

    def _on_immediate_timeout(self, has_waited: bool) -> None:
        if not self._update or self._update.job.state is not JobState.PENDING:
            return
        job = self._update.job
        cause = "Job dependency problem" if job.reason.startswith(_NOT_ELIGIBLE_REASONS) else _wait_message(job)
        if cause and not has_waited:
            self._failure = self._refusal(cause)
        else:
            self._failure = Failure(f"Unable to allocate resources: {BUSY}", status=immediate_exit_status())

    def _refusal(self, message: str, *details: str) -> Failure:
        return Failure(f"{_REFUSAL_PREFIXES[self._console.program]}: {message}", *details)

    def _revocation(self, job: Job) -> Failure:
        """The failure of a command whose job has ended while it waited."""
        revoked = f"Job allocation {self.id} has been revoked"
        if job.state is JobState.CANCELLED and not job.placement:
            return self._refusal(ALREADY_DONE, f"Job has been cancelled. {revoked}.")
        return Failure(revoked, job.failure)

    def _on_answer(self, answer: AnyAnswer) -> None:
        if isinstance(answer, UserMessage):
            self._console.say(answer.text)
        elif isinstance(answer, Refusal):
            self.has_ended = True
            self._failure = Failure(f"Job allocation {self.id} is gone: {answer.message}")
        elif isinstance(answer, JobUpdate):
            self._on_update(answer)

    def _on_update(self, update: JobUpdate) -> None:
        self._update = update
        if update.job.state is JobState.PENDING:
            self._was_pending = True
        elif not update.job.active and not self.has_ended:
            self.has_ended = True
            self._failure = self._revocation(update.job)
            if self.on_revoke:
                self.on_revoke(update)
