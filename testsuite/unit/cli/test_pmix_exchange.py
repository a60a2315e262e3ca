"""srun's exchange between the PMIx servers of a step. Servers are known by their first ranks: 0, 2 and 3."""

from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.cli.srun.pmix import PmixExchange
from batchyard.client.transport import pmix_messages
from batchyard.client.transport.channel import encode_frame, frame_body
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.pmix_messages import DirectModex, PmixFence, PmixReply, RankConnected, RankFinalized
from batchyard.sched.model.step import StepLayout

LAYOUT = StepLayout(("a", "b", "a"), ((0, 1), (2,), (3,)))
decode = decoder(pmix_messages.ToPmixServer)


class Srun:
    def __init__(self):
        self.sent = []
        self.aborts = []
        self.exchange = PmixExchange(LAYOUT, self.record, self.aborts.append)

    def record(self, server, data):
        self.sent.append((server, decode(frame_body(data))))

    def receive(self, server, message):
        for byte in encode_frame(message):  # the stream may be cut anywhere
            self.exchange.receive(server, bytes([byte]))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.permutations([0, 0, 2, 2, 3, 3]))
def test_fences_over_the_same_ranks_complete_in_order_with_everyone_s_data(arrivals):
    srun = Srun()
    for index, server in enumerate(arrivals):
        request = arrivals[: index + 1].count(server)
        srun.receive(server, PmixFence(request, (), bytes([10 * request + server])))
    replies = {(server, reply.request): sorted(reply.data) for server, reply in srun.sent}
    assert replies == {(server, n): [10 * n, 10 * n + 2, 10 * n + 3] for server in (0, 2, 3) for n in (1, 2)}


def test_a_fence_over_some_ranks_waits_only_for_their_servers():
    srun = Srun()
    srun.receive(0, PmixFence(5, (1, 3), b"x"))
    assert srun.sent == []
    srun.receive(3, PmixFence(6, (1, 3), b"y"))
    assert srun.sent == [(0, PmixReply(5, data=b"xy")), (3, PmixReply(6, data=b"xy"))]


def test_a_request_for_a_rank_s_data_is_answered_even_if_its_server_ends():
    srun = Srun()
    srun.receive(2, DirectModex(8, rank=1))
    srun.receive(2, DirectModex(9, rank=3))
    [(first_owner, first), (second_owner, _)] = srun.sent
    assert (first_owner, second_owner) == (0, 3)
    srun.receive(0, PmixReply(first.request, data=b"address"))
    srun.exchange.on_ranks_ended([3])
    assert srun.sent[2:] == [(2, PmixReply(8, data=b"address")), (2, PmixReply(9, pmix_messages.PMIX_ERR_NOT_FOUND))]


def test_tasks_that_are_no_mpi_programs_may_end_in_any_order():
    srun = Srun()
    for rank in range(4):
        srun.exchange.on_ranks_ended([rank])
    assert srun.aborts == []


def test_a_rank_may_end_early_only_if_it_has_finalized():
    srun = Srun()
    for server, rank in (0, 0), (2, 2), (3, 3):
        srun.receive(server, RankConnected(rank))
    srun.receive(2, RankFinalized(1, 2))
    srun.exchange.on_ranks_ended([2])
    assert srun.aborts == []
    srun.exchange.on_ranks_ended([3])
    assert srun.aborts == ["task 3 ended without finalizing MPI, so the others cannot go on"]


def test_a_rank_that_ended_before_any_connected_is_missed_too():
    srun = Srun()
    srun.exchange.on_ranks_ended([1])
    srun.receive(3, RankConnected(3))
    assert srun.aborts == ["task 1 ended without finalizing MPI, so the others cannot go on"]
