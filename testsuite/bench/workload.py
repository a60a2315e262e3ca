"""A seeded cluster and queue of any size."""

import random
from pathlib import Path

from batchyard.conf.records import Gres
from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.resources import ResourceRequest

USERS = [Identity(1000 + number, 1000, name=f"user{number}") for number in range(100)]
ARRAY_SIZE = 1000
FAIR_SHARE = "PriorityWeightFairshare=10000", "PriorityWeightAge=1000"  # and backfill, which is the default
FIFO = ("SchedulerType=sched/builtin",)


def write_conf(directory: Path, nodes: int, *extra: str) -> Path:
    (directory / "etc").mkdir(parents=True, exist_ok=True)
    lines = [
        "ClusterName=scale",
        "SlurmctldHost=localhost",
        "SlurmctldPort=0",
        f"StateSaveLocation={directory}/state",
        f"SlurmctldPidFile={directory}/slurmctld.pid",
        f"SlurmctldLogFile={directory}/slurmctld.log",
        "SelectTypeParameters=CR_Core_Memory",
        "DefMemPerCPU=1000",
        "GresTypes=gpu",
        "MaxJobCount=2000000",
        "MaxArraySize=1000001",
        *extra,
        f"NodeName=n[1-{nodes}] Sockets=2 CoresPerSocket=16 ThreadsPerCore=2 RealMemory=512000 Gres=gpu:8",
        "PartitionName=main Nodes=ALL Default=YES",
    ]
    (directory / "etc/slurm.conf").write_text("\n".join(lines) + "\n")
    return directory / "etc/slurm.conf"


def random_request(rng: random.Random) -> ResourceRequest:
    """Mostly one or two GPUs, some whole nodes, and a few that span up to eight."""
    gpus = rng.choices((1, 2, 4, 8), (60, 20, 12, 8))[0]
    nodes = rng.choices((1, 2, 4, 8), (970, 20, 7, 3))[0]
    return ResourceRequest(
        min_nodes=nodes,
        max_nodes=nodes,
        cpus_per_gpu=rng.choice((2, 4, 8)),
        mem_per_gpu=rng.choice((None, 8000, 16000, 32000, 64000)),
        gres_per_node=(Gres("gpu", "", gpus),),
    )


def queue(jobs: int, seed: int = 1):
    """Owners and specs that come to this many jobs: a tenth separate ones, and the rest in arrays."""
    rng = random.Random(seed)
    separate = jobs // 10
    arrays = set(rng.sample(range(separate), (jobs - separate) // ARRAY_SIZE))
    for number in range(separate):
        limit = rng.choice((3600, 14400, 86400))
        yield rng.choice(USERS), JobSpec(name=f"job{number}", request=random_request(rng), time_limit=limit)
        if number in arrays:
            owner = rng.choice(USERS)
            tasks = ((1, ARRAY_SIZE, 1),)
            yield owner, JobSpec(name="sweep", request=random_request(rng), time_limit=limit, array=tasks)
