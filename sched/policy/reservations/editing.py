"""Applies what an administrator asks for to a reservation's record, and checks the result."""

import re

from msgspec.structs import replace

from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.times import MAX_TIMESTAMP, REPEATS
from batchyard.sched.model.replies import BAD_GRES, BAD_LICENSE, BAD_PARTITION, Refused
from batchyard.sched.model.reservations import ACCESS_LISTS, RESERVATION_FLAGS, Names, Reservation, ReservationChanges
from batchyard.sched.state.cluster import ClusterState

INVALID = "Requested reservation is invalid"
BAD_TIME = "Invalid time specified"
_UNSUPPORTED = "Requested operation not supported on this system"
_LATE = 600  # seconds that a start may lie in the past

_PLAIN = ("partition", "features", "cores", "gres", "gres_per_node", "licenses", "purge_after", "max_start_delay")
_DERIVED = {"SPEC_NODES", "ALL_NODES"}
_FOR_GOOD = {"NO_HOLD_JOBS_AFTER_END", "OVERLAP", "REPLACE", "REPLACE_DOWN", "TIME_FLOAT"}
_AT_MOST_ONE = (
    (*REPEATS, "TIME_FLOAT"),
    ("REPLACE", "REPLACE_DOWN", "MAINT"),
    ("REPLACE", "REPLACE_DOWN", "STATIC"),
)


def edited(cluster: ClusterState, old: Reservation, changes: ReservationChanges) -> Reservation:
    """All but its nodes. A new reservation has no end yet."""
    plain = {name: value for name in (*_PLAIN, "comment") if (value := getattr(changes, name)) is not None}
    lists = {
        name: _listed(getattr(old, name), new) for name in ACCESS_LISTS if (new := getattr(changes, name)) is not None
    }
    record = replace(old, flags=_flags(old, changes.flags), **plain, **lists)
    if not (record.partition or old.end) and record.partitions and record.partitions[0][0] != "-":
        record = replace(record, partition=record.partitions[0])
    _check_lists(cluster, record, changes)
    _check_resources(cluster, record, changes)
    return _timed(cluster, record, changes)


def in_order(flags: set[str]) -> Names:
    return tuple(flag for flag in RESERVATION_FLAGS if flag in flags)


def _flags(old: Reservation, words: Names) -> Names:
    flags = set(old.flags)
    for word in words:
        if (flag := word.lstrip("+-")) not in RESERVATION_FLAGS or flag in _DERIVED:
            raise Refused(INVALID, f"{flag} is not a flag that can be set")
        if word[0] == "-" and flag in _FOR_GOOD:
            raise Refused(_UNSUPPORTED, f"{flag} cannot be removed")
        (flags.discard if word[0] == "-" else flags.add)(flag)
    if old.end and "TIME_FLOAT" in flags.difference(old.flags):
        raise Refused(_UNSUPPORTED, "TIME_FLOAT cannot be added later")
    for group in _AT_MOST_ONE:
        if len(both := in_order(flags.intersection(group))) > 1:
            raise Refused(_UNSUPPORTED, f"{' and '.join(both)} exclude each other")
    if "FORCE_START" in flags and flags.isdisjoint(REPEATS):
        raise Refused(_UNSUPPORTED, "FORCE_START is for reservations that repeat")
    return in_order(flags)


def _listed(old: Names, words: Names) -> Names:
    """A sign moves a name one step: from denied to unlisted to allowed, or back."""
    if bad := [word for word in words if not re.fullmatch(r"[-+]?[^-+,][^,]*", word)]:
        raise Refused(INVALID, f"'{bad[0]}' is not a name")
    names = dict.fromkeys(old if any(word[0] in "+-" for word in words) else ())
    for word in dict.fromkeys(words):
        name = word.lstrip("+-")
        wanted, opposite = (f"-{name}", name) if word[0] == "-" else (name, f"-{name}")
        if opposite in names:
            del names[opposite]
        else:
            names[wanted] = None
    if len({name[0] == "-" for name in names}) > 1:
        raise Refused(INVALID, f"a list either allows or denies, and {','.join(names)} would do both")
    return tuple(names)


def _check_lists(cluster: ClusterState, record: Reservation, changes: ReservationChanges) -> None:
    if not any(getattr(record, name) for name in ACCESS_LISTS):
        raise Refused(INVALID, "it needs Users, Groups, Accounts, QOS or AllowedPartitions")
    if record.users and record.groups:
        raise Refused("Reservations can't have users and groups specified, only one or the other")
    if any(name[0] == "-" for name in record.groups):
        raise Refused("Invalid group id", "a group can be taken off the list, but not denied")
    directory, enforced = cluster.assoc_mgr, "associations" in cluster.settings.enforce
    accounts = {each.account for each in directory.associations.values()} if enforced else ()
    for message, changed, listed, known in (
        ("Invalid account or account/partition combination specified", changes.accounts, record.accounts, accounts),
        ("Invalid qos specification", changes.qos, record.qos, directory.qos if directory.in_use else ()),
        (BAD_PARTITION, changes.partitions, record.partitions, cluster.node_table.partitions),
    ):
        if changed and known and (unknown := [name for name in listed if name.lstrip("-") not in known]):
            raise Refused(message, f"there is no {unknown[0].lstrip('-')}")


def _check_resources(cluster: ClusterState, record: Reservation, changes: ReservationChanges) -> None:
    node_table = cluster.node_table
    if changes.partition is not None and changes.partition not in node_table.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition '{changes.partition}'")
    if (changes.cores or changes.cores_per_node or changes.gres or changes.gres_per_node) and cluster.rules.whole_cpus:
        raise Refused(_UNSUPPORTED, "parts of nodes need SelectType=select/cons_tres")
    if unknown := set(changes.licenses or ()) - cluster.licenses.total.counters.keys():
        raise Refused(BAD_LICENSE, f"there is no licence {min(unknown)}")
    for kind, count in (*(changes.gres or {}).items(), *(changes.gres_per_node or {}).items()):
        if not count or kind.partition(":")[0] not in node_table.device_names - SHARED_GRES:
            raise Refused(BAD_GRES, f"{kind}={count} is not a number of whole devices that this cluster has")
    try:
        unknown = set(parse_constraint(changes.features or "").names - node_table.features)
    except ValueError as error:
        raise Refused("Invalid feature specification", str(error)) from None
    if unknown:
        raise Refused("Invalid feature specification", f"no node has {min(unknown)}")


def _timed(cluster: ClusterState, record: Reservation, changes: ReservationChanges) -> Reservation:
    now, new, floating = cluster.now, not record.end, "TIME_FLOAT" in record.flags
    if not all(0 <= time <= MAX_TIMESTAMP for time in (changes.start or 0, changes.end or 0)):  # which NaN fails too
        raise Refused(BAD_TIME, "it is out of range")
    if changes.end is not None and changes.duration is not None:
        raise Refused(BAD_TIME, "give EndTime or Duration, and not both")
    if new and (changes.start is None or (changes.end is None and not changes.duration)):
        raise Refused(BAD_TIME, "it needs a StartTime, and an EndTime or a Duration")
    start = now + record.lead if floating else record.start
    if changes.start is not None and changes.start != record.start:
        if not (new or floating) and record.start <= now < record.end:
            raise Refused("Reservation already started")
        if changes.start < now - _LATE and "FORCE_START" not in record.flags:
            raise Refused(BAD_TIME, "its start is in the past")
        start = max(changes.start, now) if floating else changes.start
    timed = changes.end is None and (record.timed or changes.duration is not None)
    length = record.end - record.start if changes.duration is None else changes.duration
    end = record.end if floating and not timed else start + length
    end = end if changes.end is None else changes.end
    if end < start or (new and (end == start or (end <= now and set(record.flags).isdisjoint(REPEATS)))):
        raise Refused(BAD_TIME, "it would end before it starts, or in the past")
    return replace(record, start=start, end=end, timed=timed, lead=round(start - now) if floating else 0)
