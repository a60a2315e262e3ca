"""The reservations and their jobs, as time passes."""

from functools import partial
from math import inf

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.times import next_occurrence
from batchyard.sched.model.events import LogEvent, StoredState
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.reservations import Reservation
from batchyard.sched.policy.base import Handlers, Policy
from batchyard.sched.policy.reservations import choosing, ending, entry, requests, reserving
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.reservations.bounds import Memo
from batchyard.sched.policy.reservations.mending import Mender
from batchyard.sched.state.cluster import ClusterState


class ReservationManager(Policy):
    def __init__(self, cluster: ClusterState, stored: StoredState) -> None:
        super().__init__(cluster, stored)
        records = sorted((each for each in stored.entries if isinstance(each, Reservation)), key=lambda r: r.serial)
        self.by_name = {record.name: ResolvedReservation(record, cluster.node_table) for record in records}
        self.memo = Memo()
        self.borrowers: set[int] = set()  # running jobs that gave --signal=R:
        self.recalled: set[int] = set()
        self._members: dict[str, set[int]] = {}  # the unfinished jobs that name each, or run in it
        self._names: dict[int, list[str]] = {}  # the same, by job
        self._idle_since: dict[str, float] = {}
        self._open: set[str] = set()
        self._due, self._mender = inf, Mender(cluster)

    @property
    def wake_time(self) -> float:  # type: ignore[override]
        return self.cluster.now if self.by_name and self._mender.usable != self.cluster.node_table.usable else self._due

    def wake_by(self, time: float) -> None:
        self._due = min(self._due, time)

    def handlers(self) -> Handlers:
        return {kind: partial(handler, self.cluster) for kind, handler in requests.HANDLERS.items()}

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        return entry.admit(self.cluster, spec, owner, job)

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        concerned = job.spec.reservation or partition.requires_reservation
        return entry.hindrance(self.cluster, job, partition) if concerned else ""

    def on_reconfigure(self) -> None:
        cluster, self.memo = self.cluster, Memo()
        for name, old in self.by_name.items():
            record = old.record
            nodes = (
                choosing.everything(cluster, record)
                if "ALL_NODES" in old.flags
                else cluster.node_table.bitmap_of(record.nodes)
            )
            parts = tuple(share for share in record.parts if share.node in cluster.node_table.nodes)
            self.by_name[name] = ResolvedReservation(
                replace(record, nodes=choosing.names(cluster, nodes), parts=parts), cluster.node_table
            )
            self.wake_by(cluster.now)

    def default_partitions(self, spec: JobSpec) -> tuple[str, ...]:
        """For a job that names none."""
        found = filter(None, map(self.by_name.get, spec.reservation.split(",")))
        return tuple(
            each.record.partition for each in found if each.record.partition in self.cluster.node_table.partitions
        )

    def jobs_of(self, name: str) -> list[Job]:
        return [self.cluster.jobs[job] for job in sorted(self._members.get(name, ()))]

    def cutoff(self, job: Job) -> float:
        """When a job that runs in a reservation is ended with it."""
        booking, over_run = self.by_name.get(job.reservation), self.cluster.settings.reservation_over_run
        if not booking or not booking.binds(job) or over_run is None:
            return inf
        record = booking.record
        return next((end for end in record.past_ends if end > job.start_time), record.end) + over_run * 60

    def on_job_changed(self, job: Job) -> None:
        if self._mender.next_search < self._due:
            self._due = max(self.cluster.now, self._mender.next_search)
        if job.spec.warning and job.spec.warning.overlaps_reservation:
            (self.borrowers.add if job.active and not job.grace_end_time else self.borrowers.discard)(job.id)
        if not (job.spec.reservation or job.reservation or job.id in self._names):
            return
        text = job.reservation if job.holds_nodes else "" if job.finished else job.spec.reservation
        old, new = self._names.pop(job.id, []), text.split(",") if text else []
        for name in set(old).difference(new):
            self._members[name].remove(job.id)
            if not self._members[name]:
                del self._members[name]
                if name in self.by_name:
                    self._idle_since[name] = self.cluster.now
                    self.wake_by(self.cluster.now)
        for name in new:
            self._names[job.id] = new
            self._members.setdefault(name, set()).add(job.id)
            if name not in self.by_name or self.by_name[name].record.end <= self.cluster.now:  # as after a requeue
                self.wake_by(self.cluster.now)

    def put(self, record: Reservation) -> None:
        if not self.by_name:  # nobody has watched the nodes
            self._mender = Mender(self.cluster)
        old, new = self.by_name.get(record.name), ResolvedReservation(record, self.cluster.node_table)
        self.by_name[record.name] = new
        self._idle_since.setdefault(record.name, self.cluster.now)
        self.cluster.effects.save_entry(record)
        self._changed(new, old)
        if old and (old.record.end, old.flags) != (record.end, new.flags):
            for job in self.jobs_of(record.name):
                if job.active:
                    self.cluster.mark_dirty(job)  # its latest end has moved

    def remove(self, booking: ResolvedReservation) -> None:
        del self.by_name[booking.name]
        self._idle_since.pop(booking.name, None)
        self._open.discard(booking.name)
        self.cluster.effects.delete_entry(booking.record)
        self.cluster.effects.append(LogEvent(f"reservation {booking.name} is gone"))
        self._changed(booking)

    def move_on(self, booking: ResolvedReservation, after: float) -> None:
        """To its next occurrence that starts later."""
        record, now = booking.record, self.cluster.now
        if (start := next_occurrence(record.start, booking.repeat, max(record.start, after))) == inf:
            return self.put(replace(record, flags=tuple(flag for flag in record.flags if flag != booking.repeat)))
        over_run = (self.cluster.settings.reservation_over_run or 0) * 60
        ends = tuple(end for end in (*record.past_ends, record.end) if end <= now < end + over_run)
        self.put(replace(record, start=start, end=start + booking.length, past_ends=ends))

    def on_clock_shift(self, seconds: float) -> None:
        """Reservations keep their times."""
        self._idle_since = {name: time + seconds for name, time in self._idle_since.items()}
        self.wake_by(self.cluster.now)

    def tick(self) -> None:
        cluster = self.cluster
        self._due = self._mender.look()
        cluster.queue.changed = True
        cluster.queue.unblock([reserving.CAUSE])
        for job in (cluster.jobs[each] for each in sorted(self.recalled & self.borrowers)):
            ending.recall(cluster, job)
        self.recalled.clear()
        for name in self._members.keys() - self.by_name.keys():
            ending.turn_out(cluster, name, hold=True)
        for booking in list(self.by_name.values()):
            times = [*ending.cut_off(cluster, booking), *self._follow(booking)]
            self.wake_by(min((time for time in times if time > cluster.now), default=inf))

    def _follow(self, booking: ResolvedReservation) -> tuple[float, ...]:
        """Does what is due, and gives the times at which more may be."""
        cluster, record, name = self.cluster, booking.record, booking.name
        now, purge = cluster.now, inf
        end = inf if booking.floating and record.timed else record.end
        if "PURGE_COMP" in booking.flags and name not in self._members and not booking.floating:
            purge = max(record.start, self._idle_since.get(name, cluster.boot_time)) + record.purge_after
        if min(end, purge) > now:
            if (name in self._open) != booking.active(now):
                self._open ^= {name}
                self._changed(booking)
            if mended := self._mender.mended(booking):
                self.put(mended)
        elif booking.repeat:
            self.move_on(booking, now - booking.length if end <= now else now)
        else:
            ending.turn_out(cluster, name, hold="NO_HOLD_JOBS_AFTER_END" not in booking.flags)
            if name not in self._members:
                self.remove(booking)
            elif name in self._open:  # its record stays for as long as jobs run in it
                self._open.remove(name)
                self._changed(booking)
        return record.start, end, purge

    def _changed(self, booking: ResolvedReservation, old: ResolvedReservation | None = None) -> None:
        """Only its own jobs are reviewed, unless it draws others in."""
        cluster, self.memo = self.cluster, Memo()
        swapped = old and replace(old.record, nodes=booking.record.nodes) == booking.record
        moved = old.nodes ^ booking.nodes if old and swapped else -1
        for plan in [plan for plan in cluster.timeline.reservations.values() if plan.nodes & moved]:
            cluster.timeline.drop(plan.job)
        cluster.node_table.freed |= booking.nodes | (old.nodes if old else 0)
        cluster.queue.changed = True
        cluster.queue.unblock([reserving.CAUSE])
        magnetic = "MAGNETIC" in booking.flags or (old and "MAGNETIC" in old.flags)
        cluster.recheck_all((*self._members.get(booking.name, ()), *(cluster.queue.classes_of if magnetic else ())))
        self.wake_by(cluster.now)
