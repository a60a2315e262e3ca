"""Licenses: counters that belong to the whole cluster, and not to a node."""

from batchyard.conf.records import Amount
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Resources


class LicensePool:
    """The licenses, and which jobs hold them. It has the same fields as a node's resources, and is used like them."""

    def __init__(self) -> None:
        self.total = Resources()
        self.holders: dict[int, Resources] = {}  # by job id

    @property
    def free(self) -> dict[str, Amount]:
        return self.total.without(self.holders.values()).counters

    def update(self, job: Job) -> bool:
        """A job holds its licenses for as long as it holds nodes. Return whether it has just released them."""
        if job.licenses and job.holds_nodes:
            self.holders[job.id] = Resources(counters={item.name: item.count for item in job.licenses})
            return False
        return self.holders.pop(job.id, None) is not None
