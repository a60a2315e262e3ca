"""Block topology, --segment and --exclusive=topo under a simulated clock."""

from collections import Counter
from itertools import product
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.rig import Rig
from simulation.test_partitions import size, submit

from batchyard.conf.records import Hardware, NodeConf, PartitionConf, TopologyConf, TopologyUnit
from batchyard.sched.lifecycle.node_transitions import node_state
from batchyard.sched.model import calls
from batchyard.sched.model.job import JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.scheduler.queued_reasons import with_reasons

NOT_AVAILABLE = "Requested node configuration is not available"


def cluster(block_sizes=(4, 8, 16), **partition):
    """Blocks p, q, r and s of four nodes with two CPUs, and the node z0 in none. The partition `flat` ignores them."""
    rig = Rig(node_timeout=0)
    blocks = tuple(TopologyUnit("block", name, tuple(f"{name}{n}" for n in range(4))) for name in "pqrs")
    names = (*(node for block in blocks for node in block.nodes), "z0")
    rig.config = replace(
        rig.config,
        nodes=tuple(NodeConf(name, name, name, hardware=Hardware(2, 1, 1, 2)) for name in names),
        partitions=(
            PartitionConf("main", names, default=True, **partition),
            PartitionConf("flat", names, topology="flat"),
        ),
        topologies=(TopologyConf("racks", "block", blocks, block_sizes), TopologyConf("flat", cluster_default=False)),
    )
    rig.reconfigure()
    for name in names:
        rig.register(name)
    return rig


def occupy(rig, *names, seconds=0):
    return [submit(rig, "flat", nodelist=(name,), ntasks=2, spec={"time_limit": seconds}) for name in names]


def blocks_of(job):
    return job if isinstance(job, str) else "".join(name[0] for name in job.nodes)


def reason(rig, job):
    return with_reasons(rig.cluster, [job])[0].reason


@pytest.mark.parametrize(
    ("busy", "request_", "expected"),
    [
        ("r0", size(1), "r"),
        ("r0 s0 s1", size(3), "rrr"),
        ("s0 s1", size(5), "rrrrs"),
        ("", {"ntasks": 12}, "ppppqq"),
        ("p0 q0", size(9), "prrrrssss"),
        ("p0 q0 r0 s0", {"min_nodes": 2, "max_nodes": 4}, "ppp"),
        ("", size(2) | {"nodelist": ("s2",)}, "ss"),
        ("", size(2) | {"nodelist": ("p0", "q0")}, NOT_AVAILABLE),
        ("", {"nodelist": ("block{q}",)}, "qqqq"),
        ("", size(1) | {"exclude": ("blockwith{p2}",)}, "q"),
        ("", {"nodelist": ("z0",)}, "z"),
        ("", size(17), NOT_AVAILABLE),
        ("", size(4) | {"segment_size": 2}, "pppp"),
        ("", size(4) | {"segment_size": 2, "spread_segments": True}, "ppqq"),
        ("", {"ntasks": 10, "segment_size": 3}, "pppqqq"),
        ("q0 q1", size(6) | {"segment_size": 3}, "ppprrr"),
        ("q0 q1", size(6) | {"segment_size": 3, "consolidate_segments": True}, "rrrsss"),
        ("", size(4) | {"segment_size": 2, "nodelist": ("p0", "p1")}, NOT_AVAILABLE),
        ("", size(15) | {"segment_size": 3}, NOT_AVAILABLE),
        ("", {"min_nodes": 5, "max_nodes": 16, "segment_size": 5}, "ppppqrrrrs"),
    ],
)
def test_a_job_gets_the_fullest_blocks_that_its_size_allows(busy, request_, expected):
    rig = cluster()
    occupy(rig, *busy.split())
    assert blocks_of(submit(rig, **request_)) == expected


def keeps_the_rule(counts):
    """For the numbers of nodes that one segment has in each of the four base blocks."""
    total = sum(counts)
    if total <= 4:
        return max(counts) == total
    if total <= 8:
        return total in (sum(counts[:2]), sum(counts[2:]))
    return True


@settings(max_examples=sample_size(12), derandomize=True, deadline=None, phases=["generate"])
@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(2, 10), st.integers(0, 4))
def test_a_job_starts_exactly_when_some_choice_of_nodes_keeps_the_rule(busy, nodes, segment_size):
    rig = cluster()
    occupy(rig, *(f"{name}{n}" for name, count in zip("pqrs", busy, strict=True) for n in range(count)))
    segments = ceil(nodes / segment_size) if segment_size else 1
    nodes = segments * segment_size or nodes

    def is_legal(counts):
        if sum(counts) != nodes:
            return False
        return all(count % segment_size == 0 for count in counts) if segment_size else keeps_the_rule(counts)

    job = submit(rig, segment_size=segment_size, **size(nodes))
    can_start = any(map(is_legal, product(*(range(5 - count) for count in busy))))
    assert (job.state is JobState.RUNNING) == can_start
    if can_start:
        assert is_legal([Counter(blocks_of(job))[name] for name in "pqrs"])


def test_a_job_waits_for_a_block_and_says_so():
    rig = cluster()
    first, *_ = occupy(rig, "q0", "p0", "r0", "s0", seconds=600)
    job = submit(rig, **size(4))
    assert reason(rig, job) == "No suitable topology unit found"
    rig.finish(first.id)
    assert blocks_of(job) == "qqqq"


def test_a_node_can_be_moved_to_another_block():
    rig = cluster(block_sizes=(4,))
    rig.call(calls.UpdateNodes(("z0",), topology="racks:s"))
    rig.restart()
    (refusal,) = rig.call(calls.UpdateNodes(("z0",), topology="racks:nowhere"))
    assert refusal.detail == "topology racks has no block nowhere"
    assert rig.cluster.node_table.topology_confs[0].units[3].nodes == ("s0", "s1", "s2", "s3", "z0")


def test_an_exclusive_job_has_its_block_alone_against_every_partition():
    rig = cluster()
    occupy(rig, "p0")
    job = submit(rig, exclusive="TOPO")
    assert blocks_of(job) == "q" and job.placement[0].cpu_count == 1
    assert node_state(rig.cluster, rig.cluster.node_table.nodes["q1"]) == ("IDLE", "BLOCKED")
    (neighbour,) = occupy(rig, "q1")
    assert neighbour.state is JobState.PENDING
    rig.finish(job.id)
    assert neighbour.state is JobState.RUNNING


def test_backfill_keeps_the_whole_block_for_an_exclusive_job():
    rig = cluster()
    (first,) = occupy(rig, "p0", seconds=600)
    job = submit(rig, exclusive="TOPO", nodelist=("p1",))
    (too_long,) = occupy(rig, "p2", seconds=3600)
    (short,) = occupy(rig, "p3", seconds=60)
    rig.wait(5)
    assert (job.state, too_long.state, short.state) == (JobState.PENDING, JobState.PENDING, JobState.RUNNING)
    rig.finish(short.id)
    rig.finish(first.id)
    assert (job.state, too_long.state) == (JobState.RUNNING, JobState.PENDING)


def test_a_job_behind_an_exclusive_one_is_planned_for_its_end():
    rig = cluster(exclusive="TOPO")
    job = submit(rig, nodelist=("p0",), spec={"time_limit": 600})
    assert job.placement[0].cpu_count == 2
    (neighbour,) = occupy(rig, "p1")
    (expected,) = rig.call(calls.ListExpectedStarts())
    assert [(each.job, each.start_time) for each in expected.starts] == [(neighbour.id, rig.cluster.latest_end(job))]


def test_ranks_and_steps_follow_the_blocks_and_not_the_names():
    rig = cluster(block_sizes=(4,))
    rig.call(calls.UpdateNodes(("p0", "p1"), topology="racks:q"))
    rig.call(calls.UpdateNodes(("q0", "q1"), topology="racks:p"))
    job = submit(rig, nodelist=tuple(f"{name}{n}" for name in "pq" for n in range(4)))

    def nodes_by_rank(count):
        spec = StepSpec(request=ResourceRequest(**size(count)), overlap=True)
        (update,) = rig.call(calls.CreateStep(rig.token(), job.id, spec))
        return " ".join(node for _, node in sorted(zip(update.step.ranks, update.step.nodes, strict=True)))

    assert nodes_by_rank(8) == "p2 p3 q0 q1 p0 p1 q2 q3"
    assert [nodes_by_rank(3), nodes_by_rank(3)] == ["p0 p1 q2", "p2 p3 q0"]
    address = rig.cluster.node_table.default_topology.addresses(["q0"])["q0"]
    assert list(address.variables("q0").values()) == ["p.q0", "block.node"]


@pytest.mark.parametrize(
    ("victim", "preemptor"),
    [
        ({"nodelist": ("p0",), "exclusive": "TOPO"}, {"nodelist": ("p1", "p2")}),
        ({"nodelist": ("p0",)}, {"nodelist": ("p1", "p2"), "exclusive": "TOPO"}),
        ({"nodelist": ("p0",), "ntasks": 2}, size(4) | {"exclude": ("block{r}", "block{s}", "q3")}),
    ],
)
def test_preemption_frees_a_block_and_spares_the_jobs_in_others(victim, preemptor):
    rig = cluster()
    low = PartitionConf("low", rig.config.partitions[0].nodes, priority_tier=0, preempt_mode=("cancel",))
    conf_settings = replace(rig.config.settings, preempt_type="partition_prio", preempt_mode=("cancel",))
    rig.config = replace(rig.config, settings=conf_settings, partitions=(*rig.config.partitions, low))
    rig.reconfigure()
    bystander = submit(rig, "low", nodelist=("q0",), ntasks=2)
    in_the_way = submit(rig, "low", **victim)
    job = submit(rig, **preemptor)
    rig.finish(in_the_way.id)
    assert (job.state, in_the_way.state, bystander.state) == (JobState.RUNNING, JobState.PREEMPTED, JobState.RUNNING)


def test_each_component_of_a_heterogeneous_job_keeps_the_rule():
    rig = cluster()
    first = JobSpec(request=ResourceRequest(exclusive="TOPO"))
    second = JobSpec(request=ResourceRequest(**size(3)))
    (answer,) = rig.call(calls.SubmitJob(rig.token(), first, (second,)))
    components = rig.cluster.components_of(rig.cluster.jobs[answer.job])
    assert sorted(map(blocks_of, components), key=len) in (["p", "qqq"], ["q", "ppp"])
