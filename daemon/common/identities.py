"""Gives names to the uid and groups that the kernel reports for a caller.

The name service may be on another machine, and slow or away. So look-ups run in threads, and only the callers whose
names are missing wait for them. A name that was found is used from then on, and renewed in the background when it has
grown old. A look-up that found nothing is never remembered, because the C library reports an outage in the same way as
an id without a name: that call goes on with the number, and the next one asks again.
"""

import contextlib
import ctypes
import grp
import os
import pwd
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import NamedTuple

from batchyard.client.transport.channel import peer_credentials, peer_groups
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.threads import ThreadPool
from batchyard.sched.model.job import Identity

_NAME_LIFETIME = 600  # seconds, after which a name is looked up again
_MAX_THREADS = 256
_USER, _GROUP = "user", "group"
_DATABASES: dict[str, Callable[[int], str]] = {
    _USER: lambda uid: pwd.getpwuid(uid).pw_name,
    _GROUP: lambda gid: grp.getgrgid(gid).gr_name,
}

_shared_identity = lru_cache(maxsize=1024)(Identity)  # all of a user's jobs refer to one record


class _Id(NamedTuple):
    database: str
    number: int


class _Name(NamedTuple):
    text: str
    expiry: float


class PeerCredentials(NamedTuple):
    """The process at the other end of a socket."""

    uid: int
    gid: int
    groups: tuple[int, ...] | None  # None if the socket cannot tell, as with more than 256

    @staticmethod
    def of(sock: socket.socket) -> "PeerCredentials":
        _, uid, gid = peer_credentials(sock)
        try:
            return PeerCredentials(uid, gid, peer_groups(sock))
        except OSError:
            return PeerCredentials(uid, gid, None)

    @property
    def ids(self) -> list[_Id]:
        """The user, the primary group, and then the other groups."""
        gids = dict.fromkeys((self.gid, *(self.groups or ())))
        return [_Id(_USER, self.uid), *(_Id(_GROUP, gid) for gid in gids)]


class IdentityCache:
    def __init__(self, loop: EventLoop) -> None:
        self._threads = ThreadPool(loop, _MAX_THREADS)
        self._names: dict[_Id, _Name] = {}  # the threads add to it
        self._waiting: dict[
            PeerCredentials, list[Callable[[Identity], object]]
        ] = {}  # one entry for each look-up under way

    def identify(self, peer: PeerCredentials, then: Callable[[Identity], object]) -> None:
        """Calls `then` at once if every name is known, and else later. One peer's calls keep their order."""
        ids = peer.ids
        known = peer.groups is not None and all(each in self._names for each in ids)
        if peer not in self._waiting and (not known or any(map(self._is_due, ids))):
            self._waiting[peer] = []
            self._threads.run(partial(self._look_up, peer), partial(self._looked_up, peer))
        if known and not self._waiting.get(peer):
            then(self._identity(peer))
        else:
            self._waiting[peer].append(then)

    def _is_due(self, wanted: _Id) -> bool:
        return wanted not in self._names or self._names[wanted].expiry < time.monotonic()

    def _look_up(self, peer: PeerCredentials) -> PeerCredentials:
        """In a thread. Gives the peer with its groups."""
        self._renew(_Id(_USER, peer.uid))
        if peer.groups is None:
            user = self._names.get(_Id(_USER, peer.uid))
            peer = peer._replace(groups=_group_list(user.text, peer.gid) if user else ())
        for each in peer.ids[1:]:
            self._renew(each)
        return peer

    def _renew(self, wanted: _Id) -> None:
        if self._is_due(wanted):
            with contextlib.suppress(KeyError):
                text = _DATABASES[wanted.database](wanted.number)
                self._names[wanted] = _Name(text, time.monotonic() + _NAME_LIFETIME)

    def _looked_up(self, peer: PeerCredentials, outcome: Future[PeerCredentials]) -> None:
        identity = self._identity(peer if outcome.exception() else outcome.result())
        for then in self._waiting.pop(peer):
            then(identity)

    def _identity(self, peer: PeerCredentials) -> Identity:
        user, *groups = (self._names[each].text if each in self._names else str(each.number) for each in peer.ids)
        return _shared_identity(peer.uid, peer.gid, peer.groups or (), user, tuple(groups))


def _group_list(user: str, gid: int) -> tuple[int, ...]:
    """Not os.getgrouplist, which holds the interpreter's lock while it waits, and so would stop the loop."""
    count = ctypes.c_int(os.sysconf("SC_NGROUPS_MAX"))
    groups = (ctypes.c_uint * count.value)()
    ctypes.CDLL(None).getgrouplist(os.fsencode(user), ctypes.c_uint(gid), groups, ctypes.byref(count))
    return tuple(groups[: count.value])
