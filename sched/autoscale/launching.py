"""Takes the types' nodes through their lives, by sending providers on errands.

A launch is stored before it is made, and is never made again: after a crash the node registers, or it is terminated.
Terminating is repeated until it succeeds. Listings find the machines that are lost, and those that nobody asked for.
"""

import re
from collections import deque
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from batchyard.conf.records import LaunchTemplate, NodeConf, NodeType, node_name_prefix
from batchyard.conf.values import hostlist
from batchyard.sched import nodes
from batchyard.sched.autoscale.power import switch
from batchyard.sched.availability import is_drained_as_unfit, set_status
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.elastic import ProviderAction, ProviderRequest, ProviderResponse
from batchyard.sched.model.events import LogEvent
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

LAST_MINUTE = 60  # of a node's life, in which no job could run
_LONGEST_ERRAND = 600  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 600
_WATCHFUL, _CALM = 5.0, 60.0  # seconds between listings, with and without nodes in doubt
_REMEMBERED = 20
_DISTRUST = 3600  # seconds for which a type is taken to give no more time than its last node had
_FAILED = "its launch failed: "


@dataclass(slots=True)
class Setback:
    """A type's launches have failed."""

    count: int = 0
    until: float = 0
    cause: str = ""


def _flaw(node: Node) -> str:
    """What makes a node that has just registered of no use."""
    status = node.status
    if is_drained_as_unfit(status):
        return status.reason
    if status.lease and status.lease <= status.power_time + LAST_MINUTE:
        return "it came with next to no time left"
    return next((f"{each.name} {each.index}: {each.fault}" for each in status.devices if each.fault), "")


class Launcher:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self.types: dict[str, NodeType] = {}
        self.setbacks: dict[str, Setback] = {}
        self._grants: dict[str, tuple[float, float]] = {}  # by type, what its last node really had left, and when
        self.log: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED)
        self._configured: dict[str, NodeConf] = {}
        self._settled: dict[str, float] = {}  # by node, when its last errand ended; inf while one is under way
        self._retries: dict[str, float] = {}
        self._listed: dict[tuple[str, LaunchTemplate], float] = {}  # likewise
        # Launched, and not yet seen to be fit.
        self._unproven = {
            node.name for node in cluster.node_table.launched_nodes() if node.power is PowerState.STARTING
        }

    def configure(self) -> None:
        cluster, before = self._cluster, self.types
        self.types = {kind.name: kind for kind in cluster.config.node_types}
        self._configured = {conf.name: conf for conf in cluster.config.nodes if conf.type}
        for name in [name for name, kind in before.items() if self.types.get(name) != kind]:
            self.setbacks.pop(name, None)
            self._grants.pop(name, None)

    def lifetime(self, kind: NodeType) -> float:
        """The longest job that a new node could take."""
        granted, time = self._grants.get(kind.name, (inf, 0))
        return min(
            (kind.launch_template.lifetime or inf) - LAST_MINUTE,
            granted if self._cluster.now < time + _DISTRUST else inf,
        )

    def launch(self, chosen: list[Node], why: str) -> None:
        for node in chosen:
            kind = self.types[node.conf.type]
            switch(
                self._cluster,
                node,
                PowerState.STARTING,
                definition=node.defined,
                recipe=kind.launch_template,
                wish=PowerRequest.NONE,
            )
            self._unproven.add(node.name)
            self._send(ProviderAction.LAUNCH, kind.name, kind.launch_template, node.defined)
        self._say("launching", chosen, why)

    def terminate(self, chosen: list[Node], why: str) -> None:
        for node in chosen:
            recipe = node.status.recipe or self.types[node.conf.type].launch_template
            reason = why if why.startswith(_FAILED) else None
            switch(
                self._cluster,
                node,
                PowerState.STOPPING,
                reason,
                definition=node.defined,
                recipe=recipe,
                wish=PowerRequest.NONE,
            )
            self._unproven.discard(node.name)
        self._say("terminating", chosen, why)

    def tend(self) -> float:
        """Does what is due for each node and type, and says when more will be."""
        cluster = self._cluster
        times = [self._tend(node) for node in cluster.node_table.launched_nodes()]
        for name, members in cluster.node_table.of_type.items():
            until = self.setbacks.get(name, Setback()).until
            times.append(until)
            if members and cluster.node_table.by_index[next(set_bits(members))].in_backoff != (until > cluster.now):
                for node in (cluster.node_table.by_index[index] for index in set_bits(members)):
                    node.in_backoff = until > cluster.now
                    cluster.node_table.reindex(node)
        return min((time for time in (*times, *self._list()) if time > cluster.now), default=inf)

    def _tend(self, node: Node) -> float:
        cluster, status, kind = self._cluster, node.status, self.types.get(node.conf.type)
        if node.power is PowerState.OFF:
            if status.wish is PowerRequest.UP and kind:
                self.launch([node], "on an administrator's word")
            else:
                set_status(cluster, node, replace(status, wish=PowerRequest.NONE))
        elif node.power is not PowerState.STOPPING:
            if kind and not status.recipe:  # somebody started its daemon, or the store was cleared
                set_status(cluster, node, replace(status, definition=node.defined, recipe=kind.launch_template))
            self._check(node, kind)
        if node.power is PowerState.STOPPING:
            if self._settled.get(node.name) != inf and self._retries.get(node.name, 0) <= cluster.now:
                assert node.status.recipe
                self._send(ProviderAction.TERMINATE, node.conf.type, node.status.recipe, node.defined)
            return self._retries.get(node.name, 0)
        if node.power is PowerState.STARTING and kind:
            return node.status.power_time + kind.launch_timeout
        return node.status.lease - LAST_MINUTE

    def _check(self, node: Node, kind: NodeType | None) -> None:
        status, now = node.status, self._cluster.now
        if node.power is PowerState.ON and node.name in self._unproven:
            if not node.job_uids and (flaw := _flaw(node)):
                return self._fail(node, flaw)
            self._unproven.remove(node.name)
            self.setbacks.pop(node.conf.type, None)
            self._grants[node.conf.type] = status.lease - status.power_time if status.lease else inf, now
        if not kind or (node.defined, status.recipe) != (self._configured.get(node.name), kind.launch_template):
            self._retire(node, "its type has changed")
        elif node.power is PowerState.STARTING and now >= status.power_time + kind.launch_timeout:
            self._fail(node, f"it did not register within LaunchTimeout={kind.launch_timeout:.0f}")
        elif status.lease and now >= status.lease - LAST_MINUTE:
            self._retire(node, "its time is nearly up")
        elif not node.job_uids and (status.wish or status.down):
            self.terminate([node], status.reason or "on an administrator's word")

    def _retire(self, node: Node, why: str) -> None:
        if not node.job_uids:
            self.terminate([node], why)
        elif not node.leaving:
            set_status(self._cluster, node, replace(node.status, wish=PowerRequest.ASAP), why)
            self._say("draining", [node], why)

    def _fail(self, node: Node, cause: str) -> None:
        """Launches that fail together count once."""
        setback, now = self.setbacks.setdefault(node.conf.type, Setback()), self._cluster.now
        if setback.until <= now:
            setback.until = now + min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(setback.count, 10))
            setback.count += 1
        setback.cause = cause
        self.terminate([node], _FAILED + cause)

    def _list(self) -> list[float]:
        now, pauses = self._cluster.now, {(kind.name, kind.launch_template): _CALM for kind in self.types.values()}
        for node in self._cluster.node_table.launched_nodes():
            if node.status.recipe and node.power is not PowerState.STOPPING:
                key, sure = (node.conf.type, node.status.recipe), node.power is PowerState.ON and node.responding
                waited = (
                    now - node.status.power_time if node.power is PowerState.STARTING else 0
                )  # an outer queue is slow
                pauses[key] = min(pauses.get(key, _CALM), inf if sure else _WATCHFUL * (1 + max(0, waited) // _CALM))
        for key, pause in pauses.items():
            if self._listed.get(key, -inf) + pause <= now:
                self._listed[key] = inf
                self._send(ProviderAction.LIST, *key)
        return [self._listed[key] + pause for key, pause in pauses.items()]

    def _send(self, verb: ProviderAction, kind: str, recipe: LaunchTemplate, node: NodeConf | None = None) -> None:
        if node:
            self._settled[node.name] = inf
        self._cluster.effects.append(
            ProviderRequest(verb, kind, recipe, self._timeout(verb, kind), node, self._cluster.now)
        )

    def _timeout(self, verb: ProviderAction, kind: str) -> float:
        stated = self.types[kind].launch_timeout if verb is ProviderAction.LAUNCH and kind in self.types else inf
        return min(stated, _LONGEST_ERRAND)

    def provided(self, event: ProviderResponse) -> None:
        cluster, errand = self._cluster, event.errand
        if not errand.node:
            self._listed[errand.type, errand.recipe] = cluster.now
            if not event.failure:
                self._compare(errand, set(event.words))
            else:
                self._complain(f"cannot list the nodes of {errand.type}: {event.failure}")
            return
        name, node = errand.node.name, cluster.node_table.nodes.get(errand.node.name)
        self._settled[name] = cluster.now
        if errand.verb is ProviderAction.TERMINATE and event.failure:
            self._retries[name] = cluster.now + _FIRST_PAUSE
            self._complain(f"cannot terminate {name}, and will try again: {event.failure}")
            if node and node.status.reason.startswith(_FAILED) and (kind := self.types.get(errand.type)):
                set_status(
                    cluster, node, replace(node.status, recipe=kind.launch_template)
                )  # which may have been mended
        elif node and errand.verb is ProviderAction.TERMINATE and node.power is PowerState.STOPPING:
            self.forget(node)
        elif node and errand.verb is ProviderAction.LAUNCH and event.failure and node.power is PowerState.STARTING:
            self._fail(node, event.failure)
        elif node and errand.verb is ProviderAction.LAUNCH and event.words and not node.status.instance_id:
            set_status(cluster, node, replace(node.status, instance_id=event.words[-1]))

    def forget(self, node: Node) -> None:
        """Its machine is gone."""
        node.responding, node.orphan_steps = False, set()
        switch(self._cluster, node, PowerState.OFF, definition=None, recipe=None, down=False, drain=False, fail=False)
        self._cluster.node_table_stale |= node.defined != self._configured.get(node.name)

    def _compare(self, listing: ProviderRequest, listed: set[str]) -> None:
        """Only for the nodes whose last errand had ended before the listing began."""
        cluster = self._cluster
        for node in cluster.node_table.launched_nodes():
            # After a restart, the launch from before it may still be under way.
            blind = (
                node.status.power_time + self._timeout(ProviderAction.LAUNCH, listing.type)
                if node.power is PowerState.STARTING
                else 0
            )
            own = (node.conf.type, node.status.recipe) == (listing.type, listing.recipe)
            if own and node.name not in listed and self._settled.get(node.name, blind) < listing.time:
                self._lose(node)
        for name in sorted(listed):
            ours = re.fullmatch(rf"{re.escape(node_name_prefix(listing.type))}[0-9]+", name)
            if not ours or self._settled.get(name, 0) >= listing.time:
                continue
            if not (stray := cluster.node_table.nodes.get(name)):
                self._send(
                    ProviderAction.TERMINATE,
                    listing.type,
                    listing.recipe,
                    NodeConf(name, name, name, type=listing.type),
                )
            elif stray.power is PowerState.OFF and stray.conf.type == listing.type:
                self.terminate([stray], "its provider has it, though it was not launched")

    def _lose(self, node: Node) -> None:
        if node.power is PowerState.STARTING:
            self._fail(node, "it ended before it had registered")
        elif node.power is PowerState.ON and not node.responding and not node.status.down:
            set_status(self._cluster, node, replace(node.status, down=True), "its provider no longer has it")
            nodes.evacuate(self._cluster, node)

    def _say(self, verb: str, chosen: list[Node], why: str) -> None:
        if chosen:
            self._record(f"{verb} {hostlist.compress(node.name for node in chosen)}: {why}")

    def _complain(self, text: str) -> None:
        """Once, though it is tried again and again."""
        if all(text != said for _, said in self.log):
            self._record(text)

    def _record(self, text: str) -> None:
        self.log.append((self._cluster.now, text))
        self._cluster.effects.append(LogEvent(text))

    def shift(self, seconds: float) -> None:
        self._settled = {name: time + seconds for name, time in self._settled.items()}
        self._listed = {key: time + seconds for key, time in self._listed.items()}
        self._grants = {name: (granted, time + seconds) for name, (granted, time) in self._grants.items()}
        self._retries.clear()
        for setback in self.setbacks.values():
            setback.until += seconds
