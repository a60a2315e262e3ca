"""What tasks were measured to use: the figures of sstat and sacct."""

from enum import StrEnum

from batchyard.conf.records import Record


class TaskValue(Record, frozen=True, array_like=True):
    """A quantity's value in one task."""

    value: int
    node: str
    task: int


class UsageStats(Record, frozen=True, array_like=True):
    """One quantity over the tasks of a step."""

    total: int
    high: TaskValue
    low: TaskValue


# By quantity: "cpu", "user" and "system" in milliseconds; "rss", "vmem", "read" and "write" in bytes; "pages".
# Where GPUs are measured: the peaks "gpuutil" in percent of one GPU and "gpumem" in bytes, and "gputime", in
# milliseconds of one busy GPU. That has meaning only as the total of a job's steps. Each GPU also has
# quantities of its own, which `gpu_usage_key` names.
Usage = dict[str, UsageStats]


class StepProcess(Record, frozen=True, array_like=True):
    """A process of a running step."""

    node: str
    pid: int
    rank: int | None  # None for all but the tasks themselves


MAX_NODES_FOR_EACH_GPU = 32  # a larger job gets only the totals, since its steps' records would grow with its GPUs


class GpuQuantity(StrEnum):
    TIME = "time"  # milliseconds for which it was busy
    MEMORY = "memory"  # the peak, in bytes
    SIZE = "size"  # all its memory, in bytes


def gpu_usage_key(node: str, index: int, quantity: GpuQuantity) -> str:
    return f"gpu:{node}:{index}:{quantity}"


def task_usage(node: str, task: int, values: dict[str, int]) -> Usage:
    """Return the usage of a single task, which is its own highest and lowest."""
    usage = {}
    for name, value in values.items():
        task_value = TaskValue(value, node, task)
        usage[name] = UsageStats(total=value, high=task_value, low=task_value)
    return usage


def merge_usage(first: Usage, second: Usage) -> Usage:
    """Return the usage of two sets of tasks together. In a tie, the first keeps the highest or lowest value."""
    merged = first | second
    for name in first.keys() & second.keys():
        ours = first[name]
        theirs = second[name]
        high = theirs.high if theirs.high.value > ours.high.value else ours.high
        low = theirs.low if theirs.low.value < ours.low.value else ours.low
        merged[name] = UsageStats(ours.total + theirs.total, high, low)
    return merged
