"""Dependencies and array throttles: what they decide, and what that costs."""

import itertools
import sys

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN, AccountingRig

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.ranges import parse_ranges
from batchyard.sched.lifecycle.job_transitions import DEFAULT_REQUEUE_DELAY
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import SUCCESS, Exit, JobRef, JobSpec, JobState

FAILURE = Exit(1)
NEVER = "DependencyNeverSatisfied"


class DependencyRig(AccountingRig):
    """Jobs are named as users name them: `7`, or `7_3`."""

    def __init__(self, *commands, **settings):
        super().__init__(*commands, **{"min_job_age": 60, "max_array_size": 10**6, "max_job_count": 10**6} | settings)

    def add(self, dependencies="", array="", **fields):
        tasks = parse_ranges(array) if array else ()
        job = self.job(dependencies=parse_dependencies(dependencies), array=tasks, **fields)
        return job if isinstance(job, str) else job.id

    def ref(self, name):
        job, _, tasks = str(name).partition("_")
        return JobRef(int(job), parse_ranges(tasks) if tasks else ())

    def listed(self, name):
        parts = self.core.list_jobs(ANN, calls.ListJobs(calls.JobFilter(jobs=(self.ref(name),))))
        return [job for part in parts for job in part.jobs]

    def status(self, name):
        (job,) = self.listed(name)
        return job.reason if job.state is JobState.PENDING else job.state

    def tasks(self, array):
        """The array's task ids, by their state or reason."""
        found = {}
        for job in self.listed(array):
            tasks = ranges.members(job.tasks)
            found.setdefault(job.reason if job.state is JobState.PENDING else job.state, []).extend(tasks)
        return {status: ranges.format_ids(tasks) for status, tasks in found.items()}

    def unmet(self, name):
        return self.listed(name)[0].unmet_dependencies

    def end_jobs(self, name, exit=SUCCESS):
        for job in self.listed(name):
            self.finish(job.id, exit)

    def control(self, action, name):
        assert not self.call(calls.ControlJobs((self.ref(name),), action), ANN)[0].failures
        if action is JobAction.REQUEUE:
            self.wait(DEFAULT_REQUEUE_DELAY + 1)

    def cancel(self, name):
        assert not self.call(calls.KillJobs((self.ref(name),)))[0].failures

    def update(self, name, /, **fields):
        (answer,) = self.call(calls.UpdateJobs((self.ref(name),), tuple(fields), JobSpec(**fields)))
        return [refusal.message for _, refusal in answer.failures]

    def purge(self):
        """Lets the finished jobs be purged from memory."""
        self.wait(200)


DISRUPTIONS = {
    "nothing": lambda rig: None,
    "reconfigure": DependencyRig.reconfigure,
    "restart": DependencyRig.restart,
    "purge": DependencyRig.purge,
    "purge and reconfigure": lambda rig: (rig.purge(), rig.reconfigure()),
    "purge and restart": lambda rig: (rig.purge(), rig.restart()),
}
disruptions = pytest.mark.parametrize("disruption", DISRUPTIONS.values(), ids=DISRUPTIONS)


@disruptions
def test_what_happened_decides_before_and_after_the_submission(disruption):
    rig = DependencyRig()
    good, bad, mixed = rig.add(), rig.add(), rig.add(array="0-5", array_throttle=2)
    rig.cancel(f"{mixed}_3-4")
    expected = {
        f"afterok:{good}": "RUNNING",
        f"afternotok:{good}": NEVER,
        f"afterok:{bad}": NEVER,
        f"afternotok:{bad}": "RUNNING",
        f"afterok:{mixed}": NEVER,
        f"afternotok:{mixed}": "RUNNING",
        f"afterok:{mixed}_0": "RUNNING",
        f"afternotok:{mixed}_0": NEVER,
        f"afterok:{mixed}_1": NEVER,
        f"afternotok:{mixed}_4": "RUNNING",
        f"afterok:{mixed}_5": "RUNNING",
        f"afterok:{good}_9": "RUNNING",
        f"afterok:{bad}?afternotok:{good}": NEVER,
    }
    before = {dependencies: rig.add(dependencies, hold=True) for dependencies in expected}
    for name, exit in ((good, SUCCESS), (bad, FAILURE), (f"{mixed}_1", FAILURE)):
        rig.end_jobs(name, exit)
    for task in (0, 2, 5):
        rig.end_jobs(f"{mixed}_{task}")
    disruption(rig)
    for job in before.values():
        rig.control(JobAction.RELEASE, job)
    after = {dependencies: rig.add(dependencies) for dependencies in expected}
    for jobs in (before, after):
        assert {dependencies: rig.status(job) for dependencies, job in jobs.items()} == expected


def test_a_job_that_never_was_is_refused_or_not_waited_for():
    rig = DependencyRig()
    assert rig.add("afterok:7") == "job 7 does not exist"
    assert rig.status(rig.add("afterany:1:2")) == "RUNNING"


@disruptions
def test_a_delay_counts_from_the_real_start(disruption):
    rig = DependencyRig()
    array = rig.add(array="0-1")
    rig.control(JobAction.REQUEUE_HOLD, f"{array}_0")
    rig.end_jobs(array)
    rig.wait(20)
    rig.control(JobAction.RELEASE, f"{array}_0")
    rig.end_jobs(array)
    started = rig.now
    early, late = rig.add(f"after:{array}_1+10"), rig.add(f"after:{array}+10")
    disruption(rig)
    rig.wait(started + 700 - rig.now)
    assert [rig.cluster.jobs[job].start_time - started for job in (early, late)] == [580, 600]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("kind", ["afterok:{}", "afterok:{}_1", "aftercorr:{}"])
def test_a_requeued_parent_that_succeeds_revives_its_dependents(kind, restarts):
    rig = DependencyRig()
    parent = rig.add(array="0-1")
    child = rig.add(kind.format(parent), array="1", mail_types=("INVALID_DEPEND",))
    rig.end_jobs(f"{parent}_1", FAILURE)
    rig.end_jobs(f"{parent}_0")
    if restarts:
        rig.restart()
    assert rig.status(child) == NEVER and len(rig.mails) == 1
    rig.control(JobAction.REQUEUE, f"{parent}_1")
    assert rig.status(child) == "Dependency"
    rig.end_jobs(f"{parent}_1")
    assert rig.status(child) == "RUNNING"
    assert rig.call(calls.WaitForJob(parent))[0].exit == SUCCESS


def test_a_failure_that_was_purged_is_not_undone_by_another_tasks_requeue():
    rig = DependencyRig()
    parent = rig.add(array="0-1")
    child = rig.add(f"afterok:{parent}")
    rig.end_jobs(f"{parent}_0", Exit(3))
    assert rig.status(child) == "Dependency"
    rig.purge()
    rig.end_jobs(f"{parent}_1", FAILURE)
    rig.restart()
    rig.control(JobAction.REQUEUE, f"{parent}_1")
    rig.end_jobs(f"{parent}_1")
    assert (rig.status(child), rig.call(calls.WaitForJob(parent))[0].exit) == (NEVER, Exit(3))


@pytest.mark.parametrize("kind", ["afterok:{}", "after:{}", "aftercorr:{}", "singleton"])
def test_what_was_met_stays_met_but_only_for_those_that_saw_it(kind):
    rig = DependencyRig()
    parent, gate = rig.add(array="0", name="same"), rig.add(name="gate")
    dependencies = f"{kind.format(parent)},afterany:{gate}"
    child = rig.add(dependencies, array="0", name="same")
    rig.end_jobs(parent)
    assert rig.unmet(child) == parse_dependencies(f"afterany:{gate}")
    rig.control(JobAction.REQUEUE_HOLD, parent)
    late = rig.add(dependencies, array="0", name="same")
    rig.restart()
    rig.end_jobs(gate)
    assert (rig.status(child), rig.status(late)) == ("RUNNING", "Dependency")


def test_a_job_that_is_cancelled_and_requeued_still_waits():
    rig = DependencyRig()
    parent = rig.add()
    child = rig.add(f"afternotok:{parent}")
    rig.end_jobs(parent)
    rig.cancel(child)
    rig.control(JobAction.REQUEUE, child)
    assert rig.status(child) == NEVER


@disruptions
@pytest.mark.parametrize("submitted_first", [True, False])
def test_aftercorr_goes_task_by_task(disruption, submitted_first):
    rig = DependencyRig()
    parent = rig.add(array="0-9", array_throttle=4)
    child = rig.add(f"aftercorr:{parent}", array="0-11") if submitted_first else None
    rig.cancel(f"{parent}_7-9")
    for task, exit in ((0, SUCCESS), (1, FAILURE), (2, SUCCESS), (4, SUCCESS)):
        rig.end_jobs(f"{parent}_{task}", exit)
    disruption(rig)
    child = child or rig.add(f"aftercorr:{parent}", array="0-11")
    assert rig.tasks(child) == {"RUNNING": "0,2,4", NEVER: "1,7-9", "Dependency": "3,5-6,10-11"}
    rig.end_jobs(parent)
    disruption(rig)
    assert rig.tasks(child) == {"RUNNING": "0,2-6", NEVER: "1,7-11"}


@pytest.mark.parametrize("parent_tasks", ["", "0-1"])
def test_tasks_without_a_counterpart_wait_for_the_whole_parent(parent_tasks):
    rig = DependencyRig()
    parent = rig.add(array=parent_tasks)
    child = rig.add(f"aftercorr:{parent}", array="1-7:2")
    assert rig.tasks(child) == {"Dependency": "1,3,5,7"}
    rig.end_jobs(parent)
    assert rig.tasks(child) == {"RUNNING": "1,3,5,7"}


def test_aftercorr_needs_all_its_parents_or_any_one():
    rig = DependencyRig()
    first, second = rig.add(array="0-2"), rig.add(array="0-2")
    both = rig.add(f"aftercorr:{first}:{second}", array="0-2", kill_on_invalid_dependency=True)
    either = rig.add(f"aftercorr:{first}?aftercorr:{second}", array="0-2")
    for name, exit in ((f"{first}_0-1", SUCCESS), (f"{second}_0", SUCCESS), (f"{first}_2", FAILURE)):
        rig.end_jobs(name, exit)
    assert rig.tasks(both) == {"RUNNING": "0", "Dependency": "1", "CANCELLED": "2"}
    assert rig.tasks(either) == {"RUNNING": "0-1", "Dependency": "2"}


def test_aftercorr_on_a_large_array_keeps_ranges_together():
    rig = DependencyRig()
    parent = rig.add(array="0-499999", hold=True)
    child = rig.add(f"aftercorr:{parent}", array="0-499999")
    rig.cancel(f"{parent}_1000-299999")
    assert [job.task_count for job in rig.listed(child)] == [201_000, 299_000]


def test_aftercorr_divides_many_runs_of_tasks():
    rig = DependencyRig()
    parent = rig.add(array="0-4999", hold=True)
    rig.cancel(f"{parent}_1-4999:2")
    rig.cancel(f"{parent}_2-4999:4")
    child = rig.add(f"aftercorr:{parent}", array=",".join(str(task) for task in range(5000) if task % 5))
    waiting = [task for task in range(5000) if task % 5 and not task % 4]
    for _ in ("submitted", "restarted"):
        assert rig.tasks(child)["Dependency"] == ranges.format_ids(waiting) and len(rig.listed(child)) < 10
        rig.restart()


def test_singleton_goes_in_order_and_wakes_on_a_rename():
    rig = DependencyRig()
    first, second, third = (rig.add("singleton", name="only") for _ in range(3))
    assert not rig.update(first, name="other")
    assert (rig.status(second), rig.status(third)) == ("RUNNING", "Dependency")
    assert not rig.update(third, name="other")
    rig.end_jobs(second)
    assert rig.status(third) == "Dependency"
    rig.end_jobs(first)
    assert rig.status(third) == "RUNNING"


def test_singleton_wakes_when_a_later_job_of_its_name_is_requeued():
    rig = DependencyRig()
    gate, waiter, later = rig.add(name="only"), rig.add("singleton", name="only"), rig.add(name="only")
    rig.end_jobs(gate)
    assert rig.status(waiter) == "Dependency"
    rig.control(JobAction.REQUEUE_HOLD, later)
    rig.end_jobs(later)
    assert rig.status(waiter) == "RUNNING"


def test_an_update_replaces_the_list_of_the_named_tasks_and_refuses_a_cycle():
    rig = DependencyRig()
    gate = rig.add()
    array = rig.add(f"afterok:{gate}", array="0-3")
    follower = rig.add(f"afterany:{array}")
    for dependencies in (f"afterok:{array}", f"afterok:{follower}"):
        assert rig.update(f"{array}_1", dependencies=parse_dependencies(dependencies)) == ["Circular job dependency"]
    assert not rig.update(f"{array}_2", dependencies=parse_dependencies(f"after:{gate}"))
    assert not rig.update(f"{array}_3", dependencies=parse_dependencies(f"after:{array}_2"))
    assert rig.tasks(array) == {"RUNNING": "2-3", "Dependency": "0-1"}


@pytest.mark.parametrize("split", [False, True])
def test_a_throttle_lets_the_next_task_go_whatever_frees_the_place(split):
    rig = DependencyRig()
    array = rig.add(array="0-5", array_throttle=1, hold=True)
    rig.control(JobAction.RELEASE, f"{array}_0-5" if split else array)
    assert rig.tasks(array).keys() == {"RUNNING", "JobArrayTaskLimit"} and len(rig.cluster.allocations) == 1
    for free in (rig.end_jobs, rig.cancel, lambda name: rig.control(JobAction.REQUEUE_HOLD, name)):
        free(name := f"{array}_{rig.tasks(array)['RUNNING']}")
        rig.end_jobs(name)
        assert "," not in (running := rig.tasks(array)["RUNNING"]) and f"{array}_{running}" != name
    assert not rig.update(array, array_throttle=2)
    assert len(rig.cluster.allocations) == 2


def test_a_request_that_is_not_sliced_names_only_so_many_separate_tasks():
    rig = DependencyRig()
    array = rig.add(array="0-99999", hold=True)
    (refusal,) = rig.call(Explain(rig.ref(f"{array}_0-99999:2")))
    assert refusal.detail == f"this request may name at most {ranges.MAX_SPANS} separate tasks or ranges"


def test_tasks_that_start_or_are_updated_alike_share_their_spec():
    rig = DependencyRig(select="cr_cpu_memory", default_mem_per_cpu=100)
    array = rig.add(array="0-29")
    assert not rig.update(f"{array}_20-28", comment="later")
    assert len(rig.cluster.jobs) == 30 and len({id(job.spec) for job in rig.cluster.jobs.values()}) == 3


def lines_run(action):
    """A measure of cost that does not depend on the machine."""
    counter = itertools.count()

    def trace(*_):
        next(counter)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return next(counter)


def submit_many(rig, count, dependencies, **fields):
    for number in range(count):
        rig.add(dependencies.format(number + 10), **fields)


def submit_split_array(rig, count, dependencies, **fields):
    array = rig.add(dependencies, array=f"0-{count}", hold=True, **fields)
    rig.control(JobAction.RELEASE, f"{array}_0-{count}")


# Job 1 is an array, of which one task runs at a time.
WAITERS = {
    "on the array": lambda rig, count: submit_many(rig, count, "afterok:1"),
    "on the array, each its own list": lambda rig, count: submit_many(rig, count, "afterok:1,after:1+{}"),
    "on its other tasks": lambda rig, count: submit_many(rig, count, "afterok:1_{}"),
    "on its name": lambda rig, count: submit_many(rig, count, "singleton"),
    "aftercorr": lambda rig, count: submit_split_array(rig, count, "aftercorr:1", array_throttle=1),
    "aftercorr in small arrays": lambda rig, count: [
        rig.add("aftercorr:1", array=f"{task}-{task + 1}") for task in range(20, 20 + count)
    ],
    "with a long list": lambda rig, count: submit_split_array(
        rig, count, "afterok:" + ":".join(f"1_{task}" for task in range(count))
    ),
    "siblings": lambda rig, count: [
        rig.control(action, f"1_1-{count}") for action in (JobAction.HOLD, JobAction.RELEASE)
    ],
}


@pytest.mark.parametrize("waiters", WAITERS.values(), ids=WAITERS)
def test_an_end_costs_the_same_however_many_wait(waiters):
    def cost(count):
        rig = DependencyRig()
        rig.core.check_invariants = lambda: None
        rig.add(array="0-999", array_throttle=1)
        waiters(rig, count)
        ((node, key),) = rig.running
        return lines_run(lambda: rig.end(node, key))

    assert cost(300) < 1.1 * cost(20)


@pytest.mark.parametrize("change", ["release", "review"])
def test_a_change_to_many_jobs_is_made_in_slices_and_starts_them_in_order(change):
    rig = DependencyRig()
    rig.core.check_invariants = lambda: None
    parent = rig.add(ntasks=20)
    jobs = [rig.add(f"afterok:{parent}" * (change == "release"), ntasks=20, nice=200 - 2 * n) for n in range(100)]
    rig.cluster.time_slice.clock = itertools.count(0, 0.001).__next__
    if change == "review":
        rig.handle(events.Reconfigured(replace(rig.config)))
    rig.end_jobs(parent)
    rig.handle(events.Tick())
    assert 0 < len(rig.cluster.queue.classes_of) < 30 and not rig.cluster.allocations
    rig.wait(0)
    assert list(rig.cluster.allocations) == jobs[-1:]


def test_a_user_who_keeps_releasing_many_jobs_does_not_keep_others_from_starting():
    rig = DependencyRig()
    rig.core.check_invariants = lambda: None
    parent = rig.add(hold=True)
    submit_many(rig, 200, f"afterok:{parent}")
    rig.cluster.time_slice.clock = itertools.count(0, 0.001).__next__
    rig.cancel(parent)
    other = rig.add()
    for _ in range(5):
        for change in (lambda: rig.control(JobAction.REQUEUE_HOLD, parent), lambda: rig.cancel(parent)):
            rig.now += 1
            change()
            for _ in range(3):
                rig.handle(events.Tick())
    assert rig.cluster.changed.dependency_work and rig.status(other) == "RUNNING"
