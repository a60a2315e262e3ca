"""Runs the real daemons under random faults, in simulated time. A seed decides everything, so a failure repeats.

A run has a period of faults, and then a calm one in which every job must end. checker.py says what else must hold.
`python -m simulation.faults.seeds FIRST COUNT`, in testsuite/, runs many seeds.
"""

import contextlib
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from simulation.faults.checker import Checker
from simulation.faults.hosts import ControllerHost, NodeHost, install_fakes
from simulation.faults.simulator import Simulator
from simulation.faults.workload import Workload

from batchyard.conf.records import Config, Device, Hardware, NodeConf, PartitionConf, Settings
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import agent

NODES = ("a", "b", "c")
HARDWARE = Hardware(2, 1, 1, 2, devices=(Device("gpu", "", 0), Device("gpu", "", 1)))
FAULTY_SECONDS = 200
MAX_CALM_SECONDS = 10_000
COMMANDS_PER_RUN = 10


class SimulatedCluster(contextlib.ExitStack):
    def __init__(self, seed):
        super().__init__()
        self.simulator = Simulator(seed)
        pick = self.simulator.random.choice
        # In a lossless cluster only daemons and messages fail. No work is given up, so each job must run exactly once.
        self.is_lossless = pick((True, False, False))
        self.crash_probability = pick((0, 0.02, 0.1))
        self.message_fault_probability = pick((0, 0.02, 0.1))
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where a sync costs nothing
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=in_memory)))
        self.config = self._make_config(hooks=pick(((), (), ("/hook",))))
        self.max_job_seconds = pick((60, 600))
        self.clock_error = 0  # of the controller's wall clock
        self.exceptions = []  # that the daemons have caught and logged
        self.starting_node = None  # the one whose daemon was started last
        self._fault_kinds = []  # those that this seed injects
        self.checker = Checker(self)
        self.workload = Workload(self)
        self.controller = ControllerHost(self)
        self.nodes = {name: NodeHost(self, name) for name in NODES}
        self.enter_context(install_fakes(self))
        self.enter_context(mock.patch.object(agent, "end_orphan_tasks"))  # it would search the real processes
        self.enter_context(mock.patch.multiple(log, exception=self._record_exception, isEnabledFor=lambda _: False))
        for host in (self.controller, *self.nodes.values()):
            self.callback(host.close)
            self.simulator.within(5, host.start)

    def _make_config(self, hooks):
        settings = Settings(
            state_save_location=str(self.directory),
            select_parameters=("cr_cpu",),
            node_timeout=0 if self.is_lossless else 40,
            return_to_service=2,  # also after a reboot
            max_batch_requeue=1000,
            prolog=hooks,
            epilog=hooks,
            controller_epilog=hooks,
        )
        nodes = tuple(NodeConf(name, name, name, hardware=HARDWARE) for name in NODES)
        return Config("", settings, nodes, (PartitionConf("main", NODES, default=True),))

    def _record_exception(self, *_):
        self.exceptions.append(sys.exception())

    def transmit(self, node, deliver):
        """Carry a message between the controller and this node. It may be late, lost or repeated."""
        simulator = self.simulator
        probability = self.message_fault_probability
        if simulator.now < node.partitioned_until:
            if node.partition_delays_messages:
                keep_order = simulator.now * 1e-9
                simulator.after(node.partitioned_until - simulator.now + keep_order, deliver)
        elif simulator.fault_occurs("late message", probability):
            simulator.within(100, deliver)
        elif not simulator.fault_occurs("lost message", probability):
            simulator.after(0.001, deliver)
        if simulator.fault_occurs("repeated message", probability):
            simulator.within(100, deliver)

    def inject_random_fault(self):
        random = self.simulator.random
        node = random.choice(list(self.nodes.values()))
        until = self.simulator.now + random.uniform(0, random.choice((10, 100)))
        faults = self._faults(node, until)
        if not self._fault_kinds:  # a few kinds, injected often, meet each other more than all kinds would
            self._fault_kinds = ["partition", *random.sample(list(faults), random.randint(1, 6))]
        kind = random.choice(self._fault_kinds)
        self.simulator.counts[kind] += 1
        faults[kind]()

    def _faults(self, node, until):
        """The function that injects each kind of fault: on this node, and until this time, where those apply."""
        simulator = self.simulator
        controller = self.controller

        def pause_controller():
            if controller.loop:
                controller.loop.paused_until = until

        def fill_disk():
            controller.disk_full_until = min(until, simulator.now + 20)

        def partition():
            if simulator.now > node.partitioned_until:
                node.partitioned_until = until
                node.partition_delays_messages = simulator.random.random() < 0.5

        def reconfigure():
            if controller.daemon:
                controller.loop.post(lambda: controller.daemon.configure(self.config))

        def step_clock():
            self.clock_error += simulator.random.choice((-900, 900))

        faults = {
            "controller crash": controller.crash,
            "controller pause": pause_controller,
            "full disk": fill_disk,
            "node crash": lambda: node.crash(max_downtime=100),
            "partition": partition,
            "reconnection": node.reconnect,
            "reconfigure": reconfigure,
        }
        if not self.is_lossless:
            faults |= {
                "reboot": node.reboot,
                "node set down": lambda: self.workload.set_node_down(node.name, until - simulator.now),
                "supervisor crash": node.kill_supervisors,
                "clock step": step_clock,
            }
        return faults

    def run_with_faults(self):
        simulator = self.simulator
        fault_count = simulator.random.randrange(10)
        for action in [self.workload.run_random_command] * COMMANDS_PER_RUN + [self.inject_random_fault] * fault_count:
            simulator.after(simulator.random.uniform(0, FAULTY_SECONDS * 0.7), action)
        simulator.run(FAULTY_SECONDS)
        simulator.faults_enabled = False
        self.drain_and_check()
        if self.exceptions:
            raise self.exceptions[0]

    def drain_and_check(self):
        """Run until everything has ended, and check the outcome."""
        self.simulator.run(100)
        for _ in range(MAX_CALM_SECONDS // 50):
            if not self.checker.unfinished_work():
                break
            self.simulator.run(50)
        unfinished = self.checker.unfinished_work()
        assert not unfinished, f"not everything has ended: {unfinished}"
        self.checker.check_final_state()


def run_seed(seed):
    """Returns the count of each fault and final state."""
    with SimulatedCluster(seed) as cluster:
        try:
            cluster.run_with_faults()
        except Exception as error:
            error.add_note(f"seed {seed}, at {cluster.simulator.now:.3f} s")
            raise
        return cluster.simulator.counts


def main(first, count):
    total = Counter()
    failed = []
    for seed in range(first, first + count):
        try:
            total += run_seed(seed)
        except Exception:
            failed.append(seed)
            print(traceback.format_exc(limit=-2), flush=True)
    print(*(f"{number:8} {what}" for what, number in sorted(total.items())), sep="\n")
    print(f"{count - len(failed)} of {count} seeds passed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
