"""The warm process. It holds no key and never reads a request: it only passes each connection to a child.

A daemon starts it with the listening socket as its standard output, and it ends when its standard input does.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections import Counter
from importlib import import_module

from batchyard.cli.entry import PROGRAMS
from batchyard.cli.warm import child
from batchyard.client.wire.channel import peer_credentials

CHILDREN_PER_USER = 256  # further commands run in their own process
_ALSO = ("batchyard.cli.control.entities", "batchyard.cli.help")


class Server:
    def __init__(self, declined: list[str]) -> None:
        self._listener, self._declined = socket.socket(fileno=1), declined
        self._users: dict[int, int] = {}  # by child
        self._sources = child.Sources()
        self._spare = self._fork()

    def run(self) -> None:
        while 0 not in select.select([0, self._listener.fileno()], [], [])[0]:
            with self._listener.accept()[0] as caller:
                self._reap()
                uid = peer_credentials(caller)[1]
                if Counter(self._users.values())[uid] >= CHILDREN_PER_USER:
                    continue
                pid, spare = self._spare
                with spare:
                    try:
                        socket.send_fds(spare, [b"."], [caller.fileno()])
                        self._users[pid] = uid
                    except OSError:  # it was killed, and the caller will do without
                        pass
            if self._sources.changed():
                os.execv(sys.executable, sys.orig_argv)
            self._spare = self._fork()

    def _fork(self) -> tuple[int, socket.socket]:
        """Ahead of time, so that no command waits for a fork."""
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            return pid, ours
        try:
            ours.close()
            self._listener.detach()
            null = os.open(os.devnull, os.O_RDWR)
            for fd in (0, 1):
                os.dup2(null, fd)
            os.close(null)
            child.serve(theirs, self._sources, self._declined)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            self._users.pop(pid, None)
            if pid == self._spare[0]:
                return


def main() -> None:
    for program, module in PROGRAMS.items():
        if program not in ("batchyard", "salloc"):
            import_module(module).COMMAND.scan(["--help", "-V"])  # which builds its indexes
    for module in _ALSO:
        import_module(module)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    gc.freeze()
    Server(sys.argv[2:]).run()


if __name__ == "__main__":
    main()
