"""Reservations. Times are seconds since the epoch, and durations are seconds."""

from collections.abc import Collection, Iterable

from msgspec import field

from batchyard.conf.records import Amount, Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry
from batchyard.sched.model.resources import Count, Placement

BAD_RESERVATION = "Requested reservation is invalid"

UNLIMITED_DURATION = 365 * 86400  # what Duration=UNLIMITED stands for

RESERVATION_FLAGS = (  # in the order in which they are shown
    "MAINT",
    "FLEX",
    "OVERLAP",
    "IGNORE_JOBS",
    "HOURLY",
    "DAILY",
    "WEEKDAY",
    "WEEKEND",
    "WEEKLY",
    "SPEC_NODES",
    "ALL_NODES",
    "ANY_NODES",
    "STATIC",
    "PART_NODES",
    "TIME_FLOAT",
    "REPLACE",
    "REPLACE_DOWN",
    "PURGE_COMP",
    "NO_HOLD_JOBS_AFTER_END",
    "MAGNETIC",
    "USER_DELETE",
    "FORCE_START",
)
FOLLOWING_FLAGS = frozenset({"ALL_NODES", "PART_NODES"})  # the nodes follow those of the cluster, or of a partition
ACCESS_LISTS = ("users", "groups", "accounts", "qos", "partitions")  # the fields that say who may use a reservation

Names = tuple[str, ...]
Counts = dict[str, Count]  # of licenses by name, or of devices by name[:type]


def sorted_flags(flags: Collection[str]) -> Names:
    return tuple(flag for flag in RESERVATION_FLAGS if flag in flags)


def list_admits(access_list: Names, names: Iterable[str]) -> bool:
    """An empty list admits all. Any other either allows its names or, with minus signs, denies them."""
    if not access_list:
        return True
    if access_list[0].startswith("-"):
        return not any(f"-{name}" in access_list for name in names)
    return any(name in access_list for name in names)


class Reservation(StoredEntry, frozen=True, tag="Reservation"):
    name: str
    serial: int = 0  # it orders the reservations by creation, and numbers the names that are made up

    # When.
    start: float = 0  # of the current or next occurrence
    end: float = 0  # likewise
    start_offset: float = field(name="lead", default=0)  # under TIME_FLOAT, how far ahead its start stays
    has_duration: bool = field(name="timed", default=False)  # it was given a Duration, so its end floats too
    past_ends: tuple[float, ...] = ()  # of earlier occurrences, while ResvOverRun lets their jobs run
    flags: Names = ()

    # For whom. In these lists, a name that is denied starts with a minus.
    users: Names = ()
    groups: Names = ()
    accounts: Names = ()
    qos: Names = ()
    partitions: Names = ()

    # What was asked for. With cores or GRES, it has only parts of nodes.
    partition: str = ""  # that its nodes come from
    features: str = ""
    cores: int = 0
    gres: Counts = {}
    gres_per_node: Counts = {}
    licenses: Counts = {}

    # What it has.
    nodes: Names = ()
    partial_nodes: Placement = field(name="parts", default=())  # its cores and devices; empty if it has whole nodes

    purge_after: int = 300  # under PURGE_COMP, how long it may be without jobs
    max_start_delay: int = 0  # how long its jobs may have to wait for those that have borrowed its nodes
    comment: str = ""
    has_begun: bool = False  # the beginning of this occurrence has been acted on, and its end has not

    @property
    def key(self) -> str:
        return self.name


class ReservationOccurrence(StoredEntry, frozen=True, tag="ReservationOccurrence"):
    """A line of `sacctmgr show reservation`. It is stored when the occurrence ends, as the reservation was then."""

    serial: int  # of the reservation
    name: str
    start: float
    end: float
    flags: Names = ()
    users: Names = ()
    accounts: Names = ()
    nodes: str = ""  # a host list, which stays small for many nodes
    tres: dict[str, Amount] = {}

    @property
    def key(self) -> str:
        return f"{self.serial} {self.start}"


class ReservationChanges(Record, frozen=True):
    """What scontrol asks for. None leaves a field as it is.

    A name that starts with + or - is added to its list, or taken from it.
    """

    start: float | None = None
    end: float | None = None
    duration: Count | None = None
    flags: Names = ()
    users: Names | None = None
    groups: Names | None = None
    accounts: Names | None = None
    qos: Names | None = None
    partitions: Names | None = None
    partition: str | None = None
    features: str | None = None
    nodes: Names | None = None  # or ALL
    node_count: Count | None = None
    cores: Count | None = None
    cores_per_node: Count | None = None
    gres: Counts | None = None
    gres_per_node: Counts | None = None
    licenses: Counts | None = None
    purge_after: Count | None = None
    max_start_delay: Count | None = None
    comment: str | None = None
    duration_change: int = 0  # Duration+= and Duration-=


class CreateReservation(Rpc, frozen=True, tag="CreateReservation"):
    """-> ReservationList, with the new one. Without a name it is given one."""

    name: str
    changes: ReservationChanges


class UpdateReservation(Rpc, frozen=True, tag="UpdateReservation"):
    """-> Done."""

    name: str
    changes: ReservationChanges


class DeleteReservation(Rpc, frozen=True, tag="DeleteReservation"):
    """-> Done."""

    name: str
    skip: bool = False  # only its current or next occurrence


class ListReservations(Query, frozen=True, tag="ListReservations"):
    """-> ReservationList."""

    history: bool = False  # list the occurrences, past ones too, in place of the reservations


class ReservationInfo(Record, frozen=True):
    record: Reservation  # with a floating start and end as they are now
    active: bool
    cores: int
    cpus: int


class ReservationList(Answer, frozen=True, tag="Reservations"):
    reservations: list[ReservationInfo]
    history: list[ReservationOccurrence] = []


AnyCall = CreateReservation | UpdateReservation | DeleteReservation | ListReservations
AnyAnswer = ReservationList
AnyEntry = Reservation | ReservationOccurrence
