"""Keeps the personal clusters of one machine off each other's GPUs, even before a job has touched its card.

A personal cluster locks each GPU that it has handed out. The lock is an abstract Unix socket named after the card, so
it works between users, needs no file, and goes with its holder.

Before the core decides anything, it is told which cards others have locked. Before its decisions are committed, the
cards that it chose are locked. If another cluster took one in between, the batch is dropped, and the controller decides
again from what is on disk. So no job is acknowledged or launched with a card that another cluster holds.
"""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from batchyard.client.transport.loop import Timer
from batchyard.conf.records import Device
from batchyard.sched.model.events import GpusLocked
from batchyard.sched.model.node import is_personal
from batchyard.sched.state.node_table import Node, NodeTable

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_POLL = 0.5  # seconds between looks, while another cluster holds a card


class GpuTaken(Exception):
    """Another cluster has locked a card since the core was last told."""


class _Card(NamedTuple):
    node: Node
    position: int
    lock: str


class GpuLocks:
    def __init__(self, controller: "Controller") -> None:
        self._controller = controller
        self._locks: dict[str, ExitStack] = {}
        self._handed_out: set[str] | None = None  # as last committed
        self._node_table: NodeTable | None = None
        self._fleet_cards: list[_Card] = []
        self._poll: Timer | None = None

    def look(self) -> None:
        """Tells the core which cards other clusters hold."""
        holders: dict[Node, dict[int, str]] = {}
        for node, position, lock in self._cards():
            taken = holders.setdefault(node, {})
            if lock not in self._locks and _is_taken(lock):
                taken[position] = node.locked_gpus.get(position) or _holder(lock)
        for node, taken in holders.items():
            if taken != node.locked_gpus:
                self._controller.engine.handle(GpusLocked(node.name, taken))
        if any(holders.values()) and not self._poll:
            self._poll = self._controller.loop.after(_POLL, lambda: setattr(self, "_poll", None))  # each turn looks

    def follow_core(self) -> None:
        """Locks the cards that jobs hold, and unlocks the others."""
        held = {card.lock for card in self._cards() if card.node.held_devices >> card.position & 1}
        for lock in self._locks.keys() - held:
            self._locks.pop(lock).close()
        for lock in sorted(held - self._locks.keys()):
            try:
                self._locks[lock] = _take(lock)
            except OSError:
                # A job that was running already keeps its card, though the lock went while the controller was down.
                if self._handed_out is not None and lock not in self._handed_out:
                    raise GpuTaken from None
        self._handed_out = held

    def _cards(self) -> list[_Card]:
        """The detected devices of this machine. They change only when the fleet is made anew."""
        cluster = self._controller.engine.core.cluster
        if cluster.node_table is not self._node_table:
            self._node_table = cluster.node_table
            nodes = [
                node
                for node in cluster.node_table.by_index
                if node.on_controller_host and is_personal(cluster.settings)
            ]
            self._fleet_cards = [
                _Card(node, position, _lock_name(device))
                for node in nodes
                for position, device in enumerate(node.status.devices)
                if device.uuid or device.model
            ]
        return self._fleet_cards


def _lock_name(device: Device) -> str:
    """The cores of one Neuron device share a file, and differ in their index."""
    identity = device.uuid or f"{','.join(device.files)}:{device.index if device.name == 'neuron' else ''}"
    return f"batchyard/gpu/{crc32(os.fsencode(identity)):08x}"


def _socket() -> socket.socket:
    """A datagram socket, because connecting to one costs its owner nothing."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _take(lock: str) -> ExitStack:
    """With a second name beside it, which says who holds it."""
    with ExitStack() as sockets:
        for name in (f"{lock}/{os.getuid()}/{os.getpid()}", lock):
            sockets.enter_context(_socket()).bind(f"\0{name}")
        return sockets.pop_all()


def _is_taken(lock: str) -> bool:
    with _socket() as probe:
        return probe.connect_ex(f"\0{lock}") == 0


def _holder(lock: str) -> str:
    for line in Path("/proc/net/unix").read_text(errors="replace").splitlines():
        uid, _, pid = line.partition(f"@{lock}/")[2].partition("/")
        if uid.isdecimal() and pid.isdecimal():
            return f"the personal cluster of uid {uid}, whose slurmctld is process {pid}"
    return "another personal cluster"
