"""Sliced work that reads the node table and the queue, and so must start again if either is rebuilt meanwhile."""

from collections.abc import Callable
from typing import TypeVar

from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

T = TypeVar("T")


def restart_on_rebuild(cluster: ClusterState, make_work: Callable[[], Work[T]]) -> Work[T]:
    """Do the work so that all its steps see one NodeTable and one PendingQueue, and so its bitmaps stay valid.

    The work must change nothing. It begins only once the queue is complete.
    """
    while True:
        while not is_settled(cluster):
            settle(cluster)
            yield
        node_table = cluster.node_table
        queue = cluster.queue
        work = make_work()
        while cluster.node_table is node_table and cluster.queue is queue:
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            yield
