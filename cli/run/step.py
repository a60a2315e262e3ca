"""From srun's options to the records of its step."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from batchyard.cli import values as parse
from batchyard.cli.console import Console, Failure
from batchyard.cli.options import Values
from batchyard.cli.run import local
from batchyard.cli.run.multiprog import MultiProg
from batchyard.cli.submit import inheritance
from batchyard.cli.submit.parsers import Fields
from batchyard.cli.submit.spec import record, request_of, submit_line, working_folder
from batchyard.client.wire.program import Program, Rendezvous, Route
from batchyard.conf.records import Settings
from batchyard.sched.model import environment
from batchyard.sched.model.job import Job
from batchyard.sched.model.step import StepSpec


@dataclass
class Invocation:
    """What srun was asked to do."""

    argv: list[str]
    values: Values
    fields: Fields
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
    asked_exact = fields.get("exact") and (request.ntasks or not (own_job and request.exclusive))
    exact = bool(asked_exact or request.cpus_per_task or request.cpus_per_gpu or request.threads_per_core)
    if own_job:  # the step takes the tasks and nodes that the job was given
        tasks = sum(share.tasks for share in job.placement) if not request.exclusive else request.ntasks
        request = replace(request, min_nodes=0, max_nodes=0, node_counts=(), ntasks=tasks, contiguous=False)
        request = replace(request, nodelist=())
    elif fields.get("relative") and request.min_nodes > (left := len(job.placement) - fields["relative"]) > 0:
        console.warn(f"--relative leaves only {left} nodes")
        request = replace(request, min_nodes=left, max_nodes=left)
    inside = os.environ.get("SLURM_STEP_ID", "") if os.environ.get("SLURM_JOB_ID") == str(job.id) else ""
    return record(
        StepSpec,
        fields,
        name=fields.get("name") or parse.text(os.path.basename(asked.operands[0])),
        request=request,
        exact=exact,
        time_limit=0 if own_job else fields.get("time_limit", 0),
        submit_line=submit_line(console, asked.argv),
        srun_host=os.uname().nodename.partition(".")[0],
        srun_pid=os.getpid(),
        parent=int(inside) if inside.isdecimal() and len(inside) < 10 else None,
    )


def program_of(asked: Invocation, settings: Settings, rendezvous: Rendezvous) -> Program:
    fields, values = asked.fields, asked.values
    stdin, stdout, stderr = (Route() if "pty" in values else local.route(mode) for mode in local.modes(fields))
    return record(
        Program,
        {"append": settings.job_file_append} | fields | inheritance.process_settings(),
        argv=tuple(map(os.fsencode, asked.operands)),
        search_path=os.environb.get(b"PATH", b""),
        work_dir=working_folder(fields),
        srun=rendezvous,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        terminal=local.window_size(values["pty"]) if "pty" in values else None,
        pmi=fields.get("mpi") != "none" and not fields.get("external"),
        **{
            name: os.path.abspath(path) if b"/" in (path := fields.get(name, b"")) else path
            for name in ("task_prolog", "task_epilog")
        },
    )


def step_environment(asked: Invocation, spec: StepSpec, job: Job, program: Program, console: Console) -> bytes:
    assert program.srun
    fields = asked.fields
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PMI_")}
    variables = inheritance.exported(environ, fields.get("export", "ALL"))[0]
    if asked.own_job:
        variables |= inheritance.submission_variables(environ, fields) | environment.allocation_variables(job)
    else:
        shown = environment.request_variables(spec.request)
        variables |= {name: shown[name] for name in shown.keys() & {"SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"}}
    tunnel = program.srun.tunnel
    address, port = (tunnel.address, tunnel.port) if tunnel else ("127.0.0.1", program.srun.number)
    variables |= dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address)
    variables |= dict.fromkeys(("SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT"), str(port))
    variables |= {"SLURM_UMASK": f"{program.umask:04o}", "SRUN_DEBUG": str(3 + console.verbosity)}
    return inheritance.checked_size(environment.pack(variables))
