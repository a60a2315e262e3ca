"""What each of sacctmgr's KEY=VALUE settings does to a record.

`SETTERS` has a function for each kind of record and key. It takes the record and the option, and returns the fields
that change, or raises ValueError. The value -1 clears any setting.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.sizes import parse_amount
from batchyard.conf.values.times import parse_seconds
from batchyard.sched.model.accounts import PARENT_SHARES, Account, AdminLevel, Association, EditOption, Qos, User
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.tres import BUILT_IN_TRES
from batchyard.sched.state.accounting_database import apply_list_changes, is_list_change

RecordT = TypeVar("RecordT", Association, Qos, Account, User)
FieldChanges = dict[str, Any]
Setter = Callable[[Any, EditOption], FieldChanges]

INVALID_ARGUMENT = "Invalid argument"

_GROUP_LIMITS = ("GrpJobs", "GrpJobsAccrue", "GrpSubmitJobs", "GrpTRES", "GrpTRESMins", "GrpTRESRunMins", "GrpWall")
_JOB_COUNT_LIMITS = ("MaxJobs", "MaxJobsAccrue", "MaxSubmitJobs")
_PER_JOB_LIMITS = ("MaxTRES", "MaxTRESMins", "MaxTRESPerNode", "MaxWall")
_PER_USER_AND_ACCOUNT_LIMITS = tuple(
    f"{name}Per{scope}" for name in (*_JOB_COUNT_LIMITS, "MaxTRES", "MaxTRESRunMins") for scope in ("User", "Account")
)
ASSOCIATION_LIMITS = (*_GROUP_LIMITS, "MinPrioThreshold", *_JOB_COUNT_LIMITS, *_PER_JOB_LIMITS)
QOS_LIMITS = (*_GROUP_LIMITS, "MinPrioThreshold", *_PER_JOB_LIMITS, *_PER_USER_AND_ACCOUNT_LIMITS, "MinTRES")
QOS_FLAGS = (  # in the order in which they are shown
    "DenyOnLimit",
    "EnforceUsageThreshold",
    "PartitionMinNodes",
    "PartitionMaxNodes",
    "PartitionTimeLimit",
    "RequiresReservation",
    "OverPartQOS",
    "NoReserve",
    "NoDecay",
    "Relative",
    "UsageFactorSafe",
)

_PREEMPT_ACTIONS = ("cancel", "requeue", "suspend")
_ADMIN_LEVELS = {
    "None": AdminLevel.NONE,
    "Operator": AdminLevel.OPERATOR,
    "Administrator": AdminLevel.ADMINISTRATOR,
    "SuperUser": AdminLevel.ADMINISTRATOR,
}
_MAX_COUNT = 2**32 - 3
_MAX_VALUE_QUOTED = 100  # characters
_MAX_TRES_AMOUNT = 2**64 - 16
_TRES_ITEM = re.compile(
    r"(?P<name>[a-z]+(?:/[\w:.@+-]{1,200}?)?)(?:(?P<sign>[+-]?)=|:)(?P<digits>-1|[0-9.]{1,40})(?P<suffix>[kmgtp]?)b?",
    re.ASCII,
)


def apply_settings(record: RecordT, options: Iterable[EditOption]) -> RecordT:
    """Return the record with those of the settings applied that are for its kind, or raise Refused."""
    setters = SETTERS[type(record)]
    for option in options:
        if option.key not in setters:
            continue
        try:
            record = replace(record, **setters[option.key](record, option))
        except ValueError as error:
            raise Refused(_bad_value_message(option), str(error)) from None
    return record


def _bad_value_message(option: EditOption) -> str:
    """Slurm's words, which scripts match."""
    if "Wall" in option.key:
        return f"Bad {option.key} time format"
    if option.key == "PreemptMode":
        return "Bad Preempt Mode given"
    return f"Invalid value for {option.key} ({option.value[:_MAX_VALUE_QUOTED]})"


def parse_raw_usage(options: Iterable[EditOption]) -> float | None:
    """Return the value of the last RawUsage, if there is one."""
    given = [option for option in options if option.key == "RawUsage"]
    try:
        return _parse_factor(given[-1].value) if given else None
    except ValueError as error:
        raise Refused(_bad_value_message(given[-1]), str(error)) from None


def has_settings_for(kind: type, options: Iterable[EditOption]) -> bool:
    return any(option.key in SETTERS[kind] for option in options)


# Values


def split_list(text: str) -> list[str]:
    """Split at commas, and drop quotes, empty items and repeats."""
    items = (item.strip(" '\"") for item in text.split(","))
    return list(dict.fromkeys(item for item in items if item))


def parse_name(text: str) -> str:
    """Accept only a name that can stand in a list, in a dump and in a parsable listing."""
    if not (re.fullmatch(r"""[^\s,:=|'"#+*-][^\s,:=|'"]{0,254}""", text) and text.isprintable()):
        raise ValueError(f"{text!r} cannot be a name")
    return text


def _parse_lower_name(text: str) -> str:
    return parse_name(text.lower())


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > _MAX_COUNT:
        raise ValueError(f"{text!r} is not a whole number up to {_MAX_COUNT}")
    return int(text)


def _parse_factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}\.?[0-9]*|\.[0-9]+", text):
        raise ValueError(f"{text!r} is not a number from 0 up")
    return float(text)


def _parse_minutes(text: str) -> int:
    return (parse_seconds(text) + 59) // 60


def _parse_grace_time(text: str) -> int:
    """A bare number is seconds here, and not minutes as in other times."""
    return _parse_count(text) if text.isdecimal() else parse_seconds(text)


def _parse_free_text(text: str) -> str:
    """A dump could not quote a text that has both kinds of quote."""
    if len(text) > 1024 or not text.isprintable() or ("'" in text and '"' in text):
        raise ValueError("write at most 1024 printable characters, with one kind of quote")
    return text


def _parse_description(text: str) -> str:
    return _parse_free_text(text).lower()


def _parse_shares(text: str) -> int | None:
    if text.lower() == "parent" or _parse_count(text) == PARENT_SHARES:
        return None
    return _parse_count(text)


def _parse_choice(word: str, choices: Iterable[str]) -> str:
    """Return the one choice that the word abbreviates."""
    matches = [choice for choice in choices if word and choice.lower().startswith(word.lower())]
    if len(matches) != 1:
        raise ValueError(f"{word!r} is not one of {', '.join(choices)}")
    return matches[0]


def _parse_admin_level(text: str) -> AdminLevel:
    return _ADMIN_LEVELS[_parse_choice(text, _ADMIN_LEVELS)]


def _parse_preempt_mode(text: str) -> tuple[str, ...]:
    choices = (*_PREEMPT_ACTIONS, "cluster", "off", "priority", "within")
    modes = {_parse_choice(word, choices) for word in split_list(text)}
    if len(modes.intersection(_PREEMPT_ACTIONS)) > 1:
        raise ValueError(f"choose one of {', '.join(_PREEMPT_ACTIONS)}")
    return tuple(mode for mode in ("within", "priority", *_PREEMPT_ACTIONS) if mode in modes)


def _means_unset(text: str) -> bool:
    return text.lower() in ("-1", "", "unlimited", "infinite")


def _parse_scalar(option: EditOption, parse: Callable[[str], Any], unset: Any = None) -> Any:
    if option.sign:
        raise ValueError(f"Invalid operator '{option.sign}='")
    return unset if _means_unset(option.value) else parse(option.value)


def _parse_list(option: EditOption, parse: Callable[[str], str]) -> tuple[str, ...]:
    """Give each item its sign: `KEY+=x,y` is `KEY=+x,+y`."""
    if option.value == "-1":
        return ()
    items = []
    for word in split_list(option.value):
        if is_list_change(word):
            items.append(word[0] + parse(word[1:]))
        else:
            items.append(option.sign + parse(word))
    return tuple(items)


# Lists of TRES


def update_tres_amounts(old: dict[str, Amount], text: str, default_sign: str) -> dict[str, Amount]:
    """Apply a list such as `cpu=4,mem+=2G,node=-1`. A TRES that it does not name keeps its amount."""
    limit = dict(old)
    for item in text.lower().split(","):
        match = _TRES_ITEM.fullmatch(item.strip())
        if not match:
            raise ValueError(f"{item!r} is not TRES=AMOUNT")
        name = match["name"]
        if name not in BUILT_IN_TRES and not name.startswith(("gres/", "license/")):
            raise ValueError(f"no TRES known by type {name}: use cpu, mem, node, billing, gres/NAME or license/NAME")
        if match["digits"] == "-1":
            limit.pop(name, None)
            continue
        amount = _parse_tres_amount(name, match["digits"], match["suffix"])
        sign = match["sign"] or default_sign
        if sign == "+":
            amount = limit.get(name, 0) + amount
        elif sign == "-":
            amount = limit.get(name, 0) - amount
        amount = max(0, min(amount, _MAX_TRES_AMOUNT))
        limit[name] = int(amount) if amount == int(amount) else amount
    return limit


def _parse_tres_amount(name: str, digits: str, suffix: str) -> Amount:
    amount = int(digits) if digits.isdecimal() else parse_amount(digits)
    if suffix:
        amount *= 1024 ** ("kmgtp".index(suffix) + 1)
        if name in ("mem", "vmem"):  # the amount is now in bytes, and is kept in MiB
            return (int(amount) + 2**20 - 1) // 2**20
    if amount != int(amount) and not name.startswith(("gres/", "license/")):
        raise ValueError(f"{name} is counted in whole numbers")
    return amount


def limited_tres_names(text: str) -> list[str]:
    """Return the names to which a list of TRES gives an amount."""
    matches = (_TRES_ITEM.fullmatch(item.strip()) for item in text.lower().split(","))
    return [match["name"] for match in matches if match and match["digits"] != "-1"]


# Setters


def _scalar_setter(field: str, parse: Callable[[str], Any], unset: Any = None) -> Setter:
    return lambda _, option: {field: _parse_scalar(option, parse, unset)}


def _list_setter(field: str, parse: Callable[[str], str]) -> Setter:
    def setter(record: Any, option: EditOption) -> FieldChanges:
        items = _parse_list(option, parse)
        if not items and not option.sign:
            return {field: ()}
        return {field: apply_list_changes(getattr(record, field), items)}

    return setter


def _set_limit(record: Association | Qos, option: EditOption) -> FieldChanges:
    limit: dict[str, Amount] = {}
    if "TRES" not in option.key:
        number = _parse_scalar(option, _parse_minutes if "Wall" in option.key else _parse_count)
        if number is not None:
            limit = {"": number}
    elif not _means_unset(option.value):
        limit = update_tres_amounts(record.limits.get(option.key, {}), option.value, option.sign)
    limits = record.limits | {option.key: limit}
    return {"limits": {name: amounts for name, amounts in limits.items() if amounts}}


def _set_qos_list(association: Association, option: EditOption) -> FieldChanges:
    """An association that has no list of its own keeps only the changes, so that it follows its parent's list."""
    items = _parse_list(option, _parse_lower_name)
    if not items and not option.sign:
        return {"qos": ()}
    old_and_new = (*association.qos, *items)
    if association.parent and all(map(is_list_change, old_and_new)):
        last_change_by_name = {item[1:]: item for item in old_and_new}
        return {"qos": tuple(sorted(last_change_by_name.values()))}
    own_list = tuple(item for item in association.qos if not is_list_change(item))
    own_list = apply_list_changes(own_list, items)
    if not own_list and association.parent:  # an empty list would bring back all of the parent's
        return {"qos": tuple(item for item in items if item.startswith("-"))}
    return {"qos": own_list}


def _set_account_flags(_: Account, option: EditOption) -> FieldChanges:
    users_coordinate = _parse_choice(option.value, ("UsersAreCoords", "NoUsersAreCoords")) == "UsersAreCoords"
    if option.sign == "-":
        users_coordinate = not users_coordinate
    return {"users_coordinate": users_coordinate}


SETTERS: dict[type, dict[str, Setter]] = {
    Association: {
        "Fairshare": _scalar_setter("shares", _parse_shares, 1),
        "Priority": _scalar_setter("priority", _parse_count),
        "QOS": _set_qos_list,
        "DefaultQOS": _scalar_setter("default_qos", _parse_lower_name, ""),
        **dict.fromkeys(ASSOCIATION_LIMITS, _set_limit),
        "Comment": _scalar_setter("comment", _parse_free_text, ""),
    },
    Qos: {
        "Description": _scalar_setter("description", _parse_description, ""),
        "Flags": _list_setter("flags", lambda word: _parse_choice(word, QOS_FLAGS)),
        "GraceTime": _scalar_setter("grace_time", _parse_grace_time, 0),
        "LimitFactor": _scalar_setter("limit_factor", _parse_factor),
        "Priority": _scalar_setter("priority", _parse_count, 0),
        "Preempt": _list_setter("preempt", _parse_lower_name),
        "PreemptMode": _scalar_setter("preempt_mode", _parse_preempt_mode, ()),
        "PreemptExemptTime": _scalar_setter("preempt_exempt_time", parse_seconds),
        "UsageFactor": _scalar_setter("usage_factor", _parse_factor, 1.0),
        "UsageThreshold": _scalar_setter("usage_threshold", _parse_factor),
        **dict.fromkeys(QOS_LIMITS, _set_limit),
    },
    Account: {
        "Description": _scalar_setter("description", _parse_description, ""),
        "Organization": _scalar_setter("organization", _parse_description, ""),
        "Flags": _set_account_flags,
    },
    User: {
        "AdminLevel": _scalar_setter("level", _parse_admin_level, AdminLevel.NONE),
        "DefaultWCKey": _scalar_setter("default_wckey", _parse_lower_name, ""),
        "WCKeys": _list_setter("wckeys", _parse_lower_name),
    },
}
