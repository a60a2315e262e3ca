"""The fields that tell what a step's tasks used, which sacct and sstat share."""

from collections.abc import Callable, Iterator

from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.field import Field, unset_field
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.usage import UsageStats

# By their names as trackable resources.
USAGE_IN = {
    "cpu": "cpu",
    "fs/disk": "read",
    "gres/gpumem": "gpumem",
    "gres/gpuutil": "gpuutil",
    "mem": "rss",
    "pages": "pages",
    "vmem": "vmem",
}
USAGE_OUT = {"fs/disk": "write"}

# Each takes a measure and the number of tasks.
_AMOUNTS: dict[str, Callable[[UsageStats, int], int]] = {
    "Ave": lambda measure, tasks: measure.total // max(tasks, 1),
    "Max": lambda measure, _: measure.high.value,
    "Min": lambda measure, _: measure.low.value,
    "Tot": lambda measure, _: measure.total,
}
_PLACES: dict[str, Callable[[UsageStats], str | int]] = {
    "MaxNode": lambda measure: measure.high.node,
    "MaxTask": lambda measure: measure.high.task,
    "MinNode": lambda measure: measure.low.node,
    "MinTask": lambda measure: measure.low.task,
}
# The name, the quantity, its extreme, and the widths of the mean, the extreme, its node and its task.
_QUANTITIES = (
    ("VMSize", "vmem", "Max", (10, 10, 14, 14)),
    ("RSS", "rss", "Max", (10, 10, 10, 10)),
    ("Pages", "pages", "Max", (10, 8, 12, 14)),
    ("CPU", "cpu", "Min", (10, 10, 10, 10)),
    ("DiskRead", "read", "Max", (14, 12, 15, 15)),
    ("DiskWrite", "write", "Max", (14, 12, 16, 16)),
)


def amount(entry: AccountingRow, quantity: str, statistic: str) -> int:
    return _AMOUNTS[statistic](entry.usage[quantity], entry.shown.task_count)


def _text(entry: AccountingRow, quantity: str, statistic: str) -> str:
    if quantity not in entry.usage:
        return ""
    if statistic in _PLACES:
        return str(_PLACES[statistic](entry.usage[quantity]))
    value = amount(entry, quantity, statistic)
    if quantity == "cpu":
        return format_duration(value / 1000)
    if quantity in ("rss", "vmem", "gpumem"):
        return entry.units.size(value // 1024, "K")
    return str(value) if quantity in ("pages", "gpuutil") else entry.units.size(value, "")


def _single(name: str, quantity: str, statistic: str, width: int) -> Field[AccountingRow]:
    return Field(name, name, lambda entry: _text(entry, quantity, statistic), unset="", width=width)


def _listed(name: str, quantities: dict[str, str], statistic: str) -> Field[AccountingRow]:
    def get(entry: AccountingRow) -> str:
        known = ((key, quantity) for key, quantity in quantities.items() if quantity in entry.usage)
        return ",".join(f"{key}={_text(entry, quantity, statistic)}" for key, quantity in known)

    return Field(name, name, get, unset="", width=len(name))


def _fields() -> Iterator[Field[AccountingRow]]:
    for name, quantity, extreme, (mean_width, *widths) in _QUANTITIES:
        for place, width in zip(("", "Node", "Task"), widths, strict=True):
            yield _single(extreme + name + place, quantity, extreme + place, width)
        yield _single(f"Ave{name}", quantity, "Ave", mean_width)
    for direction, quantities in (("In", USAGE_IN), ("Out", USAGE_OUT)):
        for statistic in sorted([*_AMOUNTS, *_PLACES]):
            yield _listed(f"TRESUsage{direction}{statistic}", quantities, statistic)
    for name in ("AveCPUFreq", "ConsumedEnergy", "ConsumedEnergyRaw"):
        yield unset_field(name, name, "0", width=len(name))
    for name in ("ReqCPUFreq", "ReqCPUFreqGov", "ReqCPUFreqMax", "ReqCPUFreqMin"):
        yield unset_field(name, name, "Unknown", width=len(name))


USAGE_FIELDS = tuple(_fields())
