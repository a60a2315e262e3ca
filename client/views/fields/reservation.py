"""Reservations, as `scontrol show` and `sinfo --reservation` print them."""

from batchyard.client.views.field import Field, FieldTable, duration_field, time_field, unset_field
from batchyard.client.views.resources import SizeFormat, unbilled_tres
from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ids
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.reservations import Reservation, ReservationInfo
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import sum_tres


def _flags(record: Reservation) -> str:
    return ",".join(flag + f"={format_duration(record.purge_after)}" * (flag == "PURGE_COMP") for flag in record.flags)


def _tres(info: ReservationInfo) -> str:
    return SizeFormat().tres(
        unbilled_tres(sum_tres(info.cpus, 0, 0, (each for part in info.record.parts for each in part.gres)))
    )


def core_ids(part: NodeAllocation, info: ReservationInfo) -> str:
    threads = max(1, info.cpus // max(1, info.cores))
    return format_ids(sorted({cpu // threads for cpu in set_bits(part.resources.cpus)}))


def _listed(name: str, field: str) -> Field[ReservationInfo]:
    return Field(name, "", lambda r: ",".join(getattr(r.record, field)))


RESERVATION_FIELDS: FieldTable[ReservationInfo] = FieldTable(
    Field("ReservationName", "RESV_NAME", lambda r: r.record.name),
    Field("State", "STATE", lambda r: "ACTIVE" if r.active else "INACTIVE"),
    time_field("StartTime", "START_TIME", lambda r: r.record.start),
    time_field("EndTime", "END_TIME", lambda r: r.record.end),
    Field("Duration", "DURATION", lambda r: round(r.record.end - r.record.start), show=format_duration),
    Field("Nodes", "NODELIST", lambda r: hostlist.compress(r.record.nodes)),
    Field("NodeCnt", "", lambda r: len(r.record.nodes)),
    Field("CoreCnt", "", lambda r: r.cores),
    Field("Features", "", lambda r: r.record.features),
    Field("PartitionName", "", lambda r: r.record.partition),
    Field("Flags", "", lambda r: _flags(r.record), unset=""),
    Field("TRES", "", _tres),
    *(_listed(name, name.lower()) for name in ("Users", "Groups", "Accounts", "QOS")),
    _listed("AllowedPartitions", "partitions"),
    Field("Licenses", "", lambda r: ",".join(f"{name}:{count}" for name, count in r.record.licenses.items())),
    unset_field("BurstBuffer", ""),
    duration_field("MaxStartDelay", "", lambda r: r.record.max_start_delay or None, unset="(null)"),
    Field("Comment", "", lambda r: r.record.comment),
)
