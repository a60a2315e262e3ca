"""The fork server changes speed only."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.cli import launcher

pytestmark = pytest.mark.skipif(os.environ.get("BATCHYARD_ACCELERATE") == "0", reason="the fork server is off")
CAROL = "setpriv --reuid=61103 --regid=61103 --groups=61201"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(1, [("CPUs", 2)])
    atf.require_slurm_running()


def fork_server_processes(conf=None):
    wanted = ["batchyard.cli.forkserver.server", conf or os.environ["SLURM_CONF"]]
    return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == wanted]


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # an idle child may leave at any time
            process.send_signal(number)


def start_squeue(prefix=""):
    """A command that keeps running, and the fork server's child that runs it, if one does."""
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    command = subprocess.Popen(
        f"exec {prefix} squeue -i 600", shell=True, stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c
    )
    command.stdout.readline()
    pipe = os.readlink(f"/proc/self/fd/{command.stdout.fileno()}")

    def writes_to_it(process):
        try:
            return os.readlink(f"/proc/{process.pid}/fd/1") == pipe
        except OSError:
            return False

    return command, next(filter(writes_to_it, fork_server_processes()), None)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_command_ends_with_its_launcher(number):
    command, child = start_squeue()
    command.send_signal(number)
    assert command.wait(60) == -number
    atf.repeat_until(lambda: ended(child), fatal=True)


def test_ctrl_c_ends_a_command_in_its_own_process_by_the_signal():
    command, _ = start_squeue("env BATCHYARD_ACCELERATE=0")
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == -signal.SIGINT


@pytest.mark.parametrize("command", ["sinfo", "BATCHYARD_ACCELERATE=0 sinfo", "batchyard scale", "batchyard top"])
def test_output_that_cannot_be_written_is_one_error(command):
    result = atf.run_command(f"{command} >/dev/full", xfail=True, fatal=True)
    assert result["exit_code"] == 1 and result["stderr"].count("\n") == 1 and "No space left" in result["stderr"]


def test_it_can_be_turned_off():
    command, child = start_squeue("env BATCHYARD_ACCELERATE=0")
    command.kill()
    assert child is None


@pytest.mark.parametrize("switch", ["1", "0"])
def test_the_command_has_the_caller_s_surroundings(switch):
    Path("here").mkdir()
    line = "cd here; umask 077; ulimit -Sn 222; TZ=UTC-3 SLURM_TIME_FORMAT=%z nice -n5"
    show = "srun sh -c 'pwd; umask; ulimit -n; echo $SLURM_PRIO_PROCESS; squeue -h -o %S' <&-"
    output = atf.run_command_output(f"export BATCHYARD_ACCELERATE={switch}; {line} {show}", fatal=True)
    assert output.split() == [str(Path.cwd() / "here"), "0077", "222", str(min(19, os.nice(0) + 5)), "+0300"]


def test_one_command_leaves_nothing_to_the_next():
    script = """
        for i in $(seq 10); do
            A=1 srun -o first true; echo 'version' | scontrol
            srun sh -c 'echo ${A-unset}; cat' <<< text
        done
    """
    assert atf.run_command_output(script, fatal=True) == "slurm 26.05.3\nunset\ntext\n" * 10


def test_the_launcher_s_own_descriptors_work():
    atf.run_command("sbatch -W -o out <(echo '#!/bin/sh'; echo 'echo hello')", fatal=True)
    assert Path("out").read_text() == "hello\n"


def test_it_acts_as_the_caller_and_only_in_the_caller_s_namespaces():
    atf.require_other_users()
    command, child = start_squeue(CAROL)
    status = Path(f"/proc/{child.pid}/status").read_text()
    command.kill()
    assert "Uid:" + "\t61103" * 4 in status and "Gid:" + "\t61103" * 4 in status and "Groups:\t61201 \n" in status
    assert "CapPrm:\t" + "0" * 16 in status
    Path("secret").write_text("#!/bin/sh\n")
    Path("secret").chmod(0o600)
    assert "Permission denied" in atf.run_command_error(f"{CAROL} sbatch secret", fatal=True, xfail=True)
    if not atf.run_command_exit("unshare -m true"):
        command, child = start_squeue("unshare -m")
        command.kill()
        assert child is None


def test_a_command_whose_fork_server_child_is_killed_says_so():
    command, child = start_squeue("2>&1")
    child.kill()
    assert b"was killed" in command.communicate(timeout=60)[0] and command.returncode == 128 + signal.SIGKILL


def test_a_stopped_fork_server_only_delays_a_command_which_runs_once():
    stopped = fork_server_processes()
    send(signal.SIGSTOP, stopped)
    try:
        atf.submit_job_sbatch("-H -J once --wrap true", fatal=True)
    finally:
        send(signal.SIGCONT, stopped)
    assert atf.run_command_output("squeue -h -n once -o %j") == "once\n"
    atf.cancel_all_jobs()


def test_a_killed_fork_server_costs_only_speed():
    send(signal.SIGKILL, fork_server_processes())
    assert atf.run_command_output("srun echo ok", fatal=True) == "ok\n"


def test_an_upgraded_package_is_never_served_by_old_code(monkeypatch):
    source, copy = Path(launcher.__file__).resolve().parents[1], Path("site-packages/batchyard")
    for package in ("cli", "client", "conf", "daemon", "sched"):
        shutil.copytree(source / package, copy / package)
    # Another installation of the same release, which this environment's commands must not serve either.
    (copy / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(copy.parent.resolve()))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    atf.run_command("batchyard up --dir c", fatal=True)
    try:
        version = f"SLURM_CONF=c/etc/slurm.conf {Path(sys.executable).with_name('sinfo')} -V"
        assert atf.run_command_output(version) == "slurm 26.05.3\n"
        (copy / "conf/version.py").write_text('SLURM_VERSION = "99"\n')
        (copy / "cli/launcher.py").touch()
        assert [atf.run_command_output(version) for _ in range(3)] == ["slurm 99\n"] * 3
        assert atf.run_command_output(f"PYTHONPATH= {version}") == "slurm 26.05.3\n"
        assert fork_server_processes(str(Path("c/etc/slurm.conf").resolve()))
    finally:
        atf.run_command("batchyard down --dir c", fatal=True)
