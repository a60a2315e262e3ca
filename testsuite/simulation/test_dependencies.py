"""Dependencies and array throttles: what they decide, and what that costs."""

import itertools
import sys

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN, AccountingRig

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.conf.values.ranges import parse_ranges
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import SUCCESS, Exit, JobRef, JobSpec, JobState

FAILURE = Exit(1)
NEVER = "DependencyNeverSatisfied"


class Yard(AccountingRig):
    """Jobs are named as users name them: `7`, or `7_3`."""

    def __init__(self, **settings):
        super().__init__(**{"min_job_age": 60, "max_array_size": 10**6, "max_job_count": 10**6} | settings)

    def add(self, needs="", array="", **fields):
        tasks = parse_ranges(array) if array else ()
        job = self.job(dependencies=parse_dependencies(needs), array=tasks, **fields)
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

    def left(self, name):
        return self.listed(name)[0].unmet_dependencies

    def stop(self, name, exit=SUCCESS):
        for job in self.listed(name):
            self.finish(job.id, exit)

    def do(self, action, name):
        assert not self.call(calls.ControlJobs((self.ref(name),), action), ANN)[0].failures

    def cancel(self, name):
        assert not self.call(calls.KillJobs((self.ref(name),)))[0].failures

    def update(self, name, /, **fields):
        (answer,) = self.call(calls.UpdateJobs((self.ref(name),), tuple(fields), JobSpec(**fields)))
        return [refusal.message for _, refusal in answer.failures]

    def forget(self):
        """Lets the finished jobs leave memory."""
        self.wait(200)


UPHEAVALS = {
    "nothing": lambda yard: None,
    "reconfigure": Yard.reconfigure,
    "restart": Yard.restart,
    "purge": Yard.forget,
    "purge and reconfigure": lambda yard: (yard.forget(), yard.reconfigure()),
    "purge and restart": lambda yard: (yard.forget(), yard.restart()),
}
upheavals = pytest.mark.parametrize("upheaval", UPHEAVALS.values(), ids=UPHEAVALS)


@upheavals
def test_what_happened_decides_before_and_after_the_submission(upheaval):
    yard = Yard()
    good, bad, mixed = yard.add(), yard.add(), yard.add(array="0-5", array_throttle=2)
    yard.cancel(f"{mixed}_3-4")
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
    before = {needs: yard.add(needs, hold=True) for needs in expected}
    for name, exit in ((good, SUCCESS), (bad, FAILURE), (f"{mixed}_1", FAILURE)):
        yard.stop(name, exit)
    for task in (0, 2, 5):
        yard.stop(f"{mixed}_{task}")
    upheaval(yard)
    for job in before.values():
        yard.do(JobAction.RELEASE, job)
    after = {needs: yard.add(needs) for needs in expected}
    for jobs in (before, after):
        assert {needs: yard.status(job) for needs, job in jobs.items()} == expected


def test_a_job_that_never_was_is_refused_or_not_waited_for():
    yard = Yard()
    assert yard.add("afterok:7") == "job 7 does not exist"
    assert yard.status(yard.add("afterany:1:2")) == "RUNNING"


@upheavals
def test_a_delay_counts_from_the_real_start(upheaval):
    yard = Yard()
    array = yard.add(array="0-1")
    yard.do(JobAction.REQUEUE_HOLD, f"{array}_0")
    yard.stop(array)
    yard.wait(20)
    yard.do(JobAction.RELEASE, f"{array}_0")
    yard.stop(array)
    began = yard.now
    early, late = yard.add(f"after:{array}_1+10"), yard.add(f"after:{array}+10")
    upheaval(yard)
    yard.wait(began + 700 - yard.now)
    assert [yard.cluster.jobs[job].start_time - began for job in (early, late)] == [580, 600]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("kind", ["afterok:{}", "afterok:{}_1", "aftercorr:{}"])
def test_a_requeued_parent_that_succeeds_revives_its_dependents(kind, restarts):
    yard = Yard()
    parent = yard.add(array="0-1")
    child = yard.add(kind.format(parent), array="1", mail_types=("INVALID_DEPEND",))
    yard.stop(f"{parent}_1", FAILURE)
    yard.stop(f"{parent}_0")
    if restarts:
        yard.restart()
    assert yard.status(child) == NEVER and len(yard.mails) == 1
    yard.do(JobAction.REQUEUE, f"{parent}_1")
    assert yard.status(child) == "Dependency"
    yard.stop(f"{parent}_1")
    assert yard.status(child) == "RUNNING"
    assert yard.call(calls.WaitForJob(parent))[0].exit == SUCCESS


def test_a_failure_that_has_left_memory_is_not_undone_by_another_tasks_requeue():
    yard = Yard()
    parent = yard.add(array="0-1")
    child = yard.add(f"afterok:{parent}")
    yard.stop(f"{parent}_0", Exit(3))
    assert yard.status(child) == "Dependency"
    yard.forget()
    yard.stop(f"{parent}_1", FAILURE)
    yard.restart()
    yard.do(JobAction.REQUEUE, f"{parent}_1")
    yard.stop(f"{parent}_1")
    assert (yard.status(child), yard.call(calls.WaitForJob(parent))[0].exit) == (NEVER, Exit(3))


@pytest.mark.parametrize("kind", ["afterok:{}", "after:{}", "aftercorr:{}", "singleton"])
def test_what_was_met_stays_met_but_only_for_those_that_saw_it(kind):
    yard = Yard()
    parent, gate = yard.add(array="0", name="same"), yard.add(name="gate")
    needs = f"{kind.format(parent)},afterany:{gate}"
    child = yard.add(needs, array="0", name="same")
    yard.stop(parent)
    assert yard.left(child) == parse_dependencies(f"afterany:{gate}")
    yard.do(JobAction.REQUEUE_HOLD, parent)
    late = yard.add(needs, array="0", name="same")
    yard.restart()
    yard.stop(gate)
    assert (yard.status(child), yard.status(late)) == ("RUNNING", "Dependency")


def test_a_job_that_is_cancelled_and_requeued_still_waits():
    yard = Yard()
    parent = yard.add()
    child = yard.add(f"afternotok:{parent}")
    yard.stop(parent)
    yard.cancel(child)
    yard.do(JobAction.REQUEUE, child)
    assert yard.status(child) == NEVER


@upheavals
@pytest.mark.parametrize("submitted_first", [True, False])
def test_aftercorr_goes_task_by_task(upheaval, submitted_first):
    yard = Yard()
    parent = yard.add(array="0-9", array_throttle=4)
    child = yard.add(f"aftercorr:{parent}", array="0-11") if submitted_first else None
    yard.cancel(f"{parent}_7-9")
    for task, exit in ((0, SUCCESS), (1, FAILURE), (2, SUCCESS), (4, SUCCESS)):
        yard.stop(f"{parent}_{task}", exit)
    upheaval(yard)
    child = child or yard.add(f"aftercorr:{parent}", array="0-11")
    assert yard.tasks(child) == {"RUNNING": "0,2,4", NEVER: "1,7-9", "Dependency": "3,5-6,10-11"}
    yard.stop(parent)
    upheaval(yard)
    assert yard.tasks(child) == {"RUNNING": "0,2-6", NEVER: "1,7-11"}


@pytest.mark.parametrize("parent_tasks", ["", "0-1"])
def test_tasks_without_a_counterpart_wait_for_the_whole_parent(parent_tasks):
    yard = Yard()
    parent = yard.add(array=parent_tasks)
    child = yard.add(f"aftercorr:{parent}", array="1-7:2")
    assert yard.tasks(child) == {"Dependency": "1,3,5,7"}
    yard.stop(parent)
    assert yard.tasks(child) == {"RUNNING": "1,3,5,7"}


def test_aftercorr_needs_all_its_parents_or_any_one():
    yard = Yard()
    first, second = yard.add(array="0-2"), yard.add(array="0-2")
    both = yard.add(f"aftercorr:{first}:{second}", array="0-2", kill_on_invalid_dependency=True)
    either = yard.add(f"aftercorr:{first}?aftercorr:{second}", array="0-2")
    for name, exit in ((f"{first}_0-1", SUCCESS), (f"{second}_0", SUCCESS), (f"{first}_2", FAILURE)):
        yard.stop(name, exit)
    assert yard.tasks(both) == {"RUNNING": "0", "Dependency": "1", "CANCELLED": "2"}
    assert yard.tasks(either) == {"RUNNING": "0-1", "Dependency": "2"}


def test_aftercorr_on_a_large_array_keeps_ranges_together():
    yard = Yard()
    parent = yard.add(array="0-499999", hold=True)
    child = yard.add(f"aftercorr:{parent}", array="0-499999")
    yard.cancel(f"{parent}_1000-299999")
    assert [job.task_count for job in yard.listed(child)] == [201_000, 299_000]


def test_aftercorr_divides_many_runs_of_tasks():
    yard = Yard()
    parent = yard.add(array="0-4999", hold=True)
    yard.cancel(f"{parent}_1-4999:2")
    yard.cancel(f"{parent}_2-4999:4")
    child = yard.add(f"aftercorr:{parent}", array=",".join(str(task) for task in range(5000) if task % 5))
    waiting = [task for task in range(5000) if task % 5 and not task % 4]
    for _ in ("submitted", "restarted"):
        assert yard.tasks(child)["Dependency"] == ranges.format_ids(waiting) and len(yard.listed(child)) < 10
        yard.restart()


def test_singleton_goes_in_order_and_wakes_on_a_rename():
    yard = Yard()
    first, second, third = (yard.add("singleton", name="only") for _ in range(3))
    assert not yard.update(first, name="other")
    assert (yard.status(second), yard.status(third)) == ("RUNNING", "Dependency")
    assert not yard.update(third, name="other")
    yard.stop(second)
    assert yard.status(third) == "Dependency"
    yard.stop(first)
    assert yard.status(third) == "RUNNING"


def test_singleton_wakes_when_a_later_job_of_its_name_is_requeued():
    yard = Yard()
    gate, waiter, later = yard.add(name="only"), yard.add("singleton", name="only"), yard.add(name="only")
    yard.stop(gate)
    assert yard.status(waiter) == "Dependency"
    yard.do(JobAction.REQUEUE_HOLD, later)
    yard.stop(later)
    assert yard.status(waiter) == "RUNNING"


def test_an_update_replaces_the_list_of_the_named_tasks_and_refuses_a_circle():
    yard = Yard()
    gate = yard.add()
    array = yard.add(f"afterok:{gate}", array="0-3")
    follower = yard.add(f"afterany:{array}")
    for needs in (f"afterok:{array}", f"afterok:{follower}"):
        assert yard.update(f"{array}_1", dependencies=parse_dependencies(needs)) == ["Circular job dependency"]
    assert not yard.update(f"{array}_2", dependencies=parse_dependencies(f"after:{gate}"))
    assert not yard.update(f"{array}_3", dependencies=parse_dependencies(f"after:{array}_2"))
    assert yard.tasks(array) == {"RUNNING": "2-3", "Dependency": "0-1"}


@pytest.mark.parametrize("split", [False, True])
def test_a_throttle_lets_the_next_task_go_whatever_frees_the_place(split):
    yard = Yard()
    array = yard.add(array="0-5", array_throttle=1, hold=True)
    yard.do(JobAction.RELEASE, f"{array}_0-5" if split else array)
    assert yard.tasks(array).keys() == {"RUNNING", "JobArrayTaskLimit"} and len(yard.cluster.allocations) == 1
    for free in (yard.stop, yard.cancel, lambda name: yard.do(JobAction.REQUEUE_HOLD, name)):
        free(name := f"{array}_{yard.tasks(array)['RUNNING']}")
        yard.stop(name)
        assert "," not in (running := yard.tasks(array)["RUNNING"]) and f"{array}_{running}" != name
    assert not yard.update(array, array_throttle=2)
    assert len(yard.cluster.allocations) == 2


def test_a_request_that_is_not_sliced_names_only_so_many_separate_tasks():
    yard = Yard()
    array = yard.add(array="0-99999", hold=True)
    (refusal,) = yard.call(Explain(yard.ref(f"{array}_0-99999:2")))
    assert refusal.detail == f"this request may name at most {ranges.MAX_SPANS} separate tasks or ranges"


def test_tasks_that_start_or_are_updated_alike_share_their_spec():
    yard = Yard(select="cr_cpu_memory", default_mem_per_cpu=100)
    array = yard.add(array="0-29")
    assert not yard.update(f"{array}_20-28", comment="later")
    assert len(yard.cluster.jobs) == 30 and len({id(job.spec) for job in yard.cluster.jobs.values()}) == 3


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


def many(yard, count, needs, **fields):
    for number in range(count):
        yard.add(needs.format(number + 10), **fields)


def split_up(yard, count, needs, **fields):
    array = yard.add(needs, array=f"0-{count}", hold=True, **fields)
    yard.do(JobAction.RELEASE, f"{array}_0-{count}")


# Job 1 is an array, of which one task runs at a time.
WAITERS = {
    "on the array": lambda yard, count: many(yard, count, "afterok:1"),
    "on the array, each its own list": lambda yard, count: many(yard, count, "afterok:1,after:1+{}"),
    "on its other tasks": lambda yard, count: many(yard, count, "afterok:1_{}"),
    "on its name": lambda yard, count: many(yard, count, "singleton"),
    "paired": lambda yard, count: split_up(yard, count, "aftercorr:1", array_throttle=1),
    "paired in small arrays": lambda yard, count: [
        yard.add("aftercorr:1", array=f"{task}-{task + 1}") for task in range(20, 20 + count)
    ],
    "with a long list": lambda yard, count: split_up(
        yard, count, "afterok:" + ":".join(f"1_{task}" for task in range(count))
    ),
    "siblings": lambda yard, count: [yard.do(action, f"1_1-{count}") for action in (JobAction.HOLD, JobAction.RELEASE)],
}


@pytest.mark.parametrize("waiters", WAITERS.values(), ids=WAITERS)
def test_an_end_costs_the_same_however_many_wait(waiters):
    def cost(count):
        yard = Yard()
        yard.core.check_invariants = lambda: None
        yard.add(array="0-999", array_throttle=1)
        waiters(yard, count)
        ((node, key),) = yard.running
        return lines_run(lambda: yard.end(node, key))

    assert cost(300) < 1.1 * cost(20)


@pytest.mark.parametrize("change", ["release", "review"])
def test_a_change_to_many_jobs_is_made_in_slices_and_starts_them_in_order(change):
    yard = Yard()
    yard.core.check_invariants = lambda: None
    parent = yard.add(ntasks=20)
    jobs = [yard.add(f"afterok:{parent}" * (change == "release"), ntasks=20, nice=200 - 2 * n) for n in range(100)]
    yard.cluster.time_slice.clock = itertools.count(0, 0.001).__next__
    if change == "review":
        yard.handle(events.Reconfigured(replace(yard.config)))
    yard.stop(parent)
    yard.handle(events.Tick())
    assert 0 < len(yard.cluster.queue.classes_of) < 30 and not yard.cluster.allocations
    yard.wait(0)
    assert list(yard.cluster.allocations) == jobs[-1:]


def test_a_user_who_keeps_releasing_many_jobs_does_not_keep_others_from_starting():
    yard = Yard()
    yard.core.check_invariants = lambda: None
    parent = yard.add(hold=True)
    many(yard, 200, f"afterok:{parent}")
    yard.cluster.time_slice.clock = itertools.count(0, 0.001).__next__
    yard.cancel(parent)
    other = yard.add()
    for _ in range(5):
        for change in (lambda: yard.do(JobAction.REQUEUE_HOLD, parent), lambda: yard.cancel(parent)):
            yard.now += 1
            change()
            for _ in range(3):
                yard.handle(events.Tick())
    assert yard.cluster.changed.dependency_work and yard.status(other) == "RUNNING"
