"""Forked processes that each take one socket at a time.

A new process costs more than a short piece of work does, so one is always forked ahead, and a worker that has finished
waits a moment for more work of the same kind. The one that finished last waits longer.
"""

import contextlib
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Hashable, Iterator

_LINGER = 250  # milliseconds of quiet, after which the workers that have been used leave
_READY, _LEAVING = b"+", b"-"  # what a worker says when its work is done

WorkerMain = Callable[[Iterator[socket.socket]], object]  # runs in a worker, which ends when it returns


def receive_socket(carrier: socket.socket) -> socket.socket | None:
    try:
        fds = socket.recv_fds(carrier, 1, 1)[1]
    except OSError:
        return None
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fds[0])


def _assignments(parent: socket.socket) -> Iterator[socket.socket]:
    while sock := receive_socket(parent):
        yield sock
        try:
            parent.send(_READY)
        except OSError:
            return


class WorkerPool:
    """`sources` are where the work comes from. Workers close them, so only this process keeps them open.

    The last worker to finish waits for `idle_timeout` milliseconds; None is for ever.
    """

    def __init__(self, work: WorkerMain, *sources: socket.socket, idle_timeout: int | None = None) -> None:
        self._idle_timeout = idle_timeout
        self.busy: dict[socket.socket, Hashable] = {}  # the kind of each one's work
        self.pids: dict[socket.socket, int] = {}
        self.on_done: Callable[[socket.socket, bool], object] = lambda worker, died: None
        self._work, self._sources, self._poller = work, sources, select.poll()
        self._by_fd: dict[int, socket.socket] = {}
        self._idle: dict[socket.socket, Hashable] = {}  # the latest last
        self._fresh: list[socket.socket] = []
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for source in sources:
            self._poller.register(source, select.POLLIN)

    def poll(self, timeout: int | None = None) -> socket.socket | None:
        """Tends the workers once, and gives a source that can be read, if there is one."""
        if self._sources and not self._fresh:
            self._fresh.append(self._fork())
        quiet = _LINGER if len(self._idle) > 1 else self._idle_timeout if self._idle else None
        ready = [fd for fd, _ in self._poller.poll(timeout or quiet)]
        for worker in () if ready or timeout else list(self._idle)[:-1] or list(self._idle):
            self._dismiss(worker)
        for fd in self._by_fd.keys() & ready:
            self._take_back(self._by_fd.pop(fd))
        return next((source for source in self._sources if source.fileno() in ready), None)

    def assign(self, sock: socket.socket, kind: Hashable = None) -> socket.socket | None:
        """Says which worker took it. If every waiting one has been killed, none does."""
        while worker := self._take(kind):
            try:
                socket.send_fds(worker, [b"."], [sock.fileno()])
            except OSError:
                self._dismiss(worker)
                continue
            self.busy[worker], self._by_fd[worker.fileno()] = kind, worker
            self._poller.register(worker, select.POLLIN)
            break
        return worker

    def shut_down(self) -> None:
        """No more work will come."""
        for source in self._sources:
            self._poller.unregister(source)
        self._sources, self._idle_timeout = (), 0
        while self._fresh:
            self._dismiss(self._fresh.pop())

    def _take(self, kind: Hashable) -> socket.socket | None:
        for worker in reversed(self._idle):
            if self._idle[worker] == kind:
                del self._idle[worker]
                return worker
        return self._fresh.pop() if self._fresh else None

    def _take_back(self, worker: socket.socket) -> None:
        self._poller.unregister(worker)
        kind = self.busy.pop(worker)
        try:
            word = worker.recv(1)
        except OSError:
            word = b""
        if word == _READY:
            self._idle[worker] = kind
        else:
            self._dismiss(worker)
        self.on_done(worker, not word)

    def _dismiss(self, worker: socket.socket) -> None:
        self._idle.pop(worker, None)
        del self.pids[worker]
        worker.close()

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            self.pids[ours] = pid
            return ours
        try:
            for sock in (ours, *self._sources, *self.pids):
                sock.close()
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._work(_assignments(theirs))
            with contextlib.suppress(OSError):
                theirs.send(_LEAVING)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
