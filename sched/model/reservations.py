"""Reservations."""

from batchyard.sched.model.messages import Answer, Call, Entry


class Reservation(Entry, frozen=True):
    name: str

    @property
    def key(self) -> str:
        return self.name


class ListReservations(Call, frozen=True):
    """-> Reservations."""


class Reservations(Answer, frozen=True):
    reservations: list[Reservation]


AnyCall = ListReservations
AnyAnswer = Reservations
AnyEntry = Reservation
