"""Times that come round again. Days are local, so the time on the clock stays the same when summer time begins."""

from datetime import datetime, timedelta
from math import inf

from batchyard.conf.times import LAST_STAMP

_HOUR, _DAY = 3600, 86400
_WEEKDAYS = {"WEEKDAY": range(5), "WEEKEND": range(5, 7)}
REPEATS = ("HOURLY", "DAILY", "WEEKDAY", "WEEKEND", "WEEKLY")


def next_time(first: float, repeat: str, after: float) -> float:
    """The earliest that is later than `after`. `first` itself counts, whatever its day."""
    if first > after:
        return first
    if not repeat or after > LAST_STAMP - 14 * _DAY:
        return inf
    if repeat == "HOURLY":
        return first + ((after - first) // _HOUR + 1) * _HOUR
    step = 7 if repeat == "WEEKLY" else 1
    moment = datetime.fromtimestamp(first) + timedelta(max(1, (after - first) // _DAY // step) * step)
    while moment.timestamp() <= after or moment.weekday() not in _WEEKDAYS.get(repeat, range(7)):
        moment += timedelta(step)
    return moment.timestamp()
