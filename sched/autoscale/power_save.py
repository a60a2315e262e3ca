"""Slurm's power saving: jobs are given nodes that are off, and ResumeProgram and SuspendProgram switch them.

It works in passes over all the nodes that are of no NodeType. A pass sorts them into those to resume, those to suspend
and those that have failed to resume, and runs each program once for all its nodes. Passes come only after a change or
at a deadline, and some seconds apart, so that one run of a program serves a burst of jobs.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

import msgspec

from batchyard.conf.records import PartitionConf, PowerAction, Settings
from batchyard.conf.values import hostlist
from batchyard.conf.values.integers import integer_parameter
from batchyard.sched.lifecycle import job_transitions, node_failures, node_power
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.lifecycle.node_transitions import NodeTransition, node_state, transition
from batchyard.sched.model.bitmaps import lowest_bits, union
from batchyard.sched.model.elastic import RunProgram
from batchyard.sched.model.events import LogEvent, SendToNode
from batchyard.sched.model.job import Job, JobKind
from batchyard.sched.model.node import POWER_DOWN_REQUESTS, PowerRequest, PowerState, power_setting
from batchyard.sched.model.node_commands import PowerDownNode
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.subsystem import Subsystem

_MIN_INTERVAL = 2  # seconds between passes
_DEFAULT_INTERVAL = 10  # power_save_interval


class _NodeRateLimiter:
    """For ResumeRate and SuspendRate: a leaky bucket of so many nodes a minute. A minute's worth may go at once."""

    def __init__(self) -> None:
        self._level = 0.0  # in nodes
        self._time = 0.0  # at which the bucket had that level

    def admit(self, nodes: list[Node], per_minute: int, now: float) -> list[Node]:
        """The first of the nodes, as many as may go now. A rate of 0 is unlimited."""
        elapsed = max(0, now - self._time)
        self._level = max(0, self._level - elapsed * per_minute / 60)
        self._time = now
        if not per_minute:
            return nodes
        admitted = nodes[: max(0, int(per_minute - self._level))]
        self._level += len(admitted)
        return admitted


@dataclass(slots=True)
class _PowerChanges:
    """What one pass has found."""

    to_resume: list[Node] = field(default_factory=list)
    to_suspend: list[Node] = field(default_factory=list)  # by request
    idle: list[Node] = field(default_factory=list)  # for SuspendTime; they are suspended too unless excluded
    timed_out: list[Node] = field(default_factory=list)  # they have not registered within ResumeTimeout


class PowerSaver(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._nodes: list[Node] = []  # empty while power saving has nothing to do
        self._min_interval = _MIN_INTERVAL
        self._last_pass = cluster.now
        self._next_deadline = inf  # when a pass is needed even if nothing changes
        self._seen_versions = (0, 0, 0)  # `_versions` at the end of the last pass
        self._resume_limiter = _NodeRateLimiter()
        self._suspend_limiter = _NodeRateLimiter()

    def on_reconfigure(self) -> None:
        """Changes of power that are under way are seen through, even if the conf no longer has the programs."""
        cluster = self._cluster
        settings = cluster.settings
        nodes = [node for node in cluster.node_table.by_index if not node.conf.type]
        changing = cluster.node_table.not_powered_on & ~cluster.node_table.idle_powered_off
        is_under_way = any(node.status.power_request or node.bit & changing for node in nodes)
        self._nodes = nodes if settings.resume_program or settings.suspend_program or is_under_way else []
        configured_interval = integer_parameter(settings.controller_parameters, "power_save_min_interval", 0)
        self._min_interval = max(_MIN_INTERVAL, configured_interval)
        self._next_deadline = 0
        self.wake_time = inf
        cluster.power_save_stale = False

    def on_clock_shift(self, seconds: float) -> None:
        self._last_pass += seconds
        self._next_deadline = 0
        self.after_event()

    def after_event(self) -> None:
        """Work out when the next pass is due."""
        if self._cluster.power_save_stale:
            self.on_reconfigure()
        if self._nodes:
            self.wake_time = self._last_pass + self._min_interval
            if self._seen_versions == self._versions():
                self.wake_time = max(self.wake_time, self._next_deadline)

    def _versions(self) -> tuple[int, int, int]:
        """This differs after any change that may give a pass something to do."""
        timeline = self._cluster.timeline
        return timeline.changes, self._cluster.node_table.version, timeline.nominated_nodes

    def tick(self) -> None:
        cluster = self._cluster
        settings = cluster.settings
        self._last_pass = cluster.now
        self._next_deadline = inf
        changes = self._survey_nodes()
        excluded = _excluded_from_suspension(cluster, changes.idle) if changes.idle else 0
        changes.to_suspend += [node for node in changes.idle if not node.bit & excluded]

        self._give_up_resuming(changes.timed_out)
        self._resume(self._resume_limiter.admit(changes.to_resume, settings.resume_rate, cluster.now))
        self._suspend(self._suspend_limiter.admit(changes.to_suspend, settings.suspend_rate, cluster.now))

        if changes.to_resume or changes.to_suspend:  # there are new deadlines, or nodes that a rate has held back
            self._check_deadline(cluster.now + 1)
        elif excluded:  # an exclusion can end with no event, as a reservation does
            interval = integer_parameter(settings.controller_parameters, "power_save_interval", _DEFAULT_INTERVAL)
            self._check_deadline(cluster.now + (interval or 1))
        self._seen_versions = self._versions()

    def _survey_nodes(self) -> _PowerChanges:
        """Find what is due for each node. A node whose SuspendTimeout has passed becomes POWERED_DOWN at once."""
        cluster = self._cluster
        changes = _PowerChanges()
        nominated = cluster.timeline.nominated_nodes  # these are kept for jobs that are preempting others
        suspends_idle_nodes = cluster.settings.suspend_program and cluster.settings.resume_program
        for node in self._nodes:
            status = node.status
            if node.power is PowerState.STOPPING:
                if self._check_deadline(status.power_time + _node_setting(cluster, node, "suspend_timeout")):
                    transition(cluster, node, NodeTransition.POWERED_DOWN)
            elif status.power_request in POWER_DOWN_REQUESTS and _can_power_down_now(node):
                changes.to_suspend.append(node)
            elif node.power is PowerState.STARTING:
                if self._check_deadline(status.power_time + _node_setting(cluster, node, "resume_timeout")):
                    changes.timed_out.append(node)
            elif node.power is PowerState.OFF:
                if node.job_uids or status.power_request is PowerRequest.UP:
                    changes.to_resume.append(node)
            elif suspends_idle_nodes and not (node.job_uids or node.future or node.bit & nominated):
                idle_since = max(node.last_busy, status.power_time, cluster.boot_time)
                if self._check_deadline(idle_since + _node_setting(cluster, node, "suspend_time")):
                    changes.idle.append(node)
        return changes

    def _check_deadline(self, deadline: float) -> bool:
        """Whether the deadline has come. If not, there will be a pass when it does."""
        if deadline <= self._cluster.now:
            return True
        self._next_deadline = min(self._next_deadline, deadline)
        return False

    def _give_up_resuming(self, nodes: list[Node]) -> None:
        cluster = self._cluster
        _run_program(cluster, cluster.settings.resume_fail_program, nodes)
        requeues_batch_jobs = "requeue_on_resume_failure" in cluster.settings.scheduler_parameters
        for node in nodes:
            reason = "ResumeTimeout reached"
            transition(cluster, node, NodeTransition.RESUME_TIMEOUT, reason, power_request=PowerRequest.NONE)
            for job in [cluster.jobs[job_id] for job_id in node.job_uids]:
                # A job that waits for this node has not begun its script, so --no-requeue has nothing to protect.
                if requeues_batch_jobs and job.active and job.spec.kind is JobKind.BATCH:
                    job_transitions.requeue(cluster, job, RequeueCause.POWER_UP_FAILURE, job.held)
            node_failures.end_jobs_on_node(cluster, node)

    def _resume(self, nodes: list[Node]) -> None:
        cluster = self._cluster
        for program, group in _group_by_program(nodes, cluster.settings.resume_program).items():
            _run_program(cluster, program, group, _resume_file(cluster, group))
        for node in nodes:
            request = node_power.request_after_power_up(node)
            transition(cluster, node, NodeTransition.POWER_UP, power_request=request, power_action="")

    def _suspend(self, nodes: list[Node]) -> None:
        cluster = self._cluster
        for program, group in _group_by_program(nodes, cluster.settings.suspend_program).items():
            _run_program(cluster, program, group)
        idle_on_suspend = "idle_on_node_suspend" in cluster.settings.controller_parameters
        for node in nodes:
            if idle_on_suspend or node.status.power_request is PowerRequest.FORCE:
                cause = NodeTransition.POWER_DOWN_AND_RESUME
            else:
                cause = NodeTransition.POWER_DOWN
            transition(cluster, node, cause, power_request=PowerRequest.NONE, power_action="")


def _can_power_down_now(node: Node) -> bool:
    """A plain POWER_DOWN lets a node finish booting first. ASAP and FORCE do not."""
    return not node.job_uids and (node.power is not PowerState.STARTING or node.draining_to_power_down)


def _node_setting(cluster: ClusterState, node: Node, name: str) -> float:
    node_table = cluster.node_table
    partitions = (node_table.partitions[each] for each, nodes in node_table.partition_nodes.items() if nodes & node.bit)
    return power_setting(name, node.conf, partitions, cluster.settings)


def _excluded_from_suspension(cluster: ClusterState, idle: list[Node]) -> int:
    """The nodes that SuspendExcParts, SuspendExcStates and SuspendExcNodes keep up. `idle` are due to be suspended."""
    node_table = cluster.node_table
    settings = cluster.settings
    excluded = union(node_table.partition_nodes.get(name, 0) for name in settings.suspend_exc_parts)
    if settings.suspend_exc_states:
        for node in idle:
            if any(flag.lower() in settings.suspend_exc_states for flag in node_state(cluster, node)):
                excluded |= node.bit
    due = union(node.bit for node in idle)
    for names, count in settings.suspend_exc_nodes:
        listed = node_table.resolve_names(names)
        if count is None:
            excluded |= listed
        else:  # so many of the list stay up, and those that stay up anyway count first
            up = listed & node_table.usable & ~node_table.idle_powered_off
            staying = (up & (excluded | ~due)).bit_count()
            excluded |= lowest_bits(up & due & ~excluded, max(0, count - staying))
    return excluded


def _group_by_program(nodes: list[Node], default: str) -> dict[str, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[node.status.power_action or default].append(node)
    return groups


def _run_program(cluster: ClusterState, program: str, nodes: list[Node], resume_file: bytes = b"") -> None:
    """`program` is a path, or the name of a PowerAction."""
    if not (program and nodes):
        return
    named_actions = (action for action in cluster.config.power_actions if action.name == program)
    action = next(named_actions, PowerAction("", (program,)))
    names = hostlist.compress(node.name for node in nodes)
    timeout = _program_timeout(cluster)
    cluster.effects.append(LogEvent(f"running {program} for {names}"))
    if action.on_node:
        for node in nodes:
            cluster.effects.append(SendToNode(node.name, PowerDownNode((*action.argv, node.name), timeout)))
    else:
        cluster.effects.append(RunProgram((*action.argv, names), timeout, resume_file))


def _program_timeout(cluster: ClusterState) -> float:
    """The longest ResumeTimeout or SuspendTimeout anywhere in the conf."""
    scopes: list[Settings | PartitionConf] = [cluster.settings, *cluster.node_table.partitions.values()]
    return max(max(scope.resume_timeout or 0, scope.suspend_timeout or 0) for scope in scopes)


def _resume_file(cluster: ClusterState, nodes: list[Node]) -> bytes:
    """The JSON of SLURM_RESUME_FILE, which says for which jobs the nodes are resumed."""
    names = dict.fromkeys(node.name for node in nodes)
    entries = []
    for job_id in sorted({job_id for node in nodes for job_id in node.job_uids}):
        job = cluster.jobs[job_id]
        entries.append(_resume_file_entry(job, [name for name in job.nodes if name in names]))
    return msgspec.json.encode({"all_nodes_resume": hostlist.compress(names), "jobs": entries})


def _resume_file_entry(job: Job, resumed: list[str]) -> dict[str, object]:
    request = job.spec.request
    if request.exclusive:
        oversubscribe = "NO"
    elif request.oversubscribe:
        oversubscribe = "YES"
    else:
        oversubscribe = "OK"
    return {
        "exclusive": request.exclusive or "NO",
        "extra": job.spec.extra or None,
        "features": request.constraint or None,
        "job_id": job.id,
        "nodes_alloc": hostlist.compress(job.nodes),
        "nodes_resume": hostlist.compress(resumed),
        "oversubscribe": oversubscribe,
        "partition": job.partition,
        "reservation": job.reservation or None,
    }
