"""scontrol's subcommands on jobs and on the controller, other than show and update."""

import os
import re
import sys
import time

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation
from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol.session import CommandRejected, KeyValue, ScontrolSession, parse_job_list
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import parse_text
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import exact_ref
from batchyard.conf.records import LOG_LEVELS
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
    SetLogLevel,
    Shutdown,
)
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.replies import JobErrors, PayloadReply, Refused

_POLL_INTERVAL = 0.2  # seconds


def control_jobs(action: JobAction, session: ScontrolSession, words: list[str]) -> None:
    """hold, release, requeue and the like. Jobs are given by id, by `JobId=ID` or by `JobName=NAME`."""
    targets: list[JobRef] = []
    ids = []
    incomplete_only = False
    special_exit = False
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower()
        if key == "incomplete" and action in (JobAction.REQUEUE, JobAction.REQUEUE_HOLD):
            incomplete_only = True
        elif equals and key == "state" and action is JobAction.REQUEUE_HOLD:
            if value.lower() not in ("specialexit", "se"):
                raise CommandRejected(f"Invalid input: {word}", "The only state is SpecialExit")
            special_exit = True
        elif equals and key in ("name", "jobname"):
            targets += session.jobs_named(parse_text(value))
        elif equals and key in ("job", "jobid"):
            ids.append(value)
        else:
            ids.append(word)
    if ids or not targets:
        targets += parse_job_list(ids)
    if incomplete_only:
        active_jobs = session.list_jobs(JobFilter(tuple(targets), states=("CONFIGURING", "RUNNING", "SUSPENDED"))).jobs
        targets = [exact_ref(job) for job in active_jobs]
    session.change_jobs(ControlJobs(tuple(targets), action, special_exit))


def notify(session: ScontrolSession, words: list[str]) -> None:
    rpc = NotifyJobs(parse_job_list(words[:1]), parse_text(" ".join(words[1:])))
    with session.reported_as("job notify failure"):
        for _, refusal in session.context().rpc.call(rpc, JobErrors).failures:
            raise Refused(refusal.message, refusal.detail)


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
        if not job:
            raise Failure(f"Problem running job {words[0]}", level="")
        if job.finished or job.completing:
            raise Failure(f"Job {words[0]} no longer running", level="")
        if job.active and not job.awaiting_prolog:
            session.console.info(f"Nodes are ready for job {words[0]}")
            return
        time.sleep(_POLL_INTERVAL)


def write(session: ScontrolSession, words: list[str]) -> None:
    what, *operands = words
    match match_abbreviation(what, ("batch_script", "config")), operands:
        case "batch_script", [job, *path]:
            _write_batch_script(session, job, path[0] if path else f"slurm-{job}.sh")
        case "batch_script", []:
            raise CommandRejected("too few arguments for keyword:write")
        case "config", [] | [_]:
            from batchyard.cli.scontrol.write_config import write_config

            write_config(session, operands[0] if operands else None)
        case "config", _:
            raise CommandRejected("too many arguments for keyword:write")
        case _:
            raise CommandRejected(f"invalid write argument:{what}")


def _write_batch_script(session: ScontrolSession, job: str, path: str) -> None:
    with session.reported_as("job script retrieval failed"):
        script = session.context().rpc.call(ReadPayload(parse_job_list([job])[0]), PayloadReply).script
    if path == "-":
        sys.stdout.buffer.write(script)
        sys.stdout.buffer.flush()
        return
    with open(path, "wb") as file:
        file.write(script)
    write_lines([printable(f"batch script for job {job} written to {path}")])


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


def set_debug(session: ScontrolSession, words: list[str]) -> None:
    given, *options = words
    levels_by_number = {str(number): name for number, name in enumerate(LOG_LEVELS)}
    level = levels_by_number.get(given, given.lower())
    if level not in LOG_LEVELS:
        raise CommandRejected(f"invalid debug level: {given}")
    nodes = _parse_nodes_option(options[0]) if options else ()
    session.send(SetLogLevel(level, nodes), "slurm_set_debug_level error")


def _parse_nodes_option(word: str) -> tuple[str, ...]:
    key, value = KeyValue.parse(word)
    if not value or not match_abbreviation(key, ["nodes"]):
        raise CommandRejected(f"Invalid input: {word}", "Write nodes=NODES")
    try:
        return tuple(hostlist.expand(parse_text(value)))
    except ValueError as error:
        raise Failure(f"Invalid hostlist: {error}") from None


def set_debug_flags(session: ScontrolSession, words: list[str]) -> None:
    """Like DebugFlags in slurm.conf, this is accepted with a warning, so that it does not end an admin's script."""
    for word in words:
        if not re.fullmatch(r"[+-]\w+|nodes=.+", word, re.IGNORECASE):
            raise CommandRejected(f"invalid debug flag: {word}", "Write +NAME or -NAME")
    session.console.warn("debug flags have no effect; `scontrol setdebug` alone chooses what is logged")


def shutdown(session: ScontrolSession, words: list[str]) -> None:
    if words and not match_abbreviation(words[0], ("slurmctld", "controller")):
        raise CommandRejected(f"invalid shutdown argument:{words[0]}")
    session.send(Shutdown(nodes_too=not words), "slurm_shutdown error")


def show_version(_: ScontrolSession, __: list[str]) -> None:
    write_lines([f"slurm {SLURM_VERSION}"])
