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

GPUS = {1: 560, 2: 180, 4: 120, 8: 100, 16: 24, 32: 10, 64: 4, 128: 1.5, 256: 0.5}  # and how often


def trace(nodes, jobs, seed=1):
    """As `sacct -P` prints it. Run times are log-normal, and limits 1.1 to 5 times as long, in quarter hours."""
    rng, sizes = random.Random(seed), [size for size in GPUS if size <= 8 * nodes]
    drawn = rng.choices(sizes, [GPUS[size] for size in sizes], k=jobs)
    times = [min(86400, max(30, int(rng.lognormvariate(math.log(2400), 1.3)))) for _ in drawn]
    gap = sum(gpus * seconds for gpus, seconds in zip(drawn, times, strict=True)) / (8 * nodes) / jobs
    yield "JobID|User|Submit|ElapsedRaw|TimelimitRaw|ReqTRES"
    submit = 0
    for number, (gpus, seconds) in enumerate(zip(drawn, times, strict=True)):
        submit += rng.expovariate(1 / gap)
        limit = math.ceil(seconds * rng.uniform(1.1, 5) / 900) * 15
        tres = f"cpu={gpus * rng.choice((2, 4, 8))},mem={gpus * rng.choice((16, 32, 60))}G,node={-(-gpus // 8)}"
        yield f"{number + 1}|user{int(rng.paretovariate(1)) % 50}|{submit:.0f}|{seconds}|{limit}|{tres},gres/gpu={gpus}"


def measure(nodes, jobs):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trace")).write_text("\n".join(trace(nodes, jobs)))
        for name, scheduler in (("backfill", "sched/backfill"), ("FIFO", "sched/builtin")):
            conf = workload.write_conf(Path(folder), nodes, f"SchedulerType={scheduler}")
            began = time.perf_counter()
            command = [Path(sys.executable).with_name("batchyard"), "simulate", "--json", path, conf]
            report = json.loads(subprocess.check_output(command))
            assert report["jobs"] == {"COMPLETED": jobs}, report["jobs"]
            yield f"{name}: time taken, s", time.perf_counter() - began
            yield f"{name}: GPUs busy while jobs wait, %", 100 * report["utilisation_while_waiting"]["gpu"]
            yield f"{name}: mean and longest wait, minutes", report["wait"]["mean"] / 60, report["wait"]["most"] / 60
            yield f"{name}: mean bounded slowdown", report["bounded_slowdown"]["mean"]
