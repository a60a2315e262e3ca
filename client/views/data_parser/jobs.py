"""The jobs and steps that the controller holds."""

from collections.abc import Callable

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import (
    JsonObject,
    bytes_to_text,
    dump_exit_code,
    field_values,
    limit_in_minutes,
    limit_number,
    optional_number,
)
from batchyard.client.views.fields.job import JOB_FIELDS, STEP_FIELDS
from batchyard.client.views.job_selection import state_flag
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import format_gres_detail
from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.partition_defaults import names_memory
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.sluid import original_sluid
from batchyard.sched.model.step import step_label

_NO_VAL = 2**32 - 2  # what Slurm puts in a plain integer that is not set

# These tables give the field of the text output behind each key of JSON. First come the values that are plain.
_JOB_PLAIN = {
    "account": "Account",
    "admin_comment": "admin_comment",
    "allocating_node": "AllocNodes",
    "batch_features": "BatchFeatures",
    "batch_host": "ScriptHost",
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
    "memory_per_tres": "mem-per-tres",
    "name": "Name",
    "network": "Network",
    "nice": "Nice",
    "nodes": "NodeList",
    "partition": "Partition",
    "prefer": "Prefer",
    "qos": "QOS",
    "required_nodes": "ReqNodes",
    "restart_cnt": "RestartCnt",
    "resv_name": "Reservation",
    "scheduled_nodes": "SchedNodes",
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
    "minimum_cpus_per_node": "MinCpus",
    "node_count": "NumNodes",
    "pre_sus_time": "SecsPreSuspend",
    "priority": "PriorityLong",
    "sockets_per_node": "Sockets",
    "tasks": "NumTasks",
    "tasks_per_node": "NTPerNode",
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
    "last_sched_evaluation": "LastSchedEval",
    "preempt_time": "PreemptTime",
    "preemptable_time": "PreemptEligibleTime",
    "resize_time": "ResizeTime",
    "start_time": "StartTime",
    "submit_time": "SubmitTime",
    "suspend_time": "SuspendTime",
    "tasks_per_tres": "NtasksPerTRES",
}
# Slurm's keys for what batchyard lacks, with the values that mean "not set". Programs index them without a check.
_JOB_UNSET: JsonObject = {
    **dict.fromkeys(("burst_buffer", "burst_buffer_state", "cluster_features", "container_type"), ""),
    **dict.fromkeys(("federation_origin", "federation_siblings_active", "federation_siblings_viable"), ""),
    **dict.fromkeys(("cron", "mcs_label", "selinux_context"), ""),
    **dict.fromkeys(("core_spec", "memory_update_delay", "memory_update_margin", "sockets_per_board"), 0),
    **dict.fromkeys(("delay_boot", "max_cpus", "tasks_per_board"), optional_number(0)),
    **{f"cpu_frequency_{name}": optional_number(None) for name in ("minimum", "maximum", "governor")},
    "priority_by_partition": [],
    "profile": ["NOT_SET"],
    "reboot": False,
    "shared": [],
    "thread_spec": 32766,
}
_JOB_FLAGS: dict[str, Callable[[Job], object]] = {
    "KILL_INVALID_DEPENDENCY": lambda job: job.spec.kill_on_invalid_dependency,
    "NO_KILL_INVALID_DEPENDENCY": lambda job: job.spec.kill_on_invalid_dependency is False,
    "GRES_BINDING_ENFORCED": lambda job: "enforce-binding" in job.spec.request.gres_flags,
    "SPREAD_JOB": lambda job: job.spec.request.spread,
    "PREFER_MINIMUM_NODE_COUNT": lambda job: job.spec.request.use_min_nodes,
    "EXACT_TASK_COUNT_REQUESTED": lambda job: job.spec.request.ntasks,
    "EXACT_CPU_COUNT_REQUESTED": lambda job: job.spec.request.cpus_per_task,
    "GRES_BINDING_DISABLED": lambda job: "disable-binding" in job.spec.request.gres_flags,
    "HETEROGENEOUS_JOB": lambda job: job.het_id,
    "EXACT_MEMORY_REQUESTED": lambda job: names_memory(job.spec.request),
    "DEPENDENT": lambda job: job.unmet_dependencies.items,
}
_STEP_PLAIN = {
    "cluster": "Cluster",
    "container": "Container",
    "container_id": "ContainerID",
    "container_type": "ContainerType",
    "name": "StepName",
    "network": "Network",
    "nodes": "Nodes",
    "number_cpus": "NumCPUs",
    "number_tasks": "NumTasks",
    "partition": "Partition",
    "reserved_ports": "ResvPort",
    "sluid": "SLUID",
    "stderr": "STDERR",
    "stdin": "STDIN",
    "stdout": "STDOUT",
    "stderr_expanded": "ExpandedStdErr",
    "stdin_expanded": "ExpandedStdIn",
    "stdout_expanded": "ExpandedStdOut",
    "user": "UserName",
}
_STEP_TRES = {"allocation": "tres-alloc", "binding": "tres-bind", "frequency": "tres-freq"}
_STEP_TRES_PER = {
    "cpu": "cpus-per-tres",
    "memory": "mem-per-tres",
    "step": "tres-per-step",
    "node": "tres-per-node",
    "socket": "tres-per-socket",
    "task": "tres-per-task",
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


def _node_sharing(view: JobView) -> str:
    if view.exclusive == "NODE":
        return "RESERVED"
    return "AVAILABLE" if view.oversubscribe == "YES" else "ONE_ROW"


def _dump_job_resources(view: JobView) -> JsonObject | None:
    placement = view.job.placement
    if not placement:
        return None
    allocations = [_dump_node_allocation(index, allocation, view.context) for index, allocation in enumerate(placement)]
    return {
        "select_type": [name.upper() for name in view.context.configuration.settings.select_parameters],
        "nodes": {
            "count": len(placement),
            "select_type": [_node_sharing(view)],
            "list": view.node_list,
            "whole": view.exclusive == "NODE",
            "allocation": allocations,
        },
        "cpus": view.cpu_count,
        "threads_per_core": optional_number(view.request.threads_per_core or None),
    }


def _state_and_flags(view: JobView) -> list[str]:
    job = view.job
    words = ["PENDING", "REQUEUED"] if job.state is JobState.REQUEUED else [job.state.value]
    if job.completing:
        words.append("COMPLETING")
    elif flag := state_flag(job):
        words.append(flag)
    if job.configuring:
        words.append("CONFIGURING")
    return words


def _dump_billing(view: JobView) -> JsonObject:
    """Unlike the other optional numbers, it may have a fraction."""
    if not view.job.placement:
        return optional_number(None) | {"number": 0.0}
    billing = view.cpu_count if view.job.billing is None else view.job.billing
    return optional_number(billing) | {"number": float(billing)}


def _dump_job(view: JobView) -> JsonObject:
    job = view.job
    spec = job.spec
    request = view.request_with_defaults
    return {
        **_JOB_UNSET,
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
        "association_id": spec.association,
        "billable_tres": _dump_billing(view),
        "batch_flag": view.is_batch,
        "contiguous": request.contiguous,
        "derived_exit_code": dump_exit_code(job.derived_exit),
        "exit_code": dump_exit_code(JOB_FIELDS["exit_code"].get(view)),
        "devices": JOB_FIELDS["Devices"].get(view),
        "selectors": request.select,
        "flags": [flag for flag, applies in _JOB_FLAGS.items() if applies(job)],
        "gres_detail": [format_gres_detail(allocation.gres) for allocation in job.placement if allocation.gres],
        "hold": bool(job.held),
        "job_resources": _dump_job_resources(view),
        "job_size_str": [format_ids(request.node_counts)] if request.node_counts else [],
        "job_state": _state_and_flags(view),
        "mail_type": [kind.upper() for kind in spec.mail_types],
        "mail_user": spec.mail_user or view.user,
        "max_nodes": optional_number(0 if job.placement else JOB_FIELDS["MaxNodes"].get(view)),
        "maximum_switch_wait_time": spec.switch_wait or 0,
        "memory_per_cpu": optional_number(request.mem_per_cpu),
        "memory_per_node": optional_number(request.mem_per_node),
        "minimum_tmp_disk_per_node": optional_number(request.tmp_disk),
        "requeue": bool(spec.requeue),
        "required_switches": request.switches,
        "segment_size": request.segment_size,
        "state_description": "" if view.reason == job.reason else view.reason,
        "state_reason": job.reason,
        "step_id": {
            "sluid": original_sluid(job),
            "job_id": optional_number(job.id),
            "step_het_component": optional_number(None),
            "step_id": "entire",
        },
        "tasks_per_core": limit_number(request.ntasks_per_core),
        "tasks_per_socket": limit_number(request.ntasks_per_socket),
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
    """The body of `squeue --only-job-state --json`, which has an item for each array task."""
    tasks = [task for view in views for task in view.split_by_task()]
    return {"jobs": [{"job_id": task.label, "state": _state_and_flags(task)} for task in tasks]}


def _dump_step(view: StepView) -> JsonObject:
    step = view.step
    task = view.parent.task
    return {
        **field_values(view, STEP_FIELDS, _STEP_PLAIN),
        "array": {"job_id": view.parent.job.array_id, "task_id": _NO_VAL if task is None else task},
        "cpu": {"frequency": dict.fromkeys(("min", "max", "governor"), optional_number(None))},
        "id": f"{step.job}.{step_label(step.id)}",
        "srun": {"host": step.spec.srun_host, "pid": step.spec.srun_pid},
        "state": [view.state],
        "submit_line": bytes_to_text(step.spec.submit_line),
        "task": {"distribution": view.distribution},
        "time": {
            "running": optional_number(view.elapsed),
            "start": optional_number(step.start_time),
            "limit": limit_in_minutes(step.spec.time_limit),
        },
        "tres": {"per": field_values(view, STEP_FIELDS, _STEP_TRES_PER), **field_values(view, STEP_FIELDS, _STEP_TRES)},
    }


def dump_steps(views: list[StepView], context: ViewContext) -> JsonObject:
    return {"steps": list(map(_dump_step, views)), "last_update": optional_number(context.now)}
