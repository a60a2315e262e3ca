"""Setting a cluster up, backing it up and upgrading it."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import stores

import atf
from batchyard.daemon.slurmctld.store.sqlite.schema import OLDEST_VERSION, VERSION

ROOT = Path(__file__).parents[3]


@pytest.fixture
def cluster(monkeypatch):
    """A virtual cluster in the test's directory, which `start` starts."""
    monkeypatch.setenv("SLURM_CONF", str(Path.cwd() / "c/etc/slurm.conf"))
    yield
    atf.run_command("batchyard down --dir c")


def start(options=""):
    atf.run_command(f"batchyard up --dir c {options}", fatal=True)


def stop(*daemons):
    for daemon in daemons:
        pid_file = Path(f"c/run/{daemon}.pid")
        atf.cluster.end_process(int(pid_file.read_text()), signal.SIGTERM)
        assert not pid_file.exists()


def gated(name, options="", then="true"):
    """A job that notes each of its starts, and ends when its gate is opened."""
    body = f"echo >> {name}.starts; until [ -e {name}.gate ]; do sleep 0.05; done; {then}"
    return atf.submit_job_sbatch(f"-J {name} -o {name}.out {options} --wrap '{body}'", fatal=True)


def outcome(job):
    return atf.run_command_output(f"sacct -nXP -j {job} -o State,ExitCode", fatal=True).strip()


def test_init_gives_a_cluster_that_runs_a_job(cluster):
    told = atf.run_command_output("umask 077; batchyard init --dir c/etc --name lab", fatal=True)
    assert "slurmd -C" in told and "systemctl enable --now" in told
    modes = {path.name: path.stat().st_mode & 0o777 for path in [Path("c/etc"), *Path("c/etc").iterdir()]}
    assert modes == {
        "etc": 0o755,
        "slurm.conf": 0o644,
        "gres.conf": 0o644,
        "cgroup.conf": 0o644,
        "batchyard.key": 0o600,
    }
    assert re.fullmatch(r"\S+ is usable: 1 node, 1 partition\n", atf.run_command_output("batchyard check -q"))
    key, here = Path("c/etc/batchyard.key").read_text(), Path.cwd() / "c"
    with open("c/etc/slurm.conf", "a") as conf:  # keeps it off the machine's own directories and ports
        print(f"SlurmctldPort=0\nStateSaveLocation={here}/state\nSlurmdSpoolDir={here}/spool", file=conf)
        print(f"SlurmctldPidFile={here}/controller.pid\nSlurmdPidFile={here}/node.pid", file=conf)
        print(f"SlurmctldLogFile={here}/log\nSlurmdLogFile={here}/log", file=conf)
    start()
    assert atf.run_command_output("srun printenv SLURM_CLUSTER_NAME", fatal=True) == "lab\n"
    assert Path("c/etc/batchyard.key").read_text() == key


def test_init_turns_on_what_it_can_and_says_what_it_cannot():
    hidden = "mount -t tmpfs none /sys/fs/cgroup && batchyard init --dir etc"
    line = "batchyard init --dir etc" if os.getuid() else f"unshare --mount sh -c '{hidden}'"
    told = atf.run_command(line)
    if "unshare" in told["stderr"]:
        pytest.skip("needs a mount namespace")
    assert re.search(r"(?m)^ConstrainRAMSpace is off: \w", told["stdout"]) and "OverMemoryKill is on" in told["stdout"]
    written = dict(re.findall(r"(?m)^(Constrain\w+)=(yes|no)", Path("etc/cgroup.conf").read_text()))
    said = dict(re.findall(r"(?m)^(Constrain\w+) is (on|off)", told["stdout"]))
    assert len(said) == 4 and written == {key: "yes" if state == "on" else "no" for key, state in said.items()}
    assert "\nJobAcctGatherParams=OverMemoryKill\n" in Path("etc/slurm.conf").read_text()
    atf.run_command("batchyard check etc", fatal=True)


def test_init_overwrites_nothing():
    Path("batchyard.key").write_text("mine")
    assert f"kept {Path.cwd()}/batchyard.key" in atf.run_command_output("batchyard init --dir .", fatal=True)
    assert Path("batchyard.key").read_text() == "mine"
    Path("batchyard.key").unlink()
    Path("slurm.conf").write_text("mine")
    assert "exists already" in atf.run_command_error("batchyard init --dir .", fatal=True, xfail=True)
    assert Path("slurm.conf").read_text() == "mine" and not Path("batchyard.key").exists()
    assert "name" in atf.run_command_error("batchyard init --dir new --name 'a b'", fatal=True, xfail=True)


def test_units_name_this_installation():
    printed = atf.run_command_output("SLURM_CONF='/my lab/100%.conf' batchyard units slurmd", fatal=True).splitlines()
    command = f'ExecStart={Path(sys.executable).parent.resolve()}/slurmd -D -f "/my lab/100%%.conf"'
    assert {command, "Delegate=yes", "KillMode=process"} <= set(printed)
    Path("sackd.service").write_text("another program's")
    assert "not batchyard's" in atf.run_command_error("batchyard units --dir . sackd", fatal=True, xfail=True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units():
    atf.run_command("batchyard units --dir . slurmctld slurmd sackd", fatal=True)
    assert len(list(Path().glob("*.service"))) == 3
    complaints = atf.run_command_error("systemd-analyze verify ./*.service", fatal=True).splitlines()
    assert [line for line in complaints if str(Path.cwd()) in line] == []


def test_a_backup_of_a_busy_store_is_whole_and_private(cluster):
    start("--cpus 1")
    submitting = "until [ -e enough ]; do sbatch --parsable -H --export=ALL,N=$RANDOM --wrap true >> ids; done"
    with subprocess.Popen(["bash", "-c", submitting]):
        try:
            for count in (1, 10):
                acknowledged = set(map(int, atf.wait_for_text("ids", count=count).split()))
                atf.run_command("umask 0; batchyard backup --dir c copy", fatal=True)
                with closing(sqlite3.connect("copy")) as copy:
                    assert acknowledged <= {job for (job,) in copy.execute("SELECT id FROM jobs")}
        finally:
            Path("enough").touch()
    assert Path("copy").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["c", "copy", "enough", "ids"]
    for target, why in {"c/state/batchyard.db": "itself", "c": "regular file", "no/copy": "no/copy: No such"}.items():
        assert why in atf.run_command_error(f"batchyard backup {target}", fatal=True, xfail=True)


def test_a_restore_repeats_no_job_and_no_id(cluster):
    start("--cpus 4")
    old = atf.submit_job_sbatch("-W --wrap 'exit 4'")
    lasting, ending = gated("lasting", then="exit 5"), gated("ending")
    waiting = gated("waiting", f"-d afterok:{ending}")
    atf.wait_for_text("lasting.starts"), atf.wait_for_text("ending.starts")
    atf.run_command("batchyard backup copy; touch ending.gate waiting.gate", fatal=True)
    atf.wait_for_job_state(waiting, "COMPLETED", fatal=True)
    later = atf.submit_job_sbatch("-o later.out --wrap 'echo $$; exec sleep 600'", fatal=True)
    orphan = Path("/proc", atf.wait_for_text("later.out").strip())
    assert "stop it first" in atf.run_command_error("batchyard restore copy", fatal=True, xfail=True)

    stop("slurmctld")
    Path("c/state/batchyard.db").write_bytes(b"garbage")
    assert "batchyard restore" in atf.run_command_error("batchyard up --dir c", fatal=True, xfail=True)
    atf.run_command("batchyard restore copy", fatal=True)
    assert [path.read_bytes() for path in Path("c/state").glob("replaced-*/batchyard.db")] == [b"garbage"]
    start()

    assert outcome(old) == "FAILED|4:0"
    assert atf.submit_job_sbatch("-W --wrap true", fatal=True) > later
    atf.repeat_until(lambda: not orphan.exists(), fatal=True)
    for job in (ending, waiting):
        atf.wait_for_job_state(job, "PENDING", "JobHeldUser", fatal=True)
    Path("lasting.gate").touch()
    atf.wait_for_job_state(lasting, "FAILED", fatal=True)
    assert outcome(lasting) == "FAILED|5:0"
    assert {path.read_text() for path in Path().glob("*.starts")} == {"\n"}
    atf.run_command(f"scontrol release {ending}", fatal=True)
    atf.wait_for_text("ending.starts", count=2)


@pytest.mark.parametrize("version", range(OLDEST_VERSION, VERSION + 1))
def test_the_jobs_in_a_store_of_any_version_run(cluster, version):
    stores.build(version, "c/state", os.getuid(), os.getgid(), bytes(Path.cwd()))
    start("--nodes 3 --cpus 2")
    for job in (4, 5):  # the first was on a node that has since lost it, and the second waits for the first
        assert atf.wait_for_text(f"{job}.out") == f"hello argument {job}\n"
    assert sorted(atf.wait_for_text(f"{job}.out").split()[-1] for job in (7, stores.NEXT_ID)) == ["2", "4"]
    atf.wait_for_job_state(6, "PENDING", "JobHeldUser", fatal=True)
    assert atf.run_command_output("sinfo -hN -n node2,node3 -o %E").split() == ["fan", "gone"]
    history = atf.run_command_output("sacct -DnP -j 1,2,3,9 -o JobID,JobName,State,MaxRSS", fatal=True)
    assert history.split("\n")[:-1] == [
        *("1|done|COMPLETED|", "1.batch|batch|COMPLETED|", "2|everything|CANCELLED by 0|", "2.0|train|FAILED|2M"),
        *("3|requeued|REQUEUED|", "3|requeued|FAILED|", "9|completing|TIMEOUT|"),
    ]


def install(site, edits=()):
    """Replaces every file, as pip does."""
    shutil.rmtree(site, ignore_errors=True)
    for package in ("cli", "client", "conf", "daemon", "sched"):
        shutil.copytree(ROOT / package, site / "batchyard" / package)
    for file, old, new in edits:
        text, count = re.subn(old, new, (path := site / "batchyard" / file).read_text())
        assert count == 1
        path.write_text(text)


NEXT_RELEASE = [
    ("daemon/slurmctld/store/sqlite/schema.py", r"(?=\nVERSION =)", '\nMIGRATIONS += ("CREATE TABLE new (a);",)'),
    ("sched/model/step.py", r"(?s)class StepResult\(.*", r"\g<0>\n    novelty: int = 0\n"),
    ("sched/model/job.py", r"(?s)class Job\(.*?(?=\n\n    @property)", r"\g<0>\n    novelty: int = 0"),
    ("client/transport/codec.py", "PROTOCOL = ", "PROTOCOL = 1 + "),
]


def test_running_jobs_survive_an_upgrade(cluster, monkeypatch):
    install(site := Path.cwd() / "site")
    monkeypatch.setenv("PYTHONPATH", str(site))
    start("--cpus 4")
    jobs = {"early": gated("early", then="exit 3"), "late": gated("late", then="srun echo step; exit 4")}
    jobs["cancelled"] = gated("cancelled")
    dependent = atf.submit_job_sbatch(f"-d afternotok:{jobs['late']} -o dependent.out --wrap 'echo ran'", fatal=True)
    for name in jobs:
        atf.wait_for_text(f"{name}.starts")

    install(site, NEXT_RELEASE)
    stop("slurmctld", "slurmd-node1")
    Path("early.gate").touch()
    atf.repeat_until(lambda: any(path.stat().st_size for path in Path("c/spool").glob("*/*/result")), fatal=True)
    start()
    with closing(sqlite3.connect("file:c/state/batchyard.db?mode=ro", uri=True)) as store:
        assert store.execute("PRAGMA user_version").fetchone() == (VERSION + 1,)

    atf.run_command(f"touch late.gate; scancel {jobs['cancelled']}", fatal=True)
    atf.wait_for_job_state(dependent, "COMPLETED", fatal=True)
    atf.wait_for_job_state(jobs["cancelled"], "CANCELLED", fatal=True)
    assert [outcome(jobs[name]) for name in ("early", "late")] == ["FAILED|3:0", "FAILED|4:0"]
    assert Path("late.out").read_text() == "step\n"
    assert {path.read_text() for path in Path().glob("*.starts")} == {"\n"}
