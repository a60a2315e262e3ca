"""The patterns in the names of a job's input and output files, such as %j."""

import posixpath
import re

from batchyard.sched.model.job import Job
from batchyard.sched.model.step import BATCH, step_label

NULL = b"/dev/null"
NO_TASK = 4294967294  # what Slurm puts for %a outside an array task
SLUID_DIGITS, SLUID_RUN_BITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ", 20
_PATTERN = re.compile(rb"%(\d{0,9})([%AabJjNnrSstux])")


def sluid(job: Job) -> str:
    """An id for one run of a job, in the form of Slurm's: "s" and 13 base-32 digits."""
    number = job.id << SLUID_RUN_BITS | job.run
    return "s" + "".join(SLUID_DIGITS[number >> shift & 31] for shift in range(60, -1, -5))


def per_node(pattern: bytes) -> bool:
    """Whether the name differs between tasks or nodes, so that the nodes must open it."""
    return b"\\" not in pattern and any(letter in b"Nnt" for _, letter in _PATTERN.findall(pattern))


def expand(pattern: bytes, job: Job, step: int = BATCH, node: str = "", node_id: int = 0, task: int = 0) -> bytes:
    if b"\\" in pattern:
        return re.sub(rb"\\(.?)", rb"\1", pattern, flags=re.DOTALL)
    task_id = NO_TASK if job.task_id is None else job.task_id
    values: dict[bytes, int | str] = {
        b"%": "%",
        b"A": job.array_id or job.id,
        b"a": task_id,
        b"b": task_id % 10,
        b"J": job.id,
        b"j": job.id,
        b"N": node or "%N",
        b"n": node_id,
        b"r": job.run,
        b"S": sluid(job),
        b"s": step if step >= 0 else step_label(step),
        b"t": task,
        b"u": job.owner.name,
        b"x": job.spec.name,
    }

    def replace(match: re.Match[bytes]) -> bytes:
        value = values[match[2]]
        text = value if isinstance(value, str) else str(value).zfill(min(int(match[1] or 0), 10))
        return (f"{text}.{step}" if match[2] == b"J" and step >= 0 else text).encode()

    return _PATTERN.sub(replace, pattern)


def batch_path(job: Job, pattern: bytes) -> bytes:
    """The full path of one of a batch job's three files; empty if the pattern is."""
    if not pattern:
        return b""
    return posixpath.join(job.spec.work_dir, expand(pattern, job, node=job.placement[0].node if job.placement else ""))
