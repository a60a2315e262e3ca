"""The rules by which a job's counts of GRES, nodes, sockets and tasks must agree.

A job may give a GRES per job, per node, per socket and per task at once. Any two of those imply a third count: the GPUs
per job over the GPUs per node are the nodes. Such a quotient must be whole, and must be what the job says of that count
itself. Otherwise one option would silently lose to another.

The messages are Slurm's, since scripts match them. They speak of GPUs whatever the GRES is.
"""

from batchyard.conf.records import Gres
from batchyard.conf.values.gres import gpu_count
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.resolved_request import AllocationRules, GresRequest, ResolvedRequest, merge_gres
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.validation import InvalidRequest

_FAILED = "Failed to validate job spec"
_PER_NODE = "--gres=gpu/--gpus-per-node"


def check_gres_counts(request: ResourceRequest) -> None:
    """The counts that the GRES options imply must be whole, and must not contradict the job's other options."""
    for gres in merge_gres(request):
        _check_order_of_amounts(gres)
        if gres.per_job:
            _check_per_job(request, gres)
        if gres.per_socket:
            _check_per_socket(request, gres)
        if gres.per_task:
            _check_per_task(request, gres)
    _check_options_per_gpu(request)


def _check_order_of_amounts(gres: GresRequest) -> None:
    exceeds_job = 0 < gres.per_job < max(gres.per_node, gres.per_socket, gres.per_task)
    if exceeds_job or 0 < gres.per_node < gres.per_socket:
        raise InvalidRequest(f"Failed to ensure --gpus >= {_PER_NODE} >= --gpus-per-socket")
    if 0 < gres.per_node < gres.per_task:
        raise InvalidRequest("Failed to ensure --gpus >= --gpus-per-task")


def _check_per_job(request: ResourceRequest, gres: GresRequest) -> None:
    if gres.per_job < request.min_nodes * gres.unit:
        raise InvalidRequest(f"{_FAILED}, --gpus < -N")
    if gres.per_node:
        nodes, remainder = divmod(gres.per_job, gres.per_node)
        if remainder:
            raise InvalidRequest(f"{_FAILED}, --gpus is not multiple of {_PER_NODE}")
        max_nodes = min(filter(None, (request.max_nodes, _max_nodes_for_tasks(request))), default=nodes)
        if not request.min_nodes <= nodes <= max_nodes:
            raise InvalidRequest(
                f"{_FAILED}. Based on --gpu and {_PER_NODE} required nodes ({nodes}) doesn't fall between"
                f" min_nodes ({request.min_nodes or 1}) and max_nodes ({max_nodes}) boundaries."
            )
    if gres.per_task:
        tasks, remainder = divmod(gres.per_job, gres.per_task)
        if remainder:
            raise InvalidRequest(f"{_FAILED}, --gpus not multiple of --gpus-per-task")
        stated = request.ntasks or request.fixed_node_count * request.ntasks_per_node
        if (stated and stated != tasks) or tasks < request.min_nodes:
            raise InvalidRequest(
                f"{_FAILED}. Based on --gpus and --gpus-per-task number of requested tasks differ from -n/--ntasks."
                f" They call for --ntasks={tasks}."
            )


def _max_nodes_for_tasks(request: ResourceRequest) -> int:
    """Every node needs a task. 0 where the options leave the number of tasks open."""
    return 0 if request.ntasks_per_gpu else request.ntasks


def _has_task_count(request: ResourceRequest) -> bool:
    """Whether the options settle how many tasks there are, as --gpus-per-task needs."""
    if request.ntasks or request.gres_per_job:
        return True
    if request.ntasks_per_node:
        # Slurm's sbatch refuses this without -N. Its srun takes that for one node, and torchx writes it.
        return bool(request.fixed_node_count) or not request.min_nodes
    # -N alone means one task on each node, but with -c as many as happen to fit.
    return bool(request.fixed_node_count) and not request.cpus_per_task


def _check_per_socket(request: ResourceRequest, gres: GresRequest) -> None:
    if not request.sockets_per_node:
        raise InvalidRequest("--gpus-per-socket option requires --sockets-per-node specification")
    if 0 < gres.per_job < gres.per_socket * request.sockets_per_node * (request.min_nodes or 1):
        raise InvalidRequest(f"{_FAILED}, --gpus is less than --gpus-per-socket on all its sockets")
    if gres.per_node % gres.per_socket:
        raise InvalidRequest(f"{_FAILED}, {_PER_NODE} not multiple of --gpus-per-socket.")
    if gres.per_node and gres.per_node != gres.per_socket * request.sockets_per_node:
        raise InvalidRequest(
            f"{_FAILED}. Based on {_PER_NODE} and --gpus-per-socket required number of sockets differ from"
            " --sockets-per-node."
        )


def _check_per_task(request: ResourceRequest, gres: GresRequest) -> None:
    if gres.per_node % gres.per_task:
        raise InvalidRequest(f"{_FAILED}, {_PER_NODE} not multiple of --gpus-per-task.")
    if gres.per_node and request.ntasks_per_node and gres.per_node != gres.per_task * request.ntasks_per_node:
        raise InvalidRequest(
            f"{_FAILED}. Based on {_PER_NODE} and --gpus-per-task requested number of tasks per node differ from"
            " --ntasks-per-node."
        )
    if gres.per_socket % gres.per_task:
        raise InvalidRequest(f"{_FAILED}, --gpus-per-socket not multiple of --gpus-per-task.")
    if gres.per_socket and request.ntasks_per_socket and gres.per_socket != gres.per_task * request.ntasks_per_socket:
        raise InvalidRequest(
            f"{_FAILED}. Based on --gpus-per-socket and --gpus-per-task requested number of tasks per sockets differ"
            " from --ntasks-per-socket."
        )
    if not _has_task_count(request):
        raise InvalidRequest(
            f"{_FAILED}. --gpus-per-task or --tres-per-task used without either --gpus or -n/--ntasks is not allowed."
        )


def _check_options_per_gpu(request: ResourceRequest) -> None:
    if gpu_count(request.gres):
        return
    if request.ntasks_per_gpu:  # the GPUs then follow from the tasks
        _check_tasks_fill_gpus(request)
        if not (request.ntasks or request.min_nodes or request.gpu_memory):
            raise InvalidRequest("--ntasks-per-gpu needs either a GRES GPU specification or a node/ntask specification")
    elif request.cpus_per_gpu:
        raise InvalidRequest(f"Requested cpus_per_tres=gres/gpu:{request.cpus_per_gpu} but did not request any GPU.")
    elif request.mem_per_gpu:
        raise InvalidRequest(f"Requested mem_per_tres=gres/gpu:{request.mem_per_gpu} but did not request any GPU.")


def _check_tasks_fill_gpus(request: ResourceRequest) -> None:
    if request.ntasks % request.ntasks_per_gpu:
        raise InvalidRequest(f"{_FAILED}, -n/--ntasks has to be a multiple of --ntasks-per-gpu.")


def check_task_count(request: ResourceRequest) -> None:
    """The job must have the tasks that its nodes and GPUs call for. Slurm says that such nodes are not available."""
    resolved = ResolvedRequest(request, AllocationRules())
    for gres in resolved.gres:
        if gres.per_task and gres.per_node:
            _check_tasks_fill_nodes(request, resolved, gres)
    _check_tasks_per_gpu(request)
    cpus = cpus_for_whole_gpus(request, request.gres_per_job)
    if 0 < cpus < request.ntasks and not (request.min_nodes or request.gres_per_node):
        raise InvalidRequest(f"--ntasks={request.ntasks} is more than the {cpus} CPUs that --cpus-per-gpu gives")


def cpus_for_whole_gpus(request: ResourceRequest, items: tuple[Gres, ...]) -> int:
    """The CPUs that --cpus-per-gpu gives these GPUs, if that is all that limits the tasks; or else 0."""
    gpus = gpu_count(items)
    counts_tasks = request.ntasks_per_node or request.ntasks_per_gpu or request.gres_per_task or request.layout
    if gpus % 1 or counts_tasks or request.overcommit or request.placement:
        return 0
    return int(gpus) * request.cpus_per_gpu


def check_step_gres_counts(request: ResourceRequest) -> None:
    """A step keeps fewer rules than a job, since some of its options are only inherited."""
    if any(0 < gres.per_job < request.min_nodes * gres.unit for gres in merge_gres(request)):
        raise InvalidRequest("every node needs a part of --gpus, which is less than -N")
    _check_tasks_per_gpu(request)
    if request.ntasks_per_gpu and not request.gres:
        _check_tasks_fill_gpus(request)


def _check_tasks_per_gpu(request: ResourceRequest) -> None:
    gpus = gpu_count(request.gres_per_job)
    if 0 < gpus * request.ntasks_per_gpu < request.ntasks:
        raise InvalidRequest(
            f"--ntasks={request.ntasks} is more than --gpus={format_amount(gpus)}"
            f" with --ntasks-per-gpu={request.ntasks_per_gpu}"
        )


def _check_tasks_fill_nodes(request: ResourceRequest, resolved: ResolvedRequest, gres: GresRequest) -> None:
    """Each node must have as many tasks as its GRES is for, except that the last of several may have fewer."""
    per_node = resolved.tasks_per_node
    tasks = resolved.tasks or resolved.min_nodes * (request.ntasks_per_node or 1)
    nodes = max(resolved.min_nodes, divide_rounding_up(tasks, per_node))
    may_be_missing = per_node - 1 if nodes > 1 else 0
    if tasks < nodes * per_node - may_be_missing:
        raise InvalidRequest(
            f"its nodes have {gres.name} for {per_node} tasks each, which calls for --ntasks={nodes * per_node}"
            f" and not {tasks}"
        )
