"""What a submission takes from whoever submits it.

The user's identity is not part of it: the daemon that takes the call learns that from the kernel.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.options import Warn

# The resource limits that a job can inherit, by the lower-case name of their RLIMIT_* constant.
RESOURCE_LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack")


class SubmitContext(NamedTuple):
    argv: Sequence[str]  # the command line, with the program's name, as it is to be recorded
    environ: Mapping[str, str]
    directory: str  # where relative paths start; empty is this process's working directory
    host: str
    pid: int
    session_id: int
    umask: int
    resource_limits: dict[str, int]  # the soft ones
    nice: int  # of the submitting process, and not of the job
    warn: Warn

    def resolve(self, path: str) -> str:
        """The path by which to open a file that the user named."""
        return os.path.join(self.directory, path) if path else path

    def absolute_path(self, path: str) -> str:
        try:
            return os.path.abspath(os.path.join(self.directory, path))
        except FileNotFoundError:
            raise Failure("the current directory no longer exists") from None

    def without_warnings(self) -> "SubmitContext":
        return self._replace(warn=lambda text: None)
