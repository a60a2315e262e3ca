"""What tasks were measured to use."""

from batchyard.conf.records import Record


class TaskValue(Record, frozen=True, array_like=True):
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
# milliseconds of one busy GPU. That has meaning only as the total of a job's steps.
Usage = dict[str, UsageStats]


def task_usage(node: str, task: int, values: dict[str, int]) -> Usage:
    return {name: UsageStats(value, only := TaskValue(value, node, task), only) for name, value in values.items()}


def merge_usage(first: Usage, second: Usage) -> Usage:
    result = first | second
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        high = b.high if b.high.value > a.high.value else a.high
        low = b.low if b.low.value < a.low.value else a.low
        result[name] = UsageStats(a.total + b.total, high, low)
    return result
