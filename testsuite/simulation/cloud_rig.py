"""The rig for nodes that come and go: a conf given as text, a fake provider and fake power programs."""

import tempfile
from collections import Counter
from pathlib import Path

from msgspec.structs import replace
from simulation.accounting_rig import AccountingRig

from batchyard.conf.files.load import load
from batchyard.sched.lifecycle.node_transitions import node_state
from batchyard.sched.model import calls, elastic, events, node_reports
from batchyard.sched.model.elastic import ProviderAction
from batchyard.sched.model.node import CONTROLLER, NodeFacts, PowerState
from batchyard.sched.model.node_commands import PowerDownNode
from batchyard.sched.model.replies import Done, Refusal
from batchyard.sched.model.reservations import CreateReservation, ReservationChanges
from batchyard.sched.model.resources import ResourceRequest

BASE = """\
ClusterName=cloud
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


def load_conf(text, helpers=""):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "slurm.conf").write_text(BASE + text.replace("Program=provide", "Program=/provide"))
        Path(directory, "helpers.conf").write_text(helpers)
        return load(f"{directory}/slurm.conf").config


class CloudRig(AccountingRig):
    """Provider requests are answered at the next `wait`. A machine's slurmd registers at `boot`, and not before."""

    def __init__(self, text=TYPES, *commands, helpers=""):
        self.config = load_conf(text, helpers)
        self.pending_requests = []  # to the provider, not yet answered
        self.sent = []  # every launch and termination that was requested
        self.listings = Counter()  # how many were requested, by type
        self.programs = []  # the power programs that were run
        self.machines = set()  # the names of those that the provider has
        self.broken = set()  # the types whose launches fail
        self.stuck = set()  # the names of the machines whose termination fails
        # When each running slurmd started, by node.
        self.daemons = {node.name: 1 for node in self.config.nodes if node.state not in ("CLOUD", "FUTURE")}
        self.start()
        self.manage(*commands)
        self.wait(11)

    def change(self, text):
        self.config = load_conf(text)
        self.reconfigure()

    def restart(self):
        self.pending_requests.clear()
        self.load()
        for node in (CONTROLLER, *self.daemons):
            self.register(node)

    def register(self, node, **facts):
        keys = tuple(key for name, key in self.running if name == node)
        self.handle(
            node_reports.NodeRegistered(node, NodeFacts("first", start_time=self.daemons.get(node, 1), **facts), keys)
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
                self.pending_requests.append(effect)
                if effect.action is ProviderAction.LIST:
                    self.listings[effect.type_name] += 1
                else:
                    self.sent.append(effect)
            case elastic.RunProgram():
                self.programs.append(effect)
            case events.SendToNode(_, PowerDownNode() as command):
                self.programs.append(command)

    def provide(self):
        """Answers the oldest request to the provider."""
        request = self.pending_requests.pop(0)
        name = request.node.name if request.node else None
        response = elastic.ProviderResponse(request)
        if request.launch_template.program == "/missing":
            response = replace(response, failure="cannot run it")
        elif request.action is ProviderAction.LIST:
            response = replace(response, output=tuple(self.machines))
        elif request.action is ProviderAction.LAUNCH and request.type_name not in self.broken:
            assert name not in self.machines, "launched twice"
            self.machines.add(name)
        elif request.action is ProviderAction.TERMINATE and name not in self.stuck:
            assert not any(node == name for node, _ in self.running) or name not in self.daemons, "it has a job"
            self.lose(name)
        else:
            response = replace(response, failure="no capacity")
        self.handle(response)

    def wait(self, seconds):
        until = self.now + seconds
        while self.pending_requests or self.core.wake_time <= until:
            if self.pending_requests:
                self.provide()
                continue
            self.now = max(self.now, self.core.wake_time)
            self.handle(events.Tick())
            for node in self.daemons:
                if self.cluster.node_table.nodes.get(node) and self.cluster.node_table.nodes[node].missed_heartbeats:
                    self.handle(node_reports.Heartbeat(node))
        self.now = until

    def scale_up_fully(self):
        """Boots machines until no more are launched, and returns how many there are of each type."""
        self.wait(2)
        while self.machines - self.daemons.keys():
            self.boot()
        return self.machines_by_type()

    def machines_by_type(self):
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

    def programs_run(self):
        """The power programs that were run since the last call."""
        programs, self.programs = self.programs, []
        return [" ".join(each.argv) for each in programs]
