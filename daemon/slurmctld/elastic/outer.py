"""Nodes that are jobs on an outer Slurm cluster."""

import os
import shlex
import shutil
import time
from collections import Counter

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.location import socket_name
from batchyard.conf.records import NodeConf
from batchyard.daemon.common import programs
from batchyard.daemon.common.programs import ProgramError
from batchyard.daemon.slurmctld.elastic.provider import Provider

# A job that was given no GPUs has no variable that says so, and its node would take any.
_SCRIPT = """\
#!/bin/sh
{preparation}left=$({squeue} --noheader --jobs="$SLURM_JOB_ID" --format=%L) || exit
job=$SLURM_JOB_ID
[ -n "$SLURM_JOB_GPUS$SLURM_GPUS_ON_NODE$CUDA_VISIBLE_DEVICES" ] || export CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES=
for name in $(env | sed -n 's/^\\(SLURM[A-Za-z0-9_]*\\)=.*/\\1/p') BATCHYARD_CONF; do unset "$name"; done
exec {slurmd} -D --instance-id="$job" --time-left="$left"
"""


class Outer(Provider):
    def launch(self, node: NodeConf) -> str:
        hardware, lifetime = node.hardware, self.recipe.lifetime
        logs = os.path.dirname(self.config.settings.node_log_file) or self.config.settings.state_save_location
        devices = Counter(
            f"{each.name}:{each.type}".rstrip(":") for each in hardware.devices if each.name in DEVICE_NAMES
        )
        options = [
            *("--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", f"--cpus-per-task={hardware.cpus}"),
            *[f"--mem={hardware.memory}"] * (hardware.memory > 1),
            *[f"--gres={','.join(f'{name}:{count}' for name, count in devices.items())}"] * bool(devices),
            f"--time={lifetime // 60 if lifetime else 'UNLIMITED'}",
            f"--output={os.path.join(logs, f'outer-{node.name}.out')}",
            *self._own_options(),
            f"--job-name={self._prefix}{node.name}",
        ]
        words = {"squeue": shlex.quote(self._command("squeue")), "slurmd": shlex.join(self.slurmd(node))}
        script = _SCRIPT.format(preparation=self.preparation(), **words)
        return self._run("sbatch", *options, script=script).strip().partition(";")[0]

    def list(self) -> list[str]:
        return [name for name, _ in self._jobs()]

    def terminate(self, node: NodeConf) -> None:
        give_up, cancelled = time.monotonic() + self.timeout, False
        while jobs := [job for name, job in self._jobs() if name == node.name]:
            if time.monotonic() > give_up:
                raise ProgramError(f"the outer job {jobs[0]} will not end")
            if cancelled:
                time.sleep(1)
            else:
                self._run("scancel", "--quiet", *jobs)
                cancelled = True

    @property
    def _prefix(self) -> str:
        """Two clusters of one user must not take each other's jobs for strays."""
        return f"batchyard-{socket_name(self.config.path)[-6:]}-"

    def _jobs(self) -> "tuple[tuple[str, str], ...]":
        """The node and the id of each."""
        lines = self._run("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j").splitlines()
        rows = (line.strip().partition(" ") for line in lines)
        return tuple((name.removeprefix(self._prefix), job) for job, _, name in rows if name.startswith(self._prefix))

    def _own_options(self) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.recipe.options))
        except ValueError as error:
            raise ProgramError(f"ProviderOptions: {error}") from None

    def _run(self, command: str, *words: str, script: str = "") -> str:
        conf = {"SLURM_CONF": self.recipe.outer_conf} if self.recipe.outer_conf else {}
        return programs.run((self._command(command), *words), self.environment() | conf, self.timeout, script)

    def _command(self, name: str) -> str:
        """Both clusters have an sbatch. Ours is the wrong one, unless OuterConf points it at another batchyard."""
        recipe = self.recipe
        if recipe.outer_conf and os.path.realpath(recipe.outer_conf) == self.config.path:
            raise ProgramError("OuterConf is this very cluster's")
        for folder in [recipe.outer_commands] if recipe.outer_commands else os.get_exec_path():
            if (sbatch := shutil.which("sbatch", path=folder)) and (
                not _is_ours(sbatch) or (recipe.outer_commands and recipe.outer_conf)
            ):
                return os.path.join(folder, name)
        raise ProgramError(
            f"{recipe.outer_commands or 'PATH'} has no sbatch but batchyard's: set OuterCommands to the outer cluster's"
            " folder of commands, and if that is a batchyard, OuterConf too"
        )


def _is_ours(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"batchyard.cli.launcher" in file.read(4096)
    except OSError:
        return False
