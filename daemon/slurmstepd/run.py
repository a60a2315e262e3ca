"""The course of a step on one node: its start, its time limit, suspension, and its end."""

import contextlib
import errno
import os
import signal
import socket
import time
from collections.abc import Callable

from batchyard.client.transport import step_io
from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import not_started
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.memory import MemoryWatch
from batchyard.daemon.slurmstepd.stdio.streams import StepStdio
from batchyard.daemon.slurmstepd.tasks import TaskGroup
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.node_commands import AnyStepCommand, NotifyStep, SetStepState, SignalStep
from batchyard.sched.model.step import BATCH, HOOKS, OUT_OF_MEMORY, StepResult
from batchyard.sched.model.telemetry import GpuReadings

LAUNCH_FAILURE = Exit(0, 53)  # as in Slurm
_CAUSES = {
    JobState.TIMEOUT: " DUE TO TIME LIMIT",
    JobState.NODE_FAIL: " DUE TO NODE FAILURE",
    JobState.REQUEUED: " DUE TO JOB REQUEUE",
    JobState.PREEMPTED: " DUE TO PREEMPTION",
}
_FIRST_SAMPLE = 1
_MEMORY_CHECK_INTERVAL = 30  # seconds, where JobAcctGatherFrequency turns sampling off
_NODE_IS_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE)


def describe(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
    return os.fsencode(text).decode(errors="backslashreplace")


class StepRun:
    def __init__(self, loop: EventLoop, plan: LocalStep, finish: Callable[[StepResult], object]) -> None:
        self._loop, self._plan, self._finish = loop, plan, finish
        self._streams = StepStdio(loop, plan, self._from_srun, self._srun_gone)
        self.tasks = TaskGroup(loop, plan, self._streams, self._tasks_gone)
        self._started = self._suspended = self._stopping = self._timed_out = False
        self._failure = ""
        self._node_to_blame = False  # for that failure, before anything had run
        self._memory: MemoryWatch | None = None  # under OverMemoryKill
        self._memory_verdict = ""  # why it was killed for its memory
        self._limit: Timer | None = None
        self._result: StepResult | None = None  # once all that is left is for srun to take the last output

    def begin(self, steer: SetStepState) -> None:
        try:
            if self._plan.program.srun:
                self._streams.call_srun(self._plan.program.srun)
            elif not steer.stop:
                self._start()
        except (OSError, ValueError) as error:
            self._fail(error)
        self._steer(steer)

    def obey(self, order: AnyStepCommand | GpuReadings) -> None:
        match order:
            case SetStepState():
                self._steer(order)
            case SignalStep() if order.children:
                process_tree.signal_all(order.signal)
            case SignalStep():
                for pid in self.tasks.running:
                    process_tree.send(pid, order.signal)
            case NotifyStep():
                self._streams.remark(order.text)
            case GpuReadings():
                self.tasks.gauge.note(order, self.tasks.running)

    def reap(self) -> None:
        if self._started:
            self.tasks.reap()

    def stop(self, cause: JobState | None, grace: float) -> None:
        """SIGTERM now, and SIGKILL after the grace. A cause is announced."""
        self._loop.after(grace, self._kill)
        if self._stopping:
            return
        self._stopping = True
        plan = self._plan
        if not self._started:
            self._started, self.tasks.exit = True, Exit(0, signal.SIGTERM)
            if self._streams.srun:  # which may never answer, and has no output to wait for
                self._streams.srun.close()
            self.reap()
        elif self.tasks.running:
            if cause and plan.node_id == 0:
                what = f"JOB {plan.job.id}" if plan.step.id == BATCH else f"STEP {plan.job.id}.{plan.step.id}"
                when = time.strftime("%Y-%m-%dT%H:%M:%S")
                self._streams.remark(
                    f"*** {what} ON {plan.context.node} CANCELLED AT {when}{_CAUSES.get(cause, '')} ***"
                )
            process_tree.signal_all(signal.SIGCONT, signal.SIGTERM)

    def _kill_for_memory(self, why: str) -> None:
        """Ends the step as OUT_OF_MEMORY, on all its nodes, and tells the user why."""
        self.tasks.sample()
        self.tasks.exit = OUT_OF_MEMORY
        self._stopping = True
        self._memory_verdict = why
        self._streams.remark(why)
        self._kill()

    @property
    def _grace(self) -> float:
        return 1 if self._plan.step.id in HOOKS else self._plan.context.settings.kill_wait

    def _start(self) -> None:
        self._started = True
        self.tasks.start()
        if self._suspended:
            process_tree.signal_all(signal.SIGSTOP)
        if self._plan.context.settings.sample_interval:
            self._loop.after(_FIRST_SAMPLE, self._sample)
        if "overmemorykill" in self._plan.context.settings.gather_parameters and self._plan.user:
            self._memory = MemoryWatch(self._plan)
            self._loop.after(_FIRST_SAMPLE, self._check_memory)

    def _fail(self, error: Exception) -> None:
        self._started, self._failure = True, describe(error)
        if self._plan.step.id == BATCH and getattr(error, "errno", None) in _NODE_IS_EXHAUSTED:
            self._node_to_blame = True  # a script is one task, so nothing has run if that could not be forked
        self._streams.remark(self._failure)
        self._kill()
        self.reap()

    def _sample(self) -> None:
        self.tasks.sample()
        self._loop.after(self._plan.context.settings.sample_interval, self._sample)

    def _check_memory(self) -> None:
        if not (self._memory and self.tasks.running):
            return
        if excess := self._memory.excess():
            self._streams.remark(
                f"{excess.subject} exceeded memory limit ({excess.used} > {excess.limit}), being killed"
            )
            self._kill_for_memory("Exceeded job memory limit")
        else:
            interval = self._plan.context.settings.sample_interval or _MEMORY_CHECK_INTERVAL
            self._loop.after(interval, self._check_memory)

    def _steer(self, steer: SetStepState) -> None:
        if steer.suspended != self._suspended and not self._stopping:
            self._suspended = steer.suspended
            for _ in range(2):  # the second round catches a child that was forked during the first
                process_tree.signal_all(signal.SIGSTOP if steer.suspended else signal.SIGCONT)
        self._keep_deadline(steer.deadline)
        if steer.stop:
            self.stop(steer.stop, self._grace)

    def _keep_deadline(self, deadline: float) -> None:
        """The wall clock is read only as the deadline arrives, so that setting it later changes nothing."""
        if self._limit:
            self._limit.cancel()
        if deadline:
            self._limit = self._loop.after(deadline - time.time(), self._time_is_up)

    def _time_is_up(self) -> None:
        if not self._stopping:
            self._timed_out = True
            self.stop(JobState.TIMEOUT, self._grace)

    def _from_srun(self, message: step_io.FromSrun) -> None:
        if isinstance(message, step_io.StartTasks) and not self._started:
            try:
                self._start()
            except (OSError, ValueError) as error:
                self._fail(error)
        elif isinstance(message, step_io.SignalTasks):
            process_tree.signal_all(message.signal)
        elif isinstance(message, step_io.TerminateTasks):
            self.stop(None, self._grace)

    def _srun_gone(self) -> None:
        if self._result:
            self._report()
        elif self._started:
            self.stop(None, self._grace)
        else:
            self._fail(OSError(f"its srun has gone, or cannot be reached from {self._plan.context.node}"))

    def _kill(self) -> None:
        process_tree.signal_all(signal.SIGKILL)
        if self._result:  # srun has had its time to take the rest
            self._report()
        else:
            self._loop.after(1, self._kill)

    def _tasks_gone(self) -> None:
        self._streams.close()
        if self._memory:
            self._memory.close()
        complaint, tasks, step = self.tasks.close(), self.tasks, self._plan.step
        failure = self._failure or (complaint if step.id == BATCH else "")
        exit = (LAUNCH_FAILURE if step.id == BATCH else Exit(1)) if self._failure else tasks.exit
        if self._streams.lost_output:
            failure, exit = failure or self._streams.lost_output, exit if exit.status else Exit(1)
        if step.id != BATCH:  # a failure makes the controller stop the step on its other nodes
            failure = failure or self._memory_verdict
        self._result = StepResult(step.key, exit, self._timed_out, False, failure, tasks.usage())
        if self._node_to_blame:
            self._result = not_started(step.key, f"a batch script cannot be started: {failure}")
        srun = self._streams.srun
        if not srun or not srun.open:
            self._report()
        elif srun.flushed:
            self._hang_up()
        else:
            srun.on_drain = self._hang_up

    def _hang_up(self) -> None:
        """Through a tunnel, the output has arrived only when srun's side has closed too."""
        assert self._streams.srun
        if not self._streams.tunnelled:
            self._report()
            return
        with contextlib.suppress(OSError):
            self._streams.srun.sock.shutdown(socket.SHUT_WR)

    def _report(self) -> None:
        if self._streams.srun:
            self._streams.srun.close()
        if result := self._result:
            self._result = None
            self._finish(result)
