"""The warm process that gives each launch to a supervisor. Its standard input is a socket from the node daemon."""

import gc
import os
import signal
import socket
from collections.abc import Iterator
from functools import partial

from batchyard.client.wire.codec import decoder
from batchyard.client.wire.workers import Workers, receive_socket
from batchyard.daemon.step import linux
from batchyard.daemon.step.context import Context
from batchyard.daemon.step.supervisor import Supervisor


def _supervise(context: Context, listeners: Iterator[socket.socket]) -> None:
    """Each is the socket in a launch's folder in the spool."""
    linux.adopt_orphans()
    for listener in listeners:
        if not Supervisor(context, listener).run():
            return


def main() -> None:
    daemon = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    length = int.from_bytes(daemon.recv(4, socket.MSG_WAITALL))
    context: Context = decoder(Context)(daemon.recv(length, socket.MSG_WAITALL))
    linux.set_name(b"slurmstepd")
    # Whatever the daemon's starter ignored, jobs must not.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    gc.freeze()  # so that supervisors share these pages
    supervisors = Workers(partial(_supervise, context), daemon)
    while listener := receive_socket(supervisors.wait()):
        with listener:
            supervisors.give(listener)


if __name__ == "__main__":
    main()
