"""The PMI server of srun, and the process mapping that it gives to MPICH."""

import re
from itertools import cycle, islice

from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.cli.srun.pmi import PmiServer, process_mapping


def ranks_by_node(nodes):
    return tuple(tuple(rank for rank, at in enumerate(nodes) if at == node) for node in range(max(nodes) + 1))


def read(mapping, size):
    """As MPICH does: the blocks repeat until every rank has a node."""
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", mapping)]
    nodes = [first + offset for first, count, tasks in blocks for offset in range(count) for _ in range(tasks)]
    return list(islice(cycle(nodes), size))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 3000))
def test_a_repeating_layout_of_any_size_has_a_mapping_that_fits(pattern, size):
    nodes = list(islice(cycle(pattern), size))
    mapping = process_mapping(ranks_by_node(nodes))
    assert len(f"cmd=get_result rc=0 value={mapping}\n") < 1024
    assert read(mapping, size) == nodes


def test_a_long_layout_that_does_not_repeat_has_none():
    assert process_mapping(ranks_by_node([0, 1, 2] * 150 + [0, 1] * 150)) is None


class Ranks:
    """Three ranks on two nodes."""

    def __init__(self):
        self.heard, self.aborted = [], []
        self.server = PmiServer("7.0", ((0, 1), (2,)), lambda *sent: self.heard.append(sent), self.aborted.append)

    def say(self, rank, text):
        """Sends a byte at a time, as a socket may. Returns the replies, by rank."""
        self.heard.clear()
        for byte in text.encode():
            self.server.receive(rank, bytes([byte]))
        return {rank: data.decode() for rank, data in self.heard}

    def say2(self, rank, text):
        replies = self.say(rank, f"{len(text):<6}{text}")
        assert all(int(reply[:6]) == len(reply) - 6 for reply in replies.values())
        return {rank: reply[6:] for rank, reply in replies.items()}


def test_pmi_1():
    ranks = Ranks()
    assert ranks.say(0, "cmd=init pmi_version=1 pmi_subversion=1\n") == {
        0: "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n"
    }
    assert ranks.say(0, "cmd=get_my_kvsname\n") == {0: "cmd=my_kvsname rc=0 kvsname=7.0\n"}
    assert ranks.say(0, "cmd=put kvsname=7.0 key=k value=a=b\n") == {0: "cmd=put_result rc=0\n"}
    assert ranks.say(0, "cmd=barrier_in\n") == ranks.say(1, "cmd=barrier_in\n") == {}
    assert ranks.say(2, "cmd=barrier_in\n") == dict.fromkeys(range(3), "cmd=barrier_out rc=0\n")
    assert ranks.say(2, "cmd=get kvsname=7.0 key=k\n") == {2: "cmd=get_result rc=0 value=a=b\n"}
    assert ranks.say(2, "cmd=get kvsname=7.0 key=other\n") == {2: "cmd=get_result rc=1\n"}
    assert ranks.say(0, "cmd=finalize\n") == {0: "cmd=finalize_ack rc=0\n"}
    assert ranks.say(1, "cmd=abort exitcode=3\n") == {}
    assert ranks.aborted == ["task 1 aborted the MPI job"]
    assert not any(map(ranks.server.is_initialized, range(3)))


def test_pmi_2():
    ranks = Ranks()
    for rank in range(3):
        assert "pmi_version=2" in ranks.say(rank, "cmd=init pmi_version=2 pmi_subversion=0\n")[rank]
    assert "rank=2;size=3;" in ranks.say2(2, "cmd=fullinit;pmirank=2;")[2]
    assert ranks.say2(0, "cmd=kvs-put;key=k;value=a;;b;") == {0: "cmd=kvs-put-response;rc=0;"}
    assert ranks.say2(2, "cmd=kvs-get;thrid=9;key=k;") == {
        2: "cmd=kvs-get-response;thrid=9;rc=0;found=TRUE;value=a;;b;"
    }
    assert ranks.say2(1, "cmd=info-getnodeattr;key=n;wait=TRUE;") == {}
    assert ranks.say2(0, "cmd=info-putnodeattr;key=n;value=v;")[1].endswith("found=TRUE;value=v;")
    assert ranks.say2(2, "cmd=info-getnodeattr;key=n;wait=FALSE;")[2].endswith("found=FALSE;")


def test_pmi_s_map_of_the_ranks():
    assert process_mapping(((0, 1), (2, 3), (4,))) == "(vector,(0,2,2),(2,1,1))"
    assert process_mapping(((0, 2), (1, 3))) == "(vector,(0,2,1),(0,2,1))"
