"""`scontrol create`, `update` and `delete` of reservations."""

import re
from collections.abc import Callable
from typing import Any

from batchyard.cli.common import query
from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import CommandRejected, KeyValue, ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers
from batchyard.client.values import at_least, parse_groups, parse_list, parse_text, parse_users
from batchyard.client.views.context import group_name, user_name
from batchyard.client.views.escaping import printable
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import parse_duration, parse_seconds
from batchyard.sched.model.replies import Done
from batchyard.sched.model.reservations import (
    RESERVATION_FLAGS,
    UNLIMITED_DURATION,
    Counts,
    CreateReservation,
    DeleteReservation,
    ReservationChanges,
    ReservationList,
    UpdateReservation,
)

Fields = dict[str, Any]  # new values by field of ReservationChanges

# Each word for a flag, and the flag.
_FLAGS = {flag: flag for flag in RESERVATION_FLAGS} | {
    "MAINTENANCE": "MAINT",
    "STATIC_ALLOC": "STATIC",
    "LICENSE_ONLY": "ANY_NODES",
}

# The field that each TRES sets. A GRES or a license is one entry in its field.
_TRES_FIELDS = {"cpu": "cores", "node": "node_count", "gres": "gres", "license": "licenses"}
_TRES_PER_NODE_FIELDS = {"cpu": "cores_per_node", "gres": "gres_per_node"}


def _parse_count(value: str) -> int:
    """A count may end in k, for 1024."""
    parse = at_least(0)
    if value.endswith(("k", "K")):
        return parse(str(parse(value[:-1]) * 1024))  # The product must be in range too.
    return parse(value)


def _parse_duration(value: str) -> int:
    """Unlike in a time limit, zero is no time at all."""
    if re.fullmatch(r"0[-:0]*", value):
        return 0
    return parse_duration(value) or UNLIMITED_DURATION


def _parse_delay(value: str) -> int:
    """A delay keeps its seconds, as in Slurm. An empty value is no delay."""
    return parse_seconds(value) if value else 0


def _split_sign(word: str, default_sign: str) -> tuple[str, str]:
    """An item's own + or - counts above the sign of its key."""
    if word.startswith(("+", "-")):
        return word[0], word[1:]
    return default_sign, word


def _name_list_parser(field: str, normalize: Callable[[str], str] = str) -> Callable[[str, str], Fields]:
    def parse(value: str, key_sign: str) -> Fields:
        items = [_split_sign(word, key_sign) for word in parse_list(value)]
        if (key_sign and not items) or any(not name for _, name in items):
            raise ValueError("a sign needs a name")
        return {field: tuple(sign + normalize(name) for sign, name in items)}

    return parse


def _parse_nodes(value: str, key_sign: str) -> Fields:
    if value.upper() == "ALL" and not key_sign:
        return {"nodes": ("ALL",)}
    signed_names = []
    for piece in re.split(r",(?=[-+])", parse_text(value)):
        sign, hosts = _split_sign(piece, key_sign)
        signed_names += [sign + name for name in hostlist.expand(hosts)]
    if key_sign and not signed_names:
        raise ValueError("a sign needs a name")
    return {"nodes": tuple(signed_names)}


def _parse_flags(value: str, key_sign: str) -> Fields:
    """Only PURGE_COMP may have a value: how long the reservation may be unused."""
    fields: Fields = {"flags": ()}
    for signed_word in parse_list(value):
        sign, word = _split_sign(signed_word, key_sign)
        abbreviation, equals, delay = word.partition("=")
        name = match_abbreviation(abbreviation, _FLAGS)
        if not name or (equals and name != "PURGE_COMP"):
            raise Failure(f"Error parsing flags {value}: {word} is not a flag")
        fields["flags"] += (sign + _FLAGS[name],)
        if equals:
            fields["purge_after"] = _parse_delay(delay)
    return fields


def _parse_signed_duration(value: str, key_sign: str) -> Fields:
    seconds = _parse_duration(value)
    if not key_sign:
        return {"duration": seconds}
    return {"duration_change": seconds if key_sign == "+" else -seconds}


def _parse_licenses(value: str) -> Counts:
    counts = {}
    for word in parse_list(value):
        name, _, count = word.replace("=", ":").partition(":")
        counts[name] = _parse_count(count or "1")
    return counts


def _parse_tres(value: str, per_node: bool) -> Fields:
    fields: Fields = {}
    fields_by_type = _TRES_PER_NODE_FIELDS if per_node else _TRES_FIELDS
    for word in parse_list(value):
        tres, equals, count = word.partition("=")
        tres_type, _, name = tres.partition("/")
        tres_type = tres_type.lower()
        if tres_type == "bb":
            raise unsupported(word, query.NO_BURST_BUFFERS)
        field = fields_by_type.get(tres_type)
        if field and tres.lower() in ("cpu", "node") and equals:
            fields[field] = _parse_count(count)
        elif field and tres_type in ("gres", "license") and name:
            fields.setdefault(field, {})[name] = _parse_count(count or "1")
        else:
            others = "" if per_node else ", node=N or license/NAME=N"
            raise ValueError(f"{word} is not cpu=N, gres/NAME[:TYPE]=N{others}")
    return fields


# These keys also take += and -=, so their parsers get the value and that sign. Each item of a list goes to the
# controller with its sign before it. Where an abbreviation fits several keys, the first in these two tables counts.
_SIGNED_KEYS: dict[str, Callable[[str, str], Fields]] = {
    "Accounts": _name_list_parser("accounts", str.lower),
    "AllowedPartitions": _name_list_parser("partitions"),
    "Duration": _parse_signed_duration,
    "Flags": _parse_flags,
    "Groups": _name_list_parser("groups", lambda name: group_name(parse_groups(name)[0])),
    "Nodes": _parse_nodes,
    "QOS": _name_list_parser("qos", str.lower),
    "Users": _name_list_parser("users", lambda name: user_name(parse_users(name)[0])),
    "NodeList": _parse_nodes,
}
_PLAIN_KEYS: dict[str, Callable[[str], Fields]] = {
    "CoreCnt": lambda value: {"cores": _parse_count(value)},
    "Comment": lambda value: {"comment": parse_text(value)},
    "EndTime": lambda value: {"end": parsers.point_in_time(value)},
    "Features": lambda value: {"features": parsers.constraint(value)},
    "Licenses": lambda value: {"licenses": _parse_licenses(value)},
    "MaxStartDelay": lambda value: {"max_start_delay": _parse_delay(value)},
    "NodeCnt": lambda value: {"node_count": _parse_count(value)},
    "PartitionName": lambda value: {"partition": parse_text(value)},
    "StartTime": lambda value: {"start": parsers.point_in_time(value)},
    "TRES": lambda value: _parse_tres(value, per_node=False),
    "TRESPerNode": lambda value: _parse_tres(value, per_node=True),
    "CoreCount": lambda value: {"cores": _parse_count(value)},
    "NodeCount": lambda value: {"node_count": _parse_count(value)},
}


def _parse_pair(key: str, value: str) -> Fields:
    sign = key[-1] if key.endswith(("+", "-")) else ""
    name = match_abbreviation(key.removesuffix(sign), [*_SIGNED_KEYS, *_PLAIN_KEYS, "BurstBuffer"])
    if name == "BurstBuffer":
        raise unsupported(name, query.NO_BURST_BUFFERS)
    if not name or (sign and name not in _SIGNED_KEYS):
        raise Failure(f"Unknown parameter {key}={value}")
    try:
        return _SIGNED_KEYS[name](value, sign) if name in _SIGNED_KEYS else _PLAIN_KEYS[name](value)
    except ValueError as error:
        raise Failure(f"Invalid {name} value: {error}") from None


def _parse_changes(pairs: list[KeyValue]) -> ReservationChanges:
    """The lists of a repeated key add up. TRES overrides the other keys, so it is read last."""
    fields: Fields = {}
    for key, value in sorted(pairs, key=lambda pair: pair.key.upper().startswith("TRES")):
        for field, new_value in _parse_pair(key, value).items():
            if isinstance(new_value, tuple):
                fields[field] = fields.get(field, ()) + new_value
            else:
                fields[field] = new_value
    return ReservationChanges(**fields)


def create_reservation(session: ScontrolSession, name: str, pairs: list[KeyValue]) -> None:
    changes = _parse_changes(pairs)
    if changes.start is None:
        raise Failure("A start time must be given.  No reservation created.")
    if changes.end is None and changes.duration is None:
        raise Failure("An end time or duration must be given.  No reservation created.")
    with session.reported_as("Error creating the reservation"):
        reply = session.context().rpc.call(CreateReservation(parse_text(name), changes), ReservationList)
    write_lines([printable(f"Reservation created: {reply.reservations[0].record.name}")])


def update_reservation(session: ScontrolSession, name: str, pairs: list[KeyValue]) -> None:
    """`Skip` ends only the present occurrence of a repeating reservation."""
    skip = any(key.lower() == "skip" for key, _ in pairs)
    if not pairs:
        raise CommandRejected("No changes specified")
    if skip and len(pairs) > 1:
        raise CommandRejected("Skip goes with no other change")
    rpc = (
        DeleteReservation(parse_text(name), skip)
        if skip
        else UpdateReservation(parse_text(name), _parse_changes(pairs))
    )
    with session.reported_as("slurm_update error"):
        session.context().rpc.call(rpc, Done)
    write_lines(["Reservation updated."])


def delete_reservation(session: ScontrolSession, name: str) -> None:
    session.send(DeleteReservation(parse_text(name)), f"delete_reservation ReservationName={name}")
