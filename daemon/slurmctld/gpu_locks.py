"""Keeps the personal clusters of one machine off each other's GPUs, even before a job has touched its GPU.

A personal cluster locks each GPU that it has handed out. The lock is an abstract Unix socket named after the GPU, so
it works between users, needs no file, and goes with its holder.

Before the core decides anything, it is told which GPUs others have locked. Before its decisions are committed, the
GPUs that it chose are locked. If another cluster took one in between, the batch is dropped, and the controller decides
again from what is on disk. So no job is acknowledged or launched with a GPU that another cluster holds.
"""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Device
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.sched.model.node import is_personal
from batchyard.sched.model.node_reports import GpusLocked
from batchyard.sched.state.node import Node
from batchyard.sched.state.node_table import NodeTable

_POLL_INTERVAL = 0.5  # seconds, while another cluster holds a GPU


class GpuTaken(Exception):
    """Another cluster has locked a GPU since the core was last told."""


class _LocalGpu(NamedTuple):
    node: Node
    position: int  # among the node's devices
    lock_name: str

    @property
    def is_allocated(self) -> bool:
        return bool(self.node.held_devices & (1 << self.position))


class GpuLocks:
    def __init__(self, loop: EventLoop, engine: Engine) -> None:
        self._loop = loop
        self._engine = engine
        self._held_locks: dict[str, ExitStack] = {}  # by name
        self._committed_names: set[str] | None = None  # the locks of the GPUs that jobs held at the last commit
        self._is_poll_scheduled = False
        # `_local_gpus` caches its result for as long as the core keeps this node table.
        self._cached_table: NodeTable | None = None
        self._cached_gpus: list[_LocalGpu] = []

    def report_foreign_locks(self) -> None:
        """Tell the core which GPUs other clusters hold, where that has changed."""
        holders_by_node: dict[Node, dict[int, str]] = {}
        for node, position, lock_name in self._local_gpus():
            holders = holders_by_node.setdefault(node, {})
            if lock_name not in self._held_locks and _is_locked(lock_name):
                holders[position] = node.locked_gpus.get(position) or _describe_holder(lock_name)
        for node, holders in holders_by_node.items():
            if holders != node.locked_gpus:
                self._engine.handle(GpusLocked(node.name, holders))
        if any(holders_by_node.values()) and not self._is_poll_scheduled:
            self._is_poll_scheduled = True
            self._loop.after(_POLL_INTERVAL, self._on_poll)

    def _on_poll(self) -> None:
        """Waking the loop is enough, since the end of every turn calls `report_foreign_locks`."""
        self._is_poll_scheduled = False

    def lock_allocated_gpus(self) -> None:
        """Lock the GPUs that jobs hold, and unlock the others. Raises GpuTaken."""
        allocated = {gpu.lock_name for gpu in self._local_gpus() if gpu.is_allocated}
        for lock_name in self._held_locks.keys() - allocated:
            self._held_locks.pop(lock_name).close()
        for lock_name in sorted(allocated - self._held_locks.keys()):
            try:
                self._held_locks[lock_name] = _acquire(lock_name)
            except OSError:
                # A job that was running already keeps its GPU, though the lock went while the controller was down.
                is_newly_allocated = self._committed_names is not None and lock_name not in self._committed_names
                if is_newly_allocated:
                    raise GpuTaken from None
        self._committed_names = allocated

    def _local_gpus(self) -> list[_LocalGpu]:
        """The detected devices of this machine. They change only when the node table is rebuilt."""
        cluster = self._engine.cluster
        if cluster.node_table is not self._cached_table:
            self._cached_table = cluster.node_table
            self._cached_gpus = _find_local_gpus(cluster.node_table) if is_personal(cluster.settings) else []
        return self._cached_gpus


def _find_local_gpus(node_table: NodeTable) -> list[_LocalGpu]:
    gpus = []
    for node in node_table.by_index:
        if not node.on_controller_host:
            continue
        for position, device in enumerate(node.status.devices):
            is_detected = device.uuid or device.model
            if is_detected:
                gpus.append(_LocalGpu(node, position, _lock_name(device)))
    return gpus


def _lock_name(device: Device) -> str:
    """The cores of one Neuron device share a file, and differ in their index."""
    identity = device.uuid or f"{','.join(device.files)}:{device.index if device.name == 'neuron' else ''}"
    return f"batchyard/gpu/{crc32(os.fsencode(identity)):08x}"


def _lock_socket() -> socket.socket:
    """A datagram socket, because connecting to one costs its owner nothing."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _acquire(lock_name: str) -> ExitStack:
    """Bind the lock's name, and a second name beside it that says who holds it. Raises OSError if it is taken."""
    with ExitStack() as sockets:
        for name in (f"{lock_name}/{os.getuid()}/{os.getpid()}", lock_name):
            sockets.enter_context(_lock_socket()).bind(f"\0{name}")
        return sockets.pop_all()


def _is_locked(lock_name: str) -> bool:
    with _lock_socket() as probe:
        return probe.connect_ex(f"\0{lock_name}") == 0


def _describe_holder(lock_name: str) -> str:
    for line in Path("/proc/net/unix").read_text(errors="replace").splitlines():
        _, _, holder = line.partition(f"@{lock_name}/")
        uid, _, pid = holder.partition("/")
        if uid.isdecimal() and pid.isdecimal():
            return f"the personal cluster of uid {uid}, whose slurmctld is process {pid}"
    return "another personal cluster"
