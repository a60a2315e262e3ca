"""Tells the compute processes of this node's jobs from the others on a GPU, and names the others."""

from typing import NamedTuple

import psutil

from batchyard.sched.model.telemetry import Reading

_MPS_SERVER = "nvidia-cuda-mps"  # as the kernel shortens it; the server stays on the card with no client


class OutsideUse(NamedTuple):
    """As in DeviceUse."""

    outside: str = ""
    unattributed: str = ""


def outside_use(reading: Reading, spool: str, conf: str) -> OutsideUse:
    pids = sorted(reading.compute)
    if not reading.same_pids:
        return OutsideUse(unattributed=_first_of([f"process {pid} of the host" for pid in pids]))
    names = (_name_if_outside(pid, spool, conf) for pid in pids)
    return OutsideUse(outside=_first_of([name for name in names if name]))


def _first_of(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)


def _name_if_outside(pid: int, spool: str, conf: str) -> str | None:
    try:
        process = psutil.Process(pid)
        name = process.name()
        if name.startswith(_MPS_SERVER) or process.status() == psutil.STATUS_ZOMBIE or _is_ours(process, spool, conf):
            return None
        # The uid stands for the user, since looking a name up could block the daemon.
        return f"process {pid} ({ascii(name)[1:-1]}) of uid {process.uids().real}"
    except psutil.AccessDenied:
        return f"process {pid}"
    except psutil.NoSuchProcess:
        return f"process {pid}" if psutil.pid_exists(pid) else None  # under hidepid, others' processes do not show


def _is_ours(process: psutil.Process, spool: str, conf: str) -> bool:
    """A job's process is beneath a supervisor, whose command line names the spool, or beneath the job's salloc."""
    for ancestor in process.parents():
        if spool in ancestor.cmdline():
            return True
        if ancestor.name() == "salloc":
            try:
                return process.environ().get("BATCHYARD_CONF") == conf
            except psutil.AccessDenied:
                return False
    return False
