"""The "nodes" line of an explanation: a partition's nodes, counted by what rules them out for a job.

Method: the conditions are bitmaps, applied in order, from those in the job's request to those of the moment. A node
counts under the first condition that rules it out, so the counts add up to the size of the partition.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.sched.allocator import failure
from batchyard.sched.allocator.failure import Shortage
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.explain.context import ExplanationContext
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, union
from batchyard.sched.model.explanations import Line

_RESOURCE_NAMES = {failure.MEMORY: "memory", failure.TASKS: "room for tasks"}


class NodeFilterResult(NamedTuple):
    counts: Counter[str]  # of the nodes that are ruled out, by condition, in the order in which they are shown
    suitable: NodeBitmap  # the other nodes


class _NodeCondition(NamedTuple):
    text: str
    nodes: NodeBitmap  # that it rules out


def node_summary(context: ExplanationContext) -> Iterator[Line]:
    counts, suitable = filter_nodes(context)
    counts["suitable"] = suitable.bit_count()
    yield from node_counts_line(context, counts)


def node_counts_line(context: ExplanationContext, counts: Counter[str]) -> Iterator[Line]:
    if context.hides("nodes"):
        return
    text = f"{counts.total()} in {context.partition_label}"
    if parts := [f"{count} {condition}" for condition, count in counts.items() if count]:
        text += f": {', '.join(parts)}"
    yield Line("nodes", text)


def scarce_resource_name(shortage: Shortage) -> str:
    return _RESOURCE_NAMES.get(shortage.what, shortage.what)


def filter_nodes(context: ExplanationContext) -> NodeFilterResult:
    """Rules the partition's nodes out by everything but what other jobs hold."""
    counts = Counter[str]()
    remaining = context.cluster.node_table.partition_nodes[context.partition_name]
    for condition in _conditions(context):
        counts[condition.text] += (remaining & condition.nodes).bit_count()
        remaining &= ~condition.nodes
    return NodeFilterResult(counts, remaining)


def _conditions(context: ExplanationContext) -> Iterator[_NodeCondition]:
    node_table = context.cluster.node_table
    sched_class = context.sched_class
    resolved = sched_class.resolved

    yield _NodeCondition("excluded", node_table.bitmap_of(resolved.excluded))
    yield _NodeCondition("not in its list", ~_listed_nodes(context))
    if resolved.request.select:
        yield _NodeCondition("without its labels", ~union(map(node_table.matching_selector, resolved.request.select)))
    if not resolved.tasks_by_node:  # or else each node is asked for something else
        for node_class, nodes in node_table.node_classes.items():
            shortage = NodeFit(resolved, NodeResources("", 0, node_class)).shortage  # of such a node when idle
            if shortage and shortage.what == failure.FEATURES:
                yield _NodeCondition("without its features", nodes)
            elif shortage:
                yield _NodeCondition(f"without enough {scarce_resource_name(shortage)}", nodes)
    yield _NodeCondition(
        "outside its reservation" if sched_class.advance_reservation else "unsuitable", ~sched_class.nodes
    )
    yield _NodeCondition("down or drained", ~node_table.in_service)
    yield _NodeCondition("not responding", ~node_table.usable)
    yield _NodeCondition("reserved", ~context.window.access.nodes)


def _listed_nodes(context: ExplanationContext) -> NodeBitmap:
    """The nodes that the job's --nodelist leaves to it."""
    resolved = context.sched_class.resolved
    if allowed := context.cluster.node_table.bitmap_of(resolved.allowed):
        return allowed
    takes_no_others = len(resolved.required) == resolved.max_nodes
    return context.sched_class.required if takes_no_others else ALL_BITS
