"""Starts two Dask workers as jobs, and prints a sum that they work out and what each of them was given."""

import json
import os

from dask_jobqueue import SLURMCluster
from distributed import Client


def describe_job():
    return {name: os.environ[name] for name in ("SLURM_JOB_ID", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")}


cluster = SLURMCluster(
    cores=2,
    processes=1,
    memory="2GiB",
    walltime="00:10:00",
    log_directory="logs",
    nanny=False,
    job_extra_directives=["--gpus=3"],
    worker_extra_args=["--host=127.0.0.1", "--no-dashboard"],
    scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
)
with cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2)
    total = client.submit(sum, client.map(abs, range(-100, 0))).result()
    print(json.dumps({"total": total, "workers": list(client.run(describe_job).values())}))
