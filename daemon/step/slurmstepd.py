"""The warm process that forks a supervisor for each launch. Its standard input is a socket from the node daemon."""

import gc
import os
import signal
import socket
import traceback

from batchyard.client.wire.codec import decoder
from batchyard.daemon.step import linux
from batchyard.daemon.step.context import Context
from batchyard.daemon.step.supervisor import Supervisor


def _supervise(context: Context, listener: int) -> None:
    try:
        os.setsid()
        linux.adopt_orphans()
        Supervisor(context, socket.socket(fileno=listener)).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main() -> None:
    daemon = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    context: Context = decoder(Context)(
        daemon.recv(int.from_bytes(daemon.recv(4, socket.MSG_WAITALL), "big"), socket.MSG_WAITALL)
    )
    linux.set_name(b"slurmstepd")
    # Whatever the daemon's starter ignored, jobs must not.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # so that supervisors share these pages
    while fds := socket.recv_fds(daemon, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        if not os.fork():
            daemon.close()
            _supervise(context, fds[0])
        os.close(fds[0])


if __name__ == "__main__":
    main()
