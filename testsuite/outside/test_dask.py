"""dask-jobqueue's SLURMCluster."""

import json

import pytest
from outside.tools import PROGRAMS, TIMEOUT, history, needs, wait_for_empty_queue

import atf

pytestmark = [needs("dask_jobqueue"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]


def test_workers_start_as_jobs_and_end_with_their_cluster():
    report = json.loads(atf.run_command_output(f"python {PROGRAMS}/dask_workers.py", fatal=True, timeout=TIMEOUT))
    assert report["total"] == 5050
    places = sorted((worker["SLURMD_NODENAME"], worker["CUDA_VISIBLE_DEVICES"]) for worker in report["workers"])
    assert places == [("node1", "0,1,2"), ("node2", "0,1,2")]
    wait_for_empty_queue()
    job_ids = sorted(worker["SLURM_JOB_ID"] for worker in report["workers"])
    assert history("", "JobID,AllocCPUS,ReqMem") == [[job_id, "2", "2G"] for job_id in job_ids]
