"""The rig, for a conf given as text, with a pretend provider and pretend power programs."""

import tempfile
from collections import Counter
from pathlib import Path

from msgspec.structs import replace
from simulation.lab import Lab

from batchyard.conf.files.load import load
from batchyard.sched.lifecycle.node_transitions import node_state
from batchyard.sched.model import calls, elastic, events
from batchyard.sched.model.elastic import ProviderAction
from batchyard.sched.model.node import CONTROLLER, NodeFacts, PowerState
from batchyard.sched.model.node_commands import PowerDownNode
from batchyard.sched.model.replies import Done, Refusal
from batchyard.sched.model.reservations import CreateReservation, ReservationChanges
from batchyard.sched.model.resources import ResourceRequest

BASE = """\
ClusterName=sky
SlurmctldHost=localhost
GresTypes=gpu
SelectTypeParameters=CR_CPU
MaxJobCount=1000000
MaxArraySize=1000001
PartitionName=main Nodes=ALL Default=YES
"""
TYPES = """\
NodeType=DEFAULT Provider=command Program=provide MaxNodes=8 IdleTime=60
NodeType=small CPUs=2
NodeType=medium CPUs=16
NodeType=large CPUs=64
NodeType=one CPUs=16 Gres=gpu:1
NodeType=eight CPUs=32 Gres=gpu:8
"""


def read(text, helpers=""):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slurm.conf").write_text(BASE + text.replace("Program=provide", "Program=/provide"))
        Path(folder, "helpers.conf").write_text(helpers)
        return load(f"{folder}/slurm.conf").config


class Sky(Lab):
    """Errands are done at the next `wait`. A machine's daemon registers at `boot`, and not before."""

    def __init__(self, text=TYPES, *commands, helpers=""):
        self.config, self.errands, self.sent, self.programs = read(text, helpers), [], [], []
        self.machines, self.broken, self.stuck = set(), set(), set()  # by name, by type, and by name
        self.listings = Counter()
        self.daemons = {node.name: 1 for node in self.config.nodes if node.state not in ("CLOUD", "FUTURE")}
        self.start()
        self.manage(*commands)
        self.wait(11)

    def change(self, text):
        self.config = read(text)
        self.reconfigure()

    def restart(self):
        self.errands.clear()
        self.load()
        for node in (CONTROLLER, *self.daemons):
            self.register(node)

    def register(self, node, **facts):
        keys = tuple(key for name, key in self.running if name == node)
        self.handle(
            events.NodeRegistered(node, NodeFacts("first", start_time=self.daemons.get(node, 1), **facts), keys)
        )

    def boot(self, *names, **facts):
        for name in names or sorted(self.machines - self.daemons.keys()):
            self.daemons[name] = self.now
            self.register(name, **facts)
        self.wait(2)

    def lose(self, name):
        self.machines.discard(name)
        self.daemons.pop(name, None)
        self.running = {key: step for key, step in self.running.items() if key[0] != name}

    def observe(self, effect):
        match effect:
            case elastic.ProviderRequest():
                self.errands.append(effect)
                self.listings[effect.type_name] += effect.action is ProviderAction.LIST
                self.sent += [effect] * (effect.action is not ProviderAction.LIST)
            case elastic.RunPowerProgram() | events.SendToNode(_, PowerDownNode()):
                self.programs.append(getattr(effect, "command", effect))

    def provide(self):
        errand = self.errands.pop(0)
        name, result = errand.node and errand.node.name, elastic.ProviderResponse(errand)
        if errand.launch_template.program == "/missing":
            result = replace(result, failure="cannot run it")
        elif errand.action is ProviderAction.LIST:
            result = replace(result, output=tuple(self.machines))
        elif errand.action is ProviderAction.LAUNCH and errand.type_name not in self.broken:
            assert name not in self.machines, "launched twice"
            self.machines.add(name)
        elif errand.action is ProviderAction.TERMINATE and name not in self.stuck:
            assert not any(node == name for node, _ in self.running) or name not in self.daemons, "it has a job"
            self.lose(name)
        else:
            result = replace(result, failure="no capacity")
        self.handle(result)

    def wait(self, seconds):
        until = self.now + seconds
        while self.errands or self.core.wake_time <= until:
            if self.errands:
                self.provide()
                continue
            self.now = max(self.now, self.core.wake_time)
            self.handle(events.Tick())
            for node in self.daemons:
                if self.cluster.node_table.nodes.get(node) and self.cluster.node_table.nodes[node].missed_heartbeats:
                    self.handle(events.Heartbeat(node))
        self.now = until

    def grown(self):
        """The machines of each type, once no more are launched."""
        self.wait(2)
        while self.machines - self.daemons.keys():
            self.boot()
        return self.census()

    def census(self):
        return dict(Counter(name.rstrip("0123456789") for name in self.machines))

    def request(self, *bundles):
        """Each is a count and the fields of a request."""
        asked = tuple(elastic.ResourceBundle(ResourceRequest(**fields), count) for count, fields in bundles)
        assert self.call(elastic.RequestCapacity(asked)) == [Done()]

    def update(self, *names, **fields):
        (answer,) = self.call(calls.UpdateNodes(names, **fields))
        return getattr(answer, "detail", "")

    def reserve(self, *names, after=0, **fields):
        changes = ReservationChanges(
            start=self.now + after, nodes=names, **{"duration": 3600, "users": ("root",)} | fields
        )
        assert not isinstance(self.call(CreateReservation(self.token().decode(), changes))[0], Refusal)

    def state(self, name):
        return "+".join(node_state(self.cluster, self.cluster.node_table.nodes[name]))

    def starting(self):
        return sum(node.power is PowerState.STARTING for node in self.cluster.node_table.by_index)

    def status(self):
        return self.call(elastic.ShowScaling())[0]

    def ran(self):
        """The programs since it was last asked."""
        programs, self.programs = self.programs, []
        return [" ".join(each.argv) for each in programs]
