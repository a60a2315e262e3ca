"""Random input: what users, administrators and faults do to a cluster."""

from copy import deepcopy
from decimal import Decimal
from math import ceil

from simulation.accounting_rig import ANN, BOB, CAT
from simulation.reference.conf import QOS, USERS, account_commands, limit_command
from simulation.reference.history import Task, TaskDependencies

from batchyard.conf.records import Gres
from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.sched.lifecycle import reconfigure_conflicts
from batchyard.sched.model import calls, reservations
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.events import Tick
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobErrors
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import with_spec_fields

_DEPENDENCY_TYPES = "after", "afterany", "afterok", "afterok", "afternotok", "aftercorr", "aftercorr", "singleton"
_TIME_LIMITS = None, 60, 300, 300, 600, 1800, 3600


class Workload:
    def __init__(self, sim, conf, random):
        self.sim = sim
        self.conf = conf
        self.random = random
        self.uses_accounts = bool(conf.settings["AccountingStorageEnforce"]) or self.chance(0.3)
        self.uses_accounts |= conf.settings["PreemptType"] == "preempt/qos"
        self.rarity = random.choice((0.3, 0.6, 1, 2))  # scales the chance of each unusual option
        weights = {
            self.submit: 40,
            self.wait: 9,
            self.cancel: 2,
            self.control: 6,
            self.update: 3,
            self.set_node: 2,
            self.reserve: 1.5,
            self.set_limit: 1.5,
            self.reconfigure: 2,
            self.restart: 1,
            self.interrupt_query: 1,
        }
        self._inputs = list(weights)
        self._weights = [weight * random.choice((0.5, 1, 1, 2)) for weight in weights.values()]
        if self.uses_accounts:
            sim.manage(*account_commands(random))

    def give_input(self):
        chosen = self.random.choices(self._inputs, self._weights)[0]
        if chosen not in (self.submit, self.wait, self.restart):
            self.sim.checks.excuse_preemptions()
        chosen()

    def chance(self, probability):
        return self.random.random() < probability

    def rarely(self, probability):
        return self.chance(probability * self.rarity)

    def submit(self):
        random = self.random
        partitions = list(self.conf.partitions)
        fields = {"name": random.choice("xyz"), "time_limit": random.choice(_TIME_LIMITS)}
        partition_count = 2 if self.rarely(0.15) else 1
        fields["partitions"] = tuple(random.sample(partitions, min(len(partitions), partition_count)))
        fields["request"] = self._request(fields["partitions"][0])
        if self.uses_accounts:
            fields["qos"] = random.choice(QOS)
        if self.rarely(0.17):
            fields["array"] = ((0, random.randint(1, 4), 1),)
            fields["array_throttle"] = random.choice((0, 1, 2))
        if self.rarely(0.25):
            fields["dependencies"] = self._dependencies()
            fields["kill_on_invalid_dependency"] = self.chance(0.2)
        if self.rarely(0.05):
            fields["hold"] = True
        if self.rarely(0.05):
            fields["begin"] = self.sim.now + random.choice((10, 500))
        if self.rarely(0.08):
            fields["requeue"] = False
        if self.rarely(0.08):
            fields["nice"] = random.choice((5, 2000))
        if self.rarely(0.08) and fields["time_limit"]:
            fields["time_min"] = 60
        if self.sim.reservations() and self.chance(0.3):
            fields["reservation"] = random.choice(list(self.sim.reservations()))
        self.sim.call(calls.SubmitJob(self.sim.token(), JobSpec(**fields)), random.choice((ANN, BOB, CAT)))

    def _request(self, partition):
        """Mostly a request that some nodes of the partition could take, and often for many of them."""
        random = self.random
        members = self.sim.cluster.node_table.partitions[partition].nodes
        nodes = [self.sim.cluster.node_table.nodes[name].conf for name in members]
        model = random.choice(nodes).hardware
        cpus = max(1, model.cpus * random.choice((1, 2, 3, 4, 4, 6, 8, 8)) // 8)
        gpus = random.choice((1, 1, len(model.devices), Decimal("0.5"))) if model.devices and self.chance(0.4) else 0
        names = [node.name for node in nodes if node.hardware.cpus >= cpus and len(node.hardware.devices) >= gpus]
        count = random.choice((1, random.randint(1, len(names)), random.randint(ceil(len(names) / 2), len(names))))
        fields = {"cpus_per_task": cpus}
        if self.rarely(0.1):
            fields["licenses"] = (Gres("cad", "", random.randint(1, 3)),)
        if model.features and count == 1 and self.rarely(0.3):
            fields["constraint"] = "fast"
        if self.rarely(0.2):
            fields["oversubscribe"] = True
        if self.chance(0.12):
            return ResourceRequest(ntasks=count + 1, mem_per_cpu=random.choice((100, 900)), **fields)
        if gpus:
            fields["gres_per_node"] = (Gres("gpu", "", gpus),)
        if self.rarely(0.08):
            fields["exclusive"] = random.choice(("NODE", "USER"))
            fields.pop("oversubscribe", None)  # admission refuses the two together
        if self.rarely(0.15):
            fields[random.choice(("nodelist", "exclude"))] = (random.choice(names),)
        memory = random.choice((100, 100, 1500, 3500))
        return ResourceRequest(count, count, ntasks_per_node=1, mem_per_node=memory, **fields)

    def _dependencies(self, before=None):
        """Dependencies on any job, also one that has been purged."""
        random = self.random
        items = []
        known = [task for task in self.sim.history.records if not before or task.job < before]
        for _ in range(random.choice((1, 1, 1, 2, 3)) if known else 0):
            kind = random.choice(_DEPENDENCY_TYPES)
            task = random.choice(known[-12:])
            if kind == "singleton":
                items.append(Dependency(kind))
            else:
                number = task.number if kind != "aftercorr" and self.chance(0.5) else None
                delay = 60 if kind == "after" and task.number is None and self.chance(0.3) else 0
                items.append(Dependency(kind, task.job, number, delay))
        return Dependencies(tuple(dict.fromkeys(items)), len(items) > 1 and self.chance(0.3))

    def _target(self, *states):
        """A job, a task, some tasks or an array; mostly one that is in one of these states."""
        records = self.sim.history.records
        known = [task for task, job in records.items() if job.state in states and job.id in self.sim.cluster.jobs]
        any_task = list(records) or [Task(1, None)]
        task = self.random.choice(known if known and self.chance(0.9) else any_task)
        if task.number is None or self.chance(0.3):
            return (JobRef(task.job),)
        return (JobRef(task.job, ((task.number, task.number + self.random.choice((0, 0, 1)), 1),)),)

    def wait(self):
        self.sim.wait(self.random.choice((1, 10, 35, 35, 100, 400, 1000)))

    def cancel(self):
        self.sim.call(calls.KillJobs(self._target(JobState.PENDING, JobState.RUNNING, JobState.SUSPENDED)))

    def control(self):
        action = self.random.choice((*JobAction, JobAction.RELEASE, JobAction.REQUEUE))
        states = {
            JobAction.REQUEUE: (
                JobState.RUNNING,
                JobState.FAILED,
                JobState.COMPLETED,
                JobState.CANCELLED,
                JobState.TIMEOUT,
            ),
            JobAction.REQUEUE_HOLD: (JobState.RUNNING, JobState.FAILED),
            JobAction.SUSPEND: (JobState.RUNNING,),
            JobAction.RESUME: (JobState.SUSPENDED,),
        }
        self.sim.call(calls.ControlJobs(self._target(*states.get(action, (JobState.PENDING,))), action))
        self.sim.wait(0.01)  # a suspension takes some time, by which the invariants know that there was one

    def update(self):
        random = self.random
        sim = self.sim
        targets = self._target(JobState.PENDING, JobState.PENDING, JobState.RUNNING)
        changes = random.choice(
            (
                {"time_limit": random.choice(_TIME_LIMITS[1:])},
                {"nice": random.choice((0, 50, -50))},
                {"partitions": (random.choice(list(self.conf.partitions)),)},
                {"cpus_per_task": random.choice((1, 4))},
                {"array_throttle": random.choice((0, 1, 3))},
                {"begin": sim.now + random.choice((0, 100))},
                {"dependencies": self._dependencies(before=targets[0].id)},
            )
        )
        task = Task(targets[0].id, None)
        unreleased = sim.history.unreleased
        job = sim.history.records.get(task)
        before = unreleased.get(task)
        if "dependencies" in changes:
            if not job or job.state is not JobState.PENDING or job.run:
                return
            unreleased[task] = TaskDependencies(changes["dependencies"])
        answers = sim.call(calls.UpdateJobs(targets, tuple(changes), with_spec_fields(JobSpec(), changes)))
        while not answers:
            sim.handle(Tick())
        if "dependencies" in changes and answers != [JobErrors()]:  # it was refused
            unreleased[task] = before or TaskDependencies(Dependencies())

    def set_node(self):
        random = self.random
        sim = self.sim
        unusable = [name for name in self.conf.nodes if not sim.is_usable(name)]
        if unusable and self.chance(0.6):
            sim.call(calls.UpdateNodes((random.choice(unusable),), "RESUME"))
        else:
            names = (random.choice(list(self.conf.nodes)),)
            sim.call(calls.UpdateNodes(names, random.choice(("DOWN", "DRAIN")), "test"))

    def reserve(self):
        random = self.random
        sim = self.sim
        existing = list(sim.reservations())
        duration = random.choice((120, 600, 2000))
        if existing and self.chance(0.2):
            sim.call(reservations.DeleteReservation(random.choice(existing)))
        elif existing and self.chance(0.25):
            sim.call(
                reservations.UpdateReservation(
                    random.choice(existing), reservations.ReservationChanges(duration=duration)
                )
            )
        else:
            names = random.sample(list(self.conf.nodes), random.randint(1, len(self.conf.nodes) * 2 // 3))
            where = {"nodes": tuple(names)} if self.chance(0.6) else {"node_count": len(names)}
            changes = reservations.ReservationChanges(
                start=sim.now + random.choice((0, 100, 700)),
                duration=duration,
                users=tuple(USERS),
                flags=("IGNORE_JOBS",) if self.chance(0.7) else (),
                **where,
            )
            sim.call(reservations.CreateReservation(f"r{sim.token().decode()}", changes))

    def set_limit(self):
        if self.uses_accounts:
            self.sim.manage(limit_command(self.random))

    def reconfigure(self):
        sim = self.sim
        conf = deepcopy(self.conf)
        conf.edit(self.random, any(job.holds_nodes and self._shares_cpus(job) for job in sim.cluster.jobs.values()))
        config = conf.config()
        if reconfigure_conflicts.with_running_jobs(sim.cluster, config):
            return
        self.conf = conf
        sim.change(config)

    def _shares_cpus(self, job):
        partition = self.conf.partitions.get(job.partition)
        return partition and partition["OverSubscribe"] not in ("NO", "FORCE:1")

    def interrupt_query(self):
        """Where the core works in slices, other input comes before the answer."""
        sim = self.sim
        query = self.random.choice((Explain(self._target(JobState.PENDING)[0]), calls.ListExpectedStarts()))
        answers = sim.call(query)
        self.random.choice((self.cancel, self.control, self.update, self.submit))()
        sim.settle()
        assert len(answers) == 1, f"{query} is not answered"

    def restart(self):
        self.sim.restart()

    def stop(self):
        """The last input. A job that an administrator has suspended would hold its memory for ever."""
        self.sim.checks.excuse_preemptions()
        for job in list(self.sim.cluster.jobs.values()):
            if job.state is JobState.SUSPENDED and not job.suspended_by:
                tasks = () if job.task_id is None else ((job.task_id, job.task_id, 1),)
                self.sim.call(calls.ControlJobs((JobRef(job.array_id or job.id, tasks),), JobAction.RESUME))
