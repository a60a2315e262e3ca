"""The lines for a job that competes for what is free: what is scarce, who holds it, and which jobs come first.

Method: each suitable node is tried alone, with what it has free, as if the job were first in the queue. Then the
allocator tries the whole request. If that fails, its failure names the scarce resource, and the jobs that hold some of
that are listed. If it succeeds, the job waits only for the jobs ahead.

Invariant: the jobs of only a bounded number of nodes are looked at, however large the cluster is.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import GPU, SHARED_GRES, format_licenses
from batchyard.conf.values.sizes import format_amount, format_memory
from batchyard.sched.allocator import failure
from batchyard.sched.allocator.failure import FitFailure, Shortage, counted, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.explain.context import ExplanationContext, estimated_start, held_by_line
from batchyard.sched.explain.node_summary import filter_nodes, node_counts_line, node_summary, scarce_resource_name
from batchyard.sched.explain.unavailable_nodes import autoscaler_progress, withdrawn_requested_gres
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.explanation_text import BECAUSE, BEHIND, NEVER_STARTS, first_few, format_hosts
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job, Nomination
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy.topology import with_switches_in_force
from batchyard.sched.state.node import Node
from batchyard.sched.state.slicing import finish
from batchyard.sched.state.timeline import LICENSES

_MAX_EXAMINED_NODES = 64  # of one kind, whose jobs are looked at


class _BusyNode(NamedTuple):
    """A node that has too little free for any part of the job."""

    node: Node
    resources: NodeResources
    shortage: Shortage


class _NodesByFit(NamedTuple):
    fitting: list[NodeResources]  # the nodes that have enough free for some part of the job
    busy: dict[str, list[_BusyNode]]  # the others, by the condition under which the "nodes" line counts them


def resources(context: ExplanationContext) -> Iterator[Line]:
    """A job outside the queue has the reason Resources too, for two causes that have no reason of their own."""
    job = context.job
    if context.is_queued:
        yield from busy_nodes(context)
        yield from estimated_start(context)
    elif until := with_switches_in_force(context.cluster, job, job.spec.request).until:
        context.reason_end_time = until
        switches = job.spec.request.switches
        yield Line(BECAUSE, f"it cannot have --switches={switches}, but holds out for that until", until)
        yield from estimated_start(context)
    else:
        yield Line(BECAUSE, f"it needs more than the reservation {job.spec.reservation} has")
        yield from node_summary(context)
        yield NEVER_STARTS


def busy_nodes(context: ExplanationContext) -> Iterator[Line]:
    if context.job.nomination:
        yield from _leaving_victims(context, context.job.nomination)
        return

    counts, suitable = filter_nodes(context)
    if blocked := suitable & context.window.blocked_nodes():
        counts["blocked by --exclusive=topo"] = blocked.bit_count()
    nodes = _split_by_fit(context, suitable & ~blocked)
    for condition, busy in nodes.busy.items():
        counts[condition] += len(busy)
    if fit_failure := _try_to_fit(context, nodes):
        counts["with room for only a part"] = len(nodes.fitting)
        yield from _fit_failure_lines(context, fit_failure, nodes)
    else:
        counts["with room"] = len(nodes.fitting)
        if context.reason == PendingReason.PRIORITY:
            yield Line(BECAUSE, "there is room for it, but that is kept for jobs that come before it")
        elif context.reason == PendingReason.NO_SUITABLE_BLOCK:
            yield Line(BECAUSE, "enough nodes have room, but they are spread over more blocks than it may span")
        else:
            yield Line(BECAUSE, "the nodes with room do not lie together as it asks, or have only just come free")
    yield from first_few(_other_nominations(context))
    yield from withdrawn_requested_gres(context)
    yield from _jobs_ahead_line(context)
    yield from node_counts_line(context, counts)
    yield from autoscaler_progress(context)


def scarce_licenses(context: ExplanationContext) -> Iterator[Line]:
    pool = context.cluster.licenses
    free = pool.free
    withheld = context.window.access.withheld.get(LICENSES)  # by advance reservations
    scarce_names = set()
    for item in requested_licenses(context.job.spec.request):
        reserved = withheld.counters.get(item.name, 0) if withheld else 0
        available = max(0, free.get(item.name, 0) - reserved)
        if item.count <= available:
            continue
        scarce_names.add(item.name)
        text = (
            f"it needs {format_amount(item.count)} of the licence {item.name}, "
            f"but {format_amount(available)} of {format_amount(pool.total.counters[item.name])} are free"
        )
        if reserved:
            text += f", since {format_amount(reserved)} are reserved"
        yield Line(BECAUSE, text)
    yield from first_few(_license_holders(context, scarce_names))
    yield from _jobs_ahead_line(context)


# What is scarce


def _split_by_fit(context: ExplanationContext, suitable: NodeBitmap) -> _NodesByFit:
    resolved = context.sched_class.resolved
    nodes = _NodesByFit(fitting=[], busy={})
    for node in context.cluster.node_table.in_order(suitable, context.sched_class.required):
        offered = context.window.resources_of(node)
        shortage = NodeFit(resolved, offered).shortage
        if not shortage:
            nodes.fitting.append(offered)
            continue
        is_exclusive_to_user = node.exclusive_user_jobs or resolved.request.exclusive == "USER"
        if is_exclusive_to_user and not offered.free.memory:  # a node that is another user's offers nothing at all
            condition = "kept to one user"
        else:
            condition = f"short of free {scarce_resource_name(shortage)}"
        nodes.busy.setdefault(condition, []).append(_BusyNode(node, offered, shortage))
    return nodes


def _try_to_fit(context: ExplanationContext, nodes: _NodesByFit) -> FitFailure | None:
    """Of the busy nodes, the allocator is shown only those that its failure could name: required, or nearest to fit."""
    resolved = context.sched_class.resolved
    groups = nodes.busy.values()
    required = [each.resources for group in groups for each in group if each.node.name in resolved.required]
    nearest = [max(group, key=lambda each: each.shortage.have).resources for group in groups]
    result = fit(resolved, nodes.fitting + required + nearest)
    return result if isinstance(result, FitFailure) else None


def _fit_failure_lines(context: ExplanationContext, fit_failure: FitFailure, nodes: _NodesByFit) -> Iterator[Line]:
    yield Line(BECAUSE, _describe_fit_failure(context, fit_failure, nodes))

    scarce = fit_failure.shortage
    has_too_few_nodes = scarce.what == failure.NODES
    if has_too_few_nodes and nodes.busy:  # then the cause is what most of the busy nodes lack
        scarce = max(nodes.busy.values(), key=len)[0].shortage
    yield from _implied_request(context, scarce)

    lacking = (each.node for group in nodes.busy.values() for each in group if each.shortage.what == scarce.what)
    examined = list(islice(lacking, _MAX_EXAMINED_NODES))
    if fit_failure.nodes and not has_too_few_nodes:  # the nodes that fit have too little in all
        examined += [context.cluster.node_table.nodes[each.name] for each in nodes.fitting[:_MAX_EXAMINED_NODES]]
    yield from first_few(_holders(context, scarce, examined))


def _describe_fit_failure(context: ExplanationContext, fit_failure: FitFailure, nodes: _NodesByFit) -> str:
    if context.hides("nodes"):
        return "what it needs is not free"
    partition = context.partition_label
    shortage = fit_failure.shortage
    # Where no node fits, the allocator's numbers are of the nearest node and the smallest part, and could mislead.
    no_node_fits = not (fit_failure.nodes or fit_failure.node or shortage.what == failure.NODES)
    if no_node_fits and len(nodes.busy) > 1:
        return f"no node of {partition} has all that it needs free at once"
    if no_node_fits and not shortage.have:
        return f"{partition} has no {scarce_resource_name(shortage)} free that it could use"
    return describe_failure(context.sched_class.resolved, replace(fit_failure, ruled_out={}), partition, busy=True)


def _implied_request(context: ExplanationContext, scarce: Shortage) -> Iterator[Line]:
    """Says so if the job needs more than the numbers in its request show."""
    with_defaults = context.sched_class.resolved.request
    if with_defaults.exclusive == "USER":
        yield Line(BECAUSE, "it shares its nodes with no other user")
    elif context.sched_class.exclusive_topo:
        yield Line(BECAUSE, "it shares its blocks or leaf switches with no other job")
    elif with_defaults.exclusive:
        yield Line(BECAUSE, "it shares its nodes with no other job")
    elif scarce.what == failure.MEMORY and with_defaults.mem_per_node == 0:
        cause = "--mem=0" if context.job.spec.request.mem_per_node == 0 else "it names no memory, and so"
        yield Line(BECAUSE, f"{cause} asks for all that a node has")


# Who holds it


def _holders(context: ExplanationContext, scarce: Shortage, nodes: list[Node]) -> Iterator[Line]:
    """First the jobs on the nodes where the job is expected to start, and within each group those that end first."""
    cluster = context.cluster
    reservation = context.start_estimate.reservation
    expected_nodes = []
    if reservation:
        expected_nodes = list(islice(cluster.node_table.in_order(reservation.nodes), _MAX_EXAMINED_NODES))
    expected_names = {node.name for node in expected_nodes}
    node_names_of: dict[int, set[str]] = defaultdict(set)  # by job id
    for node in expected_nodes + nodes:
        for job_id in node.resources.holders:
            node_names_of[job_id].add(node.name)

    def order(job_id: int) -> tuple[bool, float, int]:
        return expected_names.isdisjoint(node_names_of[job_id]), cluster.timeline.end_of[job_id], job_id

    has_listed_hidden_jobs = False  # one line stands for all the jobs that the caller cannot see
    for job_id in sorted(node_names_of, key=order):
        holder = cluster.jobs[job_id]
        allocations = [each for each in holder.placement if each.node in node_names_of[job_id]]
        held = _describe_held(context, scarce, allocations)
        if not held:
            continue
        if not context.can_see(holder):
            if has_listed_hidden_jobs:
                continue
            has_listed_hidden_jobs = True
        yield held_by_line(context, holder, f"{held} on {format_hosts(each.node for each in allocations)}")


def _describe_held(context: ExplanationContext, scarce: Shortage, allocations: list[NodeAllocation]) -> str | None:
    """How much of the scarce resource the allocations have, or else their CPUs. None if they are not in the way."""
    if scarce.what == failure.MEMORY and (memory := sum(each.resources.memory for each in allocations)):
        return f"{format_memory(memory)} of memory"

    scarce_name, _, _ = scarce.what.partition(":")
    gpus_are_scarce = scarce_name in (GPU, *SHARED_GRES)
    amounts: dict[str, Amount] = defaultdict(int)
    for allocation in allocations:
        for gres in allocation.gres:
            if gres.name == scarce_name or (gres.gpus and gpus_are_scarce):
                amounts[gres.name] += gres.count
    if amounts:
        return ", ".join(f"{format_amount(count)} {name}" for name, count in amounts.items())
    if scarce.gres and not context.sched_class.resolved.request.exclusive:  # any job is in an exclusive one's way
        return None
    return counted(sum(each.cpu_count for each in allocations), "CPU")


def _license_holders(context: ExplanationContext, names: set[str]) -> Iterator[Line]:
    cluster = context.cluster
    for job_id in sorted(cluster.licenses.holders, key=cluster.timeline.end_of.__getitem__):
        holder = cluster.jobs[job_id]
        if held := [item for item in holder.licenses if item.name in names]:
            yield held_by_line(context, holder, format_licenses(held))


def _leaving_victims(context: ExplanationContext, nomination: Nomination) -> Iterator[Line]:
    cluster = context.cluster
    known_nodes = cluster.node_table.nodes
    yield Line(BECAUSE, "its resources are kept for it, and it starts when the jobs that have them have left")
    nodes = [known_nodes[each.node] for each in nomination.placement if each.node in known_nodes]
    job_ids = dict.fromkeys(job_id for node in nodes[:_MAX_EXAMINED_NODES] for job_id in node.resources.holders)
    holders = (cluster.jobs[job_id] for job_id in job_ids)
    victims = (holder for holder in holders if holder.grace_end_time or holder.completing)
    yield from first_few(held_by_line(context, victim, "leaving") for victim in victims)


# Who comes first


def _other_nominations(context: ExplanationContext) -> Iterator[Line]:
    cluster = context.cluster
    for nomination in cluster.timeline.nominations.values():
        nodes = nomination.nodes & context.sched_class.nodes
        if not nodes:
            continue
        if context.hides("nodes"):
            where = "some nodes"
        else:
            where = format_hosts(node.name for node in cluster.node_table.in_order(nodes))
        preemptor = context.describe_job(cluster.jobs[nomination.job])
        yield Line(BECAUSE, f"room on {where} is kept for {preemptor}, which preempts")


def _jobs_ahead_line(context: ExplanationContext) -> Iterator[Line]:
    jobs = context.cluster.jobs
    ahead = finish(context.jobs_ahead())[0]  # of the job's first queue entry
    first = next((jobs[entry.job_id] for entry in ahead.first_entries if entry.job_id in jobs), None)
    if not first:
        return
    text = context.describe_job(first)
    if _is_ahead_by_priority(context, first):
        text += f" (priority {first.priority} against {context.job.priority})"
    if ahead.job_count > 1:
        text += f", and {ahead.job_count - 1} more"
    yield Line(BEHIND, text)


def _is_ahead_by_priority(context: ExplanationContext, other: Job) -> bool:
    """Under priority/basic the numbers only say which job came first, so they are not worth showing."""
    return context.can_see(other) and bool(other.multifactor_priority) and other.priority > context.job.priority
