"""The rules that a resource request must keep on any cluster: which options exclude each other, and which must agree.

Admission applies them to every new job and step, whatever client sent it. The commands call the same functions first,
so that a mistake is reported in Slurm's words without an RPC. The rules for counts of GRES are in
gres_counts.py, and those that depend on the cluster in policy/admission.py.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import ResourceRequest

# Option values by field name: those of a request, and those that a command has yet to turn into one.
Options = Mapping[str, Any]

MEMORY_FIELDS = ("mem_per_node", "mem_per_cpu", "mem_per_gpu")
CPU_FIELDS = ("cpus_per_task", "cpus_per_gpu")
SHARING_FIELDS = ("exclusive", "oversubscribe")

# A request may set one field of each group.
MUTUALLY_EXCLUSIVE = {
    MEMORY_FIELDS: "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
    CPU_FIELDS: "--cpus-per-task, --tres-per-task=cpu:#, and --cpus-per-gpu are mutually exclusive",
    ("ntasks_per_gpu", "gres_per_task"): "--gpus-per-task is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "gres_per_socket"): "--gpus-per-socket is mutually exclusive with --ntasks-per-gpu",
    ("ntasks_per_gpu", "ntasks_per_node"): "--ntasks-per-node is mutually exclusive with --ntasks-per-gpu",
    SHARING_FIELDS: "--exclusive and --oversubscribe options are mutually exclusive",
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
    if 0 < request.threads_per_core < request.ntasks_per_core:
        raise InvalidRequest(
            f"--ntasks-per-core ({request.ntasks_per_core}) can not be bigger than"
            f" --threads-per-core ({request.threads_per_core})"
        )


def without_overridden(from_environment: Options, explicit: Options) -> dict[str, Any]:
    """Drops the options of the environment that an explicit option excludes."""
    overridden = overridden_alternatives(explicit, MUTUALLY_EXCLUSIVE)
    if has_gpus_in_gres(explicit):
        overridden.add("gpus_per_node")
    return {name: value for name, value in from_environment.items() if name not in overridden}


def overridden_alternatives(explicit: Options, groups: Iterable[tuple[str, ...]]) -> set[str]:
    """The other fields of each group from which one is set explicitly."""
    return {name for group in groups if explicit.keys() & group for name in group if name not in explicit}


def has_gpus_in_gres(options: Options) -> bool:
    """Whether --gres names GPUs."""
    return any(item.name == "gpu" for item in options.get("gres_per_node", ()))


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


def check_step_threads(request: ResourceRequest, job: Job) -> None:
    """The job's memory and its variables count only the threads that it asked for."""
    if 0 < job.spec.request.threads_per_core < request.threads_per_core:
        raise InvalidRequest("Cannot request more threads per core than the job allocation")


def check_relative_node_count(request: ResourceRequest, job: Job, relative: int) -> None:
    """--relative must leave the step as many nodes as it asks for."""
    nodes = request.min_nodes or 1
    if relative + nodes > len(job.placement):
        raise InvalidRequest(
            "--relative and --nodes option incompatible with count of allocated nodes"
            f" ({relative}+{nodes}>{len(job.placement)})"
        )


def check_relative(request: ResourceRequest, own_job: bool) -> None:
    """For a step that has --relative. `own_job` says that srun made the job for this step."""
    if own_job or request.nodelist or request.exclude:
        raise InvalidRequest("--relative works only inside an allocation, and not with --nodelist or --exclude")
