"""Nodes that are jobs on an outer Slurm cluster."""

import os
import shlex
import shutil
import time
from collections import Counter
from typing import NamedTuple

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.location import socket_name
from batchyard.conf.records import NodeConf
from batchyard.daemon.common import programs
from batchyard.daemon.common.programs import ProgramError
from batchyard.daemon.slurmctld.providers.base import NodeProvider

# The outer job's script. It clears the outer cluster's variables, and becomes a slurmd that knows its time limit.
# A job that was given no GPUs has no variable that says so, and its node would take any, so the script sets one.
_JOB_SCRIPT = """\
#!/bin/sh
{setup}left=$({squeue} --noheader --jobs="$SLURM_JOB_ID" --format=%L) || exit
job=$SLURM_JOB_ID
[ -n "$SLURM_JOB_GPUS$SLURM_GPUS_ON_NODE$CUDA_VISIBLE_DEVICES" ] || export CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES=
for name in $(env | sed -n 's/^\\(SLURM[A-Za-z0-9_]*\\)=.*/\\1/p') BATCHYARD_CONF; do unset "$name"; done
exec {slurmd} -D --instance-id="$job" --time-left="$left"
"""


class _OuterJob(NamedTuple):
    id: str
    node: str  # of this cluster


class SlurmProvider(NodeProvider):
    def launch(self, node: NodeConf) -> str:
        options = self._sbatch_options(node)
        script = _JOB_SCRIPT.format(
            setup=self.setup_script(),
            squeue=shlex.quote(self._find_command("squeue")),
            slurmd=shlex.join(self.slurmd_argv(node)),
        )
        job_id, _, _cluster = self._run("sbatch", *options, script=script).strip().partition(";")
        return job_id

    def list_nodes(self) -> list[str]:
        return [job.node for job in self._list_jobs()]

    def terminate(self, node: NodeConf) -> None:
        deadline = time.monotonic() + self.timeout
        is_cancelled = False
        while job_ids := [job.id for job in self._list_jobs() if job.node == node.name]:
            if time.monotonic() > deadline:
                raise ProgramError(f"the outer job {job_ids[0]} will not end")
            if is_cancelled:
                time.sleep(1)
            else:
                self._run("scancel", "--quiet", *job_ids)
                is_cancelled = True

    def _sbatch_options(self, node: NodeConf) -> list[str]:
        hardware = node.hardware
        options = ["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", f"--cpus-per-task={hardware.cpus}"]
        if hardware.memory > 1:  # 1 is the default of RealMemory
            options.append(f"--mem={hardware.memory}")
        gres = Counter(f"{each.name}:{each.type}".rstrip(":") for each in hardware.devices if each.name in DEVICE_NAMES)
        if gres:
            options.append("--gres=" + ",".join(f"{name}:{count}" for name, count in gres.items()))
        lifetime = self.template.lifetime
        options.append(f"--time={lifetime // 60 if lifetime else 'UNLIMITED'}")
        log_directory = os.path.dirname(self.config.settings.node_log_file) or self.config.settings.state_save_location
        options.append("--output=" + os.path.join(log_directory, f"outer-{node.name}.out"))
        try:
            options += shlex.split(self.template.options)
        except ValueError as error:
            raise ProgramError(f"ProviderOptions: {error}") from None
        options.append(f"--job-name={self._job_name_prefix}{node.name}")  # last, since the jobs are found by it
        return options

    @property
    def _job_name_prefix(self) -> str:
        """It differs between the clusters of one user, so that neither takes the other's jobs for its own orphans."""
        return f"batchyard-{socket_name(self.config.path)[-6:]}-"

    def _list_jobs(self) -> list[_OuterJob]:
        prefix = self._job_name_prefix
        jobs = []
        for line in self._run("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j").splitlines():
            job_id, _, name = line.strip().partition(" ")
            if name.startswith(prefix):
                jobs.append(_OuterJob(job_id, name.removeprefix(prefix)))
        return jobs

    def _run(self, command: str, *arguments: str, script: str = "") -> str:
        environment = self.environment()
        if self.template.outer_conf:
            environment["SLURM_CONF"] = self.template.outer_conf
        return programs.run((self._find_command(command), *arguments), environment, self.timeout, script)

    def _find_command(self, name: str) -> str:
        """Both clusters have an sbatch. batchyard's is the wrong one, unless OuterConf points it at another cluster."""
        template = self.template
        if template.outer_conf and os.path.realpath(template.outer_conf) == self.config.path:
            raise ProgramError("OuterConf is this very cluster's")
        outer_may_be_batchyard = template.outer_commands and template.outer_conf
        directories = [template.outer_commands] if template.outer_commands else os.get_exec_path()
        for directory in directories:
            sbatch = shutil.which("sbatch", path=directory)
            if sbatch and (outer_may_be_batchyard or not _is_batchyard_command(sbatch)):
                return os.path.join(directory, name)
        raise ProgramError(
            f"{template.outer_commands or 'PATH'} has no sbatch but batchyard's: set OuterCommands to the outer"
            " cluster's directory of commands, and if that is a batchyard, OuterConf too"
        )


def _is_batchyard_command(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"batchyard.cli.launcher" in file.read(4096)
    except OSError:
        return False
