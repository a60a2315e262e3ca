"""The figures of sdiag and of the metrics endpoints. Durations are microseconds."""

from msgspec import Struct, field

from batchyard.conf.records import Record
from batchyard.sched.model.messages import Answer, Query

RECENT_SECONDS = 600


def _mean(total: str) -> property:
    return property(lambda passes: getattr(passes, total) // (passes.count or 1))


class Passes(Struct, gc=False):
    """The scheduling passes of one kind. A plain name is of the last pass."""

    count: int = 0
    cut_short: int = 0  # by the limit on starts
    when: float = 0
    time: int = 0
    time_max: int = 0
    time_sum: int = 0
    depth: int = 0  # the lanes that it looked at
    depth_sum: int = 0
    queued: int = 0
    queued_sum: int = 0
    tried: int = 0  # these are only for backfill: the lanes that it tried to fit
    tried_sum: int = 0
    plans: int = 0
    plans_sum: int = 0

    time_mean, depth_mean, queued_mean = _mean("time_sum"), _mean("depth_sum"), _mean("queued_sum")
    tried_mean, plans_mean = _mean("tried_sum"), _mean("plans_sum")

    @property
    def complete(self) -> int:
        return self.count - self.cut_short


class Period(Struct):
    """What has happened since the last reset. Each task of an array counts as a job."""

    since: float
    submitted: int = 0
    started: int = 0
    backfilled: int = 0
    completed: int = 0
    cancelled: int = 0
    failed: int = 0
    in_order: Passes = field(default_factory=Passes)
    backfill: Passes = field(default_factory=Passes)


class Served(Record, frozen=True):
    """The calls of one kind, or of one user."""

    id: int
    name: str
    count: int
    time: int

    @property
    def mean(self) -> int:
        return self.time // self.count


class Pause(Record, frozen=True):
    """One turn of the controller's loop, in which it answered nothing new."""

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
    period: Period
    ever_backfilled: int
    pending: int
    running: int
    threads: int
    clock_time: int  # for reading the clock 1000 times
    by_kind: list[Served]
    by_user: list[Served]
    longest_pause: Pause = Pause()  # of the last RECENT_SECONDS
    costliest_pause: Pause = Pause()  # likewise, by CPU time


AnyCall = ReadStatistics | ResetStatistics
AnyAnswer = Statistics
