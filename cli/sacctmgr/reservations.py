"""`sacctmgr show reservation`: the past, present and future occurrences of reservations."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import CommandSession
from batchyard.cli.common.layouts import ReportLayout
from batchyard.cli.common.query import CommandContext
from batchyard.cli.sacctmgr.rows import SacctmgrView
from batchyard.cli.sacctmgr.syntax import parse_option, resolve_key, split_clauses
from batchyard.client.errors import Failure
from batchyard.client.views.field import Field, FieldTable
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import parse_time
from batchyard.sched.handlers.accounts.settings import split_list
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.reservations import ListReservations, ReservationList, ReservationOccurrence, list_admits
from batchyard.sched.model.tres import placement_tres

_CONDITION_KEYS = ("Cluster", "End", "ID", "Name", "Nodes", "Start")
_DEFAULT_FORMAT = ("Cluster", "Name%15", "TRES%30", "TimeStart", "TimeEnd", "UnusedWall")
_FIELD_ALIASES = {"Start": "TimeStart", "End": "TimeEnd"}


class _Use(NamedTuple):
    """The part that one run of a job had in a reservation."""

    start: float
    end: float
    cpus: float


class _ReservationListing:
    """What the rows of one listing have in common. Each part is fetched only if a field needs it."""

    def __init__(self, context: CommandContext, occurrences: list[ReservationOccurrence]) -> None:
        self.context = context
        self._occurrences = occurrences

    @cached_property
    def accounts(self) -> SacctmgrView:
        return SacctmgrView(self.context)

    @cached_property
    def uses_by_name(self) -> dict[str, list[_Use]]:
        uses: dict[str, list[_Use]] = {}
        since = min(occurrence.start for occurrence in self._occurrences)
        for page in self.context.rpc.history_pages(ListJobHistory(since=since, every_run=True, steps=False)):
            for job in page.jobs:
                if job.reservation and job.start_time:
                    use = _Use(job.start_time, job.end_time or inf, float(placement_tres(job.placement)["cpu"]))
                    uses.setdefault(job.reservation, []).append(use)
        return uses


class _Row(NamedTuple):
    listing: _ReservationListing
    occurrence: ReservationOccurrence


def _unused_wall(row: _Row) -> str:
    """The seconds that have passed, less each job's in proportion to its share of the CPUs."""
    occurrence = row.occurrence
    end = min(occurrence.end, row.listing.context.now)
    unused = end - occurrence.start
    reserved_cpus = float(occurrence.tres.get("cpu", 0))
    for use in row.listing.uses_by_name.get(occurrence.name, ()):
        seconds = min(use.end, end) - max(use.start, occurrence.start)
        if seconds > 0 and reserved_cpus:
            unused -= seconds * use.cpus / reserved_cpus
    return f"{max(0, unused):f}"


def _association_ids(row: _Row) -> str:
    """The associations of users that its lists of users and accounts admit today."""
    view = row.listing.accounts
    occurrence = row.occurrence
    ids = []
    for association in view.database.associations.values():
        if association.cluster != view.local_cluster or not association.user:
            continue
        accounts = [ancestor.account for ancestor in view.database.lineage(association)]
        if list_admits(occurrence.users, [association.user]) and list_admits(occurrence.accounts, accounts):
            ids.append(association.id)
    return ",".join(map(str, sorted(ids)))


def _field(name: str, heading: str, width: int, get: Callable[[_Row], Any]) -> Field[_Row]:
    return Field(name, heading, get, unset="", width=width)


_FIELDS = FieldTable[_Row](
    _field("Associations", "Assocs", 10, _association_ids),
    _field("Cluster", "Cluster", 10, lambda row: row.listing.context.cluster_name.lower()),
    _field("Flags", "Flags", 20, lambda row: ",".join(row.occurrence.flags)),
    _field("ID", "ID", 6, lambda row: row.occurrence.serial),
    _field("Name", "Name", 10, lambda row: row.occurrence.name),
    _field("NodeNames", "NodeName", -15, lambda row: row.occurrence.nodes),
    _field("TimeEnd", "TimeEnd", 19, lambda row: row.listing.context.format_time(row.occurrence.end)),
    _field("TimeStart", "TimeStart", 19, lambda row: row.listing.context.format_time(row.occurrence.start)),
    _field("TRES", "TRES", 20, lambda row: SizeFormat().tres(row.occurrence.tres)),
    _field("UnusedWall", "UnusedWall", 10, _unused_wall),
)


def show_reservations(session: CommandSession, words: Sequence[str]) -> None:
    clauses = split_clauses(words, is_listing=True)
    if clauses.settings or clauses.switches:
        raise Failure(f"Unknown condition: {min([*clauses.settings, *clauses.switches])}")
    if "json" in session.values:
        raise Failure("There is no JSON for past reservations: see scontrol --json show reservations")
    options = [parse_option(word, _CONDITION_KEYS, "Name", "Unknown condition") for word in clauses.where]
    layout = ReportLayout(map(_resolve_column, clauses.format or _DEFAULT_FORMAT), _FIELDS, session.values)
    context = session.context()
    occurrences = context.rpc.call(ListReservations(history=True), ReservationList).history
    try:
        chosen = _select(context, occurrences, {option.key: option.value for option in options})
    except ValueError as error:
        raise Failure(str(error)) from None
    listing = _ReservationListing(context, chosen)
    write_lines(layout.lines(_Row(listing, occurrence) for occurrence in chosen))


def _select(
    context: CommandContext, occurrences: list[ReservationOccurrence], where: dict[str, str]
) -> list[ReservationOccurrence]:
    """Without Start, the window begins at the start of yesterday."""
    if "Cluster" in where and context.cluster_name.lower() not in split_list(where["Cluster"].lower()):
        return []
    midnight = datetime.fromtimestamp(context.now).replace(hour=0, minute=0, second=0, microsecond=0)
    since = (midnight - timedelta(days=1)).timestamp()
    if "Start" in where:
        since = parse_time(where["Start"], context.now, past=True)
    until = parse_time(where["End"], context.now, past=True) if "End" in where else inf

    chosen = [each for each in occurrences if each.end >= since and each.start < until]
    if "Name" in where:
        chosen = [each for each in chosen if each.name in split_list(where["Name"])]
    if "ID" in where:
        chosen = [each for each in chosen if str(each.serial) in split_list(where["ID"])]
    if "Nodes" in where:
        nodes = set(hostlist.expand(where["Nodes"]))
        chosen = [each for each in chosen if not nodes.isdisjoint(hostlist.expand(each.nodes))]
    return sorted(chosen, key=lambda each: (each.start, each.serial))


def _resolve_column(word: str) -> str:
    """Spell out the field's name in FIELD[%WIDTH]."""
    given, percent, width = word.partition("%")
    name = resolve_key(given, [*(field.name for field in _FIELDS), *_FIELD_ALIASES])
    if not name:
        raise Failure(f"Unknown field '{given}'")
    return f"{_FIELD_ALIASES.get(name, name)}{percent}{width}"
