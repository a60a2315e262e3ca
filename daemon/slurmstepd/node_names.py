"""Makes a virtual cluster's node names resolve inside its jobs, without root and without changing the machine.

Every name gets the address of the machine's own host name, because programs such as torchrun compare the two to learn
whether they run on the node that was named. There are two methods:

- A mount namespace, in which a longer copy covers /etc/hosts. It works for every resolver. An ordinary user needs a
  user namespace for it, where setuid programs gain nothing and other users' files belong to nobody. All the cluster's
  nodes share one, because MPI's shared memory does not work between processes in different user namespaces.
- HOSTALIASES, which makes the C library ask DNS for the host name in place of a node's. It has no side effects, but
  needs a DNS server that knows the host name. systemd-resolved does, and Ubuntu, which restricts user namespaces,
  has it.

An ordinary user gets the second method where it is known to work. Otherwise the first is tried, and then the second.
"""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.transport import job_namespace
from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import masks
from batchyard.daemon.slurmstepd.context import NodeContext

_HOSTS = "/etc/hosts"
_RESOLVED_STUB = "127.0.0.53"


class HostsEntry(NamedTuple):
    address: str
    names: list[str]


def make_resolvable(context: NodeContext) -> NodeContext:
    """For this process, which must have no other thread, and for all that it starts."""
    if not context.virtual_nodes:
        return context
    host = os.uname().nodename
    entries = [HostsEntry(words[0], words[1:]) for words in _lines(_HOSTS)]
    extended = with_nodes(entries, host, context.virtual_nodes)
    if extended == entries:
        return context
    try:
        with _locked_directory(context.conf) as directory:
            prefers_aliases = os.getuid() != 0 and _asks_systemd_resolved()
            if not prefers_aliases and _enter_namespace(context, directory, extended):
                return context
            aliases = os.path.join(directory, "aliases")
            _write(aliases, [f"{name} {host}" for name in context.virtual_nodes])
            return replace(context, host_aliases=aliases)
    except OSError as error:
        _warn(f"the node names will not resolve in jobs: {error}")
        return context


def with_nodes(entries: list[HostsEntry], host: str, nodes: Sequence[str]) -> list[HostsEntry]:
    """The entries of a hosts file, changed so that the host name and every node's name have one address."""
    own = next((entry.address for entry in entries if host in entry.names and "." in entry.address), "127.0.0.1")
    known = {name for entry in entries if entry.address == own for name in entry.names}
    if known.issuperset(nodes):
        return entries
    missing = dict.fromkeys(name for name in (host, *nodes) if name not in known)
    # Another machine may have a node's name.
    others = [HostsEntry(address, [name for name in names if name not in missing]) for address, names in entries]
    return [entry for entry in others if entry.names] + [HostsEntry(own, [name]) for name in missing]


def _asks_systemd_resolved() -> bool:
    """Whether host names go to it through DNS. Its own NSS module, `resolve`, ignores HOSTALIASES."""
    servers = [words[1:] for words in _lines("/etc/resolv.conf") if words[0] == "nameserver"]
    sources = [source for words in _lines("/etc/nsswitch.conf") if words[0] == "hosts:" for source in words[1:]]
    return servers[:1] == [[_RESOLVED_STUB]] and "dns" in sources and "resolve" not in sources


def _enter_namespace(context: NodeContext, directory: str, entries: list[HostsEntry]) -> bool:
    hosts = os.path.join(directory, "hosts")
    _write(hosts, [" ".join([address, *names]) for address, names in entries])
    try:
        if not _join_member(context.conf):
            with _new_namespace(hosts) as pid:
                _join(pid)
    except OSError as error:
        cause = masks.user_namespace_restriction() or error
        _warn(f"the node names resolve in jobs only if DNS knows this host, or once they are in {_HOSTS}: {cause}")
        return False
    job_namespace.record_member(context.conf, context.node)
    return True


def _join_member(conf: str) -> bool:
    member = job_namespace.find_member(conf)
    try:
        # Replacing the machine's /etc/hosts uncovers it in the namespace too.
        hosts = os.path.join(job_namespace.directory_of(conf), "hosts")
        if member is None or not os.path.samefile(f"/proc/{member}/root{_HOSTS}", hosts):
            return False
        _join(member)
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return False
    return True


def _join(pid: int) -> None:
    kinds = ("user", "mnt") if os.getuid() else ("mnt",)
    with contextlib.ExitStack() as stack:
        for namespace in [stack.enter_context(open(f"/proc/{pid}/ns/{kind}")) for kind in kinds]:
            linux.setns(namespace.fileno())
    if os.getuid():
        linux.drop_capabilities()  # or supervisors would open the user's files whatever their modes


@contextlib.contextmanager
def _new_namespace(hosts: str) -> Iterator[int]:
    """Gives the pid of a child that is inside. A child tries it, because a half-made namespace cannot be left."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if not pid:
        try:
            ours.close()
            linux.unshare_mounts()
            linux.bind_mount(hosts, _HOSTS)
            theirs.send(b"\n")
            theirs.recv(1)
        except OSError as error:
            theirs.send(os.fsencode(f"{error.strerror}\n"))
        finally:
            os._exit(0)
    theirs.close()
    try:
        answer = ours.recv(4096)
        if answer != b"\n":
            raise OSError(f"no namespace can be made ({os.fsdecode(answer).strip()})")
        yield pid
    finally:
        ours.close()
        os.waitpid(pid, 0)


@contextlib.contextmanager
def _locked_directory(conf: str) -> Iterator[str]:
    """Locked against the cluster's other nodes, which start at the same time."""
    directory = job_namespace.directory_of(conf)
    os.makedirs(directory, exist_ok=True)
    os.chmod(directory, 0o755)
    lock = os.open(os.path.join(directory, "lock"), os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory
    finally:
        os.close(lock)


def _lines(path: str) -> list[list[str]]:
    """The words of each line that has any, without comments."""
    try:
        with open(path, errors="surrogateescape") as file:
            return [words for line in file if (words := line.partition("#")[0].split())]
    except OSError:
        return []


def _write(path: str, lines: list[str]) -> None:
    """In place, because running jobs may have this very file mounted."""
    content = os.fsencode("".join(f"{line}\n" for line in lines))
    with open(os.open(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(content)
        file.truncate()


def _warn(text: str) -> None:
    print(f"slurmstepd: warning: {text}", file=sys.stderr, flush=True)
