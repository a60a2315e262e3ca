"""A node's state as sinfo words, sorts and filters it. The state is a base state and then any flags."""

from typing import NamedTuple

from batchyard.client.values import parse_list
from batchyard.sched.model.node import NodeInfo

# The states that sinfo shows, with their compact forms.
NODE_STATE_CODES = {
    "allocated": "alloc",
    "blocked": "block",
    "completing": "comp",
    "down": "down",
    "drained": "drain",
    "draining": "drng",
    "fail": "fail",
    "failing": "failg",
    "future": "futr",
    "idle": "idle",
    "inval": "inval",
    "maint": "maint",
    "mixed": "mix",
    "planned": "plnd",
    "reserved": "resv",
    "unknown": "unk",
}
# The character that sinfo puts after the state, by flag. The first that applies is shown.
_STATE_SUFFIXES = {
    "MAINTENANCE": "$",
    "POWERING_UP": "#",
    "POWERING_DOWN": "%",
    "POWERED_DOWN": "~",
    "POWER_DOWN": "!",
    "NOT_RESPONDING": "*",
    "PLANNED": "-",
}
# The word for an idle node that has one of these flags. The first that applies is shown.
_IDLE_STATES = {"MAINTENANCE": "maint", "RESERVED": "reserved", "BLOCKED": "blocked", "PLANNED": "planned"}
# In rising order: sinfo sorts a node by the highest of these that it has, then by the next, and so on.
_SORT_ORDER = (
    *("UNKNOWN", "DOWN", "IDLE", "ALLOCATED", "MIXED", "FUTURE"),
    *("RESERVED", "CLOUD", "DRAIN", "COMPLETING", "NOT_RESPONDING", "POWERED_DOWN", "FAIL", "POWERING_UP"),
    *("MAINTENANCE", "POWERING_DOWN", "DYNAMIC_FUTURE", "PLANNED", "INVALID_REG", "POWER_DOWN", "POWER_UP"),
    *("DYNAMIC_NORM", "BLOCKED"),
)
# What `sinfo --states` can test. An abbreviation stands for the first that it begins.
_FILTER_STATES = (
    *("UNKNOWN", "DOWN", "IDLE", "ALLOCATED", "MIXED", "FUTURE", "DRAIN", "DRAINED", "DRAINING", "NOT_RESPONDING"),
    *("RESERVED", "PLANNED", "BLOCKED", "CLOUD", "COMPLETING", "POWERING_DOWN", "POWERED_DOWN", "POWER_DOWN"),
    *("POWERING_UP", "POWER_UP", "INVALID_REG", "FAIL", "FAILING", "MAINTENANCE", "REBOOT_REQUESTED", "REBOOT_ISSUED"),
    *("EXTERNAL", "DYNAMIC_FUTURE", "DYNAMIC_NORM"),
)
_FILTER_SYNONYMS = {
    "DRNG": "DRAINING",
    "FAILG": "FAILING",
    "FUTR": "FUTURE",
    "NO_RESPOND": "NOT_RESPONDING",
    "PLND": "PLANNED",
    "REBOOT^": "REBOOT_ISSUED",
    "RESV": "RESERVED",
}


def base_state(node: NodeInfo) -> str:
    """The node's state without its flags."""
    return node.state[0]


def is_busy(node: NodeInfo) -> bool:
    return base_state(node) in ("ALLOCATED", "MIXED") or "COMPLETING" in node.state


def accepts_jobs(node: NodeInfo) -> bool:
    return base_state(node) in ("IDLE", "MIXED", "ALLOCATED") and {"DRAIN", "FAIL"}.isdisjoint(node.state)


def sinfo_state(node: NodeInfo) -> str:
    """The one word of NODE_STATE_CODES that says most about the node's state and flags."""
    base = base_state(node)
    if "INVALID_REG" in node.state:
        return "inval"
    if "DRAIN" in node.state:
        return "draining" if is_busy(node) else "drained"
    if "FAIL" in node.state:
        return "failing" if is_busy(node) else "fail"
    if "MAINTENANCE" in node.state and base in ("IDLE", "UNKNOWN"):
        return "maint"
    if "COMPLETING" in node.state and base != "DOWN":
        return "completing"
    if base == "IDLE":
        return next((word for flag, word in _IDLE_STATES.items() if flag in node.state), "idle")
    return base.lower()


def sinfo_state_suffix(node: NodeInfo) -> str:
    """A flag that has given the node its word adds no suffix."""
    word = sinfo_state(node)
    for flag, suffix in _STATE_SUFFIXES.items():
        if flag in node.state and _IDLE_STATES.get(flag) != word:
            return suffix
    return ""


def state_sort_key(node: NodeInfo) -> tuple[int, ...]:
    return tuple(sorted(map(_SORT_ORDER.index, node.state), reverse=True))


class _Condition(NamedTuple):
    state: str  # one of _FILTER_STATES
    negated: bool


class NodeStateFilter(NamedTuple):
    text: str  # as it was given
    conditions: tuple[_Condition, ...]  # without any, every node passes
    needs_all: bool

    def matches(self, node: NodeInfo) -> bool:
        states = {*node.state, sinfo_state(node).upper()}
        if base_state(node) == "MIXED":
            states.add("ALLOCATED")
        if "DRAIN" in node.state:
            states.add("DRAINING" if is_busy(node) else "DRAINED")
        met = [(state in states) != negated for state, negated in self.conditions]
        return all(met) if self.needs_all or not met else any(met)

    def asks_for(self, state: str) -> bool:
        return _Condition(state, negated=False) in self.conditions


def parse_node_state_filter(text: str) -> NodeStateFilter:
    """Makes a test from a list such as `idle,~down` (any of them) or `down+drain` (all of them)."""
    terms = parse_list(text.replace("+", ",").replace("&", ","))
    if "all" in map(str.lower, terms):
        terms = ()
    conditions = tuple(_Condition(_find_state(term.removeprefix("~")), term.startswith("~")) for term in terms)
    return NodeStateFilter(text, conditions, needs_all="+" in text or "&" in text)


def _find_state(word: str) -> str:
    spelling = _FILTER_SYNONYMS.get(word.upper(), word.upper())
    for state in _FILTER_STATES:
        if spelling and state.startswith(spelling):
            return state
    raise ValueError(f'Bad state string: "{word}"; valid states: {",".join(_FILTER_STATES).lower()}')
