"""Where the output of a job or step goes, and how to read and follow such a file.

The paths are as the job's own hosts see them. They are read directly, so this host must share their file system.
"""

import errno
import os
import posixpath
import re
import stat
import time
from collections.abc import Callable
from typing import BinaryIO

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.model.filenames import DEV_NULL, RUN_HEADER, batch_path, differs_by_node_or_task, expand
from batchyard.sched.model.job import Job
from batchyard.sched.model.snapshot import live_path
from batchyard.sched.model.step import BATCH_STEP, Step

BINARY_DATA = "(binary data)"  # stands for a line of it

_CHUNK_SIZE = 256 << 10
_TAIL_BYTES = 64 << 10  # how much of a file's end is read to find its last lines
_MAX_LINE_LENGTH = 500
_TERMINAL_CODE = re.compile(rb"\x1b\[[0-9;]*[mKA]")  # colours, and the moves of nested progress bars
_COMPARED_BYTES = 256  # how much of what was last copied is kept, to notice that the file was rewritten
_MTIME_LAG = 0.01  # seconds by which a file's modification time may lag behind the clock
_LAUNCH_TIME = 1  # seconds within which a run opens its output file


def output_paths(job: Job, step: Step | None = None, stderr: bool = False) -> list[bytes]:
    """The files that get the stdout or the stderr of a job or step: several if each task or node has its own.

    There are none if it is thrown away, or goes to an srun's own streams. For a step of a batch job those are usually
    the job's files. A job that srun or salloc made has none but its steps'.
    """
    spec = job.spec if step is None or step.id == BATCH_STEP else step.spec
    pattern = spec.stderr if stderr and spec.stderr else spec.stdout
    paths = [batch_path(job, pattern)] if step is None or step.id == BATCH_STEP else _step_paths(job, step, pattern)
    if job.finished:  # What it wrote within its snapshot has been moved to the work tree.
        paths = list(map(live_path, paths))
    return [path for path in dict.fromkeys(paths) if path not in (b"", DEV_NULL)]


def _step_paths(job: Job, step: Step, pattern: bytes) -> list[bytes]:
    names_one_task = pattern.isdigit() and len(pattern) < 10 and int(pattern) < step.ntasks
    if names_one_task or pattern.lower() in (b"", b"-", b"all", b"none"):  # These are srun's modes, and not files.
        return []
    if differs_by_node_or_task(pattern):
        names = [
            expand(pattern, job, step.id, node, node_index, rank)
            for node_index, node in enumerate(step.nodes)
            for rank in step.ranks[node_index]
        ]
    else:
        names = [expand(pattern, job, step.id, "", 0, 0)]
    return [posixpath.join(step.spec.work_dir or job.spec.work_dir, name) for name in names]


def after_last_carriage_return(line: bytes) -> bytes:
    """What a terminal would leave of a progress bar, which draws itself again after each carriage return."""
    _, _, last_state = line.rstrip(b"\r").rpartition(b"\r")
    return last_state


def is_shared_by_tasks(job: Job, path: bytes) -> bool:
    """Whether the other tasks of the job's array write to this file of its script too."""
    if not job.array_id or job.task_id is None or ranges.count(job.spec.array) == 1:
        return False
    other_task = replace(job, id=job.id + 1, task_id=job.task_id + 1)
    return path in (batch_path(other_task, job.spec.stdout), batch_path(other_task, job.spec.stderr))


def read_last_lines(path: bytes, count: int) -> list[str]:
    """As `read_tail`, for a number of lines."""
    return read_tail(path, _TAIL_BYTES)[-count:]


def read_tail(path: bytes, size: int) -> list[str]:
    """The lines in the file's last `size` bytes that its job's latest run wrote. Raises OSError.

    They are as a terminal would leave them, but without colours, and cut short if they are very long.
    """
    with _open_plain_file(path) as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        data = file.read(size)
    headers = list(RUN_HEADER.finditer(data)) if b"--- batchyard" in data else []  # The test is far faster.
    if headers:
        data = data[headers[-1].end() :].removeprefix(b"\n")
    data = _TERMINAL_CODE.sub(b"", data).rstrip()
    if not data:
        return []
    if b"\r" in data:
        data = b"\n".join(map(after_last_carriage_return, data.split(b"\n")))
    text = data.decode(errors="replace")
    lines = (text.expandtabs() if "\t" in text else text).split("\n")
    if "\ufffd" in text or max(map(len, lines)) > _MAX_LINE_LENGTH:
        return list(map(_fit_for_reading, lines))
    return lines


def _fit_for_reading(text: str) -> str:
    if "\ufffd" in text and 5 * text.count("\ufffd") > len(text):  # Text in another encoding has fewer.
        return BINARY_DATA
    return text if len(text) <= _MAX_LINE_LENGTH else f"{text[:_MAX_LINE_LENGTH]}..."


def _open_plain_file(path: bytes) -> BinaryIO:
    """A job's output may be a pipe or a terminal, and reading that would block or take another reader's data."""
    if not os.path.exists(path):  # It may have been moved out of a snapshot while it was followed.
        path = live_path(path)
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file")
    return open(fd, "rb")


class FileFollower:
    """Passes what is new in one output file to `on_output`, each time that it is asked to.

    The file is opened afresh each time, since that is what makes an NFS client look for changes.

    A requeued job writes its file again from the start. That is noticed in two ways. The file may be shorter than what
    was copied, or differ in the last bytes that were. A new run may also write the very same bytes, so once a run that
    truncates the file has modified it, the copy starts again in any case. Until then, the earlier run's output is not
    shown as if it were the new one's.
    """

    def __init__(
        self,
        path: bytes,
        on_output: Callable[[bytes], object],
        on_rewind: Callable[[], object],
        last_lines: int | None = None,
    ) -> None:
        self.path = path
        self._on_output = on_output  # gets raw bytes, which may end within a line
        self._on_rewind = on_rewind  # is called before the file is copied from its start again
        self._last_lines = last_lines  # how many old lines the first copy shows; None is all

        self._offset = 0  # how far the file has been copied
        self._last_bytes = b""  # those just before the offset
        self._rewind_time = time.time()  # when the offset was last 0
        self._run_start = 0.0  # of the latest run that truncates the file
        self._must_rewind = False  # whether what was copied is from before that run

    def on_run_started(self, job: Job, truncates: bool) -> None:
        """A run has started, and will open the file some time later."""
        if truncates:
            self._run_start = job.start_time
            self._must_rewind = self._offset > 0 and self._rewind_time < job.start_time

    def copy_new_output(self, job_has_ended: bool) -> OSError | None:
        """Returns the error if the file cannot be opened. Those of `on_output` are raised."""
        last_lines = self._last_lines
        self._last_lines = None  # Even if the file is missing now, since all of it will then be new.
        try:
            file = _open_plain_file(self.path)
        except OSError as error:
            return error
        with file:
            status = os.fstat(file.fileno())
            is_current = job_has_ended or self._was_modified_by_run(status.st_mtime)
            if is_current and self._must_rewind:
                self._rewind()
            if is_current or self._offset:
                self._copy(file, status.st_size, last_lines)
        return None

    def _was_modified_by_run(self, mtime: float) -> bool:
        """Allows for the lag of file times only once the run must have opened the file."""
        lag = _MTIME_LAG if time.time() > self._run_start + _LAUNCH_TIME else 0
        return mtime >= self._run_start - lag

    def _copy(self, file: BinaryIO, size: int, last_lines: int | None) -> None:
        if last_lines is not None:
            self._offset = _offset_of_last_lines(file, size, min(last_lines, size))
        file.seek(self._offset - len(self._last_bytes))
        if file.read(len(self._last_bytes)) != self._last_bytes or size < self._offset:
            self._rewind()
            file.seek(0)
        while self._offset < size and (data := file.read(_CHUNK_SIZE)):
            self._offset += len(data)
            self._last_bytes = (self._last_bytes + data)[-_COMPARED_BYTES:]
            self._on_output(data)

    def _rewind(self) -> None:
        self._on_rewind()
        self._offset = 0
        self._last_bytes = b""
        self._rewind_time = time.time()
        self._must_rewind = False


def _offset_of_last_lines(file: BinaryIO, size: int, count: int) -> int:
    """Where the file's last lines start. It reads backwards, a chunk at a time."""
    if not count:
        return size
    end = size - 1  # A newline in the very last byte starts no line.
    while end > 0:
        start = file.seek(max(0, end - _CHUNK_SIZE))
        before, *lines = file.read(end - start).rsplit(b"\n", count)
        if len(lines) == count:
            return start + len(before) + 1
        count -= len(lines)
        end = start
    return 0
