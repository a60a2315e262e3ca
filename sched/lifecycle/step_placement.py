"""Fits what an srun asks for into its job's allocation.

The job's resources on each node are a NodeResources, so the allocator that places jobs on the cluster also places steps
in a job. A step first inherits what it does not say (`_resolve`, and model/step_inheritance.py).

Invariant: steps that hold resources never share any. A step with --overlap or --external-launcher holds none.
"""

from typing import NamedTuple

from msgspec.structs import replace

from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import Placement, ResourceRequest
from batchyard.sched.model.step import Step, StepSpec
from batchyard.sched.model.step_inheritance import inherit_gres
from batchyard.sched.policy.sched_classes import memory_limits, within_max_mem_per_cpu
from batchyard.sched.policy.topology_order import in_step_order
from batchyard.sched.state.cluster import ClusterState


class StepFit(NamedTuple):
    resolved: ResolvedRequest  # the step's request, with all that it inherits
    placement: Placement | FitFailure


def fit_step(cluster: ClusterState, job: Job, spec: StepSpec, idle: bool) -> StepFit:
    """Place the step in what the job's other steps leave free or, with `idle`, as if there were none."""
    usable = _usable_nodes(cluster, job, spec.request)
    resolved = _resolve(cluster, job, _with_defaults(cluster, job, spec), usable)
    offered = in_step_order(cluster, job, usable[spec.relative :])
    required_first = sorted(offered, key=lambda node: node.name not in resolved.required)
    if (spec.request.overcommit or _counts_cpus_by_gpus(spec.request, job)) and not spec.external:
        resolved = _overcommitted_if_necessary(resolved, required_first)
    if idle:
        return StepFit(resolved, _fit_when_idle(resolved, required_first))
    return StepFit(resolved, fit(resolved, required_first))


def _fit_when_idle(resolved: ResolvedRequest, nodes: list[NodeResources]) -> Placement | FitFailure:
    return fit(resolved, (node.idle_copy() for node in nodes))


def _counts_cpus_by_gpus(request: ResourceRequest, job: Job) -> bool:
    """Whether the step's CPUs follow from --cpus-per-gpu and a count of GPUs, however many tasks it has."""
    has_gpu_count = request.gres or job.spec.request.gres_per_job
    return bool(request.cpus_per_gpu and has_gpu_count and not request.gres_per_task)


def _overcommitted_if_necessary(resolved: ResolvedRequest, nodes: list[NodeResources]) -> ResolvedRequest:
    """Each task gets CPUs of its own if the job has that many. Otherwise the tasks may share all that it has.

    They may under --overcommit or, as in Slurm, where --cpus-per-gpu alone comes to all the job's CPUs.
    """
    with_own_cpus = ResolvedRequest(replace(resolved.request, overcommit=False), resolved.rules)
    if not isinstance(_fit_when_idle(with_own_cpus, nodes), FitFailure):
        return with_own_cpus
    if resolved.request.overcommit:
        return ResolvedRequest(resolved.request, replace(resolved.rules, whole_cpus=True))
    for_gpus_only = ResolvedRequest(replace(resolved.request, overcommit=True), resolved.rules)
    placement = _fit_when_idle(for_gpus_only, nodes)
    cpus = 0 if isinstance(placement, FitFailure) else sum(allocated.cpu_count for allocated in placement)
    return for_gpus_only if cpus == sum(node.total.cpus.bit_count() for node in nodes) else with_own_cpus


def _usable_nodes(cluster: ClusterState, job: Job, request: ResourceRequest) -> list[NodeResources]:
    """The job's nodes that are not down. With --select, only those of the first selector that matches any of them."""
    nodes = cluster.node_table.nodes
    usable = [node for node in node_resources_of(cluster, job) if not nodes[node.name].status.down]
    if not request.select:
        return usable
    for selector in request.select:
        matching = cluster.node_table.matching_selector(selector)
        if selected := [node for node in usable if nodes[node.name].bit & matching]:
            return selected
    return []


def node_resources_of(cluster: ClusterState, job: Job) -> list[NodeResources]:
    """What the job has on each of its nodes, and what its steps hold of that."""
    allocation = cluster.allocations[job.id]
    if allocation.node_resources:
        return allocation.node_resources
    nodes = cluster.node_table.nodes
    has_memory = any(allocated.resources.memory for allocated in job.placement)
    first_alike: dict[tuple[object, ...], NodeResources] = {}
    for index, allocated in enumerate(job.placement):
        if allocated.node not in nodes:
            continue
        node_class = nodes[allocated.node].resources.node_class
        total = allocated.resources
        if not has_memory:  # the job named no memory, so the node's is its limit
            total = replace(total, memory=node_class.total.memory)
        # Nodes with equal totals get the same object, so that the allocator works out their footprints only once.
        key = node_class, total.cpus, total.devices
        if key in first_alike and first_alike[key].total == total:
            total = first_alike[key].total
        node_resources = NodeResources(allocated.node, index, node_class, total)
        first_alike.setdefault(key, node_resources)
        allocation.node_resources.append(node_resources)
    for step in allocation.steps.values():
        hold_resources(allocation.node_resources, step)
    return allocation.node_resources


def hold_resources(job_nodes: list[NodeResources], step: Step) -> None:
    if not step.holds_resources:
        return
    resources_by_node = {allocated.node: allocated.resources for allocated in step.placement}
    for node in job_nodes:
        if node.name in resources_by_node:
            node.hold(step.id, resources_by_node[node.name])


def _with_defaults(cluster: ClusterState, job: Job, spec: StepSpec) -> StepSpec:
    """Apply CR_Pack_Nodes and MaxMemPerCPU."""
    may_pack = spec.pack is None and spec.distribution in ("", "block")
    if may_pack and "cr_pack_nodes" in cluster.settings.select_parameters:
        spec = replace(spec, pack=True)
    if spec.request.mem_per_cpu and (partition := cluster.node_table.partitions.get(job.partition)):
        spec = replace(spec, request=within_max_mem_per_cpu(spec.request, memory_limits(cluster, partition).per_cpu))
    return spec


def _resolve(cluster: ClusterState, job: Job, spec: StepSpec, usable: list[NodeResources]) -> ResolvedRequest:
    """Fill in the node count, generic resources and task count that the step leaves to its job."""
    request = spec.request
    whole_gres: frozenset[str] = frozenset()
    if spec.external:  # it sees everything on its nodes, so only the nodes and the task count matter
        request = ResourceRequest(
            request.min_nodes, request.max_nodes, ntasks=request.ntasks, nodelist=request.nodelist, overcommit=True
        )
        whole_gres = frozenset(gres.name for allocated in job.placement for gres in allocated.gres)
    if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):  # it may use the job's, and holds none
        request = replace(request, mem_per_node=None, mem_per_cpu=None, mem_per_gpu=None)

    candidates = [node for node in usable[spec.relative :] if node.name not in request.exclude]
    if not request.min_nodes and not request.layout:
        request = _with_default_node_count(request, len(candidates), bool(spec.pack))
    if spec.inherit_gres and not spec.external and not request.gres and not request.ntasks_per_gpu:
        on_all_nodes = ResolvedRequest(request, cluster.rules).min_nodes == len(usable)
        request, whole_gres = inherit_gres(request, job, on_all_nodes)
    if request.gres_per_socket == job.spec.request.gres_per_socket:  # only the job knows how many sockets it counted
        whole_gres |= {item.name for item in request.gres_per_socket if item.count}
    if not request.ntasks and not request.layout:
        request = replace(request, ntasks=_default_task_count(request, candidates))

    # These three describe the nodes that a job may get, and say nothing about a step.
    request = replace(request, tmp_disk=0, min_cpus=0, exclusive="")
    rules = replace(
        cluster.rules,
        for_step=True,
        count_memory=cluster.rules.count_memory and not (spec.overlap or spec.external),
        whole_cpus=not spec.exact or spec.external,
        whole_node=False,
        whole_gres=whole_gres,
        pack=spec.pack or request.placement == "pack",
    )
    return ResolvedRequest(request, rules)


def _with_default_node_count(request: ResourceRequest, available: int, pack: bool) -> ResourceRequest:
    """Without -N a step spreads over all the job's nodes, or over as many as it has tasks and GPUs for."""
    if request.ntasks and (pack or request.placement.endswith("pack")):
        return request
    max_usable = ResolvedRequest(request, AllocationRules(for_step=True)).max_nodes
    count = max(1, min(available, request.ntasks or available, max_usable))
    return replace(request, min_nodes=count, max_nodes=count)


def _default_task_count(request: ResourceRequest, candidates: list[NodeResources]) -> int:
    """With -c, a step runs as many tasks as its nodes hold. 0 leaves it to the allocator."""
    if request.ntasks_per_node or request.ntasks_per_gpu or request.gres_per_task or request.overcommit:
        return 0
    if not request.cpus_per_task:
        return 0
    listed_first = sorted(candidates, key=lambda node: node.name not in request.nodelist)
    chosen = listed_first[: request.max_nodes or None]
    return max(sum(_tasks_that_fit(request, node) for node in chosen), len(chosen))


def _tasks_that_fit(request: ResourceRequest, node: NodeResources) -> int:
    threads = node.node_class.threads
    cpus = node.total.cpus.bit_count()
    cores = cpus // threads
    if cores and request.threads_per_core:
        cpus = cores * min(threads, request.threads_per_core)
    tasks = cpus // (request.cpus_per_task or 1)
    if cores and request.ntasks_per_core:
        tasks = min(tasks, cores * request.ntasks_per_core)
    return tasks
