"""The first conf files and the key of a cluster of several machines."""

import json
import os
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.location import SYSTEM_CONF, installed_command

_MOST_PER_CPU = 2000  # MiB; the other machines may have less than this one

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
_NEXT = """
Next, with batchyard installed in the same place on every machine:

1. Add each other machine that is to run jobs:
     ssh HOST {bin}/slurmd -C >> {folder}/slurm.conf
2. Copy the folder to every other machine. Whoever can read the key can act as any user.
     scp -rp {folder} HOST:{parent}
3. Start the daemons: slurmctld here, slurmd where jobs run, and sackd on a login host that runs neither.
     {batchyard} units --install slurmctld slurmd
     systemctl enable --now slurmctld slurmd
4. See that every node is idle:
     {sinfo}"""


def write_starter(folder: Path, name: str) -> Iterator[str]:
    """Says what it does. An existing slurm.conf stops it, since a new key would cut that cluster's machines off."""
    conf = folder / "slurm.conf"
    if os.path.lexists(conf):
        raise Failure(f"{conf} exists already, so nothing was changed")
    node = subprocess.run(
        [installed_command("slurmd"), "-C"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()
    facts = dict(pair.partition("=")[::2] for pair in node.split())
    memory = min(_MOST_PER_CPU, int(facts["RealMemory"]) // int(facts["CPUs"]))
    obstacles = _try_constraints()
    polling = _MEMORY_POLLING if obstacles["ConstrainRAMSpace"] else ""
    slurm_conf = _SLURM_CONF.format(name=name, host=facts["NodeName"], memory=memory, memory_polling=polling, node=node)
    if "Gres" in facts and not _devices_have_files(slurm_conf):
        obstacles["ConstrainDevices"] = "an accelerator of this machine has no device file of its own"
    keeps_cgroup_conf = os.path.lexists(folder / "cgroup.conf")
    files = {
        "batchyard.key": (f"{os.urandom(32).hex()}\n", 0o600),
        "gres.conf": (_GRES_CONF, 0o644),
        "cgroup.conf": (_cgroup_conf(obstacles), 0o644),
        "slurm.conf": (slurm_conf, 0o644),
    }
    os.umask(0o022)  # every user's commands read the conf
    folder.mkdir(parents=True, exist_ok=True)
    for file, (text, mode) in files.items():
        yield f"{'wrote' if _write_new(folder / file, text, mode) else 'kept'} {folder / file}"
    if not keeps_cgroup_conf:
        for key, obstacle in obstacles.items():
            yield f"{key} is off: {obstacle}" if obstacle else f"{key} is on"
    if polling:
        yield "OverMemoryKill is on, in the place of ConstrainRAMSpace"
    place = "" if str(conf) == SYSTEM_CONF else f"SLURM_CONF={shlex.quote(str(conf))} "
    commands = {command: place + shlex.quote(installed_command(command)) for command in ("batchyard", "sinfo")}
    paths = {"bin": Path(installed_command("slurmd")).parent, "folder": folder, "parent": folder.parent}
    yield from _NEXT.format(**commands, **{key: shlex.quote(str(path)) for key, path in paths.items()}).splitlines()


def _try_constraints() -> dict[str, str]:
    """For each constraint of cgroup.conf, why this machine cannot enforce it; empty if it can."""
    program = [sys.executable, "-P", "-m", "batchyard.daemon.slurmd.try_constraints"]
    done = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        last_line = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise Failure(f"cannot try which constraints this machine can enforce: {last_line}")
    obstacles: dict[str, str] = json.loads(done.stdout)
    return obstacles


def _devices_have_files(slurm_conf: str) -> bool:
    """Under WSL, all GPUs are behind one file."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "slurm.conf").write_text(slurm_conf)
        Path(scratch, "gres.conf").write_text(_GRES_CONF)
        listed = subprocess.run(
            [installed_command("slurmd"), "-G", "-f", f"{scratch}/slurm.conf"], capture_output=True
        ).stdout
    return all(b" File=" in line for line in listed.splitlines() if b" Index=" in line)


def _cgroup_conf(obstacles: dict[str, str]) -> str:
    lines = [f"{key}=no  # {printable(obstacle)}" if obstacle else f"{key}=yes" for key, obstacle in obstacles.items()]
    return _CGROUP_CONF + "".join(f"{line}\n" for line in lines)


def closed_folder() -> Path | None:
    """One that keeps other users from this installation, as root's home does."""
    needed = Path(installed_command("sbatch")), Path(sys.executable).resolve(), Path(__file__).resolve()
    return next((each for path in needed for each in path.parents if not each.stat().st_mode & stat.S_IXOTH), None)


def _write_new(path: Path, text: str, mode: int) -> bool:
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
