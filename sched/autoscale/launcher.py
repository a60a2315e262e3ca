"""The state machine of an autoscaled node, which is driven by requests to its provider: launch, terminate and list.

    OFF       --launch-->                          STARTING
    STARTING  --its slurmd registers-->            ON
    STARTING  --the launch fails or times out-->   STOPPING, and its type backs off
    ON        --idle, outdated, down or lost-->    STOPPING
    STOPPING  --the provider has terminated it-->  OFF

`advance` is level-triggered: it looks at each launched node as it is now, and does what is due.

Invariants:
- A launch is stored before it is made, and is never made again. After a crash the node registers, or it is terminated.
- A termination is repeated until it succeeds.
- A node is terminated with the launch template with which it was launched, whatever the conf says now.

Each provider is also asked now and then to list its machines. That finds the machines that are lost, and those that
nobody has asked for.
"""

import re
from math import inf
from typing import NamedTuple

from batchyard.conf.records import LaunchTemplate, NodeConf, NodeType, node_name_prefix
from batchyard.conf.values import hostlist
from batchyard.sched.lifecycle import node_failures
from batchyard.sched.lifecycle.node_transitions import NodeTransition, transition, update_status
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.elastic import ProviderAction, ProviderRequest, ProviderResponse
from batchyard.sched.model.events import LogEvent
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.model.node_validation import is_drained_as_invalid
from batchyard.sched.state.autoscaler import LEASE_MARGIN, LaunchBackoff, ObservedLease
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

# All in seconds.
_MAX_REQUEST_TIMEOUT = 600
_MIN_BACKOFF = 10
_MAX_BACKOFF = 600
_FAST_LIST_INTERVAL = 5.0  # while some node is starting or does not respond
_SLOW_LIST_INTERVAL = 60.0

_IN_FLIGHT = inf  # in place of the time at which a request ended
_LAUNCH_FAILED = "its launch failed: "
_BY_ADMINISTRATOR = "on an administrator's word"


class _ListingKey(NamedTuple):
    """What one listing covers. A type has several templates while nodes from before a change of its line are up."""

    type_name: str
    template: LaunchTemplate


class Launcher:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._state = cluster.autoscaler
        self._request_ended: dict[str, float] = {}  # by node: when its last launch or termination ended
        self._listing_ended: dict[_ListingKey, float] = {}
        self._terminate_retry_times: dict[str, float] = {}  # by node
        # The nodes that are launched, and have not yet been seen to be sound.
        self._unverified = {
            node.name for node in cluster.node_table.launched_nodes() if node.power is PowerState.STARTING
        }

    def on_clock_shift(self, seconds: float) -> None:
        self._request_ended = {name: time + seconds for name, time in self._request_ended.items()}
        self._listing_ended = {key: time + seconds for key, time in self._listing_ended.items()}
        self._terminate_retry_times.clear()
        for name, lease in self._state.observed_leases.items():
            self._state.observed_leases[name] = lease._replace(time=lease.time + seconds)
        for backoff in self._state.backoffs.values():
            backoff.until += seconds

    # What the autoscaler asks for.

    def launch(self, nodes: list[Node], why: str) -> None:
        for node in nodes:
            template = self._state.node_types[node.conf.type].launch_template
            self._change_power(node, NodeTransition.POWER_UP, template)
            self._unverified.add(node.name)
            self._send_request(ProviderAction.LAUNCH, node.conf.type, template, node.defined)
        self._log_action("launching", nodes, why)

    def terminate(self, nodes: list[Node], why: str) -> None:
        """The next `advance` sends the requests."""
        reason = why if why.startswith(_LAUNCH_FAILED) else None
        for node in nodes:
            template = node.status.launch_template or self._state.node_types[node.conf.type].launch_template
            self._change_power(node, NodeTransition.POWER_DOWN, template, reason)
            self._unverified.discard(node.name)
        self._log_action("terminating", nodes, why)

    def _change_power(
        self, node: Node, cause: NodeTransition, template: LaunchTemplate, reason: str | None = None
    ) -> None:
        """The definition and the template are stored, so that the node outlives a change of the conf."""
        transition(
            self._cluster,
            node,
            cause,
            reason,
            definition=node.defined,
            launch_template=template,
            power_request=PowerRequest.NONE,
        )

    # What is due.

    def advance(self) -> float:
        """Do what is due for each node and type. Returns when more will be."""
        deadlines = [self._advance_node(node) for node in self._cluster.node_table.launched_nodes()]
        deadlines += self._apply_backoffs()
        deadlines += self._request_listings()
        return min((time for time in deadlines if time > self._cluster.now), default=inf)

    def _advance_node(self, node: Node) -> float:
        """Returns the node's next deadline. A time in the past stands for none."""
        cluster = self._cluster
        node_type = self._state.node_types.get(node.conf.type)  # None if its line has been removed
        if node.power is PowerState.OFF:
            if node.status.power_request is PowerRequest.UP and node_type:
                self.launch([node], _BY_ADMINISTRATOR)
            else:
                update_status(cluster, node, power_request=PowerRequest.NONE)
        elif node.power is not PowerState.STOPPING:
            if node_type and not node.status.launch_template:  # somebody started its slurmd, or the store was cleared
                update_status(cluster, node, definition=node.defined, launch_template=node_type.launch_template)
            self._check_live_node(node, node_type)

        if node.power is PowerState.STOPPING:
            retry_time = self._terminate_retry_times.get(node.name, 0)
            if self._request_ended.get(node.name) != _IN_FLIGHT and retry_time <= cluster.now:
                assert node.status.launch_template
                self._send_request(ProviderAction.TERMINATE, node.conf.type, node.status.launch_template, node.defined)
            return retry_time
        if node.power is PowerState.STARTING and node_type:
            return node.status.power_time + node_type.launch_timeout
        return node.status.lease_end - LEASE_MARGIN

    def _check_live_node(self, node: Node, node_type: NodeType | None) -> None:
        """Terminate a node that is starting or up, if there is a reason other than idleness."""
        status = node.status
        now = self._cluster.now
        if node.power is PowerState.ON and node.name in self._unverified:
            if not node.job_uids and (defect := _defect_of_new_node(node)):
                self._fail_launch(node, defect)
                return
            self._record_good_launch(node)

        if not node_type or self._is_outdated(node, node_type):
            self._drain_and_terminate(node, "its type has changed")
        elif node.power is PowerState.STARTING and now >= status.power_time + node_type.launch_timeout:
            self._fail_launch(node, f"it did not register within LaunchTimeout={node_type.launch_timeout:.0f}")
        elif status.lease_end and now >= status.lease_end - LEASE_MARGIN:
            self._drain_and_terminate(node, "its time is nearly up")
        elif not node.job_uids and (status.power_request or status.down):
            self.terminate([node], status.reason or _BY_ADMINISTRATOR)

    def _is_outdated(self, node: Node, node_type: NodeType) -> bool:
        if node.defined != self._state.configured_nodes.get(node.name):
            return True
        return node.status.launch_template != node_type.launch_template

    def _drain_and_terminate(self, node: Node, why: str) -> None:
        if not node.job_uids:
            self.terminate([node], why)
        elif not node.draining_to_power_down:
            update_status(self._cluster, node, why, power_request=PowerRequest.ASAP)
            self._log_action("draining", [node], why)

    def _record_good_launch(self, node: Node) -> None:
        status = node.status
        self._unverified.remove(node.name)
        self._state.backoffs.pop(node.conf.type, None)
        lease = status.lease_end - status.power_time if status.lease_end else inf
        self._state.observed_leases[node.conf.type] = ObservedLease(lease, self._cluster.now)

    def _fail_launch(self, node: Node, cause: str) -> None:
        """The node's type backs off exponentially. Launches that fail together count once."""
        backoff = self._state.backoffs.setdefault(node.conf.type, LaunchBackoff())
        now = self._cluster.now
        if backoff.until <= now:
            backoff.until = now + min(_MAX_BACKOFF, _MIN_BACKOFF * 2 ** min(backoff.failures, 10))
            backoff.failures += 1
        backoff.cause = cause
        self.terminate([node], _LAUNCH_FAILED + cause)

    def _apply_backoffs(self) -> list[float]:
        """Take the nodes of a type out of service while it backs off. Returns when each type's backoff ends."""
        node_table = self._cluster.node_table
        ends = []
        for type_name, members in node_table.of_type.items():
            until = self._state.backoff_of(type_name).until
            ends.append(until)
            in_backoff = until > self._cluster.now
            if not members:
                continue
            first_node = node_table.by_index[next(set_bits(members))]  # it stands for them all
            if first_node.in_backoff != in_backoff:
                for node in node_table.nodes_of(members):
                    node.in_backoff = in_backoff
                    node_table.reindex(node)
        return ends

    def _request_listings(self) -> list[float]:
        """Request the listings that are due. Returns when each is next due."""
        intervals = self._listing_intervals()
        for key, interval in intervals.items():
            if self._listing_ended.get(key, -inf) + interval <= self._cluster.now:
                self._listing_ended[key] = _IN_FLIGHT
                self._send_request(ProviderAction.LIST, key.type_name, key.template)
        return [self._listing_ended[key] + interval for key, interval in intervals.items()]

    def _listing_intervals(self) -> dict[_ListingKey, float]:
        intervals = {
            _ListingKey(name, node_type.launch_template): _SLOW_LIST_INTERVAL
            for name, node_type in self._state.node_types.items()
        }
        for node in self._cluster.node_table.launched_nodes():
            if node.status.launch_template and node.power is not PowerState.STOPPING:
                key = _ListingKey(node.conf.type, node.status.launch_template)
                intervals[key] = min(intervals.get(key, _SLOW_LIST_INTERVAL), self._listing_interval_for(node))
        return intervals

    def _listing_interval_for(self, node: Node) -> float:
        if node.power is PowerState.STARTING:  # it may wait long in an outer cluster's queue, so the interval grows
            waited = max(0, self._cluster.now - node.status.power_time)
            return _FAST_LIST_INTERVAL * (1 + waited // _SLOW_LIST_INTERVAL)
        if node.power is PowerState.ON and node.responding:
            return _SLOW_LIST_INTERVAL
        return _FAST_LIST_INTERVAL

    # Requests to providers, and their responses.

    def _send_request(
        self, action: ProviderAction, type_name: str, template: LaunchTemplate, node: NodeConf | None = None
    ) -> None:
        if node:
            self._request_ended[node.name] = _IN_FLIGHT
        timeout = self._request_timeout(action, type_name)
        self._cluster.effects.append(ProviderRequest(action, type_name, template, timeout, node, self._cluster.now))

    def _request_timeout(self, action: ProviderAction, type_name: str) -> float:
        node_type = self._state.node_types.get(type_name)
        if action is ProviderAction.LAUNCH and node_type:
            return min(node_type.launch_timeout, _MAX_REQUEST_TIMEOUT)
        return _MAX_REQUEST_TIMEOUT

    def on_response(self, response: ProviderResponse) -> None:
        request = response.request
        if not request.node:
            self._on_listed(response)
            return
        self._request_ended[request.node.name] = self._cluster.now
        if request.action is ProviderAction.LAUNCH:
            self._on_launched(request.node.name, response)
        else:
            self._on_terminated(request.node.name, response)

    def _on_launched(self, name: str, response: ProviderResponse) -> None:
        node = self._cluster.node_table.nodes.get(name)
        if not node:
            return
        if response.failure and node.power is PowerState.STARTING:
            self._fail_launch(node, response.failure)
        elif response.output and not node.status.instance_id:
            update_status(self._cluster, node, instance_id=response.output[-1])

    def _on_terminated(self, name: str, response: ProviderResponse) -> None:
        cluster = self._cluster
        node = cluster.node_table.nodes.get(name)
        if response.failure:
            self._terminate_retry_times[name] = cluster.now + _MIN_BACKOFF
            self._log_once(f"cannot terminate {name}, and will try again: {response.failure}")
            node_type = self._state.node_types.get(response.request.type_name)
            if node and node_type and node.status.reason.startswith(_LAUNCH_FAILED):
                # The template itself may have been at fault, and may have been corrected since.
                update_status(cluster, node, launch_template=node_type.launch_template)
        elif node and node.power is PowerState.STOPPING:
            mark_terminated(cluster, node)

    def _on_listed(self, response: ProviderResponse) -> None:
        """A listing says nothing about a node whose last request had not ended before the listing began."""
        listing = response.request
        self._listing_ended[_ListingKey(listing.type_name, listing.launch_template)] = self._cluster.now
        if response.failure:
            self._log_once(f"cannot list the nodes of {listing.type_name}: {response.failure}")
            return
        listed = set(response.output)
        self._handle_lost_machines(listing, listed)
        self._terminate_orphan_machines(listing, listed)

    def _handle_lost_machines(self, listing: ProviderRequest, listed: set[str]) -> None:
        cluster = self._cluster
        for node in cluster.node_table.launched_nodes():
            is_covered = node.conf.type == listing.type_name and node.status.launch_template == listing.launch_template
            if not is_covered or node.name in listed or self._last_request_end(node) >= listing.time:
                continue
            if node.power is PowerState.STARTING:
                self._fail_launch(node, "it ended before it had registered")
            elif node.power is PowerState.ON and not node.responding and not node.status.down:
                transition(cluster, node, NodeTransition.INSTANCE_LOST, "its provider no longer has it")
                node_failures.end_jobs_on_node(cluster, node)

    def _last_request_end(self, node: Node) -> float:
        if node.name in self._request_ended:
            return self._request_ended[node.name]
        if node.power is PowerState.STARTING:  # a launch from before the controller's restart may still be under way
            return node.status.power_time + self._request_timeout(ProviderAction.LAUNCH, node.conf.type)
        return 0

    def _terminate_orphan_machines(self, listing: ProviderRequest, listed: set[str]) -> None:
        """Terminate the machines that have the name of one of the type's nodes, but were not launched."""
        own_name = re.compile(rf"{re.escape(node_name_prefix(listing.type_name))}[0-9]+")
        for name in sorted(listed):
            if not own_name.fullmatch(name) or self._request_ended.get(name, 0) >= listing.time:
                continue
            node = self._cluster.node_table.nodes.get(name)
            if not node:
                conf = NodeConf(name, name, name, type=listing.type_name)
                self._send_request(ProviderAction.TERMINATE, listing.type_name, listing.launch_template, conf)
            elif node.power is PowerState.OFF and node.conf.type == listing.type_name:
                self.terminate([node], "its provider has it, though it was not launched")

    # The log of `batchyard scale`.

    def _log_action(self, action: str, nodes: list[Node], why: str) -> None:
        if nodes:
            self._log(f"{action} {hostlist.compress(node.name for node in nodes)}: {why}")

    def _log_once(self, text: str) -> None:
        """For the failure of something that is tried again and again."""
        if all(text != logged for _, logged in self._state.log):
            self._log(text)

    def _log(self, text: str) -> None:
        self._state.log.append((self._cluster.now, text))
        self._cluster.effects.append(LogEvent(text))


def mark_terminated(cluster: ClusterState, node: Node) -> None:
    """The node's machine is gone, by the word of its provider or of an administrator."""
    node.responding = False
    node.orphan_steps = set()
    transition(cluster, node, NodeTransition.TERMINATED, definition=None, launch_template=None)
    if node.defined != cluster.autoscaler.configured_nodes.get(node.name):
        cluster.node_table_stale = True


def _defect_of_new_node(node: Node) -> str:
    """What makes a node that has just registered useless. It is empty if nothing does."""
    status = node.status
    if is_drained_as_invalid(status):
        return status.reason
    if status.lease_end and status.lease_end <= status.power_time + LEASE_MARGIN:
        return "it came with next to no time left"
    for device in status.devices:
        if device.fault:
            return f"{device.name} {device.index}: {device.fault}"
    return ""
