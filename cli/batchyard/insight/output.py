"""Where the output of a job or of a step goes. The paths are as the job's own hosts see them."""

import posixpath

from batchyard.sched.model.filenames import DEV_NULL, batch_path, differs_by_node_or_task, expand
from batchyard.sched.model.job import Job
from batchyard.sched.model.step import BATCH, Step


def output_paths(job: Job, step: Step | None = None, stderr: bool = False) -> list[bytes]:
    """The files that get its stdout or its stderr: several if each task or node has its own.

    There are none if it is thrown away, or goes to an srun's own streams. For a step of a batch job those are usually
    the job's files. A job that srun or salloc made has none but its steps'.
    """
    spec = job.spec if step is None or step.id == BATCH else step.spec
    pattern = (stderr and spec.stderr) or spec.stdout
    paths = [batch_path(job, pattern)] if step is None or step.id == BATCH else _step_paths(job, step, pattern)
    return [path for path in dict.fromkeys(paths) if path not in (b"", DEV_NULL)]


def _step_paths(job: Job, step: Step, pattern: bytes) -> list[bytes]:
    one_task = pattern.isdigit() and len(pattern) < 10 and int(pattern) < step.ntasks
    if one_task or pattern.lower() in (b"", b"-", b"all", b"none"):
        return []
    seats = [(name, at, rank) for at, name in enumerate(step.nodes) for rank in step.ranks[at]]
    names = (
        expand(pattern, job, step.id, *seat) for seat in (seats if differs_by_node_or_task(pattern) else [("", 0, 0)])
    )
    return [posixpath.join(step.spec.work_dir or job.spec.work_dir, name) for name in names]
