"""submitit's Slurm executor. The functions are local, so that they are pickled whole and jobs need not import them."""

import os
import time
from pathlib import Path

import pytest
from outside.tools import history, wait_for_empty_queue

import atf

submitit = pytest.importorskip("submitit", reason="needs submitit: run make test-outside")
pytestmark = pytest.mark.usefixtures("virtual_cluster", "empty_queue")


def make_executor(**parameters):
    executor = submitit.AutoExecutor("logs/%j")
    assert executor.cluster == "slurm"
    executor.update_parameters(timeout_min=10, **parameters)
    return executor


def final_state(job):
    """As submitit reads it from sacct."""
    wait_for_empty_queue()
    return job.get_info(mode="force")["State"]


def test_a_function_gets_its_resources_and_returns_its_result():
    executor = make_executor(name="two words", gpus_per_node=2, cpus_per_task=3, mem_gb=1)
    job = executor.submit(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SLURM_CPUS_PER_TASK"]))
    assert final_state(job) == "COMPLETED"
    assert job.result() == ("0,1", "3")
    assert history(f"-j {job.job_id}", "JobName,ReqMem,Timelimit") == [["two words", "1G", "00:10:00"]]


def test_each_task_on_two_nodes_knows_its_place():
    def place():
        environment = submitit.JobEnvironment()
        return environment.hostnames[environment.node], environment.local_rank

    job = make_executor(nodes=2, tasks_per_node=2).submit(place)
    assert final_state(job) == "COMPLETED"
    assert job.results() == [("node1", 0), ("node1", 1), ("node2", 0), ("node2", 1)]


def test_an_array_gives_each_task_s_result_or_exception():
    jobs = make_executor(slurm_array_parallelism=2).map_array(lambda divisor: 6 // divisor, [2, 0, 3])
    assert [final_state(job) for job in jobs] == ["COMPLETED", "FAILED", "COMPLETED"]
    assert (jobs[0].result(), jobs[2].result()) == (3, 2)
    assert "ZeroDivisionError" in str(jobs[1].exception())


def test_the_waiting_tasks_of_an_array_are_seen_and_can_be_cancelled():
    jobs = make_executor(slurm_additional_parameters={"hold": True}).map_array(abs, [1, 2, 3])
    assert [job.get_info(mode="force")["State"] for job in jobs] == ["PENDING"] * 3
    jobs[1].cancel()
    assert [job.get_info(mode="force")["State"].split()[0] for job in jobs] == ["PENDING", "CANCELLED", "PENDING"]


def test_a_job_that_is_warned_saves_its_state_and_runs_again():
    class Training(submitit.helpers.Checkpointable):
        runs = 0

        def __call__(self):
            self.runs += 1
            if self.runs == 1:
                Path("started").touch()
                time.sleep(600)
            return self.runs, os.environ["SLURM_RESTART_COUNT"]

    job = make_executor().submit(Training())
    atf.wait_for_file("started", fatal=True)
    atf.run_command(f"scancel {job.job_id} --signal USR2", fatal=True)
    assert final_state(job) == "COMPLETED"
    assert job.result() == (2, "1")
    assert history(f"-D -j {job.job_id}", "State") == [["REQUEUED"], ["COMPLETED"]]


def test_a_request_that_can_never_fit_raises():
    with pytest.raises(submitit.core.utils.FailedJobError, match="gpu"):
        make_executor(gpus_per_node=5).submit(abs, 1)
