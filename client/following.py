"""Follows a cluster on a loop, without polling, and through the controller's restarts."""

from collections.abc import Collection
from contextlib import closing

from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.conf.records import PartitionConf
from batchyard.sched.model.feed import MAX_NAMED_JOBS, JobChanges, ReadJobChanges, WatchCluster, WatchUpdate
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.replies import AnyAnswer, Done, JobsReply, NodesReply, Refusal, Refused


class ClusterMirror:
    """A copy of the unfinished jobs, the nodes and the partitions that the caller may see.

        mirror = Mirror(Cluster(), loop, on_change=draw, interval=0.5)
        loop.run(until=...)

    `on_change` is called when the first copy is whole, and then after changes, at most once in `interval` seconds.
    Only what has changed is sent, and once however often it did. A refusal is raised from the loop. While the
    controller is away the copy stays as it was, and `connected` is false.

    A pending job's reason and priority, and a node's load, change without a word. Put the ids of the pending jobs that
    you show into `resend_jobs`, and they are sent with each change.
    """

    def __init__(self, cluster: RpcClient, loop: EventLoop, on_change: Callback, interval: float = 0.5) -> None:
        self.jobs: dict[int, Job] = {}  # by the record's own id
        self.nodes: dict[str, NodeInfo] = {}  # none if PrivateData hides them
        self.partitions: list[PartitionConf] = []
        self.resend_jobs: list[int] = []
        self._cluster, self._loop, self._on_change, self._interval = cluster, loop, on_change, interval
        self._news, self._parts, self._closed = WatchUpdate(b"", True), list[JobsReply | NodesReply](), False
        self._ask()

    @property
    def connected(self) -> bool:
        return self._call.done or self._call.connected

    def close(self) -> None:
        self._closed = True
        self._call.close()

    def _ask(self) -> None:
        if not self._closed:
            call = WatchCluster(self._news.resume_token, tuple(self.resend_jobs[:MAX_NAMED_JOBS]))
            self._call = Subscription(self._cluster, self._loop, call, self._receive)

    def _receive(self, answer: AnyAnswer) -> None:
        match answer:
            case Refusal():
                raise Refused(answer.message, answer.detail)
            case WatchUpdate():  # what came before it, if anything, was cut short
                self._news, self._parts = answer, []
            case JobsReply() | NodesReply():
                self._parts.append(answer)
            case Done():
                self._apply()
                self._loop.after(self._interval, self._ask)
                self._on_change()

    def _apply(self) -> None:
        if self._news.is_full:
            self.jobs, self.nodes, self.partitions = {}, {}, []
        parts, self._parts = self._parts, []
        for part in parts:
            if isinstance(part, NodesReply):
                self.nodes.update((node.conf.name, node) for node in part.nodes)
                self.partitions = part.partitions or self.partitions
                continue
            for job in part.jobs:
                self.jobs[job.id] = job
                if job.finished:
                    del self.jobs[job.id]


def newest_change(cluster: RpcClient) -> int:
    return cluster.call(ReadJobChanges(), JobChanges).last


def changes_query(after: int, jobs: Collection[int]) -> ReadJobChanges:
    """If the jobs are too many to name, it asks for those of all jobs."""
    return ReadJobChanges(after, tuple(jobs) if len(jobs) <= MAX_NAMED_JOBS else ())


def next_changes(cluster: RpcClient, after: int, timeout: float | None) -> JobChanges | None:
    """Waits for the next page, but for no more than so many seconds."""
    loop, answers = EventLoop(), list[AnyAnswer | None]()
    if timeout is not None:
        loop.after(timeout, lambda: answers.append(None))
    with closing(Subscription(cluster, loop, ReadJobChanges(after), answers.append)):
        loop.run(until=lambda: answers)
    if isinstance(answer := answers[0], Refusal):
        raise Refused(answer.message, answer.detail)
    return answer if isinstance(answer, JobChanges) else None
