"""The autoscaler's loop: when to decide, and which nodes to launch and terminate after each decision.

A round begins shortly after the queue or the nodes have changed, or at a deadline such as the end of an IdleTime. It
runs in the backlog, in slices, so the cluster can change meanwhile. Therefore:

- Only one round runs at a time, and a change during a round leads to another after it.
- A node is terminated only if it was idle both before and after the decision, and the decision does not need it.
- A node is launched only if it is still launchable after the decision.
"""

from math import inf

from batchyard.sched.autoscale.decision import RECONNECT_GRACE, ScaleDecision, decide, live_nodes
from batchyard.sched.autoscale.launcher import Launcher
from batchyard.sched.lifecycle.restartable import restart_on_rebuild
from batchyard.sched.model.bitmaps import lowest_bits
from batchyard.sched.model.elastic import ProviderResponse
from batchyard.sched.model.node import PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.subsystem import Subsystem

# Jobs that are submitted together should be packed together. So a round waits until nothing has changed for a moment.
_DEBOUNCE = 0.3  # seconds
_MAX_DEBOUNCE = 1  # seconds
# The pause after a decision, for each unit of its effort, so that deciding takes a tenth of the time at most.
_COOLDOWN_PER_EFFORT = 5e-4  # seconds
_MIN_CONCURRENT_LAUNCHES = 5


def max_new_launches(running: int, starting: int) -> int:
    """How many more nodes of a type may be launched now. A type at most doubles at a time."""
    return max(0, max(_MIN_CONCURRENT_LAUNCHES, running) - starting)


def count_nodes(cluster: ClusterState, type_name: str, power: PowerState) -> int:
    return sum(1 for node in cluster.node_table.launched_nodes() if node.conf.type == type_name and node.power is power)


def decide_in_slices(cluster: ClusterState) -> Work[ScaleDecision]:
    return restart_on_rebuild(cluster, lambda: decide(cluster, cluster.autoscaler.standing_request.bundles))


class Autoscaler(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._state = cluster.autoscaler
        self._launcher = Launcher(cluster)
        self._round_is_running = False
        self._next_deadline = 0.0  # when a round is needed even if nothing changes
        self._cooldown_end = 0.0  # no round begins before this
        self._seen_versions = (0, 0, 0)  # `_versions` after the last event
        self._first_change_time = inf  # of the changes since the last round
        self._unneeded_since: dict[str, float] = {}  # by name, for the starting nodes that no job waits for

    def on_reconfigure(self) -> None:
        self._state.configure(self._cluster.config)
        self._wake_now()

    def on_clock_shift(self, seconds: float) -> None:
        self._launcher.on_clock_shift(seconds)
        self._cooldown_end = 0
        self._first_change_time = inf
        self._unneeded_since = {}
        self._wake_now()

    def _wake_now(self) -> None:
        self._next_deadline = self._cluster.now if self._cluster.node_table.of_type else inf
        self.wake_time = self._next_deadline

    def after_event(self) -> None:
        """Work out when the next round is due."""
        cluster = self._cluster
        if self._state.decision_requested:
            self._state.decision_requested = False
            self._wake_now()
        if cluster.node_table.of_type and self._seen_versions != self._versions():
            self._seen_versions = self._versions()
            self._first_change_time = min(self._first_change_time, cluster.now)
            debounce_end = min(cluster.now + _DEBOUNCE, self._first_change_time + _MAX_DEBOUNCE)
            self.wake_time = max(min(self._next_deadline, debounce_end), self._cooldown_end)

    def _versions(self) -> tuple[int, int, int]:
        """This differs after any change that may alter a decision."""
        cluster = self._cluster
        return cluster.queue.edits, cluster.timeline.changes, cluster.node_table.version

    def on_provider_response(self, response: ProviderResponse) -> None:
        self._launcher.on_response(response)
        self._next_deadline = min(self._next_deadline, self._launcher.advance())
        self.wake_time = max(min(self.wake_time, self._next_deadline), self._cooldown_end)

    def tick(self) -> None:
        self.wake_time = inf
        if not self._round_is_running:
            self._round_is_running = True
            self._next_deadline = inf
            self._cluster.backlog.add(None, "the autoscaler", self._run_round())

    def _run_round(self) -> Work[None]:
        cluster = self._cluster
        self._launcher.advance()
        versions_before = self._versions()
        idle_before = set(self._idle_nodes())
        can_launch = cluster.node_table.launchable and cluster.node_table.launch_headroom > 0
        decision = None
        if not self._state.winding_down and (can_launch or idle_before):
            decision = yield from decide_in_slices(cluster)

        changed_meanwhile = versions_before != self._versions() or self._next_deadline != inf
        idle = self._idle_nodes()
        if decision and not self._state.winding_down:
            self._scale_up(decision)
            unneeded = [node for node in idle if node in idle_before and not node.bit & decision.needed_nodes]
            self._scale_down(unneeded, decision.limited_by_max_elastic_nodes)
            self._cooldown_end = cluster.now + decision.effort * _COOLDOWN_PER_EFFORT

        deadlines = [self._idle_deadline(node) for node in idle]
        deadlines.append(cluster.boot_time + RECONNECT_GRACE)
        deadlines.append(self._launcher.advance())
        if changed_meanwhile:
            deadlines.append(cluster.now + _DEBOUNCE)
        self._next_deadline = min((time for time in deadlines if time > cluster.now), default=inf)
        self.wake_time = max(self._next_deadline, self._cooldown_end)
        self._round_is_running = False
        self._seen_versions = self._versions()
        self._first_change_time = inf

    def _scale_up(self, decision: ScaleDecision) -> None:
        """An administrator may have launched or drained some of the nodes while the decision was being made."""
        cluster = self._cluster
        node_table = cluster.node_table
        for type_name, members in node_table.of_type.items():
            launchable = members & node_table.launchable
            launches = [launch for launch in decision.launches if launch.nodes & launchable]
            if not launches:
                continue
            running = count_nodes(cluster, type_name, PowerState.ON)
            starting = count_nodes(cluster, type_name, PowerState.STARTING)
            allowed = min(max_new_launches(running, starting), max(0, node_table.launch_headroom))
            for launch in launches:
                nodes = node_table.nodes_of(lowest_bits(launch.nodes & launchable, allowed))
                self._launcher.launch(nodes, launch.why)
                allowed -= len(nodes)

    def _scale_down(self, unneeded: list[Node], limited_by_max_elastic_nodes: bool) -> None:
        """Terminate the nodes whose IdleTime is over, down to MinNodes. Those that have been idle longest go first."""
        cluster = self._cluster
        self._unneeded_since = {
            node.name: self._unneeded_since.get(node.name, cluster.now)
            for node in unneeded
            if node.power is PowerState.STARTING
        }
        live = live_nodes(cluster)
        unneeded = sorted(unneeded, key=self._idle_deadline)
        all_removable = []
        for type_name, node_type in self._state.node_types.items():
            above_min_nodes = max(0, (live & cluster.node_table.of_type[type_name]).bit_count() - node_type.min_nodes)
            of_type = [node for node in unneeded if node.conf.type == type_name]
            removable = [node for node in of_type if not node.bit & live]  # these do not count towards MinNodes
            removable += [node for node in of_type if node.bit & live][:above_min_nodes]
            expired = [node for node in removable if self._idle_deadline(node) <= cluster.now]
            expired.sort(key=lambda node: node.bit)
            self._launcher.terminate(expired, f"idle for {node_type.idle_time:.0f} s")
            all_removable += removable
        if limited_by_max_elastic_nodes and all_removable:
            self._make_room(all_removable)

    def _make_room(self, removable: list[Node]) -> None:
        """Under MaxElasticNodes, one node at a time goes before its IdleTime is over, to make way for another type."""
        if all(node.power is not PowerState.STOPPING for node in self._cluster.node_table.launched_nodes()):
            longest_idle = min(removable, key=self._idle_deadline)
            self._launcher.terminate([longest_idle], "idle, and MaxElasticNodes keeps others out")

    def _idle_nodes(self) -> list[Node]:
        """A node that is kept for a preempting job is not idle."""
        nominated = self._cluster.timeline.nominated_nodes
        return [
            node
            for node in self._cluster.node_table.launched_nodes()
            if node.power is not PowerState.STOPPING and not node.job_uids and not node.bit & nominated
        ]

    def _idle_deadline(self, node: Node) -> float:
        """When an idle node's IdleTime is over. For a starting node it runs only while no job waits for the node."""
        idle_since = max(node.last_busy, node.status.power_time, self._cluster.boot_time)
        if node.power is PowerState.STARTING:
            idle_since = max(idle_since, self._unneeded_since.get(node.name, inf))
        return idle_since + self._state.node_types[node.conf.type].idle_time
