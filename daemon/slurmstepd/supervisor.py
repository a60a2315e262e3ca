"""Supervises one step on one node, from its launch to its result.

A Supervisor talks to slurmd, which may restart and connect again at any time. Its StepRun takes the step through these
stages, with or without slurmd:

1. Launch. Work out the tasks, make the result file and prepare the runtime.
2. Start the runtime, which may have to fetch an image, and then the tasks: at once, or when the step's srun says so.
3. Run. Pass signals on, suspend and resume, sample the usage, and enforce the time limit and OverMemoryKill.
4. Stop, if the step is told to: SIGTERM, and SIGKILL after KillWait.
5. End, once the last process has gone and srun has taken the last output. Write the result, and report it.

The extern step has no task. It only keeps its cgroup on the node, from its launch until it is told to stop.

The result file exists before anything of the step runs. So if slurmd finds no such file, it may launch the step again.

A new process costs more than a short job, so the process of a finished Supervisor may run another (slurmstepd.py).
"""

import contextlib
import errno
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from math import inf

from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, accept_connections
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.accounting import MemoryLimitCheck
from batchyard.daemon.slurmstepd.containment.devices import MASKS
from batchyard.daemon.slurmstepd.context import RESULT_FILE, NodeContext, describe_error, node_failure, spool_failure
from batchyard.daemon.slurmstepd.exec import acting_as
from batchyard.daemon.slurmstepd.local_step import LocalStep, container_of
from batchyard.daemon.slurmstepd.runtimes.base import TaskRuntime
from batchyard.daemon.slurmstepd.runtimes.container import ContainerRuntime, with_device_confinement
from batchyard.daemon.slurmstepd.runtimes.host import HostRuntime
from batchyard.daemon.slurmstepd.stdio.step_log import StepLog
from batchyard.daemon.slurmstepd.stdio.streams import StepStdio
from batchyard.daemon.slurmstepd.tasks import TaskGroup
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.node_commands import (
    AnyStepCommand,
    ConnectToSattach,
    LaunchStep,
    NotifyStep,
    SampleStepUsage,
    SetStepState,
    SignalStep,
)
from batchyard.sched.model.node_reports import StepEnded, StepUsageSampled
from batchyard.sched.model.step import OUT_OF_MEMORY, StepResult, step_label
from batchyard.sched.model.telemetry import GpuReadings

_decode_command = decoder(AnyStepCommand | GpuReadings)

_LAUNCH_FAILURE = Exit(0, 53)  # as in Slurm
_NODE_IS_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE)
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_CANCEL_CAUSES = {
    JobState.TIMEOUT: " DUE TO TIME LIMIT",
    JobState.NODE_FAIL: " DUE TO NODE FAILURE",
    JobState.REQUEUED: " DUE TO JOB REQUEUE",
    JobState.PREEMPTED: " DUE TO PREEMPTION",
    JobState.FAILED: " DUE TO TASK FAILURE",
}

# In seconds:
_SHUTDOWN_KILL_WAIT = 2  # stands for KillWait when the supervisor itself is told to end
_HOOK_KILL_WAIT = 1  # stands for KillWait in a prolog or an epilog
_INTERRUPT_GRACE = 0.2  # for the tasks to handle srun's Ctrl-C, before any SIGTERM
_KILL_INTERVAL = 1  # between the rounds of SIGKILL
_FIRST_SAMPLE_DELAY = 1
_SLOW_START = 10  # after which the user is told why no task has started
_MEMORY_CHECK_INTERVAL = 30  # where JobAcctGatherFrequency turns sampling off


class Supervisor:
    """Takes one launch and the later commands for it from slurmd, which connects to `listener`."""

    def __init__(self, context: NodeContext, listener: socket.socket) -> None:
        self._context = context
        self._listener = listener
        self._loop = EventLoop()
        self._slurmd: Channel | None = None
        self._step: StepRun | None = None  # None until it has been launched
        self._result_fd: int | None = None
        self._is_done = False

    def run(self) -> None:
        self._loop.on_signal(signal.SIGCHLD, self._on_child_exit)
        self._loop.on_signal(signal.SIGTERM, self._on_shutdown_signal)
        self._loop.on_signal(signal.SIGINT, self._on_shutdown_signal)
        accept_connections(self._loop, self._listener, self._on_connect)
        self._loop.run(until=lambda: self._is_done)
        self._listener.close()
        if self._slurmd:
            self._slurmd.close()
        self._loop.close()
        os.umask(0o022)  # the tasks were started under their user's umask, and this process may take another launch

    @property
    def process_is_reusable(self) -> bool:
        """Whether this process can take another launch. Neither masks nor the threads of a tunnel can be undone."""
        has_opened_tunnel = "zmq" in sys.modules  # nothing else in a supervisor imports it
        return self._context.device_confinement != MASKS and not has_opened_tunnel

    def _on_child_exit(self) -> None:
        if self._step:
            self._step.reap()

    def _on_shutdown_signal(self) -> None:
        if self._step:
            self._step.stop(JobState.CANCELLED, _SHUTDOWN_KILL_WAIT)

    def _on_connect(self, sock: socket.socket) -> None:
        """slurmd connects again after each of its restarts."""
        if self._slurmd:
            self._slurmd.close()
            self._on_disconnect()
        self._slurmd = Channel(self._loop, sock, _decode_command, self._on_command, self._on_disconnect)

    def _on_disconnect(self) -> None:
        if self._step is None:  # nothing was started, so the step can be launched afresh
            self._is_done = True

    def _on_command(self, command: AnyStepCommand | GpuReadings) -> None:
        if isinstance(command, LaunchStep):
            self._launch(command)
        elif self._step and self._slurmd and isinstance(command, SampleStepUsage):
            tasks = self._step.tasks
            tasks.sample()
            self._slurmd.send(StepUsageSampled(self._context.node, command.key, tasks.usage(), tasks.processes()))
        elif self._step:
            self._step.handle(command)

    def _launch(self, launch: LaunchStep) -> None:
        key = launch.step.key
        process_tree.tag_descendants(self._context.step_directory(key))
        container = container_of(launch)
        if container:
            self._context = with_device_confinement(self._context)
        try:
            local = LocalStep(self._context, launch)
            runtime = ContainerRuntime(self._loop, local, container) if container else HostRuntime(local)
            step = StepRun(self._loop, local, runtime, self._finish)
        except (OSError, ValueError, LookupError, MalformedMessage) as error:
            self._finish(StepResult(key, _LAUNCH_FAILURE, failure=describe_error(error)))
            return
        if failure := self._prepare_node(local, runtime):
            step.tasks.close()
            self._finish(failure)
            return
        self._step = step
        step.begin(launch.desired_state)

    def _prepare_node(self, local: LocalStep, runtime: TaskRuntime) -> StepResult | None:
        """Returns the result of a failure, which here is the node's fault and not the job's."""
        key = local.step.key
        try:
            path = os.path.join(local.directory, RESULT_FILE)
            self._result_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.write(self._result_fd, b"\0")  # takes a block for the result now, in case the disk fills
            if local.is_batch:
                _write_script(local)
        except OSError as error:
            return spool_failure(key, error)
        if local.is_batch and not _owner_can_execute(local, local.script_path):
            problem = f"users cannot run scripts in SlurmdSpoolDir: {self._context.spool} is closed to them, or noexec"
            return node_failure(key, problem)
        task_prolog = self._context.settings.task_prolog
        if task_prolog and not local.is_hook and not _owner_can_execute(local, task_prolog):
            return node_failure(key, f"TaskProlog={task_prolog} is missing, or users cannot run it")
        try:
            runtime.prepare()
        except OSError as error:
            return node_failure(key, f"a step cannot be confined: {describe_error(error)}")
        return None

    def _finish(self, result: StepResult) -> None:
        if self._result_fd is not None:
            with contextlib.suppress(OSError):  # then the message alone must do
                os.pwrite(self._result_fd, encode(result), 0)
            os.close(self._result_fd)
        if self._slurmd:
            self._slurmd.send(StepEnded(self._context.node, result))
        self._is_done = True


def _write_script(local: LocalStep) -> None:
    os.chmod(local.directory, 0o711)
    with open(local.script_path, "xb", opener=lambda path, flags: os.open(path, flags, 0o500)) as file:
        if os.getuid() == 0:
            os.fchown(file.fileno(), local.job.owner.uid, -1)
        file.write(local.script)


def _owner_can_execute(local: LocalStep, program: str) -> bool:
    """This is asked before the fork, since a task that finds out for itself fails as if the job were at fault."""
    with acting_as(local.user if os.getuid() == 0 else None):
        return os.path.isfile(program) and os.access(program, os.X_OK, effective_ids=True)


class StepRun:
    """The course of a step on this node. `on_result` is called once, at its end."""

    def __init__(
        self, loop: EventLoop, local: LocalStep, runtime: TaskRuntime, on_result: Callable[[StepResult], object]
    ) -> None:
        self._loop = loop
        self._local = local
        self._settings = local.context.settings
        self._runtime = runtime
        self._on_result = on_result
        self._stdio = StepStdio(loop, local, self._on_srun_message, self._on_srun_gone)
        self._log = StepLog(local, self._stdio.show_progress)
        self.tasks = TaskGroup(loop, local, runtime, self._stdio, self._on_tasks_gone)
        self._kill_wait = _HOOK_KILL_WAIT if local.is_hook else self._settings.kill_wait
        self._awaits_start = True  # until the tasks have been started, or never will be
        self._runtime_is_started = False
        self._is_suspended = False
        self._is_stopping = False
        self._timed_out = False
        self._interrupt_time = -inf  # of the last SIGINT from srun
        self._time_limit: Timer | None = None
        self._memory_check: MemoryLimitCheck | None = None  # under OverMemoryKill
        self._memory_failure = ""  # why OverMemoryKill has killed the step
        self._start_error: Exception | None = None  # why the tasks could not be started
        self._pending_result: StepResult | None = None  # waits only for srun to take the last output

    def begin(self, desired: SetStepState) -> None:
        if self._local.is_extern:
            self._awaits_start = False
        elif self._local.program.srun:
            try:
                self._stdio.connect_to_srun(self._local.program.srun)
            except (OSError, ValueError) as error:
                self._fail_to_start(error)
        elif not desired.stop:
            self._start_runtime()
        self._apply_state(desired)

    def handle(self, command: AnyStepCommand | GpuReadings) -> None:
        match command:
            case SetStepState():
                self._apply_state(command)
            case SignalStep() if command.spared:
                process_tree.signal_descendants(command.signal, spared={*command.spared, *self._runtime.own_pids})
            case SignalStep() if command.children or self._awaits_start:
                self._signal_all(command.signal)
            case SignalStep():
                for pid in self.tasks.running:
                    process_tree.send_signal(pid, command.signal)
            case NotifyStep():
                self._stdio.notify_user(command.text)
            case ConnectToSattach():
                self._stdio.attachments.connect(command.address)
            case GpuReadings():
                self.tasks.record_gpu_readings(command)

    def reap(self) -> None:
        if self._awaits_start:
            return
        self.tasks.reap()
        if self._has_fatal_task_failure() and self.tasks.running and not self._is_stopping:
            self.stop(JobState.FAILED, self._kill_wait)

    def _has_fatal_task_failure(self) -> bool:
        """--kill-on-bad-exit is for srun to apply, unless the step has none."""
        local = self._local
        return local.step.spec.asynchronous and local.program.kill_on_bad_exit and bool(self.tasks.exit.status)

    def _on_srun_message(self, message: step_io.FromSrun) -> None:
        match message:
            case step_io.StartTasks() if self._awaits_start and not self._runtime_is_started:
                self._start_runtime()
            case step_io.SignalTasks():
                if message.signal == signal.SIGINT:
                    self._interrupt_time = time.monotonic()
                self._signal_all(message.signal)
            case step_io.TerminateTasks():
                self.stop(JobState.FAILED if message.task_failed else None, self._kill_wait)

    def _on_srun_gone(self) -> None:
        if self._pending_result:
            self._report_result()
        elif self._awaits_start:
            self._fail_to_start(OSError(f"its srun has gone, or cannot be reached from {self._local.context.node}"))
        else:
            self.stop(None, self._kill_wait)

    # Starting

    def _start_runtime(self) -> None:
        self._runtime_is_started = True
        os.umask(self._local.program.umask & 0o777)  # for the step's output files, and for its tasks
        try:
            self._stdio.open_error_file()
        except (OSError, ValueError) as error:
            self._fail_to_start(error)
            return
        self._log.verbose(f"debug levels are stderr='{self._log.level}'")
        self.tasks.prepare(self._start_tasks, self._on_runtime_failure)
        if self._awaits_start:
            self._loop.after(_SLOW_START, self._announce_slow_start)

    def _announce_slow_start(self) -> None:
        if self._awaits_start:
            self._stdio.show_progress(f"{self.tasks.preparation} on {self._local.context.node}")

    def _on_runtime_failure(self, error: OSError) -> None:
        if self._awaits_start:
            self._fail_to_start(error, notify=self._local.is_batch)  # srun shows the failure in the step's result

    def _start_tasks(self) -> None:
        if not self._awaits_start:  # the step was stopped while its runtime started
            return
        self._awaits_start = False
        self._log.verbose(f"starting {len(self._local.tasks)} tasks")
        try:
            self.tasks.start()
            if self._is_suspended:
                self.tasks.signal_all(signal.SIGSTOP)
        except (OSError, ValueError) as error:
            self._fail_to_start(error)
            return
        if self._log.is_verbose:
            self._log_started_tasks()
        if self._local.sample_interval:
            self._loop.after(_FIRST_SAMPLE_DELAY, self._sample_usage)
        if "overmemorykill" in self._settings.gather_parameters and not self._local.is_hook:
            self._memory_check = MemoryLimitCheck(self._local)
            self._loop.after(_FIRST_SAMPLE_DELAY, self._check_memory)

    def _log_started_tasks(self) -> None:
        for pid, task in self.tasks.running.items():
            self._log.verbose(f"task {task.rank} ({pid}) started")
            cpus = sorted(task.cpus) if task.cpus else "any"
            self._log.debug(f"task {task.rank} runs {os.fsdecode(task.argv[0])!r} on CPUs {cpus}")

    def _fail_to_start(self, error: Exception, notify: bool = True) -> None:
        self._awaits_start = False
        self._start_error = error
        if notify:
            self._stdio.notify_user(describe_error(error))
        self._kill()
        self.reap()

    # Running

    def _signal_all(self, number: int) -> None:
        """While the runtime starts there is no task to take a signal, so one that asks for the end stops the step."""
        self._log.debug(f"sending signal {number} to the tasks")
        if not self._awaits_start:
            self.tasks.signal_all(number)
        elif self._runtime_is_started and number in _ENDING_SIGNALS:
            self.stop(None, self._kill_wait)

    def _apply_state(self, desired: SetStepState) -> None:
        if desired.suspended != self._is_suspended and not self._is_stopping:
            self._is_suspended = desired.suspended
            for _ in range(2):  # the second round catches a child that was forked during the first
                self.tasks.signal_all(signal.SIGSTOP if desired.suspended else signal.SIGCONT)
        self._set_deadline(desired.deadline)
        if desired.stop:
            self.stop(desired.stop, self._kill_wait)

    def _set_deadline(self, deadline: float) -> None:
        """The wall clock is read only here, so that setting that clock later does not move the limit. 0 is none."""
        if self._time_limit:
            self._time_limit.cancel()
        if deadline:
            self._time_limit = self._loop.after(deadline - time.time(), self._on_time_limit)

    def _on_time_limit(self) -> None:
        if not self._is_stopping:
            self._timed_out = True
            self.stop(JobState.TIMEOUT, self._kill_wait)

    def _sample_usage(self) -> None:
        self.tasks.sample()
        self._loop.after(self._local.sample_interval, self._sample_usage)

    def _check_memory(self) -> None:
        if not self._memory_check or not self.tasks.running:
            return
        excess = self._memory_check.find_excess()
        if not excess:
            self._loop.after(self._settings.sample_interval or _MEMORY_CHECK_INTERVAL, self._check_memory)
            return
        self._stdio.notify_user(
            f"{excess.subject} exceeded memory limit ({excess.used} > {excess.limit}), being killed"
        )
        self.tasks.sample()
        self.tasks.exit = OUT_OF_MEMORY
        self._is_stopping = True
        self._memory_failure = "Exceeded job memory limit"
        self._stdio.notify_user(self._memory_failure)
        self._kill()

    # Stopping

    def stop(self, cause: JobState | None, kill_wait: float) -> None:
        """Send SIGTERM now, and SIGKILL after `kill_wait`. If there is a cause, the step's first node announces it."""
        self._loop.after(kill_wait, self._kill)
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._awaits_start:
            self._awaits_start = False
            self.tasks.exit = Exit(0, signal.SIGTERM)
            if cause and self._runtime_is_started and self._local.node_id == 0:
                self._stdio.notify_user(self._cancellation_notice(cause))
            self._stdio.close_srun()  # srun may never answer, and there is no output for it to wait for
            self.reap()
        elif self.tasks.running:
            if cause and self._local.node_id == 0:
                self._stdio.notify_user(self._cancellation_notice(cause))
            self._terminate_tasks()
        elif self._local.is_extern:
            self.reap()

    def _terminate_tasks(self) -> None:
        terminate = partial(self.tasks.signal_all, signal.SIGCONT, signal.SIGTERM)
        grace_left = self._interrupt_time + _INTERRUPT_GRACE - time.monotonic()
        if grace_left > 0:
            self._loop.after(grace_left, terminate)
        else:
            terminate()

    def _cancellation_notice(self, cause: JobState) -> str:
        local = self._local
        what = f"JOB {local.job.id}" if local.is_batch else f"STEP {local.job.id}.{step_label(local.step.id)}"
        when = time.strftime("%Y-%m-%dT%H:%M:%S")
        return f"*** {what} ON {local.context.node} CANCELLED AT {when}{_CANCEL_CAUSES.get(cause, '')} ***"

    def _kill(self) -> None:
        """Send SIGKILL, again and again until the step has ended."""
        self.tasks.signal_all(signal.SIGKILL)
        if self._pending_result:  # srun has had its time to take the last output
            self._report_result()
        else:
            self._loop.after(_KILL_INTERVAL, self._kill)

    # Ending

    def _on_tasks_gone(self) -> None:
        self._log.verbose(f"all tasks have ended, the worst with exit code {self.tasks.exit}")
        self._stdio.close()
        if self._memory_check:
            self._memory_check.close()
        result = self._make_result()
        self.tasks.close()
        self._stdio.attachments.close(then=partial(self._flush_and_report, result))

    def _flush_and_report(self, result: StepResult) -> None:
        self._pending_result = result
        self._stdio.flush_to_srun(then=self._report_result)

    def _make_result(self) -> StepResult:
        """A result that has a `failure` makes the controller stop the step on its other nodes."""
        local = self._local
        exit = self.tasks.exit
        failure = ""
        if self._start_error:
            exit = _LAUNCH_FAILURE if local.is_batch else Exit(1)
            failure = describe_error(self._start_error)
            # A script is one task, so nothing has run if that could not be forked.
            if local.is_batch and getattr(self._start_error, "errno", None) in _NODE_IS_EXHAUSTED:
                return node_failure(local.step.key, f"a batch script cannot be started: {failure}")
        elif local.is_batch:
            failure = self.tasks.exec_error()
        elif self._has_fatal_task_failure() and len(local.step.placement) > 1:
            failure = f"a task on {local.context.node} has failed"
        if self._stdio.output_failure:
            failure = failure or self._stdio.output_failure
            if not exit.status:
                exit = Exit(1)
        if not local.is_batch:  # a script's job must end as OUT_OF_MEMORY, and not as a launch failure
            failure = failure or self._memory_failure or self.tasks.oom_failure
        return StepResult(local.step.key, exit, timed_out=self._timed_out, failure=failure, usage=self.tasks.usage())

    def _report_result(self) -> None:
        self._stdio.close_srun()
        if result := self._pending_result:
            self._pending_result = None
            self._on_result(result)
