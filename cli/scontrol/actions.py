"""scontrol's commands on jobs and on the controller, other than show and update."""

import os
import sys
import time

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession, job_list
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import text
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

_POLL = 0.2


def act(action: JobAction, session: ScontrolSession, words: list[str]) -> None:
    targets: list[JobRef] = []
    ids, incomplete = [], False
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower()
        if key == "incomplete" and action in (JobAction.REQUEUE, JobAction.REQUEUE_HOLD):
            incomplete = True
        elif equals and key == "state":
            raise unsupported(word, "use plain requeuehold, which holds the job as PENDING")
        elif equals and key in ("name", "jobname"):
            from batchyard.cli.scontrol.update_job import named_jobs

            targets += named_jobs(session, text(value))
        else:
            ids.append(value if equals and key in ("job", "jobid") else word)
    if ids or not targets:
        targets += job_list(ids)
    if incomplete:
        targets = list(map(exact_ref, session.listing(JobFilter(tuple(targets), states=("RUNNING", "SUSPENDED"))).jobs))
    session.act(ControlJobs(tuple(targets), action))


def notify(session: ScontrolSession, words: list[str]) -> None:
    session.act(NotifyJobs(job_list(words[:1]), text(" ".join(words[1:]))))


def completing(session: ScontrolSession, _: list[str]) -> None:
    write_lines(
        f"JobId={job.id} EndTime={format_time(job.end_time)}"
        f" CompletingTime={format_duration(time.time() - job.end_time)}"
        f" Nodes(COMPLETING)={hostlist.compress(job.nodes)}"
        for job in session.listing(JobFilter(states=("COMPLETING",))).jobs
    )


def wait_job(session: ScontrolSession, words: list[str]) -> None:
    refs = job_list(words)[:1]
    while True:
        jobs = session.listing(JobFilter(refs)).jobs
        job = next((job for job in jobs if job.id == refs[0].id), jobs[0] if jobs else None)
        if not job or job.finished or job.completing:
            raise Failure(f"Job {words[0]} no longer running", level="")
        if job.active and not job.awaiting_prolog:
            return session.console.info(f"Nodes are ready for job {words[0]}")
        time.sleep(_POLL)


def write(session: ScontrolSession, words: list[str]) -> None:
    what = match_abbreviation(words[0], ("batch_script", "config"))
    if what == "config":
        raise unsupported("write config", "slurm.conf is the configuration; `scontrol show config` prints it")
    if not what:
        raise CommandRejected(f"invalid write argument:{words[0]}")
    if len(words) < 2:
        raise CommandRejected("too few arguments for keyword:write")
    with session.reported_as("job script retrieval failed"):
        script = session.context().rpc.call(ReadPayload(job_list(words[1:2])[0]), PayloadReply).script
    path = words[2] if len(words) > 2 else f"slurm-{words[1]}.sh"
    if path == "-":
        sys.stdout.buffer.write(script)
        sys.stdout.buffer.flush()
        return
    with open(path, "wb") as file:
        file.write(script)
    write_lines([printable(f"batch script for job {words[1]} written to {path}")])


def _configured_host(conf: str) -> str:
    """For when the controller cannot say."""
    from batchyard.conf.files.load import load
    from batchyard.conf.files.problems import ConfError

    try:
        return load(conf).config.settings.controller_host
    except ConfError:
        return os.uname().nodename


def ping(session: ScontrolSession, _: list[str]) -> None:
    cluster, started = RpcClient(retry_seconds=0), time.monotonic()
    context = CommandContext({**session.values, "clusters": ()}, cluster)
    try:
        host, name, status = context.configuration.settings.controller_host, context.cluster_name, "UP"
    except Refused:
        host, name, status = _configured_host(cluster.conf), "", "DOWN"
    if "json" in session.values:
        micros = round((time.monotonic() - started) * 1e6)
        result = {"hostname": host, "pinged": status, "responding": status == "UP", "latency": micros, "primary": True}
        write_lines(context.json_lines(session.argv, {"pings": [result]}, name))
    else:
        write_lines([f"Slurmctld(primary) at {host} is {status}"])
    if status != "UP":
        raise Failure


def reconfigure(session: ScontrolSession, _: list[str]) -> None:
    session.order(Reconfigure(), "slurm_reconfigure error")


def shutdown(session: ScontrolSession, words: list[str]) -> None:
    if words and not match_abbreviation(words[0], ("slurmctld", "controller")):
        raise CommandRejected(f"invalid shutdown argument:{words[0]}")
    session.order(Shutdown(nodes_too=not words), "slurm_shutdown error")


def version(_: ScontrolSession, __: list[str]) -> None:
    write_lines([f"slurm {SLURM_VERSION}"])
