"""The fields of sacct and sstat: first those that tell what a step's tasks used, and then those of the records."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.client.views.accounting_row import AccountingRow, accounted_reason
from batchyard.client.views.field import Field, FieldTable, plain_text, time_field, unset_field
from batchyard.client.views.fields.job import JOB_FIELDS, container_location
from batchyard.client.views.resources import format_devices_by_node
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.sluid import original_sluid, sluid, sluid_number
from batchyard.sched.model.step import step_label
from batchyard.sched.model.tres import TresCounts
from batchyard.sched.model.usage import UsageStats

Getter = Callable[[AccountingRow], Any]


def _field(
    name: str, width: int, get: Getter, show: Callable[[Any], str] = plain_text, unset: str = ""
) -> Field[AccountingRow]:
    """In sacct, a field's heading is its name."""
    return Field(name, name, get, unset=unset, show=show, width=width)


# The quantity of a step's Usage behind each TRES of the fields TRESUsageIn* and TRESUsageOut*.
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

# The statistics that are amounts. Each takes a quantity's figures and the step's number of tasks.
_AMOUNT_STATISTICS: dict[str, Callable[[UsageStats, int], int]] = {
    "Ave": lambda stats, tasks: stats.total // max(tasks, 1),
    "Max": lambda stats, _: stats.high.value,
    "Min": lambda stats, _: stats.low.value,
    "Tot": lambda stats, _: stats.total,
}
# The statistics that say where an extreme was measured.
_PLACE_STATISTICS: dict[str, Callable[[UsageStats], str | int]] = {
    "MaxNode": lambda stats: stats.high.node,
    "MaxTask": lambda stats: stats.high.task,
    "MinNode": lambda stats: stats.low.node,
    "MinTask": lambda stats: stats.low.task,
}


class _QuantityFields(NamedTuple):
    """Describes four fields of one quantity, such as MaxRSS, MaxRSSNode, MaxRSSTask and AveRSS."""

    name: str
    quantity: str
    extreme: str  # Max or Min
    extreme_width: int
    node_width: int
    task_width: int
    average_width: int


_QUANTITY_FIELDS = (
    _QuantityFields("VMSize", "vmem", "Max", 10, 14, 14, 10),
    _QuantityFields("RSS", "rss", "Max", 10, 10, 10, 10),
    _QuantityFields("Pages", "pages", "Max", 8, 12, 14, 10),
    _QuantityFields("CPU", "cpu", "Min", 10, 10, 10, 10),
    _QuantityFields("DiskRead", "read", "Max", 12, 15, 15, 14),
    _QuantityFields("DiskWrite", "write", "Max", 12, 16, 16, 14),
)


def usage_amount(row: AccountingRow, quantity: str, statistic: str) -> int:
    return _AMOUNT_STATISTICS[statistic](row.usage[quantity], row.view.task_count)


def _usage_text(row: AccountingRow, quantity: str, statistic: str) -> str:
    if quantity not in row.usage:
        return ""
    if statistic in _PLACE_STATISTICS:
        return str(_PLACE_STATISTICS[statistic](row.usage[quantity]))
    amount = usage_amount(row, quantity, statistic)
    sizes = row.context.display.sizes
    if quantity == "cpu":
        return format_duration(amount / 1000)
    if quantity in ("rss", "vmem", "gpumem") and (sizes.convert or sizes.fixed_unit):
        return sizes.size(amount // 1024, "K")
    if quantity in ("pages", "gpuutil"):
        return str(amount)
    return sizes.size(amount, "")


def _usage_field(name: str, width: int, quantity: str, statistic: str) -> Field[AccountingRow]:
    return _field(name, width, lambda row: _usage_text(row, quantity, statistic))


def _tres_usage_field(name: str, quantities: dict[str, str], statistic: str) -> Field[AccountingRow]:
    """A field that lists one statistic of several quantities."""

    def get(row: AccountingRow) -> str:
        return ",".join(
            f"{tres}={_usage_text(row, quantity, statistic)}"
            for tres, quantity in quantities.items()
            if quantity in row.usage
        )

    return _field(name, len(name), get)


def _measured_fields() -> Iterator[Field[AccountingRow]]:
    """In the order in which sstat shows them."""
    for each in _QUANTITY_FIELDS:
        name = each.extreme + each.name
        yield _usage_field(name, each.extreme_width, each.quantity, each.extreme)
        yield _usage_field(f"{name}Node", each.node_width, each.quantity, f"{each.extreme}Node")
        yield _usage_field(f"{name}Task", each.task_width, each.quantity, f"{each.extreme}Task")
        yield _usage_field(f"Ave{each.name}", each.average_width, each.quantity, "Ave")
    for direction, quantities in (("In", USAGE_IN), ("Out", USAGE_OUT)):
        for statistic in sorted([*_AMOUNT_STATISTICS, *_PLACE_STATISTICS]):
            yield _tres_usage_field(f"TRESUsage{direction}{statistic}", quantities, statistic)


def _unmeasured_fields() -> Iterator[Field[AccountingRow]]:
    """Energy and CPU frequency are neither measured nor set."""
    yield unset_field("AveCPUFreq", "AveCPUFreq", "0", width=10)
    for name in ("ConsumedEnergy", "ConsumedEnergyRaw"):  # only `sacctmgr modify job` sets any
        yield _field(name, len(name), lambda row: row.allocated_tres.get("energy", 0))
    for name in ("ReqCPUFreq", "ReqCPUFreqGov", "ReqCPUFreqMax", "ReqCPUFreqMin"):
        yield unset_field(name, name, "Unknown", width=len(name))


MEASURED_FIELDS = tuple(_measured_fields())
_USAGE_FIELDS = (*MEASURED_FIELDS, *_unmeasured_fields())
_DISK_AMOUNTS = {
    "MaxDiskRead": ("read", "Max"),
    "AveDiskRead": ("read", "Ave"),
    "MaxDiskWrite": ("write", "Max"),
    "AveDiskWrite": ("write", "Ave"),
}


def _with_disk_in_mib(field: Field[AccountingRow]) -> Field[AccountingRow]:
    """sacct shows the amounts that were read and written in MiB, where sstat has bytes."""
    if field.name not in _DISK_AMOUNTS:
        return field
    quantity, statistic = _DISK_AMOUNTS[field.name]

    def get(row: AccountingRow) -> str:
        if quantity not in row.usage:
            return ""
        return row.context.display.sizes.size(usage_amount(row, quantity, statistic) / 2**20)

    return replace(field, get=get)


def _job_only(name: str, width: int, get: Getter, show: Callable[[Any], str] = plain_text) -> Field[AccountingRow]:
    """A field that is blank on the line of a step."""
    return _field(name, width, lambda row: None if row.step_view else get(row), show)


def _from_squeue(name: str, width: int, squeue_name: str = "") -> Field[AccountingRow]:
    """A field of the job that squeue has too, perhaps under another name."""
    get = JOB_FIELDS[squeue_name or name].get
    return _job_only(name, width, lambda row: get(row.job_view))


def _time(name: str, get: Callable[[AccountingRow], float]) -> Field[AccountingRow]:
    return time_field(name, name, get, unset="Unknown", width=19)


def _blank(name: str, width: int) -> Field[AccountingRow]:
    return unset_field(name, name, "", width=width)


def _format_cpu_time(milliseconds: int) -> str:
    """Under an hour it is MM:SS.mmm, and otherwise a duration like any other."""
    text = format_duration(milliseconds // 1000)
    if 0 < milliseconds < 3_600_000:
        return f"{text.removeprefix('00:')}.{milliseconds % 1000:03}"
    return text


def _whole_minutes(seconds: int) -> str:
    return str(ceil(seconds / 60))


def _tres_text(row: AccountingRow, counts: TresCounts) -> str:
    """sacct lists TRES by alphabet, unlike squeue."""
    return row.context.display.sizes.tres(dict(sorted(counts.items())))


def _requested_memory(row: AccountingRow) -> str:
    """A job that holds no memory may use all that its nodes have. Tools divide by this, so it should not be 0."""
    view = row.job_view
    return row.context.display.sizes.size(int(view.requested_tres.get("mem", view.memory_of_nodes)))


def _node_count(row: AccountingRow) -> int:
    """For a job that has not started, it is the number that was asked for."""
    return len(row.record.placement) if row.step_view else len(row.job.placement) or row.job_view.minimum.nodes


def _name(row: AccountingRow) -> str:
    return row.step_view.name if row.step_view else row.job.spec.name


def _raw_id(row: AccountingRow) -> str:
    return f"{row.job.id}.{step_label(row.step_view.step.id)}" if row.step_view else str(row.job.id)


def _flags(row: AccountingRow) -> str:
    scheduler = row.job_view.scheduler
    return f"Sched{scheduler},StartReceived" if scheduler else "StartReceived"


def _pids(row: AccountingRow) -> str:
    processes = row.step_view.step.processes if row.step_view else ()
    return ",".join(str(process.pid) for process in processes)


def _start(row: AccountingRow) -> str:
    if row.start:
        return row.context.format_time(row.start)
    return "None" if row.record.end_time else "Unknown"


def _time_limit(row: AccountingRow, show: Callable[[int], str]) -> str:
    if row.step_view:
        step_limit = row.step_view.step.spec.time_limit
        return show(step_limit) if step_limit else ""
    job = row.job
    if job.time_limit:
        return show(job.time_limit)
    if job.spec.time_limit is None and not job.start_time:
        return "Partition_Limit"
    return "UNLIMITED"


def _alphabetical_table(*fields: Field[AccountingRow]) -> FieldTable[AccountingRow]:
    return FieldTable(*sorted(fields, key=lambda field: field.name.lower()))


SACCT_FIELDS = _alphabetical_table(
    *map(_with_disk_in_mib, _USAGE_FIELDS),
    _field("Account", 10, lambda row: row.job.spec.account),
    _from_squeue("AdminComment", 15, "admin_comment"),
    _field("AllocCPUS", 10, lambda row: row.allocated_cpus),
    _field("AllocNodes", 10, lambda row: len(row.record.placement)),
    _field("AllocTRES", 10, lambda row: _tres_text(row, row.allocated_tres)),
    _field("AssocID", 7, lambda row: row.job.spec.association),
    _blank("BlockID", 16),
    _field("Cluster", 10, lambda row: row.context.cluster_name),
    _from_squeue("Comment", 14),
    _from_squeue("Constraints", 19, "Feature"),
    _field("Container", 19, lambda row: container_location(row.view)),
    _field("CPUTime", 10, lambda row: row.cpu_seconds, format_duration),
    _field("CPUTimeRAW", 10, lambda row: row.cpu_seconds),
    _field("DBIndex", 21, lambda row: sluid_number(row.job.id, row.job.run, len(row.job.resizes))),
    _from_squeue("DerivedExitCode", 15, "DerivedEC"),
    replace(_field("Devices", 20, lambda row: format_devices_by_node(row.record.placement)), is_extension=True),
    _field("Elapsed", 10, lambda row: row.elapsed, format_duration),
    _field("ElapsedRaw", 10, lambda row: row.elapsed),
    _time("Eligible", lambda row: row.start if row.step_view else row.job_view.eligible_time),
    _time("End", lambda row: row.end),
    _from_squeue("Exclusive", 14),
    _field("ExitCode", 8, lambda row: row.exit),
    _from_squeue("Extra", 14),
    _from_squeue("FailedNode", 10),
    _job_only("Flags", 19, _flags),
    _from_squeue("GID", 6, "GroupID"),
    _from_squeue("Group", 9, "GroupName"),
    _field("JobID", -12, lambda row: row.view.label),
    _field("JobIDRaw", -12, _raw_id),
    replace(_field("JobName", 10, _name), aliases=("Name",)),
    _field("Layout", 9, lambda row: row.step_view.distribution if row.step_view else None),
    _from_squeue("Licenses", 10),
    _blank("McsLabel", 12),
    _field("NCPUS", 10, lambda row: row.allocated_cpus),
    _field("NNodes", 8, _node_count),
    _field("NodeList", 15, lambda row: row.view.node_list, unset="None assigned"),
    _field("NTasks", 8, lambda row: row.step_view.task_count if row.step_view else None),
    _field("OriginalSLUID", 14, lambda row: original_sluid(row.job)),
    _from_squeue("OverSubscribe", 14),
    _from_squeue("Partition", 10),
    _job_only("Planned", 10, lambda row: row.waited, format_duration),
    _job_only("PlannedCPU", 10, lambda row: row.waited * row.job_view.minimum.cpus, format_duration),
    _job_only("PlannedCPURAW", 13, lambda row: row.waited * row.job_view.minimum.cpus),
    _from_squeue("Priority", 10, "PriorityLong"),
    _from_squeue("QOS", 10),
    _blank("QOSRAW", 6),
    _from_squeue("QOSREQ", 10, "QOS"),
    _job_only("Reason", 22, lambda row: accounted_reason(row.job)),
    _field("ReqCPUS", 8, lambda row: row.step_view.cpu_count if row.step_view else row.job_view.minimum.cpus),
    _job_only("ReqMem", 10, _requested_memory),
    _field("ReqNodes", 8, lambda row: row.step_view.node_count if row.step_view else row.job_view.minimum.nodes),
    _job_only("ReqReservation", 20, lambda row: row.job.spec.reservation),
    _job_only("ReqTRES", 10, lambda row: _tres_text(row, row.job_view.requested_tres)),
    _job_only("Reservation", 20, lambda row: row.job.reservation),
    _blank("ReservationId", 8),
    _from_squeue("Restarts", 8, "RestartCnt"),
    _from_squeue("SegmentSize", 11),
    replace(_from_squeue("Select", 20), is_extension=True),
    _field("SLUID", 14, lambda row: sluid(row.job)),
    _field("Start", 19, _start),
    _field("State", 10, lambda row: row.state),
    _field("StdErr", 20, lambda row: row.view.path(row.record.spec.stderr)),
    _field("StdIn", 20, lambda row: row.view.path(row.record.spec.stdin)),
    _field("StdOut", 20, lambda row: row.view.path(row.record.spec.stdout)),
    _time("Submit", lambda row: row.start if row.step_view else row.job.submit_time),
    _field("SubmitLine", 20, lambda row: row.record.spec.submit_line),
    _field("Suspended", 10, lambda row: row.suspended, format_duration),
    _field("SystemComment", 15, lambda row: row.record.failure if row.step_view else row.job_view.system_comment),
    _field("SystemCPU", 10, lambda row: row.total_usage("system"), _format_cpu_time),
    _field("Timelimit", 10, lambda row: _time_limit(row, format_duration)),
    _field("TimelimitRaw", 10, lambda row: _time_limit(row, _whole_minutes)),
    _field("TotalCPU", 10, lambda row: row.total_usage("cpu"), _format_cpu_time),
    _from_squeue("UID", 6, "UserID"),
    _from_squeue("User", 9, "UserName"),
    _field("UserCPU", 10, lambda row: row.total_usage("user"), _format_cpu_time),
    _from_squeue("WCKey", 10),
    _blank("WCKeyID", 10),
    _from_squeue("WorkDir", 20),
)
SSTAT_FIELDS = _alphabetical_table(
    *_USAGE_FIELDS,
    *(SACCT_FIELDS[name] for name in ("AllocTRES", "NTasks")),
    _field("JobID", -12, _raw_id),
    _field("Nodelist", 20, lambda row: row.view.node_list),
    _field("Pids", 20, _pids),
    _field("SLUID", 14, lambda row: original_sluid(row.job)),
)
