"""From srun's options to what its step is made of: a StepSpec for the controller, and a Program and an environment,
which the controller passes on to the nodes unread.

What a step inherits from its job is decided in sched/model/step_inheritance.py.
"""

import os
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.srun import mpi, streams
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.submit.container import build_container
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_environment import (
    job_umask,
    option_variables,
    select_exported,
    submission_variables,
)
from batchyard.client.submit.job_spec import (
    build_record,
    build_request,
    job_name,
    recorded_command,
    without_unmet_ntasks_per_node,
    working_directory,
)
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.program import Program, SrunAddress, StreamRoute
from batchyard.conf.records import Settings
from batchyard.conf.values.gres import gpu_count
from batchyard.sched.model import environment, step_inheritance, validation
from batchyard.sched.model.environment import Variables
from batchyard.sched.model.job import Job
from batchyard.sched.model.mpi_variables import without_mpi_variables
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec

# Where a step has its own value for one of these variables, its tasks see that and not the job's.
_STEP_LEVEL_VARIABLES = {
    "SLURM_JOB_NAME",
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_DISTRIBUTION",
    "SLURM_DIST_PLANESIZE",
}
_DEFAULT_SRUN_DEBUG = 3  # Slurm's number for the level "info"


class SrunInvocation(NamedTuple):
    """What srun was asked to do."""

    context: SubmitContext
    values: OptionValues  # the options, from the command line and the environment
    fields: RecordFields  # what those options set, after inheritance from the job
    operands: list[str]  # the command
    multi_prog: MultiProg | None
    own_job: bool  # srun made the job for this one step


def build_step_spec(invocation: SrunInvocation, job: Job, ends_job: bool) -> StepSpec:
    fields = invocation.fields
    context = invocation.context
    request = _build_step_request(invocation, job)
    exact = step_inheritance.is_exact(request, bool(fields.get("exact")), invocation.own_job)
    if invocation.own_job:
        request = step_inheritance.request_in_own_job(request, job)
    return build_record(
        StepSpec,
        fields,
        name=job_name(fields, invocation.operands[0]),
        request=request,
        exact=exact,
        distribution="arbitrary" if request.layout else fields.get("distribution", "block"),
        time_limit=0 if invocation.own_job else fields.get("time_limit", 0),  # --time then limits the job
        ends_job=ends_job,
        work_dir=working_directory(fields, context),
        submit_line=recorded_command(context.argv),
        srun_host=context.host,
        srun_pid=context.pid,
        parent=_enclosing_step(context, job),
        container=build_container(fields, step_inheritance.inherited_container(job, bool(fields.get("interactive")))),
    )


def _build_step_request(invocation: SrunInvocation, job: Job) -> ResourceRequest:
    fields = invocation.fields
    context = invocation.context
    # For srun's own job, the same options have drawn their warnings already.
    request = build_request(fields, context.without_warnings() if invocation.own_job else context)
    try:
        if not invocation.own_job:
            validation.check_step_node_count(request, job)
            validation.check_step_threads(request, job)
        if "relative" in fields:
            validation.check_relative(request, invocation.own_job)
            validation.check_relative_node_count(request, job, fields["relative"])
    except validation.InvalidRequest as invalid:
        raise Failure(str(invalid)) from None
    request = without_unmet_ntasks_per_node(request, len(job.placement), context)
    return _without_too_few_gpus(request, context)


def _without_too_few_gpus(request: ResourceRequest, context: SubmitContext) -> ResourceRequest:
    """As in Slurm, a step's --gpus gives way to --gpus-per-task, even if that is only inherited from the job."""
    in_all = gpu_count(request.gres_per_job)
    for_tasks = gpu_count(request.gres_per_task) * (request.ntasks or 1)
    if not 0 < in_all < for_tasks:
        return request
    context.warn(f"can't honor --gpus={in_all}, since --gpus-per-task calls for {for_tasks}, so it is ignored")
    return replace(request, gres_per_job=())


def _enclosing_step(context: SubmitContext, job: Job) -> int | None:
    """The step of this job that srun itself runs in. The ids of special steps are ten digits long, and do not count."""
    if context.environ.get("SLURM_JOB_ID") != str(job.id):
        return None
    step_id = context.environ.get("SLURM_STEP_ID", "")
    return int(step_id) if step_id.isdecimal() and len(step_id) < 10 else None


def expected_task_count(spec: StepSpec, job: Job) -> int:
    """The count as far as srun can tell before the controller has placed the step."""
    if spec.interactive:
        return 1
    request = spec.request
    nodes = request.min_nodes or len(job.placement)
    gpus = gpu_count(request.gres_per_job) or gpu_count(request.gres_per_node) * min(nodes, request.ntasks or nodes)
    if gpus and request.ntasks_per_gpu:
        return ceil(gpus * request.ntasks_per_gpu)
    return request.ntasks or nodes * (request.ntasks_per_node or 1)


def build_program(
    invocation: SrunInvocation, ntasks: int, settings: Settings, srun_address: SrunAddress | None
) -> Program:
    fields = invocation.fields
    context = invocation.context
    work_dir = working_directory(fields, context)
    argv = tuple(map(os.fsencode, invocation.operands))
    argv_by_task = invocation.multi_prog.commands(ntasks) if invocation.multi_prog else ()

    terminal = invocation.values.get("pty")
    if terminal is None:
        stdin, stdout, stderr = (streams.route_for(mode, ntasks) for mode in streams.stream_modes(fields))
    else:  # the terminal takes the place of all three
        stdin = stdout = stderr = StreamRoute()

    starts_mpi_ranks = not (fields.get("external") or fields.get("interactive"))
    mpi_type = fields.get("mpi", settings.mpi_default) if starts_mpi_ranks else "none"
    executables = {command[0] for command in argv_by_task or [argv]}

    return build_record(
        Program,
        fields,
        argv=argv,
        argv_by_task=argv_by_task,
        search_path=os.fsencode(context.environ.get("PATH", "")),
        work_dir=work_dir,
        umask=job_umask(context),
        limits=context.resource_limits,
        srun=srun_address,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        append=fields.get("append", settings.job_file_append),
        terminal=None if terminal is None else streams.window_size(terminal),
        pmi=mpi.serves_pmi(mpi_type, executables, work_dir),
        pmix=mpi.pmix_type(mpi_type),
        task_prolog=_hook_path(fields.get("task_prolog", b"")),
        task_epilog=_hook_path(fields.get("task_epilog", b"")),
    )


def _hook_path(program: bytes) -> bytes:
    """A relative path starts where srun runs, and not where the tasks do. A bare name is left to be searched for."""
    return os.path.abspath(program) if b"/" in program else program


def build_environment(
    invocation: SrunInvocation, spec: StepSpec, job: Job, srun_address: SrunAddress | None, verbosity: int
) -> Variables:
    """The variables that all the step's tasks start from. Their supervisors add those of each node and task."""
    fields = invocation.fields
    context = invocation.context
    environ = without_mpi_variables(context.environ)
    variables, includes_all = select_exported(environ, fields.get("export", "ALL"))
    if includes_all:  # unlike sbatch, srun lets the caller's values beat those that follow ALL
        variables |= environ
    if invocation.own_job:
        variables |= submission_variables(fields | {"export": ""}, context)  # --export is for this step alone
        variables |= environment.allocation_variables(job)
    else:
        of_step = environment.request_variables(spec.request) | option_variables(fields)
        variables |= {name: value for name, value in of_step.items() if name in _STEP_LEVEL_VARIABLES}
    variables.setdefault("TMPDIR", "/tmp")
    variables["SLURM_JOB_NODES"] = str(len(job.placement))
    if srun_address:
        variables |= _srun_address_variables(srun_address)
    variables["SLURM_UMASK"] = f"{job_umask(context):04o}"
    variables["SRUN_DEBUG"] = str(_DEFAULT_SRUN_DEBUG + verbosity)
    return variables


def _srun_address_variables(srun_address: SrunAddress) -> Variables:
    tunnel = srun_address.tunnel
    host = tunnel.address if tunnel else "127.0.0.1"
    port = str(tunnel.port if tunnel else srun_address.number)
    return {
        "SLURM_LAUNCH_NODE_IPADDR": host,
        "SLURM_SRUN_COMM_HOST": host,
        "SLURM_SRUN_COMM_PORT": port,
        "SLURM_STEP_LAUNCHER_PORT": port,
    }
