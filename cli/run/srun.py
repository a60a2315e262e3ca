"""srun: runs a step, in the job that it is inside or in one of its own."""

import os

from batchyard.cli.console import Console, Failure, write_lines
from batchyard.cli.options import Command, Values
from batchyard.cli.run.inherit import step_fields
from batchyard.cli.run.launch import launch
from batchyard.cli.run.multiprog import MultiProg
from batchyard.cli.run.step import Invocation
from batchyard.cli.submit.allocation import Allocation, cluster_for, show_forecast
from batchyard.cli.submit.spec import fields_of, job_spec, refuse_heterogeneous, unrivalled
from batchyard.cli.submit.table import options_of
from batchyard.cli.values import format_job_ref
from batchyard.client.cluster import Cluster
from batchyard.client.wire.loop import Loop
from batchyard.conf import hostlist, ranges
from batchyard.sched.model import calls, environment
from batchyard.sched.model.job import Exit, JobRef, Kind, State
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
    | {"mail-type", "mail-user", "comment", "extra", "time-min", "tmp", "mincpus", "prefer"}
)
_OUTAGE = 300  # seconds for which a step waits for its controller, so that a restart costs no job its steps


def main(argv: list[str], console: Console) -> int:
    given, operands = COMMAND.scan(argv)
    COMMAND.answer_questions(given)
    refuse_heterogeneous(operands)
    if given.get("mpi") == "list":
        write_lines(["MPI plugin types are...", "\tnone", "\tpmi2"])
        return 0
    if "jobid" in given and str(given["jobid"].id) != os.environ.get("SLURM_JOB_ID"):
        outside = environment.outside_any_job(dict(os.environ))  # the enclosing job says nothing about this one
        for name in os.environ.keys() - outside.keys():
            del os.environ[name]
    ambient = COMMAND.from_environment(os.environ)
    values = ambient | given
    console.verbosity = -1 if "quiet" in values else values.get("verbose", 0)
    COMMAND.check_support(values, console)
    _show_options(values, console)
    inherited, explicit = fields_of(COMMAND, ambient), fields_of(COMMAND, given)
    if "test-only" in values and "jobid" in given:
        return show_forecast(Cluster(), calls.Estimate(job=given["jobid"]), console)
    if not operands and "test-only" not in values:
        raise Failure("No command given to execute.", level="fatal")
    programs = MultiProg(operands[0], operands[1:]) if "multi-prog" in values and operands else None
    if programs and programs.ntasks and "ntasks" not in explicit | inherited:
        explicit["ntasks"] = programs.ntasks
    if "jobid" in values and "test-only" not in values:
        cluster, update = Cluster(patience=_OUTAGE), _locate(values["jobid"])
        for name in _ONLY_FOR_JOBS & given.keys():
            console.warn(f"--{name} has no effect on a step; this srun is inside job {update.job.id}")
        fields = step_fields(inherited, explicit, update.job)
        return launch(
            Invocation(argv, values, fields, operands, programs, own_job=False), cluster, Loop(), update, console
        ).status
    fields = unrivalled(inherited, explicit) | explicit
    spec = job_spec(
        Kind.ATTACHED,
        fields,
        console,
        operands[0] if operands else "srun",
        argv,
        command=os.fsencode(" ".join(operands))[:4096],
    )
    cluster, loop = cluster_for(fields, console), Loop()
    if "test-only" in values:
        return show_forecast(cluster, calls.Estimate(spec), console)
    allocation, exit = Allocation(cluster, loop, console, spec), Exit(1)
    update = allocation.wait(fields.get("immediate"))
    try:
        nodes, cpus = update.job.nodes, ranges.format_repeats(share.cpu_count for share in update.job.placement)
        console.info(f"jobid {allocation.id}: nodes({len(nodes)}):`{hostlist.compress(nodes)}', cpu counts: {cpus}", 1)
        exit = launch(
            Invocation(argv, values, fields, operands, programs, own_job=True), cluster, loop, update, console
        )
    finally:
        allocation.release(exit)
    return exit.status


def _show_options(values: Values, console: Console) -> None:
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
        update = Cluster(patience=_OUTAGE if "SLURM_JOB_ID" in os.environ else 10).call(calls.Locate(ref), JobUpdate)
        if not update.job.active:
            raise Refused(JOB_PENDING if update.job.state is State.PENDING else ALREADY_DONE)
    except Refused as refused:
        job = format_job_ref(ref)
        advice = refused.detail or f"Check SLURM_JOB_ID environment variable. Expired or invalid job {job}"
        raise Failure(f"Unable to confirm allocation for job {job}: {refused.message}", advice) from None
    return update
