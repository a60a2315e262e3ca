"""The lines that compare what a job or an array used with what it asked for, and say what to ask for instead.

Asking for less is advised only where it saves much, and never from a run that was cut short.
"""

from collections.abc import Iterator, Sequence
from math import ceil

from batchyard.client.insight.resource_use import MeasuredGpu, ResourceUse, memory_option, memory_to_ask_for
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import JobState
from batchyard.sched.model.telemetry import IDLE_BELOW

_WORTH_SAVING = 0.5  # the most of a request that may be left, for less to be advised
_CPU_HEADROOM = 1.25
_TIME_HEADROOM = 1.5
_TIME_STEP = 300  # seconds, to which an advised time limit is rounded up
_MIN_AVERAGING_TIME = 60  # seconds; over less, an average is mostly the program's start
_MAX_GPU_LINES = 8


def job_use_lines(use: ResourceUse) -> Iterator[Line]:
    job = use.job
    is_complete = job.state is JobState.COMPLETED
    if use.memory_peak:
        text = _describe_memory(use) + (" so far" if job.active else "")
        if use.memory_peak > use.memory_held or job.active or is_complete:
            advice = _memory_advice(use)
            text += f"{advice} if it grows no more" if advice and job.active else advice
        yield Line("memory", text)
    if use.cpu_seconds is not None and use.elapsed >= 1:
        yield Line("cpus", _describe_cpus([use]) + (_cpu_advice(use) if is_complete else ""))
    if is_complete and job.time_limit and use.elapsed >= 1:
        yield Line("time", _describe_time(use) + _time_advice(use))
    if use.elapsed:
        yield from (Line("gpus", text) for text in _describe_gpus(use))


def array_use_lines(uses: Sequence[ResourceUse], may_ask_for_less: bool) -> Iterator[Line]:
    """`uses` are those of the tasks that have completed."""
    if not uses:
        return
    largest = max(uses, key=lambda use: use.memory_peak)
    if largest.memory_peak:
        advice = _memory_advice(largest) if may_ask_for_less else ""
        yield Line("memory", f"{_describe_memory(largest)} in the largest task that completed{advice}")
    if measured := [use for use in uses if use.cpu_seconds is not None and use.elapsed >= 1]:
        yield Line("cpus", _describe_cpus(measured))
    longest = max(uses, key=lambda use: use.elapsed)
    if longest.job.time_limit and longest.elapsed >= 1:
        advice = _time_advice(longest) if may_ask_for_less else ""
        yield Line("time", f"{_describe_time(longest)} in the longest task that completed{advice}")
    if text := _describe_all_gpus(uses):
        yield Line("gpus", text)


def format_size(mib: float) -> str:
    """Such as 300M, 1.5G or 16G."""
    if mib < 1024:
        return f"{mib:.0f}M"
    return f"{mib / 1024:.1f}".removesuffix(".0") + "G"


def _describe_peak(peak: float, held: float | None) -> str:
    return f"peak {format_size(peak)} of {format_size(held)}" if held else f"peak {format_size(peak)}"


def _describe_memory(use: ResourceUse) -> str:
    text = _describe_peak(use.memory_peak, use.memory_held)
    return f"{text} on a node" if len(use.job.placement) > 1 else text


def _memory_advice(use: ResourceUse) -> str:
    wanted = memory_to_ask_for(use.memory_peak)
    is_too_little = use.memory_peak > use.memory_held
    if not use.memory_held or not (is_too_little or wanted <= _WORTH_SAVING * use.memory_held):
        return ""
    option = memory_option(use, wanted)
    advice = f"; ask for {format_memory(wanted)}"
    return advice if option.startswith("--mem=") else f"{advice} ({option})"


def _describe_cpus(uses: Sequence[ResourceUse]) -> str:
    busy = sum(use.cpu_seconds or 0 for use in uses) / sum(use.elapsed for use in uses)
    return f"{busy:.1f} of {max(use.cpus for use in uses)} busy on average"


def _cpu_advice(use: ResourceUse) -> str:
    """Only for one task: the tasks of a parallel program need their CPUs even while they wait for each other."""
    wanted = max(1, ceil((use.cpu_seconds or 0) / use.elapsed * _CPU_HEADROOM))
    is_one_task = sum(allocation.tasks for allocation in use.job.placement) == 1
    saves_much = wanted <= _WORTH_SAVING * use.job.spec.request.cpus_per_task
    if is_one_task and saves_much and use.elapsed >= _MIN_AVERAGING_TIME:
        return f"; ask for {wanted}"
    return ""


def _describe_time(use: ResourceUse) -> str:
    return f"{format_elapsed(use.elapsed)} of {format_elapsed(use.job.time_limit)}"


def _time_advice(use: ResourceUse) -> str:
    wanted = _TIME_STEP * max(1, ceil(use.elapsed * _TIME_HEADROOM / _TIME_STEP))
    if use.job.time_limit and wanted <= _WORTH_SAVING * use.job.time_limit:
        return f"; ask for {format_elapsed(wanted)}"
    return ""


def _describe_gpus(use: ResourceUse) -> Iterator[str]:
    """Of many GPUs, the total and the least busy ones are shown."""
    gpus = list(use.gpus)
    if not gpus or len(gpus) > _MAX_GPU_LINES:
        if text := _describe_all_gpus([use]):
            yield text
        gpus = sorted(gpus, key=lambda gpu: gpu.busy_seconds or 0)[: _MAX_GPU_LINES - 1]
    for gpu in gpus:
        yield f"{gpu.gpu} of {gpu.node}: {describe_gpu(gpu, use.elapsed)}"
    idle = [gpu for gpu in use.gpus if _is_idle(gpu, use.elapsed)]
    if idle and use.elapsed >= _MIN_AVERAGING_TIME:
        used = len(use.gpus) - len(idle)
        advice = f"; ask for {used}" if used and use.job.state is JobState.COMPLETED else ""
        yield f"{len(idle)} of {len(use.gpus)} stood idle{advice}"


def describe_gpu(gpu: MeasuredGpu, elapsed: float) -> str:
    parts = []
    if gpu.busy_seconds is not None:
        text = f"{min(1, gpu.busy_seconds / elapsed):.0%} busy"
        parts.append(text if gpu.share == 1 else f"{text} with a share of {gpu.share:.0%}")
    if gpu.memory_peak is not None:
        parts.append(_describe_peak(gpu.memory_peak, gpu.memory_held))
    return ", ".join(parts)


def _is_idle(gpu: MeasuredGpu, elapsed: float) -> bool:
    """A GPU that holds a model or data is in use, however seldom it computes."""
    holds_data = (gpu.memory_peak or 0) > 1024
    return gpu.busy_seconds is not None and 100 * gpu.busy_seconds < IDLE_BELOW * gpu.share * elapsed and not holds_data


def _describe_all_gpus(uses: Sequence[ResourceUse]) -> str:
    parts = []
    measured = [use for use in uses if use.gpu_seconds is not None]
    if held_seconds := sum(use.gpu_count * use.elapsed for use in measured):
        parts.append(f"{sum(use.gpu_seconds or 0 for use in measured) / held_seconds:.0%} busy on average")
    gpus = [gpu for use in uses for gpu in use.gpus]
    fullest = max(gpus, key=lambda gpu: gpu.memory_peak or 0, default=None)
    if fullest and fullest.memory_peak is not None:
        parts.append(f"{_describe_peak(fullest.memory_peak, fullest.memory_held)} on the fullest")
    return ", ".join(parts)
