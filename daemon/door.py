"""A daemon's door: takes calls from commands on this host, and learns from the kernel who makes them."""

import contextlib
import grp
import os
import pwd
import socket
import time
from collections.abc import Callable
from functools import lru_cache

from batchyard.client.wire.channel import Channel, listen, peer_credentials, peer_groups, serve
from batchyard.client.wire.codec import decoder
from batchyard.client.wire.door import Knock
from batchyard.client.wire.loop import Loop
from batchyard.conf.location import socket_name
from batchyard.sched.model.job import Identity

_NAME_LIFETIME = 600  # seconds for which a looked-up name is trusted
_decode = decoder(Knock)


def _groups(sock: socket.socket, uid: int, gid: int) -> tuple[int, ...]:
    try:
        return peer_groups(sock)
    except OSError:
        return tuple(os.getgrouplist(_name(pwd.getpwuid, uid), gid))


def _name(look_up: Callable[[int], tuple[object, ...]], number: int) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)


@lru_cache(maxsize=1024)
def _identity(uid: int, gid: int, groups: tuple[int, ...], _period: float) -> Identity:
    names = tuple(_name(grp.getgrgid, group) for group in dict.fromkeys((gid, *groups)))
    return Identity(uid, gid, groups, _name(pwd.getpwuid, uid), names)


class Door:
    """Each connection has a number. `on_call` gets its one call, and `on_hangup` its end if the caller leaves first."""

    def __init__(
        self,
        loop: Loop,
        conf: str,
        well_known: str,
        on_call: Callable[[int, Identity, Knock], object],
        on_hangup: Callable[[int], object],
    ) -> None:
        self.callers: dict[int, Channel] = {}
        self._loop, self._on_call, self._on_hangup, self._count = loop, on_call, on_hangup, 0
        name = f"\0{socket_name(conf)}"
        serve(loop, listen(f"{name}/door-{os.urandom(8).hex()}"), self._accept)
        with contextlib.suppress(OSError):
            serve(loop, listen(name + well_known), self._accept)

    def answer(self, number: int, response: object, last: bool) -> None:
        if channel := self.callers.pop(number, None) if last else self.callers.get(number):
            channel.send(response)
            if last and channel.flushed:
                channel.close()

    def drop(self, number: int) -> None:
        """The caller will find a door and try again."""
        if channel := self.callers.pop(number, None):
            channel.close()

    def _accept(self, sock: socket.socket) -> None:
        _, uid, gid = peer_credentials(sock)
        identity = _identity(uid, gid, _groups(sock, uid, gid), time.monotonic() // _NAME_LIFETIME)
        self._count += 1
        number, called = self._count, False

        def knocked(knock: Knock) -> None:
            nonlocal called
            if not called:
                called, self.callers[number] = True, channel
                self._on_call(number, identity, knock)

        def closed() -> None:
            if self.callers.pop(number, None):
                self._on_hangup(number)

        channel = Channel(self._loop, sock, _decode, knocked, closed)
