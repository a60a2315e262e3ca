"""Copies what is new in a job's output file to standard output."""

import errno
import os
import re
import stat
import sys
import time
from typing import BinaryIO

from batchyard.cli.common.console import Console
from batchyard.client.views.escaping import printable
from batchyard.sched.model.job import Job

_CHUNK = 256 << 10
_REMEMBERED = 256  # bytes before the place that was reached, by which a file that was written anew is known
_TICK, _LAUNCH = 0.01, 1  # seconds by which a file's time may lag behind the clock, and within which a run opens it


class Tail:
    """With a label it writes whole lines, each after that label. `lines` is how many of the old ones to show."""

    def __init__(self, path: bytes, label: bytes, lines: int | None, console: Console) -> None:
        self.path, self._label, self._lines, self._console = path, label, lines, console
        self._offset, self._latest, self._unended = 0, b"", b""
        self._rewound, self._run_start, self._outdated = time.time(), 0.0, False
        self._terminal, self._foreign = os.isatty(1), False

    def begin(self, job: Job, truncates: bool) -> None:
        """A run has started, which opens the file some time later."""
        self._foreign |= job.owner.uid != os.getuid() and self._terminal
        if truncates:
            self._run_start = job.start_time
            self._outdated = bool(self._offset) and self._rewound < job.start_time

    def copy(self, last: bool) -> OSError | None:
        """Gives what keeps it from the file. That is opened each time, which is what makes NFS look for news."""
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            self._lines = None  # all of it will be new
            return error
        if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
            os.close(fd)
            return OSError(errno.EINVAL, "Not a regular file")
        lines, self._lines = self._lines, None
        slack = _TICK if time.time() > self._run_start + _LAUNCH else 0
        opened = last or status.st_mtime >= self._run_start - slack  # by this run, so it holds no earlier one's output
        with open(fd, "rb") as file:
            if opened and self._outdated:
                self._rewind()
            if opened or self._offset:
                self._copy(file, status.st_size, lines)
        if last:
            self._end_line()
        return None

    def _copy(self, file: BinaryIO, size: int, lines: int | None) -> None:
        if lines is not None:
            self._offset = _start_of_last(file, size, min(lines, size))
        file.seek(self._offset - len(self._latest))
        if file.read(len(self._latest)) != self._latest or size < self._offset:
            self._rewind()
            file.seek(0)
        while self._offset < size and (data := file.read(_CHUNK)):
            self._offset, self._latest = self._offset + len(data), (self._latest + data)[-_REMEMBERED:]
            self._write(data)

    def _rewind(self) -> None:
        self._end_line()
        self._console.say(f"{os.fsdecode(self.path)} starts anew")
        self._offset, self._latest, self._rewound, self._outdated = 0, b"", time.time(), False

    def _end_line(self) -> None:
        if self._unended:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        if self._label:
            *lines, self._unended = (self._unended + data).split(b"\n")
            if len(self._unended) > _CHUNK:
                lines, self._unended = [*lines, self._unended], b""
            if self._terminal:  # where a progress bar's earlier states would write over the label
                lines = [last_state(line) for line in lines]
            data = b"".join(b"%s: %s\n" % (self._label, line) for line in lines)
        if self._foreign:  # another user's output must not drive this terminal
            text = re.sub(r"[^\n\t]+", lambda part: printable(part[0]), data.decode(errors="replace"))
            data = text.encode()
        if sys.stdout:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def last_state(line: bytes) -> bytes:
    """Of a progress bar, which draws itself again after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _start_of_last(file: BinaryIO, size: int, lines: int) -> int:
    end = size - 1  # a newline there begins no line
    while lines and end > 0:
        start = file.seek(max(0, end - _CHUNK))
        before, *found = file.read(end - start).rsplit(b"\n", lines)
        if len(found) == lines:
            return start + len(before) + 1
        lines, end = lines - len(found), start
    return 0 if lines else size
