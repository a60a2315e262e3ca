"""The process mapping that srun gives to MPICH."""

import re
from itertools import cycle, islice

from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.cli.srun.pmi import process_mapping


def ranks_by_node(nodes):
    return tuple(tuple(rank for rank, at in enumerate(nodes) if at == node) for node in range(max(nodes) + 1))


def read(mapping, size):
    """As MPICH does: the blocks repeat until every rank has a node."""
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", mapping)]
    nodes = [first + offset for first, count, tasks in blocks for offset in range(count) for _ in range(tasks)]
    return list(islice(cycle(nodes), size))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 3000))
def test_a_repeating_layout_of_any_size_has_a_mapping_that_fits(pattern, size):
    nodes = list(islice(cycle(pattern), size))
    mapping = process_mapping(ranks_by_node(nodes))
    assert len(f"cmd=get_result rc=0 value={mapping}\n") < 1024
    assert read(mapping, size) == nodes


def test_a_long_layout_that_does_not_repeat_has_none():
    assert process_mapping(ranks_by_node([0, 1, 2] * 150 + [0, 1] * 150)) is None
