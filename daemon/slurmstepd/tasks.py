"""A step's processes on this node, from their start until the last descendant has gone.

Each task is followed by its task epilogs, one after the other. When all of those have ended, whatever they left running
is killed, and then the runtime ends its own processes. The step has ended only when the supervisor has no child at all,
so no process outlives its resources.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from batchyard.client.transport import step_io
from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.conf.values.memory_binding import parse_memory_binding
from batchyard.daemon.slurmstepd import memory_policy, process_tree
from batchyard.daemon.slurmstepd.accounting import GpuUsage, ProcessUsage
from batchyard.daemon.slurmstepd.context import HOOK_OUTPUT_FILE
from batchyard.daemon.slurmstepd.exec import ExecSpec, TaskFds, spawn
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.daemon.slurmstepd.runtimes.base import TaskRuntime
from batchyard.daemon.slurmstepd.stdio.pipes import OutputTail
from batchyard.daemon.slurmstepd.stdio.streams import StepStdio
from batchyard.daemon.slurmstepd.task_children import TaskChildren
from batchyard.sched.model.broadcast import executable_path, libraries_directory
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.step import OUT_OF_MEMORY, step_label, worst_exit
from batchyard.sched.model.telemetry import GpuReadings
from batchyard.sched.model.usage import StepProcess, Usage, merge_usage

if TYPE_CHECKING:
    from batchyard.daemon.slurmstepd.pmix.server_process import PmixServerProcess
    from batchyard.daemon.slurmstepd.snapshot import SnapshotRunner
    from batchyard.daemon.slurmstepd.x11 import X11Forwarder

_USER_EPILOG_TIMEOUT = 5  # seconds
_OOM_CHECK_INTERVAL = 1  # seconds, under --oom-kill-step
_KILL_INTERVAL = 0.02  # seconds between the rounds that kill what the tasks have left


class _RunningEpilog(NamedTuple):
    task: Task
    later_epilogs: list[bytes]


class TaskGroup:
    """`on_end` is called once, when the last process has gone."""

    def __init__(
        self, loop: EventLoop, local: LocalStep, runtime: TaskRuntime, stdio: StepStdio, on_end: Callback
    ) -> None:
        self.running: dict[int, Task] = {}  # by pid
        self.exit = SUCCESS  # the worst so far
        self.oom_failure = ""  # why --oom-kill-step has killed the step
        self.preparation = "preparing the container"  # what the tasks wait for, until they start
        self._loop = loop
        self._local = local
        self._runtime = runtime
        self._stdio = stdio
        self._on_end = on_end
        self._epilogs: dict[int, _RunningEpilog] = {}  # by pid
        self._task_children = TaskChildren(local, self.running)
        self._has_ended = False
        self._kill_timer: Timer | None = None
        self._process_usage = ProcessUsage(local.context.node)
        self._gpu_usage = GpuUsage(local)
        self._hook_output: OutputTail | None = None
        self._snapshot: SnapshotRunner | None = None
        self._pmix: PmixServerProcess | None = None
        self._x11: X11Forwarder | None = None
        # A task that cannot be executed writes the reason into this pipe.
        self._error_reader, self._error_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def prepare(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        """Start what the tasks need, without blocking, and then call one of the two."""
        if self._local.program.pmix:
            self._runtime.start(partial(self._start_pmix_server, on_ready, on_failure), on_failure)
        else:
            self._runtime.start(on_ready, on_failure)

    def start(self) -> None:
        """Raises OSError or ValueError, and some tasks may be running then."""
        self._forward_x11()
        for local_id, task in enumerate(self._local.tasks):
            fds = self._stdio.open_for_task(task.rank)
            if self._local.is_hook:
                self._hook_output = OutputTail(self._loop)
                fds = fds._replace(stdout=self._hook_output.fd, stderr=self._hook_output.fd)
            spec = self._runtime.wrap(self._in_snapshot(self._exec_spec(task, local_id, fds)))
            if self._snapshot:
                self._snapshot.cgroups = spec.cgroups
            pid = spawn(spec, self._error_writer)
            self.running[pid] = task
            self._stdio.close_task_ends()
        self._stdio.on_tasks_started()
        if self._local.oom_kill_step:
            self._watch_for_oom_kills()

    def signal_all(self, *numbers: int) -> None:
        """Send the signals to the tasks and to all that they have started."""
        process_tree.signal_descendants(*numbers, spared=self._runtime.own_pids)

    def reap(self) -> None:
        """Collect the children that have ended, and tell srun which tasks those were."""
        ranks_by_exit: dict[Exit, list[int]] = {}
        has_children = self._wait_for_children(ranks_by_exit)
        for exit, ranks in ranks_by_exit.items():
            self.exit = worst_exit(self.exit, exit)
            self._stdio.send_to_srun(step_io.TasksEnded(tuple(ranks), exit))
        if self.running or self._epilogs or self._has_ended:
            return
        if has_children and self._snapshot and self._snapshot.is_leaving:
            return
        if has_children:
            if not process_tree.kill_children(spared=self._runtime.own_pids):
                self._runtime.stop()
                if self._pmix:
                    self._pmix.stop()
            if self._kill_timer:
                self._kill_timer.cancel()
            self._kill_timer = self._loop.after(_KILL_INTERVAL, self.reap)
        elif not (self._snapshot and self._snapshot.start_leaving()):
            self._has_ended = True
            self._check_oom_kills()
            self._on_end()

    def sample(self) -> None:
        self._process_usage.sample(self.running)

    def record_gpu_readings(self, readings: GpuReadings) -> None:
        self._gpu_usage.record(readings, self.running)

    def usage(self) -> Usage:
        return merge_usage(self._gpu_usage.usage(), self._process_usage.usage())

    def processes(self) -> tuple[StepProcess, ...]:
        """The tasks, and all that they have started."""
        node = self._local.context.node
        pids = process_tree.ProcessTree().descendants(os.getpid(), spared=self._runtime.own_pids)
        ranks = {pid: task.rank for pid, task in self.running.items()}
        return tuple(StepProcess(node, pid, ranks.get(pid)) for pid in pids)

    def exec_error(self) -> str:
        """Why the first task that could not be executed failed; empty if there was none."""
        try:
            reasons = os.read(self._error_reader, 4096)
        except BlockingIOError:
            return ""
        first, _, _ = reasons.decode(errors="backslashreplace").partition("\n")
        return first

    def close(self) -> None:
        os.close(self._error_reader)
        os.close(self._error_writer)
        self._runtime.clean_up()
        if self._pmix:
            self._pmix.clean_up()
        if self._x11:
            self._x11.close()
        if self._snapshot:
            self._snapshot.close()
        output = self._hook_output.close() if self._hook_output else b""
        if output and self.exit.status:  # slurmd will log it
            path = os.path.join(self._local.directory, HOOK_OUTPUT_FILE)
            with contextlib.suppress(OSError), open(path, "wb") as file:
                file.write(output)

    def _start_pmix_server(self, on_ready: Callback, on_failure: Callable[[OSError], object]) -> None:
        from batchyard.daemon.slurmstepd.pmix.server_process import PmixServerProcess  # most steps need none

        self.preparation = "starting the PMIx server"
        self._pmix = PmixServerProcess(self._loop, self._local, self._runtime, self._stdio)
        self._pmix.start(on_ready, on_failure)

    def _forward_x11(self) -> None:
        if display := self._local.program.x11:
            from batchyard.daemon.slurmstepd.x11 import X11Forwarder  # few steps need it

            self._x11 = X11Forwarder(self._loop, self._local, display)
            for task in self._local.tasks:
                task.environment.update(self._x11.variables)

    def _exec_spec(self, task: Task, local_id: int, fds: TaskFds) -> ExecSpec:
        local = self._local
        if fds.pmi is not None:
            task.environment["PMI_FD"] = str(fds.pmi)
        spec = local.exec_spec(task, fds)
        if local.program.bcast_path:
            spec = self._from_broadcast(spec)
        if local.program.mem_bind:
            spec = self._with_memory_binding(spec, task.rank, local_id)
        return spec

    def _from_broadcast(self, spec: ExecSpec) -> ExecSpec:
        """Run the copy that srun --bcast has put on this node."""
        local = self._local
        executable = executable_path(local.program.bcast_path, local.step.key, local.context.node)
        variables = dict(spec.environment)
        if local.program.bcast_has_libraries:
            directories = os.fsdecode(libraries_directory(executable)), variables.get("LD_LIBRARY_PATH")
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, directories))
        return replace(spec, argv=[executable, *spec.argv[1:]], environment=variables)

    def _with_memory_binding(self, spec: ExecSpec, rank: int, local_id: int) -> ExecSpec:
        binding = parse_memory_binding(self._local.program.mem_bind)
        of_task = memory_policy.TaskMemoryBinding(binding, self._local.context.node, rank, local_id)
        variables = memory_policy.with_binding_variables(spec.environment, binding)
        return replace(spec, environment=variables, bind_memory=partial(memory_policy.bind_memory, of_task))

    def _in_snapshot(self, spec: ExecSpec) -> ExecSpec:
        """Only the script is turned to the job's snapshot. Its steps inherit its directory."""
        snapshot = self._local.job.spec.snapshot
        if not (snapshot and self._local.is_batch):
            return spec
        from batchyard.daemon.slurmstepd.snapshot import SnapshotRunner  # slow to import, and few jobs have one

        self._snapshot = SnapshotRunner(self._loop, self._local, snapshot, spec)
        return self._snapshot.script_spec()

    def _wait_for_children(self, ranks_by_exit: dict[Exit, list[int]]) -> bool:
        """Add the tasks that have ended to `ranks_by_exit`. Returns whether any child is left."""
        while True:
            try:
                pid, status, rusage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if task := self.running.pop(pid, None):
                self._process_usage.record_end(task.rank, rusage)
                others = {*self._epilogs, *self._runtime.own_pids}
                if (exit := self._task_children.on_process_end(task, self._exit_of(status), others)) is not None:
                    ranks_by_exit.setdefault(exit, []).append(task.rank)
                    self._on_task_end(task)
            elif epilog := self._epilogs.pop(pid, None):
                self._start_next_epilog(epilog.task, epilog.later_epilogs)
            else:
                self._runtime.own_pids.discard(pid)

    def _on_task_end(self, task: Task) -> None:
        self._stdio.on_task_end(task.rank)
        self._start_next_epilog(task, self._local.task_epilogs)

    def _exit_of(self, wait_status: int) -> Exit:
        code = os.waitstatus_to_exitcode(wait_status)  # negative for a signal
        if code == 0:
            return SUCCESS
        self._check_oom_kills()
        if self.exit == OUT_OF_MEMORY:
            return OUT_OF_MEMORY
        return Exit(code=code) if code > 0 else Exit(signal=-code)

    def _check_oom_kills(self) -> None:
        """If the kernel has killed any of the step's processes, the step is OUT_OF_MEMORY. That is announced once."""
        if self.exit == OUT_OF_MEMORY:
            return
        if kills := self._runtime.oom_kills():
            self.exit = OUT_OF_MEMORY
            step = self._local.step
            events = "event" if kills == 1 else "events"
            self._stdio.notify_user(
                f"Detected {kills} oom_kill {events} in StepId={step.job}.{step_label(step.id)}."
                " Some of the step tasks have been OOM Killed."
            )
            if self._local.oom_kill_step:
                self.oom_failure = f"a process on {self._local.context.node} was killed for lack of memory"
                self.signal_all(signal.SIGKILL)

    def _watch_for_oom_kills(self) -> None:
        """The kernel may kill a task's child, whose end the supervisor does not see."""
        if self.running:
            self._check_oom_kills()
            self._loop.after(_OOM_CHECK_INTERVAL, self._watch_for_oom_kills)

    def _start_next_epilog(self, task: Task, epilogs: list[bytes]) -> None:
        if not epilogs:
            return
        epilog, *later_epilogs = epilogs
        try:
            spec = self._local.epilog_spec(task, epilog, self._stdio.open_null())
            pid = spawn(self._runtime.wrap_epilog(spec))
        except OSError:  # the task's result does not depend on its epilogs
            return
        self._epilogs[pid] = _RunningEpilog(task, later_epilogs)
        if epilog == self._local.program.task_epilog:
            self._loop.after(_USER_EPILOG_TIMEOUT, lambda: self._kill_epilog(pid))

    def _kill_epilog(self, pid: int) -> None:
        if pid in self._epilogs:
            process_tree.send_signal(-pid, signal.SIGKILL)
