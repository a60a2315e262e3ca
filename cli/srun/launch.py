"""Takes one step from its request to its exit status."""

import os

from msgspec.structs import replace

from batchyard.cli.common.console import Console
from batchyard.cli.srun import step as records
from batchyard.cli.srun.grant import Grant
from batchyard.cli.srun.local import LocalStreams, StepConsole
from batchyard.cli.srun.session import Session
from batchyard.cli.srun.step import Invocation
from batchyard.cli.srun.supervisors import Supervisors
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.values import ranges
from batchyard.sched.model import environment
from batchyard.sched.model.job import Exit
from batchyard.sched.model.replies import JobUpdate
from batchyard.sched.model.step import Step, step_label


def launch(asked: Invocation, cluster: RpcClient, loop: EventLoop, update: JobUpdate, console: Console) -> Exit:
    job, settings, values, operands = update.job, update.settings, asked.values, asked.operands
    epilog = values.get("epilog", settings.srun_epilog)
    spec = replace(records.step_spec(asked, job, console), ends_job=asked.own_job and not epilog)
    supervisors = Supervisors(loop, settings, update.hosts)
    ntasks = records.expected_tasks(spec, job)
    if asked.programs and ntasks > (most := settings.max_tasks_per_node * len(job.placement)):  # too many to list
        raise Failure(f"the step needs {ntasks} tasks, but MaxTasksPerNode allows job {job.id} only {most}")
    program = records.program_of(asked, ntasks, settings, supervisors.rendezvous)
    if asked.programs:
        spec = replace(spec, request=replace(spec.request, ntasks=ntasks))
    if "debugger-test" in values:
        for rank, command in enumerate(program.argv_by_task or [program.argv]):
            console.say(f"task:{rank}, executable:{os.fsdecode(command[0])}")
        return Exit(1)
    variables = records.step_environment(asked, spec, job, program, console)
    grant = Grant(cluster, loop, console, job.id, spec, (encode(program), variables))
    step = grant.wait(asked.fields.get("immediate"))
    streams = LocalStreams(loop, asked.fields, values.get("pty"))
    try:
        _run_here(values.get("prolog", settings.srun_prolog), operands, update, step, console)
        for share, ranks in zip(step.placement, step.ranks, strict=True):
            tasks = f"{len(ranks)} tasks: {ranges.format_ids(ranks)}"
            console.info(f"launching StepId={job.id}.{step_label(step.id)} on host {share.node}, {tasks}", verbosity=1)
        streams.open(job, step.id, program)
        session = Session(loop, StepConsole(console, streams), values, settings, grant, supervisors, streams)
        exit = session.run(program.stdin.srun or "pty" in values)
    finally:
        streams.close()
    _run_here(epilog, operands, update, step, console)
    return exit


def _run_here(program: str, operands: list[str], update: JobUpdate, step: Step, console: Console) -> None:
    """srun's own prolog or epilog."""
    if program and program.lower() != "none":
        import subprocess

        variables = environment.job_variables(update.job, update.settings.cluster_name)
        variables |= environment.step_variables(step, keep_counts=False)
        try:
            subprocess.run([program, *operands], env=dict(os.environ) | variables, stdin=subprocess.DEVNULL)
        except OSError as error:
            console.error(f"cannot run {program}: {error.strerror}")
