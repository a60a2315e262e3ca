"""srun --async: submits a step that runs without its srun, and prints its id.

With no srun to carry them, all the step's streams are files that the nodes open.
"""

import os

from msgspec.structs import replace

from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.srun import step_records, streams
from batchyard.cli.srun.launch import SrunComponent, build_program, build_spec
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient, new_token
from batchyard.client.submit.job_environment import pack_environment
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.codec import encode
from batchyard.client.transport.program import Program, StreamRoute
from batchyard.conf.records import Settings
from batchyard.sched.model.calls import CreateStep
from batchyard.sched.model.filenames import DEV_NULL, differs_by_node_or_task, expand
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import Refused, StepUpdate

_DEFAULT_OUTPUT = b"slurm-%J.out"

# The options that need an srun for as long as the step runs.
_CONFLICTING_OPTIONS = ("pty", "x11", "bcast", "wait", "prolog", "epilog", "interactive", "debugger-test")


def check_options(given: OptionValues, has_job: bool, component_count: int) -> None:
    """`given` are those of the command line. A variable that sets one of them is passed over."""
    if "immediate" in given:
        raise Failure("--immediate and --async are mutually exclusive")
    for name in _CONFLICTING_OPTIONS:
        if name in given:
            raise Failure(f"--async and --{name} are mutually exclusive")
    if not has_job:
        raise Failure("--async is only valid for steps submitted within an existing job allocation")
    if component_count > 1:
        raise Failure("--async cannot be used for a step that has several components")


def submit_step(component: SrunComponent, client: RpcClient, settings: Settings, console: Console) -> None:
    invocation, job = component
    invocation = invocation._replace(fields=_with_files(invocation.fields, console))
    spec = build_spec(SrunComponent(invocation, job), settings, ends_job=False)
    ntasks = step_records.expected_task_count(spec, job)
    program = build_program(invocation, ntasks, replace(settings, mpi_default=""), None)
    if program.pmi or program.pmix:
        raise Failure("--async cannot start an MPI program, whose ranks meet through srun; --mpi=none runs them apart")
    stdin, stdout, stderr = (_route(mode, ntasks) for mode in streams.stream_modes(invocation.fields))
    program = replace(program, stdin=stdin, stdout=stdout, stderr=stderr)
    variables = step_records.build_environment(invocation, spec, job, None, console.verbosity)

    _empty_shared_outputs(program, job)
    try:
        payload = encode(program), pack_environment(variables)
        step = client.call(CreateStep(new_token(), job.id, spec), StepUpdate, payload).step
    except Refused as refused:
        raise Failure(f"Unable to create step for job {job.id}: {refused.message}", refused.detail) from None
    if console.verbosity >= 0:
        prefix = "" if "parsable" in invocation.values else "Submitted step "
        write_lines([f"{prefix}{job.id}.{step.id}"])


def _with_files(fields: RecordFields, console: Console) -> RecordFields:
    """Replace the modes that stand for srun's own streams. The step's record then names the real files."""
    stdin, stdout, stderr = streams.stream_modes(fields)
    if streams.is_standard_stream(stdin) or stdin.isdigit():
        if stdin:
            console.warn("an asynchronous step cannot read srun's input, so it gets none")
        stdin = DEV_NULL
    stdout, stderr = (_DEFAULT_OUTPUT if streams.is_standard_stream(mode) else mode for mode in (stdout, stderr))
    return fields | {"stdin": stdin, "stdout": stdout, "stderr": stderr}


def _route(mode: bytes, ntasks: int) -> StreamRoute:
    route = streams.route_for(mode, ntasks)
    if not route.srun:
        return route
    return StreamRoute(path=mode) if route.task is None else StreamRoute(task=route.task, path=_DEFAULT_OUTPUT)


def _empty_shared_outputs(program: Program, job: Job) -> None:
    """Nodes that share a file only append to it, or one might truncate what another has written.

    So srun empties it now, as a shell would. A name that has the step's number in it is new in any case.
    """
    if program.append or len(job.placement) == 1:
        return
    for pattern in {program.stdout.path, program.stderr.path}:
        name = expand(pattern, job, step=0)
        is_one_known_file = name == expand(pattern, job, step=1) and not differs_by_node_or_task(pattern)
        path = os.path.join(program.work_dir, name)
        if is_one_known_file and os.path.isfile(path):
            os.truncate(path, 0)
