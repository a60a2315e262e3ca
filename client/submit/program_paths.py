"""Where sbatch looks for its script, and salloc and srun for their command, in the order that Slurm does."""

import os

from batchyard.client.errors import Failure
from batchyard.client.submit.context import SubmitContext


def find_script(name: str, work_dir: str, context: SubmitContext) -> str:
    """The submitter's directory comes first, then the job's, and then PATH. A name that is in none stays as it is."""
    directories = ["", work_dir]
    if "/" not in name:
        directories += os.get_exec_path(context.environ)
    paths = (os.path.join(directory, name) for directory in directories)
    return next((path for path in paths if _is_file_or_stream(context.resolve(path))), name)


def _is_file_or_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isdir(path)


def find_command(name: str, work_dir: str, context: SubmitContext) -> str | None:
    """The executable file for a command that runs in `work_dir`. PATH comes before that directory."""
    directories = [""] if "/" in name else [*os.get_exec_path(context.environ), ""]
    paths = (os.path.join(work_dir, directory, name) for directory in directories)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def require_command(name: str, work_dir: str, context: SubmitContext) -> None:
    """For SLURM_TEST_EXEC and LaunchParameters=test_exec, under which srun looks for the command on its own host."""
    if not find_command(name, work_dir, context):
        raise Failure(f"Can not execute {name}", level="fatal")
