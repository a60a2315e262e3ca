"""Who may start, by the naive rules: in order, by preemption, or by backfill.

A plan is a backfill reservation, here named apart from the reservations of scontrol.
Which resources a plan names is the scheduler's choice. So its plans are taken as evidence, and then checked: each job
that is owed a plan must have one, and a fresh plan must be for the earliest time.
"""

from collections import Counter
from math import inf

from simulation.reference.rules import YEAR, FutureAllocation, licenses_of, tenant_of

from batchyard.sched.state.timeline import LICENSES

PLAN_AGE = 900


class StartOrder:
    """The queue as the naive rules order it, with the real scheduler's plans."""

    def __init__(self, rules, timeline):
        self.rules, self.timeline = rules, timeline
        self.queue = rules.queue()
        self.plans = {
            job: self._future_allocation(plan) for job, plan in timeline.reservations.items() if job in rules.jobs
        }

    def _future_allocation(self, plan):
        job, partition = self.rules.jobs[plan.job], plan.job_class.sched_class.partition
        tenants = {
            name: tenant_of(job, partition, name, allocated)
            for name, allocated in plan.by_node.items()
            if name != LICENSES
        }
        return FutureAllocation(job, partition, plan.start, plan.end, tenants, licenses_of(job))

    def may_wait_for_resources(self, entry):
        """Such a job holds its nodes against later ones. Any other holds nothing."""
        rules = self.rules
        if entry.job.nomination or rules.breaks_limit(entry):
            return False
        if rules.settings.backfill:
            return rules.fits_when_idle(entry, rules.usable.intersection(entry.nodes))
        return self._fits_outside_reservations(entry) and not self._lacks_licenses(entry)

    def surely_waits_for_resources(self, entry):
        rules = self.rules
        is_released = rules.history.surely_released(entry.job) and not rules.breaks_limit(
            entry, self._future_allocations(), largest=True
        )
        if licenses_of(entry.job) and not rules.settings.backfill:  # it may hold only the licences
            return False
        return is_released and self.may_wait_for_resources(entry) and self._fits_outside_reservations(entry)

    def _fits_outside_reservations(self, entry):
        rules, spec = self.rules, entry.job.spec
        shortest = min(spec.time_min or inf, entry.duration)
        return rules.fits_when_idle(entry, rules.unreserved(entry, rules.now, rules.now + shortest))

    def _lacks_licenses(self, entry):
        rules = self.rules
        held = sum(map(licenses_of, rules.holders)) + sum(each.licenses for each in rules.nominations)
        wanted = licenses_of(entry.job)
        return wanted and held + wanted > sum(each.count for each in rules.settings.licenses)

    def _future_allocations(self):
        return [*self.rules.nominations, *self.plans.values()]

    def could_start(self):
        """The first job that the rules would start or preempt for now, and how."""
        rules, held, plans, job_classes = self.rules, set(), [], {}
        licenses_held = False
        for entry in self.queue:
            job, key = entry.job, _job_class_key(entry)
            if key in job_classes:
                continue
            waits = self.may_wait_for_resources(entry)
            job_classes[key] = frozenset(entry.nodes) if waits else None
            if rules.history.surely_released(job) and not rules.breaks_limit(entry, rules.nominations, largest=True):
                in_order = not (licenses_of(job) and (held if rules.settings.backfill else licenses_held))
                fits_now = rules.fits(entry, rules.now, min(job.spec.time_min or inf, entry.duration))
                if fits_now and in_order and rules.fits(entry, rules.now, entry.duration, held):
                    return f"job {job.id} could start in order"
                if in_order and self._could_preempt(entry, held):
                    return f"job {job.id} could preempt"
                if (
                    fits_now
                    and rules.settings.backfill
                    and not job.nomination
                    and self._could_backfill(entry, plans, job_classes)
                ):
                    return f"job {job.id} could be backfilled"
            licenses_held |= bool(licenses_of(job)) and not job.nomination and not rules.breaks_limit(entry)
            if waits:
                held |= set(entry.nodes)
            if (plan := self.plans.get(job.id)) and plan.partition == entry.partition.name:
                plans.append(plan)
        return ""

    def _could_preempt(self, entry, held):
        rules, job = self.rules, entry.job
        if not rules.settings.preempt_type or job.nomination:
            return False
        others = (each for each in self.queue if each.job is job and each is not entry)
        return rules.could_preempt(entry, held) and not any(rules.fits(o, rules.now, o.duration) for o in others)

    def _could_backfill(self, entry, plans, job_classes):
        rules = self.rules
        closed = set()
        for nodes, count in self._class_counts_by_node_set(entry).items():
            if count > rules.settings.backfill_tries:
                closed |= nodes
        durations = {entry.duration, min(entry.job.spec.time_min or inf, entry.duration)}
        if not any(rules.fits(entry, rules.now, duration, closed, plans) for duration in durations):
            return False
        return not rules.breaks_limit(entry, [*rules.nominations, *plans], largest=True)

    def _class_counts_by_node_set(self, last):
        """How many unlike jobs could use each set of nodes, down to this one."""
        job_classes = {
            _job_class_key(entry): frozenset(entry.nodes) for entry in self.queue if entry.sort_key <= last.sort_key
        }
        return Counter(job_classes.values())

    def check_start(self, entry):
        """Of a job that has just started, and that the rules see as still pending."""
        rules, job = self.rules, entry.job
        before = [each for each in self.queue if each.sort_key < entry.sort_key and each.job.id != job.id]
        first, seen, starts = Counter(), set(), {}
        for own in rules.queue_entries(
            job
        ):  # where it stood earlier too, it has counted among the first and had a plan
            if own.sort_key < entry.sort_key:
                first[frozenset(own.nodes)] += 1
                starts.setdefault(frozenset(own.nodes), []).append(rules.now)
        for other in before:
            node_set = frozenset(other.nodes)
            # A later start in the same event may have put a job that has a plan over a limit.
            if _job_class_key(other) in seen or not (self.may_wait_for_resources(other) or self._plan_of(other)):
                continue
            seen.add(_job_class_key(other))
            first[node_set] += 1
            plan = self.plans.get(other.job.id)
            newcomer = other.job.spec.dependencies.items or other.job.array_id  # a start may just have let it in
            if node_set.intersection(job.nodes) and not newcomer and self.surely_waits_for_resources(other):
                assert job.backfilled, f"job {job.id} has passed job {other.job.id}"
                horizon = self._horizon(other, first[node_set], starts.get(node_set, []))
                if not plan and horizon > rules.now:
                    plans = [self.plans[each.job.id] for each in before if each.job.id in self.plans]
                    assert rules.earliest_start(other, plans) >= horizon, (
                        f"job {job.id} has passed {other.job.id}, with no plan"
                    )
            if plan:
                starts.setdefault(node_set, []).append(plan.start)
        # A task has a higher id than the record that it has just left, so its siblings only seem to come before it.
        others = (each for each in before if not job.array_id or each.job.array_id != job.array_id)
        plans = [self.plans[each.job.id] for each in others if self._plan_of(each)]
        elsewhere = set(rules.nodes) - set(job.nodes)
        fits = rules.fits(
            entry, rules.now, job.time_limit or entry.duration, elsewhere, plans if job.backfilled else ()
        )
        assert fits, f"job {job.id} has started where it does not fit"

    def _plan_of(self, entry):
        plan = self.plans.get(entry.job.id)
        return plan if plan and plan.partition == entry.partition.name else None

    def _horizon(self, entry, position, starts):
        """The job is owed a plan if it could start before this time."""
        rules, depth = self.rules, self.rules.settings.backfill_depth
        if position <= depth:
            return inf
        is_known = (
            entry.job.id in self.timeline.backfill.unreserved_jobs
            and self.timeline.backfill.unreserved_since < rules.now
        )
        if entry.job.eligible_time + PLAN_AGE > rules.now or is_known:
            return 0
        return sorted(starts)[depth - 1] if len(starts) >= depth else inf

    def check_fresh_plans(self):
        """Each is for a job that waits for resources, and for no later than it must be."""
        plans = []
        for entry in self.queue:
            if plan := self._plan_of(entry):
                assert self.may_wait_for_resources(entry), (
                    f"job {entry.job.id} has a plan, but does not wait for resources"
                )
                if plan.start > self.rules.now:
                    earliest = self.rules.earliest_start(entry, plans)
                    # A job with no time limit takes nothing now that is planned for any time.
                    barred = entry.duration >= YEAR and self.rules.fits(
                        entry, self.rules.now + 0.001, YEAR, plans=plans
                    )
                    assert barred or plan.start <= earliest + 0.01, f"job {entry.job.id} could be planned earlier"
                plans.append(plan)
        assert len(plans) == len(self.plans), "a job that is not in the queue has a plan"


def _job_class_key(entry):
    """The key of its job class. Jobs that are alike in all of this stand behind one another."""
    job, spec = entry.job, entry.job.spec
    throttle = (job.array_id, spec.array_throttle) if job.array_id and spec.array_throttle else ()
    apart = job.id if job.nomination else throttle
    times = entry.duration, min(spec.time_min or inf, entry.duration)
    return entry.partition.name, job.owner, spec.account, spec.qos, spec.reservation, spec.request, times, apart
