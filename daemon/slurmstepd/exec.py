"""Starts one process as the job's user. All after the fork runs in the child, and ends in an exec or an exit."""

import _signal as signal  # type: ignore[import-not-found]  # without the enums, whose pages a child would have to copy
import contextlib
import errno
import fcntl
import os
import pwd
import resource
import termios
from collections.abc import Iterator
from typing import NoReturn

from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.sched.model.environment import Variables, unpack
from batchyard.sched.model.job import Identity
from batchyard.sched.model.step import BATCH

_HANDLED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT)
_LIMITS = {name[7:].lower(): number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
_LOGIN_TIMEOUT = 20
_LOGIN_MARK = b"\0environment\0"


def _must_switch(user: Identity) -> bool:
    if os.getuid() and user.uid != os.getuid():
        raise OSError(f"slurmd is not run by root, so it cannot start a job of {user.name}")
    return not os.getuid() and (user.uid, user.gid, set(user.groups)) != (0, os.getgid(), set(os.getgroups()))


@contextlib.contextmanager
def acting_as(user: Identity | None) -> Iterator[None]:
    """So that a user's files are opened with that user's rights alone."""
    if not user or not _must_switch(user):
        yield
        return
    gid, groups = os.getegid(), os.getgroups()
    os.setgroups(user.groups)
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def spawn(
    plan: LocalStep, task: Task, fds: list[int], folders: list[str], complaints: int, prologs: bool = True
) -> int:
    """`fds` are the three streams, and any that keep their number. `folders` are the cgroups that it joins.

    Why it could not start goes to `complaints`.
    """
    limits = _limits(plan)  # here, because each page that the child touches has to be copied
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)  # until the child has dropped our handlers
    try:
        if pid := os.fork():
            return pid
        try:
            _become(plan, task, fds, folders)
            _execute(plan, task, prologs, limits)
        except BaseException as error:
            _give_up(error, complaints)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _give_up(error: BaseException, complaints: int) -> NoReturn:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    for fd, line in ((complaints, f"{text}\n"), (2, f"slurmstepd: error: {text}\n")):
        with contextlib.suppress(OSError):
            os.write(fd, os.fsencode(line))
    os._exit(getattr(error, "errno", None) or 1)


def _become(plan: LocalStep, task: Task, fds: list[int], folders: list[str]) -> None:
    signal.set_wakeup_fd(-1)
    for number in (*_HANDLED, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    for target, fd in enumerate(fds):
        os.dup2(fd, target) if target < 3 else os.set_inheritable(fd, True)
    if plan.program.terminal and os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for folder in folders:
        cgroups.join(folder)
    if task.cpus:
        try:
            os.sched_setaffinity(0, task.cpus)
        except OSError:
            os.write(2, f"slurmstepd: error: cannot bind to the CPUs {sorted(task.cpus)}; not binding\n".encode())
    if plan.user and _must_switch(plan.user):
        os.setgroups(plan.user.groups)
        os.setgid(plan.user.gid)
        os.setuid(plan.user.uid)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _enter(plan)


def _enter(plan: LocalStep) -> None:
    try:
        os.chdir(plan.work_dir)
    except OSError as error:
        problem = f"couldn't chdir to `{os.fsdecode(plan.work_dir)}': {error.strerror}"
        if plan.step.id == BATCH:
            raise OSError(error.errno, problem) from None
        os.write(2, os.fsencode(f"slurmstepd: error: {problem}: going to /tmp instead\n"))
        os.chdir("/tmp")


def _execute(plan: LocalStep, task: Task, prologs: bool, limits: list[tuple[int, tuple[int, int]]]) -> NoReturn:
    program, variables = plan.program, task.environment
    variables["SLURM_TASK_PID"] = str(os.getpid())
    if program.login_environment:
        variables = _login_environment() | variables
        variables["PATH"] = f"{plan.context.commands}:{variables.get('PATH', os.defpath)}"
    if plan.user and prologs:
        for remark in task.remarks:
            os.write(2, f"{remark}\n".encode())
        for prolog in filter(None, (os.fsencode(plan.context.settings.task_prolog), program.task_prolog)):
            _run_task_prolog(prolog, variables)
    for limit in limits:
        resource.setrlimit(*limit)
    name = task.argv[0]
    folders = (os.fsencode(variables.get("PATH", "")) or program.search_path or os.fsencode(os.defpath)).split(b":")
    candidates = [name] if b"/" in name else [os.path.join(folder, name) for folder in (*folders, b".")]
    path = next((path for path in candidates if os.access(path, os.X_OK) and not os.path.isdir(path)), candidates[-1])
    try:
        if not name:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        os.execve(path, task.argv, variables)
    except OSError as error:
        what = f"execve(): {os.fsdecode(name)}"
        if plan.step.id == BATCH:
            interpreter = plan.script[2:].partition(b"\n")[0].strip()
            what = f"cannot run the batch script with its interpreter {os.fsdecode(interpreter)}"
        raise OSError(error.errno, f"{what}: {error.strerror}") from None


def _limits(plan: LocalStep) -> list[tuple[int, tuple[int, int]]]:
    """Those that must change."""
    settings, changes = plan.context.settings, []
    wanted = plan.program.propagate or (("all",) if settings.propagate_limits_except else settings.propagate_limits)
    excepted = () if plan.program.propagate else settings.propagate_limits_except
    for name, soft in plan.program.limits.items():
        if ("all" in wanted or name in wanted) and name not in excepted and name in _LIMITS:
            ours, hard = resource.getrlimit(_LIMITS[name])
            if soft != ours:
                changes.append((_LIMITS[name], (soft if hard < 0 or 0 <= soft <= hard else hard, hard)))
    return changes


def _run_task_prolog(prolog: bytes, variables: Variables) -> None:
    """Its output may set and unset the task's variables, and print to the task's stdout."""
    import subprocess

    try:
        done = subprocess.run(
            [prolog],
            env=variables | {"SLURM_SCRIPT_CONTEXT": "prolog_task"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        raise OSError(error.errno, f"cannot run the task prolog {os.fsdecode(prolog)}: {error.strerror}") from None
    for line in os.fsdecode(done.stdout).splitlines():
        verb, _, rest = line.strip().partition(" ")
        name, equals, value = rest.strip().partition("=")
        if verb == "print":
            os.write(1, os.fsencode(f"{rest}\n"))
        elif verb == "export" and name and equals:
            variables[name.strip()] = value
        elif verb == "unset":
            variables.pop(name, None)
    if done.returncode:
        raise OSError(f"the task prolog {os.fsdecode(prolog)} failed with status {done.returncode}")


def _login_environment() -> Variables:
    import subprocess

    try:
        user = pwd.getpwuid(os.getuid())
    except KeyError:
        return {}
    shell = user.pw_shell or "/bin/sh"
    basic = {
        "HOME": user.pw_dir,
        "USER": user.pw_name,
        "LOGNAME": user.pw_name,
        "SHELL": shell,
        "PATH": "/usr/local/bin:/usr/bin:/bin",
    }
    argv = [f"-{os.path.basename(shell)}", "-c", r"printf '\0environment\0'; env -0"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            argv, executable=shell, env=basic, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOGIN_TIMEOUT
        )
        return basic | unpack(done.stdout.partition(_LOGIN_MARK)[2])
    return basic
