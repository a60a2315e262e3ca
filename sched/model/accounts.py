"""Accounts, users, their associations and QOS: what sacctmgr keeps."""

from batchyard.conf.records import Amount
from batchyard.sched.model.messages import Answer, Call, Entry

# By sacctmgr's name for the limit, and then by TRES, such as "gres/gpu"; a limit that is one number has it under "".
# Memory is in MiB, and times are in minutes. What is absent has no limit, or in an association is inherited.
Limits = dict[str, dict[str, Amount]]


class Association(Entry, frozen=True):
    """Of a user with an account, or with no user, of the account itself."""

    id: int
    cluster: str
    account: str
    user: str = ""
    partition: str = ""
    parent: int = 0  # the id of the association above it; 0 for root's
    shares: int | None = 1  # None is Fairshare=parent
    priority: int | None = None
    limits: Limits = {}

    @property
    def key(self) -> str:
        return str(self.id)


class Qos(Entry, frozen=True):
    id: int
    name: str
    priority: int = 0
    flags: tuple[str, ...] = ()  # as sacctmgr spells them, such as DenyOnLimit
    limits: Limits = {}
    limit_factor: float | None = None
    usage_factor: float = 1
    usage_threshold: float | None = None
    preempt: tuple[str, ...] = ()  # the names of those that it may preempt
    preempt_mode: tuple[str, ...] = ()  # in lower case; empty leaves it to the cluster
    grace_time: int = 0  # these two are seconds
    preempt_exempt_time: int | None = None

    @property
    def key(self) -> str:
        return self.name


class ListAccounts(Call, frozen=True):
    """-> Accounts."""


class Accounts(Answer, frozen=True):
    associations: list[Association]
    qos: list[Qos]


AnyCall = ListAccounts
AnyAnswer = Accounts
AnyEntry = Association | Qos
