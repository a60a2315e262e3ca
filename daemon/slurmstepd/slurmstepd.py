"""The warm process that gives each launch to a supervisor. Its standard input is a socket from the node daemon.

It is a subreaper, so the processes of a supervisor that dies fall to it. It kills them, and until they have gone it
keeps that launch's socket open, which the node daemon waits on. It outlives the daemon for as long as it has launches.
"""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Iterator

from batchyard.client.transport.codec import decoder
from batchyard.client.transport.workers import WorkerPool, receive_socket
from batchyard.daemon.slurmstepd import linux, node_names, process_tree
from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.daemon.slurmstepd.supervisor import Supervisor

_SWEEP_PAUSE = 20  # milliseconds


class Spawner:
    def __init__(self, context: NodeContext, daemon: socket.socket) -> None:
        self._context, self._daemon = context, daemon
        self._supervisors = WorkerPool(self._supervise, daemon)
        self._supervisors.on_done = self._done
        self._listeners: dict[socket.socket, socket.socket] = {}  # by supervisor; each is in a launch's folder
        self._lost: list[socket.socket] = []  # supervisors

    def run(self) -> None:
        more = True
        while more or self._listeners:
            if self._supervisors.poll(_SWEEP_PAUSE if self._lost else None):
                more = self._take_launch()
            if self._lost:
                self._sweep()

    def _take_launch(self) -> bool:
        if not (listener := receive_socket(self._daemon)):
            self._supervisors.shut_down()
            self._daemon.close()
        elif supervisor := self._supervisors.assign(listener):
            self._listeners[supervisor] = listener
        else:
            listener.close()
        return bool(listener)

    def _done(self, supervisor: socket.socket, died: bool) -> None:
        if died:
            self._lost.append(supervisor)
        else:
            self._listeners.pop(supervisor).close()

    def _sweep(self) -> None:
        # Meanwhile a child that ends stays as a zombie, so none can slip through by forking and exiting.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        found = process_tree.kill_children(spared=set(self._supervisors.pids.values()))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        while self._lost and not found:
            self._listeners.pop(self._lost.pop()).close()

    def _supervise(self, listeners: Iterator[socket.socket]) -> None:
        for other in self._listeners.values():
            other.close()
        linux.adopt_orphans()
        for listener in listeners:
            if not Supervisor(self._context, listener).run():
                return


def main() -> None:
    daemon = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    length = int.from_bytes(daemon.recv(4, socket.MSG_WAITALL))
    context: NodeContext = decoder(NodeContext)(daemon.recv(length, socket.MSG_WAITALL))
    if context.scope:
        cgroups.enter_scope(context.scope, os.getpid())
    linux.set_name(b"slurmstepd")
    # Whatever the daemon's starter ignored, jobs must not.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    context = node_names.make_resolvable(context)
    linux.adopt_orphans()
    gc.freeze()  # so that supervisors share these pages
    Spawner(context, daemon).run()


if __name__ == "__main__":
    main()
