"""The figures of sdiag and of the metrics endpoints. Durations are microseconds."""

from msgspec import Struct, field

from batchyard.conf.records import Record
from batchyard.sched.model.messages import Answer, Query

RECENT_SECONDS = 600


class PassStatistics(Struct, gc=False):
    """The scheduling passes of one kind: main or backfill. A field that has a `_sum` is itself of the last pass."""

    count: int = 0
    cut_short: int = 0  # how many of them reached the limit on starts
    when: float = 0  # the last one ended
    time: int = 0
    time_max: int = 0
    time_sum: int = 0
    depth: int = 0  # the job classes that the pass looked at
    depth_sum: int = 0
    queued: int = 0  # the jobs in the queue
    queued_sum: int = 0
    tried: int = 0  # for backfill only: the job classes that it tried to fit
    tried_sum: int = 0
    plans: int = 0  # for backfill only: its reservations
    plans_sum: int = 0

    @property
    def complete(self) -> int:
        """How many passes reached the end of the queue."""
        return self.count - self.cut_short

    @property
    def time_mean(self) -> int:
        return self._mean(self.time_sum)

    @property
    def depth_mean(self) -> int:
        return self._mean(self.depth_sum)

    @property
    def queued_mean(self) -> int:
        return self._mean(self.queued_sum)

    @property
    def tried_mean(self) -> int:
        return self._mean(self.tried_sum)

    @property
    def plans_mean(self) -> int:
        return self._mean(self.plans_sum)

    def _mean(self, total: int) -> int:
        return total // self.count if self.count else 0


class PeriodStatistics(Struct):
    """What has happened since the last reset. Each task of an array counts as a job."""

    since: float
    submitted: int = 0
    started: int = 0
    backfilled: int = 0
    completed: int = 0
    cancelled: int = 0
    failed: int = 0
    main: PassStatistics = field(default_factory=PassStatistics, name="in_order")
    backfill: PassStatistics = field(default_factory=PassStatistics)


class RpcTotals(Record, frozen=True):
    """The RPCs of one kind, or of one user."""

    id: int
    name: str
    count: int
    time: int  # spent on them all

    @property
    def mean(self) -> int:
        return self.time // self.count


class LoopPause(Record, frozen=True):
    """One turn of the controller's loop, during which it answered nothing new."""

    time: float = 0  # when it ended
    elapsed: int = 0
    cpu: int = 0  # the rest was spent waiting for the disk or for a processor
    cause: str = ""  # what took most of it


class ReadStatistics(Query, frozen=True, tag="ReadStatistics"):
    """-> Statistics."""


class ResetStatistics(Query, frozen=True, tag="ResetStatistics"):
    """-> Done. It changes nothing that is stored."""


class Statistics(Answer, frozen=True, tag="Statistics"):
    now: float
    period: PeriodStatistics
    ever_backfilled: int
    pending: int
    running: int
    threads: int
    clock_time: int  # for reading the clock 1000 times
    by_kind: list[RpcTotals]
    by_user: list[RpcTotals]
    longest_pause: LoopPause = LoopPause()  # of the last RECENT_SECONDS
    costliest_pause: LoopPause = LoopPause()  # of the last RECENT_SECONDS, by CPU time
    unsent_messages: int = 0  # mails and notifications that are queued or under way
    ever_backfilled_components: int = 0  # of heterogeneous jobs; they count in `ever_backfilled` too


AnyCall = ReadStatistics | ResetStatistics
AnyAnswer = Statistics
