"""Prints what a job writes to one output file, for `batchyard logs`."""

import os
import re
import sys

from batchyard.cli.common.console import Console
from batchyard.client.insight.output_files import FileFollower, after_last_carriage_return
from batchyard.client.views.escaping import printable
from batchyard.sched.model.job import Job

_MAX_PARTIAL_LINE = 256 << 10  # bytes; a line without end must not fill the memory


class LogPrinter:
    def __init__(self, path: bytes, label: bytes, last_lines: int | None, console: Console) -> None:
        self.path = path
        self._follower = FileFollower(path, self._write, self._on_rewind, last_lines)
        self._label = label  # if set, only whole lines are written, each after this label
        self._console = console
        self._is_terminal = os.isatty(1)
        self._escapes_controls = False  # set for another user's output, which must not drive this terminal
        self._partial_line = b""  # held back until its end comes, if there is a label

    def on_run_started(self, job: Job, truncates: bool) -> None:
        if self._is_terminal and job.owner.uid != os.getuid():
            self._escapes_controls = True
        self._follower.on_run_started(job, truncates)

    def copy_new_output(self, job_has_ended: bool) -> OSError | None:
        """Returns the error if the file cannot be opened. Errors in writing to stdout are raised."""
        error = self._follower.copy_new_output(job_has_ended)
        if job_has_ended:
            self._end_partial_line()
        return error

    def _on_rewind(self) -> None:
        self._end_partial_line()
        self._console.say(f"{os.fsdecode(self.path)} starts anew")

    def _end_partial_line(self) -> None:
        if self._partial_line:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        if self._label:
            data = self._label_whole_lines(data)
        if self._escapes_controls:
            text = re.sub(r"[^\n\t]+", lambda match: printable(match[0]), data.decode(errors="replace"))
            data = text.encode()
        if sys.stdout:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def _label_whole_lines(self, data: bytes) -> bytes:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _MAX_PARTIAL_LINE:
            lines.append(self._partial_line)
            self._partial_line = b""
        if self._is_terminal:  # There, a progress bar's carriage returns would write over the label.
            lines = [after_last_carriage_return(line) for line in lines]
        return b"".join(b"%s: %s\n" % (self._label, line) for line in lines)
