"""`scontrol show`: finds the entity that is meant. Host lists need no controller, and are shown here."""

import os
import sys
from collections.abc import Callable

from batchyard.cli.common import query
from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.values import parse_text, read_node_file
from batchyard.client.views.escaping import printable
from batchyard.conf.values import hostlist

REFUSED_ENTITIES = {
    "bbstat": query.NO_BURST_BUFFERS,
    "burstbuffer": query.NO_BURST_BUFFERS,
    "dwstat": query.NO_BURST_BUFFERS,
}
_ASSOC_MGR = ("assoc_mgr", "cache")
# The words for the entities of `entities.LISTERS`. Where an abbreviation fits several, the first counts.
_ENTITIES = {
    "jobs": "jobs",
    "jobid": "jobs",
    "nodes": "nodes",
    "nodename": "nodes",
    "partitions": "partitions",
    "partitionname": "partitions",
    "steps": "steps",
    "stepid": "steps",
    "configuration": "config",
    "aliases": "aliases",
    "daemons": "daemons",
    "slurmd": "slurmd",
    "topology": "topology",
    "topoconf": "topoconf",
    "licenses": "licenses",
    "reservations": "reservations",
    "reservationname": "reservations",
    "federation": "federation",
}


def _read_host_names(words: list[str]) -> list[str]:
    """From a host list, from a file that is given by its absolute path, or from stdin for `-`."""
    source = " ".join(words)
    if source == "-":
        source = sys.stdin.buffer.read().decode(errors="backslashreplace")
    if source.startswith("/"):
        return list(read_node_file(source))
    return hostlist.expand(parse_text(source))


def _show_hostnames(words: list[str]) -> list[str]:
    job_nodes = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    names = hostlist.expand(parse_text(" ".join(words) or job_nodes))
    if not names:
        raise Failure("host list is empty")
    return names


def _show_hostlist(words: list[str]) -> list[str]:
    return [hostlist.compress(_read_host_names(words))]


def _show_sorted_hostlist(words: list[str]) -> list[str]:
    return [hostlist.compress(sorted(_read_host_names(words), key=hostlist.sort_key))]


_HOST_LIST_ENTITIES: dict[str, Callable[[list[str]], list[str]]] = {
    "hostnames": _show_hostnames,
    "hostlist": _show_hostlist,
    "hostlistsorted": _show_sorted_hostlist,
}


def show(session: ScontrolSession, words: list[str]) -> None:
    first_word, *operands = words
    word, _, attached = first_word.partition("=")  # as in `show job=7`
    if attached:
        operands.insert(0, attached)
    entity = match_abbreviation(word, [*_ENTITIES, *_HOST_LIST_ENTITIES, *_ASSOC_MGR, *REFUSED_ENTITIES])
    if entity is None:
        raise CommandRejected(f"invalid entity:{word} for keyword:show")
    if entity in REFUSED_ENTITIES:
        raise unsupported(f"show {entity}", REFUSED_ENTITIES[entity])
    if entity in _ASSOC_MGR:
        from batchyard.cli.scontrol.assoc_mgr import show_assoc_mgr

        show_assoc_mgr(session, operands)
        return
    try:
        if entity in _ENTITIES:
            from batchyard.cli.scontrol.entities import LISTERS

            write_lines(LISTERS[_ENTITIES[entity]](session, operands))
        elif operands or entity == "hostnames":
            write_lines(map(printable, _HOST_LIST_ENTITIES[entity](operands)))
        else:
            raise CommandRejected(f"too few arguments for keyword:show {entity}")
    except ValueError as error:
        raise Failure(f"Invalid hostlist: {error}") from None
