"""The messages at a door: the Unix socket of a daemon on the command's own host. A connection carries one call."""

import os
import pwd
import socket
from collections.abc import Iterator

from msgspec import Struct, field

from batchyard.client.transport.channel import connect, peer_credentials
from batchyard.conf.location import conf_in, find_real_slurm_conf, personal_directory, socket_name
from batchyard.sched.model.replies import UNREACHABLE, AnyAnswer, Refused


class RpcRequest(Struct, array_like=True):
    """The call stays encoded, so that a door can pass it on, or refuse another protocol in plain words."""

    protocol: int
    body: bytes = field(name="call")
    blobs: tuple[bytes, ...] = ()


class RpcResponse(Struct, array_like=True):
    answer: AnyAnswer
    last: bool = True


class Unreachable(Refused):
    def __init__(self, detail: str = "") -> None:
        super().__init__(UNREACHABLE, detail)


def _addresses(name: str) -> Iterator[str]:
    """The controller's door, the first node's, and then every other: anyone could have taken those two names."""
    yield from (name, f"{name}/node")
    with open("/proc/net/unix", errors="replace") as table:
        yield from {address[1:] for line in table if (address := line.split()[-1]).startswith(f"@{name}/door-")}


def _trusted(uid: int, conf: str) -> bool:
    if uid in (0, os.geteuid()):
        return True
    from batchyard.conf.files.load import load  # slow, and needed only for a controller run by SlurmUser
    from batchyard.conf.files.problems import ConfError

    try:
        return load(conf).config.settings.slurm_user in (str(uid), pwd.getpwuid(uid).pw_name)
    except (ConfError, KeyError):
        return False


def is_slurmd_listening(conf: str) -> bool:
    """Whether some slurmd of this cluster is running on this host. It makes no call."""
    try:
        connect(f"\0{socket_name(conf)}/node").close()
    except OSError:
        return False
    return True


def connect_to_local_daemon(conf: str) -> socket.socket:
    for address in _addresses(socket_name(conf)):
        try:
            sock = connect("\0" + address)
        except OSError:
            continue
        if _trusted(peer_credentials(sock)[1], conf):
            return sock
        sock.close()
    if conf == conf_in(personal_directory()):
        if other := find_real_slurm_conf():
            raise Unreachable(
                f"set SLURM_CONF={other} to use this host's cluster, or run `batchyard up` to start your own"
            )
        raise Unreachable("your personal cluster is not running: sbatch, srun, salloc or `batchyard up` starts it")
    raise Unreachable(f"no daemon of {conf} is running on this host" if os.path.exists(conf) else f"{conf} is missing")
