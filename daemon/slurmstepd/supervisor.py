"""Runs one launch: takes the node daemon's orders, and leaves the result in the spool."""

import contextlib
import os
import signal
import socket
import sys

from batchyard.client.transport.channel import Channel, accept_connections
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.containment.confinement import MASKS
from batchyard.daemon.slurmstepd.context import (
    RESULT_FILE,
    SCRIPT,
    NodeContext,
    not_started,
    spool_failure,
    step_directory_name,
)
from batchyard.daemon.slurmstepd.exec import acting_as
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.run import LAUNCH_FAILURE, StepRun, describe
from batchyard.sched.model.events import StepEnded, StepUsageSampled
from batchyard.sched.model.job import JobState
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, SampleStepUsage
from batchyard.sched.model.step import BATCH, StepResult
from batchyard.sched.model.telemetry import GpuReadings

_decode_order = decoder(AnyStepCommand | GpuReadings)
_HURRY = 2  # seconds between SIGTERM and SIGKILL when the supervisor itself is told to end


class Supervisor:
    def __init__(self, context: NodeContext, listener: socket.socket) -> None:
        self._context, self._listener, self._loop = context, listener, EventLoop()
        self._daemon: Channel | None = None
        self._run: StepRun | None = None
        self._result_file = -1
        self._done = False

    def run(self) -> bool:
        """Says whether this process is as it was before, and so can take another launch."""
        self._loop.on_signal(signal.SIGCHLD, lambda: self._run.reap() if self._run else None)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.on_signal(number, lambda: self._run.stop(JobState.CANCELLED, _HURRY) if self._run else None)
        accept_connections(self._loop, self._listener, self._accept)
        self._loop.run(until=lambda: self._done)
        self._listener.close()
        if self._daemon:
            self._daemon.close()
        self._loop.close()
        os.umask(0o022)
        return self._context.confinement != MASKS and "zmq" not in sys.modules

    def _accept(self, sock: socket.socket) -> None:
        """The node daemon connects again after each of its restarts."""

        def closed() -> None:
            self._done |= self._run is None  # nothing was started, so it can be launched afresh

        if self._daemon:
            self._daemon.close()
            closed()
        self._daemon = Channel(self._loop, sock, _decode_order, self._obey, closed)

    def _obey(self, order: AnyStepCommand | GpuReadings) -> None:
        if isinstance(order, LaunchStep):
            self._launch(order)
        elif self._run and isinstance(order, SampleStepUsage) and self._daemon:
            self._run.tasks.sample()
            self._daemon.send(StepUsageSampled(self._context.node, order.key, self._run.tasks.usage()))
        elif self._run:
            self._run.obey(order)

    def _launch(self, launch: LaunchStep) -> None:
        process_tree.brand(os.path.join(self._context.spool, step_directory_name(launch.step.key)))
        try:
            plan = LocalStep(self._context, launch)
            run = StepRun(self._loop, plan, self._finish)
        except (OSError, ValueError, LookupError, MalformedMessage) as error:
            self._finish(StepResult(launch.step.key, LAUNCH_FAILURE, failure=describe(error)))
            return
        if failure := self._prepare(plan, run):
            run.tasks.close()
            self._finish(failure)
        else:
            self._run = run
            run.begin(launch.desired_state)

    def _prepare(self, plan: LocalStep, run: StepRun) -> StepResult | None:
        """What fails here is the node's fault, and not the job's."""
        try:
            self._result_file = os.open(
                os.path.join(plan.folder, RESULT_FILE), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600
            )
            os.write(self._result_file, b"\0")  # takes a block for the result now, in case the disk fills
            if plan.step.id == BATCH:
                _write_script(plan)
        except OSError as error:
            return spool_failure(plan.step.key, error)
        if plan.step.id == BATCH and not _owner_can_run(plan, os.path.join(plan.folder, SCRIPT)):
            problem = f"users cannot run scripts in SlurmdSpoolDir: {self._context.spool} is closed to them, or noexec"
            return not_started(plan.step.key, problem)
        task_prolog = self._context.settings.task_prolog
        if plan.user and task_prolog and not _owner_can_run(plan, task_prolog):
            return not_started(plan.step.key, f"TaskProlog={task_prolog} is missing, or users cannot run it")
        try:
            run.tasks.confine()
        except OSError as error:
            return not_started(plan.step.key, f"a step cannot be confined: {describe(error)}")
        return None

    def _finish(self, result: StepResult) -> None:
        if self._result_file >= 0:
            with contextlib.suppress(OSError):  # then the message alone must do
                os.pwrite(self._result_file, encode(result), 0)
            os.close(self._result_file)
        if self._daemon:
            self._daemon.send(StepEnded(self._context.node, result))
        self._done = True


def _write_script(plan: LocalStep) -> None:
    os.chmod(plan.folder, 0o711)
    with open(os.path.join(plan.folder, SCRIPT), "xb", opener=lambda path, flags: os.open(path, flags, 0o500)) as file:
        if not os.getuid():
            os.fchown(file.fileno(), plan.job.owner.uid, -1)
        file.write(plan.script)


def _owner_can_run(plan: LocalStep, program: str) -> bool:
    """Asked before the fork, since a task that finds out for itself fails as if the job were at fault."""
    with acting_as(plan.user if os.getuid() == 0 else None):
        return os.path.isfile(program) and os.access(program, os.X_OK, effective_ids=True)
