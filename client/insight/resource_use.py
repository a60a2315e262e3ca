"""What one run of a job was measured to use, beside what it held.

The figures come from the run's steps. Times add up. The memory peaks of steps add up where the steps overlap, and so
do those of a step's tasks, which makes the peak an upper bound of what was sampled.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from math import ceil, inf
from typing import NamedTuple

from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import EventLoop
from batchyard.client.views.job_selection import JobWithSteps, exact_ref
from batchyard.conf.values.sizes import format_memory
from batchyard.sched.model.calls import StatSteps
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import AnyAnswer, JobsReply
from batchyard.sched.model.resize import mean_held
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import GresAllocation
from batchyard.sched.model.step import Step
from batchyard.sched.model.usage import GpuQuantity, gpu_usage_key

MIB = 1 << 20
_MEMORY_HEADROOM = 1.2
_MIN_MEMORY = 128  # MiB, that is ever advised
_SAMPLE_TIMEOUT = 3  # seconds for which the nodes of a running job are waited for


class MeasuredGpu(NamedTuple):
    node: str
    gpu: int  # its index
    share: float  # of the GPU, that the job held
    busy_seconds: float | None  # None if it was not measured
    memory_peak: float | None  # MiB
    memory_held: float | None  # MiB; None if the GPU's size is not known


class ResourceUse(NamedTuple):
    """Memory is in MiB. A peak of 0 means that the job was too short or too small to be measured."""

    job: Job
    elapsed: float
    cpus: int
    mean_cpus: float  # which is more than `cpus` if the job has shrunk
    cpu_seconds: float | None  # None if it was not measured
    memory_held: int  # on one node; 0 if the job asked for none, and the cluster allocates none
    memory_peak: float  # on one node
    total_memory_held: int
    total_memory_peak: float
    gpu_count: float
    gpu_seconds: float | None  # of one busy GPU; None if it was not measured
    gpus: tuple[MeasuredGpu, ...]  # those that were measured one by one


def with_running_steps(rpc: RpcClient, run: JobWithSteps) -> JobWithSteps | None:
    """The run, with what its running steps have used so far. None if the caller may not ask, or a node is slow."""
    loop = EventLoop()
    answers: list[AnyAnswer | None] = []
    loop.after(_SAMPLE_TIMEOUT, lambda: answers.append(None))
    with closing(loop), closing(Subscription(rpc, loop, StatSteps(exact_ref(run.job)), answers.append)):
        loop.run(until=lambda: answers)
    if not isinstance(answers[0], JobsReply):
        return None
    steps = {step.id: step for step in (*run.steps, *answers[0].steps) if step.run == run.job.run}
    return JobWithSteps(run.job, list(steps.values()))


def measure(run: JobWithSteps, now: float) -> ResourceUse:
    job, steps = run
    held = [allocation.resources.memory for allocation in job.placement]
    if held and not any(held):  # Where memory is not allocated, the request counts.
        held = [minimum_resources(job.spec.request).memory // len(held)] * len(held)
    peaks = [(step, step.usage["rss"].total) for step in steps if "rss" in step.usage]
    return ResourceUse(
        job=job,
        elapsed=job.elapsed(now),
        cpus=sum(allocation.cpu_count for allocation in job.placement),
        mean_cpus=mean_held(job, now, lambda allocation: allocation.cpu_count),
        cpu_seconds=_seconds(steps, "cpu"),
        memory_held=max(held, default=0),
        memory_peak=_peak_on_a_node(steps) / MIB,
        total_memory_held=sum(held),
        total_memory_peak=peak_of_overlapping(peaks) / MIB,
        gpu_count=mean_held(job, now, lambda allocation: sum(gres.gpus for gres in allocation.gres)),
        gpu_seconds=_seconds(steps, "gputime"),
        gpus=tuple(_measure_gpus(run)),
    )


def _values(steps: Iterable[Step], quantity: str) -> list[int]:
    return [step.usage[quantity].total for step in steps if quantity in step.usage]


def _seconds(steps: Iterable[Step], quantity: str) -> float | None:
    milliseconds = _values(steps, quantity)
    return sum(milliseconds) / 1000 if milliseconds else None


def _peak_on_a_node(steps: Iterable[Step]) -> int:
    """A step tells only its total and its largest task, so each of a node's tasks is taken to be that large."""
    by_node = defaultdict(list)
    for step in steps:
        if rss := step.usage.get("rss"):
            for allocation in step.placement:
                by_node[allocation.node].append((step, min(rss.total, rss.high.value * max(1, allocation.tasks))))
    return max(map(peak_of_overlapping, by_node.values()), default=0)


def peak_of_overlapping(peaks: Iterable[tuple[Step, int]]) -> int:
    changes = []
    for step, amount in peaks:
        changes += [(step.start_time, amount), (step.end_time or inf, -amount)]
    peak = 0
    level = 0
    for _, change in sorted(changes):
        level += change
        peak = max(peak, level)
    return peak


def _measure_gpus(run: JobWithSteps) -> Iterator[MeasuredGpu]:
    for allocation in run.job.placement:
        for gres in allocation.gres:
            for index, share in _gpu_shares(gres).items():
                use = _measure_gpu(run.steps, allocation.node, index, share)
                if use.busy_seconds is not None or use.memory_peak is not None:
                    yield use


def _gpu_shares(gres: GresAllocation) -> dict[int, float]:
    """By the index of the GPU."""
    if not gres.gpus:
        return {}
    fractions = {index: float(held) / capacity for index, held, capacity in gres.fractions}
    return dict.fromkeys(gres.indexes, 1.0) | fractions


def _measure_gpu(steps: list[Step], node: str, index: int, share: float) -> MeasuredGpu:
    """Of a whole GPU, a step has measured all the memory in use. Of a share, each has measured its own."""
    memory_key = gpu_usage_key(node, index, GpuQuantity.MEMORY)
    peaks = [(step, step.usage[memory_key].total) for step in steps if memory_key in step.usage]
    peak = peak_of_overlapping(peaks) if share < 1 else max(_values(steps, memory_key), default=0)
    sizes = _values(steps, gpu_usage_key(node, index, GpuQuantity.SIZE))
    return MeasuredGpu(
        node=node,
        gpu=index,
        share=share,
        busy_seconds=_seconds(steps, gpu_usage_key(node, index, GpuQuantity.TIME)),
        memory_peak=peak / MIB if peaks else None,
        memory_held=share * sizes[0] / MIB if sizes else None,
    )


def memory_to_ask_for(peak: float) -> int:
    """The peak with some headroom: in whole GiB, or below that as a power of two. Both are in MiB."""
    needed = ceil(peak * _MEMORY_HEADROOM)
    if needed > 1024:
        return 1024 * ceil(needed / 1024)
    return max(_MIN_MEMORY, 1 << (needed - 1).bit_length())


def memory_option(use: ResourceUse, per_node: int) -> str:
    """The option that asks for so much memory on a node, of the kind that the job has used."""
    request = use.job.spec.request
    if request.mem_per_cpu:
        return f"--mem-per-cpu={format_memory(request.mem_per_cpu * per_node // use.memory_held or 1)}"
    if request.mem_per_gpu:
        return f"--mem-per-gpu={format_memory(request.mem_per_gpu * per_node // use.memory_held or 1)}"
    return f"--mem={format_memory(per_node)}"
