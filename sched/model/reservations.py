"""Reservations. Times are seconds since the epoch, and durations are seconds."""

from batchyard.conf.records import Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry
from batchyard.sched.model.resources import Count, Placement

DELETED = "ReservationDeleted"  # why a job is held whose reservation has ended

# In the order that they are shown.
RESERVATION_FLAGS = (
    *("MAINT", "FLEX", "OVERLAP", "IGNORE_JOBS", "HOURLY", "DAILY", "WEEKDAY", "WEEKEND", "WEEKLY", "SPEC_NODES"),
    *("ALL_NODES", "ANY_NODES", "STATIC", "PART_NODES", "TIME_FLOAT", "REPLACE", "REPLACE_DOWN", "PURGE_COMP"),
    *("NO_HOLD_JOBS_AFTER_END", "MAGNETIC", "USER_DELETE", "FORCE_START"),
)
ACCESS_LISTS = ("users", "groups", "accounts", "qos", "partitions")  # that say who may use it

Names = tuple[str, ...]
Counts = dict[str, Count]  # of licences by name, or of devices by name[:type]


class Reservation(StoredEntry, frozen=True, tag="Reservation"):
    name: str
    serial: int = 0
    start: float = 0  # these two are of the current or next occurrence
    end: float = 0
    lead: float = 0  # under TIME_FLOAT, how far ahead its start stays
    timed: bool = False  # it was given a Duration, so its end floats with its start
    past_ends: tuple[float, ...] = ()  # of earlier occurrences, while ResvOverRun lets their jobs run
    flags: Names = ()
    users: Names = ()  # in these five, a name that is denied starts with a minus
    groups: Names = ()
    accounts: Names = ()
    qos: Names = ()
    partitions: Names = ()
    partition: str = ""  # that its nodes come from
    features: str = ""
    cores: int = 0  # with these three it has only parts of nodes
    gres: Counts = {}
    gres_per_node: Counts = {}
    licenses: Counts = {}
    nodes: Names = ()
    parts: Placement = ()
    purge_after: int = 300  # under PURGE_COMP
    max_start_delay: int = 0
    comment: str = ""

    @property
    def key(self) -> str:
        return self.name


class ReservationChanges(Record, frozen=True):
    """None leaves a field as it is. A name that starts with + or - is added to its list, or taken from it."""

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


class CreateReservation(Rpc, frozen=True, tag="CreateReservation"):
    """-> Reservations, with the new one. Without a name it is given one."""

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
    """-> Reservations."""


class ReservationInfo(Record, frozen=True):
    record: Reservation  # with a floating start and end as they are now
    active: bool
    cores: int
    cpus: int


class ReservationList(Answer, frozen=True, tag="Reservations"):
    reservations: list[ReservationInfo]


AnyCall = CreateReservation | UpdateReservation | DeleteReservation | ListReservations
AnyAnswer = ReservationList
AnyEntry = Reservation
