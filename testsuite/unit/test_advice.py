"""What `why` advises a job to ask for, and when it blames a node."""

from types import SimpleNamespace as Stub

import pytest
from msgspec.structs import replace

from batchyard.client.insight.failures import group_failures
from batchyard.client.insight.repair import rerun_lines
from batchyard.client.insight.resource_use import measure
from batchyard.client.insight.suspects import find_suspects
from batchyard.client.insight.use_lines import job_use_lines
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.conf.records import PartitionConf
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.job import Identity, Job, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import NodesReply
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, ResourceRequest, Resources
from batchyard.sched.model.step import Step, StepSpec
from batchyard.sched.model.usage import GpuQuantity, gpu_usage_key, task_usage

GIB = 1 << 30
HOUR = 3600


def run(state=JobState.COMPLETED, node="n", task=None, usages=(), **request):
    """It has held 8 CPUs, 16 GiB and 2 GPUs for one of its 8 hours. Its steps all ran throughout."""
    gpus = GresAllocation("gpu", count=2, indexes=(0, 1))
    placement = (NodeAllocation(node, resources=Resources(Bits(0xFF), 16 << 10), gres=(gpus,)),)
    spec = JobSpec(request=ResourceRequest(cpus_per_task=8, **request))
    job = Job(7, spec, Identity(1, 1), 1, state=state, task_id=task, placement=placement, partition="main")
    job = replace(job, start_time=1, end_time=1 + HOUR, time_limit=8 * HOUR)
    step = Step(7, 0, 0, StepSpec(), placement, start_time=1, end_time=1 + HOUR)
    return JobWithSteps(job, [replace(step, usage=task_usage(node, 0, values)) for values in usages])


def use_texts(run):
    return [line.text for line in job_use_lines(measure(run, 0))]


def test_only_a_run_that_completed_is_told_to_ask_for_less():
    usage = {"rss": GIB * 3 // 2, "cpu": 1000 * HOUR}
    for index, values in enumerate([(900 * HOUR, 31 * GIB, 40 * GIB), (0, 0, 40 * GIB)]):
        usage |= {gpu_usage_key("n", index, name): value for name, value in zip(GpuQuantity, values, strict=True)}
    assert use_texts(run(usages=[usage])) == [
        "peak 1.5G of 16G; ask for 2G",
        "1.0 of 8 busy on average; ask for 2",
        "1:00:00 of 8:00:00; ask for 1:30:00",
        "0 of n: 90% busy, peak 31G of 40G",
        "1 of n: 0% busy, peak 0M of 40G",
        "1 of 2 stood idle; ask for 1",
    ]
    assert "ask" not in str(use_texts(run(JobState.FAILED, usages=[usage])))


def test_the_peaks_of_steps_that_overlap_add_up():
    texts = use_texts(run(usages=[{"rss": 3 * GIB}] * 2, mem_per_cpu=2048))
    assert texts[0] == "peak 6G of 16G; ask for 8G (--mem-per-cpu=1G)"


@pytest.mark.parametrize(
    ("failed", "options"),
    [
        (run(JobState.OUT_OF_MEMORY), "--mem=32G"),
        (run(JobState.OUT_OF_MEMORY, mem_per_gpu=8192), "--mem-per-gpu=16G"),
        (run(JobState.TIMEOUT), "--time=12:00:00"),
    ],
)
def test_a_rerun_asks_for_more_within_the_partition_s_limit(failed, options):
    rpc = Stub(call=lambda *_: NodesReply([], [PartitionConf("main", max_time=12 * HOUR)]))
    *_, paste = rerun_lines(rpc, JobRef(7), group_failures([failed], read_logs=False))
    assert paste.text == f"batchyard rerun 7 {options}"


@pytest.mark.parametrize(
    ("failed_on_a", "completed_on_a", "completed_on_b", "suspects"),
    [(3, 0, 3, ["a"]), (10, 240, 250, ["a"]), (5, 245, 250, []), (20, 470, 10, []), (9, 0, 0, [])],
)
def test_a_node_is_not_blamed_for_what_chance_explains(failed_on_a, completed_on_a, completed_on_b, suspects):
    runs = [run(JobState.FAILED, "a", task) for task in range(failed_on_a)]
    runs += [run(node="a")] * completed_on_a + [run(node="b")] * completed_on_b
    found = find_suspects([each.job for each in runs], group_failures(runs, read_logs=False))
    assert [str(suspect.place) for suspect in found] == suspects
