"""Finds the smallest change that would start a pending job now, and the commands that make it.

Method: a suggestion has up to three parts.
- What any start needs: no hold, dependency or begin time, and a place under the array's throttle.
- A move to another partition, QOS or account. The job is tried where it is, and then with each of a few moves.
- The cheapest relaxations of its request that are enough there, which a RelaxationSearch finds.
Each trial admits a changed copy of the job, and asks a DryRun whether the scheduler would start that now. If the job
can never start as it is, and no change starts it now, a second search looks for a change that at least lets it queue.

Invariants: a suggestion has passed such a trial, against the queue as it is. Nothing is changed. A WorkBudget bounds
the trials, and once it is spent they all fail.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependencies
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.explain import relaxations
from batchyard.sched.explain.option_syntax import format_changes
from batchyard.sched.explain.relaxations import RelaxationSearch, RequestRelaxation, SpecChanges, SuggestionCandidate
from batchyard.sched.lifecycle import eligibility
from batchyard.sched.model.explanations import Suggestion
from batchyard.sched.model.job import ADMIN_HOLD, NOT_HELD, Identity, Job, JobKind, JobRef, JobSpec
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.spec_fields import REQUEST_FIELDS, with_spec_fields
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy import admission
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.partitions import sched_class_in
from batchyard.sched.scheduler.dry_run import DryRun, WorkBudget
from batchyard.sched.scheduler.will_run import hypothetical_entries
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import LimitKind
from batchyard.sched.state.slicing import Work

_MAX_MOVES = 6
_MOVE_COST = 0.5  # on the scale of the relaxations, where a halving costs 1
# A WorkBudget counts the nodes that are looked at. Admitting a copy is charged in that unit too.
_NODES_PER_TRIAL = 25
_TASKS_PER_NODE = 25


def named_pending_tasks(job: Job, ref: JobRef) -> Ranges:
    """The job's pending tasks that the reference names; all of them if it names none of them."""
    named, _ = ranges.split_by(job.pending_tasks, ref.tasks)
    return named or job.pending_tasks


class SuggestionSearch:
    def __init__(self, cluster: ClusterState, caller: Identity, job: Job, ref: JobRef) -> None:
        self._cluster = cluster
        self._caller = caller
        self._job = job
        self._ref = ref
        self._budget = WorkBudget(cluster)
        self._dry_runs: dict[int | None, DryRun] = {}  # by the id of the queued job that the copies replace, if any
        self._must_stay_consistent = relaxations.is_consistent(job.spec.request)

    def run(self, never_starts: bool) -> Work[Suggestion | None]:
        if self._job.held == ADMIN_HOLD and not self._cluster.auth.is_operator(self._caller):
            return None
        suggestion = yield from self._search(must_start=True)
        if not suggestion and never_starts:
            self._budget.refill_nodes()
            suggestion = yield from self._search(must_start=False)
        return suggestion

    def _search(self, must_start: bool) -> Work[Suggestion | None]:
        """Without `must_start`, it is enough that the changed job may queue."""
        found: list[SuggestionCandidate] = []
        no_move: SpecChanges = {}
        for move in (no_move, *islice(self._moves(), _MAX_MOVES)):
            if found and found[0].cost <= _MOVE_COST:  # no further move can be cheaper
                break
            base = self._required_changes() | move
            works = partial(self._works, base, must_start)
            relaxed = yield from RelaxationSearch(self._relaxations(base), works).run()
            if relaxed:
                cost = relaxed.cost + _MOVE_COST if move else relaxed.cost
                found.append(SuggestionCandidate(base | relaxed.changes, cost))
        if not found:
            return None
        changes = min(found, key=lambda each: each.cost).changes
        if not (changes or self._job.held):  # there is nothing for the user to do
            return None
        return self._suggestion(changes, must_start)

    # What may be changed.

    def _required_changes(self) -> SpecChanges:
        cluster = self._cluster
        job = self._job
        changes: SpecChanges = {}
        if job.unmet_dependencies.items:
            changes["dependencies"] = Dependencies()
        if job.not_before > cluster.now:
            changes["begin"] = 0
        if job.array_id and job.spec.array_throttle > 0:
            running = len(cluster.arrays[job.array_id].running)
            if running >= job.spec.array_throttle:
                changes["array_throttle"] = running + 1
        return changes

    def _moves(self) -> Iterator[SpecChanges]:
        """Another QOS or account is offered only for one that is not valid, and never as a way round a limit."""
        cluster = self._cluster
        job = self._job
        if job.reason in (PendingReason.INVALID_QOS, PendingReason.QOS_NOT_ALLOWED):
            for qos in cluster.assoc_mgr.qos:
                if qos != job.spec.qos:
                    yield {"qos": qos}
        has_bad_account = job.reason in (PendingReason.INVALID_ACCOUNT, PendingReason.ACCOUNT_NOT_ALLOWED)
        if has_bad_account and self._caller.uid == job.owner.uid:
            for association in cluster.assoc_mgr.associations.values():
                if association.user == job.owner.name and association.account != job.spec.account:
                    yield {"account": association.account}
        if not cluster.auth.hides("partitions", self._caller):
            for name, partition in cluster.node_table.partitions.items():
                if name not in job.spec.partitions and partition.state == "UP" and not partition.hidden:
                    yield {"partitions": (name,)}

    def _relaxations(self, base: SpecChanges) -> Iterator[RequestRelaxation]:
        """The defaults that the request takes are those of its first partition."""
        cluster = self._cluster
        spec = with_spec_fields(self._job.spec, base)
        known = cluster.node_table.partitions
        partitions = [known[name] for name in spec.partitions if name in known]
        if not partitions:
            return
        yield relaxations.shorter_time_limit(self._job.time_limit, spec.time_min, self._max_times(spec, partitions))
        with_defaults = sched_class_in(cluster, spec, partitions[0]).resolved.request
        yield from relaxations.request_relaxations(spec.request, with_defaults, self._max_node_memory(partitions[0]))
        if spec.reservation:
            yield relaxations.fixed_change({"reservation": ""})

    def _max_times(self, spec: JobSpec, partitions: list[PartitionConf]) -> Iterator[float]:
        """Each MaxTime and MaxWall that binds the job."""
        for partition in partitions:
            if partition.max_time:
                yield partition.max_time
            for limit in effective_limits(self._cluster, spec, self._job.owner.uid, partition).on_start:
                if limit.kind is LimitKind.TIME_PER_JOB and limit.tres == JOB_COUNT:
                    yield limit.amount

    def _max_node_memory(self, partition: PartitionConf) -> int:
        node_table = self._cluster.node_table
        members = node_table.partition_nodes[partition.name]
        node_classes = (node_class for node_class, nodes in node_table.node_classes.items() if nodes & members)
        return max((node_class.total.memory for node_class in node_classes), default=0)

    # One trial.

    def _works(self, base: SpecChanges, must_start: bool, relaxed: SpecChanges) -> Work[bool]:
        cluster = self._cluster
        if self._budget.spent:
            return False
        yield
        changes = base | relaxed
        job = self._admit_copy(changes)
        if not job or eligibility.deferred_until(cluster, job) > cluster.now:
            return False
        known = cluster.node_table.partitions
        partition_names = [
            name for name in job.spec.partitions if not eligibility.pending_reason_in(cluster, job, known.get(name))
        ]
        if not partition_names:
            return False
        if not must_start:
            return True

        dry_run = self._dry_run_for(changes)
        for entry in hypothetical_entries(cluster, job, partition_names):
            yield
            if (yield from dry_run.would_start(job, entry)):
                return True
        return False

    def _admit_copy(self, changes: SpecChanges) -> Job | None:
        """The job as it would be with the changes. None if they would be refused."""
        cluster = self._cluster
        job = self._job
        spec = with_spec_fields(job.spec, changes)
        self._budget.nodes -= _NODES_PER_TRIAL + max(spec.request.min_nodes, spec.request.ntasks // _TASKS_PER_NODE)
        try:
            if self._must_stay_consistent and not relaxations.is_consistent(spec.request):
                return None
            spec = admission.admit(cluster, spec, job.owner, held=False, job=job)
        except Refused:
            return None
        new_id = cluster.last_job_id + 1
        if self._needs_resubmission(changes):
            return Job(new_id, spec, job.owner, cluster.now)
        return replace(job, id=new_id if self._splits_off_task(changes) else job.id, spec=spec, held=NOT_HELD)

    def _dry_run_for(self, changes: SpecChanges) -> DryRun:
        replaced_job_id = None if self._splits_off_task(changes) else self._job.id
        if replaced_job_id not in self._dry_runs:
            self._dry_runs[replaced_job_id] = DryRun(self._cluster, self._budget, replaced_job_id)
        return self._dry_runs[replaced_job_id]

    # How the user makes the changes.

    def _needs_resubmission(self, changes: SpecChanges) -> bool:
        """An srun asks for its step what it asked for its job, so that step would not fit in a smaller job."""
        spec = self._job.spec
        is_srun = spec.kind is JobKind.ATTACHED and spec.submit_line.startswith(b"srun")
        return is_srun and not changes.keys().isdisjoint(REQUEST_FIELDS)

    def _can_update_whole_array(self, changes: SpecChanges) -> bool:
        """Whether the array's id stands for just the tasks that are meant. Running tasks would take a time limit."""
        array = self._cluster.arrays[self._job.array_id]
        would_change_running_tasks = array.running and "time_limit" in changes
        return not self._ref.tasks and len(array.pending) == 1 and not would_change_running_tasks

    def _splits_off_task(self, changes: SpecChanges) -> bool:
        """Whether one task is changed, while the others of its record stay in the queue as they are."""
        return ranges.count(self._job.pending_tasks) > 1 and not self._can_update_whole_array(changes)

    def _id_to_update(self, changes: SpecChanges) -> str:
        job = self._job
        if not job.array_id:
            return str(job.id)
        if self._can_update_whole_array(changes):
            return str(job.array_id)
        task = next(ranges.members(named_pending_tasks(job, self._ref)), job.task_id)
        return f"{job.array_id}_{task}"

    def _suggestion(self, changes: SpecChanges, starts: bool) -> Suggestion:
        formatted = format_changes(changes, with_spec_fields(self._job.spec, changes).request)
        commands: list[tuple[str, ...]] = []
        if not self._needs_resubmission(changes):
            job_id = self._id_to_update(changes)
            if formatted.update_arguments:
                commands.append(("scontrol", "update", f"JobId={job_id}", *formatted.update_arguments))
            if self._job.held:
                commands.append(("scontrol", "release", job_id))
        return Suggestion(formatted.options, formatted.dropped_options, tuple(commands), starts)
