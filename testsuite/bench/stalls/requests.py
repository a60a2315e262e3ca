"""The requests, each as large as the limits allow. They run in this order, on one cluster."""

import os
import signal
import time
import urllib.request
from contextlib import ExitStack
from decimal import Decimal

from batchyard.client.rpc_client import new_token
from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.daemon.slurmctld.rpc.dispatcher import MAX_PAYLOAD_BYTES, MAX_RPC_BYTES
from batchyard.sched.handlers.job_control import MAX_NOTIFY_LENGTH
from batchyard.sched.model import accounts, calls, elastic, fairshare, feed, reservations
from batchyard.sched.model.calls import ControlJobs, JobAction, JobFilter, KillJobs, ListJobs, UpdateJobs
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import SUCCESS, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobErrors, JobsReply, JobUpdate, StepUpdate
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.policy.admission import MAX_SELECTORS, MAX_SPEC_BYTES
from batchyard.sched.policy.selectors import MAX_SELECTED_NODES
from bench.stalls.sites import SMALL_PAYLOAD, answers

ON_A_BUSY_SITE, ON_AN_ELASTIC_SITE = {}, {}
LONGEST_TEXT = "x" * (MAX_SPEC_BYTES - 2000)
WHOLE_GPUS = (Gres("gpu", "", 8),)


def case(name, table=ON_A_BUSY_SITE):
    return lambda function: table.setdefault(name, function)


def refs(ids):
    return tuple(map(JobRef, ids))


def largest_payload():
    """New each time, since the store keeps equal ones only once."""
    environment = b"A=" + os.urandom((MAX_PAYLOAD_BYTES - (4 << 20)) // 2 - 200).hex().encode() + b"\0"
    return SMALL_PAYLOAD[0], environment, b"#!/bin/sh\n#" + os.urandom((2 << 20) - 8).hex().encode()


def widest(site, **fields):
    return JobSpec(request=ResourceRequest(site.nodes, site.nodes, gres_per_node=WHOLE_GPUS), time_limit=3600, **fields)


def at_once(site, requests):
    """Sends them all, and then reads the answers."""
    with ExitStack() as stack:
        for sock in [stack.enter_context(site.send(*request)) for request in requests]:
            for _ in answers(sock):
                pass


def running_jobs(site):
    with site.send(ListJobs(JobFilter(uids=(site.user.uid,), states=("RUNNING",)))) as sock:
        return [job.id for part in answers(sock) if isinstance(part, JobsReply) for job in part.jobs]


@case("no request, while jobs end and start")
def _(site):
    time.sleep(3)


@case("squeue")
def _(site):
    site.ask(ListJobs(steps=True))


@case("squeue, with the longest lists of ids and of users")
def _(site):
    site.ask(ListJobs(JobFilter(jobs=refs(range(MAX_RPC_BYTES // 10)))))
    site.ask(ListJobs(JobFilter(uids=tuple(range(MAX_RPC_BYTES // 6)))))


@case("sinfo, 50 at once")
def _(site):
    at_once(site, [(calls.ListNodes(),)] * 50)


@case("sacct, of all jobs and with the longest list of ids")
def _(site):
    site.ask(calls.ListJobHistory())
    site.ask(calls.ListJobHistory(tuple(range(site.job_count - 1000, site.job_count + MAX_RPC_BYTES // 6))))


@case("top, and the stream of events")
def _(site):
    site.ask(feed.WatchCluster())
    site.ask(feed.ReadJobChanges(0))
    site.ask(feed.ReadJobChanges(0, tuple(site.jobs[-feed.MAX_NAMED_JOBS :])))
    site.ask(feed.ReadJobLog(site.jobs[0]))


@case("sprio and sshare")
def _(site):
    site.ask(fairshare.ListPriorityFactors(tuple(site.jobs[-fairshare.MAX_JOBS_PER_FACTOR_QUERY :])))
    site.ask(fairshare.ListShares())


@case("the metrics")
def _(site):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for page in ("jobs", "jobs-users-accts", "nodes", "partitions", "scheduler"):
        direct.open(f"http://127.0.0.1:{site.port}/metrics/{page}").read()


@case("the other queries")
def _(site):
    for call in calls.Ping(), calls.ListLicenses(), calls.ReadConfig(), reservations.ListReservations():
        site.ask(call)
    site.ask(accounts.ListAccounts(everything=True))


@case("the requests that are only for administrators")
def _(site):
    names = site.node_names * (MAX_RPC_BYTES // 7 // site.nodes)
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
        calls.Shutdown(),
    ]
    for call in privileged:
        site.sent.add(type(call))
        if site.user.uid != os.getuid():  # the cluster's owner would be obeyed
            site.ask(call, refused=True)


@case("squeue --start")
def _(site):
    site.ask(calls.ListExpectedStarts())


@case("sbatch --test-only, of a small job and of one on all nodes")
def _(site):
    site.ask(calls.WillRun(JobSpec()))
    site.ask(calls.WillRun(widest(site)))


@case("why, of the last job and of one on all nodes")
def _(site):
    site.ask(Explain(JobRef(site.jobs[-1])))
    wide = JobRef(site.submit(widest(site)))
    site.ask(Explain(wide))
    site.ask(KillJobs((wide,)))


@case("sbatch, with the largest script and environment")
def _(site):
    job = site.submit(JobSpec(hold=True), largest_payload())
    site.ask(calls.ReadPayload(JobRef(job)))


@case("sbatch, 2,000 at once, each of another shape")
def _(site):
    specs = (
        JobSpec(request=ResourceRequest(mem_per_node=1000 + size, gres_per_node=WHOLE_GPUS)) for size in range(2000)
    )
    at_once(site, [(calls.SubmitJob(new_token(), spec), SMALL_PAYLOAD) for spec in specs])


@case("sbatch, with the most selectors and tasks")
def _(site):
    selectors = tuple(f"node=!n{number}" for number in range(MAX_SELECTORS))
    site.submit(JobSpec(request=ResourceRequest(MAX_SELECTED_NODES // MAX_SELECTORS, select=selectors)))
    site.submit(JobSpec(request=ResourceRequest(ntasks=site.nodes * 32)))
    site.submit(JobSpec(request=ResourceRequest(ntasks=site.nodes * 32, layout=site.node_names * 32)))


@case("sbatch, of an array with the most dependencies")
def _(site):
    parents = site.jobs[-(MAX_SPEC_BYTES // 25) :]
    dependencies = Dependencies(tuple(Dependency("afterany", job) for job in parents))
    array = site.submit(JobSpec(array=((1, site.job_count, 1),), dependencies=dependencies))
    site.ask(ControlJobs((JobRef(array, ((1, 100, 1),)),), JobAction.HOLD))
    site.ask(Explain(JobRef(array)))
    site.ask(KillJobs(refs(parents[-100:])))
    site.ask(KillJobs((JobRef(array),)))


@case("sbatch, of two arrays that aftercorr pairs")
def _(site):
    tasks = ((1, min(site.job_count, 10_000), 1),)
    first = site.submit(JobSpec(array=tasks, hold=True))
    second = site.submit(JobSpec(array=tasks, dependencies=Dependencies((Dependency("aftercorr", first),))))
    site.ask(KillJobs(refs([first])))
    site.ask(KillJobs(refs([second])))


@case("hold and cancel ranges of an array's tasks")
def _(site):
    count = site.job_count
    array = site.submit(JobSpec(array=((1, count, 1),)))
    site.ask(KillJobs((JobRef(array, ((1, count - 1, 2),)),)))
    site.ask(ControlJobs((JobRef(array, ((1, count // 20, 1),)),), JobAction.HOLD))
    site.ask(ListJobs(JobFilter((JobRef(array, ((1, 2**40, 1),)), JobRef(array, ((0, 2**40, 2),))))))
    site.ask(Explain(JobRef(array, ((2, 4000, 2),))))
    site.ask(KillJobs((JobRef(array),)))


@case("scontrol top, of the last job")
def _(site):
    site.ask(
        ControlJobs(
            refs([site.submit(JobSpec(request=ResourceRequest(gres_per_node=WHOLE_GPUS), nice=10**6))]), JobAction.TOP
        )
    )


@case("hold and release all jobs")
def _(site):
    site.ask(ControlJobs(refs(site.jobs), JobAction.HOLD))
    site.ask(ControlJobs(refs(site.jobs), JobAction.RELEASE))


@case("update all jobs")
def _(site):
    site.ask(UpdateJobs(refs(site.jobs), ("time_limit",), JobSpec(time_limit=3000)))


@case("update 300 jobs with the longest comment, and list them")
def _(site):
    targets = refs(site.jobs[-400:-100])
    site.ask(UpdateJobs(targets, ("comment",), JobSpec(comment=LONGEST_TEXT)))
    site.ask(ListJobs(JobFilter(jobs=targets)))
    site.ask(calls.ListJobHistory(tuple(ref.id for ref in targets)))
    site.ask(KillJobs(targets))
    site.ask(feed.ReadJobChanges(site.ask(feed.ReadJobChanges()).last - len(targets)))


@case("signal, notify and measure the running jobs")
def _(site):
    running = refs(running_jobs(site))
    site.ask(KillJobs(running, signal.SIGUSR1))
    site.ask(calls.NotifyJobs(running, "x" * MAX_NOTIFY_LENGTH))
    site.send(calls.StatSteps(running[0])).close()  # the simulated nodes take no samples


def keep_open(site, stack, requests):
    """A hundred at a time, since a user may have fewer requests on their way than waiting."""
    for number, request in enumerate(requests):
        stack.enter_context(site.send(*request))
        if number % 100 == 99:
            site.ask(calls.Ping())


@case("thousands of commands wait for a job, which ends")
def _(site):
    job = site.submit(JobSpec(hold=True))
    cursor = site.ask(feed.ReadJobChanges()).last
    with ExitStack() as stack:
        keep_open(
            site, stack, [(calls.WaitForJob(job),), (feed.ReadJobChanges(cursor, (job,)),)] * (site.job_count // 40)
        )
        site.ask(KillJobs(refs([job])))
        site.wait_until_idle()


@case("thousands of commands wait for a job, and all hang up")
def _(site):
    job = site.submit(JobSpec(hold=True))
    with ExitStack() as stack:
        keep_open(site, stack, [(calls.WaitForJob(job),)] * (site.job_count // 20))


@case("requeue the running jobs")
def _(site):
    site.ask(ControlJobs(refs(running_jobs(site)), JobAction.REQUEUE))


@case("scancel all jobs")
def _(site):
    last = site.submit(JobSpec(hold=True))
    site.ask(KillJobs(refs(range(1, last + 1))))


def _empty_the_cluster(site):
    """As its administrator."""
    unfinished = site.cluster.list_jobs(ListJobs(JobFilter(states=feed.UNFINISHED_STATES))).jobs
    site.cluster.call(KillJobs(refs(job.id for job in unfinished)), JobErrors)


def _run(site, spec, blobs=SMALL_PAYLOAD):
    """Submits it, and waits until it or one of its tasks has started."""
    job = site.submit(spec, blobs)
    while not site.cluster.list_jobs(ListJobs(JobFilter(refs([job]), states=("RUNNING",)))).jobs:
        time.sleep(0.1)
    return job


@case("a job on all nodes, a step on all, and 200 that wait")
def _(site):
    _empty_the_cluster(site)
    job = site.submit(widest(site, kind=JobKind.ATTACHED), ())
    with ExitStack() as stack:
        updates = answers(stack.enter_context(site.send(calls.AttachToJob(job))))
        next(each for each in updates if isinstance(each, JobUpdate) and each.job.state is JobState.RUNNING)
        site.ask(calls.LookUpAllocation(JobRef(job)))
        step = StepSpec(request=ResourceRequest(site.nodes, site.nodes, gres_per_node=WHOLE_GPUS))
        updates = answers(stack.enter_context(site.send(calls.CreateStep(new_token(), job, step), SMALL_PAYLOAD)))
        next(each for each in updates if isinstance(each, StepUpdate))
        small = StepSpec(request=ResourceRequest(1, 1, ntasks=1, gres_per_node=(Gres("gpu"),)), exact=True)
        keep_open(site, stack, [(calls.CreateStep(new_token(), job, small), SMALL_PAYLOAD) for _ in range(200)])
        site.ask(Explain(JobRef(job)))
        site.ask(KillJobs((JobRef(job, step=0),)))
        site.wait_until_idle()
        site.ask(ListJobs(JobFilter((JobRef(job),)), steps=True))
        site.ask(calls.CompleteAllocation(job, SUCCESS))


@case("jobs start on all nodes, with the hardest shapes")
def _(site):
    cpus, gpus = site.nodes * 64, site.nodes * 8
    for request in (
        ResourceRequest(ntasks=cpus // 2, contiguous=True),
        ResourceRequest(1, site.nodes, node_counts=tuple(range(1, site.nodes + 1)), ntasks=cpus, use_min_nodes=True),
        ResourceRequest(gres_per_job=(Gres("gpu", "", gpus),)),
        ResourceRequest(ntasks=2 * gpus, gres_per_task=(Gres("gpu", "", Decimal("0.5")),)),
    ):
        _empty_the_cluster(site)
        _run(site, JobSpec(request=request))


@case("a job runs thousands of steps at once, and is cancelled")
def _(site):
    _empty_the_cluster(site)
    job = _run(site, JobSpec(kind=JobKind.DETACHED))
    steps = (calls.CreateStep(new_token(), job, StepSpec(overlap=True)) for _ in range(site.job_count // 40))
    with ExitStack() as stack:
        keep_open(site, stack, ((step, SMALL_PAYLOAD) for step in steps))
        site.ask(KillJobs(refs([job])))
        site.wait_until_idle()


@case("an array starts, with the largest script and environment")
def _(site):
    _empty_the_cluster(site)
    _run(site, JobSpec(array=((1, 40, 1),)), largest_payload())


@case("an array fills the cluster")
def _(site):
    _run(site, JobSpec(array=((1, site.job_count, 1),), request=ResourceRequest(gres_per_node=(Gres("gpu"),))))


@case("the autoscaler decides, for jobs of 7,500 shapes", ON_AN_ELASTIC_SITE)
def _(site):
    site.submit(JobSpec())
    time.sleep(6)  # longer than it rests


@case("batchyard scale", ON_AN_ELASTIC_SITE)
def _(site):
    site.ask(elastic.ShowScaling())


@case("why and sbatch --test-only, of jobs that need a launch", ON_AN_ELASTIC_SITE)
def _(site):
    site.ask(Explain(JobRef(site.jobs[-1])))
    site.ask(calls.WillRun(JobSpec(request=ResourceRequest(site.nodes // 2))))
