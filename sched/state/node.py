"""One node as the core holds it: its conf, its stored status, what slurmd has reported, and its jobs."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Config, Device, NodeConf
from batchyard.conf.values import hostlist
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import union
from batchyard.sched.model.node import NodeFacts, NodeStatus, PowerRequest, PowerState, is_personal
from batchyard.sched.model.step import StepKey

_NO_FACTS = NodeFacts()
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DETECTED_FIELDS = ("model", "memory", "cores", "links", "fault")  # of a Device


class ResolvedNode(NamedTuple):
    defined: NodeConf  # as the conf, its creation or its launch defined the node
    conf: NodeConf  # the same, with what administrators have set and what slurmd has detected
    status: NodeStatus


class Node:
    """Whoever changes a field on which `usable` or `in_service` depends then calls `NodeTable.reindex`."""

    def __init__(self, resolved: ResolvedNode, resources: NodeResources, has_resume_program: bool) -> None:
        # What the node is.
        self.name = resolved.conf.name
        self.bit = 1 << resources.index  # in every bitmap of nodes
        self.defined = resolved.defined
        self.conf = resolved.conf
        self.powers_up_on_demand = has_resume_program and not self.conf.type  # it is given jobs while it is off
        self.set_status(resolved.status)

        # Its jobs.
        self.resources = resources
        self.job_uids: dict[int, int] = {}  # the owner of each job on the node, by job id
        self.exclusive_user_jobs: set[int] = set()  # the jobs that keep other users off the node
        self.steps: set[StepKey] = set()  # the steps whose end it has yet to report

        # What has been observed since the controller started. `copy_observations` lists these too.
        self.facts = _NO_FACTS
        self.responding = False
        self.missed_heartbeats = 0  # checks since its last report
        self.last_busy = 0.0
        self.in_backoff = False  # launches of its NodeType have failed, and are put off
        self.orphan_steps: set[StepKey] = set()  # steps that it was found running after they had been given up
        self.displaced_jobs: set[int] = set()  # jobs that are being ended because its devices have changed
        self.locked_gpus: dict[int, str] = {}  # by position: the other personal cluster that holds the GPU
        self.outside_processes: dict[int, str] = {}  # by position: processes of no job that holds the GPU

        # What `NodeTable.reindex` last saw.
        self.indexed_flags = (False, False, False, False)
        self.idle_cpus = 0

    def set_status(self, status: NodeStatus) -> None:
        """Also caches what follows from the status, since every start and end of a job asks for that."""
        self.status = status
        self.power = status.power or (PowerState.OFF if self.conf.state == "CLOUD" else PowerState.ON)
        self.future = self.conf.state == "FUTURE" if status.future is None else status.future
        self.used_outside = union(1 << position for position in status.outside_use)  # these devices are taken last
        self.draining_to_power_down = status.power_request in (PowerRequest.ASAP, PowerRequest.FORCE)
        self.out_of_service = status.down or status.drain or status.fail or self.future or self.draining_to_power_down

    def copy_observations(self, old: "Node") -> None:
        """Take over what is not stored from this node's object in the node table that is being replaced."""
        self.facts = old.facts
        self.responding = old.responding
        self.missed_heartbeats = old.missed_heartbeats
        self.last_busy = old.last_busy
        self.in_backoff = old.in_backoff
        self.orphan_steps = old.orphan_steps
        self.displaced_jobs = old.displaced_jobs
        self.locked_gpus = old.locked_gpus
        self.outside_processes = old.outside_processes

    @property
    def dynamic(self) -> bool:
        """Whether `scontrol create` or `slurmd -Z` made the node."""
        return self.status.definition is not None and not self.conf.type

    @property
    def on_controller_host(self) -> bool:
        return self.conf.address in _LOOPBACK

    @property
    def held_devices(self) -> int:
        """The positions of the devices that jobs hold, wholly or in part."""
        return union(held.touched_devices for held in self.resources.holders.values())

    @property
    def in_service(self) -> bool:
        """Whether jobs may count on the node, now or once it is up and responds."""
        return not (self.out_of_service or (self.in_backoff and self.power is not PowerState.ON))

    @property
    def usable(self) -> bool:
        """Whether a job may be given the node now."""
        if self.power is PowerState.ON:
            return self.responding and not (self.orphan_steps or self.displaced_jobs or self.out_of_service)
        return self.powers_up_on_demand and self.power is not PowerState.STOPPING and not self.out_of_service


def resolve_nodes(config: Config, statuses: dict[str, NodeStatus]) -> Iterator[ResolvedNode]:
    """All the nodes, configured and dynamic, by name. A launched node keeps its definition until it is terminated."""
    definitions = {conf.name: conf for conf in config.nodes}
    for name, status in statuses.items():
        if status.definition and (status.definition.type or name not in definitions):
            definitions[name] = status.definition
    personal = is_personal(config.settings)
    for name in sorted(definitions, key=hostlist.sort_key):
        defined = definitions[name]
        status = statuses.get(name, NodeStatus())
        if status.definition and status.definition is not defined:  # the node was dynamic, and the conf has it now
            status = replace(status, definition=None)
        state = defined.state
        if state in ("DOWN", "DRAIN", "FAIL") and not status.reason:
            status = replace(
                status, reason=defined.reason, down=state == "DOWN", drain=state == "DRAIN", fail=state == "FAIL"
            )
        yield ResolvedNode(defined, _effective_conf(defined, status, personal), status)


def _effective_conf(defined: NodeConf, status: NodeStatus, personal: bool) -> NodeConf:
    hardware = defined.hardware
    if status.features is not None:
        hardware = replace(hardware, features=status.features)
    if status.devices and [each.name for each in status.devices] == [each.name for each in hardware.devices]:
        hardware = replace(hardware, devices=_with_detected_fields(hardware.devices, status.devices))
    if status.outside_use and personal:
        hardware = replace(hardware, devices=_withdraw_devices_in_use(hardware.devices, status.outside_use))
    return replace(
        defined,
        hardware=hardware,
        changeable=defined.changeable + status.inactive_features,
        weight=defined.weight if status.weight is None else status.weight,
        labels=defined.labels if status.labels is None else status.labels,
        topology=defined.topology if status.topology is None else status.topology,
    )


def _with_detected_fields(configured: tuple[Device, ...], detected: tuple[Device, ...]) -> tuple[Device, ...]:
    """Complete the configured devices. Files and UUIDs are left out, so that like nodes stay in one NodeClass.

    A device takes the index that its vendor's tools show, unless two of its name share one, as MIG slices do.
    """
    counts = Counter((found.name, found.index) for found in detected)
    ambiguous = {name for (name, _), count in counts.items() if count > 1}
    completed = []
    for device, found in zip(configured, detected, strict=True):
        fields = {name: getattr(device, name) or getattr(found, name) for name in _DETECTED_FIELDS}
        index = device.index if device.name in ambiguous else found.index
        completed.append(replace(device, index=index, **fields))
    return tuple(completed)


def _withdraw_devices_in_use(devices: tuple[Device, ...], users: dict[int, str]) -> tuple[Device, ...]:
    marked = []
    for position, device in enumerate(devices):
        if position in users and not device.fault:
            device = replace(device, fault=f"in use outside the cluster, by {users[position]}")
        marked.append(device)
    return tuple(marked)
