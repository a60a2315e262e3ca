"""sbcast: copies a file to the nodes of a job."""

import os
import re
import time
from typing import NamedTuple

from batchyard.cli import broadcast
from batchyard.cli.broadcast import LOCAL_FAILURE_STATUS, BroadcastOptions, BroadcastTarget
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.client import values as option_values
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, UsageError, help_options
from batchyard.client.rpc_client import RpcClient
from batchyard.client.submit import task_options
from batchyard.client.transport.broadcast_messages import MAX_BLOCK_SIZE
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import format_job_ref, parse_job_ref
from batchyard.conf.records import Settings
from batchyard.conf.values import hostlist
from batchyard.sched.model import calls
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JOB_PENDING, ConfigReply, JobUpdate, Refused
from batchyard.sched.model.step import names_step

_USAGE = "Usage: sbcast [--exclude] [--send-libs] [-CfFjpstvVwZ] SOURCE DEST"
_MIN_BLOCK_SIZE = 512  # bytes
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
_RULE = "-" * 29


def _parse_block_size(text: str) -> int:
    """As in Slurm, a size is brought into range, and not refused."""
    match = re.fullmatch(r"([0-9]{1,18})([km]?)", text.lower())
    if not match:
        raise ValueError(f"'{text}' is not a number of bytes, with an optional k or m")
    size = int(match[1]) * _SIZE_UNITS[match[2]]
    return min(max(size, _MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)


COMMAND = Command(
    "sbcast",
    "Usage: sbcast [OPTIONS] SOURCE DEST",
    (
        Option(
            "compress",
            "C",
            "LIBRARY",
            "compress the file on its way: lz4 or none",
            task_options.compression,
            implicit_value="",
            variables=("SBCAST_COMPRESS",),
        ),
        Option(
            "exclude",
            "",
            "DIRS",
            "send no library from these directories; or NONE",
            task_options.excluded_directories,
            variables=("SBCAST_EXCLUDE",),
        ),
        Option("force", "f", help="replace a file that exists", variables=("SBCAST_FORCE",)),
        Option(
            "jobid",
            "j",
            "JOB[+OFFSET][.STEP]",
            "copy to the nodes of this job, component or step",
            parse_job_ref,
            variables=("SLURM_JOB_ID",),
        ),
        Option(
            "no-allocation", "Z", help="copy to the nodes of --nodelist, whatever runs there; for root and SlurmUser"
        ),
        Option("nodelist", "w", "NODES", "copy only to these nodes", option_values.parse_nodes),
        Option("preserve", "p", help="keep the file's times and all its modes", variables=("SBCAST_PRESERVE",)),
        Option(
            "send-libs",
            "",
            "yes|no",
            "also copy a program's shared libraries, to DEST_libs",
            option_values.parse_boolean,
            implicit_value="yes",
            variables=("SBCAST_SEND_LIBS",),
        ),
        Option(
            "size",
            "s",
            "BYTES",
            "the size of each block, with an optional k or m",
            _parse_block_size,
            variables=("SBCAST_SIZE",),
        ),
        Option(
            "timeout",
            "t",
            "SECONDS",
            "how long a node may take over one block",
            option_values.at_least(0),
            variables=("SBCAST_TIMEOUT",),
        ),
        Option(
            "treewidth",
            "F",
            "N",
            no_effect="each node gets the file straight from sbcast",
            aliases=("fanout",),
            variables=("SBCAST_FANOUT",),
        ),
        Option("verbose", "v", help="show the options, the file and the nodes", accumulates=True),
        *help_options(),
    ),
    operands="SOURCE DEST",
)


class _Nodes(NamedTuple):
    job: int | None
    names: list[str]
    hosts: tuple[str, ...]
    settings: Settings


def main(argv: list[str], console: Console) -> int:
    if "usage" in COMMAND.scan(argv).values:  # scripts match its form, which differs from the other commands'
        write_lines([_USAGE])
        return 0
    values, operands = COMMAND.parse(argv, console)
    if len(operands) != 2:
        raise UsageError(f"Need two file names, have {len(operands)} names")
    source, destination = map(os.fsencode, operands)
    if not os.path.basename(destination):
        raise Failure("Target filename cannot be a directory.")

    client = RpcClient()
    nodes = _named_nodes(values, client) if "no-allocation" in values else _nodes_of_job(values, client)
    path = os.path.join(os.getcwdb(), broadcast.default_directory(nodes.settings), destination)
    options = broadcast.options_with_defaults(values, values.get("exclude"), nodes.settings)._replace(
        block_size=values.get("size", broadcast.DEFAULT_BLOCK_SIZE),
        timeout=values.get("timeout") or broadcast.DEFAULT_TIMEOUT,
    )
    if console.verbosity > 0:
        _show_options(source, path, options, console)
        _show_file_and_nodes(source, nodes, console)
    target = BroadcastTarget(nodes.job, dict.fromkeys(nodes.names, path), nodes.hosts)
    broadcast.broadcast(source, target, options, nodes.settings, client, EventLoop())
    return 0


def _named_nodes(values: OptionValues, client: RpcClient) -> _Nodes:
    if not values.get("nodelist"):
        raise Failure("--nodelist/-w is required with --no-allocation/-Z.")
    settings = client.call(calls.ReadConfig(), ConfigReply).settings
    return _Nodes(None, list(values["nodelist"]), (), settings)


def _nodes_of_job(values: OptionValues, client: RpcClient) -> _Nodes:
    ref: JobRef | None = values.get("jobid")
    if not ref:
        raise Failure("Need a job id to run this command.  Run from within a Slurm job or use the --jobid option.")
    try:
        update = client.call(calls.LookUpAllocation(ref), JobUpdate)
    except Refused as refused:
        raise Failure(f"Failed to load JobId={format_job_ref(ref)}: '{refused.message}'", refused.detail) from None
    job = update.job
    if not job.active:
        raise _lookup_failure(ref, JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)

    names_all_components = ref.is_bare and job.id == job.het_id
    jobs = list(update.components) if names_all_components else [job]
    names = [name for each in jobs for name in each.nodes] if ref.step is None else _nodes_of_step(ref, jobs, client)
    if listed := values.get("nodelist"):
        if not set(listed).issubset(names):
            problem = f"Not all nodes in --nodelist/-w '{hostlist.compress(listed)}' are in job {format_job_ref(ref)}."
            raise Failure(problem, status=LOCAL_FAILURE_STATUS)
        names = list(listed)
    return _Nodes(job.id, names, update.hosts, update.settings)


def _nodes_of_step(ref: JobRef, jobs: list[Job], client: RpcClient) -> list[str]:
    assert ref.step is not None
    job_ids = {job.id for job in jobs}
    steps = client.list_jobs(calls.ListJobs(calls.JobFilter(tuple(map(JobRef, job_ids))), steps=True)).steps
    names = [name for step in steps if step.job in job_ids and names_step(ref.step, step.id) for name in step.nodes]
    if not names:
        raise _lookup_failure(ref, BAD_JOB)
    return names


def _lookup_failure(ref: JobRef, message: str) -> Failure:
    return Failure(f"Slurm job {format_job_ref(ref)} lookup error: {message}", status=LOCAL_FAILURE_STATUS)


def _show_options(source: bytes, destination: bytes, options: BroadcastOptions, console: Console) -> None:
    shown = {
        "block_size": options.block_size,
        "compress": int(options.compress),
        "exclude": ",".join(options.exclude) or "none",
        "force": str(options.force).lower(),
        "preserve": str(options.preserve).lower(),
        "send_libs": str(options.send_libs).lower(),
        "timeout": options.timeout,
        "verbose": console.verbosity,
        "source": os.fsdecode(source),
        "dest": os.fsdecode(destination),
    }
    console.say(_RULE)
    for name, value in shown.items():
        console.say(f"{name:10} = {value}")
    console.say(_RULE)


def _show_file_and_nodes(source: bytes, nodes: _Nodes, console: Console) -> None:
    with broadcast.open_source(source) as file:
        status = os.fstat(file.fileno())
    shown = {
        "modes": f"{status.st_mode:o}",
        "uid": status.st_uid,
        "gid": status.st_gid,
        "atime": time.ctime(status.st_atime),
        "mtime": time.ctime(status.st_mtime),
        "ctime": time.ctime(status.st_ctime),
        "size": status.st_size,
    }
    for name, value in shown.items():
        console.say(f"{name:8} = {value}")
    if nodes.job:
        console.say(f"jobid      = {nodes.job}")
    console.say(f"node_list  = {hostlist.compress(nodes.names)}")
