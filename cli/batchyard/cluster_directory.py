"""A cluster directory holds everything that one cluster on this machine reads and writes.

etc/    the conf files                      state/  the controller's store
bin/    the commands, for PATH              spool/  a spool for each node
env     the line that points a shell here   run/    pid files
dev/    stand-in files for GPUs             log/    the daemons' logs
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from batchyard.cli import launcher
from batchyard.cli.batchyard import conf_edit
from batchyard.cli.entry import PROGRAMS
from batchyard.client.errors import Failure
from batchyard.conf.location import conf_in, installed_command

DAEMONS = ("slurmctld", "slurmd", "sackd")
_FORBIDDEN_IN_PATH = '"#%[],\\\n'  # these mean something in a conf file's paths
_CONTROLLER_HOST_LINE = re.compile(r"\s*SlurmctldHost\s*=", re.I)
# The flags that `up` itself gives a cluster. They stay when the user sets their keys.
_OWN_FLAGS = {"SlurmctldParameters": "owner_only", "SlurmdParameters": "config_overrides"}
_MAX_SHEBANG_PATH = 119  # bytes; older kernels read only 127 of the line
_COMMAND_SCRIPT = """\
#!{python} -IS
import sys
sys.path.append({packages!a})
sys.argv[0] = {program!a}
from batchyard.cli.launcher import main
sys.exit(main())
"""


class VirtualNodes(NamedTuple):
    node_count: int
    cpus: int  # of each node, as are the next two
    gpus: int
    memory: int  # MiB


class ClusterOptions(NamedTuple):
    """The options of `batchyard up` that apply to any kind of node."""

    port: int = 0  # 0 opens no TCP port
    constrain_devices: bool = False
    extra_lines: Sequence[str] = ()  # of slurm.conf


class ClusterDirectory:
    def __init__(self, path: str) -> None:
        try:
            self.path = Path(path).resolve()
        except FileNotFoundError:
            raise Failure(f"the working directory has been deleted, so give {path} as an absolute path") from None
        self.conf = Path(conf_in(str(self.path)))
        if forbidden := set(str(self.path)).intersection(_FORBIDDEN_IN_PATH):
            raise Failure(f"a cluster's directory cannot have {min(forbidden)!r} in its path: {self.path}")

    def write_virtual_conf(self, nodes: VirtualNodes, options: ClusterOptions) -> None:
        """Describe nodes that exist only in the conf, with an empty file standing in for each GPU."""
        hardware = f"CPUs={nodes.cpus} RealMemory={nodes.memory}"
        gres_lines = []
        if nodes.gpus:
            hardware += f" Gres=gpu:{nodes.gpus}"
            gres_lines = [
                self._make_stand_in_gpus(f"node{number + 1}", nodes.gpus) for number in range(nodes.node_count)
            ]
        lines = [
            "ClusterName=virtual",
            "SelectTypeParameters=CR_CPU",
            *_with_flag(
                options.extra_lines, "SlurmdParameters", "config_overrides"
            ),  # they are not this machine's size
            f"NodeName=node[1-{nodes.node_count}] NodeHostname=localhost NodeAddr=127.0.0.1 {hardware}",
        ]
        self.write_conf(lines, gres_lines, options, owner_only=os.getuid() != 0)

    def _make_stand_in_gpus(self, node: str, count: int) -> str:
        """Returns their line of gres.conf."""
        directory = self.path / "dev" / node
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            file = directory / f"gpu{index}"
            file.touch()
            file.chmod(0o666)
        return f"NodeName={node} Name=gpu File={_conf_path(directory / f'gpu[0-{count - 1}]')}"

    def write_conf(self, lines: list[str], gres_lines: list[str], options: ClusterOptions, owner_only: bool) -> None:
        """Write the three conf files. `lines` follow those that every slurm.conf here has, and so override them."""
        common = [
            f"SlurmctldPort={options.port}" if options.port else "SlurmctldPort=0  # 0: no TCP port",
            f"StateSaveLocation={_conf_path(self.path / 'state')}",
            f"SlurmdSpoolDir={_conf_path(self.path / 'spool/%n')}",
            f"SlurmctldPidFile={_conf_path(self.path / 'run/slurmctld.pid')}",
            f"SlurmdPidFile={_conf_path(self.path / 'run/slurmd-%n.pid')}",
            f"SlurmctldLogFile={_conf_path(self.path / 'log/slurmctld.log')}",
            f"SlurmdLogFile={_conf_path(self.path / 'log/slurmd-%n.log')}",
            "GresTypes=gpu",
            "ReturnToService=1",
            "MaxJobCount=1000000",
            "MaxArraySize=1000001",
        ]
        if not any(_CONTROLLER_HOST_LINE.match(line) for line in lines):  # a second one would be taken for a backup
            common.insert(0, "SlurmctldHost=localhost(127.0.0.1)")
        if owner_only:
            lines = _with_flag(lines, "SlurmctldParameters", "owner_only")
        files = {
            "gres.conf": gres_lines,
            "cgroup.conf": [f"ConstrainDevices={'yes' if options.constrain_devices else 'no'}"],
            "slurm.conf": [*common, *lines, "PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP"],
        }
        self.conf.parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            self.conf.with_name(name).write_bytes(os.fsencode("".join(f"{line}\n" for line in content)))

    def conf_files_with(self, options: ClusterOptions) -> dict[Path, bytes]:
        """What the conf files would be with these options, and with all their other settings as they are."""
        files = self.read_conf_files()
        text = os.fsdecode(files[self.conf])
        lines = [f"SlurmctldPort={options.port}"] if options.port else []
        lines += options.extra_lines
        for key, flag in _OWN_FLAGS.items():
            if conf_edit.has_flag(text, key, flag):
                lines = _joining_flag(lines, key, flag)
        files[self.conf] = os.fsencode(conf_edit.with_lines(text, lines))
        if options.constrain_devices:
            cgroup_conf = self.conf.with_name("cgroup.conf")
            text = os.fsdecode(files.get(cgroup_conf, b""))
            files[cgroup_conf] = os.fsencode(conf_edit.with_lines(text, ["ConstrainDevices=yes"]))
        return files

    def replace_conf_files(self, files: dict[Path, bytes]) -> None:
        """Make these the only conf files. Each is replaced whole or not at all."""
        present = self.read_conf_files()
        for path, content in files.items():
            if content != present.get(path):
                target = path.resolve()
                temporary = target.with_suffix(".new")
                temporary.write_bytes(content)
                if path in present:
                    shutil.copymode(target, temporary)
                temporary.replace(target)
        for path in present.keys() - files.keys():
            path.unlink()

    def read_conf_files(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in sorted(self.conf.parent.glob("*.conf"))}

    def back_up_replaced(self, earlier: dict[Path, bytes]) -> Iterator[Path]:
        """Keep each earlier conf file that has changed, since it may have been edited by hand. Yields the copies."""
        for path, content in earlier.items():
            if content and path.read_bytes() != content:
                copy = path.with_suffix(".conf.old")
                copy.write_bytes(content)
                yield copy

    def write_env(self) -> str:
        """Write bin/ and env, and return env's line.

        PATH gains only batchyard's commands, so that they hide nothing but another Slurm.
        """
        commands = self.path / "bin"
        commands.mkdir(exist_ok=True)
        for program in (*PROGRAMS, *DAEMONS):
            _write_command(commands / program)
        line = f'export SLURM_CONF={shlex.quote(str(self.conf))} PATH={shlex.quote(str(commands))}:"$PATH"'
        (self.path / "env").write_bytes(os.fsencode(f"{line}\n"))
        return line


def _conf_path(path: Path) -> str:
    """The path as a conf file spells it: in quotes, if it has a blank."""
    return f'"{path}"' if len(str(path).split()) > 1 else str(path)


def _with_flag(lines: Sequence[str], key: str, flag: str) -> list[str]:
    return [f"{key}={flag}", *_joining_flag(lines, key, flag)]


def _joining_flag(lines: Sequence[str], key: str, flag: str) -> list[str]:
    """A key's last line wins, so the flag joins every line that sets the key."""
    setting = re.compile(rf'^\s*{key}\s*=\s*"?(?=\w)', re.I)
    return [setting.sub(rf"\g<0>{flag},", line) for line in lines]


def _write_command(path: Path) -> None:
    """Where possible, a script that starts Python faster than the installer's wrapper does; else a link to that."""
    packages = Path(launcher.__file__).parents[2]
    installed = installed_command(path.name)
    fits_shebang = len(sys.executable.split()) == 1 and len(os.fsencode(sys.executable)) <= _MAX_SHEBANG_PATH
    temporary = path.with_suffix(".new")
    temporary.unlink(missing_ok=True)
    if path.name in PROGRAMS and fits_shebang and (packages / "batchyard").is_dir():
        script = _COMMAND_SCRIPT.format(python=sys.executable, packages=str(packages), program=installed)
        temporary.write_bytes(os.fsencode(script))
        temporary.chmod(0o755)
    else:
        temporary.symlink_to(installed)
    temporary.replace(path)
