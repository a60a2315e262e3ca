"""From srun's options to the records of its step."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from batchyard.cli.common import caller
from batchyard.cli.common.console import Console
from batchyard.cli.srun import local, mpi
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.client import values as parse
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.submit import inheritance
from batchyard.client.submit.job_spec import record, request_of, submit_line, working_folder
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.program import Program, SrunAddress, StreamRoute
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Settings
from batchyard.sched.model import environment
from batchyard.sched.model.job import Job
from batchyard.sched.model.step import StepSpec

# For a step's tasks, these tell of the step and not of its job.
_OF_THE_STEP = {
    f"SLURM_{name}" for name in ("CPUS_PER_TASK", "GPUS_PER_TASK", "TRES_PER_TASK", "DISTRIBUTION", "DIST_PLANESIZE")
}


@dataclass
class Invocation:
    """What srun was asked to do."""

    argv: list[str]
    values: OptionValues
    fields: RecordFields
    operands: list[str]
    programs: MultiProg | None
    own_job: bool


def step_spec(asked: Invocation, job: Job, console: Console) -> StepSpec:
    fields, own_job = asked.fields, asked.own_job
    request = request_of(fields, Console(console.program, -1) if own_job else console)  # a job has had its warnings
    if request.min_nodes > len(job.placement) and not own_job:
        raise Failure(f"Only allocated {len(job.placement)} nodes asked for {request.min_nodes}")
    if "relative" in fields and (own_job or request.nodelist or request.exclude):
        raise Failure("--relative works only inside an allocation, and not with --nodelist or --exclude")
    # Whole nodes with no count of tasks: the one task on each is to have all its CPUs.
    counted = request.ntasks or request.ntasks_per_node
    asked_exact = fields.get("exact") and (counted or not (own_job and request.exclusive))
    exact = bool(asked_exact or request.cpus_per_task or request.cpus_per_gpu or request.threads_per_core)
    if own_job:  # the step takes the tasks and nodes that the job was given
        tasks = sum(share.tasks for share in job.placement) if not request.exclusive else request.ntasks
        request = replace(
            request, min_nodes=0, max_nodes=0, node_counts=(), nodelist=(), ntasks=tasks, contiguous=False
        )
        request = replace(request, select=(), constraint="", placement="")
    elif fields.get("relative") and request.min_nodes > (left := len(job.placement) - fields["relative"]) > 0:
        console.warn(f"--relative leaves only {left} nodes")
        request = replace(request, min_nodes=left, max_nodes=left)
    inside = os.environ.get("SLURM_STEP_ID", "") if os.environ.get("SLURM_JOB_ID") == str(job.id) else ""
    return record(
        StepSpec,
        fields,
        name=fields.get("name") or parse.parse_text(os.path.basename(asked.operands[0])),
        request=request,
        exact=exact,
        distribution="arbitrary" if request.layout else fields.get("distribution", "block"),
        time_limit=0 if own_job else fields.get("time_limit", 0),
        work_dir=working_folder(fields),
        submit_line=submit_line(console, asked.argv),
        srun_host=short_hostname(),
        srun_pid=caller.pid(),
        parent=int(inside) if inside.isdecimal() and len(inside) < 10 else None,
    )


def expected_tasks(spec: StepSpec, job: Job) -> int:
    if spec.interactive:
        return 1
    request = spec.request
    return request.ntasks or (request.min_nodes or len(job.placement)) * (request.ntasks_per_node or 1)


def program_of(asked: Invocation, ntasks: int, settings: Settings, rendezvous: SrunAddress) -> Program:
    fields, values = asked.fields, asked.values
    stdin, stdout, stderr = (
        StreamRoute() if "pty" in values else local.route(mode, ntasks) for mode in local.modes(fields)
    )
    argv = tuple(map(os.fsencode, asked.operands))
    argv_by_task = asked.programs.commands(ntasks) if asked.programs else ()
    work_dir = working_folder(fields)
    commands = {words[0] for words in argv_by_task or [argv]}
    starts_no_ranks = fields.get("external") or fields.get("interactive")
    mpi_type = "none" if starts_no_ranks else fields.get("mpi", settings.mpi_default)
    return record(
        Program,
        {"append": settings.job_file_append} | fields | inheritance.process_settings(),
        argv=argv,
        argv_by_task=argv_by_task,
        search_path=os.environb.get(b"PATH", b""),
        work_dir=work_dir,
        srun=rendezvous,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        terminal=local.window_size(values["pty"]) if "pty" in values else None,
        pmi=mpi.serves_pmi(mpi_type, commands, work_dir),
        **{
            name: os.path.abspath(path) if b"/" in (path := fields.get(name, b"")) else path
            for name in ("task_prolog", "task_epilog")
        },
    )


def step_environment(asked: Invocation, spec: StepSpec, job: Job, program: Program, console: Console) -> bytes:
    assert program.srun
    fields = asked.fields
    environ = {name: value for name, value in os.environ.items() if name not in environment.PMI_VARIABLES}
    variables, everything = inheritance.exported(environ, fields.get("export", "ALL"))
    if everything:  # unlike sbatch, srun lets the caller's values beat those that follow ALL
        variables |= environ
    if asked.own_job:
        variables |= inheritance.submission_variables(environ, fields | {"export": ""})
        variables |= environment.allocation_variables(job)
    else:
        shown = environment.request_variables(spec.request) | inheritance.option_variables(fields)
        variables |= {name: shown[name] for name in shown.keys() & _OF_THE_STEP}
    variables.setdefault("TMPDIR", "/tmp")
    variables["SLURM_JOB_NODES"] = str(len(job.placement))
    tunnel = program.srun.tunnel
    address, port = (tunnel.address, tunnel.port) if tunnel else ("127.0.0.1", program.srun.number)
    variables |= dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address)
    variables |= dict.fromkeys(("SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT"), str(port))
    variables |= {"SLURM_UMASK": f"{program.umask:04o}", "SRUN_DEBUG": str(3 + console.verbosity)}
    return inheritance.checked_size(environment.pack(variables))
