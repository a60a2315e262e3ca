"""The output of the event that is being handled."""

from batchyard.sched.model.events import AnyEntry, Effect, SaveEntry


class Effects(list[Effect]):
    """The effects that the current event has produced so far, in order. `Core.handle` returns and clears them.

    Jobs are not saved from here: a job may change many times in one event, so `ChangedJobs.dirty` collects them.
    """

    def save_entry(self, entry: AnyEntry, deleted: bool = False) -> None:
        """Write an entry, such as an association or a reservation, to the store; or record that it is `deleted`."""
        self.append(SaveEntry(entry, deleted))

    def delete_entry(self, entry: AnyEntry) -> None:
        self.append(SaveEntry(entry, deleted=True))
