"""scontrol's subcommands on jobs and on the controller, other than show and update."""

import os
import sys
import time

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession, parse_job_list
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import parse_text
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import exact_ref
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_duration, format_time
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.calls import (
    ControlJobs,
    JobAction,
    JobFilter,
    NotifyJobs,
    ReadPayload,
    Reconfigure,
    Shutdown,
)
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import PayloadReply, Refused

_POLL_INTERVAL = 0.2  # seconds


def control_jobs(action: JobAction, session: ScontrolSession, words: list[str]) -> None:
    """hold, release, requeue and the like. Jobs are given by id, by `JobId=ID` or by `JobName=NAME`."""
    targets: list[JobRef] = []
    ids = []
    incomplete_only = False
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower()
        if key == "incomplete" and action in (JobAction.REQUEUE, JobAction.REQUEUE_HOLD):
            incomplete_only = True
        elif equals and key == "state":
            raise unsupported(word, "use plain requeuehold, which holds the job as PENDING")
        elif equals and key in ("name", "jobname"):
            targets += session.jobs_named(parse_text(value))
        elif equals and key in ("job", "jobid"):
            ids.append(value)
        else:
            ids.append(word)
    if ids or not targets:
        targets += parse_job_list(ids)
    if incomplete_only:
        active_jobs = session.list_jobs(JobFilter(tuple(targets), states=("RUNNING", "SUSPENDED"))).jobs
        targets = [exact_ref(job) for job in active_jobs]
    session.change_jobs(ControlJobs(tuple(targets), action))


def notify(session: ScontrolSession, words: list[str]) -> None:
    session.change_jobs(NotifyJobs(parse_job_list(words[:1]), parse_text(" ".join(words[1:]))))


def list_completing(session: ScontrolSession, _: list[str]) -> None:
    write_lines(
        f"JobId={job.id} EndTime={format_time(job.end_time)}"
        f" CompletingTime={format_duration(time.time() - job.end_time)}"
        f" Nodes(COMPLETING)={hostlist.compress(job.nodes)}"
        for job in session.list_jobs(JobFilter(states=("COMPLETING",))).jobs
    )


def wait_job(session: ScontrolSession, words: list[str]) -> None:
    """Waits until the job's nodes are up and its prologs have ended."""
    ref = parse_job_list(words)[0]
    while True:
        jobs = session.list_jobs(JobFilter((ref,))).jobs
        # An array's id matches all its records. The one that has that very id stands for it, while it exists.
        job = min(jobs, key=lambda job: job.id != ref.id, default=None)
        if not job or job.finished or job.completing:
            raise Failure(f"Job {words[0]} no longer running", level="")
        if job.active and not job.awaiting_prolog:
            session.console.info(f"Nodes are ready for job {words[0]}")
            return
        time.sleep(_POLL_INTERVAL)


def write_batch_script(session: ScontrolSession, words: list[str]) -> None:
    what = match_abbreviation(words[0], ("batch_script", "config"))
    if what == "config":
        raise unsupported("write config", "slurm.conf is the configuration; `scontrol show config` prints it")
    if not what:
        raise CommandRejected(f"invalid write argument:{words[0]}")
    if len(words) < 2:
        raise CommandRejected("too few arguments for keyword:write")
    with session.reported_as("job script retrieval failed"):
        script = session.context().rpc.call(ReadPayload(parse_job_list(words[1:2])[0]), PayloadReply).script
    path = words[2] if len(words) > 2 else f"slurm-{words[1]}.sh"
    if path == "-":
        sys.stdout.buffer.write(script)
        sys.stdout.buffer.flush()
        return
    with open(path, "wb") as file:
        file.write(script)
    write_lines([printable(f"batch script for job {words[1]} written to {path}")])


def _controller_host_from_conf(conf: str) -> str:
    from batchyard.conf.files.load import load
    from batchyard.conf.files.problems import ConfError

    try:
        return load(conf).config.settings.controller_host
    except ConfError:
        return os.uname().nodename


def ping(session: ScontrolSession, _: list[str]) -> None:
    rpc = RpcClient(retry_seconds=0)
    started = time.monotonic()
    context = CommandContext({**session.values, "clusters": ()}, rpc)  # Checking --clusters would need an answer.
    try:
        host = context.configuration.settings.controller_host
        is_up = True
    except Refused:
        host = _controller_host_from_conf(rpc.conf)
        is_up = False
    status = "UP" if is_up else "DOWN"
    if "json" in session.values:
        latency = round((time.monotonic() - started) * 1e6)
        result = {"hostname": host, "pinged": status, "responding": is_up, "latency": latency, "primary": True}
        cluster_name = context.cluster_name if is_up else ""
        write_lines(context.json_lines(session.argv, {"pings": [result]}, cluster_name))
    else:
        write_lines([f"Slurmctld(primary) at {host} is {status}"])
    if not is_up:
        raise Failure


def reconfigure(session: ScontrolSession, _: list[str]) -> None:
    session.send(Reconfigure(), "slurm_reconfigure error")


def shutdown(session: ScontrolSession, words: list[str]) -> None:
    if words and not match_abbreviation(words[0], ("slurmctld", "controller")):
        raise CommandRejected(f"invalid shutdown argument:{words[0]}")
    session.send(Shutdown(nodes_too=not words), "slurm_shutdown error")


def show_version(_: ScontrolSession, __: list[str]) -> None:
    write_lines([f"slurm {SLURM_VERSION}"])
