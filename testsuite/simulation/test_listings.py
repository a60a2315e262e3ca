"""What the core records of a job so that the queries can show it, and what its listings add."""

import pytest
from simulation.rig import Rig

from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.handlers.queries import list_jobs
from batchyard.sched.model.calls import JobFilter, ListJobs
from batchyard.sched.model.job import Identity, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest


def listed(rig, **wanted):
    parts = list_jobs(rig.cluster, Identity(0, 0), ListJobs(JobFilter(**wanted)))
    return [job for part in parts for job in part.jobs]


def defaults_of(rig, **request):
    job_id = rig.submit(JobSpec(request=ResourceRequest(**request), hold=True))
    return rig.cluster.jobs[job_id].spec.partition_defaults


@pytest.mark.parametrize(
    ("settings", "request_", "expected"),
    [
        ({"select": "cr_cpu"}, {}, (0, None)),
        ({"select": "cr_cpu_memory", "default_mem_per_cpu": 100}, {}, (None, 100)),
        ({"select": "cr_cpu_memory", "default_mem_per_cpu": 100}, {"mem_per_node": 5}, (None, None)),
    ],
)
def test_default_memory_is_recorded_only_where_the_job_names_none(settings, request_, expected):
    defaults = defaults_of(Rig(**settings), **request_)
    assert (defaults.mem_per_node, defaults.mem_per_cpu) == expected
    assert defaults.node_memory == 2000


def test_a_job_that_no_node_can_hold_counts_several():
    rig = Rig()
    hardware = [node.conf.hardware for node in rig.cluster.node_table.nodes.values()]
    cpus = max(each.cpus for each in hardware)
    gpus = max(len(each.devices) for each in hardware)
    assert defaults_of(rig, ntasks=cpus).min_nodes == 0
    assert defaults_of(rig, ntasks=cpus + 1).min_nodes == 2
    assert defaults_of(rig, gres_per_job=(Gres("gpu", count=gpus + 1),)).min_nodes == 2


def test_a_listing_has_backfills_expected_start():
    rig = Rig()
    first, second, _too_long_to_pass = [
        rig.submit(JobSpec(request=ResourceRequest(exclude=("a", "b"), ntasks=tasks), time_limit=limit))
        for tasks, limit in ((3, 600), (4, 600), (1, 6000))
    ]
    rig.wait(1)
    waiting, _ = listed(rig, states=("PENDING",))
    assert waiting.expected_start >= rig.cluster.jobs[first].time_limit_end
    assert waiting.expected_nodes == ("c",)
    assert rig.cluster.jobs[second].expected_start == 0


def test_a_job_remembers_what_blocked_it():
    rig = Rig()
    first = rig.submit()
    second = rig.submit(JobSpec(name="Second", dependencies=parse_dependencies(f"afterok:{first}")))
    rig.finish(first)
    (job,) = listed(rig, lower_case_names=("second",))
    assert (job.id, job.state, job.blocked_reason) == (second, JobState.RUNNING, "Dependency")
