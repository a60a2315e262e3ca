"""The test rig of the core: a fake store, fake nodes, and a clock that moves only when told.

The core's invariants are checked after each event.
"""

import itertools
from decimal import Decimal

from hypothesis import strategies as st
from msgspec.structs import replace
from simulation import history

from batchyard.client.transport.codec import decoder, encode
from batchyard.conf.records import Config, Device, Gres, GresCounter, Hardware, NodeConf, PartitionConf, Settings
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events, node_reports
from batchyard.sched.model.job import SUCCESS, Identity, Job, JobSpec
from batchyard.sched.model.job_progress import LookUpPurgedJob
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.node_commands import LaunchStep, SignalStep
from batchyard.sched.model.replies import JobSubmitted
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import Step, StepResult, StepSpec

ROOT = Identity(0, 0, name="root")
USERS = [ROOT, Identity(1000, 1000, name="user")]


def gpus(*types):
    memory = {"big": 80, "small": 16}
    return tuple(Device("gpu", kind, index, shards=3, memory=memory[kind]) for index, kind in enumerate(types))


def with_links(devices):
    """Two to a socket, and linked across the sockets."""
    links = ((-1, 0, 2, 0), (0, -1, 0, 2), (2, 0, -1, 0), (0, 2, 0, -1))
    return tuple(replace(each, cores=(each.index // 2 * 2,), links=links[each.index]) for each in devices)


HARDWARE = {
    "a": Hardware(8, 1, 2, 2, 2, 8000, devices=gpus("big", "big", "small", "small")),
    "b": Hardware(8, 1, 2, 2, 2, 8000, devices=with_links(gpus("big", "big", "small", "small"))),
    "c": Hardware(4, 1, 4, 1, 1, 2000, devices=gpus("small"), counters=(GresCounter("disk", count=10),)),
}
NODES = list(HARDWARE)


def _sometimes(field, *values):
    return st.sampled_from([{}] * 2 * len(values) + [{field: value} for value in values])


_gpu_amounts = [(Gres("gpu", kind, count),) for kind in ("", "", "big") for count in (1, 2, 3)]
_gpu_fractions = [(Gres("gpu", "", Decimal(amount)),) for amount in ("0.3", "0.5", "0.7")]
requests = st.tuples(
    st.sampled_from([{}, {}, {}, *({"min_nodes": low, "max_nodes": high} for low, high in ((1, 1), (2, 2), (1, 3)))]),
    _sometimes("ntasks", 1, 2, 5),
    st.one_of(_sometimes("cpus_per_task", 2, 3), _sometimes("cpus_per_gpu", 1, 2)),
    st.one_of(_sometimes("mem_per_node", 0, 1500), _sometimes("mem_per_cpu", 400), _sometimes("mem_per_gpu", 1000)),
    st.one_of(
        st.just({"gres_per_job": (Gres("gpu", "", 5),)}),
        *(_sometimes(field, *_gpu_amounts) for field in ("gres_per_job", "gres_per_node", "gres_per_task")),
        *(_sometimes(field, *_gpu_fractions) for field in ("gres_per_job", "gres_per_node", "gres_per_task")),
        _sometimes(
            "gres_per_node", (Gres("shard", "", 2),), (Gres("gpu", "big"), Gres("gpu", "small", Decimal("0.5")))
        ),
        _sometimes("gres_per_node", (Gres("disk", "", 6),), (Gres("disk", "", Decimal("2.7")),)),
        _sometimes("ntasks_per_gpu", 2),
    ),
    st.one_of(_sometimes("nodelist", ("b",)), _sometimes("exclude", ("a",)), _sometimes("ntasks_per_node", 2)),
    st.one_of(_sometimes("exclusive", "NODE", "USER"), _sometimes("overcommit", True), _sometimes("contiguous", True)),
    st.one_of(
        _sometimes("gres_flags", ("enforce-binding",)),
        _sometimes("gpu_memory", 10, 20),
        _sometimes("licenses", (Gres("cad", "", 2),)),
        _sometimes("select", ("node=c", "node=!c")),
    ),
).map(lambda parts: ResourceRequest(**{name: value for part in parts for name, value in part.items()}))


class Rig:
    watch_nodes = True

    def __init__(self, select="cr_cpu", hooks=False, **settings):
        hook = ("/hook",) if hooks else ()
        self.config = Config(
            settings=Settings(
                select_parameters=(select,),
                prolog=hook,
                epilog=hook,
                controller_epilog=hook,
                licenses=(Gres("cad", "", 3),),
                **settings,
            ),
            nodes=tuple(NodeConf(name, name, name, hardware=hardware) for name, hardware in HARDWARE.items()),
            partitions=(PartitionConf("main", tuple(NODES), default=True),),
        )
        self.start()

    def start(self):
        self.now = 1_000_000.0
        self._numbers = itertools.count(1)  # for tokens and the ids of RPCs

        # The nodes.
        self.running = {}  # steps, by node and key
        self.launched = set()  # the node and key of every step that was ever launched
        self.silent = set()  # the nodes that send no heartbeats

        # What the core has sent.
        self.replies = {}  # by the id of the RPC
        self.mails = []
        self.signals = []

        # The store.
        self._jobs = {}  # the latest run and its encoded record, by job id
        self._purged = {}
        self._steps = {}
        self._nodes = {}
        self._entries = {}
        self._last_id = 0
        self.restart()

    @property
    def cluster(self):
        return self.core.cluster

    def load(self):
        """Starts a new core from the store. No node has registered with it yet."""
        jobs = [decoder(Job)(record) for _, (_, record) in sorted(self._jobs.items())]
        holding = {(job.id, job.run) for job in jobs if job.holds_nodes}
        steps = [decoder(Step)(record) for key, record in self._steps.items() if (key.job, key.run) in holding]
        entries = list(map(decoder(events.AnyEntry), self._entries.values()))
        stored = events.StoredState(jobs, steps, dict(self._nodes), self._last_id, entries)
        self.core = Core(self.config, frozenset({0}), stored, self.now, self.watch_nodes)

    def restart(self):
        self.load()
        for node in (CONTROLLER, *NODES):
            self.register(node)

    def reconfigure(self):
        self.handle(events.Reconfigured(self.config))

    def register(self, node, incarnation="first", broken=None):
        keys = tuple(key for name, key in self.running if name == node)
        devices = HARDWARE[node].devices if broken is not None else ()
        devices = tuple(replace(each, fault="gone" if each.index == broken else "") for each in devices)
        self.handle(node_reports.NodeRegistered(node, NodeFacts(incarnation, start_time=1, devices=devices), keys))
        self.wait(0)

    def handle(self, event):
        self._carry_out(event)
        self.core.check_invariants()

    def _carry_out(self, event):
        effects = self.core.handle(event, self.now)
        for effect in effects:
            match effect:
                case events.SaveJob(job) if job.run >= self._jobs.get(job.id, (0,))[0]:
                    self._jobs[job.id] = job.run, encode(job)
                    self._last_id = max(self._last_id, job.id)
                case events.PurgeJob(job):
                    self._purged[job] = decoder(Job)(self._jobs.pop(job)[1])
                case events.RestoreJob(job):
                    del self._purged[job]
                case events.SaveStep(step):
                    self._steps[step.key] = encode(step)
                case events.SaveNode(name, status):
                    self._nodes[name] = status
                case events.SaveEntry(entry, False):
                    self._entries[type(entry), entry.key] = encode(entry)
                case events.SaveEntry(entry, True):
                    self._entries.pop((type(entry), entry.key), None)
                case events.SendReply(rpc_id, answer):
                    self.replies.setdefault(rpc_id, []).append(answer)
                case events.SendMail(job, what):
                    self.mails.append((job.id, what))
                case events.SendToNode(_, SignalStep() as signal):
                    self.signals.append((self.now, signal))
                case events.SendToNode(node, LaunchStep(_, step)):
                    assert (node, step.key) not in self.launched, "launched twice"
                    self.launched.add((node, step.key))
                    self.running[node, step.key] = step
                case _:
                    self.observe(effect)
        for question in [effect for effect in effects if isinstance(effect, LookUpPurgedJob)]:
            effects = effects + self._carry_out(history.look_up_purged_job(question, self.stored_jobs(), self._jobs))
        return effects

    def stored_jobs(self):
        """The latest run of every job that there ever was, by id."""
        return self._purged | {job: decoder(Job)(record) for job, (_, record) in self._jobs.items()}

    def observe(self, effect):
        """For subclasses: an effect that the rig itself ignores."""

    def token(self):
        return b"%d" % next(self._numbers)

    def call(self, call, caller=ROOT):
        """The list of replies, which grows as more come."""
        rpc_id = next(self._numbers)
        self.handle(events.RpcReceived(rpc_id, caller, call))
        return self.replies.setdefault(rpc_id, [])

    def submit(self, spec=None, caller=ROOT):
        (answer,) = self.call(calls.SubmitJob(self.token(), spec or JobSpec()), caller)
        return answer.job if isinstance(answer, JobSubmitted) else None

    def gpus(self, count):
        return ResourceRequest(gres_per_job=(Gres("gpu", "", count),))

    def gpu_step(self, job):
        spec = StepSpec(request=ResourceRequest(ntasks=1, gres_per_job=(Gres("gpu"),)), exact=True)
        return self.call(calls.CreateStep(self.token(), job.id, spec), job.owner)

    def end(self, node, key, exit=SUCCESS, lost=False):
        del self.running[node, key]
        self.handle(node_reports.StepEnded(node, StepResult(key, exit, lost=lost)))

    def finish(self, job, exit=SUCCESS):
        while keys := [each for each in self.running if each[1].job == job]:
            self.end(*keys[0], exit=exit)

    def wait(self, seconds):
        until = self.now + seconds
        while self.core.wake_time <= until:
            self.now = max(self.now, self.core.wake_time)
            self.handle(events.Tick())
            for node in set(NODES) - self.silent:
                self._carry_out(node_reports.Heartbeat(node))
            self.core.check_invariants()  # once for them all, since they are most of a test's events
        self.now = until
