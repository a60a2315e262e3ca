"""Nodes that Provider=local launches on a cluster that constrains devices."""

import os

import pytest

import atf


def test_made_up_gpus_get_files_that_can_be_hidden(monkeypatch):
    directory = os.path.abspath("lab")
    kind = "NodeType=big Provider=local MaxNodes=1 CPUs=2 Gres=gpu:2 Features=big"
    started = atf.run_command(f"batchyard up --dir {directory} --gpus 1 --constrain-devices --conf '{kind}'")
    if "cannot be constrained here" in started["stderr"]:
        pytest.skip(started["stderr"])
    monkeypatch.setenv("SLURM_CONF", f"{directory}/etc/slurm.conf")
    try:
        opens = f"for gpu in {directory}/spool/big1/dev/*; do cat $gpu 2>/dev/null && basename $gpu; done; true"
        assert atf.run_command_output(f"srun -C big --gpus=1 sh -c '{opens}'", fatal=True) == "gpu0\n"
    finally:
        atf.run_command(f"batchyard down --dir {directory}", fatal=True)
