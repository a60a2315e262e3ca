"""The allocator gives what was asked for, and refuses only what cannot be given."""

import itertools
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import sample_size
from simulation.rig import HARDWARE, requests

from batchyard.conf.records import Gres, Hardware
from batchyard.sched.allocator.failure import FitFailure, describe_failure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.model.bitmaps import Bits, set_bits
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import ResourceRequest, Resources

seeded = settings(max_examples=sample_size(200), derandomize=True, deadline=None)
loads = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 15), st.integers(0, 2000)), min_size=3, max_size=3)


def pools_under(load, first=()):
    pools = [NodeResources(name, index, NodeClass(hardware)) for index, (name, hardware) in enumerate(HARDWARE.items())]
    for pool, (cpus, devices, memory) in zip(pools, load, strict=True):
        pool.hold(1, Resources(Bits(cpus & pool.total.cpus), memory, Bits(devices & pool.total.devices)))
    return sorted(pools, key=lambda pool: pool.name not in first)


def count(share, item):
    return sum(held.count for held in share.gres if held.name == item.name and item.type in ("", held.type))


@seeded
@given(requests, loads, st.booleans(), st.booleans())
def test_a_placement_is_free_and_meets_the_request(request, load, by_core, pack):
    demand, pools = (
        ResolvedRequest(request, AllocationRules(by_core, True, pack=pack)),
        pools_under(load, request.nodelist),
    )
    placement = fit(demand, pools)
    if isinstance(placement, FitFailure):
        assert any(character.isdigit() for character in describe_failure(demand, placement, "here"))
        return
    nodes = {share.node for share in placement}
    assert set(request.nodelist) <= nodes and not nodes & set(request.exclude)
    assert len(nodes) <= (request.max_nodes or 3)
    assert not request.ntasks or sum(share.tasks for share in placement) == request.ntasks
    assert all(sum(count(share, item) for share in placement) >= item.count for item in request.gres_per_job)
    for share in placement:
        free, held = next(pool.free for pool in pools if pool.name == share.node), share.resources
        assert not held.cpus & ~free.cpus and not held.devices & ~free.devices and held.memory <= free.memory
        assert 1 <= share.tasks <= (request.ntasks_per_node or share.tasks)
        assert share.cpu_count >= (1 if request.overcommit else share.tasks) * (request.cpus_per_task or 1)
        assert share.cpu_count >= held.devices.bit_count() * request.cpus_per_gpu
        assert held.memory >= max(share.cpu_count * (request.mem_per_cpu or 0), request.mem_per_node or 0)
        assert all(count(share, item) == item.count for item in request.gres_per_node)
        assert all(count(share, item) == item.count * share.tasks for item in request.gres_per_task)
        assert not any(
            held.devices >> part.device & 1 or not free.devices >> part.device & 1 for part in held.fractions
        )
        used = [
            HARDWARE[share.node].devices[at] for at in (*set_bits(held.devices), *(p.device for p in held.fractions))
        ]
        assert all(device.memory >= request.gpu_memory for device in used) or not request.gres
        if request.gres_flags and share.node == "b" and used:
            assert {cpu // 4 for cpu in set_bits(held.cpus)} >= {device.index // 2 for device in used}
        if by_core and HARDWARE[share.node].threads_per_core == 2:
            assert (held.cpus & 0x55) << 1 == held.cpus & 0xAA


@seeded
@given(loads, st.integers(1, 3), st.integers(3, 12), st.integers(1, 3), st.integers(3, 7))
def test_it_agrees_with_trying_every_set_of_nodes(load, nodes, tasks, width, gpus):
    pools = pools_under(load)
    request = ResourceRequest(nodes, nodes, ntasks=tasks, cpus_per_task=width, gres_per_job=(Gres("gpu", "", gpus),))
    rooms = [(pool.free.cpus.bit_count() // width, pool.free.devices.bit_count()) for pool in pools]
    possible = any(
        sum(room[0] for room in chosen) >= tasks and sum(room[1] for room in chosen) >= gpus
        for chosen in itertools.combinations(filter(all, rooms), nodes)
    )
    assert isinstance(fit(ResolvedRequest(request, AllocationRules()), pools), FitFailure) != possible


def test_a_job_is_not_split_when_one_node_can_hold_it():
    pools = pools_under([(0, 0b0011, 0), (0, 0, 0), (0, 0, 0)])
    placement = fit(ResolvedRequest(ResourceRequest(gres_per_job=(Gres("gpu", "", 4),)), AllocationRules()), pools)
    assert [share.node for share in placement] == ["b"]


@seeded
@given(st.lists(st.tuples(st.integers(1, 10), st.booleans()), max_size=30))
def test_shares_are_exact_never_span_and_fill_shared_gpus_first(orders):
    pool = NodeResources("a", 0, NodeClass(Hardware(64, devices=HARDWARE["a"].devices)))
    tenths = {}  # by holder: the GPU, and how many
    for holder, (size, one_leaves) in enumerate(orders):
        if one_leaves and tenths:
            pool.release(gone := min(tenths))
            del tenths[gone]
        used = [sum(n for at, n in tenths.values() if at == gpu) for gpu in range(4)]
        request = ResourceRequest(gres_per_job=(Gres("gpu", "", Decimal(size) / 10),))
        placement = fit(ResolvedRequest(request, AllocationRules()), [pool])
        assert isinstance(placement, FitFailure) == (min(used) + size > 10)
        if not isinstance(placement, FitFailure):
            ((gpu,),) = (held.indexes for held in placement[0].gres)
            assert used[gpu] == max(each for each in used if each + size <= 10)
            pool.hold(holder, placement[0].resources)
            tenths[holder] = gpu, size
