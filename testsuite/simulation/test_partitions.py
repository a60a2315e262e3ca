"""Partitions and switches under a simulated clock."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.rig import NODES, ROOT, USERS, Rig, requests

from batchyard.conf.files.partitions import update_partition
from batchyard.conf.records import Gres, Hardware, NodeConf, PartitionConf, TopologyConf, TopologyUnit
from batchyard.sched.model import calls
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.job import JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobSubmitted
from batchyard.sched.model.resources import ResourceRequest

HOUR = 3600


def cluster(*arguments, partitions=None, tree=None, **conf):
    """`partitions` has the keys of each, and the first is the default. `tree` has each switch's nodes or switches."""
    rig = Rig(*arguments, node_timeout=0, **conf)
    units = {}
    for name, below in (tree or {}).items():
        children = tuple(each for each in below if each in units)
        nodes = sum((units[child].nodes for child in children), ()) or tuple(below)
        units[name] = TopologyUnit("switch", name, nodes, children)
    more = {node: None for unit in units.values() for node in unit.nodes if node not in NODES}
    nodes = tuple(NodeConf(name, name, name, hardware=Hardware(2, 1, 1, 2)) for name in more) or rig.config.nodes
    names = [node.name for node in nodes]
    made = [
        update_partition(PartitionConf(name, tuple(names), default=not at), keys, names)
        for at, (name, keys) in enumerate((partitions or {"main": {}}).items())
    ]
    topology = TopologyConf(kind="tree", units=tuple(units.values()))
    rig.config = replace(rig.config, nodes=nodes, partitions=tuple(made), topologies=(topology,))
    rig.reconfigure()
    for name in more:
        rig.register(name)
    return rig


def submit(rig, where="", caller=ROOT, spec=None, **request):
    """The job, or the message of the refusal."""
    spec = JobSpec(request=ResourceRequest(**request), partitions=tuple(where.split()), **spec or {})
    (answer,) = rig.call(calls.SubmitJob(rig.token(), spec), caller)
    return rig.cluster.jobs[answer.job] if isinstance(answer, JobSubmitted) else answer.message


def change(rig, name, **keys):
    rig.call(calls.UpdatePartition(name=name, values=keys))


def size(count):
    return {"min_nodes": count, "max_nodes": count}


def cpus(job):
    return list(set_bits(job.placement[0].resources.cpus))


LIMITS = [
    ({"MaxTime": "1"}, {"MaxTime": "2"}, {"spec": {"time_limit": 120}}, "PartitionTimeLimit"),
    ({"MaxNodes": "1"}, {"MaxNodes": "2"}, size(2), "PartitionNodeLimit"),
    ({"MaxNodes": "1"}, {"MaxNodes": "2"}, {"ntasks": 9}, "PartitionNodeLimit"),
    ({"MinNodes": "2"}, {"MinNodes": "1"}, size(1), "PartitionNodeLimit"),
    ({"MaxMemPerNode": "9"}, {"MaxMemPerNode": "10"}, {"mem_per_node": 10}, "MaxMemPerLimit"),
    ({"MaxMemPerNode": "9"}, {"MaxMemPerNode": "0"}, {"mem_per_cpu": 5, "cpus_per_task": 2}, "MaxMemPerLimit"),
    ({"AllowAccounts": "x"}, {"AllowAccounts": "x,Y"}, {"spec": {"account": "y"}}, "AccountNotAllowed"),
    ({"DenyAccounts": "y"}, {"AllowAccounts": "y"}, {"spec": {"account": "y"}}, "AccountNotAllowed"),
    ({"Nodes": ""}, {"Nodes": "a"}, {}, "PartitionConfig"),
    ({"Nodes": "a"}, {"Nodes": "a,b"}, {"ntasks": 9}, "PartitionConfig"),
]


@pytest.mark.parametrize(("tight", "loose", "job", "reason"), LIMITS)
def test_a_job_over_a_limit_waits_until_it_is_lifted(tight, loose, job, reason):
    rig = cluster(partitions={"small": tight})
    waiting = submit(rig, **job)
    assert waiting.reason == reason
    change(rig, "small", **loose)
    assert waiting.state is JobState.RUNNING


@pytest.mark.parametrize("enforce", ["ANY", "ALL"])
@pytest.mark.parametrize(("tight", "job"), [(each[0], each[2]) for each in LIMITS])
def test_a_job_over_a_limit_is_refused_where_limits_are_enforced(enforce, tight, job):
    rig = cluster(partitions={"small": tight, "big": {}}, enforce_part_limits=enforce)
    refusal, both = submit(rig, "small", **job), submit(rig, "small big", **job)
    assert isinstance(refusal, str)
    assert both == refusal if enforce == "ALL" else both.partition == "big"


def test_who_may_submit():
    partitions = {"login": {"AllocNodes": "head[1-2]"}, "users": {"DisableRootJobs": "yes"}}
    rig = cluster(partitions=partitions)
    assert submit(rig, spec={"submit_host": "head2"}).active
    assert submit(rig, spec={"submit_host": "head3"}) == "Access/permission denied"
    assert submit(rig, "users") == "Invalid user id"
    assert submit(rig, "users", USERS[1]).active


def test_a_closed_partition_hands_new_jobs_on_and_keeps_its_own():
    rig = cluster(partitions={"old": {"State": "DOWN"}, "mid": {"State": "INACTIVE", "Alternate": "new"}, "new": {}})
    queued = submit(rig)
    change(rig, "old", State="INACTIVE", Alternate="mid")
    rig.call(calls.UpdateJobs((JobRef(queued.id),), ("comment",), JobSpec(comment="kept")))
    assert (queued.reason, queued.spec.comment, submit(rig).partition) == ("PartitionInactive", "kept", "new")
    change(rig, "new", State="DRAIN", Alternate="old")
    assert submit(rig).startswith("Required partition not available")
    change(rig, "old", State="DRAIN")
    assert queued.partition == "old"


@pytest.mark.parametrize(
    ("request_", "held"),
    [
        ({"mem_per_cpu": 250}, (3, 252)),
        ({"mem_per_node": 250}, (3, 250)),
        ({"mem_per_cpu": 99}, (1, 99)),
        ({}, (1, 100)),
    ],
)
def test_more_memory_takes_more_cpus(request_, held):
    (share,) = submit(cluster("cr_cpu_memory", max_mem_per_cpu=100), **request_).placement
    assert (share.cpu_count, share.resources.memory) == held


def test_a_cap_on_cpus_leaves_the_rest_to_other_partitions_and_keeps_them_near_the_gpus():
    rig = cluster(partitions={"capped": {"Nodes": "b", "MaxCPUsPerNode": "2"}, "rest": {"Nodes": "b"}})
    far = submit(rig, gres_per_node=(Gres("gpu", "small"),), gres_flags=("enforce-binding",), spec={"time_limit": HOUR})
    second, third = submit(rig), submit(rig)
    assert (cpus(far), cpus(second), third.reason) == ([4], [0], "Resources")
    assert submit(rig, "rest", ntasks=6).active
    assert rig.call(calls.ListExpectedStarts())[0].starts[0].start_time == rig.now + HOUR


def test_a_cap_keeps_no_job_that_shares_from_the_far_socket():
    rig = cluster(partitions={"main": {"Nodes": "b", "MaxCPUsPerNode": "2", "OverSubscribe": "FORCE"}})
    assert cpus(submit(rig, gres_per_node=(Gres("gpu", "small"),), gres_flags=("enforce-binding",))) == [4]


def test_a_partition_may_hand_out_whole_sockets():
    rig = cluster("cr_core", partitions={"cores": {"Nodes": "a"}, "sockets": {"SelectTypeParameters": "CR_Socket"}})
    assert cpus(submit(rig)) == [0, 1]
    assert cpus(submit(rig, "sockets", nodelist=("a",))) == [4, 5, 6, 7]
    assert submit(rig, "sockets", nodelist=("a",)).reason == "Resources"


def test_one_task_to_a_core():
    rig = cluster("cr_one_task_per_core")
    assert [len(cpus(submit(rig, ntasks=2, ntasks_per_core=each))) for each in (0, 2)] == [4, 2]


def test_cpus_are_shared_only_once_none_is_idle_and_gpus_never():
    rig = cluster(partitions={"main": {"Nodes": "a,b", "OverSubscribe": "FORCE:2"}})
    jobs = [submit(rig, cpus_per_task=8, gres_per_node=(Gres("gpu", "", 3),) * (at < 2)) for at in range(5)]
    assert [job.nodes for job in jobs] == [["a"], ["b"], ["a"], ["b"], []]
    rig.restart()
    rig.finish(jobs[4].id - 1)
    rig.finish(jobs[4].id)
    assert submit(rig, gres_per_node=(Gres("gpu", "", 2),)).reason == "Resources"


def test_under_yes_both_jobs_must_agree_to_share():
    rig = cluster(partitions={"main": {"Nodes": "c", "OverSubscribe": "YES"}})
    private, willing = submit(rig, ntasks=4), submit(rig, ntasks=4, oversubscribe=True)
    assert not willing.active
    rig.finish(private.id)
    assert submit(rig, ntasks=4, oversubscribe=True).active and not submit(rig).active


def test_a_partition_lets_its_jobs_run_over():
    rig = cluster(partitions={"soft": {"OverTimeLimit": "2"}, "hard": {}, "open": {"OverTimeLimit": "UNLIMITED"}})
    jobs = [submit(rig, name, spec={"time_limit": 60}) for name in ("hard", "soft", "open")]
    rig.wait(HOUR)
    assert [job.elapsed(rig.now) for job in jobs] == [60, 180, HOUR]
    change(rig, "open", OverTimeLimit="1")
    assert jobs[2].state is JobState.TIMEOUT


def test_batch_jobs_may_be_deferred():
    rig = cluster(batch_delay=3)
    batch, interactive = submit(rig), submit(rig, spec={"kind": JobKind.DETACHED})
    assert (batch.reason, interactive.active) == ("SchedDefer", True)
    rig.wait(5)
    assert batch.start_time == batch.submit_time + 3


KEYS = st.fixed_dictionaries(
    {},
    optional={
        "OverSubscribe": st.sampled_from(["YES:2", "FORCE:1", "FORCE:3"]),
        "MaxCPUsPerNode": st.sampled_from("35"),
        "MaxCPUsPerSocket": st.sampled_from("23"),
        "MaxMemPerCPU": st.just("300"),
        "SelectTypeParameters": st.just("CR_Socket"),
    },
)
JOBS = st.tuples(requests, st.sampled_from("pq"), st.booleans(), st.sampled_from([60, 600, None]))
PAIR = {"s": ["a", "b"], "t": ["c"], "top": ["s", "t"]}


@settings(max_examples=sample_size(8), derandomize=True, deadline=None, phases=["generate"])
@given(
    st.sampled_from(["cr_cpu", "cr_core_memory"]), KEYS, KEYS, st.booleans(), st.lists(JOBS, min_size=8, max_size=20)
)
def test_no_limit_of_a_partition_is_ever_exceeded_and_every_job_runs(select, first, second, wired, jobs):
    rig = cluster(select, partitions={"p": first, "q": second}, tree=PAIR if wired else None, default_mem_per_cpu=10)
    for request, name, willing, limit in jobs:
        rig.submit(JobSpec(request=replace(request, oversubscribe=willing), partitions=(name,), time_limit=limit))
    while rig.cluster.allocations:
        for node in rig.cluster.node_table.by_index:
            for name, keys in (("p", first), ("q", second)):
                mine = [each for job, each in node.resources.holders.items() if rig.cluster.jobs[job].partition == name]
                load = Counter(cpu for each in mine for cpu in set_bits(each.cpus))
                by_socket = Counter(cpu * node.conf.hardware.sockets // node.conf.hardware.cpus for cpu in load)
                assert max(load.values(), default=0) <= int(keys.get("OverSubscribe", "1")[-1])
                assert len(load) <= int(keys.get("MaxCPUsPerNode", 8))
                assert max(by_socket.values(), default=0) <= int(keys.get("MaxCPUsPerSocket", 8))
                assert "MaxMemPerCPU" not in keys or all(each.memory <= 300 * each.cpus.bit_count() for each in mine)
        rig.finish(min(rig.cluster.allocations))
    assert not rig.cluster.queue.classes_of


def leaves(**sizes):
    return {name: [f"{name}{at}" for at in range(count)] for name, count in sizes.items()}


def used(job):
    return "".join(node[0] for node in job.nodes)


TREE = leaves(p=4, q=2, r=3, s=3) | {"left": "pq", "right": "rs", "top": ["left", "right"]}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (size(1), "q"),
        (size(3), "rrr"),
        ({"ntasks": 7}, "pppp"),
        (size(6), "ppppqq"),
        (size(7), "pppprrr"),
        (size(9), "ppppqqrrr"),
        ({"min_nodes": 2, "max_nodes": 4}, "pppp"),
        ({"min_nodes": 2, "max_nodes": 9, "switches": 2}, "pppprrr"),
        (size(2) | {"nodelist": ("s2",)}, "ss"),
        (size(3) | {"nodelist": ("q0", "r0")}, "qqr"),
    ],
)
def test_a_job_goes_under_the_lowest_and_fewest_switches(request_, expected):
    assert used(submit(cluster(tree=TREE), **request_)) == expected


@settings(max_examples=sample_size(5), derandomize=True, deadline=None, phases=["generate"])
@given(st.lists(st.integers(0, 2), min_size=12, max_size=12), st.integers(1, 16))
def test_no_fewer_leaves_would_do(taken, tasks):
    rig, free = cluster(tree=leaves(p=4, q=2, r=3, s=3) | {"top": "pqrs"}), Counter()
    for name, count in zip(rig.cluster.node_table.nodes, taken, strict=True):
        free[name[0]] += 2 - count
        if count:
            submit(rig, nodelist=(name,), ntasks=count)
    enough = (n for n in range(1, 5) for some in combinations(free.values(), n) if sum(some) >= tasks)
    assert len(set(used(submit(rig, ntasks=tasks)))) == next(enough, 0)


def test_nodes_without_a_common_switch_never_share_a_job():
    rig = cluster(tree=leaves(p=2, q=3))
    assert submit(rig, **size(4)) == "Requested topology configuration is not available"
    assert used(submit(rig, exclusive="NODE", min_nodes=1, max_nodes=2, nodelist=("q0",))) == "qq"
    assert submit(rig, **size(3)).reason == "Resources"


@pytest.mark.parametrize(("asked", "nodes", "wait"), [(None, 4, 40), (20, 4, 20), (HOUR, 5, 40)])
def test_a_job_holds_out_for_its_switches_for_a_while(asked, nodes, wait):
    rig = cluster(tree=TREE, scheduler_parameters=("max_switch_wait=40",))
    submit(rig, nodelist=("p0",), ntasks=2)
    job = submit(rig, switches=1, spec={"switch_wait": asked}, **size(nodes))
    assert job.reason == "Resources"
    rig.reconfigure()
    rig.wait(60)
    assert job.start_time == job.submit_time + wait


def test_a_job_that_holds_out_is_planned_under_one_switch():
    rig = cluster(tree=TREE)
    first = submit(rig, nodelist=("p0",), ntasks=2, spec={"time_limit": 60})
    job = submit(rig, switches=1, exclusive="NODE", **size(4))
    assert used(submit(rig, **size(3))) == "rrr"
    rig.finish(first.id)
    assert used(job) == "pppp"
