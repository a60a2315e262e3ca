"""The RPCs by which scontrol creates, updates, deletes and shows reservations."""

import re

from batchyard.sched.lifecycle import reservation_schedule
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import JobState
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refused
from batchyard.sched.model.reservations import (
    BAD_RESERVATION,
    CreateReservation,
    DeleteReservation,
    ListReservations,
    Reservation,
    ReservationChanges,
    ReservationList,
    UpdateReservation,
)
from batchyard.sched.policy.reservation_access import find_reservation, may_see, may_use
from batchyard.sched.policy.reservation_changes import apply_changes
from batchyard.sched.policy.reservation_nodes import assign_nodes
from batchyard.sched.policy.reservation_views import occurrence_of, reservation_info
from batchyard.sched.state.cluster import ClusterState


def create_reservation(cluster: ClusterState, event: RpcReceived, rpc: CreateReservation) -> ReservationList:
    cluster.auth.require_operator(event.caller)
    existing = cluster.reservations.by_name
    serials = [each.record.serial for each in existing.values()] + [
        each.serial for each in cluster.reservations.history
    ]
    serial = max(serials, default=0) + 1
    name = rpc.name
    if not name:
        prefix = _default_name_prefix(rpc.changes)
        while f"{prefix}_{serial}" in existing:
            serial += 1
        name = f"{prefix}_{serial}"
    if name in existing:
        raise Refused("Duplicate reservation name", f"there is a reservation {name} already")
    if not (re.fullmatch(r"[^\s,]{1,256}", name) and name.isprintable()):
        raise Refused(BAD_RESERVATION, "a name has at most 256 characters, and no blanks or commas")
    record = apply_changes(cluster, Reservation(name, serial), rpc.changes)
    reservation_schedule.put_reservation(cluster, assign_nodes(cluster, record, None, rpc.changes))
    return ReservationList([reservation_info(cluster, existing[name])])


def _default_name_prefix(changes: ReservationChanges) -> str:
    """As in Slurm, a reservation is named after the first account, user or group that it lists."""
    for names in (changes.accounts, changes.users, changes.groups):
        if names:
            return str(names[0]).lstrip("+-")
    return "resv"


def update_reservation(cluster: ClusterState, event: RpcReceived, rpc: UpdateReservation) -> Done:
    cluster.auth.require_operator(event.caller)
    old = find_reservation(cluster, rpc.name)
    record = apply_changes(cluster, old.record, rpc.changes)
    reservation_schedule.put_reservation(cluster, assign_nodes(cluster, record, old, rpc.changes))
    return Done()


def delete_reservation(cluster: ClusterState, event: RpcReceived, rpc: DeleteReservation) -> Done:
    """Delete a reservation, or skip one occurrence of it. Pending jobs prevent only the first."""
    caller = event.caller
    reservation = find_reservation(cluster, rpc.name)
    users_may_delete = (
        "USER_DELETE" in reservation.flags or "user_resv_delete" in cluster.settings.controller_parameters
    )
    if not (cluster.auth.is_operator(caller) or (users_may_delete and may_use(cluster, reservation.record, caller))):
        raise Refused(ACCESS_DENIED, "only administrators may do that, or with USER_DELETE the reservation's users")
    if rpc.skip and not reservation.recurrence:
        raise Refused("Reservation given is not skipable, try deleting instead", "it does not repeat")
    for job in reservation_schedule.jobs_of(cluster, rpc.name):
        if job.active or (job.state is JobState.PENDING and not rpc.skip):
            raise Refused("Requested reservation is in use", "cancel or update its jobs, or give it an EndTime")
    if rpc.skip:
        reservation_schedule.move_to_next_occurrence(cluster, reservation, cluster.now)
    else:
        reservation_schedule.delete_reservation(cluster, reservation)
    return Done()


def list_reservations(cluster: ClusterState, event: RpcReceived, rpc: ListReservations) -> ReservationList:
    """PrivateData=reservations hides all that have ended, and those that the caller may not use."""
    manager = cluster.reservations
    visible = [each for each in manager.by_name.values() if may_see(cluster, each.record, event.caller)]
    if not rpc.history:
        return ReservationList([reservation_info(cluster, reservation) for reservation in visible])
    past = [] if cluster.auth.hides("reservations", event.caller) else list(manager.history)
    present = [occurrence_of(cluster, reservation) for reservation in visible]
    by_key = {each.key: each for each in past + present}  # one that has ended stays present while its jobs run
    return ReservationList([], list(by_key.values()))
