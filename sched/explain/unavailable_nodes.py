"""The lines for a job that cannot have its nodes at all: they are reserved, out of service, or yet to be launched."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.times import format_duration
from batchyard.sched.explain.context import ExplanationContext, estimated_start
from batchyard.sched.model.bitmaps import union
from batchyard.sched.model.explanation_text import BECAUSE, NEVER_STARTS, first_few, format_hosts
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.node import PowerState
from batchyard.sched.policy import reservation_access
from batchyard.sched.state.autoscaler import LEASE_MARGIN
from batchyard.sched.state.node import Node

_COMING = "coming"  # the label of the lines about launches
_MAX_EXAMINED_NODES = 256  # of those that are out of service
_POWER_STATE_NAMES = {
    PowerState.OFF: "powered down",
    PowerState.STOPPING: "powering down",
    PowerState.STARTING: "powering up",
}


# Advance reservations


def own_reservation(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    if not context.job.spec.reservation:
        yield Line(BECAUSE, f"{context.partition_label} takes only jobs that name a reservation")
        yield NEVER_STARTS
        return
    for reservation in reservation_access.requested_reservations(cluster, context.job, context.partition_name):
        start = reservation.start_time(cluster.now)
        if not reservation_access.may_see(cluster, reservation.record, context.caller):
            yield Line(BECAUSE, "its reservation is not open")
        elif reservation.end_time(cluster.now) > cluster.now:
            yield Line(BECAUSE, f"its reservation {reservation.name} begins at", start)
        else:
            yield Line(BECAUSE, f"its reservation {reservation.name} last began at", start)
    yield from estimated_start(context)


def reservation_denied(context: ExplanationContext) -> Iterator[Line]:
    yield Line(BECAUSE, f"the reservation {context.job.spec.reservation} does not admit it")


def other_reservations(context: ExplanationContext) -> Iterator[Line]:
    """The reservations that have some of the job's nodes while it would run."""
    cluster = context.cluster
    sched_class = context.sched_class
    window = context.window
    for reservation in cluster.reservations.by_name.values():
        if reservation.name == sched_class.advance_reservation:
            continue
        if not (reservation.nodes & sched_class.nodes and reservation.intersects(window.start, window.end)):
            continue
        if not reservation_access.may_see(cluster, reservation.record, context.caller):
            yield Line(BECAUSE, "nodes that it needs are reserved")
            continue
        nodes = format_hosts(reservation.record.nodes)
        if reservation.is_active(cluster.now):
            text = f"the reservation {reservation.name} has {nodes} until"
            yield Line(BECAUSE, text, reservation.end_time(cluster.now))
        else:
            text = f"it would not end before the reservation {reservation.name} takes {nodes} at"
            yield Line(BECAUSE, text, reservation.start_time(cluster.now))


# Nodes and devices that are out of service


def out_of_service(context: ExplanationContext) -> Iterator[Line]:
    """The job's unusable nodes, grouped by state. If it names some of them, only those matter."""
    if context.hides("nodes"):
        yield Line(BECAUSE, "nodes that it needs are out of service")
        return
    node_table = context.cluster.node_table
    unusable = context.sched_class.required & ~node_table.usable
    if not unusable:
        unusable = context.sched_class.nodes & ~node_table.usable
    names_by_state: dict[str, list[str]] = defaultdict(list)
    for node in islice(node_table.in_order(unusable), _MAX_EXAMINED_NODES):
        state = _unusable_state(node)
        if node.status.reason:
            state += f" ({node.status.reason})"
        names_by_state[state].append(node.name)
    yield from first_few(_state_line(names, state) for state, names in names_by_state.items())


def _unusable_state(node: Node) -> str:
    if node.in_service and node.power in _POWER_STATE_NAMES:
        return _POWER_STATE_NAMES[node.power]
    if not node.in_service and node.future:
        return "not yet set up"
    if node.status.down:
        return "down"
    return "not responding" if node.in_service else "drained"


def _state_line(names: list[str], state: str) -> Line:
    verb = "is" if len(names) == 1 else "are"
    return Line(BECAUSE, f"{format_hosts(names)} {verb} {state}")


def withdrawn_gres(context: ExplanationContext) -> Iterator[Line]:
    if context.hides("nodes"):
        yield Line(BECAUSE, "devices that it needs are out of service")
    else:
        yield from first_few(_withdrawn_devices(context, gres_names=None))


def withdrawn_requested_gres(context: ExplanationContext) -> Iterator[Line]:
    """Only the devices that would serve the GRES that the job asks for."""
    if context.hides("nodes"):
        return
    gres_names = {request.name for request in context.sched_class.resolved.gres}
    if not gres_names.isdisjoint(SHARED_GRES):  # those are parts of GPUs
        gres_names.add(GPU)
    yield from first_few(_withdrawn_devices(context, gres_names))


def _withdrawn_devices(context: ExplanationContext, gres_names: set[str] | None) -> Iterator[Line]:
    """A line for each faulty device on the job's nodes: of these GRES, or with None of any."""
    node_table = context.cluster.node_table
    with_faults = union(
        nodes for node_class, nodes in node_table.node_classes.items() if node_class.healthy != node_class.total
    )
    for node in node_table.in_order(context.sched_class.nodes & with_faults):
        for device in node.conf.hardware.devices:
            if device.fault and (gres_names is None or device.name in gres_names):
                yield Line(BECAUSE, f"{device.name} {device.index} of {node.name} is withdrawn: {device.fault}")


# Nodes that are launched on demand


def autoscaler_progress(context: ExplanationContext) -> Iterator[Line]:
    """What the autoscaler is doing for the job, if it could do anything."""
    cluster = context.cluster
    node_table = cluster.node_table
    nodes = context.sched_class.nodes & node_table.autoscaled
    if not nodes or context.hides("nodes"):
        return

    launched = node_table.in_order(nodes & ~node_table.idle_powered_off)
    starting = [node.name for node in launched if node.power is PowerState.STARTING]
    if starting:
        yield Line(_COMING, f"{format_hosts(starting)}, launched and not yet registered")
    for type_name, members in node_table.of_type.items():
        if members & nodes:
            backoff = cluster.autoscaler.backoff_of(type_name)
            if backoff.until > cluster.now:
                yield Line(_COMING, f"no {type_name}, whose launch failed ({backoff.cause}), before", backoff.until)
    if starting:
        return
    if node_table.launch_headroom <= 0:
        yield Line(_COMING, "no more, by MaxElasticNodes")
    elif not nodes & node_table.idle_powered_off:
        yield Line(_COMING, "no more, by MaxNodes")


def node_lifetimes(context: ExplanationContext) -> Iterator[Line]:
    time_limit = context.job.time_limit
    duration = f"may run for {format_duration(time_limit)}" if time_limit else "has no time limit"
    yield Line(BECAUSE, f"it {duration}, and the nodes that could take it would be gone before its end")
    if not context.hides("nodes"):
        yield from first_few(_max_durations(context))


def _max_durations(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    for node_type in cluster.config.node_types:
        lifetime = node_type.launch_template.lifetime
        if lifetime and cluster.node_table.of_type[node_type.name] & context.sched_class.nodes:
            yield Line(BECAUSE, f"{node_type.name} takes jobs of up to {format_duration(lifetime - LEASE_MARGIN)}")
