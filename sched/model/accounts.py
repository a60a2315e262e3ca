"""Accounts, users, their associations and QOS: what sacctmgr keeps."""

from enum import IntEnum, StrEnum

from batchyard.conf.records import Amount, Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry

# By sacctmgr's name for the limit, and then by TRES, such as "gres/gpu"; a limit that is one number has it under "".
# Memory is in MiB, and times are in minutes. What is absent has no limit, or in an association is inherited.
Limits = dict[str, dict[str, Amount]]

ROOT = "root"  # the account, and the user
NORMAL_QOS = "normal"  # the QOS
PARENT_SHARES = 2**31 - 1  # the number by which Slurm's dumps and JSON say Fairshare=parent


class Association(StoredEntry, frozen=True, tag="Association"):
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
    is_default: bool = False  # its account is the user's default on this cluster
    qos: tuple[str, ...] = ()  # either the whole list, or changes to its parent's: "+name" and "-name"
    default_qos: str = ""
    comment: str = ""

    @property
    def key(self) -> str:
        return str(self.id)


class Qos(StoredEntry, frozen=True, tag="Qos"):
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
    description: str = ""

    @property
    def key(self) -> str:
        return self.name


class Account(StoredEntry, frozen=True, tag="Account"):
    name: str
    description: str = ""
    organization: str = ""
    coordinators: tuple[str, ...] = ()  # they coordinate the accounts beneath it too
    users_coordinate: bool = False  # Flags=UsersAreCoords

    @property
    def key(self) -> str:
        return self.name


class AdminLevel(IntEnum):
    """AdminLevel."""

    NONE = 0
    OPERATOR = 1
    ADMINISTRATOR = 2


class User(StoredEntry, frozen=True, tag="User"):
    name: str
    level: AdminLevel = AdminLevel.NONE
    wckeys: tuple[str, ...] = ()
    default_wckey: str = ""

    @property
    def key(self) -> str:
        return self.name


class IdCounters(StoredEntry, frozen=True, tag="Serials"):
    """An id is never given twice, since usage and jobs are filed under it."""

    association: int = 0
    qos: int = 0
    tokens: tuple[bytes, ...] = ()  # of the latest changes, so that a retry adds nothing twice

    @property
    def key(self) -> str:
        return ""


class EditOption(Record, frozen=True):
    """`KEY=VALUE`, under the key's full name."""

    key: str
    value: str
    sign: str = ""  # "+" for +=, and "-" for -=


class EditVerb(StrEnum):
    ADD = "add"
    LOAD = "load"  # adds, or else modifies
    MODIFY = "modify"
    DELETE = "delete"


class EditEntity(StrEnum):
    ACCOUNT = "account"
    CLUSTER = "cluster"
    COORDINATOR = "coordinator"
    QOS = "qos"
    USER = "user"


class AccountingEdit(Record, frozen=True):
    verb: EditVerb
    entity: EditEntity
    where: tuple[EditOption, ...] = ()  # in an addition: the names, and where they go
    settings: tuple[EditOption, ...] = ()


class EditAccounts(Rpc, frozen=True, tag="EditAccounts"):
    """-> Edited. All the edits are made, or none."""

    edits: tuple[AccountingEdit, ...]
    token: bytes = b""
    rehearse: bool = False


class EditReport(Answer, frozen=True, tag="Edited"):
    lines: list[str]  # empty if there was nothing to do
    warnings: list[str] = []


class ListAccounts(Query, frozen=True, tag="ListAccounts"):
    """-> Accounts."""

    everything: bool = False  # or else only the QOS, and this cluster's associations


class AccountList(Answer, frozen=True, tag="Accounts"):
    associations: list[Association]
    qos: list[Qos]
    accounts: list[Account] = []
    users: list[User] = []
    tres: list[str] = []
    level: AdminLevel = AdminLevel.NONE  # the caller's


AnyCall = ListAccounts | EditAccounts
AnyAnswer = AccountList | EditReport
AnyEntry = Association | Qos | Account | User | IdCounters
