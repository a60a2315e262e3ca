"""Round trips, and that any text gives either a value or a clear error."""

import contextlib
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.conf.files.load import load
from batchyard.conf.files.partitions import PARTITION, update_partition
from batchyard.conf.files.problems import ConfError
from batchyard.conf.files.reference import TABLES
from batchyard.conf.records import Config, Gres, PartitionConf
from batchyard.conf.values import hostlist, ranges, sizes, times
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.gres import format_gres, parse_gres
from batchyard.conf.values.signals import parse_signal

seeded = settings(derandomize=True, database=None, deadline=None)

PIECES = [
    *'0127-+,:;=[]()&|?*_./ \\"#kGT\u0663\u00b2\0',
    *("12", "9" * 30, "now", "pm", "gpu", "shard", "afterok", "n1", "ALL", "yes", "INFINITE", "DEFAULT", "/dev/a"),
]
near_misses = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)
amounts = st.integers(0, 2**63 - 1) | st.integers(0, 4096).map(lambda n: n << 20)
runs = st.lists(st.tuples(st.integers(0, 80), st.integers(0, 60), st.integers(1, 4)), min_size=1, max_size=4)


@seeded
@given(st.lists(st.text("ab-0019", min_size=1, max_size=4)))
def test_host_lists_round_trip(names):
    for order in (names, sorted(names, key=hostlist.sort_key)):
        assert hostlist.expand(hostlist.compress(order)) == order


@seeded
@given(amounts)
def test_amounts_round_trip(n):
    assert sizes.parse_memory(sizes.format_memory(n)) == n
    assert sizes.parse_count(sizes.format_count(n)) == n
    assert times.parse_seconds(times.format_duration(n)) == times.parse_seconds(times.format_elapsed(n)) == n
    for separator in ":=":
        items = (Gres("gpu", "1g.10gb", n), Gres("nic", "", n))
        assert parse_gres(format_gres(items, separator)) == items


@seeded
@given(runs, st.integers(0, 140))
def test_ranges_behave_as_sets(items, n):
    parsed = ranges.parse_ranges(",".join(f"{first}-{first + span}:{step}" for first, span, step in items))
    expected = {member for first, span, step in items for member in range(first, first + span + 1, step)}
    assert list(ranges.members(parsed)) == sorted(expected)
    assert ranges.count(parsed) == len(expected)
    assert ranges.contains(parsed, n) == (n in expected)
    assert list(ranges.members(ranges.without(parsed, n))) == sorted(expected - {n})
    assert set(ranges.members(ranges.parse_ranges(ranges.format_ranges(parsed)))) == expected


@settings(seeded, max_examples=500)
@given(near_misses | st.text(max_size=10))
def test_parsers_raise_only_value_errors(text):
    parsers = (
        *(hostlist.expand, times.parse_duration, sizes.parse_memory, sizes.parse_count, ranges.parse_ranges),
        *(parse_gres, parse_constraint, parse_dependencies, parse_signal, lambda text: times.parse_time(text, 1.8e9)),
    )
    for parse in parsers:
        with contextlib.suppress(ValueError):
            parse(text)


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from([key.name for key in PARTITION.keys] + ["Nodes+"]), near_misses, max_size=2))
def test_partition_updates_raise_only_value_errors(values):
    with contextlib.suppress(ValueError):
        update_partition(PartitionConf("p"), values, ["n1"])


@st.composite
def conf_lines(draw):
    table = draw(st.sampled_from(TABLES))
    pairs = st.tuples(st.sampled_from([key.name for key in table.keys]), st.sampled_from(PIECES) | near_misses)
    opener = [(table.opening_key, draw(st.sampled_from(["n1", "n[2-3]", "DEFAULT"])))] if table.opening_key else []
    return table.file, " ".join(f"{key}={value}" for key, value in opener + draw(st.lists(pairs, max_size=3)))


@settings(seeded, max_examples=400)
@given(st.lists(conf_lines(), max_size=3))
def test_any_files_load_or_are_refused(tmp_path_factory, lines):
    directory = tmp_path_factory.getbasetemp()
    for name in {table.file for table in TABLES}:
        (directory / name).write_text("\n".join(text for file, text in lines if file == name), encoding="utf-8")
    with contextlib.suppress(ConfError):
        config = load(str(directory / "slurm.conf")).config
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=Config) == config


@pytest.mark.parametrize("module", ["values.constraint", "files.partitions"])
def test_light_modules_do_not_import_lark(module):
    code = f"import sys, batchyard.conf.{module}; sys.exit('lark' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


_runs = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=4).map(
    lambda runs: ranges.parse_ranges(",".join(f"{first}-{first + more}:{step}" for first, more, step in runs))
)


@settings(derandomize=True)
@given(_runs, _runs)
def test_dividing_ranges_agrees_with_sets(whole, chosen):
    inside, outside = ranges.split_by(whole, chosen)
    everything, named = set(ranges.members(whole)), set(ranges.members(chosen))
    assert list(ranges.members(inside)) == sorted(everything & named)
    assert list(ranges.members(outside)) == sorted(everything - named)
