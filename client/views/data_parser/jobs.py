"""The jobs and steps that the controller holds."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import (
    JsonObject,
    decoded,
    exit_code,
    limit_in_minutes,
    optional_number,
)
from batchyard.client.views.field import FieldTable, R
from batchyard.client.views.fields.job import JOB_FIELDS
from batchyard.client.views.fields.step import STEP_FIELDS
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import format_gres_detail
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.filenames import sluid
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.step import step_label

# JSON's name for each field whose value it takes as it is, or as an empty string.
_JOB_PLAIN = {
    "account": "Account",
    "admin_comment": "admin_comment",
    "allocating_node": "AllocNodes",
    "batch_host": "BatchHost",
    "cluster": "Cluster",
    "command": "Command",
    "comment": "Comment",
    "cpus_per_tres": "cpus-per-tres",
    "current_working_directory": "WorkDir",
    "dependency": "Dependency",
    "excluded_nodes": "ExcNodes",
    "extra": "Extra",
    "failed_node": "FailedNode",
    "features": "Feature",
    "group_id": "GroupID",
    "group_name": "GroupName",
    "job_id": "JobID",
    "licenses": "Licenses",
    "licenses_allocated": "LicensesAlloc",
    "mail_user": "MailUser",
    "memory_per_tres": "mem-per-tres",
    "name": "Name",
    "nice": "Nice",
    "nodes": "NodeList",
    "partition": "Partition",
    "prefer": "Prefer",
    "qos": "QOS",
    "required_nodes": "ReqNodes",
    "restart_cnt": "RestartCnt",
    "resv_name": "Reservation",
    "scheduled_nodes": "SchedNodes",
    "state_reason": "Reason",
    "submit_line": "SubmitLine",
    "system_comment": "system_comment",
    "tres_alloc_str": "AllocTRES",
    "tres_bind": "tres-bind",
    "tres_freq": "tres-freq",
    "tres_per_job": "tres-per-job",
    "tres_per_node": "tres-per-node",
    "tres_per_socket": "tres-per-socket",
    "tres_per_task": "tres-per-task",
    "tres_req_str": "ReqTRES",
    "user_id": "UserID",
    "user_name": "UserName",
    "wckey": "WCKey",
}
# These are {set, infinite, number}.
_JOB_NUMBERS = {
    "cores_per_socket": "Cores",
    "cpus": "NumCPUs",
    "cpus_per_task": "cpus-per-task",
    "max_cpus": "MaxCPUs",
    "max_nodes": "MaxNodes",
    "minimum_cpus_per_node": "MinCpus",
    "node_count": "NumNodes",
    "pre_sus_time": "SecsPreSuspend",
    "priority": "PriorityLong",
    "sockets_per_node": "Sockets",
    "tasks": "NumTasks",
    "tasks_per_core": "NTPerCore",
    "tasks_per_node": "NTPerNode",
    "tasks_per_socket": "NTPerSocket",
    "tasks_per_tres": "NtasksPerTRES",
    "threads_per_core": "Threads",
}
# These too, but set to 0 where text has no value.
_JOB_ZEROED = {
    "accrue_time": "AccrueTime",
    "array_job_id": "Array",
    "array_max_tasks": "ArrayTaskThrottle",
    "deadline": "Deadline",
    "eligible_time": "EligibleTime",
    "end_time": "EndTime",
    "het_job_id": "HetJobID",
    "het_job_offset": "HetJobOffset",
    "preempt_time": "PreemptTime",
    "start_time": "StartTime",
    "submit_time": "SubmitTime",
    "suspend_time": "SuspendTime",
}
_STEP_PLAIN = {
    "cluster": "Cluster",
    "name": "StepName",
    "nodes": "Nodes",
    "partition": "Partition",
    "number_cpus": "NumCPUs",
    "number_tasks": "NumTasks",
    "user_id": "UserID",
    "user_name": "UserName",
}


def plain_values(row: R, table: FieldTable[R], names: dict[str, str]) -> JsonObject:
    values = ((key, table[name].value(row)) for key, name in names.items())
    return {
        key: "" if value is None else decoded(value) if isinstance(value, bytes) else value for key, value in values
    }


def _sockets(share: NodeAllocation, node: NodeInfo | None) -> list[JsonObject]:
    if not node:
        return []
    hardware = node.conf.hardware
    width, cores = hardware.cores_per_socket, hardware.sockets * hardware.cores_per_socket
    held = {cpu * cores // hardware.cpus for cpu in set_bits(share.resources.cpus)}

    def core(socket: int, index: int) -> JsonObject:
        return {"index": index, "status": ["ALLOCATED" if socket * width + index in held else "UNALLOCATED"]}

    return [{"index": at, "cores": [core(at, index) for index in range(width)]} for at in range(hardware.sockets)]


def _share(index: int, share: NodeAllocation, context: ViewContext) -> JsonObject:
    memory = share.resources.memory
    return {
        "index": index,
        "name": share.node,
        "cpus": {"count": share.cpu_count, "used": 0, "ids": list(set_bits(share.resources.cpus))},
        "memory": {"used": 0, "allocated": memory},
        "sockets": _sockets(share, context.nodes.get(share.node)),
    }


def _resources(view: JobView) -> JsonObject:
    if not (placement := view.job.placement):
        return {}
    allocation = [_share(*item, view.context) for item in enumerate(placement)]
    nodes = {"count": len(placement), "list": view.node_list, "allocation": allocation}
    return {"nodes": nodes, "cpus": view.cpu_count}


def _job(view: JobView) -> JsonObject:
    job, spec, request = view.job, view.job.spec, view.request
    files = {"input": spec.stdin, "output": spec.stdout, "error": spec.stderr}
    return {
        **plain_values(view, JOB_FIELDS, _JOB_PLAIN),
        **{key: optional_number(JOB_FIELDS[name].get(view)) for key, name in _JOB_NUMBERS.items()},
        **{key: optional_number(JOB_FIELDS[name].get(view) or 0) for key, name in _JOB_ZEROED.items()},
        **{f"standard_{name}": decoded(view.path(pattern)) for name, pattern in files.items()},
        **{
            f"std{name.removesuffix('put').removesuffix('or')}_expanded": decoded(view.expanded_path(pattern))
            for name, pattern in files.items()
        },
        "array_task_id": optional_number(view.task),
        "array_task_string": view.task_list if view.task is None else "",
        "batch_flag": view.is_batch,
        "contiguous": request.contiguous,
        "derived_exit_code": exit_code(job.derived_exit),
        "exit_code": exit_code(job.exit),
        "devices": JOB_FIELDS["Devices"].get(view),
        "selectors": request.select,
        "flags": [],
        "gres_detail": [format_gres_detail(share.gres) for share in job.placement if share.gres],
        "hold": bool(job.held),
        "job_resources": _resources(view),
        "job_state": _state(view),
        "mail_type": [kind.upper() for kind in spec.mail_types],
        "memory_per_cpu": optional_number(request.mem_per_cpu),
        "memory_per_node": optional_number(request.mem_per_node),
        "minimum_tmp_disk_per_node": optional_number(request.tmp_disk),
        "requeue": bool(spec.requeue),
        "state_description": "",
        "step_id": {"sluid": sluid(job), "job_id": optional_number(job.id)},
        "time_limit": limit_in_minutes(job.time_limit),
        "time_minimum": optional_number(spec.time_min // 60),
    }


def _state(view: JobView) -> list[str]:
    return [view.job.state.value, *["COMPLETING"] * view.job.completing, *["CONFIGURING"] * view.job.configuring]


def jobs(views: list[JobView], context: ViewContext) -> JsonObject:
    return {
        "jobs": list(map(_job, views)),
        "last_backfill": optional_number(0),
        "last_update": optional_number(context.now),
    }


def states(views: list[JobView]) -> JsonObject:
    return {"jobs": [{"job_id": view.label, "state": _state(view)} for view in views]}


def _step(view: StepView) -> JsonObject:
    step = view.step
    return {
        **plain_values(view, STEP_FIELDS, _STEP_PLAIN),
        "array": {"job_id": view.parent.job.array_id, "task_id": optional_number(view.parent.task)},
        "id": f"{step.job}.{step_label(step.id)}",
        "run_time": optional_number(view.elapsed),
        "srun": {"host": step.spec.srun_host, "pid": step.spec.srun_pid},
        "start_time": optional_number(step.start_time),
        "state": [view.state],
        "submit_line": decoded(step.spec.submit_line),
        "time_limit": limit_in_minutes(step.spec.time_limit),
        "tres": {"allocation": STEP_FIELDS["tres-alloc"].get(view)},
    }


def steps(views: list[StepView], context: ViewContext) -> JsonObject:
    return {"steps": list(map(_step, views)), "last_update": optional_number(context.now)}
