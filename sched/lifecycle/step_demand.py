"""What a step asks of its job, once it has inherited what it does not say."""

from msgspec.structs import replace

from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec


def step_demand(
    job: Job, spec: StepSpec, pools: list[NodeResources], cluster_rules: AllocationRules
) -> ResolvedRequest:
    request, whole_gres = spec.request, frozenset[str]()
    if spec.external:
        request = ResourceRequest(
            request.min_nodes, request.max_nodes, ntasks=request.ntasks, nodelist=request.nodelist, overcommit=True
        )
        whole_gres = frozenset(held.name for share in job.placement for held in share.gres)
    if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):  # may use the job's, and holds none
        request = replace(request, mem_per_node=None, mem_per_cpu=None, mem_per_gpu=None)
    offered = [pool for pool in pools[spec.relative :] if pool.name not in request.exclude]
    if not request.min_nodes and not request.layout:
        request = _across_the_job(request, len(offered), bool(spec.pack))
    if spec.inherit_gres and not spec.external and not request.gres and not request.ntasks_per_gpu:
        asked, everywhere = job.spec.request, ResolvedRequest(request, cluster_rules).min_nodes == len(pools)
        request = replace(
            request,
            gres_per_job=asked.gres_per_job if everywhere and not asked.gres_per_task else (),
            gres_per_node=asked.gres_per_node,
            gres_per_socket=asked.gres_per_socket,
            gres_per_task=asked.gres_per_task,
            sockets_per_node=asked.sockets_per_node,
        )
        whole_gres = frozenset(item.name for item in asked.gres_per_job) - {item.name for item in request.gres}
    if not request.ntasks and not request.layout:
        request = replace(request, ntasks=_filling_tasks(request, offered))
    rules = replace(
        cluster_rules,
        count_memory=cluster_rules.count_memory and not (spec.overlap or spec.external),
        whole_cpus=not spec.exact or spec.external,
        whole_node=False,
        whole_gres=whole_gres,
        pack=spec.pack or request.placement == "pack",
    )
    # These describe the nodes that a job may get, and say nothing about a step.
    return ResolvedRequest(replace(request, tmp_disk=0, min_cpus=0, exclusive=""), rules)


def _across_the_job(request: ResourceRequest, nodes: int, pack: bool) -> ResourceRequest:
    """Without -N a step spreads over all the job's nodes, or as many as it has tasks and GPUs for."""
    if (pack or request.placement.endswith("pack")) and request.ntasks:
        return request
    count = min(nodes, request.ntasks or nodes, ResolvedRequest(request, AllocationRules()).max_nodes)
    return replace(request, min_nodes=max(1, count), max_nodes=max(1, count))


def _filling_tasks(request: ResourceRequest, pools: list[NodeResources]) -> int:
    """With -c or --ntasks-per-core but no count of tasks, a step runs as many as its nodes hold."""
    if request.ntasks_per_node or request.ntasks_per_gpu or request.gres_per_task or request.overcommit:
        return 0
    if not (request.cpus_per_task or request.ntasks_per_core):
        return 0
    chosen = sorted(pools, key=lambda pool: pool.name not in request.nodelist)[: request.max_nodes or None]
    tasks = 0
    for pool in chosen:
        cores = pool.total.cpus.bit_count() // pool.node_class.threads
        cpus = cores * min(pool.node_class.threads, request.threads_per_core) or pool.total.cpus.bit_count()
        tasks += min(cpus // (request.cpus_per_task or 1), cores * request.ntasks_per_core or cpus)
    return max(tasks, len(chosen))
