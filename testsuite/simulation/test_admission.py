"""Admission refuses a contradictory request from any client, and not only from the commands that check it first."""

from decimal import Decimal

import pytest
from simulation.accounting_rig import ANN, AccountingRig, gpu

from batchyard.sched.model import calls
from batchyard.sched.model.job import JobRef, JobSpec
from batchyard.sched.model.replies import BAD_ARGUMENT, BAD_GRES, JobErrors, Refusal
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec

EXCLUSIVE_OPTIONS = [
    ({"mem_per_node": 0, "mem_per_cpu": 100}, "--mem, --mem-per-cpu, and --mem-per-gpu"),
    ({"cpus_per_task": 2, "cpus_per_gpu": 2}, "--cpus-per-task, --tres-per-task=cpu:#, and --cpus-per-gpu"),
    ({"ntasks_per_gpu": 2, "gres_per_task": gpu(1)}, "--gpus-per-task is mutually exclusive"),
    ({"ntasks_per_gpu": 2, "gres_per_socket": gpu(1)}, "--gpus-per-socket is mutually exclusive"),
    ({"ntasks_per_gpu": 2, "ntasks_per_node": 2}, "--ntasks-per-node is mutually exclusive"),
    ({"exclusive": "NODE", "oversubscribe": True}, "--exclusive and --oversubscribe"),
]
BAD_GPU_COUNTS = [
    ({"gres_per_socket": gpu(1)}, "requires --sockets-per-node"),
    ({"gres_per_task": gpu(1)}, "used without either --gpus or -n/--ntasks"),
    ({"gres_per_job": gpu(1), "min_nodes": 2}, "--gpus < -N"),
    ({"gres_per_job": gpu(3), "gres_per_node": gpu(2)}, "--gpus is not multiple"),
    ({"gres_per_job": gpu(3), "gres_per_task": gpu(2)}, "--gpus not multiple"),
]
BAD_JOBS = [(BAD_ARGUMENT, *case) for case in EXCLUSIVE_OPTIONS] + [(BAD_GRES, *case) for case in BAD_GPU_COUNTS]


@pytest.mark.parametrize(("message", "fields", "detail"), BAD_JOBS)
def test_a_contradictory_job_is_refused_even_when_held_or_only_tested(message, fields, detail):
    lab = AccountingRig()
    spec = JobSpec(request=ResourceRequest(**fields), hold=True)
    for rpc in (calls.SubmitJob(lab.token(), spec), calls.WillRun(spec)):
        (refusal,) = lab.call(rpc, ANN)
        assert refusal.message == message and detail in refusal.detail
    assert not lab.cluster.jobs


@pytest.mark.parametrize(
    "fields",
    [
        {"gres_per_task": gpu(1), "min_nodes": 2, "max_nodes": 2},
        {"gres_per_task": gpu(1), "gres_per_job": gpu(2)},
        {"gres_per_job": gpu(1), "gres_per_node": gpu(Decimal("0.5")), "min_nodes": 2},
    ],
)
def test_gpu_counts_that_agree_are_taken(fields):
    assert AccountingRig().job(**fields).active


@pytest.mark.parametrize(
    ("spec", "detail"),
    [
        *((StepSpec(request=ResourceRequest(**fields)), detail) for fields, detail in EXCLUSIVE_OPTIONS),
        (StepSpec(request=ResourceRequest(nodelist=("a",)), relative=1), "--relative works only inside an allocation"),
        (StepSpec(relative=1, ends_job=True), "--relative works only inside an allocation"),
    ],
)
def test_a_contradictory_step_is_refused(spec, detail):
    lab = AccountingRig()
    job = lab.job(min_nodes=2)
    (refusal,) = lab.call(calls.CreateStep(lab.token(), job.id, spec), ANN)
    assert isinstance(refusal, Refusal) and detail in refusal.detail


def test_an_update_may_pass_through_counts_that_a_submission_could_not_have():
    lab = AccountingRig()
    job = lab.job(gres_per_job=gpu(1), hold=True)
    update = calls.UpdateJobs((JobRef(job.id),), ("min_nodes",), JobSpec(request=ResourceRequest(min_nodes=2)))
    assert lab.call(update, ANN) == [JobErrors()]
