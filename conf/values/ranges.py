"""Sets of whole numbers, such as an array's task ids, held as runs so that their size costs nothing."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby

from batchyard.conf.values.integers import parse_whole_number

Run = tuple[int, int, int]  # first, last, step; `last` is a member, and a run of one has step 1
Ranges = tuple[Run, ...]  # sorted, and each run ends before the next begins

MAX_INTERLEAVED = 100_000  # stepped runs that overlap must be listed to be merged
MAX_SPANS = 2000  # to choose by at once, where that must be quick
_LONGEST_SPELT_OUT = 10
_ITEM = re.compile(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?")


def parse_ranges(text: str) -> Ranges:
    """Reads `7,1,3-5` or `0-15:4`, with or without brackets round it."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    runs = sorted({_parse_run(item.strip()) for item in text.split(",")})
    merged: list[Run] = []
    room = MAX_INTERLEAVED
    for group in _overlapping(runs):
        if len(group) == 1:
            merged += group
        elif all(step == 1 for _, _, step in group):
            merged.append((group[0][0], max(last for _, last, _ in group), 1))
        else:
            room -= count(group)
            if room < 0:
                raise ValueError(f"ranges with a step may overlap others only up to {MAX_INTERLEAVED} members")
            merged += ((n, n, 1) for n in sorted(set(members(group))))
    return _join(merged)


def format_ranges(ranges: Ranges) -> str:
    runs: list[Run] = []
    for run in ranges:
        spelt_out = run[2] > 1 and count((run,)) <= _LONGEST_SPELT_OUT
        runs += [(n, n, 1) for n in members((run,))] if spelt_out else [run]
    return ",".join(_format_run(*run) for run in _join(runs))


def is_well_formed(ranges: Ranges) -> bool:
    """For ranges that did not come from `parse_ranges`. Every other function here takes this for granted."""
    reach = -1
    for first, last, step in ranges:
        if not reach < first <= last or step < 1 or (last - first) % step:
            return False
        reach = last
    return True


def members(ranges: Ranges) -> Iterator[int]:
    for first, last, step in ranges:
        yield from range(first, last + 1, step)


def count(ranges: Ranges) -> int:
    return sum((last - first) // step + 1 for first, last, step in ranges)


def highest(ranges: Ranges) -> int:
    """The largest member. There must be one."""
    _, last, _ = ranges[-1]
    return last


def contains(ranges: Ranges, n: int) -> bool:
    return _find(ranges, n) is not None


def without(ranges: Ranges, n: int) -> Ranges:
    index = _find(ranges, n)
    if index is None:
        return ranges
    first, last, step = ranges[index]
    sides = (_run(low, high, step) for low, high in ((first, n - step), (n + step, last)) if low <= high)
    return (*ranges[:index], *sides, *ranges[index + 1 :])


def split_by(ranges: Ranges, chosen: Ranges) -> tuple[Ranges, Ranges]:
    """The members that are among the chosen, and the others. Only chosen runs with a step are listed one by one."""
    if count(tuple(run for run in chosen if run[2] > 1)) > MAX_INTERLEAVED:
        raise ValueError(f"ranges with a step may name up to {MAX_INTERLEAVED} members")
    spans = [span for run in chosen for span in ([run] if run[2] == 1 else [(n, n, 1) for n in members((run,))])]
    rest, done = list(ranges), 0  # the runs before `done` have been sorted out
    inside, outside = list[Run](), list[Run]()
    for low, high, _ in spans:
        start = bisect_left(rest, low, done, key=lambda run: run[1])
        stop = bisect_right(rest, high, start, key=lambda run: run[0])
        _extend(outside, rest[done:start])
        done = stop
        if start == stop:
            continue
        first, last = rest[start], rest[stop - 1]  # only these two can be cut
        _extend(outside, _clipped(first, 0, low - 1))
        _extend(inside, _clipped(first, low, high))
        if stop - start > 1:
            _extend(inside, rest[start + 1 : stop - 1])
            _extend(inside, _clipped(last, low, high))
        if beyond := _clipped(last, high + 1, last[1]):
            done = stop - 1
            rest[done] = beyond[0]
    _extend(outside, rest[done:])
    return tuple(inside), tuple(outside)


def count_spans(ranges: Ranges) -> int:
    """What it costs to choose by these ranges: one for each run, or for each member of a run with a step."""
    return sum(1 if step == 1 else (last - first) // step + 1 for first, last, step in ranges)


def chunks(ranges: Ranges, highest: int, size: int) -> Iterator[Ranges]:
    """The members up to the highest, at most `size` spans at a time (see `count_spans`)."""
    piece: list[Run] = []
    room = size
    for first, last, step in ranges:
        left = range(first, min(last, highest) + 1, step)
        while left:
            part = left if step == 1 else left[:room]
            piece.append(_run(part[0], part[-1], step))
            room -= 1 if step == 1 else len(part)
            left = left[len(part) :]
            if not room:
                yield tuple(piece)
                piece, room = [], size
    if piece:
        yield tuple(piece)


def format_ids(ids: Iterable[int]) -> str:
    """`0-3,6`: sorted, and each id once."""
    return format_ranges(tuple((n, n, 1) for n in sorted(set(ids))))


def format_repeats(counts: Iterable[int]) -> str:
    """`4(x2),1`, as in SLURM_TASKS_PER_NODE."""
    repeats = ((value, len(list(group))) for value, group in groupby(counts))
    return ",".join(f"{value}(x{times})" if times > 1 else str(value) for value, times in repeats)


def _parse_run(item: str) -> Run:
    match = _ITEM.fullmatch(item)
    if not match:
        raise ValueError(f"{item!r} is not a number, FIRST-LAST or FIRST-LAST:STEP")
    first, last, step = (
        parse_whole_number(match[1]),
        parse_whole_number(match[2] or match[1]),
        parse_whole_number(match[3] or "1"),
    )
    if last < first:
        raise ValueError(f"the range {item!r} runs backwards: write {last}-{first}")
    if step == 0:
        raise ValueError(f"the range {item!r} has a step of 0")
    return _run(first, last - (last - first) % step, step)


def _run(first: int, last: int, step: int) -> Run:
    return first, last, step if first < last else 1


def _format_run(first: int, last: int, step: int) -> str:
    if first == last:
        return str(first)
    return f"{first}-{last}" if step == 1 else f"{first}-{last}:{step}"


def _overlapping(runs: list[Run]) -> Iterator[tuple[Run, ...]]:
    start, reach = 0, runs[0][1]
    for index, (first, last, _) in enumerate(runs):
        if first > reach:
            yield tuple(runs[start:index])
            start = index
        reach = max(reach, last)
    yield tuple(runs[start:])


def _join(runs: Iterable[Run]) -> Ranges:
    """Fuses runs of consecutive numbers that touch."""
    joined: list[Run] = []
    for first, last, step in runs:
        if joined and step == 1 and joined[-1][1:] == (first - 1, 1):
            first = joined.pop()[0]
        joined.append((first, last, step))
    return tuple(joined)


def _extend(runs: list[Run], more: list[Run]) -> None:
    """Fuses the two runs at the seam, if they touch."""
    if more:
        runs[-1:] = _join([*runs[-1:], more[0]])
        runs += more[1:]


def _clipped(run: Run, low: int, high: int) -> list[Run]:
    """Its members from `low` to `high`, as one run or none."""
    first, last, step = run
    first = max(first, low + (first - low) % step)
    last = min(last, high - (high - last) % step)
    return [_run(first, last, step)] if first <= last else []


def _find(ranges: Ranges, n: int) -> int | None:
    index = bisect_right(ranges, n, key=lambda run: run[0]) - 1
    if index < 0:
        return None
    first, last, step = ranges[index]
    return index if n <= last and (n - first) % step == 0 else None
