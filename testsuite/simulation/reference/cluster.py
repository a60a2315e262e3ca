"""The real core with a random conf, with nodes that run each step for a random time."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from copy import copy
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import fields, replace
from simulation.cloud_rig import CloudRig
from simulation.reference.history import History

from batchyard.sched.model import elastic, events, node_reports
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.node import CONTROLLER, NodeStatus, PowerRequest, PowerState
from batchyard.sched.model.node_commands import LaunchStep, SetStepState
from batchyard.sched.model.step import HOOKS

SETTLE_SECONDS = 0.05  # within which the core must have done all that an event calls for
_UNPRINTED_FIELDS = {
    "shown",
    "stdin",
    "stdout",
    "append",
    "token",
    "gid",
    "uid",
    "association",
    "dynamic_features",
    "ntasks_per_node",
}
_MAX_TICKS = 2000  # within SETTLE_SECONDS


class NodeEvent(NamedTuple):
    """Something that a node will do, such as to end a step or to register."""

    time: float
    serial: int  # breaks ties
    action: Callable
    arguments: tuple


class SimulatedCluster(CloudRig):
    """`checks` is told of each event, and of each moment at which the core has nothing more to do."""

    watch_nodes = False

    def __init__(self, config, random, checks, trace=False):
        self.config = config
        self.random = random
        self.checks = checks
        self.trace = trace
        self.is_reloaded_copy = False
        self.history = History()
        self.sliced = random.random() < 0.25
        self.pending_requests = []
        self.sent = []
        self.programs = []
        self.machines = set()
        self.broken = set()
        self.stuck = set()
        self.listings = Counter()
        self.daemons = {node.name: 1 for node in config.nodes if not node.type}
        self.node_events = []  # a heap
        self._serials = itertools.count()
        self.effects = []  # of the last event
        self.start()

    def load(self):
        super().load()
        if self.sliced:
            self.cluster.time_slice.clock = itertools.count(0, 0.004).__next__

    def register(self, node, **facts):
        if node == CONTROLLER or node in self.cluster.node_table.nodes:
            super().register(node, **facts)

    def restart(self):
        """The nodes come back in any order."""
        names = self.random.sample(list(self.daemons), len(self.daemons))
        self.daemons = {name: self.daemons[name] for name in names}
        super().restart()

    def change(self, config):
        self.config = config
        self.reconfigure()
        for name in [name for name in self.daemons if name not in self.cluster.node_table.nodes]:
            self.lose(name)
        for node in config.nodes:
            if not node.type and node.name not in self.daemons:
                self.daemons[node.name] = self.now
                self.register(node.name)

    def reloaded_copy(self):
        """What a controller would make of the store now. Nothing that it does has any effect on this cluster."""
        reloaded = copy(self)
        reloaded.checks = None
        reloaded.history = History()
        reloaded.sliced = False
        reloaded.is_reloaded_copy = True
        reloaded.random = type(self.random)(0)
        for name, value in vars(self).items():
            if isinstance(value, dict | list | set):
                setattr(reloaded, name, copy(value))
        reloaded.restart()
        while reloaded.core.wake_time <= self.now + SETTLE_SECONDS:
            reloaded.now = max(reloaded.now, reloaded.core.wake_time)
            reloaded.handle(events.Tick())
        return reloaded

    def is_usable(self, name):
        status = self._nodes.get(name, NodeStatus())
        is_on = status.power is PowerState.ON if name in self.machines else not status.power
        withheld = status.down or status.drain or status.power_request in (PowerRequest.ASAP, PowerRequest.FORCE)
        return name in self.daemons and is_on and not withheld

    def may_launch(self, name):
        status = self._nodes.get(name, NodeStatus())
        return not (status.down or status.drain)

    def reservations(self):
        return {name: resolved.record for name, resolved in self.cluster.reservations.by_name.items()}

    def handle(self, event):
        self.effects = self._carry_out(event)
        if self.trace:
            self._print(event)
        for effect in self.effects:
            if type(effect) is events.SaveJob:
                self.history.on_job_saved(effect.job)
            elif type(effect) is events.SendToNode:
                self._run_command(effect.node, effect.command)
        if self.checks:
            if not isinstance(event, elastic.ProviderResponse):
                self.history.review(self.now, settled=False)
            self.checks.after_event(event)

    @property
    def clock(self):
        return f"{self.now - 1_000_000:.3f} s"

    def _print(self, event):
        start = f"{self.clock:>12} " + ("(reloaded) " if self.is_reloaded_copy else "")
        if isinstance(event, events.RpcReceived):
            print(start + f"{event.caller.name}: {_describe(event.rpc)}")
        elif not isinstance(event, events.Tick | node_reports.StepEnded) and not self.is_reloaded_copy:
            print(start + f"{type(event).__name__} {getattr(event, 'node', '')}")
        for effect in self.effects:
            if isinstance(effect, events.LogEvent):
                print(start + f"    {effect.job or ''} {effect.text}")

    def print_state(self):
        print(_describe(self.config.settings), *map(_describe, self.cluster.node_table.partitions.values()), sep="\n")
        for node in self.config.nodes:
            print(
                node.name,
                _describe(replace(node.hardware, devices=len(node.hardware.devices))),
                self.is_usable(node.name),
            )
        unfinished = [job for job in self.cluster.jobs.values() if not job.finished]
        print(
            *map(_describe, (*self.reservations().values(), *self.cluster.assoc_mgr.qos.values(), *unfinished)),
            sep="\n",
        )
        for reservation in self.cluster.timeline.reservations.values():
            resources = {name: _describe(each) for name, each in reservation.by_node.items()}
            print("backfill reservation of", reservation.job, reservation.start, reservation.end, resources)

    def _run_command(self, node, command):
        if type(command) is LaunchStep:
            hook = command.step.id in HOOKS
            seconds = self.random.choice((1, 3) if hook else (5, 40, 40, 200, 200, 900, 1500))
            exit = SUCCESS if hook or self.random.random() < 0.75 else Exit(1)
            self._schedule(seconds, self._end_step, node, command.step.key, exit)
        elif type(command) is SetStepState and command.stop:
            self._schedule(self.random.choice((0.5, 2, 9)), self._end_step, node, command.key, Exit(0, 15))

    def _schedule(self, seconds, action, *arguments):
        time = self.now + seconds + self.random.random()
        heapq.heappush(self.node_events, NodeEvent(time, next(self._serials), action, arguments))

    def _end_step(self, node, key, exit):
        if (node, key) not in self.running:
            return
        if self.cluster.jobs[key.job].state == "SUSPENDED":
            self._schedule(300, self._end_step, node, key, exit)
        else:
            self.end(node, key, exit)

    def _boot(self, name):
        if name in self.machines and name not in self.daemons:
            self.daemons[name] = self.now
            self.register(name)

    def settle(self):
        for _ in range(_MAX_TICKS):
            if self.pending_requests:
                before = set(self.machines)
                self.provide()
                for name in self.machines - before:
                    self._schedule(self.random.choice((3, 30)), self._boot, name)
            elif self.core.wake_time <= self.now + SETTLE_SECONDS:
                self.now = max(self.now, self.core.wake_time)
                self.handle(events.Tick())
            else:
                self.history.review(self.now, settled=True)
                self.checks.when_settled()
                return
        raise AssertionError("the core does not come to rest")

    @property
    def next_time(self):
        while self.node_events and self._is_obsolete(self.node_events[0]):
            heapq.heappop(self.node_events)
        return min(self.core.wake_time, self.node_events[0].time if self.node_events else inf)

    def _is_obsolete(self, node_event):
        if node_event.action != self._end_step:
            return False
        node, key, _ = node_event.arguments
        return (node, key) not in self.running

    def wait(self, seconds):
        until = self.now + seconds
        while (time := self.next_time) <= until:
            self.now = max(self.now, time)
            if self.node_events and self.node_events[0].time <= self.now:
                node_event = heapq.heappop(self.node_events)
                node_event.action(*node_event.arguments)
            self.settle()
        self.now = max(self.now, until)


def _describe(value):
    """Without the fields that have their defaults."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if not isinstance(value, Struct):
        return str(value)
    given = (each.name for each in fields(value) if getattr(value, each.name) != each.default)
    given = (name for name in given if name not in _UNPRINTED_FIELDS)
    return f"{type(value).__name__}({', '.join(f'{name}={_describe(getattr(value, name))}' for name in given)})"
