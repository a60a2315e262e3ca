"""The explanations behind `batchyard why`. Nodes a and b have 8 CPUs and 4 GPUs; c has 4 and 1."""

import ast
import importlib
import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.accounting_rig import ANN, BOB, CAT, AccountingRig, gpu
from simulation.cloud_rig import CloudRig
from simulation.rig import NODES, ROOT, requests

from batchyard.cli import sbatch
from batchyard.cli.common.console import Console
from batchyard.cli.scontrol import update_job
from batchyard.cli.submission import command_context
from batchyard.client.insight import end_causes
from batchyard.client.submit.job_options import record_fields
from batchyard.client.submit.job_spec import build_request
from batchyard.client.transport.codec import encode
from batchyard.client.values import parse_job_ref
from batchyard.conf.records import Gres, PartitionConf, TopologyConf, TopologyUnit
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched import core
from batchyard.sched.explain import reasons
from batchyard.sched.lifecycle import arrays
from batchyard.sched.lifecycle.lookup import find_jobs
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.explanation_text import NEVER_STARTS
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import BAD_JOB, Refusal, StepUpdate
from batchyard.sched.model.reservations import CreateReservation, ReservationChanges, UpdateReservation
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import spec_field
from batchyard.sched.model.step import OUT_OF_MEMORY, StepSpec
from batchyard.sched.policy import effective_limits
from batchyard.sched.state.limits import LimitKind

HOUR = 3600
ACCOUNTS = (
    "add account lab",
    "add account team parent=lab",
    "add user ann,bob account=team",
    "add user cat account=lab",
)
LIMITS = ("associations", "limits", "qos")


class WhyRig(AccountingRig):
    def snapshot(self):
        """All that an explanation might change by mistake."""
        cluster = self.cluster
        timeline = cluster.timeline
        queue = {
            job_id: [(job_class.members[job_id], job_class.blocked) for job_class in job_classes]
            for job_id, job_classes in cluster.queue.classes_of.items()
        }
        scheduler_state = (
            dict(timeline.reservations),
            timeline.backfill.gained_room,
            set(cluster.selector_fallback_jobs),
            cluster.last_job_id,
            self.core.wake_time,
        )
        return encode(list(cluster.jobs.values())), queue, scheduler_state

    def why(self, job, caller=ANN):
        self.wait(0)
        before = self.snapshot()
        ref = parse_job_ref(str(getattr(job, "id", job)))
        (effect,) = self.core.handle(events.RpcReceived(0, caller, Explain(ref)), self.now)
        assert self.snapshot() == before
        return effect.answer

    def text(self, job, caller=ANN):
        explanation = self.why(job, caller)
        return "\n".join([explanation.headline, *(f"{line.label}: {line.text}" for line in explanation.lines)])

    def apply_suggestion(self, suggestion, caller=ANN):
        """Runs its commands as scontrol reads them, and gives the job that they name."""
        for _, verb, target, *arguments in suggestion.commands:
            ref = parse_job_ref(target.removeprefix("JobId="))
            changes = update_job.parse_changes([tuple(argument.split("=", 1)) for argument in arguments])
            if "begin" in changes:  # "now" was read from the real clock
                changes["begin"] = self.now
            call = (
                calls.ControlJobs((ref,), JobAction.RELEASE)
                if verb == "release"
                else update_job.update_jobs_rpc((ref,), changes)
            )
            assert not self.call(call, caller)[0].failures
            context = command_context([], Console("sbatch"))
            fields = record_fields(sbatch.COMMAND, sbatch.COMMAND.scan(suggestion.options, context).values)
            from_options = JobSpec(request=build_request(fields, context))
            for name in changes.keys() & ResourceRequest.__struct_fields__:  # the options say the same
                assert spec_field(from_options, name) == changes[name] or not changes[name] or name == "tres_per_task"
        self.wait(0)
        found = find_jobs(self.cluster, ref)
        return max(found, key=lambda job: (job.start_time, job.id))

    def set_partition(self, **fields):
        self.config = replace(self.config, partitions=(replace(self.config.partitions[0], **fields),))
        self.reconfigure()

    def set_settings(self, **settings):
        self.config = replace(self.config, settings=replace(self.config.settings, **settings))
        self.reconfigure()

    def set_node_state(self, names, state):
        self.call(calls.UpdateNodes(tuple(names), state, "fan"))

    def reserve(self, after=0, **fields):
        fields = {"start": self.now + after, "duration": HOUR, "users": ("ann",), "nodes": tuple(NODES)} | fields
        assert not isinstance(self.call(CreateReservation("r", ReservationChanges(**fields)))[0], Refusal)
        self.wait(0)

    def fill_gpus(self, owner=BOB, **fields):
        """All the GPUs but one of a's."""
        return [
            self.job(owner, nodelist=(node,), gres_per_job=gpu(count), time_limit=seconds, **fields)
            for node, count, seconds in (("a", 3, HOUR), ("b", 4, 2 * HOUR), ("c", 1, 2 * HOUR))
        ]

    def job_before_change(self, change, **fields):
        """A job that was admitted before the change."""
        job = self.job(hold=True, **fields)
        change()
        self.act(JobAction.RELEASE, job)
        return job


def rig_with_accounts(*commands, **settings):
    return WhyRig(*ACCOUNTS, *commands, **{"enforce": LIMITS} | settings)


def last(*results):
    """Lets a lambda make several calls."""
    return results[-1]


def held_by_admin(rig):
    rig.fill_gpus()
    rig.act(JobAction.HOLD, job := rig.job(gres_per_job=gpu(2)))
    return job


def failed_prolog(rig):
    rig.set_settings(prolog=("/hook",))
    job = rig.job()
    rig.finish(job.id, Exit(3))
    return job


def outlived_reservation(rig):
    rig.reserve(nodes=("c",))
    job = rig.job(reservation="r", begin=rig.now + HOUR + 1)
    rig.wait(HOUR + 2)
    return job


def removed_from_reservation(rig):
    rig.reserve(nodes=("c",))
    change = UpdateReservation("r", ReservationChanges(users=("bob",)))
    return rig.job_before_change(lambda: rig.call(change), reservation="r")


def with_switches(rig):
    units = [TopologyUnit("switch", f"s{n}", (n,), ()) for n in NODES]
    top = TopologyUnit("switch", "top", tuple(NODES), ("sa", "sb", "sc"))
    rig.config = replace(rig.config, topologies=(TopologyConf(kind="tree", units=(*units, top)),))
    rig.reconfigure()
    return rig.job(min_nodes=2, max_nodes=2, switches=1)


def with_blocks(rig):
    units = TopologyUnit("block", "ab", ("a", "b")), TopologyUnit("block", "c", ("c",))
    rig.config = replace(rig.config, topologies=(TopologyConf(kind="block", units=units, block_sizes=(2,)),))
    rig.reconfigure()
    rig.job(nodelist=("a",), exclusive="NODE")
    return rig.job(min_nodes=2, max_nodes=2)


def below_threshold(rig):
    rig.manage(*ACCOUNTS, "modify qos normal set Flags=EnforceUsageThreshold UsageThreshold=0.9")
    rig.set_settings(enforce=LIMITS)
    rig.use(ANN, HOUR)
    rig.wait(HOUR)
    return rig.job()


def job_before_accounting_change(rig, change, **fields):
    rig.manage(*ACCOUNTS, "add qos high", "add user ann account=lab", "modify user ann set qos+=high")
    rig.set_settings(enforce=LIMITS)
    return rig.job_before_change(change, **fields)


def held_at_requeue(rig):
    job = rig.job(requeue=True)
    rig.act(JobAction.REQUEUE_HOLD, job)
    rig.finish(job.id)
    return rig.cluster.jobs[job.id]


def lost_association(rig):
    job = rig.job(hold=True)
    rig.manage("add account lab", "add user bob account=lab")
    rig.set_settings(enforce=LIMITS)
    rig.act(JobAction.RELEASE, job)
    return job


TWO_GPUS = {"gres_per_job": gpu(2), "time_limit": HOUR}
MAINTENANCE = {"flags": ("MAINT",), "users": ("root",)}


# The reason, a function that makes such a job, a part of the explanation, and the end of the last suggested command.
def job_with_held_component(rig):
    (submitted,) = rig.call(calls.SubmitJob(rig.token(), JobSpec(), (JobSpec(hold=True),)), ANN)
    return rig.cluster.jobs[submitted.job]


CASES = [
    ("JobHeldUser", lambda rig: rig.job(hold=True), "it is held", "release 1"),
    ("JobHeldAdmin", held_by_admin, "only one can release it", None),
    ("launch_failed_requeued_held", failed_prolog, "Prolog failed on a: exit status 3", "release 1"),
    ("job_requeued_in_held_state", held_at_requeue, "held when it was requeued", "release 1"),
    ("ReservationDeleted", outlived_reservation, "when its reservation ended", "release 1"),
    (
        "Dependency",
        lambda rig: last(rig.job(time_limit=60), rig.job(dependencies=parse_dependencies("afterok:1"))),
        "job 1 to succeed; that is running",
        "Dependency=",
    ),
    (
        "Dependency",
        lambda rig: last(rig.job(), rig.job(dependencies=parse_dependencies("singleton"))),
        "job 1 of ann comes first",
        "Dependency=",
    ),
    (
        "DependencyNeverSatisfied",
        lambda rig: last(rig.use(ANN, 1), rig.job(dependencies=parse_dependencies("afternotok:1"))),
        "job 1 to fail; that ended as COMPLETED",
        "Dependency=",
    ),
    ("BeginTime", lambda rig: rig.job(begin=rig.now + 60), "not to begin before", "StartTime=now"),
    ("SchedDefer", lambda rig: last(rig.set_settings(batch_delay=9), rig.job()), "batch_sched_delay", None),
    ("WaitingForComponent", job_with_held_component, "its component 1+1 waits: JobHeldUser", None),
    (
        "JobArrayTaskLimit",
        lambda rig: rig.job(array=((1, 5, 1),), array_throttle=2, time_limit=60),
        "at most 2 tasks at a time\nheld by: job 1_1",
        "JobId=1 ArrayTaskThrottle=3",
    ),
    ("PartitionDown", lambda rig: rig.job_before_change(lambda: rig.set_partition(state="DOWN")), "main is DOWN", None),
    (
        "PartitionInactive",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(state="INACTIVE")),
        "main is INACTIVE",
        None,
    ),
    (
        "PartitionConfig",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(root_only=True)),
        "for root only",
        None,
    ),
    (
        "PartitionConfig",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(name="new")),
        "no longer exists",
        "Partition=new",
    ),
    (
        "PartitionNodeLimit",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(max_nodes=2), min_nodes=3, max_nodes=3),
        "at most 2 nodes",
        "NumNodes=2",
    ),
    (
        "PartitionTimeLimit",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(max_time=420), time_limit=HOUR),
        "at most 00:07:00",
        "TimeLimit=7:00",
    ),
    (
        "MaxMemPerLimit",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(max_mem_per_node=1000), mem_per_node=3000),
        "at most 1000 MiB on a node",
        "MinMemoryNode=1000M",
    ),
    (
        "AccountNotAllowed",
        lambda rig: job_before_accounting_change(
            rig, lambda: rig.set_partition(deny_accounts=("team",)), account="team"
        ),
        "the account 'team'",
        "Account=lab",
    ),
    ("InvalidAccount", lost_association, "ann has no association", None),
    (
        "InvalidQOS",
        lambda rig: job_before_accounting_change(rig, lambda: rig.manage("modify user ann set qos=normal"), qos="high"),
        "may no longer use the QOS high",
        "QOS=normal",
    ),
    (
        "QOSNotAllowed",
        lambda rig: job_before_accounting_change(rig, lambda: rig.set_partition(deny_qos=("normal",))),
        "does not take jobs of the QOS normal",
        "QOS=high",
    ),
    ("QOSUsageThreshold", below_threshold, "UsageThreshold of 0.9", None),
    (
        "License request is no longer valid",
        lambda rig: rig.job_before_change(lambda: rig.set_settings(licenses=gpu(2, "cad")), licenses=gpu(3, "cad")),
        "it needs 3 of cad, but there are 2",
        "Licenses=cad:2",
    ),
    (
        "BadConstraints",
        lambda rig: rig.job_before_change(lambda: None, gres_per_node=gpu(6)),
        "has more than 4\nnodes: 3 in partition main: 3 without enough gpu",
        "Gres=gpu:4",
    ),
    ("NoMatchingNodes", lambda rig: rig.job(select=("zone=x",)), "3 without its labels", "Select="),
    (
        "Reservation",
        lambda rig: last(rig.reserve(HOUR), rig.job(reservation="r", time_limit=60)),
        "its reservation r begins at",
        "ReservationName=",
    ),
    (
        "Reservation",
        lambda rig: rig.job_before_change(lambda: rig.set_partition(requires_reservation=True)),
        "name a reservation",
        None,
    ),
    ("ReservationInvalid", removed_from_reservation, "r does not admit it", "ReservationName="),
    (
        "ReqNodeNotAvail, Reserved for maintenance",
        lambda rig: last(rig.reserve(HOUR, **MAINTENANCE), rig.job(time_limit=2 * HOUR)),
        "would not end before the reservation r takes a,b,c",
        "TimeLimit=45:00",
    ),
    (
        "ReqNodeNotAvail, May be reserved for other job",
        lambda rig: last(rig.reserve(nodes=("a", "b")), rig.job(**TWO_GPUS)),
        "r has a,b until\nnodes: 3 in partition main: 2 reserved, 1 suitable",
        "TresPerJob=gpu:1",
    ),
    (
        "ReqNodeNotAvail, UnavailableNodes:b",
        lambda rig: last(rig.set_node_state("b", "DRAIN"), rig.job(nodelist=("b",), ntasks=1)),
        "b is drained (fan)\nnodes: 3 in partition main: 2 not in its list, 1 down or drained",
        "ReqNodeList=",
    ),
    (
        "ReqNodeNotAvail, WithdrawnGres:a",
        lambda rig: last(rig.register("a", broken=1), rig.job(gres_per_job=gpu(9))),
        "gpu 1 of a is withdrawn: gone",
        "TresPerJob=gpu:8",
    ),
    (
        PendingReason.NODES_DOWN,
        lambda rig: last(rig.set_node_state("ab", "DOWN"), rig.job(ntasks=6)),
        "a,b are down (fan)",
        "NumTasks=4",
    ),
    (
        "Licenses",
        lambda rig: last(rig.job(BOB, licenses=gpu(2, "cad")), rig.job(licenses=gpu(2, "cad"))),
        "but 1 of 3 are free\nheld by: job 1 of bob: cad:2, with no time limit",
        "Licenses=cad:1",
    ),
    (
        "Resources",
        lambda rig: last(rig.fill_gpus(), rig.job(gres_per_node=gpu(2))),
        "no node of partition main has more than 1 free\nheld by: job 1 of bob: 3 gpu on a, until",
        "Gres=gpu:1",
    ),
    (
        "Resources",
        lambda rig: last(rig.reserve(nodes=("c",)), rig.job_before_change(lambda: None, reservation="r", ntasks=5)),
        "more than the reservation r has",
        "NumTasks=4",
    ),
    ("Resources", with_switches, "holds out for that until", "NumNodes=1"),
    ("No suitable topology unit found", with_blocks, "spread over more blocks than it may span", "NumNodes=1"),
    (
        "Priority",
        lambda rig: last(rig.fill_gpus(), rig.job(CAT, gres_per_node=gpu(4)), rig.job(gres_per_job=gpu(1))),
        "kept for jobs that come before it\nbehind: job 4 of cat",
        "TimeLimit=45:00",
    ),
    ("Prolog", lambda rig: last(rig.set_settings(prolog=("/hook",)), rig.job()), "prologs have not ended", None),
]


@pytest.mark.parametrize(
    ("reason", "make_job", "expected_text", "command_end"), CASES, ids=[case[0][:40] for case in CASES]
)
def test_each_reason_is_explained_and_its_suggestion_starts_the_job(reason, make_job, expected_text, command_end):
    rig = WhyRig()
    job = make_job(rig)
    explanation = rig.why(job)
    assert rig.reason(job) == reason and explanation.headline.endswith(reason)
    assert expected_text in rig.text(job)
    assert ("can never start" in explanation.headline) == (NEVER_STARTS in explanation.lines)
    assert bool(explanation.suggestion) == bool(command_end)
    if command_end:
        assert " ".join(explanation.suggestion.commands[-1]).endswith(command_end)
        assert rig.apply_suggestion(explanation.suggestion).start_time == rig.now


class CloudWhyRig(CloudRig, WhyRig):
    pass


_TYPE = "NodeType=big CPUs=8 MaxNodes=1 Provider=command Program=provide"
_CLOUD = (
    "ResumeProgram=/up\nNodeFeaturesPlugins=node_features/helpers\nNodeName=c[1-2] CPUs=2 State=CLOUD Features=x,y\n"
)
ELASTIC_CASES = [
    ("WaitingForNodes", _TYPE, [{}], "coming: big1, launched", None),
    ("TimeLimitOutlastsNodes", f"{_TYPE} MaxTime=60", [{}], "big takes jobs of up to 00:59:00", None),
    (
        "MaxPoweredUpNodes",
        _CLOUD + "SlurmctldParameters=max_powered_nodes=1",
        [{"min_nodes": 2}],
        "too few",
        "NumNodes=1",
    ),
    (
        "FeaturesNotActive",
        _CLOUD,
        [{"constraint": "x", "min_nodes": 2}, {"constraint": "y"}],
        "other features",
        "Features=",
    ),
]


@pytest.mark.parametrize(
    ("reason", "conf", "jobs", "expected_text", "command_end"), ELASTIC_CASES, ids=[c[0] for c in ELASTIC_CASES]
)
def test_each_wait_for_elastic_nodes_is_explained(reason, conf, jobs, expected_text, command_end):
    rig = CloudWhyRig(f"{conf}\n", helpers="Feature=x,y\n")
    job = last(*(rig.job(**fields) for fields in jobs))
    rig.wait(2)
    explanation = rig.why(job)
    assert (
        explanation.headline.endswith(reason)
        and expected_text in rig.text(job)
        and bool(explanation.suggestion) == bool(command_end)
    )
    if command_end:
        assert (
            explanation.suggestion.commands[-1][-1] == command_end
            and rig.apply_suggestion(explanation.suggestion).configuring
        )
        assert "is configuring\nbecause: it waits for c1 to power up" in rig.text(job)


def test_a_failed_launch_and_a_cap_are_named():
    rig = CloudWhyRig(f"{_TYPE}\n")
    rig.broken.add("big")
    first = rig.job(ntasks=8)
    second = rig.job(ntasks=8)
    rig.wait(2)
    assert "no big, whose launch failed (no capacity)" in rig.text(first)
    rig.broken.clear()
    rig.wait(10)
    rig.scale_up_fully()
    assert "coming: no more, by MaxNodes" in rig.text(second)


def test_a_test_only_job_leaves_no_trace():
    rig = rig_with_accounts(
        "modify qos normal set MaxJobsAccruePerUser=1", weight_age=100, priority_flags=("incr_only",)
    )
    effects = rig.core.handle(events.RpcReceived(0, ANN, calls.WillRun(JobSpec())), rig.now)
    assert [type(each) for each in effects] == [events.SendReply]


def reasons_in_source():
    """The strings that become a job's reason: in a block or a violation, or from a function that is asked for one."""
    reason_types = ("Blocked", "LimitViolation", "PartitionViolation", "_HoldsNodes")
    reason_functions = re.compile(r"(pending|queued|exclusion|ineligibility)_reason|^_reason_for|^give_reasons$")
    found = set()
    directory = Path(core.__file__).parent

    def texts(node, module):
        match node:
            case ast.Constant(str(text)):
                yield text
            case ast.Name(name) if isinstance(text := getattr(module, name, None), str):
                yield text
            case ast.Attribute(ast.Name(owner), name) if isinstance(
                text := getattr(getattr(module, owner, None), name, None), str
            ):
                yield text
            case ast.JoinedStr([ast.Constant(text), *_]):
                yield text
            case ast.IfExp() | ast.BoolOp() | ast.BinOp() | ast.Tuple():
                parts = [each for each in ast.iter_child_nodes(node) if each is not getattr(node, "test", None)]
                yield from (text for each in parts for text in texts(each, module))

    for path in set(directory.rglob("*.py")) - set(directory.glob("explain/*")):
        module = importlib.import_module(
            ".".join(("batchyard.sched", *path.relative_to(directory).with_suffix("").parts))
        )
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(ast.Name(name), [first, *_]) if name in reason_types:
                    found.update(texts(first, module))
                case ast.Assign([ast.Attribute(attr="reason") | ast.Name("reason")], value) if "job" in module.__name__:
                    found.update(texts(value, module))
                case ast.Assign([ast.Attribute(ast.Name("job"), "reason")], value):
                    found.update(texts(value, module))
                case ast.FunctionDef(name) if reason_functions.search(name):
                    returned = (each.value for each in ast.walk(node) if isinstance(each, ast.Return))
                    found.update(text for each in returned for text in texts(each, module))
    return found - {"", "None"}


def test_no_reason_lacks_a_row_and_no_row_lacks_a_case():
    found = reasons_in_source()
    assert len(found) > 25
    assert {text for text in found if not any(key.startswith(text) for key in reasons.REASONS)} == set()
    assert set(reasons.REASONS) == set(PendingReason)
    assert {PendingReason.parse(reason) for reason, *_ in CASES + ELASTIC_CASES} == set(reasons.REASONS)


def limit_cases():
    """Each limit that can make a job wait, on each kind of resource, set on a QOS and on an account."""
    for name, limit in effective_limits._LIMITS.items():
        if limit.kind not in (LimitKind.SUBMITTED, LimitKind.ACCRUING):
            setters = []
            if name != "MaxJobs":
                setters.append("qos normal")
            if not limit.per and name != "MinTRES":
                setters.append("account team")
            tres_names = ("cpu", "mem", "node", "billing", "gres/gpu", "license/cad") if "TRES" in name else ("",)
            yield pytest.param(name, limit.kind, setters, tres_names, id=name)


@pytest.mark.parametrize(("name", "kind", "setters", "tres_names"), list(limit_cases()))
def test_each_limit_is_named_with_its_numbers(name, kind, setters, tres_names):
    requested = {"ntasks": 2, "gres_per_job": gpu(2), "mem_per_node": 2, "licenses": gpu(1, "cad"), "time_limit": 600}
    for setter, tres in product(setters, tres_names):
        per_job = 2 if tres in ("cpu", "mem", "billing", "gres/gpu") else 1
        amount = {
            LimitKind.IN_USE: per_job,
            LimitKind.MIN_PER_JOB: 9,
            LimitKind.TIME_TO_RUN: 10 * per_job,
            LimitKind.TIME_PER_JOB: 5,
            LimitKind.TIME_USED: 5,
        }.get(kind, per_job - 1)
        value = f"{tres}={amount}" if tres else amount
        rig = rig_with_accounts(f"modify {setter} set {name}={value}")
        rig.job(nodelist=("b",), **requested)
        rig.wait(400 if kind is LimitKind.TIME_USED else 0)
        job = rig.job(nodelist=("a",), **requested)
        explanation = rig.why(job)
        text = rig.text(job)
        assert job.state is JobState.PENDING and not PendingReason.parse(rig.reason(job))
        assert explanation.lines[0].text.lower().startswith(setter) and f"({name})" in explanation.lines[0].text
        assert ("held by: job 1 of ann" in text) == (kind in (LimitKind.IN_USE, LimitKind.TIME_TO_RUN))
        assert ("never" in text) == (kind not in (LimitKind.IN_USE, LimitKind.TIME_TO_RUN, LimitKind.TIME_USED))
        assert not explanation.suggestion or rig.apply_suggestion(explanation.suggestion).state is JobState.RUNNING


def test_a_limit_shows_its_use_and_when_it_lets_the_job_in():
    rig = rig_with_accounts("modify qos normal set MaxTRESPerUser=gres/gpu=4")
    rig.job(gres_per_job=gpu(1), time_limit=600)
    rig.job(gres_per_job=gpu(2), time_limit=HOUR)
    explanation = rig.why(rig.job(gres_per_job=gpu(3)))
    assert explanation.lines[0].text == (
        "QOS normal allows 4 gpu at a time for each user (MaxTRESPerUser); in use: 3 gpu; it asks for 3 gpu"
    )
    assert (explanation.lines[-1].time, explanation.suggestion.options) == (rig.now + HOUR, ("--gpus=1",))


def test_the_likely_start_comes_true():
    rig = WhyRig()
    rig.fill_gpus()
    rig.job(CAT, gres_per_node=gpu(4), time_limit=1800)
    job = rig.job(gres_per_node=gpu(3), time_limit=600)
    estimate = rig.why(job).lines[-1]
    assert (estimate.text, estimate.time) == ("if jobs use all their time, on a at", rig.now + HOUR + 1800)
    for running, seconds in ((1, HOUR), (4, 1800)):
        rig.wait(seconds)
        rig.finish(running)
    assert job.start_time == estimate.time


def test_a_job_that_names_no_memory_is_told_that_it_wants_it_all():
    rig = WhyRig(select="cr_cpu_memory")
    rig.fill_gpus(mem_per_node=1500)
    explanation = rig.why(job := rig.job())
    assert "it names no memory" in rig.text(job) and "1500M of memory on a" in rig.text(job)
    assert explanation.suggestion.options == ("--mem=6500M",)


def test_several_relaxations_are_combined_where_one_is_not_enough():
    rig = WhyRig(select="cr_cpu_memory")
    rig.fill_gpus(mem_per_node=1500)
    suggestion = rig.why(rig.job(gres_per_node=gpu(4), cpus_per_task=8, mem_per_node=100, time_limit=600)).suggestion
    assert suggestion.options == ("--cpus-per-task=7", "--gres=gpu:1")


def test_a_hidden_reason_is_shown_too_and_a_busy_cluster_still_lets_it_queue():
    rig = WhyRig()
    rig.job(BOB, min_nodes=3, exclusive="NODE")
    job = rig.job(hold=True, gres_per_node=gpu(6))
    explanation = rig.why(job)
    assert "can never start" in explanation.headline and "it is held\nbecause: it needs 6 gpu" in rig.text(job)
    assert not explanation.suggestion.starts and rig.reason(rig.apply_suggestion(explanation.suggestion)) == "Resources"


def failed_job(rig, **fields):
    job = rig.job(**fields)
    rig.finish(job.id, Exit(1))
    return job


def after(rig, dependencies, **fields):
    return rig.job(dependencies=parse_dependencies(dependencies), **fields)


@pytest.mark.parametrize(
    ("dependencies", "never_starts", "failed_parents"),
    [
        ("afterok:1", True, [1]),
        ("afterany:3", True, [1]),
        ("after:4", True, [1]),
        ("afterok:2,afterok:4", True, [1]),
        ("afterok:1?afterany:4", True, [1]),
        ("afterok:1?afterok:2", False, [1]),
        ("afterany:3?afterok:2", False, [1]),
        ("afterany:5", False, [1]),
        ("afterok:6", True, []),
    ],
)
def test_a_dead_dependency_is_followed_back_and_never_dropped(dependencies, never_starts, failed_parents):
    rig = rig_with_accounts()
    failed_job(rig)
    rig.job()
    after(rig, "afterok:1")
    after(rig, "afterok:3")
    after(rig, "afterok:1", deadline=rig.now + HOUR, time_limit=60)
    rig.job_before_change(lambda: rig.set_partition(max_time=HOUR), time_limit=2 * HOUR)
    explanation = rig.why(after(rig, dependencies))
    assert explanation.never_starts == never_starts == (NEVER_STARTS in explanation.lines)
    assert [parent.id for parent in explanation.failed_parents] == failed_parents
    assert explanation.suggestion is None


def test_a_failed_parent_is_named_after_it_has_left_memory():
    rig = rig_with_accounts()
    parent = failed_job(rig)
    child = after(rig, f"afterok:{parent.id}")
    rig.wait(HOUR)
    assert parent.id not in rig.cluster.jobs
    assert rig.why(child).failed_parents == (JobRef(parent.id),)


def test_the_dependency_on_an_array_is_kept_from_its_first_failure_on():
    rig = rig_with_accounts()
    array = rig.job(array=((0, 1, 1),))
    report = after(rig, f"afterok:{array.id}")
    rig.finish(arrays.record_of_task(rig.cluster, array.id, 0).id, Exit(1))
    explanation = rig.why(report)
    assert explanation.failed_parents == (JobRef(array.id),)
    assert not explanation.never_starts and not explanation.suggestion


def test_only_the_tasks_whose_own_parents_are_stuck_can_never_start():
    rig = rig_with_accounts()
    first = rig.job(array=((0, 1, 1),))
    second = after(rig, f"aftercorr:{first.id}", array=((0, 1, 1),))
    third = after(rig, f"aftercorr:{second.id}", array=((0, 1, 1),))
    rig.finish(arrays.record_of_task(rig.cluster, first.id, 0).id, Exit(1))
    stuck = rig.why(f"{third.id}_0")
    assert stuck.never_starts and stuck.job.tasks == ((0, 0, 1),)
    assert stuck.failed_parents == (JobRef(first.id, ((0, 0, 1),)),)
    assert not rig.why(f"{third.id}_1").never_starts


def test_a_hold_hides_neither_a_dependency_nor_a_begin_time():
    rig = WhyRig()
    rig.job()
    job = rig.job(hold=True, dependencies=parse_dependencies("afterok:1"), begin=rig.now + 60)
    assert re.search("it is held.*job 1 to succeed.*not to begin.*when it is released", rig.text(job), re.S)
    assert rig.apply_suggestion(rig.why(job).suggestion).state is JobState.RUNNING


@pytest.mark.parametrize(
    ("requested", "setting"),
    [
        ({"cpus_per_gpu": 8, "gres_per_node": gpu(1)}, "CpusPerTres=gres/gpu:7"),
        ({"mem_per_gpu": 7000, "gres_per_node": gpu(1)}, "MemPerTres=gres/gpu:6500M"),
        ({"gres_per_task": gpu(2), "ntasks": 1}, "TresPerTask=gres/gpu:1"),
        ({"gres_per_socket": gpu(2), "sockets_per_node": 1}, "TresPerSocket=gpu:1"),
        ({"gres_per_node": (Gres("gpu", "big"),)}, "Gres=gpu:1"),
        ({"gres_per_node": gpu(1), "gpu_memory": 20}, "GpuMem=16M"),
        ({"exclusive": "NODE"}, "Exclusive=NO"),
    ],
)
def test_each_way_to_ask_has_a_key_of_scontrol(requested, setting):
    rig = WhyRig(select="cr_cpu_memory", default_mem_per_cpu=10)
    rig.fill_gpus(mem_per_node=1500)
    suggestion = rig.why(rig.job(**requested)).suggestion
    assert suggestion.commands[0][3:] == (setting,) and rig.apply_suggestion(suggestion).state is JobState.RUNNING


def test_a_shorter_time_is_never_given_to_the_running_tasks_of_an_array():
    rig = WhyRig()
    rig.fill_gpus()
    array = rig.job(array=((1, 9, 1),), cpus_per_task=7, time_limit=2 * HOUR)
    rig.reserve(HOUR, nodes=("c",), flags=("IGNORE_JOBS",), users=("bob",))
    assert "array: 7 waiting, 2 running, 0 ended" in rig.text(array)
    suggestion = rig.why(array).suggestion
    assert suggestion.commands == (("scontrol", "update", "JobId=4_3", "CPUsPerTask=3", "TimeLimit=45:00"),)
    assert rig.apply_suggestion(suggestion).state is JobState.RUNNING
    assert rig.why(f"{array.id}_1").headline.endswith("is running")


def test_a_later_task_is_not_promised_the_first_one_s_start():
    rig = WhyRig()
    rig.fill_gpus()
    array = rig.job(array=((1, 9, 1),), **TWO_GPUS)
    first = rig.text(f"{array.id}_1")
    later = rig.text(f"{array.id}_7")
    assert first.startswith("Job 4_[1] ") and "earlier tasks" not in first and "start: if jobs use" in first
    assert later.startswith("Job 4_[7] ") and later.endswith("earlier tasks of its array\nstart: some time after")


@pytest.mark.parametrize(
    ("rest_of_a", "expected_text"),
    [
        ({"gres_per_job": gpu(1)}, "partition main has no gpu free that it could use"),
        ({"ntasks": 7}, "no node of partition main has all that it needs free at once"),
    ],
)
def test_where_no_node_has_room_no_false_number_is_given(rest_of_a, expected_text):
    rig = WhyRig()
    rig.fill_gpus()
    rig.job(BOB, nodelist=("a",), **rest_of_a)
    assert f"because: {expected_text}\n" in rig.text(rig.job(**TWO_GPUS))


def test_an_srun_is_to_be_run_again():
    rig = WhyRig()
    rig.fill_gpus()
    suggestion = rig.why(rig.job(kind=JobKind.ATTACHED, submit_line=b"srun -G2 x", **TWO_GPUS)).suggestion
    assert (suggestion.options, suggestion.commands) == (("--gpus=1",), ())


def test_private_data_stays_private():
    hidden = ("jobs", "nodes", "usage", "accounts", "reservations", "partitions")
    rig = rig_with_accounts("modify account lab set GrpTRES=cpu=5", private_data=hidden)
    others = rig.fill_gpus(CAT, name="secret")
    rig.job(BOB, gres_per_node=gpu(4))
    crowded = rig.job(**TWO_GPUS)
    limited = rig.job(ntasks=3)
    assert rig.why(others[0]) == Refusal(BAD_JOB) == rig.why(99)
    for job in (crowded, limited, rig.job(dependencies=parse_dependencies("afterok:1"))):
        assert not re.search(r"cat|bob|secret|lab|running|nodes:|job [2-4]|5 CPUs", rig.text(job))
    assert rig.text(crowded).count("other users' jobs") == rig.text(limited).count("other users' jobs") == 1
    assert "job 1 of cat" in rig.text(crowded, ROOT) and "account lab allows 5 CPUs" in rig.text(limited, ROOT)


def test_a_waiting_step_is_told_which_steps_are_in_its_way():
    rig = WhyRig()
    job = rig.job(ntasks=4, gres_per_node=gpu(4), time_limit=HOUR)

    def step(gpus, exact=True):
        spec = StepSpec("work", ResourceRequest(ntasks=1, gres_per_job=gpu(gpus)), exact)
        return rig.call(calls.CreateStep(rig.token(), job.id, spec), ANN)

    step(3)
    step(2)
    step(1, exact=False)
    assert "is running\non: a, with 3 gpu, 1 CPU" in rig.text("1.0")
    assert "has more than 1 free\nheld by: step 1.0 (work): 1 CPUs, gpu 0-1 on a" in rig.text("1.1")
    assert [rig.why(ref).suggestion.options for ref in ("1", "1.1", "1.2")] == [
        ("--gpus=1",),
        ("--gpus=1",),
        ("--exact",),
    ]
    assert "2 steps waiting" in rig.text(job) and "no step 3" in rig.why("1.3").detail
    assert isinstance(step(1)[0], StepUpdate)


def test_a_job_that_has_started_says_where_and_until_when():
    rig = WhyRig(hooks=True)
    job = rig.job(gres_per_job=(Gres("gpu", "", 2),), time_limit=HOUR)
    rig.end(*next(iter(rig.running)))
    assert "on: a, with 2 gpu, 1 CPU" in rig.text(job) and rig.why(job).lines[-1].time == rig.now + HOUR
    rig.act(JobAction.SUSPEND, job)
    assert "scontrol resume" in rig.text(job)
    rig.call(calls.KillJobs((JobRef(job.id),)))
    assert "its processes have yet to end on a" in rig.text(job)
    rig.finish(job.id)
    assert rig.why(job).job.finished and not rig.why(job).lines


@pytest.mark.parametrize(
    ("requested", "end_job", "expected_text"),
    [
        ({"time_limit": 60}, lambda rig: rig.wait(61), "its time limit of 1:00"),
        ({"mem_per_node": 2048}, lambda rig: rig.finish(1, OUT_OF_MEMORY), "out of memory: it had 2G on a node"),
        ({"requeue": False}, lambda rig: rig.set_node_state("a", "DOWN"), "a failed"),
        ({"hold": True, "deadline": 1_000_060}, lambda rig: rig.wait(61), "before its deadline"),
        ({}, lambda rig: rig.finish(1, Exit(0, 11)), "killed by signal 11 (SIGSEGV)"),
        ({}, lambda rig: rig.finish(1, Exit(137)), "a command was killed by signal 9"),
    ],
)
def test_each_end_cause_is_described(requested, end_job, expected_text):
    rig = WhyRig()
    job = rig.job(**requested)
    end_job(rig)
    assert expected_text in end_causes.job_end_cause(job)


jobs = st.tuples(
    requests,
    st.sampled_from([ANN, ANN, BOB]),
    st.sampled_from([600, HOUR, HOUR, 5 * HOUR, None]),
    st.sampled_from(
        [{}] * 6 + [{"hold": True}, {"array": ((1, 4, 1),)}, {"partitions": ("main", "side")}, {"nice": 9}]
    ),
)
sites = st.fixed_dictionaries(
    {"select": st.sampled_from(["cr_cpu", "cr_core_memory"]), "backfill": st.sampled_from([True, True, False])},
    optional={"backfill_depth": st.just(1), "weight_size": st.just(1000), "weight_age": st.just(1000)},
)
policies = st.sampled_from(["", "", "MaxTRESPerUser=gres/gpu=4", "GrpTRES=cpu=14", "MaxTRESRunMinsPerUser=cpu=900"])


@settings(derandomize=True, database=None, deadline=None, max_examples=sample_size(12), phases=[Phase.generate])
@given(sites, policies, st.booleans(), st.lists(jobs, min_size=8, max_size=14), st.randoms(use_true_random=True))
def test_the_suggestion_really_starts_the_job(site, limit, maintenance, queue, random):
    commands = [f"modify qos normal set {limit}"] if limit else []
    rig = rig_with_accounts(*commands, **site)
    rig.config = replace(rig.config, partitions=(*rig.config.partitions, PartitionConf("side", ("b", "c"))))
    rig.reconfigure()
    if maintenance:
        rig.reserve(2 * HOUR, nodes=("b",), **MAINTENANCE)
    for request, owner, seconds, other_fields in queue:
        rig.submit(JobSpec(request=request, time_limit=seconds, **other_fields), owner)
        rig.wait(10)
    waiting = [job for job in rig.cluster.jobs.values() if job.state is JobState.PENDING]
    for job in random.sample(waiting, min(4, len(waiting))):
        explanation = rig.why(job, job.owner)
        assert explanation.lines
        if explanation.suggestion and explanation.suggestion.starts:
            rig.wait(0 if rig.cluster.settings.weight_age else random.choice([0, 20]))
            assert rig.apply_suggestion(explanation.suggestion, job.owner).start_time == rig.now, explanation
