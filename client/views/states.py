"""The states of jobs and nodes, by all their names."""

from collections.abc import Callable

from batchyard.client.values import words
from batchyard.sched.model.node import NodeInfo

# Scripts filter by states that no job here reaches, so all of Slurm's are known.
JOB_CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")

# In the order that sinfo sorts them.
NODE_CODES = {
    "unknown": "unk",
    "down": "down",
    "idle": "idle",
    "allocated": "alloc",
    "mixed": "mix",
    "future": "futr",
    "completing": "comp",
    "drained": "drain",
    "draining": "drng",
    "fail": "fail",
    "failing": "failg",
    "inval": "inval",
    "maint": "maint",
    "reserved": "resv",
}
_MARKS = {"POWERING_UP": "#", "POWERING_DOWN": "%", "POWERED_DOWN": "~", "POWER_DOWN": "!", "NOT_RESPONDING": "*"}
_FLAGS = ("DRAIN", "CLOUD", "BLOCKED", "PLANNED", "RESERVED", "MAINTENANCE", "REBOOT_ISSUED", "REBOOT_REQUESTED")
_POWER_FLAGS = ("DYNAMIC_FUTURE", "DYNAMIC_NORM", "POWER_UP")
_FLAG_ALIASES = {"NO_RESPOND": "NOT_RESPONDING", "RESV": "RESERVED", "MAINT": "MAINTENANCE", "PLND": "PLANNED"}
_NODE_STATES = (
    {code.upper(): name.upper() for name, code in NODE_CODES.items()}
    | {name.upper(): name.upper() for name in (*NODE_CODES, *_MARKS, *_FLAGS, *_POWER_FLAGS)}
    | _FLAG_ALIASES
)


def job_states(text: str) -> tuple[str, ...]:
    names = {word: name for name, code in JOB_CODES.items() for word in (name, code)}
    given = words(text.upper())
    if "ALL" in given:
        return tuple(JOB_CODES)
    if unknown := [word for word in given if word not in names]:
        raise ValueError(f"Invalid job state specified: {unknown[0]}; the states are {', '.join(JOB_CODES)}")
    return tuple(names[word] for word in given)


def is_busy(node: NodeInfo) -> bool:
    return node.state[0] in ("ALLOCATED", "MIXED") or "COMPLETING" in node.state


def node_state(node: NodeInfo) -> str:
    """The one word of NODE_CODES that says most."""
    if "INVALID_REG" in node.state:
        return "inval"
    if "DRAIN" in node.state:
        return "draining" if is_busy(node) else "drained"
    if "FAIL" in node.state:
        return "failing" if is_busy(node) else "fail"
    if "MAINTENANCE" in node.state and node.state[0] in ("IDLE", "UNKNOWN"):
        return "maint"
    if "RESERVED" in node.state and node.state[0] == "IDLE" and not is_busy(node):
        return "reserved"
    return "completing" if "COMPLETING" in node.state and node.state[0] != "DOWN" else node.state[0].lower()


def node_mark(node: NodeInfo) -> str:
    if "MAINTENANCE" in node.state and node_state(node) != "maint":
        return "$"
    return next((mark for flag, mark in _MARKS.items() if flag in node.state), "")


def node_states(text: str) -> Callable[[NodeInfo], bool]:
    """A test from a list such as `idle,~down` (any of them) or `down+drain` (all of them)."""
    every = "+" in text or "&" in text
    terms = [(word.lstrip("~"), word[0] == "~") for word in words(text.upper().replace("+", ",").replace("&", ","))]
    if not terms or ("ALL", False) in terms:
        return lambda _: True
    if unknown := [word for word, _ in terms if word not in _NODE_STATES]:
        raise ValueError(f'Bad state string: "{unknown[0]}"; the states are {", ".join(sorted(_NODE_STATES))}')

    def test(node: NodeInfo) -> bool:
        held = {*node.state, node_state(node).upper(), *["ALLOCATED"] * (node.state[0] == "MIXED")}
        return (all if every else any)((_NODE_STATES[word] in held) != negated for word, negated in terms)

    return test
