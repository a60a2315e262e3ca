"""The history of jobs, each with its steps inside it."""

from math import inf

from batchyard.client.views.accounting_row import AccountingRow, accounted_reason, accounted_state
from batchyard.client.views.context import user_name
from batchyard.client.views.data_parser.document import (
    JsonObject,
    bytes_to_text,
    dump_exit_code,
    dump_tres,
    field_values,
    limit_in_minutes,
    optional_number,
)
from batchyard.client.views.fields.accounting import SACCT_FIELDS, USAGE_IN, USAGE_OUT, usage_amount
from batchyard.client.views.job_view import StepView
from batchyard.sched.model.job import Job
from batchyard.sched.model.tres import TresCounts
from batchyard.sched.model.usage import TaskValue

# The field of the text output behind each key of JSON.
_PLAIN = {
    "account": "Account",
    "allocation_nodes": "AllocNodes",
    "cluster": "Cluster",
    "constraints": "Constraints",
    "exclusive": "Exclusive",
    "extra": "Extra",
    "failed_node": "FailedNode",
    "group": "Group",
    "licenses": "Licenses",
    "name": "JobName",
    "original_sluid": "OriginalSLUID",
    "oversubscribe": "OverSubscribe",
    "partition": "Partition",
    "qos": "QOS",
    "qosreq": "QOSREQ",
    "restart_cnt": "Restarts",
    "sluid": "SLUID",
    "submit_line": "SubmitLine",
    "user": "User",
    "working_directory": "WorkDir",
}
_FILES = {"stderr": "StdErr", "stdin": "StdIn", "stdout": "StdOut"}
# Slurm's keys for what batchyard lacks or keeps elsewhere, with the values that mean "not set".
_JOB_UNSET: JsonObject = {"block": "", "mcs": {"label": ""}, "script": "", "used_gres": ""}
_STEP_UNSET: JsonObject = {
    "CPU": {"requested_frequency": {"min": optional_number(None), "max": optional_number(None)}, "governor": "Unknown"},
    "kill_request_user": "",
    "statistics": {"CPU": {"actual_frequency": 0}, "energy": {"consumed": optional_number(0)}},
}
# Slurm shows these as a base state and a flag.
_STATES_WITH_FLAG = {"REQUEUED": ["PENDING", "REQUEUED"], "RESIZING": ["RUNNING", "RESIZING"]}


def _dump_cpu_time(milliseconds: int) -> JsonObject:
    return {"seconds": milliseconds // 1000, "microseconds": milliseconds % 1000 * 1000}


def _dump_durations(row: AccountingRow) -> JsonObject:
    return {
        "elapsed": row.elapsed,
        "suspended": row.suspended,
        "system": _dump_cpu_time(row.total_usage("system")),
        "total": _dump_cpu_time(row.total_usage("cpu")),
        "user": _dump_cpu_time(row.total_usage("user")),
    }


def _dump_usage(row: AccountingRow, quantities: dict[str, str]) -> JsonObject:
    measured = {name: quantity for name, quantity in quantities.items() if quantity in row.usage}

    def amounts(statistic: str) -> list[JsonObject]:
        return dump_tres({name: usage_amount(row, quantity, statistic) for name, quantity in measured.items()})

    def extremes(statistic: str, places: list[TaskValue]) -> list[JsonObject]:
        pairs = zip(amounts(statistic), places, strict=True)
        return [amount | {"task": place.task, "node": place.node} for amount, place in pairs]

    all_stats = [row.usage[quantity] for quantity in measured.values()]
    return {
        "max": extremes("Max", [stats.high for stats in all_stats]),
        "min": extremes("Min", [stats.low for stats in all_stats]),
        "average": amounts("Ave"),
        "total": amounts("Tot"),
    }


def _dump_files(row: AccountingRow) -> JsonObject:
    """The names of the three streams' files, both as patterns and expanded."""
    files = field_values(row, SACCT_FIELDS, _FILES)
    for stream in _FILES:
        files[f"{stream}_expanded"] = bytes_to_text(row.view.expanded_path(getattr(row.record.spec, stream)))
    return files


def _dump_step(row: AccountingRow, view: StepView) -> JsonObject:
    return {
        **_STEP_UNSET,
        "exit_code": dump_exit_code(row.exit),
        "nodes": {"count": view.node_count, "range": view.node_list, "list": view.step.nodes},
        "state": [view.state],
        "step": {"id": SACCT_FIELDS["JobIDRaw"].get(row), "name": view.name, **_dump_files(row)},
        "submit_line": bytes_to_text(view.step.spec.submit_line),
        "task": {"distribution": view.distribution},
        "tasks": {"count": view.task_count},
        "time": {
            **_dump_durations(row),
            "start": optional_number(row.start),
            "end": optional_number(row.end),
            "limit": limit_in_minutes(view.step.spec.time_limit),
        },
        "tres": {
            "requested": _dump_usage(row, USAGE_IN),
            "consumed": _dump_usage(row, USAGE_OUT),
            "allocated": _dump_counts(row.allocated_tres),
        },
    }


def _dump_counts(counts: TresCounts) -> list[JsonObject]:
    """In the order of their ids, and then those that have none."""
    return sorted(dump_tres(counts), key=lambda item: item["id"] or inf)


def _dump_job(row: AccountingRow) -> JsonObject:
    view = row.job_view
    job = row.job
    spec = job.spec
    state = accounted_state(job)
    request = view.request_with_defaults
    return {
        **_JOB_UNSET,
        **field_values(row, SACCT_FIELDS, _PLAIN),
        **_dump_files(row),
        "array": {
            "job_id": job.array_id,
            "limits": {"max": {"running": {"tasks": spec.array_throttle}}},
            "task_id": optional_number(view.task),
            "task": view.task_list if view.task is None else "",
        },
        "association": {
            "account": spec.account,
            "cluster": view.context.cluster_name,
            "partition": "",
            "user": view.user,
            "id": spec.association,
        },
        "comment": {"administrator": spec.admin_comment, "job": spec.comment, "system": view.system_comment},
        "container": SACCT_FIELDS["Container"].text(row),
        "derived_exit_code": dump_exit_code(job.derived_exit),
        "exit_code": dump_exit_code(row.exit),
        "flags": _start_flags(job),
        "het": {"job_id": job.het_id, "job_offset": optional_number(job.het_offset)},
        "hold": bool(job.held),
        "job_id": job.id,
        "kill_request_user": "" if job.cancelled_by is None else user_name(job.cancelled_by),
        "nodes": SACCT_FIELDS["NodeList"].text(row),
        "priority": optional_number(job.priority),
        "required": {
            "CPUs": view.minimum.cpus,
            "memory_per_cpu": optional_number(request.mem_per_cpu),
            "memory_per_node": optional_number(request.mem_per_node),
        },
        "reservation": {"id": 0, "name": job.reservation, "requested": spec.reservation},
        "segment_size": request.segment_size,
        "state": {"current": _STATES_WITH_FLAG.get(state, [state]), "reason": accounted_reason(job)},
        "steps": [],
        "time": {
            **_dump_durations(row),
            "eligible": int(view.eligible_time),
            "end": int(row.end),
            "limit": limit_in_minutes(job.time_limit),
            "planned": optional_number(row.waited),
            "start": int(row.start),
            "submission": int(job.submit_time),
        },
        "tres": {"allocated": _dump_counts(row.allocated_tres), "requested": _dump_counts(view.requested_tres)},
        "wckey": {"wckey": spec.wckey, "flags": []},
    }


def _start_flags(job: Job) -> list[str]:
    if not job.placement:
        return ["START_RECEIVED"]
    return ["STARTED_ON_BACKFILL" if job.backfilled else "STARTED_ON_SCHEDULE", "START_RECEIVED"]


def dump_job_history(rows: list[AccountingRow]) -> JsonObject:
    """The rows of a job's steps must follow the row of the job."""
    jobs: list[JsonObject] = []
    for row in rows:
        if row.step_view:
            jobs[-1]["steps"].append(_dump_step(row, row.step_view))
        else:
            jobs.append(_dump_job(row))
    return {"jobs": jobs}
