"""The small parsers give the right values, and clear errors."""

import time
from datetime import datetime

import pytest

from batchyard.conf.records import Gres
from batchyard.conf.values import hostlist, ranges, sizes, times
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.dependency import Dependencies, Dependency, parse_dependencies
from batchyard.conf.values.gres import format_gres, parse_gres
from batchyard.conf.values.labels import parse_labels, parse_selector
from batchyard.conf.values.signals import parse_signal, signal_name

NOW = datetime(2026, 6, 15, 13, 30).timestamp()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n[08-10,3]", "n08 n09 n10 n3"),
        ("n[9-10]", "n9 n10"),
        ("[6821]", "6821"),
        ("1,2,3", "1 2 3"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
        ("b a\nb,,c[1, 2]", "b a b c1 c2"),
    ],
)
def test_expand(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    ("names", "kept", "ordered"),
    [
        ("n1 n2 n2 n3", "n[1-2,2-3]", "n[1-2,2-3]"),
        ("n09 n10 n011 n8", "n[09-10,011,8]", "n[8,09-10,011]"),
        ("n3 n1 n2 m1 n4", "n[3,1-2],m1,n4", "m1,n[1-4]"),
        ("1 2 3", "[1-3]", "[1-3]"),
        ("n10 n9 n01 n2 n n1a r10n1 r2n1", "n[10,9,01,2],n,n1a,r10n1,r2n1", "n,n[2,9,01,10],n1a,r2n1,r10n1"),
    ],
)
def test_compress(names, kept, ordered):
    assert hostlist.compress(names.split()) == kept
    assert hostlist.compress(sorted(names.split(), key=hostlist.sort_key)) == ordered


def test_durations():
    limits = {"5": 300, "1:01": 120, "1:02:00": 3720, "1-2": 93600, "1-2:3": 93780, "1-2:3:4": 93840}
    assert {text: times.parse_duration(text) for text in limits} == limits
    assert {times.parse_duration(text) for text in ("0", "0:00", "UNLIMITED", "infinite", "-1")} == {None}
    assert times.parse_seconds("1:01") == 61
    lengths = (0, 300.9, 3723, 36000, 93784, None)
    assert " ".join(map(times.format_duration, lengths)) == "00:00:00 00:05:00 01:02:03 10:00:00 1-02:03:04 UNLIMITED"
    assert " ".join(map(times.format_elapsed, lengths)) == "0:00 5:00 1:02:03 10:00:00 1-02:03:04 UNLIMITED"


@pytest.mark.parametrize(
    ("text", "ahead", "past"),
    [
        ("now", "2026-06-15T13:30", None),
        ("now+60", "2026-06-15T13:31", None),
        ("now+1hour", "2026-06-15T14:30", None),
        ("NOW-2weeks", "2026-06-01T13:30", None),
        ("16:00", "2026-06-15T16:00", None),
        ("9:05:07", "2026-06-16T09:05:07", "2026-06-15T09:05:07"),
        ("4:30PM", "2026-06-15T16:30", None),
        ("12:00am", "2026-06-16T00:00", "2026-06-15T00:00"),
        ("midnight", "2026-06-16T00:00", "2026-06-15T00:00"),
        ("teatime", "2026-06-15T16:00", None),
        ("today", "2026-06-15T00:00", None),
        ("tomorrow", "2026-06-16T00:00", None),
        ("noon tomorrow", "2026-06-16T12:00", None),
        ("2010-01-20T12:34:56", "2010-01-20T12:34:56", None),
        ("2010-01-20 12:34", "2010-01-20T12:34", None),
        ("010227", "2027-01-02T00:00", None),
        ("01/02", "2027-01-02T00:00", "2026-01-02T00:00"),
        ("12.24-18:00", "2026-12-24T18:00", "2025-12-24T18:00"),
    ],
)
def test_points_in_time(text, ahead, past):
    assert times.parse_time(text, NOW) == datetime.fromisoformat(ahead).timestamp()
    assert times.parse_time(text, NOW, past=True) == datetime.fromisoformat(past or ahead).timestamp()


def test_time_formats(monkeypatch):
    for style, text in {"standard": "2026-06-15T13:30:00", "%a %T": "Mon 13:30:00"}.items():
        monkeypatch.setenv("SLURM_TIME_FORMAT", style)
        assert times.format_time(NOW) == text
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    assert times.format_time(datetime(2012, 6, 6).timestamp()) == "6 Jun 2012"
    assert times.format_time(time.mktime((*time.localtime()[:3], 36, 0, 0, 0, 0, -1))) == "Tomorr 12:00"


def test_sizes():
    assert [sizes.parse_memory(text) for text in ("0", "100", "1025k", "2gb", "1T")] == [0, 100, 2, 2048, 1 << 20]
    assert [sizes.format_memory(mib) for mib in (0, 1500, 2048, 1 << 20)] == ["0", "1500M", "2G", "1T"]
    assert [sizes.parse_count(text) for text in ("3", "2k", "1P")] == [3, 2048, 1 << 50]
    assert [sizes.format_count(n) for n in (0, 200, 28 << 40)] == ["0", "200", "28T"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("7,1,3-5", "1,3-5,7"),
        ("0-15:4", "0,4,8,12"),
        ("1-100:2", "1-99:2"),
        ("0-10:5,3,4", "0,3-5,10"),
        ("1-5,3-9", "1-9"),
    ],
)
def test_ranges(text, shown):
    assert ranges.format_ranges(ranges.parse_ranges(text)) == shown


def test_huge_ranges_stay_runs():
    runs = ranges.parse_ranges(f"0-{10**15}")
    assert ranges.count(runs) == 10**15 + 1
    assert ranges.without(runs, 5) == ((0, 4, 1), (6, 10**15, 1))


def test_ids_and_repeats():
    assert ranges.format_ids([6, 0, 1, 2, 3, 3]) == "0-3,6"
    assert ranges.format_repeats([4, 4, 1]) == "4(x2),1"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("gpu", "gres/gpu:1"),
        ("gpu:0", "gres/gpu:0"),
        ("gpu:a100", "gres/gpu:a100:1"),
        ("gpu:1g.10gb", "gres/gpu:1g.10gb:1"),
        ("gpu:3090:2", "gres/gpu:3090:2"),
        ("gres/gpu:a100=2,gres:nic:1k", "gres/gpu:a100:2,gres/nic:1024"),
        ("none", ""),
    ],
)
def test_gres(text, shown):
    assert format_gres(parse_gres(text)) == shown


def test_gpus():
    assert parse_gres("a100:2,3", "gpu") == (Gres("gpu", "a100", 2), Gres("gpu", "", 3))
    assert format_gres([Gres("gpu", "a100", 2)], "=") == "gres/gpu:a100=2"


@pytest.mark.parametrize(
    ("text", "met", "unmet"),
    [("a,b", "ab", "a"), ("a&b|c", "c", "a"), ("a|b&c", "ac", "a"), ("a|(b&c)", "a", "b"), ("a & (b | c)", "ac", "c")],
)
def test_constraints_read_from_left_to_right(text, met, unmet):
    constraint = parse_constraint(text)
    assert constraint.matches(set(met))
    assert not constraint.matches(set(unmet))
    assert constraint.names == set(text) & set("abc")


def test_dependencies():
    assert parse_dependencies("") == parse_dependencies("0") == Dependencies()
    assert parse_dependencies("after:1+2:3_4,singleton,5_*").items == (
        Dependency("after", 1, delay=120),
        Dependency("after", 3, 4),
        Dependency("singleton"),
        Dependency("afterany", 5),
    )
    assert parse_dependencies("afterok:1_0?aftercorr:2") == Dependencies(
        (Dependency("afterok", 1, 0), Dependency("aftercorr", 2)), any=True
    )


def test_signals():
    assert {parse_signal(text) for text in ("TERM", "SIGTERM", "sigterm", "15")} == {15}
    assert [signal_name(number) for number in (9, 40)] == ["KILL", "40"]


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (hostlist.expand, "n[1", "unmatched"),
        (hostlist.expand, "n[3-1]", "backwards"),
        (hostlist.expand, "n[a]", "not a number"),
        (hostlist.expand, "a[0-99999]b[0-99999]", "at most 1048576 names"),
        (times.parse_duration, "2h", "write 2:00:00"),
        (times.parse_duration, "1d 12h", "write 1-12:00:00"),
        (times.parse_duration, "\u0663", "not a duration"),
        (times.parse_duration, "9" * 5000, "too large"),
        (lambda text: times.parse_time(text, NOW), "2026-02-30", "day"),
        (lambda text: times.parse_time(text, NOW), "25:00", "hour"),
        (lambda text: times.parse_time(text, NOW), "now+1month", "units"),
        (sizes.parse_memory, "1.5G", "write 1536M"),
        (sizes.parse_memory, "4GiB", "write 4G"),
        (sizes.parse_count, "99999P", "too large"),
        (ranges.parse_ranges, "5-1", "backwards"),
        (ranges.parse_ranges, "1-5:0", "step of 0"),
        (ranges.parse_ranges, "0-999999999:2,0-999999999:3", "overlap"),
        (parse_gres, "gpu:1.5k", "not a count"),
        (parse_gres, "gpu:0.1234567", "6 decimals"),
        (parse_gres, "gpu:a:b:1", "NAME"),
        (parse_gres, "2", "NAME"),
        (parse_constraint, "a*2&b", "square brackets"),
        (parse_constraint, "[a*2|b*1]", "square brackets"),
        (parse_constraint, "[a*2&b*1]&c*1", "square brackets"),
        (parse_constraint, "[a|b]&[c|d]", "one pair"),
        (parse_constraint, "a*0", "at least 1"),
        (parse_selector, "region", "KEY=VALUE"),
        (parse_selector, "region=in(a", "KEY=VALUE"),
        (parse_labels, "node=a", "node's name"),
        (parse_labels, "a=b c", "KEY=VALUE"),
        (parse_constraint, "[a&b]", "give each a count"),
        (parse_constraint, "(a&", "not a constraint"),
        (parse_constraint, "(" * 2000 + "a" + ")" * 2000, "nests"),
        (parse_dependencies, "afterok:1,afterok:2?afterok:3", "not by both"),
        (parse_dependencies, "afterburstbuffer:1", "afterburstbuffer is not supported"),
        (parse_dependencies, "afterok:", "needs a job id"),
        (parse_dependencies, "afterok:1+5", "delay"),
        (parse_signal, "NOPE", "not a signal"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)
