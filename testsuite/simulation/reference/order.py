"""Who may start, by the naive rules: in order, by preemption, or by backfill.

Which resources a plan names is the scheduler's choice. So its plans are taken as evidence, and then checked: each job
that is owed a plan must have one, and a fresh plan must be for the earliest time.
"""

from collections import Counter
from math import inf

from simulation.reference.rules import YEAR, Promise, licenses_of, tenant

from batchyard.sched.state.timeline import LICENSES

PLAN_AGE = 900


class Order:
    def __init__(self, rules, timeline):
        self.rules, self.timeline = rules, timeline
        self.queue = rules.queue()
        self.plans = {job: self._promise(plan) for job, plan in timeline.reservations.items() if job in rules.jobs}

    def _promise(self, plan):
        job, partition = self.rules.jobs[plan.job], plan.job_class.sched_class.partition
        tenants = {
            name: tenant(job, partition, name, share) for name, share in plan.by_node.items() if name != LICENSES
        }
        return Promise(job, partition, plan.start, plan.end, tenants, licenses_of(job))

    def may_wait_for_room(self, place):
        """Such a job holds its nodes against later ones. Any other holds nothing."""
        rules = self.rules
        if place.job.nomination or rules.limit(place):
            return False
        if rules.settings.backfill:
            return rules.fits_when_idle(place, rules.usable.intersection(place.nodes))
        return self._is_let_in(place) and not self._lacks_licenses(place)

    def surely_waits_for_room(self, place):
        rules = self.rules
        is_free = rules.history.surely_free(place.job) and not rules.limit(place, self._promises(), largest=True)
        if licenses_of(place.job) and not rules.settings.backfill:  # it may hold only the licences
            return False
        return is_free and self.may_wait_for_room(place) and self._is_let_in(place)

    def _is_let_in(self, place):
        rules, spec = self.rules, place.job.spec
        shortest = min(spec.time_min or inf, place.duration)
        return rules.fits_when_idle(place, rules.unreserved(place, rules.now, rules.now + shortest))

    def _lacks_licenses(self, place):
        rules = self.rules
        held = sum(map(licenses_of, rules.holders)) + sum(each.licenses for each in rules.nominations)
        return held + licenses_of(place.job) > sum(each.count for each in rules.settings.licenses) and licenses_of(
            place.job
        )

    def _promises(self):
        return [*self.rules.nominations, *self.plans.values()]

    def could_start(self):
        """The first job that the rules would start or preempt for now, and how."""
        rules, held, plans, lanes = self.rules, set(), [], {}
        licenses_held = False
        for place in self.queue:
            job, key = place.job, _lane(place)
            if key in lanes:
                continue
            waits = self.may_wait_for_room(place)
            lanes[key] = frozenset(place.nodes) if waits else None
            if rules.history.surely_free(job) and not rules.limit(place, rules.nominations, largest=True):
                in_order = not (licenses_of(job) and (held if rules.settings.backfill else licenses_held))
                has_room = rules.fits(place, rules.now, min(job.spec.time_min or inf, place.duration))
                if has_room and in_order and rules.fits(place, rules.now, place.duration, held):
                    return f"job {job.id} could start in order"
                if in_order and self._could_preempt(place, held):
                    return f"job {job.id} could preempt"
                if (
                    has_room
                    and rules.settings.backfill
                    and not job.nomination
                    and self._could_backfill(place, plans, lanes)
                ):
                    return f"job {job.id} could be backfilled"
            licenses_held |= bool(licenses_of(job)) and not job.nomination and not rules.limit(place)
            if waits:
                held |= set(place.nodes)
            if (plan := self.plans.get(job.id)) and plan.partition == place.partition.name:
                plans.append(plan)
        return ""

    def _could_preempt(self, place, held):
        rules, job = self.rules, place.job
        if not rules.settings.preempt_type or job.nomination:
            return False
        others = (each for each in self.queue if each.job is job and each is not place)
        return rules.could_preempt(place, held) and not any(rules.fits(o, rules.now, o.duration) for o in others)

    def _could_backfill(self, place, plans, lanes):
        rules = self.rules
        closed = set()
        for nodes, count in self._territories(place).items():
            if count > rules.settings.backfill_tries:
                closed |= nodes
        durations = {place.duration, min(place.job.spec.time_min or inf, place.duration)}
        if not any(rules.fits(place, rules.now, duration, closed, plans) for duration in durations):
            return False
        return not rules.limit(place, [*rules.nominations, *plans], largest=True)

    def _territories(self, last):
        """How many unlike jobs could use each set of nodes, down to this one."""
        lanes = {_lane(place): frozenset(place.nodes) for place in self.queue if place.rank <= last.rank}
        return Counter(lanes.values())

    def check_start(self, place):
        """Of a job that has just started, and that the rules see as still pending."""
        rules, job = self.rules, place.job
        before = [each for each in self.queue if each.rank < place.rank and each.job.id != job.id]
        first, seen, starts = Counter(), set(), {}
        for own in rules.places(job):  # where it stood earlier too, it has taken a place and had a plan
            if own.rank < place.rank:
                first[frozenset(own.nodes)] += 1
                starts.setdefault(frozenset(own.nodes), []).append(rules.now)
        for other in before:
            territory = frozenset(other.nodes)
            if _lane(other) in seen or not self.may_wait_for_room(other):
                continue
            seen.add(_lane(other))
            first[territory] += 1
            plan = self.plans.get(other.job.id)
            newcomer = other.job.spec.dependencies.items or other.job.array_id  # a start may just have let it in
            if territory.intersection(job.nodes) and not newcomer and self.surely_waits_for_room(other):
                assert job.backfilled, f"job {job.id} has passed job {other.job.id}"
                horizon = self._horizon(other, first[territory], starts.get(territory, []))
                if not plan and horizon > rules.now:
                    plans = [self.plans[each.job.id] for each in before if each.job.id in self.plans]
                    assert rules.earliest(other, plans) >= horizon, (
                        f"job {job.id} has passed {other.job.id}, with no plan"
                    )
            if plan:
                starts.setdefault(territory, []).append(plan.start)
        # A task has a higher id than the record that it has just left, so its siblings only seem to come before it.
        others = (each for each in before if not job.array_id or each.job.array_id != job.array_id)
        plans = [self.plans[each.job.id] for each in others if self._plan_of(each)]
        elsewhere = set(rules.nodes) - set(job.nodes)
        fits = rules.fits(
            place, rules.now, job.time_limit or place.duration, elsewhere, plans if job.backfilled else ()
        )
        assert fits, f"job {job.id} has started where it does not fit"

    def _plan_of(self, place):
        plan = self.plans.get(place.job.id)
        return plan if plan and plan.partition == place.partition.name else None

    def _horizon(self, place, position, starts):
        """The job is owed a plan if it could start before this time."""
        rules, depth = self.rules, self.rules.settings.backfill_depth
        if position <= depth:
            return inf
        is_known = (
            place.job.id in self.timeline.backfill.unreserved_jobs
            and self.timeline.backfill.unreserved_since < rules.now
        )
        if place.job.eligible_time + PLAN_AGE > rules.now or is_known:
            return 0
        return sorted(starts)[depth - 1] if len(starts) >= depth else inf

    def check_fresh_plans(self):
        """Each is for a job that waits for room, and for no later than it must be."""
        plans = []
        for place in self.queue:
            if plan := self._plan_of(place):
                assert self.may_wait_for_room(place), f"job {place.job.id} has a plan, but does not wait for room"
                if plan.start > self.rules.now:
                    earliest = self.rules.earliest(place, plans)
                    # A job with no time limit takes nothing now that is planned for any time.
                    barred = place.duration >= YEAR and self.rules.fits(
                        place, self.rules.now + 0.001, YEAR, plans=plans
                    )
                    assert barred or plan.start <= earliest + 0.01, f"job {place.job.id} could be planned earlier"
                plans.append(plan)
        assert len(plans) == len(self.plans), "a job that is not in the queue has a plan"


def _lane(place):
    """Jobs that are alike in all of this stand behind one another."""
    job, spec = place.job, place.job.spec
    throttle = (job.array_id, spec.array_throttle) if job.array_id and spec.array_throttle else ()
    apart = job.id if job.nomination else throttle
    times = place.duration, min(spec.time_min or inf, place.duration)
    return place.partition.name, job.owner, spec.account, spec.qos, spec.reservation, spec.request, times, apart
