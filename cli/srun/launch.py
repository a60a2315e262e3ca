"""Takes one step from its request to its exit status."""

import os

from msgspec.structs import replace

from batchyard.cli.common.console import Console
from batchyard.cli.srun import step_records
from batchyard.cli.srun.running_step import RunningStep
from batchyard.cli.srun.step_records import SrunInvocation
from batchyard.cli.srun.step_subscription import StepSubscription
from batchyard.cli.srun.streams import LocalStreams, RawTerminalConsole
from batchyard.cli.srun.supervisors import SupervisorConnections
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.values import ranges
from batchyard.sched.model import environment
from batchyard.sched.model.job import Exit
from batchyard.sched.model.replies import JobUpdate
from batchyard.sched.model.step import Step, step_label


def run_step(
    invocation: SrunInvocation, client: RpcClient, loop: EventLoop, update: JobUpdate, console: Console
) -> Exit:
    """Run a step in the job of `update`, which must be running."""
    job = update.job
    settings = update.settings
    values = invocation.values
    prolog = values.get("prolog", settings.srun_prolog)
    epilog = values.get("epilog", settings.srun_epilog)

    # srun's epilog must run while its job still exists, so then the job cannot end together with the step.
    spec = step_records.build_step_spec(invocation, job, ends_job=invocation.own_job and not epilog)
    supervisors = SupervisorConnections(loop, settings, update.hosts)
    ntasks = step_records.expected_task_count(spec, job)
    if invocation.multi_prog:
        _check_task_limit(ntasks, update)
        spec = replace(spec, request=replace(spec.request, ntasks=ntasks))
    program = step_records.build_program(invocation, ntasks, settings, supervisors.srun_address)
    if "debugger-test" in values:
        for rank, command in enumerate(program.argv_by_task or [program.argv]):
            console.say(f"task:{rank}, executable:{os.fsdecode(command[0])}")
        return Exit(1)
    variables = step_records.build_environment(invocation, spec, job, supervisors.srun_address, console.verbosity)

    subscription = StepSubscription(client, loop, console, job.id, spec, payload=(encode(program), variables))
    step = subscription.wait_until_created(invocation.fields.get("immediate"))
    streams = LocalStreams(loop, invocation.fields, terminal=values.get("pty"))
    try:
        _run_srun_hook(prolog, invocation, update, step, console)
        _announce_launch(step, console)
        streams.open(job, step.id, program)
        running = RunningStep(
            loop, RawTerminalConsole(console, streams), values, settings, subscription, supervisors, streams
        )
        exit = running.run(forwards_input=program.stdin.srun or "pty" in values)
    finally:
        streams.restore_terminal()
    _run_srun_hook(epilog, invocation, update, step, console)
    return exit


def _check_task_limit(ntasks: int, update: JobUpdate) -> None:
    """--multi-prog lists a command for every task, so an absurd count must be refused before the controller sees it."""
    max_tasks = update.settings.max_tasks_per_node * len(update.job.placement)
    if ntasks > max_tasks:
        raise Failure(f"the step needs {ntasks} tasks, but MaxTasksPerNode allows job {update.job.id} only {max_tasks}")


def _announce_launch(step: Step, console: Console) -> None:
    for allocation, ranks in zip(step.placement, step.ranks, strict=True):
        tasks = f"{len(ranks)} tasks: {ranges.format_ids(ranks)}"
        console.info(
            f"launching StepId={step.job}.{step_label(step.id)} on host {allocation.node}, {tasks}", verbosity=1
        )


def _run_srun_hook(program: str, invocation: SrunInvocation, update: JobUpdate, step: Step, console: Console) -> None:
    """Run srun's own prolog or epilog, on this host. Its failure does not fail the step."""
    if not program or program.lower() == "none":
        return
    import subprocess  # most runs of srun have no hook, and need not pay for the import

    environ = dict(invocation.context.environ)
    environ |= environment.job_variables(update.job, update.settings.cluster_name)
    environ |= environment.step_variables(step, keep_counts=False)
    try:
        subprocess.run([program, *invocation.operands], env=environ, stdin=subprocess.DEVNULL)
    except OSError as error:
        console.error(f"cannot run {program}: {error.strerror}")
