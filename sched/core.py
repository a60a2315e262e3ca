"""The state machine: events in, effects out.

Whoever runs it must put an event's writes on disk before carrying out any of that event's other effects.

Long work is done in slices (see slicing.py). An event gives one slice each to the backlog of long requests, to
advancing the changed jobs, and to scheduling. Only Ticks continue what is left, so other events stay cheap meanwhile.
"""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from math import inf
from typing import Any

from msgspec.structs import replace

from batchyard.conf.records import Config
from batchyard.sched.autoscale.autoscaler import Autoscaler
from batchyard.sched.autoscale.power_save import PowerSaver
from batchyard.sched.explain.explainer import Explainer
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
from batchyard.sched.policy.base import Policy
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
        cluster = self.cluster = ClusterState(config, admins, stored, now)
        self._next_check = now + heartbeat_interval(config.settings) if watch_nodes else inf
        self._register_subsystems(stored)
        self._arrivals: list[AnyNodeReport] = []  # from the nodes that the node table does not have yet
        self._unanswered: set[int] = set()  # the ids of the RPCs in the backlog
        self._handlers: dict[type, Callable[[RpcReceived, Any], AnyAnswer | Work[AnyAnswer] | None]] = {
            kind: partial(handler, cluster) for kind, handler in RPC_HANDLERS.items()
        }
        for subsystem in cluster.subsystems:
            if isinstance(subsystem, Policy):
                self._handlers.update(subsystem.handlers())
        for job in stored.jobs:
            cluster.add_job(job)
            if job.holds_nodes:
                cluster.allocations[job.id] = JobAllocation()
            if job.spec.kind is JobKind.ATTACHED and not job.finished:
                cluster.waiters.attach_deadlines[job.id] = now + submission.REATTACH_TIMEOUT
            if job.array_id and job.start_time:
                cluster.arrays[job.array_id].has_started = True
        for step in stored.steps:
            step_transitions.index_step(cluster, step)
        reconfigure.restore_allocations(cluster)
        self._power_saver.after_event()
        while has_work(cluster):  # now, before the nodes come back and compete for the time
            settle(cluster)

    def _register_subsystems(self, stored: StoredState) -> None:
        """Each hook is called on the subsystems in this order."""
        cluster = self.cluster
        self._power_saver = PowerSaver(cluster)
        self._autoscaler = Autoscaler(cluster)
        cluster.register(AssociationSubsystem(cluster))
        cluster.register(ReservationSubsystem(cluster))
        cluster.register(UsageSubsystem(cluster))
        cluster.register(PrioritySubsystem(cluster))
        cluster.register(PreemptionTracker(cluster))
        cluster.register(LimitSubsystem(cluster))
        cluster.register(Explainer(cluster, stored))
        cluster.register(self._power_saver)
        cluster.register(self._autoscaler)
        cluster.register(DependencyTracker(cluster))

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
            or self._arrivals
        ):
            return cluster.now
        policies = [policy.wake_time for policy in cluster.subsystems]
        timers = self._next_check, cluster.next_resume_time, cluster.timers.earliest() or inf
        return min(*timers, main_pass.wake_time(cluster) or inf, *policies)

    def handle(self, event: Event, now: float) -> list[Effect]:
        cluster = self.cluster
        cluster.now, in_service = now, cluster.node_table.in_service
        had_work = has_work(cluster)
        match event:
            case RpcReceived():
                self._call(event)
            case RpcClosed():
                self._hang_up(event)
            case Tick():
                self._tick()
            case Reconfigured():
                reconfigure.reconfigure(cluster, event.config)
            case PurgedJobInfo():
                dependencies.on_purged_job_info(cluster, event)
            case elastic.ProviderResponse():
                self._autoscaler.on_provider_response(event)
            case _:
                self._report(event)
        if cluster.selector_fallback_jobs and cluster.node_table.in_service != in_service:
            cluster.recheck_all(cluster.selector_fallback_jobs)
        if isinstance(event, Tick) or not had_work:
            self._settle_and_schedule()
        self._power_saver.after_event()
        self._autoscaler.after_event()
        effects = [*map(SaveJob, cluster.changed.dirty.values()), *cluster.effects]
        cluster.effects.clear()
        cluster.changed.dirty.clear()
        return effects

    def answer(self, event: RpcReceived, now: float) -> Work[AnyAnswer | None]:
        """For a query to a core that takes no events, because what they change could not be stored."""
        self.cluster.now = now
        answer = self._handlers[type(event.rpc)](event, event.rpc)
        return (yield from answer) if isinstance(answer, Generator) else answer

    def list_jobs(self, caller: Identity, call: calls.ListJobs) -> Iterator[JobsReply]:
        return queries.list_jobs(self.cluster, caller, call)

    def list_nodes(self, caller: Identity, call: calls.ListNodes) -> Iterator[NodesReply]:
        return queries.list_nodes(self.cluster, caller, call)

    def visible_history(self, caller: Identity, call: calls.ListJobHistory) -> calls.ListJobHistory:
        return queries.restrict_history(self.cluster, caller, call)

    def own_job(self, caller: Identity, ref: JobRef) -> Job:
        return queries.find_job_to_read(self.cluster, caller, ref)

    def check_invariants(self) -> None:
        check_invariants(self.cluster)

    def _settle_and_schedule(self) -> None:
        """The queue is up to date only once every changed job has been advanced, so no job starts before that."""
        cluster, time_slice = self.cluster, self.cluster.time_slice
        if has_work(cluster):
            time_slice.begin()
            settle(cluster)
        if is_settled(cluster):
            time_slice.work_on("scheduling")
            time_slice.begin()
            main_pass.schedule(cluster)

    def _call(self, event: RpcReceived) -> None:
        cluster = self.cluster
        try:
            answer = self._handlers[type(event.rpc)](event, event.rpc)
        except Refused as refused:
            answer = Refusal(refused.message, refused.detail)
        if isinstance(answer, Generator):
            is_alone = not cluster.backlog
            self._unanswered.add(event.rpc_id)
            cluster.backlog.add(event.caller.uid, event.rpc, self._work_on_call(event.rpc_id, answer))
            if is_alone:
                cluster.backlog.advance(cluster.time_slice, _BACKLOG_SLICE)
        elif answer:
            cluster.waiters.reply(event.rpc_id, answer)

    def _work_on_call(self, rpc_id: int, work: Work[AnyAnswer]) -> Work[None]:
        """It stops where it is if its caller hangs up."""
        while rpc_id in self._unanswered:
            try:
                next(work)
            except StopIteration as end:
                self._conclude(rpc_id, end.value)
            except Refused as refused:
                self._conclude(rpc_id, Refusal(refused.message, refused.detail))
            else:
                yield

    def _conclude(self, rpc_id: int, answer: AnyAnswer) -> None:
        self._unanswered.remove(rpc_id)
        self.cluster.waiters.reply(rpc_id, answer)

    def _hang_up(self, event: RpcClosed) -> None:
        cluster = self.cluster
        self._unanswered.discard(event.rpc_id)
        if job := cluster.jobs.get(cluster.waiters.job_of_rpc.pop(event.rpc_id, 0)):
            submission.on_job_rpc_closed(cluster, event.rpc_id, job, event.client_exited)
            steps.on_step_rpc_closed(cluster, event.rpc_id, job, event.client_exited)

    def _report(self, event: AnyNodeReport) -> None:
        cluster = self.cluster
        if isinstance(event, NodeRegistered) and event.facts.definition and event.node not in cluster.node_table.nodes:
            definition = replace(event.facts.definition, name=event.node, type="")
            if reconfigure.register_dynamic_node(cluster, definition):
                self._arrivals.append(event)
        else:
            node_reports.on_report(cluster, event)

    def _tick(self) -> None:
        cluster, was_settled = self.cluster, is_settled(self.cluster)
        if cluster.node_table_stale:
            reconfigure.rebuild_node_table(cluster)
        arrivals, self._arrivals = self._arrivals, []
        for event in arrivals:
            self._report(event)
        if cluster.next_resume_time <= cluster.now:
            node_transitions.resume_due_nodes(cluster)
        for policy in cluster.subsystems:
            if policy.wake_time <= cluster.now:
                cluster.time_slice.begin()
                policy.tick()
        for job in cluster.timers.pop_due(cluster.now, _TIMERS_PER_TICK):
            cluster.recheck(job)
        interval = heartbeat_interval(cluster.settings)
        if self._next_check < inf and not cluster.now < self._next_check <= cluster.now + interval:
            self._next_check = cluster.now + interval
            node_failures.check_heartbeats(cluster, interval)
        if was_settled:
            cluster.backlog.advance(cluster.time_slice, _BACKLOG_SLICE)
        else:  # long requests must not change jobs faster than those are advanced, or nothing would start
            cluster.backlog.advance(cluster.time_slice, _SHORT_SLICE)
        cluster.time_slice.work_on("advancing jobs")
