"""The stored usage of associations and QOSs, and the RPCs of sshare, sprio and `scontrol show assoc_mgr`."""

from typing import Annotated

from msgspec import Meta, field

from batchyard.conf.records import Record
from batchyard.sched.model.messages import Answer, Query, StoredEntry
from batchyard.sched.model.tres import Tres

MAX_PRIORITY = 2**32 - 1
MAX_JOBS_PER_FACTOR_QUERY = 1000  # so that other RPCs get a turn


class UsageRecord(StoredEntry, frozen=True, tag="Consumption"):
    """All that the jobs of an association, a QOS or a user with no association had used by some time."""

    name: str  # of its counter: see state/usage.py
    as_of: float = 0
    seconds: Tres = {}  # TRES-seconds, after decay

    @property
    def key(self) -> str:
        return self.name


class AssocShares(Record, frozen=True):
    """A line of sshare."""

    id: int  # 0 for a user with no association
    account: str
    user: str
    partition: str
    parent: str  # the account above it
    depth: int  # 0 for the root
    shares: int | None  # None is Fairshare=parent
    norm_shares: float
    usage: float  # billing-seconds
    norm_usage: float
    effective_usage: float
    factor: float  # FairShare
    level: float  # LevelFS
    seconds: Tres  # GrpTRESRaw
    minutes_allowed: Tres  # GrpTRESMins
    seconds_to_run: Tres  # TRESRunMins


class PriorityFactors(Record, frozen=True):
    """A line of sprio. The factors are before their weights."""

    job: int
    partition: str
    priority: int
    age: float = 0
    association: float = 0
    fairshare: float = 0
    size: float = 0
    partition_factor: float = 0
    qos: float = 0
    tres: Tres = {}


class ListShares(Query, frozen=True, tag="ListShares"):
    """-> ShareList."""


class ShareList(Answer, frozen=True, tag="Shares"):
    associations: list[AssocShares] = field(name="standings")  # each account before all that is beneath it
    tres: list[str]  # all that the cluster has
    classic: bool  # and not Fair Tree


class ListPriorityFactors(Query, frozen=True, tag="ListFactors"):
    """-> PriorityFactorList, for those of these jobs whose priority is still being calculated."""

    jobs: Annotated[tuple[int, ...], Meta(max_length=MAX_JOBS_PER_FACTOR_QUERY)]


class PriorityFactorList(Answer, frozen=True, tag="FactorList"):
    factors: list[PriorityFactors]


class LimitUsage(Record, frozen=True):
    """What a group of jobs has of the things that limits count."""

    running: int = 0
    accruing: int = 0
    submitted: int = 0
    in_use: Tres = {}
    seconds_to_run: Tres = {}
    seconds_used: Tres = {}  # after decay; a QOS does not keep this for each user or account


class QosUsage(Record, frozen=True):
    total: LimitUsage = LimitUsage()
    by_account: dict[str, LimitUsage] = {}
    by_uid: dict[int, LimitUsage] = {}


class ListLimitUsage(Query, frozen=True, tag="ListLimitUsage"):
    """-> LimitUsageList."""


class LimitUsageList(Answer, frozen=True, tag="LimitUsageList"):
    associations: dict[int, LimitUsage]  # by id, for all that the caller may see
    qos: dict[str, QosUsage]  # by name


AnyCall = ListShares | ListPriorityFactors | ListLimitUsage
AnyAnswer = ShareList | PriorityFactorList | LimitUsageList
AnyEntry = UsageRecord
