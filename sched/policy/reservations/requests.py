"""What scontrol asks about reservations."""

import re
from collections.abc import Callable

from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import JobState
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refused
from batchyard.sched.model.reservations import (
    ACCESS_LISTS,
    CreateReservation,
    DeleteReservation,
    ListReservations,
    Reservation,
    ReservationList,
    UpdateReservation,
)
from batchyard.sched.policy.reservations import choosing, editing, rights
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.reservations.editing import INVALID
from batchyard.sched.state.cluster import ClusterState


def find(cluster: ClusterState, name: str) -> ResolvedReservation:
    if not (booking := cluster.reservations.by_name.get(name)):
        raise Refused(INVALID, f"there is no reservation {name}")
    return booking


def create(cluster: ClusterState, event: RpcReceived, call: CreateReservation) -> ReservationList:
    cluster.auth.require_operator(event.caller)
    bookings = cluster.reservations.by_name
    serial = max((each.record.serial for each in bookings.values()), default=0) + 1
    first = next((word for name in ACCESS_LISTS for word in getattr(call.changes, name) or ()), "resv").lstrip("+-")
    while (name := call.name or f"{first}_{serial}") in bookings and not call.name:
        serial += 1
    if name in bookings:
        raise Refused("Duplicate reservation name", f"there is a reservation {name} already")
    if not (re.fullmatch(r"[^\s,]{1,256}", name) and name.isprintable()):
        raise Refused(INVALID, "a name has at most 256 characters, and no blanks or commas")
    record = editing.edited(cluster, Reservation(name, serial), call.changes)
    cluster.reservations.put(choosing.placed(cluster, record, None, call.changes))
    return ReservationList([bookings[name].info(cluster)])


def update(cluster: ClusterState, event: RpcReceived, call: UpdateReservation) -> Done:
    cluster.auth.require_operator(event.caller)
    old = find(cluster, call.name)
    cluster.reservations.put(
        choosing.placed(cluster, editing.edited(cluster, old.record, call.changes), old, call.changes)
    )
    return Done()


def delete(cluster: ClusterState, event: RpcReceived, call: DeleteReservation) -> Done:
    booking = find(cluster, call.name)
    by_users = "USER_DELETE" in booking.flags or "user_resv_delete" in cluster.settings.controller_parameters
    if not (
        cluster.auth.is_operator(event.caller) or (by_users and rights.may_use(cluster, booking.record, event.caller))
    ):
        raise Refused(ACCESS_DENIED, "only administrators may do that, or with USER_DELETE the reservation's users")
    if call.skip and not booking.repeat:
        raise Refused("Reservation can't be skipped, either it is not recurring or it is floating")
    for job in cluster.reservations.jobs_of(call.name):
        if job.active or (job.state is JobState.PENDING and not call.skip):
            raise Refused("Requested reservation is in use", "cancel or update its jobs, or give it an EndTime")
    if call.skip:
        cluster.reservations.move_on(booking, cluster.now)
    else:
        cluster.reservations.remove(booking)
    return Done()


def listing(cluster: ClusterState, event: RpcReceived, _: ListReservations) -> ReservationList:
    bookings = cluster.reservations.by_name.values()
    return ReservationList(
        [each.info(cluster) for each in bookings if rights.may_see(cluster, each.record, event.caller)]
    )


HANDLERS: dict[type, Callable[..., Done | ReservationList]] = {
    CreateReservation: create,
    UpdateReservation: update,
    DeleteReservation: delete,
    ListReservations: listing,
}
