"""The fields of a running step, for `squeue -s` and `scontrol show step`."""

from batchyard.client.views.field import Field, FieldTable, duration_field, time_field, unset_field
from batchyard.client.views.job_view import StepView, per_resource
from batchyard.client.views.resources import format_devices_by_node
from batchyard.sched.model.step import BATCH


def _position(view: StepView) -> tuple[tuple[int, int], bool, int]:
    return view.parent.position, view.step.id == BATCH, view.step.id


def _path(view: StepView, pattern: bytes) -> bytes:
    return view.parent.path(pattern, view.step.id)


def _per(name: str, letter: str = "") -> Field[StepView]:
    key = name.replace("step", "job")
    return Field(name, name.upper().replace("-", "_"), lambda v: per_resource(v.request)[key], letter)


STEP_FIELDS: FieldTable[StepView] = FieldTable(
    Field("ArrayJobID", "ARRAY_JOB_ID", lambda v: v.parent.job.array_id),
    Field("ArrayTaskID", "ARRAY_TASK_ID", lambda v: v.parent.task, unset="N/A"),
    Field("Cluster", "CLUSTER", lambda v: v.parent.context.cluster_name),
    unset_field("Container", "CONTAINER"),
    unset_field("ContainerID", "CONTAINER_ID"),
    unset_field("ContainerType", "CONTAINER_TYPE"),
    unset_field("CPUFreq", "CPU_FREQ", "Unknown"),
    _per("cpus-per-tres"),
    Field("JobID", "JOB_ID", lambda v: v.step.job),
    _per("mem-per-tres"),
    unset_field("Network", "NETWORK"),
    Field("Nodes", "NODELIST", lambda v: v.node_list, "N", aliases=("NodeList",)),
    Field("NumCPUs", "NUM_CPUS", lambda v: v.cpu_count),
    Field("NumTasks", "TASKS", lambda v: v.task_count, "A"),
    Field("Partition", "PARTITION", lambda v: v.parent.partition, "P"),
    unset_field("ResvPort", "RESERVED_PORTS"),
    time_field("StartTime", "START_TIME", lambda v: v.step.start_time, "S"),
    Field("STDERR", "STDERR", lambda v: _path(v, v.step.spec.stderr), unset="N/A"),
    Field("STDIN", "STDIN", lambda v: _path(v, v.step.spec.stdin), unset="N/A"),
    Field("STDOUT", "STDOUT", lambda v: _path(v, v.step.spec.stdout), unset="N/A"),
    Field("StepID", "STEPID", lambda v: v.label, "i", order=_position),
    Field("StepName", "NAME", lambda v: v.name, "j", aliases=("Name",)),
    Field("StepState", "STATE", lambda v: v.state),
    duration_field("TimeLimit", "TIME_LIMIT", lambda v: v.step.spec.time_limit or None, "l"),
    duration_field("TimeUsed", "TIME", lambda v: v.elapsed, "M"),
    Field("tres-alloc", "TRES_ALLOC", lambda v: v.parent.context.display.sizes.tres(v.allocated)),
    Field("tres-bind", "TRES_BIND", lambda v: v.step.spec.tres_bind),
    unset_field("tres-freq", "TRES_FREQ"),
    _per("tres-per-node", "b"),
    _per("tres-per-socket"),
    _per("tres-per-step"),
    _per("tres-per-task"),
    Field("UserID", "UID", lambda v: v.parent.job.owner.uid, "U"),
    Field("UserName", "USER", lambda v: v.parent.user, "u"),
    Field("Devices", "DEVICES", lambda v: format_devices_by_node(v.step.placement), extension=True),
    Field("Dist", "", lambda v: None if v.step.id == BATCH else v.distribution),
    Field("NodeCount", "", lambda v: v.node_count),
    Field("SrunHost:Pid", "", lambda v: f"{v.step.spec.srun_host or '(null)'}:{v.step.spec.srun_pid}"),
)
