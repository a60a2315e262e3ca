"""What scontrol does to nodes: update, create, delete and power."""

from collections.abc import Callable
from typing import Any

from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import CommandRejected, KeyValue, ScontrolSession, not_updatable
from batchyard.client.errors import Failure
from batchyard.client.values import at_least, parse_list, parse_text
from batchyard.conf.values import hostlist
from batchyard.sched.model.calls import UpdateNodes
from batchyard.sched.model.elastic import CreateNodes, DeleteNodes, UpdateSuspendExclusions

_STATES = ("DOWN", "DRAIN", "FAIL", "FUTURE", "IDLE", "NORESP", "RESUME", "UNDRAIN")
_POWER_STATES = ("POWER_DOWN", "POWER_DOWN_ASAP", "POWER_DOWN_FORCE", "POWER_UP")
_SUSPEND_EXCLUSION_KEYS = ("SuspendExcNodes", "SuspendExcParts", "SuspendExcStates")


def _parse_state(value: str) -> str:
    state = match_abbreviation(value, _STATES + _POWER_STATES)
    if not state:
        raise ValueError(f"Valid states are: {' '.join(_STATES + _POWER_STATES)}")
    return state


def _parse_resume_after(value: str) -> int:
    """-1 cancels an earlier ResumeAfter."""
    return -1 if value == "-1" else at_least(0)(value)


def _parse_host_list(value: str) -> tuple[str, ...]:
    return tuple(hostlist.expand(parse_text(value)))


# For each key: the field of UpdateNodes that it sets, and the parser of its value.
_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "ActiveFeatures": ("active_features", parse_list),
    "AvailableFeatures": ("features", parse_list),
    "Comment": ("comment", parse_text),
    "Extra": ("extra", parse_text),
    "Features": ("features", parse_list),
    "InstanceId": ("instance_id", _parse_host_list),
    "InstanceType": ("instance_type", _parse_host_list),
    "NodeAddr": ("address", _parse_host_list),
    "NodeHostname": ("hostname", _parse_host_list),
    "Reason": ("reason", lambda value: parse_text(value).strip('"')),
    "ResumeAfter": ("resume_after", _parse_resume_after),
    "State": ("state", _parse_state),
    "Topology": ("topology", parse_text),
    "Weight": ("weight", at_least(0)),
    "Labels": ("labels", parse_text),
}
_REFUSED_KEYS = {
    "CertToken": "nodes prove who they are with the cluster's key",
    "CpuBind": "give srun --cpu-bind, or set TaskPluginParam",
    "Gres": "change the node's line in slurm.conf, and reconfigure",
}


def _parse_node_names(value: str) -> tuple[str, ...]:
    try:
        names = _parse_host_list(value)
    except ValueError as error:
        raise Failure(f"Invalid NodeName value: {error}") from None
    if not names:
        raise Failure("NodeName needs a value")
    return names


def _parse_node_changes(pairs: list[KeyValue]) -> dict[str, Any]:
    changes = {}
    for key, value in pairs:
        name = match_abbreviation(key, [*_KEYS, *_REFUSED_KEYS])
        if name in _REFUSED_KEYS:
            raise unsupported(name, _REFUSED_KEYS[name])
        if not name:
            raise not_updatable(key, value)
        field, parse = _KEYS[name]
        try:
            changes[field] = parse(value)
        except ValueError as error:
            raise CommandRejected(f"Invalid input: {key}={value}", "Request aborted", str(error)) from None
    return changes


def update_nodes(session: ScontrolSession, names: str, pairs: list[KeyValue]) -> None:
    changes = _parse_node_changes(pairs)
    if not changes:
        raise CommandRejected("No changes specified")
    session.send(UpdateNodes(_parse_node_names(names), **changes), "slurm_update error")


def create_nodes(session: ScontrolSession, names: str, pairs: list[KeyValue]) -> None:
    """The pairs are those of a NodeName line in slurm.conf, and the controller reads them."""
    conf_line = tuple(
        (parse_text(key), parse_text(value).strip('"')) for key, value in [KeyValue("NodeName", names), *pairs]
    )
    session.send(CreateNodes(conf_line), "Error creating node(s)")


def delete_nodes(session: ScontrolSession, names: str) -> None:
    session.send(DeleteNodes(_parse_node_names(names)), f"delete_node {names}")


def power_nodes(session: ScontrolSession, words: list[str]) -> None:
    """`power down asap n1 Reason=x` is `update NodeName=n1 State=POWER_DOWN_ASAP Reason=x`, and so on."""
    direction, *rest = words
    state = f"POWER_{direction.upper()}"
    if len(rest) > 1 and rest[0].lower() in ("asap", "force"):
        state += f"_{rest.pop(0).upper()}"
    names, *option_words = rest
    options = {key.lower(): value for key, value in map(KeyValue.parse, option_words)}
    allowed_options = {"action"} if state == "POWER_UP" else {"action", "reason"}
    if state not in _POWER_STATES or not allowed_options.issuperset(options):
        raise CommandRejected(
            "usage: power up NODES [Action=NAME] | down [asap|force] NODES [Action=NAME] [Reason=TEXT]"
        )
    action = parse_text(options.pop("action", ""))
    changes = _parse_node_changes([KeyValue(key, value) for key, value in options.items()])
    session.send(UpdateNodes(_parse_node_names(names), state=state, action=action, **changes), "slurm_update error")


def _match_suspend_exclusion(key: str) -> str | None:
    """An abbreviation must go beyond what the three keys have in common."""
    key = key.rstrip("+-")
    return match_abbreviation(key, _SUSPEND_EXCLUSION_KEYS) if len(key) > len("SuspendExc") else None


def are_suspend_exclusions(words: list[str]) -> bool:
    return all(_match_suspend_exclusion(KeyValue.parse(word).key) for word in words)


def update_suspend_exclusions(session: ScontrolSession, words: list[str]) -> None:
    """The controller gets each key in full, with the + or - of `SuspendExcNodes+=n1` still after it."""
    values = {}
    for key, value in map(KeyValue.parse, words):
        sign = key.removeprefix(key.rstrip("+-"))
        values[f"{_match_suspend_exclusion(key)}{sign}"] = parse_text(value)
    session.send(UpdateSuspendExclusions(values), "slurm_update error")
