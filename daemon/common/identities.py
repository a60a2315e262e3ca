"""Gives names to the uid and groups that the kernel reports for a caller.

The name service may be on another machine, and slow or away. So look-ups run in threads, and only the callers whose
names are missing wait for them. A name that was found is used from then on, and renewed in the background when it has
grown old. A look-up that found nothing is never remembered, because the C library reports an outage in the same way as
an id without a name: that RPC goes on with the number, and the next one asks again.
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
_USER = "user"
_GROUP = "group"
_DATABASES: dict[str, Callable[[int], str]] = {
    _USER: lambda uid: pwd.getpwuid(uid).pw_name,
    _GROUP: lambda gid: grp.getgrgid(gid).gr_name,
}

_shared_identity = lru_cache(maxsize=1024)(Identity)  # all of a user's jobs refer to one record


class _UnixId(NamedTuple):
    database: str  # _USER or _GROUP
    number: int


class _CachedName(NamedTuple):
    text: str
    expiry: float


class PeerCredentials(NamedTuple):
    """The process at the other end of a socket."""

    uid: int
    gid: int
    groups: tuple[int, ...] | None  # None if the socket cannot tell, as with more than 256

    @staticmethod
    def of_socket(sock: socket.socket) -> "PeerCredentials":
        peer = peer_credentials(sock)
        try:
            return PeerCredentials(peer.uid, peer.gid, peer_groups(sock))
        except OSError:
            return PeerCredentials(peer.uid, peer.gid, None)

    @property
    def ids(self) -> list[_UnixId]:
        """The user, the primary group, and then the other groups."""
        gids = dict.fromkeys((self.gid, *(self.groups or ())))
        return [_UnixId(_USER, self.uid), *(_UnixId(_GROUP, gid) for gid in gids)]


class IdentityCache:
    def __init__(self, loop: EventLoop) -> None:
        self._threads = ThreadPool(loop, _MAX_THREADS)
        self._names: dict[_UnixId, _CachedName] = {}  # the threads add to it
        # The callbacks that wait. A peer is listed for as long as its look-up is under way, even if none waits.
        self._waiting: dict[PeerCredentials, list[Callable[[Identity], object]]] = {}

    def identify(self, peer: PeerCredentials, on_identity: Callable[[Identity], object]) -> None:
        """Calls `on_identity` at once if every name is known, and else later. One peer's callbacks keep their order."""
        ids = peer.ids
        is_known = peer.groups is not None and all(unix_id in self._names for unix_id in ids)
        needs_look_up = not is_known or any(map(self._needs_look_up, ids))
        if needs_look_up and peer not in self._waiting:
            self._waiting[peer] = []
            self._threads.run(partial(self._look_up, peer), partial(self._on_looked_up, peer))
        if is_known and not self._waiting.get(peer):
            on_identity(self._identity(peer))
        else:
            self._waiting[peer].append(on_identity)

    def _needs_look_up(self, unix_id: _UnixId) -> bool:
        return unix_id not in self._names or self._names[unix_id].expiry < time.monotonic()

    def _look_up(self, peer: PeerCredentials) -> PeerCredentials:
        """Runs in a thread. Returns the peer with its groups filled in."""
        self._renew(_UnixId(_USER, peer.uid))
        if peer.groups is None:
            user = self._names.get(_UnixId(_USER, peer.uid))
            peer = peer._replace(groups=_supplementary_groups(user.text, peer.gid) if user else ())
        _, *groups = peer.ids
        for group in groups:
            self._renew(group)
        return peer

    def _renew(self, unix_id: _UnixId) -> None:
        if self._needs_look_up(unix_id):
            with contextlib.suppress(KeyError):
                text = _DATABASES[unix_id.database](unix_id.number)
                self._names[unix_id] = _CachedName(text, time.monotonic() + _NAME_LIFETIME)

    def _on_looked_up(self, peer: PeerCredentials, outcome: Future[PeerCredentials]) -> None:
        identity = self._identity(peer if outcome.exception() else outcome.result())
        for on_identity in self._waiting.pop(peer):
            on_identity(identity)

    def _identity(self, peer: PeerCredentials) -> Identity:
        user, *groups = map(self._name_or_number, peer.ids)
        return _shared_identity(peer.uid, peer.gid, peer.groups or (), user, tuple(groups))

    def _name_or_number(self, unix_id: _UnixId) -> str:
        name = self._names.get(unix_id)
        return name.text if name else str(unix_id.number)


def _supplementary_groups(user: str, gid: int) -> tuple[int, ...]:
    """Not os.getgrouplist, which holds the interpreter's lock while it waits, and so would stop the loop."""
    count = ctypes.c_int(os.sysconf("SC_NGROUPS_MAX"))
    groups = (ctypes.c_uint * count.value)()
    ctypes.CDLL(None).getgrouplist(os.fsencode(user), ctypes.c_uint(gid), groups, ctypes.byref(count))
    return tuple(groups[: count.value])
