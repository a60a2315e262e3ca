"""Jobs' priorities."""

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import Job
from batchyard.sched.policy.base import Policy


class Priorities(Policy):
    def of(self, job: Job, partition: PartitionConf) -> int:
        """Asked at each review of a pending job. `Job.priority` should then be the highest among its partitions."""
        return job.priority
