"""Nodes, as they are stored and shown."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import field

from batchyard.conf.records import Device, Labels, LaunchTemplate, NodeConf, PartitionConf, Record, Settings
from batchyard.sched.model.messages import StoredEntry
from batchyard.sched.model.resources import GresAllocation
from batchyard.sched.model.telemetry import GpuUtilization

CONTROLLER = ""  # stands for the controller's host in the placement of PrologSlurmctld and EpilogSlurmctld

_MAX_HEARTBEAT_INTERVAL = 30  # seconds
_HEARTBEATS_PER_TIMEOUT = 4


def heartbeat_interval(settings: Settings) -> float:
    if not settings.node_timeout:
        return _MAX_HEARTBEAT_INTERVAL
    return min(_MAX_HEARTBEAT_INTERVAL, settings.node_timeout / _HEARTBEATS_PER_TIMEOUT)


def is_personal(settings: Settings) -> bool:
    """Whether the cluster serves one user, and so must share its machine with whatever else runs there."""
    return "owner_only" in settings.controller_parameters


def power_setting(name: str, node: NodeConf, partitions: Iterable[PartitionConf], settings: Settings) -> float:
    """SuspendTime, SuspendTimeout or ResumeTimeout: the node's own, or its partitions' highest, or the cluster's."""
    if name == "suspend_time" and node.suspend_time is not None:
        return node.suspend_time
    of_partitions = [getattr(partition, name) for partition in partitions if getattr(partition, name) is not None]
    return float(max(of_partitions, default=getattr(settings, name)))


class PowerState(StrEnum):
    """lifecycle/node_transitions.py has the legal changes between these."""

    ON = "on"
    OFF = "off"  # Slurm's POWERED_DOWN
    STARTING = "starting"  # POWERING_UP
    STOPPING = "stopping"  # POWERING_DOWN


class PowerRequest(StrEnum):
    """A change of a node's power that has been asked for, as by `scontrol power`, and has not yet begun."""

    NONE = ""
    UP = "up"
    DOWN = "down"  # power down once the node is idle
    ASAP = "asap"  # as DOWN, and the node takes no more jobs
    FORCE = "force"  # as ASAP, and the node's jobs have been ended


POWER_DOWN_REQUESTS = PowerRequest.DOWN, PowerRequest.ASAP, PowerRequest.FORCE


class StoreId(StoredEntry, frozen=True, tag="StoreId"):
    """Made at random with the store. Nodes remember it, so a controller can tell whether their jobs are its own."""

    value: str

    @property
    def key(self) -> str:
        return ""


class DeviceId(Record, frozen=True, array_like=True, gc=False):
    """Which physical device is at a position. What is not known is empty."""

    name: str
    uuid: str = ""
    files: tuple[str, ...] = ()

    def differs_from(self, other: "DeviceId") -> bool:
        """A UUID decides where both have one, since a GPU's device file may change when its driver is loaded."""
        if self.uuid and other.uuid:
            return self.uuid != other.uuid
        if self.name != other.name:
            return True
        return bool(self.files and other.files and self.files != other.files)


class NodeFacts(Record, frozen=True):
    """What slurmd says about its node when it registers."""

    incarnation: str = ""  # SPOOL/BOOT, two ids; when either changes, the node has forgotten its launches
    host_id: str = ""  # equal for processes that share Unix sockets
    arch: str = ""
    os: str = ""
    boot_time: float = 0
    start_time: float = 0  # of slurmd
    load: float = 0
    free_memory: int = 0
    cpus: int = 0  # what the machine really has; 0 if slurmd does not say
    memory: int = 0  # what the machine really has; 0 if slurmd does not say
    conf_digest: str = ""
    devices: tuple[Device, ...] = ()  # the configured ones in their order, with what detection adds; empty without it
    use: tuple[GpuUtilization, ...] = ()
    hostname: str = ""
    instance_id: str = ""
    instance_type: str = ""
    extra: str = ""
    topology: str | None = None  # of a cloud node, from `slurmd --conf`
    time_left: float | None = None  # seconds until the machine is taken away
    definition: NodeConf | None = None  # under `slurmd -Z`
    device_ids: tuple[DeviceId, ...] = ()  # by position
    enforced: tuple[str, ...] | None = None  # such as ConstrainDevices; None if slurmd does not say
    store_id: str = ""  # of the store that gave the node its last job
    foreign_jobs: tuple[int, ...] = ()  # the controller's finding: jobs in the spool that came from another store


class NodeStatus(Record, frozen=True):
    """What the controller remembers about a node across restarts."""

    # The flags of Slurm's node state, and their reason.
    down: bool = False
    drain: bool = False
    fail: bool = False
    reason: str = ""
    reason_uid: int = 0
    reason_time: float = 0

    # What administrators have set. None stands for the value in the conf.
    comment: str = ""
    extra: str = ""
    features: tuple[str, ...] | None = None
    weight: int | None = None
    labels: Labels | None = None
    topology: str | None = None  # a cloud node's `slurmd --conf` sets it too

    # What the node has reported.
    devices: tuple[Device, ...] = ()
    device_ids: tuple[DeviceId, ...] = ()  # the devices that its jobs were placed on
    outside_use: dict[int, str] = {}  # by position: who uses a GPU from outside the cluster
    incarnation: str = ""

    # Nodes that come and go.
    definition: NodeConf | None = None  # of a dynamic node, or of an autoscaled node as it was launched
    creation_time: float = 0  # of a dynamic node
    launch_template: LaunchTemplate | None = field(default=None, name="recipe")  # with which it was launched
    power: PowerState | None = None  # None stands for ON, or for OFF if the node has State=CLOUD
    power_time: float = 0  # when `power` last changed
    power_request: PowerRequest = field(default=PowerRequest.NONE, name="wish")
    power_action: str = field(default="", name="action")  # the PowerAction that is to carry out that request
    last_slurmd_start: float = field(default=0, name="last_start")  # of the slurmd that ran before it was powered down
    lease_end: float = field(default=0, name="lease")  # when its machine is taken away; 0 if never
    active_features: tuple[str, ...] = field(default=(), name="active")  # among its changeable features
    inactive_features: tuple[str, ...] = field(default=(), name="inactive")  # left out of ActiveFeatures; changeable
    future: bool | None = None  # None stands for the State in the conf
    claimed: bool = False  # by `slurmd -F`
    resume_time: float = 0  # ResumeAfter
    hostname: str = ""  # replaces the conf's NodeHostname
    address: str = ""  # replaces the conf's NodeAddr
    instance_id: str = ""
    instance_type: str = ""


class NodeInfo(Record, frozen=True):
    """A node as sinfo and scontrol see it."""

    conf: NodeConf  # with any features and weight that were set since
    status: NodeStatus
    facts: NodeFacts
    state: tuple[str, ...]  # UNKNOWN, IDLE, MIXED, ALLOCATED, DOWN or FUTURE, then flags such as DRAIN
    used_cpus: int = 0
    used_memory: int = 0
    used_gres: tuple[GresAllocation, ...] = ()
    partitions: tuple[str, ...] = ()
    last_busy: float = 0
    reservation: str = ""  # the one that the node is in now
