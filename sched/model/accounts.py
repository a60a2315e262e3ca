"""Accounts, users, their associations and QOSs: what sacctmgr keeps, and its RPCs."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, StrEnum
from typing import Annotated

from msgspec import Meta, field

from batchyard.conf.records import Amount, PartitionConf, Record, Settings
from batchyard.sched.model.job import Exit
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry

# By sacctmgr's name for the limit, and then by TRES, such as "gres/gpu"; a limit that is one number has it under "".
# Memory is in MiB, and times are in minutes. A limit that is absent does not bind, or else is inherited.
Limits = dict[str, dict[str, Amount]]

ROOT = "root"  # the account, and the user
NORMAL_QOS = "normal"  # the QOS
PARENT_SHARES = 2**31 - 1  # the number by which Slurm's dumps and JSON say Fairshare=parent

BAD_ACCOUNT = "Invalid account or account/partition combination specified"
BAD_QOS = "Invalid qos specification"

MAX_JOBS_PER_MODIFY = 100  # each may have to be read from the store, in one turn of the loop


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


def qos_by_precedence(all_qos: Mapping[str, Qos], job_qos: str, partition: PartitionConf | None) -> list[Qos]:
    """Return the partition's QOS and the job's, so far as they exist. The first one's limits override."""
    names = [partition.qos if partition else "", job_qos]
    if job_qos in all_qos and "OverPartQOS" in all_qos[job_qos].flags:
        names.reverse()
    return [all_qos[name] for name in dict.fromkeys(names) if name in all_qos]


def preempt_exempt_time(by_precedence: Iterable[Qos], settings: Settings) -> int:
    """Return a job's PreemptExemptTime: that of the first of its QOSs to have one, or else the cluster's."""
    for qos in by_precedence:
        if qos.preempt_exempt_time is not None:
            return qos.preempt_exempt_time
    return settings.preempt_exempt_time or 0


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
    notes: list[str] = []  # printed before the lines, even if there are none: what was passed over, and the like


class JobRecordChanges(Record, frozen=True):
    """What `sacctmgr modify job` sets. None leaves a field as it is."""

    comment: str | None = None
    extra: str | None = None
    derived_exit: Exit | None = None
    # The rest takes an operator.
    admin_comment: str | None = None
    system_comment: str | None = None
    wckey: str | None = None
    tres: dict[str, Amount] | None = None  # a TRES that it does not name keeps its amount


class ModifyJobRecords(Rpc, frozen=True, tag="ModifyJobRecords"):
    """Change the latest runs of these jobs, whether or not they have been purged. All change, or none. -> Done."""

    jobs: Annotated[tuple[int, ...], Meta(max_length=MAX_JOBS_PER_MODIFY)]
    changes: JobRecordChanges


class ListAccounts(Query, frozen=True, tag="ListAccounts"):
    """-> AccountList."""

    everything: bool = False  # or else only the QOSs, and this cluster's associations
    only_qos: bool = False


class AccountList(Answer, frozen=True, tag="Accounts"):
    associations: list[Association]
    qos: list[Qos]
    accounts: list[Account] = []
    users: list[User] = []
    tres: list[str] = []  # the names of all that the cluster has
    level: AdminLevel = AdminLevel.NONE  # the caller's


AnyCall = ListAccounts | EditAccounts | ModifyJobRecords
AnyAnswer = AccountList | EditReport
AnyEntry = Association | Qos | Account | User | IdCounters
