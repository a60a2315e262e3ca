"""Durations and points in time, in the forms that Slurm reads and prints, and times that recur.

Points in time are Unix timestamps. Dates and times of day are local.
"""

import os
import re
import time
from datetime import date, datetime, timedelta
from math import inf
from typing import NamedTuple

from batchyard.conf.values.integers import check_range, divide_rounding_up, parse_whole_number

MAX_TIMESTAMP = 253402128000  # the end of the year 9999, in any time zone
REPEATS = ("HOURLY", "DAILY", "WEEKDAY", "WEEKEND", "WEEKLY")  # the flags that make a reservation recur

_MINUTE = 60
_HOUR = 3600
_DAY = 86400
_UNLIMITED = ("unlimited", "infinite", "-1")
_UNITS = {"seconds": 1, "minutes": _MINUTE, "hours": _HOUR, "days": _DAY, "weeks": 7 * _DAY}
_SHORT_UNITS = {"secs": 1, "mins": _MINUTE, "hrs": _HOUR}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_NAMED_DAYS = {"today": 0, "tomorrow": 1}
_NEARBY_DAY_FORMATS = {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M"}  # by the days from today
_PERIOD_DAYS = {"DAILY": 1, "WEEKLY": 7}
_PERIOD_MONTHS = {"MONTHLY": 1, "QUARTERLY": 3, "YEARLY": 12}
_REPEAT_WEEKDAYS = {"WEEKDAY": range(5), "WEEKEND": range(5, 7)}  # Monday is 0

# These patterns are compiled on first use, since most commands need none of them.
_DURATION = r"(?:(?P<days>[0-9]+)-)?(?P<clock>[0-9]+(?::[0-9]+){0,2})"
_AMOUNT_WITH_UNIT = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+) ?"
_OFFSET_FROM_NOW = r"now(?: ?([+-]) ?([0-9]+) ?([a-z]*))?"
_TIME_OF_DAY = (
    rf"(?:(?P<named>{'|'.join(_NAMED_HOURS)})"
    r"|(?P<hour>[0-9]{1,2})(?=:| ?[ap]m)(?::(?P<minute>[0-9]{1,2})(?::(?P<second>[0-9]{1,2}))?)?"
    r"(?: ?(?P<meridiem>[ap]m))?)"
)
_DATES = (
    rf"(?P<named_day>{'|'.join(_NAMED_DAYS)})",
    r"(?P<year>[0-9]{4})-(?P<month>[0-9]{1,2})-(?P<day>[0-9]{1,2})",
    r"(?P<month>[0-9]{1,2})[/.](?P<day>[0-9]{1,2})(?:[/.](?P<year>[0-9]{2}|[0-9]{4}))?",
    r"(?P<month>[0-9]{2})(?P<day>[0-9]{2})(?P<year>[0-9]{2})?",
)


# Durations


def parse_duration(text: str) -> int | None:
    """A time limit in seconds, rounded up to a minute. None is no limit, and so is a limit of zero."""
    if text.lower() in _UNLIMITED:
        return None
    minutes = divide_rounding_up(parse_seconds(text), _MINUTE)
    return check_range(minutes * _MINUTE) or None


def parse_seconds(text: str) -> int:
    """Read M, M:S, H:M:S, D-, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(_DURATION, f"{text}0" if text.endswith("-") else text)
    if not match:
        raise ValueError(f"{text!r} is not a duration: write {_suggest_duration(text)}")
    fields = [parse_whole_number(field) for field in match["clock"].split(":")]
    starts_with_hours = bool(match["days"]) or len(fields) == 3
    units = (_HOUR, _MINUTE, 1) if starts_with_hours else (_MINUTE, 1)
    seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
    days = parse_whole_number(match["days"] or "0")
    return check_range(days * _DAY + seconds)


def format_duration(seconds: float | None) -> str:
    """`1-02:03:04` or `00:05:00`, as scontrol and sacct print it."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(int(seconds), 0), _DAY)
    clock = f"{rest // _HOUR:02}:{rest // _MINUTE % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def format_elapsed(seconds: float | None) -> str:
    """`1-02:03:04`, `1:02:03` or `5:00`, as squeue prints it."""
    return format_duration(seconds).removeprefix("00:").removeprefix("0")


def _unit_seconds(word: str) -> int | None:
    """The length of the first unit whose name starts with this word."""
    for name, seconds in (_UNITS | _SHORT_UNITS).items():
        if name.startswith(word):
            return seconds
    return None


def _suggest_duration(text: str) -> str:
    """Slurm's spelling of a duration such as `2h` or `1d 12h`, or else a list of the valid forms."""
    valid_forms = "MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]"
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_AMOUNT_WITH_UNIT}){{1,5}}", text):
        return valid_forms
    total = 0.0
    for amount, word in re.findall(_AMOUNT_WITH_UNIT, text):
        unit = _unit_seconds(word)
        if unit is None:
            return valid_forms
        total += float(amount) * unit
    return format_elapsed(round(total))


# Points in time


def parse_time(text: str, now: float, past: bool = False) -> float:
    """A point in time. What the text leaves out is chosen to lie ahead, or with `past`, today or this past year."""
    words = text.strip().lower()
    try:
        if offset := re.fullmatch(_OFFSET_FROM_NOW, words):
            sign, amount, unit = offset.groups("")
            timestamp = now + _offset_seconds(sign, amount, unit)
        elif unix_time := re.fullmatch("uts([0-9]{1,12})", words):
            timestamp = int(unix_time[1])
        else:
            timestamp = _parse_calendar_time(words, datetime.fromtimestamp(now), past).timestamp()
        if not -_DAY <= timestamp <= MAX_TIMESTAMP:
            raise ValueError("it is out of range")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a time: {error}") from None
    return max(timestamp, 0.0)


def format_time(timestamp: float) -> str:
    """Local time, in the style that this process's SLURM_TIME_FORMAT names."""
    return format_time_in_style(timestamp, os.environ.get("SLURM_TIME_FORMAT", ""), time.time())


def format_time_in_style(timestamp: float, style: str, now: float) -> str:
    """Local time. The style is a value of SLURM_TIME_FORMAT: `relative`, a strftime format, or else the standard."""
    local = time.localtime(min(timestamp, MAX_TIMESTAMP))
    if style == "relative":
        style = _relative_format(date(local.tm_year, local.tm_mon, local.tm_mday), date.fromtimestamp(now))
    return time.strftime(style if "%" in style else "%Y-%m-%dT%H:%M:%S", local)


def _relative_format(day: date, today: date) -> str:
    distance = (day - today).days
    if distance in _NEARBY_DAY_FORMATS:
        return _NEARBY_DAY_FORMATS[distance]
    if day.year != today.year:
        return "%-d %b %Y"
    return "%a %H:%M" if 1 < distance < 7 else "%-d %b %H:%M"


def _offset_seconds(sign: str, amount: str, unit_name: str) -> int:
    unit = _unit_seconds(unit_name)
    if unit is None:
        raise ValueError(f"the units are {', '.join(_UNITS)}")
    seconds = parse_whole_number(amount or "0") * unit
    return -seconds if sign == "-" else seconds


def _parse_calendar_time(words: str, now: datetime, past: bool) -> datetime:
    """Read times of day and dates, in any order. As in Slurm, the last of each kind counts."""
    time_of_day = None
    day = None
    position = 0
    while position < len(words) or not (time_of_day or day):
        part = _next_part(words, position)
        position = part.end()
        if "hour" in part.groupdict():
            time_of_day = part
        else:
            day = part

    moment = datetime(now.year, now.month, now.day)
    if time_of_day:
        moment = _at_time_of_day(moment, time_of_day)
    if not day:
        return moment if past or moment > now else moment + timedelta(days=1)
    if "named_day" in day.groupdict():
        return moment + timedelta(days=_NAMED_DAYS[day["named_day"]])
    return _on_date(moment, day, now, past)


def _next_part(words: str, position: int) -> re.Match[str]:
    """The time of day or the date at this position, which may follow a separator."""
    separator = "[-t ]??" if position else ""
    for form in (_TIME_OF_DAY, *_DATES):
        if match := re.compile(f"{separator} *{form}(?![0-9])").match(words, position):
            return match
    raise ValueError("write HH:MM[:SS], YYYY-MM-DD[THH:MM[:SS]], MM/DD[/YY] or now+COUNT[UNIT]")


def _at_time_of_day(day: datetime, match: re.Match[str]) -> datetime:
    if match["named"]:
        return day.replace(hour=_NAMED_HOURS[match["named"]])
    hour = int(match["hour"])
    if match["meridiem"]:
        if hour > 12:
            raise ValueError("with AM or PM the hour is at most 12")
        hour = hour % 12 + (12 if match["meridiem"] == "pm" else 0)
    return day.replace(hour=hour, minute=int(match["minute"] or 0), second=int(match["second"] or 0))


def _on_date(moment: datetime, match: re.Match[str], now: datetime, past: bool) -> datetime:
    month = int(match["month"])
    day = int(match["day"])
    if match["year"]:
        year = int(match["year"]) + (2000 if len(match["year"]) == 2 else 0)
    elif past:
        # A later day of this month stays in this year, since it may well be the end of a report's window.
        year = now.year - 1 if month > now.month else now.year
    else:
        has_passed = (month, day, moment.time()) < (now.month, now.day, now.time())
        year = now.year + 1 if has_passed else now.year
    return moment.replace(year=year, month=month, day=day)


# Recurrence


class CalendarPeriod(NamedTuple):
    start: float
    end: float


def calendar_period(name: str, now: float) -> CalendarPeriod:
    """The current DAILY, WEEKLY (from Sunday), MONTHLY, QUARTERLY or YEARLY period."""
    today = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if days := _PERIOD_DAYS.get(name):
        start = today - timedelta(days=today.isoweekday() % days)
        return CalendarPeriod(start.timestamp(), (start + timedelta(days=days)).timestamp())
    months = _PERIOD_MONTHS[name]
    this_month = today.year * 12 + today.month - 1
    first_month = this_month - this_month % months
    return CalendarPeriod(_start_of_month(first_month), _start_of_month(first_month + months))


def _start_of_month(months_since_year_0: int) -> float:
    year, month_index = divmod(months_since_year_0, 12)
    return datetime(year, month_index + 1, 1).timestamp()


def next_occurrence(first: float, repeat: str, after: float) -> float:
    """The earliest occurrence that is later than `after`, or inf. `first` itself counts, whatever its weekday.

    Days are local, so the time on the clock stays the same when summer time begins.
    """
    if first > after:
        return first
    if not repeat or after > MAX_TIMESTAMP - 14 * _DAY:
        return inf
    if repeat == "HOURLY":
        return first + ((after - first) // _HOUR + 1) * _HOUR
    step_days = 7 if repeat == "WEEKLY" else 1
    weekdays = _REPEAT_WEEKDAYS.get(repeat, range(7))
    steps_passed = max(1, (after - first) // _DAY // step_days)
    moment = datetime.fromtimestamp(first) + timedelta(days=steps_passed * step_days)
    while moment.timestamp() <= after or moment.weekday() not in weekdays:
        moment += timedelta(days=step_days)
    return moment.timestamp()
