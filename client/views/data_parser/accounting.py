"""The history of jobs, each with its steps inside it."""

from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.context import user_name
from batchyard.client.views.data_parser.document import (
    JsonObject,
    decoded,
    exit_code,
    limit_in_minutes,
    optional_number,
    tres_list,
)
from batchyard.client.views.data_parser.jobs import plain_values
from batchyard.client.views.fields.accounting import ACCOUNTING_FIELDS
from batchyard.client.views.fields.usage import USAGE_IN, USAGE_OUT, amount
from batchyard.client.views.job_view import StepView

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


def _times(entry: AccountingRow) -> JsonObject:
    spent = {key: entry.total(quantity) for key, quantity in (("system", "system"), ("total", "cpu"), ("user", "user"))}
    return {
        "elapsed": entry.elapsed,
        "suspended": entry.suspended,
        **{key: {"seconds": value // 1000, "microseconds": value % 1000 * 1000} for key, value in spent.items()},
    }


def _usage(entry: AccountingRow, quantities: dict[str, str]) -> JsonObject:
    known = {name: quantity for name, quantity in quantities.items() if quantity in entry.usage}
    return {
        key: tres_list({name: amount(entry, quantity, statistic) for name, quantity in known.items()})
        for key, statistic in _STATISTICS.items()
    }


def _step(entry: AccountingRow, view: StepView) -> JsonObject:
    return {
        "exit_code": exit_code(entry.exit),
        "nodes": {"count": view.node_count, "range": view.node_list, "list": view.step.nodes},
        "state": [view.state],
        "step": {"id": ACCOUNTING_FIELDS["JobIDRaw"].get(entry), "name": view.name},
        "submit_line": decoded(view.step.spec.submit_line),
        "task": {"distribution": view.distribution},
        "tasks": {"count": view.task_count},
        "time": {**_times(entry), "start": optional_number(entry.start), "end": optional_number(entry.end)},
        "tres": {
            "requested": _usage(entry, USAGE_IN),
            "consumed": _usage(entry, USAGE_OUT),
            "allocated": tres_list(entry.allocated),
        },
    }


def _job(entry: AccountingRow) -> JsonObject:
    view, job, spec = entry.view, entry.job, entry.job.spec
    return {
        **plain_values(entry, ACCOUNTING_FIELDS, _PLAIN),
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
        "derived_exit_code": exit_code(job.derived_exit),
        "exit_code": exit_code(job.exit),
        "flags": ["STARTED_ON_BACKFILL" if job.backfilled else "STARTED_ON_SCHEDULE"] if view.scheduler else [],
        "hold": bool(job.held),
        "job_id": job.id,
        "kill_request_user": "" if job.cancelled_by is None else user_name(job.cancelled_by),
        "nodes": ACCOUNTING_FIELDS["NodeList"].text(entry),
        "priority": optional_number(job.priority),
        "required": {
            "CPUs": view.least.cpus,
            "memory_per_cpu": optional_number(view.request.mem_per_cpu),
            "memory_per_node": optional_number(view.request.mem_per_node),
        },
        "state": {"current": [job.state.value], "reason": job.reason},
        "steps": [],
        "time": {
            **_times(entry),
            "eligible": int(job.eligible_time),
            "end": int(entry.end),
            "limit": limit_in_minutes(job.time_limit),
            "planned": optional_number(entry.waited),
            "start": int(entry.start),
            "submission": int(job.submit_time),
        },
        "tres": {"allocated": tres_list(entry.allocated), "requested": tres_list(view.requested)},
        "wckey": {"wckey": spec.wckey, "flags": []},
    }


def jobs(entries: list[AccountingRow]) -> JsonObject:
    """The entries of a job's steps follow its own."""
    dumped: list[JsonObject] = []
    for entry in entries:
        if entry.step:
            dumped[-1]["steps"].append(_step(entry, entry.step))
        else:
            dumped.append(_job(entry))
    return {"jobs": dumped}
