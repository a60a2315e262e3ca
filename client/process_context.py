"""The SubmitContext of this process, for the commands and the Python API."""

import os
import resource
from collections.abc import Sequence

from batchyard.client.options import Warn
from batchyard.client.submit.context import RESOURCE_LIMITS, SubmitContext
from batchyard.conf.location import short_hostname


def process_context(argv: Sequence[str], warn: Warn, pid: int) -> SubmitContext:
    """`pid` is the process that the user started, which under the fork server is not this one."""
    return SubmitContext(
        argv=argv,
        environ=dict(os.environ),
        directory="",
        host=short_hostname(),
        pid=pid,
        session_id=os.getsid(pid),
        umask=_read_umask(),
        resource_limits={name: _soft_limit(name) for name in RESOURCE_LIMITS},
        nice=os.getpriority(os.PRIO_PROCESS, 0),
        warn=warn,
    )


def _soft_limit(name: str) -> int:
    soft, _hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    return soft


def _read_umask() -> int:
    """os.umask can only read the mask by changing it, which would affect the other threads of the API's user."""
    with open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.removeprefix(b"Umask:"), 8)
    umask = os.umask(0o077)  # a sandbox such as gVisor does not list the mask
    os.umask(umask)
    return umask
