"""Each reason that the core gives for a wait, and the lines that explain it. A new reason needs a row in the table."""

from collections.abc import Callable, Iterator
from itertools import islice

from batchyard.conf.values.dependency import Dependency
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.allocator.failure import counted
from batchyard.sched.explain import launches, limited, room
from batchyard.sched.explain.case import Case
from batchyard.sched.explain.words import BECAUSE, NEVER, START, few, hosts
from batchyard.sched.lifecycle import arrays, dependency_rules, eligibility
from batchyard.sched.lifecycle.job_transitions import REQUEUES_WITHOUT_BACKOFF
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.policy import licenses, partitions, reservation_access, topology
from batchyard.sched.state.dependencies import DependencyStatus
from batchyard.sched.state.slicing import Work

Part = Line | Callable[[Case], Iterator[Line]]

_WANTS = {
    "after": "start",
    "afterany": "end",
    "afterok": "succeed",
    "afternotok": "fail",
    "aftercorr": "succeed",
}
_UNPOWERED = {PowerState.OFF: "powered down", PowerState.STOPPING: "powering down", PowerState.STARTING: "powering up"}
_SEARCHED = 256  # nodes that are out of service


def _because(text: str) -> Line:
    return Line(BECAUSE, text)


def _failure(case: Case) -> Iterator[Line]:
    yield _because(f"it was held when it could not be launched. {case.job.failure}".strip())


def _admin_hold(case: Case) -> Iterator[Line]:
    if case.job.run > case.cluster.settings.max_batch_requeue:
        yield _because(f"it has been requeued {case.job.run} times, and only an administrator can release it")
    else:
        yield _because("an administrator holds it, and only one can release it")


def _dependencies(case: Case) -> Iterator[Line]:
    if case.job.unmet_dependencies.any and len(case.job.unmet_dependencies.items) > 1:
        yield _because("it needs any one of these:")
    yield from few(_dependency(case, item) for item in case.job.unmet_dependencies.items)


def _dependency(case: Case, item: Dependency) -> Line:
    cluster, job = case.cluster, case.job
    if item.kind == "singleton":
        others = (cluster.jobs[other] for other in cluster.jobs_by_name.get((job.owner.uid, job.spec.name), ()))
        first = next((other for other in others if other.id != job.id), job)
        return _because(f"it runs only when no other job of its name does, and {case.name(first)} comes first")
    task = job.task_id if item.kind == "aftercorr" else item.task
    if item.kind == "aftercorr" and job.pending_tasks:  # all the tasks of one record have the same verdict
        task = job.pending_tasks[0][0]
    task = dependency_rules.named_task(cluster, Dependency(item.kind, item.job, task))
    whole = task is None and item.job in cluster.arrays
    name = f"every task of array {item.job}" if whole else f"job {item.job}" + f"_{task}" * (task is not None)
    if whole and item.kind == "afternotok":
        name = f"a task of array {item.job}"
    text = f"it needs {name} to {_WANTS[item.kind]}" + f", and {format_elapsed(item.delay)} more" * bool(item.delay)
    other = cluster.jobs.get(item.job) if task is None else arrays.record_of_task(cluster, item.job, task)
    if not other:
        if cluster.dependencies.item_status(job, item) is not DependencyStatus.FAILED:
            return _because(text)
        return _because(f"{text}, but that {'succeeded' if item.kind == 'afternotok' else 'did not'}")
    if not case.sees(other):
        return _because(text)
    if whole:
        array = cluster.arrays[item.job]
        return _because(text + ("; some have failed" if other.array_failed else f"; {len(array.running)} are running"))
    if other.finished:
        return _because(f"{text}; that ended as {other.state}")
    if other.time_limit_end:
        return Line(BECAUSE, f"{text}; that is running, at the latest until", other.time_limit_end)
    return _because(f"{text}; that is {other.shown_state.lower()}")


def _begin(case: Case) -> Iterator[Line]:
    job = case.job
    if job.not_before == job.spec.begin:
        yield Line(BECAUSE, "it is not to begin before", job.not_before)
    elif job.quick_failures <= REQUEUES_WITHOUT_BACKOFF:
        yield Line(BECAUSE, "its node was powered down by force, so it rests until", job.not_before)
    else:
        yield Line(
            BECAUSE, f"its last {job.quick_failures} runs were all very short, so it rests until", job.not_before
        )


def _deferral(case: Case) -> Iterator[Line]:
    case.earliest = eligibility.deferred_until(case.cluster, case.job)
    yield Line(BECAUSE, "batch_sched_delay keeps a new batch job out of the queue until", case.earliest)


def _throttle(case: Case) -> Iterator[Line]:
    cluster, most = case.cluster, case.job.spec.array_throttle
    yield _because(f"its array runs at most {counted(most, 'task')} at a time")
    tasks = sorted(cluster.arrays[case.job.array_id].running, key=lambda task: (cluster.timeline.end_of[task], task))
    yield from few(case.holder(cluster.jobs[task], "a place") for task in tasks)
    if 0 < most <= len(tasks):
        case.earliest = cluster.timeline.end_of[tasks[-most]]


def _partition_rule(case: Case) -> Iterator[Line]:
    cluster, spec = case.cluster, case.job.spec
    if not (partition := cluster.node_table.partitions.get(case.partition_name)):
        yield _because(f"{case.where} no longer exists")
        return
    breach = partitions.access_violation(cluster, partition, spec, case.job.owner) or partitions.limit_violation(
        cluster, partition, spec
    )
    breach = breach or partitions.fit_violation(
        cluster, partition, spec.request, partitions.waived_limits(cluster, spec)
    )
    yield _because(breach.detail if breach and not case.hides("partitions") else f"{case.where} does not allow it")


def _partition_state(case: Case) -> Iterator[Line]:
    yield _because(f"{case.where} is {case.partition.state}, and starts no jobs")
    yield Line(START, "when an administrator brings it up")


def _account(case: Case) -> Iterator[Line]:
    job = case.job
    yield _because(f"{job.owner.name} has no association with the account '{job.spec.account}' in {case.where}")


def _qos(case: Case) -> Iterator[Line]:
    qos = case.job.spec.qos
    known = qos in case.cluster.assoc_mgr.qos
    yield _because(f"{case.job.owner.name} may no longer use the QOS {qos}" if known else f"the QOS {qos} is gone")


def _partition_qos(case: Case) -> Iterator[Line]:
    yield _because(f"{case.where} does not take jobs of the QOS {case.job.spec.qos}")


def _lost_licence(case: Case) -> Iterator[Line]:
    yield _because(licenses.reject_reason(case.cluster, case.job.spec.request))


def _labels(case: Case) -> Iterator[Line]:
    wanted = " or ".join(f"'{each}'" for each in case.job.spec.request.select)
    yield _because(f"no nodes of {case.where} that match {wanted} could run it")


def _own_reservation(case: Case) -> Iterator[Line]:
    cluster = case.cluster
    if not case.job.spec.reservation:
        yield _because(f"{case.where} takes only jobs that name a reservation")
        yield NEVER
        return
    for each in reservation_access.requested_reservations(cluster, case.job, case.partition_name):
        start, end = each.start_time(cluster.now), each.end_time(cluster.now)
        if not reservation_access.may_see(cluster, each.record, case.caller):
            yield _because("its reservation is not open")
        else:
            yield Line(
                BECAUSE,
                f"its reservation {each.name} " + ("begins at" if end > cluster.now else "last began at"),
                start,
            )
    yield from room.start(case)


def _shut_out(case: Case) -> Iterator[Line]:
    yield _because(f"the reservation {case.job.spec.reservation} does not admit it")


def _others_reservations(case: Case) -> Iterator[Line]:
    cluster, outlook = case.cluster, case.outlook
    near = (each for each in cluster.reservations.by_name.values() if each.nodes & case.sched_class.nodes)
    for each in near:
        if each.name != case.sched_class.reservation and each.intersects(outlook.start, outlook.end):
            start, end = each.start_time(cluster.now), each.end_time(cluster.now)
            if not reservation_access.may_see(cluster, each.record, case.caller):
                yield _because("nodes that it needs are reserved")
            elif each.is_active(cluster.now):
                yield Line(BECAUSE, f"the reservation {each.name} has {hosts(each.record.nodes)} until", end)
            else:
                text = f"it would not end before the reservation {each.name} takes {hosts(each.record.nodes)} at"
                yield Line(BECAUSE, text, start)


def _out_of_service(case: Case) -> Iterator[Line]:
    node_table, sched_class = case.cluster.node_table, case.sched_class
    if case.hides("nodes"):
        yield _because("nodes that it needs are out of service")
        return
    causes: dict[str, list[str]] = {}
    for node in islice(
        node_table.in_order(sched_class.required & ~node_table.usable or sched_class.nodes & ~node_table.usable),
        _SEARCHED,
    ):
        status = node.status
        state = "down" if status.down else "not responding" if node.in_service else "drained"
        state = _UNPOWERED.get(node.power, state) if node.in_service else "not yet set up" if node.future else state
        causes.setdefault(state + f" ({status.reason})" * bool(status.reason), []).append(node.name)
    yield from few(
        _because(f"{hosts(names)} {'are' if names[1:] else 'is'} {cause}") for cause, names in causes.items()
    )


def _withdrawn(case: Case) -> Iterator[Line]:
    if case.hides("nodes"):
        yield _because("devices that it needs are out of service")
        return
    yield from room.withdrawn(case)


def _resources(case: Case) -> Iterator[Line]:
    """A job outside the queue shows this reason too, for two causes that have none of their own."""
    cluster, job = case.cluster, case.job
    if case.queued:
        yield from _room(case)
    elif until := topology.with_switches_in_force(cluster, job, job.spec.request)[1]:
        case.earliest, switches = until, job.spec.request.switches
        yield Line(BECAUSE, f"it cannot have --switches={switches}, but holds out for that until", until)
    else:
        yield _because(f"it needs more than the reservation {job.spec.reservation} has")
        yield from (*room.census(case), NEVER)
        return
    yield from room.start(case)


def _room(case: Case) -> Iterator[Line]:
    if case.job.nomination:
        yield from room.victims(case)
    else:
        yield from (*room.shortage(case), *launches.progress(case))


_RELEASE = Line(START, "when it is released")
_AFTER_POWERING_DOWN = Line(START, "when nodes have been powered down")
_RETURN = Line(START, "when these are back in service")

# The limits of associations and QOS are all in limited.py.
REASONS: dict[str, tuple[Part, ...]] = {
    "JobHeldUser": (_because("it is held"), _RELEASE),
    "JobHeldAdmin": (_admin_hold, _RELEASE),
    PendingReason.HELD_AFTER_PROLOG_FAILURE: (_failure, _RELEASE),
    PendingReason.RESERVATION_DELETED: (
        _because("it was held when its reservation ended, and would now run outside it"),
        _RELEASE,
    ),
    "Dependency": (_dependencies, Line(START, "after that")),
    PendingReason.DEPENDENCY_NEVER_SATISFIED: (_dependencies, NEVER),
    "BeginTime": (_begin, room.start),
    "SchedDefer": (_deferral, room.start),
    "JobArrayTaskLimit": (_throttle, room.start),
    "PartitionDown": (_partition_state,),
    "PartitionInactive": (_partition_state,),
    PendingReason.PARTITION_CONFIG: (_partition_rule, NEVER),
    PendingReason.PARTITION_NODE_LIMIT: (_partition_rule, NEVER),
    PendingReason.PARTITION_TIME_LIMIT: (_partition_rule, NEVER),
    "MaxMemPerLimit": (_partition_rule, NEVER),
    "AccountNotAllowed": (_partition_rule, NEVER),
    "InvalidAccount": (_account, NEVER),
    "InvalidQOS": (_qos, NEVER),
    "QOSNotAllowed": (_partition_qos, NEVER),
    PendingReason.QOS_USAGE_THRESHOLD: (limited.threshold,),
    "License request is no longer valid": (_lost_licence, NEVER),
    "BadConstraints": (room.misfit, room.census, NEVER),
    PendingReason.NO_MATCHING_NODES: (_labels, room.census, NEVER),
    PendingReason.RESERVATION: (_own_reservation,),
    "ReservationInvalid": (_shut_out, NEVER),
    "ReqNodeNotAvail, Reserved for maintenance": (_others_reservations, room.census, room.start),
    "ReqNodeNotAvail, May be reserved for other job": (_others_reservations, room.census, room.start),
    "ReqNodeNotAvail, UnavailableNodes:": (_out_of_service, room.census, _RETURN),
    "ReqNodeNotAvail, WithdrawnGres:": (_withdrawn, _out_of_service, room.census, _RETURN),
    PendingReason.NODES_DOWN: (_out_of_service, room.census, launches.progress, _RETURN),
    PendingReason.WAITING_FOR_NODES: (launches.awaited,),
    PendingReason.TIME_LIMIT_OUTLASTS_NODES: (launches.short_lived,),
    PendingReason.MAX_POWERED_UP_NODES: (
        _because("max_powered_nodes lets too few more nodes be powered up"),
        _AFTER_POWERING_DOWN,
    ),
    PendingReason.FEATURES_NOT_ACTIVE: (_because("its nodes are up with other features active"), _AFTER_POWERING_DOWN),
    "Licenses": (room.licence_shortage, room.start),
    "Resources": (_resources,),
    "Priority": (_room, room.start),
    # These are of a job that has its nodes already.
    "Prolog": (_because("it has its nodes, but their prologs have not ended"),),
}


def row_of(reason: str) -> str | None:
    """A key that ends in a colon stands for every reason that begins so."""
    return next((key for key in (reason, reason.partition(":")[0] + ":") if key in REASONS), None)


def lines_for(case: Case) -> Work[list[Line]]:
    key = row_of(case.reason)
    parts = REASONS[key] if key else (limited.limit,) if limited.concerns(case) else (_because(case.reason),)
    if case.queued or room.start in parts or not key:
        yield from case.look_ahead()
    if case.reason in ("Resources", "Priority") and case.queued:
        _ = case.forecast  # in a step of its own
        yield
    return [line for part in parts for line in ([part] if isinstance(part, Line) else part(case))]
