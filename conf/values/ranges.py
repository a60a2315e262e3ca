"""Sets of whole numbers, such as an array's task ids, held as ranges so that their size costs nothing.

A set is a tuple of `(first, last, step)`, as Slurm writes `first-last:step`. Plain tuples keep it small on the wire and
in the store. Every function but `is_well_formed` takes these invariants for granted:

- The ranges are sorted, and each ends before the next begins.
- `last` is a member of its range.

A range of one member is given the step 1. Most operations cost time by the range. A range with a step has to be listed
member by member in order to be merged with another or to select by, so there the work is bounded by a limit.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from batchyard.conf.values.integers import parse_whole_number

Range = tuple[int, int, int]  # first, last, step
Ranges = tuple[Range, ...]

MAX_INTERLEAVED = 100_000  # members of ranges with a step that one operation may list
MAX_SPANS = 2000  # to select by at once, where that must be quick; see `count_spans`

_MAX_SPELT_OUT = 10  # a range with a step and no more members than this is printed as a list
_RANGE = re.compile(r"(?P<first>[0-9]+)(?:-(?P<last>[0-9]+)(?::(?P<step>[0-9]+))?)?")
_first_of = itemgetter(0)
_last_of = itemgetter(1)


def parse_ranges(text: str) -> Ranges:
    """Read `7,1,3-5` or `0-15:4`, with or without brackets round it."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    items = sorted({_parse_range(item.strip()) for item in text.split(",")})
    merged: list[Range] = []
    listed_members = 0
    for group in _overlapping_groups(items):
        if len(group) == 1:
            merged += group
        elif all(step == 1 for _, _, step in group):
            merged.append((_first_of(group[0]), max(map(_last_of, group)), 1))
        else:
            listed_members += count(group)
            if listed_members > MAX_INTERLEAVED:
                raise ValueError(f"ranges with a step may overlap others only up to {MAX_INTERLEAVED} members")
            merged += _singletons(sorted(set(members(group))))
    return _join_adjacent(merged)


def format_ranges(ranges: Ranges) -> str:
    printed: list[Range] = []
    for first, last, step in ranges:
        if step > 1 and (last - first) // step < _MAX_SPELT_OUT:
            printed += _singletons(range(first, last + 1, step))
        else:
            printed.append((first, last, step))
    return ",".join(_format_range(first, last, step) for first, last, step in _join_adjacent(printed))


def is_well_formed(ranges: Ranges) -> bool:
    """Check the invariants, for ranges that did not come from `parse_ranges`."""
    previous_last = -1
    for first, last, step in ranges:
        if not previous_last < first <= last or step < 1 or (last - first) % step:
            return False
        previous_last = last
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


def contains(ranges: Ranges, number: int) -> bool:
    return _index_of_range_with(ranges, number) is not None


def without(ranges: Ranges, number: int) -> Ranges:
    index = _index_of_range_with(ranges, number)
    if index is None:
        return ranges
    first, last, step = ranges[index]
    remains = []
    if first < number:
        remains.append(_make_range(first, number - step, step))
    if number < last:
        remains.append(_make_range(number + step, last, step))
    return (*ranges[:index], *remains, *ranges[index + 1 :])


def split_by(ranges: Ranges, chosen: Ranges) -> tuple[Ranges, Ranges]:
    """The members that are among the chosen, and the others.

    It sweeps over the spans of `chosen` in order. For each, a binary search finds the ranges that it touches. Only the
    first and the last of those can be cut, so the ones between are moved whole.
    """
    inside: list[Range] = []
    outside: list[Range] = []
    unsorted = list(ranges)
    done = 0  # the ranges before this index have been sorted out
    for low, high, _ in _spans(chosen):
        start = bisect_left(unsorted, low, done, key=_last_of)
        stop = bisect_right(unsorted, high, start, key=_first_of)
        _append_joined(outside, unsorted[done:start])
        done = stop
        if start == stop:
            continue
        first_touched = unsorted[start]
        last_touched = unsorted[stop - 1]
        _append_joined(outside, _clipped(first_touched, 0, low - 1))
        _append_joined(inside, _clipped(first_touched, low, high))
        if stop - start > 1:
            _append_joined(inside, unsorted[start + 1 : stop - 1])
            _append_joined(inside, _clipped(last_touched, low, high))
        if beyond := _clipped(last_touched, high + 1, _last_of(last_touched)):  # a later span may touch this rest
            done = stop - 1
            unsorted[done] = beyond[0]
    _append_joined(outside, unsorted[done:])
    return tuple(inside), tuple(outside)


def _spans(ranges: Ranges) -> list[Range]:
    """The same set as spans, which are ranges of consecutive numbers."""
    if count(tuple((first, last, step) for first, last, step in ranges if step > 1)) > MAX_INTERLEAVED:
        raise ValueError(f"ranges with a step may name up to {MAX_INTERLEAVED} members")
    spans: list[Range] = []
    for first, last, step in ranges:
        if step == 1:
            spans.append((first, last, 1))
        else:
            spans += _singletons(range(first, last + 1, step))
    return spans


def count_spans(ranges: Ranges) -> int:
    """What it costs to select by these ranges: one for each range, or for each member of a range with a step."""
    return sum(1 if step == 1 else (last - first) // step + 1 for first, last, step in ranges)


def chunks(ranges: Ranges, max_member: int, max_spans: int) -> Iterator[Ranges]:
    """The members up to `max_member`, in chunks of at most `max_spans` spans each (see `count_spans`)."""
    chunk: list[Range] = []
    spans_left = max_spans
    for first, last, step in ranges:
        remaining = range(first, min(last, max_member) + 1, step)
        while remaining:
            taken = remaining if step == 1 else remaining[:spans_left]
            chunk.append(_make_range(taken[0], taken[-1], step))
            spans_left -= 1 if step == 1 else len(taken)
            remaining = remaining[len(taken) :]
            if not spans_left:
                yield tuple(chunk)
                chunk = []
                spans_left = max_spans
    if chunk:
        yield tuple(chunk)


def format_ids(ids: Iterable[int]) -> str:
    """`0-3,6`: sorted, and each id once."""
    return format_ranges(tuple(_singletons(sorted(set(ids)))))


def format_repeats(counts: Iterable[int]) -> str:
    """`4(x2),1`, as in SLURM_TASKS_PER_NODE."""
    items = []
    for value, group in groupby(counts):
        repeats = len(list(group))
        items.append(f"{value}(x{repeats})" if repeats > 1 else str(value))
    return ",".join(items)


def _parse_range(item: str) -> Range:
    match = _RANGE.fullmatch(item)
    if not match:
        raise ValueError(f"{item!r} is not a number, FIRST-LAST or FIRST-LAST:STEP")
    first = parse_whole_number(match["first"])
    last = parse_whole_number(match["last"] or match["first"])
    step = parse_whole_number(match["step"] or "1")
    if last < first:
        raise ValueError(f"the range {item!r} runs backwards: write {last}-{first}")
    if step == 0:
        raise ValueError(f"the range {item!r} has a step of 0")
    return _make_range(first, last - (last - first) % step, step)


def _make_range(first: int, last: int, step: int) -> Range:
    return first, last, (step if first < last else 1)


def _singletons(numbers: Iterable[int]) -> list[Range]:
    return [(number, number, 1) for number in numbers]


def _format_range(first: int, last: int, step: int) -> str:
    if first == last:
        return str(first)
    return f"{first}-{last}" if step == 1 else f"{first}-{last}:{step}"


def _overlapping_groups(sorted_ranges: list[Range]) -> Iterator[tuple[Range, ...]]:
    """Cut the list wherever a range begins after all those before it have ended."""
    group_start = 0
    group_last = _last_of(sorted_ranges[0])
    for index, (first, last, _) in enumerate(sorted_ranges):
        if first > group_last:
            yield tuple(sorted_ranges[group_start:index])
            group_start = index
        group_last = max(group_last, last)
    yield tuple(sorted_ranges[group_start:])


def _join_adjacent(ranges: Iterable[Range]) -> Ranges:
    """Fuse the ranges of consecutive numbers that touch."""
    joined: list[Range] = []
    for first, last, step in ranges:
        if joined and step == 1:
            previous_first, previous_last, previous_step = joined[-1]
            if previous_step == 1 and previous_last + 1 == first:
                joined[-1] = (previous_first, last, 1)
                continue
        joined.append((first, last, step))
    return tuple(joined)


def _append_joined(ranges: list[Range], more: list[Range]) -> None:
    """Extend the list, and fuse the two ranges at the seam if they touch."""
    if more:
        ranges[-1:] = _join_adjacent([*ranges[-1:], more[0]])
        ranges += more[1:]


def _clipped(whole: Range, low: int, high: int) -> list[Range]:
    """The range's members from `low` to `high`, as one range or none."""
    first, last, step = whole
    first = max(first, low + (first - low) % step)
    last = min(last, high - (high - last) % step)
    return [_make_range(first, last, step)] if first <= last else []


def _index_of_range_with(ranges: Ranges, number: int) -> int | None:
    index = bisect_right(ranges, number, key=_first_of) - 1
    if index < 0:
        return None
    first, last, step = ranges[index]
    return index if number <= last and (number - first) % step == 0 else None
