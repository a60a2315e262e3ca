"""The patterns in the names of a job's input and output files, such as %j."""

import posixpath
import re

from batchyard.sched.model.job import Job
from batchyard.sched.model.sluid import sluid
from batchyard.sched.model.step import BATCH_STEP, step_label, step_number

DEV_NULL = b"/dev/null"
RUN_HEADER = re.compile(rb"^--- batchyard: run \d+ of job [\d_]+ on \S+ at \S+ ---$", re.MULTILINE)
_NO_ARRAY_TASK = 4294967294  # what Slurm puts for %a in the name of a batch job's file, outside an array task
_MAX_WIDTH = 10  # of a number that is padded with zeros, as in %4j
_PLACEHOLDER = re.compile(rb"%(?P<width>\d{0,9})(?P<letter>[%AabJjNnrSstux])")


def follows_earlier_output(job: Job) -> bool:
    """Whether the run is a retry or a rerun. Its output then follows that of the earlier runs, after a RUN_HEADER."""
    return bool(job.retries or job.rerun)


def appends_output(job: Job) -> bool:
    """Whether this run of a batch job leaves what its output files hold."""
    return bool(job.spec.append) or follows_earlier_output(job)


def run_header(job: Job, node: str, time: str) -> bytes:
    job_id = f"{job.array_id}_{job.task_id}" if job.array_id else job.id
    return f"--- batchyard: run {job.run + 1} of job {job_id} on {node} at {time} ---\n".encode()


def differs_by_node_or_task(pattern: bytes) -> bool:
    """Whether the pattern names several files of one step, so that the nodes must open them, and not srun."""
    return b"\\" not in pattern and any(letter in b"Nnt" for _, letter in _PLACEHOLDER.findall(pattern))


def expand(pattern: bytes, job: Job, step: int = BATCH_STEP, node: str = "", node_id: int = 0, task: int = 0) -> bytes:
    """The file name that the pattern stands for. As in Slurm, a backslash anywhere turns all placeholders off."""
    if b"\\" in pattern:
        return pattern.replace(b"\\", b"")
    is_numbered_step = step >= 0
    array_task = job.task_id
    if array_task is None:
        array_task = 0 if is_numbered_step else _NO_ARRAY_TASK
    values: dict[bytes, int | str] = {
        b"%": "%",
        b"A": job.array_id or job.id,
        b"a": array_task,
        b"b": array_task % 10,
        b"J": job.id,
        b"j": job.id,
        b"N": node or "%N",
        b"n": node_id,
        b"r": job.run,
        b"S": sluid(job),
        b"s": step_number(step) if is_numbered_step else step_label(step),
        b"t": task,
        b"u": job.owner.name,
        b"x": job.spec.name,
    }

    def substitute(placeholder: re.Match[bytes]) -> bytes:
        value = values[placeholder["letter"]]
        text = str(value)
        if isinstance(value, int):
            width = int(placeholder["width"] or 0)
            text = text.zfill(min(width, _MAX_WIDTH))
        if placeholder["letter"] == b"J" and is_numbered_step:
            text += f".{step_number(step)}"
        return text.encode()

    return _PLACEHOLDER.sub(substitute, pattern)


def batch_path(job: Job, pattern: bytes) -> bytes:
    """The full path of a batch job's input, output or error file; empty if the pattern is."""
    if not pattern:
        return b""
    return posixpath.join(job.spec.work_dir, expand(pattern, job, node=job.batch_host))
