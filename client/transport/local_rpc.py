"""A command's connection to the local RPC socket: the abstract Unix socket of a daemon on the command's own host.

A connection carries one request, and then responses until one is marked as the last. slurmctld answers by itself, and
slurmd and sackd forward to it. The server's side is daemon/common/rpc_server.py.
"""

import contextlib
import os
import pwd
import socket
import time
from collections.abc import Iterator

from msgspec import Struct, field

from batchyard.client.transport.channel import connect, encode_frame, peer_credentials
from batchyard.conf.location import conf_in, find_real_slurm_conf, personal_directory, socket_name
from batchyard.sched.model.replies import UNREACHABLE, AnyAnswer, Refused

# The controller listens on the cluster's socket name, and the host's first other daemon on that name with this suffix.
NODE_SOCKET_SUFFIX = "/node"
# Every daemon also listens on the name, this text and a random number. Released commands look for this very text.
UNIQUE_SOCKET_PREFIX = "/door-"

_UNMAPPED_UID = 65534  # how every other user, root included, appears inside a container

PERSONAL_CLUSTER_IS_STOPPED = "your personal cluster is not running: sbatch, srun, salloc or `batchyard up` starts it"


class RpcRequest(Struct, array_like=True):
    """The RPC stays encoded, so that a daemon can pass it on, or refuse another protocol in plain words."""

    protocol: int
    body: bytes = field(name="call")
    blobs: tuple[bytes, ...] = ()  # a job's program, environment and script


class RpcResponse(Struct, array_like=True):
    answer: AnyAnswer
    last: bool = True


class Unreachable(Refused):
    """No daemon answers, or the one that does has no way to the controller."""

    def __init__(self, detail: str = "") -> None:
        super().__init__(UNREACHABLE, detail)


def connect_to_local_daemon(conf: str) -> socket.socket:
    """Anyone can bind an abstract socket, so a command talks only to a daemon whose user it trusts."""
    untrusted_uids = set()
    for address in _candidate_addresses(socket_name(conf)):
        try:
            sock = connect("\0" + address)
        except OSError:
            continue
        uid = peer_credentials(sock).uid
        if _is_trusted(uid, conf):
            return sock
        untrusted_uids.add(uid)
        sock.close()
    if _UNMAPPED_UID in untrusted_uids and not _is_root_mapped():  # waiting would not help, so it is not Unreachable
        raise Refused("The cluster's daemons cannot be authenticated from inside a container", "run this outside it")
    raise Unreachable(_why_no_daemon(conf))


def is_slurmd_listening(conf: str) -> bool:
    """Whether some slurmd of this cluster is running on this host. It makes no RPC."""
    try:
        connect(f"\0{socket_name(conf)}{NODE_SOCKET_SUFFIX}").close()
    except OSError:
        return False
    return True


def serving_daemons(conf: str, timeout: float) -> set[int]:
    """The pids of the cluster's daemons on this host that answer. One that is exiting may still listen, but not that.

    Each is sent an empty request, which it refuses by itself, with or without a controller.
    """
    pids = set()
    deadline = time.monotonic() + timeout
    for address in addresses_with_prefix(socket_name(conf) + UNIQUE_SOCKET_PREFIX):
        with contextlib.suppress(OSError), connect("\0" + address) as sock:
            sock.settimeout(max(0, deadline - time.monotonic()))
            sock.sendall(encode_frame(None), socket.MSG_NOSIGNAL)
            if sock.recv(1):
                pids.add(peer_credentials(sock).pid)
    return pids


def is_personal_conf(conf: str) -> bool:
    return os.path.realpath(conf) == os.path.realpath(conf_in(personal_directory()))


def _candidate_addresses(name: str) -> Iterator[str]:
    """The two well-known sockets, and then every daemon's own, since anyone could have taken those two names."""
    yield name
    yield name + NODE_SOCKET_SUFFIX
    yield from addresses_with_prefix(name + UNIQUE_SOCKET_PREFIX)


def addresses_with_prefix(prefix: str) -> Iterator[str]:
    """The names of this host's abstract sockets that begin so."""
    with open("/proc/net/unix", errors="replace") as table:
        addresses = {line.split()[-1] for line in table}
    for address in addresses:
        if address.startswith(f"@{prefix}"):
            yield address.removeprefix("@")


def _is_trusted(uid: int, conf: str) -> bool:
    if uid in (0, os.geteuid()):
        return True
    from batchyard.conf.files.load import load  # slow, and needed only for a controller run by SlurmUser
    from batchyard.conf.files.problems import ConfError

    try:
        return load(conf).config.settings.slurm_user in (str(uid), pwd.getpwuid(uid).pw_name)
    except (ConfError, KeyError):
        return False


def _is_root_mapped() -> bool:
    """Whether this process's user namespace has an id for the node's root."""
    with open("/proc/self/uid_map") as file:
        return any(outer_uid == "0" for _, outer_uid, _ in map(str.split, file))


def _why_no_daemon(conf: str) -> str:
    if conf == conf_in(personal_directory()):
        host_conf = find_real_slurm_conf()
        if host_conf:
            return f"set SLURM_CONF={host_conf} to use this host's cluster, or run `batchyard up` to start your own"
        return PERSONAL_CLUSTER_IS_STOPPED
    if os.path.exists(conf):
        return f"no daemon of {conf} is running on this host"
    return f"{conf} is missing"
