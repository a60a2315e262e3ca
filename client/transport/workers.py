"""A pool of forked processes that each serve one socket at a time.

A new process costs more than a short piece of work does. So one spare worker is always forked ahead, and a worker that
has finished stays idle for a moment, in case more work of the same kind comes. The one that finished last stays longer.

The pool knows a worker by the pool's end of a socket pair. Over that it passes the worker each socket to serve, and the
worker answers with one byte when it is done. Closing the pool's end makes an idle worker exit.
"""

import contextlib
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Hashable, Iterator

_EXTRA_IDLE_TIMEOUT = 250  # milliseconds of quiet, after which all idle workers but the latest are dismissed

# What a worker says when its work is done.
_READY = b"+"
_EXITING = b"-"

WorkerMain = Callable[[Iterator[socket.socket]], object]  # runs in a worker, which exits when it returns


def receive_socket(carrier: socket.socket) -> socket.socket | None:
    """The next socket that is passed over this one, or None once the other end has closed."""
    try:
        _, fds, _, _ = socket.recv_fds(carrier, 1, 1)
    except OSError:
        return None
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fds[0])


def _assigned_sockets(pool: socket.socket) -> Iterator[socket.socket]:
    """In a worker. Asking for the next socket tells the pool that the last one is done."""
    while sock := receive_socket(pool):
        yield sock
        try:
            pool.send(_READY)
        except OSError:
            return


class WorkerPool:
    """`sources` are the sockets that work comes from. Workers close them, so only this process keeps them open.

    The last idle worker stays for `idle_timeout` milliseconds, or for ever if that is None.
    """

    def __init__(self, work: WorkerMain, *sources: socket.socket, idle_timeout: int | None = None) -> None:
        self.pids: dict[socket.socket, int] = {}  # of every worker
        self.busy: dict[socket.socket, Hashable] = {}  # the kind of each busy worker's work
        self.on_done: Callable[[socket.socket, bool], object] = lambda worker, died: None
        self._worker_main = work
        self._sources = sources
        self._idle_timeout = idle_timeout
        self._busy_by_fd: dict[int, socket.socket] = {}
        self._idle: dict[socket.socket, Hashable] = {}  # the kind of each one's last work; the latest comes last
        self._spare: socket.socket | None = None  # has had no work yet, so it can take any kind
        self._poller = select.poll()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers leave no zombies
        for source in sources:
            self._poller.register(source, select.POLLIN)

    def poll(self, timeout: int | None = None) -> socket.socket | None:
        """Wait once and tend the workers. Returns a source that can be read, if there is one."""
        if self._sources and not self._spare:
            self._spare = self._fork()
        ready = [fd for fd, _ in self._poller.poll(timeout or self._quiet_timeout())]
        if not ready and not timeout:
            self._dismiss_idle_workers()
        for fd in self._busy_by_fd.keys() & ready:
            self._finish_work(self._busy_by_fd.pop(fd))
        for source in self._sources:
            if source.fileno() in ready:
                return source
        return None

    def assign(self, sock: socket.socket, kind: Hashable = None) -> socket.socket | None:
        """Returns the worker that took the socket. If every waiting worker has been killed, none does."""
        while worker := self._take_worker(kind):
            try:
                socket.send_fds(worker, [b"."], [sock.fileno()])
            except OSError:
                self._dismiss(worker)
                continue
            self.busy[worker] = kind
            self._busy_by_fd[worker.fileno()] = worker
            self._poller.register(worker, select.POLLIN)
            return worker
        return None

    def shut_down(self) -> None:
        """No more work will come. The busy workers finish theirs."""
        for source in self._sources:
            self._poller.unregister(source)
        self._sources = ()
        self._idle_timeout = 0
        if self._spare:
            self._dismiss(self._spare)
            self._spare = None

    def _quiet_timeout(self) -> int | None:
        """How long nothing must happen before idle workers are dismissed."""
        if len(self._idle) > 1:
            return _EXTRA_IDLE_TIMEOUT
        return self._idle_timeout if self._idle else None

    def _dismiss_idle_workers(self) -> None:
        """The latest goes only when it is the last."""
        workers = list(self._idle)
        if len(workers) > 1:
            workers.pop()
        for worker in workers:
            self._dismiss(worker)

    def _take_worker(self, kind: Hashable) -> socket.socket | None:
        for worker in reversed(self._idle):
            if self._idle[worker] == kind:
                del self._idle[worker]
                return worker
        spare = self._spare
        self._spare = None
        return spare

    def _finish_work(self, worker: socket.socket) -> None:
        self._poller.unregister(worker)
        kind = self.busy.pop(worker)
        try:
            status = worker.recv(1)
        except OSError:
            status = b""
        if status == _READY:
            self._idle[worker] = kind
        else:
            self._dismiss(worker)
        has_died = not status
        self.on_done(worker, has_died)

    def _dismiss(self, worker: socket.socket) -> None:
        self._idle.pop(worker, None)
        del self.pids[worker]
        worker.close()

    def _fork(self) -> socket.socket:
        pool_end, worker_end = socket.socketpair()
        pid = os.fork()
        if pid:
            worker_end.close()
            self.pids[pool_end] = pid
            return pool_end
        try:
            for sock in (pool_end, *self._sources, *self.pids):
                sock.close()
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._worker_main(_assigned_sockets(worker_end))
            with contextlib.suppress(OSError):
                worker_end.send(_EXITING)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
