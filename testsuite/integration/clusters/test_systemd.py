"""The units, the jobs' scope and the personal cluster, under a real systemd and logind."""

import os
import re
from pathlib import Path

import pytest
import systemd_host

import atf

GATED = "until [ -e gate ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def host():
    with systemd_host.booted(atf.module_tmp_path) as host:
        yield host


@pytest.fixture(scope="module")
def constraints(host):
    """Sets a cluster up as the manual says, and gives the constraints that `init` turned on."""
    os.chdir(host.directory)
    told = host.run("batchyard init --dir /etc/lab")["stdout"]
    host.run("SLURM_CONF=/etc/lab/slurm.conf batchyard units --install slurmctld slurmd")
    host.control("systemctl daemon-reload && systemctl start slurmctld slurmd")
    atf.repeat_until(lambda: lab(host, "sinfo -h -o %t", fatal=False) == "idle\n", fatal=True)
    return re.findall(r"(?m)^(Constrain\w+) is on$", told)


def lab(host, line, user=None, **options):
    line = f"export SLURM_CONF=/etc/lab/slurm.conf; {line}"
    return (host.login(user, line, **options) if user else host.run(line, **options))["stdout"]


def show(host, unit, name):
    return host.control(f"systemctl show --value -p {name} {unit}", quiet=True)["stdout"].strip()


def await_logout(host, user):
    """Until logind has stopped all that it is going to."""
    unit = f"user-runtime-dir@{systemd_host.USERS[user]}.service"
    atf.repeat_until(lambda: show(host, unit, "ActiveState") == "inactive", fatal=True)


def test_slurmd_restarts_and_crashes_under_a_constrained_job(host, constraints):
    assert "ConstrainDevices" in constraints
    Path("job").write_text(f"#!/bin/sh\ngrep ^0:: /proc/self/cgroup; {GATED}; srun grep ^0:: /proc/self/cgroup\n")
    job = int(lab(host, "sbatch --parsable -o out job"))
    scope = re.match(r"0::(/system.slice/batchyard-jobs-\w+\.scope)/", atf.wait_for_text("out"))[1]
    assert host.control("cat /sys/fs/cgroup/system.slice/slurmd.service/cgroup.subtree_control")["stdout"].split() == []
    host.control("systemctl restart slurmd")
    atf.repeat_until(lambda: lab(host, "sinfo -h -o %t") in ("mix\n", "alloc\n"), fatal=True)
    host.control("systemctl kill --kill-who=main -s KILL slurmd; systemctl restart slurmd")
    Path("gate").touch()
    assert atf.wait_for_text("out", count=2).count(scope) == 2
    atf.repeat_until(lambda: lab(host, f"sacct -nXPD -j {job} -o State") == "COMPLETED\n", fatal=True)


def test_a_job_that_runs_out_of_memory_leaves_the_scope_running(host, constraints):
    if "ConstrainRAMSpace" not in constraints:
        pytest.skip("this machine's cgroup v2 has no memory controller for us")
    before = show(host, "'batchyard-jobs-*.scope'", "InvocationID")
    assert lab(host, "srun --mem=50 dd if=/dev/zero of=/dev/null count=1 bs=100M; echo $?") == "253\n"
    assert show(host, "'batchyard-jobs-*.scope'", "InvocationID") == before != ""


def test_a_stopped_scope_is_made_again(host, constraints):
    host.control("systemctl stop 'batchyard-jobs-*.scope'")
    assert "/batchyard-jobs-" in lab(host, "srun cat /proc/self/cgroup")


def test_a_job_keeps_its_shared_memory_when_its_owner_logs_out(host, constraints):
    Path("job").write_text(f"#!/bin/sh\ntouch /dev/shm/batch; echo made; {GATED}; ls /dev/shm\n")
    lab(host, "sbatch -o out job; until [ -s out ]; do sleep 0.05; done", user="alice")
    await_logout(host, "alice")
    Path("gate").touch()
    assert atf.wait_for_text("out", count=2) == "made\nbatch\n"


def test_the_scope_goes_with_an_idle_slurmd(host, constraints):
    atf.repeat_until(lambda: not lab(host, "squeue -h"), fatal=True)
    host.control("systemctl stop slurmd")
    atf.repeat_until(lambda: not show(host, "'batchyard-jobs-*.scope'", "ActiveState"), fatal=True)
    host.control("systemctl start slurmd")


def kill_at_logout(host, wanted):
    setting = f"[Login]\\nKillUserProcesses={wanted}\\n"
    host.control(f"printf '{setting}' >/etc/systemd/logind.conf.d/kill.conf; systemctl restart systemd-logind")


def start_personal_job(host, user):
    """Gives what the command said."""
    Path("job").write_text(f"#!/bin/sh\necho started $SLURM_RESTART_COUNT; {GATED}; echo finished\n")
    line = "echo $XDG_SESSION_ID >session; sbatch -o out job; until [ -s out ]; do sleep 0.05; done"
    return host.login(user, line)["stderr"]


@pytest.mark.parametrize(("user", "kill", "linger"), [("alice", "no", False), ("bob", "yes", True)])
def test_the_personal_cluster_outlives_a_logout(host, user, kill, linger):
    kill_at_logout(host, kill)
    if linger:
        host.control(f"loginctl enable-linger {user}")
    assert "killed" not in start_personal_job(host, user)
    session = f"session-{Path('session').read_text().strip()}.scope"
    atf.repeat_until(lambda: show(host, session, "SubState") == ("dead" if kill == "yes" else "abandoned"), fatal=True)
    assert host.login(user, "squeue -h -o %T")["stdout"] == "RUNNING\n"
    Path("gate").touch()
    assert atf.wait_for_text("out", count=2) == "started\nfinished\n"
    host.login(user, "batchyard down")


def test_the_personal_cluster_says_that_it_will_not_outlive_a_logout(host):
    kill_at_logout(host, "yes")
    assert "killed when you log out; to keep them, run `loginctl enable-linger`" in start_personal_job(host, "carol")
    await_logout(host, "carol")
    assert "job 1 was running when your personal cluster was killed" in host.login("carol", "srun true")["stderr"]
    assert Path("out").read_text().startswith("started\n")
