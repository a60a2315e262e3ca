"""Real controllers with a full queue, which one ordinary user then sends requests to."""

import contextlib
import os
import random
import resource
import socket
import time

import psutil

from batchyard.client.rpc_client import new_token
from batchyard.client.transport.channel import FrameReader, encode_frame
from batchyard.client.transport.codec import PROTOCOL, decoder, encode
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse, connect_to_local_daemon
from batchyard.client.transport.program import Program
from batchyard.conf.files.load import load
from batchyard.daemon.slurmctld.store.protocol import blob_digest
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events
from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.replies import JobErrors, JobSubmitted, Refusal
from batchyard.sched.model.statistics import ReadStatistics, ResetStatistics, Statistics
from bench import elastic, workload
from bench.scale import BenchCluster

SMALL_PAYLOAD = encode(Program()), b"", b"#!/bin/sh\n"
_PROVIDER = """#!/bin/sh
cd "${0%/*}/launched"
[ "$1" = list ] && exec ls
: > "$BATCHYARD_NODE_NAME"
"""
_decode = decoder(RpcResponse)


class _MeasuredCluster(BenchCluster):
    """Run by root, the requests come from a user with no privileges. Otherwise they come from the cluster's owner."""

    def __init__(self, nodes, jobs, settings):
        super().__init__(nodes, settings)
        self.job_count = jobs
        self.sent = set()  # the types of the RPCs
        self.user = Identity(os.getuid() or 61000, 1000, name="asker")
        self.directory.chmod(0o755)

    def __enter__(self):
        _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        raise NotImplementedError

    def _fill_store(self, submissions):
        """Through the core alone, which is quicker, and lets the jobs have many owners. Returns the user's job ids."""
        config = load(self.conf).config
        now = time.time()
        core = Core(config, frozenset({0}), events.StoredState(), now, watch_nodes=False)
        blobs = {blob_digest(blob): blob for blob in SMALL_PAYLOAD}
        writes = []
        own = []
        for number, (owner, spec) in enumerate(submissions):
            for effect in core.handle(events.RpcReceived(number, owner, calls.SubmitJob(b"", spec), tuple(blobs)), now):
                if isinstance(effect, events.StoreWrite):
                    writes.append(effect)
                elif isinstance(effect, events.SendReply) and owner is self.user:
                    own.append(effect.answer.job)
        (self.directory / "state").mkdir()
        with contextlib.closing(SqliteStore(str(self.directory / "state"))) as store:
            store.commit(writes, blobs)
        return own

    def pauses_of(self, case):
        """The longest and the costliest, from the first request until the controller has nothing left to do."""
        self.wait_until_idle()
        self.client.call(ResetStatistics(), object)
        case(self)
        self.wait_until_idle()
        self.sent |= {ResetStatistics, ReadStatistics}
        figures = self.client.call(ReadStatistics(), Statistics)
        return figures.longest_pause, figures.costliest_pause

    def wait_until_idle(self):
        controller = psutil.Process(self.controller.pid)
        idle_looks = 0
        while idle_looks < 5:
            assert self.controller.poll() is None, "the controller has died"
            time.sleep(0.02)
            idle_looks = idle_looks + 1 if controller.status() == psutil.STATUS_SLEEPING else 0

    def send(self, rpc, blobs=()):
        """Returns the connection, from which `answers` reads."""
        self.sent.add(type(rpc))
        os.seteuid(self.user.uid)
        try:
            sock = connect_to_local_daemon(self.conf)
        finally:
            os.seteuid(os.getuid())
        sock.settimeout(600)
        sock.sendall(encode_frame(RpcRequest(PROTOCOL, encode(rpc), blobs)))
        return sock

    def request(self, rpc, blobs=(), refused=False):
        """The last answer. A case that is refused by mistake would measure nothing, so that is an error."""
        with self.send(rpc, blobs) as sock:
            for answer in answers(sock):
                last = answer
        failed = isinstance(last, Refusal) or (isinstance(last, JobErrors) and len(last.failures) == len(rpc.targets))
        assert refused or not failed, f"{type(rpc).__name__} got {last!r:.300}"
        return last

    def submit(self, spec, blobs=SMALL_PAYLOAD):
        accepted = self.request(calls.SubmitJob(new_token(), spec), blobs)
        assert isinstance(accepted, JobSubmitted)
        return accepted.job


def answers(sock):
    frames = FrameReader(_decode)
    while True:
        for response in frames.receive(sock):
            yield response.answer
            if response.last:
                return


class BusyCluster(_MeasuredCluster):
    """Every node is full. Every job is a record of its own, and nine in ten are the user's."""

    def __init__(self, nodes, jobs):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        settings = *workload.FAIR_SHARE, f"SlurmctldPort={self.port}", "MetricsType=metrics/openmetrics"
        super().__init__(nodes, jobs, settings)
        self.node_names = tuple(f"n{number}" for number in range(1, nodes + 1))

    def _start(self):
        self.jobs = self._fill_store(self._queue())
        self.start_controller()
        self.start_nodes()

    def _queue(self):
        rng = random.Random(1)
        for number in range(self.job_count):
            owner = self.user if number % 10 else rng.choice(workload.USERS)
            limit = rng.choice((3600, 14400, 86400))
            yield owner, JobSpec(name=f"job{number}", request=workload.random_request(rng), time_limit=limit)


class ElasticCluster(_MeasuredCluster):
    """No node is up, and launches never end, so every decision of the autoscaler has the whole queue before it."""

    def __init__(self, nodes, jobs):
        super().__init__(nodes, jobs, ())
        provider = self.directory / "provider"
        provider.write_text(_PROVIDER)
        provider.chmod(0o755)
        (self.directory / "launched").mkdir()
        defaults = f"Provider=command Program={provider} MaxNodes={nodes // len(elastic.TYPES)}"
        with open(self.conf) as file:
            lines = [line for line in file.read().splitlines() if not line.startswith("NodeName=")]
        with open(self.conf, "w") as file:
            file.write("\n".join([f"NodeType=DEFAULT {defaults}", *elastic.TYPE_LINES, *lines]))

    def _start(self):
        rng = random.Random(1)
        specs = (JobSpec(request=elastic.request(rng, 100), time_limit=3600) for _ in range(self.job_count))
        self.jobs = self._fill_store((self.user, spec) for spec in specs)
        self.start_controller()
