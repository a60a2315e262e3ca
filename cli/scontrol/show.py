"""`scontrol show`."""

import os
import sys
from collections.abc import Callable

from batchyard.cli.common import query
from batchyard.cli.common.console import write_lines
from batchyard.cli.common.interactive import match_abbreviation, unsupported
from batchyard.cli.scontrol.session import CommandRejected, ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.values import node_file, text
from batchyard.client.views.escaping import printable
from batchyard.conf.values import hostlist

REFUSED = {
    "assoc_mgr": "use `sacctmgr show` for the limits, and `sshare -l` for the usage",
    "bbstat": query.NO_BURST_BUFFERS,
    "burstbuffer": query.NO_BURST_BUFFERS,
    "dwstat": query.NO_BURST_BUFFERS,
    "federation": query.NO_FEDERATION,
    "slurmd": "use `scontrol show node`",
    "topoconf": "topology.yaml is not read; use `scontrol show topology`",
}
# Each is a function of the module `entities`. Where an abbreviation fits several, the first counts.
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
    "topology": "topology",
    "licenses": "licenses",
    "reservations": "reservations",
    "reservationname": "reservations",
}


def _names(words: list[str]) -> list[str]:
    source = " ".join(words)
    if source == "-":
        source = sys.stdin.buffer.read().decode(errors="backslashreplace")
    return list(node_file(source)) if source.startswith("/") else hostlist.expand(text(source))


def _hostnames(words: list[str]) -> list[str]:
    inherited = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    if not (names := hostlist.expand(text(" ".join(words) or inherited))):
        raise Failure("host list is empty")
    return names


# These need no controller.
_HOST_LISTS: dict[str, Callable[[list[str]], list[str]]] = {
    "hostnames": _hostnames,
    "hostlist": lambda words: [hostlist.compress(_names(words))],
    "hostlistsorted": lambda words: [hostlist.compress(sorted(_names(words), key=hostlist.sort_key))],
}


def show(session: ScontrolSession, words: list[str]) -> None:
    word, _, attached = words[0].partition("=")
    rest = [*filter(None, [attached]), *words[1:]]
    entity = match_abbreviation(word, [*_ENTITIES, *_HOST_LISTS, *REFUSED])
    if entity is None:
        raise CommandRejected(f"invalid entity:{word} for keyword:show")
    if entity in REFUSED:
        raise unsupported(f"show {entity}", REFUSED[entity])
    try:
        if entity in _ENTITIES:
            from batchyard.cli.scontrol import entities

            write_lines(getattr(entities, _ENTITIES[entity])(session, rest))
        elif rest or entity == "hostnames":
            write_lines(map(printable, _HOST_LISTS[entity](rest)))
        else:
            raise CommandRejected(f"too few arguments for keyword:show {entity}")
    except ValueError as error:
        raise Failure(f"Invalid hostlist: {error}") from None
