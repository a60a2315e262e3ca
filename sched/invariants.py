"""What must be true between any two events. The property tests check it after each."""

from collections.abc import Iterable
from functools import reduce

from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER, PowerState
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import HOOKS
from batchyard.sched.policy.oversubscribe import jobs_per_cpu
from batchyard.sched.policy.sched_classes import partition_rules
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.timeline import LICENSES


def check_invariants(cluster: ClusterState) -> None:
    assert not cluster.changed.to_advance and not cluster.changed.dirty and not cluster.effects
    assert cluster.allocations.keys() == {job.id for job in cluster.jobs.values() if job.holds_nodes}
    for job in cluster.jobs.values():
        _check_job(cluster, job)
    for node in cluster.node_table.by_index:
        jobs = [cluster.jobs[job] for job in cluster.allocations if node.name in cluster.jobs[job].nodes]
        assert node.resources.holders.keys() == node.job_uids.keys() == {job.id for job in jobs}
        # A resumed job may share its CPUs with one that started while it was suspended.
        homes = [cluster.node_table.partitions.get(job.partition) for job in jobs]
        counted = all((partition_rules(cluster, home) if home else cluster.rules).count_memory for home in homes)
        _check_pool(node.resources, node.resources.node_class.total, counted, cpus_apart=False)
        alone, shared = [], 0
        for job, home in zip(jobs, homes, strict=True):
            if jobs_per_cpu(home, job.spec.request):
                shared |= node.resources.holders[job.id].cpus
            else:
                alone.append(node.resources.holders[job.id].cpus)
        resumed = any(job.suspended_for or job.preempt_time for job in jobs)
        assert resumed or _apart([shared, *alone]), f"a CPU of {node.name} is held twice"
        steps = (step for each in cluster.allocations.values() for step in each.steps.values())
        assert node.steps == {step.key for step in steps if node.name in step.unfinished_nodes}
        assert bool(cluster.node_table.usable & node.bit) == node.usable
        assert bool(cluster.node_table.not_powered_on & node.bit) == (node.power is not PowerState.ON)
        assert node.power is PowerState.ON or all(job.configuring or job.completing for job in jobs), (
            "a job's node is off"
        )
        assert bool(cluster.node_table.with_shared_devices & node.bit) == any(
            part.amount for part in node.resources.free.fractions
        )
        cpus, devices = node.resources.free.cpus.bit_count(), node.resources.free.devices.bit_count()
        assert bool(cluster.node_table.with_at_least(cpus, devices) & node.bit) == node.usable
        assert not cluster.node_table.with_at_least(2 * cpus + 1, 0) & node.bit
    for array_id, array in cluster.arrays.items():
        assert array.records == {job.id for job in cluster.jobs.values() if job.array_id == array_id}
        assert array_id in array.records and array.running == array.records & cluster.allocations.keys()
    assert all(
        cluster.jobs[job].state is JobState.PENDING and not cluster.jobs[job].held for job in cluster.queue.classes_of
    )
    assert cluster.licenses.holders.keys() == {job for job in cluster.allocations if cluster.jobs[job].licenses}
    assert cluster.timeline.end_of.keys() == cluster.allocations.keys()
    assert cluster.timeline.ends == sorted((end, job) for job, end in cluster.timeline.end_of.items())
    for node_set in cluster.queue.node_sets.values():
        for entry in node_set.heads:
            assert entry.sort_key == entry.job_class.head == min(entry.job_class.members.values())
    _check_plans(cluster)
    assert set(cluster.waiters.job_of_rpc.values()) <= cluster.jobs.keys()


def _check_plans(cluster: ClusterState) -> None:
    """Each planned job could start at its time, beside the jobs that may run then and those planned before it."""
    plans = [
        plan
        for plan in cluster.timeline.reservations.values()
        if plan.start > cluster.now and plan.job_class.head == plan.sort_key
    ]
    for plan in (plan for plan in plans if not plan.job_class.sched_class.depends_on_cotenants):
        for name, share in plan.by_node.items():
            pool = cluster.licenses if name == LICENSES else cluster.node_table.nodes[name].resources
            held = [each for job, each in pool.holders.items() if cluster.timeline.end_of[job] > plan.start]
            earlier = (each for each in plans if each.sort_key < plan.sort_key and each.start <= plan.start < each.end)
            free = pool.total.without(held + [each.by_node[name] for each in earlier if name in each.by_node])
            enough = not plan.job_class.sched_class.resolved.rules.count_memory or share.memory <= free.memory
            assert enough and _within(share, free), f"the planned start of job {plan.job} is delayed"


def _check_job(cluster: ClusterState, job: Job) -> None:
    assert job.id <= cluster.last_job_id
    assert job.state is not JobState.REQUEUED or job.completing
    assert job.state is not JobState.PENDING or (not job.placement and job.reason != "None")
    if not (allocation := cluster.allocations.get(job.id)):
        return
    shares = {share.node: share.resources for share in job.placement}
    assert len(shares) == len(job.placement) > 0
    assert allocation.steps or not job.completing, "a job that is over must be waiting for something"
    assert job.active or not allocation.pending_steps
    for step in allocation.steps.values():
        assert step.unfinished_nodes and step.id < job.next_step_id and step.run == job.run
        assert all(share.node == CONTROLLER or _within(share.resources, shares[share.node]) for share in step.placement)
        if step.id not in HOOKS:
            assert sorted(rank for ranks in step.ranks for rank in ranks) == list(range(step.ntasks))
    for pool in allocation.node_resources:
        holding = (step for step in allocation.steps.values() if step.holds_resources and pool.name in step.nodes)
        assert pool.holders.keys() == {step.id for step in holding}
        _check_pool(pool, pool.total, cluster.rules.count_memory, cpus_apart=True)


def _within(part: Resources, whole: Resources) -> bool:
    counted = all(count <= whole.counters.get(key, 0) for key, count in part.counters.items())
    room = {(each.device, each.name): each.amount for each in whole.fractions}
    shared = all(
        0 < each.amount <= (each.whole if whole.devices >> each.device & 1 else room.get((each.device, each.name), 0))
        for each in part.fractions
    )
    return counted and shared and not part.cpus & ~whole.cpus and not part.devices & ~whole.devices


def _apart(sets: Iterable[int]) -> bool:
    union = 0
    for bits in sets:
        if union & bits:
            return False
        union |= bits
    return True


def _check_pool(pool: NodeResources, whole: Resources, count_memory: bool, cpus_apart: bool) -> None:
    held = pool.holders.values()
    together = reduce(Resources.with_gres_of, held, Resources())
    names = {(part.device, part.name) for resources in held for part in resources.fractions}
    devices = [*(resources.devices for resources in held), *(1 << device for device, _ in names)]
    assert _apart(devices), f"a device of {pool.name} is held twice"
    assert not cpus_apart or _apart(resources.cpus for resources in held), f"a CPU of {pool.name} is held twice"
    assert all(_within(resources, whole) for resources in (*held, together)), f"more is held than {pool.name} has"
    assert not count_memory or sum(resources.memory for resources in held) <= pool.total.memory
    assert pool.free == pool.total.without(held)
