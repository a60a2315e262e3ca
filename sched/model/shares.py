"""What associations and QOS have used, and the priorities that follow."""

from batchyard.sched.model.messages import Answer, Call, Entry


class Consumption(Entry, frozen=True):
    name: str

    @property
    def key(self) -> str:
        return self.name


class ListShares(Call, frozen=True):
    """-> Shares."""


class Shares(Answer, frozen=True):
    pass


AnyCall = ListShares
AnyAnswer = Shares
AnyEntry = Consumption
