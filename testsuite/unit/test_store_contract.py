"""What every implementation of the Store protocol must do. These tests use nothing but the protocol."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.daemon.slurmctld.store.protocol import blob_digest
from batchyard.daemon.slurmctld.store.sqlite import files
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import (
    LogEvent,
    PurgeJob,
    RestoreJob,
    SaveEntry,
    SaveJob,
    SaveNode,
    SavePayloads,
    SaveStep,
    StoredState,
)
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.job_progress import FIRST_PAGE, JobProgress, LookUpPurgedJob
from batchyard.sched.model.node import NodeStatus, StoreId
from batchyard.sched.model.rerun import RecalledJobs
from batchyard.sched.model.step import BATCH_STEP, HOOKS, Step, StepSpec


def sqlite(directory, _monkeypatch):
    return SqliteStore(str(directory))


def sqlite_on_a_network(directory, monkeypatch):
    monkeypatch.setattr(files, "is_on_network", lambda _: True)
    return SqliteStore(str(directory))


# Each opens the store that belongs to a test's directory, and makes an empty one the first time.
IMPLEMENTATIONS = [sqlite, sqlite_on_a_network]


@pytest.fixture(params=IMPLEMENTATIONS)
def reopen(request, tmp_path, monkeypatch):
    """A function that closes the store and opens it again, as a restart of the controller does."""
    opened = []

    def reopen():
        if opened:
            opened.pop().close()
        opened.append(request.param(tmp_path, monkeypatch))
        return opened[0]

    yield reopen
    opened.pop().close()


@pytest.fixture
def store(reopen):
    return reopen()


def job(job_id, state="PENDING", uid=1000, submit_time=100, spec=None, **fields):
    return Job(job_id, spec or JobSpec(), Identity(uid, uid), submit_time, state=JobState(state), **fields)


def step(job_id, step_id, run=0):
    return Step(job_id, run, step_id, StepSpec(), (), start_time=100)


def save(store, *jobs):
    store.commit(map(SaveJob, jobs), {})


def history(store, **query):
    return [(each.id, each.run) for page in store.read_history(ListJobHistory(**query)) for each in page.jobs]


def changes(store, after=0, job_ids=()):
    """The job, the run and the state of each change, from all pages."""
    found = []
    while after < store.newest_change():
        page = store.read_changes(after, job_ids)
        found += [(change.job.id, change.job.run, change.state) for change in page.changes]
        after = page.last
    return found


# The live state.


def test_a_new_store_is_empty(store):
    assert store.load() == StoredState()
    assert store.newest_change() == 0
    assert history(store) == []
    assert store.latest_run(1) is None


def test_what_was_committed_is_loaded_after_a_restart(store, reopen):
    jobs = [job(1, "RUNNING"), job(2)]
    status = NodeStatus(drain=True, reason="fan")
    store.commit(
        [*map(SaveJob, jobs), SaveStep(step(1, BATCH_STEP)), SaveNode("a", status), SaveEntry(StoreId("x"))], {}
    )
    expected = StoredState(jobs, [step(1, BATCH_STEP)], {"a": status}, 2, [StoreId("x")])
    assert store.load() == expected
    assert reopen().load() == expected


def test_the_last_write_of_a_record_wins(store):
    save(store, job(1))
    store.commit([SaveJob(job(1, "RUNNING")), SaveJob(job(1, "FAILED")), SaveEntry(StoreId("x"))], {})
    store.commit([SaveEntry(StoreId("y"))], {})
    assert store.load() == StoredState([job(1, "FAILED")], last_job_id=1, entries=[StoreId("y")])
    store.commit([SaveEntry(StoreId("y"), deleted=True)], {})
    assert store.load().entries == []


def test_only_the_latest_run_is_loaded_and_only_the_steps_of_jobs_that_hold_nodes(store):
    save(store, job(1, "REQUEUED"), job(1, "RUNNING", run=1), job(2, "COMPLETED"))
    store.commit(map(SaveStep, [step(1, BATCH_STEP), step(1, BATCH_STEP, run=1), step(2, BATCH_STEP)]), {})
    stored = store.load()
    assert [(each.id, each.run) for each in stored.jobs] == [(1, 1), (2, 0)]
    assert stored.steps == [step(1, BATCH_STEP, run=1)]


def test_changing_what_was_loaded_changes_nothing_stored(store):
    save(store, job(1))
    assert store.peek().jobs == [job(1)]
    store.load().jobs[0].state = JobState.FAILED
    assert store.load().jobs == [job(1)]


def test_a_commit_that_fails_stores_nothing(store, reopen):
    def writes():
        yield SaveJob(job(1))
        yield LogEvent("submitted", 1, 100)
        yield SaveNode("a", NodeStatus())
        raise OSError

    with pytest.raises(OSError):
        store.commit(writes(), {})
    store.commit([], {})
    store = reopen()
    assert store.load() == StoredState()
    assert store.read_job_events(job(1)) == []
    assert store.newest_change() == 0


def test_a_purged_job_is_not_loaded_but_keeps_its_id_and_its_history(store, reopen):
    store.commit([SaveJob(job(7, "COMPLETED")), PurgeJob(7)], {})
    store = reopen()
    assert store.load() == StoredState(last_job_id=7)
    assert store.latest_run(7) == job(7, "COMPLETED")
    assert history(store) == [(7, 0)]


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_a_blob_stays_until_its_last_job_is_purged(store, reopen, size):
    def purge(store, job_id):
        store.commit([PurgeJob(job_id)], {})
        while store.has_deferred_work:
            store.do_deferred_work()
        return reopen()

    data = b"x" * size
    digest = blob_digest(data)
    store.commit([SavePayloads(1, (digest,)), SavePayloads(2, (digest,))], {digest: data})
    store = purge(store, 1)
    assert store.read_blob(digest) == data
    with pytest.raises(KeyError):
        purge(store, 2).read_blob(digest)


def test_a_purged_job_keeps_only_the_blobs_that_are_for_the_history(store, reopen):
    blobs = {blob_digest(data): data for data in (b"script", b"environment")}
    script, environment = blobs
    store.commit([SavePayloads(1, (script, environment), kept_in_history=(script,))], blobs)
    assert store.digests_of(1) == {script, environment}
    store.commit([PurgeJob(1)], {})
    store = reopen()
    assert (store.digests_of(1), store.read_blob(script)) == ({script}, b"script")
    with pytest.raises(KeyError):
        store.read_blob(environment)


def test_purged_tasks_are_recalled_with_their_head_and_can_be_restored(store, reopen):
    spec = JobSpec(array=((0, 2, 1),))
    head = job(1, "COMPLETED", spec=spec, array_id=1, task_id=2)
    first, second = (job(2 + task, "FAILED", spec=spec, array_id=1, task_id=task) for task in (0, 1))
    store.commit([*map(SaveJob, (head, first, second)), *map(PurgeJob, (1, 2, 3))], {})
    assert store.recall_purged_jobs([2]) == RecalledJobs((head, first), has_other_failures=True)
    store.commit([RestoreJob(1), RestoreJob(2), SaveJob(head), SaveJob(first)], {})
    store = reopen()
    assert store.load().jobs == [head, first]
    assert store.recall_purged_jobs([2, 3, 99]) == RecalledJobs((second,), has_other_failures=False)


# The history.


@pytest.mark.parametrize(
    ("query", "runs"),
    [
        ({}, [(1, 1), (2, 0), (3, 0), (4, 0)]),
        ({"every_run": True}, [(1, 0), (1, 1), (2, 0), (3, 0), (4, 0)]),
        ({"jobs": (1, 4, 99)}, [(1, 1), (4, 0)]),
        ({"jobs": (3,)}, [(3, 0), (4, 0)]),
        ({"uids": (2000,)}, [(2, 0)]),
        ({"since": 250}, [(1, 1), (3, 0), (4, 0)]),
        ({"until": 120}, [(1, 1), (2, 0)]),
        ({"since": 250, "until": 120}, [(1, 1)]),
    ],
)
def test_the_history_is_filtered_and_ordered(store, query, runs):
    save(
        store,
        job(4, "RUNNING", submit_time=150, array_id=3, task_id=0),
        job(3, submit_time=150, array_id=3, pending_tasks=((1, 5, 1),)),
        job(2, "FAILED", uid=2000, end_time=200),
        job(1, "COMPLETED", run=1, end_time=300),
        job(1, "REQUEUED", end_time=200),
    )
    assert history(store, **query) == runs


def test_the_history_has_a_job_s_steps_but_not_its_prologs_and_epilogs(store):
    store.commit([SaveJob(job(1, "RUNNING")), *(SaveStep(step(1, step_id)) for step_id in (0, BATCH_STEP, *HOOKS))], {})
    (with_steps,) = store.read_history(ListJobHistory())
    (without_steps,) = store.read_history(ListJobHistory(steps=False))
    assert [each.id for each in with_steps.steps] == [BATCH_STEP, 0]
    assert without_steps.steps == []


def test_a_long_history_comes_in_pages_between_which_commits_may_go_on(store):
    save(store, *map(job, range(1, 1001)))
    pages = store.read_history(ListJobHistory())
    read = []
    with ThreadPoolExecutor(1) as thread:

        def next_page():
            if store.reads_history_in_threads:
                return thread.submit(next, pages, None).result()
            return next(pages, None)

        while page := next_page():
            read.append([each.id for each in page.jobs])
            save(store, job(1, "RUNNING"))
    assert len(read) > 1
    assert [job_id for ids in read for job_id in ids] == list(range(1, 1001))


def test_a_task_s_log_begins_with_the_submission_of_its_array(store):
    lines = [("submitted", 1), ("held", 1), ("started", 2), ("not about a job", 0), ("ended", 2)]
    store.commit([LogEvent(text, job_id, time) for time, (text, job_id) in enumerate(lines)], {})
    log = store.read_job_events(job(2, array_id=1, task_id=0))
    assert [(line.time, line.text) for line in log] == [(0, "submitted"), (2, "started"), (4, "ended")]


def test_a_purged_job_or_task_is_looked_up_by_its_latest_run(store):
    array = {"spec": JobSpec(array=((0, 2, 1),)), "array_id": 2, "start_time": 110}
    jobs = [
        job(1, "REQUEUED", start_time=101),
        job(1, "COMPLETED", run=1, start_time=102),
        job(2, "COMPLETED", task_id=2, **array),
        job(3, "FAILED", task_id=0, **array),
        job(4, "COMPLETED", task_id=1, **array),
    ]
    store.commit([*map(SaveJob, jobs), *map(PurgeJob, (1, 2, 3, 4))], {})

    def progress(*job_and_task):
        return store.look_up_purged_job(LookUpPurgedJob(*job_and_task)).progress

    assert progress(1) == JobProgress(102, finished=True, failed=False)
    assert progress(2, 0) == JobProgress(110, finished=True, failed=True)
    assert progress(2, 1) == JobProgress(110, finished=True, failed=False)
    assert progress(2) == JobProgress(110, finished=True, failed=True)
    assert progress(99) is None


def test_an_array_s_failed_tasks_are_looked_up_in_pages(store):
    task = job(100, "FAILED", spec=JobSpec(array=((0, 4999, 1),)), array_id=100, start_time=101, end_time=166)
    jobs = [replace(task, id=100 + task_id, task_id=task_id) for task_id in range(3000)]
    jobs[0].state = JobState.COMPLETED
    for first in (3000, 3001):  # two cancelled ranges that interleave
        tasks = ((first, first + 1998, 2),)
        jobs.append(replace(task, id=100 + first, pending_tasks=tasks, start_time=0, end_time=first))
    store.commit([*map(SaveJob, jobs), *(PurgeJob(each.id) for each in jobs)], {})
    failed = []
    page_count = 0
    cursor = FIRST_PAGE
    while cursor:
        answer = store.look_up_purged_job(LookUpPurgedJob(100, failures_after=cursor))
        failed += [task_id for tasks in answer.failures for task_id in ranges.members(tasks)]
        page_count += 1
        cursor = answer.next_page
    assert page_count > 1
    assert sorted(failed) == list(range(1, 5000))
    began = [store.look_up_purged_job(LookUpPurgedJob(100, task_id)).progress.start_time for task_id in (4000, 4001)]
    assert began == [3000, 3001]


# The change feed.


def test_each_committed_state_is_one_change(store, reopen):
    for state in ("PENDING", "PENDING", "RUNNING"):
        save(store, job(1, state))
    store = reopen()
    save(store, job(1, "RUNNING"))
    save(store, job(1, "FAILED", completing=True))
    save(store, job(1, "FAILED"))
    assert changes(store) == [(1, 0, "PENDING"), (1, 0, "RUNNING"), (1, 0, "COMPLETING"), (1, 0, "FAILED")]


def test_a_job_that_starts_in_the_commit_of_its_submission_is_pending_first(store):
    save(store, job(1, "RUNNING"))
    assert changes(store) == [(1, 0, "PENDING"), (1, 0, "RUNNING")]


def test_a_task_is_pending_with_its_array_and_by_itself_only_in_a_later_run(store):
    save(store, job(1, array_id=1, pending_tasks=((0, 5, 1),)))
    save(store, job(2, "RUNNING", array_id=1, task_id=0), job(3, array_id=1, task_id=1))
    save(store, job(2, "REQUEUED", array_id=1, task_id=0), job(2, array_id=1, task_id=0, run=1))
    assert changes(store) == [(1, 0, "PENDING"), (2, 0, "RUNNING"), (2, 0, "REQUEUED"), (2, 1, "PENDING")]


def test_a_change_carries_its_run_as_that_is_now(store):
    save(store, job(1))
    save(store, job(1, "CANCELLED"))
    assert [change.job for change in store.read_changes(0, ()).changes] == [job(1, "CANCELLED")] * 2


def test_the_feed_may_be_read_for_some_jobs_and_arrays(store):
    save(store, job(1), job(2, array_id=2), job(3, "RUNNING", array_id=2, task_id=0), job(4))
    assert changes(store, job_ids=(2, 4)) == [(2, 0, "PENDING"), (3, 0, "RUNNING"), (4, 0, "PENDING")]


def test_a_cursor_stays_valid_across_a_restart_and_misses_nothing_between_pages(store, reopen):
    save(store, job(1))
    cursor = store.newest_change()
    store = reopen()
    save(store, *map(job, range(2, 2002)))
    assert len(store.read_changes(cursor, ()).changes) < 2000
    assert changes(store, cursor) == [(job_id, 0, "PENDING") for job_id in range(2, 2002)]
