"""A batch script's use of the frozen copy that `sbatch --snapshot` has made. client/snapshot/lifetime.py has the rules.

The copy and its store belong to the job's user, who could have put anything there. So the supervisor only holds the
manifest open, for its lock. All other work is done with the user's rights, in processes of the step, which the step's
limits and signals reach:

1. The script's own process enters the copy, before it is executed.
2. While the script runs, a short-lived child now and then refreshes the links between the copy and the work tree.
3. When the last process has gone, a child leaves the copy. Only then does the step end, and release its dependents.
"""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.client.snapshot import lifetime
from batchyard.client.snapshot.git import Git
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.daemon.slurmstepd.exec import ExecSpec, acting_as, become
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.sched.model.snapshot import Snapshot

# In seconds. The wait doubles from the first to the longest.
_FIRST_REFRESH_WAIT = 1
_LONGEST_REFRESH_WAIT = 30


class SnapshotRunner:
    def __init__(self, loop: EventLoop, local: LocalStep, snapshot: Snapshot, script: ExecSpec) -> None:
        """Raises OSError if the snapshot is gone."""
        self.is_leaving = False
        self.cgroups: Sequence[str] = ()  # the script's; git runs programs that the user chooses
        self._loop = loop
        self._local = local
        self._snapshot = snapshot
        self._script = script
        self._git = Git(script.environment)
        self._refresher_pid: int | None = None  # of the latest
        try:
            with acting_as(local.user):
                self._work_dir = os.path.realpath(script.work_dir)
                self._manifest_fd = os.open(snapshot.manifest, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise OSError(f"cannot open the job's snapshot: {_describe(error)}") from None
        self._stderr = os.dup(script.fds.stderr)
        self._timer = loop.after(_FIRST_REFRESH_WAIT, partial(self._refresh, _FIRST_REFRESH_WAIT))

    def script_spec(self) -> ExecSpec:
        """The script's spec, to run it in the copy."""
        work_dir = self._snapshot.path_in_copy(self._work_dir)
        environment = self._script.environment | {"PWD": os.fsdecode(work_dir)}
        return replace(self._script, work_dir=work_dir, environment=environment, prepare_work_dir=self._enter)

    def start_leaving(self) -> bool:
        """Once no process is left. Returns whether it has started a child, which the caller then waits for."""
        if self.is_leaving:
            return False
        self.is_leaving = True
        self._timer.cancel()
        return self._fork(self._leave) is not None

    def close(self) -> None:
        os.close(self._manifest_fd)
        os.close(self._stderr)

    def _enter(self) -> None:
        try:
            lifetime.enter(self._snapshot, self._manifest_fd, self._work_dir, self._git)
        except (OSError, Failure) as error:
            raise OSError(f"cannot enter the job's snapshot: {_describe(error)}") from None

    def _refresh(self, last_wait: float) -> None:
        if self._refresher_pid is None or not os.path.exists(f"/proc/{self._refresher_pid}"):
            self._refresher_pid = self._fork(self._refresh_links)
        wait = min(2 * last_wait, _LONGEST_REFRESH_WAIT)
        self._timer = self._loop.after(wait, partial(self._refresh, wait))

    def _refresh_links(self) -> list[str]:
        try:
            return lifetime.refresh(self._snapshot, self._manifest_fd, self._local.job.id, self._git)
        except (OSError, Failure):  # jobs change the copy meanwhile; a fault that lasts is told when the job leaves
            return []

    def _leave(self) -> list[str]:
        try:
            return lifetime.leave(self._snapshot, self._manifest_fd, self._local.job.id, self._git)
        except (OSError, Failure) as error:
            return [f"the job's new files stay in {os.fsdecode(self._snapshot.directory)}: {_describe(error)}"]

    def _fork(self, work: Callable[[], list[str]]) -> int | None:
        """Returns the child's pid, or None if there can be none. Whatever a child leaves undone, a later one does."""
        try:
            pid = os.fork()
        except OSError:
            return None
        if pid:
            return pid
        try:
            self._work_as_user(work)
        except Exception as error:
            self._tell_user(f"{type(error).__name__}: {error}")
        finally:
            os._exit(0)  # the child must never return to the supervisor's loop

    def _work_as_user(self, work: Callable[[], list[str]]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a cancelled job's files are returned too
        os.setsid()
        for cgroup in self.cgroups:
            cgroups.join(cgroup)
        become(self._local.user)
        for notice in work():
            self._tell_user(notice)

    def _tell_user(self, notice: str) -> None:
        os.write(self._stderr, os.fsencode(f"slurmstepd: snapshot: {notice}\n"))


def _describe(error: OSError | Failure) -> str:
    if isinstance(error, Failure):
        return ": ".join(error.lines)
    return f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)
