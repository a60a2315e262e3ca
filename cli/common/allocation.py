"""Submitting a job, and staying with it for as long as an srun or salloc runs."""

import os
import signal
from collections.abc import Callable

from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient, Subscription, new_token
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.local_rpc import Unreachable, is_slurmd_listening
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import named_conf
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_time
from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, JobSpec, JobState
from batchyard.sched.model.replies import (
    BUSY,
    AnyAnswer,
    ConfigReply,
    Done,
    ExpectedStart,
    JobSubmitted,
    JobUpdate,
    Refusal,
    Refused,
    UserMessage,
)

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def _personal_cluster_is_whole() -> bool:
    """A controller without its node would take a job, and never run it."""
    cluster = RpcClient(retry_seconds=0)
    try:
        cluster.call(calls.Ping(), Done)
    except Unreachable:
        return False
    return is_slurmd_listening(cluster.conf)


def cluster_for(fields: RecordFields, console: Console) -> RpcClient:
    """With no configuration, this starts the user's personal cluster if it is not running."""
    if named_conf() is None and not _personal_cluster_is_whole():
        from batchyard.cli.batchyard.personal import start_personal_cluster

        start_personal_cluster(console)
    cluster = RpcClient()
    if (names := fields.get("clusters")) and "all" not in names:
        here = cluster.call(calls.ReadConfig(), ConfigReply).settings.cluster_name
        if here not in map(str.lower, names):
            raise Failure(f"--clusters: this is the cluster {here}, and there is no federation")
    return cluster


def submit(cluster: RpcClient, spec: JobSpec, console: Console, failure: str, blobs: tuple[bytes, ...] = ()) -> int:
    try:
        accepted = cluster.call(calls.SubmitJob(new_token(), spec), JobSubmitted, blobs)
    except Refused as refused:
        raise Failure(f"{failure}: {refused.message}", refused.detail) from None
    if accepted.warning:
        console.warn(accepted.warning)
    return accepted.job


def show_forecast(cluster: RpcClient, call: calls.WillRun, console: Console) -> int:
    try:
        forecast = cluster.call(call, ExpectedStart)
    except Refused as refused:
        raise Failure(f"allocation failure: {refused.message}", refused.detail) from None
    where = f"on nodes {hostlist.compress(forecast.nodes)} in partition {forecast.partition}"
    console.say(
        f"Job {forecast.job} to start at {format_time(forecast.start_time)} using {forecast.cpus} processors {where}"
    )
    return 0


def immediate_status() -> int:
    chosen = os.environ.get("SLURM_EXIT_IMMEDIATE", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else 1


class Allocation:
    """A job that this process waits for, and releases. The controller cancels it if this process dies."""

    def __init__(self, cluster: RpcClient, loop: EventLoop, console: Console, spec: JobSpec) -> None:
        self._cluster, self._loop, self._console = cluster, loop, console
        failure = "Unable to allocate resources" if console.program == "srun" else "Job submit/allocate failed"
        self.id = submit(cluster, spec, console, failure)
        self.on_revoke: Callable[[JobUpdate], object] = id
        self._update: JobUpdate | None = None
        self._failure: Failure | None = None
        self._queued = self._over = False
        self._subscription = Subscription(cluster, loop, calls.AttachToJob(self.id), self._receive)

    def wait(self, immediate: int | None) -> JobUpdate:
        """Returns once the job runs."""
        self._loop.run(until=lambda: self._update or self._failure)
        for number in ENDING_SIGNALS:
            self._loop.on_signal(
                number, lambda: self._give_up(Failure(f"Job allocation {self.id} has been revoked", level=""))
            )
        if self._queued and immediate:
            busy = Failure(f"Unable to allocate resources: {BUSY}", status=immediate_status())
            self._loop.after(immediate if immediate > 1 else 0, lambda: self._give_up(busy, pending_only=True))
        if self._queued and immediate != 1:
            if self._console.program == "salloc":
                self._console.info(f"Pending job allocation {self.id}")
            self._console.info(f"job {self.id} queued and waiting for resources")
        self._loop.run(until=lambda: self._failure or self._ready())
        if self._failure:
            self.release(Exit(1))
            raise self._failure
        if self._queued:
            self._console.info(f"job {self.id} has been allocated resources")
        assert self._update
        return self._update

    def release(self, exit: Exit) -> None:
        self._loop.turn(wait=False)  # word of its end may have come already
        if not self._over:
            try:
                self._cluster.call(calls.CompleteAllocation(self.id, exit), Done)
            except Refused as refused:
                self._console.warn(f"could not release job {self.id}: {refused.message}")
        self._subscription.close()

    def _ready(self) -> bool:
        return self._update is not None and self._update.job.active and not self._update.job.awaiting_prolog

    def _give_up(self, failure: Failure, pending_only: bool = False) -> None:
        if not pending_only or (self._update and self._update.job.state is JobState.PENDING):
            self._failure = failure

    def _receive(self, answer: AnyAnswer) -> None:
        if isinstance(answer, UserMessage):
            self._console.say(answer.text)
        elif isinstance(answer, Refusal):
            self._over, self._failure = True, Failure(f"Job allocation {self.id} is gone: {answer.message}")
        elif isinstance(answer, JobUpdate):
            self._update, job = answer, answer.job
            self._queued |= job.state is JobState.PENDING
            if not (job.active or job.state is JobState.PENDING or self._over):
                self._over, self._failure = True, Failure(f"Job allocation {self.id} has been revoked", job.failure)
                self.on_revoke(answer)
