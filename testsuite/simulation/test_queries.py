"""Queries are read-only."""

import pytest
from simulation.accounting_rig import BOB, gpu
from simulation.cloud_rig import TYPES, CloudRig
from simulation.rig import ROOT

from batchyard.client.transport.codec import encode
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.handlers.dispatch import RPC_HANDLERS
from batchyard.sched.model import calls, events
from batchyard.sched.model.accounts import ListAccounts
from batchyard.sched.model.elastic import ShowScaling
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.fairshare import ListLimitUsage, ListPriorityFactors, ListShares
from batchyard.sched.model.job import JobRef, JobSpec
from batchyard.sched.model.messages import Query
from batchyard.sched.model.reservations import ListReservations
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.topology import ListTopologies
from batchyard.sched.state.slicing import finish

_QUERIES = [
    calls.Ping(),
    calls.ReadConfig(),
    calls.ListLicenses(),
    calls.ListExpectedStarts(),
    calls.WillRun(JobSpec(request=ResourceRequest(cpus_per_task=16))),
    *(calls.WillRun(job=JobRef(job_id)) for job_id in range(2, 9)),
    *(Explain(JobRef(job_id)) for job_id in range(1, 9)),
    ListAccounts(everything=True),
    ListShares(),
    ListPriorityFactors(tuple(range(1, 9))),
    ListReservations(),
    ShowScaling(),
    ListLimitUsage(),
    ListTopologies(),
]


def test_every_kind_of_query_is_tried():
    assert {type(query) for query in _QUERIES} == {kind for kind in RPC_HANDLERS if issubclass(kind, Query)}


def observable_state(cluster):
    """All that decides what the core does next, without its caches."""
    timeline, queue = cluster.timeline, cluster.queue
    return {
        "jobs": encode(cluster.jobs),
        "last job id": cluster.last_job_id,
        "nodes": [(node.status, node.resources.free) for node in cluster.node_table.by_index],
        "queue": {each: (dict(each.members), each.blocked) for each in queue.job_classes.values()},
        "timeline": (dict(timeline.reservations), dict(timeline.nominations), dict(timeline.end_of)),
        "timers": {job_id: cluster.timers.get(job_id) for job_id in cluster.jobs},
        "subsystems": [subsystem.wake_time for subsystem in cluster.subsystems],
        "limits' waits": set(cluster.limits.timed_waits),
        "selector fallbacks": set(cluster.selector_fallback_jobs),
        "autoscaler's log": list(cluster.autoscaler.log),
        "work to do": (list(cluster.changed.dirty), list(cluster.changed.to_advance), list(cluster.effects)),
    }


@pytest.mark.parametrize("query", _QUERIES, ids=lambda query: type(query).__name__)
def test_a_query_changes_nothing(query):
    conf = f"{TYPES}NodeName=head CPUs=4\nLicenses=cad:1\nPriorityWeightAge=10\nMaxElasticNodes=1\n"
    rig = CloudRig(conf, "modify qos normal set MaxJobsPerUser=2")
    rig.reserve("head", after=86400)
    running = rig.job(cpus_per_task=3, time_limit=3600, licenses=gpu(1, "cad"))
    rig.job(cpus_per_task=4, time_limit=600, nodelist=("head",))
    rig.job(BOB, licenses=gpu(1, "cad"), time_limit=600)
    rig.job(dependencies=parse_dependencies(f"afterok:{running.id}"))
    rig.job(cpus_per_task=64, array=((1, 9, 1),), array_throttle=3)
    rig.job(BOB, cpus_per_task=16, select=("node=head", "node=!head"))
    rig.job(hold=True)
    rig.job(BOB, begin=rig.now + 5000)
    rig.wait(5)

    before = observable_state(rig.cluster)
    answer = finish(rig.core.answer_query(events.RpcReceived(0, ROOT, query), rig.now))
    list(rig.core.list_jobs(ROOT, calls.ListJobs(steps=True)))
    list(rig.core.list_nodes(ROOT, calls.ListNodes()))
    assert answer is not None
    assert observable_state(rig.cluster) == before
