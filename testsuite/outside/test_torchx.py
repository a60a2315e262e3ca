"""torchx's Slurm scheduler, which makes each replica a component of a heterogeneous job."""

import sys
from pathlib import Path

import pytest
from outside.tools import TIMEOUT, history, needs

import atf

pytestmark = [needs("torchx", "torch"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]

TORCHX = Path(sys.executable).with_name("torchx")
ALL_REDUCE = """
import os
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", total.item(), "on", os.environ["SLURMD_NODENAME"], "with GPU", os.environ["CUDA_VISIBLE_DEVICES"])
dist.destroy_process_group()
"""


def test_two_replicas_find_each_other():
    Path("reduce.py").write_text(ALL_REDUCE)
    path = f"PATH={TORCHX.parent}:$PATH"
    run = f"{path} torchx run -s slurm --wait dist.ddp -j 2x1 --cpu 2 --gpu 1 --memMB 500 --script reduce.py"
    handle = atf.run_command_output(run, fatal=True, timeout=TIMEOUT).split()[0]
    job = handle.rpartition("/")[2]
    assert history(f"-j {job}", "JobID,State") == [[f"{job}+0", "COMPLETED"], [f"{job}+1", "COMPLETED"]]
    for replica, node in enumerate(("node1", "node2")):
        assert f"sum 3 on {node} with GPU 0" in Path(f"slurm-{job}-reduce-{replica}.out").read_text()
    status = atf.run_command_output(f"{path} torchx status {handle}", fatal=True, timeout=TIMEOUT)
    assert "SUCCEEDED" in status and "Num Restarts" in status
