"""The slurmstepd program: a process that has imported everything, and gives each launch to a supervisor that it forked.

Its standard input is a socket from slurmd. The NodeContext comes over it first, and then, for each launch, the
listening socket in that step's directory.

slurmstepd is a subreaper, so the processes of a supervisor that dies fall to it. It kills them, and until they have
gone it keeps that step's socket open, which slurmd waits on. It outlives slurmd for as long as it has steps.

Its processes are found by this module's name, and by the spool as their argument: see client/process_table.py.
"""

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

_KILL_INTERVAL = 20  # milliseconds between the rounds that kill what a dead supervisor has left


class SupervisorPool:
    """A supervisor is a worker of the pool, and is known by the socket that leads to it."""

    def __init__(self, context: NodeContext, slurmd: socket.socket) -> None:
        self._context = context
        self._slurmd = slurmd
        self._slurmd_has_gone = False
        self._workers = WorkerPool(self._supervise, slurmd)
        self._workers.on_done = self._on_supervisor_done
        self._listeners: dict[socket.socket, socket.socket] = {}  # each step's listening socket, by supervisor
        self._dead_supervisors: list[socket.socket] = []  # whose processes may not all have been killed yet

    def run(self) -> None:
        while self._listeners or not self._slurmd_has_gone:
            timeout = _KILL_INTERVAL if self._dead_supervisors else None
            if self._workers.poll(timeout):
                self._receive_launch()
            if self._dead_supervisors:
                self._kill_orphans()

    def _receive_launch(self) -> None:
        listener = receive_socket(self._slurmd)
        if listener is None:
            self._slurmd_has_gone = True
            self._workers.shut_down()
            self._slurmd.close()
        elif supervisor := self._workers.assign(listener):
            self._listeners[supervisor] = listener
        else:  # slurmd will find the socket closed, and launch the step again
            listener.close()

    def _on_supervisor_done(self, supervisor: socket.socket, died: bool) -> None:
        if died:
            self._dead_supervisors.append(supervisor)
        else:
            self._listeners.pop(supervisor).close()

    def _kill_orphans(self) -> None:
        # While SIGCHLD is not ignored, a child that ends stays as a zombie. So none can escape by forking and exiting.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        found_any = process_tree.kill_children(spared=set(self._workers.pids.values()))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        process_tree.reap_zombies()
        if not found_any:
            for supervisor in self._dead_supervisors:
                self._listeners.pop(supervisor).close()
            self._dead_supervisors.clear()

    def _supervise(self, listeners: Iterator[socket.socket]) -> None:
        """The life of a worker process."""
        for of_another_step in self._listeners.values():
            of_another_step.close()
        linux.become_subreaper()
        for listener in listeners:
            supervisor = Supervisor(self._context, listener)
            supervisor.run()
            if not supervisor.process_is_reusable:
                return


def _receive_context(slurmd: socket.socket) -> NodeContext:
    length = int.from_bytes(slurmd.recv(4, socket.MSG_WAITALL))
    context: NodeContext = decoder(NodeContext)(slurmd.recv(length, socket.MSG_WAITALL))
    return context


def main() -> None:
    slurmd = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # which is /dev/null
    context = _receive_context(slurmd)
    if context.scope:
        cgroups.enter_scope(context.scope, os.getpid())
    linux.set_process_name(b"slurmstepd")
    # Jobs must not ignore a signal only because whatever started slurmd did.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    context = node_names.make_resolvable(context)
    linux.become_subreaper()
    gc.freeze()  # so that the supervisors share these pages
    SupervisorPool(context, slurmd).run()


if __name__ == "__main__":
    main()
