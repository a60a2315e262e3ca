"""The autoscaler: one decision in the pure core, and a launch by the local provider."""

import gc
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from batchyard.conf.files.load import load
from batchyard.conf.records import Gres
from batchyard.sched.autoscale.decision import decide
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events
from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.slicing import finish

TYPES = [(cpus, gpus) for cpus in (8, 16, 32, 64, 128) for gpus in (0, 1, 4, 8)]
TYPE_LINES = [
    f"NodeType=c{cpus}g{gpus}n CPUs={cpus} RealMemory={cpus * 4000} Gres=gpu:{gpus} Price={cpus + 9 * gpus}"
    for cpus, gpus in TYPES
]


def _config():
    lines = ["ClusterName=bench", "SlurmctldHost=localhost", "GresTypes=gpu", "MaxJobCount=2000000"]
    lines += ["NodeType=DEFAULT Provider=local MaxNodes=500", "PartitionName=main Nodes=ALL Default=YES"]
    lines += TYPE_LINES
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "slurm.conf").write_text("\n".join(lines))
        return load(f"{directory}/slurm.conf").config


def request(rng, sizes):
    """A random request, with one of so many sizes of memory."""
    gpus = rng.choice((0, 0, 1, 1, 2, 4, 8))
    nodes = rng.choice((1,) * 18 + (2, 4))
    return ResourceRequest(
        min_nodes=nodes,
        max_nodes=nodes,
        cpus_per_task=rng.choice((1, 2, 4, 8, 16)),
        mem_per_node=1000 + 100 * rng.randrange(sizes),
        gres_per_node=(Gres("gpu", "", gpus),) if gpus else (),
    )


def _time_decision(jobs, sizes):
    """The milliseconds of CPU that one decision takes, and the number of nodes that it launches."""
    rng = random.Random(1)
    now = 1e9
    core = Core(_config(), frozenset({0}), events.StoredState(), now, watch_nodes=False)
    for number in range(jobs):
        spec = JobSpec(request=request(rng, sizes), time_limit=3600 * rng.randint(1, 4))
        owner = Identity(1000 + rng.randrange(10), 1000)
        core.handle(events.RpcReceived(number, owner, calls.SubmitJob(b"%d" % number, spec)), now)
    gc.collect()  # or a full collection of the queue may fall within the decision, and double its time
    began = time.process_time()
    decision = finish(decide(core.cluster, ()))
    return 1000 * (time.process_time() - began), sum(launch.nodes.bit_count() for launch in decision.launches)


def _time_launch(directory):
    def run(*words):
        line = f'PATH={Path(sys.executable).parent}:$PATH; [ -e env ] && . ./env; "$@"'
        subprocess.run(["sh", "-c", line, "sh", *words], cwd=directory, check=True, capture_output=True)

    run("batchyard", "up", "--dir=.", "--cpus=1", "--conf=NodeType=eight CPUs=32 Gres=gpu:8 MaxNodes=1 Provider=local")
    began = time.monotonic()
    run("srun", "--gpus=8", "true")
    took = time.monotonic() - began
    run("batchyard", "down", "--dir=.")
    return 1000 * took


def measure(jobs):
    for sizes in (1, 100):
        yield f"deciding for {jobs} jobs of {75 * sizes} shapes: ms, and nodes", *_time_decision(jobs, sizes)
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as directory:
            times.append(_time_launch(directory))
    yield "srun of a job that fits no node, with local, ms", statistics.median(times)
