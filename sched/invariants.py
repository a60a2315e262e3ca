"""What must be true of the cluster's state between any two events. The simulation tests check it after each.

Every index and cache is compared with what it is derived from, and no resource may be held twice.
"""

from collections.abc import Iterable
from functools import reduce

from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER, PowerState
from batchyard.sched.model.reasons import NO_REASON
from batchyard.sched.model.resize import placement_before
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import HOOKS, StepPhase, step_number
from batchyard.sched.policy.oversubscribe import jobs_per_cpu
from batchyard.sched.policy.sched_classes import partition_rules
from batchyard.sched.state.allocation import JobAllocation
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.node_table import NodeTable
from batchyard.sched.state.timeline import LICENSES


def check_invariants(cluster: ClusterState) -> None:
    assert not cluster.changed.to_advance
    assert not cluster.changed.dirty
    assert not cluster.effects
    assert cluster.allocations.keys() == {job.id for job in cluster.jobs.values() if job.holds_nodes}
    assert cluster.licenses.holders.keys() == {job for job in cluster.allocations if cluster.jobs[job].licenses}
    assert set(cluster.waiters.job_of_rpc.values()) <= cluster.jobs.keys()
    for job in cluster.jobs.values():
        _check_job(cluster, job)
    for node in cluster.node_table.by_index:
        _check_jobs_on_node(cluster, node)
        _check_node_bitmaps(cluster.node_table, node)
    _check_arrays(cluster)
    _check_queue(cluster)
    _check_timeline(cluster)
    _check_backfill_reservations(cluster)


def _check_job(cluster: ClusterState, job: Job) -> None:
    assert job.id <= cluster.last_job_id
    if job.state is JobState.REQUEUED:
        assert job.completing
    if job.state is JobState.PENDING:
        assert not job.placement
        assert job.reason != NO_REASON
    if allocation := cluster.allocations.get(job.id):
        _check_steps(cluster, job, allocation)
    if job.het_id:
        _check_components(cluster, job)


def _check_components(cluster: ClusterState, job: Job) -> None:
    components = cluster.components_of(job)
    assert job.finished or len(components) == job.het_size
    assert len({each.id in cluster.queue.classes_of for each in components}) == 1
    if job.active:
        assert components[0].active
        assert all(each.run == job.run and each.start_time for each in components)
    if job.state is JobState.PENDING:
        assert components[0].state in (JobState.PENDING, JobState.REQUEUED)
        assert all(each.state in (JobState.PENDING, JobState.REQUEUED, JobState.CANCELLED) for each in components)


def _check_steps(cluster: ClusterState, job: Job, allocation: JobAllocation) -> None:
    held_by_job = {allocated.node: allocated.resources for allocated in placement_before(job, 0)}
    assert len({allocated.node for allocated in job.held_placement}) == len(job.held_placement) > 0
    assert allocation.steps or not job.completing, "a job that is over must be waiting for something"
    assert job.active or not allocation.pending_steps
    for step in allocation.steps.values():
        assert bool(step.unfinished_nodes) != (step.phase is StepPhase.PENDING)
        assert step_number(step.id) < job.next_step_id
        assert step.run == job.run
        assert all(name == CONTROLLER or _holds_node(job, name) for name in step.unfinished_nodes)
        for allocated in step.placement:
            assert allocated.node == CONTROLLER or _is_within(allocated.resources, held_by_job[allocated.node])
        if step.id not in HOOKS:
            assert sum(map(len, step.ranks)) == step.ntasks
            assert sorted(rank for ranks in step.layout.ranks for rank in ranks) == list(range(step.layout.ntasks))
    for resources in allocation.node_resources:
        holders = {
            step.id for step in allocation.steps.values() if step.holds_resources and resources.name in step.nodes
        }
        assert resources.holders.keys() == holders
        _check_holders(resources, resources.total, cluster.rules.count_memory)
        assert _are_disjoint(held.cpus for held in resources.holders.values()), (
            f"a CPU of {resources.name} is held twice"
        )


def _holds_node(job: Job, name: str) -> bool:
    return any(allocated.node == name for allocated in job.held_placement)


def _check_jobs_on_node(cluster: ClusterState, node: Node) -> None:
    jobs = [cluster.jobs[job_id] for job_id in cluster.allocations if _holds_node(cluster.jobs[job_id], node.name)]
    assert node.resources.holders.keys() == node.job_uids.keys() == {job.id for job in jobs}
    if node.power is not PowerState.ON:
        assert all(job.configuring or job.completing or job.leaving_nodes for job in jobs), "a job's node is off"
    steps = (step for allocation in cluster.allocations.values() for step in allocation.steps.values())
    assert node.steps == {step.key for step in steps if node.name in step.unfinished_nodes}

    all_count_memory = True
    oversubscribed_cpus = 0
    exclusive_cpus = []
    for job in jobs:
        partition = cluster.node_table.partitions.get(job.partition)
        rules = partition_rules(cluster, partition) if partition else cluster.rules
        if not rules.count_memory:
            all_count_memory = False
        if jobs_per_cpu(partition, job.spec.request):
            oversubscribed_cpus |= node.resources.holders[job.id].cpus
        else:
            exclusive_cpus.append(node.resources.holders[job.id].cpus)
    _check_holders(node.resources, node.resources.node_class.total, all_count_memory)
    # A resumed job may share its CPUs with one that started while it was suspended.
    if not any(job.suspended_for or job.preempt_time for job in jobs):
        assert _are_disjoint([oversubscribed_cpus, *exclusive_cpus]), f"a CPU of {node.name} is held twice"


def _check_node_bitmaps(node_table: NodeTable, node: Node) -> None:
    free = node.resources.free
    assert bool(node_table.usable & node.bit) == node.usable
    assert bool(node_table.not_powered_on & node.bit) == (node.power is not PowerState.ON)
    assert bool(node_table.with_shared_devices & node.bit) == any(fraction.amount for fraction in free.fractions)
    free_cpus = free.cpus.bit_count()
    assert bool(node_table.with_at_least(free_cpus, free.devices.bit_count()) & node.bit) == node.usable
    assert not node_table.with_at_least(2 * free_cpus + 1, 0) & node.bit


def _check_arrays(cluster: ClusterState) -> None:
    for array_id, array in cluster.arrays.items():
        assert array.records == {job.id for job in cluster.jobs.values() if job.array_id == array_id}
        assert array_id in array.records
        assert array.running == array.records & cluster.allocations.keys()


def _check_queue(cluster: ClusterState) -> None:
    for job_id in cluster.queue.classes_of:
        assert cluster.jobs[job_id].state is JobState.PENDING
        assert not cluster.jobs[job_id].held
    for node_set in cluster.queue.node_sets.values():
        for entry in node_set.heads:
            assert entry.sort_key == entry.job_class.head == min(entry.job_class.members.values())


def _check_timeline(cluster: ClusterState) -> None:
    assert cluster.timeline.end_of.keys() == cluster.allocations.keys()
    assert cluster.timeline.ends == sorted((end, job) for job, end in cluster.timeline.end_of.items())


def _check_backfill_reservations(cluster: ClusterState) -> None:
    """Each reserved job could start at its time, beside the jobs that may run then and those reserved before it."""
    current = [
        reservation
        for reservation in cluster.timeline.reservations.values()
        if reservation.start > cluster.now and reservation.job_class.head == reservation.sort_key
    ]
    for reservation in current:
        sched_class = reservation.job_class.sched_class
        if sched_class.depends_on_cotenants:
            continue
        start = reservation.start
        ahead = [
            other for other in current if other.sort_key < reservation.sort_key and other.start <= start < other.end
        ]
        for name, reserved in reservation.by_node.items():
            resources = cluster.licenses if name == LICENSES else cluster.node_table.nodes[name].resources
            taken = [held for job_id, held in resources.holders.items() if cluster.timeline.end_of[job_id] > start]
            taken += [other.by_node[name] for other in ahead if name in other.by_node]
            free = resources.total.without(taken)
            has_memory = not sched_class.resolved.rules.count_memory or reserved.memory <= free.memory
            assert has_memory and _is_within(reserved, free), f"the planned start of job {reservation.job} is delayed"


def _check_holders(resources: NodeResources, whole: Resources, count_memory: bool) -> None:
    """The jobs of a node, or the steps of a job on it, together hold no more than the `whole`."""
    all_held = resources.holders.values()
    together = reduce(Resources.with_gres_of, all_held, Resources())
    # A device may be divided among several holders, but only as one kind of GRES.
    divided = {(fraction.device, fraction.name) for held in all_held for fraction in held.fractions}
    devices = [held.devices for held in all_held] + [1 << position for position, _ in divided]
    assert _are_disjoint(devices), f"a device of {resources.name} is held twice"
    assert all(_is_within(held, whole) for held in (*all_held, together)), f"more is held than {resources.name} has"
    if count_memory:
        assert sum(held.memory for held in all_held) <= resources.total.memory
    assert resources.free == resources.total.without(all_held)


def _is_within(part: Resources, whole: Resources) -> bool:
    """Memory is not compared."""
    if part.cpus & ~whole.cpus or part.devices & ~whole.devices:
        return False
    if any(count > whole.counters.get(key, 0) for key, count in part.counters.items()):
        return False
    amounts = {(fraction.device, fraction.name): fraction.amount for fraction in whole.fractions}
    for fraction in part.fractions:
        has_whole_device = whole.devices & (1 << fraction.device)
        available = fraction.whole if has_whole_device else amounts.get((fraction.device, fraction.name), 0)
        if not 0 < fraction.amount <= available:
            return False
    return True


def _are_disjoint(bitmaps: Iterable[int]) -> bool:
    seen = 0
    for bitmap in bitmaps:
        if seen & bitmap:
            return False
        seen |= bitmap
    return True
