"""Answers that change nothing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from batchyard.sched.handlers.targets import split_reference
from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.calls import JobFilter, ListJobs, ListLicenses, ListNodes, ReadConfig
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity, Job, JobRef
from batchyard.sched.model.node import NodeInfo, PowerRequest, PowerState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, ConfigReply, JobsReply, LicensesReply, NodesReply, Refused
from batchyard.sched.model.step import HOOKS
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy import licenses, reservation_access
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node
from batchyard.sched.state.reservations import ResolvedReservation
from batchyard.sched.state.slicing import batches

JOBS_PER_PART, NODES_PER_PART = 500, 100
_NOBODY = -1


def visible_uids(cluster: ClusterState, caller: Identity, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """Narrows a filter on users, in which none stands for all, to what the caller may see."""
    if not cluster.auth.hides("jobs", caller):
        return wanted
    return (caller.uid if not wanted or caller.uid in wanted else _NOBODY,)


def list_jobs(cluster: ClusterState, caller: Identity, call: ListJobs) -> Iterator[JobsReply]:
    """In parts, between which the world may move on. A part may be empty."""
    tests, private = _tests(call.filter), cluster.auth.hides("jobs", caller)
    if private:
        tests.append(partial(cluster.auth.can_see, caller))
    for jobs in (
        _named(cluster, call.filter.jobs) if call.filter.jobs else batches(cluster.jobs.values(), JOBS_PER_PART)
    ):
        for test in tests:
            jobs = list(filter(test, jobs))
        running = (cluster.allocations[job.id] for job in jobs if call.steps and job.id in cluster.allocations)
        steps = [step for each in running for step in each.steps.values() if step.id not in HOOKS]
        yield JobsReply(with_reasons(cluster, jobs), steps)


def _named(cluster: ClusterState, refs: tuple[JobRef, ...]) -> Iterator[list[Job]]:
    """Each job once."""
    seen: set[int] = set()
    for ref in refs:
        for piece in split_reference(cluster, ref):
            found = arrays.find(cluster, piece)
            for start in range(0, len(found) or 1, JOBS_PER_PART):
                jobs = [job for job in found[start : start + JOBS_PER_PART] if job.id not in seen]
                seen.update(job.id for job in jobs)
                yield jobs


def with_reasons(cluster: ClusterState, jobs: list[Job]) -> list[Job]:
    """The pending ones are copied, since a query changes no record."""
    shown = [
        replace(job) if job.id in cluster.queue.classes_of or job.unmet_dependencies.items else job for job in jobs
    ]
    give_reasons(cluster, shown)
    return shown


def give_reasons(cluster: ClusterState, copies: list[Job]) -> None:
    """A pass looks only at the first job of each job_class, so the reasons of the others are worked out when asked for."""
    free = cluster.licenses.free
    for job in copies:
        if job.unmet_dependencies.items:
            job.unmet_dependencies = cluster.dependencies.outstanding(job)
        if job.id in cluster.queue.classes_of:
            job.reason, request = cluster.queue.reason(job.id), job.spec.request
            if job.reason == "Priority" and free and licenses.select_licenses(request, free) is None:
                job.reason = "Licenses"
            if cluster.reservations.by_name and job.reason in ("Priority", "Resources"):
                job.reason = reservation_access.queued_reason(cluster, job) or job.reason


def _states(job: Job) -> tuple[str, ...]:
    return (job.shown_state, "RESV_DEL_HOLD") if job.reason == PendingReason.RESERVATION_DELETED else (job.shown_state,)


# For each field of a JobFilter, the job's values. One of them must be among the field's.
_VALUES: dict[str, Callable[[Job], Iterable[object]]] = {
    "uids": lambda job: (job.owner.uid,),
    "states": _states,
    "names": lambda job: (job.spec.name,),
    "accounts": lambda job: (job.spec.account,),
    "partitions": lambda job: (job.partition,) if job.partition else job.spec.partitions,
    "nodes": lambda job: job.nodes,
    "reservations": lambda job: (job.reservation or job.spec.reservation).split(","),
    "licenses": lambda job: (item.name for item in requested_licenses(job.spec.request)),
}


def _tests(wanted: JobFilter) -> list[Callable[[Job], bool]]:
    return [_test(set(given), values) for field, values in _VALUES.items() if (given := getattr(wanted, field))]


def _test(accepted: set[object], values: Callable[[Job], Iterable[object]]) -> Callable[[Job], bool]:
    return lambda job: not accepted.isdisjoint(values(job))


def list_nodes(cluster: ClusterState, caller: Identity, call: ListNodes) -> Iterator[NodesReply]:
    """In parts, likewise. The first has the partitions."""
    hidden = cluster.auth.hides("partitions", caller)
    partitions = [] if hidden else list(cluster.node_table.partitions.values())
    if call.partitions_only:
        yield NodesReply([], [replace(partition, nodes=(), shown=()) for partition in partitions])
        return
    if cluster.auth.hides("nodes", caller):
        raise Refused(ACCESS_DENIED, "PrivateData hides the nodes")
    names = iter(call.names or list(cluster.node_table.nodes))
    yield NodesReply([], [] if call.names else partitions)
    while part := list(islice(names, NODES_PER_PART)):
        known, active = (
            cluster.node_table.nodes,
            [each for each in cluster.reservations.by_name.values() if each.is_active(cluster.now)],
        )
        named = [each for each in active if reservation_access.may_see(cluster, each.record, caller)]
        nodes = [_node_info(cluster, known[name], named) for name in part if name in known]
        yield NodesReply([replace(node, partitions=()) for node in nodes] if hidden else nodes, [])


def node_state(cluster: ClusterState, node: Node) -> tuple[str, ...]:
    """Its base state, and then its flags."""
    status, power = node.status, node.power
    bookings = [
        each for each in cluster.reservations.by_name.values() if each.nodes & node.bit and each.is_active(cluster.now)
    ]
    seen, ending = bool(node.facts.start_time), [cluster.jobs[job].completing for job in node.job_uids]
    if node.future:
        base = "FUTURE"
    elif status.down:
        base = "DOWN"
    elif not all(ending):
        base = "MIXED" if node.resources.free.cpus else "ALLOCATED"
    else:
        base = "IDLE" if seen or status.power or power is PowerState.OFF else "UNKNOWN"
    flags = {
        "CLOUD": node.conf.state == "CLOUD",
        "COMPLETING": bool(node.orphan_steps) or any(ending),
        "DRAIN": status.drain or status.wish is PowerRequest.ASAP,
        "DYNAMIC_FUTURE": status.claimed,
        "DYNAMIC_NORM": node.dynamic,
        "FAIL": status.fail,
        "MAINTENANCE": any("MAINT" in each.flags for each in bookings),
        "RESERVED": bool(bookings),
        "POWER_DOWN": status.wish in (PowerRequest.DOWN, PowerRequest.ASAP, PowerRequest.FORCE),
        "POWER_UP": status.wish is PowerRequest.UP,
        "POWERED_DOWN": power is PowerState.OFF,
        "POWERING_UP": power is PowerState.STARTING,
        "POWERING_DOWN": power is PowerState.STOPPING,
        "NOT_RESPONDING": not (node.responding or node.future)
        and (seen or node.missed_heartbeats > 0)
        and power is PowerState.ON,
    }
    return base, *(flag for flag, on in flags.items() if on)


def _node_info(cluster: ClusterState, node: Node, named: list[ResolvedReservation]) -> NodeInfo:
    pool, status, conf, facts = node.resources, node.status, node.conf, node.facts
    used = pool.node_class.total.without([pool.node_class.total.without(pool.holders.values())])
    if status.hostname or status.address:
        conf = replace(conf, hostname=status.hostname or conf.hostname, address=status.address or conf.address)
    if status.devices or status.definition:  # a recipe's commands may hold secrets
        status = replace(status, devices=(), definition=None, recipe=None)
    return NodeInfo(
        conf,
        status,
        replace(facts, definition=None) if facts.definition else facts,
        node_state(cluster, node),
        used.cpus.bit_count(),
        used.memory,
        pool.node_class.gres_allocations(used),
        tuple(name for name, members in cluster.node_table.partition_nodes.items() if members & node.bit),
        node.last_busy or facts.start_time,
        next((each.name for each in reversed(named) if each.nodes & node.bit), ""),
    )


def list_licenses(cluster: ClusterState, _: RpcReceived, __: ListLicenses) -> LicensesReply:
    free = cluster.licenses.free
    return LicensesReply([(name, total, total - free[name]) for name, total in cluster.licenses.total.counters.items()])


def read_config(cluster: ClusterState, _: RpcReceived, __: ReadConfig) -> ConfigReply:
    config = cluster.config
    return ConfigReply(
        config.path, config.settings, config.shown, config.cgroup_shown, cluster.last_job_id + 1, cluster.boot_time
    )
