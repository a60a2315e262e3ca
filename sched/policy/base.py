"""What the core asks of each policy that has state of its own."""

from collections.abc import Callable, Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.events import Called, Snapshot
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.replies import AnyAnswer
from batchyard.sched.state.slicing import Work

if TYPE_CHECKING:
    from batchyard.sched.state.cluster import ClusterState

Handlers = Mapping[type, Callable[[Called, Any], AnyAnswer | Work[AnyAnswer] | None]]


class Policy:
    """It is made before any job is added, and stores what it must with `ClusterState.store`."""

    wake_time = inf  # when `tick` is next due

    def __init__(self, cluster: "ClusterState", stored: Snapshot) -> None:
        self.cluster = cluster

    def handlers(self) -> Handlers:
        return {}

    def configure(self) -> None:
        """At the start, and whenever the conf, the nodes or the partitions have changed. Every job is then reviewed."""

    def review(self, job: Job) -> None:
        """For each job after `configure`, a slice at a time. No job starts until the last has been reviewed."""

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        """At submission, or at the update of a pending `job`. It fills in defaults, or raises Refused."""
        return spec

    def hindrance(self, job: Job, partition: PartitionConf) -> str:
        """Why a pending job may not queue in this partition. `ClusterState.revisit` has it asked again."""
        return ""

    def note(self, job: Job) -> None:
        """A job is new or has changed. This comes several times for each, so it must cost little."""

    def shift(self, seconds: float) -> None:
        """The clock was set, and the jobs' times have moved with it."""

    def tick(self) -> None:
        pass
