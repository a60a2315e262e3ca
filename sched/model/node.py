"""Nodes, as they are stored and shown."""

from enum import StrEnum

from batchyard.conf.records import Device, Labels, LaunchTemplate, NodeConf, Record, Settings
from batchyard.sched.model.messages import StoredEntry
from batchyard.sched.model.resources import GresAllocation
from batchyard.sched.model.telemetry import GpuUtilization

CONTROLLER = ""  # stands for the controller's host in the placement of PrologSlurmctld and EpilogSlurmctld


def heartbeat_interval(settings: Settings) -> float:
    return min(30, settings.node_timeout / 4) or 30


def is_personal(settings: Settings) -> bool:
    """The cluster serves one user, and so must share its machine with whatever else runs there."""
    return "owner_only" in settings.controller_parameters


class PowerState(StrEnum):
    ON = "on"
    OFF = "off"
    STARTING = "starting"
    STOPPING = "stopping"


class PowerRequest(StrEnum):
    """What is to become of a node's power."""

    NONE = ""
    UP = "up"
    DOWN = "down"  # once it is idle
    ASAP = "asap"  # likewise, and it takes no more jobs
    FORCE = "force"  # likewise, and its jobs were ended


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
        """A UUID decides where both have one, since a card's device file may change when its driver is loaded."""
        if self.uuid and other.uuid:
            return self.uuid != other.uuid
        return self.name != other.name or bool(self.files and other.files and self.files != other.files)


class NodeFacts(Record, frozen=True):
    """What a node daemon says about itself."""

    incarnation: str = ""  # SPOOL/BOOT, two ids; when either changes, the node has forgotten its launches
    host_id: str = ""  # equal for processes that share Unix sockets
    arch: str = ""
    os: str = ""
    boot_time: float = 0
    start_time: float = 0
    load: float = 0
    free_memory: int = 0
    cpus: int = 0  # these two are what the machine really has; 0 if it does not say
    memory: int = 0
    conf_digest: str = ""
    devices: tuple[Device, ...] = ()  # the configured ones in their order, with what detection adds; empty without it
    use: tuple[GpuUtilization, ...] = ()
    hostname: str = ""
    instance_id: str = ""
    instance_type: str = ""
    extra: str = ""
    time_left: float | None = None  # until its machine is taken away
    definition: NodeConf | None = None  # under `slurmd -Z`
    device_ids: tuple[DeviceId, ...] = ()  # by position
    enforced: tuple[str, ...] | None = None  # such as ConstrainDevices; None if it does not say
    store_id: str = ""  # of the store that gave it its last job
    foreign_jobs: tuple[int, ...] = ()  # the controller's finding: jobs in its spool that came from another store


class NodeStatus(Record, frozen=True):
    """What the controller remembers about a node across restarts."""

    down: bool = False
    drain: bool = False
    fail: bool = False
    reason: str = ""
    reason_uid: int = 0
    reason_time: float = 0
    comment: str = ""
    extra: str = ""
    features: tuple[str, ...] | None = None  # these three replace the conf's
    weight: int | None = None
    labels: Labels | None = None
    devices: tuple[Device, ...] = ()  # as it last reported them
    device_ids: tuple[DeviceId, ...] = ()  # that its jobs were placed on
    outside_use: dict[int, str] = {}  # by position: who uses a GPU from outside the cluster
    incarnation: str = ""
    definition: NodeConf | None = None  # of a dynamic node, or of a type's node as it was launched
    recipe: LaunchTemplate | None = None  # that it was launched by
    power: PowerState | None = None  # None is on, or for a cloud node off
    power_time: float = 0  # of its last change
    wish: PowerRequest = PowerRequest.NONE
    action: str = ""  # the PowerAction for that wish
    last_start: float = 0  # of its daemon, when it was last powered down
    lease: float = 0  # when its machine is taken away; 0 if never
    active: tuple[str, ...] = ()  # among its changeable features
    inactive: tuple[str, ...] = ()  # the features that ActiveFeatures has left out, which are changeable from then on
    future: bool | None = None  # None is as the conf has it
    claimed: bool = False  # by `slurmd -F`
    resume_time: float = 0  # ResumeAfter
    hostname: str = ""  # these two replace the conf's
    address: str = ""
    instance_id: str = ""
    instance_type: str = ""


class NodeInfo(Record, frozen=True):
    conf: NodeConf  # with any features and weight that were set since
    status: NodeStatus
    facts: NodeFacts
    state: tuple[str, ...]  # UNKNOWN, IDLE, MIXED, ALLOCATED, DOWN or FUTURE, then flags such as DRAIN
    used_cpus: int = 0
    used_memory: int = 0
    used_gres: tuple[GresAllocation, ...] = ()
    partitions: tuple[str, ...] = ()
    last_busy: float = 0
    reservation: str = ""  # that it is in now
