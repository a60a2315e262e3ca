"""Reading the history of a personal cluster that is stopped."""

import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import stores

import atf
from batchyard.client import Cluster, Error
from batchyard.conf.location import find_real_slurm_conf, personal_directory


@pytest.fixture(autouse=True)
def personal_cluster(monkeypatch):
    if os.path.exists("/etc/batchyard/slurm.conf") or find_real_slurm_conf():
        pytest.skip("this machine has a system-wide cluster")
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd()))
    yield
    atf.run_command("batchyard down", fatal=True)
    assert cluster_processes() == []


def cluster_processes():
    """Their command lines."""
    lines = (" ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    return [line for line in lines if personal_directory() in line]


def state_files():
    return {path.name: path.read_bytes() for path in Path(personal_directory(), "state").iterdir() if path.is_file()}


def output(command):
    return atf.run_command_output(command, fatal=True)


def error(command):
    return atf.run_command_error(command, fatal=True, xfail=True)


def test_the_commands_answer_and_nothing_starts_or_changes():
    assert "is not running" in error("sacct")
    atf.run_command("sbatch -W -J broken --wrap 'echo oops; exit 3'", fatal=True, xfail=True)
    atf.run_command("scontrol update PartitionName=main State=DOWN && sbatch --wrap 'touch ran'", fatal=True)
    reports = "sacct -j 1 --long; sacct -j 2 -B; batchyard usage 1 --csv"
    while_running = output(reports)
    atf.run_command("batchyard down", fatal=True)
    files = state_files()

    assert output(reports) == while_running
    assert output("sacct -nXP -o JobID,State") == "1|FAILED\n2|PENDING\n"
    assert "FAILED" in output("batchyard why broken") and "FAILED" in output("seff 1")
    assert output("batchyard logs 1") == "oops\n"
    assert atf.run_command_output("batchyard wait 1", fatal=True, xfail=True).endswith("1 failed\n")
    assert "is not running" in output("batchyard why 2") and "is not running" in error("batchyard wait 2")
    cluster = Cluster()
    assert [job.id for job in cluster.query()] == ["2"] and cluster.wait(1)[0].exit_code == 3
    assert [event.job.id for event in cluster.events("0", idle_timeout=0.1)][-2:] == ["1", "2"]
    with pytest.raises(Error, match="is not running"):
        cluster.wait(2)
    assert "is not running" in error("squeue") and "is not running" in error("scancel 2")
    assert state_files() == files and not Path("ran").exists()

    # The reader that is still there neither keeps the cluster from starting, nor answers with what it knew before.
    atf.run_command("sacct && batchyard up && batchyard wait 2", fatal=True)
    for pid_file in Path(personal_directory(), "run").glob("*.pid"):  # so that the last commits are only in the WAL
        atf.cluster.end_process(int(pid_file.read_text()), signal.SIGKILL)
    assert output("sacct -nXP -j 2 -o State") == "COMPLETED\n"
    atf.repeat_until(lambda: not any("store_reader" in line for line in cluster_processes()), fatal=True)


def test_an_older_store_is_read_as_it_is_and_a_newer_or_damaged_one_is_refused():
    state = Path(personal_directory(), "state")
    store = stores.build(4, state, os.getuid(), os.getgid())
    conf = Path(personal_directory(), "etc/slurm.conf")
    conf.parent.mkdir()
    conf.write_text(f"ClusterName=old\nSlurmctldHost=localhost\nStateSaveLocation={state}\nNodeName=node[1-3] CPUs=2\n")
    files = state_files()
    assert output("sacct -nXP -j 1,3,7 -o JobID,State") == "1|COMPLETED\n3|FAILED\n7_0|FAILED\n7_[2,4]|PENDING\n"
    assert "$GREETING" in output("sacct -j 6 --batch-script")
    assert state_files() == files

    with closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "written by a newer batchyard" in error("sacct")
    store.write_bytes(b"not a store" * 1000)
    assert "batchyard restore" in error("sacct")
