"""A seeded GPU workload at full load, replayed by `batchyard simulate` with and without backfill."""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import workload

GPU_COUNT_WEIGHTS = {1: 560, 2: 180, 4: 120, 8: 100, 16: 24, 32: 10, 64: 4, 128: 1.5, 256: 0.5}


def trace(nodes, jobs, seed=1):
    """The lines of a workload, as `sacct -P` prints them.

    Run times are log-normal, and time limits are 1.1 to 5 times as long, in quarter hours.
    """
    rng = random.Random(seed)
    sizes = [size for size in GPU_COUNT_WEIGHTS if size <= 8 * nodes]
    gpu_counts = rng.choices(sizes, [GPU_COUNT_WEIGHTS[size] for size in sizes], k=jobs)
    run_times = [min(86400, max(30, int(rng.lognormvariate(math.log(2400), 1.3)))) for _ in gpu_counts]
    gpu_seconds = sum(gpus * seconds for gpus, seconds in zip(gpu_counts, run_times, strict=True))
    mean_arrival_interval = gpu_seconds / (8 * nodes) / jobs
    yield "JobID|User|Submit|ElapsedRaw|TimelimitRaw|ReqTRES"
    submit_time = 0
    for number, (gpus, seconds) in enumerate(zip(gpu_counts, run_times, strict=True)):
        submit_time += rng.expovariate(1 / mean_arrival_interval)
        limit = math.ceil(seconds * rng.uniform(1.1, 5) / 900) * 15
        cpus = gpus * rng.choice((2, 4, 8))
        memory = gpus * rng.choice((16, 32, 60))
        tres = f"cpu={cpus},mem={memory}G,node={math.ceil(gpus / 8)},gres/gpu={gpus}"
        user = int(rng.paretovariate(1)) % 50
        yield f"{number + 1}|user{user}|{submit_time:.0f}|{seconds}|{limit}|{tres}"


def measure(nodes, jobs):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace")
        path.write_text("\n".join(trace(nodes, jobs)))
        for name, scheduler in (("backfill", "sched/backfill"), ("FIFO", "sched/builtin")):
            conf = workload.write_conf(Path(directory), nodes, f"SchedulerType={scheduler}")
            began = time.perf_counter()
            command = [Path(sys.executable).with_name("batchyard"), "simulate", "--json", path, conf]
            report = json.loads(subprocess.check_output(command))
            assert report["jobs"] == {"COMPLETED": jobs}, report["jobs"]
            yield f"{name}: time taken, s", time.perf_counter() - began
            yield f"{name}: GPUs busy while jobs wait, %", 100 * report["utilisation_while_waiting"]["gpu"]
            yield f"{name}: mean and longest wait, minutes", report["wait"]["mean"] / 60, report["wait"]["most"] / 60
            yield f"{name}: mean bounded slowdown", report["bounded_slowdown"]["mean"]
