"""What each of sacctmgr's keys does to a record. A setter gives the fields that change, or raises ValueError."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.accounts import PARENT_SHARES, Account, AdminLevel, Association, EditOption, Qos, User
from batchyard.sched.model.replies import Refused
from batchyard.sched.policy.accounts import tres
from batchyard.sched.policy.accounts.registry import amended

E = TypeVar("E", Association, Qos, Account, User)
Setter = Callable[[Any, EditOption], dict[str, Any]]

INVALID = "Invalid argument"
_SHARED = "GrpJobs GrpJobsAccrue GrpSubmitJobs GrpTRES GrpTRESMins GrpTRESRunMins GrpWall MinPrioThreshold"
_PER_JOB = "MaxTRES MaxTRESMins MaxTRESPerNode MaxWall"
_PER_OWNER = ("MaxJobs", "MaxJobsAccrue", "MaxSubmitJobs", "MaxTRES", "MaxTRESRunMins")
ASSOCIATION_LIMITS = (*_SHARED.split(), *_PER_OWNER[:3], *_PER_JOB.split())
QOS_LIMITS = (
    *_SHARED.split(),
    *_PER_JOB.split(),
    *(f"{name}Per{owner}" for name in _PER_OWNER for owner in ("User", "Account")),
    "MinTRES",
)
QOS_FLAGS = (
    *("DenyOnLimit", "EnforceUsageThreshold", "NoReserve", "PartitionMaxNodes", "PartitionMinNodes", "OverPartQOS"),
    *("PartitionTimeLimit", "RequiresReservation", "NoDecay", "Relative", "UsageFactorSafe"),
)
_ACTIONS = ("cancel", "requeue", "suspend")
_LEVELS = {"None": AdminLevel.NONE, "Operator": AdminLevel.OPERATOR}
_LEVELS |= dict.fromkeys(("Administrator", "SuperUser"), AdminLevel.ADMINISTRATOR)
_LARGEST = 2**32 - 3


def items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (item.strip(" '\"") for item in text.split(",")))))


def checked_name(text: str) -> str:
    """Such a name can stand in a list, a dump and a parsable listing."""
    if not (re.fullmatch(r"""[^\s,:=|'"#+*-][^\s,:=|'"]{0,254}""", text) and text.isprintable()):
        raise ValueError(f"{text!r} cannot be a name")
    return text


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > _LARGEST:
        raise ValueError(f"{text!r} is not a whole number up to {_LARGEST}")
    return int(text)


def factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}\.?[0-9]*|\.[0-9]+", text):
        raise ValueError(f"{text!r} is not a number from 0 up")
    return float(text)


def _minutes(text: str) -> int:
    return -(-parse_seconds(text) // 60)


def _free_text(text: str) -> str:
    if len(text) > 1024 or not text.isprintable() or ("'" in text and '"' in text):
        raise ValueError("write at most 1024 printable characters, with one kind of quote")
    return text


def _description(text: str) -> str:
    return _free_text(text).lower()


def _shares(text: str) -> int | None:
    if text.lower() == "parent" or count(text) == PARENT_SHARES:
        return None
    return count(text)


def _spelt(word: str, names: Iterable[str]) -> str:
    matches = [name for name in names if word and name.lower().startswith(word.lower())]
    if len(matches) != 1:
        raise ValueError(f"{word!r} is not one of {', '.join(names)}")
    return matches[0]


def _cleared(text: str) -> bool:
    return text.lower() in ("-1", "", "unlimited", "infinite")


def _value(term: EditOption, parse: Callable[[str], Any], unset: Any = None) -> Any:
    if term.sign:
        raise ValueError(f"it takes no {term.sign}=")
    return unset if _cleared(term.value) else parse(term.value)


def _field(name: str, parse: Callable[[str], Any], unset: Any = None) -> Setter:
    return lambda _, term: {name: _value(term, parse, unset)}


def _signed(term: EditOption, parse: Callable[[str], str]) -> tuple[str, ...]:
    """`a+=x,y` is `a=+x,+y`."""
    words = [] if term.value == "-1" else items(term.value)
    return tuple(word[0] + parse(word[1:]) if word[0] in "+-" else term.sign + parse(word) for word in words)


def _list(name: str, parse: Callable[[str], str]) -> Setter:
    def setter(entry: Any, term: EditOption) -> dict[str, Any]:
        given = _signed(term, parse)
        return {name: amended(getattr(entry, name), given) if given or term.sign else ()}

    return setter


def _lower_name(text: str) -> str:
    return checked_name(text.lower())


def _limit(entry: Association | Qos, term: EditOption) -> dict[str, Any]:
    if "TRES" in term.key:
        value = {} if _cleared(term.value) else tres.amend(entry.limits.get(term.key, {}), term.value, term.sign)
    else:
        value = _value(term, lambda text: {"": (_minutes if "Wall" in term.key else count)(text)}, {})
    return {"limits": {name: each for name, each in (entry.limits | {term.key: value}).items() if each}}


def _qos_level(entry: Association, term: EditOption) -> dict[str, Any]:
    """One that has no list of its own keeps only its differences, so that it follows its parent's."""
    given = _signed(term, _lower_name)
    if not given and not term.sign:
        return {"qos": ()}
    if not entry.parent or any(item[0] not in "+-" for item in (*entry.qos, *given)):
        whole = amended(tuple(item for item in entry.qos if item[0] not in "+-"), given)
        # An empty list would bring back all of the parent's.
        return {"qos": whole or tuple(item for item in given if item[0] == "-" and entry.parent)}
    return {"qos": tuple(sorted({item[1:]: item for item in (*entry.qos, *given)}.values()))}


def _preempt_mode(text: str) -> tuple[str, ...]:
    modes = {_spelt(word, (*_ACTIONS, "cluster", "off", "priority", "within")) for word in items(text)}
    if len(modes & {*_ACTIONS}) > 1:
        raise ValueError(f"choose one of {', '.join(_ACTIONS)}")
    return tuple(sorted(modes - {"cluster", "off"}))


def _account_flags(_: Account, term: EditOption) -> dict[str, Any]:
    granted = _spelt(term.value, ("UsersAreCoords", "NoUsersAreCoords")) == "UsersAreCoords"
    return {"users_coordinate": granted != (term.sign == "-")}


SETTERS: dict[type, dict[str, Setter]] = {
    Association: {
        "Fairshare": _field("shares", _shares, 1),
        "Priority": _field("priority", count),
        "QOS": _qos_level,
        "DefaultQOS": _field("default_qos", _lower_name, ""),
        **dict.fromkeys(ASSOCIATION_LIMITS, _limit),
        "Comment": _field("comment", _free_text, ""),
    },
    Qos: {
        "Description": _field("description", _description, ""),
        "Flags": _list("flags", lambda word: _spelt(word, QOS_FLAGS)),
        "GraceTime": _field("grace_time", lambda text: count(text) if text.isdecimal() else parse_seconds(text), 0),
        "LimitFactor": _field("limit_factor", factor),
        "Priority": _field("priority", count, 0),
        "Preempt": _list("preempt", _lower_name),
        "PreemptMode": _field("preempt_mode", _preempt_mode, ()),
        "PreemptExemptTime": _field("preempt_exempt_time", parse_seconds),
        "UsageFactor": _field("usage_factor", factor, 1.0),
        "UsageThreshold": _field("usage_threshold", factor),
        **dict.fromkeys(QOS_LIMITS, _limit),
    },
    Account: {
        "Description": _field("description", _description, ""),
        "Organization": _field("organization", _description, ""),
        "Flags": _account_flags,
    },
    User: {
        "AdminLevel": _field("level", lambda text: _LEVELS[_spelt(text, _LEVELS)], AdminLevel.NONE),
        "DefaultWCKey": _field("default_wckey", _lower_name, ""),
        "WCKeys": _list("wckeys", _lower_name),
    },
}


def concerning(kind: type, terms: Iterable[EditOption]) -> list[EditOption]:
    return [term for term in terms if term.key in SETTERS[kind]]


def applied(entry: E, terms: Iterable[EditOption]) -> E:
    """With those of the terms that are for its kind of record."""
    for term in concerning(type(entry), terms):
        try:
            entry = replace(entry, **SETTERS[type(entry)][term.key](entry, term))
        except ValueError as error:
            raise Refused(f"Bad {term.key} value", str(error)) from None
    return entry
