"""The real core on a random site, with nodes that run each step for a random time."""

import heapq
import itertools
from collections import Counter
from copy import copy
from math import inf

from msgspec import Struct
from msgspec.structs import fields, replace
from simulation.cloud_rig import CloudRig
from simulation.reference.history import History

from batchyard.sched.model import elastic, events
from batchyard.sched.model.job import SUCCESS, Exit
from batchyard.sched.model.node import CONTROLLER, NodeStatus, PowerRequest, PowerState
from batchyard.sched.model.node_commands import LaunchStep, SetStepState
from batchyard.sched.model.step import HOOKS

MOMENT = 0.05  # seconds within which the core must have done all that an event calls for
_DULL = {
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
_MAX_TICKS = 2000  # in one such moment


class Cluster(CloudRig):
    """`watcher` hears of each event, and of each moment at which the core has nothing more to do."""

    watch_nodes = False

    def __init__(self, config, random, watcher, trace=False):
        self.trace = trace
        self.config, self.random, self.watcher = config, random, watcher
        self.history = History()
        self.sliced = random.random() < 0.25
        self.pending_requests, self.sent, self.programs = [], [], []
        self.machines, self.broken, self.stuck, self.listings = set(), set(), set(), Counter()
        self.daemons = {node.name: 1 for node in config.nodes if not node.type}
        self.agenda, self._serials = [], itertools.count()  # what the nodes will do, and when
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

    def twin(self):
        """What a controller would make of the store now. Nothing that it does has any effect on this cluster."""
        twin = copy(self)
        twin.watcher, twin.history, twin.sliced = None, History(), False
        twin.trace = self.trace and "twin"
        twin.random = type(self.random)(0)
        for name, value in vars(self).items():
            if isinstance(value, dict | list | set):
                setattr(twin, name, copy(value))
        twin.restart()
        while twin.core.wake_time <= self.now + MOMENT:
            twin.now = max(twin.now, twin.core.wake_time)
            twin.handle(events.Tick())
        return twin

    def is_usable(self, name):
        status = self._nodes.get(name, NodeStatus())
        is_on = status.power is PowerState.ON if name in self.machines else not status.power
        withheld = status.down or status.drain or status.power_request in (PowerRequest.ASAP, PowerRequest.FORCE)
        return name in self.daemons and is_on and not withheld

    def may_launch(self, name):
        status = self._nodes.get(name, NodeStatus())
        return not (status.down or status.drain)

    def reservations(self):
        return {name: booking.record for name, booking in self.cluster.reservations.by_name.items()}

    def handle(self, event):
        self.effects = self._carry_out(event)
        if self.trace:
            self._print(event)
        for effect in self.effects:
            if type(effect) is events.SaveJob:
                self.history.note(effect.job)
            elif type(effect) is events.SendToNode:
                self._obey(effect.node, effect.command)
        if self.watcher:
            if not isinstance(event, elastic.ProviderResponse):
                self.history.review(self.now, settled=False)
            self.watcher.after_event(event)

    @property
    def clock(self):
        return f"{self.now - 1_000_000:.3f} s"

    def _print(self, event):
        start = f"{self.clock:>12} " + ("(reloaded) " if self.trace == "twin" else "")
        if isinstance(event, events.RpcReceived):
            print(start + f"{event.caller.name}: {_brief(event.rpc)}")
        elif not isinstance(event, events.Tick | events.StepEnded) and self.trace != "twin":
            print(start + f"{type(event).__name__} {getattr(event, 'node', '')}")
        for effect in self.effects:
            if isinstance(effect, events.LogEvent):
                print(start + f"    {effect.job or ''} {effect.text}")

    def print_state(self):
        print(_brief(self.config.settings), *map(_brief, self.cluster.node_table.partitions.values()), sep="\n")
        for node in self.config.nodes:
            print(
                node.name, _brief(replace(node.hardware, devices=len(node.hardware.devices))), self.is_usable(node.name)
            )
        unfinished = [job for job in self.cluster.jobs.values() if not job.finished]
        print(
            *map(_brief, (*self.reservations().values(), *self.cluster.assoc_mgr.qos.values(), *unfinished)), sep="\n"
        )
        for plan in self.cluster.timeline.reservations.values():
            print(
                "plan of", plan.job, plan.start, plan.end, {name: _brief(each) for name, each in plan.by_node.items()}
            )

    def _obey(self, node, order):
        if type(order) is LaunchStep:
            hook = order.step.id in HOOKS
            seconds = self.random.choice((1, 3) if hook else (5, 40, 40, 200, 200, 900, 1500))
            exit = SUCCESS if hook or self.random.random() < 0.75 else Exit(1)
            self._later(seconds, self._end_step, node, order.step.key, exit)
        elif type(order) is SetStepState and order.stop:
            self._later(self.random.choice((0.5, 2, 9)), self._end_step, node, order.key, Exit(0, 15))

    def _later(self, seconds, *action):
        heapq.heappush(self.agenda, (self.now + seconds + self.random.random(), next(self._serials), *action))

    def _end_step(self, node, key, exit):
        if (node, key) not in self.running:
            return
        if self.cluster.jobs[key.job].state == "SUSPENDED":
            self._later(300, self._end_step, node, key, exit)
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
                    self._later(self.random.choice((3, 30)), self._boot, name)
            elif self.core.wake_time <= self.now + MOMENT:
                self.now = max(self.now, self.core.wake_time)
                self.handle(events.Tick())
            else:
                self.history.review(self.now, settled=True)
                self.watcher.when_settled()
                return
        raise AssertionError("the core does not come to rest")

    @property
    def next_time(self):
        while self.agenda and self.agenda[0][2] == self._end_step and tuple(self.agenda[0][3:5]) not in self.running:
            heapq.heappop(self.agenda)
        return min(self.core.wake_time, self.agenda[0][0] if self.agenda else inf)

    def wait(self, seconds):
        until = self.now + seconds
        while (time := self.next_time) <= until:
            self.now = max(self.now, time)
            if self.agenda and self.agenda[0][0] <= self.now:
                _, _, action, *arguments = heapq.heappop(self.agenda)
                action(*arguments)
            self.settle()
        self.now = max(self.now, until)


def _brief(value):
    """Without the fields that have their defaults."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    if not isinstance(value, Struct):
        return str(value)
    given = (each.name for each in fields(value) if getattr(value, each.name) != each.default)
    given = (name for name in given if name not in _DULL)
    return f"{type(value).__name__}({', '.join(f'{name}={_brief(getattr(value, name))}' for name in given)})"
