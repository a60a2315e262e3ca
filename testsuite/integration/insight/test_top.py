"""batchyard top on a terminal, and a cluster with no GPUs."""

import os
import signal
import termios

import pexpect
import pytest

import atf

LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()


@pytest.fixture
def top():
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80", "LINES": "24"}
    with pexpect.spawn("batchyard top", env=environment, encoding="utf-8", timeout=60) as child:
        child.expect_exact("quit")
        yield child


def test_it_prints_once_when_piped():
    job = atf.submit_job_sbatch("-J held -H --wrap true", fatal=True)
    shown = atf.run_command_output("batchyard top", fatal=True)
    assert shown.startswith("test  0/4 CPUs  0 running, 1 waiting\n")
    assert "JobHeldUser" in shown and "GPU" not in shown and "\x1b" not in shown
    atf.run_command(f"scancel {job}", fatal=True)


def test_it_follows_jobs_through_a_restart_of_the_controller(top):
    atf.submit_job_sbatch("-J before -H --wrap true", fatal=True)
    top.expect_exact("before")
    atf.kill_daemon()
    top.expect_exact("the controller is away")
    atf.start_daemons()
    atf.submit_job_sbatch("-J after -H --wrap true", fatal=True)
    top.expect("before.*after")
    top.setwinsize(30, 120)
    top.expect("REASON OR NODES {60}")
    top.send("u")
    top.expect_exact("arrows scroll")
    atf.cancel_all_jobs()


@pytest.mark.parametrize(
    "leave", [lambda top: top.send("q"), pexpect.spawn.sendintr, lambda top: top.kill(signal.SIGTERM)]
)
def test_it_leaves_the_terminal_as_it_was(top, leave):
    assert not top.getecho()
    leave(top)
    top.expect_exact(LEAVE_ALTERNATE_SCREEN)
    top.expect(pexpect.EOF)
    assert "\x1b[?25h" in top.before and top.wait() == 0
    assert termios.tcgetattr(top.child_fd)[3] & termios.ICANON and top.getecho()
