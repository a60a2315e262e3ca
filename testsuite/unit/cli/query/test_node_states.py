"""How sinfo words, sorts and filters a node's state."""

import pytest
from unit.cli.query.records import node

from batchyard.client.views.node_states import parse_node_state_filter, sinfo_state, sinfo_state_suffix, state_sort_key

# In the order in which sinfo lists them.
NODES = {
    "blocked": node("a", "IDLE", "BLOCKED"),
    "inval": node("a", "IDLE", "DRAIN", "INVALID_REG"),
    "mixed-": node("a", "MIXED", "PLANNED"),
    "planned": node("a", "IDLE", "PLANNED"),
    "maint": node("a", "IDLE", "MAINTENANCE", "RESERVED"),
    "idle~": node("a", "IDLE", "CLOUD", "POWERED_DOWN"),
    "draining": node("a", "MIXED", "DRAIN"),
    "reserved": node("a", "IDLE", "RESERVED"),
    "allocated": node("a", "ALLOCATED"),
    "down": node("a", "DOWN"),
}


def test_each_state_has_its_word_and_its_place():
    in_order = sorted(NODES.values(), key=state_sort_key, reverse=True)
    assert [sinfo_state(each) + sinfo_state_suffix(each) for each in in_order] == list(NODES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("al", "mixed- draining allocated"),
        ("drained,down", "inval down"),
        ("idle&resv", "maint reserved"),
        ("mix+~drain", "mixed-"),
        ("~idle+~alloc", "down"),
        ("PLND", "mixed- planned"),
        ("reboot^", ""),
    ],
)
def test_filters(text, expected):
    state_filter = parse_node_state_filter(text)
    assert [word for word, each in NODES.items() if state_filter.matches(each)] == expected.split()
