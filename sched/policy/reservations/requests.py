"""What scontrol asks about reservations."""

import re
from collections.abc import Callable

from batchyard.sched.model.events import Called
from batchyard.sched.model.job import JobState
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refused
from batchyard.sched.model.reservations import (
    LISTS,
    CreateReservation,
    DeleteReservation,
    ListReservations,
    Reservation,
    Reservations,
    UpdateReservation,
)
from batchyard.sched.policy.reservations import choosing, editing, rights
from batchyard.sched.policy.reservations.booking import Booking
from batchyard.sched.policy.reservations.editing import INVALID
from batchyard.sched.state.cluster import ClusterState


def find(world: ClusterState, name: str) -> Booking:
    if not (booking := world.calendar.bookings.get(name)):
        raise Refused(INVALID, f"there is no reservation {name}")
    return booking


def create(world: ClusterState, event: Called, call: CreateReservation) -> Reservations:
    world.require_admin(event.caller)
    bookings = world.calendar.bookings
    serial = max((each.record.serial for each in bookings.values()), default=0) + 1
    first = next((word for name in LISTS for word in getattr(call.changes, name) or ()), "resv").lstrip("+-")
    while (name := call.name or f"{first}_{serial}") in bookings and not call.name:
        serial += 1
    if name in bookings:
        raise Refused("Duplicate reservation name", f"there is a reservation {name} already")
    if not (re.fullmatch(r"[^\s,]{1,256}", name) and name.isprintable()):
        raise Refused(INVALID, "a name has at most 256 characters, and no blanks or commas")
    record = editing.edited(world, Reservation(name, serial), call.changes)
    world.calendar.put(choosing.placed(world, record, None, call.changes))
    return Reservations([bookings[name].info(world)])


def update(world: ClusterState, event: Called, call: UpdateReservation) -> Done:
    world.require_admin(event.caller)
    old = find(world, call.name)
    world.calendar.put(choosing.placed(world, editing.edited(world, old.record, call.changes), old, call.changes))
    return Done()


def delete(world: ClusterState, event: Called, call: DeleteReservation) -> Done:
    booking = find(world, call.name)
    by_users = "USER_DELETE" in booking.flags or "user_resv_delete" in world.settings.controller_parameters
    if not (world.is_admin(event.caller) or (by_users and rights.may_use(world, booking.record, event.caller))):
        raise Refused(ACCESS_DENIED, "only administrators may do that, or with USER_DELETE the reservation's users")
    if call.skip and not booking.repeat:
        raise Refused("Reservation can't be skipped, either it is not recurring or it is floating")
    for job in world.calendar.jobs_of(call.name):
        if job.active or (job.state is JobState.PENDING and not call.skip):
            raise Refused("Requested reservation is in use", "cancel or update its jobs, or give it an EndTime")
    if call.skip:
        world.calendar.move_on(booking, world.now)
    else:
        world.calendar.remove(booking)
    return Done()


def listing(world: ClusterState, event: Called, _: ListReservations) -> Reservations:
    bookings = world.calendar.bookings.values()
    return Reservations([each.info(world) for each in bookings if rights.may_see(world, each.record, event.caller)])


HANDLERS: dict[type, Callable[..., Done | Reservations]] = {
    CreateReservation: create,
    UpdateReservation: update,
    DeleteReservation: delete,
    ListReservations: listing,
}
