"""Sees what really happens on the hosts, and checks the controller's records against it."""

from collections import Counter

from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import SaveJob
from batchyard.sched.model.job import JobKind, JobState
from batchyard.sched.model.step import BATCH_STEP, StepKey


class Checker:
    def __init__(self, cluster):
        self.acknowledged_jobs = {}  # the token of each one's submission, by its id
        self._cluster = cluster
        self._launches = set()  # of a host's name and a step's key
        self._exits = {}  # by the step's key
        self._start_times = {}  # in simulated time, by job id and run
        self._can_check_time_limits = True

    def on_acknowledged(self, token, job_id):
        assert self.acknowledged_jobs.setdefault(job_id, token) == token, f"the id {job_id} was handed out twice"

    def on_launch(self, host, launch):
        key = launch.step.key
        assert (host.name, key) not in self._launches, f"{key} was launched twice on {host.name}"
        self._launches.add((host.name, key))
        for supervisor in host.supervisors:
            other = supervisor.launch
            if not other:
                continue
            if (other.job.id, other.job.run) != (key.job, key.run):
                overlap = _share_a_resource(other.job, launch.job, host.name)
            else:
                both_hold = other.step.holds_resources and launch.step.holds_resources
                overlap = both_hold and _share_a_resource(other.step, launch.step, host.name)
            assert not overlap, f"{key} and {other.step.key} hold the same resource of {host.name}"

    def on_step_end(self, result):
        self._exits[result.key] = result.exit

    def on_controller_start(self):
        """A step of the clock that the controller did not live to record counts as time that has passed."""
        if self._cluster.simulator.counts["clock step"]:
            self._can_check_time_limits = False

    def on_commit(self, writes):
        now = self._cluster.simulator.now
        for job in (write.job for write in writes if isinstance(write, SaveJob) and write.job.start_time):
            ran_for = now - self._start_times.setdefault((job.id, job.run), now)
            if job.state is JobState.TIMEOUT and self._can_check_time_limits:
                assert ran_for > job.time_limit - 1, f"job {job.id} was timed out after {ran_for:.0f} s"

    def unfinished_work(self):
        """All that should be gone in the end."""
        daemon = self._cluster.controller.daemon
        if not daemon:
            return ["the controller is down"]
        state = daemon.engine.cluster
        return [
            *(f"job {job.id} is {job.shown_state} ({job.reason})" for job in state.jobs.values() if not job.finished),
            *(f"{node.name} is not usable" for node in state.node_table.by_index if not node.usable),
            *(f"{command.rpc} is unanswered" for command in self._cluster.workload.commands),
            *(f"{path} is left" for path in self._cluster.directory.glob("**/job*")),
        ]

    def check_final_state(self):
        controller = self._cluster.controller
        controller.daemon.engine.core.check_invariants()
        runs = [job for page in controller.store.read_history(ListJobHistory(every_run=True)) for job in page.jobs]
        latest = {job.id: job for job in runs}
        assert all(job.finished for job in latest.values()), "the store is behind the core"
        for job_id, token in self.acknowledged_jobs.items():
            assert job_id in latest and latest[job_id].token == token, f"job {job_id} was acknowledged, and is lost"
        jobs_per_token = Counter(job.token for job in latest.values() if job.array_id in (0, job.id))
        assert set(jobs_per_token.values()) <= {1}, "a submission made two jobs"
        for job in runs:
            self._cluster.simulator.counts[job.state.value] += 1
            if job.spec.kind is JobKind.BATCH:
                self._check_batch_outcome(job)

    def _check_batch_outcome(self, job):
        if job.state in (JobState.COMPLETED, JobState.FAILED) and not job.failure:
            assert job.exit == self._exits.get(StepKey(job.id, job.run, BATCH_STEP)), f"job {job.id} has a wrong exit"
        else:
            message = f"job {job.id} is {job.state}, though only daemons and messages failed"
            assert not self._cluster.is_lossless, message


def _share_a_resource(first, second, node):
    """Whether two jobs, or two steps, have a CPU or a device of this node in common."""
    first_held = [allocation.resources for allocation in first.placement if allocation.node == node]
    second_held = [allocation.resources for allocation in second.placement if allocation.node == node]
    return any(a.cpus & b.cpus or a.devices & b.devices for a, b in zip(first_held, second_held, strict=False))
