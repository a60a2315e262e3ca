"""Follows a cluster on a loop, without polling, and through the controller's restarts."""

from collections.abc import Collection
from contextlib import closing

from batchyard.client.cluster import Cluster, Subscription
from batchyard.client.transport.loop import Callback, Loop
from batchyard.conf.records import PartitionConf
from batchyard.sched.model.feed import MOST_NAMED, Changes, Follow, News, ReadChanges
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import AnyAnswer, Done, Jobs, Nodes, Refusal, Refused


class Mirror:
    """A copy of the unfinished jobs, the nodes and the partitions that the caller may see.

        mirror = Mirror(Cluster(), loop, on_change=draw, interval=0.5)
        loop.run(until=...)

    `on_change` is called when the first copy is whole, and then after changes, at most once in `interval` seconds.
    Only what has changed is sent, and once however often it did. A refusal is raised from the loop. While the
    controller is away the copy stays as it was, and `connected` is false.

    A pending job's reason and priority, and a node's load, change without a word. Put the ids of the pending jobs that
    you show into `again`, and they are sent with each change.
    """

    def __init__(self, cluster: Cluster, loop: Loop, on_change: Callback, interval: float = 0.5) -> None:
        self.jobs: dict[int, Job] = {}  # by the record's own id
        self.nodes: dict[str, NodeInfo] = {}  # none if PrivateData hides them
        self.partitions: list[PartitionConf] = []
        self.again: list[int] = []
        self._cluster, self._loop, self._on_change, self._interval = cluster, loop, on_change, interval
        self._news, self._parts, self._closed = News(b"", True), list[Jobs | Nodes](), False
        self._ask()

    @property
    def connected(self) -> bool:
        return self._call.done or self._call.connected

    def close(self) -> None:
        self._closed = True
        self._call.close()

    def _ask(self) -> None:
        if not self._closed:
            call = Follow(self._news.mark, tuple(self.again[:MOST_NAMED]))
            self._call = Subscription(self._cluster, self._loop, call, self._receive)

    def _receive(self, answer: AnyAnswer) -> None:
        match answer:
            case Refusal():
                raise Refused(answer.message, answer.detail)
            case News():  # what came before it, if anything, was cut short
                self._news, self._parts = answer, []
            case Jobs() | Nodes():
                self._parts.append(answer)
            case Done():
                self._apply()
                self._loop.after(self._interval, self._ask)
                self._on_change()

    def _apply(self) -> None:
        if self._news.whole:
            self.jobs, self.nodes, self.partitions = {}, {}, []
        parts, self._parts = self._parts, []
        for part in parts:
            if isinstance(part, Nodes):
                self.nodes.update((node.conf.name, node) for node in part.nodes)
                self.partitions = part.partitions or self.partitions
                continue
            for job in part.jobs:
                self.jobs[job.id] = job
                if job.finished:
                    del self.jobs[job.id]


def newest_change(cluster: Cluster) -> int:
    return cluster.call(ReadChanges(), Changes).last


def read_changes(after: int, jobs: Collection[int]) -> ReadChanges:
    """If the jobs are too many to name, it asks for those of all jobs."""
    return ReadChanges(after, tuple(jobs) if len(jobs) <= MOST_NAMED else ())


def next_changes(cluster: Cluster, after: int, patience: float | None) -> Changes | None:
    """Waits for the next page, but for no more than so many seconds."""
    loop, answers = Loop(), list[AnyAnswer | None]()
    if patience is not None:
        loop.after(patience, lambda: answers.append(None))
    with closing(Subscription(cluster, loop, ReadChanges(after), answers.append)):
        loop.run(until=lambda: answers)
    if isinstance(answer := answers[0], Refusal):
        raise Refused(answer.message, answer.detail)
    return answer if isinstance(answer, Changes) else None
