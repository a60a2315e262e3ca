"""The link between the controller and a node: its keys, its address and its messages.

Every message carries its sender's start id and a sequence number. On any gap the node registers again.
"""

import hashlib
import ipaddress
import os
import socket
from typing import NamedTuple

import zmq
from msgspec import Raw, Struct
from zmq.utils import z85

from batchyard.client.wire.codec import PROTOCOL, encode
from batchyard.client.wire.door import Knock
from batchyard.conf.location import socket_name
from batchyard.conf.records import Config, Record
from batchyard.daemon.process import Fatal
from batchyard.sched.model.events import AnyReport
from batchyard.sched.model.job import Identity
from batchyard.sched.model.orders import AnyOrder

KEY_FILE = "batchyard.key"


class Envelope(Struct, array_like=True):
    protocol: int
    start: bytes
    sequence: int
    body: Raw


class Sequence:
    """One side's numbering of what it sends, and its check of what it receives."""

    def __init__(self, start: bytes) -> None:
        self._start, self._sent = start, 0
        self._expected: tuple[bytes, int] | None = None

    def seal(self, message: object) -> bytes:
        self._sent += 1
        return encode(Envelope(PROTOCOL, self._start, self._sent, Raw(encode(message))))

    def follows(self, envelope: Envelope, afresh: bool) -> bool:
        in_order = afresh or self._expected == (envelope.start, envelope.sequence)
        self._expected = (envelope.start, envelope.sequence + 1) if in_order else None
        return in_order


class Message(Record, frozen=True, tag=True):
    pass


class Forwarded(Message, frozen=True):
    """A call from the node's door."""

    number: int
    caller: Identity
    knock: Knock


class CallerLeft(Message, frozen=True):
    number: int


class Welcome(Message, frozen=True):
    """Answers a registration. What follows it is in order."""


class Resync(Message, frozen=True):
    pass


class Beat(Message, frozen=True):
    """Answers a heartbeat, so that the node notices if the last orders were lost."""


class Relayed(Message, frozen=True):
    number: int
    response: Raw
    last: bool


class Reload(Message, frozen=True):
    pass


class Quit(Message, frozen=True):
    pass


Upward = AnyReport | Forwarded | CallerLeft
Downward = AnyOrder | Welcome | Resync | Beat | Relayed | Reload | Quit


class Keys(NamedTuple):
    server: bytes
    server_secret: bytes
    client: bytes
    client_secret: bytes


def key_paths(config: Config) -> list[str]:
    folders = os.path.dirname(config.path), config.settings.state_save_location
    return [os.path.join(folder, KEY_FILE) for folder in folders]


def read_keys(config: Config) -> Keys | None:
    for path in filter(os.path.exists, key_paths(config)):
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise Fatal(f"{path} lets its holder act as any user, so only its owner may read it: chmod 600 it")
            key = file.read(4096).strip()
        if len(key) < 32:
            raise Fatal(f"{path} is too short to be the cluster key")
        secrets = [
            z85.encode(hashlib.blake2b(key, digest_size=32, person=role).digest()) for role in (b"server", b"client")
        ]
        return Keys(*(part for secret in secrets for part in (zmq.curve_public(secret), secret)))
    return None


def make_key(config: Config) -> None:
    """Beside slurm.conf if the controller may write there, and else in its state folder."""
    path = next(path for path in key_paths(config) if os.access(os.path.dirname(path), os.W_OK))
    with open(f"{path}.new", "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(os.urandom(32).hex(), file=file, flush=True)
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)


def endpoint(config: Config, listening: bool) -> str:
    settings = config.settings
    if not settings.controller_port:
        return f"ipc://@{socket_name(config.path)}/link"
    host = "127.0.0.1" if settings.controller_address == "localhost" else settings.controller_address
    if listening and "noctldinaddrany" not in settings.communication_parameters and not _is_loopback(host):
        host = "*"
    elif listening:
        host = str(socket.getaddrinfo(host, None)[0][4][0])  # ZeroMQ binds only to addresses
    return f"tcp://{f'[{host}]' if ':' in host else host}:{settings.controller_port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
