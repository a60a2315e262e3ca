"""What all daemons do as processes: flags, detaching, logs, locks and pid files."""

import argparse
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn, TextIO

from batchyard.client.transport.loop import EventLoop, do_nothing
from batchyard.conf.files.load import load_strictly
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import find_conf
from batchyard.conf.records import Config, Settings
from batchyard.conf.version import SLURM_VERSION

log = logging.getLogger("batchyard")

_LEVELS = {"quiet": logging.CRITICAL, "fatal": logging.CRITICAL, "error": logging.ERROR, "info": logging.INFO}
_LOCK_TIMEOUT = 2  # seconds; a daemon that was just killed may not have let go yet
_held_locks: list[object] = []


class FatalError(Exception):
    """The daemon cannot start, for the reason given."""


class DaemonArgumentParser(argparse.ArgumentParser):
    def __init__(self, program: str, description: str) -> None:
        super().__init__(program, description=description)
        self.add_argument("-D", dest="foreground", action="store_true", help="stay in front, and log to stderr too")
        self.add_argument("-f", dest="conf", metavar="FILE", help="the slurm.conf to read")
        self.add_argument("-L", dest="log_file", metavar="FILE", help="the log file")
        self.add_argument("-n", dest="nice", type=int, metavar="VALUE", help="the daemon's nice value")
        self.add_argument("-s", dest="chdir", action="store_true", help="work in the directory of the log file")
        self.add_argument("-v", dest="verbose", action="count", default=0, help="log more")
        self.add_argument("-V", "--version", action="version", version=f"slurm {SLURM_VERSION}")

    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: error: {message}\n")


def read_conf(path: str | None, quietly: bool = False) -> Config:
    try:
        loaded = load_strictly(path or find_conf())
    except ConfError as error:
        raise FatalError(str(error)) from None
    if not quietly:
        for problem in loaded.warnings:
            log.warning("%s", problem)
    return loaded.config


def start_logging(flags: argparse.Namespace, path: str, level: str) -> None:
    path = flags.log_file or path
    handlers: list[logging.Handler] = [logging.StreamHandler()] if flags.foreground else []
    if path:
        handlers.append(_LogFile(os.path.abspath(path)))
    elif not flags.foreground:
        from logging.handlers import SysLogHandler

        handlers.append(SysLogHandler("/dev/log"))
    logging.raiseExceptions = False  # a full disk under the log must not stop the daemon
    logging.basicConfig(
        format="[%(asctime)s.%(msecs)03d] %(levelname)s: %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S",
        handlers=handlers,
        force=True,
    )
    set_log_level(level)
    if flags.verbose:  # on our own logger, where it overrides any level that is set later
        log.setLevel(logging.DEBUG)
    if flags.chdir and path:
        os.chdir(os.path.dirname(os.path.abspath(path)))
    elif flags.chdir or not flags.foreground:
        os.chdir("/")


def reopen_log_on_sigusr2(loop: EventLoop, conf: str, level: Callable[[Settings], str]) -> None:
    """For logrotate. As in Slurm, the daemon also reads its log level from the conf again."""

    def reopen() -> None:
        for handler in log.root.handlers:
            if isinstance(handler, _LogFile):
                handler.reopen()
        try:
            set_log_level(level(read_conf(conf, quietly=True).settings))
        except FatalError as error:
            log.error("keeping the old log level: %s", error)

    loop.on_signal(signal.SIGUSR2, reopen)


def set_log_level(name: str) -> None:
    """The name is one of SlurmctldDebug's. All those above info log the same."""
    log.root.setLevel(_LEVELS.get(name, logging.DEBUG))


class _LogFile(logging.StreamHandler[TextIO]):
    """A log file that can be opened again after it has been rotated."""

    def __init__(self, path: str) -> None:
        self._path = path
        super().__init__(self._open())

    def reopen(self) -> None:
        try:
            new_stream = self._open()
        except OSError as error:
            log.error("cannot open %s again, so the log stays in this file: %s", self._path, error.strerror)
            return
        with self.lock or contextlib.nullcontext():
            old_stream = self.stream
            self.stream = new_stream
        with contextlib.suppress(OSError):  # the disk may be full
            old_stream.close()
        log.info("the log file has been reopened")

    def _open(self) -> TextIO:
        """A log names every user's jobs, so a new one is private."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return open(fd, "a", errors="backslashreplace")


def lock_until_exit(path: str) -> None:
    """Take the lock that keeps a second daemon out of a directory."""
    from batchyard.client import locking  # filelock is slow to import, and `slurmd -C` and sackd need none

    try:
        _held_locks.append(locking.acquire(path, _LOCK_TIMEOUT))
    except locking.LockBusy:
        raise FatalError(f"another daemon is already using {os.path.dirname(path)}") from None


@contextlib.contextmanager
def pid_file(path: str) -> Iterator[None]:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            print(os.getpid(), file=file)
    except OSError as error:
        log.warning("cannot write the pid file %s: %s", path, error.strerror)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def run_daemon(program: str, flags: argparse.Namespace, serve: Callable[[Callable[[], None]], None]) -> int:
    """Run `serve`, and return the exit status.

    `serve` calls its argument once the daemon is ready. Unless -D was given, the process that was started exits then.
    """
    logging.basicConfig(format=f"{program}: %(levelname)s: %(message)s", level=logging.WARNING)
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR):
        logging.addLevelName(level, logging.getLevelName(level).lower())
    os.umask(0o022)  # jobs must be able to reach their scripts, through directories that any daemon may have made
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # until there is a log to reopen
    ready = do_nothing if flags.foreground else _detach()
    try:
        if flags.nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, flags.nice)
        _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
        serve(ready)
    except (FatalError, OSError) as error:
        for line in _describe(error).splitlines():
            print(f"{program}: fatal: {line}", file=sys.stderr)
        return 1
    except Exception:
        log.exception("%s has failed", program)
        return 1
    finally:
        gc.freeze()  # or the exit would wait for a collection of all that the daemon has in memory
    return 0


def _describe(error: FatalError | OSError) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _detach() -> Callable[[], None]:
    """Fork, and return in the child. The parent exits with 0 when the child calls the result, or with 1 if it dies."""
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(write_end)
        os._exit(0 if os.read(read_end, 1) else 1)
    os.setsid()
    os.closerange(3, write_end)
    os.closerange(write_end + 1, 1 << 20)

    def ready() -> None:
        null = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        os.close(null)
        with contextlib.suppress(BrokenPipeError):
            os.write(write_end, b".")
        os.close(write_end)

    return ready
