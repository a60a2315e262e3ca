"""The subcommands about the node that scontrol runs on: listjobs, liststeps, listpids, pidinfo and show slurmd.

Only root may talk to a supervisor, so these ask the controller, which asks the supervisors as it does for sstat.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession
from batchyard.client.transport.channel import host_id
from batchyard.client.values import format_job_ref, parse_job_ref
from batchyard.client.views.data_parser.document import optional_number
from batchyard.client.views.escaping import printable
from batchyard.conf.location import installed_command
from batchyard.conf.records import LOG_LEVELS
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.calls import JobFilter, ListJobs, StatSteps
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, Refused
from batchyard.sched.model.step import BATCH_STEP, Step, names_step, step_label
from batchyard.sched.model.usage import StepProcess

_YEAR = 365 * 86400  # seconds; a job without a time limit is said to end this long after its start


class _LocalStep(NamedTuple):
    job: Job
    step: Step


class _LocalProcess(NamedTuple):
    job: Job
    step: Step
    process: StepProcess

    @property
    def local_id(self) -> int | None:
        if self.process.rank is None:
            return None
        return self.step.ranks[self.step.nodes.index(self.process.node)].index(self.process.rank)


# The subcommands


def list_jobs(session: ScontrolSession, words: list[str]) -> None:
    context = session.context()
    job_ids = list(dict.fromkeys(job.id for job, _ in _required_steps(context, words)))
    if "json" in session.values:
        write_lines(context.json_lines(session.argv, {"jobs": [{"job_id": job_id} for job_id in job_ids]}))
    else:
        write_lines(["JOBID", *(f"{job_id:<8}" for job_id in job_ids)])


def list_steps(session: ScontrolSession, words: list[str]) -> None:
    context = session.context()
    steps = [step for _, step in _required_steps(context, words)]
    if "json" in session.values:
        rows = [{"job_id": step.job, "step_id": step_label(step.id)} for step in steps]
        write_lines(context.json_lines(session.argv, {"steps": rows}))
    else:
        write_lines(["JOBID    STEPID  ", *(f"{step.job:<8} {step_label(step.id):<8}" for step in steps)])


def list_pids(session: ScontrolSession, words: list[str]) -> None:
    context = session.context()
    ref = _parse_ref(words[0]) if words and words[0] != "*" else None
    nodes = _node_names(context, words[1:])
    steps = _steps_on(context, nodes, ref)
    if not steps:
        raise CommandRejected(_why_no_steps(ref, ",".join(nodes) or "(null)"))
    processes = list(_processes(context, steps, nodes, skips_denied=ref is None))
    if "json" in session.values:
        write_lines(context.json_lines(session.argv, {"pids": list(map(_dump_process, processes))}))
    else:
        write_lines(["PID      JOBID    STEPID   LOCALID GLOBALID", *map(_process_line, processes)])


def show_pid_info(session: ScontrolSession, words: list[str]) -> None:
    context = session.context()
    nodes = [node.conf.name for node in _nodes_of_this_host(context)]
    processes = _processes(context, _steps_on(context, nodes), nodes, skips_denied=True)
    found = next((each for each in processes if str(each.process.pid) == words[0]), None)
    if not found:
        raise CommandRejected("Failed to locate job for requested pid")
    job, step, _ = found
    end_time = job.time_limit_end or job.start_time + _YEAR
    write_lines(
        [
            f"Slurm JobId={job.id}.{step_label(step.id)} ends at {time.ctime(end_time)}",
            f"Job remaining time is {max(0, int(end_time - context.now))} seconds",
        ]
    )


def slurmd_lines(session: ScontrolSession, _: list[str]) -> list[str]:
    """`show slurmd`. Of several nodes on one host, it shows that of the job that scontrol runs in, or the first."""
    context = session.context()
    nodes = _nodes_of_this_host(context)
    if not nodes:
        raise CommandRejected("slurm_load_slurmd_status: no slurmd of this cluster runs on this host")
    node = next((each for each in nodes if each.conf.name == os.environ.get("SLURMD_NODENAME")), nodes[0])
    settings = context.configuration.settings
    steps = [step for _, step in _steps_on(context, [node.conf.name])]
    step_names = [str(step.job) if step.id == BATCH_STEP else f"{step.job}.{step_label(step.id)}" for step in steps]
    hardware = _actual_hardware()
    tmp_fs = os.statvfs("/tmp")
    shown = {
        "Active Steps": ", ".join(step_names) or "NONE",
        "Actual CPUs": hardware["CPUs"],
        "Actual Boards": hardware["Boards"],
        "Actual sockets": hardware["SocketsPerBoard"],
        "Actual cores": hardware["CoresPerSocket"],
        "Actual threads per core": hardware["ThreadsPerCore"],
        "Actual real memory": f"{hardware['RealMemory']} MB",
        "Actual temp disk space": f"{tmp_fs.f_blocks * tmp_fs.f_frsize >> 20} MB",
        "Boot time": context.format_time(node.facts.start_time),
        "Hostname": node.conf.name,
        "Slurmd PID": _read_pid(node.conf.path(settings.node_pid_file)),
        "Slurmd Debug": LOG_LEVELS.index(settings.node_debug),
        "Slurmd Logfile": node.conf.path(settings.node_log_file) or "(null)",
        "Version": SLURM_VERSION,
    }
    return [printable(f"{name:24} = {value}") for name, value in shown.items()]


# Finding the node, its steps and their processes


def _nodes_of_this_host(context: CommandContext) -> list[NodeInfo]:
    this_host = host_id()
    return [node for node in context.node_listing.nodes if node.facts.host_id == this_host]


def _node_names(context: CommandContext, named: list[str]) -> list[str]:
    """The node that the user has named, or else that of the job that scontrol runs in, or else all of this host's."""
    if named:
        return named
    if own_node := os.environ.get("SLURMD_NODENAME"):
        return [own_node]
    return [node.conf.name for node in _nodes_of_this_host(context)]


def _steps_on(context: CommandContext, nodes: list[str], ref: JobRef | None = None) -> list[_LocalStep]:
    if not nodes:  # an empty filter would match every job
        return []
    job_filter = JobFilter(jobs=(replace(ref, step=None),) if ref else (), nodes=tuple(nodes))
    listing = context.rpc.list_jobs(ListJobs(job_filter, steps=True))
    jobs = {job.id: job for job in listing.jobs}
    steps = [step for step in listing.steps if not set(nodes).isdisjoint(step.unfinished_nodes)]
    if ref and ref.step is not None:
        steps = [step for step in steps if names_step(ref.step, step.id)]
    return [_LocalStep(jobs[step.job], step) for step in steps]


def _required_steps(context: CommandContext, named_nodes: list[str]) -> list[_LocalStep]:
    steps = _steps_on(context, _node_names(context, named_nodes))
    if not steps:
        raise CommandRejected("No slurmstepd's found on this node")
    return steps


def _processes(
    context: CommandContext, steps: list[_LocalStep], nodes: list[str], skips_denied: bool
) -> Iterator[_LocalProcess]:
    """`skips_denied` leaves out the jobs whose processes the caller may not see, which otherwise raise Refused."""
    tolerated = (BAD_JOB, ACCESS_DENIED) if skips_denied else (BAD_JOB,)  # a job may just have gone
    wanted = {step.key for _, step in steps}
    for job in {job.id: job for job, _ in steps}.values():
        try:
            sampled = context.rpc.list_jobs(StatSteps(JobRef(job.id))).steps
        except Refused as refused:
            if refused.message not in tolerated:
                raise
            continue
        for step in sampled:
            if step.key in wanted:
                yield from (_LocalProcess(job, step, each) for each in step.processes if each.node in nodes)


def _parse_ref(word: str) -> JobRef:
    try:
        return parse_job_ref(word)
    except ValueError:
        raise CommandRejected(f'"{word}" does not look like a jobid') from None


def _why_no_steps(ref: JobRef | None, node: str) -> str:
    if not ref:
        return "No job steps exist on this node."
    if ref.step is None:
        return f"There are no steps for job {format_job_ref(ref)} on node {node}."
    return f"StepId={format_job_ref(ref)} does not exist on node {node}."


# Output


def _process_line(found: _LocalProcess) -> str:
    job, step, process = found
    local_id, rank = ("-", "-") if process.rank is None else (found.local_id, process.rank)
    return f"{process.pid:<8} {job.id:<8} {step_label(step.id):<8} {local_id:<7} {rank:<8} "


def _dump_process(found: _LocalProcess) -> dict[str, object]:
    return {
        "global_task_id": optional_number(found.process.rank),
        "local_task_id": optional_number(found.local_id),
        "job_id": found.job.id,
        "pid": found.process.pid,
        "step_id": step_label(found.step.id),
    }


def _actual_hardware() -> dict[str, str]:
    """The keys of this machine's NodeName line, as `slurmd -C` prints it."""
    line = subprocess.run([installed_command("slurmd"), "-C"], capture_output=True, text=True).stdout
    if not line.startswith("NodeName="):
        raise CommandRejected("slurm_load_slurmd_status: `slurmd -C` has failed")
    return dict(word.split("=", 1) for word in line.split())


def _read_pid(pid_file: str) -> str:
    try:
        return Path(pid_file).read_text(errors="replace").strip()
    except OSError:
        return "Unknown"
