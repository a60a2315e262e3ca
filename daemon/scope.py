"""The systemd scope in which a node's supervisors and jobs live.

A v2 cgroup that hands controllers down can hold no process. If jobs' cgroups were beneath slurmd's service, systemd
could not start slurmd there again while a job ran. So they are in a unit of their own, as in Slurm.

systemd removes a scope when its last process has gone. Each slurmd therefore keeps one idle process in it, which ends
when that slurmd does. The scope outlives slurmd for as long as it has jobs, and the next slurmd joins it.
"""

import contextlib
import os
import subprocess
import zlib

from batchyard.client import systemd
from batchyard.daemon.step.containment import cgroups
from batchyard.daemon.step.context import Context

_ATTEMPTS = 3  # a scope that exists may lose its last job just before it is joined
# A unit stops before those that it comes after. At a shutdown, jobs must outlast slurmd but not their file systems.
_ORDER = ("--property=Before=slurmd.service", "--property=After=network.target remote-fs.target")

_holders: dict[str, subprocess.Popen[bytes]] = {}  # the idle process of each unit


def available() -> bool:
    return os.getuid() == 0 and systemd.manages_this_process()


def hold(spool: str) -> str:
    """Makes or joins the scope of the node with this spool, and gives the path of its cgroup. Raises OSError."""
    unit = _unit(spool)
    failure = OSError(f"systemd does not say where {unit} is")
    for _ in range(_ATTEMPTS):
        try:
            if unit not in _holders or _holders[unit].poll() is not None:
                _holders[unit] = _start_holder(unit, exists=bool(_cgroup_of(unit)))
            if path := _cgroup_of(unit):
                cgroups.enter_scope(path, _holders[unit].pid)
                return path
        except OSError as error:
            failure = error
        if holder := _holders.pop(unit, None):
            holder.communicate()
    raise failure


def restore(context: Context) -> None:
    """Makes the scope again if somebody has stopped it. Raises OSError."""
    holder = _holders.get(_unit(context.spool))
    if not context.scope or (holder and holder.poll() is None):
        return
    hold(context.spool)
    for hierarchy in context.hierarchies:
        if hierarchy.version == cgroups.V2:
            for controller in {cgroups.CPUSET, cgroups.MEMORY}.intersection(hierarchy.controllers):
                cgroups.hand_down(hierarchy.folder, controller)


def _unit(spool: str) -> str:
    return f"batchyard-jobs-{zlib.crc32(os.fsencode(spool)):08x}.scope"  # several nodes may share a host


def _cgroup_of(unit: str) -> str:
    return systemd.ask("systemctl", "show", "--value", "--property=ControlGroup", unit) or ""


def _start_holder(unit: str, exists: bool) -> subprocess.Popen[bytes]:
    """`cat` waits until this process ends, and its echo shows that systemd-run has made the scope."""
    wrapper = [] if exists else systemd.scope_command("Jobs of a batchyard node", f"--unit={unit}", *_ORDER)
    pipe = subprocess.PIPE
    holder = subprocess.Popen(
        [*wrapper, "cat"], bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True
    )
    assert holder.stdin and holder.stdout
    with contextlib.suppress(BrokenPipeError):
        holder.stdin.write(b".")
    if not holder.stdout.read(1):
        raise OSError(os.fsdecode(holder.communicate()[1]).strip() or "systemd-run has failed")
    return holder
