"""From option values to the records of a job."""

import os
from typing import Any, TypeVar

from msgspec import Struct

from batchyard.cli.common import caller
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.client import values as parse
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.submit import parsers
from batchyard.client.submit.job_options import JobOption
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.pasted import lookalike
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Gres
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.model.job import JobKind, JobSpec
from batchyard.sched.model.replies import BAD_GRES
from batchyard.sched.model.resources import ResourceRequest

R = TypeVar("R", bound=Struct)

NO_HETEROGENEOUS = "heterogeneous jobs are not supported"
_MEMORY = ("mem_per_node", "mem_per_cpu", "mem_per_gpu")
_PER_TASK = ("cpus_per_task", "gres_per_task", "licenses_per_task")
_CPUS = ("cpus_per_task", "cpus_per_gpu")
# Of each group a job may use one. What is said explicitly silences the rest of its group in the environment.
_RIVALS = {
    _MEMORY: "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
    _CPUS: "--cpus-per-task, --tres-per-task=cpu:#, and --cpus-per-gpu are mutually exclusive",
    ("ntasks_per_gpu", "gres_per_task"): "--gpus-per-task is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "gres_per_socket"): "--gpus-per-socket is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "ntasks_per_node"): "--ntasks-per-node is mutually exclusive with --ntasks-per-gpu",
    ("exclusive", "oversubscribe"): "--exclusive and --oversubscribe options are mutually exclusive",
}


def fields_of(command: Command, values: OptionValues) -> RecordFields:
    fields: RecordFields = {}
    # Options that set several fields go first, so that one that sets a single field wins.
    for name, value in sorted(values.items(), key=lambda item: not isinstance(item[1], dict)):
        option = command.by_name[name]
        if isinstance(value, dict):
            fields |= value
        elif isinstance(option, JobOption) and option.field and (option.metavar or value):
            fields[option.field] = value if option.metavar else option.to
    return fields


def unrivalled(ambient: RecordFields, explicit: RecordFields) -> RecordFields:
    silenced = {name for group in _RIVALS if explicit.keys() & group for name in group if name not in explicit}
    if names_gpus(explicit, "gres_per_node"):
        silenced.add("gpus_per_node")
    return {name: value for name, value in ambient.items() if name not in silenced}


def names_gpus(fields: RecordFields, name: str) -> bool:
    return any(item.name == "gpu" for item in fields.get(name, ()))


def record(kind: type[R], fields: RecordFields, /, **more: Any) -> R:
    return kind(**{name: fields[name] for name in kind.__struct_fields__ if name in fields} | more)


def request_of(fields: RecordFields, console: Console) -> ResourceRequest:
    for group, problem in _RIVALS.items():
        if sum(fields.get(name) is not None if group is _MEMORY else bool(fields.get(name)) for name in group) > 1:
            raise Failure(problem, level="fatal")
    fields = dict(fields)
    if gpus := fields.get("gpus_per_node"):
        if names_gpus(fields, "gres_per_node") and any(item.count for item in gpus):
            raise Failure("--gpus-per-node and --gres=gpu are mutually exclusive.", level="fatal")
        fields |= {"gres_per_node": fields.get("gres_per_node", ()) + gpus, "by_gpus_per_node": True}
    fields |= _hosts(fields) | _selectors(fields) | _implied_gpu(fields) | _spelling(fields)
    tasks, nodes = fields.get("ntasks", 0), fields.get("min_nodes", 0)
    if 0 < tasks < nodes:
        console.warn(f"can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}")
        fields |= {"min_nodes": tasks, "max_nodes": tasks, "node_counts": ()}
    return record(ResourceRequest, fields)


def _selectors(fields: RecordFields) -> RecordFields:
    if "fallbacks" in fields and "selector" not in fields:
        raise Failure("--fallback needs a --select to fall back from")
    if "fallback_after" in fields and "fallbacks" not in fields:
        raise Failure("--fallback-after needs a --fallback to move on to")
    return {"select": (fields["selector"], *fields.get("fallbacks", ()))} if "selector" in fields else {}


def _implied_gpu(fields: RecordFields) -> RecordFields:
    if not fields.get("gpu_memory") or fields.get("ntasks_per_gpu"):
        return {}
    named = any(item.name in (GPU, *SHARED_GRES) and item.count for item in record(ResourceRequest, fields).gres)
    return {} if named else {"gres_per_node": (*fields.get("gres_per_node", ()), Gres(GPU))}


def _spelling(fields: RecordFields) -> RecordFields:
    """--tres-per-task is passed on as it was spelt, unless other options have changed what it says."""
    said = parsers.tres_per_task(fields.get("tres_per_task", ""))
    return {} if all(fields.get(name) == said.get(name) for name in _PER_TASK) else {"tres_per_task": ""}


def _hosts(fields: RecordFields) -> RecordFields:
    """The nodes to include and, for the arbitrary distribution, the node of each task. A host file implies that one."""
    arbitrary, tasks = fields.get("distribution") == "arbitrary", fields.get("ntasks", 0)
    if not (hosts := fields.get("nodelist", ())) and (hosts := _host_file()) and not arbitrary:
        arbitrary, tasks = True, tasks or fields.get("min_nodes", 0)
    if not arbitrary:
        return {"nodelist": tuple(dict.fromkeys(hosts))}
    if len(hosts) < (tasks or 1):
        listed = f"--nodelist or SLURM_HOSTFILE lists {len(hosts)}"
        raise Failure(f"the arbitrary distribution needs a node for each of {tasks or 'its'} tasks, but {listed}")
    layout = hosts[: tasks or None]
    counts = {"ntasks": len(layout), "min_nodes": 0, "max_nodes": 0, "node_counts": ()}
    return {"nodelist": tuple(dict.fromkeys(layout)), "layout": layout} | counts


def _host_file() -> tuple[str, ...]:
    if not (path := os.environ.get("SLURM_HOSTFILE")):
        return ()
    try:
        return parsers.node_file(path)
    except ValueError as error:
        raise Failure(f"SLURM_HOSTFILE: {error}") from None


def _check_gpus(request: ResourceRequest) -> None:
    counted = request.ntasks or request.gres_per_job or request.ntasks_per_node or request.ntasks_per_socket
    problem = ""
    if any(item.count for item in request.gres_per_socket) and not request.sockets_per_node:
        problem = ". --gpus-per-socket option requires --sockets-per-node specification."
    if any(item.count for item in request.gres_per_task) and not (
        counted or 0 < request.min_nodes == request.max_nodes
    ):
        problem = ". --gpus-per-task or --tres-per-task used without either --gpus or -n/--ntasks is not allowed."
    for total in filter(lambda item: item.count, request.gres_per_job):
        per_node, per_task = (
            sum(i.count for i in items if i.name == total.name)
            for items in (request.gres_per_node, request.gres_per_task)
        )
        if total.count < request.min_nodes * min(1, total.count, per_node or 1, per_task or 1):
            problem = ", --gpus < -N"
        elif (per_node and total.count % per_node) or (per_task and total.count % per_task):
            problem = ", --gpus is not a multiple of --gpus-per-node or --gpus-per-task"
    if problem:
        raise Failure(f"Failed to validate job spec{problem}", BAD_GRES)


def working_folder(fields: RecordFields) -> bytes:
    try:
        return os.path.abspath(bytes(fields.get("work_dir", b".")))
    except FileNotFoundError:
        raise Failure("the current folder no longer exists") from None


def job_spec(
    kind: JobKind, fields: RecordFields, console: Console, default_name: str, argv: list[str], **more: Any
) -> JobSpec:
    request = request_of(fields, console)
    _check_gpus(request)
    streams = {name: b"" for name in ("stdin", "stdout", "stderr") if kind is not JobKind.BATCH}
    return record(
        JobSpec,
        fields | streams,
        kind=kind,
        name=fields.get("name") or parse.parse_text(os.path.basename(default_name)),
        request=request,
        work_dir=working_folder(fields),
        submit_line=submit_line(console, argv),
        submit_host=short_hostname(),
        submit_session=os.getsid(caller.pid()),
        **more,
    )


def submit_line(console: Console, argv: list[str]) -> bytes:
    return command_line([console.program, *argv])


def command_line(words: list[str]) -> bytes:
    return os.fsencode(" ".join(words))[:4096]


def check_operands(operands: list[str]) -> None:
    if operands[:1] == [":"]:
        raise Failure(NO_HETEROGENEOUS)
    if operands and (advice := lookalike(operands[0][:1])) and not os.path.exists(operands[0]):
        raise Failure(f"{operands[0]} is neither an option nor a file ({advice})")
