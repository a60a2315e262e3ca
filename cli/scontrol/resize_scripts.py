"""The scripts with which a job that has shrunk corrects its own environment."""

from pathlib import Path
from typing import NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.conf.values import hostlist, ranges
from batchyard.sched.model.job import Job

_UNSET = ("SLURM_NPROCS", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE")  # later steps must say how many tasks they want


class _ShellSyntax(NamedTuple):
    set_variable: str
    unset_variable: str


_SYNTAX_BY_SUFFIX = {
    "sh": _ShellSyntax("export {name}={value}", "unset {name}"),
    "csh": _ShellSyntax("setenv {name} {value}", "unsetenv {name}"),
}


def write_resize_scripts(job: Job) -> None:
    """Writes them to the working directory, and says how to use them."""
    stem = f"slurm_job_{job.id}_resize"
    for suffix, syntax in _SYNTAX_BY_SUFFIX.items():
        lines = [syntax.set_variable.format(name=name, value=value) for name, value in _quoted_values(job).items()]
        lines += [syntax.unset_variable.format(name=name) for name in _UNSET]
        path = Path(f"{stem}.{suffix}")
        path.unlink(missing_ok=True)  # The name is predictable, so it may be another user's link.
        with path.open("x") as file:
            file.writelines(f"{line}\n" for line in lines)
        path.chmod(0o700)
    write_lines(
        [
            "To reset Slurm environment variables, execute",
            f"  For bash or sh shells:  . ./{stem}.sh",
            f"  For csh shells:         source ./{stem}.csh",
        ]
    )


def _quoted_values(job: Job) -> dict[str, str]:
    nodes = hostlist.compress(job.nodes)
    cpus_per_node = ranges.format_repeats(allocated.cpu_count for allocated in job.placement)
    return {
        "SLURM_NODELIST": f'"{nodes}"',
        "SLURM_JOB_NODELIST": f'"{nodes}"',
        "SLURM_NNODES": str(len(job.placement)),
        "SLURM_JOB_NUM_NODES": str(len(job.placement)),
        "SLURM_JOB_CPUS_PER_NODE": f'"{cpus_per_node}"',
    }
