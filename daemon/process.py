"""What all daemons do as processes: flags, detaching, logs, locks and pid files."""

import argparse
import contextlib
import fcntl
import logging
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.conf.location import find_conf
from batchyard.conf.records import Config
from batchyard.conf.version import SLURM_VERSION

log = logging.getLogger("batchyard")

_LEVELS = {"quiet": logging.CRITICAL, "fatal": logging.CRITICAL, "error": logging.ERROR, "info": logging.INFO}
_LOCK_WAIT = 2  # seconds; a daemon that was just killed may not have let go yet


class Fatal(Exception):
    """The daemon cannot start, for the reason given."""


class Flags(argparse.ArgumentParser):
    def __init__(self, program: str, description: str) -> None:
        super().__init__(program, description=description)
        self.add_argument("-D", dest="foreground", action="store_true", help="stay in front, and log to stderr too")
        self.add_argument("-f", dest="conf", metavar="FILE", help="the slurm.conf to read")
        self.add_argument("-L", dest="log_file", metavar="FILE", help="the log file")
        self.add_argument("-n", dest="nice", type=int, metavar="VALUE", help="the daemon's nice value")
        self.add_argument("-s", dest="chdir", action="store_true", help="work in the folder of the log file")
        self.add_argument("-v", dest="verbose", action="count", default=0, help="log more")
        self.add_argument("-V", "--version", action="version", version=f"slurm {SLURM_VERSION}")

    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: error: {message}\n")


def read_conf(path: str | None, quietly: bool = False) -> Config:
    try:
        loaded = load(path or find_conf())
    except ConfError as error:
        raise Fatal(str(error)) from None
    if quietly:
        return loaded.config
    for problem in loaded.warnings:
        log.warning("%s", problem)
    if loaded.inert:
        log.warning("%d settings have no effect here; `batchyard check` lists them", len(loaded.inert))
    return loaded.config


def start_logging(flags: argparse.Namespace, path: str, level: str) -> None:
    path = flags.log_file or path
    handlers: list[logging.Handler] = [logging.StreamHandler()] if flags.foreground else []
    if path:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        handlers.append(logging.FileHandler(path, errors="backslashreplace"))
    elif not flags.foreground:
        from logging.handlers import SysLogHandler

        handlers.append(SysLogHandler("/dev/log"))
    logging.raiseExceptions = False  # a full disk under the log must not stop the daemon
    logging.basicConfig(
        format="[%(asctime)s.%(msecs)03d] %(levelname)s: %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S",
        level=logging.DEBUG if flags.verbose else _LEVELS.get(level, logging.DEBUG),
        handlers=handlers,
        force=True,
    )
    if flags.chdir or not flags.foreground:
        os.chdir(os.path.dirname(os.path.abspath(path)) if flags.chdir and path else "/")


def lock(path: str) -> None:
    """Held until the process ends."""
    fd, give_up = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), time.monotonic() + _LOCK_WAIT
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > give_up:
                raise Fatal(f"another daemon is already using {os.path.dirname(path)}") from None
            time.sleep(0.02)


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


def run(program: str, flags: argparse.Namespace, serve: Callable[[Callable[[], None]], None]) -> int:
    """Calls `serve`, which says when it is ready. Unless -D was given, the caller gets its answer then."""
    logging.basicConfig(format=f"{program}: %(levelname)s: %(message)s", level=logging.WARNING)
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR):
        logging.addLevelName(level, logging.getLevelName(level).lower())
    ready = (lambda: None) if flags.foreground else _detach()
    try:
        if flags.nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, flags.nice)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        serve(ready)
    except (Fatal, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        for line in (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
        ).splitlines():
            print(f"{program}: fatal: {line}", file=sys.stderr)
        return 1
    except Exception:
        log.exception("%s has failed", program)
        return 1
    return 0


def _detach() -> Callable[[], None]:
    waiting, telling = os.pipe()
    if os.fork():
        os.close(telling)
        os._exit(0 if os.read(waiting, 1) else 1)
    os.setsid()
    os.closerange(3, telling)
    os.closerange(telling + 1, 1 << 20)

    def ready() -> None:
        null = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        os.close(null)
        with contextlib.suppress(BrokenPipeError):
            os.write(telling, b".")
        os.close(telling)

    return ready
