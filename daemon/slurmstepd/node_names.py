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
from batchyard.daemon.slurmstepd.context import NodeContext

_HOSTS = "/etc/hosts"
_RESOLVED_STUB = "127.0.0.53"
_SUCCESS = b"\n"  # what the child that makes a namespace answers in place of an error


class HostsEntry(NamedTuple):
    address: str
    names: list[str]


def make_resolvable(context: NodeContext) -> NodeContext:
    """Make the names resolve for this process, which must have no other thread, and for all that it starts.

    Returns the context, with `host_aliases` set if that is the method.
    """
    if not context.virtual_nodes:
        return context
    host = os.uname().nodename
    entries = [HostsEntry(address, names) for address, *names in _read_words(_HOSTS)]
    extended = with_nodes(entries, host, context.virtual_nodes)
    if extended == entries:
        return context
    try:
        with _locked_directory(context.conf) as directory:
            prefers_aliases = os.getuid() != 0 and _asks_systemd_resolved()
            if not prefers_aliases and _enter_namespace(context, directory, extended):
                return context
            aliases = os.path.join(directory, "aliases")
            _rewrite_in_place(aliases, [f"{name} {host}" for name in context.virtual_nodes])
            return replace(context, host_aliases=aliases)
    except OSError as error:
        _warn(f"the node names will not resolve in jobs: {error}")
        return context


def with_nodes(entries: list[HostsEntry], host: str, nodes: Sequence[str]) -> list[HostsEntry]:
    """The entries of a hosts file, changed so that the host name and every node's name have one address."""
    ipv4_addresses = [entry.address for entry in entries if host in entry.names and "." in entry.address]
    own_address = ipv4_addresses[0] if ipv4_addresses else "127.0.0.1"
    known = {name for entry in entries if entry.address == own_address for name in entry.names}
    if known.issuperset(nodes):
        return entries
    missing = dict.fromkeys(name for name in (host, *nodes) if name not in known)
    # Another machine may have a node's name.
    others = [HostsEntry(address, [name for name in names if name not in missing]) for address, names in entries]
    return [entry for entry in others if entry.names] + [HostsEntry(own_address, [name]) for name in missing]


def _asks_systemd_resolved() -> bool:
    """Whether host names go to systemd-resolved through DNS. Its own NSS module, `resolve`, ignores HOSTALIASES."""
    servers = [values for key, *values in _read_words("/etc/resolv.conf") if key == "nameserver"]
    if not servers or servers[0] != [_RESOLVED_STUB]:
        return False
    sources = [source for key, *values in _read_words("/etc/nsswitch.conf") if key == "hosts:" for source in values]
    return "dns" in sources and "resolve" not in sources


def _enter_namespace(context: NodeContext, directory: str, entries: list[HostsEntry]) -> bool:
    """Join the cluster's namespace, or make it. Returns whether that worked."""
    hosts = os.path.join(directory, "hosts")
    _rewrite_in_place(hosts, [" ".join([address, *names]) for address, names in entries])
    try:
        if not _join_existing_namespace(context.conf):
            with _new_namespace(hosts) as pid:
                _join_namespaces_of(pid)
    except OSError as error:
        cause = linux.user_namespace_restriction() or error
        _warn(f"the node names resolve in jobs only if DNS knows this host, or once they are in {_HOSTS}: {cause}")
        return False
    job_namespace.record_member(context.conf, context.node)
    return True


def _join_existing_namespace(conf: str) -> bool:
    """Returns whether another node's slurmstepd was in a namespace that is still good."""
    member = job_namespace.find_member(conf)
    try:
        # Replacing the machine's /etc/hosts uncovers it in the namespace too.
        hosts = os.path.join(job_namespace.directory_of(conf), "hosts")
        if member is None or not os.path.samefile(f"/proc/{member}/root{_HOSTS}", hosts):
            return False
        _join_namespaces_of(member)
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return False
    return True


def _join_namespaces_of(pid: int) -> None:
    is_root = os.getuid() == 0
    kinds = ("mnt",) if is_root else ("user", "mnt")
    with contextlib.ExitStack() as stack:
        namespaces = [stack.enter_context(open(f"/proc/{pid}/ns/{kind}")) for kind in kinds]
        for namespace in namespaces:
            linux.setns(namespace.fileno())
    if not is_root:
        linux.drop_capabilities()  # or supervisors would open the user's files whatever their modes


@contextlib.contextmanager
def _new_namespace(hosts: str) -> Iterator[int]:
    """Gives the pid of a child that is inside. A child tries it, because a half-made namespace cannot be left."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            linux.unshare_mounts()
            linux.bind_mount(hosts, _HOSTS)
            theirs.send(_SUCCESS)
            theirs.recv(1)  # until the parent has joined
        except OSError as error:
            theirs.send(os.fsencode(f"{error.strerror}\n"))
        finally:
            os._exit(0)
    theirs.close()
    try:
        answer = ours.recv(4096)
        if answer != _SUCCESS:
            raise OSError(f"no namespace can be made ({os.fsdecode(answer).strip()})")
        yield pid
    finally:
        ours.close()
        os.waitpid(pid, 0)


@contextlib.contextmanager
def _locked_directory(conf: str) -> Iterator[str]:
    """The directory of the two methods' files, locked against the other nodes, which start at the same time."""
    directory = job_namespace.directory_of(conf)
    os.makedirs(directory, exist_ok=True)
    os.chmod(directory, 0o755)
    lock = os.open(os.path.join(directory, "lock"), os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory
    finally:
        os.close(lock)


def _read_words(path: str) -> list[list[str]]:
    """The words of each line that has any, without comments."""
    try:
        with open(path, errors="surrogateescape") as file:
            lines = [line.partition("#")[0].split() for line in file]
    except OSError:
        return []
    return [words for words in lines if words]


def _rewrite_in_place(path: str, lines: list[str]) -> None:
    """The file is not replaced, because running jobs may have this very file mounted."""
    content = os.fsencode("".join(f"{line}\n" for line in lines))
    with open(os.open(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(content)
        file.truncate()


def _warn(text: str) -> None:
    print(f"slurmstepd: warning: {text}", file=sys.stderr, flush=True)
