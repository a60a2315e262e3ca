"""The paragraphs of `scontrol show job`, `step`, `node` and `partition`."""

from itertools import groupby

from batchyard.cli.common.query import CommandContext
from batchyard.cli.scontrol.key_value_layout import KeyValueLayout
from batchyard.client.views.escaping import printable
from batchyard.client.views.field import NULL
from batchyard.client.views.fields.job import JOB_FIELDS
from batchyard.client.views.fields.node import NODE_FIELDS, partition_tres
from batchyard.client.views.fields.reservation import RESERVATION_FIELDS, core_ids
from batchyard.client.views.fields.step import STEP_FIELDS
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import format_gres_detail, gres_name
from batchyard.conf.records import PartitionConf, TopologyUnit
from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.sizes import format_amount
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.reservations import ReservationInfo
from batchyard.sched.model.resources import NodeAllocation, Placement
from batchyard.sched.model.tres import TresCounts

_PER_RESOURCE = ("?CpusPerTres=cpus-per-tres", "?MemPerTres=mem-per-tres", "?TresBind=tres-bind", "?TresFreq=tres-freq")
_PER_PART = ("?TresPerNode=tres-per-node", "?TresPerSocket=tres-per-socket", "?TresPerTask=tres-per-task")

_JOB_HEAD = KeyValueLayout(
    JOB_FIELDS,
    "JobId ?ArrayJobId=Array ?ArrayTaskId ?ArrayTaskThrottle JobName=Name",
    "UserId=Owner GroupId=Group MCS_label=MCSLabel|N/A",
    "Priority=PriorityLong Nice Account QOS ?WCKey",
    "JobState=State Reason=ReasonWord ?FailedNode Dependency",
    "Requeue Restarts=RestartCnt BatchFlag Reboot ExitCode=exit_code",
)
_JOB_SHAPE = KeyValueLayout(
    JOB_FIELDS,
    "RunTime=TimeUsed TimeLimit TimeMin=MinTime|N/A",
    "SubmitTime EligibleTime|Unknown",
    "AccrueTime|Unknown",
    "StartTime|Unknown EndTime|Unknown Deadline",
    "?PreemptTime",
    "SuspendTime SecsPreSuspend LastSchedEval|Unknown Scheduler|Main",
    "Partition AllocNode:Sid",
    f"ReqNodeList=ReqNodes|{NULL} ExcNodeList=ExcNodes|{NULL}",
    "NodeList",
    "?BatchHost",
    "NumNodes=NodeRange NumCPUs NumTasks CPUs/Task=cpus-per-task ReqB:S:C:T",
    "ReqTRES",
    "AllocTRES",
    "Socks/Node=Sockets NtasksPerN:B:S:C CoreSpec|*",
)
_JOB_REST = KeyValueLayout(
    JOB_FIELDS,
    "MinCPUsNode=MinCpus ?MinMemoryCPU ?MinMemoryNode MinTmpDiskNode=MinTmpDisk",
    "Features=Feature DelayBoot|00:00:00",
    "?Prefer",
    "?Reservation",
    "?Switches",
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
    JOB_FIELDS, *_PER_RESOURCE, "?TresPerJob=tres-per-job", *_PER_PART, "?MailUser ?MailType", "?NtasksPerTRES"
)
_STEP = KeyValueLayout(
    STEP_FIELDS,
    "StepId UserId StartTime TimeLimit",
    "State=StepState Partition NodeList",
    "Nodes=NodeCount CPUs=NumCPUs Tasks=NumTasks Name Network",
    "TRES=tres-alloc",
    "?Devices",
    "ResvPorts=ResvPort",
    "CPUFreqReq=CPUFreq|Default ?Dist",
    "SrunHost:Pid",
    *_PER_RESOURCE,
    "?TresPerStep=tres-per-step",
    *_PER_PART,
)
_NODE_HEAD = KeyValueLayout(
    NODE_FIELDS,
    "NodeName ?Arch CoresPerSocket=Cores",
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
    "State=StateFlags ThreadsPerCore=Threads TmpDisk=Disk Weight Owner MCS_label",
    "?Partitions",
    "BootTime SlurmdStartTime",
    "LastBusyTime ResumeAfterTime",
    "CfgTRES",
    "AllocTRES",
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
)
_PARTITION_BREAKS = (
    *("AllowGroups", "AllocNodes", "DefaultTime", "MaxNodes", "Nodes", "PriorityJobFactor", "OverTimeLimit", "State"),
    *("JobDefaults", "DefMemPerCPU", "DefMemPerNode", "TRES", "TRESBillingWeights"),
)


def _holdings(share: NodeAllocation) -> str:
    cpus = format_ids(set_bits(share.resources.cpus))
    return f"CPU_IDs={cpus} Mem={share.resources.memory} GRES={format_gres_detail(share.gres)}"


def _placement(placement: Placement) -> list[str]:
    totals: TresCounts = {}
    for item in (item for share in placement for item in share.gres):
        totals[gres_name(item)] = totals.get(gres_name(item), 0) + item.count
    lines = [
        f"  Nodes={hostlist.compress(share.node for share in shares)} {held}"
        for held, shares in groupby(placement, _holdings)
    ]
    return lines and [
        f"JOB_GRES={','.join(f'{name}:{format_amount(count)}' for name, count in totals.items()) or NULL}",
        *lines,
    ]


def job(view: JobView, context: CommandContext) -> list[str]:
    detailed = context.values.get("details")
    return [
        *_JOB_HEAD.lines(view),
        *([f"DerivedExitCode={view.job.derived_exit}"] if detailed else []),
        *_JOB_SHAPE.lines(view),
        *(_placement(view.job.placement) if detailed else []),
        *_JOB_REST.lines(view),
        *(_JOB_FILES.lines(view) if view.is_batch else []),
        *_JOB_TAIL.lines(view),
    ]


def step(view: StepView, _: CommandContext) -> list[str]:
    return _STEP.lines(view)


def node(info: NodeInfo, context: CommandContext) -> list[str]:
    details = ["GresDrain=N/A", *_NODE_DETAILS.lines(info)] if context.values.get("details") else []
    return [*_NODE_HEAD.lines(info), *details, *_NODE_REST.lines(info)]


def partition(conf: PartitionConf, context: CommandContext) -> list[str]:
    totals = partition_tres(conf, context)
    lines = [[f"PartitionName={conf.name}"]]
    for key, value in (*conf.shown, ("TRES", context.display.sizes.tres(totals) or NULL)):
        if key in _PARTITION_BREAKS:
            lines.append([])
        lines[-1].append(f"{key}={value}")
        if key == "State":
            lines[-1] += [f"TotalCPUs={totals.get('cpu', 0)}", f"TotalNodes={totals.get('node', 0)}"]
    return [printable(" ".join(words)) for words in lines]


def _level(name: str, children: dict[str, tuple[str, ...]]) -> int:
    return max((_level(child, children) + 1 for child in children[name]), default=0)


def topology_unit(unit: TopologyUnit, children: dict[str, tuple[str, ...]]) -> str:
    kind = unit.kind.title()
    place = (
        f"Level={_level(unit.name, children)}"
        if unit.kind == "switch"
        else f"{kind}Index={[*children].index(unit.name)}"
    )
    below = f" Switches={hostlist.compress(unit.children)}" if unit.children else ""
    return f"{kind}Name={unit.name} {place} Nodes={hostlist.compress(unit.nodes)}{below}"


_HEAD = KeyValueLayout(
    RESERVATION_FIELDS,
    "ReservationName StartTime EndTime Duration",
    "Nodes NodeCnt CoreCnt Features PartitionName Flags",
)
_REST = KeyValueLayout(
    RESERVATION_FIELDS,
    "TRES",
    "AllowedPartitions QOS",
    "Users Groups Accounts Licenses State BurstBuffer",
    "MaxStartDelay",
    "?Comment",
)


def reservation(info: ReservationInfo, _: CommandContext) -> list[str]:
    parts = [f"  NodeName={part.node} CoreIDs={core_ids(part, info)}" for part in info.record.parts]
    return [*_HEAD.lines(info), *parts, *_REST.lines(info)]
