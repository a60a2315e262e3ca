"""Reservations."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import JsonObject, field_values, optional_number
from batchyard.client.views.fields.reservation import RESERVATION_FIELDS, ReservationView

# The field of the text output behind each key of JSON.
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


def _dump_reservation(view: ReservationView) -> JsonObject:
    record = view.record
    return {
        **field_values(view, RESERVATION_FIELDS, _PLAIN),
        "core_specializations": [
            {"node": allocation.node, "core": view.core_ids(allocation)} for allocation in record.partial_nodes
        ],
        "start_time": optional_number(record.start),
        "end_time": optional_number(record.end),
        "flags": list(record.flags),
        "max_start_delay": record.max_start_delay,
        "purge_completed": {"time": optional_number(record.purge_after)},
    }


def dump_reservations(views: list[ReservationView], context: ViewContext) -> JsonObject:
    return {"reservations": list(map(_dump_reservation, views)), "last_update": optional_number(context.now)}
