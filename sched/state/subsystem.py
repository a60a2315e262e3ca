"""The hooks by which the core, and the layers below a subsystem, call that subsystem without importing it."""

from math import inf

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import Identity, Job, JobSpec


class Subsystem:
    """A part of the core that follows the jobs, the conf or the clock, much as a plugin does in Slurm.

    `Core` makes each subsystem before any job is added, and registers it with `ClusterState.register`. A subsystem
    overrides the hooks that it needs. Each hook is called on all subsystems, in the order of their registration.
    """

    wake_time = inf  # when `tick` is next due

    def on_reconfigure(self) -> None:
        """The core has started, or the conf, nodes, partitions or accounts have changed. `review_job` follows."""

    def review_job(self, job: Job) -> None:
        """Called for each job after `on_reconfigure`, in slices. No job starts until the last has been reviewed."""

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        """Check a submission, or an update of the pending `job`. Return it with defaults, or raise Refused."""
        return spec

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        """Why a pending job may not queue in the partition, if it may not. `ClusterState.recheck` asks again."""
        return ""

    def on_job_changed(self, job: Job) -> None:
        """A job is new or has changed. This is called several times for each job, so it must be cheap."""

    def on_job_resized(self, job: Job) -> None:
        """An active job has lost nodes, or has other licenses. `on_job_changed` follows."""

    def on_array_split(self, meta: Job, job: Job) -> None:
        """Pending tasks have left the `meta` record of an array for `job`. The two are the same for its last task."""

    def on_clock_shift(self, seconds: float) -> None:
        """The system's clock was set, and the jobs' times have been moved by as much."""

    def tick(self) -> None:
        """`wake_time` has come."""
