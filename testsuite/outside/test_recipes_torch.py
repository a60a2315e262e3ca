"""The recipes for torchrun and Lightning, with gloo on the CPU."""

from pathlib import Path

import pytest
from outside.recipe_page import save_recipe, submit, wait_for_output
from outside.tools import TIMEOUT, history, needs

import atf

pytestmark = pytest.mark.usefixtures("virtual_cluster", "empty_queue")


@needs("torch")
def test_torchrun_trains_one_model_on_two_nodes():
    job_id = submit(save_recipe("torchrun on several nodes"))
    wait_for_output(job_id, r"4 workers learnt the weight 3\.00\n")
    atf.wait_for_job_state(job_id, "COMPLETED", fatal=True)
    assert history(f"-j {job_id}", "NodeList") == [["node[1-2]"]]


@needs("lightning")
def test_lightning_requeues_itself_before_the_time_limit_and_resumes():
    job_id = submit(save_recipe("Lightning past the time limit"))
    wait_for_output(job_id, r"4 tasks start at step 0\n")
    atf.repeat_until(lambda: list(Path("runs").rglob("epoch=*.ckpt")), timeout=TIMEOUT, fatal=True)

    # The limit comes within 90 s of now, and goes back before the next run could meet it.
    [[elapsed]] = history(f"-j {job_id}", "ElapsedRaw")
    atf.run_command(f"scontrol update JobId={job_id} TimeLimit={(int(elapsed) + 90) // 60}", fatal=True)
    wait_for_output(job_id, "Handling auto-requeue signal")
    restore_limit = f"scontrol update JobId={job_id} TimeLimit=4:00:00"
    atf.repeat_until(lambda: atf.run_command_exit(restore_limit) == 0, fatal=True)  # refused while the run ends

    resumed = wait_for_output(job_id, r"(?s)start at step 0\n.*4 tasks start at step (\d+)\n")
    assert int(resumed[1]) > 0
    assert history(f"-D -j {job_id}", "State") == [["REQUEUED"], ["RUNNING"]]
