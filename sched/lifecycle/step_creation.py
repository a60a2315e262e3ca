"""Gives steps their part of a job. One that must wait is tried again whenever another step of the job ends."""

from msgspec.structs import replace

from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.allocator.distribution import assign_ranks
from batchyard.sched.allocator.failure import CPUS, MEMORY, NODES, TASKS, FitFailure, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.lifecycle import step_transitions
from batchyard.sched.lifecycle.arrays import find_one
from batchyard.sched.lifecycle.step_demand import step_demand
from batchyard.sched.model.calls import CreateStep
from batchyard.sched.model.events import RpcReceived, SavePayloads
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_GRES,
    JOB_PENDING,
    NOT_AVAILABLE,
    TOO_MANY_CPUS,
    Refusal,
    Refused,
    StepUpdate,
    StepWaiting,
)
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Placement, ResourceRequest
from batchyard.sched.model.step import INTERACTIVE, Step, StepSpec, step_label
from batchyard.sched.policy.defaults import memory_limits, with_more_cpus
from batchyard.sched.policy.request_checks import check_request
from batchyard.sched.state.allocation import Allocation
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_MESSAGES = {
    CPUS: TOO_MANY_CPUS,
    TASKS: TOO_MANY_CPUS,
    MEMORY: "Memory required by task is not available",
    NODES: NOT_AVAILABLE,
}


def create_step(cluster: ClusterState, event: RpcReceived, call: CreateStep) -> None:
    job = find_one(cluster, JobRef(call.job))
    cluster.auth.require_owner(event.caller, job)
    if event.caller.uid != job.owner.uid:
        raise Refused(ACCESS_DENIED, f"only {job.owner.name} may start a step in job {job.id}")
    allocation = cluster.allocations.get(job.id)
    if allocation and (step := allocation.by_token.get(call.token)):
        _follow(cluster, event.rpc_id, step)
        return
    if not allocation or not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)
    check_request(cluster, call.spec)
    if not _try(cluster, job, event.rpc_id, call, event.payload):
        if not call.spec.interactive:
            _check_possible(cluster, job, call.spec)
        allocation.waiting[event.rpc_id] = call, event.payload
        cluster.waiters.job_of_rpc[event.rpc_id] = job.id
        cluster.waiters.reply(event.rpc_id, StepWaiting(blocking_steps(cluster, job)), last=False)
    cluster.effects.append(SavePayloads(job.id, event.payload))


def retry_waiting(cluster: ClusterState, job: Job) -> None:
    """In slices. If a round is under way, another follows it, because `retry` stays set."""
    allocation, name = cluster.allocations[job.id], ("steps", job.id)
    if not allocation.waiting:
        allocation.retry = False
    elif not cluster.backlog.has_work_for(name):
        cluster.backlog.start(name, "waiting steps", _rounds(cluster, job.id), cluster.time_slice)


def _rounds(cluster: ClusterState, job_id: int) -> Work[None]:
    while (allocation := cluster.allocations.get(job_id)) and allocation.retry:
        allocation.retry = False
        yield from _round(cluster, cluster.jobs[job_id], allocation)


def _round(cluster: ClusterState, job: Job, allocation: Allocation) -> Work[None]:
    holders = blocking_steps(cluster, job)
    blocked: set[tuple[object, ...]] = set()  # a sweep of a thousand like steps costs one failed fit
    for rpc_id in list(allocation.waiting):
        yield
        if not job.active:
            return
        if rpc_id not in allocation.waiting:  # its srun has gone
            continue
        call, payload = allocation.waiting[rpc_id]
        spec = call.spec
        sched_class = spec.request, spec.exact, spec.overlap, spec.external, spec.inherit_gres, spec.relative, spec.pack
        cluster.waiters.reply(rpc_id, StepWaiting(holders, retried=True), last=False)
        try:
            if (sched_class in blocked and not spec.interactive) or not _try(cluster, job, rpc_id, call, payload):
                blocked.add(sched_class)
                continue
        except Refused as refused:
            cluster.waiters.reply(rpc_id, Refusal(refused.message, refused.detail))
        del allocation.waiting[rpc_id]


def refuse_waiting(cluster: ClusterState, job: Job) -> None:
    waiting = cluster.allocations[job.id].waiting
    while waiting:
        cluster.waiters.reply(waiting.popitem()[0], Refusal(ALREADY_DONE))


def hang_up(cluster: ClusterState, rpc_id: int, job: Job, gone: bool) -> None:
    if allocation := cluster.allocations.get(job.id):
        allocation.waiting.pop(rpc_id, None)
        allocation.samplings.pop(rpc_id, None)
        step = allocation.followers.pop(rpc_id, None)
        if step and gone and step not in allocation.followers.values():
            step_transitions.stop(cluster, job, step, JobState.CANCELLED)


def pools_of(cluster: ClusterState, job: Job) -> list[NodeResources]:
    allocation, nodes = cluster.allocations[job.id], cluster.node_table.nodes
    if not allocation.pools:
        allocation.pools = [
            NodeResources(share.node, index, nodes[share.node].resources.node_class, share.resources)
            for index, share in enumerate(job.placement)
            if share.node in nodes
        ]
        if not any(share.resources.memory for share in job.placement):  # it named none, so the node's is its limit
            for pool in allocation.pools:
                pool.total = pool.free = replace(pool.total, memory=pool.node_class.total.memory)
        firsts: dict[tuple[object, ...], NodeResources] = {}
        for pool in allocation.pools:  # pools that share their total also share a PriceList
            first = firsts.setdefault((pool.node_class, pool.total.cpus, pool.total.devices), pool)
            if first.total == pool.total:
                pool.total = pool.free = first.total
        for step in allocation.steps.values():
            _hold(allocation.pools, step)
    return allocation.pools


def _hold(pools: list[NodeResources], step: Step) -> None:
    if step.holds_resources:
        shares = {share.node: share for share in step.placement}
        for pool in pools:
            if pool.name in shares:
                pool.hold(step.id, shares[pool.name].resources)


def _with_defaults(cluster: ClusterState, job: Job, spec: StepSpec) -> StepSpec:
    if (
        spec.pack is None
        and spec.distribution in ("", "block")
        and "cr_pack_nodes" in cluster.settings.select_parameters
    ):
        spec = replace(spec, pack=True)
    if spec.request.mem_per_cpu and (partition := cluster.node_table.partitions.get(job.partition)):
        spec = replace(spec, request=with_more_cpus(spec.request, memory_limits(cluster, partition).per_cpu))
    return spec


def fit_step(
    cluster: ClusterState, job: Job, spec: StepSpec, idle: bool
) -> tuple[ResolvedRequest, Placement | FitFailure]:
    nodes = cluster.node_table.nodes
    pools = [pool for pool in pools_of(cluster, job) if not nodes[pool.name].status.down]
    if spec.request.select:  # the first selector that any of the job's nodes matches
        selections = map(cluster.node_table.matching_selector, spec.request.select)
        pools = next(filter(None, ([pool for pool in pools if bits & nodes[pool.name].bit] for bits in selections)), [])
    demand = step_demand(job, _with_defaults(cluster, job, spec), pools, cluster.rules)
    offered = sorted(pools[spec.relative :], key=lambda pool: pool.name not in demand.required)
    return demand, fit(demand, (pool.idle_copy() for pool in offered) if idle else offered)


def _try(cluster: ClusterState, job: Job, rpc_id: int, call: CreateStep, payload: tuple[bytes, ...]) -> bool:
    spec, shared = call.spec, call.spec.overlap or call.spec.external
    if job.awaiting_prolog or job.state is JobState.SUSPENDED:
        return False
    if spec.interactive:
        _start_interactive(cluster, job, rpc_id, call, payload)
        return True
    if job.next_step_id >= cluster.settings.max_step_count:
        raise Refused("Step limit reached for this job", f"MaxStepCount={cluster.settings.max_step_count}")
    demand, placement = fit_step(cluster, job, spec, idle=shared)
    if isinstance(placement, FitFailure):
        return False
    spec = replace(spec, request=demand.request)
    step = Step(job.id, job.run, job.next_step_id, spec, placement, cluster.now, call.token, payload)
    step.ranks, step.holds_resources = assign_ranks(spec, placement), not shared
    job.next_step_id += 1
    cluster.mark_dirty(job)
    _hold(pools_of(cluster, job), step)
    step_transitions.launch(cluster, job, step)
    _follow(cluster, rpc_id, step)
    return True


def _start_interactive(
    cluster: ClusterState, job: Job, rpc_id: int, call: CreateStep, payload: tuple[bytes, ...]
) -> None:
    """Like the batch step, it has one task, sees all that the job has on its first node, and holds none of it."""
    if any(step.id == INTERACTIVE for step in cluster.allocations[job.id].by_token.values()):
        raise Refused("Duplicate job step id", f"job {job.id} has had its interactive step")
    spec = replace(call.spec, name=step_label(INTERACTIVE), request=ResourceRequest(), tres_bind="")
    placement = (replace(job.placement[0], tasks=1),)
    step = Step(job.id, job.run, INTERACTIVE, spec, placement, cluster.now, call.token, payload, ranks=((0,),))
    step_transitions.launch(cluster, job, step)
    _follow(cluster, rpc_id, step)


def _follow(cluster: ClusterState, rpc_id: int, step: Step) -> None:
    cluster.waiters.reply(rpc_id, StepUpdate(step), last=not step.unfinished_nodes)
    if step.unfinished_nodes:
        cluster.allocations[step.job].followers[rpc_id] = step
        cluster.waiters.job_of_rpc[rpc_id] = step.job


def _check_possible(cluster: ClusterState, job: Job, spec: StepSpec) -> None:
    if outside := set(spec.request.nodelist + spec.request.layout).difference(job.nodes):
        raise Refused(NOT_AVAILABLE, f"{min(outside)} is not among the nodes of job {job.id}")
    demand, misfit = fit_step(cluster, job, spec, idle=True)
    if isinstance(misfit, FitFailure):
        message = BAD_GRES if misfit.shortage.gres else _MESSAGES.get(misfit.shortage.what, NOT_AVAILABLE)
        raise Refused(message, describe_failure(demand, misfit, f"job {job.id}"))


def blocking_steps(cluster: ClusterState, job: Job) -> tuple[tuple[int, str], ...]:
    def held(step: Step) -> str:
        parts = [f"{sum(share.cpu_count for share in step.placement)} CPUs"]
        if memory := sum(share.resources.memory for share in step.placement) * cluster.rules.count_memory:
            parts.append(f"{memory} MiB")
        for share in step.placement[:4]:
            parts += [
                f"{each.name} {format_ids(each.indexes) or format_amount(each.count)} on {share.node}"
                for each in share.gres
            ]
        return ", ".join(parts)

    steps = [step for step in cluster.allocations[job.id].steps.values() if step.holds_resources]
    return tuple((step.id, held(step)) for step in steps[:8] + steps[8:][-8:])
