"""Which pending jobs gain priority with age, and since when."""

from collections import Counter
from collections.abc import Hashable

from batchyard.sched.model.job import Job, JobState
from batchyard.sched.policy.fairshare import holders
from batchyard.sched.state.cluster import ClusterState


class Accrual:
    def __init__(self, cluster: ClusterState, before: "Accrual | None" = None) -> None:
        self._cluster, self._always = cluster, "accrue_always" in cluster.settings.priority_flags
        self._counts: Counter[Hashable] = Counter()
        self.places: dict[int, tuple[frozenset[Hashable], int]] = {}  # of the jobs that count against a limit
        setters = holders.everyone(cluster)
        self.limited = not self._always and any("Accrue" in name for each in setters for name in each.limits)
        if self.limited and before and before.limited:  # each job's place is counted again when it is reviewed
            self._counts, self.places = before._counts, before.places
        elif self.limited:
            for job in cluster.jobs.values():
                if job.accrue_time and job.state is JobState.PENDING:  # it keeps its place
                    self.since(job)

    def since(self, job: Job) -> float:
        """0 if it does not accrue. This takes a place under the limits, if there is one."""
        if self._always:
            return job.submit_time
        if job.state is JobState.PENDING and job.eligible_time:
            time = job.accrue_time
            if self.places:
                self.release(job)
            if job.held or job.not_before > self._cluster.now or (self.limited and not self._take_place(job)):
                time = 0
            elif time == 0:
                time = self._cluster.now
            elif self.limited:
                time = time or job.eligible_time
            if time != job.accrue_time:
                job.accrue_time = time
                self._cluster.mark_dirty(job)
        return job.eligible_time if job.accrue_time is None else job.accrue_time

    def release(self, job: Job) -> None:
        keys, tasks = self.places.pop(job.id, (frozenset(), 0))
        self._counts.subtract(dict.fromkeys(keys, tasks))

    def _take_place(self, job: Job) -> bool:
        """An array's tasks are one record, so they accrue together, and then each counts."""
        terms = self._cluster.limits.terms(job.spec, job.owner.uid, None)
        if not job.accrue_time and any(self._counts[rule.holder] >= rule.amount for rule in terms.accruing):
            return False
        self.places[job.id] = terms.holders, job.task_count
        self._counts.update(dict.fromkeys(*self.places[job.id]))
        return True
