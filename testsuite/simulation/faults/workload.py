"""Fake commands, which repeat their RPCs as the real ones do, and the random jobs that they submit."""

import itertools

from batchyard.client.transport.codec import PROTOCOL, encode
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import do_nothing
from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, Identity, JobKind, JobRef, JobSpec
from batchyard.sched.model.replies import UNREACHABLE, Done, JobSubmitted, JobUpdate, Refusal
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, HOOKS, StepSpec

COMMAND_TIMEOUT = 130  # seconds, for a command that expects a prompt answer
ROOT = Identity(0, 0, name="root")


class FakeCommand:
    """Makes one RPC from a host. `on_end` gets the last answer, or None if the command has given up."""

    def __init__(self, host, rpc, on_end=do_nothing, on_update=do_nothing, waits_for_ever=False):
        self.host = host
        self.rpc = rpc
        self.user = ROOT
        blobs = (b"program", rpc.token) if hasattr(rpc, "token") else ()
        self.request = RpcRequest(PROTOCOL, encode(rpc), blobs)
        self._on_end = on_end
        self._on_update = on_update
        self._hang_up = do_nothing
        self._failed_attempts = 0
        self._running = host.cluster.workload.commands
        self._running[self] = None
        if not waits_for_ever:
            host.simulator.after(COMMAND_TIMEOUT, self._give_up)
        self._connect()

    @property
    def is_running(self):
        return self in self._running

    def retry(self):
        self._hang_up = do_nothing
        self._failed_attempts += 1
        if self.is_running:
            self.host.simulator.after(min(10, 0.1 * 2 ** min(self._failed_attempts, 9)), self._connect)

    def receive(self, response):
        answer = response.answer
        if isinstance(answer, Refusal) and answer.message == UNREACHABLE:
            self.retry()
        elif self.is_running:
            self._failed_attempts = 0
            if response.last:
                del self._running[self]
            callback = self._on_end if response.last else self._on_update
            self.host.simulator.after(0, lambda: callback(answer))

    def kill(self):
        if self.is_running:
            del self._running[self]
            self._hang_up()

    def _connect(self):
        if self.is_running and self.host.rpc_server:
            self._hang_up = self.host.rpc_server.connect(self)
        else:
            self.retry()

    def _give_up(self):
        if self.is_running:
            self.kill()
            self._on_end(None)


class Workload:
    def __init__(self, cluster):
        self.commands = {}  # an ordered set of those that are running
        self._cluster = cluster
        self._random = cluster.simulator.random
        self._tokens = (b"%d" % number for number in itertools.count())

    def run_random_command(self):
        actions = [self.sbatch] * 5 + [self.srun] * 2
        if not self._cluster.is_lossless:
            actions.append(self.cancel_or_requeue)
        action = self._random.choice(actions)
        action(self._random.choice([self._cluster.controller, *self._cluster.nodes.values()]))

    def sbatch(self, host):
        pick = self._random.choice
        earlier_jobs = list(self._cluster.checker.acknowledged_jobs)
        dependencies = ()
        if earlier_jobs and pick((False, False, False, True)):
            dependencies = (Dependency("afterany", pick(earlier_jobs)),)
        spec = JobSpec(
            request=self._random_request(),
            time_limit=pick((None, 100_000) if self._cluster.is_lossless else (None, 20, 60)),
            array=pick(((), (), (), ((0, 2, 1),))),
            requeue=pick((True, True, False)),
            no_kill=pick((False, False, True)),
            dependencies=Dependencies(dependencies),
        )
        waits = pick((False, False, True))

        def on_submitted(job_id):
            if waits:
                FakeCommand(host, calls.WaitForJob(job_id), waits_for_ever=True)

        self._submit(host, spec, on_submitted)

    def srun(self, host):
        def attach(job_id):
            steps = []

            def on_update(update):
                if isinstance(update, JobUpdate) and update.job.active and not steps:
                    rpc = calls.CreateStep(next(self._tokens), job_id, StepSpec(ends_job=True))
                    steps.append(FakeCommand(host, rpc, on_end=lambda _: attachment.kill(), waits_for_ever=True))

            attachment = FakeCommand(host, calls.AttachToJob(job_id), on_update=on_update, waits_for_ever=True)

        self._submit(host, JobSpec(JobKind.ATTACHED, request=self._random_request()), attach)

    def cancel_or_requeue(self, host):
        job_ids = list(self._cluster.checker.acknowledged_jobs)
        if job_ids:
            targets = (JobRef(self._random.choice(job_ids)),)
            rpcs = (calls.KillJobs(targets), calls.ControlJobs(targets, calls.JobAction.REQUEUE))
            FakeCommand(host, self._random.choice(rpcs))

    def set_node_down(self, node, seconds):
        """An administrator sets the node down and later resumes it, and tries each until it succeeds."""
        simulator = self._cluster.simulator

        def update(state, then):
            def on_end(answer):
                if isinstance(answer, Done):
                    simulator.after(seconds, then)
                else:
                    simulator.after(5, lambda: update(state, then))

            rpc = calls.UpdateNodes((node,), state, "repairs")
            FakeCommand(self._cluster.controller, rpc, on_end, waits_for_ever=True)

        update("DOWN", then=lambda: update("RESUME", then=do_nothing))

    def run_step(self, host, launch, finish):
        """What a step's program does: it takes some time, or runs two steps. Returns what kills its commands."""
        exit = Exit(self._random.choice((0, 0, 3)))
        if launch.step.id in HOOKS:
            host.simulator.within(2, lambda: finish(Exit()))
        elif launch.step.id == BATCH_STEP and self._random.random() < 0.3:
            return self._run_two_sruns(host, launch.job, lambda: finish(exit))
        else:
            host.simulator.within(self._cluster.max_job_seconds, lambda: finish(exit))
        return do_nothing

    def kill_commands_on(self, host):
        for command in [command for command in self.commands if command.host is host]:
            command.kill()

    def _run_two_sruns(self, host, job, on_both_ended):
        def on_end(_):
            if not any(srun.is_running for srun in sruns):
                on_both_ended()

        def kill_both():
            for srun in sruns:
                srun.kill()

        spec = StepSpec(request=ResourceRequest(ntasks=self._random.randint(1, len(job.placement))))
        rpcs = [calls.CreateStep(next(self._tokens), job.id, spec) for _ in range(2)]
        sruns = [FakeCommand(host, rpc, on_end, waits_for_ever=True) for rpc in rpcs]
        return kill_both

    def _random_request(self):
        nodes = self._random.choice((1, 1, 1, 2))
        gpus = self._random.choice((0, 1, 1, 2))
        return ResourceRequest(min_nodes=nodes, max_nodes=nodes, gres_per_node=(Gres("gpu", "", gpus),) if gpus else ())

    def _submit(self, host, spec, on_submitted):
        def on_end(answer):
            if isinstance(answer, JobSubmitted):
                self._cluster.checker.on_acknowledged(rpc.token, answer.job)
                on_submitted(answer.job)

        rpc = calls.SubmitJob(next(self._tokens), spec)
        FakeCommand(host, rpc, on_end)
