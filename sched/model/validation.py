"""The rules that a resource request must keep on any cluster: which options exclude each other, and which must agree.

Admission applies them to every new job and step, whatever client sent it. The commands call the same functions first,
so that a mistake is reported in Slurm's words without an RPC. The rules that depend on the cluster are in
policy/admission.py.
"""

from collections.abc import Mapping
from typing import Any

from batchyard.conf.records import Amount, Gres
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import ResourceRequest

# Option values by field name: those of a request, and those that a command has yet to turn into one.
Options = Mapping[str, Any]

MEMORY_FIELDS = ("mem_per_node", "mem_per_cpu", "mem_per_gpu")
_CPU_FIELDS = ("cpus_per_task", "cpus_per_gpu")

# A request may set one field of each group.
MUTUALLY_EXCLUSIVE = {
    MEMORY_FIELDS: "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
    _CPU_FIELDS: "--cpus-per-task, --tres-per-task=cpu:#, and --cpus-per-gpu are mutually exclusive",
    ("ntasks_per_gpu", "gres_per_task"): "--gpus-per-task is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "gres_per_socket"): "--gpus-per-socket is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "ntasks_per_node"): "--ntasks-per-node is mutually exclusive with --ntasks-per-gpu",
    ("exclusive", "oversubscribe"): "--exclusive and --oversubscribe options are mutually exclusive",
}


class InvalidRequest(ValueError):
    """Its text is the line to show to the user."""


def check_exclusive_options(request: ResourceRequest) -> None:
    for group, problem in MUTUALLY_EXCLUSIVE.items():
        given = 0
        for name in group:
            value = getattr(request, name)
            if value or (value == 0 and group is MEMORY_FIELDS):  # a memory size of 0 asks for all of it
                given += 1
        if given > 1:
            raise InvalidRequest(problem)


def without_overridden(from_environment: Options, explicit: Options) -> dict[str, Any]:
    """Drops the options of the environment that an explicit option excludes."""
    overridden: set[str] = set()
    for group in MUTUALLY_EXCLUSIVE:
        if explicit.keys() & group:
            overridden.update(name for name in group if name not in explicit)
    if has_gpus_in_gres(explicit):
        overridden.add("gpus_per_node")
    return {name: value for name, value in from_environment.items() if name not in overridden}


def has_gpus_in_gres(options: Options) -> bool:
    """Whether --gres names GPUs."""
    return any(item.name == "gpu" for item in options.get("gres_per_node", ()))


def check_gres_counts(request: ResourceRequest) -> None:
    """A job's counts per job, node, socket and task must agree, and must determine how much it needs."""
    for total in reversed(request.gres_per_job):
        if total.count:
            _check_gres_total(request, total)
    if any(item.count for item in request.gres_per_task) and not _allows_gres_per_task(request):
        raise InvalidRequest(
            "Failed to validate job spec. "
            "--gpus-per-task or --tres-per-task used without either --gpus or -n/--ntasks is not allowed."
        )
    if any(item.count for item in request.gres_per_socket) and not request.sockets_per_node:
        raise InvalidRequest(
            "Failed to validate job spec. --gpus-per-socket option requires --sockets-per-node specification."
        )


def _check_gres_total(request: ResourceRequest, total: Gres) -> None:
    per_node = _count_of(total.name, request.gres_per_node)
    per_task = _count_of(total.name, request.gres_per_task)
    min_on_each_node = min(1, total.count, per_node or 1, per_task or 1)  # below 1 for a fraction of a GPU
    if total.count < request.min_nodes * min_on_each_node:
        raise InvalidRequest("Failed to validate job spec, --gpus < -N")
    if (per_node and total.count % per_node) or (per_task and total.count % per_task):
        raise InvalidRequest(
            "Failed to validate job spec, --gpus is not a multiple of --gpus-per-node or --gpus-per-task"
        )


def _count_of(name: str, items: tuple[Gres, ...]) -> Amount:
    return sum(item.count for item in items if item.name == name)


def _allows_gres_per_task(request: ResourceRequest) -> bool:
    if request.ntasks or request.gres_per_job or request.ntasks_per_node or request.ntasks_per_socket:
        return True
    return 0 < request.min_nodes == request.max_nodes


def check_segment_size(request: ResourceRequest) -> None:
    """Some size that the job may have must be a whole number of segments, or fit in one."""
    size = request.segment_size
    if not size or request.min_nodes <= size or not request.max_nodes:
        return
    largest_multiple = request.max_nodes - request.max_nodes % size
    if largest_multiple < request.min_nodes:
        raise InvalidRequest(
            f"--segment={size} does not fit the job size ({request.min_nodes}): "
            "node count must be evenly divisible by segment size"
        )


def check_step_node_count(request: ResourceRequest, job: Job) -> None:
    """For a step in an existing allocation. The controller refuses such a step too, when it tries to place it."""
    if request.min_nodes > len(job.placement):
        raise InvalidRequest(f"Only allocated {len(job.placement)} nodes asked for {request.min_nodes}")


def check_relative(request: ResourceRequest, own_job: bool) -> None:
    """For a step that has --relative. `own_job` says that srun made the job for this step."""
    if own_job or request.nodelist or request.exclude:
        raise InvalidRequest("--relative works only inside an allocation, and not with --nodelist or --exclude")
