"""The view and the fields of a reservation, for `sinfo --reservation` and `scontrol show reservation`."""

from msgspec import Struct

from batchyard.client.views.context import ViewContext
from batchyard.client.views.field import NULL, Field, FieldTable, duration_field, time_field, unset_field
from batchyard.client.views.resources import SizeFormat, unbilled_tres
from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.reservations import Reservation, ReservationInfo
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import sum_tres


class ReservationView(Struct, gc=False):
    info: ReservationInfo
    context: ViewContext

    @property
    def record(self) -> Reservation:
        return self.info.record

    def core_ids(self, allocation: NodeAllocation) -> str:
        """The reserved cores of a node that is reserved only in part."""
        threads_per_core = max(1, self.info.cpus // max(1, self.info.cores))
        cores = {cpu // threads_per_core for cpu in set_bits(allocation.resources.cpus)}
        return format_ids(sorted(cores))


def reservation_views(context: ViewContext) -> list[ReservationView]:
    return [ReservationView(info, context) for info in context.reservations]


def _flags(view: ReservationView) -> str:
    purge_flag = f"PURGE_COMP={format_duration(view.record.purge_after)}"
    return ",".join(purge_flag if flag == "PURGE_COMP" else flag for flag in view.record.flags)


def _tres(view: ReservationView) -> str:
    gres = [item for allocation in view.record.partial_nodes for item in allocation.gres]
    return SizeFormat().tres(unbilled_tres(sum_tres(view.info.cpus, 0, 0, gres)))


RESERVATION_FIELDS: FieldTable[ReservationView] = FieldTable(
    Field("ReservationName", "RESV_NAME", lambda v: v.record.name),
    Field("State", "STATE", lambda v: "ACTIVE" if v.info.active else "INACTIVE"),
    time_field("StartTime", "START_TIME", lambda v: v.record.start),
    time_field("EndTime", "END_TIME", lambda v: v.record.end),
    Field("Duration", "DURATION", lambda v: round(v.record.end - v.record.start), show=format_duration),
    Field("Nodes", "NODELIST", lambda v: hostlist.compress(v.record.nodes)),
    Field("NodeCnt", "", lambda v: len(v.record.nodes)),
    Field("CoreCnt", "", lambda v: v.info.cores),
    Field("Features", "", lambda v: v.record.features),
    Field("PartitionName", "", lambda v: v.record.partition),
    Field("Flags", "", _flags, unset=""),
    Field("TRES", "", _tres),
    Field("Users", "", lambda v: ",".join(v.record.users)),
    Field("Groups", "", lambda v: ",".join(v.record.groups)),
    Field("Accounts", "", lambda v: ",".join(v.record.accounts)),
    Field("QOS", "", lambda v: ",".join(v.record.qos)),
    Field("AllowedPartitions", "", lambda v: ",".join(v.record.partitions)),
    Field("Licenses", "", lambda v: ",".join(f"{name}:{count}" for name, count in v.record.licenses.items())),
    unset_field("BurstBuffer", ""),
    duration_field("MaxStartDelay", "", lambda v: v.record.max_start_delay or None, unset=NULL),
    Field("Comment", "", lambda v: v.record.comment),
)
