"""srun's options, and its choice of job: the one that it is inside or that --jobid names, or else a new one."""

import os
from itertools import groupby
from typing import NamedTuple

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.srun import asynchronous, het_groups, mpi
from batchyard.cli.srun.launch import SrunComponent, run_step
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.cli.srun.step_records import SrunInvocation
from batchyard.cli.submission import (
    AttachedJob,
    command_context,
    connect_for_submission,
    set_verbosity,
    show_expected_start,
)
from batchyard.client.errors import Failure
from batchyard.client.options import CommandLine, OptionValues
from batchyard.client.rpc_client import RETRY_SECONDS, RpcClient
from batchyard.client.submit.components import split_commands, with_propagated_options
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_options import HELP_HEADINGS, JOB_OPTIONS, SRUN, options_of, record_fields
from batchyard.client.submit.job_spec import build_job_spec, check_operands
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref
from batchyard.conf.values import hostlist
from batchyard.sched.model import calls, environment
from batchyard.sched.model.het_environment import as_seen_by_component
from batchyard.sched.model.job import SUCCESS, Exit, Job, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import ALREADY_DONE, JOB_PENDING, JobUpdate, Refused
from batchyard.sched.model.step_inheritance import inherit_options
from batchyard.sched.model.validation import without_overridden

COMMAND = Command(
    "srun",
    "Usage: srun [OPTIONS] executable [args...]",
    options_of(SRUN),
    operands="executable [args...]",
    options_first=True,
    headings=HELP_HEADINGS,
    epilogue="Inside a job, srun takes its defaults from the job's options.",
)

_JOB_ONLY_OPTIONS = {option.name for option in JOB_OPTIONS if option.job_only}
_STEP_RETRY_SECONDS = 300  # a step waits this long for its controller, so that a restart costs no job its steps


class _ComponentOptions(NamedTuple):
    """The options of one component, before it inherits any from a job."""

    context: SubmitContext
    values: OptionValues
    defaults: RecordFields  # from the environment
    explicit: RecordFields  # from the command line
    operands: list[str]
    multi_prog: MultiProg | None

    def invocation(self, fields: RecordFields, own_job: bool) -> SrunInvocation:
        return SrunInvocation(self.context, self.values, fields, self.operands, self.multi_prog, own_job)


def main(argv: list[str], console: Console) -> int:
    context = command_context(argv, console)
    command_lines = with_propagated_options(split_commands(COMMAND, COMMAND.scan(argv, context), context))
    given = command_lines[0].values
    COMMAND.exit_if_help_requested(given)
    if given.get("mpi") == "list":
        write_lines(mpi.type_list())
        return 0
    if "jobid" in given and str(given["jobid"].id) != context.environ.get("SLURM_JOB_ID"):
        # The variables of the job that srun runs in say nothing about the job that it was given.
        context = context._replace(environ=environment.without_job_variables(dict(context.environ)))

    from_environment = COMMAND.from_environment(context.environ, context)
    values = from_environment | given
    set_verbosity(values, given, console)
    if console.verbosity > 0:
        from batchyard.cli.defined_options import show_defined_options  # only --verbose needs it

        show_defined_options(COMMAND, split_commands, context, console)
    for line in command_lines:
        _check_component(from_environment | line.values, line.operands, context, console)
    if "async" in values:
        asynchronous.check_options(given, has_job="jobid" in values, component_count=len(command_lines))
    elif "parsable" in values:
        raise Failure("--parsable requires --async")
    if "pty" in values and not os.isatty(values["pty"]):
        console.warn("Not using a pseudo-terminal, disregarding --pty option")
        for line in command_lines:
            del line.values["pty"]

    if "jobid" in values and "test-only" not in values:
        return _run_in_existing_job(values["jobid"], command_lines, context, console).status
    het_groups.refuse_het_groups(command_lines)
    invocations = []
    for line in command_lines:
        options = _read_options(line, from_environment, context, console)
        fields = without_overridden(options.defaults, options.explicit) | options.explicit
        invocations.append(options.invocation(fields, own_job=True))
    if "test-only" in values:
        _test_only(invocations, given.get("jobid"), console)
        return 0
    return _run_in_own_job(invocations, console).status


def _read_options(
    line: CommandLine, from_environment: OptionValues, context: SubmitContext, console: Console
) -> _ComponentOptions:
    given, operands = line
    values = from_environment | given
    defaults = record_fields(COMMAND, from_environment)
    explicit = record_fields(COMMAND, given)
    multi_prog = MultiProg(operands[0], operands[1:]) if "multi-prog" in values and operands else None
    if multi_prog and multi_prog.ntasks and "ntasks" not in explicit and "ntasks" not in defaults:
        explicit["ntasks"] = multi_prog.ntasks
    _drop_conflicting_ntasks_per_node(explicit, console)
    return _ComponentOptions(context, values, defaults, explicit, operands, multi_prog)


def _check_component(values: OptionValues, operands: list[str], context: SubmitContext, console: Console) -> None:
    COMMAND.check_support(values, console.warn)
    check_operands(operands, context)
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


def _test_only(invocations: list[SrunInvocation], job: JobRef | None, console: Console) -> None:
    """Say when the job that --jobid names could start, or else a new one with these options."""
    if job:
        show_expected_start(RpcClient(), calls.WillRun(job=job), console)
    else:
        first, *later = map(_own_job_spec, invocations)
        call = calls.WillRun(first, later_components=tuple(later))
        show_expected_start(connect_for_submission(invocations[0].fields, console), call, console)


def _run_in_own_job(invocations: list[SrunInvocation], console: Console) -> Exit:
    specs = [_own_job_spec(invocation) for invocation in invocations]
    fields = invocations[0].fields
    client = connect_for_submission(fields, console)
    loop = EventLoop()
    job = AttachedJob(client, loop, console, specs)
    update = job.wait_until_running(fields.get("immediate"))
    exit = Exit(1)
    try:
        for component in update.components:
            console.info(f"Nodes {hostlist.compress(component.nodes)} are ready for job", verbosity=1)
        _announce_allocation(update, console)
        components = list(map(SrunComponent, invocations, update.components))
        exit = run_step(components, client, loop, update, console)
    finally:
        job.release(exit)
    return exit


def _announce_allocation(update: JobUpdate, console: Console) -> None:
    for job in update.components:
        runs = groupby(allocation.cpu_count for allocation in job.placement)
        cpus = ",".join(f"{count}(x{len(list(nodes))})" for count, nodes in runs)
        summary = f"nodes({len(job.nodes)}):`{hostlist.compress(job.nodes)}', cpu counts: {cpus}"
        console.info(f"jobid {job.id}: {summary}", verbosity=1)


def _run_in_existing_job(
    ref: JobRef, command_lines: list[CommandLine], context: SubmitContext, console: Console
) -> Exit:
    update = _look_up_allocation(ref, context)
    if update.job.het_id:
        components = _components_in_het_job(update, command_lines, context, console)
    else:
        components = _components_in_single_job(update.job, command_lines, context, console)
    _announce_allocation(update, console)
    client = RpcClient(retry_seconds=_STEP_RETRY_SECONDS)
    if "async" in command_lines[0].values:
        asynchronous.submit_step(components[0], client, update.settings, console)
        return SUCCESS
    return run_step(components, client, EventLoop(), update, console)


def _components_in_het_job(
    update: JobUpdate, command_lines: list[CommandLine], context: SubmitContext, console: Console
) -> list[SrunComponent]:
    assigned = het_groups.assign_het_groups(command_lines, update.job.het_size, update.job.het_offset or 0)
    components = []
    for het_offset, line in assigned.items():
        own_context = context._replace(environ=as_seen_by_component(context.environ, het_offset))
        job = update.components[het_offset]
        components.append(_inheriting_from(job, line, own_context, console, shares_job=False))
    return components


def _components_in_single_job(
    job: Job, command_lines: list[CommandLine], context: SubmitContext, console: Console
) -> list[SrunComponent]:
    het_groups.refuse_het_groups(command_lines)
    shares_job = len(command_lines) > 1
    components = [_inheriting_from(job, line, context, console, shares_job) for line in command_lines]
    if shares_job:
        het_groups.check_room_for_components([each.invocation.fields for each in components], job)
    return components


def _inheriting_from(
    job: Job, line: CommandLine, context: SubmitContext, console: Console, shares_job: bool
) -> SrunComponent:
    """`shares_job` says that other components of the step run in this job too."""
    options = _read_options(line, COMMAND.from_environment(context.environ, context), context, console)
    _warn_of_job_only_options(line.values, options.explicit, job.id, console)
    fields = inherit_options(options.defaults, options.explicit, job, has_host_file="SLURM_HOSTFILE" in context.environ)
    if shares_job:
        fields = het_groups.on_own_nodes(fields, options.explicit)
    return SrunComponent(options.invocation(fields, own_job=False), job)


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
