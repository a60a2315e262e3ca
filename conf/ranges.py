"""Sets of whole numbers, such as an array's task ids, held as runs so that their size costs nothing."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby

from batchyard.conf.integers import whole

Run = tuple[int, int, int]  # first, last, step; `last` is a member, and a run of one has step 1
Ranges = tuple[Run, ...]  # sorted, and each run ends before the next begins

MAX_INTERLEAVED = 100_000  # stepped runs that overlap must be listed to be merged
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


def well_formed(ranges: Ranges) -> bool:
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


def contains(ranges: Ranges, n: int) -> bool:
    return _find(ranges, n) is not None


def without(ranges: Ranges, n: int) -> Ranges:
    index = _find(ranges, n)
    if index is None:
        return ranges
    first, last, step = ranges[index]
    sides = (_run(low, high, step) for low, high in ((first, n - step), (n + step, last)) if low <= high)
    return (*ranges[:index], *sides, *ranges[index + 1 :])


def divide(ranges: Ranges, chosen: Ranges) -> tuple[Ranges, Ranges]:
    """The members that are among the chosen, and the others. Only chosen runs with a step are listed one by one."""
    if count(tuple(run for run in chosen if run[2] > 1)) > MAX_INTERLEAVED:
        raise ValueError(f"ranges with a step may name up to {MAX_INTERLEAVED} members")
    spans = [span for run in chosen for span in ([run] if run[2] == 1 else [(n, n, 1) for n in members((run,))])]
    if not spans:
        return (), ranges
    # Only the runs that the chosen ones reach are looked at.
    lowest = bisect_left(ranges, spans[0][0], key=lambda run: run[1])
    beyond = bisect_right(ranges, spans[-1][1], key=lambda run: run[0])
    inside, outside = list[Run](), list[Run]()
    for first, last, step in ranges[lowest:beyond]:
        left = range(first, last + 1, step)
        for low, high, _ in spans[
            bisect_left(spans, first, key=lambda span: span[1]) : bisect_right(spans, last, key=lambda span: span[0])
        ]:
            start, stop = bisect_left(left, low), bisect_right(left, high)
            for runs, part in ((outside, left[:start]), (inside, left[start:stop])):
                runs += [_run(part[0], part[-1], step)] if part else []
            left = left[stop:]
        outside += [_run(left[0], left[-1], step)] if left else []
    lowest, before = max(0, lowest - 1), ranges[max(0, lowest - 1) : lowest]
    joined = _join((*before, *outside, *ranges[beyond : beyond + 1]))
    return _join(inside), (*ranges[:lowest], *joined, *ranges[beyond + 1 :])


def pieces(ranges: Ranges, highest: int, size: int) -> Iterator[Ranges]:
    """The members up to the highest, at most `size` runs at a time. Each member of a run with a step counts as one."""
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
    first, last, step = whole(match[1]), whole(match[2] or match[1]), whole(match[3] or "1")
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


def _find(ranges: Ranges, n: int) -> int | None:
    index = bisect_right(ranges, n, key=lambda run: run[0]) - 1
    if index < 0:
        return None
    first, last, step = ranges[index]
    return index if n <= last and (n - first) % step == 0 else None
