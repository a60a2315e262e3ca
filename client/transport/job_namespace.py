"""Finds the namespaces in which a virtual cluster's jobs run, so that its node names resolve.

They differ from the daemons' own only in /etc/hosts. Each slurmstepd that is inside them leaves a record in a directory
beside the conf, which only the daemons' user may write. A record can never name a later process.
"""

import contextlib
import os

from batchyard.client.transport.channel import host_id

_SUFFIX = ".member"
_START_TIME_FIELD = 19  # among the fields of /proc/PID/stat that follow the command's name


def directory_of(conf: str) -> str:
    return os.path.join(os.path.dirname(conf), "names")


def record_member(conf: str, node: str) -> None:
    """Record that this process is inside the namespaces."""
    with open(os.path.join(directory_of(conf), node + _SUFFIX), "w") as file:
        file.write(_process_identity(os.getpid()))


def find_member(conf: str) -> int | None:
    """The pid of a living process that is inside the namespaces, if there is one."""
    directory = directory_of(conf)
    try:
        if os.stat(directory).st_uid != os.getuid():
            return None
        names = [name for name in os.listdir(directory) if name.endswith(_SUFFIX)]
    except OSError:
        return None
    for name in names:
        with contextlib.suppress(OSError, ValueError), open(os.path.join(directory, name)) as file:
            recorded = file.read()
            pid = int(recorded.split(" ")[0])
            if recorded == _process_identity(pid) and os.path.exists(
                f"/proc/{pid}/ns/mnt"
            ):  # a zombie has no namespaces
                return pid
    return None


def _process_identity(pid: int) -> str:
    """Unlike a pid, this is never given to another process."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        _, _, after_name = file.read().rpartition(b")")
    start_time = int(after_name.split()[_START_TIME_FIELD])
    return f"{pid} {start_time} {host_id()}"
