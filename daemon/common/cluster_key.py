"""The cluster key, and the pairs of CURVE keys that are derived from it."""

import os
from typing import NamedTuple

import zmq
from zmq.utils import z85

from batchyard.conf.digest import digest
from batchyard.conf.records import Config
from batchyard.daemon.common.process import FatalError

KEY_FILE = "batchyard.key"


class CurveKeys(NamedTuple):
    server: bytes
    server_secret: bytes
    client: bytes
    client_secret: bytes


def key_paths(config: Config) -> list[str]:
    folders = os.path.dirname(config.path), config.settings.state_save_location
    return [os.path.join(folder, KEY_FILE) for folder in folders]


def read_keys(config: Config) -> CurveKeys | None:
    for path in filter(os.path.exists, key_paths(config)):
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise FatalError(f"{path} lets its holder act as any user, so only its owner may read it: chmod 600 it")
            key = file.read(4096).strip()
        if len(key) < 32:
            raise FatalError(f"{path} is too short to be the cluster key")
        secrets = [z85.encode(digest(key, 32, role)) for role in (b"server", b"client")]
        return CurveKeys(*(part for secret in secrets for part in (zmq.curve_public(secret), secret)))
    return None


def make_key(config: Config) -> None:
    """Beside slurm.conf if the controller may write there, and else in its state folder."""
    path = next(path for path in key_paths(config) if os.access(os.path.dirname(path), os.W_OK))
    with open(f"{path}.new", "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(os.urandom(32).hex(), file=file, flush=True)
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)
