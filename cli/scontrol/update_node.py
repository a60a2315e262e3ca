"""What scontrol does to nodes: update, create, delete and power."""

from collections.abc import Callable
from typing import Any

from batchyard.cli.common.interactive import match_abbreviation
from batchyard.cli.scontrol.session import CommandRejected, Pairs, ScontrolSession, not_updatable
from batchyard.client.errors import Failure
from batchyard.client.values import at_least, text, words
from batchyard.conf.values import hostlist
from batchyard.sched.model.calls import UpdateNodes
from batchyard.sched.model.elastic import CreateNodes, DeleteNodes, UpdateExclusions

_STATES = ("DOWN", "DRAIN", "FAIL", "FUTURE", "IDLE", "NORESP", "RESUME", "UNDRAIN")
_POWER_STATES = ("POWER_DOWN", "POWER_DOWN_ASAP", "POWER_DOWN_FORCE", "POWER_UP")
_EXCLUSIONS = ("SuspendExcNodes", "SuspendExcParts", "SuspendExcStates")


def _state(value: str) -> str:
    if not (state := match_abbreviation(value, _STATES + _POWER_STATES)):
        raise ValueError(f"Valid states are: {' '.join(_STATES + _POWER_STATES)}")
    return state


def _each(value: str) -> tuple[str, ...]:
    return tuple(hostlist.expand(text(value)))


# The field of UpdateNodes, and its parser.
_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "ActiveFeatures": ("active_features", words),
    "AvailableFeatures": ("features", words),
    "Comment": ("comment", text),
    "Extra": ("extra", text),
    "Features": ("features", words),
    "InstanceId": ("instance_id", _each),
    "InstanceType": ("instance_type", _each),
    "NodeAddr": ("address", _each),
    "NodeHostname": ("hostname", _each),
    "Reason": ("reason", lambda value: text(value).strip('"')),
    "ResumeAfter": ("resume_after", lambda value: -1 if value == "-1" else at_least(0)(value)),
    "State": ("state", _state),
    "Weight": ("weight", at_least(0)),
    "Labels": ("labels", text),
}


def _listed(names: str) -> tuple[str, ...]:
    try:
        listed = _each(names)
    except ValueError as error:
        raise Failure(f"Invalid NodeName value: {error}") from None
    if not listed:
        raise Failure("NodeName needs a value")
    return listed


def update(session: ScontrolSession, names: str, pairs: Pairs, **changes: Any) -> None:
    for key, value in pairs:
        if not (name := match_abbreviation(key, _KEYS)):
            raise not_updatable(key, value)
        field, parse = _KEYS[name]
        try:
            changes[field] = parse(value)
        except ValueError as error:
            raise CommandRejected(f"Invalid input: {key}={value}", "Request aborted", str(error)) from None
    if not changes:
        raise CommandRejected("No changes specified")
    session.order(UpdateNodes(_listed(names), **changes), "slurm_update error")


def create(session: ScontrolSession, names: str, pairs: Pairs) -> None:
    line = tuple((text(key), text(value).strip('"')) for key, value in [("NodeName", names), *pairs])
    session.order(CreateNodes(line), "Error creating node(s)")


def delete(session: ScontrolSession, names: str) -> None:
    session.order(DeleteNodes(_listed(names)), f"delete_node {names}")


def power(session: ScontrolSession, given: list[str]) -> None:
    direction, *rest = given
    manner = [rest.pop(0).upper()] if len(rest) > 1 and rest[0].lower() in ("asap", "force") else []
    state = "_".join(("POWER", direction.upper(), *manner))
    options = {key.lower(): value for key, _, value in (word.partition("=") for word in rest[1:])}
    if state not in _POWER_STATES or not options.keys() <= {"action", *["reason"] * (state != "POWER_UP")}:
        raise CommandRejected(
            "usage: power up NODES [Action=NAME] | down [asap|force] NODES [Action=NAME] [Reason=TEXT]"
        )
    action = text(options.pop("action", ""))
    update(session, rest[0], list(options.items()), state=state, action=action)


def _exclusion(word: str) -> str | None:
    key = word.partition("=")[0].rstrip("+-")
    return match_abbreviation(key, _EXCLUSIONS) if len(key) > len("SuspendExc") else None


def names_exclusions(given: list[str]) -> bool:
    return all(map(_exclusion, given))


def update_exclusions(session: ScontrolSession, given: list[str]) -> None:
    pairs = ((f"{_exclusion(word)}", *word.partition("=")[::2]) for word in given)
    values = {name + key[len(key.rstrip("+-")) :]: text(value) for name, key, value in pairs}
    session.order(UpdateExclusions(values), "slurm_update error")
