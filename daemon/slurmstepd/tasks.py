"""A step's processes on this node, from their start until the last descendant has gone."""

import contextlib
import os
import signal
from collections.abc import Callable
from functools import reduce

from batchyard.client.transport import step_io
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.accounting import GpuUsage
from batchyard.daemon.slurmstepd.containment.confinement import StepConfinement
from batchyard.daemon.slurmstepd.context import HOOK_OUTPUT
from batchyard.daemon.slurmstepd.exec import spawn
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.daemon.slurmstepd.stdio.files import denied_devices
from batchyard.daemon.slurmstepd.stdio.pipes import OutputReader
from batchyard.daemon.slurmstepd.stdio.streams import StepStdio
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.step import HOOKS, OUT_OF_MEMORY, step_label, worst_exit
from batchyard.sched.model.usage import Usage, merge_usage, task_usage

_USER_EPILOG_TIME = 5
_SWEEP_PAUSE = 0.02
_HOOK_OUTPUT_KEPT = 4096  # bytes


class _HookOutput:
    """The end of what a prolog or epilog writes to its two streams."""

    def __init__(self, loop: EventLoop) -> None:
        ours, self.fd = os.pipe()
        self._reader = OutputReader(loop, ours, self._keep)
        self._tail = b""

    def _keep(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_HOOK_OUTPUT_KEPT:]

    def close(self) -> bytes:
        os.close(self.fd)
        self._reader.drain()
        self._reader.close()
        return self._tail


class TaskGroup:
    def __init__(self, loop: EventLoop, plan: LocalStep, streams: StepStdio, on_end: Callable[[], object]) -> None:
        self.exit, self.running = SUCCESS, dict[int, Task]()
        self.gauge = GpuUsage(plan)
        self._loop, self._plan, self._streams, self._on_end = loop, plan, streams, on_end
        self._epilogs: dict[int, tuple[Task, list[bytes]]] = {}  # each with those that follow it
        self._peaks: dict[int, dict[str, int]] = {}
        self._confinement = StepConfinement(plan.context, plan.step.key)
        self._complaints, self._complain = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._over = False
        self._hook_output: _HookOutput | None = None

    def confine(self) -> None:
        plan = self._plan
        if plan.user and (plan.context.hierarchies or plan.context.confinement):
            self._confinement.make(plan.job_share.resources, plan.share.resources, denied_devices(plan))

    def start(self) -> None:
        plan = self._plan
        os.umask(plan.program.umask & 0o777)
        for task in plan.tasks:
            fds = self._streams.wire(task)
            if plan.step.id in HOOKS:
                self._hook_output = _HookOutput(self._loop)
                fds = [fds[0], self._hook_output.fd, self._hook_output.fd]
            self.running[spawn(plan, task, fds, self._confinement.folders, self._complain)] = task
            self._streams.started()

    def reap(self) -> None:
        """Once the tasks and their epilogs have ended, whatever they left is killed."""
        ended: dict[Exit, list[int]] = {}
        try:
            while (waited := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = waited
                if task := self.running.pop(pid, None):
                    ended.setdefault(self._exit_of(status), []).append(task.rank)
                    self._note(task.rank, process_tree.final_usage(usage))
                    self._streams.task_ended(task.rank)
                    self._next_epilog(task, self._epilog_programs())
                elif pid in self._epilogs:
                    self._next_epilog(*self._epilogs.pop(pid))
            childless = False
        except ChildProcessError:
            childless = True
        for exit, ranks in ended.items():
            self.exit = worst_exit(self.exit, exit)
            self._streams.tell_srun(step_io.TasksEnded(tuple(ranks), exit))
        if self.running or self._epilogs or self._over:
            return
        if childless:
            self._over = True
            self._out_of_memory()
            self._on_end()
        else:
            process_tree.kill_children()
            self._loop.after(_SWEEP_PAUSE, self.reap)

    def sample(self) -> None:
        snapshot = process_tree.ProcessTree()
        for pid, task in self.running.items():
            self._note(task.rank, snapshot.measure(pid))

    def usage(self) -> Usage:
        node = self._plan.context.node
        each = (
            task_usage(node, rank, peak | {"cpu": peak["user"] + peak["system"]}) for rank, peak in self._peaks.items()
        )
        return reduce(merge_usage, each, self.gauge.usage())

    def close(self) -> str:
        """Gives the reason why a task could not be started, if there is one."""
        complaint = b""
        with contextlib.suppress(BlockingIOError):
            complaint = os.read(self._complaints, 4096)
        os.close(self._complaints)
        os.close(self._complain)
        self._confinement.remove()
        if self._hook_output and (output := self._hook_output.close()) and self.exit.status:
            with contextlib.suppress(OSError), open(os.path.join(self._plan.folder, HOOK_OUTPUT), "wb") as file:
                file.write(output)
        return complaint.decode(errors="backslashreplace").partition("\n")[0]

    def _exit_of(self, status: int) -> Exit:
        code = os.waitstatus_to_exitcode(status)
        return OUT_OF_MEMORY if code and self._out_of_memory() else Exit(max(code, 0), max(-code, 0))

    def _out_of_memory(self) -> bool:
        """Whether the kernel has killed any process of the step for it, which is announced once."""
        if self.exit != OUT_OF_MEMORY and (kills := self._confinement.oom_kills()):
            self.exit, step = OUT_OF_MEMORY, self._plan.step
            self._streams.remark(
                f"Detected {kills} oom_kill event{'s' * (kills > 1)} in StepId={step.job}.{step_label(step.id)}."
                " Some of the step tasks have been OOM Killed."
            )
        return self.exit == OUT_OF_MEMORY

    def _note(self, rank: int, values: dict[str, int]) -> None:
        peak = self._peaks.setdefault(rank, {})
        peak |= {name: max(value, peak.get(name, 0)) for name, value in values.items()}

    def _epilog_programs(self) -> list[bytes]:
        plan = self._plan
        return (
            list(filter(None, (plan.program.task_epilog, os.fsencode(plan.context.settings.task_epilog))))
            if plan.user
            else []
        )

    def _next_epilog(self, task: Task, programs: list[bytes]) -> None:
        if not programs:
            return
        epilog = Task(task.rank, programs[:1], task.environment | {"SLURM_SCRIPT_CONTEXT": "epilog_task"})
        with contextlib.suppress(OSError):
            pid = spawn(self._plan, epilog, self._streams.null(), self._confinement.folders, -1, prologs=False)
            self._epilogs[pid] = task, programs[1:]
            if programs[0] == self._plan.program.task_epilog:
                self._loop.after(_USER_EPILOG_TIME, lambda: self._cut_short(pid))

    def _cut_short(self, epilog: int) -> None:
        if epilog in self._epilogs:
            process_tree.send(-epilog, signal.SIGKILL)
