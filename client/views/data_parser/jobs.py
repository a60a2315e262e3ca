"""The jobs and steps that the controller holds."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import (
    JsonObject,
    bytes_to_text,
    dump_exit_code,
    field_values,
    limit_in_minutes,
    optional_number,
)
from batchyard.client.views.fields.job import JOB_FIELDS, STEP_FIELDS
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import format_gres_detail
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.sluid import sluid
from batchyard.sched.model.step import step_label

# These tables give the field of the text output behind each key of JSON. First come the values that are plain.
_JOB_PLAIN = {
    "account": "Account",
    "admin_comment": "admin_comment",
    "allocating_node": "AllocNodes",
    "batch_host": "BatchHost",
    "cluster": "Cluster",
    "command": "Command",
    "comment": "Comment",
    "container": "Container",
    "container_id": "ContainerID",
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
    "het_job_id_set": "HetJobIDSet",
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
# These are optional numbers.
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
# These are optional numbers too, but Slurm gives 0 where the text has no value.
_JOB_NUMBERS_OR_ZERO = {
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


def _dump_sockets(allocation: NodeAllocation, node: NodeInfo | None) -> list[JsonObject]:
    """Which cores of each socket are allocated. The node is None if PrivateData hides it, or if it is gone."""
    if not node:
        return []
    hardware = node.conf.hardware
    core_count = hardware.sockets * hardware.cores_per_socket
    held_cores = {cpu * core_count // hardware.cpus for cpu in set_bits(allocation.resources.cpus)}
    sockets = []
    for socket in range(hardware.sockets):
        first_core = socket * hardware.cores_per_socket
        cores = [
            {"index": index, "status": ["ALLOCATED" if first_core + index in held_cores else "UNALLOCATED"]}
            for index in range(hardware.cores_per_socket)
        ]
        sockets.append({"index": socket, "cores": cores})
    return sockets


def _dump_node_allocation(index: int, allocation: NodeAllocation, context: ViewContext) -> JsonObject:
    return {
        "index": index,
        "name": allocation.node,
        "cpus": {"count": allocation.cpu_count, "used": 0, "ids": list(set_bits(allocation.resources.cpus))},
        "memory": {"used": 0, "allocated": allocation.resources.memory},
        "sockets": _dump_sockets(allocation, context.nodes.get(allocation.node)),
    }


def _dump_job_resources(view: JobView) -> JsonObject:
    placement = view.job.placement
    if not placement:
        return {}
    allocations = [_dump_node_allocation(index, allocation, view.context) for index, allocation in enumerate(placement)]
    return {
        "nodes": {"count": len(placement), "list": view.node_list, "allocation": allocations},
        "cpus": view.cpu_count,
    }


def _state_and_flags(view: JobView) -> list[str]:
    words = [view.job.state.value]
    if view.job.completing:
        words.append("COMPLETING")
    if view.job.configuring:
        words.append("CONFIGURING")
    return words


def _dump_job(view: JobView) -> JsonObject:
    job = view.job
    spec = job.spec
    request = view.request
    return {
        **field_values(view, JOB_FIELDS, _JOB_PLAIN),
        **{key: optional_number(JOB_FIELDS[name].get(view)) for key, name in _JOB_NUMBERS.items()},
        **{key: optional_number(JOB_FIELDS[name].get(view) or 0) for key, name in _JOB_NUMBERS_OR_ZERO.items()},
        "standard_input": bytes_to_text(view.path(spec.stdin)),
        "standard_output": bytes_to_text(view.path(spec.stdout)),
        "standard_error": bytes_to_text(view.path(spec.stderr)),
        "stdin_expanded": bytes_to_text(view.expanded_path(spec.stdin)),
        "stdout_expanded": bytes_to_text(view.expanded_path(spec.stdout)),
        "stderr_expanded": bytes_to_text(view.expanded_path(spec.stderr)),
        "array_task_id": optional_number(view.task),
        "array_task_string": view.task_list if view.task is None else "",
        "batch_flag": view.is_batch,
        "contiguous": request.contiguous,
        "derived_exit_code": dump_exit_code(job.derived_exit),
        "exit_code": dump_exit_code(job.exit),
        "devices": JOB_FIELDS["Devices"].get(view),
        "selectors": request.select,
        "flags": [],
        "gres_detail": [format_gres_detail(allocation.gres) for allocation in job.placement if allocation.gres],
        "hold": bool(job.held),
        "job_resources": _dump_job_resources(view),
        "job_state": _state_and_flags(view),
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


def dump_jobs(views: list[JobView], context: ViewContext) -> JsonObject:
    return {
        "jobs": list(map(_dump_job, views)),
        "last_backfill": optional_number(0),
        "last_update": optional_number(context.now),
    }


def dump_job_states(views: list[JobView]) -> JsonObject:
    """The body of `squeue --only-job-state --json`."""
    return {"jobs": [{"job_id": view.label, "state": _state_and_flags(view)} for view in views]}


def _dump_step(view: StepView) -> JsonObject:
    step = view.step
    return {
        **field_values(view, STEP_FIELDS, _STEP_PLAIN),
        "array": {"job_id": view.parent.job.array_id, "task_id": optional_number(view.parent.task)},
        "id": f"{step.job}.{step_label(step.id)}",
        "run_time": optional_number(view.elapsed),
        "srun": {"host": step.spec.srun_host, "pid": step.spec.srun_pid},
        "start_time": optional_number(step.start_time),
        "state": [view.state],
        "submit_line": bytes_to_text(step.spec.submit_line),
        "time_limit": limit_in_minutes(step.spec.time_limit),
        "tres": {"allocation": STEP_FIELDS["tres-alloc"].get(view)},
    }


def dump_steps(views: list[StepView], context: ViewContext) -> JsonObject:
    return {"steps": list(map(_dump_step, views)), "last_update": optional_number(context.now)}
