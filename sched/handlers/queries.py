"""The RPCs that list jobs, nodes, licenses and the configuration. None of them changes anything.

A long listing is a generator of parts. Events may come between two parts, so each part is true when it is made.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from batchyard.sched.handlers.targets import split_reference
from batchyard.sched.lifecycle.lookup import find_job, find_jobs
from batchyard.sched.lifecycle.node_transitions import node_state
from batchyard.sched.model.calls import JobFilter, ListJobHistory, ListJobs, ListLicenses, ListNodes, ReadConfig
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity, Job, JobRef, JobState
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, ConfigReply, JobsReply, LicensesReply, NodesReply, Refused
from batchyard.sched.model.step import HOOKS, Step
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy import reservation_access
from batchyard.sched.scheduler.queued_reasons import with_reasons
from batchyard.sched.scheduler.will_run import current_reservation
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.reservations import ResolvedReservation
from batchyard.sched.state.slicing import batches
from batchyard.sched.state.timeline import LICENSES

JOBS_PER_PART = 500
NODES_PER_PART = 100
_NOBODY = -1  # the uid of no job


def list_jobs(cluster: ClusterState, caller: Identity, rpc: ListJobs) -> Iterator[JobsReply]:
    """A part may be empty."""
    predicates = _filter_predicates(rpc.filter)
    if cluster.auth.hides("jobs", caller):
        predicates.append(partial(cluster.auth.can_see, caller))
    parts = _named_jobs(cluster, rpc.filter.jobs) if rpc.filter.jobs else batches(cluster.jobs.values(), JOBS_PER_PART)
    for jobs in parts:
        for predicate in predicates:
            jobs = list(filter(predicate, jobs))
        steps = _running_steps(cluster, jobs) if rpc.steps else []
        yield JobsReply(_with_expected_starts(cluster, with_reasons(cluster, jobs)), steps)


def _with_expected_starts(cluster: ClusterState, jobs: list[Job]) -> list[Job]:
    """A job has a backfill reservation only if a later one might pass it. `squeue --start` plans for the others."""
    timeline = cluster.timeline
    if not (timeline.reservations or timeline.nominations):
        return jobs
    shown = []
    for job in jobs:
        if job.state is JobState.PENDING and (reservation := current_reservation(cluster, job.id)):
            nodes = tuple(name for name in reservation.by_node if name != LICENSES)
            job = replace(job, expected_start=reservation.start, expected_nodes=nodes)
        shown.append(job)
    return shown


def _named_jobs(cluster: ClusterState, refs: tuple[JobRef, ...]) -> Iterator[list[Job]]:
    """The jobs in parts, each job once. A reference that matches nothing gives an empty part, as it too takes time."""
    seen: set[int] = set()
    for ref in refs:
        for piece in split_reference(cluster, ref):
            found = find_jobs(cluster, piece)
            if not found:
                yield []
            for batch in batches(found, JOBS_PER_PART):
                jobs = [job for job in batch if job.id not in seen]
                seen.update(job.id for job in jobs)
                yield jobs


def _running_steps(cluster: ClusterState, jobs: list[Job]) -> list[Step]:
    steps = []
    for job in jobs:
        if allocation := cluster.allocations.get(job.id):
            steps += [step for step in allocation.steps.values() if step.id not in HOOKS]
    return steps


def _states_of(job: Job) -> tuple[str, ...]:
    """The job's state, and any flag that squeue may name as a state."""
    if job.state is JobState.REQUEUED:
        return job.shown_state, job.state
    if job.state_flag and not job.completing:
        return job.shown_state, job.state_flag
    if job.reason == PendingReason.RESERVATION_DELETED:
        return job.shown_state, "RESV_DEL_HOLD"
    return (job.shown_state,)


# For each field of a JobFilter, the job's values. A job passes if one of them is among the field's.
_FILTER_VALUES: dict[str, Callable[[Job], Iterable[object]]] = {
    "uids": lambda job: (job.owner.uid,),
    "states": _states_of,
    "names": lambda job: (job.spec.name,),
    "lower_case_names": lambda job: (job.spec.name.lower(),),
    "accounts": lambda job: (job.spec.account, job.spec.account.lower()),
    "partitions": lambda job: (job.partition,) if job.partition else job.spec.partitions,
    "nodes": lambda job: job.nodes,
    "reservations": lambda job: (job.reservation or job.spec.reservation).split(","),
    "licenses": lambda job: (item.name for item in requested_licenses(job.spec.request)),
}


def _filter_predicates(job_filter: JobFilter) -> list[Callable[[Job], bool]]:
    """One for each field that the filter sets."""
    predicates: list[Callable[[Job], bool]] = []
    for field, values_of in _FILTER_VALUES.items():
        if accepted := getattr(job_filter, field):
            predicates.append(partial(_has_accepted_value, set(accepted), values_of))
    return predicates


def _has_accepted_value(accepted: set[object], values_of: Callable[[Job], Iterable[object]], job: Job) -> bool:
    return not accepted.isdisjoint(values_of(job))


def restrict_history(cluster: ClusterState, caller: Identity, rpc: ListJobHistory) -> ListJobHistory:
    """Narrow a query of the store to the users whose jobs PrivateData lets the caller see."""
    if not cluster.auth.hides("jobs", caller):
        return rpc
    includes_caller = not rpc.uids or caller.uid in rpc.uids
    return replace(rpc, uids=(caller.uid if includes_caller else _NOBODY,))


def find_job_to_read(cluster: ClusterState, caller: Identity, ref: JobRef) -> Job:
    """The job whose script the caller asks for. Only its owner and operators may read that."""
    job = find_job(cluster, ref)
    if not cluster.auth.is_operator(caller):
        cluster.auth.require_owner(caller, job)
    return job


def list_nodes(cluster: ClusterState, caller: Identity, rpc: ListNodes) -> Iterator[NodesReply]:
    """The first part has the partitions, and the others have the nodes."""
    hides_partitions = cluster.auth.hides("partitions", caller)
    partitions = [] if hides_partitions else list(cluster.node_table.partitions.values())
    if rpc.partitions_only:
        yield NodesReply([], [replace(partition, nodes=(), shown=()) for partition in partitions])
        return
    if cluster.auth.hides("nodes", caller):
        raise Refused(ACCESS_DENIED, "PrivateData hides the nodes")
    parts = batches(rpc.names or cluster.node_table.nodes, NODES_PER_PART)
    yield NodesReply([], [] if rpc.names else partitions)
    for names in parts:
        nodes = cluster.node_table.nodes
        reservations = _visible_active_reservations(cluster, caller)
        infos = [_node_info(cluster, nodes[name], reservations) for name in names if name in nodes]
        if hides_partitions:
            infos = [replace(info, partitions=()) for info in infos]
        yield NodesReply(infos, [])


def _visible_active_reservations(cluster: ClusterState, caller: Identity) -> list[ResolvedReservation]:
    return [
        reservation
        for reservation in cluster.reservations.by_name.values()
        if reservation.is_active(cluster.now) and reservation_access.may_see(cluster, reservation.record, caller)
    ]


def _node_info(cluster: ClusterState, node: Node, reservations: list[ResolvedReservation]) -> NodeInfo:
    node_class = node.resources.node_class
    unused = node_class.total.without(node.resources.holders.values())
    used = node_class.total.without([unused])
    conf = node.conf
    status = node.status
    if status.hostname or status.address:
        conf = replace(conf, hostname=status.hostname or conf.hostname, address=status.address or conf.address)
    if status.devices or status.definition:  # a launch template's commands may hold secrets
        status = replace(status, devices=(), definition=None, launch_template=None)
    return NodeInfo(
        conf=conf,
        status=status,
        facts=replace(node.facts, definition=None) if node.facts.definition else node.facts,
        state=node_state(cluster, node),
        used_cpus=used.cpus.bit_count(),
        used_memory=used.memory,
        used_gres=node_class.gres_allocations(used),
        partitions=tuple(name for name, members in cluster.node_table.partition_nodes.items() if members & node.bit),
        last_busy=node.last_busy or node.facts.start_time,
        reservation=next((each.name for each in reversed(reservations) if each.nodes & node.bit), ""),
    )


def list_licenses(cluster: ClusterState, _event: RpcReceived, _rpc: ListLicenses) -> LicensesReply:
    free = cluster.licenses.free
    return LicensesReply([(name, total, total - free[name]) for name, total in cluster.licenses.total.counters.items()])


def read_config(cluster: ClusterState, _event: RpcReceived, _rpc: ReadConfig) -> ConfigReply:
    config = cluster.config
    next_job_id = cluster.last_job_id + 1
    return ConfigReply(config.path, config.settings, config.shown, config.cgroup_shown, next_job_id, cluster.boot_time)
