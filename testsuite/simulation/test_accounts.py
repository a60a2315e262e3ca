"""Accounts in the core: what a job is given, who may change what, and that the database stays whole."""

import shlex

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.rig import ROOT, Rig

from batchyard.cli.sacctmgr.edits import parse_edit
from batchyard.client.errors import Failure
from batchyard.client.transport.codec import decoder, encode
from batchyard.sched.core import Core
from batchyard.sched.model import calls, events
from batchyard.sched.model.accounts import AnyEntry, EditAccounts, EditEntity, EditReport, EditVerb, ListAccounts
from batchyard.sched.model.job import Identity, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refusal
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.policy import associations
from batchyard.sched.state.accounting_database import AccountingDatabase

ADA, BOB, EVE = (Identity(1000 + n, 1000, name=name) for n, name in enumerate(("ada", "bob", "eve")))
LAB = (
    "add qos high Priority=10",
    "add account lab MaxJobs=5",
    "add account team Parent=lab",
    "add account other",
    "add user ada Account=lab,other",
    "add user bob Account=team",
    "add user eve Account=other",
)
WHOLE = ResourceRequest(min_nodes=3, max_nodes=3, exclusive="NODE")


def edit(line):
    verb, entity, *words = shlex.split(line)
    return parse_edit(EditVerb(verb), EditEntity(entity), words)


def manage(rig, line, caller=ROOT, **options):
    """The refusal's message, if there is one."""
    (answer,) = rig.call(EditAccounts((edit(line),), **options), caller)
    return answer.message if isinstance(answer, Refusal) else None


def lab(*more, **conf):
    rig = Rig(**conf)
    for line in (*LAB, *more):
        assert manage(rig, line) is None, line
    return rig


def charged(rig, caller, **fields):
    (answer,) = rig.call(calls.SubmitJob(rig.token(), JobSpec(hold=True, **fields)), caller)
    if isinstance(answer, Refusal):
        return answer.message
    spec = rig.cluster.jobs[answer.job].spec
    return spec.account, spec.qos


def waiting(rig, caller, **fields):
    rig.submit(JobSpec(request=WHOLE))
    return rig.cluster.jobs[rig.submit(JobSpec(**fields), caller)]


def test_any_name_goes_until_sacctmgr_is_used():
    rig = Rig()
    assert charged(rig, ROOT, account="Any", qos="Thing") == ("any", "thing")
    assert charged(rig, ADA, association=2) == ("", "normal")
    assert rig.cluster.jobs[2].spec.association == 0
    manage(rig, "modify qos normal set MaxTRESPerUser=gres/gpu=4")
    assert rig.cluster.jobs[1].spec.qos == "normal"
    assert charged(rig, ADA, account="any", qos="thing") == ("any", "normal")


def test_defaults_are_filled_in():
    rig = lab("modify account team set QOS=high", "modify account other set QOS+=high DefaultQOS=high")
    assert charged(rig, ADA) == charged(rig, ADA, account="team") == ("lab", "normal")
    assert charged(rig, ADA, account="OTHER") == ("other", "high")
    assert charged(rig, BOB) == ("team", "high")
    assert charged(rig, ADA, qos="normal,high") == ("lab", "high")


def test_enforcement():
    rig = lab("add user ada Account=team Partition=else", enforce=("associations", "qos", "wckeys"))
    assert charged(rig, ADA) == "Invalid wckey specification"
    manage(rig, "modify user ada set WCKeys=x")
    assert charged(rig, ADA) == ("lab", "normal")
    assert charged(rig, ADA, wckey="y") == "Invalid wckey specification"
    assert charged(rig, ADA, qos="high") == charged(rig, ADA, qos="none") == "Invalid qos specification"
    assert charged(rig, ADA, account="team").startswith("Invalid account")
    assert charged(rig, Identity(5, 5, name="Root")).startswith("Invalid account")


@pytest.mark.parametrize(
    ("loss", "reason", "cure"),
    [
        ("delete user bob", "InvalidAccount", "add user bob Account=team QOS+=high"),
        ("modify user bob set QOS-=high", "InvalidQOS", "modify user bob set QOS="),
        ("delete qos high", "InvalidQOS", "add qos high"),
    ],
)
def test_a_job_waits_while_what_it_is_charged_to_is_gone(loss, reason, cure):
    rig = lab("modify user bob set QOS+=high", enforce=("associations", "qos"))
    job = waiting(rig, BOB, qos="high")
    assert manage(rig, loss) is None
    rig.finish(1)
    assert (job.state, job.reason) == (JobState.PENDING, reason)
    assert manage(rig, cure) is manage(rig, "modify user bob set QOS+=high") is None
    assert job.state is JobState.RUNNING
    assert manage(rig, "delete user bob").startswith("Job(s) active")


@pytest.mark.parametrize("rule", [{"allow_qos": ("HIGH",)}, {"deny_qos": ("normal",)}])
def test_a_partition_takes_only_some_qos(rule):
    rig = lab()
    rig.config = replace(rig.config, partitions=(replace(rig.config.partitions[0], **rule),))
    rig.reconfigure()
    refused, taken = (rig.cluster.jobs[rig.submit(JobSpec(qos=qos), ADA)] for qos in ("normal", "high"))
    assert (refused.reason, taken.state) == ("QOSNotAllowed", JobState.RUNNING)
    rig.config = replace(rig.config, settings=replace(rig.config.settings, enforce_part_limits="ANY"))
    rig.reconfigure()
    assert charged(rig, ADA) == "Invalid qos specification"


@pytest.mark.parametrize(
    ("line", "least"),
    [
        ("modify user ada set DefaultAccount=other", "user"),
        ("add user new Account=team MaxJobs=5", "coordinator"),
        ("add account sub Parent=team", "coordinator"),
        ("modify account team set MaxJobs=2", "coordinator"),
        ("add coordinator bob Account=team", "coordinator"),
        ("delete account team", "coordinator"),
        ("modify account lab set MaxJobs=2", "operator"),
        ("modify user bob set MaxJobs=6", "operator"),
        ("modify user bob set QOS+=high", "operator"),
        ("modify user bob set RawUsage=0", "operator"),
        ("modify account team set Parent=other", "operator"),
        ("add user new Account=other", "operator"),
        ("add user eve Account=team DefaultAccount=team", "operator"),
        ("add user new Account=team AdminLevel=Operator", "operator"),
        ("modify user bob set NewName=rob", "operator"),
        ("delete user eve", "operator"),
        ("modify user ada set AdminLevel=Admin", "administrator"),
        ("modify qos normal set MaxJobs=1", "administrator"),
        ("add cluster more", "administrator"),
    ],
)
def test_who_may_change_what(line, least):
    rig, allowed = lab(), False
    for role, promotion in (
        ("user", "modify user ada set AdminLevel=None"),
        ("coordinator", "add coordinator ada Account=lab"),
        ("operator", "modify user ada set AdminLevel=Operator"),
        ("administrator", "modify user ada set AdminLevel=Admin"),
    ):
        manage(rig, promotion)
        allowed |= role == least
        assert manage(rig, line, ADA, dry_run=True) == (None if allowed else ACCESS_DENIED), role


def test_coordinators_and_operators_manage_jobs_but_never_act_as_their_owners():
    rig = lab(
        "add coordinator ada Account=lab", "add user op Account=other AdminLevel=Operator", private_data=("jobs",)
    )
    operator, (inside, outside) = Identity(7, 7, name="op"), (rig.submit(caller=user) for user in (BOB, EVE))
    assert [job.id for part in rig.core.list_jobs(ADA, calls.ListJobs()) for job in part.jobs] == [inside]
    for caller in (ADA, operator):
        assert rig.call(calls.CreateStep(rig.token(), inside, StepSpec()), caller)[0].message == ACCESS_DENIED
    (outcome,) = rig.call(calls.KillJobs((JobRef(inside), JobRef(outside))), ADA)
    assert [ref.id for ref, _ in outcome.failures] == [outside]
    assert not rig.call(calls.KillJobs((JobRef(outside),)), operator)[0].failures
    drain = calls.UpdateNodes(("a",), state="DRAIN", reason="test")
    assert rig.call(drain, operator)[0].message == ACCESS_DENIED
    manage(rig, "modify user op set AdminLevel=Admin")
    assert rig.call(drain, operator) == [Done()]


@pytest.mark.parametrize(
    ("setting", "overtaken"), [("Priority=1", False), ("Flags=NoReserve", True), ("MinPrioThreshold=4000000000", True)]
)
def test_a_qos_can_forgo_backfill_reservations(setting, overtaken):
    rig = lab(f"modify qos high set {setting}")
    rig.submit(JobSpec(time_limit=600))
    rig.submit(JobSpec(request=WHOLE, time_limit=600, qos="high"))
    late = rig.submit(JobSpec(time_limit=6000))
    rig.wait(1)
    assert rig.cluster.jobs[late].active == overtaken


def test_private_data_hides_other_users_and_accounts():
    rig = lab("add coordinator ada Account=team", private_data=("accounts", "users"))

    def seen(caller):
        (answer,) = rig.call(ListAccounts(everything=True), caller)
        members = {(each.account, each.user): each.limits for each in answer.associations if each.user}
        return [each.name for each in answer.accounts], [each.name for each in answer.users], members

    assert seen(BOB) == ([], ["bob"], {("team", "bob"): {"MaxJobs": {"": 5}}})
    accounts, users, members = seen(ADA)
    assert (accounts, users, sorted(user for _, user in members)) == (["team"], ["ada"], ["ada", "ada", "bob"])


def test_deleting_a_wckey_or_an_account_keeps_the_user():
    rig = lab("modify user bob set WCKeys=x,y")
    database = rig.cluster.assoc_mgr.database
    assert manage(rig, "delete user bob WCKey=x", BOB) == ACCESS_DENIED
    manage(rig, "delete user bob WCKey=x")
    assert database.users["bob"].wckeys == ("y",) and database.user_associations("bob")

    manage(rig, "add coordinator eve Account=team")
    manage(rig, "delete account lab,other")
    assert sorted(database.users) == ["ada", "bob", "eve", "root"] and not database.user_associations("bob")
    assert sorted(database.accounts) == ["root", "team"] and not database.accounts["team"].coordinators


def test_a_user_is_added_to_their_default_account_and_to_those_of_the_others_that_exist():
    rig = lab("add cluster far")
    assert manage(rig, "add user new Account=team,nowhere DefaultAccount=other") is None
    added = rig.cluster.assoc_mgr.database.user_associations("new")
    assert [(each.account, each.is_default) for each in added] == [("team", False), ("other", True)]


def test_a_retry_adds_nothing_twice():
    rig = lab()
    for _ in range(2):
        manage(rig, "modify qos high set GrpTRES=cpu+=2", token=b"once")
    assert rig.cluster.assoc_mgr.qos["high"].limits == {"GrpTRES": {"cpu": 2}}


def test_the_accounts_follow_a_new_cluster_name():
    rig = lab(enforce=("associations",))
    rig.config = replace(rig.config, settings=replace(rig.config.settings, cluster_name="Renamed"))
    rig.reconfigure()
    assert charged(rig, BOB) == ("team", "normal")


_NAMES = {
    "account": ["lab", "team", "other", "new", "root", "lab,team"],
    "user": ["ada", "bob", "new", "root", "ada,eve"],
    "qos": ["high", "low", "normal"],
    "cluster": ["cluster", "far"],
    "coordinator": ["ada", "bob"],
}
_PLACES = ["Account=lab", "Account=team,other", "Account=new", "Cluster=far", "Partition=main", "Parent=team"]
_SETTINGS = [
    *("Parent=team", "Parent=other", "Parent=root", "DefaultAccount=other", "DefaultAccount=lab", "NewName=new"),
    *("QOS=high", "QOS+=low", "QOS-=normal", "QOS=", "DefaultQOS=high", "Preempt=high", "Preempt+=low,normal"),
    *("GrpTRES=gres/gpu+=0.5", "MaxJobs=-1", "MaxWall=x", "Fairshare=parent", "WCKeys=a,b", "RawUsage=0", "Flags=-"),
]
_commands = st.sampled_from(list(_NAMES)).flatmap(
    lambda entity: st.tuples(
        st.sampled_from(["add", "add", "modify", "modify", "delete"]),
        st.just(entity),
        st.sampled_from(_NAMES[entity]),
        st.sampled_from(["", "", *_PLACES]),
        st.sampled_from(["", "", "", *(f"set {each}" for each in _SETTINGS)]),
    ).map(" ".join)
)


@settings(derandomize=True, database=None, deadline=None, max_examples=sample_size(6), phases=[Phase.generate])
@given(st.lists(st.tuples(_commands, st.sampled_from([ROOT, ROOT, ADA]), st.booleans()), min_size=40, max_size=40))
def test_any_commands_leave_a_whole_database_that_the_store_has_too(commands):
    rig, stored = Rig(), {}
    database = rig.cluster.assoc_mgr.database
    for line, caller, both in [*((line, ROOT, False) for line in (*LAB, "add coordinator ada acct=lab")), *commands]:
        try:
            call = EditAccounts((edit(line),) * (1 + both))
        except Failure:
            continue
        for effect in rig.core.handle(events.RpcReceived(0, caller, call), rig.now):
            match effect:
                case events.SaveEntry(entry, gone) if isinstance(entry, AnyEntry):
                    stored[type(entry), entry.key] = None if gone else encode(entry)
                case events.SendReply(_, answer):
                    assert isinstance(answer, EditReport | Refusal)
        again = AccountingDatabase(map(decoder(AnyEntry), filter(None, stored.values())))
        assert {(type(e), e.key): e for e in again.entries()} == {(type(e), e.key): e for e in database.entries()}, line
        for each in database.associations.values():
            assert database.find(each.cluster, each.account, each.user, each.partition) == each
            assert list(database.lineage(each))[-1] == database.find(each.cluster, "root")
            assert each.account in database.accounts
            assert {item.lstrip("+-") for item in (*each.qos, each.default_qos) if item} <= database.qos.keys()
            if each.user:
                assert each.user in database.users
                assert each.is_default == (database.default_account(each.user, each.cluster) == each.account)
                assert database.default_account(each.user, each.cluster)
        assert all(database.users.keys() >= set(each.coordinators) for each in database.accounts.values())


def test_associations_and_qos_alone_are_enough_for_a_simulation():
    rig = lab()
    (listed,) = rig.call(ListAccounts())
    stored = events.StoredState(entries=[*listed.associations, *listed.qos])
    cluster = Core(rig.config, frozenset(), stored, rig.now).cluster
    assert associations.admit(cluster, JobSpec(partitions=("main",)), ADA, None).account == "lab"
