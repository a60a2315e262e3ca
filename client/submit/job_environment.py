"""The variables that a job or step gets from its submitter: those that --export selects, and a few more."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.task_options import inherited_variables
from batchyard.sched.model import environment
from batchyard.sched.model.environment import Variables
from batchyard.sched.model.het_environment import with_het_suffix

MAX_ENVIRONMENT = 6 << 20  # bytes

# With these, the launchers of MPI libraries start their helpers in a step that holds none of the job's resources.
_OPEN_MPI_LAUNCHER_ARGUMENTS = ("OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args")
_HYDRA_LAUNCHER_ARGUMENTS = {  # by the variable that chooses the launcher
    "HYDRA_BOOTSTRAP": "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP": "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
}
_EXPORT_ITEM = r"""(?:"[^"]*"|'[^']*'|[^,])+"""  # as in Slurm, quotes protect commas and stay in the value


class ExportedVariables(NamedTuple):
    variables: Variables
    includes_all: bool  # --export has ALL, which is the default


def select_exported(environ: Mapping[str, str], export: str) -> ExportedVariables:
    """Apply the value of --export. The SLURM_* variables are always passed on."""
    items = [item.lstrip() for item in re.findall(_EXPORT_ITEM, export)]
    includes_all = not items or any(item.upper() == "ALL" for item in items)
    variables = {name: value for name, value in environ.items() if includes_all or name.startswith("SLURM_")}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            variables[name] = value
        elif name in environ:
            variables[name] = environ[name]
    return ExportedVariables(variables, includes_all)


def option_variables(fields: RecordFields) -> Variables:
    """The variables by which steps inherit the options that are not part of the job's ResourceRequest."""
    variables = {}
    if fields.get("distribution_text"):
        variables["SLURM_DISTRIBUTION"] = re.sub("=[^:,]*", "", fields["distribution_text"].lower())  # no plane size
    if fields.get("distribution") == "plane":
        variables["SLURM_DIST_PLANESIZE"] = str(fields["plane_size"])
    if fields.get("name"):
        variables["SLURM_JOB_NAME"] = fields["name"]
    if fields.get("hint"):
        variables["SLURM_HINT"] = fields["hint"]
    if fields.get("network"):
        variables["SLURM_NETWORK"] = fields["network"]
    if fields.get("sample_interval") is not None:
        variables["SLURM_ACCTG_FREQ"] = f"task={fields['sample_interval']}"
    if fields.get("export"):
        variables["SLURM_EXPORT_ENV"] = fields["export"]
    if "append" in fields:
        variables["SLURM_OPEN_MODE"] = "a" if fields["append"] else "t"
    if tres_bind := fields.get("tres_bind"):
        variables["SLURM_TRES_BIND"] = tres_bind
        if gpu_bindings := re.findall(r"(?:^|\+)gres/gpu:([^+]+)", tres_bind):
            variables["SLURM_GPU_BIND"] = gpu_bindings[-1]
    return variables | inherited_variables(fields)


def het_option_variables(fields_by_component: list[RecordFields]) -> Variables:
    """The `option_variables` of each component of a heterogeneous job."""
    variables: Variables = {}
    if len(fields_by_component) > 1:
        for het_offset, fields in enumerate(fields_by_component):
            variables |= with_het_suffix(option_variables(fields), het_offset)
    return variables


def submission_variables(fields: RecordFields, context: SubmitContext) -> Variables:
    """What a new job is told of its submission."""
    variables = _mpi_launcher_variables(context.environ)
    if fields.get("dependency_text"):
        variables["SLURM_JOB_DEPENDENCY"] = fields["dependency_text"]
    variables |= option_variables(fields)
    variables["SLURM_SUBMIT_DIR"] = context.absolute_path(".")
    variables["SLURM_PRIO_PROCESS"] = str(context.nice)
    return variables


def _mpi_launcher_variables(environ: Mapping[str, str]) -> Variables:
    """The user's own values stay. Hydra gives the arguments to any launcher, and ssh would refuse them."""
    defaults = dict.fromkeys(_OPEN_MPI_LAUNCHER_ARGUMENTS, "--external-launcher")
    for launcher, arguments in _HYDRA_LAUNCHER_ARGUMENTS.items():
        if environ.get(launcher, "slurm") == "slurm":
            defaults |= {launcher: "slurm", arguments: "--external-launcher"}
    return {name: environ.get(name, default) for name, default in defaults.items()}


def job_umask(context: SubmitContext) -> int:
    """SLURM_UMASK chooses it, except inside a step: srun has set that one, and the task may have changed its umask."""
    text = "" if "SLURM_STEP_NODELIST" in context.environ else context.environ.get("SLURM_UMASK", "")
    return int(text, 8) & 0o777 if re.fullmatch("[0-7]+", text) else context.umask


def pack_environment(variables: Variables) -> bytes:
    packed = environment.pack(variables)
    _check_size(packed)
    return packed


def read_export_file(file: str | int, context: SubmitContext) -> Variables:
    """The variables of --export-file, which is a path or an open descriptor."""
    is_path = isinstance(file, str)
    try:
        with open(context.resolve(file) if isinstance(file, str) else file, "rb", closefd=is_path) as stream:
            packed = stream.read(MAX_ENVIRONMENT + 1)
    except OSError as error:
        raise Failure(f"{file}: {error.strerror}" if is_path and file else str(error)) from None
    _check_size(packed)
    return environment.unpack(packed)


def _check_size(packed: bytes) -> None:
    if len(packed) > MAX_ENVIRONMENT:
        raise Failure(f"the environment takes {len(packed)} bytes, and the limit is {MAX_ENVIRONMENT >> 20} MiB")
