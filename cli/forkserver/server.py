"""The fork server's main process. It holds no key and never reads a request: it only passes each connection to a child.

A daemon starts it with the listening socket as its standard output, and it ends when its standard input does.
Its arguments are the path of slurm.conf, and then the commands that it is to decline.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from functools import partial
from importlib import import_module

from batchyard.cli import launcher
from batchyard.cli.entry import PROGRAMS
from batchyard.cli.forkserver import child
from batchyard.client.transport.workers import WorkerPool

_MAX_CHILDREN_PER_USER = 256  # further commands run in their own process
_IDLE_TIMEOUT = 2500  # milliseconds; an idle child still runs as its last caller, whom it should not outstay by much
# The commands import these only when they need them, and so they must be imported here.
_LAZILY_IMPORTED = ("batchyard.cli.scontrol.entities", "batchyard.client.submit.snapshot", "textwrap")


class _SourceWatcher:
    """Notices when batchyard's files have changed since they were imported, as in an upgrade."""

    def __init__(self) -> None:
        if "-packages" in launcher.__file__:  # an installer replaces every file, so one of them tells
            self._paths = [launcher.__file__]
        else:
            modules = [module for name, module in sys.modules.items() if name.startswith("batchyard.")]
            self._paths = [str(module.__file__) for module in modules]
        self._versions = self._read_versions()

    def has_changed(self) -> bool:
        return self._read_versions() != self._versions

    def _read_versions(self) -> list[tuple[int, int]] | None:
        try:
            return [(status.st_ino, status.st_mtime_ns) for status in map(os.stat, self._paths)]
        except OSError:
            return None


def _serve(conf: str, declined: list[str]) -> None:
    daemon = socket.socket(fileno=0)
    listener = socket.socket(fileno=1)
    sources = _SourceWatcher()
    children = WorkerPool(partial(child.serve, conf, declined), daemon, listener, idle_timeout=_IDLE_TIMEOUT)
    while True:
        readable = children.poll()
        if readable is daemon:
            return
        if readable is listener:
            with contextlib.suppress(OSError):
                _accept(listener, children, sources)


def _accept(listener: socket.socket, children: WorkerPool, sources: _SourceWatcher) -> None:
    """If no child gets the connection, it is closed, and its launcher runs the command itself."""
    connection, _address = listener.accept()
    with connection:
        if sources.has_changed():
            os.execv(sys.executable, sys.orig_argv)
        # A child that has become one caller is reused only for the very same uid, gid and groups.
        caller = child.CallerCredentials.of_socket(connection)
        busy_for_user = [
            other
            for other in children.busy.values()
            if isinstance(other, child.CallerCredentials) and other.uid == caller.uid
        ]
        if len(busy_for_user) < _MAX_CHILDREN_PER_USER:
            children.assign(connection, kind=caller)


def main() -> None:
    for program, module in PROGRAMS.items():
        if program not in launcher.NEVER_DELEGATED:
            import_module(module).COMMAND.scan(["--help", "-V"])  # which builds the indexes of its options
    for module in _LAZILY_IMPORTED:
        import_module(module)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # so that the children share these pages
    _, conf, *declined = sys.argv
    _serve(conf, declined)


if __name__ == "__main__":
    main()
