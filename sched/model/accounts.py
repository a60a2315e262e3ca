"""Accounts, users, their associations and QOSs: what sacctmgr keeps, and its RPCs."""

from enum import IntEnum, StrEnum

from msgspec import field

from batchyard.conf.records import Amount, Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry

# By sacctmgr's name for the limit, and then by TRES, such as "gres/gpu"; a limit that is one number has it under "".
# Memory is in MiB, and times are in minutes. A limit that is absent does not bind, or else is inherited.
Limits = dict[str, dict[str, Amount]]

ROOT = "root"  # the account, and the user
NORMAL_QOS = "normal"  # the QOS
PARENT_SHARES = 2**31 - 1  # the number by which Slurm's dumps and JSON say Fairshare=parent

BAD_ACCOUNT = "Invalid account or account/partition combination specified"
BAD_QOS = "Invalid qos specification"


class Association(StoredEntry, frozen=True, tag="Association"):
    """The association of a user with an account on a cluster. Without a user, it is that of the account itself."""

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
    grace_time: int = 0  # seconds
    preempt_exempt_time: int | None = None  # seconds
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
    """The last ids that were given. None is given twice, since usage and jobs are stored under it."""

    association: int = 0
    qos: int = 0
    tokens: tuple[bytes, ...] = ()  # of the latest changes, so that a retry adds nothing twice

    @property
    def key(self) -> str:
        return ""


class EditOption(Record, frozen=True):
    """A `KEY=VALUE` of a command, under the key's full name: a condition or a setting."""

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
    """One add, load, modify or delete command."""

    verb: EditVerb
    entity: EditEntity
    where: tuple[EditOption, ...] = ()  # in an addition: the names, and where they go
    settings: tuple[EditOption, ...] = ()


class EditAccounts(Rpc, frozen=True, tag="EditAccounts"):
    """-> EditReport. All the edits are made, or none."""

    edits: tuple[AccountingEdit, ...]
    token: bytes = b""  # the same for each retry
    dry_run: bool = field(name="rehearse", default=False)  # report the changes, but make none


class EditReport(Answer, frozen=True, tag="Edited"):
    lines: list[str]  # empty if there was nothing to do
    warnings: list[str] = []


class ListAccounts(Query, frozen=True, tag="ListAccounts"):
    """-> AccountList."""

    everything: bool = False  # or else only the QOSs, and this cluster's associations


class AccountList(Answer, frozen=True, tag="Accounts"):
    associations: list[Association]
    qos: list[Qos]
    accounts: list[Account] = []
    users: list[User] = []
    tres: list[str] = []  # the names of all that the cluster has
    level: AdminLevel = AdminLevel.NONE  # the caller's


AnyCall = ListAccounts | EditAccounts
AnyAnswer = AccountList | EditReport
AnyEntry = Association | Qos | Account | User | IdCounters
