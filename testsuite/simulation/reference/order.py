"""Who may start, by the naive rules: in order, by preemption, or by backfill.

Which resources a backfill reservation names is the scheduler's choice. So its reservations are taken as evidence, and
then checked: each job that is entitled to one must have one, and a fresh one must be for the earliest time.
"""

from collections import Counter, defaultdict
from math import inf

from simulation.reference.rules import INSTANT, YEAR, FutureAllocation, licenses_of, tenant_of

from batchyard.sched.state.timeline import LICENSES

STARVATION_AGE = 900


class StartOrder:
    """The queue as the naive rules order it, with the real scheduler's backfill reservations."""

    def __init__(self, rules, timeline):
        self.rules = rules
        self.timeline = timeline
        self.queue = rules.queue()
        self.backfill_reservations = {  # by job id
            job_id: self._future_allocation(reservation)
            for job_id, reservation in timeline.reservations.items()
            if job_id in rules.jobs
        }

    def _future_allocation(self, reservation):
        job = self.rules.jobs[reservation.job]
        partition = reservation.job_class.sched_class.partition
        tenants = {
            name: tenant_of(job, partition, name, resources)
            for name, resources in reservation.by_node.items()
            if name != LICENSES
        }
        return FutureAllocation(job, partition, reservation.start, reservation.end, tenants, licenses_of(job))

    def _backfill_reservation_of(self, entry):
        """The job's backfill reservation, if that is in this entry's partition."""
        reservation = self.backfill_reservations.get(entry.job.id)
        return reservation if reservation and reservation.partition == entry.partition.name else None

    # Which jobs hold their nodes against later ones

    def may_wait_for_resources(self, entry):
        """Such a job holds its nodes against later ones. Any other holds nothing."""
        rules = self.rules
        if entry.job.nomination or rules.breaks_limit(entry):
            return False
        if rules.settings.backfill:
            return rules.fits_when_idle(entry, rules.usable.intersection(entry.nodes))
        return self._fits_outside_advance_reservations(entry) and not rules.lacks_licenses(entry.job)

    def surely_waits_for_resources(self, entry):
        rules = self.rules
        if not rules.history.surely_released(entry.job):
            return False
        if rules.breaks_limit(entry, [*rules.nominations, *self.backfill_reservations.values()], largest=True):
            return False
        if licenses_of(entry.job) and not rules.settings.backfill:  # it may hold only the licenses
            return False
        return self.may_wait_for_resources(entry) and self._fits_outside_advance_reservations(entry)

    def _fits_outside_advance_reservations(self, entry):
        rules = self.rules
        return rules.fits_when_idle(entry, rules.unreserved(entry, rules.now, rules.now + entry.min_duration))

    # No start is missed

    def find_missed_start(self):
        """Says which job the rules would first start or preempt for now, and how. None if there is no such job."""
        rules = self.rules
        seen_classes = set()
        held_nodes = set()
        licenses_held = False
        reservations_ahead = []
        for entry in self.queue:
            job = entry.job
            if _job_class_key(entry) in seen_classes:
                continue
            seen_classes.add(_job_class_key(entry))

            licenses_closed = bool(held_nodes) if rules.settings.backfill else licenses_held
            if how := self._how_it_could_start(entry, held_nodes, licenses_closed, reservations_ahead):
                return f"job {job.id} could {how}"

            if licenses_of(job) and not job.nomination and not rules.breaks_limit(entry):
                licenses_held = True
            if self.may_wait_for_resources(entry):
                held_nodes.update(entry.nodes)
            if reservation := self._backfill_reservation_of(entry):
                reservations_ahead.append(reservation)
        return None

    def _how_it_could_start(self, entry, held_nodes, licenses_closed, reservations_ahead):
        rules = self.rules
        job = entry.job
        if not rules.history.surely_released(job) or rules.breaks_limit(entry, rules.nominations, largest=True):
            return None
        in_order = not (licenses_of(job) and licenses_closed)
        fits_now = rules.fits(entry, rules.now, entry.min_duration)
        if fits_now and in_order and rules.fits(entry, rules.now, entry.duration, held_nodes):
            return "start in order"
        if in_order and self._could_preempt(entry, held_nodes):
            return "preempt"
        if fits_now and self._could_backfill(entry, reservations_ahead):
            return "be backfilled"
        return None

    def _could_preempt(self, entry, held_nodes):
        rules = self.rules
        if not rules.settings.preempt_type or entry.job.nomination or not rules.could_preempt(entry, held_nodes):
            return False
        in_other_partitions = (each for each in self.queue if each.job is entry.job and each is not entry)
        return not any(rules.fits(each, rules.now, each.duration) for each in in_other_partitions)

    def _could_backfill(self, entry, reservations_ahead):
        rules = self.rules
        if not rules.settings.backfill or entry.job.nomination:
            return False
        closed = set()
        for node_set, count in self._class_counts_by_node_set(entry).items():
            if count > rules.settings.backfill_tries:
                closed |= node_set
        durations = {entry.duration, entry.min_duration}
        if not any(rules.fits(entry, rules.now, duration, closed, reservations_ahead) for duration in durations):
            return False
        return not rules.breaks_limit(entry, [*rules.nominations, *reservations_ahead], largest=True)

    def _class_counts_by_node_set(self, last):
        """How many unlike jobs could use each set of nodes, down to this one."""
        node_sets = {_job_class_key(entry): entry.node_set for entry in self.queue if entry.sort_key <= last.sort_key}
        return Counter(node_sets.values())

    # No start is wrong

    def check_start(self, entry):
        """Checks a job that has just started, and that the rules see as still pending."""
        ahead = [each for each in self.queue if each.sort_key < entry.sort_key and each.job.id != entry.job.id]
        self._check_passed_jobs(entry, ahead)
        self._check_fit(entry, ahead)

    def _check_passed_jobs(self, entry, ahead):
        """Only backfill passes a job that waits for the same nodes, and only if that has the reservation it is due."""
        rules = self.rules
        job = entry.job
        positions = Counter()  # by node set: how many job classes wait for it so far
        reserved_starts = defaultdict(list)  # by node set
        # Where the job stood earlier too, in another partition, it has counted towards the depth.
        for own in rules.queue_entries(job):
            if own.sort_key < entry.sort_key:
                positions[own.node_set] += 1
                reserved_starts[own.node_set].append(rules.now)

        seen_classes = set()
        for other in ahead:
            if _job_class_key(other) in seen_classes:
                continue
            # A later start in the same event may have put a job that has a reservation over a limit.
            if not (self.may_wait_for_resources(other) or self._backfill_reservation_of(other)):
                continue
            seen_classes.add(_job_class_key(other))
            positions[other.node_set] += 1
            reservation = self.backfill_reservations.get(other.job.id)
            may_be_new = other.job.spec.dependencies.items or other.job.array_id  # a start may just have let it in
            if other.node_set.intersection(job.nodes) and not may_be_new and self.surely_waits_for_resources(other):
                assert job.backfilled, f"job {job.id} has passed job {other.job.id}"
                horizon = self._horizon(other, positions[other.node_set], reserved_starts[other.node_set])
                if not reservation and horizon > rules.now:
                    assert rules.earliest_start(other, self._backfill_reservations_of_jobs(ahead)) >= horizon, (
                        f"job {job.id} has passed {other.job.id}, which has no backfill reservation"
                    )
            if reservation:
                reserved_starts[other.node_set].append(reservation.start)

    def _backfill_reservations_of_jobs(self, entries):
        reservations = self.backfill_reservations
        return [reservations[each.job.id] for each in entries if each.job.id in reservations]

    def _horizon(self, entry, position, reserved_starts):
        """The job is entitled to a backfill reservation if it could start before this time."""
        now = self.rules.now
        depth = self.rules.settings.backfill_depth
        if position <= depth:
            return inf
        progress = self.timeline.backfill
        was_found_to_need_none = entry.job.id in progress.unreserved_jobs and progress.unreserved_since < now
        if entry.job.eligible_time + STARVATION_AGE > now or was_found_to_need_none:
            return 0
        return sorted(reserved_starts)[depth - 1] if len(reserved_starts) >= depth else inf

    def _check_fit(self, entry, ahead):
        rules = self.rules
        job = entry.job
        reservations = []
        if job.backfilled:
            # A task has a higher id than the record that it has just left, so its siblings only seem to be ahead.
            others = (each for each in ahead if not job.array_id or each.job.array_id != job.array_id)
            reservations = list(filter(None, map(self._backfill_reservation_of, others)))
        elsewhere = set(rules.nodes) - set(job.nodes)
        fits = rules.fits(entry, rules.now, job.time_limit or entry.duration, elsewhere, reservations)
        assert fits, f"job {job.id} has started where it does not fit"

    def check_fresh_reservations(self):
        """Each backfill reservation is for a job that waits for resources, and for no later than it must be."""
        rules = self.rules
        reservations_ahead = []
        for entry in self.queue:
            reservation = self._backfill_reservation_of(entry)
            if not reservation:
                continue
            job_id = entry.job.id
            assert self.may_wait_for_resources(entry), f"job {job_id} has a backfill reservation, but needs no room"
            if reservation.start > rules.now:
                earliest = rules.earliest_start(entry, reservations_ahead)
                # A job with no time limit takes nothing now that is reserved for any time.
                is_barred_now = entry.duration >= YEAR and rules.fits(
                    entry, rules.now + INSTANT, YEAR, backfill_reservations=reservations_ahead
                )
                assert is_barred_now or reservation.start <= earliest + 0.01, f"job {job_id} could reserve earlier"
            reservations_ahead.append(reservation)
        assert len(reservations_ahead) == len(self.backfill_reservations), (
            "a job that is not in the queue has a backfill reservation"
        )


def _job_class_key(entry):
    """Jobs that are alike in all of this stand behind one another."""
    job = entry.job
    spec = job.spec
    throttle = (job.array_id, spec.array_throttle) if job.array_id and spec.array_throttle else ()
    apart = job.id if job.nomination else throttle
    durations = entry.duration, entry.min_duration
    return entry.partition.name, job.owner, spec.account, spec.qos, spec.reservation, spec.request, durations, apart
