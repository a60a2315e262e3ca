"""batchyard top on a cluster with no GPUs: printed, under Textual's pilot, and on a terminal."""

import asyncio
import os
import signal
import termios
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pexpect
import pytest

import atf
from batchyard.cli.batchyard.top.app import TopApp
from batchyard.cli.batchyard.top.feed import ClusterFeed
from batchyard.cli.common.query import CommandContext

LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()


class Top:
    def __init__(self, pilot):
        self.pilot = pilot
        self.press = pilot.press

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.pilot.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.05)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts))

    async def selects(self, label):
        await self.until(lambda: getattr(self.pilot.app.screen.selected_job, "label", None) == label)


@asynccontextmanager
async def started(view="overview"):
    app = TopApp(ClusterFeed(CommandContext({}), idle_after=60, with_ended_jobs=True), view, user=None)
    async with app.run_test(size=(80, 24), notifications=True) as pilot:
        yield Top(pilot)


def state_of(job):
    return atf.run_command_output(f"sacct -nXP -j {job} -o State", fatal=True).split()[0]


def test_it_prints_once_when_piped_and_needs_no_textual_for_that():
    atf.submit_job_sbatch("-J held -H --wrap true", fatal=True)
    result = atf.run_command("PYTHONPROFILEIMPORTTIME=1 batchyard top", fatal=True)
    shown = result["stdout"]
    assert shown.startswith("test  0/4 CPUs  0 running, 1 waiting\n")
    assert "JobHeldUser" in shown and "GPU" not in shown and "\x1b" not in shown
    assert "rich" in result["stderr"] and "textual" not in result["stderr"]
    assert "held" not in atf.run_command_output("batchyard top --user 54321", fatal=True)


def test_a_failed_task_is_explained_and_run_again_and_its_text_stays_text():
    Path("job").write_text(
        "#!/bin/sh\nprintf '[/b]\\033]0;title\\a\\n'\n"
        "test $SLURM_ARRAY_TASK_ID = 0 -o -e fixed || { sleep 0.3; echo 'ValueError: [red]' >&2; exit 3; }\necho well\n"
    )
    array = atf.run_command_output("sbatch -W --parsable -J '[/x]' -a 0-1%1 job", fatal=True, xfail=True).strip()

    async def scenario():
        async with started() as top:
            await top.press("e")
            await top.selects(f"{array}_1")
            await top.sees("[/x]", "FAILED, exit 3")
            await top.press("c", "enter")  # There is nothing to cancel, so Enter is not an answer.
            await top.sees("has ended", "ValueError: [red]")
            await top.press("l")
            await top.sees(f"slurm-{array}_1.out", "[/b]\\x1b]0;title\\x07")
            Path("fixed").touch()
            await top.press("r")
            await top.sees("Run it again?", f"every failed task of the array {array}")
            await top.press("y")
            await top.sees("COMPLETED", "well")

    asyncio.run(scenario())
    assert state_of(f"{array}_1") == "COMPLETED"


def test_the_selection_follows_its_job_which_is_cancelled_only_on_a_yes():
    first, second = (atf.submit_job_sbatch(f"-J {name} -H --wrap true", fatal=True) for name in ("one", "two"))

    async def scenario():
        async with started("jobs") as top:
            await top.selects(str(first))
            await top.press("down")
            atf.submit_job_sbatch("-J ahead --begin=tomorrow --wrap true", fatal=True)
            await top.sees("ahead")
            await top.selects(str(second))
            await top.press("c")
            await top.sees("Cancel it?", f"{second}  two")
            await top.press("enter", "n")
            assert state_of(second) == "PENDING"
            await top.press("c", "y")
            await top.sees(f"cancelled {second}", "2 waiting")
            await top.until(lambda: top.pilot.app.screen.selected_job.job.finished)
            await top.selects(str(second))

    asyncio.run(scenario())
    assert (state_of(first), state_of(second)) == ("PENDING", "CANCELLED")


def test_a_running_job_is_explained_and_its_log_is_followed():
    os.mkfifo("gate")
    job = atf.submit_job_sbatch("--wrap 'echo first; cat gate; sleep 600'", fatal=True)
    atf.wait_for_text(f"slurm-{job}.out", "first")

    async def scenario():
        async with started() as top:
            await top.selects(str(job))
            await top.press("w")
            await top.sees(f"Job {job} (wrap) is running")
            await top.press("l")
            await top.sees("stdout:", "first")
            Path("gate").write_text("second\n")
            await top.sees("first", "second")

    asyncio.run(scenario())


def test_it_filters_by_user_and_rides_out_a_restart_of_the_controller():
    job = atf.submit_job_sbatch("-J before -H --wrap true", fatal=True)
    me = atf.run_command_output("id -un").strip()

    async def scenario():
        async with started("jobs") as top:
            await top.press("slash", *me, "enter")
            await top.sees(f"only {me}", "before")
            await top.press("escape")
            await top.until(lambda: "only" not in top.text)

            atf.kill_daemon()
            await top.sees("the controller is away", "before")
            await top.press("c", "y")
            await top.sees("Unable to contact")
            await top.press("w")
            await top.sees("the controller is away")
            atf.run_command(f"batchyard up --dir {atf.cluster_path}", fatal=True)  # This process's stdout is Textual's.
            await top.sees(f"Job {job} (before) is waiting")
            await top.press("escape")
            atf.submit_job_sbatch("-J after -H --wrap true", fatal=True)
            await top.sees("before", "after")

    asyncio.run(scenario())


@pytest.mark.parametrize("leave", [pexpect.spawn.sendintr, lambda top: top.kill(signal.SIGTERM)])
def test_on_a_terminal_it_takes_keys_and_a_new_size_and_leaves_all_as_it_was(leave):
    atf.submit_job_sbatch("-J held -H --wrap true", fatal=True)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    command = ["-c", "exec batchyard top 2>/dev/null"]
    with pexpect.spawn("sh", command, env=environment, encoding="utf-8", timeout=60) as top:
        top.expect_exact("JobHeldUser")
        assert not top.getecho()
        top.setwinsize(30, 120)
        top.expect("─{100}")
        top.send("w")
        top.expect_exact("is waiting")
        leave(top)
        top.expect_exact(LEAVE_ALTERNATE_SCREEN)
        top.expect(pexpect.EOF)
        assert "\x1b[?25h" in top.before and top.wait() == 0
        assert termios.tcgetattr(top.child_fd)[3] & termios.ICANON and top.getecho()
