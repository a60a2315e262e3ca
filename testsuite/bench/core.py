"""The pure core alone, under a simulated clock."""

import gc
import heapq
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from batchyard.conf.files.load import load
from batchyard.daemon.slurmctld.main import GC_THRESHOLDS
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events, node_reports
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_commands import LaunchStep
from batchyard.sched.model.step import StepKey, StepResult
from bench import workload


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


class StepEnd(NamedTuple):
    time: float
    serial: int  # breaks ties
    node: str
    key: StepKey


class Simulation:
    def __init__(self, nodes, policy):
        with tempfile.TemporaryDirectory() as directory:
            self.config = load(str(workload.write_conf(Path(directory), nodes, "SlurmdTimeout=0", *policy))).config
        self.now = 1e9
        self.starts = 0
        self.ends = []  # a heap, with a StepEnd for each running step
        self.rng = random.Random(2)
        self.core = Core(self.config, frozenset({0}), events.StoredState(), self.now)

    def handle(self, event):
        for effect in self.core.handle(event, self.now):
            if type(effect) is events.SendToNode and type(effect.command) is LaunchStep:
                self.starts += 1
                end_time = self.now + self.rng.uniform(5, 60)
                heapq.heappush(self.ends, StepEnd(end_time, self.starts, effect.node, effect.command.step.key))

    def submit(self, jobs, seed=1):
        for number, (owner, spec) in enumerate(workload.queue(jobs, seed)):
            self.handle(events.RpcReceived(number, owner, calls.SubmitJob(b"%d.%d" % (seed, number), spec)))

    def register(self):
        for node in self.config.nodes:
            self.handle(node_reports.NodeRegistered(node.name, NodeFacts("boot", start_time=1)))

    def run(self, starts):
        """Runs until this many jobs have started in all, or nothing is left to run."""
        last_heartbeat = self.now
        while self.starts < starts and (self.ends or self.core.wake_time <= self.now):
            if not self.ends or self.core.wake_time <= self.ends[0].time:
                self.now = max(self.now, self.core.wake_time)
                self.handle(events.Tick())
            else:
                end = heapq.heappop(self.ends)
                self.now = end.time
                self.handle(node_reports.StepEnded(end.node, StepResult(end.key)))
            if self.now > last_heartbeat + 30:
                last_heartbeat = self.now
                for node in self.config.nodes:
                    self.handle(node_reports.Heartbeat(node.name))


def measure(nodes, jobs, policy):
    gc.set_threshold(*GC_THRESHOLDS)
    memory_before = resident_mib()
    began = time.process_time()
    simulation = Simulation(nodes, policy)
    simulation.submit(jobs)
    queued_at = time.process_time()
    yield "time to queue them, s", queued_at - began
    yield "memory with all pending, MiB", resident_mib() - memory_before
    simulation.register()
    simulation.run(min(jobs, 2 * nodes))
    while simulation.core.wake_time <= simulation.now:
        simulation.handle(events.Tick())
    filled_at = time.process_time()
    starts_when_full = simulation.starts
    yield "starts while the cluster fills, per s", starts_when_full / (filled_at - queued_at)
    simulation.run(starts_when_full + jobs // 10)
    yield (
        "starts, each with an end, when it is full, per s",
        (simulation.starts - starts_when_full) / (time.process_time() - filled_at),
    )
    yield "memory at the end, MiB", resident_mib() - memory_before


def growth(nodes, jobs, policy, rounds=10):
    """Runs all these jobs to their end, a part at a time."""
    gc.set_threshold(*GC_THRESHOLDS)
    simulation = Simulation(nodes, policy)
    sizes = []
    simulation.register()
    for seed in range(rounds):
        simulation.submit(jobs // rounds, seed)
        simulation.run(float("inf"))
        sizes.append(resident_mib())
    yield "jobs run", simulation.starts
    yield "memory after a fifth of them, MiB", sizes[1]
    yield "memory after all, MiB", sizes[-1]
