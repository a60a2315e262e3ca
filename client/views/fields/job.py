"""The fields of a job in the queue, for squeue and `scontrol show job`."""

from batchyard.client.views.field import Field, FieldTable, duration_field, time_field, unset_field
from batchyard.client.views.job_view import JobView, per_resource
from batchyard.client.views.resources import format_devices_by_node
from batchyard.client.views.states import JOB_CODES
from batchyard.conf.values import hostlist
from batchyard.conf.values.gres import format_licenses
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.filenames import sluid
from batchyard.sched.model.job import TOP_PRIORITY

PER_TASK = ("JobArrayID", "ArrayTaskID", "STDERR", "STDIN", "STDOUT")  # the tasks of a pending array share all others
_EXPLAINED = ("PENDING", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY")


def _standing(view: JobView) -> tuple[int, int, int]:
    return view.job.priority, *view.job.priority_key


def _nodes_or_reason(view: JobView) -> str:
    return f"({view.job.reason})" if view.job.shown_state in _EXPLAINED else view.node_list


def _time_left(view: JobView) -> int | None:
    return view.job.time_limit - view.elapsed if view.job.time_limit else None


def _memory(view: JobView) -> int:
    return view.request.mem_per_node or view.request.mem_per_cpu or view.request.mem_per_gpu or 0


def _node_range(view: JobView) -> str:
    count = view.node_count
    return str(count) if view.job.placement else f"{count}-{max(count, view.request.max_nodes)}"


def _starred(*counts: int) -> str:
    return ":".join(str(count or "*") for count in counts)


def _shape(view: JobView) -> str:
    return _starred(view.request.sockets_per_node, view.request.cores_per_socket, view.request.threads_per_core)


def _task_shape(view: JobView) -> str:
    request = view.request
    return f"{request.ntasks_per_node}:0:{_starred(request.ntasks_per_socket, request.ntasks_per_core)}"


def _oversubscribe(view: JobView) -> str:
    if view.request.oversubscribe:
        return "YES"
    partitions = map(view.context.partitions_without_nodes.get, view.partition.split(","))
    return "OK" if any(each and each.oversubscribe.startswith("FORCE") for each in partitions) else "NO"


def _switches(view: JobView) -> str:
    return f"{view.request.switches}@{format_duration(view.job.spec.switch_wait or 0)}" * bool(view.request.switches)


def _size(view: JobView, mib: int | None) -> str | None:
    return None if mib is None else view.context.display.sizes.size(mib)


def _per(name: str) -> Field[JobView]:
    return Field(name, name.upper().replace("-", "_"), lambda v: per_resource(v.request)[name], unset="N/A")


JOB_FIELDS: FieldTable[JobView] = FieldTable(
    Field("Account", "ACCOUNT", lambda v: v.job.spec.account, "a"),
    time_field(
        "AccrueTime", "ACCRUE_TIME", lambda v: v.job.eligible_time if v.job.accrue_time is None else v.job.accrue_time
    ),
    Field("admin_comment", "ADMIN_COMMENT", lambda v: v.job.spec.admin_comment),
    Field("AllocNodes", "ALLOC_NODES", lambda v: v.job.spec.submit_host),
    Field("AllocSID", "ALLOC_SID", lambda v: v.job.spec.submit_session),
    Field("ArrayJobID", "ARRAY_JOB_ID", lambda v: v.job.array_id or v.job.id, "F"),
    Field("ArrayTaskID", "ARRAY_TASK_ID", lambda v: v.task_list, "K", "N/A", order=lambda v: v.task),
    Field("AssocID", "ASSOC_ID", lambda v: v.job.spec.association),
    Field("BatchFlag", "BATCH_FLAG", lambda v: int(v.is_batch)),
    Field("BatchHost", "EXEC_HOST", lambda v: v.batch_host, "B", "n/a"),
    unset_field("BoardsPerNode", "BOARDS_PER_NODE", "0"),
    unset_field("BurstBuffer", "BURST_BUFFER"),
    unset_field("BurstBufferState", "BURST_BUFFER_STATE"),
    Field("Cluster", "CLUSTER", lambda v: v.context.cluster_name),
    unset_field("ClusterFeature", "CLUSTER_FEATURES"),
    Field("Command", "COMMAND", lambda v: v.job.spec.command, "o"),
    Field("Comment", "COMMENT", lambda v: v.job.spec.comment, "k"),
    unset_field("Container", "CONTAINER"),
    unset_field("ContainerID", "CONTAINER_ID"),
    unset_field("ContainerType", "CONTAINER_TYPE"),
    Field("Contiguous", "CONTIGUOUS", lambda v: int(v.request.contiguous), "O"),
    Field("Cores", "CORES_PER_SOCKET", lambda v: v.request.cores_per_socket or None, "I", "*"),
    unset_field("CoreSpec", "CORE_SPEC", "N/A", "X"),
    Field("cpus-per-task", "CPUS_PER_TASK", lambda v: v.request.cpus_per_task or 1),
    _per("cpus-per-tres"),
    unset_field("CronJob", "CRON_JOB", "No"),
    time_field("Deadline", "DEADLINE", lambda v: v.job.spec.deadline),
    unset_field("DelayBoot", "DELAY_BOOT", "0:00"),
    Field("Dependency", "DEPENDENCY", lambda v: v.dependency, "E"),
    Field("DerivedEC", "DERIVED_EC", lambda v: v.job.derived_exit),
    time_field("EligibleTime", "ELIGIBLE_TIME", lambda v: v.job.eligible_time),
    time_field("EndTime", "END_TIME", lambda v: v.end_time, "e"),
    Field("Exclusive", "EXCLUSIVE", lambda v: v.exclusive),
    Field("ExcNodes", "EXC_NODES", lambda v: hostlist.compress(v.request.exclude), "x", ""),
    Field("exit_code", "EXIT_CODE", lambda v: v.job.exit),
    Field("Feature", "FEATURES", lambda v: v.request.constraint, "f"),
    Field("GroupID", "GROUP", lambda v: v.job.owner.gid, "G"),
    Field("GroupName", "GROUP", lambda v: v.group, "g"),
    unset_field("HetJobID", "HET_JOB_ID", "N/A"),
    unset_field("HetJobIDSet", "HET_JOB_ID_SET", "N/A"),
    unset_field("HetJobOffset", "HET_JOB_OFFSET", "N/A"),
    Field("JobArrayID", "JOBID", lambda v: v.label, "i", show=str, order=lambda v: v.position),
    Field("JobID", "JOBID", lambda v: v.job.id, "A"),
    unset_field("LastSchedEval", "LAST_SCHED_EVAL", "N/A"),
    Field("Licenses", "LICENSES", lambda v: v.licenses, "W"),
    Field("LicensesAlloc", "LICENSES_ALLOC", lambda v: format_licenses(v.job.licenses)),
    Field("MaxCPUs", "MAX_CPUS", lambda v: v.cpu_count),
    Field("MaxNodes", "MAX_NODES", lambda v: v.request.max_nodes or v.node_count),
    unset_field("MCSLabel", "MCSLABEL"),
    _per("mem-per-tres"),
    Field("MinCpus", "MIN_CPUS", lambda v: v.cpus_per_node, "c"),
    Field("MinMemory", "MIN_MEMORY", lambda v: _size(v, _memory(v)), "m", order=_memory),
    duration_field("MinTime", "TIME_MIN", lambda v: v.job.spec.time_min or None, unset="0:00"),
    Field(
        "MinTmpDisk", "MIN_TMP_DISK", lambda v: _size(v, v.request.tmp_disk), "d", order=lambda v: v.request.tmp_disk
    ),
    Field("Name", "NAME", lambda v: v.job.spec.name, "j"),
    unset_field("Network", "NETWORK"),
    Field("Nice", "NICE", lambda v: v.job.spec.nice, "y"),
    Field("NodeList", "NODELIST", lambda v: v.node_list, "N", "", order=lambda v: hostlist.sort_key(v.batch_host)),
    unset_field("NTPerBoard", "NTASKS_PER_BOARD", "0"),
    Field("NTPerCore", "NTASKS_PER_CORE", lambda v: v.request.ntasks_per_core or None, unset="N/A"),
    Field("NTPerNode", "NTASKS_PER_NODE", lambda v: v.request.ntasks_per_node),
    Field("NTPerSocket", "NTASKS_PER_SOCKET", lambda v: v.request.ntasks_per_socket or None, unset="N/A"),
    Field("NumCPUs", "CPUS", lambda v: v.cpu_count, "C"),
    Field("NumNodes", "NODES", lambda v: v.node_count, "D"),
    Field("NumTasks", "TASKS", lambda v: v.task_count),
    unset_field("Origin", "ORIGIN", "NA"),
    unset_field("OriginRaw", "ORIGIN_RAW", "NA"),
    Field("OverSubscribe", "OVER_SUBSCRIBE", _oversubscribe, "h"),
    Field("Partition", "PARTITION", lambda v: v.partition, "P"),
    Field("PendingTime", "PENDING_TIME", lambda v: int((v.job.start_time or v.context.now) - v.job.submit_time)),
    time_field("PreemptTime", "PREEMPT_TIME", lambda v: v.job.preempt_time),
    Field("Prefer", "PREFER", lambda v: v.request.prefer),
    Field("Priority", "PRIORITY", lambda v: v.job.priority / TOP_PRIORITY, "p", show="{:.14f}".format, order=_standing),
    Field("PriorityLong", "PRIORITY", lambda v: v.job.priority, "Q", order=_standing),
    unset_field("Profile", "PROFILE", "NotSet"),
    Field("QOS", "QOS", lambda v: v.job.spec.qos, "q"),
    Field("Reason", "REASON", lambda v: v.job.reason, "r"),
    Field("ReasonList", "NODELIST(REASON)", _nodes_or_reason, "R", ""),
    unset_field("Reboot", "REBOOT", "0"),
    Field("ReqNodes", "REQ_NODES", lambda v: hostlist.compress(v.request.nodelist), "n", ""),
    Field("ReqSwitch", "REQ_SWITCH", lambda v: v.request.switches),
    Field("Requeue", "REQUEUE", lambda v: int(bool(v.job.spec.requeue))),
    Field("Reservation", "RESERVATION", lambda v: v.job.spec.reservation or v.job.reservation, "v"),
    unset_field("ResizeTime", "RESIZE_TIME", "N/A"),
    Field("RestartCnt", "RESTART_COUNT", lambda v: v.job.run),
    Field("SchedNodes", "SCHEDNODES", lambda v: v.planned_nodes, "Y"),
    Field("SCT", "S:C:T", _shape, "z"),
    unset_field("SegmentSize", "SEGMENT_SIZE", "0"),
    unset_field("SiblingsActive", "ACTIVE_SIBLINGS", "NA"),
    unset_field("SiblingsActiveRaw", "ACTIVE_SIBLINGS_RAW", "NA"),
    unset_field("SiblingsViable", "VIABLE_SIBLINGS", "NA"),
    unset_field("SiblingsViableRaw", "VIABLE_SIBLINGS_RAW", "NA"),
    Field("Sluid", "SLUID", lambda v: sluid(v.job), "s"),
    Field("Sockets", "SOCKETS_PER_NODE", lambda v: v.request.sockets_per_node or None, "H", "*"),
    unset_field("SPerBoard", "SOCKETS_PER_BOARD", "0"),
    time_field("StartTime", "START_TIME", lambda v: v.start_time, "S"),
    Field("State", "STATE", lambda v: v.job.shown_state, "T"),
    Field("StateCompact", "ST", lambda v: JOB_CODES[v.job.shown_state], "t"),
    Field("STDERR", "STDERR", lambda v: v.path(v.job.spec.stderr), unset="N/A"),
    Field("STDIN", "STDIN", lambda v: v.path(v.job.spec.stdin), unset="N/A"),
    Field("STDOUT", "STDOUT", lambda v: v.path(v.job.spec.stdout), unset="N/A"),
    time_field("SubmitTime", "SUBMIT_TIME", lambda v: v.job.submit_time, "V"),
    Field("system_comment", "SYSTEM_COMMENT", lambda v: v.job.failure),
    Field("Threads", "THREADS_PER_CORE", lambda v: v.request.threads_per_core or None, "J", "*"),
    duration_field("TimeLeft", "TIME_LEFT", _time_left, "L"),
    duration_field("TimeLimit", "TIME_LIMIT", lambda v: v.job.time_limit or None, "l"),
    duration_field("TimeUsed", "TIME", lambda v: v.elapsed, "M"),
    Field("tres-alloc", "TRES_ALLOC", lambda v: v.context.display.sizes.tres(v.allocated or v.requested)),
    Field("tres-bind", "TRES_BIND", lambda v: v.job.spec.tres_bind, unset="N/A"),
    Field("tres-freq", "TRES_FREQ", lambda v: v.job.spec.tres_freq, unset="N/A"),
    _per("tres-per-job"),
    Field("tres-per-node", "TRES_PER_NODE", lambda v: v.gres_per_node, "b", "N/A", aliases=("Gres",)),
    _per("tres-per-socket"),
    _per("tres-per-task"),
    Field("UserID", "UID", lambda v: v.job.owner.uid, "U"),
    Field("UserName", "USER", lambda v: v.user, "u", aliases=("User",)),
    duration_field("Wait4Switch", "WAIT4SWITCH", lambda v: v.job.spec.switch_wait or 0),
    Field("WCKey", "WCKEY", lambda v: v.job.spec.wckey, "w"),
    Field("WorkDir", "WORK_DIR", lambda v: v.job.spec.work_dir, "Z"),
    Field("Devices", "DEVICES", lambda v: format_devices_by_node(v.job.placement), extension=True),
    Field("Fallback", "FALLBACK", lambda v: ";".join(f"'{each}'" for each in v.request.select[1:]), extension=True),
    Field("GpuMem", "GPU_MEM", lambda v: _size(v, v.request.gpu_memory or None), extension=True),
    Field("Placement", "PLACEMENT", lambda v: v.request.placement, extension=True),
    Field("Select", "SELECT", lambda v: "".join(v.request.select[:1]), extension=True),
    duration_field("FallbackAfter", "", lambda v: v.job.spec.fallback_after or None),
    Field("Switches", "", _switches),
    Field("Scheduler", "", lambda v: v.scheduler),
    Field("GresFlags", "", lambda v: ",".join(v.request.gres_flags)),
    Field("AllocNode:Sid", "", lambda v: f"{v.job.spec.submit_host}:{v.job.spec.submit_session}"),
    Field("AllocTRES", "", lambda v: v.context.display.sizes.tres(v.allocated)),
    Field("Array", "", lambda v: v.job.array_id or None),
    Field("ArrayTaskThrottle", "", lambda v: v.job.spec.array_throttle or None),
    Field("Extra", "", lambda v: v.job.spec.extra),
    Field("FailedNode", "", lambda v: v.job.failed_node),
    Field("Group", "", lambda v: f"{v.group}({v.job.owner.gid})"),
    Field("MailType", "", lambda v: ",".join(v.job.spec.mail_types).upper()),
    Field("MailUser", "", lambda v: v.job.spec.mail_user or (v.user if v.job.spec.mail_types else "")),
    Field("MinMemoryCPU", "", lambda v: _size(v, v.request.mem_per_cpu)),
    Field(
        "MinMemoryNode",
        "",
        lambda v: _size(v, (v.request.mem_per_node or 0) if v.request.mem_per_cpu is None else None),
    ),
    Field("NodeRange", "", _node_range),
    Field("NtasksPerN:B:S:C", "", _task_shape),
    Field("NtasksPerTRES", "", lambda v: v.request.ntasks_per_gpu or None),
    Field("Owner", "", lambda v: f"{v.user}({v.job.owner.uid})"),
    Field("ReasonWord", "", lambda v: v.job.reason.replace(" ", "_")),
    Field("ReqB:S:C:T", "", lambda v: f"0:0:{_starred(v.request.cores_per_socket, v.request.threads_per_core)}"),
    Field("ReqTRES", "", lambda v: v.context.display.sizes.tres(v.requested)),
    Field("SecsPreSuspend", "", lambda v: v.seconds_before_suspend),
    Field("SubmitLine", "", lambda v: v.job.spec.submit_line),
    time_field("SuspendTime", "", lambda v: v.job.suspend_time, unset="None"),
)
