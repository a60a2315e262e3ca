"""A step's processes on this node, from their start until the last descendant has gone."""

import contextlib
import os
import signal
from collections.abc import Callable
from functools import reduce

from batchyard.client.wire import stream
from batchyard.client.wire.loop import Loop
from batchyard.daemon.step import confinement, family
from batchyard.daemon.step.context import SCRIPT
from batchyard.daemon.step.plan import Plan, Task
from batchyard.daemon.step.spawn import spawn
from batchyard.daemon.step.streams import Streams
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.step import BATCH
from batchyard.sched.model.usage import Usage, merged, task_usage

_USER_EPILOG_TIME = 5
_SWEEP_PAUSE = 0.02


class Tasks:
    def __init__(self, loop: Loop, plan: Plan, streams: Streams, on_end: Callable[[], object]) -> None:
        self.exit, self.running = SUCCESS, dict[int, Task]()
        self._loop, self._plan, self._streams, self._on_end = loop, plan, streams, on_end
        self._epilogs: dict[int, tuple[Task, list[bytes]]] = {}  # each with those that follow it
        self._peaks: dict[int, dict[str, int]] = {}
        self._cgroup: str | None = None
        self._complaints, self._complain = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._over = False

    def start(self) -> None:
        plan = self._plan
        if plan.step.id == BATCH:
            self._write_script()
        if plan.user:
            held = {path for device in plan.devices for path in device.files}
            self._cgroup = confinement.confine(plan.context, plan.step.key, held)
        os.umask(plan.program.umask & 0o777)
        for task in plan.tasks:
            self.running[spawn(plan, task, self._streams.wire(task), self._cgroup, self._complain)] = task
            self._streams.started()

    def reap(self) -> None:
        """Once the tasks and their epilogs have ended, whatever they left is killed."""
        ended: dict[Exit, list[int]] = {}
        try:
            while (waited := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = waited
                if task := self.running.pop(pid, None):
                    code = os.waitstatus_to_exitcode(status)
                    ended.setdefault(Exit(max(code, 0), max(-code, 0)), []).append(task.rank)
                    self._note(task.rank, family.final_usage(usage))
                    self._streams.task_ended(task.rank)
                    self._next_epilog(task, self._epilog_programs())
                elif pid in self._epilogs:
                    self._next_epilog(*self._epilogs.pop(pid))
            childless = False
        except ChildProcessError:
            childless = True
        for exit, ranks in ended.items():
            self.exit = max(self.exit, exit, key=lambda each: each.status)
            self._streams.tell_srun(stream.TasksEnded(tuple(ranks), exit))
        if self.running or self._epilogs or self._over:
            return
        if childless:
            self._over = True
            self._on_end()
        else:
            family.signal_all(signal.SIGKILL)
            self._loop.after(_SWEEP_PAUSE, self.reap)

    def sample(self) -> None:
        snapshot = family.Family()
        for pid, task in self.running.items():
            self._note(task.rank, snapshot.measure(pid))

    def usage(self) -> Usage:
        node = self._plan.context.node
        each = (
            task_usage(node, rank, peak | {"cpu": peak["user"] + peak["system"]}) for rank, peak in self._peaks.items()
        )
        return reduce(merged, each, Usage())

    def close(self) -> str:
        """Gives the reason why a task could not be started, if there is one."""
        complaint = b""
        with contextlib.suppress(BlockingIOError):
            complaint = os.read(self._complaints, 4096)
        os.close(self._complaints)
        os.close(self._complain)
        if self._cgroup:
            confinement.remove(self._plan.context, self._plan.step.key)
        return complaint.decode(errors="backslashreplace").partition("\n")[0]

    def _note(self, rank: int, values: dict[str, int]) -> None:
        peak = self._peaks.setdefault(rank, {})
        peak |= {name: max(value, peak.get(name, 0)) for name, value in values.items()}

    def _write_script(self) -> None:
        plan = self._plan
        os.chmod(plan.folder, 0o711)
        with open(
            os.path.join(plan.folder, SCRIPT), "xb", opener=lambda path, flags: os.open(path, flags, 0o500)
        ) as file:
            if not os.getuid():
                os.fchown(file.fileno(), plan.job.owner.uid, -1)
            file.write(plan.script)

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
            pid = spawn(self._plan, epilog, self._streams.null(), self._cgroup, -1, prologs=False)
            self._epilogs[pid] = task, programs[1:]
            if programs[0] == self._plan.program.task_epilog:
                self._loop.after(_USER_EPILOG_TIME, lambda: self._cut_short(pid))

    def _cut_short(self, epilog: int) -> None:
        if epilog in self._epilogs:
            family.send(-epilog, signal.SIGKILL)
