"""Slurm's power saving: jobs are given nodes that are off, and the site's programs switch them.

It works in passes over all the nodes. They come only after a change or at a deadline, and some seconds apart, so that
one run of a program serves a burst of jobs.
"""

from collections import defaultdict
from math import inf

import msgspec

from batchyard.conf.records import PartitionConf, PowerAction, Settings
from batchyard.conf.values import hostlist
from batchyard.conf.values.integers import integer_parameter
from batchyard.sched import nodes
from batchyard.sched.autoscale import exclusions
from batchyard.sched.autoscale.power import switch
from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.model.elastic import RunProgram
from batchyard.sched.model.events import LogEvent, SendToNode, StoredState
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.model.node_commands import PowerDownNode
from batchyard.sched.policy.base import Policy
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_SPACING = 2  # seconds
_LEAVING = PowerRequest.DOWN, PowerRequest.ASAP, PowerRequest.FORCE


class _Rate:
    """So many nodes a minute, of which a minute's worth may go at once."""

    def __init__(self) -> None:
        self._spent, self._time = 0.0, 0.0

    def take(self, wanted: list[Node], rate: int, now: float) -> list[Node]:
        self._spent, self._time = max(0, self._spent - max(0, now - self._time) * rate / 60), now
        granted = wanted[: max(0, int(rate - self._spent))] if rate else wanted
        self._spent += len(granted) * bool(rate)
        return granted


class PowerSaving(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self._nodes: list[Node] = []
        self._spacing = _SPACING
        self._last_pass, self._due, self._seen = cluster.now, inf, (0, 0, 0)
        self._resumes, self._suspends = _Rate(), _Rate()

    def watch(self) -> None:
        """After each event."""
        if self._nodes:
            self.wake_time = max(self._last_pass + self._spacing, self._due if self._seen == self._changes() else 0)

    def on_reconfigure(self) -> None:
        settings, own = self.cluster.settings, [node for node in self.cluster.node_table.by_index if not node.conf.type]
        switching = self.cluster.node_table.not_powered_on & ~self.cluster.node_table.idle_powered_off
        under_way = any(node.status.wish or node.bit & switching for node in own)
        self._nodes = own if settings.resume_program or settings.suspend_program or under_way else []
        self._spacing = max(_SPACING, integer_parameter(settings.controller_parameters, "power_save_min_interval", 0))
        self._due, self.wake_time = 0, inf

    def on_clock_shift(self, seconds: float) -> None:
        self._last_pass, self._due = self._last_pass + seconds, 0
        self.watch()

    def tick(self) -> None:
        cluster, settings, now = self.cluster, self.cluster.settings, self.cluster.now
        self._last_pass, self._due = now, inf
        failed, wanted, unwanted, idle = list[Node](), list[Node](), list[Node](), list[Node]()
        kept = cluster.timeline.nominated_nodes  # for preemptors
        suspends_idle = settings.suspend_program and settings.resume_program
        for node in self._nodes:
            status, power = node.status, node.power
            if power is PowerState.STOPPING:
                if self._has_come(status.power_time + self._limit(node, "suspend_timeout")):
                    switch(cluster, node, PowerState.OFF)
            elif status.wish in _LEAVING and not node.job_uids and (power is not PowerState.STARTING or node.leaving):
                unwanted.append(node)
            elif power is PowerState.STARTING:
                failed += [node] * self._has_come(status.power_time + self._limit(node, "resume_timeout"))
            elif power is PowerState.OFF:
                wanted += [node] * bool(node.job_uids or status.wish is PowerRequest.UP)
            elif not (node.job_uids or node.future or node.bit & kept) and suspends_idle:
                since = max(node.last_busy, status.power_time, cluster.boot_time)
                idle += [node] * self._has_come(since + self._limit(node, "suspend_time"))
        spared = exclusions.spared(cluster, idle) if idle else 0
        unwanted += [node for node in idle if not node.bit & spared]
        self._give_up(failed)
        self._resume(self._resumes.take(wanted, settings.resume_rate, now))
        self._suspend(self._suspends.take(unwanted, settings.suspend_rate, now))
        if wanted or unwanted or spared:  # new deadlines, a rate's next nodes, or a reservation's end
            interval = integer_parameter(settings.controller_parameters, "power_save_interval", 10) or 1
            self._has_come(now + (1 if wanted or unwanted else interval))
        self._seen = self._changes()

    def _changes(self) -> tuple[int, int, int]:
        return self.cluster.timeline.changes, self.cluster.node_table.version, self.cluster.timeline.nominated_nodes

    def _has_come(self, time: float) -> bool:
        if time > self.cluster.now:
            self._due = min(self._due, time)
        return time <= self.cluster.now

    def _limit(self, node: Node, name: str) -> float:
        """The node's own, or else the highest of its partitions', or else the cluster's."""
        node_table = self.cluster.node_table
        if name == "suspend_time" and node.conf.suspend_time is not None:
            return node.conf.suspend_time
        stated = ((getattr(each, name), each.name) for each in node_table.partitions.values())
        times = (
            time for time, partition in stated if time is not None and node_table.partition_nodes[partition] & node.bit
        )
        return float(max(times, default=getattr(self.cluster.settings, name)))

    def _give_up(self, failed: list[Node]) -> None:
        cluster = self.cluster
        self._run(cluster.settings.resume_fail_program, failed)
        for node in failed:
            switch(cluster, node, PowerState.OFF, "ResumeTimeout reached", down=True, wish=PowerRequest.NONE)
            for job in [cluster.jobs[each] for each in node.job_uids]:
                if job.active and job.payload and "requeue_on_resume_failure" in cluster.settings.scheduler_parameters:
                    job_transitions.requeue(cluster, job, RequeueCause.POWER_UP_FAILURE, job.held)
            nodes.evacuate(cluster, node)

    def _resume(self, wanted: list[Node]) -> None:
        for program, group in _by_action(wanted, self.cluster.settings.resume_program).items():
            self._run(program, group, self._resume_file(group))
        for node in wanted:
            wish = PowerRequest.NONE if node.status.wish is PowerRequest.UP else node.status.wish
            switch(self.cluster, node, PowerState.STARTING, wish=wish, action="")

    def _suspend(self, unwanted: list[Node]) -> None:
        settings = self.cluster.settings
        for program, group in _by_action(unwanted, settings.suspend_program).items():
            self._run(program, group)
        for node in unwanted:
            afresh = node.status.wish is PowerRequest.FORCE or "idle_on_node_suspend" in settings.controller_parameters
            flags = dict.fromkeys(("down", "drain", "fail") if afresh else (), False)
            switch(self.cluster, node, PowerState.STOPPING, None, wish=PowerRequest.NONE, action="", **flags)

    def _run(self, program: str, group: list[Node], resume_file: bytes = b"") -> None:
        cluster = self.cluster
        if not (program and group):
            return
        action = next((a for a in cluster.config.power_actions if a.name == program), PowerAction("", (program,)))
        names = hostlist.compress(node.name for node in group)
        stated: list[Settings | PartitionConf] = [cluster.settings, *cluster.node_table.partitions.values()]
        timeout = max(time or 0 for each in stated for time in (each.resume_timeout, each.suspend_timeout))
        cluster.effects.append(LogEvent(f"running {program} for {names}"))
        if action.on_node:
            cluster.effects += [
                SendToNode(node.name, PowerDownNode((*action.argv, node.name), timeout)) for node in group
            ]
        else:
            cluster.effects.append(RunProgram((*action.argv, names), timeout, resume_file))

    def _resume_file(self, group: list[Node]) -> bytes:
        names = dict.fromkeys(node.name for node in group)
        jobs = [self.cluster.jobs[each] for each in sorted({job for node in group for job in node.job_uids})]
        entries = [_resume_entry(job, [name for name in job.nodes if name in names]) for job in jobs]
        return msgspec.json.encode({"all_nodes_resume": hostlist.compress(names), "jobs": entries})


def _by_action(group: list[Node], default: str) -> dict[str, list[Node]]:
    groups = defaultdict(list)
    for node in group:
        groups[node.status.action or default].append(node)
    return groups


def _resume_entry(job: Job, resumed: list[str]) -> dict[str, object]:
    request = job.spec.request
    return {
        "exclusive": request.exclusive or "NO",
        "extra": job.spec.extra or None,
        "features": request.constraint or None,
        "job_id": job.id,
        "nodes_alloc": hostlist.compress(job.nodes),
        "nodes_resume": hostlist.compress(resumed),
        "oversubscribe": "NO" if request.exclusive else "YES" if request.oversubscribe else "OK",
        "partition": job.partition,
        "reservation": job.reservation or None,
    }
