"""The fields of the jobs and steps in the queue, for squeue and `scontrol show`."""

from collections.abc import Callable
from math import ceil
from typing import Any

from batchyard.client.views.field import NULL, Field, FieldTable, TimeField, duration_field, time_field, unset_field
from batchyard.client.views.job_selection import JOB_STATE_CODES
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import format_devices_by_node
from batchyard.conf.values import hostlist
from batchyard.conf.values.gres import format_gres, format_licenses, gpu_count
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.job import TOP_PRIORITY, Exit, JobState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.sluid import original_sluid
from batchyard.sched.model.step import step_label, step_number
from batchyard.sched.model.tres import TresCounts

# The fields that differ between the pending tasks of one array. squeue formats all others once for the whole array.
PER_TASK_FIELDS = ("JobArrayID", "ArrayTaskID", "STDERR", "STDIN", "STDOUT")

_STATES_WITH_REASON = ("PENDING", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY")


class _EndTimeField(TimeField[JobView], frozen=True):
    """A job that has started with no time limit has the end NONE in squeue, and not one that is unknown."""

    def text(self, row: JobView) -> str:
        if row.job.start_time and not row.end_time:
            return "NONE"
        return super().text(row)


def _request_field(
    name: str, get: Callable[[ResourceRequest], str], unset: str = "N/A", letter: str = ""
) -> Field[Any]:
    """A field that jobs and steps both have, and that shows a part of their request."""
    heading = name.upper().replace("-", "_")
    return Field(name, heading, lambda view: get(view.request), letter, unset)


def container_location(view: JobView | StepView) -> bytes:
    """The bundle, as in Slurm, or else the image."""
    if not view.container:
        return b""
    return view.container.bundle or view.container.image


def _container_id(view: JobView | StepView) -> str:
    """From --container-id, or else from --container-name."""
    if not view.container:
        return ""
    return view.container.id or view.container.name


def _cpus_per_tres(request: ResourceRequest) -> str:
    return f"gres/gpu:{request.cpus_per_gpu}" if request.cpus_per_gpu else ""


def _mem_per_tres(request: ResourceRequest) -> str:
    return "" if request.mem_per_gpu is None else f"gres/gpu:{request.mem_per_gpu}"


def _tres_per_task(request: ResourceRequest) -> str:
    """The value of --tres-per-task, or else its equivalent of --cpus-per-task and --gpus-per-task."""
    if request.tres_per_task:
        return request.tres_per_task
    cpus = f"cpu={request.cpus_per_task}" if request.cpus_per_task else ""
    gres = format_gres(request.gres_per_task, "=")
    return ",".join(filter(None, (cpus, gres)))


def _tres_per_step(request: ResourceRequest) -> str:
    """The step's --gpus, after the CPUs that --cpus-per-gpu gives them."""
    cpus = ceil(gpu_count(request.gres_per_job) * request.cpus_per_gpu)
    cpu_text = f"cpu:{cpus}" if cpus else ""
    return ",".join(filter(None, (cpu_text, format_gres(request.gres_per_job))))


def _tres_text(view: JobView | StepView, counts: TresCounts) -> str:
    return view.context.display.sizes.tres(counts)


def _size_text(view: JobView, mib: int | None) -> str | None:
    return None if mib is None else view.context.display.sizes.size(mib)


def _requested_memory(view: JobView) -> int:
    """The amount in whichever of the three memory options was given, or was filled in by default."""
    request = view.request_with_defaults
    return request.mem_per_node or request.mem_per_cpu or request.mem_per_gpu or 0


def _memory_per_node(view: JobView) -> str | None:
    """scontrol shows exactly one of MinMemoryCPU, MinMemoryTRES and MinMemoryNode."""
    request = view.request_with_defaults
    if request.mem_per_cpu is not None or request.mem_per_gpu is not None:
        return None
    return _size_text(view, request.mem_per_node or 0)


def _priority_order(view: JobView) -> tuple[int, int, int]:
    """Jobs that show the same priority are sorted as the scheduler orders them."""
    return view.job.priority, *view.job.priority_key


def _first_node_order(view: JobView) -> object:
    return hostlist.sort_key(view.job.placement[0].node) if view.job.placement else None


def _nodes_or_reason(view: JobView) -> str:
    return f"({view.reason})" if view.job.shown_state in _STATES_WITH_REASON else view.node_list


def _accrue_time(view: JobView) -> float:
    return view.eligible_time if view.job.accrue_time is None else view.job.accrue_time


def _last_evaluation(view: JobView) -> float:
    """The scheduler looks at a job when something changes for it. These are the changes whose times are recorded."""
    job = view.job
    return max(job.submit_time, job.eligible_time, job.start_time)


def _executing_host(view: JobView) -> str:
    """The host of the job's script, or else that of its srun or salloc."""
    return view.batch_host if view.is_batch or not view.job.placement else view.job.spec.submit_host


def _exit(view: JobView) -> Exit:
    """A job that was requeued shows how its last run ended, until it starts again."""
    return view.job.previous_exit if view.job.state is JobState.PENDING else view.job.exit


def _pending_time(view: JobView) -> int:
    until = view.job.start_time or view.context.now
    return int(until - view.job.submit_time)


def _time_left(view: JobView) -> int | None:
    return view.job.time_limit - view.elapsed if view.job.time_limit else None


def _max_nodes(view: JobView) -> int:
    """Without a maximum of its own, a job may have a node for each of its tasks."""
    if view.job.placement:
        return view.node_count
    return max(view.node_count, view.request.max_nodes or view.minimum.tasks)


def _node_range(view: JobView) -> str:
    return str(view.node_count) if view.job.placement else f"{view.node_count}-{_max_nodes(view)}"


def _sorted_nodes(names: tuple[str, ...]) -> str:
    return hostlist.compress(sorted(names, key=hostlist.sort_key))


def _counts_or_stars(*counts: int) -> str:
    return ":".join(str(count or "*") for count in counts)


def _socket_core_thread(view: JobView) -> str:
    request = view.request
    return _counts_or_stars(request.sockets_per_node, request.cores_per_socket, request.threads_per_core)


def _tasks_per_level(view: JobView) -> str:
    """The tasks per node, board, socket and core."""
    request = view.request
    return f"{request.ntasks_per_node}:0:{_counts_or_stars(request.ntasks_per_socket, request.ntasks_per_core)}"


def _switches(view: JobView) -> str:
    if not view.request.switches:
        return ""
    return f"{view.request.switches}@{format_duration(view.job.spec.switch_wait or 0)}"


def _mail_user(view: JobView) -> str:
    """Mail goes to the job's owner unless another user is named."""
    spec = view.job.spec
    if spec.mail_user:
        return spec.mail_user
    return view.user if spec.mail_types else ""


JOB_FIELDS: FieldTable[JobView] = FieldTable(
    Field("Account", "ACCOUNT", lambda v: v.job.spec.account, "a"),
    time_field("AccrueTime", "ACCRUE_TIME", _accrue_time),
    Field("admin_comment", "ADMIN_COMMENT", lambda v: v.job.spec.admin_comment),
    Field("AllocNodes", "ALLOC_NODES", lambda v: v.job.spec.submit_host),
    Field("AllocSID", "ALLOC_SID", lambda v: v.job.spec.submit_session),
    Field("ArrayJobID", "ARRAY_JOB_ID", lambda v: v.job.array_id or v.job.id, "F"),
    Field("ArrayTaskID", "ARRAY_TASK_ID", lambda v: v.task_list, "K", "N/A", order=lambda v: v.task),
    Field("AssocID", "ASSOC_ID", lambda v: v.job.spec.association),
    Field("BatchFlag", "BATCH_FLAG", lambda v: int(v.is_batch)),
    Field("BatchHost", "EXEC_HOST", _executing_host, "B", "n/a"),
    unset_field("BoardsPerNode", "BOARDS_PER_NODE", "0"),
    unset_field("BurstBuffer", "BURST_BUFFER"),
    unset_field("BurstBufferState", "BURST_BUFFER_STATE"),
    Field("Cluster", "CLUSTER", lambda v: v.context.cluster_name),
    unset_field("ClusterFeature", "CLUSTER_FEATURES"),
    Field("Command", "COMMAND", lambda v: v.job.spec.command, "o"),
    Field("Comment", "COMMENT", lambda v: v.job.spec.comment, "k"),
    Field("Container", "CONTAINER", container_location),
    Field("ContainerID", "CONTAINERID", _container_id),
    unset_field("ContainerType", "CONTAINERTYPE"),
    Field("Contiguous", "CONTIGUOUS", lambda v: int(v.request.contiguous), "O"),
    Field("Cores", "CORES_PER_SOCKET", lambda v: v.request.cores_per_socket or None, "I", "*"),
    unset_field("CoreSpec", "CORE_SPEC", "N/A", "X"),
    Field("cpus-per-task", "CPUS_PER_TASK", lambda v: v.request.cpus_per_task or 1, aliases=("CPUsPerTask",)),
    _request_field("cpus-per-tres", _cpus_per_tres),
    unset_field("CronJob", "CRON_JOB", "No"),
    time_field("Deadline", "DEADLINE", lambda v: v.job.spec.deadline),
    unset_field("DelayBoot", "DELAY_BOOT", "0:00"),
    Field("Dependency", "DEPENDENCY", lambda v: v.dependency, "E"),
    Field("DerivedEC", "DERIVED_EC", lambda v: v.job.derived_exit),
    time_field("EligibleTime", "ELIGIBLE_TIME", lambda v: v.eligible_time),
    _EndTimeField("EndTime", "END_TIME", lambda v: v.end_time or None, "e", "N/A"),
    Field("Exclusive", "EXCLUSIVE", lambda v: v.exclusive),
    Field("ExcNodes", "EXC_NODES", lambda v: _sorted_nodes(v.request.exclude), "x", ""),
    Field("exit_code", "EXIT_CODE", _exit),
    Field("Feature", "FEATURES", lambda v: v.request.constraint, "f"),
    Field("GroupID", "GROUP", lambda v: v.job.owner.gid, "G"),
    Field("GroupName", "GROUP", lambda v: v.group, "g"),
    Field("HetJobID", "HET_JOB_ID", lambda v: v.job.het_id or None, unset="N/A"),
    Field("HetJobIDSet", "HET_JOB_ID_SET", lambda v: format_ids(v.job.het_ids), unset="N/A"),
    Field("HetJobOffset", "HET_JOB_OFFSET", lambda v: v.job.het_offset, unset="N/A"),
    Field("JobArrayID", "JOBID", lambda v: v.label, "i", show=str, order=lambda v: v.id_order),
    Field("JobID", "JOBID", lambda v: v.job.id, "A"),
    time_field("LastSchedEval", "LAST_SCHED_EVAL", _last_evaluation),
    Field("Licenses", "LICENSES", lambda v: v.licenses, "W"),
    Field("LicensesAlloc", "LICENSES_ALLOC", lambda v: format_licenses(v.job.licenses)),
    Field("MaxCPUs", "MAX_CPUS", lambda v: v.cpu_count),
    Field("MaxNodes", "MAX_NODES", _max_nodes),
    unset_field("MCSLabel", "MCSLABEL"),
    _request_field("mem-per-tres", _mem_per_tres),
    Field("MinCpus", "MIN_CPUS", lambda v: v.min_cpus_per_node, "c"),
    Field("MinMemory", "MIN_MEMORY", lambda v: _size_text(v, _requested_memory(v)), "m", order=_requested_memory),
    duration_field("MinTime", "TIME_MIN", lambda v: v.job.spec.time_min or None, unset="0:00"),
    Field(
        "MinTmpDisk",
        "MIN_TMP_DISK",
        lambda v: _size_text(v, v.request.tmp_disk),
        "d",
        order=lambda v: v.request.tmp_disk,
    ),
    Field("Name", "NAME", lambda v: v.job.spec.name, "j"),
    Field("Network", "NETWORK", lambda v: v.job.spec.network),
    Field("Nice", "NICE", lambda v: v.job.spec.nice, "y"),
    Field("NodeList", "NODELIST", lambda v: v.node_list, "N", "", order=_first_node_order),
    unset_field("NTPerBoard", "NTASKS_PER_BOARD", "0"),
    Field("NTPerCore", "NTASKS_PER_CORE", lambda v: v.request.ntasks_per_core or None, unset="N/A"),
    Field("NTPerNode", "NTASKS_PER_NODE", lambda v: v.request.ntasks_per_node),
    Field("NTPerSocket", "NTASKS_PER_SOCKET", lambda v: v.request.ntasks_per_socket or None, unset="N/A"),
    Field("NumCPUs", "CPUS", lambda v: v.cpu_count, "C"),
    Field("NumNodes", "NODES", lambda v: v.node_count, "D"),
    Field("NumTasks", "TASKS", lambda v: v.task_count),
    unset_field("Origin", "ORIGIN", "NA"),
    unset_field("OriginRaw", "ORIGIN_RAW", "NA"),
    Field("OverSubscribe", "OVER_SUBSCRIBE", lambda v: v.oversubscribe, "h"),
    Field("Partition", "PARTITION", lambda v: v.partition, "P"),
    Field("PendingTime", "PENDING_TIME", _pending_time),
    time_field("PreemptTime", "PREEMPT_TIME", lambda v: v.job.preempt_time),
    Field("Prefer", "PREFER", lambda v: v.request.prefer),
    Field(
        "Priority",
        "PRIORITY",
        lambda v: v.job.priority / TOP_PRIORITY,
        "p",
        show="{:.14f}".format,
        order=_priority_order,
    ),
    Field("PriorityLong", "PRIORITY", lambda v: v.job.priority, "Q", order=_priority_order),
    unset_field("Profile", "PROFILE", "NotSet"),
    Field("QOS", "QOS", lambda v: v.job.spec.qos, "q"),
    Field("Reason", "REASON", lambda v: v.reason, "r"),
    Field("ReasonList", "NODELIST(REASON)", _nodes_or_reason, "R", ""),
    unset_field("Reboot", "REBOOT", "0"),
    Field("ReqNodes", "REQ_NODES", lambda v: _sorted_nodes(v.request.nodelist), "n", ""),
    Field("ReqSwitch", "REQ_SWITCH", lambda v: v.request.switches),
    Field("Requeue", "REQUEUE", lambda v: int(bool(v.job.spec.requeue))),
    Field("Reservation", "RESERVATION", lambda v: v.job.spec.reservation or v.job.reservation, "v"),
    time_field("ResizeTime", "RESIZE_TIME", lambda v: v.job.resizes[-1].time if v.job.resizes else 0),
    Field("RestartCnt", "RESTART_COUNT", lambda v: v.job.run),
    Field("SchedNodes", "SCHEDNODES", lambda v: v.expected_nodes, "Y"),
    Field("SCT", "S:C:T", _socket_core_thread, "z"),
    Field("SegmentSize", "SEGMENT_SIZE", lambda v: v.request.segment_size or None, unset="N/A"),
    unset_field("SiblingsActive", "ACTIVE_SIBLINGS", "NA"),
    unset_field("SiblingsActiveRaw", "ACTIVE_SIBLINGS_RAW", "NA"),
    unset_field("SiblingsViable", "VIABLE_SIBLINGS", "NA"),
    unset_field("SiblingsViableRaw", "VIABLE_SIBLINGS_RAW", "NA"),
    Field("Sluid", "SLUID", lambda v: original_sluid(v.job), "s"),
    Field("Sockets", "SOCKETS_PER_NODE", lambda v: v.request.sockets_per_node or None, "H", "*"),
    unset_field("SPerBoard", "SOCKETS_PER_BOARD", "0"),
    time_field("StartTime", "START_TIME", lambda v: v.start_time, "S"),
    Field("State", "STATE", lambda v: v.state, "T"),
    Field("StateCompact", "ST", lambda v: JOB_STATE_CODES[v.state], "t"),
    Field("STDERR", "STDERR", lambda v: v.path(v.job.spec.stderr)),
    Field("STDIN", "STDIN", lambda v: v.path(v.job.spec.stdin)),
    Field("STDOUT", "STDOUT", lambda v: v.path(v.job.spec.stdout)),
    time_field("SubmitTime", "SUBMIT_TIME", lambda v: v.job.submit_time, "V"),
    Field("system_comment", "SYSTEM_COMMENT", lambda v: v.system_comment),
    Field("Threads", "THREADS_PER_CORE", lambda v: v.request.threads_per_core or None, "J", "*"),
    duration_field("TimeLeft", "TIME_LEFT", _time_left, "L"),
    duration_field("TimeLimit", "TIME_LIMIT", lambda v: v.job.time_limit or None, "l"),
    duration_field("TimeUsed", "TIME", lambda v: v.elapsed, "M"),
    Field("tres-alloc", "TRES_ALLOC", lambda v: _tres_text(v, v.allocated_tres or v.requested_tres)),
    Field("tres-bind", "TRES_BIND", lambda v: v.job.spec.tres_bind, unset="N/A"),
    Field("tres-freq", "TRES_FREQ", lambda v: v.job.spec.tres_freq, unset="N/A"),
    _request_field("tres-per-job", lambda request: format_gres(request.gres_per_job)),
    Field("tres-per-node", "TRES_PER_NODE", lambda v: v.gres_per_node, "b", "N/A", aliases=("Gres",)),
    _request_field("tres-per-socket", lambda request: format_gres(request.gres_per_socket)),
    _request_field("tres-per-task", _tres_per_task),
    Field("UserID", "UID", lambda v: v.job.owner.uid, "U"),
    Field("UserName", "USER", lambda v: v.user, "u", aliases=("User",)),
    duration_field("Wait4Switch", "WAIT4SWITCH", lambda v: v.job.spec.switch_wait or 0),
    Field("WCKey", "WCKEY", lambda v: v.job.spec.wckey, "w"),
    Field("WorkDir", "WORK_DIR", lambda v: v.job.spec.work_dir, "Z"),
    # Slurm lacks these.
    Field("Devices", "DEVICES", lambda v: format_devices_by_node(v.job.placement), is_extension=True),
    Field("Fallback", "FALLBACK", lambda v: ";".join(f"'{each}'" for each in v.request.select[1:]), is_extension=True),
    Field("GpuMem", "GPU_MEM", lambda v: _size_text(v, v.request.gpu_memory or None), is_extension=True),
    Field("Placement", "PLACEMENT", lambda v: v.request.placement, is_extension=True),
    Field("Select", "SELECT", lambda v: "".join(v.request.select[:1]), is_extension=True),
    # Only `scontrol show job` and JSON have these.
    duration_field("FallbackAfter", "", lambda v: v.job.spec.fallback_after or None),
    Field("Switches", "", _switches),
    Field("Scheduler", "", lambda v: v.scheduler),
    Field("GresFlags", "", lambda v: ",".join(v.request.gres_flags)),
    Field("AllocNode:Sid", "", lambda v: f"{v.job.spec.submit_host}:{v.job.spec.submit_session}"),
    Field("AllocTRES", "", lambda v: _tres_text(v, v.allocated_tres)),
    Field("Array", "", lambda v: v.job.array_id or None),
    Field("ArrayTaskThrottle", "", lambda v: v.job.spec.array_throttle or None),
    Field("BatchFeatures", "", lambda v: v.job.spec.batch_features),
    Field("ConsolidateSegments", "", lambda v: "Yes" if v.request.consolidate_segments else ""),
    time_field("EndTimeIfKnown", "", lambda v: v.end_time, unset="Unknown"),
    Field("ExpeditedRequeue", "", lambda v: "Yes" if v.job.spec.expedite else ""),
    Field("Extra", "", lambda v: v.job.spec.extra),
    Field("FailedNode", "", lambda v: v.job.failed_node),
    Field("Group", "", lambda v: f"{v.group}({v.job.owner.gid})"),
    Field("MailType", "", lambda v: ",".join(v.job.spec.mail_types).upper()),
    Field("MailUser", "", _mail_user),
    Field("MinMemoryCPU", "", lambda v: _size_text(v, v.request_with_defaults.mem_per_cpu)),
    Field("MinMemoryTRES", "", lambda v: _size_text(v, v.request_with_defaults.mem_per_gpu)),
    Field("MinMemoryNode", "", _memory_per_node),
    Field("NodeRange", "", _node_range),
    Field("NtasksPerN:B:S:C", "", _tasks_per_level),
    Field("NtasksPerTRES", "", lambda v: v.request.ntasks_per_gpu or None),
    Field("Owner", "", lambda v: f"{v.user}({v.job.owner.uid})"),
    time_field("PreemptEligibleTime", "", lambda v: v.preempt_eligible_time, unset="None"),
    Field("ReasonWord", "", lambda v: v.reason.replace(" ", "_")),
    Field(
        "ReqB:S:C:T", "", lambda v: f"0:0:{_counts_or_stars(v.request.cores_per_socket, v.request.threads_per_core)}"
    ),
    Field("ReqTRES", "", lambda v: _tres_text(v, v.requested_tres)),
    Field("ScriptHost", "", lambda v: v.batch_host),
    Field("SecsPreSuspend", "", lambda v: v.seconds_before_suspend),
    Field("SpreadSegments", "", lambda v: "Yes" if v.request.spread_segments else ""),
    Field("SubmitLine", "", lambda v: v.job.spec.submit_line),
    time_field("SuspendTime", "", lambda v: v.job.suspend_time, unset="None"),
)


def _step_order(view: StepView) -> tuple[tuple[int, int], bool, int]:
    """Sorts by job and then by step, with the batch step and the other special steps last."""
    return view.parent.id_order, not view.step.is_numbered, abs(step_number(view.step.id))


def _step_file(view: StepView, pattern: bytes) -> bytes:
    """Unlike sacct, squeue shows a step's file as it was given."""
    return view.expanded_path(pattern) if view.context.display.expand_patterns else pattern


def _step_id(view: StepView) -> str:
    """Unlike sacct, squeue and scontrol name a component of a heterogeneous job by its own id here."""
    return f"{view.step.job}.{step_label(view.step.id)}" if view.parent.job.het_id else view.label


STEP_FIELDS: FieldTable[StepView] = FieldTable(
    Field("ArrayJobID", "ARRAY_JOB_ID", lambda v: v.parent.job.array_id),
    Field("ArrayTaskID", "ARRAY_TASK_ID", lambda v: v.parent.task, unset="N/A"),
    Field("Cluster", "CLUSTER", lambda v: v.context.cluster_name),
    Field("Container", "CONTAINER", container_location),
    Field("ContainerID", "CONTAINERID", _container_id),
    unset_field("ContainerType", "CONTAINERTYPE"),
    unset_field("CPUFreq", "CPU_FREQ", "Unknown"),
    _request_field("cpus-per-tres", _cpus_per_tres, NULL),
    Field("JobID", "JOB_ID", lambda v: v.step.job),
    _request_field("mem-per-tres", _mem_per_tres, NULL),
    unset_field("Network", "NETWORK"),
    Field("Nodes", "NODELIST", lambda v: v.node_list, "N", aliases=("NodeList",)),
    Field("NumCPUs", "NUM_CPUS", lambda v: v.cpu_count),
    Field("NumTasks", "TASKS", lambda v: v.task_count, "A"),
    Field("Partition", "PARTITION", lambda v: v.parent.partition, "P"),
    Field("ResvPort", "RESERVED_PORTS", lambda v: format_ids(v.step.ports)),
    time_field("StartTime", "START_TIME", lambda v: v.step.start_time, "S"),
    Field("STDERR", "STDERR", lambda v: _step_file(v, v.step.spec.stderr), unset=""),
    Field("STDIN", "STDIN", lambda v: _step_file(v, v.step.spec.stdin), unset=""),
    Field("STDOUT", "STDOUT", lambda v: _step_file(v, v.step.spec.stdout), unset=""),
    Field("StepID", "STEPID", _step_id, "i", order=_step_order),
    Field("StepName", "NAME", lambda v: v.name, "j", aliases=("Name",)),
    Field("StepState", "STATE", lambda v: v.state),
    duration_field("TimeLimit", "TIME_LIMIT", lambda v: v.step.spec.time_limit or None, "l"),
    duration_field("TimeUsed", "TIME", lambda v: v.elapsed, "M"),
    Field("tres-alloc", "TRES_ALLOC", lambda v: _tres_text(v, v.allocated_tres)),
    Field("tres-bind", "TRES_BIND", lambda v: v.step.spec.tres_bind),
    Field("tres-freq", "TRES_FREQ", lambda v: v.step.spec.tres_freq),
    _request_field("tres-per-node", lambda request: format_gres(request.gres_per_node), NULL, "b"),
    _request_field("tres-per-socket", lambda request: format_gres(request.gres_per_socket), NULL),
    _request_field("tres-per-step", _tres_per_step, NULL),
    _request_field("tres-per-task", _tres_per_task, NULL),
    Field("UserID", "UID", lambda v: v.parent.job.owner.uid, "U"),
    Field("UserName", "USER", lambda v: v.parent.user, "u"),
    # Slurm lacks this.
    Field("Devices", "DEVICES", lambda v: format_devices_by_node(v.step.placement), is_extension=True),
    # Only `scontrol show step` has these.
    Field("Dist", "", lambda v: v.distribution if v.has_distribution else None),
    Field("ExpandedStdErr", "", lambda v: v.expanded_path(v.step.spec.stderr)),
    Field("ExpandedStdIn", "", lambda v: v.expanded_path(v.step.spec.stdin)),
    Field("ExpandedStdOut", "", lambda v: v.expanded_path(v.step.spec.stdout)),
    Field("NodeCount", "", lambda v: v.node_count),
    Field("SLUID", "", lambda v: original_sluid(v.parent.job)),
    Field("SrunHost:Pid", "", lambda v: f"{v.step.spec.srun_host or NULL}:{v.step.spec.srun_pid}"),
)
