"""The cluster key, and the two pairs of CURVE keys that are derived from it.

As with a munge key, whoever holds the cluster key can act as any user.
"""

import os
from typing import NamedTuple

import zmq
from zmq.utils import z85

from batchyard.conf.digest import digest
from batchyard.conf.records import Config
from batchyard.daemon.common.process import FatalError

KEY_FILE = "batchyard.key"
_KEY_BYTES = 32


class CurveKeys(NamedTuple):
    server: bytes
    server_secret: bytes
    client: bytes
    client_secret: bytes


def key_paths(config: Config) -> list[str]:
    """Where the key may be, in order of preference."""
    directories = (os.path.dirname(config.path), config.settings.state_save_location)
    return [os.path.join(directory, KEY_FILE) for directory in directories]


def read_keys(config: Config) -> CurveKeys | None:
    """None if there is no key file."""
    for path in key_paths(config):
        if os.path.exists(path):
            return _derive_keys(_read_key_file(path))
    return None


def make_key(config: Config) -> None:
    """Write a new key beside slurm.conf if the controller may write there, and else in its state directory."""
    path = next(path for path in key_paths(config) if os.access(os.path.dirname(path), os.W_OK))
    with open(f"{path}.new", "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(os.urandom(_KEY_BYTES).hex(), file=file, flush=True)
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)


def _read_key_file(path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise FatalError(f"{path} lets its holder act as any user, so only its owner may read it: chmod 600 it")
        key = file.read(4096).strip()
    if len(key) < _KEY_BYTES:
        raise FatalError(f"{path} is too short to be the cluster key")
    return key


def _derive_keys(cluster_key: bytes) -> CurveKeys:
    server_secret = z85.encode(digest(cluster_key, _KEY_BYTES, b"server"))
    client_secret = z85.encode(digest(cluster_key, _KEY_BYTES, b"client"))
    return CurveKeys(zmq.curve_public(server_secret), server_secret, zmq.curve_public(client_secret), client_secret)
