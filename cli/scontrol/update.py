"""`scontrol update`, `create` and `delete`: finds what they speak of, and changes partitions."""

from collections.abc import Callable

from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol import update_node, update_reservation
from batchyard.cli.scontrol.session import CommandRejected, Pairs, ScontrolSession
from batchyard.cli.scontrol.update_job import update_jobs, update_steps
from batchyard.client.values import text
from batchyard.sched.model.calls import DeletePartition, UpdatePartition

_REMOVABLE = ("PartitionName", "ReservationName", "NodeName")


def _partition_call(name: str, pairs: Pairs, create: bool) -> UpdatePartition:
    return UpdatePartition(text(name), {text(key): text(value) for key, value in pairs}, create)


def _update_partition(session: ScontrolSession, name: str, pairs: Pairs) -> None:
    if not pairs:
        raise CommandRejected("No changes specified")
    session.order(_partition_call(name, pairs, create=False), "slurm_update error")


# By the key that names the thing to change. An update may hold the keys of those below its own, such as Partition=.
_UPDATES: dict[str, Callable[[ScontrolSession, str, Pairs], None]] = {
    "JobId": update_jobs,
    "StepId": update_steps,
    "JobName": lambda session, name, pairs: update_jobs(session, None, [*pairs, ("JobName", name)]),
    "Name": lambda session, name, pairs: update_jobs(session, None, [*pairs, ("JobName", name)]),
    "ReservationName": update_reservation.update,
    "NodeName": update_node.update,
    "PartitionName": _update_partition,
}


def _without_noun(given: list[str]) -> list[str]:
    """As in `create reservation Users=...`, a first word may say what is meant. A reservation then needs no name."""
    if (
        len(given) < 2
        or "=" in given[0]
        or "=" not in given[1]
        or not (kind := match_abbreviation(given[0], _REMOVABLE))
    ):
        return given
    rest = [kind + word[4:] if word.lower().startswith("name=") else word for word in given[1:]]
    named = any(len(key := word.partition("=")[0]) >= 3 and match_abbreviation(key, [kind]) for word in rest)
    return [f"{kind}="] * (not named and kind == "ReservationName") + rest


def _subject(given: list[str], verb: str) -> tuple[str, str, Pairs]:
    """The entity, its name, and the other pairs. As in `update job 7 ...`, the first `=` may be a blank."""
    given = _without_noun(given)
    if len(given) > 1 and "=" not in given[0] + given[1]:
        given = [f"{given[0]}={given[1]}", *given[2:]]
    pairs = [(key, value) for key, _, value in (word.partition("=") for word in given)]
    kinds = [match_abbreviation(key, _UPDATES) if len(key) >= 3 else None for key, _ in pairs]
    entity = next((name for name in _UPDATES if name in kinds), None)
    if entity is None:
        raise CommandRejected(
            f"No valid entity in {verb} command", f"Input line must include one of {', '.join(_UPDATES)}"
        )
    return entity, pairs.pop(kinds.index(entity))[1], pairs


def update(session: ScontrolSession, given: list[str]) -> None:
    if update_node.names_exclusions(given):
        return update_node.update_exclusions(session, given)
    entity, name, pairs = _subject(given, "update")
    _UPDATES[entity](session, name, pairs)


def _removable_subject(given: list[str], verb: str) -> tuple[str, str, Pairs]:
    entity, name, pairs = _subject(given, verb)
    if entity not in _REMOVABLE:
        raise unsupported(f"{verb} {entity}", "use sbatch or scancel")
    return entity, name, pairs


def create(session: ScontrolSession, given: list[str]) -> None:
    entity, name, pairs = _removable_subject(given, "create")
    if entity == "ReservationName":
        return update_reservation.create(session, name, pairs)
    if entity == "NodeName":
        return update_node.create(session, name, pairs)
    session.order(_partition_call(name, pairs, create=True), "Error creating the partition")


def delete(session: ScontrolSession, given: list[str]) -> None:
    entity, name, pairs = _removable_subject(given, "delete")
    if pairs:
        raise CommandRejected("too many arguments for keyword:delete")
    if entity == "ReservationName":
        return update_reservation.delete(session, name)
    if entity == "NodeName":
        return update_node.delete(session, name)
    session.order(DeletePartition(text(name)), f"delete_partition PartitionName={name}")
