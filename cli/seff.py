"""seff: how much of its CPUs, memory and GPUs a job has used. Scripts read these labels, so they are Slurm's."""

import os
import time
from collections.abc import Iterator

from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.insight.history import latest_runs
from batchyard.client.insight.job_arguments import resolve_jobs
from batchyard.client.insight.resource_use import MeasuredGpu, ResourceUse, measure, with_running_steps
from batchyard.client.options import UsageError, help_options
from batchyard.client.rpc_client import HistoryClient, RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.context import group_name
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.calls import ReadConfig
from batchyard.sched.model.explanation_text import format_job_id
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import ConfigReply
from batchyard.sched.model.resolved_request import minimum_resources

COMMAND = Command(
    "seff",
    "Usage: seff JOB...",
    help_options("h"),
    operands="JOB...",
    epilogue="Shows how much of its CPUs, memory and GPUs a job has used. JOB is an id or a name.",
)


def main(argv: list[str], console: Console) -> int:
    _, operands = COMMAND.parse(argv, console)
    if not operands:
        raise UsageError("name a job")
    rpc = HistoryClient()
    runs = [run for ref in resolve_jobs(rpc, operands, os.getuid()) for run in _find_runs(rpc, ref)]
    cluster_name = rpc.call(ReadConfig(), ConfigReply).settings.cluster_name
    for count, run in enumerate(runs):
        separator = [""] if count else []
        write_lines(map(printable, [*separator, *_identity_lines(run.job, cluster_name), *_use_lines(rpc, run)]))
    return 0


def _find_runs(rpc: RpcClient, ref: JobRef) -> list[JobWithSteps]:
    """A bare id is one job, so that of an array is the task that has this id."""
    if ref.step is not None:
        raise Failure("seff takes jobs, and not steps")
    runs = [run for run in latest_runs(rpc, ref) if ref.tasks or run.job.id == ref.id]
    if not runs:
        raise Failure(f"Job not found: {format_job_ref(ref)}")
    return runs


def _identity_lines(job: Job, cluster_name: str) -> Iterator[str]:
    yield f"Job ID: {job.id}"
    if job.array_id:
        yield f"Array Job ID: {format_job_id(job)}"
    yield f"Cluster: {cluster_name}"
    yield f"User/Group: {job.owner.name or job.owner.uid}/{group_name(job.owner.gid)}"
    has_exit = not job.active and job.state is not JobState.PENDING
    yield f"State: {job.state} (exit code {job.exit.code})" if has_exit else f"State: {job.state}"


def _use_lines(rpc: RpcClient, run: JobWithSteps) -> Iterator[str]:
    job = run.job
    if not job.placement:
        yield f"Cores: {minimum_resources(job.spec.request).cpus}"
        yield f"Efficiency not available for jobs in the {job.state} state."
        return
    if job.active:
        run = with_running_steps(rpc, run) or run
    use = measure(run, time.time())
    yield from _cpu_lines(use)
    yield from _memory_lines(use)
    yield from _gpu_lines(use)
    if job.active:
        yield f"WARNING: Efficiency statistics may be misleading for {job.state} jobs."


def _cpu_lines(use: ResourceUse) -> Iterator[str]:
    nodes = len(use.job.placement)
    if use.cpus == 1:
        yield "Cores: 1"
    else:
        yield f"Nodes: {nodes}"
        yield f"Cores per node: {use.cpus // nodes}"
    used = use.cpu_seconds or 0
    held = use.mean_cpus * use.elapsed
    yield f"CPU Utilized: {format_duration(used)}"
    yield f"CPU Efficiency: {_percent(used, held)} of {format_duration(held)} core-walltime"
    yield f"Job Wall-clock time: {format_duration(use.elapsed)}"


def _memory_lines(use: ResourceUse) -> Iterator[str]:
    is_sum_of_peaks = sum(allocation.tasks for allocation in use.job.placement) > 1
    yield f"Memory Utilized: {_size(use.total_memory_peak)}" + (" (estimated maximum)" if is_sum_of_peaks else "")
    if not use.total_memory_held:
        yield "Memory Efficiency: not available, as the job asked for no memory"
        return
    per_cpu = use.job.spec.request.mem_per_cpu
    request = f"{_size(per_cpu)}/core" if per_cpu else f"{_size(use.memory_held)}/node"
    efficiency = _percent(use.total_memory_peak, use.total_memory_held)
    yield f"Memory Efficiency: {efficiency} of {_size(use.total_memory_held)} ({request})"


def _gpu_lines(use: ResourceUse) -> Iterator[str]:
    if not use.gpu_count:
        return
    yield f"GPUs: {use.gpu_count:g}"
    if use.gpu_seconds is None:
        yield "GPU Efficiency: not measured"
    else:
        held = use.gpu_count * use.elapsed
        yield f"GPU Utilized: {format_duration(use.gpu_seconds)}"
        yield f"GPU Efficiency: {_percent(use.gpu_seconds, held)} of {format_duration(held)} GPU-walltime"
    for gpu in use.gpus:
        yield f"GPU {gpu.gpu} of {gpu.node}: {', '.join(_gpu_figures(gpu, use.elapsed))}"


def _gpu_figures(gpu: MeasuredGpu, elapsed: float) -> Iterator[str]:
    if gpu.busy_seconds is not None:
        yield f"{_percent(min(gpu.busy_seconds, elapsed), elapsed)} busy"
    if gpu.memory_peak is not None:
        yield f"memory {_size(gpu.memory_peak)}" + (f" of {_size(gpu.memory_held)}" if gpu.memory_held else "")


def _percent(used: float, held: float) -> str:
    return f"{used / held if held else 0:.2%}"


def _size(mib: float) -> str:
    if mib >= 1 << 20:
        return f"{mib / (1 << 20):.2f} TB"
    return f"{mib / 1024:.2f} GB" if mib >= 1024 else f"{mib:.2f} MB"
