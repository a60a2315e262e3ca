"""Durations and points in time, in the forms that Slurm reads and prints. Dates are in local time."""

import os
import re
import time
from datetime import date, datetime, timedelta
from math import inf

from batchyard.conf.values.integers import check_range, parse_whole_number

_UNLIMITED = ("unlimited", "infinite", "-1")
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_SHORT_UNITS = {"secs": 1, "mins": 60, "hrs": 3600}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_NAMED_DAYS = {"today": 0, "tomorrow": 1}
MAX_TIMESTAMP = 253402128000  # the end of the year 9999, in any time zone

# These are compiled on first use, since most commands need none of them.
_DURATION = r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})"
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+) ?"
_OFFSET = r"now(?: ?([+-]) ?([0-9]+) ?([a-z]*))?"
_CLOCK = (
    rf"(?:(?P<named>{'|'.join(_NAMED_HOURS)})"
    r"|(?<![0-9/.:])(?P<hour>[0-9]{1,2})(?=:| ?[ap]m)(?::(?P<minute>[0-9]{1,2})(?::(?P<second>[0-9]{1,2}))?)?"
    r" ?(?P<half>[ap]m)?)"
)
_DATES = (
    r"(?P<year>[0-9]{4})-(?P<month>[0-9]{1,2})-(?P<day>[0-9]{1,2})",
    r"(?P<month>[0-9]{1,2})[/.](?P<day>[0-9]{1,2})(?:[/.](?P<year>[0-9]{2}|[0-9]{4}))?",
    r"(?P<month>[0-9]{2})(?P<day>[0-9]{2})(?P<year>[0-9]{2})?",
)


def parse_duration(text: str) -> int | None:
    """A time limit in seconds, rounded up to a minute. None is no limit."""
    if text.lower() in _UNLIMITED:
        return None
    return check_range(-(-parse_seconds(text) // 60) * 60) or None


def parse_seconds(text: str) -> int:
    """Reads M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(_DURATION, text)
    if not match:
        raise ValueError(f"{text!r} is not a duration: write {_suggest_duration(text)}")
    fields = [parse_whole_number(field) for field in match[2].split(":")]
    scales = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = sum(field * scale for field, scale in zip(fields, scales, strict=False))
    return check_range(parse_whole_number(match[1] or "0") * 86400 + seconds)


def format_duration(seconds: float | None) -> str:
    """`1-02:03:04` or `00:05:00`, as scontrol and sacct print it."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(int(seconds), 0), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def format_elapsed(seconds: float | None) -> str:
    """`1-02:03:04`, `1:02:03` or `5:00`, as squeue prints it."""
    return format_duration(seconds).removeprefix("00:").removeprefix("0")


def parse_time(text: str, now: float, past: bool = False) -> float:
    """A point in time. What the text leaves out is chosen to lie ahead, or with `past`, today or this past year."""
    words = text.strip().lower()
    try:
        offset = re.fullmatch(_OFFSET, words)
        stamp = now + _offset(*offset.groups("")) if offset else _calendar_time(words, now, past)
        if not -86400 <= stamp <= MAX_TIMESTAMP:
            raise ValueError("it is out of range")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a time: {error}") from None
    return max(stamp, 0.0)


def calendar_period(name: str, now: float) -> tuple[float, float]:
    """The start and end of this DAILY, WEEKLY (from Sunday), MONTHLY, QUARTERLY or YEARLY period."""
    today = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if days := {"DAILY": 1, "WEEKLY": 7}.get(name):
        start = today - timedelta(days=today.isoweekday() % days)
        return start.timestamp(), (start + timedelta(days=days)).timestamp()
    months = {"MONTHLY": 1, "QUARTERLY": 3, "YEARLY": 12}[name]
    first = (today.year * 12 + today.month - 1) // months * months
    start, end = (datetime(month // 12, month % 12 + 1, 1) for month in (first, first + months))
    return start.timestamp(), end.timestamp()


def format_time(stamp: float) -> str:
    """Local time, in the style that SLURM_TIME_FORMAT names."""
    style = os.environ.get("SLURM_TIME_FORMAT", "")
    moment = time.localtime(min(stamp, MAX_TIMESTAMP))
    if style == "relative":
        style = _relative_style(date(*moment[:3]), date.today())
    return time.strftime(style if "%" in style else "%Y-%m-%dT%H:%M:%S", moment)


def _relative_style(day: date, today: date) -> str:
    distance = (day - today).days
    if near := {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M"}.get(distance):
        return near
    if day.year != today.year:
        return "%-d %b %Y"
    return "%a %H:%M" if 1 < distance < 7 else "%-d %b %H:%M"


def _unit(word: str) -> int | None:
    return next((scale for name, scale in (_UNITS | _SHORT_UNITS).items() if name.startswith(word)), None)


def _suggest_duration(text: str) -> str:
    """The right spelling of `2h` or `1d 12h`, or else the forms."""
    words = text.strip().lower()
    if re.fullmatch(f"(?:{_AMOUNT}){{1,5}}", words):
        amounts = [(float(amount), _unit(word) or 0) for amount, word in re.findall(_AMOUNT, words)]
        if all(scale for _, scale in amounts):
            return format_elapsed(round(sum(amount * scale for amount, scale in amounts)))
    return "MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]"


def _offset(sign: str, amount: str, word: str) -> int:
    scale = _unit(word)
    if scale is None:
        raise ValueError(f"the units are {', '.join(_UNITS)}")
    return parse_whole_number(amount or "0") * (-scale if sign == "-" else scale)


def _calendar_time(words: str, now: float, past: bool) -> float:
    current = datetime.fromtimestamp(now)
    clock = re.search(_CLOCK, words)
    moment = datetime(current.year, current.month, current.day, *(_time_of_day(clock) if clock else (0, 0, 0)))
    if clock:
        words = re.sub(r"[-t ]$", "", words[: clock.start()]) + words[clock.end() :].strip()
    if clock and not words:
        moment += timedelta(days=0 if past or moment > current else 1)
    elif words in _NAMED_DAYS:
        moment += timedelta(days=_NAMED_DAYS[words])
    else:
        moment = _on_date(words, moment, current, past)
    return moment.timestamp()


def _time_of_day(clock: re.Match[str]) -> tuple[int, int, int]:
    if clock["named"]:
        return _NAMED_HOURS[clock["named"]], 0, 0
    hour, minute, second = (int(clock[field] or 0) for field in ("hour", "minute", "second"))
    if clock["half"]:
        if hour > 12:
            raise ValueError("with AM or PM the hour is at most 12")
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    return hour, minute, second


def _on_date(words: str, moment: datetime, current: datetime, past: bool) -> datetime:
    match = next(filter(None, (re.fullmatch(form, words) for form in _DATES)), None)
    if not match:
        raise ValueError("write HH:MM[:SS], YYYY-MM-DD[THH:MM[:SS]], MM/DD[/YY] or now+COUNT[UNIT]")
    month, day = int(match["month"]), int(match["day"])
    if match["year"]:
        year = int(match["year"]) + (2000 if len(match["year"]) == 2 else 0)
    elif past:
        year = current.year - (month > current.month)  # a later day of this month may well end a window
    else:
        year = current.year + ((month, day, moment.time()) < (current.month, current.day, current.time()))
    return moment.replace(year=year, month=month, day=day)


_HOUR, _DAY = 3600, 86400
_WEEKDAYS = {"WEEKDAY": range(5), "WEEKEND": range(5, 7)}
REPEATS = ("HOURLY", "DAILY", "WEEKDAY", "WEEKEND", "WEEKLY")


def next_occurrence(first: float, repeat: str, after: float) -> float:
    """The earliest that is later than `after`. `first` itself counts, whatever its day."""
    if first > after:
        return first
    if not repeat or after > MAX_TIMESTAMP - 14 * _DAY:
        return inf
    if repeat == "HOURLY":
        return first + ((after - first) // _HOUR + 1) * _HOUR
    step = 7 if repeat == "WEEKLY" else 1
    moment = datetime.fromtimestamp(first) + timedelta(max(1, (after - first) // _DAY // step) * step)
    while moment.timestamp() <= after or moment.weekday() not in _WEEKDAYS.get(repeat, range(7)):
        moment += timedelta(step)
    return moment.timestamp()
