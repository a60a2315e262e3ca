"""One node as the core holds it: what the conf, its stored status and its daemon together make of it."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import or_

from msgspec.structs import replace

from batchyard.conf.records import Config, Device, NodeConf
from batchyard.conf.values import hostlist
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.node import NodeFacts, NodeStatus, PowerRequest, PowerState, is_personal
from batchyard.sched.model.step import StepKey

_NO_FACTS = NodeFacts()
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_FOUND = ("model", "memory", "cores", "links", "fault")


class Node:
    def __init__(self, defined: NodeConf, conf: NodeConf, status: NodeStatus, pool: NodeResources, wakes: bool) -> None:
        self.defined, self.conf, self.resources = defined, conf, pool
        self.name, self.bit = conf.name, 1 << pool.index
        self.powers_up_on_demand = wakes and not conf.type  # it takes jobs while it is off, and is then powered up
        self.facts = _NO_FACTS
        self.responding = False
        self.in_backoff = False  # its type is backing off
        self.missed_heartbeats = 0  # checks since its last report
        self.last_busy = 0.0
        self.steps: set[StepKey] = set()  # whose end it has yet to report
        self.orphan_steps: set[StepKey] = set()  # which it was found running after they had been given up
        self.displaced_jobs: set[int] = set()  # the jobs that are being ended because its devices have changed
        self.locked_gpus: dict[int, str] = {}  # by position: the other personal cluster that holds it
        self.outside_processes: dict[int, str] = {}  # by position: those on it that belong to no job that holds it
        self.job_uids: dict[int, int] = {}  # the uid of each job
        self.exclusive_user_jobs: set[int] = set()  # the jobs that keep other users out
        self.filed = False, False, False, False  # usable, in service, sharing and asleep, as the fleet has it
        self.idle_cpus = 0  # likewise
        self.set_status(status)

    def set_status(self, status: NodeStatus) -> None:
        """With what follows from it, which every start and end of a job asks for."""
        self.status = status
        self.power = status.power or (PowerState.OFF if self.conf.state == "CLOUD" else PowerState.ON)
        self.future = self.conf.state == "FUTURE" if status.future is None else status.future
        self.used_outside = sum(1 << position for position in status.outside_use)  # these devices are taken last
        self.leaving = status.wish in (PowerRequest.ASAP, PowerRequest.FORCE)
        self.withheld = status.down or status.drain or status.fail or self.future or self.leaving

    @property
    def dynamic(self) -> bool:
        return self.status.definition is not None and not self.conf.type

    @property
    def on_controller_host(self) -> bool:
        return self.conf.address in _LOOPBACK

    @property
    def held_devices(self) -> int:
        return reduce(or_, (held.touched_devices for held in self.resources.holders.values()), 0)

    @property
    def in_service(self) -> bool:
        return not (self.withheld or (self.in_backoff and self.power is not PowerState.ON))

    @property
    def usable(self) -> bool:
        if self.power is PowerState.ON:
            return self.responding and not (self.orphan_steps or self.displaced_jobs or self.withheld)
        return self.powers_up_on_demand and self.power is not PowerState.STOPPING and not self.withheld


def definitions(config: Config, statuses: dict[str, NodeStatus]) -> Iterator[tuple[NodeConf, NodeConf, NodeStatus]]:
    """Each node as it was defined and as it is, in order. A launched node stays as it was until it is terminated."""
    defined = {conf.name: conf for conf in config.nodes}
    for name, status in statuses.items():
        if status.definition and (status.definition.type or name not in defined):
            defined[name] = status.definition
    for name in sorted(defined, key=hostlist.sort_key):
        conf, status = defined[name], statuses.get(name, NodeStatus())
        if status.definition and status.definition is not conf:  # it was dynamic, and the conf has it now
            status = replace(status, definition=None)
        if conf.state in ("DOWN", "DRAIN", "FAIL") and not status.reason:
            flags = {state.lower(): conf.state == state for state in ("DOWN", "DRAIN", "FAIL")}
            status = replace(status, reason=conf.reason, **flags)
        yield conf, _as_it_is(conf, status, is_personal(config.settings)), status


def _as_it_is(conf: NodeConf, status: NodeStatus, personal: bool) -> NodeConf:
    """With what administrators have set, and what the node has found."""
    hardware = conf.hardware
    if status.features is not None:
        hardware = replace(hardware, features=status.features)
    if status.devices and [each.name for each in status.devices] == [each.name for each in hardware.devices]:
        hardware = replace(hardware, devices=_completed(hardware.devices, status.devices))
    if status.outside_use and personal:
        hardware = replace(hardware, devices=_without_those_in_use(hardware.devices, status.outside_use))
    changes = {name: value for name in ("weight", "labels") if (value := getattr(status, name)) is not None}
    return replace(conf, hardware=hardware, changeable=conf.changeable + status.inactive, **changes)


def _completed(configured: tuple[Device, ...], reported: tuple[Device, ...]) -> tuple[Device, ...]:
    """Not with files or UUIDs, so that nodes that are alike stay so.

    A device takes the index that its maker's tools show, unless two of its name share one, as MIG slices do.
    """
    counts = Counter((found.name, found.index) for found in reported)
    ambiguous = {name for (name, _), count in counts.items() if count > 1}
    completed = []
    for device, found in zip(configured, reported, strict=True):
        facts = {name: getattr(device, name) or getattr(found, name) for name in _FOUND}
        completed.append(replace(device, index=device.index if device.name in ambiguous else found.index, **facts))
    return tuple(completed)


def _without_those_in_use(devices: tuple[Device, ...], users: dict[int, str]) -> tuple[Device, ...]:
    return tuple(
        replace(device, fault=f"in use outside the cluster, by {users[position]}")
        if position in users and not device.fault
        else device
        for position, device in enumerate(devices)
    )
