"""Applies `scontrol create reservation` or `update reservation` to a record, and checks the result.

This covers the flags, the lists of who may use it, and the times. reservation_nodes.py then chooses the nodes.
"""

import re
from collections.abc import Collection

from msgspec.structs import replace

from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.times import MAX_TIMESTAMP, REPEATS
from batchyard.sched.model.accounts import BAD_ACCOUNT, BAD_QOS
from batchyard.sched.model.replies import BAD_GRES, BAD_LICENSE, BAD_PARTITION, NOT_AVAILABLE, Refused
from batchyard.sched.model.reservations import (
    ACCESS_LISTS,
    BAD_RESERVATION,
    RESERVATION_FLAGS,
    Names,
    Reservation,
    ReservationChanges,
    sorted_flags,
)
from batchyard.sched.state.cluster import ClusterState

_BAD_TIME = "Invalid time specified"
_BAD_FEATURES = "Invalid feature specification"
_UNSUPPORTED = "Requested operation not supported on this system"
_MAX_START_IN_PAST = 600  # seconds

_COPIED_FIELDS = (
    "partition",
    "features",
    "cores",
    "gres",
    "gres_per_node",
    "licenses",
    "purge_after",
    "max_start_delay",
    "comment",
)
_DERIVED_FLAGS = {"SPEC_NODES", "ALL_NODES"}  # they follow from how the nodes are given
_PERMANENT_FLAGS = {"NO_HOLD_JOBS_AFTER_END", "OVERLAP", "REPLACE", "REPLACE_DOWN", "TIME_FLOAT"}
_REPLACING_FLAGS = {"REPLACE", "REPLACE_DOWN"}
# Slurm's message for each list that would both allow and deny.
_BAD_LIST = {
    "users": "Invalid user id",
    "groups": "Invalid group id",
    "accounts": BAD_ACCOUNT,
    "qos": BAD_QOS,
    "partitions": BAD_PARTITION,
}


def apply_changes(cluster: ClusterState, old: Reservation, changes: ReservationChanges) -> Reservation:
    """Return the record with all the changes but those to its nodes, or raise Refused."""
    fields = {name: getattr(changes, name) for name in _COPIED_FIELDS if getattr(changes, name) is not None}
    for name in ACCESS_LISTS:
        if getattr(changes, name) is not None:
            fields[name] = _change_access_list(getattr(old, name), getattr(changes, name), _BAD_LIST[name])
    record = replace(old, flags=_change_flags(old, changes.flags), **fields)
    allows_partitions = record.partitions and not record.partitions[0].startswith("-")
    if _is_new(old) and not record.partition and allows_partitions:
        record = replace(record, partition=record.partitions[0])
    _check_access_lists(cluster, record, changes)
    _check_resources(cluster, changes)
    return _change_times(cluster.now, record, changes)


def _is_new(record: Reservation) -> bool:
    """A reservation that is being created has no end yet."""
    return not record.end


def _change_flags(old: Reservation, words: Names) -> Names:
    flags = set(old.flags)
    for word in words:
        flag = word.lstrip("+-")
        if flag not in RESERVATION_FLAGS or flag in _DERIVED_FLAGS:
            raise Refused(BAD_RESERVATION, f"{flag} is not a flag that can be set")
        if not word.startswith("-"):
            flags.add(flag)
        elif flag in _PERMANENT_FLAGS:
            raise Refused(_UNSUPPORTED, f"{flag} cannot be removed")
        else:
            flags.discard(flag)
    if not _is_new(old) and "TIME_FLOAT" in flags and "TIME_FLOAT" not in old.flags:
        raise Refused(_UNSUPPORTED, "TIME_FLOAT cannot be added later")
    if conflict := _conflict_among(flags, _is_new(old)):
        raise Refused(_UNSUPPORTED, conflict)
    return sorted_flags(flags)


def _conflict_among(flags: set[str], is_new: bool) -> str:
    """Return why the flags do not go together, if they do not, in the words that scripts match."""
    repeats = sorted_flags(flags.intersection(REPEATS))
    if len(repeats) > 1:
        start = "Reservation has" if is_new else "Cannot update reservation to have"
        return f"{start} multiple reoccurring flags: {' and '.join(repeats)} exclude each other"
    if repeats and "TIME_FLOAT" in flags:
        return f"Reservation request has mutually exclusive flags: {repeats[0]} and TIME_FLOAT"
    if flags & _REPLACING_FLAGS and flags & {"STATIC", "MAINT"}:
        return "REPLACE and REPLACE_DOWN flags cannot be used with STATIC_ALLOC or MAINT flags"
    if "FORCE_START" in flags and not repeats:
        return "FORCE_START flag requires a reoccuring reservation"
    return ""


def _change_access_list(old: Names, words: Names, message: str) -> Names:
    """Plain words replace the list. A sign moves a name one step: from denied to unlisted to allowed, or back."""
    for word in words:
        if not re.fullmatch(r"[-+]?[^-+,][^,]*", word):
            raise Refused(BAD_RESERVATION, f"'{word}' is not a name")
    is_relative = any(word.startswith(("+", "-")) for word in words)
    entries = dict.fromkeys(old if is_relative else ())
    for word in dict.fromkeys(words):
        name = word.lstrip("+-")
        entry = f"-{name}" if word.startswith("-") else name
        opposite = name if word.startswith("-") else f"-{name}"
        if opposite in entries:
            del entries[opposite]
        else:
            entries[entry] = None
    denied = [entry for entry in entries if entry.startswith("-")]
    if 0 < len(denied) < len(entries):
        raise Refused(message, f"a list either allows or denies, and {','.join(entries)} would do both")
    return tuple(entries)


def _check_access_lists(cluster: ClusterState, record: Reservation, changes: ReservationChanges) -> None:
    """Names are checked only in the lists that change, and only where the cluster keeps such names."""
    if not any(getattr(record, name) for name in ACCESS_LISTS):
        detail = "Either Users/Groups, AllowedPartitions, QOS and/or Accounts must be specified"
        raise Refused("Reservation request lacks users, groups or accounts", detail)
    if record.users and record.groups:
        message = "Reservations can't have users and groups specified, only one or the other"
        raise Refused(message, "Users and Groups are mutually exclusive")
    if any(name.startswith("-") for name in record.groups):
        raise Refused("Invalid group id", "a group can be taken off the list, but not denied")
    assoc_mgr = cluster.assoc_mgr
    if changes.accounts and "associations" in cluster.settings.enforce:
        accounts = {association.account for association in assoc_mgr.associations.values()}
        _require_known(record.accounts, accounts, BAD_ACCOUNT)
    if changes.qos and assoc_mgr.in_use:
        _require_known(record.qos, assoc_mgr.qos, BAD_QOS)
    if changes.partitions and cluster.node_table.partitions:
        _require_known(record.partitions, cluster.node_table.partitions, BAD_PARTITION)


def _require_known(access_list: Names, known: Collection[str], message: str) -> None:
    for entry in access_list:
        name = entry.lstrip("-")
        if name not in known:
            raise Refused(message, f"there is no {name}")


def _check_resources(cluster: ClusterState, changes: ReservationChanges) -> None:
    node_table = cluster.node_table
    if changes.partition == "":
        raise Refused(BAD_PARTITION, "Reservation partition cannot be removed")
    if changes.partition is not None and changes.partition not in node_table.partitions:
        raise Refused(BAD_PARTITION, f"there is no partition '{changes.partition}'")
    if (changes.cores or changes.cores_per_node or changes.gres or changes.gres_per_node) and cluster.rules.whole_cpus:
        raise Refused(_UNSUPPORTED, "parts of nodes need SelectType=select/cons_tres")
    if unknown_licenses := set(changes.licenses or ()) - cluster.licenses.total.counters.keys():
        raise Refused(BAD_LICENSE, f"there is no licence {min(unknown_licenses)}")
    for counts in (changes.gres or {}, changes.gres_per_node or {}):
        for name_and_type, count in counts.items():
            name, _, _ = name_and_type.partition(":")
            if not count or name not in node_table.device_names or name in SHARED_GRES:
                detail = f"{name_and_type}={count} is not a number of whole devices that this cluster has"
                raise Refused(BAD_GRES, detail)
    try:
        features = parse_constraint(changes.features or "").names
    except ValueError as error:
        raise Refused(_BAD_FEATURES, str(error)) from None
    if unknown_features := features - node_table.features:
        raise Refused(NOT_AVAILABLE, f"no node has {min(unknown_features)}")


def _change_times(now: float, record: Reservation, changes: ReservationChanges) -> Reservation:
    """A new start moves the end with it, except the EndTime of a floating reservation."""
    is_new = _is_new(record)
    floating = "TIME_FLOAT" in record.flags
    if not all(0 <= time <= MAX_TIMESTAMP for time in (changes.start or 0, changes.end or 0)):  # NaN fails this too
        raise Refused(_BAD_TIME, "it is out of range")
    if changes.duration_change and (is_new or changes.end is not None or changes.duration is not None):
        raise Refused(_BAD_TIME, "Duration+= and Duration-= change an existing reservation, and take no other end")
    if is_new and (changes.start is None or (changes.end is None and not changes.duration)):
        raise Refused(_BAD_TIME, "it needs a StartTime, and an EndTime or a Duration")

    start = now + record.start_offset if floating else record.start
    if changes.start is not None and changes.start != record.start:
        if not is_new and not floating and record.start <= now < record.end:
            raise Refused("Reservation already started")
        if changes.start < now - _MAX_START_IN_PAST and "FORCE_START" not in record.flags:
            raise Refused(_BAD_TIME, "its start is in the past")
        start = max(changes.start, now) if floating else changes.start

    if changes.end is not None and changes.duration is not None and abs(start + changes.duration - changes.end) >= 1:
        raise Refused(_BAD_TIME, "StartTime + Duration does not equal EndTime")

    has_duration = record.has_duration
    if changes.end is not None:
        end = changes.end
        has_duration = False
    elif changes.duration is not None:
        end = start + changes.duration
        has_duration = True
    elif floating and not has_duration:
        end = record.end
    else:
        end = start + (record.end - record.start)
    end += changes.duration_change

    is_over = end <= now and set(record.flags).isdisjoint(REPEATS)
    if end > MAX_TIMESTAMP:
        raise Refused(_BAD_TIME, "it is out of range")
    if end < start or (is_new and (end == start or is_over)):
        raise Refused(_BAD_TIME, "it would end before it starts, or in the past")
    start_offset = round(start - now) if floating else 0
    return replace(record, start=start, end=end, has_duration=has_duration, start_offset=start_offset)
