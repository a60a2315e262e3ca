"""Pretend commands, which call again as the real ones do, and pretend programs."""

import itertools

from batchyard.client.transport.codec import PROTOCOL, encode
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, Identity, JobKind, JobRef, JobSpec
from batchyard.sched.model.replies import UNREACHABLE, Done, JobSubmitted, JobUpdate, Refusal
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH, HOOKS, StepSpec

PATIENCE = 130  # of a command that waits for one answer
ROOT = Identity(0, 0, name="root")


class Command:
    """One call. `on_end` gets the last answer, or None if the command has given up."""

    def __init__(self, users, machine, call, on_end=id, on_news=id, patient=False):
        self.user, self.knock = (
            ROOT,
            RpcRequest(PROTOCOL, encode(call), (b"program", call.token) if hasattr(call, "token") else ()),
        )
        self.call, self.machine, self.on_end, self.on_news = call, machine, on_end, on_news
        self._open, self._hang_up, self._attempts = users.commands, list, 0
        self._open[self] = None
        if not patient:
            machine.stage.after(PATIENCE, lambda: self.kill() and on_end(None))
        self._connect()

    def _connect(self):
        if self in self._open and self.machine.door:
            self._hang_up = self.machine.door.knock(self)
        else:
            self.retry()

    def retry(self):
        self._hang_up, self._attempts = list, self._attempts + 1
        if self in self._open:
            self.machine.stage.after(min(10, 0.1 * 2 ** min(self._attempts, 9)), self._connect)

    def receive(self, response):
        answer = response.answer
        if isinstance(answer, Refusal) and answer.message == UNREACHABLE:
            self.retry()
        elif self in self._open:
            self._attempts = 0
            if response.last:
                del self._open[self]
            self.machine.stage.after(0, lambda: (self.on_end if response.last else self.on_news)(answer))

    def kill(self):
        if alive := self in self._open:
            del self._open[self]
            self._hang_up()
        return alive


class Users:
    def __init__(self, site):
        self.site, self.random, self.commands = site, site.stage.random, {}
        self._tokens = (b"%d" % number for number in itertools.count())

    def act(self):
        choices = (self.sbatch,) * 5 + (self.srun,) * 2 + (self.meddle,) * (not self.site.gentle)
        self.random.choice(choices)(self.random.choice([self.site.head, *self.site.nodes.values()]))

    def _request(self):
        pick = self.random.choice
        nodes, gpus = pick((1, 1, 1, 2)), pick((0, 1, 1, 2))
        return ResourceRequest(min_nodes=nodes, max_nodes=nodes, gres_per_node=(Gres("gpu", "", gpus),) * bool(gpus))

    def _submit(self, machine, spec, then):
        def answered(answer):
            if isinstance(answer, JobSubmitted):
                self.site.witness.acknowledged(call.token, answer.job)
                then(answer.job)

        call = calls.SubmitJob(next(self._tokens), spec)
        Command(self, machine, call, answered)

    def sbatch(self, machine):
        pick, earlier = self.random.choice, list(self.site.witness.jobs)
        after = (Dependency("afterany", pick(earlier)),) if earlier and pick((0, 0, 0, 1)) else ()
        spec = JobSpec(
            request=self._request(),
            time_limit=pick((None, 100_000) if self.site.gentle else (None, 20, 60)),
            array=pick(((), (), (), ((0, 2, 1),))),
            requeue=pick((True, True, False)),
            no_kill=pick((False, False, True)),
            dependencies=Dependencies(after),
        )
        waits = pick((False, False, True))
        self._submit(machine, spec, lambda job: waits and Command(self, machine, calls.WaitForJob(job), patient=True))

    def srun(self, machine):
        def attach(job):
            def granted(update):
                if isinstance(update, JobUpdate) and update.job.active and not started:
                    step = calls.CreateStep(next(self._tokens), job, StepSpec(ends_job=True))
                    started.append(Command(self, machine, step, lambda _: command.kill(), patient=True))

            started = []
            command = Command(self, machine, calls.AttachToJob(job), on_news=granted, patient=True)

        self._submit(machine, JobSpec(JobKind.ATTACHED, request=self._request()), attach)

    def meddle(self, machine):
        if jobs := list(self.site.witness.jobs):
            target = (JobRef(self.random.choice(jobs)),)
            Command(
                self,
                machine,
                self.random.choice((calls.KillJobs(target), calls.ControlJobs(target, calls.JobAction.REQUEUE))),
            )

    def take_down(self, node, seconds):
        def update(state, then):
            def answered(answer):
                if isinstance(answer, Done):
                    stage.after(seconds, then)
                else:
                    stage.after(5, lambda: update(state, then))

            Command(self, self.site.head, calls.UpdateNodes((node,), state, "repairs"), answered, patient=True)

        stage = self.site.stage
        update("DOWN", lambda: update("RESUME", list))

    def run(self, machine, launch, finish):
        """What a launch does: it takes some time, or runs two steps. Gives the function that kills its commands."""
        step, exit = launch.step, Exit(self.random.choice((0, 0, 3)))
        if step.id in HOOKS:
            machine.stage.within(2, lambda: finish(Exit()))
        elif step.id == BATCH and self.random.random() < 0.3:

            def step_ended(_):
                if not any(each in self.commands for each in sruns):
                    finish(exit)

            request = ResourceRequest(ntasks=self.random.randint(1, len(launch.job.placement)))
            wanted = (calls.CreateStep(next(self._tokens), step.job, StepSpec(request=request)) for _ in range(2))
            sruns = [Command(self, machine, call, step_ended, patient=True) for call in wanted]
            return lambda: [each.kill() for each in sruns]
        else:
            machine.stage.within(self.site.job_seconds, lambda: finish(exit))
        return list

    def die_with(self, machine):
        for command in [each for each in self.commands if each.machine is machine]:
            command.kill()
