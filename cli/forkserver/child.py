"""A child of the fork server: it becomes the caller, and runs the ordinary command.

That is what su does, so the child takes the caller's identity from the kernel alone, and drops to it before it reads a
byte. It declines any command that would behave differently here than in the launcher's own process. To decline, it
closes the connection, and the launcher then runs the command itself.

A child whose command has succeeded cleans up, and may then be given another command of the same caller.
"""

import contextlib
import fcntl
import gc
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.cli import launcher
from batchyard.cli.common import caller
from batchyard.cli.entry import PROGRAMS, fill_closed_streams, run
from batchyard.client.transport import job_namespace
from batchyard.client.transport.channel import peer_credentials, peer_groups

_NAMESPACE_LINKS = ("ns/mnt", "ns/user", "ns/pid", "ns/uts", "root")  # under /proc/PID
_RESOURCE_LIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
_HANDLED_SIGNALS = [getattr(signal, name) for name in (*launcher.FORWARDED_SIGNALS, "SIGTTIN", "SIGWINCH")]
_MAX_REQUEST_BYTES = 16 << 20
_REQUEST_TIMEOUT = 10  # seconds
_PASSED_FDS = 4  # the three streams, and the working directory

# An argument with one of these in it names a descriptor of the launcher's.
_LAUNCHER_FILES = ("/dev/fd", "/dev/std", "/dev/tty", "/proc/self", "--export-f")
# With one of these, srun uses the terminal or runs a program of the user's, which must descend from the launcher.
_DECLINED_SRUN_OPTIONS = ("--pro", "--epi", "--pty", "--bca")
_DECLINED_SRUN_VARIABLES = {b"SLURM_PROLOG", b"SLURM_EPILOG", b"SLURM_BCAST"}

_Namespaces = list[tuple[int, int]]  # the device and the inode of each of _NAMESPACE_LINKS


class CallerCredentials(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]

    @classmethod
    def of_socket(cls, sock: socket.socket) -> "CallerCredentials":
        peer = peer_credentials(sock)
        return cls(peer.uid, peer.gid, peer_groups(sock))

    def assume(self) -> bool:
        """Take these credentials if this process is root. Returns whether it has exactly them now."""
        if os.getuid() == 0:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)
        return self.uid == os.getuid() and self.gid == os.getgid() and set(self.groups) == set(os.getgroups())


class _LauncherRequest(NamedTuple):
    installation: str  # the path of the launcher's module
    argv: list[str]
    environment: dict[bytes, bytes]
    umask: int
    fds: list[int]

    @property
    def program(self) -> str:
        return os.path.basename(self.argv[0])


def serve(conf: str, declined: list[str], connections: Iterator[socket.socket]) -> None:
    """Run one command for each connection. Returning ends this process."""
    fill_closed_streams()
    null = os.open(os.devnull, os.O_RDWR)
    accepted_namespaces = _accepted_namespaces(conf)
    own_fds = _open_fds()
    gc.freeze()
    _reset_signals()
    for sock in connections:
        try:
            request = _accept_command(sock, accepted_namespaces, declined)
        except (OSError, ValueError, EOFError, TypeError):
            return
        if not request:
            return
        try:
            status = run(request.program, request.argv[1:])
        except KeyboardInterrupt:  # without a status, the launcher dies of the signal that it passed on
            return
        for fd in range(3):  # so that whoever reads the streams sees their end as soon as the launcher has gone
            os.dup2(null, fd)
        fcntl.fcntl(sock, fcntl.F_SETFL, 0)  # the launcher's exit no longer kills this process
        sock.send(bytes([status & 255]))
        if status or "zmq" in sys.modules:  # a failure may leave output in a buffer, and a tunnel leaves threads
            return
        _clean_up(own_fds)


def _accept_command(
    sock: socket.socket, accepted_namespaces: list[_Namespaces], declined: list[str]
) -> _LauncherRequest | None:
    """Take the launcher's place, and return its request; or return None, to decline."""
    sock.send(launcher.READY)
    launcher_pid = peer_credentials(sock).pid
    if _namespaces_of(launcher_pid) not in accepted_namespaces:
        return None
    if not CallerCredentials.of_socket(sock).assume():
        return None
    request = _receive_request(sock)
    if not _can_run_here(request, declined):
        return None
    _adopt_process_state(request, launcher_pid)
    _die_with_launcher(sock)
    sock.sendall(launcher.ACCEPTED + os.getpid().to_bytes(4))
    return request


def _accepted_namespaces(conf: str) -> list[_Namespaces]:
    """This process's own, and those of a virtual cluster's jobs, which differ from them only in /etc/hosts."""
    accepted = [_namespaces_of("self")]
    job_pid = job_namespace.find_member(conf)
    if job_pid:
        with contextlib.suppress(OSError):
            accepted.append(_namespaces_of(job_pid))
    return accepted


def _namespaces_of(process: int | str) -> _Namespaces:
    statuses = [os.stat(f"/proc/{process}/{link}") for link in _NAMESPACE_LINKS]
    return [(status.st_dev, status.st_ino) for status in statuses]


def _receive_request(sock: socket.socket) -> _LauncherRequest:
    signal.alarm(_REQUEST_TIMEOUT)  # which ends this process
    length, fds, _, _ = socket.recv_fds(sock, 4, _PASSED_FDS)
    data = sock.recv(min(int.from_bytes(length), _MAX_REQUEST_BYTES), socket.MSG_WAITALL)
    installation, argv, environment, umask = marshal.loads(data)
    signal.alarm(0)
    return _LauncherRequest(installation, list(map(os.fsdecode, argv)), environment, umask, fds)


def _can_run_here(request: _LauncherRequest, declined: list[str]) -> bool:
    if len(request.fds) != _PASSED_FDS or request.program not in PROGRAMS or request.program in declined:
        return False
    if not os.path.samefile(request.installation, launcher.__file__):
        return False
    if any(name in argument for argument in request.argv for name in _LAUNCHER_FILES):
        return False
    return not (request.program == "srun" and _srun_needs_own_process(request))


def _srun_needs_own_process(request: _LauncherRequest) -> bool:
    stdin = request.fds[0]
    if os.isatty(stdin) or _DECLINED_SRUN_VARIABLES & request.environment.keys():
        return True
    return any(argument.startswith(_DECLINED_SRUN_OPTIONS) for argument in request.argv)


def _adopt_process_state(request: _LauncherRequest, launcher_pid: int) -> None:
    """Take the launcher's directory, streams, limits, priority, umask, environment and arguments."""
    *streams, directory = request.fds
    os.fchdir(directory)
    os.close(directory)
    for target, fd in enumerate(streams):
        os.dup2(fd, target)
        os.close(fd)
    for limit in _RESOURCE_LIMITS:
        launcher_soft, _ = resource.prlimit(launcher_pid, limit)
        _, own_hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (launcher_soft, own_hard))
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, launcher_pid))
    os.umask(request.umask)
    os.environb.clear()
    os.environb.update(request.environment)
    time.tzset()
    sys.argv = request.argv
    caller.launcher_pid = launcher_pid
    # A new object, so that nothing of the last command's input is left in its buffer.
    sys.stdin = open(0, closefd=False, errors="surrogateescape")  # noqa: SIM115


def _die_with_launcher(sock: socket.socket) -> None:
    """Have the kernel kill this process when the launcher's end closes. Raises EOFError if it already has."""
    fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sock, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)
    readable, _, _ = select.select([sock], [], [], 0)
    if readable:
        raise EOFError


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in _HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _open_fds() -> set[int]:
    """Without the descriptor that the listing itself had open."""
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")}


def _clean_up(own_fds: set[int]) -> None:
    """Close what the command left open, as its exit would have."""
    _reset_signals()
    # Sockets are closed through their objects, which would else close a reused descriptor when they are collected.
    for sock in [each for each in gc.get_objects() if isinstance(each, socket.socket)]:
        sock.close()
    gc.collect()
    for fd in _open_fds() - own_fds:
        os.close(fd)
    os.chdir("/")
