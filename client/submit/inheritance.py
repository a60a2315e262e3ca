"""What a job takes from the process that submits it: variables, umask and resource limits."""

import os
import re
import resource

from batchyard.client.errors import Failure
from batchyard.client.submit.parsers import LIMITS, RecordFields
from batchyard.sched.model.environment import Variables

MAX_ENVIRONMENT = 6 << 20
# So that the launchers of MPI libraries start their helpers in a step that holds none of the job's resources.
_MPI_LAUNCHERS = (
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
    "OMPI_MCA_plm_slurm_args",
    "PRTE_MCA_plm_slurm_args",
)


def exported(environ: Variables, export: str) -> tuple[Variables, bool]:
    """The variables that --export selects, and whether that is all of them."""
    items = [item.lstrip() for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export)] or ["ALL"]
    keywords = {item.upper() for item in items} & {"ALL", "NONE", "NIL"}
    everything = "ALL" in keywords
    chosen = {name: value for name, value in environ.items() if everything or name.startswith("SLURM_")}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            chosen[name] = value  # as in Slurm, quotes protect commas and stay in the value
        elif name in environ:
            chosen[name] = environ[name]
    return chosen, everything


def option_variables(fields: RecordFields) -> Variables:
    """The options that steps inherit, besides those of the job's shape."""
    append = fields.get("append")
    variables = {
        "SLURM_DISTRIBUTION": fields.get("distribution_text"),
        "SLURM_DIST_PLANESIZE": fields.get("distribution") == "plane" and str(fields["plane_size"]),
        "SLURM_EXPORT_ENV": fields.get("export"),
        "SLURM_OPEN_MODE": append is not None and ("a" if append else "t"),
        "SLURM_TRES_BIND": fields.get("tres_bind"),
        "SLURM_GPU_BIND": "".join(re.findall(r"(?:^|\+)gres/gpu:([^+]*)", fields.get("tres_bind", ""))[-1:]),
    }
    return {name: value for name, value in variables.items() if value}


def submission_variables(environ: Variables, fields: RecordFields) -> Variables:
    return {
        **{name: environ.get(name, "--external-launcher") for name in _MPI_LAUNCHERS},
        **({"SLURM_JOB_DEPENDENCY": text} if (text := fields.get("dependency_text")) else {}),
        **option_variables(fields),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_PRIO_PROCESS": str(os.getpriority(os.PRIO_PROCESS, 0)),
    }


def checked_size(packed: bytes) -> bytes:
    if len(packed) > MAX_ENVIRONMENT:
        raise Failure(f"the environment takes {len(packed)} bytes, and the limit is {MAX_ENVIRONMENT >> 20} MiB")
    return packed


def process_settings() -> RecordFields:
    os.umask(umask := os.umask(0))
    return {
        "umask": umask,
        "limits": {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0] for name in LIMITS},
    }
