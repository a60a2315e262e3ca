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
from typing import NamedTuple

from batchyard.client import systemd
from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.daemon.slurmstepd.containment.confinement import enable_controllers
from batchyard.daemon.slurmstepd.context import NodeContext

# A unit stops before those that it comes after. At a shutdown, jobs must outlast slurmd but not their file systems.
_UNIT_ORDER = ("--property=Before=slurmd.service", "--property=After=network.target remote-fs.target")


class _HeldScope(NamedTuple):
    cgroup: str  # its path within the hierarchy
    holder: subprocess.Popen[bytes]  # the idle process


_held_scopes: dict[str, _HeldScope] = {}  # by spool


def is_available() -> bool:
    return os.getuid() == 0 and systemd.manages_this_process()


def hold(spool: str) -> str:
    """Make or join the scope of the node with this spool, and return the path of its cgroup. Raises OSError."""
    if not _is_held(spool):
        unit = f"batchyard-jobs-{zlib.crc32(os.fsencode(spool)):08x}.scope"  # several nodes may share a host
        try:
            _held_scopes[spool] = _make_or_join(unit)
        except OSError:  # the scope may have lost its last job just before it was joined
            _held_scopes[spool] = _make_or_join(unit)
    return _held_scopes[spool].cgroup


def restore(context: NodeContext) -> None:
    """Make the scope again if somebody has stopped it. Raises OSError."""
    if not context.scope or _is_held(context.spool):
        return
    hold(context.spool)
    for hierarchy in context.hierarchies:
        enable_controllers(hierarchy, hierarchy.directory)


def _is_held(spool: str) -> bool:
    return spool in _held_scopes and _held_scopes[spool].holder.poll() is None


def _make_or_join(unit: str) -> _HeldScope:
    existing = _cgroup_of(unit)
    holder = _start_holder(unit, exists=bool(existing))
    try:
        cgroup = existing or _cgroup_of(unit)
        if not cgroup:
            raise OSError(f"systemd does not say where {unit} is")
        cgroups.enter_scope(cgroup, holder.pid)
    except OSError:
        holder.communicate()
        raise
    return _HeldScope(cgroup, holder)


def _cgroup_of(unit: str) -> str:
    """Empty if there is no such unit."""
    return systemd.query("systemctl", "show", "--value", "--property=ControlGroup", unit) or ""


def _start_holder(unit: str, exists: bool) -> subprocess.Popen[bytes]:
    """`cat` waits until this process ends, and its echo shows that systemd-run has made the scope."""
    wrapper = [] if exists else systemd.scope_command("Jobs of a batchyard node", f"--unit={unit}", *_UNIT_ORDER)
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
