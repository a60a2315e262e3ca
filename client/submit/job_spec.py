"""From the fields that a command's options set to the records of a job: its ResourceRequest and its JobSpec.

A record takes each field that has the name of one of its own, so most options need no code here. This module handles
the options that only mean something together. Whether the result is a valid request is for the core to say: its rules
(validation.py and gres_counts.py in sched/model/) are called here too, so that a mistake is reported before anything is
started or sent.
"""

import os
from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers, retry
from batchyard.client.submit.container import build_container
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.lookalikes import lookalike_advice
from batchyard.client.submit.parsers import RecordFields
from batchyard.conf.records import Gres
from batchyard.conf.values.gres import GPU, SHARED_GRES, gpu_count
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.sched.model import gres_counts, validation
from batchyard.sched.model.job import JobKind, JobSpec
from batchyard.sched.model.replies import BAD_GRES
from batchyard.sched.model.resolved_request import ANY_NUMBER
from batchyard.sched.model.resources import ResourceRequest

RecordT = TypeVar("RecordT", bound=Struct)

STREAMS = ("stdin", "stdout", "stderr")  # the fields, in the order of their descriptors

_MAX_RECORDED_COMMAND = 4096  # bytes
_TRES_PER_TASK_FIELDS = ("cpus_per_task", "gres_per_task", "licenses_per_task")


def build_record(record_type: type[RecordT], fields: RecordFields, /, **overrides: Any) -> RecordT:
    """Make a record from those of the fields that it has."""
    own_fields = {name: fields[name] for name in record_type.__struct_fields__ if name in fields}
    return record_type(**own_fields | overrides)


def build_job_spec(
    kind: JobKind, fields: RecordFields, context: SubmitContext, default_name: str, command: Sequence[str]
) -> JobSpec:
    request = build_request(fields, context)
    if kind is JobKind.BATCH:
        request = _with_batch_task_count(request)
    if request.cpus_per_gpu:
        request = _with_tasks_on_cpus_of_gpus(request, context)
    try:
        validation.check_segment_size(request)
    except validation.InvalidRequest as invalid:
        raise Failure(str(invalid), level="fatal") from None
    try:
        gres_counts.check_gres_counts(request)
    except validation.InvalidRequest as invalid:
        raise Failure(str(invalid), BAD_GRES) from None
    if kind is not JobKind.BATCH:  # the streams that srun names are its step's
        fields = {name: value for name, value in fields.items() if name not in STREAMS}
    return build_record(
        JobSpec,
        fields,
        kind=kind,
        name=job_name(fields, default_name),
        request=request,
        retry=retry.build_policy(fields),
        container=build_container(fields),
        work_dir=working_directory(fields, context),
        command=recorded_command(command[:1]),
        submit_line=recorded_command(context.argv),
        submit_host=context.host,
        submit_session=context.session_id,
    )


def _with_batch_task_count(request: ResourceRequest) -> ResourceRequest:
    """With -N, sbatch's counts of sockets, cores and threads also count the tasks, unless another option does."""
    parts_of_node = [request.sockets_per_node, request.cores_per_socket, request.threads_per_core]
    counts_by_gpus = request.ntasks_per_gpu or (request.gres_per_job and request.gres_per_task)
    if request.ntasks or request.ntasks_per_node or counts_by_gpus or not any(parts_of_node):
        return request
    return replace(request, ntasks=min(ANY_NUMBER, request.fixed_node_count * prod(filter(None, parts_of_node))))


def _with_tasks_on_cpus_of_gpus(request: ResourceRequest, context: SubmitContext) -> ResourceRequest:
    """Under --cpus-per-gpu it is those CPUs that limit a node's tasks. A job without -N takes more nodes for more."""
    gpus = gpu_count(request.gres_per_job) or gpu_count(request.gres_per_node)
    if request.max_nodes == 1 and request.ntasks <= gpus * request.cpus_per_gpu:
        return without_unmet_ntasks_per_node(request, 1, context)
    cpus_per_node = gres_counts.cpus_for_whole_gpus(request, request.gres_per_node)
    if 0 < cpus_per_node < request.ntasks and not (request.min_nodes or request.gres_per_job):
        return replace(request, min_nodes=divide_rounding_up(request.ntasks, cpus_per_node))
    return request


def without_unmet_ntasks_per_node(request: ResourceRequest, nodes: int, context: SubmitContext) -> ResourceRequest:
    """Let -n win if these nodes are too few for it."""
    per_node = request.ntasks_per_node
    if not 0 < nodes * per_node < request.ntasks:
        return request
    context.warn(
        f"can't honor --ntasks-per-node={per_node} with {request.ntasks} tasks on {nodes} nodes, so it is ignored"
    )
    return replace(request, ntasks_per_node=0)


def job_name(fields: RecordFields, program: str) -> str:
    """The name of a job or step: --job-name, or else that of its script or program."""
    return fields.get("name") or values.parse_text(os.path.basename(program))


def working_directory(fields: RecordFields, context: SubmitContext) -> bytes:
    return os.fsencode(context.absolute_path(os.fsdecode(fields.get("work_dir", b"."))))


def recorded_command(words: Sequence[str]) -> bytes:
    """A command line as a record shows it. It is never run."""
    return os.fsencode(" ".join(words))[:_MAX_RECORDED_COMMAND]


def check_operands(operands: Sequence[str], context: SubmitContext) -> None:
    """Refuse a first operand that was not meant as a command."""
    if not operands:
        return
    first = operands[0]
    advice = lookalike_advice(first[:1])
    if advice and not os.path.exists(context.resolve(first)):
        raise Failure(f"{first} is neither an option nor a file ({advice})")


def build_request(fields: RecordFields, context: SubmitContext) -> ResourceRequest:
    """The resources that a job or step asks for."""
    try:
        validation.check_exclusive_options(build_record(ResourceRequest, fields))
    except validation.InvalidRequest as invalid:
        raise Failure(str(invalid), level="fatal") from None
    fields = dict(fields)
    _merge_gpus_per_node(fields)
    _apply_node_list(fields, context)
    _combine_selectors(fields)
    _add_gpu_for_gpu_mem(fields)
    _drop_stale_tres_per_task(fields)
    _limit_nodes_to_tasks(fields, context)
    return build_record(ResourceRequest, fields)


def _merge_gpus_per_node(fields: RecordFields) -> None:
    """--gpus-per-node is another way to write --gres=gpu."""
    gpus = fields.get("gpus_per_node")
    if not gpus:
        return
    if validation.has_gpus_in_gres(fields) and any(item.count for item in gpus):
        advice = "Use only one of them, for a job and for its steps."
        raise Failure(f"--gpus-per-node and --gres=gpu are mutually exclusive. {advice}", level="fatal")
    fields["gres_per_node"] = fields.get("gres_per_node", ()) + gpus
    fields["by_gpus_per_node"] = True


def _apply_node_list(fields: RecordFields, context: SubmitContext) -> None:
    """Set the nodes to include and, for the arbitrary distribution, the node of each task."""
    is_arbitrary = fields.get("distribution") == "arbitrary"
    ntasks = fields.get("ntasks", 0)
    hosts = fields.get("nodelist", ())
    if not hosts:
        hosts = _read_host_file(context)
        if hosts and not is_arbitrary:  # a host file implies that distribution
            is_arbitrary = True
            ntasks = ntasks or fields.get("min_nodes", 0)

    if is_arbitrary:
        if len(hosts) < max(ntasks, 1):
            raise Failure(
                f"the arbitrary distribution needs a node for each of {ntasks or 'its'} tasks,"
                f" but --nodelist or SLURM_HOSTFILE lists {len(hosts)}"
            )
        if ntasks:
            hosts = hosts[:ntasks]
        fields.update(layout=hosts, ntasks=len(hosts), min_nodes=0, max_nodes=0, node_counts=())
    fields["nodelist"] = tuple(dict.fromkeys(hosts))


def _read_host_file(context: SubmitContext) -> tuple[str, ...]:
    path = context.environ.get("SLURM_HOSTFILE")
    if not path:
        return ()
    try:
        return parsers.node_file(path, context)
    except ValueError as error:
        raise Failure(f"SLURM_HOSTFILE: {error}") from None


def _combine_selectors(fields: RecordFields) -> None:
    """A request lists --select and then each --fallback."""
    if "fallbacks" in fields and "selector" not in fields:
        raise Failure("--fallback needs a --select to fall back from")
    if "fallback_after" in fields and "fallbacks" not in fields:
        raise Failure("--fallback-after needs a --fallback to move on to")
    if "selector" in fields:
        fields["select"] = (fields["selector"], *fields.get("fallbacks", ()))


def _add_gpu_for_gpu_mem(fields: RecordFields) -> None:
    """--gpu-mem by itself asks for one GPU on each node."""
    if not fields.get("gpu_memory") or fields.get("ntasks_per_gpu"):
        return
    requested = build_record(ResourceRequest, fields).gres
    if not any(item.count and item.name in (GPU, *SHARED_GRES) for item in requested):
        fields["gres_per_node"] = (*fields.get("gres_per_node", ()), Gres(GPU))


def _drop_stale_tres_per_task(fields: RecordFields) -> None:
    """The job is shown --tres-per-task as it was spelt, unless other options have changed what it says."""
    spelt = parsers.tres_per_task(fields.get("tres_per_task", ""))
    if any(fields.get(name) != spelt.get(name) for name in _TRES_PER_TASK_FIELDS):
        fields["tres_per_task"] = ""


def _limit_nodes_to_tasks(fields: RecordFields, context: SubmitContext) -> None:
    ntasks = fields.get("ntasks", 0)
    min_nodes = fields.get("min_nodes", 0)
    if 0 < ntasks < min_nodes:
        context.warn(f"can't run {ntasks} processes on {min_nodes} nodes, setting nnodes to {ntasks}")
        fields.update(min_nodes=ntasks, max_nodes=ntasks, node_counts=())
