"""A rerun's spec is what sbatch would have made of the old options and the new."""

import os
import shlex

import pytest
from msgspec.structs import replace

from batchyard.client.options import CommandLine
from batchyard.client.process_context import process_context
from batchyard.client.submit.batch import SBATCH_OPTIONS, build_batch_job, build_payload
from batchyard.client.submit.resubmission import read_changes, resubmit
from batchyard.sched.model.rerun import StoredSubmission

CONTEXT = process_context(["sbatch"], pytest.fail, os.getpid())._replace(environ={})


def options(text):
    return SBATCH_OPTIONS.scan(shlex.split(text), CONTEXT).values


def submission(text):
    return build_batch_job([CommandLine(options(f"{text} --wrap true"), [])], CONTEXT)


def rerun_spec(old, new):
    job = submission(old)
    stored = StoredSubmission(*build_payload(job, CONTEXT, {}), notify=None)
    return resubmit(job.spec, stored, read_changes(options(new), CONTEXT), CONTEXT).spec


@pytest.mark.parametrize(
    "old",
    [
        "",
        "-N2-4 -n8 -c2 --mem-per-cpu=1G --exclusive=user -x n3 -C 'a&b' --switches=1@5 --signal=B:USR1@9",
        "--gpus-per-node=a100:2 --cpus-per-gpu=3 --gpu-bind=closest --gpu-mem=20G --gres-flags=enforce-binding",
        "-n2 --tres-per-task=cpu=2,gres/gpu=1 -L cad:2 -a 1-9%2 -d afterok:3 --mail-type=END -o out -D /tmp",
        "--select=zone=a --fallback=zone=b --fallback-after=5 --gres=gpu:1,disk:2",
        "-m arbitrary -w a,b,a -n3 --retry=2 --retry-on=oom --retry-grow=mem:2",
        "--container-image=/image --container-mounts=/a:/b",
    ],
)
def test_an_option_changes_only_its_own_field(old):
    assert rerun_spec(old, "--comment=new") == replace(submission(old).spec, comment="new")


@pytest.mark.parametrize(
    "old, new, together",
    [
        ("--mem-per-cpu=1G", "--mem=2G", "--mem=2G"),
        ("--cpus-per-gpu=2 -G1", "-c3", "-G1 -c3"),
        ("--gpus-per-node=2", "--gres=gpu:1", "--gres=gpu:1"),
        ("-n2 --gpus-per-task=1", "--gpus=0.5", "-n2 --gpus=0.5"),
        ("--retry=2 --retry-grow=mem:2", "--retry=5", "--retry=5 --retry-grow=mem:2"),
        ("--retry=2", "--retry=0", ""),
        ("--hold --nice=-5 -d afterok:3", "--dependency=", ""),
        (
            "--container-image=/old --container-mounts=/a:/b",
            "--container-image=/new",
            "--container-image=/new --container-mounts=/a:/b",
        ),
    ],
)
def test_an_option_replaces_those_that_it_contradicts(old, new, together):
    assert rerun_spec(old, new) == submission(together).spec
