"""The history of jobs, each with its steps inside it."""

from batchyard.client.views.accounting_row import AccountingRow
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

# The field of the text output behind each key of JSON.
_PLAIN = {
    "account": "Account",
    "allocation_nodes": "AllocNodes",
    "cluster": "Cluster",
    "constraints": "Constraints",
    "extra": "Extra",
    "failed_node": "FailedNode",
    "group": "Group",
    "name": "JobName",
    "partition": "Partition",
    "qos": "QOS",
    "restart_cnt": "Restarts",
    "sluid": "SLUID",
    "stderr": "StdErr",
    "stdin": "StdIn",
    "stdout": "StdOut",
    "submit_line": "SubmitLine",
    "user": "User",
    "working_directory": "WorkDir",
}
_STATISTICS = {"max": "Max", "min": "Min", "average": "Ave", "total": "Tot"}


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
    return {
        key: dump_tres({name: usage_amount(row, quantity, statistic) for name, quantity in measured.items()})
        for key, statistic in _STATISTICS.items()
    }


def _dump_step(row: AccountingRow, view: StepView) -> JsonObject:
    return {
        "exit_code": dump_exit_code(row.record.exit),
        "nodes": {"count": view.node_count, "range": view.node_list, "list": view.step.nodes},
        "state": [view.state],
        "step": {"id": SACCT_FIELDS["JobIDRaw"].get(row), "name": view.name},
        "submit_line": bytes_to_text(view.step.spec.submit_line),
        "task": {"distribution": view.distribution},
        "tasks": {"count": view.task_count},
        "time": {**_dump_durations(row), "start": optional_number(row.start), "end": optional_number(row.end)},
        "tres": {
            "requested": _dump_usage(row, USAGE_IN),
            "consumed": _dump_usage(row, USAGE_OUT),
            "allocated": dump_tres(view.allocated_tres),
        },
    }


def _dump_job(row: AccountingRow) -> JsonObject:
    view = row.job_view
    job = row.job
    spec = job.spec
    return {
        **field_values(row, SACCT_FIELDS, _PLAIN),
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
        "comment": {"administrator": spec.admin_comment, "job": spec.comment, "system": job.failure},
        "container": SACCT_FIELDS["Container"].text(row),
        "derived_exit_code": dump_exit_code(job.derived_exit),
        "exit_code": dump_exit_code(job.exit),
        "flags": _start_flags(job),
        "het": {"job_id": job.het_id, "job_offset": optional_number(job.het_offset)},
        "hold": bool(job.held),
        "job_id": job.id,
        "kill_request_user": "" if job.cancelled_by is None else user_name(job.cancelled_by),
        "nodes": SACCT_FIELDS["NodeList"].text(row),
        "priority": optional_number(job.priority),
        "required": {
            "CPUs": view.minimum.cpus,
            "memory_per_cpu": optional_number(view.request.mem_per_cpu),
            "memory_per_node": optional_number(view.request.mem_per_node),
        },
        "state": {"current": [job.state.value], "reason": job.reason},
        "steps": [],
        "time": {
            **_dump_durations(row),
            "eligible": int(job.eligible_time),
            "end": int(row.end),
            "limit": limit_in_minutes(job.time_limit),
            "planned": optional_number(row.waited),
            "start": int(row.start),
            "submission": int(job.submit_time),
        },
        "tres": {"allocated": dump_tres(view.allocated_tres), "requested": dump_tres(view.requested_tres)},
        "wckey": {"wckey": spec.wckey, "flags": []},
    }


def _start_flags(job: Job) -> list[str]:
    if not job.placement:
        return []
    return ["STARTED_ON_BACKFILL" if job.backfilled else "STARTED_ON_SCHEDULE"]


def dump_job_history(rows: list[AccountingRow]) -> JsonObject:
    """The rows of a job's steps must follow the row of the job."""
    jobs: list[JsonObject] = []
    for row in rows:
        if row.step_view:
            jobs[-1]["steps"].append(_dump_step(row, row.step_view))
        else:
            jobs.append(_dump_job(row))
    return {"jobs": jobs}
