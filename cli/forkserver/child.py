"""A child of the warm process: becomes the caller, and runs the ordinary command. Since that is what su does, it
takes who the caller is from the kernel alone, and drops to that before it reads a byte."""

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

_SHARED = ("ns/mnt", "ns/user", "ns/pid", "ns/uts", "root")
_LIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
_USED_SIGNALS = [getattr(signal, name) for name in (*launcher.FORWARDED, "SIGTTIN", "SIGWINCH")]
_LARGEST_REQUEST = 16 << 20
_REQUEST_TIMEOUT = 10
# These name the launcher's own descriptors, or run a program of the user's, which must descend from the launcher.
_OWN_FILES = ("/dev/fd", "/dev/std", "/dev/tty", "/proc/self", "--export-f")
_SRUN_OPTIONS = ("--pro", "--epi", "--pty")
_SRUN_VARIABLES = {b"SLURM_PROLOG", b"SLURM_EPILOG"}


class Sources:
    """The files of our modules, as they were when they were imported."""

    def __init__(self) -> None:
        modules = (module for name, module in sys.modules.items() if name.startswith("batchyard."))
        paths = [str(module.__file__) for module in modules]
        # An installer replaces every file, and only in a checkout does one change alone.
        self._paths = [launcher.__file__] if "-packages" in launcher.__file__ else paths
        self._stamps = self._read()

    def changed(self) -> bool:
        return self._read() != self._stamps

    def _read(self) -> list[tuple[int, int]] | None:
        try:
            return [(status.st_ino, status.st_mtime_ns) for status in map(os.stat, self._paths)]
        except OSError:
            return None


class Caller(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]

    @classmethod
    def at(cls, sock: socket.socket) -> "Caller":
        return cls(*peer_credentials(sock)[1:], peer_groups(sock))

    def become(self) -> bool:
        if os.getuid() == 0:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)
        return (self.uid, self.gid, set(self.groups)) == (os.getuid(), os.getgid(), set(os.getgroups()))


def serve(conf: str, declined: list[str], connections: Iterator[socket.socket]) -> None:
    """Closing a connection without a word makes its launcher run the command itself."""
    fill_closed_streams()
    null = os.open(os.devnull, os.O_RDWR)
    views = _accepted_views(conf)
    kept = _open_fds()
    gc.freeze()
    _reset_signals()
    for sock in connections:
        try:
            sock.send(launcher.READY)
            pid = peer_credentials(sock)[0]
            if _view(pid) not in views or not Caller.at(sock).become() or not (argv := _take_over(sock, pid, declined)):
                return
            _end_with(sock)
            sock.sendall(launcher.ACCEPTED + os.getpid().to_bytes(4))
        except (OSError, ValueError, EOFError, TypeError):
            return
        try:
            status = run(os.path.basename(argv[0]), argv[1:])
        except KeyboardInterrupt:  # without a status, the launcher dies of the signal that it passed on
            return
        for fd in range(3):  # so that whoever reads them sees their end as soon as the launcher has gone
            os.dup2(null, fd)
        fcntl.fcntl(sock, fcntl.F_SETFL, 0)
        sock.send(bytes([status & 255]))
        if status or "zmq" in sys.modules:  # a failure may leave output in a buffer, and a tunnel leaves threads
            return
        _clean_up(kept)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in _USED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _open_fds() -> set[int]:
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")}


def _clean_up(kept: set[int]) -> None:
    """Closes what the command left open, as its exit would have."""
    _reset_signals()
    for sock in [each for each in gc.get_objects() if isinstance(each, socket.socket)]:
        sock.close()
    gc.collect()
    for fd in _open_fds() - kept:
        os.close(fd)
    os.chdir("/")


def _view(process: int | str) -> list[tuple[int, int]]:
    return [(status.st_dev, status.st_ino) for status in (os.stat(f"/proc/{process}/{name}") for name in _SHARED)]


def _accepted_views(conf: str) -> list[list[tuple[int, int]]]:
    """Our own, and that of a virtual cluster's jobs, which differs from it only in /etc/hosts."""
    views = [_view("self")]
    if member := job_namespace.find_member(conf):
        with contextlib.suppress(OSError):
            views.append(_view(member))
    return views


def _take_over(sock: socket.socket, pid: int, declined: list[str]) -> list[str] | None:
    """Takes the launcher's streams, folder, environment and limits, and gives its arguments."""
    signal.alarm(_REQUEST_TIMEOUT)
    length, fds, _, _ = socket.recv_fds(sock, 4, 4)
    installation, words, environ, umask = marshal.loads(
        sock.recv(min(int.from_bytes(length), _LARGEST_REQUEST), socket.MSG_WAITALL)
    )
    signal.alarm(0)
    argv = list(map(os.fsdecode, words))
    program = os.path.basename(argv[0])
    if (
        len(fds) != 4
        or program not in PROGRAMS
        or program in declined
        or not os.path.samefile(installation, launcher.__file__)
    ):
        return None
    if any(part in word for word in argv for part in _OWN_FILES):
        return None
    if program == "srun" and (
        os.isatty(fds[0]) or _SRUN_VARIABLES & environ.keys() or any(w.startswith(_SRUN_OPTIONS) for w in argv)
    ):
        return None
    os.fchdir(fds[3])
    for target, fd in enumerate(fds):
        if target < 3:
            os.dup2(fd, target)
        os.close(fd)
    for limit in _LIMITS:
        soft, hard = resource.prlimit(pid, limit)[0], resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (soft, hard))
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    os.umask(umask)
    os.environb.clear()
    os.environb.update(environ)
    time.tzset()
    sys.argv, caller.launcher_pid = argv, pid
    sys.stdin = open(0, closefd=False, errors="surrogateescape")  # noqa: SIM115  with nothing of the last command's
    return argv


def _end_with(sock: socket.socket) -> None:
    """Has the kernel kill this process when the launcher's end closes."""
    fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sock, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([sock], [], [], 0)[0]:
        raise EOFError
