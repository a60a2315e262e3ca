"""The table from each PendingReason to the lines that explain it. A new reason needs a row here."""

from collections.abc import Callable, Iterator

from batchyard.sched.explain import ineligible, limits, shortage, unavailable_nodes
from batchyard.sched.explain.context import ExplanationContext, estimated_start
from batchyard.sched.explain.node_summary import node_summary
from batchyard.sched.model.explanation_text import BECAUSE, NEVER_STARTS, START
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.state.slicing import Work

LineSource = Line | Callable[[ExplanationContext], Iterator[Line]]  # a fixed line, or a function that makes lines

_WHEN_RELEASED = Line(START, "when it is released")
_WHEN_POWERED_DOWN = Line(START, "when nodes have been powered down")
_WHEN_IN_SERVICE = Line(START, "when these are back in service")
_WAITS_FOR_ROOM = (PendingReason.RESOURCES, PendingReason.NO_SUITABLE_BLOCK, PendingReason.PRIORITY)

# The limits of associations and QOSs have no rows, since their reasons are composed. `limits.violated_limit` has all.
REASONS: dict[PendingReason, tuple[LineSource, ...]] = {
    # The job is not eligible.
    PendingReason.HELD_BY_USER: (Line(BECAUSE, "it is held"), _WHEN_RELEASED),
    PendingReason.HELD_BY_ADMIN: (ineligible.admin_hold, _WHEN_RELEASED),
    PendingReason.HELD_AFTER_PROLOG_FAILURE: (ineligible.launch_failure, _WHEN_RELEASED),
    PendingReason.HELD_AFTER_REQUEUE: (Line(BECAUSE, "it was held when it was requeued"), _WHEN_RELEASED),
    PendingReason.RESERVATION_DELETED: (
        Line(BECAUSE, "it was held when its reservation ended, and would now run outside it"),
        _WHEN_RELEASED,
    ),
    PendingReason.DEPENDENCY: (ineligible.unmet_dependencies, Line(START, "after that")),
    PendingReason.DEPENDENCY_NEVER_SATISFIED: (ineligible.unmet_dependencies, NEVER_STARTS),
    PendingReason.BEGIN_TIME: (ineligible.begin_time, estimated_start),
    PendingReason.SCHED_DEFER: (ineligible.batch_sched_delay, estimated_start),
    PendingReason.WAITING_FOR_COMPONENT: (ineligible.other_components,),
    # No partition of the job lets it queue.
    PendingReason.PARTITION_DOWN: (ineligible.partition_state,),
    PendingReason.PARTITION_INACTIVE: (ineligible.partition_state,),
    PendingReason.PARTITION_CONFIG: (ineligible.partition_violation, NEVER_STARTS),
    PendingReason.PARTITION_NODE_LIMIT: (ineligible.partition_violation, NEVER_STARTS),
    PendingReason.PARTITION_TIME_LIMIT: (ineligible.partition_violation, NEVER_STARTS),
    PendingReason.MAX_MEM_PER_LIMIT: (ineligible.partition_violation, NEVER_STARTS),
    PendingReason.ACCOUNT_NOT_ALLOWED: (ineligible.partition_violation, NEVER_STARTS),
    PendingReason.INVALID_ACCOUNT: (ineligible.invalid_account, NEVER_STARTS),
    PendingReason.INVALID_QOS: (ineligible.invalid_qos, NEVER_STARTS),
    PendingReason.QOS_NOT_ALLOWED: (ineligible.qos_not_allowed, NEVER_STARTS),
    PendingReason.INVALID_LICENSES: (ineligible.invalid_licenses, NEVER_STARTS),
    PendingReason.BAD_CONSTRAINTS: (ineligible.bad_constraints, node_summary, NEVER_STARTS),
    PendingReason.NO_MATCHING_NODES: (ineligible.no_matching_nodes, node_summary, NEVER_STARTS),
    # A limit or a reservation keeps the job back.
    PendingReason.ARRAY_TASK_LIMIT: (limits.array_throttle, estimated_start),
    PendingReason.QOS_USAGE_THRESHOLD: (limits.usage_threshold,),
    PendingReason.RESERVATION: (unavailable_nodes.own_reservation,),
    PendingReason.RESERVATION_INVALID: (unavailable_nodes.reservation_denied, NEVER_STARTS),
    PendingReason.RESERVED_FOR_MAINTENANCE: (unavailable_nodes.other_reservations, node_summary, estimated_start),
    PendingReason.RESERVED_FOR_OTHERS: (unavailable_nodes.other_reservations, node_summary, estimated_start),
    # The nodes that the job needs are not in service.
    PendingReason.UNAVAILABLE_NODES: (unavailable_nodes.out_of_service, node_summary, _WHEN_IN_SERVICE),
    PendingReason.WITHDRAWN_GRES: (
        unavailable_nodes.withdrawn_gres,
        unavailable_nodes.out_of_service,
        node_summary,
        _WHEN_IN_SERVICE,
    ),
    PendingReason.NODES_DOWN: (
        unavailable_nodes.out_of_service,
        node_summary,
        unavailable_nodes.autoscaler_progress,
        _WHEN_IN_SERVICE,
    ),
    PendingReason.WAITING_FOR_NODES: (
        Line(BECAUSE, "it needs nodes that are not up, and are launched on demand"),
        unavailable_nodes.autoscaler_progress,
        Line(START, "when enough of those have registered"),
    ),
    PendingReason.TIME_LIMIT_OUTLASTS_NODES: (unavailable_nodes.node_lifetimes, NEVER_STARTS),
    PendingReason.MAX_POWERED_UP_NODES: (
        Line(BECAUSE, "max_powered_nodes lets too few more nodes be powered up"),
        _WHEN_POWERED_DOWN,
    ),
    PendingReason.FEATURES_NOT_ACTIVE: (
        Line(BECAUSE, "its nodes are up with other features active"),
        _WHEN_POWERED_DOWN,
    ),
    # The job competes for what is free.
    PendingReason.LICENSES: (shortage.scarce_licenses, estimated_start),
    PendingReason.RESOURCES: (shortage.resources,),
    PendingReason.NO_SUITABLE_BLOCK: (shortage.busy_nodes, estimated_start),
    PendingReason.PRIORITY: (shortage.busy_nodes, estimated_start),
    # The job has its nodes.
    PendingReason.PROLOG: (Line(BECAUSE, "it has its nodes, but their prologs have not ended"),),
}


def lines_for(context: ExplanationContext) -> Work[list[Line]]:
    reason = PendingReason.parse(context.reason)
    if reason:
        sources = REASONS[reason]
    elif limits.is_limit_reason(context):
        sources = (limits.violated_limit,)
    else:
        sources = (Line(BECAUSE, context.reason),)

    # The sources cannot yield to other work. So the costly things that they may read are cached here, in slices.
    if context.is_queued or estimated_start in sources or not reason:
        yield from context.jobs_ahead()
    if reason in _WAITS_FOR_ROOM and context.is_queued:
        _ = context.start_estimate
        yield

    lines = []
    for source in sources:
        if isinstance(source, Line):
            lines.append(source)
        else:
            lines.extend(source(context))
    return lines
