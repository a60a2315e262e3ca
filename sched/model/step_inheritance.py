"""What a step inherits from its job. All the rules are here.

A job's options reach a step in two ways:

1. Through the SLURM_* variables of the job, which its script may have changed or unset. Only srun can see those, so it
   calls `inherit_options` to merge them with its command line.
2. From the job's record. The controller calls `inherit_gres` for a step that names no generic resources, and spreads a
   step that names no node count over the job's nodes.

A variable that only repeats the job's node count or GPU total is dropped in the first stage. The second then gives the
step as much of the job as it can use, which may be less than all.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Gres
from batchyard.conf.values.gres import GPU
from batchyard.sched.model.container import Container
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.validation import CPU_FIELDS, MEMORY_FIELDS, SHARING_FIELDS, Options, overridden_alternatives

_GPU_COUNTS = ("gres_per_job", "gpus_per_node", "gres_per_socket", "gres_per_task", "ntasks_per_gpu")
_NODE_CHOICES = ("nodelist", "exclude", "min_nodes", "relative", "ntasks_per_node")


def inherit_options(from_environment: Options, explicit: Options, job: Job, has_host_file: bool) -> dict[str, Any]:
    """The options of a step in an existing job: srun's own, and those of the environment that still hold.

    As in Slurm, an inherited GPU option is kept even if it excludes one of the step's, which is then refused.
    """
    dropped = {"name"}
    original_node_count = len(job.placement) + sum(len(resize.removed) for resize in job.resizes)
    if len(job.placement) <= from_environment.get("min_nodes", 0) <= original_node_count:
        dropped.update(("min_nodes", "max_nodes"))
    if from_environment.get("gres_per_job") == job.spec.request.gres_per_job and "ntasks_per_gpu" not in explicit:
        dropped.add("gres_per_job")
    dropped |= overridden_alternatives(explicit, (MEMORY_FIELDS, SHARING_FIELDS))
    if "cpus_per_gpu" in explicit or not _has_whole_gpus_per_task(from_environment):  # those fix each task's CPUs
        dropped |= overridden_alternatives(explicit, (CPU_FIELDS,))
    dropped |= _overridden_gpu_counts(from_environment, explicit)
    dropped |= _overridden_task_counts(from_environment, explicit, job)

    inherited = dict(from_environment)
    if explicit.get("distribution") == "arbitrary":
        dropped.add("ntasks")  # the host list gives the count
    elif from_environment.get("distribution") == "arbitrary" and "distribution" not in explicit:
        if explicit.keys() & _NODE_CHOICES:
            dropped.update(("distribution", "distribution_text"))
        elif not has_host_file:
            inherited["nodelist"] = job.spec.request.layout

    kept = {name: value for name, value in inherited.items() if name not in dropped}
    return {**kept, **explicit}


def _overridden_gpu_counts(from_environment: Options, explicit: Options) -> set[str]:
    """The inherited options that would give another number of GPUs than the step's own."""
    own_gpus = _gpus_of_whole_step(explicit)
    if not own_gpus:
        has_tasks_per_gpu = "ntasks_per_gpu" in explicit or "ntasks_per_gpu" in from_environment
        follow_from_tasks = has_tasks_per_gpu and "ntasks" in explicit
        has_gpus_per_task = any(item.name == GPU for item in explicit.get("gres_per_task", ()))
        return {"gres_per_job", "gpus_per_node"} if follow_from_tasks or has_gpus_per_task else set()
    amounts = [item.count for item in (*own_gpus, *from_environment.get("gres_per_task", ()))]
    if min(amounts) < 1:  # no GPU, or a fraction of one
        return set(_GPU_COUNTS)
    return {"gpus_per_node"} if "gres_per_job" in explicit else {"gres_per_job"}


def _overridden_task_counts(from_environment: Options, explicit: Options, job: Job) -> set[str]:
    """The inherited options that would give another number of tasks than the step's own."""
    if "ntasks_per_gpu" in explicit:
        return {"ntasks"} if _gpus_of_whole_step(explicit) else set()
    if "ntasks" in explicit:
        return {"ntasks_per_node"}
    if "ntasks_per_node" in explicit or ("ntasks_per_gpu" in from_environment and _gpus_of_whole_step(explicit)):
        return {"ntasks"}
    if "ntasks_per_node" in from_environment and 0 < explicit.get("min_nodes", 0) <= len(job.placement):
        return {"ntasks"}
    return set()


def _has_whole_gpus_per_task(options: Options) -> bool:
    return any(item.name == GPU and item.count >= 1 for item in options.get("gres_per_task", ()))


def _gpus_of_whole_step(options: Options) -> list[Gres]:
    """What --gpus, --gpus-per-node and --gres say of GPUs."""
    lists = (options.get(name, ()) for name in ("gres_per_job", "gpus_per_node", "gres_per_node"))
    return [item for items in lists for item in items if item.name == GPU]


def request_in_own_job(request: ResourceRequest, job: Job) -> ResourceRequest:
    """For an srun that made the job for its step. The step takes the tasks and nodes that the job was given."""
    ntasks = request.ntasks if request.exclusive == "NODE" else sum(allocated.tasks for allocated in job.placement)
    return replace(
        request,
        ntasks=ntasks,
        min_nodes=0,
        max_nodes=0,
        node_counts=(),
        nodelist=(),
        contiguous=False,
        select=(),
        constraint="",
        placement="",
    )


def is_exact(request: ResourceRequest, asked_for_exact: bool, own_job: bool) -> bool:
    """Whether the step gets only the CPUs that it asks for. Otherwise it inherits all the job's CPUs on its nodes."""
    if request.cpus_per_task or request.cpus_per_gpu:
        return True
    has_task_count = request.ntasks or request.ntasks_per_node
    if own_job and request.exclusive == "NODE" and not has_task_count:
        return False  # the one task on each whole node is to have all its CPUs
    return asked_for_exact


def inherited_container(job: Job, is_interactive: bool) -> Container | None:
    """For a step that names none. As in Slurm, of srun's steps only the interactive one runs in its job's bundle."""
    container = job.spec.container
    if container and container.bundle and not is_interactive:
        return None
    return container


class InheritedGres(NamedTuple):
    request: ResourceRequest  # with the job's counts
    whole: frozenset[str]  # the resources of which the step takes all that the job has on the step's nodes


def inherit_gres(request: ResourceRequest, job: Job, on_all_nodes: bool) -> InheritedGres:
    """For a step that names no generic resources. `on_all_nodes` says that it runs on every node of the job.

    The job's total, such as --gpus, holds only for a step that has all the job's nodes and no count per task.
    """
    of_job = job.spec.request
    inherits_total = on_all_nodes and not of_job.gres_per_task
    request = replace(
        request,
        gres_per_job=of_job.gres_per_job if inherits_total else (),
        gres_per_node=of_job.gres_per_node,
        gres_per_socket=of_job.gres_per_socket,
        gres_per_task=of_job.gres_per_task,
        sockets_per_node=of_job.sockets_per_node,
    )
    counted = {item.name for item in request.gres}
    whole = frozenset(item.name for item in of_job.gres_per_job if item.name not in counted)
    return InheritedGres(request, whole)
