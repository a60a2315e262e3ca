"""A cluster folder: everything that one cluster on this machine reads and writes."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from batchyard.cli import launcher
from batchyard.cli.entry import PROGRAMS
from batchyard.client.errors import Failure
from batchyard.conf.location import conf_in, installed_command

DAEMONS = ("slurmctld", "slurmd", "sackd")
_UNSPEAKABLE = '"#%[],\\\n'  # these mean something in a conf file's paths
_NAMES_HOST = re.compile(r"\s*SlurmctldHost\s*=", re.I)  # a second one would be taken for a backup
_LEAN = """\
#!{python} -IS
import sys
sys.path.append({packages!a})
sys.argv[0] = {program!a}
from batchyard.cli.launcher import main
sys.exit(main())
"""


@dataclass(frozen=True)
class VirtualNodes:
    nodes: int
    cpus: int
    gpus: int
    memory: int


def _quoted(path: Path) -> str:
    return f'"{path}"' if len(str(path).split()) > 1 else str(path)


def _with_flag(lines: list[str], key: str, flag: str) -> list[str]:
    """A key's last line wins, so the flag joins every line that sets the key."""
    setting = re.compile(rf'^\s*{key}\s*=\s*"?(?=\w)', re.I)
    return [f"{key}={flag}", *(setting.sub(rf"\g<0>{flag},", line) for line in lines)]


def _write_command(path: Path) -> None:
    """Where it can, a script that starts Python with less than the installer's wrapper does; else a link to that."""
    packages, fresh = Path(launcher.__file__).parents[2], path.with_suffix(".new")
    fresh.unlink(missing_ok=True)
    plain = len(sys.executable.split()) == 1 and len(os.fsencode(sys.executable)) < 120
    if path.name in PROGRAMS and plain and (packages / "batchyard").is_dir():
        script = _LEAN.format(python=sys.executable, packages=str(packages), program=installed_command(path.name))
        fresh.write_bytes(os.fsencode(script))
        fresh.chmod(0o755)
    else:
        fresh.symlink_to(installed_command(path.name))
    fresh.replace(path)


class ClusterDirectory:
    def __init__(self, path: str) -> None:
        try:
            self.path = Path(path).resolve()
        except FileNotFoundError:
            raise Failure(f"the working folder has been deleted, so give {path} as an absolute path") from None
        self.conf = Path(conf_in(str(self.path)))
        if odd := set(str(self.path)).intersection(_UNSPEAKABLE):
            raise Failure(f"a cluster's folder cannot have {min(odd)!r} in its path: {self.path}")

    def write_virtual(self, shape: VirtualNodes, port: int, constrain: bool, extra: list[str]) -> None:
        """Nodes that exist only in the conf, with an empty file standing in for each GPU."""
        names = [f"node{number}" for number in range(1, shape.nodes + 1)]
        gres = []
        for name in names if shape.gpus else ():
            (devices := self.path / "dev" / name).mkdir(parents=True, exist_ok=True)
            for index in range(shape.gpus):
                (devices / f"gpu{index}").touch()
                (devices / f"gpu{index}").chmod(0o666)
            gres.append(f"NodeName={name} Name=gpu File={_quoted(devices / f'gpu[0-{shape.gpus - 1}]')}")
        hardware = f"CPUs={shape.cpus} RealMemory={shape.memory}" + f" Gres=gpu:{shape.gpus}" * bool(shape.gpus)
        lines = [
            "ClusterName=virtual",
            "SelectTypeParameters=CR_CPU",
            *_with_flag(extra, "SlurmdParameters", "config_overrides"),  # their size is not this machine's
            f"NodeName=node[1-{shape.nodes}] NodeHostname=localhost NodeAddr=127.0.0.1 {hardware}",
        ]
        self.write(lines, gres, port, constrain, private=os.getuid() != 0)

    def write(self, lines: list[str], gres: list[str], port: int, constrain: bool, private: bool) -> None:
        common = [
            *["SlurmctldHost=localhost(127.0.0.1)"] * (not any(_NAMES_HOST.match(line) for line in lines)),
            f"SlurmctldPort={port}" + "  # 0: no TCP port" * (not port),
            f"StateSaveLocation={_quoted(self.path / 'state')}",
            f"SlurmdSpoolDir={_quoted(self.path / 'spool/%n')}",
            f"SlurmctldPidFile={_quoted(self.path / 'run/slurmctld.pid')}",
            f"SlurmdPidFile={_quoted(self.path / 'run/slurmd-%n.pid')}",
            f"SlurmctldLogFile={_quoted(self.path / 'log/slurmctld.log')}",
            f"SlurmdLogFile={_quoted(self.path / 'log/slurmd-%n.log')}",
            "GresTypes=gpu",
            "ReturnToService=1",
            "MaxJobCount=1000000",
            "MaxArraySize=1000001",
        ]
        if private:
            lines = _with_flag(lines, "SlurmctldParameters", "owner_only")
        self.conf.parent.mkdir(parents=True, exist_ok=True)
        files = {
            "gres.conf": gres,
            "cgroup.conf": [f"ConstrainDevices={'yes' if constrain else 'no'}"],
            "slurm.conf": [*common, *lines, "PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP"],
        }
        for name, content in files.items():
            self.conf.with_name(name).write_bytes(os.fsencode("".join(f"{line}\n" for line in content)))

    def described(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in sorted(self.conf.parent.glob("*.conf"))}

    def keep_replaced(self, earlier: dict[Path, bytes]) -> Iterator[Path]:
        """They may have been edited by hand."""
        for path, content in earlier.items():
            if content and path.read_bytes() != content:
                (kept := path.with_suffix(".conf.old")).write_bytes(content)
                yield kept

    def write_env(self) -> str:
        """A line for a shell. Its PATH gains only our commands, so that they hide nothing but another Slurm."""
        (commands := self.path / "bin").mkdir(exist_ok=True)
        for program in (*PROGRAMS, *DAEMONS):
            _write_command(commands / program)
        line = f'export SLURM_CONF={shlex.quote(str(self.conf))} PATH={shlex.quote(str(commands))}:"$PATH"'
        (self.path / "env").write_bytes(os.fsencode(f"{line}\n"))
        return line
