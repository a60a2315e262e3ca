"""Makes the controller's parts, and routes messages and effects between them.

    a command's RPC  -> PendingRpcs -> StoreGuard -> RpcDispatcher -> Engine -> the core
    a host's message -> NodeListener -> NodeSessions -> `_receive_from_host` -> FaultBarrier -> Engine -> the core
    the core's effect -> Engine, which commits -> `_carry_out` -> PendingRpcs, NodeSessions, Mailer and the like

The controller also reads slurm.conf again, and runs PrologSlurmctld and EpilogSlurmctld.
"""

import os
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config, NodeConf
from batchyard.daemon.common import link
from batchyard.daemon.common.forkserver import ForkServerManager
from batchyard.daemon.common.process import FatalError, log, read_conf
from batchyard.daemon.slurmctld.diagnostics import Diagnostics
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.event_feed import ClusterWatchers, JobChangeFeed
from batchyard.daemon.slurmctld.fault_barrier import FaultBarrier
from batchyard.daemon.slurmctld.gpu_locks import GpuLocks
from batchyard.daemon.slurmctld.log_level import LogLevelHandler
from batchyard.daemon.slurmctld.mail import Mailer
from batchyard.daemon.slurmctld.nodes.listener import NodeListener
from batchyard.daemon.slurmctld.nodes.reconfigure import ReconfigureHandler
from batchyard.daemon.slurmctld.nodes.registrar import NodeRegistrar
from batchyard.daemon.slurmctld.nodes.sessions import NodeSessions
from batchyard.daemon.slurmctld.providers.runner import ProviderRunner, start_program
from batchyard.daemon.slurmctld.queries import QueryHandlers
from batchyard.daemon.slurmctld.rerun import SubmissionReader
from batchyard.daemon.slurmctld.rpc.dispatcher import RpcDispatcher
from batchyard.daemon.slurmctld.rpc.pending import NO_RPC, PendingRpcs
from batchyard.daemon.slurmctld.rpc.streaming import ReplyStreamer
from batchyard.daemon.slurmctld.store.protocol import Store
from batchyard.daemon.slurmctld.store_guard import StoreGuard
from batchyard.daemon.slurmctld.summaries import Summaries
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.lifecycle import reconfigure_conflicts
from batchyard.sched.model import calls, feed, statistics
from batchyard.sched.model.elastic import ProviderRequest, RunProgram
from batchyard.sched.model.events import (
    Effect,
    LogEvent,
    Reconfigured,
    SendMail,
    SendNotification,
    SendReply,
    SendToNode,
    Tick,
)
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.node_commands import AnyDaemonCommand, AnyStepCommand, LaunchStep
from batchyard.sched.model.node_reports import Heartbeat, NodeDisconnected, NodeRegistered
from batchyard.sched.model.replies import Done, Refused
from batchyard.sched.model.rerun import ReadSubmission

_TAKES_FROM_JOBS = "the configuration would take resources from running jobs"
_SETTINGS_NEEDING_RESTART = ("controller_address", "controller_port", "state_save_location")


class Controller:
    def __init__(self, loop: EventLoop, config: Config, store: Store, cleared: bool = False) -> None:
        """`cleared` says that slurmctld was started with -c."""
        stored = store.peek()
        conflict = reconfigure_conflicts.with_jobs(config, stored.nodes, stored.jobs)
        if conflict:
            raise FatalError(
                f"{_TAKES_FROM_JOBS}: {conflict}. Undo that until they end, or start with -c to cancel all jobs"
            )
        self._loop = loop
        self._running = True

        # The core, and what protects it.
        engine = self.engine = Engine(loop, config, store, self._carry_out, self._on_commit)
        self._gpu_locks = GpuLocks(loop, engine)
        engine.before_commit.append(self._gpu_locks.lock_allocated_gpus)
        barrier = self._barrier = FaultBarrier(
            loop,
            engine,
            self._gpu_locks,
            on_commit_failure=lambda refusal: self.dispatcher.refuse_uncommitted(refusal),
            disconnect_all=self._disconnect_all,
            on_resume=self._register_own_spool,
        )

        # The way of an RPC, and of a host's message.
        self._listener = NodeListener(loop, config, on_data=lambda host, data: self._sessions.receive(host, data))
        self._sessions: NodeSessions = NodeSessions(self._listener.send, self._receive_from_host, self._on_session_end)
        rpcs = self._rpcs = PendingRpcs(
            loop,
            config.path,
            send_to_host=self._sessions.send,
            on_request=lambda rpc_id, caller, request: self._store_guard.receive(rpc_id, caller, request),
            on_closed=barrier.handle,
        )
        streamer = self._streamer = ReplyStreamer(loop, rpcs)
        streamer.time_slice.work_on = engine.pauses.work_on
        conf_differences: dict[str, str] = {}
        self.dispatcher: RpcDispatcher = RpcDispatcher(loop, engine, barrier, rpcs, streamer, conf_differences)
        self._store_guard: StoreGuard = StoreGuard(loop, engine, rpcs, store, stored, cleared, self._dispatch)
        self._registrar = NodeRegistrar(loop, engine, barrier, self._sessions, self._store_guard, conf_differences)

        # The RPCs that the core cannot answer by itself.
        queries = QueryHandlers(engine, store, rpcs, streamer)
        self._job_changes = JobChangeFeed(engine, store, rpcs, streamer)
        self._watchers = ClusterWatchers(loop, engine, rpcs, streamer)
        self._diagnostics = Diagnostics(engine, rpcs, streamer, self.dispatcher.statistics, self._count_unsent_messages)
        self._reconfigure = ReconfigureHandler(loop, engine, self._sessions, self._reload_conf)
        self._log_level = LogLevelHandler(engine, self._sessions.send, rpcs)
        self.dispatcher.handlers = {
            calls.ListJobs: queries.list_jobs,
            calls.ListNodes: queries.list_nodes,
            calls.ListJobHistory: queries.list_job_history,
            calls.ReadPayload: queries.read_payload,
            ReadSubmission: SubmissionReader(engine, store, rpcs).read_submission,
            feed.ReadJobLog: queries.read_job_events,
            feed.ReadJobChanges: self._job_changes.read_changes,
            feed.WatchCluster: self._watchers.watch,
            statistics.ReadStatistics: self._diagnostics.read_statistics,
            statistics.ResetStatistics: self._diagnostics.reset_statistics,
            calls.Reconfigure: self._reconfigure.reconfigure,
            calls.ReadConfig: self._log_level.read_config,
            calls.SetLogLevel: self._log_level.set_log_level,
            calls.Shutdown: self._shut_down,
        }

        # The effects that run programs.
        self._summaries = Summaries(loop, engine, self._sessions.send)
        self._mailer = Mailer(loop, self._summaries)
        self._providers = ProviderRunner(loop, on_response=barrier.handle)
        self._spool: Spool | None = None  # of PrologSlurmctld and EpilogSlurmctld

        # A fork server that belonged to SlurmUser could serve nobody else.
        self._fork_server = ForkServerManager(loop, config) if config.settings.slurm_user == "root" else None
        self._is_serving_metrics = False
        self._switch_metrics(config)
        loop.before_sleep.append(self._flush)
        self._register_own_spool()
        self._registrar.expire_silent_hosts()

    def run(self) -> None:
        """Serve until a signal or `scontrol shutdown` says to stop."""
        self._loop.on_signal(signal.SIGTERM, self._stop)
        self._loop.on_signal(signal.SIGINT, self._stop)
        self._loop.on_signal(signal.SIGHUP, lambda: self.dispatcher.run_handler(NO_RPC, self._reload_conf))
        self._loop.run(until=lambda: not self._running)
        self.engine.send_all()
        self._listener.close()

    def _stop(self) -> None:
        self._running = False

    def _shut_down(self, rpc_id: int, caller: Identity, rpc: calls.Shutdown) -> None:
        self.engine.cluster.auth.require_administrator(caller)
        self._rpcs.reply(rpc_id, Done())
        if rpc.nodes_too:
            self._flush()
            self.engine.send_all()
            self._sessions.broadcast(link.ShutDownNode())
        self._stop()

    # Messages in.

    def _dispatch(self, rpc_id: int, caller: Identity, request: RpcRequest) -> None:
        if not self._barrier.halted:
            self._gpu_locks.report_foreign_locks()
        self.dispatcher.receive(rpc_id, caller, request)

    def _receive_from_host(self, host: str, message: link.ToController) -> None:
        log.debug("received %s from %s", type(message).__name__, host)
        match message:
            case link.ForwardedRpc():
                self._rpcs.open(host, message.connection_id, message.caller, message.request)
            case link.ClientDisconnected():
                self._rpcs.close(host, message.connection_id)
            case link.OpenSession():
                log.info("%s has registered", host)
                self.engine.drop_commands(host)
                self._registrar.register(host, message.registration)
            case link.ConfigReloaded():
                self._reconfigure.on_host_reloaded(host, message.generation, message.reject_reason)
            case link.JobSummarized():
                self._summaries.on_answer(host, message)
            case _ if self._registrar.needs_new_session(host):
                self._sessions.end_session(host)
            case NodeRegistered():
                self._registrar.register(host, message)
            case Heartbeat() | NodeDisconnected():
                self._barrier.handle(message, host)
            case _ if host not in self._store_guard.foreign_nodes:  # whose job ids mean other jobs
                self._barrier.handle(message, host)

    def _on_session_end(self, host: str) -> None:
        self._rpcs.drop_host(host)
        self._reconfigure.on_host_left(host)

    def _disconnect_all(self) -> None:
        """Every command then repeats its RPC, and every host registers again."""
        self._rpcs.drop_host(CONTROLLER)
        self._sessions.end_all_sessions()

    # Effects out.

    def _flush(self) -> None:
        """End a turn of the loop."""
        self._barrier.flush()
        self.dispatcher.end_batch()
        if self._barrier.can_answer_queries:
            self._streamer.advance()

    def _on_commit(self, effects: Sequence[Effect]) -> None:
        self._watchers.on_commit(effects)
        self._job_changes.on_commit(effects)

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case SendReply():
                self._rpcs.reply(effect.rpc_id, effect.answer, effect.last)
            case SendToNode():
                self._send_to_node(effect.node, effect.command)
            case LogEvent() if effect.job:
                log.info("JobId=%d %s", effect.job, effect.text)
            case LogEvent():
                log.info("%s", effect.text)
            case SendMail():
                self._mailer.send(effect, self.engine.config.settings, self.engine.clock.now())
            case SendNotification():
                self._summaries.notify(effect)
            case ProviderRequest():
                self._providers.run(effect, self.engine.config)
            case RunProgram():
                start_program(effect, self.engine.config)

    def _count_unsent_messages(self) -> int:
        return self._summaries.count_unfinished() + self._mailer.programs_unfinished

    def _send_to_node(self, node: str, command: AnyStepCommand | AnyDaemonCommand) -> None:
        if node in self._store_guard.foreign_nodes:  # the same ids mean other jobs there
            return
        log.debug("sending %s to %s", type(command).__name__, node or "the controller's spool")
        if isinstance(command, LaunchStep):
            command = replace(command, blobs=tuple(map(self.engine.read_blob, command.step.payload)))
        if node == CONTROLLER and not isinstance(command, AnyDaemonCommand):
            assert self._spool
            self._spool.handle(command)
            return
        is_sent = self._sessions.send(node, link.with_timestamp(command, self.engine.clock.now()))
        if not is_sent:
            self.engine.handle(NodeDisconnected(node))

    # The configuration.

    def _reload_conf(self) -> set[str]:
        """Read slurm.conf again, or raise Refused. Returns the hosts that were told to do likewise."""
        old = self.engine.config
        try:
            new = read_conf(old.path)
        except FatalError as error:
            log.error("keeping the old configuration: %s", error)
            raise Refused("Invalid configuration; the old one stays in force", str(error).splitlines()[0]) from None
        conflict = reconfigure_conflicts.with_running_jobs(self.engine.cluster, new)
        if conflict:
            log.error("keeping the old configuration, since %s: %s", _TAKES_FROM_JOBS, conflict)
            raise Refused("Requested nodes are busy; the old configuration stays in force", conflict)
        if any(getattr(new.settings, name) != getattr(old.settings, name) for name in _SETTINGS_NEEDING_RESTART):
            log.warning("a new address, port or state directory takes effect only when the daemons restart")
        return self.configure(new)

    def configure(self, config: Config) -> set[str]:
        """Put a configuration in force. Returns the hosts that were told to read theirs again."""
        # A node whose resources are to change gets no work until it has registered, and so shown that it agrees.
        for name in _nodes_with_changed_resources(self.engine.config, config):
            self._barrier.handle(NodeDisconnected(name))
        self.engine.config = config
        self._log_level.on_reconfigure()
        self._barrier.handle(Reconfigured(config))
        self._barrier.handle(Tick())  # SlurmdTimeout may be shorter now
        hosts = self._sessions.request_reload()
        if self._fork_server:
            self._fork_server.configure(config)
        self._watchers.on_commit(())  # the partitions, or what a watcher may see, may be different now
        self._switch_metrics(config)
        self._register_own_spool()
        return hosts

    def _switch_metrics(self, config: Config) -> None:
        settings = config.settings
        is_wanted = bool(settings.metrics_type) and "disable_http" not in settings.communication_parameters
        if is_wanted and not self._is_serving_metrics:
            from batchyard.daemon.slurmctld.metrics.endpoints import MetricsEndpoints  # most clusters never need it

            endpoints = MetricsEndpoints(self.engine, self._barrier, self._streamer, self._diagnostics.gather)
            self._listener.start_http(endpoints.handle_request)
        elif self._is_serving_metrics and not is_wanted:
            self._listener.stop_http()
        self._is_serving_metrics = is_wanted

    def _register_own_spool(self) -> None:
        """PrologSlurmctld and EpilogSlurmctld run under supervisors too, as if the controller were a node."""
        config = self.engine.config
        context = NodeContext(config.path, config.settings, os.path.join(config.settings.state_save_location, "hooks"))
        if self._spool:
            self._spool.switch_context(context)
        else:
            self._spool = Spool(self._loop, context, self._barrier.handle, self._register_own_spool)
        self._barrier.handle(self._spool.registration(NodeFacts()))


def _nodes_with_changed_resources(old: Config, new: Config) -> list[str]:
    def resources(node: NodeConf) -> object:
        return node.hardware.cpus, node.hardware.memory, node.hardware.devices

    old_resources = {node.name: resources(node) for node in old.nodes if not node.type}
    return [
        node.name for node in new.nodes if node.name in old_resources and old_resources[node.name] != resources(node)
    ]
