"""The directory that a PMIx server and its tasks share, for their session files and their shared memory.

It is in /dev/shm, which containers see too. Its name is random, so a link in the step's directory records it, by which
slurmd can remove it if the supervisor is lost.
"""

import contextlib
import os
import shutil

from batchyard.sched.model.job import Identity
from batchyard.sched.model.mpi_variables import PMIX_DIRECTORY_PREFIX

_LINK = "pmix"


def make_pmix_directory(step_directory: str, owner: Identity) -> str:
    """Raises OSError."""
    directory = PMIX_DIRECTORY_PREFIX + os.urandom(8).hex()
    os.mkdir(directory, 0o700)
    try:
        os.symlink(directory, os.path.join(step_directory, _LINK))
    except OSError:
        os.rmdir(directory)
        raise
    os.chmod(directory, 0o700)  # the umask is the job's
    if os.getuid() == 0:
        os.chown(directory, owner.uid, owner.gid)
    return directory


def remove_pmix_directory(step_directory: str) -> None:
    """If the step has one. `rmtree` follows no link that the user has put in its place, or inside it."""
    with contextlib.suppress(OSError):
        shutil.rmtree(os.readlink(os.path.join(step_directory, _LINK)), ignore_errors=True)
