"""`batchyard init`: the first conf files and the key of a cluster of several machines."""

import json
import os
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.location import SYSTEM_CONF, installed_command

_MAX_MEMORY_PER_CPU = 2000  # MiB; the other machines may have less than this one

_SLURM_CONF = """\
# The same on every machine. After a change, run `batchyard check`, copy it round, and run `scontrol reconfigure`.
ClusterName={name}
SlurmctldHost={host}
StateSaveLocation=/var/lib/batchyard/state
SlurmdSpoolDir=/var/lib/batchyard/spool
GresTypes=gpu
ReturnToService=1

# Without this, a job that names no memory would take all of its node's.
DefMemPerCPU={memory}
{memory_polling}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP

# One line for each machine that runs jobs, as `slurmd -C` prints it there. Delete the first if this one runs none.
{node}
"""
_GRES_CONF = """\
# Each node finds the device files of the accelerators that its line in slurm.conf counts.
AutoDetect=full
"""
_MEMORY_POLLING = """
# This machine has no cgroup to limit a job's memory, so a job that passes its own is ended when that is noticed.
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=5
"""
_CGROUP_CONF = """\
# What keeps a job within its CPUs, accelerators and memory. A node that cannot enforce a line refuses to start.
"""
_NEXT_STEPS = """
Next, with batchyard installed in the same place on every machine:

1. Add each other machine that is to run jobs:
     ssh HOST {bin}/slurmd -C >> {directory}/slurm.conf
2. Copy the directory to every other machine. Whoever can read the key can act as any user.
     scp -rp {directory} HOST:{parent}
3. Start the daemons: slurmctld here, slurmd where jobs run, and sackd on a login host that runs neither.
     {batchyard} units --install slurmctld slurmd
     systemctl enable --now slurmctld slurmd
4. See that every node is idle:
     {sinfo}"""


class _NewFile(NamedTuple):
    name: str
    text: str
    mode: int = 0o644


def write_initial_conf(directory: Path, cluster_name: str) -> Iterator[str]:
    """Yields lines that say what it does, and what to do next.

    An existing slurm.conf stops it, since a new key would cut that cluster's machines off.
    """
    conf = directory / "slurm.conf"
    if os.path.lexists(conf):
        raise Failure(f"{conf} exists already, so nothing was changed")
    detection = subprocess.run([installed_command("slurmd"), "-C"], stdout=subprocess.PIPE, text=True, check=True)
    node_line = detection.stdout.strip()
    node = dict(pair.split("=", 1) for pair in node_line.split())
    why_off = _try_constraints()
    polls_memory = bool(why_off["ConstrainRAMSpace"])
    slurm_conf = _SLURM_CONF.format(
        name=cluster_name,
        host=node["NodeName"],
        memory=min(_MAX_MEMORY_PER_CPU, int(node["RealMemory"]) // int(node["CPUs"])),
        memory_polling=_MEMORY_POLLING if polls_memory else "",
        node=node_line,
    )
    if "Gres" in node and not _devices_have_files(slurm_conf):
        why_off["ConstrainDevices"] = "an accelerator of this machine has no device file of its own"

    had_cgroup_conf = os.path.lexists(directory / "cgroup.conf")
    files = [
        _NewFile("batchyard.key", f"{os.urandom(32).hex()}\n", mode=0o600),
        _NewFile("gres.conf", _GRES_CONF),
        _NewFile("cgroup.conf", _cgroup_conf(why_off)),
        _NewFile("slurm.conf", slurm_conf),
    ]
    os.umask(0o022)  # every user's commands read the conf
    directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        path = directory / file.name
        was_written = _write_unless_present(path, file.text, file.mode)
        yield f"wrote {path}" if was_written else f"kept {path}"

    if not had_cgroup_conf:
        for key, reason in why_off.items():
            yield f"{key} is off: {reason}" if reason else f"{key} is on"
    if polls_memory:
        yield "OverMemoryKill is on, in the place of ConstrainRAMSpace"
    yield from _next_steps(conf).splitlines()


def _next_steps(conf: Path) -> str:
    def quote(path: Path | str) -> str:
        return shlex.quote(str(path))

    conf_variable = "" if str(conf) == SYSTEM_CONF else f"SLURM_CONF={quote(conf)} "
    return _NEXT_STEPS.format(
        bin=quote(Path(installed_command("slurmd")).parent),
        directory=quote(conf.parent),
        parent=quote(conf.parent.parent),
        batchyard=conf_variable + quote(installed_command("batchyard")),
        sinfo=conf_variable + quote(installed_command("sinfo")),
    )


def _try_constraints() -> dict[str, str | None]:
    """For each constraint of cgroup.conf, why this machine cannot enforce it, or None if it can."""
    program = [sys.executable, "-P", "-m", "batchyard.daemon.slurmd.try_constraints"]
    done = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        _, _, last_line = os.fsdecode(done.stderr).strip().rpartition("\n")
        raise Failure(f"cannot try which constraints this machine can enforce: {last_line}")
    why_off: dict[str, str | None] = json.loads(done.stdout)
    return why_off


def _devices_have_files(slurm_conf: str) -> bool:
    """Under WSL, all GPUs are behind one file."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "slurm.conf").write_text(slurm_conf)
        Path(scratch, "gres.conf").write_text(_GRES_CONF)
        done = subprocess.run([installed_command("slurmd"), "-G", "-f", f"{scratch}/slurm.conf"], capture_output=True)
    device_lines = [line for line in done.stdout.splitlines() if b" Index=" in line]
    return all(b" File=" in line for line in device_lines)


def _cgroup_conf(why_off: dict[str, str | None]) -> str:
    lines = [f"{key}=no  # {printable(reason)}" if reason else f"{key}=yes" for key, reason in why_off.items()]
    return _CGROUP_CONF + "".join(f"{line}\n" for line in lines)


def directory_closed_to_others() -> Path | None:
    """A directory that keeps other users from this installation, as root's home does."""
    for needed in (Path(installed_command("sbatch")), Path(sys.executable).resolve(), Path(__file__).resolve()):
        for directory in needed.parents:
            if not directory.stat().st_mode & stat.S_IXOTH:
                return directory
    return None


def _write_unless_present(path: Path, text: str, mode: int) -> bool:
    """Returns whether the file was written."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return False
    try:
        with open(fd, "w") as file:
            print(text, end="", file=file, flush=True)
            os.fsync(fd)
    except OSError:
        path.unlink()  # or the next attempt would keep half a file
        raise
    return True
