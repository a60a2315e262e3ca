"""The smallest change that would start a waiting job now. Each is tried on a copy, against the queue as it is."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependencies
from batchyard.sched.explain import knobs
from batchyard.sched.explain.knobs import Changes, Knob
from batchyard.sched.explain.spelling import spell
from batchyard.sched.lifecycle import eligibility
from batchyard.sched.model.explanations import Remedy
from batchyard.sched.model.job import Identity, Job, JobKind, JobRef
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy import admission
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.partitions import sched_class_in
from batchyard.sched.scheduler.dry_run import DryRun, WorkBudget
from batchyard.sched.scheduler.will_run import hypothetical_entries
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import LimitKind
from batchyard.sched.state.slicing import Work

_MOVES = 6  # other partitions, QOS or accounts that are tried
_MOVE = 0.5  # what one costs, in halvings
_TRIAL = 25  # what admitting and ranking a copy costs, in nodes that are looked at


class Search:
    def __init__(self, cluster: ClusterState, caller: Identity, job: Job, ref: JobRef) -> None:
        self._cluster, self._caller, self._job, self._ref = cluster, caller, job, ref
        self._budget, self._rivals = WorkBudget(cluster), dict[int, DryRun]()
        self._coherent = knobs.coherent(job.spec.request)

    def remedy(self, never: bool) -> Work[Remedy | None]:
        """For a job that could never start, it is something to let it queue."""
        cluster, job = self._cluster, self._job
        if job.held == "admin" and not cluster.auth.is_operator(self._caller):
            return None
        for starts in (True, False)[: 1 + never]:
            self._budget.nodes = WorkBudget(cluster).nodes
            changes = yield from self._least(starts)
            if changes is not None and (changes or job.held):
                return self._spelt(changes, starts)
        return None

    def _least(self, starts: bool) -> Work[Changes | None]:
        found: list[tuple[float, Changes]] = []
        for move in ({}, *islice(self._moves(), _MOVES)):
            if found and found[0][0] <= _MOVE:
                break
            base = self._unblocking() | move
            if best := (yield from knobs.least(self._knobs(base), partial(self._works, base, starts))):
                found.append((best[0] + _MOVE * bool(move), base | best[1]))
        return min(found, key=lambda each: each[0])[1] if found else None

    def _unblocking(self) -> Changes:
        """What any remedy has to do."""
        cluster, job, changes = self._cluster, self._job, Changes()
        if job.unmet_dependencies.items:
            changes["dependencies"] = Dependencies()
        if job.not_before > cluster.now:
            changes["begin"] = 0
        if job.array_id and 0 < job.spec.array_throttle <= (running := len(cluster.arrays[job.array_id].running)):
            changes["array_throttle"] = running + 1
        return changes

    def _moves(self) -> Iterator[Changes]:
        """Another QOS or account is offered only for one that will not do, and never as a way round a limit."""
        cluster, job = self._cluster, self._job
        if job.reason in ("InvalidQOS", "QOSNotAllowed"):
            yield from ({"qos": name} for name in cluster.assoc_mgr.qos if name != job.spec.qos)
        if job.reason in ("InvalidAccount", "AccountNotAllowed") and self._caller.uid == job.owner.uid:
            own = (each for each in cluster.assoc_mgr.associations.values() if each.user == job.owner.name)
            yield from ({"account": each.account} for each in own if each.account != job.spec.account)
        for name, partition in (
            cluster.node_table.partitions.items() if not cluster.auth.hides("partitions", self._caller) else ()
        ):
            if name not in job.spec.partitions and partition.state == "UP" and not partition.hidden:
                yield {"partitions": (name,)}

    def _knobs(self, base: Changes) -> Iterator[Knob]:
        cluster, job, spec = self._cluster, self._job, with_spec_fields(self._job.spec, base)
        if not (homes := [each for each in map(cluster.node_table.partitions.get, spec.partitions) if each]):
            return
        rules = (rule for home in homes for rule in effective_limits(cluster, spec, job.owner.uid, home).on_start)
        marks = [rule.amount for rule in rules if rule.kind is LimitKind.TIME_PER_JOB and rule.tres == JOB_COUNT]
        yield knobs.shorter(job.time_limit, spec.time_min, marks + [home.max_time or 0 for home in homes])
        members = cluster.node_table.partition_nodes[homes[0].name]
        memory = max(
            (machine.total.memory for machine, bits in cluster.node_table.node_classes.items() if bits & members),
            default=0,
        )
        yield from knobs.of_request(spec.request, sched_class_in(cluster, spec, homes[0]).resolved.request, memory)
        if spec.reservation:
            yield knobs.switch({"reservation": ""})

    def _works(self, base: Changes, starts: bool, more: Changes) -> Work[bool]:
        cluster, changes = self._cluster, base | more
        if self._budget.spent:
            return False
        yield
        if not (copy := self._changed(changes)) or eligibility.deferred_until(cluster, copy) > cluster.now:
            return False
        known = cluster.node_table.partitions
        names = [
            name for name in copy.spec.partitions if not eligibility.pending_reason_in(cluster, copy, known.get(name))
        ]
        if not (starts and names):
            return bool(names)
        leaves = 0 if self._splits(changes) else self._job.id
        if leaves not in self._rivals:
            self._rivals[leaves] = DryRun(cluster, self._budget, leaves)
        for place in hypothetical_entries(cluster, copy, names):
            yield
            if (yield from self._rivals[leaves].would_start(copy, place)):
                return True
        return False

    def _changed(self, changes: Changes) -> Job | None:
        cluster, job = self._cluster, self._job
        spec = with_spec_fields(job.spec, changes)
        self._budget.nodes -= _TRIAL + max(spec.request.min_nodes, spec.request.ntasks // _TRIAL)
        try:
            if self._coherent and not knobs.coherent(spec.request):
                return None
            spec = admission.admit(cluster, spec, job.owner, held=False, job=job)
        except Refused:
            return None
        if self._runs_again(changes):
            return Job(cluster.last_job_id + 1, spec, job.owner, cluster.now)
        return replace(job, id=cluster.last_job_id + 1 if self._splits(changes) else job.id, spec=spec, held="")

    def _runs_again(self, changes: Changes) -> bool:
        """An srun asks for its step what it asked for its job, so it would not fit in a smaller one."""
        spec = self._job.spec
        by_srun = spec.kind is JobKind.ATTACHED and spec.submit_line.startswith(b"srun")
        return by_srun and not changes.keys().isdisjoint(ResourceRequest.__struct_fields__)

    def _names_all(self, changes: Changes) -> bool:
        """Whether the array's id stands for just the tasks that are meant: running ones would take a new time limit."""
        array = self._cluster.arrays[self._job.array_id]
        return not self._ref.tasks and len(array.pending) == 1 and not (array.running and "time_limit" in changes)

    def _splits(self, changes: Changes) -> bool:
        """Whether one task is changed, and the others of its record stay where they are."""
        return ranges.count(self._job.pending_tasks) > 1 and not self._names_all(changes)

    def _target(self, changes: Changes) -> str:
        job = self._job
        if not job.array_id or self._names_all(changes):
            return str(job.array_id or job.id)
        named = ranges.split_by(job.pending_tasks, self._ref.tasks)[0] or job.pending_tasks
        return f"{job.array_id}_{named[0][0] if named else job.task_id}"

    def _spelt(self, changes: Changes, starts: bool) -> Remedy:
        options, dropped, settings = spell(changes, with_spec_fields(self._job.spec, changes).request)
        if self._runs_again(changes):
            return Remedy(options, dropped, (), starts)
        target = self._target(changes)
        update = [("scontrol", "update", f"JobId={target}", *settings)] * bool(settings)
        return Remedy(options, dropped, (*update, *[("scontrol", "release", target)] * bool(self._job.held)), starts)
