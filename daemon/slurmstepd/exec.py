"""Starts one process of a step, from an ExecSpec.

The spec is flat, and is worked out before the fork: each page of memory that the child touches has to be copied, so the
child only reads the spec and makes system calls. All after the fork ends in an exec or an exit. The order matters:

1. As the supervisor's user: a session of its own, its streams, its cgroups, its CPUs and its memory policy.
2. As the job's user: the working directory, the login environment, the task prologs and the resource limits.
3. The step's container, if it has one. The prologs are the node's programs, so they have run outside it.
4. The search for the program, last, since a prolog or an image may change PATH.
"""

import _signal as signal  # type: ignore[import-not-found]  # without the enums, whose pages a child would have to copy
import contextlib
import errno
import fcntl
import os
import pwd
import resource
import termios
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from msgspec import Struct

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.sched.model.environment import Variables, unpack
from batchyard.sched.model.job import Identity

_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT)  # by the supervisor
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python
_LOGIN_TIMEOUT = 20  # seconds
_LOGIN_MARK = b"\0environment\0"  # parts what a profile prints from the environment


class ResourceLimit(NamedTuple):
    resource: int  # such as resource.RLIMIT_NOFILE
    soft: int
    hard: int


class TaskFds(NamedTuple):
    """The supervisor's file descriptors that a process gets."""

    stdin: int
    stdout: int
    stderr: int
    pmi: int | None = None  # keeps its number


class ContainerToJoin(NamedTuple):
    """How a process enters a container that is running."""

    pid: int  # of the process whose namespaces and working directory it takes
    variables: Variables  # the container's own, which replace the process's


class ExecSpec(Struct, frozen=True, kw_only=True, gc=False):
    """All that one process needs."""

    argv: list[bytes]
    environment: Variables
    fds: TaskFds
    user: Identity | None  # None stays the daemon's user
    work_dir: bytes
    requires_work_dir: bool  # or else the process falls back to /tmp
    search_path: bytes  # for an environment without PATH
    resource_limits: Sequence[ResourceLimit]  # only those that differ from the supervisor's
    cpus: set[int] | None  # the kernel's numbers, or None to leave the process unbound
    controlling_terminal: bool  # stdin becomes that, if it is a terminal
    login_environment: bool  # the user's login shell supplies the variables that `environment` lacks
    commands_directory: str  # goes first in the PATH of a login environment
    notices: Sequence[str]  # lines to write to its stderr before anything runs
    prologs: Sequence[bytes]  # task prologs, which run in order and may change the environment
    script_interpreter: bytes | None  # if the program is a batch script: what to blame if it cannot be executed
    prolog_variables: Variables = {}  # for the task prologs alone
    cgroups: Sequence[str] = ()  # the directories of those to join
    container: ContainerToJoin | None = None
    bind_memory: Callable[[], None] | None = None  # called in the child, once it has its CPUs
    prepare_work_dir: Callable[[], None] | None = None  # called in the child, as the user; a snapshot needs it


def spawn(spec: ExecSpec, error_fd: int | None = None) -> int:
    """Fork and execute the process, and return its pid.

    If it cannot be executed, the child writes the reason to its stderr and to `error_fd`, and exits with the errno.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)  # until the child has dropped the supervisor's handlers
    try:
        if pid := os.fork():
            return pid
        try:
            _set_up_child(spec)
            _execute(spec)
        except BaseException as error:
            _exit_with_error(error, error_fd)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


@contextlib.contextmanager
def acting_as(user: Identity | None) -> Iterator[None]:
    """Let the supervisor open a user's files with that user's rights alone."""
    if not user or not _must_switch_to(user):
        yield
        return
    own_gid = os.getegid()
    own_groups = os.getgroups()
    os.setgroups(user.groups)
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def become(user: Identity | None) -> None:
    """Give a child of the supervisor the user's rights, for good."""
    if user and _must_switch_to(user):
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)


def _must_switch_to(user: Identity) -> bool:
    """Raises OSError if this process would have to, and cannot."""
    if os.getuid() != 0:
        if user.uid != os.getuid():
            raise OSError(f"slurmd is not run by root, so it cannot start a job of {user.name}")
        return False
    return user.uid != 0 or user.gid != os.getgid() or set(user.groups) != set(os.getgroups())


def _set_up_child(spec: ExecSpec) -> None:
    signal.set_wakeup_fd(-1)
    for number in _HANDLED_SIGNALS + _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()

    os.dup2(spec.fds.stdin, 0)
    os.dup2(spec.fds.stdout, 1)
    os.dup2(spec.fds.stderr, 2)
    if spec.fds.pmi is not None:
        os.set_inheritable(spec.fds.pmi, True)
    if spec.controlling_terminal and os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    for cgroup in spec.cgroups:
        cgroups.join(cgroup)
    if spec.cpus:
        try:
            os.sched_setaffinity(0, spec.cpus)
        except OSError:
            os.write(2, f"slurmstepd: error: cannot bind to the CPUs {sorted(spec.cpus)}; not binding\n".encode())
    if spec.bind_memory:
        spec.bind_memory()

    become(spec.user)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if spec.prepare_work_dir:
        spec.prepare_work_dir()
    _enter_work_dir(spec)


def _enter_work_dir(spec: ExecSpec) -> None:
    try:
        os.chdir(spec.work_dir)
    except OSError as error:
        problem = f"couldn't chdir to `{os.fsdecode(spec.work_dir)}': {error.strerror}"
        if spec.requires_work_dir:
            raise OSError(error.errno, problem) from None
        os.write(2, os.fsencode(f"slurmstepd: error: {problem}: going to /tmp instead\n"))
        os.chdir("/tmp")


def _execute(spec: ExecSpec) -> NoReturn:
    variables = spec.environment
    variables["SLURM_TASK_PID"] = str(os.getpid())
    if spec.login_environment:
        variables = _login_environment() | variables
        variables["PATH"] = f"{spec.commands_directory}:{variables.get('PATH', os.defpath)}"
    for notice in spec.notices:
        os.write(2, f"{notice}\n".encode())
    for prolog in spec.prologs:
        _run_task_prolog(prolog, variables, spec.prolog_variables)
    for limit in spec.resource_limits:
        resource.setrlimit(limit.resource, (limit.soft, limit.hard))
    if spec.container:
        _enter_container(spec.container, variables)

    name = spec.argv[0]
    search_path = os.fsencode(variables.get("PATH", "")) or spec.search_path or os.fsencode(os.defpath)
    try:
        os.execve(_find_program(name, search_path), spec.argv, variables)
    except OSError as error:
        if spec.script_interpreter is None:
            what = f"execve(): {os.fsdecode(name)}"
        else:
            what = f"cannot run the batch script with its interpreter {os.fsdecode(spec.script_interpreter)}"
        raise OSError(error.errno, f"{what}: {error.strerror}") from None


def _enter_container(container: ContainerToJoin, variables: Variables) -> None:
    try:
        linux.join_namespaces(container.pid)
    except OSError as error:
        raise OSError(error.errno, f"cannot enter the container: {error.strerror}") from None
    variables |= container.variables
    variables["PWD"] = os.getcwd()


def _find_program(name: bytes, search_path: bytes) -> bytes:
    """The working directory is the last resort. If the program is not there either, execve will say so."""
    if not name:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if b"/" in name:
        return name
    for directory in search_path.split(b":"):
        path = os.path.join(directory, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    return os.path.join(b".", name)


def _exit_with_error(error: BaseException, error_fd: int | None) -> NoReturn:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    if error_fd is not None:
        with contextlib.suppress(OSError):
            os.write(error_fd, os.fsencode(f"{text}\n"))
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"slurmstepd: error: {text}\n"))
    os._exit(getattr(error, "errno", None) or 1)


def _run_task_prolog(prolog: bytes, variables: Variables, prolog_variables: Variables) -> None:
    """Its output may set and unset the task's variables, and print to the task's stdout."""
    import subprocess  # slow to import, and most tasks have no prolog

    try:
        done = subprocess.run(
            [prolog],
            env=variables | prolog_variables | {"SLURM_SCRIPT_CONTEXT": "prolog_task"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        raise OSError(error.errno, f"cannot run the task prolog {os.fsdecode(prolog)}: {error.strerror}") from None
    for line in os.fsdecode(done.stdout).splitlines():
        verb, _, argument = line.strip().partition(" ")
        name, equals, value = argument.strip().partition("=")
        if verb == "print":
            os.write(1, os.fsencode(f"{argument}\n"))
        elif verb == "export" and name and equals:
            variables[name.strip()] = value
        elif verb == "unset":
            variables.pop(name, None)
    if done.returncode:
        raise OSError(f"the task prolog {os.fsdecode(prolog)} failed with status {done.returncode}")


def _login_environment() -> Variables:
    """What the user's login shell sets; only the basic variables if that shell fails or hangs."""
    import subprocess  # slow to import, and few jobs ask for this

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
    try:
        done = subprocess.run(
            argv, executable=shell, env=basic, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOGIN_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return basic
    _, _, packed = done.stdout.partition(_LOGIN_MARK)
    return basic | unpack(packed)
