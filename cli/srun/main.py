"""srun: runs a step, in the job that it is inside or in one of its own."""

import os
from dataclasses import replace

from batchyard.cli.common.allocation import Allocation, cluster_for, show_forecast
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.srun.inherit import step_fields
from batchyard.cli.srun.launch import launch
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.cli.srun.step import Invocation
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit.job_options import options_of
from batchyard.client.submit.job_spec import (
    NO_HETEROGENEOUS,
    check_operands,
    command_line,
    fields_of,
    job_spec,
    unrivalled,
)
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref
from batchyard.conf.values import hostlist, ranges
from batchyard.sched.model import calls, environment
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import ALREADY_DONE, JOB_PENDING, JobUpdate, Refused

COMMAND = Command(
    "srun",
    "Usage: srun [OPTIONS] executable [args...]",
    options_of("srun"),
    operands="executable [args...]",
    options_first=True,
    epilogue="Inside a job, srun takes its defaults from the job's options.",
)
_ONLY_FOR_JOBS = frozenset(
    {"partition", "account", "qos", "wckey", "begin", "deadline", "dependency", "hold", "nice", "priority", "signal"}
    | {
        "mail-type",
        "mail-user",
        "comment",
        "extra",
        "time-min",
        "tmp",
        "mincpus",
        "prefer",
        "licenses",
        "fallback-after",
    }
)
_OUTAGE = 300  # seconds for which a step waits for its controller, so that a restart costs no job its steps


def main(argv: list[str], console: Console) -> int:
    given, operands = COMMAND.scan(argv)
    COMMAND.exit_if_help_requested(given)
    if given.get("mpi") == "list":
        write_lines(["MPI plugin types are...", "\tnone", "\tpmi2"])
        return 0
    if "jobid" in given and str(given["jobid"].id) != os.environ.get("SLURM_JOB_ID"):
        _leave_enclosing_job()
    ambient = COMMAND.from_environment(os.environ)
    values = _checked(ambient | given, operands, console)
    inherited, explicit = fields_of(COMMAND, ambient), fields_of(COMMAND, given)
    programs = MultiProg(operands[0], operands[1:]) if "multi-prog" in values and operands else None
    if programs and programs.ntasks and "ntasks" not in explicit | inherited:
        explicit["ntasks"] = programs.ntasks
    _reconcile_counts(explicit, console)
    asked = Invocation(argv, values, unrivalled(inherited, explicit) | explicit, operands, programs, own_job=True)
    if "test-only" in values:
        return _forecast(asked, given.get("jobid"), console)
    if "jobid" not in values:
        return _run_in_own_job(asked, console).status
    update = _locate(values["jobid"])
    for name in filter(_ONLY_FOR_JOBS.__contains__, given):
        console.warn(f"--{name} has no effect on a step; this srun is inside job {update.job.id}")
    if "licenses_per_task" in explicit:
        console.warn("Ignoring --tres-per-task license specification: licences belong to the job")
    asked = replace(asked, fields=step_fields(inherited, explicit, update.job), own_job=False)
    return launch(asked, RpcClient(retry_seconds=_OUTAGE), EventLoop(), update, console).status


def _leave_enclosing_job() -> None:
    outside = environment.without_job_variables(dict(os.environ))
    os.environ.clear()
    os.environ.update(outside)


def _checked(values: OptionValues, operands: list[str], console: Console) -> OptionValues:
    console.verbosity = -1 if "quiet" in values else values.get("verbose", 0)
    COMMAND.check_support(values, console.warn)
    _show_options(values, console)
    check_operands(operands)
    if ":" in operands:  # for srun it parts components even after a command
        raise Failure(NO_HETEROGENEOUS)
    if not operands and "test-only" not in values:
        raise Failure("No command given to execute.", level="fatal")
    if "pty" in values and not os.isatty(values["pty"]):
        console.warn("Not using a pseudo-terminal, disregarding --pty option")
        del values["pty"]
    return values


def _reconcile_counts(fields: RecordFields, console: Console) -> None:
    """Where sbatch would be refused, srun lets -n win."""
    tasks, nodes, each = (fields.get(name, 0) for name in ("ntasks", "max_nodes", "ntasks_per_node"))
    if 0 < nodes * each < tasks:
        console.warn(f"can't honor --ntasks-per-node={each} with {tasks} tasks on {nodes} nodes, so it is ignored")
        del fields["ntasks_per_node"]


def _job_spec(asked: Invocation, console: Console) -> JobSpec:
    name = asked.operands[0] if asked.operands else "srun"
    return job_spec(JobKind.ATTACHED, asked.fields, console, name, asked.argv, command=command_line(asked.operands))


def _forecast(asked: Invocation, job: JobRef | None, console: Console) -> int:
    if job:
        return show_forecast(RpcClient(), calls.WillRun(job=job), console)
    estimate = calls.WillRun(_job_spec(asked, console))
    return show_forecast(cluster_for(asked.fields, console), estimate, console)


def _run_in_own_job(asked: Invocation, console: Console) -> Exit:
    spec = _job_spec(asked, console)
    cluster, loop = cluster_for(asked.fields, console), EventLoop()
    allocation, exit = Allocation(cluster, loop, console, spec), Exit(1)
    update = allocation.wait(asked.fields.get("immediate"))
    try:
        nodes, cpus = update.job.nodes, ranges.format_repeats(share.cpu_count for share in update.job.placement)
        console.info(f"jobid {allocation.id}: nodes({len(nodes)}):`{hostlist.compress(nodes)}', cpu counts: {cpus}", 1)
        exit = launch(asked, cluster, loop, update, console)
    finally:
        allocation.release(exit)
    return exit


def _show_options(values: OptionValues, console: Console) -> None:
    if console.verbosity > 0:
        rule = "-" * 20 + " " + "-" * 20
        shown = [
            f"{name:20}: {os.fsdecode(value) if isinstance(value, bytes) else value}"
            for name, value in sorted(values.items())
        ]
        for line in ("defined options", rule, *shown, rule, "end of defined options"):
            console.say(line)


def _locate(ref: JobRef) -> JobUpdate:
    try:
        update = RpcClient(retry_seconds=_OUTAGE if "SLURM_JOB_ID" in os.environ else 10).call(
            calls.LookUpAllocation(ref), JobUpdate
        )
        if not update.job.active:
            raise Refused(JOB_PENDING if update.job.state is JobState.PENDING else ALREADY_DONE)
    except Refused as refused:
        job = format_job_ref(ref)
        advice = refused.detail or f"Check SLURM_JOB_ID environment variable. Expired or invalid job {job}"
        raise Failure(f"Unable to confirm allocation for job {job}: {refused.message}", advice) from None
    return update
