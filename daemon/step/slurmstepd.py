"""The warm process that gives each launch to a supervisor. Its standard input is a socket from the node daemon.

A new process costs more than a short job does, so a supervisor that has finished waits a little for another launch.
"""

import gc
import os
import select
import signal
import socket
import traceback

from batchyard.client.wire.codec import decoder
from batchyard.daemon.step import linux
from batchyard.daemon.step.context import Context
from batchyard.daemon.step.supervisor import Supervisor

_LINGER = 250  # milliseconds of quiet, after which only one idle supervisor stays


def _receive(sock: socket.socket) -> socket.socket | None:
    """The listening socket of a launch's folder in the spool."""
    try:
        fds = socket.recv_fds(sock, 1, 1)[1]
    except OSError:
        return None
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fds[0])


def _supervise(context: Context, parent: socket.socket) -> None:
    os.setsid()
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while (listener := _receive(parent)) and Supervisor(context, listener).run():
        try:
            parent.send(b".")
        except OSError:
            return


class Spawner:
    def __init__(self, context: Context, daemon: socket.socket) -> None:
        self._context, self._daemon, self._poller = context, daemon, select.poll()
        self._busy: dict[int, socket.socket] = {}
        self._idle: list[socket.socket] = []
        self._poller.register(daemon, select.POLLIN)

    def run(self) -> None:
        while True:
            if not self._idle:
                self._idle.append(self._fork())
            ready = [fd for fd, _ in self._poller.poll(_LINGER if len(self._idle) > 1 else None)]
            while not ready and len(self._idle) > 1:
                self._idle.pop(0).close()
            for fd in self._busy.keys() & ready:
                self._take_back(self._busy.pop(fd))
            if self._daemon.fileno() in ready:
                if not (listener := _receive(self._daemon)):
                    return
                with listener:
                    self._hand_over(listener)

    def _take_back(self, supervisor: socket.socket) -> None:
        self._poller.unregister(supervisor)
        try:
            alive = supervisor.recv(1)
        except OSError:
            alive = b""
        self._idle.append(supervisor) if alive else supervisor.close()

    def _hand_over(self, listener: socket.socket) -> None:
        """If every idle supervisor has been killed, the daemon finds the launch unstarted and repeats it."""
        while self._idle:
            supervisor = self._idle.pop()
            try:
                socket.send_fds(supervisor, [b"."], [listener.fileno()])
            except OSError:
                supervisor.close()
                continue
            self._busy[supervisor.fileno()] = supervisor
            self._poller.register(supervisor, select.POLLIN)
            return

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        if os.fork():
            theirs.close()
            return ours
        try:
            for sock in (ours, self._daemon, *self._busy.values(), *self._idle):
                sock.close()
            _supervise(self._context, theirs)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def main() -> None:
    daemon = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    length = int.from_bytes(daemon.recv(4, socket.MSG_WAITALL))
    context: Context = decoder(Context)(daemon.recv(length, socket.MSG_WAITALL))
    linux.set_name(b"slurmstepd")
    # Whatever the daemon's starter ignored, jobs must not.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # so that supervisors share these pages
    Spawner(context, daemon).run()


if __name__ == "__main__":
    main()
