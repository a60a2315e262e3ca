"""Drives the core with random events under a simulated clock, and checks its invariants after each."""

from decimal import Decimal

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace
from sampling import sample_size
from simulation.rig import NODES, USERS, Rig, requests

from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.sched.model import calls
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.events import RpcClosed
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec

picks = st.integers(0, 1000)


class RandomEvents(RuleBasedStateMachine):
    @initialize(
        select=st.sampled_from(["cr_cpu", "cr_core", "cr_cpu_memory", "cr_core_memory"]),
        hooks=st.booleans(),
        mode=st.sampled_from(["", "", "cancel", "requeue", "suspend"]),
        grace=st.sampled_from([0, 30]),
        backfill=st.sampled_from([True, True, False]),
    )
    def start(self, select, hooks, mode, grace, backfill):
        rig = self.rig = Rig(
            select, hooks, backfill=backfill, preempt_type=mode and "partition_prio", preempt_mode=(mode,)
        )
        main = replace(rig.config.partitions[0], grace_time=grace)
        rig.config = replace(rig.config, partitions=(main, replace(main, name="high", default=False, priority_tier=2)))
        rig.reconfigure()

    def pick(self, number, active=False):
        jobs = [job for job in self.rig.cluster.jobs.values() if job.active or not active]
        return jobs[number % len(jobs)] if jobs else None

    @rule(
        request=requests,
        user=st.sampled_from(USERS),
        kind=st.sampled_from([JobKind.BATCH, JobKind.BATCH, JobKind.ATTACHED]),
        tasks=st.sampled_from([0, 0, 0, 3]),
        throttle=st.integers(0, 2),
        limit=st.sampled_from([None, 60, 60, 300]),
        after=st.sampled_from(["", "", "", "after", "afterok", "afternotok", "afterany", "aftercorr", "singleton"]),
        other=picks,
        partitions=st.sampled_from([(), (), ("high",), ("high", "main")]),
    )
    def submit(self, request, user, kind, tasks, throttle, limit, after, other, partitions):
        target = self.pick(other)
        needs = (Dependency(after, 0 if after == "singleton" else target.id),) if after and target else ()
        spec = JobSpec(
            kind,
            request=request,
            time_limit=limit,
            partitions=partitions,
            array=((0, tasks - 1, 1),) if tasks and kind is JobKind.BATCH else (),
            array_throttle=throttle,
            dependencies=Dependencies(needs),
            kill_on_invalid_dependency=True,
        )
        if (job := self.rig.submit(spec, user)) and kind is JobKind.ATTACHED:
            self.rig.call(calls.AttachToJob(job), user)

    @rule(number=picks, request=requests, exact=st.booleans(), overlap=st.sampled_from([False, False, True]))
    def create_step(self, number, request, exact, overlap):
        if job := self.pick(number, active=True):
            spec = StepSpec(request=request, exact=exact, overlap=overlap)
            self.rig.call(calls.CreateStep(self.rig.token(), job.id, spec), job.owner)

    @rule(number=picks, count=st.integers(1, 4))
    def create_gpu_steps(self, number, count):
        for _ in range(count):
            if job := self.pick(number, active=True):
                self.rig.gpu_step(job)

    @precondition(lambda self: self.rig.running)
    @rule(number=picks, exit=st.sampled_from([Exit(), Exit(), Exit(3), Exit(0, 9)]), lost=st.sampled_from([0, 0, 0, 1]))
    def step_ends(self, number, exit, lost):
        self.rig.end(*list(self.rig.running)[number % len(self.rig.running)], exit=exit, lost=bool(lost))

    @rule(number=picks, step=st.sampled_from([None, None, 0, 1]), task=st.sampled_from([None, None, 1]))
    def cancel(self, number, step, task):
        if job := self.pick(number):
            self.rig.call(calls.KillJobs((JobRef(job.id, () if task is None else ((task, task, 1),), step),)))

    @rule(number=picks, action=st.sampled_from(calls.JobAction))
    def act(self, number, action):
        if job := self.pick(number):
            self.rig.call(calls.ControlJobs((JobRef(job.id),), action))
            self.rig.wait(0.01)  # a suspension takes some time, by which the invariants know that there was one

    @precondition(lambda self: self.rig.cluster.waiters.job_of_rpc)
    @rule(number=picks, client_exited=st.booleans())
    def hang_up(self, number, client_exited):
        rpc_ids = list(self.rig.cluster.waiters.job_of_rpc)
        self.rig.handle(RpcClosed(rpc_ids[number % len(rpc_ids)], client_exited))

    @rule(node=st.sampled_from(NODES), state=st.sampled_from(["DOWN", "DRAIN", "RESUME", "RESUME"]))
    def set_node(self, node, state):
        self.rig.call(calls.UpdateNodes((node,), state, "test"))

    @rule(node=st.sampled_from(NODES), broken=st.sampled_from([None, 0, 2]))
    def gpu_breaks_or_recovers(self, node, broken):
        self.rig.register(node, broken=broken)

    @rule(seconds=st.sampled_from([1, 45, 400]))
    def time_passes(self, seconds):
        self.rig.wait(seconds)

    @rule()
    def controller_restarts(self):
        before = {job.id: job.state for job in self.rig.cluster.jobs.values() if not job.finished}
        self.rig.restart()
        assert before.keys() <= self.rig.cluster.jobs.keys()

    @rule()
    def reconfigure(self):
        self.rig.reconfigure()

    def teardown(self):
        """Whatever has happened, every job can still come to an end."""
        if not hasattr(self, "rig"):
            return
        rig = self.rig
        for node in NODES:
            rig.register(node)
        for _ in range(200):
            if not (unfinished := tuple(JobRef(job.id) for job in rig.cluster.jobs.values() if not job.finished)):
                break
            rig.call(calls.UpdateNodes(tuple(NODES), "RESUME"))
            for action in (calls.JobAction.RELEASE, calls.JobAction.RESUME):
                rig.call(calls.ControlJobs(unfinished, action))
            for job in list(rig.cluster.jobs.values()):
                if job.active and job.spec.kind is JobKind.ATTACHED:
                    rig.call(calls.CompleteAllocation(job.id, Exit()))
            while rig.running:
                rig.end(*next(iter(rig.running)))
            rig.wait(130)
        stuck = [job for job in rig.cluster.jobs.values() if not job.finished]
        # Only jobs that a requeue has made wait for each other, or that no label suits, may remain.
        assert all(
            job.state is JobState.PENDING and job.reason in ("Dependency", "NoMatchingNodes") for job in stuck
        ), stuck
        rig.call(calls.KillJobs(tuple(JobRef(job.id) for job in stuck)))
        rig.wait(400)
        cluster = rig.cluster
        assert not (
            cluster.jobs
            or cluster.arrays
            or cluster.allocations
            or cluster.job_of_token
            or cluster.jobs_by_name
            or cluster.waiters.job_of_rpc
        )
        assert all(node.resources.free == node.resources.total for node in cluster.node_table.by_index)


TestRandomEvents = RandomEvents.TestCase
TestRandomEvents.settings = settings(
    max_examples=sample_size(50),
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_the_invariants_notice_a_gpu_held_twice():
    rig = Rig()
    first, second = (rig.cluster.jobs[rig.submit(JobSpec(request=rig.gpus(1)))] for _ in range(2))
    rig.cluster.node_table.nodes[first.nodes[0]].resources.holders[second.id] = first.placement[0].resources
    with pytest.raises(AssertionError, match="held twice"):
        rig.core.check_invariants()


def test_the_invariants_notice_a_gpu_shared_beyond_its_whole():
    rig, spec = Rig(), JobSpec(request=ResourceRequest(gres_per_job=(Gres("gpu", "", Decimal("0.7")),)))
    first, second = (rig.cluster.jobs[rig.submit(spec)] for _ in range(2))
    rig.cluster.node_table.nodes[first.nodes[0]].resources.hold(
        second.id, replace(first.placement[0].resources, cpus=Bits())
    )
    with pytest.raises(AssertionError, match="more is held"):
        rig.core.check_invariants()
