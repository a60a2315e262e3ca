"""Sees what really happens on the machines, and holds the controller's records against it."""

from collections import Counter

from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import SaveJob
from batchyard.sched.model.job import JobKind, JobState
from batchyard.sched.model.step import BATCH, StepKey


class Witness:
    def __init__(self, site):
        self.site, self.jobs = site, {}  # the token of each acknowledged job
        self._launches, self._exits, self._starts = set(), {}, {}
        self._clock_is_known = True

    def acknowledged(self, token, job):
        assert self.jobs.setdefault(job, token) == token, f"the id {job} was handed out twice"

    def launched(self, machine, launch):
        key = launch.step.key
        assert (machine.name, key) not in self._launches, f"{key} was launched twice on {machine.name}"
        self._launches.add((machine.name, key))
        for other in filter(None, (each.launch for each in machine.supervisors)):
            if (other.job.id, other.job.run) != (key.job, key.run):
                pair = other.job, launch.job
            elif other.step.holds_resources and launch.step.holds_resources:
                pair = other.step, launch.step
            else:
                continue
            for first, second in zip(*(_held(each, machine.name) for each in pair), strict=False):
                shared = first.cpus & second.cpus or first.devices & second.devices
                assert not shared, f"{key} and {other.step.key} hold the same resource of {machine.name}"

    def ended(self, machine, result):
        self._exits[result.key] = result.exit

    def controller_started(self):
        """A step of the clock that the controller did not live to record counts as time that has passed."""
        self._clock_is_known &= not self.site.stage.counts["clock step"]

    def committed(self, writes):
        now = self.site.stage.now
        for job in (write.job for write in writes if isinstance(write, SaveJob) and write.job.start_time):
            ran_for = now - self._starts.setdefault((job.id, job.run), now)
            if job.state is JobState.TIMEOUT and self._clock_is_known:
                assert ran_for > job.time_limit - 1, f"job {job.id} was timed out after {ran_for:.0f} s"

    def unfinished(self):
        """All that should be gone in the end."""
        site = self.site
        if not site.head.daemon:
            return ["the controller is down"]
        cluster = site.head.daemon.engine.core.cluster
        return [
            *(f"job {job.id} is {job.shown_state} ({job.reason})" for job in cluster.jobs.values() if not job.finished),
            *(f"{node.name} is not usable" for node in cluster.node_table.by_index if not node.usable),
            *(f"{command.call} is unanswered" for command in site.users.commands),
            *(f"{path} is left" for path in site.folder.glob("**/job*")),
        ]

    def judge(self):
        self.site.head.daemon.engine.core.check_invariants()
        runs = [job for part in self.site.head.store.read_history(ListJobHistory(every_run=True)) for job in part.jobs]
        last = {job.id: job for job in runs}
        assert all(job.finished for job in last.values()), "the store is behind the core"
        for job_id, token in self.jobs.items():
            assert job_id in last and last[job_id].token == token, f"job {job_id} was acknowledged, and is lost"
        made = Counter(job.token for job in last.values() if job.array_id in (0, job.id))
        assert set(made.values()) <= {1}, "a submission made two jobs"
        for job in runs:
            self.site.stage.counts[job.state.value] += 1
            if (
                job.spec.kind is JobKind.BATCH
                and job.state in (JobState.COMPLETED, JobState.FAILED)
                and not job.failure
            ):
                assert job.exit == self._exits.get(StepKey(job.id, job.run, BATCH)), f"job {job.id} has a wrong exit"
            elif job.spec.kind is JobKind.BATCH:
                assert not self.site.gentle, f"job {job.id} is {job.state}, though only daemons and messages failed"


def _held(holder, node):
    return [share.resources for share in holder.placement if share.node == node]
