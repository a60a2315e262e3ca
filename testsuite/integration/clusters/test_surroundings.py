"""What real machines do to a cluster: umasks, log rotation, odd homes, new host names and slow name services."""

import os
import pwd
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from processes import has_ended

import atf
from batchyard.client.transport.local_rpc import is_slurmd_listening
from batchyard.conf.location import find_conf, find_real_slurm_conf

OTHER = "setpriv --reuid=61101 --regid=61101"
NO_FLOCK = """
import errno, fcntl, os
def flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
fcntl.flock = flock
"""
NO_SOCKETS = """
import errno, os, socket
def bind(self, address, real=socket.socket.bind):
    if isinstance(address, str) and address.startswith("/"):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))
    real(self, address)
socket.socket.bind = bind
"""
SLOW_GROUP = """
import grp, os, time
def getgrgid(gid, real=grp.getgrgid):
    if gid == 61200:
        open("{directory}/asked", "w").close()
        while not os.path.exists("{directory}/answer"):
            time.sleep(0.02)
    return real(gid)
grp.getgrgid = getgrgid
"""


@pytest.fixture
def home(monkeypatch):
    if os.path.exists("/etc/batchyard/slurm.conf") or find_real_slurm_conf():
        pytest.skip("this machine has a system-wide cluster")
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / "state"))
    yield Path.cwd() / "state/batchyard"
    atf.run_command("batchyard down", fatal=True)


@pytest.fixture
def directory(monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(Path.cwd() / "c/etc/slurm.conf"))
    yield Path.cwd() / "c"
    atf.run_command("batchyard down --dir c")


@pytest.fixture
def other_users():
    atf.require_other_users()


def unshared(flag, script):
    if atf.run_command_exit(f"unshare {flag} true"):
        pytest.skip(f"needs the right to `unshare {flag}`")
    return f"unshare {flag} bash -ec {shlex.quote(script)}"


def patched(code):
    """The variable under which every Python runs this code first."""
    Path("sitecustomize.py").write_text(code)
    return f"PYTHONPATH={Path.cwd()}"


def test_sigusr2_reopens_the_logs_and_reads_their_level_again(directory):
    atf.run_command("batchyard up --dir c --conf SlurmctldDebug=error --conf SlurmdDebug=error", fatal=True)
    conf = directory / "etc/slurm.conf"
    conf.write_text(conf.read_text().replace("SlurmctldDebug=error", "SlurmctldDebug=info"))
    for name in ("slurmctld", "slurmd-node1"):
        (log := directory / f"log/{name}.log").rename(f"{name}.old")
        os.kill(int((directory / f"run/{name}.pid").read_text()), signal.SIGUSR2)
        atf.wait_for_file(log, fatal=True)
    atf.run_command("sbatch -W -o /dev/null/out --wrap true", fatal=True, xfail=True)
    atf.wait_for_text(directory / "log/slurmctld.log", "JobId=1")
    atf.wait_for_text(directory / "log/slurmd-node1.log", "cannot open the output file")
    # A node that is up before the controller has made the key logs an error, so its log need not be empty.
    assert Path("slurmctld.old").read_text() == "" and "info:" not in Path("slurmd-node1.old").read_text()
    holders = f"find /proc/[0-9]*/fd -lname '{Path.cwd()}/*.old' 2>/dev/null"
    atf.repeat_until(lambda: not atf.run_command_output(holders, quiet=True), fatal=True)


@pytest.mark.parametrize(
    ("fault", "cause"), [(NO_FLOCK, "no locks"), (NO_SOCKETS, "Unix sockets")], ids=["flock", "sockets"]
)
def test_a_home_that_cannot_hold_a_cluster_gets_one_line(home, fault, cause):
    for _ in range(2):
        (line,) = atf.run_command_error("srun true", env_vars=patched(fault), fatal=True, xfail=True).splitlines()
        assert cause in line and str(home) in line and "XDG_STATE_HOME" in line
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if f"-f {home}" in " ".join(each.info["cmdline"] or ())
    ]


def test_the_personal_cluster_stays_the_same_when_the_host_is_renamed(home):
    script = "hostname first; sbatch -Q --wrap 'sleep 600'; hostname second; squeue -h -o %i; batchyard down; srun true"
    assert atf.run_command_output(unshared("--uts", script), fatal=True) == "1\n"
    assert [path.name for path in home.iterdir() if not path.is_symlink()] == ["first"]


def test_a_killed_personal_cluster_holds_the_job_that_it_was_running(home):
    atf.run_command("sbatch -o out --wrap 'echo $$; [ -e again ] || exec sleep 600'", fatal=True)
    first = atf.wait_for_text("out")
    daemons = [psutil.Process(int(path.read_text())) for path in home.glob("[!.]*/run/*.pid")]
    everything = [*daemons, *(child for each in daemons for child in each.children(recursive=True))]
    for number in ("STOP", "KILL"):
        atf.run_command(f"kill -{number} {' '.join(str(process.pid) for process in everything)}")
    Path("again").touch()
    said = atf.run_command_error("srun true", fatal=True)
    assert "job 1 was running when your personal cluster was killed" in said and "`scontrol release 1`" in said
    assert atf.get_job_parameter(1, "Reason") == "JobHeldUser" and Path("out").read_text() == first
    atf.run_command("scontrol release 1", fatal=True)
    atf.wait_for_job_state(1, "COMPLETED", fatal=True)


def test_a_job_that_a_logout_killed_before_the_daemons_is_reported_too(home):
    atf.run_command("sbatch -o out --wrap 'echo $$; exec sleep 600'", fatal=True)
    psutil.Process(int(atf.wait_for_text("out"))).terminate()
    atf.wait_for_job_state(1, "FAILED", fatal=True)
    daemons = [psutil.Process(int(path.read_text())) for path in home.glob("[!.]*/run/*.pid")]
    everything = [*daemons, *(child for each in daemons for child in each.children(recursive=True))]
    atf.run_command(f"kill {' '.join(str(process.pid) for process in everything)}")
    atf.repeat_until(lambda: all(map(has_ended, everything)), fatal=True)
    said = atf.run_command_error("srun true", fatal=True)
    assert "job 1 was running when your personal cluster was killed" in said and "it is FAILED" in said


def test_the_next_job_starts_a_personal_cluster_s_dead_node_again(home):
    atf.run_command("batchyard up", fatal=True)
    node = psutil.Process(int(next(home.glob("[!.]*/run/slurmd-*.pid")).read_text()))
    node.kill()
    atf.repeat_until(lambda: not is_slurmd_listening(find_conf()), fatal=True)
    assert atf.run_command_output("srun echo ran", fatal=True) == "ran\n"


def test_no_personal_cluster_starts_by_itself_on_a_host_of_slurm_s(home):
    script = "mount -t tmpfs none /run; mkdir -p /run/slurm/conf; touch /run/slurm/conf/slurm.conf; "
    script += f"squeue || srun true || [ ! -e {home} ]; batchyard up >/dev/null; srun echo ran"
    result = atf.run_command(unshared("--mount", script), fatal=True)
    assert result["stderr"].count("set SLURM_CONF=/run/slurm/conf/slurm.conf") == 2 and result["stdout"] == "ran\n"


def test_a_strict_umask_keeps_no_user_out(other_users, directory):
    deep = f"--conf StateSaveLocation={directory}/var/state --conf SlurmdSpoolDir={directory}/var/spool"
    atf.run_command(f"umask 027; batchyard up --dir c {deep} && batchyard down --dir c", fatal=True)
    atf.run_command("rm -r c/var; umask 027; slurmctld && slurmd -N node1", fatal=True)
    atf.run_command(f"{OTHER} --clear-groups sbatch -W -o out --wrap 'id -u'", fatal=True)
    assert Path("out").read_text() == "61101\n"
    assert not (directory / "var/state/batchyard.db").stat().st_mode & 0o077


def test_a_restore_gives_the_store_to_slurm_user(other_users, directory):
    atf.run_command("batchyard up --dir c && batchyard backup copy && batchyard down --dir c", fatal=True)
    atf.run_command("rm -r c/state; echo SlurmUser=nobody >>c/etc/slurm.conf; batchyard restore copy", fatal=True)
    owners = {path.stat().st_uid for path in (directory / "state", *(directory / "state").iterdir())}
    assert owners == {pwd.getpwnam("nobody").pw_uid}


def test_a_slow_name_service_holds_up_only_its_own_user(other_users, directory):
    atf.run_command("batchyard up --dir c", env_vars=patched(SLOW_GROUP.format(directory=Path.cwd())), fatal=True)
    with subprocess.Popen(f"{OTHER} --groups=61200 srun id -G", shell=True, stdout=subprocess.PIPE) as slow:
        try:
            atf.wait_for_file("asked", fatal=True)
            atf.run_command("srun true", fatal=True)
            assert slow.poll() is None
        finally:
            Path("answer").touch()
        assert slow.stdout.read() == b"61101 61200\n"
