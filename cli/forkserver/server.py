"""The warm process. It holds no key and never reads a request: it only passes each connection to a child.

A daemon starts it with the listening socket as its standard output, and it ends when its standard input does.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from functools import partial
from importlib import import_module

from batchyard.cli.entry import PROGRAMS
from batchyard.cli.forkserver import child
from batchyard.client.transport.workers import WorkerPool

CHILDREN_PER_USER = 256  # further commands run in their own process
_PATIENCE = 2500  # milliseconds; a child runs as its last caller, whom it should not outstay by much
_ALSO = ("batchyard.cli.scontrol.entities", "textwrap")


def _serve(conf: str, declined: list[str]) -> None:
    daemon, listener, sources = socket.socket(fileno=0), socket.socket(fileno=1), child.Sources()
    children = WorkerPool(partial(child.serve, conf, declined), daemon, listener, idle_timeout=_PATIENCE)
    while (source := children.poll()) is not daemon:
        if not source:
            continue
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            if sources.changed():
                os.execv(sys.executable, sys.orig_argv)
            caller = child.Caller.at(connection)
            # A child that has become one caller is given only to the very same uid, gid and groups.
            same_user = (
                kind for kind in children.busy.values() if isinstance(kind, child.Caller) and kind.uid == caller.uid
            )
            if len(list(same_user)) < CHILDREN_PER_USER:
                children.assign(connection, caller)


def main() -> None:
    for program, module in PROGRAMS.items():
        if program not in ("batchyard", "salloc"):
            import_module(module).COMMAND.scan(["--help", "-V"])  # which builds its indexes
    for module in _ALSO:
        import_module(module)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()
    _serve(sys.argv[1], sys.argv[2:])


if __name__ == "__main__":
    main()
