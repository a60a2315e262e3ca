"""`scontrol create`, `update` and `delete` of reservations."""

import re
from collections.abc import Callable
from typing import Any

from batchyard.cli.common import query
from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import CommandRejected, Pairs, ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers
from batchyard.client.values import at_least, groups, text, users, words
from batchyard.client.views.context import group_name, user_name
from batchyard.client.views.escaping import printable
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import parse_duration, parse_seconds
from batchyard.sched.model.replies import Done, Refused
from batchyard.sched.model.reservations import (
    RESERVATION_FLAGS,
    Counts,
    CreateReservation,
    DeleteReservation,
    Names,
    ReservationChanges,
    ReservationList,
    UpdateReservation,
)

Fields = dict[str, Any]  # of Changes
_YEAR = 365 * 86400  # what UNLIMITED stands for
_FLAGS = {flag: flag for flag in RESERVATION_FLAGS} | {
    "MAINTENANCE": "MAINT",
    "STATIC_ALLOC": "STATIC",
    "LICENSE_ONLY": "ANY_NODES",
}


def _count(value: str) -> int:
    return at_least(0)(str(at_least(0)(value[:-1]) * 1024) if value[-1:] in ("k", "K") else value)


def _duration(value: str) -> int:
    return 0 if re.fullmatch(r"0[-:0]*", value) else parse_duration(value) or _YEAR


def _minutes(value: str) -> int:
    return _duration(value) if value and parse_seconds(value) else 0


def _split(word: str) -> tuple[str, str]:
    return (word[0], word[1:]) if word.startswith(("+", "-")) else ("", word)


def _list(field: str, spelling: Callable[[str], str] = str) -> Callable[[str, str], Fields]:
    def parse(value: str, sign: str) -> Fields:
        signed = [(own or sign, name) for own, name in map(_split, words(value))]
        if (sign and not signed) or not all(name for _, name in signed):
            raise ValueError("a sign needs a name")
        return {field: tuple(own + spelling(name) for own, name in signed)}

    return parse


def _nodes(value: str, sign: str) -> Fields:
    if value.upper() == "ALL" and not sign:
        return {"nodes": ("ALL",)}
    pieces = map(_split, re.split(r",(?=[-+])", text(value)))
    nodes = tuple((own or sign) + name for own, hosts in pieces for name in hostlist.expand(hosts))
    if sign and not nodes:
        raise ValueError("a sign needs a name")
    return {"nodes": nodes}


def _flags(value: str, sign: str) -> Fields:
    fields: Fields = {"flags": ()}
    for own, word in map(_split, words(value)):
        name, equals, time = word.partition("=")
        if not (spelt := match_abbreviation(name, _FLAGS)) or (equals and spelt != "PURGE_COMP"):
            raise ValueError(f"{word} is not a flag")
        fields["flags"] += ((own or sign) + _FLAGS[spelt],)
        fields |= {"purge_after": _minutes(time)} if equals else {}
    return fields


def _licenses(value: str) -> Counts:
    return {name: _count(count or "1") for name, _, count in (w.replace("=", ":").partition(":") for w in words(value))}


def _tres(value: str, per_node: bool) -> Fields:
    fields: Fields = {}
    suffix = "_per_node" * per_node
    for word in words(value):
        name, equals, count = word.partition("=")
        kind, _, which = name.partition("/")
        if kind.lower() == "bb":
            raise unsupported(word, query.NO_BURST_BUFFERS)
        single = {"cpu": f"cores{suffix}", "node": "" if per_node else "node_count"}.get(name.lower())
        several = {"gres": f"gres{suffix}", "license": "" if per_node else "licenses"}.get(kind.lower())
        if single and equals:
            fields[single] = _count(count)
        elif several and which:
            fields.setdefault(several, {})[which] = _count(count or "1")
        else:
            others = "" if per_node else ", node=N or license/NAME=N"
            raise ValueError(f"{word} is not cpu=N, gres/NAME[:TYPE]=N{others}")
    return fields


_SIGNED: dict[str, Callable[[str, str], Fields]] = {
    "Accounts": _list("accounts", str.lower),
    "AllowedPartitions": _list("partitions"),
    "Flags": _flags,
    "Groups": _list("groups", lambda name: group_name(groups(name)[0])),
    "Nodes": _nodes,
    "QOS": _list("qos", str.lower),
    "Users": _list("users", lambda name: user_name(users(name)[0])),
}
_SIGNED["NodeList"] = _SIGNED["Nodes"]
_PLAIN: dict[str, Callable[[str], Fields]] = {
    "CoreCnt": lambda value: {"cores": _count(value)},
    "Comment": lambda value: {"comment": text(value)},
    "Duration": lambda value: {"duration": _duration(value)},
    "EndTime": lambda value: {"end": parsers.point_in_time(value)},
    "Features": lambda value: {"features": parsers.constraint(value)},
    "Licenses": lambda value: {"licenses": _licenses(value)},
    "MaxStartDelay": lambda value: {"max_start_delay": _minutes(value)},
    "NodeCnt": lambda value: {"node_count": _count(value)},
    "PartitionName": lambda value: {"partition": text(value)},
    "StartTime": lambda value: {"start": parsers.point_in_time(value)},
    "TRES": lambda value: _tres(value, per_node=False),
    "TRESPerNode": lambda value: _tres(value, per_node=True),
}
_PLAIN |= {"CoreCount": _PLAIN["CoreCnt"], "NodeCount": _PLAIN["NodeCnt"]}
_NEEDED: tuple[tuple[Names, str], ...] = (
    (("start",), "A start time must be given."),
    (("end", "duration"), "An end time or duration must be given."),
)


def _changes(pairs: Pairs) -> ReservationChanges:
    fields: Fields = {}
    for key, value in sorted(pairs, key=lambda pair: pair[0].upper().startswith("TRES")):  # which overrides the others
        word, sign = (key[:-1], key[-1]) if key.endswith(("+", "-")) else (key, "")
        name = match_abbreviation(word, [*_SIGNED, *_PLAIN, "BurstBuffer"])
        if name == "BurstBuffer":
            raise unsupported(name, query.NO_BURST_BUFFERS)
        if not name or (sign and name not in _SIGNED):
            raise Failure(f"Unknown parameter {key}={value}")
        try:
            new = _SIGNED[name](value, sign) if name in _SIGNED else _PLAIN[name](value)
        except ValueError as error:
            raise Failure(f"Invalid {name} value: {error}") from None
        fields |= {
            field: fields.get(field, ()) + each if isinstance(each, tuple) else each for field, each in new.items()
        }
    return ReservationChanges(**fields)


def create(session: ScontrolSession, name: str, pairs: Pairs) -> None:
    changes = _changes(pairs)
    for fields, message in _NEEDED:
        if all(getattr(changes, field) is None for field in fields):
            raise Failure(f"{message}  No reservation created.")
    with session.reported_as("Error creating the reservation"):
        made = session.context().rpc.call(CreateReservation(text(name), changes), ReservationList).reservations[0]
    write_lines([printable(f"Reservation created: {made.record.name}")])


def update(session: ScontrolSession, name: str, pairs: Pairs) -> None:
    skip = any(key.lower() == "skip" for key, _ in pairs)
    if not pairs or (skip and len(pairs) > 1):
        raise CommandRejected("Skip goes with no other change" if skip else "No changes specified")
    call = DeleteReservation(text(name), skip) if skip else UpdateReservation(text(name), _changes(pairs))
    with session.reported_as("slurm_update error"):
        try:
            session.context().rpc.call(call, Done)
        except Refused as refused:
            session.console.say_unprefixed(f"Error updating the reservation: {refused.message}")
            raise
    write_lines(["Reservation updated."])


def delete(session: ScontrolSession, name: str) -> None:
    session.order(DeleteReservation(text(name)), f"delete_reservation ReservationName={name}")
