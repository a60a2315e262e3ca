"""Snakemake's Slurm executor."""

from pathlib import Path

import pytest
from outside.tools import PROGRAMS, TIMEOUT, history, needs

import atf

pytestmark = [needs("snakemake_executor_plugin_slurm"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]

SNAKEMAKE = (
    f"snakemake --snakefile {PROGRAMS}/Snakefile --executor slurm --jobs 3 --keep-going"
    " --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
)


def test_rules_run_as_jobs_and_a_failed_one_is_reported():
    result = atf.run_command(f"{SNAKEMAKE} report.txt never.txt 2>&1", fatal=True, xfail=True, timeout=TIMEOUT)
    assert Path("report.txt").read_text() == "gpus 0,1\nnode1\nnode2\n2 cpus\n"
    assert "SLURM status is: 'FAILED'" in result["stdout"]
    assert sorted(history("", "State,NNodes")) == [
        ["COMPLETED", "1"],
        ["COMPLETED", "1"],
        ["COMPLETED", "2"],
        ["FAILED", "1"],
    ]
