"""Containers on an ordinary user's own virtual cluster."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import atf

GUIDE = Path(__file__).parents[3] / "docs/user/containers.md"


@pytest.fixture(scope="module")
def site(start_site):
    return start_site(is_run_by_root=False)


@pytest.mark.parametrize("runtime", ["apptainer", "podman", "crun"])
def test_a_gpu_job_runs_on_two_nodes(site, runtime):
    site.check_two_node_gpu_job(runtime)


def test_the_recipe_of_the_user_guide(site, registry, make_image):
    site.options("apptainer")
    recipe = re.search(r"```bash\n(#!/bin/bash\n.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    image = registry.push("recipe", make_image())
    recipe, count = re.subn(r"nvcr\.io#nvidia/pytorch:[\w.-]+", image, recipe)
    assert count == 1
    Path("job.sh").write_text(recipe)
    Path("train.sh").write_text('echo "$SLURM_PROCID $CUDA_VISIBLE_DEVICES $PWD $(cat /release)" > rank$SLURM_PROCID')
    site.output("sbatch --wait job.sh")
    assert [atf.wait_for_text(f"rank{rank}") for rank in (0, 1)] == [f"{rank} 0,1 /work one\n" for rank in (0, 1)]


def test_a_script_in_a_container_that_has_batchyard_starts_steps(site):
    podman = site.options("podman")
    installation = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(Path(__file__).parents[3])}
    mounts = ",".join(filter(os.path.exists, installation))
    wrap = f"{shutil.which('srun')} cat /release"
    site.output(f"sbatch -W -N2 -o out {podman} --container-mounts={mounts} --wrap '{wrap}'")
    assert Path("out").read_text().count("one\n") == 2
