"""srun's options, and its choice of job: the one that it is inside or that --jobid names, or else a new one."""

import os

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.srun.launch import run_step
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.cli.srun.step_records import SrunInvocation
from batchyard.cli.submission import AttachedJob, command_context, connect_for_submission, show_expected_start
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RETRY_SECONDS, RpcClient
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_options import JOB_OPTIONS, SRUN, options_of, record_fields
from batchyard.client.submit.job_spec import NO_HETEROGENEOUS_JOBS, build_job_spec, check_operands
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref
from batchyard.conf.values import hostlist, ranges
from batchyard.sched.model import calls, environment
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import ALREADY_DONE, JOB_PENDING, JobUpdate, Refused
from batchyard.sched.model.step_inheritance import inherit_options
from batchyard.sched.model.validation import without_overridden

COMMAND = Command(
    "srun",
    "Usage: srun [OPTIONS] executable [args...]",
    options_of(SRUN),
    operands="executable [args...]",
    options_first=True,
    epilogue="Inside a job, srun takes its defaults from the job's options.",
)

_JOB_ONLY_OPTIONS = {option.name for option in JOB_OPTIONS if option.job_only}
_STEP_RETRY_SECONDS = 300  # a step waits this long for its controller, so that a restart costs no job its steps


def main(argv: list[str], console: Console) -> int:
    context = command_context(argv, console)
    given, operands = COMMAND.scan(argv, context)
    COMMAND.exit_if_help_requested(given)
    if given.get("mpi") == "list":
        write_lines(["MPI plugin types are...", "\tnone", "\tpmi2"])
        return 0
    if "jobid" in given and str(given["jobid"].id) != context.environ.get("SLURM_JOB_ID"):
        # The variables of the job that srun runs in say nothing about the job that it was given.
        context = context._replace(environ=environment.without_job_variables(dict(context.environ)))

    from_environment = COMMAND.from_environment(context.environ, context)
    values = from_environment | given
    console.verbosity = -1 if "quiet" in values else values.get("verbose", 0)
    COMMAND.check_support(values, console.warn)
    _show_options(values, console)
    _check_command(values, operands, context)
    if "pty" in values and not os.isatty(values["pty"]):
        console.warn("Not using a pseudo-terminal, disregarding --pty option")
        del values["pty"]

    defaults = record_fields(COMMAND, from_environment)
    explicit = record_fields(COMMAND, given)
    multi_prog = MultiProg(operands[0], operands[1:]) if "multi-prog" in values and operands else None
    if multi_prog and multi_prog.ntasks and "ntasks" not in explicit and "ntasks" not in defaults:
        explicit["ntasks"] = multi_prog.ntasks
    _drop_conflicting_ntasks_per_node(explicit, console)

    fields = without_overridden(defaults, explicit) | explicit
    invocation = SrunInvocation(context, values, fields, operands, multi_prog, own_job=True)
    if "test-only" in values:
        _test_only(invocation, given.get("jobid"), console)
        return 0
    if "jobid" not in values:
        return _run_in_own_job(invocation, console).status

    update = _look_up_allocation(values["jobid"], context)
    _warn_of_job_only_options(given, explicit, update.job.id, console)
    fields = inherit_options(defaults, explicit, update.job, has_host_file="SLURM_HOSTFILE" in context.environ)
    invocation = invocation._replace(fields=fields, own_job=False)
    return run_step(invocation, RpcClient(retry_seconds=_STEP_RETRY_SECONDS), EventLoop(), update, console).status


def _show_options(values: OptionValues, console: Console) -> None:
    """With --verbose, list the options in Slurm's layout."""
    if console.verbosity <= 0:
        return
    rule = "-" * 20 + " " + "-" * 20
    console.say("defined options")
    console.say(rule)
    for name, value in sorted(values.items()):
        console.say(f"{name:20}: {os.fsdecode(value) if isinstance(value, bytes) else value}")
    console.say(rule)
    console.say("end of defined options")


def _check_command(values: OptionValues, operands: list[str], context: SubmitContext) -> None:
    check_operands(operands, context)
    if ":" in operands:  # for srun, a colon separates a job's components even after a command
        raise Failure(NO_HETEROGENEOUS_JOBS)
    if not operands and "test-only" not in values:
        raise Failure("No command given to execute.", level="fatal")


def _drop_conflicting_ntasks_per_node(fields: RecordFields, console: Console) -> None:
    """If -N and --ntasks-per-node leave no room for -n, sbatch is refused, but srun lets -n win."""
    ntasks = fields.get("ntasks", 0)
    nodes = fields.get("max_nodes", 0)
    per_node = fields.get("ntasks_per_node", 0)
    if 0 < nodes * per_node < ntasks:
        console.warn(f"can't honor --ntasks-per-node={per_node} with {ntasks} tasks on {nodes} nodes, so it is ignored")
        del fields["ntasks_per_node"]


def _own_job_spec(invocation: SrunInvocation) -> JobSpec:
    command = invocation.operands
    name = command[0] if command else "srun"
    return build_job_spec(JobKind.ATTACHED, invocation.fields, invocation.context, default_name=name, command=command)


def _test_only(invocation: SrunInvocation, job: JobRef | None, console: Console) -> None:
    """Say when the job that --jobid names could start, or else a new one with these options."""
    if job:
        show_expected_start(RpcClient(), calls.WillRun(job=job), console)
    else:
        call = calls.WillRun(_own_job_spec(invocation))
        show_expected_start(connect_for_submission(invocation.fields, console), call, console)


def _run_in_own_job(invocation: SrunInvocation, console: Console) -> Exit:
    spec = _own_job_spec(invocation)
    client = connect_for_submission(invocation.fields, console)
    loop = EventLoop()
    job = AttachedJob(client, loop, console, spec)
    update = job.wait_until_running(invocation.fields.get("immediate"))
    exit = Exit(1)
    try:
        nodes = update.job.nodes
        cpus = ranges.format_repeats(allocation.cpu_count for allocation in update.job.placement)
        summary = f"nodes({len(nodes)}):`{hostlist.compress(nodes)}', cpu counts: {cpus}"
        console.info(f"jobid {job.id}: {summary}", verbosity=1)
        exit = run_step(invocation, client, loop, update, console)
    finally:
        job.release(exit)
    return exit


def _look_up_allocation(ref: JobRef, context: SubmitContext) -> JobUpdate:
    """The job must be running."""
    client = RpcClient(retry_seconds=_STEP_RETRY_SECONDS if "SLURM_JOB_ID" in context.environ else RETRY_SECONDS)
    try:
        update = client.call(calls.LookUpAllocation(ref), JobUpdate)
        if not update.job.active:
            raise Refused(JOB_PENDING if update.job.state is JobState.PENDING else ALREADY_DONE)
    except Refused as refused:
        job = format_job_ref(ref)
        advice = refused.detail or f"Check SLURM_JOB_ID environment variable. Expired or invalid job {job}"
        raise Failure(f"Unable to confirm allocation for job {job}: {refused.message}", advice) from None
    return update


def _warn_of_job_only_options(given: OptionValues, explicit: RecordFields, job_id: int, console: Console) -> None:
    for name in given:
        if name in _JOB_ONLY_OPTIONS:
            console.warn(f"--{name} has no effect on a step; this srun is inside job {job_id}")
    if "licenses_per_task" in explicit:
        console.warn("Ignoring --tres-per-task license specification: licences belong to the job")
