"""The SQLite store's file: every version of it opens, and no damaged one is touched.

What any store must do is in test_store_contract.py.
"""

import os
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
import stores
from msgspec.structs import replace

from batchyard.client.transport.codec import encode
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.daemon.slurmctld.store.protocol import StoreError, blob_digest
from batchyard.daemon.slurmctld.store.sqlite import backup, files
from batchyard.daemon.slurmctld.store.sqlite.schema import OLDEST_VERSION, VERSION
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import LogEvent, PurgeJob, SaveJob, SavePayloads
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.job_progress import FIRST_PAGE, JobProgress, LookUpPurgedJob

PAGE = 4096
VERSIONS = range(OLDEST_VERSION, VERSION + 1)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


def contains(now, then):
    """Whether all that was written then is still there. Later versions may add fields."""
    if isinstance(then, dict):
        return all(name in now and contains(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


def as_builtins(value):
    return msgspec.msgpack.decode(encode(value))


def tables(path):
    with closing(sqlite3.connect(path)) as database:
        return {(name, sql and "".join(sql.split())) for name, sql in database.execute(SCHEMA)}


SCHEMA = "SELECT name, sql FROM sqlite_master"


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_opens_whole(tmp_path, version):
    path = stores.build(version, tmp_path / "old")
    jobs, steps = stores.records(1000, 1000, b"/tmp")
    for _ in ("migrating", "migrated"):
        with closing(SqliteStore(str(path.parent))) as store:
            loaded, (history,) = store.load(), store.read_history(ListJobHistory(every_run=True))
            assert contains(as_builtins(history.jobs), jobs) and contains(as_builtins(history.steps), steps)
            assert contains(as_builtins(loaded.jobs), jobs[4:]) and contains(as_builtins(loaded.steps), steps[2:])
            assert contains(as_builtins(loaded.nodes), stores.NODES)
            entries = {entry.key: as_builtins(entry) for entry in loaded.entries}
            assert contains(entries, stores.ENTRIES)
            assert loaded.last_job_id + 1 == stores.NEXT_ID
            assert {digest: store.read_blob(digest) for digest in loaded.jobs[0].payload} == stores.BLOBS
    SqliteStore(str(tmp_path)).close()
    assert tables(path) == tables(tmp_path / "batchyard.db")


def cancel_job_5(directory):
    """Gives the numbers and states of that job's changes, if they are new."""
    with closing(SqliteStore(str(directory))) as store:
        job, before = store.load().jobs[1], store.newest_change()
        job.state = JobState.CANCELLED
        for _ in range(2):
            store.commit([SaveJob(job)], {})
        return [(each.number, each.state) for each in store.read_changes(before, (5,)).changes]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_new_state_is_one_change_after_the_stored_ones(tmp_path, version):
    stores.build(version, tmp_path)
    assert cancel_job_5(tmp_path) == [(11, "CANCELLED")]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_job_that_is_saved_in_its_old_state_is_no_change(tmp_path, version):
    stores.build(version, tmp_path)
    with closing(SqliteStore(str(tmp_path))) as store:
        before = store.newest_change()
        store.commit(map(SaveJob, store.load().jobs), {})
        assert store.newest_change() == before


def test_changes_are_noted_without_iif_which_sqlite_lacks_before_3_32(tmp_path):
    stores.build(VERSION, tmp_path)
    with closing(SqliteStore(str(tmp_path))) as store:
        store.database.create_function("iif", -1, lambda *_: 1 / 0)
        old, before = store.load().jobs[1], store.newest_change()
        new = replace(old, id=100, array_id=old.id, state=JobState.RUNNING)
        store.commit([SaveJob(new), SaveJob(replace(old, state=JobState.CANCELLED))], {})
        changes = store.read_changes(before, (old.id,)).changes
    assert [(each.job.id, each.state) for each in changes] == [(100, "RUNNING"), (old.id, "CANCELLED")]


def test_a_cursor_from_before_a_restore_misses_no_later_change(tmp_path):
    copy, state = stores.build(VERSION, tmp_path / "copy"), stores.build(VERSION, tmp_path / "state").parent
    ((cursor, _),) = cancel_job_5(state)
    list(backup.restore(str(state), str(copy)))
    cancel_job_5(state)
    with closing(SqliteStore(str(state))) as store:
        assert [(each.job.id, each.state) for each in store.read_changes(cursor, ()).changes] == [(5, "CANCELLED")]


@pytest.mark.parametrize("version", VERSIONS)
def test_jobs_that_have_left_memory_are_looked_up_by_their_latest_run(tmp_path, version):
    stores.build(version, tmp_path)
    with closing(SqliteStore(str(tmp_path))) as store:
        store.commit([PurgeJob(8)], {})
        answers = [
            store.look_up_purged_job(LookUpPurgedJob(*subject)).progress
            for subject in ((1,), (3,), (7, 0), (1, 5), (99,))
        ]
    succeeded, failed = JobProgress(stores.THEN + 1, True, False), JobProgress(stores.THEN + 1, True, True)
    assert answers == [succeeded, failed, failed, succeeded, None]


def test_the_migration_finds_the_failures_that_have_left_memory(tmp_path):
    sql("DELETE FROM live WHERE job = 8")(stores.build(4, tmp_path))
    for _ in ("migrating", "migrated"):
        with closing(SqliteStore(str(tmp_path))) as store:
            assert [job.array_purged_exit for job in store.load().jobs if job.id == 7] == [Exit(1)]
            assert store.look_up_purged_job(LookUpPurgedJob(7, failures_after=FIRST_PAGE)).failures == (((0, 0, 1),),)


def test_an_arrays_long_list_of_dependencies_is_stored_and_loaded_once(tmp_path):
    path = stores.build(VERSION, tmp_path)
    needs = Dependencies(tuple(Dependency("afterok", job) for job in range(1, 2001)))
    with closing(SqliteStore(str(tmp_path))) as store:
        model = store.load().jobs[3]
        tasks = [
            replace(
                model,
                id=100 + task,
                task_id=task,
                spec=replace(model.spec, dependencies=needs),
                unmet_dependencies=needs,
            )
            for task in range(200)
        ]
        store.commit(map(SaveJob, tasks), {})
        loaded = store.load().jobs[-200:]
        pages = list(store.read_history(ListJobHistory(jobs=(7,))))
    assert path.stat().st_size < 10 * len(encode(needs))
    assert loaded == tasks and len({(id(job.spec), id(job.unmet_dependencies)) for job in loaded}) == 1
    assert [job for page in pages for job in page.jobs][-200:] == tasks
    assert max(len(encode(page)) for page in pages) < 2 << 20


def sql(script):
    def damage(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)

    return damage


def foreign(version):
    return lambda path: (path.unlink(), sql(f"CREATE TABLE jobs (title); PRAGMA user_version = {version}")(path))


def zero_page(number):
    def damage(path):
        with open(path, "r+b") as file:
            file.seek(number * PAGE, os.SEEK_END if number < 0 else os.SEEK_SET)
            file.write(bytes(PAGE))

    return damage


def crash(path):
    """Leaves commits in the log, as a killed controller does."""
    with closing(SqliteStore(str(path.parent))) as store:
        store.commit([LogEvent("in the log", 4, 0)], {})
        left = contents(path.parent)
    for name, data in left.items():
        path.with_name(name).write_bytes(data)


DAMAGE = {
    "garbage": lambda path: path.write_bytes(b"not a database" * 1000),
    "emptied": lambda path: path.write_bytes(b""),
    "one byte": lambda path: os.truncate(path, 1),
    "cut at a page": lambda path: os.truncate(path, 8 * PAGE),
    "cut within the last page": lambda path: os.truncate(path, path.stat().st_size - 3000),
    "first page zeroed": zero_page(0),
    "a page of the jobs zeroed": zero_page(1),
    "last page zeroed": zero_page(-1),
    **{f"another program's, version {version}": foreign(version) for version in (0, 1, VERSION, 99)},
    "a table dropped": sql("DROP TABLE events"),
    "a job undecodable": sql("UPDATE jobs SET record = x'81a26964c1' WHERE id = 5"),
    "a job not even bytes": sql("UPDATE jobs SET record = 'text' WHERE id = 5"),
    "an array's options lost": sql("DELETE FROM shared_fields"),
    "a step undecodable": sql("UPDATE steps SET record = x'80' WHERE job = 4"),
    "a node undecodable": sql("UPDATE nodes SET record = x''"),
    "a script altered": sql("UPDATE blobs SET data = zeroblob(length(data))"),
    "a script lost": sql("DELETE FROM blobs"),
    "deleted after a crash": lambda path: (crash(path), path.unlink()),
    "emptied after a crash": lambda path: (crash(path), path.write_bytes(b"")),
    "zeroed after a crash": lambda path: (crash(path), zero_page(1)(path)),
    "garbage in the log": lambda path: (crash(path), path.with_name("batchyard.db-wal").write_bytes(b"x" * 9000)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_is_refused_untouched(tmp_path, damage):
    DAMAGE[damage](stores.build(VERSION, tmp_path))
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=r"^\S*batchyard.db is damaged, .*: .*`batchyard restore FILE`.*$"):
        SqliteStore(str(tmp_path))
    assert contents(tmp_path) == before


def test_an_old_store_that_is_damaged_is_not_migrated(tmp_path):
    DAMAGE["a job undecodable"](path := stores.build(OLDEST_VERSION, tmp_path))
    before = path.read_bytes()
    with pytest.raises(StoreError, match="is damaged"):
        SqliteStore(str(tmp_path))
    assert path.read_bytes() == before


def test_a_store_from_before_the_first_release_is_refused_untouched(tmp_path):
    sql(f"PRAGMA user_version = {OLDEST_VERSION - 1}")(stores.build(OLDEST_VERSION, tmp_path))
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="before batchyard's first release"):
        SqliteStore(str(tmp_path))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("crashed", [False, True])
def test_a_newer_store_is_refused_untouched(tmp_path, crashed):
    with closing(sqlite3.connect(stores.build(VERSION, tmp_path / "state"))) as database:
        database.execute(f"PRAGMA user_version = {VERSION + 1}")
        shutil.copytree(tmp_path / "state", tmp_path / "crashed")
    directory = tmp_path / ("crashed" if crashed else "state")
    before = contents(directory)
    with pytest.raises(StoreError, match="newer batchyard"):
        SqliteStore(str(directory))
    assert contents(directory) == before


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_reaches_neither_a_backup_nor_a_restored_store(tmp_path, damage):
    good, bad = (stores.build(VERSION, tmp_path / name) for name in ("good", "bad"))
    DAMAGE[damage](bad)
    before = contents(good.parent)
    for copying in (backup.backup(str(bad.parent), str(good)), backup.restore(str(good.parent), str(bad))):
        with pytest.raises((StoreError, FileNotFoundError)):
            list(copying)
    assert contents(good.parent) == before


def test_a_store_on_a_network_file_system_is_copied_only_at_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "is_on_network", lambda _: True)
    crash(stores.build(VERSION, state := tmp_path / "state"))
    with (
        backup._try_controller_lock(str(state)),
        pytest.raises(StoreError, match=r"network file system.*stop it first"),
    ):
        list(backup.backup(str(state), str(tmp_path / "copy")))
    list(backup.backup(str(state), str(tmp_path / "copy")))
    with closing(sqlite3.connect(tmp_path / "copy")) as database:
        assert database.execute("SELECT job FROM events WHERE text = 'in the log'").fetchall() == [(4,)]
    with closing(SqliteStore(str(state))) as store:
        assert not store.reads_history_in_threads and len(store.load().jobs) == 6
        assert not (state / "batchyard.db-shm").exists()


def test_large_payloads_are_erased_a_few_at_a_time_and_also_after_a_crash(tmp_path):
    def left():
        return store.database.execute("SELECT count(*) FROM blobs").fetchone()[0]

    store = SqliteStore(str(tmp_path))
    blobs = {blob_digest(data): data for data in (bytes([number]) * (3 << 20) for number in range(3))}
    store.commit([SavePayloads(job, (digest,)) for job, digest in enumerate(blobs, 1)], blobs)
    store.commit([PurgeJob(job) for job in (1, 2, 3)], {})
    assert left() == 2
    store.close()
    store = SqliteStore(str(tmp_path))
    while store.has_deferred_work:
        store.do_deferred_work()
    assert left() == 0
    store.close()
