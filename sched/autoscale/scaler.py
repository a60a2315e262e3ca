"""The autoscaler: when to decide, and what to do about each decision."""

import re
from math import inf

from msgspec.structs import replace

from batchyard.sched.autoscale import deciding, power
from batchyard.sched.autoscale.deciding import RETURN_TIME, Decision
from batchyard.sched.autoscale.launching import Launcher, Setback
from batchyard.sched.model.bitmaps import lowest_bits, set_bits
from batchyard.sched.model.elastic import (
    Bundle,
    ProviderResponse,
    RequestCapacity,
    Scaling,
    ShowScaling,
    StandingRequest,
    TypeInfo,
    Unmet,
    WindDown,
)
from batchyard.sched.model.events import RpcReceived, StoredState
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refused
from batchyard.sched.policy import partitions
from batchyard.sched.policy.admission import check_request
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.restarting import on_one_layout
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node
from batchyard.sched.state.slicing import Work, batches

_QUIET, _LONGEST_WAIT = 0.3, 1  # seconds; jobs that are submitted together should be packed together
_REST = 5e-4  # seconds after a decision for each unit of its work, so that deciding takes a tenth of the time at most
_MOST_BUNDLES, _MOST_UNMET = 100, 20


class Scaler(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self._launcher, self._winding_down = Launcher(cluster), False
        self._standing = next((each for each in stored.entries if isinstance(each, StandingRequest)), StandingRequest())
        self._seen = 0, 0, 0
        self._is_deciding = False
        self._due = self._rested = 0.0
        self._unwanted: dict[str, float] = {}  # since when each starting node has had no work waiting for it
        self._stirred = inf  # when the first change since the last decision came

    def handlers(self) -> Handlers:
        return {RequestCapacity: self._request, ShowScaling: self._show, WindDown: self._wind_down}

    def on_reconfigure(self) -> None:
        self._launcher.configure()
        self._due = self.wake_time = self.cluster.now if self.cluster.node_table.of_type else inf

    def on_clock_shift(self, seconds: float) -> None:
        self._launcher.shift(seconds)
        self._rested, self._stirred, self._unwanted = 0, inf, {}
        self.on_reconfigure()

    def setback(self, kind: str) -> Setback:
        return self._launcher.setbacks.get(kind, Setback())

    def lasting(self, duration: float) -> int:
        """The nodes of the types that live long enough for such a job."""
        kinds, members = self._launcher.types.values(), self.cluster.node_table.of_type
        return sum(members[kind.name] for kind in kinds if duration <= self._launcher.lifetime(kind))

    @property
    def resting(self) -> int:
        """The nodes of the types that back off."""
        members, now = self.cluster.node_table.of_type, self.cluster.now
        return sum(members.get(name, 0) for name, setback in self._launcher.setbacks.items() if setback.until > now)

    def forget(self, node: Node) -> None:
        self._launcher.forget(node)

    def watch(self) -> None:
        """After each event."""
        cluster = self.cluster
        if cluster.node_table.of_type and self._seen != (changes := self._changes()):
            self._seen, self._stirred = changes, min(self._stirred, cluster.now)
            calm = min(cluster.now + _QUIET, self._stirred + _LONGEST_WAIT)
            self.wake_time = max(min(self._due, calm), self._rested)

    def provided(self, event: ProviderResponse) -> None:
        self._launcher.provided(event)
        self._due = min(self._due, self._launcher.tend())
        self.wake_time = max(min(self.wake_time, self._due), self._rested)

    def tick(self) -> None:
        self.wake_time = inf
        if not self._is_deciding:
            self._is_deciding, self._due = True, inf
            self.cluster.backlog.add(None, "the autoscaler", self._scale())

    def _scale(self) -> Work[None]:
        """Whatever changes during the decision leads to another after it."""
        cluster, launcher = self.cluster, self._launcher
        launcher.tend()
        seen, idle_before = self._changes(), set(self._idle())
        may_launch = cluster.node_table.launchable and deciding.room(cluster) > 0
        decision = None
        if not self._winding_down and (may_launch or idle_before):
            decision = yield from self._decide()
        is_current = seen == self._changes() and self._due == inf
        idle = self._idle()
        if decision and not self._winding_down:
            self._launch(decision)
            spare = [node for node in idle if node in idle_before and not node.bit & decision.needed]
            unwanted = (node.name for node in spare if node.power is PowerState.STARTING)
            self._unwanted = {name: self._unwanted.get(name, cluster.now) for name in unwanted}
            self._release(spare, decision.cramped)
            self._rested = cluster.now + decision.work * _REST
        times = [*map(self._idle_until, idle), cluster.boot_time + RETURN_TIME, launcher.tend()]
        if not is_current:
            times.append(cluster.now + _QUIET)
        self._due = min(time for time in (*times, inf) if time > cluster.now)
        self._is_deciding, self.wake_time = False, max(self._due, self._rested)
        self._seen, self._stirred = self._changes(), inf

    def _decide(self) -> Work[Decision]:
        return on_one_layout(self.cluster, lambda: deciding.decide(self.cluster, self._standing.bundles))

    def _idle(self) -> list[Node]:
        """A node that is kept for a preemptor is not idle."""
        kept = self.cluster.timeline.nominated_nodes
        up = (node for node in self.cluster.node_table.launched_nodes() if node.power is not PowerState.STOPPING)
        return [node for node in up if not (node.job_uids or node.bit & kept)]

    def _changes(self) -> tuple[int, int, int]:
        return self.cluster.queue.edits, self.cluster.timeline.changes, self.cluster.node_table.version

    def _idle_until(self, node: Node) -> float:
        since = max(node.last_busy, node.status.power_time, self.cluster.boot_time)
        if node.power is PowerState.STARTING:
            since = max(since, self._unwanted.get(node.name, inf))
        return since + self._launcher.types[node.conf.type].idle_time

    def _count(self, kind: str, power: PowerState) -> int:
        return sum(node.conf.type == kind and node.power is power for node in self.cluster.node_table.launched_nodes())

    def _launch(self, decision: Decision) -> None:
        """An administrator may have launched or drained some of the nodes while it was being made."""
        node_table = self.cluster.node_table
        for kind, members in node_table.of_type.items():
            dormant = members & node_table.launchable
            wanted = [(nodes & dormant, why) for nodes, why in decision.launches if nodes & dormant]
            left = (
                deciding.allowance(self._count(kind, PowerState.ON), self._count(kind, PowerState.STARTING))
                if wanted
                else 0
            )
            left = min(left, max(0, deciding.room(self.cluster)))
            for nodes, why in wanted:
                chosen = [node_table.by_index[index] for index in set_bits(lowest_bits(nodes, left))]
                self._launcher.launch(chosen, why)
                left -= len(chosen)

    def _release(self, idle: list[Node], cramped: bool) -> None:
        """Those that have been idle longest go first. Under MaxElasticNodes, one at a time makes way for others."""
        launcher, live = self._launcher, deciding.alive(self.cluster)
        idle, early = sorted(idle, key=self._idle_until), list[Node]()
        for name, kind in launcher.types.items():
            spare = max(0, (live & self.cluster.node_table.of_type[name]).bit_count() - kind.min_nodes)
            own = [node for node in idle if node.conf.type == name]
            free = [node for node in own if not node.bit & live] + [node for node in own if node.bit & live][:spare]
            going = [node for node in free if self._idle_until(node) <= self.cluster.now]
            launcher.terminate(sorted(going, key=lambda node: node.bit), f"idle for {kind.idle_time:.0f} s")
            early += free
        if (
            cramped
            and early
            and all(node.power is not PowerState.STOPPING for node in self.cluster.node_table.launched_nodes())
        ):
            launcher.terminate([min(early, key=self._idle_until)], "idle, and MaxElasticNodes keeps others out")

    def _request(self, event: RpcReceived, call: RequestCapacity) -> Done:
        cluster = self.cluster
        cluster.auth.require_operator(event.caller)
        if call.bundles and not cluster.config.node_types:
            raise Refused("Invalid argument", "slurm.conf has no NodeType line, so nothing could be launched")
        bundles = self._standing.bundles * call.add + tuple(self._checked(each) for each in call.bundles if each.count)
        if len(bundles) > _MOST_BUNDLES:
            raise Refused("Invalid argument", f"the standing request has at most {_MOST_BUNDLES} parts")
        self._standing = StandingRequest(bundles)
        cluster.effects.save_entry(self._standing, deleted=not bundles)
        self.on_reconfigure()
        return Done()

    def _checked(self, bundle: Bundle) -> Bundle:
        # Without a size it would take all of a node's memory, as a job does.
        request = replace(bundle.request, min_nodes=1, max_nodes=1, mem_per_node=bundle.request.mem_per_node or 1)
        spec = JobSpec(request=request, partitions=(bundle.partition,) if bundle.partition else ())
        check_request(self.cluster, spec)
        return Bundle(
            request, bundle.count, partitions.requested_partitions(self.cluster, spec, spec.partitions)[0].name
        )

    def _wind_down(self, event: RpcReceived, _: WindDown) -> Done:
        self.cluster.auth.require_administrator(event.caller)
        self._winding_down = True
        for node in self.cluster.node_table.launched_nodes():
            if node.power is not PowerState.STOPPING:
                power.wish(self.cluster, node, PowerRequest.FORCE)
        self.on_reconfigure()
        return Done()

    def _show(self, event: RpcReceived, _: ShowScaling) -> Work[Scaling]:
        cluster = self.cluster
        if cluster.auth.hides("nodes", event.caller):
            raise Refused(ACCESS_DENIED, "PrivateData hides the nodes")
        unmatched: list[int] = []
        for jobs in batches(cluster.jobs.values()):
            unmatched += [job.id for job in jobs if job.reason == PendingReason.NO_MATCHING_NODES]
            yield
        decision = yield from self._decide()
        unmet = [
            *decision.unmet,
            *(Unmet(f"job {job}", "no node type has the labels that it selects") for job in unmatched[:_MOST_UNMET]),
        ]
        if (count := len(decision.unmet) + len(unmatched)) > _MOST_UNMET:
            unmet[_MOST_UNMET:] = [Unmet(f"{count - _MOST_UNMET} more", "not shown")]
        hidden = cluster.auth.hides("jobs", event.caller)
        wanted = cluster.node_table.with_jobs() | decision.needed | sum(nodes for nodes, _ in decision.launches)

        def told(text: str) -> str:
            return re.sub(r"job \d+", "a job", text) if hidden else text

        return Scaling(
            [self._describe(name, wanted) for name in self._launcher.types],
            cluster.settings.max_elastic_nodes,
            self._standing.bundles,
            [replace(each, what=told(each.what)) for each in unmet],
            [(time, told(text)) for time, text in self._launcher.log],
        )

    def _describe(self, name: str, wanted: int) -> TypeInfo:
        kind, members = self._launcher.types[name], self.cluster.node_table.of_type[name]
        setback = self.setback(name)
        return TypeInfo(
            *(name, kind.launch_template.provider, kind.min_nodes, kind.max_nodes),
            running=self._count(name, PowerState.ON),
            starting=self._count(name, PowerState.STARTING),
            leaving=self._count(name, PowerState.STOPPING),
            wanted=max(kind.min_nodes, (members & wanted).bit_count()),
            retry_time=setback.until if setback.until > self.cluster.now else 0,
            failure=setback.cause,
        )
