"""The real controller and its store, with simulated nodes."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from batchyard.client.rpc_client import RpcClient, new_token
from batchyard.client.transport.codec import encode
from batchyard.client.transport.program import Program
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.model import calls, environment
from batchyard.sched.model.events import PurgeJob, SaveJob
from batchyard.sched.model.job import Job, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import Done, JobSubmitted, NodesReply
from bench import workload

BIN = Path(sys.executable).parent
NODES_PER_PROCESS = 2500
JOB_SECONDS = 300  # on average, so that 10,000 full nodes end about 100 jobs a second


class BenchCluster(contextlib.ExitStack):
    def __init__(self, nodes, policy=()):
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.nodes = nodes  # how many
        self.conf = str(workload.write_conf(self.directory, nodes, *policy))
        self.client = RpcClient(self.conf, retry_seconds=120)
        self.environ = os.environ | {"SLURM_CONF": self.conf}

    def spawn(self, *argv):
        process = subprocess.Popen(argv, env=self.environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_controller(self):
        self.controller = self.spawn(BIN / "slurmctld", "-D", "-L", self.directory / "log")
        self.client.call(calls.Ping(), Done)

    def start_nodes(self):
        for first in range(0, self.nodes, NODES_PER_PROCESS):
            self.spawn(
                sys.executable, "-m", "bench.nodes", self.conf, *map(str, (first, NODES_PER_PROCESS, JOB_SECONDS))
            )
        self.wait_for_nodes(lambda node: node.used_cpus)

    def wait_for_nodes(self, ready):
        while not all(map(ready, self.client.call(calls.ListNodes(), NodesReply).nodes)):
            assert self.controller.poll() is None, "the controller has died"
            time.sleep(2)

    def memory(self):
        """The controller's, in MiB."""
        return psutil.Process(self.controller.pid).memory_info().rss / 2**20

    def time_command(self, *argv):
        """In ms."""
        began = time.perf_counter()
        subprocess.run([BIN / argv[0], *argv[1:]], env=self.environ, stdout=subprocess.DEVNULL, check=True)
        return (time.perf_counter() - began) * 1000


def _percentile_99(values):
    return statistics.quantiles(values, n=100)[98]


def _answer_times(cluster, blobs, job):
    """The 99th percentiles in ms: of the RPCs that `squeue -j` and `sbatch` make, and of the whole commands."""
    listing = calls.ListJobs(calls.JobFilter((JobRef(job),)))
    probes = {
        "squeue -j": (lambda: cluster.client.list_jobs(listing), ("squeue", "-j", str(job))),
        "sbatch": (
            lambda: cluster.client.call(calls.SubmitJob(new_token(), JobSpec()), JobSubmitted, blobs),
            ("sbatch", "--wrap", "true"),
        ),
    }
    for name, (make_rpc, command) in probes.items():
        answers = []
        for _ in range(200):
            began = time.perf_counter()
            make_rpc()
            answers.append((time.perf_counter() - began) * 1000)
            time.sleep(0.005)
        yield f"{name}, answer", _percentile_99(answers)
        yield f"{name}, whole command", _percentile_99([cluster.time_command(*command) for _ in range(100)])


def measure(nodes, jobs, policy):
    blobs = encode(Program()), environment.pack(dict(os.environ)), b"#!/bin/sh\ntrue\n"
    submissions = [calls.SubmitJob(new_token(), spec) for _, spec in workload.queue(jobs)]
    with BenchCluster(nodes, policy) as cluster:
        cluster.start_controller()
        began = time.perf_counter()
        answers = cluster.client.call_each((rpc, blobs) for rpc in submissions)
        assert all(isinstance(answer, JobSubmitted) for answer in answers)
        yield "durable submissions, per s", len(answers) / (time.perf_counter() - began)
        yield "controller with all pending, MiB", cluster.memory()
        began = time.perf_counter()
        cluster.start_nodes()
        yield "nodes registered and filled, s", time.perf_counter() - began
        for name, value in _answer_times(cluster, blobs, answers[-1].job):
            yield f"{name}, 99th percentile, ms", value
        stop = threading.Event()
        listings = []

        def keep_listing():
            while not stop.is_set():
                listings.append(cluster.time_command("squeue"))

        lister = threading.Thread(target=keep_listing)
        lister.start()
        for name, value in _answer_times(cluster, blobs, answers[-1].job):
            yield f"{name}, while the queue is listed, ms", value
        stop.set()
        lister.join()
        yield "listing the whole queue, s", statistics.median(listings) / 1000
        yield "controller with the nodes full, MiB", cluster.memory()
        cluster.controller.kill()
        began = time.perf_counter()
        cluster.start_controller()
        yield "restart, until it answers, s", time.perf_counter() - began
        cluster.wait_for_nodes(lambda node: node.facts.start_time)
        yield "restart, until every node is back, s", time.perf_counter() - began


def history(finished):
    with BenchCluster(1) as cluster:
        (cluster.directory / "state").mkdir()
        store = SqliteStore(str(cluster.directory / "state"))
        spec = JobSpec(name="old", partitions=("main",))
        owner = workload.USERS[0]
        for first in range(1, finished + 1, 50_000):
            ids = range(first, min(first + 50_000, finished + 1))
            jobs = [
                Job(id_, spec, owner, id_, state=JobState.COMPLETED, start_time=id_, end_time=id_ + 1) for id_ in ids
            ]
            store.commit([*map(SaveJob, jobs), *map(PurgeJob, ids)], {})
        store.close()
        cluster.start_controller()
        yield (
            "sacct -j, ms",
            statistics.median(cluster.time_command("sacct", "-j", str(finished // 2)) for _ in range(40)),
        )
