"""Reservations."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import JsonObject, optional_number
from batchyard.client.views.data_parser.jobs import plain_values
from batchyard.client.views.fields.reservation import RESERVATION_FIELDS, core_ids
from batchyard.sched.model.reservations import ReservationInfo

_PLAIN = {
    "accounts": "Accounts",
    "allowed_partitions": "AllowedPartitions",
    "burst_buffer": "BurstBuffer",
    "comment": "Comment",
    "core_count": "CoreCnt",
    "features": "Features",
    "groups": "Groups",
    "licenses": "Licenses",
    "name": "ReservationName",
    "node_count": "NodeCnt",
    "node_list": "Nodes",
    "partition": "PartitionName",
    "qos": "QOS",
    "tres": "TRES",
    "users": "Users",
}


def _reservation(info: ReservationInfo) -> JsonObject:
    record = info.record
    return {
        **plain_values(info, RESERVATION_FIELDS, _PLAIN),
        "core_specializations": [{"node": part.node, "core": core_ids(part, info)} for part in record.parts],
        "start_time": optional_number(record.start),
        "end_time": optional_number(record.end),
        "flags": [flag for flag in record.flags if flag != "PURGE_COMP"],
        "max_start_delay": record.max_start_delay,
        "purge_completed": {"time": optional_number(record.purge_after if "PURGE_COMP" in record.flags else None)},
    }


def reservations(listed: list[ReservationInfo], context: ViewContext) -> JsonObject:
    return {"reservations": list(map(_reservation, listed)), "last_update": optional_number(context.now)}
