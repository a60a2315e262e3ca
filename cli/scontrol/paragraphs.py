"""The paragraph of Key=value pairs in which `scontrol show` prints one record."""

from collections.abc import Iterable
from itertools import groupby
from typing import Generic, NamedTuple

from msgspec.structs import replace

from batchyard.client.views.context import ViewContext
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import NULL, Field, FieldTable, R
from batchyard.client.views.fields.job import JOB_FIELDS, STEP_FIELDS
from batchyard.client.views.fields.node import NODE_FIELDS
from batchyard.client.views.fields.reservation import RESERVATION_FIELDS, ReservationView
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.node_view import NodeView, partition_tres
from batchyard.client.views.resources import format_gres_detail, gres_name
from batchyard.conf.records import Amount, PartitionConf
from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_duration, format_elapsed
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resources import NodeAllocation, Placement
from batchyard.sched.model.sluid import original_sluid


class _LayoutKey(NamedTuple, Generic[R]):
    name: str
    field: Field[R]
    optional: bool  # whether it is left out while its field is not set


class KeyValueLayout(Generic[R]):
    """Some lines of a paragraph. Each word of a line's template is `[?]Key[=Field][|unset]`.

    `?` leaves the key out while its field is not set, and a line with no keys left is dropped. `=Field` names the field
    if that is not the key. `|unset` replaces the field's own text for a value that is not set.
    """

    def __init__(self, table: FieldTable[R], *templates: str) -> None:
        self._keys_by_line = [[_parse_key(word, table) for word in template.split()] for template in templates]

    def lines(self, row: R) -> list[str]:
        lines = []
        for keys in self._keys_by_line:
            shown = [key for key in keys if not key.optional or key.field.value(row) is not None]
            if shown:
                lines.append(" ".join(f"{key.name}={key.field.text(row)}" for key in shown))
        return lines


def _parse_key(word: str, table: FieldTable[R]) -> _LayoutKey[R]:
    names, bar, unset = word.removeprefix("?").partition("|")
    key, _, field_name = names.partition("=")
    field = table[field_name or key]
    if bar:
        field = replace(field, unset=unset)
    if field.show is format_elapsed:  # scontrol spells durations in full: 00:01:30, where squeue has 1:30.
        field = replace(field, show=format_duration)
    return _LayoutKey(key, field, optional=word.startswith("?"))


def join_paragraphs(records: Iterable[list[str]], one_line: bool) -> list[str]:
    """One text for each record, given its lines."""
    if one_line:
        return [" ".join(map(str.lstrip, lines)) for lines in records]
    return ["\n   ".join(lines) + "\n" for lines in records]


# Jobs and steps both have these.
_PER_TRES = ("?CpusPerTres=cpus-per-tres", "?MemPerTres=mem-per-tres", "?TresBind=tres-bind", "?TresFreq=tres-freq")
_TRES_PER = ("?TresPerNode=tres-per-node", "?TresPerSocket=tres-per-socket", "?TresPerTask=tres-per-task")

_JOB_IDS = KeyValueLayout(
    JOB_FIELDS, "JobId ?ArrayJobId=Array ?ArrayTaskId ?ArrayTaskThrottle ?HetJobId ?HetJobOffset JobName=Name"
)
_JOB_HEAD = KeyValueLayout(
    JOB_FIELDS,
    "?HetJobIdSet",
    "UserId=Owner GroupId=Group MCS_label=MCSLabel|N/A",
    "Priority=PriorityLong Nice Account QOS ?WCKey",
    "JobState=State Reason=ReasonWord ?FailedNode Dependency",
    "Requeue Restarts=RestartCnt BatchFlag Reboot ExitCode=exit_code",
)
_JOB_TIMES = KeyValueLayout(
    JOB_FIELDS,
    "RunTime=TimeUsed TimeLimit TimeMin=MinTime|N/A",
    "SubmitTime EligibleTime|Unknown",
    "AccrueTime|Unknown",
    "?ResizeTime",
    "StartTime|Unknown EndTime=EndTimeIfKnown Deadline",
)
_JOB_PREEMPTION = KeyValueLayout(JOB_FIELDS, "PreemptEligibleTime PreemptTime|None")
_JOB_SIZE = KeyValueLayout(
    JOB_FIELDS,
    "SuspendTime SecsPreSuspend LastSchedEval|Unknown Scheduler|Main",
    "Partition AllocNode:Sid",
    f"ReqNodeList=ReqNodes|{NULL} ExcNodeList=ExcNodes|{NULL}",
    "NodeList ?SchedNodeList=SchedNodes",
    "?BatchHost=ScriptHost",
    "?BatchFeatures",
    "NumNodes=NodeRange NumCPUs NumTasks CPUs/Task=cpus-per-task ReqB:S:C:T",
    "ReqTRES",
    "AllocTRES",
    "Socks/Node=Sockets NtasksPerN:B:S:C CoreSpec|*",
)
_JOB_REST = KeyValueLayout(
    JOB_FIELDS,
    "MinCPUsNode=MinCpus ?MinMemoryCPU ?MinMemoryTRES ?MinMemoryNode MinTmpDiskNode=MinTmpDisk",
    "Features=Feature DelayBoot|00:00:00",
    "?Prefer",
    "?Reservation",
    "?Switches",
    "?SegmentSize ?SpreadSegments ?ConsolidateSegments",
    "?Select",
    "?Fallback ?FallbackAfter",
    "?Placement ?GpuMem ?GresFlags",
    "?Devices",
    "OverSubscribe Exclusive Contiguous Licenses LicensesAlloc Network",
    "Command",
    "?SubmitLine",
    "WorkDir",
    "?AdminComment=admin_comment",
    "?SystemComment=system_comment",
    "?Comment",
    "?Extra",
)
_JOB_FILES = KeyValueLayout(JOB_FIELDS, "StdErr|", "StdIn|", "StdOut|")
_JOB_TAIL = KeyValueLayout(
    JOB_FIELDS,
    *_PER_TRES,
    "?TresPerJob=tres-per-job",
    *_TRES_PER,
    "?MailUser ?MailType",
    "?NtasksPerTRES",
    "?Container ?ContainerID",
    "?ExpeditedRequeue",
)
_STEP_HEAD = KeyValueLayout(STEP_FIELDS, "StepId UserId StartTime|Unknown TimeLimit")
_STEP_DETAILS = KeyValueLayout(STEP_FIELDS, "SLUID")
_STEP_REST = KeyValueLayout(
    STEP_FIELDS,
    "State=StepState Partition NodeList",
    "Nodes=NodeCount CPUs=NumCPUs Tasks=NumTasks Name Network",
    "TRES=tres-alloc",
    "?Devices",
    "ResvPorts=ResvPort",
    "CPUFreqReq=CPUFreq|Default ?Dist",
    "SrunHost:Pid",
    *_PER_TRES,
    "?TresPerStep=tres-per-step",
    *_TRES_PER,
    "?Container ?ContainerID",
    "?StdErr=ExpandedStdErr",
    "?StdIn=ExpandedStdIn",
    "?StdOut=ExpandedStdOut",
)
_NODE_HEAD = KeyValueLayout(
    NODE_FIELDS,
    "NodeName ?Arch ?CpuBind CoresPerSocket=Cores",
    "CPUAlloc CPUEfctv=CPUs CPUTot=CPUs CPULoad=CPUsLoad",
    "AvailableFeatures=Features",
    "ActiveFeatures=features_act",
    "Gres",
)
_NODE_DETAILS = KeyValueLayout(NODE_FIELDS, "GresUsed")
_NODE_REST = KeyValueLayout(
    NODE_FIELDS,
    "NodeAddr NodeHostName=NodeHost Port ?Version",
    "?OS",
    "RealMemory=Memory AllocMem FreeMem Sockets Boards",
    "?MemSpecLimit",
    "?RestrictedCoresPerGPU",
    "State=StateFlags ThreadsPerCore=Threads TmpDisk=Disk Weight Owner MCS_label",
    "?Partitions",
    "BootTime SlurmdStartTime",
    "LastBusyTime ResumeAfterTime SuspendTime",
    "CfgTRES",
    "AllocTRES",
    "CurrentWatts AveWatts",
    "?Labels ?GpuMem ?Devices",
    "?WithdrawnGres",
    "?GresUsedOutside",
    "?Enforces",
    "?Reason=StampedReason",
    "?Comment",
    "?Extra",
    "?InstanceId ?InstanceType",
    "?NodeType ?LeaseEnd",
    "?ReservationName=Reservation",
    "?Topology",
)
_RESERVATION_HEAD = KeyValueLayout(
    RESERVATION_FIELDS,
    "ReservationName StartTime EndTime Duration",
    "Nodes NodeCnt CoreCnt Features PartitionName Flags",
)
_RESERVATION_REST = KeyValueLayout(
    RESERVATION_FIELDS,
    "TRES",
    "AllowedPartitions QOS",
    "Users Groups Accounts Licenses State BurstBuffer",
    "MaxStartDelay",
    "?Comment",
)
# The keys of a partition that start a new line.
_PARTITION_BREAKS = (
    *("AllowGroups", "AllocNodes", "DefaultTime", "MaxNodes", "Nodes", "PriorityJobFactor", "OverTimeLimit", "State"),
    *("JobDefaults", "DefMemPerCPU", "DefMemPerNode", "TRES", "TRESBillingWeights", "Topology", "ResumeTimeout"),
)
# The last keys of a partition, with the text for one that it does not set. Slurm shows them under power saving.
_PARTITION_POWER_KEYS = {
    "ResumeTimeout": "GLOBAL",
    "SuspendTimeout": "GLOBAL",
    "SuspendTime": "GLOBAL",
    "PowerDownOnIdle": "NO",
}


def _allocation_detail(allocation: NodeAllocation) -> str:
    cpus = format_ids(set_bits(allocation.resources.cpus))
    return f"CPU_IDs={cpus} Mem={allocation.resources.memory} GRES={format_gres_detail(allocation.gres)}"


def _placement_lines(placement: Placement) -> list[str]:
    """What a job holds on each node. Successive nodes on which it holds the same share a line."""
    if not placement:
        return []
    totals: dict[str, Amount] = {}
    for allocation in placement:
        for item in allocation.gres:
            totals[gres_name(item)] = totals.get(gres_name(item), 0) + item.count
    job_gres = ",".join(f"{name}:{format_amount(count)}" for name, count in totals.items())
    lines = [f"JOB_GRES={job_gres or NULL}"]
    for detail, allocations in groupby(placement, _allocation_detail):
        node_list = hostlist.compress(allocation.node for allocation in allocations)
        lines.append(f"  Nodes={node_list} {detail}")
    return lines


def job_lines(view: JobView, details: bool) -> list[str]:
    lines = _JOB_IDS.lines(view)
    if details:
        lines.append(f"SLUID={original_sluid(view.job)}")
    lines += _JOB_HEAD.lines(view)
    if details:
        lines.append(f"DerivedExitCode={view.job.derived_exit}")
    lines += _JOB_TIMES.lines(view)
    if view.preempt_eligible_time or view.job.preempt_time:
        lines += _JOB_PREEMPTION.lines(view)
    lines += _JOB_SIZE.lines(view)
    if details:
        lines += _placement_lines(view.job.placement)
    lines += _JOB_REST.lines(view)
    if view.is_batch:
        lines += _JOB_FILES.lines(view)
    return lines + _JOB_TAIL.lines(view)


def step_lines(view: StepView, details: bool = False) -> list[str]:
    lines = _STEP_HEAD.lines(view)
    if details:
        lines += _STEP_DETAILS.lines(view)
    return lines + _STEP_REST.lines(view)


def node_lines(view: NodeView, details: bool) -> list[str]:
    lines = _NODE_HEAD.lines(view)
    if details:
        lines += ["GresDrain=N/A", *_NODE_DETAILS.lines(view)]
    return lines + _NODE_REST.lines(view)


def partition_lines(partition: PartitionConf, context: ViewContext) -> list[str]:
    totals = partition_tres(partition, context)
    tres_text = context.display.sizes.tres(totals) or NULL
    lines = [f"PartitionName={partition.name}"]
    shown = dict(partition.shown)
    last = {"TRES": tres_text}
    if "TRESBillingWeights" in shown:
        last["TRESBillingWeights"] = shown.pop("TRESBillingWeights")
    if context.configuration.settings.suspend_program or shown.keys() & _PARTITION_POWER_KEYS:
        last |= {key: shown.pop(key, unset) for key, unset in _PARTITION_POWER_KEYS.items()}
    for key, value in (shown | last).items():
        if key in _PARTITION_BREAKS:
            lines.append(f"{key}={value}")
        else:
            lines[-1] += f" {key}={value}"
        if key == "State":
            lines[-1] += f" TotalCPUs={totals.get('cpu', 0)} TotalNodes={totals.get('node', 0)}"
    return [printable(line) for line in lines]


def reservation_lines(view: ReservationView) -> list[str]:
    lines = _RESERVATION_HEAD.lines(view)
    for allocation in view.record.partial_nodes:
        lines.append(f"  NodeName={allocation.node} CoreIDs={view.core_ids(allocation)}")
    return lines + _RESERVATION_REST.lines(view)
