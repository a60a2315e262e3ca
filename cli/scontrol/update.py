"""`scontrol update`, `create` and `delete`: finds the entity that the words are about, and changes partitions."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol import update_job, update_node, update_reservation
from batchyard.cli.scontrol.session import CommandRejected, KeyValue, ScontrolSession
from batchyard.client.values import parse_text
from batchyard.sched.model.calls import DeletePartition, UpdatePartition

_CREATABLE = ("PartitionName", "ReservationName", "NodeName")  # These can be deleted too.
_MIN_ABBREVIATION = 3  # letters of a key that names an entity


def _partition_rpc(name: str, pairs: list[KeyValue], create: bool) -> UpdatePartition:
    return UpdatePartition(parse_text(name), {parse_text(key): parse_text(value) for key, value in pairs}, create)


def _update_partition(session: ScontrolSession, name: str, pairs: list[KeyValue]) -> None:
    if not pairs:
        raise CommandRejected("No changes specified")
    session.send(_partition_rpc(name, pairs, create=False), "slurm_update error")


# By the key that names the entity. If several are given the first here counts, and the others are changes to it, as in
# `JobId=7 Partition=debug`.
_UPDATERS: dict[str, Callable[[ScontrolSession, str, list[KeyValue]], None]] = {
    "JobId": update_job.update_jobs_by_id,
    "StepId": update_job.update_steps,
    "JobName": update_job.update_jobs_by_name,
    "Name": update_job.update_jobs_by_name,
    "ReservationName": update_reservation.update_reservation,
    "NodeName": update_node.update_nodes,
    "PartitionName": _update_partition,
}


class _EntityChange(NamedTuple):
    entity: str  # a key of _UPDATERS
    name: str  # that key's value
    pairs: list[KeyValue]  # all the other words


def _match_entity_key(key: str, entities: Iterable[str]) -> str | None:
    return match_abbreviation(key, entities) if len(key) >= _MIN_ABBREVIATION else None


def _drop_leading_noun(words: list[str]) -> list[str]:
    """Rewrites the form `create reservation Name=x Users=...`, whose first word only says what is meant."""
    if len(words) < 2 or "=" in words[0] or "=" not in words[1]:
        return words
    noun, *rest = words
    entity = match_abbreviation(noun, _CREATABLE)
    if not entity:
        return words
    rest = [f"{entity}={KeyValue.parse(word).value}" if word.lower().startswith("name=") else word for word in rest]
    is_named = any(_match_entity_key(KeyValue.parse(word).key, [entity]) for word in rest)
    if entity == "ReservationName" and not is_named:  # The controller makes up a name.
        return [f"{entity}=", *rest]
    return rest


def _parse_change(words: list[str], subcommand: str) -> _EntityChange:
    words = _drop_leading_noun(words)
    if len(words) > 1 and "=" not in words[0] and "=" not in words[1]:  # as in `update job 7 ...`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    pairs = [KeyValue.parse(word) for word in words]
    entities = [_match_entity_key(pair.key, _UPDATERS) for pair in pairs]
    for entity in _UPDATERS:
        if entity in entities:
            naming_pair = pairs.pop(entities.index(entity))
            return _EntityChange(entity, naming_pair.value, pairs)
    raise CommandRejected(
        f"No valid entity in {subcommand} command", f"Input line must include one of {', '.join(_UPDATERS)}"
    )


def update(session: ScontrolSession, words: list[str]) -> None:
    if update_node.are_suspend_exclusions(words):
        update_node.update_suspend_exclusions(session, words)
        return
    entity, name, pairs = _parse_change(words, "update")
    _UPDATERS[entity](session, name, pairs)


def _parse_creatable(words: list[str], subcommand: str) -> _EntityChange:
    change = _parse_change(words, subcommand)
    if change.entity not in _CREATABLE:
        raise unsupported(f"{subcommand} {change.entity}", "use sbatch or scancel")
    return change


def create(session: ScontrolSession, words: list[str]) -> None:
    entity, name, pairs = _parse_creatable(words, "create")
    if entity == "ReservationName":
        update_reservation.create_reservation(session, name, pairs)
    elif entity == "NodeName":
        update_node.create_nodes(session, name, pairs)
    else:
        session.send(_partition_rpc(name, pairs, create=True), "Error creating the partition")


def delete(session: ScontrolSession, words: list[str]) -> None:
    entity, name, pairs = _parse_creatable(words, "delete")
    if pairs:
        raise CommandRejected("too many arguments for keyword:delete")
    if entity == "ReservationName":
        update_reservation.delete_reservation(session, name)
    elif entity == "NodeName":
        update_node.delete_nodes(session, name)
    else:
        session.send(DeletePartition(parse_text(name)), f"delete_partition PartitionName={name}")
