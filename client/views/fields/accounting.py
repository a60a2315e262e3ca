"""The fields of sacct and sstat."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.field import Field, FieldTable, plain_text, unset_field
from batchyard.client.views.fields.job import JOB_FIELDS
from batchyard.client.views.fields.usage import USAGE_FIELDS
from batchyard.client.views.resources import format_devices_by_node
from batchyard.conf.values.times import format_duration, format_time
from batchyard.sched.model.filenames import sluid
from batchyard.sched.model.step import BATCH, step_label
from batchyard.sched.model.tres import TresCounts

Getter = Callable[[AccountingRow], Any]


def _field(
    name: str, width: int, get: Getter, show: Callable[[Any], str] = plain_text, unset: str = ""
) -> Field[AccountingRow]:
    return Field(name, name, get, unset=unset, show=show, width=width)


def _of_job(name: str, width: int, get: Getter, show: Callable[[Any], str] = plain_text) -> Field[AccountingRow]:
    """Blank on the line of a step."""
    return _field(name, width, lambda e: None if e.step else get(e), show)


def _queued(name: str, width: int, source: str = "") -> Field[AccountingRow]:
    """A field that squeue has too."""
    get = JOB_FIELDS[source or name].get
    return _of_job(name, width, lambda e: get(e.view))


def _moment(name: str, get: Callable[[AccountingRow], float]) -> Field[AccountingRow]:
    return _field(name, 19, lambda e: get(e) or None, format_time, "Unknown")


def _blank(name: str, width: int) -> Field[AccountingRow]:
    return unset_field(name, name, "", width=width)


def _cpu_time(milliseconds: int) -> str:
    """Under an hour, it has a fraction in place of the hours."""
    text = format_duration(milliseconds // 1000)
    return f"{text[3:]}.{milliseconds % 1000:03}" if 0 < milliseconds < 3_600_000 else text


def _tres(entry: AccountingRow, counts: TresCounts) -> str:
    return entry.units.tres(dict(sorted(counts.items())))


def _raw_id(entry: AccountingRow) -> str:
    return f"{entry.job.id}.{step_label(entry.step.step.id)}" if entry.step else str(entry.job.id)


def _start(entry: AccountingRow) -> str:
    return format_time(entry.start) if entry.start else "None" if entry.record.end_time else "Unknown"


def _limit(entry: AccountingRow, show: Callable[[int], str]) -> str:
    if limit := entry.record.spec.time_limit if entry.step else entry.job.time_limit:
        return show(limit)
    if entry.step:
        return ""
    return "Partition_Limit" if entry.job.spec.time_limit is None and not entry.job.start_time else "UNLIMITED"


def _path(name: str) -> Field[AccountingRow]:
    def get(entry: AccountingRow) -> bytes:
        step = entry.step.step.id if entry.step else BATCH
        return entry.view.path(getattr(entry.record.spec, name.lower()), step)

    return _field(name, 20, get)


_FIELDS = (
    *USAGE_FIELDS,
    _field("Account", 10, lambda e: e.job.spec.account),
    _queued("AdminComment", 15, "admin_comment"),
    _field("AllocCPUS", 10, lambda e: e.shown.cpu_count),
    _field("AllocNodes", 10, lambda e: len(e.record.placement)),
    _field("AllocTRES", 10, lambda e: _tres(e, e.allocated)),
    _field("AssocID", 7, lambda e: e.job.spec.association),
    _blank("BlockID", 16),
    _field("Cluster", 10, lambda e: e.view.context.cluster_name),
    _queued("Comment", 14),
    _queued("Constraints", 19, "Feature"),
    _blank("Container", 19),
    _field("CPUTime", 10, lambda e: e.cpu_seconds, format_duration),
    _field("CPUTimeRAW", 10, lambda e: e.cpu_seconds),
    _blank("DBIndex", -10),
    _queued("DerivedExitCode", 15, "DerivedEC"),
    replace(_field("Devices", 20, lambda e: format_devices_by_node(e.record.placement)), extension=True),
    _field("Elapsed", 10, lambda e: e.elapsed, format_duration),
    _field("ElapsedRaw", 10, lambda e: e.elapsed),
    _moment("Eligible", lambda e: e.start if e.step else e.job.eligible_time),
    _moment("End", lambda e: e.end),
    _queued("Exclusive", 9),
    _field("ExitCode", 8, lambda e: e.exit),
    _queued("Extra", 14),
    _queued("FailedNode", 10),
    _field("Flags", 19, lambda e: "" if e.step else e.view.scheduler and f"Sched{e.view.scheduler}"),
    _queued("GID", 6, "GroupID"),
    _queued("Group", 9, "GroupName"),
    _field("JobID", -12, lambda e: e.shown.label),
    _field("JobIDRaw", -12, _raw_id),
    Field(
        "JobName",
        "JobName",
        lambda e: e.step.name if e.step else e.job.spec.name,
        unset="",
        width=10,
        aliases=("Name",),
    ),
    _field("Layout", 9, lambda e: e.step and e.step.distribution),
    _queued("Licenses", 10),
    _blank("McsLabel", 12),
    _field("NCPUS", 10, lambda e: e.shown.cpu_count),
    _field("NNodes", 8, lambda e: e.shown.node_count),
    _field("NodeList", 15, lambda e: e.shown.node_list, unset="None assigned"),
    _field("NTasks", 8, lambda e: e.step and e.step.task_count),
    _field("OriginalSLUID", 14, lambda e: sluid(e.job)),
    _queued("OverSubscribe", 13),
    _queued("Partition", 10),
    _of_job("Planned", 10, lambda e: e.waited, format_duration),
    _of_job("PlannedCPU", 10, lambda e: e.waited * e.view.least.cpus, format_duration),
    _of_job("PlannedCPURAW", 13, lambda e: e.waited * e.view.least.cpus),
    _queued("Priority", 10, "PriorityLong"),
    _queued("QOS", 10),
    _blank("QOSRAW", 6),
    _queued("QOSREQ", 10, "QOS"),
    _queued("Reason", 22),
    _field("ReqCPUS", 8, lambda e: e.step.cpu_count if e.step else e.view.least.cpus),
    _of_job("ReqMem", 10, lambda e: e.units.size(int(e.view.requested.get("mem", 0)))),
    _field("ReqNodes", 8, lambda e: e.step.node_count if e.step else e.view.least.nodes),
    _of_job("ReqReservation", 20, lambda e: e.job.spec.reservation),
    _of_job("ReqTRES", 10, lambda e: _tres(e, e.view.requested)),
    _of_job("Reservation", 20, lambda e: e.job.reservation),
    _blank("ReservationId", 8),
    _queued("Restarts", 8, "RestartCnt"),
    _blank("SegmentSize", 11),
    replace(_queued("Select", 20), extension=True),
    _field("SLUID", 14, lambda e: sluid(e.job)),
    _field("Start", 19, _start),
    _field("State", 10, lambda e: e.state),
    _path("StdErr"),
    _path("StdIn"),
    _path("StdOut"),
    _moment("Submit", lambda e: e.start if e.step else e.job.submit_time),
    _field("SubmitLine", 20, lambda e: e.record.spec.submit_line),
    _field("Suspended", 10, lambda e: e.suspended, format_duration),
    _field("SystemComment", 15, lambda e: e.record.failure),
    _field("SystemCPU", 10, lambda e: e.total("system"), _cpu_time),
    _field("Timelimit", 10, lambda e: _limit(e, format_duration)),
    _field("TimelimitRaw", 10, lambda e: _limit(e, lambda seconds: str(-(-seconds // 60)))),
    _field("TotalCPU", 10, lambda e: e.total("cpu"), _cpu_time),
    _queued("UID", 6, "UserID"),
    _queued("User", 9, "UserName"),
    _field("UserCPU", 10, lambda e: e.total("user"), _cpu_time),
    _queued("WCKey", 10),
    _blank("WCKeyID", 10),
    _queued("WorkDir", 20),
)


def _by_alphabet(*fields: Field[AccountingRow]) -> FieldTable[AccountingRow]:
    return FieldTable(*sorted(fields, key=lambda field: field.name.lower()))


ACCOUNTING_FIELDS = _by_alphabet(*_FIELDS)
STATUS_FIELDS = _by_alphabet(
    *USAGE_FIELDS,
    *(ACCOUNTING_FIELDS[name] for name in ("AllocTRES", "JobID", "NodeList", "NTasks", "SLUID")),
    _blank("Pids", 20),
)
