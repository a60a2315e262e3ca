"""The requests, each as large as the limits allow. They run in this order, on one cluster."""

import os
import signal
import time
import urllib.request
from contextlib import ExitStack
from decimal import Decimal

from msgspec.structs import replace

from batchyard.client.rpc_client import new_token
from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.daemon.slurmctld.rpc.dispatcher import MAX_PAYLOAD_BYTES, MAX_RPC_BYTES
from batchyard.sched.handlers.job_control import MAX_NOTIFY_LENGTH
from batchyard.sched.model import accounts, calls, elastic, fairshare, feed, reservations, step_calls, topology
from batchyard.sched.model.broadcast import StartBroadcast
from batchyard.sched.model.calls import ControlJobs, JobAction, JobFilter, KillJobs, ListJobs, UpdateJobs
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import SUCCESS, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobErrors, JobsReply, JobUpdate, StepUpdate
from batchyard.sched.model.rerun import MAX_RUNS_PER_RPC, EndedRun, ReadSubmission, RerunJobs
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.policy.admission import MAX_SELECTORS, MAX_SPEC_BYTES
from batchyard.sched.policy.selectors import MAX_SELECTED_NODES
from bench.stalls.clusters import SMALL_PAYLOAD, answers

# The cases, by name.
ON_A_BUSY_CLUSTER = {}
ON_AN_ELASTIC_CLUSTER = {}
LONGEST_TEXT = "x" * (MAX_SPEC_BYTES - 2000)
WHOLE_GPUS = (Gres("gpu", "", 8),)


def case(name, table=ON_A_BUSY_CLUSTER):
    return lambda function: table.setdefault(name, function)


def refs(ids):
    return tuple(map(JobRef, ids))


def largest_payload():
    """New each time, since the store keeps equal ones only once."""
    environment = b"A=" + os.urandom((MAX_PAYLOAD_BYTES - (4 << 20)) // 2 - 200).hex().encode() + b"\0"
    return SMALL_PAYLOAD[0], environment, b"#!/bin/sh\n#" + os.urandom((2 << 20) - 8).hex().encode()


def job_on_all_nodes(cluster, **fields):
    return JobSpec(
        request=ResourceRequest(cluster.nodes, cluster.nodes, gres_per_node=WHOLE_GPUS), time_limit=3600, **fields
    )


def at_once(cluster, requests):
    """Sends them all, and then reads the answers."""
    with ExitStack() as stack:
        for sock in [stack.enter_context(cluster.send(*request)) for request in requests]:
            for _ in answers(sock):
                pass


def running_jobs(cluster):
    with cluster.send(ListJobs(JobFilter(uids=(cluster.user.uid,), states=("RUNNING",)))) as sock:
        return [job.id for part in answers(sock) if isinstance(part, JobsReply) for job in part.jobs]


@case("no request, while jobs end and start")
def _(cluster):
    time.sleep(3)


@case("squeue")
def _(cluster):
    cluster.request(ListJobs(steps=True))


@case("squeue, with the longest lists of ids and of users")
def _(cluster):
    cluster.request(ListJobs(JobFilter(jobs=refs(range(MAX_RPC_BYTES // 10)))))
    cluster.request(ListJobs(JobFilter(uids=tuple(range(MAX_RPC_BYTES // 6)))))


@case("sinfo, 50 at once")
def _(cluster):
    at_once(cluster, [(calls.ListNodes(),)] * 50)


@case("sacct, of all jobs and with the longest list of ids")
def _(cluster):
    cluster.request(calls.ListJobHistory())
    cluster.request(
        calls.ListJobHistory(tuple(range(cluster.job_count - 1000, cluster.job_count + MAX_RPC_BYTES // 6)))
    )


@case("top, and the stream of events")
def _(cluster):
    cluster.request(feed.WatchCluster())
    cluster.request(feed.ReadJobChanges(0))
    cluster.request(feed.ReadJobChanges(0, tuple(cluster.jobs[-feed.MAX_NAMED_JOBS :])))
    cluster.request(feed.ReadJobLog(cluster.jobs[0]))


@case("sprio and sshare")
def _(cluster):
    cluster.request(fairshare.ListPriorityFactors(tuple(cluster.jobs[-fairshare.MAX_JOBS_PER_FACTOR_QUERY :])))
    cluster.request(fairshare.ListShares())
    cluster.request(fairshare.ListLimitUsage())


@case("sacctmgr modify job")
def _(cluster):
    job_ids = tuple(cluster.jobs[-accounts.MAX_JOBS_PER_MODIFY :])
    cluster.request(accounts.ModifyJobRecords(job_ids, accounts.JobRecordChanges(comment="x")))


@case("the metrics")
def _(cluster):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for page in ("jobs", "jobs-users-accts", "nodes", "partitions", "scheduler"):
        direct.open(f"http://127.0.0.1:{cluster.port}/metrics/{page}").read()


@case("the other queries")
def _(cluster):
    for rpc in calls.Ping(), calls.ListLicenses(), calls.ReadConfig(), reservations.ListReservations():
        cluster.request(rpc)
    cluster.request(topology.ListTopologies())
    cluster.request(accounts.ListAccounts(everything=True))


@case("the requests that are only for administrators")
def _(cluster):
    names = cluster.node_names * (MAX_RPC_BYTES // 7 // cluster.nodes)
    changes = reservations.ReservationChanges()
    privileged = [
        calls.UpdateNodes(names, comment="x"),
        calls.UpdatePartition("none", {}),
        calls.DeletePartition("none"),
        accounts.EditAccounts(
            (accounts.AccountingEdit(accounts.EditVerb.ADD, accounts.EditEntity.ACCOUNT),) * (MAX_RPC_BYTES // 40)
        ),
        elastic.CreateNodes(()),
        elastic.DeleteNodes(names),
        elastic.ClaimFutureNode("host", (1, 1, 1)),
        elastic.UpdateSuspendExclusions({}),
        elastic.RequestCapacity(),
        elastic.WindDown(),
        reservations.CreateReservation("", changes),
        reservations.UpdateReservation("none", changes),
        reservations.DeleteReservation("none"),
        calls.Reconfigure(),
        calls.SetLogLevel("info"),
        calls.Shutdown(),
    ]
    for rpc in privileged:
        cluster.sent.add(type(rpc))
        if cluster.user.uid != os.getuid():  # the cluster's owner would be obeyed
            cluster.request(rpc, refused=True)


@case("squeue --start")
def _(cluster):
    cluster.request(calls.ListExpectedStarts())


@case("sbatch --test-only, of a small job and of one on all nodes")
def _(cluster):
    cluster.request(calls.WillRun(JobSpec()))
    cluster.request(calls.WillRun(job_on_all_nodes(cluster)))


@case("why, of the last job and of one on all nodes")
def _(cluster):
    cluster.request(Explain(JobRef(cluster.jobs[-1])))
    wide = JobRef(cluster.submit(job_on_all_nodes(cluster)))
    cluster.request(Explain(wide))
    cluster.request(KillJobs((wide,)))


@case("sbatch, with the largest script and environment")
def _(cluster):
    job = cluster.submit(JobSpec(hold=True), largest_payload())
    cluster.request(calls.ReadPayload(JobRef(job)))


@case("rerun as many tasks as one request may, with the largest script and environment")
def _(cluster):
    spec = JobSpec(hold=True, array=((0, 2 * MAX_RUNS_PER_RPC, 1),))
    array = cluster.submit(spec)
    tasks = tuple(JobRef(array, ((task, task, 1),)) for task in range(MAX_RUNS_PER_RPC))
    cluster.request(ControlJobs(tasks, JobAction.HOLD))  # which gives each a record of its own
    cluster.request(KillJobs(tasks))
    with cluster.send(calls.ListJobHistory((array,), steps=False)) as sock:
        jobs = [job for part in answers(sock) if isinstance(part, JobsReply) for job in part.jobs]
    runs = tuple(EndedRun(job.id, job.run) for job in jobs if job.finished)
    cluster.request(RerunJobs(runs, spec), largest_payload())
    cluster.request(ReadSubmission(runs[0].job))


@case("sbatch, 2,000 at once, each of another shape")
def _(cluster):
    specs = (
        JobSpec(request=ResourceRequest(mem_per_node=1000 + size, gres_per_node=WHOLE_GPUS)) for size in range(2000)
    )
    at_once(cluster, [(calls.SubmitJob(new_token(), spec), SMALL_PAYLOAD) for spec in specs])


@case("sbatch, with the most selectors and tasks")
def _(cluster):
    selectors = tuple(f"node=!n{number}" for number in range(MAX_SELECTORS))
    cluster.submit(JobSpec(request=ResourceRequest(MAX_SELECTED_NODES // MAX_SELECTORS, select=selectors)))
    cluster.submit(JobSpec(request=ResourceRequest(ntasks=cluster.nodes * 32)))
    cluster.submit(JobSpec(request=ResourceRequest(ntasks=cluster.nodes * 32, layout=cluster.node_names * 32)))


@case("sbatch, of an array with the most dependencies")
def _(cluster):
    parents = cluster.jobs[-(MAX_SPEC_BYTES // 25) :]
    dependencies = Dependencies(tuple(Dependency("afterany", job) for job in parents))
    array = cluster.submit(JobSpec(array=((1, cluster.job_count, 1),), dependencies=dependencies))
    cluster.request(ControlJobs((JobRef(array, ((1, 100, 1),)),), JobAction.HOLD))
    cluster.request(Explain(JobRef(array)))
    cluster.request(KillJobs(refs(parents[-100:])))
    cluster.request(KillJobs((JobRef(array),)))


@case("sbatch, of two arrays that aftercorr pairs")
def _(cluster):
    tasks = ((1, min(cluster.job_count, 10_000), 1),)
    first = cluster.submit(JobSpec(array=tasks, hold=True))
    second = cluster.submit(JobSpec(array=tasks, dependencies=Dependencies((Dependency("aftercorr", first),))))
    cluster.request(KillJobs(refs([first])))
    cluster.request(KillJobs(refs([second])))


@case("hold and cancel ranges of an array's tasks")
def _(cluster):
    count = cluster.job_count
    array = cluster.submit(JobSpec(array=((1, count, 1),)))
    cluster.request(KillJobs((JobRef(array, ((1, count - 1, 2),)),)))
    cluster.request(ControlJobs((JobRef(array, ((1, count // 20, 1),)),), JobAction.HOLD))
    cluster.request(ListJobs(JobFilter((JobRef(array, ((1, 2**40, 1),)), JobRef(array, ((0, 2**40, 2),))))))
    cluster.request(Explain(JobRef(array, ((2, 4000, 2),))))
    cluster.request(KillJobs((JobRef(array),)))


@case("scontrol top, of the last job")
def _(cluster):
    cluster.request(
        ControlJobs(
            refs([cluster.submit(JobSpec(request=ResourceRequest(gres_per_node=WHOLE_GPUS), nice=10**6))]),
            JobAction.TOP,
        )
    )


@case("hold and release all jobs")
def _(cluster):
    cluster.request(ControlJobs(refs(cluster.jobs), JobAction.HOLD))
    cluster.request(ControlJobs(refs(cluster.jobs), JobAction.RELEASE))


@case("update all jobs")
def _(cluster):
    cluster.request(UpdateJobs(refs(cluster.jobs), ("time_limit",), JobSpec(time_limit=3000)))


@case("update 300 jobs with the longest comment, and list them")
def _(cluster):
    targets = refs(cluster.jobs[-400:-100])
    cluster.request(UpdateJobs(targets, ("comment",), JobSpec(comment=LONGEST_TEXT)))
    cluster.request(ListJobs(JobFilter(jobs=targets)))
    cluster.request(calls.ListJobHistory(tuple(ref.id for ref in targets)))
    cluster.request(KillJobs(targets))
    cluster.request(feed.ReadJobChanges(cluster.request(feed.ReadJobChanges()).last - len(targets)))


@case("signal, notify and measure the running jobs")
def _(cluster):
    running = refs(running_jobs(cluster))
    cluster.request(KillJobs(running, signal.SIGUSR1))
    cluster.request(calls.NotifyJobs(running, "x" * MAX_NOTIFY_LENGTH))
    cluster.send(calls.StatSteps(running[0])).close()  # the simulated nodes take no samples


def keep_open(cluster, stack, requests):
    """A hundred at a time, since a user may have fewer requests on their way than waiting."""
    for number, request in enumerate(requests):
        stack.enter_context(cluster.send(*request))
        if number % 100 == 99:
            cluster.request(calls.Ping())


@case("thousands of commands wait for a job, which ends")
def _(cluster):
    job = cluster.submit(JobSpec(hold=True))
    cursor = cluster.request(feed.ReadJobChanges()).last
    with ExitStack() as stack:
        keep_open(
            cluster,
            stack,
            [(calls.WaitForJob(job),), (feed.ReadJobChanges(cursor, (job,)),)] * (cluster.job_count // 40),
        )
        cluster.request(KillJobs(refs([job])))
        cluster.wait_until_idle()


@case("thousands of commands wait for a job, and all hang up")
def _(cluster):
    job = cluster.submit(JobSpec(hold=True))
    with ExitStack() as stack:
        keep_open(cluster, stack, [(calls.WaitForJob(job),)] * (cluster.job_count // 20))


@case("requeue the running jobs")
def _(cluster):
    cluster.request(ControlJobs(refs(running_jobs(cluster)), JobAction.REQUEUE))


@case("scancel all jobs")
def _(cluster):
    last = cluster.submit(JobSpec(hold=True))
    cluster.request(KillJobs(refs(range(1, last + 1))))


def _empty_the_cluster(cluster):
    """As its administrator."""
    unfinished = cluster.client.list_jobs(ListJobs(JobFilter(states=feed.UNFINISHED_STATES))).jobs
    cluster.client.call(KillJobs(refs(job.id for job in unfinished)), JobErrors)


def _run(cluster, spec, blobs=SMALL_PAYLOAD):
    """Submits it, and waits until it or one of its tasks has started."""
    job = cluster.submit(spec, blobs)
    while not cluster.client.list_jobs(ListJobs(JobFilter(refs([job]), states=("RUNNING",)))).jobs:
        time.sleep(0.1)
    return job


@case("a job on all nodes, a step on all, and 200 that wait")
def _(cluster):
    _empty_the_cluster(cluster)
    job = cluster.submit(job_on_all_nodes(cluster, kind=JobKind.ATTACHED), ())
    with ExitStack() as stack:
        updates = answers(stack.enter_context(cluster.send(calls.AttachToJob(job))))
        started = next(each for each in updates if isinstance(each, JobUpdate) and each.job.state is JobState.RUNNING)
        cluster.request(calls.LookUpAllocation(JobRef(job)))
        step = StepSpec(request=ResourceRequest(cluster.nodes, cluster.nodes, gres_per_node=WHOLE_GPUS))
        updates = answers(stack.enter_context(cluster.send(calls.CreateStep(new_token(), job, step), SMALL_PAYLOAD)))
        next(each for each in updates if isinstance(each, StepUpdate))
        small = StepSpec(request=ResourceRequest(1, 1, ntasks=1, gres_per_node=(Gres("gpu"),)), exact=True)
        keep_open(cluster, stack, [(calls.CreateStep(new_token(), job, small), SMALL_PAYLOAD) for _ in range(200)])
        for _ in range(200):
            cluster.request(calls.CreateStep(new_token(), job, replace(small, asynchronous=True)), SMALL_PAYLOAD)
        cluster.request(step_calls.AttachToStep(JobRef(job, step=0), b""))
        keep_open(cluster, stack, [(step_calls.WaitForSteps(job),)])
        cluster.request(StartBroadcast(job, tuple(started.job.nodes), b""))
        cluster.request(Explain(JobRef(job)))
        cluster.request(KillJobs((JobRef(job, step=0),)))
        cluster.wait_until_idle()
        cluster.request(ListJobs(JobFilter((JobRef(job),)), steps=True))
        cluster.request(calls.CompleteAllocation(job, SUCCESS))


@case("jobs start on all nodes, with the hardest shapes")
def _(cluster):
    cpus = cluster.nodes * 64
    gpus = cluster.nodes * 8
    for request in (
        ResourceRequest(ntasks=cpus // 2, contiguous=True),
        ResourceRequest(
            1, cluster.nodes, node_counts=tuple(range(1, cluster.nodes + 1)), ntasks=cpus, use_min_nodes=True
        ),
        ResourceRequest(gres_per_job=(Gres("gpu", "", gpus),)),
        ResourceRequest(ntasks=2 * gpus, gres_per_task=(Gres("gpu", "", Decimal("0.5")),)),
    ):
        _empty_the_cluster(cluster)
        _run(cluster, JobSpec(request=request))


@case("a job runs thousands of steps at once, and is cancelled")
def _(cluster):
    _empty_the_cluster(cluster)
    job = _run(cluster, JobSpec(kind=JobKind.DETACHED))
    steps = (calls.CreateStep(new_token(), job, StepSpec(overlap=True)) for _ in range(cluster.job_count // 40))
    with ExitStack() as stack:
        keep_open(cluster, stack, ((step, SMALL_PAYLOAD) for step in steps))
        cluster.request(KillJobs(refs([job])))
        cluster.wait_until_idle()


@case("an array starts, with the largest script and environment")
def _(cluster):
    _empty_the_cluster(cluster)
    _run(cluster, JobSpec(array=((1, 40, 1),)), largest_payload())


@case("an array fills the cluster")
def _(cluster):
    _run(cluster, JobSpec(array=((1, cluster.job_count, 1),), request=ResourceRequest(gres_per_node=(Gres("gpu"),))))


@case("the autoscaler decides, for jobs of 7,500 shapes", ON_AN_ELASTIC_CLUSTER)
def _(cluster):
    cluster.submit(JobSpec())
    time.sleep(6)  # longer than the autoscaler's interval


@case("batchyard scale", ON_AN_ELASTIC_CLUSTER)
def _(cluster):
    cluster.request(elastic.ShowScaling())


@case("why and sbatch --test-only, of jobs that need a launch", ON_AN_ELASTIC_CLUSTER)
def _(cluster):
    cluster.request(Explain(JobRef(cluster.jobs[-1])))
    cluster.request(calls.WillRun(JobSpec(request=ResourceRequest(cluster.nodes // 2))))
