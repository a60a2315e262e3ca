"""The state machine of the whole cluster: `Core.handle` takes an event and the time, and returns the effects.

Method: each event goes through the same three stages.
1. Its handler changes records, and marks the jobs that it has changed.
2. `settle` advances each marked job as far as it can go: into the queue, to its script, to its end.
3. Once no job is marked, `schedule` starts pending jobs.

Long work is done in slices (see state/slicing.py). An event gives one slice each to the backlog of long RPCs, to
advancing the changed jobs, and to scheduling. Only Ticks continue what is left, so other events stay cheap meanwhile.

Invariants: the core does no I/O and reads no clock. Its caller must put an event's writes on disk before it carries out
any other effect of that event.
"""

from collections.abc import Generator, Iterator
from math import inf

from msgspec.structs import replace

from batchyard.conf.records import Config
from batchyard.sched.autoscale.autoscaler import Autoscaler
from batchyard.sched.autoscale.power_save import PowerSaver
from batchyard.sched.handlers import queries, steps, submission
from batchyard.sched.handlers.dispatch import RPC_HANDLERS
from batchyard.sched.invariants import check_invariants
from batchyard.sched.lifecycle import (
    dependencies,
    node_failures,
    node_reports,
    node_transitions,
    reconfigure,
    step_transitions,
)
from batchyard.sched.lifecycle.advance import has_work, is_settled, settle
from batchyard.sched.lifecycle.association_updates import AssociationSubsystem
from batchyard.sched.lifecycle.dependencies import DependencyTracker
from batchyard.sched.lifecycle.limit_enforcement import LimitSubsystem
from batchyard.sched.lifecycle.priority_updates import PrioritySubsystem
from batchyard.sched.lifecycle.reservation_schedule import ReservationSubsystem
from batchyard.sched.lifecycle.usage_accounting import UsageSubsystem
from batchyard.sched.model import calls, elastic
from batchyard.sched.model.events import Effect, Event, Reconfigured, RpcClosed, RpcReceived, SaveJob, StoredState, Tick
from batchyard.sched.model.job import Identity, Job, JobKind, JobRef
from batchyard.sched.model.job_progress import PurgedJobInfo
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.node_reports import AnyNodeReport, NodeRegistered
from batchyard.sched.model.replies import AnyAnswer, JobsReply, NodesReply, Refusal, Refused
from batchyard.sched.scheduler import main_pass
from batchyard.sched.scheduler.preempt import PreemptionTracker
from batchyard.sched.state.allocation import JobAllocation
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_TIMERS_PER_TICK = 1000
_BACKLOG_SLICE = 0.005  # seconds; the jobs that it changes are then advanced, stored and logged, which takes far longer
_SHORT_SLICE = 0.0005


class Core:
    def __init__(
        self, config: Config, admins: frozenset[int], stored: StoredState, now: float, watch_nodes: bool = True
    ) -> None:
        """Simulated nodes need no watching, and so send no heartbeats."""
        self.cluster = ClusterState(config, admins, stored, now)
        self._next_heartbeat_check = now + heartbeat_interval(config.settings) if watch_nodes else inf
        self._deferred_reports: list[AnyNodeReport] = []  # from the dynamic nodes that the node table does not have yet
        self._unanswered: set[int] = set()  # the ids of the RPCs in the backlog
        self._power_saver = PowerSaver(self.cluster)
        self._autoscaler = Autoscaler(self.cluster)
        self._register_subsystems()
        self._restore(stored)

    def _register_subsystems(self) -> None:
        """Each hook is called on the subsystems in this order."""
        cluster = self.cluster
        cluster.register(AssociationSubsystem(cluster))
        cluster.register(ReservationSubsystem(cluster))
        cluster.register(UsageSubsystem(cluster))
        cluster.register(PrioritySubsystem(cluster))
        cluster.register(PreemptionTracker(cluster))
        cluster.register(LimitSubsystem(cluster))
        cluster.register(self._power_saver)
        cluster.register(self._autoscaler)
        cluster.register(DependencyTracker(cluster))

    def _restore(self, stored: StoredState) -> None:
        """Rebuild from the stored jobs and steps all that is not stored itself."""
        cluster = self.cluster
        for job in stored.jobs:
            cluster.add_job(job)
            if job.holds_nodes:
                cluster.allocations[job.id] = JobAllocation()
            if job.spec.kind is JobKind.ATTACHED and not (job.finished or job.follows_leader):
                cluster.waiters.attach_deadlines[job.id] = cluster.now + submission.REATTACH_TIMEOUT
            if job.array_id and job.start_time:
                cluster.arrays[job.array_id].has_started = True
        for step in stored.steps:
            step_transitions.index_step(cluster, step)
        reconfigure.restore_allocations(cluster)
        self._power_saver.after_event()
        while has_work(cluster):  # now, before the nodes come back and compete for the time
            settle(cluster)

    @property
    def wake_time(self) -> float:
        """When the next Tick is due."""
        cluster = self.cluster
        if (
            cluster.effects
            or cluster.changed.dirty
            or has_work(cluster)
            or cluster.backlog
            or cluster.node_table_stale
            or self._deferred_reports
        ):
            return cluster.now
        return min(
            self._next_heartbeat_check,
            cluster.next_resume_time,
            cluster.timers.earliest() or inf,
            main_pass.wake_time(cluster) or inf,
            *[subsystem.wake_time for subsystem in cluster.subsystems],
        )

    def handle(self, event: Event, now: float) -> list[Effect]:
        cluster = self.cluster
        cluster.now = now
        was_in_service = cluster.node_table.in_service
        had_work = has_work(cluster)
        match event:
            case RpcReceived():
                self._on_rpc(event)
            case RpcClosed():
                self._on_rpc_closed(event)
            case Tick():
                self._on_tick()
            case Reconfigured():
                reconfigure.reconfigure(cluster, event.config)
            case PurgedJobInfo():
                dependencies.on_purged_job_info(cluster, event)
            case elastic.ProviderResponse():
                self._autoscaler.on_provider_response(event)
            case _:
                self._on_node_report(event)
        if cluster.selector_fallback_jobs and cluster.node_table.in_service != was_in_service:
            cluster.recheck_all(cluster.selector_fallback_jobs)
        if isinstance(event, Tick) or not had_work:
            self._settle_and_schedule()
        self._power_saver.after_event()
        self._autoscaler.after_event()
        effects = [*map(SaveJob, cluster.changed.dirty.values()), *cluster.effects]
        cluster.effects.clear()
        cluster.changed.dirty.clear()
        return effects

    def _settle_and_schedule(self) -> None:
        """The queue is up to date only once every changed job has been advanced, so no job starts before that."""
        cluster = self.cluster
        if has_work(cluster):
            cluster.time_slice.begin()
            settle(cluster)
        if is_settled(cluster):
            cluster.time_slice.work_on("scheduling")
            cluster.time_slice.begin()
            main_pass.schedule(cluster)

    # RPCs

    def _on_rpc(self, event: RpcReceived) -> None:
        cluster = self.cluster
        try:
            answer = RPC_HANDLERS[type(event.rpc)](cluster, event, event.rpc)
        except Refused as refused:
            answer = Refusal(refused.message, refused.detail)
        if isinstance(answer, Generator):
            is_alone = not cluster.backlog
            self._unanswered.add(event.rpc_id)
            cluster.backlog.add(event.caller.uid, event.rpc, self._work_on_rpc(event.rpc_id, answer))
            if is_alone:
                cluster.backlog.advance(cluster.time_slice, _BACKLOG_SLICE)
        elif answer:
            cluster.waiters.reply(event.rpc_id, answer)

    def _work_on_rpc(self, rpc_id: int, work: Work[AnyAnswer]) -> Work[None]:
        """The work stops where it is if the RPC is closed."""
        while rpc_id in self._unanswered:
            try:
                next(work)
            except StopIteration as end:
                self._reply_from_backlog(rpc_id, end.value)
            except Refused as refused:
                self._reply_from_backlog(rpc_id, Refusal(refused.message, refused.detail))
            else:
                yield

    def _reply_from_backlog(self, rpc_id: int, answer: AnyAnswer) -> None:
        self._unanswered.remove(rpc_id)
        self.cluster.waiters.reply(rpc_id, answer)

    def _on_rpc_closed(self, event: RpcClosed) -> None:
        cluster = self.cluster
        self._unanswered.discard(event.rpc_id)
        job_id = cluster.waiters.job_of_rpc.pop(event.rpc_id, None)
        if job_id in cluster.jobs:
            job = cluster.jobs[job_id]
            submission.on_job_rpc_closed(cluster, event.rpc_id, job, event.client_exited)
            steps.on_step_rpc_closed(cluster, event.rpc_id, job, event.client_exited)

    # Nodes and time

    def _on_node_report(self, event: AnyNodeReport) -> None:
        cluster = self.cluster
        if isinstance(event, NodeRegistered) and event.facts.definition and event.node not in cluster.node_table.nodes:
            definition = replace(event.facts.definition, name=event.node, type="")
            if reconfigure.register_dynamic_node(cluster, definition):
                self._deferred_reports.append(event)
        else:
            node_reports.on_report(cluster, event)

    def _on_tick(self) -> None:
        cluster = self.cluster
        was_settled = is_settled(cluster)
        if cluster.node_table_stale:
            reconfigure.rebuild_node_table(cluster)
        deferred_reports = self._deferred_reports
        self._deferred_reports = []
        for event in deferred_reports:
            self._on_node_report(event)
        if cluster.next_resume_time <= cluster.now:
            node_transitions.resume_due_nodes(cluster)
        for subsystem in cluster.subsystems:
            if subsystem.wake_time <= cluster.now:
                cluster.time_slice.begin()
                subsystem.tick()
        for job in cluster.timers.pop_due(cluster.now, _TIMERS_PER_TICK):
            cluster.recheck(job)
        self._check_heartbeats_if_due()
        if was_settled:
            cluster.backlog.advance(cluster.time_slice, _BACKLOG_SLICE)
        else:  # long RPCs must not change jobs faster than those are advanced, or nothing would start
            cluster.backlog.advance(cluster.time_slice, _SHORT_SLICE)
        cluster.time_slice.work_on("advancing jobs")

    def _check_heartbeats_if_due(self) -> None:
        if self._next_heartbeat_check == inf:
            return
        cluster = self.cluster
        interval = heartbeat_interval(cluster.settings)
        is_due = self._next_heartbeat_check <= cluster.now
        is_too_far_off = self._next_heartbeat_check > cluster.now + interval  # a reconfigure has shortened the interval
        if is_due or is_too_far_off:
            self._next_heartbeat_check = cluster.now + interval
            node_failures.check_heartbeats(cluster, interval)

    # Queries that are not events. They change nothing.

    def answer_query(self, event: RpcReceived, now: float) -> Work[AnyAnswer | None]:
        """For a core that takes no events, because what they change could not be stored."""
        self.cluster.now = now
        answer = RPC_HANDLERS[type(event.rpc)](self.cluster, event, event.rpc)
        return (yield from answer) if isinstance(answer, Generator) else answer

    def list_jobs(self, caller: Identity, rpc: calls.ListJobs) -> Iterator[JobsReply]:
        return queries.list_jobs(self.cluster, caller, rpc)

    def list_nodes(self, caller: Identity, rpc: calls.ListNodes) -> Iterator[NodesReply]:
        return queries.list_nodes(self.cluster, caller, rpc)

    def restrict_history(self, caller: Identity, rpc: calls.ListJobHistory) -> calls.ListJobHistory:
        return queries.restrict_history(self.cluster, caller, rpc)

    def find_job_to_read(self, caller: Identity, ref: JobRef) -> Job:
        return queries.find_job_to_read(self.cluster, caller, ref)

    def check_invariants(self) -> None:
        check_invariants(self.cluster)
