"""The tables of a job's and a step's phases: each edge can be taken, and no other change of state is possible."""

import ast
import inspect
from pathlib import Path

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN
from simulation.cloud_rig import CloudRig

from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.lifecycle.job_transitions import IllegalTransition, RequeueCause
from batchyard.sched.lifecycle.step_transitions import IllegalStepTransition
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import SUCCESS, Exit, JobPhase, JobRef, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.step import BATCH_STEP, EPILOG_STEP, PROLOG_STEP, StepPhase, StepSpec

CONF = """\
Prolog=/prolog
Epilog=/epilog
ResumeProgram=/up
SuspendProgram=/down
ResumeTimeout=60
RequeueExit=7
NodeName=static CPUs=2
NodeName=cloud CPUs=2 State=CLOUD
"""


class OneJob:
    """A cluster with one job, whose methods are the things that can happen to that job."""

    def __init__(self, conf=""):
        self.rig = CloudRig(CONF + conf)
        self.id = None

    @property
    def job(self):
        return self.rig.cluster.jobs[self.id]

    def play(self, story):
        for action in story.split():
            getattr(self, action)()

    def submit(self):
        self.id = self.rig.job(nodelist=("static",), hold=True).id

    def submit_to_cloud(self):
        self.id = self.rig.job(nodelist=("cloud",), hold=True).id

    def start(self):
        self.rig.act(JobAction.RELEASE, self.job)

    def boot(self):
        self.rig.wait(2)
        self.rig.boot("cloud")

    def suspend(self):
        self.rig.act(JobAction.SUSPEND, self.job)

    def resume(self):
        self.rig.act(JobAction.RESUME, self.job)

    def requeue(self):
        self.rig.act(JobAction.REQUEUE_HOLD, self.job)

    def requeue_without_hold(self):
        self.rig.act(JobAction.REQUEUE, self.job)

    def cancel(self):
        assert not self.rig.call(calls.KillJobs((JobRef(self.id),)))[0].failures

    def end_step(self, step_id, exit=SUCCESS, node="static"):
        (key,) = (key for name, key in self.rig.running if (name, key.job, key.step) == (node, self.id, step_id))
        self.rig.end(node, key, exit)

    def end_prolog(self):
        self.end_step(PROLOG_STEP)

    def end_script(self):
        self.end_step(BATCH_STEP)

    def end_epilog(self):
        self.end_step(EPILOG_STEP)

    def fail_prolog(self):
        self.end_step(PROLOG_STEP, Exit(1))

    def fail_controller_prolog(self):
        self.end_step(PROLOG_STEP, Exit(1), CONTROLLER)

    def exit_with_requeue_code(self):
        self.end_step(BATCH_STEP, Exit(7))

    def fail_expedited_script(self):
        self.job.spec = replace(self.job.spec, expedite=True)
        self.end_step(BATCH_STEP, Exit(1))

    def exit_with_hold_code(self):
        self.end_step(BATCH_STEP, Exit(8))

    def fail_node(self):
        self.rig.update("static", state="DOWN", reason="test")

    def miss_resume_timeout(self):
        self.rig.wait(70)

    def preempt(self):
        self.rig.job(partitions=("urgent",), ntasks=2)

    def clean_up(self):
        self.rig.finish(self.id)


TO_CONFIGURING = "submit_to_cloud start"
TO_PROLOG = "submit start"
TO_RUNNING = f"{TO_PROLOG} end_prolog"
TO_COMPLETING = f"{TO_RUNNING} end_script"
STORIES_BY_PHASE = {
    JobPhase.PENDING: "submit",
    JobPhase.CONFIGURING: TO_CONFIGURING,
    JobPhase.PROLOG: TO_PROLOG,
    JobPhase.RUNNING: TO_RUNNING,
    JobPhase.SUSPENDED: f"{TO_RUNNING} suspend",
    JobPhase.COMPLETING: TO_COMPLETING,
    JobPhase.REQUEUING: f"{TO_RUNNING} requeue",
    JobPhase.FINISHED: f"{TO_COMPLETING} end_epilog",
}

# The last action of each story takes the edge.
STORIES_BY_EDGE = {
    "PENDING CONFIGURING": TO_CONFIGURING,
    "PENDING PROLOG": TO_PROLOG,
    "PENDING FINISHED": "submit cancel",
    "CONFIGURING PROLOG": f"{TO_CONFIGURING} boot",
    "CONFIGURING SUSPENDED": f"{TO_CONFIGURING} suspend",
    "CONFIGURING COMPLETING": f"{TO_CONFIGURING} cancel",
    "CONFIGURING REQUEUING": f"{TO_CONFIGURING} requeue",
    "PROLOG RUNNING": TO_RUNNING,
    "PROLOG SUSPENDED": f"{TO_PROLOG} suspend",
    "PROLOG COMPLETING": f"{TO_PROLOG} cancel",
    "PROLOG REQUEUING": f"{TO_PROLOG} fail_prolog",
    "RUNNING SUSPENDED": f"{TO_RUNNING} suspend",
    "RUNNING COMPLETING": TO_COMPLETING,
    "RUNNING REQUEUING": f"{TO_RUNNING} requeue",
    "SUSPENDED CONFIGURING": f"{TO_CONFIGURING} suspend resume",
    "SUSPENDED PROLOG": f"{TO_PROLOG} suspend resume",
    "SUSPENDED RUNNING": f"{TO_PROLOG} suspend end_prolog resume",
    "SUSPENDED SUSPENDED": f"{TO_PROLOG} suspend end_prolog",
    "SUSPENDED COMPLETING": f"{TO_RUNNING} suspend cancel",
    "SUSPENDED REQUEUING": f"{TO_RUNNING} suspend requeue",
    "COMPLETING FINISHED": f"{TO_COMPLETING} end_epilog",
    "COMPLETING REQUEUING": f"{TO_COMPLETING} requeue",
    "REQUEUING PENDING": f"{TO_RUNNING} requeue end_script end_epilog",
    "REQUEUING COMPLETING": f"{TO_RUNNING} requeue cancel",
    "REQUEUING REQUEUING": f"{TO_RUNNING} requeue requeue",
    "FINISHED PENDING": f"{TO_COMPLETING} end_epilog requeue",
}


def record_edges(monkeypatch, module):
    """The edges that the module checks from now on, each with the names of the functions that led to it."""
    edges = []
    check = module._check_transition

    def check_and_record(record, phase, **named):
        check(record, phase, **named)
        callers = {frame.function for frame in inspect.stack(context=0) if frame.filename == module.__file__}
        edges.append((record.phase, phase, callers))

    monkeypatch.setattr(module, "_check_transition", check_and_record)
    return edges


@pytest.mark.parametrize(("old", "new"), job_transitions.TRANSITIONS)
def test_each_edge_of_a_job_is_taken_by_the_function_that_the_table_names(monkeypatch, old, new):
    *earlier, last = STORIES_BY_EDGE[f"{old.name} {new.name}"].split()
    one = OneJob()
    one.play(" ".join(earlier))
    assert one.job.phase is old
    edges = record_edges(monkeypatch, job_transitions)
    one.play(last)
    first_from, first_to, callers = edges[0]
    assert (first_from, first_to) == (old, new)
    assert job_transitions.TRANSITIONS[old, new] in callers
    _, last_to, _ = edges[-1]
    assert one.job.phase is last_to


# Each transition that does not itself look at the phase, with the phases in which it may be called.
ACTIVE = {JobPhase.CONFIGURING, JobPhase.PROLOG, JobPhase.RUNNING, JobPhase.SUSPENDED}
LEGAL_CALLS = {
    "start": (lambda cluster, job: job_transitions.start(cluster, job, "main", job.placement), {JobPhase.PENDING}),
    "on_nodes_powered_up": (job_transitions.on_nodes_powered_up, {JobPhase.CONFIGURING}),
    "on_prologs_ended": (job_transitions.on_prologs_ended, {JobPhase.PROLOG, JobPhase.SUSPENDED}),
    "suspend": (job_transitions.suspend, ACTIVE - {JobPhase.SUSPENDED}),
    "resume": (job_transitions.resume, {JobPhase.SUSPENDED}),
    "on_cleanup_done": (job_transitions.on_cleanup_done, {JobPhase.COMPLETING, JobPhase.REQUEUING}),
    "requeue": (
        lambda cluster, job: job_transitions.requeue(cluster, job, RequeueCause.REQUESTED, "user"),
        set(JobPhase) - {JobPhase.PENDING},
    ),
}


@pytest.mark.parametrize("phase", JobPhase)
def test_any_other_transition_is_an_error_and_changes_nothing(phase):
    one = OneJob()
    one.play(STORIES_BY_PHASE[phase])
    assert one.job.phase is phase
    before = replace(one.job)
    for transition, legal_phases in LEGAL_CALLS.values():
        if phase not in legal_phases:
            with pytest.raises(IllegalTransition, match=f"job {one.id} cannot go from {phase.name} to"):
                transition(one.rig.cluster, one.job)
    assert one.job == before
    assert not one.rig.cluster.effects


PREEMPTION = """\
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=static PriorityTier=9
"""
REQUEUES = {
    RequeueCause.REQUESTED: ("", f"{TO_RUNNING} requeue_without_hold"),
    RequeueCause.REQUESTED_HOLD: ("", f"{TO_RUNNING} requeue"),
    RequeueCause.SPECIAL_EXIT: ("RequeueExitHold=8\n", f"{TO_RUNNING} exit_with_hold_code"),
    RequeueCause.SCRIPT_FAILURE: (
        "SlurmctldParameters=enable_expedited_requeue\n",
        f"{TO_RUNNING} fail_expedited_script",
    ),
    RequeueCause.EXIT_CODE: ("", f"{TO_RUNNING} exit_with_requeue_code"),
    RequeueCause.PREEMPTION: (PREEMPTION, f"{TO_RUNNING} preempt"),
    RequeueCause.NODE_FAILURE: ("", f"{TO_RUNNING} fail_node"),
    RequeueCause.POWER_UP_FAILURE: (
        "SchedulerParameters=requeue_on_resume_failure\n",
        f"{TO_CONFIGURING} miss_resume_timeout",
    ),
    RequeueCause.LAUNCH_FAILURE: ("PrologSlurmctld=/prolog\n", f"{TO_PROLOG} fail_controller_prolog"),
    RequeueCause.PROLOG_FAILURE: ("", f"{TO_PROLOG} fail_prolog"),
}


@pytest.mark.parametrize("cause", RequeueCause)
def test_each_cause_of_a_requeue_leads_to_a_new_run(monkeypatch, cause):
    causes = []
    requeue = job_transitions.requeue

    def requeue_and_hold(cluster, job, cause, hold):
        causes.append(cause)
        requeue(cluster, job, cause, "user")

    monkeypatch.setattr(job_transitions, "requeue", requeue_and_hold)
    conf, story = REQUEUES[cause]
    one = OneJob(conf)
    *earlier, last = story.split()
    one.play(" ".join(earlier))
    one.job.payload = (b"script",)  # the rig submits none, and only a job that has one is requeued after a power-up
    one.play(f"{last} clean_up")
    assert causes == [cause]
    assert (one.job.phase, one.job.run) == (JobPhase.PENDING, 1)


def start_step(one):
    one.play(TO_RUNNING)
    (update,) = one.rig.call(calls.CreateStep(one.rig.token(), one.id, StepSpec()), ANN)
    return update.step


def cancel_step(one):
    assert not one.rig.call(calls.KillJobs((JobRef(one.id, step=0),)))[0].failures


def test_each_edge_of_a_step_is_taken_by_the_function_that_the_table_names(monkeypatch):
    edges = record_edges(monkeypatch, step_transitions)
    one = OneJob()
    step = start_step(one)
    assert step.phase is StepPhase.RUNNING
    cancel_step(one)
    assert step.phase is StepPhase.STOPPING
    for _ in range(2):
        one.rig.call(calls.CreateStep(one.rig.token(), one.id, StepSpec(asynchronous=True)), ANN)
    one.end_step(0, Exit(0, 15))
    assert (step.phase, step.state) == (StepPhase.FINISHED, JobState.CANCELLED)
    one.rig.call(calls.KillJobs((JobRef(one.id, step=2),)))  # step 1 has started, and this one is pending
    assert {(old, new) for old, new, _ in edges} == step_transitions.TRANSITIONS.keys()
    assert all(step_transitions.TRANSITIONS[old, new] in callers for old, new, callers in edges)


def test_the_first_cause_of_a_steps_stop_stands():
    one = OneJob()
    step = start_step(one)
    cancel_step(one)
    step_transitions.stop(one.rig.cluster, one.job, step, JobState.TIMEOUT)
    assert step.stop_cause is JobState.CANCELLED
    assert not one.rig.cluster.effects


def test_a_finished_step_can_neither_stop_nor_finish():
    one = OneJob()
    step = start_step(one)
    one.end_step(0)
    with pytest.raises(IllegalStepTransition, match="from FINISHED to STOPPING"):
        step_transitions.stop(one.rig.cluster, one.job, step, JobState.CANCELLED)
    with pytest.raises(IllegalStepTransition, match="from FINISHED to FINISHED"):
        step_transitions.finish(one.rig.cluster, one.job, step)
    assert step.state is JobState.COMPLETED


def test_only_the_two_modules_write_the_fields_of_a_phase():
    fields = {"state", "configuring", "awaiting_prolog", "completing", "stop_cause"}
    writers = set()
    for path in Path(events.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_write = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields
            if is_write and ast.unparse(node.value) != "self":
                writers.add(path.stem)
    assert writers == {"job_transitions", "step_transitions"}


@pytest.mark.parametrize("reason", PendingReason)
def test_a_pending_reason_is_found_again_in_its_text(reason):
    text = reason.with_details("n[1-2]") if reason.endswith(":") else reason.value
    assert PendingReason.parse(text) is reason
