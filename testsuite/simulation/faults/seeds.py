"""One seed's cluster and its fate. `python -m simulation.faults.seeds FIRST COUNT`, in testsuite/, runs many."""

import contextlib
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from simulation.faults.machines import Head, Node, pretending
from simulation.faults.stage import Stage
from simulation.faults.users import Users
from simulation.faults.witness import Witness

from batchyard.conf.records import Config, Device, Hardware, NodeConf, PartitionConf, Settings
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import agent

NODES = "a", "b", "c"
HARDWARE = Hardware(2, 1, 1, 2, devices=(Device("gpu", "", 0), Device("gpu", "", 1)))
ROUGH_SECONDS, CALM_SECONDS = 200, 10_000


class Site(contextlib.ExitStack):
    """On a `gentle` site no work is ever given up, so each job must run exactly once."""

    def __init__(self, seed):
        super().__init__()
        self.stage = Stage(seed)
        pick = self.stage.random.choice
        self.gentle, self.crashes, self.noise = pick((True, False, False)), pick((0, 0.02, 0.1)), pick((0, 0.02, 0.1))
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where a sync costs nothing
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=memory)))
        hook = ("/hook",) * pick((0, 0, 1))
        settings = Settings(
            state_save_location=str(self.folder),
            select_parameters=("cr_cpu",),
            node_timeout=0 if self.gentle else 40,
            return_to_service=2,  # also after a reboot
            max_batch_requeue=1000,
            prolog=hook,
            epilog=hook,
            controller_epilog=hook,
        )
        nodes = tuple(NodeConf(name, name, name, hardware=HARDWARE) for name in NODES)
        self.config = Config("", settings, nodes, (PartitionConf("main", NODES, default=True),))
        self.clock_error, self.exceptions, self.favourites = 0, [], []
        self.job_seconds = pick((60, 600))
        self.witness, self.users, self.head = Witness(self), Users(self), Head(self)
        self.nodes = {name: Node(self, name) for name in NODES}
        self.enter_context(pretending(self))
        self.enter_context(mock.patch.object(agent, "end_orphan_tasks"))  # it would search the real processes
        self.enter_context(mock.patch.multiple(log, exception=self._caught, isEnabledFor=lambda _: False))
        for machine in (self.head, *self.nodes.values()):
            self.callback(machine.close)
            self.stage.within(5, machine.start)

    def _caught(self, *_):
        self.exceptions.append(sys.exception())

    def carry(self, node, deliver):
        """A message between the controller and this node."""
        stage = self.stage
        if stage.now < node.cut_until:
            if node.holds_back:  # as TCP does, if the partition heals soon enough
                stage.after(node.cut_until - stage.now + stage.now * 1e-9, deliver)
        elif stage.happens("late message", self.noise):
            stage.within(100, deliver)
        elif not stage.happens("lost message", self.noise):
            stage.after(0.001, deliver)
        if stage.happens("repeated message", self.noise):
            stage.within(100, deliver)

    def strike(self):
        stage, head = self.stage, self.head
        node, until = (
            stage.random.choice(list(self.nodes.values())),
            stage.now + stage.random.uniform(0, stage.random.choice((10, 100))),
        )

        def partition():
            if stage.now > node.cut_until:
                node.cut_until, node.holds_back = until, stage.random.random() < 0.5

        def reconfigure():
            if head.daemon:
                head.life.post(lambda: head.daemon.configure(self.config))

        faults = {
            "controller crash": head.crash,
            "controller pause": lambda: head.life and setattr(head.life, "paused_until", until),
            "full disk": lambda: setattr(head, "full_until", min(until, stage.now + 20)),
            "node crash": lambda: node.crash(longest=100),
            "partition": partition,
            "reconnection": node.reconnect,
            "reconfigure": reconfigure,
        }
        if not self.gentle:
            faults |= {
                "reboot": node.reboot,
                "node set down": lambda: self.users.take_down(node.name, until - stage.now),
                "supervisor crash": node.kill_supervisors,
                "clock step": lambda: setattr(self, "clock_error", self.clock_error + stage.random.choice((-900, 900))),
            }
        if not self.favourites:  # a few kinds, struck often, meet each other more than all kinds would
            self.favourites = ["partition", *stage.random.sample(list(faults), stage.random.randint(1, 6))]
        what = stage.random.choice(self.favourites)
        stage.counts[what] += 1
        faults[what]()

    def play(self):
        stage = self.stage
        for action, count in ((self.users.act, 10), (self.strike, stage.random.randrange(10))):
            for _ in range(count):
                stage.after(stage.random.uniform(0, ROUGH_SECONDS * 0.7), action)
        stage.run(ROUGH_SECONDS)
        stage.rough = False
        self.finish()
        if self.exceptions:
            raise self.exceptions[0]

    def finish(self):
        self.stage.run(100)
        for _ in range(CALM_SECONDS // 50):
            if not self.witness.unfinished():
                break
            self.stage.run(50)
        assert not self.witness.unfinished(), f"not everything has ended: {self.witness.unfinished()}"
        self.witness.judge()


def play(seed):
    """Gives the count of each fault and outcome."""
    with Site(seed) as site:
        try:
            site.play()
        except Exception as error:
            error.add_note(f"seed {seed}, at {site.stage.now:.3f} s")
            raise
        return site.stage.counts


def main(first, count):
    total, failed = Counter(), []
    for seed in range(first, first + count):
        try:
            total += play(seed)
        except Exception:
            failed.append(seed)
            print(traceback.format_exc(limit=-2), flush=True)
    print(*(f"{number:8} {what}" for what, number in sorted(total.items())), sep="\n")
    print(f"{count - len(failed)} of {count} seeds passed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
