"""Has jobs' summaries written and sent, for mail and for `--notify`, on a host that can act as the job's user.

That host is the job's first node, which surely sees its logs. If that node is away it is the controller's own host,
unless the controller runs as SlurmUser, and then any node. Each user has a queue and few requests under way, so a slow
URL or a large array holds up nobody else. Nothing here is stored: what is unsent when the controller stops is lost.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.daemon.common import summarizer
from batchyard.daemon.common.link import JobSummarized, SummarizeJob
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.sched.model.events import SendNotification
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.summary import NotifyTargets, SummaryRequest

_MAX_UNDER_WAY = 2  # for each user
_ANSWER_TIMEOUT = summarizer.TIMEOUT + 10  # seconds
_RESEND_DELAYS = (30, 300, 1800)  # seconds before each further try of a notification that no host has answered


class SummaryResult(NamedTuple):
    summary: str = ""
    problem: str = ""  # why there is no summary, or why it was not sent
    was_answered: bool = True  # by a host


_UNANSWERED = SummaryResult(problem="no node has answered", was_answered=False)


@dataclass(slots=True)
class _Request:
    job: Job
    request: SummaryRequest
    on_done: Callable[[SummaryResult], object]
    host: str = ""  # these two are set once it is under way
    timeout: Timer | None = None


class Summaries:
    def __init__(self, loop: EventLoop, engine: Engine, send_to_host: Callable[[str, SummarizeJob], bool]) -> None:
        self._loop = loop
        self._engine = engine
        self._send_to_host = send_to_host
        self._own_summarizer = summarizer.Summarizer(loop, partial(self.on_answer, CONTROLLER))
        self._numbers = itertools.count(int(engine.clock.now() * 1000))  # unlike those of an earlier controller
        self._queues: dict[int, deque[_Request]] = {}  # by uid
        self._under_way: dict[int, _Request] = {}  # by number
        self._under_way_counts = Counter[int]()  # by uid

    def request(self, job: Job, request: SummaryRequest, on_done: Callable[[SummaryResult], object]) -> None:
        """It begins in the loop's next turn, since the effects of a commit must not wait for the search for a host."""
        uid = job.owner.uid
        self._queues.setdefault(uid, deque()).append(_Request(job, request, on_done))
        self._loop.after(0, partial(self._start_queued, uid))

    def queue_length(self, uid: int) -> int:
        return len(self._queues.get(uid, ()))

    def count_unfinished(self) -> int:
        return len(self._under_way) + sum(map(len, self._queues.values()))

    def on_answer(self, host: str, answer: JobSummarized) -> None:
        request = self._under_way.get(answer.number)
        if request and request.host == host:
            self._finish(answer.number, SummaryResult(answer.summary, answer.problem))

    def _start_queued(self, uid: int) -> None:
        while uid in self._queues and self._under_way_counts[uid] < _MAX_UNDER_WAY:
            request = self._queues[uid].popleft()
            if not self._queues[uid]:
                del self._queues[uid]
            number = next(self._numbers)
            if not self._send(request, SummarizeJob(number, request.job.owner, request.request)):
                request.on_done(_UNANSWERED)
                continue
            request.timeout = self._loop.after(_ANSWER_TIMEOUT, partial(self._finish, number, _UNANSWERED))
            self._under_way[number] = request
            self._under_way_counts[uid] += 1

    def _send(self, request: _Request, command: SummarizeJob) -> bool:
        """Returns whether some host has taken it."""
        nodes = self._engine.cluster.node_table.nodes
        batch_host = [request.job.batch_host] if request.job.placement else []
        for host in itertools.chain(batch_host, [CONTROLLER], nodes):
            request.host = host
            if host == CONTROLLER and summarizer.can_act_as(command.user.uid):
                self._own_summarizer.start(command, self._engine.config.path)
                return True
            if host in nodes and nodes[host].responding and self._send_to_host(host, command):
                return True
        return False

    def _finish(self, number: int, result: SummaryResult) -> None:
        request = self._under_way.pop(number)
        if request.timeout:
            request.timeout.cancel()
        uid = request.job.owner.uid
        self._under_way_counts[uid] -= 1
        request.on_done(result)
        self._start_queued(uid)

    # --notify

    def notify(self, notification: SendNotification) -> None:
        job = notification.job
        try:
            blob = self._engine.read_blob(Payload.of(job.payload).notify)
            targets = msgspec.json.decode(blob, type=NotifyTargets)
        except (KeyError, msgspec.DecodeError, UnicodeError):
            log.error("JobId=%d: its URLs for --notify are missing or unreadable", job.id)
            return
        request = SummaryRequest(notification.about, notification.title, targets, notification.is_bad_news)
        self._try_to_notify(job, request, _RESEND_DELAYS)

    def _try_to_notify(self, job: Job, request: SummaryRequest, resend_delays: tuple[int, ...]) -> None:
        def on_done(result: SummaryResult) -> None:
            if not result.was_answered and resend_delays:
                delay, *later_delays = resend_delays
                self._loop.after(delay, partial(self._try_to_notify, job, request, tuple(later_delays)))
            elif result.problem:
                self._engine.log_after_commit(request.job.id, f"--notify has failed: {result.problem}")

        self.request(job, request, on_done)
