"""The messages between srun and the PMIx server on each node of its step, and the library that both look for.

They are framed as on any channel. The server's supervisor relays them unread, as the PMI stream of its first task.
A message with a `request` number gets one PmixReply with the same number. Each side numbers its own requests.
"""

import re

from batchyard.conf.records import Record

LIBPMIX = "libpmix.so.2"

# Values of pmix_status_t.
PMIX_SUCCESS = 0
PMIX_ERR_NOT_FOUND = -46


class PmixMessage(Record, frozen=True, tag=True, array_like=True):
    pass


class RankConnected(PmixMessage, frozen=True, tag="Connected"):
    rank: int


class RankFinalized(PmixMessage, frozen=True, tag="Finalized"):
    """The rank waits for the reply, so that srun has heard this before it hears of the task's end."""

    request: int
    rank: int


class RankAborted(PmixMessage, frozen=True, tag="Aborted"):
    request: int
    rank: int
    status: int


class PmixFence(PmixMessage, frozen=True, tag="Fence"):
    """All the node's ranks among `ranks` have entered a fence. The reply has the data of every node that takes part."""

    request: int
    ranks: tuple[int, ...]  # in order; empty for all
    data: bytes


class DirectModex(PmixMessage, frozen=True, tag="Modex"):
    """Asks for the data that a rank on another node has published. srun passes it on to that node."""

    request: int
    rank: int


class PmixReply(PmixMessage, frozen=True, tag="Reply"):
    request: int
    status: int = PMIX_SUCCESS
    data: bytes = b""


FromPmixServer = RankConnected | RankFinalized | RankAborted | PmixFence | DirectModex | PmixReply
ToPmixServer = DirectModex | PmixReply


def libpmix_major_version() -> int | None:
    """None if this host has no libpmix."""
    import ctypes  # slow to import, and srun needs this only for --mpi=list

    try:
        get_version = ctypes.CDLL(LIBPMIX).PMIx_Get_version
    except OSError:
        return None
    get_version.restype = ctypes.c_char_p
    match = re.search(rb"([0-9]+)\.[0-9]", get_version())  # as in "OpenPMIx 4.2.2 (PMIx Standard: 4.2)"
    return int(match[1]) if match else None
