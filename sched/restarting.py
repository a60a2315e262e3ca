"""Sliced work that reads the nodes and the queue, and must start over if those are made afresh."""

from collections.abc import Callable
from typing import TypeVar

from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

T = TypeVar("T")


def on_one_layout(cluster: ClusterState, begin: Callable[[], Work[T]]) -> Work[T]:
    """Every step of the work sees the same Fleet and the same Queue, so its bitmaps, shapes and lanes stay valid.

    The work must change nothing. It begins only once the queue is complete.
    """
    while True:
        while not is_settled(cluster):
            settle(cluster)
            yield
        node_table, queue, work = cluster.node_table, cluster.queue, begin()
        while cluster.node_table is node_table and cluster.queue is queue:
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            yield
