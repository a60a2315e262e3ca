"""What a supervisor makes of the readings of a GPU that its job shares. This process stands for the supervisor."""

import os
import subprocess
from decimal import Decimal
from types import SimpleNamespace as Stub

import pytest

from batchyard.conf.records import Device
from batchyard.daemon.slurmstepd import accounting
from batchyard.daemon.slurmstepd.local_step import Task
from batchyard.sched.model.resources import GpuFraction, Resources
from batchyard.sched.model.step import StepKey
from batchyard.sched.model.telemetry import GpuLoad, GpuReading, GpuReadings


@pytest.fixture
def child():
    children = []
    yield lambda: children.append(subprocess.Popen(["sleep", "600"])) or children[-1].pid
    for each in children:
        each.kill()
        each.wait()


def figures(monkeypatch, pids, processes):
    """After 10 s with this reading."""
    allocation = Stub(
        node="n", resources=Resources(fractions=(GpuFraction(device=0, name="gpu", amount=Decimal("0.5"), whole=1),))
    )
    running = {pid: Task(rank, [], {}) for rank, pid in enumerate(pids)}
    local = Stub(allocation=allocation, job_allocation=allocation, tasks=list(running.values()))
    local.job = Stub(placement=[allocation])
    local.context = Stub(node="n", devices=[Device("gpu", "", 0)])
    monkeypatch.setattr(accounting, "time", Stub(monotonic=lambda: 0))
    gpu_usage = accounting.GpuUsage(local)
    monkeypatch.setattr(accounting, "time", Stub(monotonic=lambda: 10))
    gpu_usage.record(
        GpuReadings(StepKey(1, 0, 0), {0: GpuReading(GpuLoad(100, 100), processes)}, for_job=True), running
    )
    return {name: measure.total for name, measure in gpu_usage.usage().items()}


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_process_that_has_left_its_task_still_counts_for_the_step(monkeypatch, child, tasks):
    pids, orphan, stranger = [child() for _ in range(tasks)], child(), os.getppid()
    processes = {pids[-1]: GpuLoad(10, 1), orphan: GpuLoad(60, 20), stranger: GpuLoad(30, 79)}
    assert figures(monkeypatch, pids, processes) == {
        "gputime": 7000,
        "gpuutil": 70,
        "gpumem": 21,
        "gpu:n:0:time": 7000,
        "gpu:n:0:memory": 21,
    }
