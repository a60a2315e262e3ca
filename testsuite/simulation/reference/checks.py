"""What must hold after each event, and once the input has stopped."""

from collections import Counter
from math import inf

from msgspec.structs import replace
from simulation.reference.history import tasks_of
from simulation.reference.order import StartOrder
from simulation.reference.rules import NaiveRules, licenses_of
from simulation.rig import ROOT

from batchyard.client.transport.codec import encode
from batchyard.sched.model import calls, elastic, events, fairshare, reservations
from batchyard.sched.model.explanations import Explain, Explanation
from batchyard.sched.model.job import JobRef, JobState
from batchyard.sched.model.job_progress import LookUpPurgedJob
from batchyard.sched.model.replies import Refusal

_QUERIES = (
    calls.ListExpectedStarts,
    calls.ListLicenses,
    fairshare.ListShares,
    elastic.ShowScaling,
    reservations.ListReservations,
)
# What squeue may say of a job, by what really keeps it waiting.
_REASONS = {
    "held": ("JobHeld", "ReservationDeleted", "job_requeued_in_held_state"),
    "dependency": ("Dependency",),
    "begin": ("BeginTime",),
    "throttle": ("JobArrayTaskLimit",),
}


class Checks:
    """A reload and the queries cost far more than an event. Unless `thorough`, they follow only some events."""

    def __init__(self, random, thorough):
        self.sim = None
        self.counts = Counter()
        self._random = random
        self._thorough = thorough
        self._started = set()  # ids and runs
        self._preempted = set()
        self._victim_of_preemptor = {}  # the victim of each preemptor that has yet to start
        self._nominations = {}  # as they were before this event
        self._changed = True  # since the core last came to rest

    def excuse_preemptions(self):
        """Call this before input that may rightly undo a preemption that is under way."""
        self._victim_of_preemptor.clear()

    def after_event(self, event):
        sim = self.sim
        if not sim:
            return
        self.counts["events"] += 1
        by_timer = isinstance(event, events.Tick | elastic.ProviderResponse)
        if not by_timer or any(type(effect) is not elastic.ProviderRequest for effect in sim.effects):
            self._changed = True
        saved = [effect.job for effect in sim.effects if type(effect) is events.SaveJob]
        started = [job for job in saved if job.start_time and (job.id, job.run) not in self._started]
        for job in saved:
            if job.preempt_time and (job.id, job.run, job.preempt_time) not in self._preempted:
                self._preempted.add((job.id, job.run, job.preempt_time))
                self._check_victim(job, started)
        for job in started:
            self._started.add((job.id, job.run))
            self._victim_of_preemptor.pop(job.id, None)
            self.counts["backfilled" if job.backfilled else "started in order"] += 1
            if job.state is JobState.RUNNING:
                self._check_start(job, started)
        self._nominations = {job.id: job.nomination for job in sim.cluster.jobs.values()}

    def _check_victim(self, victim, started):
        self.counts[f"preempted: {victim.preempt_mode or 'suspend'}"] += 1
        if victim.grace_end_time == 0:
            victim_cpus = {allocated.node: allocated.resources.cpus for allocated in victim.placement}
            allocations = [allocated for job in started for allocated in job.placement]
            taken = any(victim_cpus.get(each.node, 0) & each.resources.cpus for each in allocations)
            assert taken, f"job {victim.id} was suspended for no job that then started on its CPUs"
            return
        log_lines = (each for each in self.sim.effects if type(each) is events.LogEvent and each.job == victim.id)
        preemptor = next(int(each.text.split()[-1]) for each in log_lines if each.text.startswith("is preempted by"))
        self._victim_of_preemptor[preemptor] = victim.id

    def _check_start(self, job, started):
        sim = self.sim
        assert not job.held and job.not_before <= sim.now, f"job {job.id} has started too early"
        assert sim.history.possibly_released(job), f"job {job.id} has started before its dependencies were met"
        rules = NaiveRules(sim, as_pending=job)
        rules.nominations = [
            each for each in rules.nominations if each.job.nomination == self._nominations.get(each.job.id)
        ]
        siblings = [each for each in rules.holders if job.array_id and each.array_id == job.array_id]
        siblings = [each for each in siblings if each.spec == job.spec or each not in started]  # which came first?
        assert not 0 < job.spec.array_throttle <= len(siblings), f"job {job.id} has started beyond its throttle"
        entry = next((each for each in rules.queue_entries(job) if each.partition.name == job.partition), None)
        assert entry, f"job {job.id} has started in a partition or reservation that is not open to it"
        assert not rules.breaks_limit(entry), f"job {job.id} has started beyond a limit"
        order = StartOrder(rules, sim.cluster.timeline)
        nomination = self._nominations.get(job.id)
        after_nominee = job.backfilled and any(self._nominations.get(each.id) for each in started)
        if after_nominee or (nomination and nomination.has_victims):
            order.queue = []  # a nominee goes first, and the backfill reservations on its nodes are dropped
        if any(type(effect) is LookUpPurgedJob for effect in sim.effects):
            order.queue = []  # the rig answers at once, so a later event may have dropped the backfill reservations
        order.check_start(entry)

    def when_settled(self):
        sim = self.sim
        if not sim or not sim.cluster.registration_wait.over:
            return
        if not (self._changed or self._sometimes(0.15)):  # then only time has passed
            return
        timeline = sim.cluster.timeline
        rules = NaiveRules(sim)
        self._check_preemptions(rules)
        if rules.pending:
            order = StartOrder(rules, timeline)
            missed_start = order.find_missed_start()
            assert not missed_start, missed_start
            if order.backfill_reservations and timeline.backfill.renewal_time == inf and self._sometimes(0.2):
                order.check_fresh_reservations()
        if self._changed:
            if self._sometimes(0.05):
                sim.core.check_invariants()
            if self._sometimes(0.025):
                self._check_reload(rules)
            if self._sometimes(0.012):
                self._check_queries()
        self._changed = False

    def _sometimes(self, probability):
        return self._random.random() < probability or self._thorough

    def _check_preemptions(self, rules):
        for preemptor, victim in self._victim_of_preemptor.items():
            job = rules.jobs.get(preemptor)
            assert job and job.nomination, f"job {victim} was preempted for job {preemptor}, which has not started"
        for nomination in rules.nominations:
            others = [each.job for name in nomination.tenants for each in rules.tenants[name]]
            others += [each for each in rules.holders if nomination.licenses and licenses_of(each)]
            assert any(map(rules.is_leaving, others)), f"job {nomination.job.id} waits for no victim"
        for job in rules.holders:
            if job.suspended_by and job.state is JobState.SUSPENDED:
                assert rules.is_displaced(job), f"job {job.id} could be resumed"

    def _check_reload(self, rules):
        """A restart works the priorities out afresh, and makes new backfill reservations. Nothing else may differ."""
        sim = self.sim
        reloaded = self.sim.reloaded_copy()
        self.counts["reloads"] += 1
        live_jobs = sim.cluster.jobs
        reloaded_jobs = reloaded.cluster.jobs
        assert live_jobs.keys() <= reloaded_jobs.keys(), "a reload loses a job"
        if _ids_by_priority(rules.pending) != _ids_by_priority([reloaded_jobs[job.id] for job in rules.pending]):
            return
        by_priority = not {"priority", "within"}.isdisjoint(rules.settings.preempt_mode)
        if by_priority and any(job.priority != reloaded_jobs[job.id].priority for job in live_jobs.values()):
            return
        has_old_reservations = sim.cluster.timeline.backfill.renewal_time < inf
        if has_old_reservations and any(job.backfilled and job.start_time >= sim.now for job in reloaded_jobs.values()):
            return
        started = [
            job
            for job in rules.pending
            if reloaded_jobs[job.id].start_time or job.pending_tasks != reloaded_jobs[job.id].pending_tasks
        ]
        if any(
            rules.breaks_limit(each, largest=True) and not rules.breaks_limit(each)
            for job in started
            for each in rules.queue_entries(job)
        ):
            return  # the nodes that register first may be those on which it keeps within a limit
        for job in reloaded_jobs.values():
            assert job.id in live_jobs, f"a reload adds job {job.id}"
            assert _decisions(job) == _decisions(live_jobs[job.id]), f"a reload changes job {job.id}"

    def _check_queries(self):
        sim = self.sim
        before = self._state()
        jobs = list(sim.cluster.jobs.values())
        if not self._thorough:
            waiting = [job for job in jobs if job.state is JobState.PENDING]
            jobs = self._random.sample(waiting, min(1, len(waiting))) + self._random.sample(jobs, min(1, len(jobs)))
        for job in jobs:
            number = self._random.choice(tasks_of(job)).number
            ref = JobRef(job.id) if number is None else JobRef(job.array_id, ((number, number, 1),))
            answer = self._ask(Explain(ref), job.owner)
            is_purged = job.finished and job.pending_tasks
            assert isinstance(answer, Explanation) or is_purged, f"why fails for job {job.id}: {answer}"
            if job.state is JobState.PENDING:
                self._ask(self._random.choice((calls.WillRun(job=ref), calls.WillRun(job.spec))), job.owner)
        for query in (*(kind() for kind in _QUERIES), fairshare.ListPriorityFactors(tuple(sim.cluster.jobs))):
            answer = self._ask(query)
            assert not isinstance(answer, Refusal), answer
        list(sim.core.list_jobs(ROOT, calls.ListJobs(steps=True)))
        list(sim.core.list_nodes(ROOT, calls.ListNodes()))
        after = self._state()
        assert after == before, f"a query has changed {[key for key in before if before[key] != after.get(key)]}"

    def _ask(self, query, caller=ROOT):
        sim = self.sim
        self.counts["queries"] += 1
        effects = sim.core.handle(events.RpcReceived(0, caller, query), sim.now)
        while not effects:
            effects = sim.core.handle(events.Tick(), sim.now)
        assert [type(effect) for effect in effects] == [events.SendReply], (
            f"{type(query).__name__} has effects: {effects}"
        )
        return effects[0].answer

    def _state(self):
        cluster = self.sim.cluster
        state = {f"job {job.id}": encode(replace(job, reason="")) for job in cluster.jobs.values()}
        state["timeline"] = (
            dict(cluster.timeline.reservations),
            dict(cluster.timeline.nominations),
            set(cluster.timeline.backfill.unreserved_jobs),
        )
        state["queue"] = {
            job_class: (dict(job_class.members), job_class.blocked) for job_class in cluster.queue.job_classes.values()
        }
        return state | {"wake time": self.sim.core.wake_time, "last id": cluster.last_job_id}

    def at_the_end(self):
        """Nothing runs, and nothing is due. Each job that is left must say truly why it cannot start."""
        sim = self.sim
        rules = NaiveRules(self.sim)
        if self._sometimes(0.2):
            self._check_queries()
        for job in (job for part in sim.core.list_jobs(ROOT, calls.ListJobs()) for job in part.jobs):
            if not job.finished:
                assert job.state is JobState.PENDING, f"job {job.id} is {job.shown_state} for ever"
                reasons = self._true_reasons(rules, job)
                assert job.reason.startswith(reasons), f"job {job.id} waits for ever for {job.reason}, not {reasons}"
                self.counts[f"left: {job.reason.split()[0]}"] += 1

    def _true_reasons(self, rules, job):
        cause = rules.ineligibility(job)
        reasons = _REASONS.get(cause, ())
        if cause and not (cause == "dependency" and rules.history.possibly_released(job)):
            return reasons
        entries = rules.queue_entries(job)
        could_be_launched = {name for name, node in rules.nodes.items() if node.type and self.sim.may_launch(name)}
        if len(entries) < len(job.spec.partitions):
            reasons += ("Partition", "BadConstraints", "License request", "QOS", "Assoc")
        for entry in entries:
            if rules.breaks_limit(entry, largest=True):
                reasons += ("QOS", "Assoc")
            if not rules.fits_when_idle(entry, (rules.usable | could_be_launched).intersection(entry.nodes)):
                reasons += ("Nodes required for job are DOWN", "ReqNodeNotAvail, UnavailableNodes")
        return reasons


def _ids_by_priority(jobs):
    return [job.id for job in sorted(jobs, key=lambda job: job.priority_key)]


def _decisions(job):
    """What the scheduler has decided about the job."""
    return job.state, job.run, job.held, job.pending_tasks, job.grace_end_time, bool(job.nomination)
