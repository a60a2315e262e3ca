"""Takes one step from its request to its exit status."""

import os
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.common.console import Console
from batchyard.cli.srun import step_records
from batchyard.cli.srun.running_step import RunningStep
from batchyard.cli.srun.step_records import SrunInvocation
from batchyard.cli.srun.step_subscription import StepSubscription
from batchyard.cli.srun.streams import LocalStreams, RawTerminalConsole, route_for
from batchyard.cli.srun.supervisors import SupervisorConnections
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient, new_token
from batchyard.client.submit.job_environment import pack_environment
from batchyard.client.submit.program_paths import require_command
from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import Program, SrunAddress, X11Display
from batchyard.conf.records import Settings
from batchyard.conf.values import ranges
from batchyard.sched.model import environment
from batchyard.sched.model.calls import StepComponent
from batchyard.sched.model.het_environment import combined_variables, het_variables
from batchyard.sched.model.job import Exit, Job
from batchyard.sched.model.replies import JobUpdate
from batchyard.sched.model.step import Step, StepSpec, step_label

_CANNOT_RUN = 127  # as a shell has it


class SrunComponent(NamedTuple):
    """A step, or one component of a heterogeneous step, and the job that it is to run in."""

    invocation: SrunInvocation
    job: Job


class _PreparedComponent(NamedTuple):
    job: Job
    spec: StepSpec
    program: Program
    environment: bytes
    streams: LocalStreams


def run_step(
    components: list[SrunComponent], client: RpcClient, loop: EventLoop, update: JobUpdate, console: Console
) -> Exit:
    """Run a step in the job of `update`, which must be running."""
    settings = update.settings
    invocation = components[0].invocation
    values = invocation.values
    prolog = values.get("prolog", settings.srun_prolog)
    epilog = values.get("epilog", settings.srun_epilog)
    if len(components) > 1:
        _check_het_step(components)

    # srun's epilog must run while its job still exists, so then the job cannot end together with the step.
    ends_job = invocation.own_job and not epilog and len(components) == 1
    supervisors = SupervisorConnections(loop, settings, update.hosts)
    prepared = _prepare(components, update, ends_job, supervisors.srun_address, loop, console)
    if "debugger-test" in values:
        commands = (command for each in prepared for command in each.program.argv_by_task or [each.program.argv])
        for rank, command in enumerate(commands):
            console.say(f"task:{rank}, executable:{os.fsdecode(command[0])}")
        return Exit(1)

    requests = [StepComponent(new_token(), each.job.id, each.spec) for each in prepared]
    payload = tuple(blob for each in prepared for blob in (encode(each.program), each.environment))
    subscription = StepSubscription(client, loop, console, requests, payload)
    steps = subscription.wait_until_created(invocation.fields.get("immediate"))
    streams = [each.streams for each in prepared]
    run_hook = partial(_run_srun_hook, invocation, prepared[0], settings, steps[0], console)
    try:
        if status := run_hook(prolog, "prolog_srun"):  # the step is cancelled when srun exits
            raise Failure(f"srun prolog failed rc = {status}. Aborting step.")
        for component, each, step in zip(components, prepared, steps, strict=True):
            if each.program.bcast_path:
                from batchyard.cli.srun import bcast  # a plain srun need not pay for the import

                bcast.send_executable(each.program, component.invocation, step, update, client, loop)
            _announce_launch(step, console)
            each.streams.open(each.job, step.id, each.program)
        running = RunningStep(
            loop, RawTerminalConsole(console, streams[0]), values, settings, subscription, supervisors, streams
        )
        exit = running.run(forwards_input=prepared[0].program.stdin.srun or "pty" in values)
    finally:
        streams[0].restore_terminal()
    run_hook(epilog, "epilog_srun")
    return exit


def _check_het_step(components: list[SrunComponent]) -> None:
    if any(each.invocation.multi_prog for each in components):
        raise Failure("--multi-prog cannot be used in a step that has several components")
    inputs = [each.invocation.fields.get("stdin", b"") for each in components]
    read_by_srun = {mode for mode in inputs if route_for(mode, ntasks=0).srun}
    if not read_by_srun <= {inputs[0]}:
        raise Failure("srun reads one input for a step, so give --input to its first component")


def _prepare(
    components: list[SrunComponent],
    update: JobUpdate,
    ends_job: bool,
    srun_address: SrunAddress,
    loop: EventLoop,
    console: Console,
) -> list[_PreparedComponent]:
    settings = update.settings
    specs = [build_spec(component, settings, ends_job) for component in components]
    jobs = [component.job for component in components]
    ntasks = sum(map(step_records.expected_task_count, specs, jobs))
    of_het_job = het_variables(update.het_components, settings.cluster_name)
    display = _forward_display(components[0].invocation, srun_address, settings)
    prepared: list[_PreparedComponent] = []
    for (invocation, job), spec in zip(components, specs, strict=True):
        if len(components) > 1:  # several supervisors may open one file, and none may truncate what another wrote
            invocation = invocation._replace(fields={"append": True} | invocation.fields)
        program = build_program(invocation, ntasks, settings, srun_address)
        if "bcast" in invocation.values:
            from batchyard.cli.srun import bcast  # a plain srun need not pay for the import

            program = bcast.with_destination(program, invocation, settings)
        if display:
            program = replace(program, x11=display)
        if job.het_id:
            program = replace(program, job_variables=combined_variables(jobs))
        variables = step_records.build_environment(invocation, spec, job, srun_address, console.verbosity)
        terminal = None if prepared else invocation.values.get("pty")
        streams = LocalStreams(loop, invocation.fields, terminal)
        prepared.append(_PreparedComponent(job, spec, program, pack_environment(variables | of_het_job), streams))
    return prepared


def _forward_display(invocation: SrunInvocation, srun_address: SrunAddress, settings: Settings) -> X11Display | None:
    nodes = invocation.values.get("x11")
    if not nodes:
        return None
    from batchyard.cli.srun.x11 import forward_display  # few steps need it, and it imports subprocess

    return forward_display(nodes, invocation.context.environ, srun_address, settings)


def build_spec(component: SrunComponent, settings: Settings, ends_job: bool) -> StepSpec:
    invocation, job = component
    spec = step_records.build_step_spec(invocation, job, ends_job)
    if not invocation.multi_prog:
        return spec
    # --multi-prog lists a command for every task, so an absurd count must be refused before the controller sees it.
    ntasks = step_records.expected_task_count(spec, job)
    max_tasks = settings.max_tasks_per_node * len(job.placement)
    if ntasks > max_tasks:
        raise Failure(f"the step needs {ntasks} tasks, but MaxTasksPerNode allows job {job.id} only {max_tasks}")
    return replace(spec, request=replace(spec.request, ntasks=ntasks))


def build_program(
    invocation: SrunInvocation, ntasks: int, settings: Settings, srun_address: SrunAddress | None
) -> Program:
    program = step_records.build_program(invocation, ntasks, settings, srun_address)
    tests_exec = "SLURM_TEST_EXEC" in invocation.context.environ or "test_exec" in settings.launch_parameters
    if tests_exec and not invocation.multi_prog:
        require_command(invocation.operands[0], os.fsdecode(program.work_dir), invocation.context)
    kill_on_bad_exit = invocation.values.get("kill-on-bad-exit", settings.kill_on_bad_exit)
    return replace(program, kill_on_bad_exit=bool(kill_on_bad_exit))


def _announce_launch(step: Step, console: Console) -> None:
    for allocation, ranks in zip(step.placement, step.ranks, strict=True):
        ids = ranges.format_ids(ranks)
        tasks = f"{len(ranks)} tasks: [{ids}]" if len(ranks) > 1 else f"1 tasks: {ids}"
        console.info(
            f"launching StepId={step.job}.{step_label(step.id)} on host {allocation.node}, {tasks}", verbosity=1
        )


def _run_srun_hook(
    invocation: SrunInvocation,
    component: _PreparedComponent,
    settings: Settings,
    step: Step,
    console: Console,
    program: str,
    script_context: str,
) -> int:
    """Run srun's own prolog or epilog, on this host, and return its exit status."""
    if not program or program.lower() == "none":
        return 0
    import subprocess  # most runs of srun have no hook, and need not pay for the import

    environ = dict(invocation.context.environ) | environment.unpack(component.environment)
    environ |= environment.resource_limit_variables(invocation.context.resource_limits)
    environ["SLURM_SCRIPT_CONTEXT"] = script_context
    environ |= environment.job_variables(component.job, settings.cluster_name)
    environ |= environment.step_variables(step, keep_counts=False)
    try:
        return subprocess.run([program, *invocation.operands], env=environ, stdin=subprocess.DEVNULL).returncode
    except OSError as error:
        console.error(f"cannot run {program}: {error.strerror}")
        return _CANNOT_RUN
