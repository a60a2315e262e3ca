"""One user's flood of a daemon's RPC server: the daemon stays small and within its descriptors, and serves others."""

import contextlib
import os
import re
import resource
import signal
import socket
from pathlib import Path

import pytest

import atf
from batchyard.client.rpc_client import RpcClient, new_token
from batchyard.client.transport.channel import FrameReader, connect, encode_frame
from batchyard.client.transport.codec import PROTOCOL, decoder, encode
from batchyard.client.transport.local_rpc import NODE_SOCKET_SUFFIX, RpcRequest, RpcResponse
from batchyard.client.transport.program import Program
from batchyard.conf.location import socket_name
from batchyard.sched.model import calls
from batchyard.sched.model.job import JobRef, JobSpec
from batchyard.sched.model.replies import Done, JobEnded, JobErrors, JobSubmitted, PayloadReply, Refused

DESCRIPTORS = 6000  # for each daemon
OTHER_UID = 61103
MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def setup():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < DESCRIPTORS:
        pytest.skip(f"needs {DESCRIPTORS} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    atf.require_config_parameter("MaxJobCount", 100_000)
    atf.cluster.current.write()
    atf.cluster.current.started = True
    atf.run_command(f"ulimit -n {DESCRIPTORS}; batchyard up --dir {atf.cluster_path}", fatal=True)
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class RpcSocket(contextlib.ExitStack):
    """Raw connections to the RPC socket of a node's daemon, or of the controller if the node is None."""

    def __init__(self, node):
        super().__init__()
        self.node = node
        self.address = "\0" + socket_name(os.environ["SLURM_CONF"]) + (NODE_SOCKET_SUFFIX if node else "")

    def open(self, data=b"", uid=None):
        os.seteuid(uid or os.getuid())
        try:
            sock = self.enter_context(connect(self.address))
        finally:
            os.seteuid(os.getuid())
        with contextlib.suppress(BlockingIOError, ConnectionError):  # as much as it will take
            sock.send(data, socket.MSG_DONTWAIT)
        sock.settimeout(60)
        return sock

    def call(self, rpc, uid=None):
        return answer(self.open(request(rpc), uid))

    def memory(self, field):
        """In MiB."""
        return (
            int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{atf.daemon_pid(self.node)}/status").read_text())[1]) >> 10
        )

    @contextlib.contextmanager
    def growing_at_most(self, mebibytes):
        Path(f"/proc/{atf.daemon_pid(self.node)}/clear_refs").write_text("5")  # forgets the peak
        before = self.memory("VmRSS")
        yield
        assert self.memory("VmHWM") - before < mebibytes


@pytest.fixture(params=[None, "node1"], ids=["controller", "node"])
def server(request):
    with RpcSocket(request.param) as server:
        yield server
    descriptors = f"/proc/{atf.daemon_pid(server.node)}/fd"
    atf.repeat_until(lambda: len(os.listdir(descriptors)) < 100, fatal=True)


def request(rpc, blobs=()):
    return encode_frame(RpcRequest(PROTOCOL, encode(rpc), blobs))


def answer(sock):
    frames = FrameReader(decoder(RpcResponse))
    while not (responses := frames.receive(sock)):
        pass
    return responses[0].answer


def held_job(script=b"#!/bin/sh\n"):
    return (
        RpcClient()
        .call(calls.SubmitJob(new_token(), JobSpec(hold=True)), JobSubmitted, (encode(Program()), b"", script))
        .job
    )


def test_thousands_of_one_user_s_commands_may_wait(server):
    job = held_job()
    waiting = [server.open(request(calls.WaitForJob(job))) for _ in range(2000)]
    server.call(calls.KillJobs((JobRef(job),)))
    assert all(isinstance(answer(sock), JobEnded) for sock in waiting)


def test_waiting_commands_never_keep_their_user_from_ending_the_wait(server):
    job = held_job()
    waiting = []
    for _ in range(DESCRIPTORS // 2 // 100):  # a few at a time, so that only those that wait count
        waiting += [server.open(request(calls.WaitForJob(job))) for _ in range(100)]
        server.call(calls.Ping())
    assert "waiting on this host" in answer(server.open(request(calls.WaitForJob(job)))).detail
    assert server.call(calls.KillJobs((JobRef(job),))) == JobErrors()
    assert isinstance(answer(waiting[0]), JobEnded)


def test_many_large_requests_may_be_in_flight():
    submissions = [calls.SubmitJob(new_token(), JobSpec(hold=True)) for _ in range(64)]
    blobs = encode(Program()), b"A=" + b"x" * 2 * MIB, b"#!/bin/sh\n"
    with RpcSocket(None).growing_at_most(120):
        answers = RpcClient().call_each((rpc, blobs) for rpc in submissions)
    assert len({each.job for each in answers}) == 64


def test_too_many_connections_are_refused_in_words(server):
    with server.growing_at_most(20):
        idle = [server.open() for _ in range(DESCRIPTORS // 2)]
        assert answer(idle[-1]).message == "Too many connections"
    if os.getuid() == 0:
        assert server.call(calls.Ping(), OTHER_UID) == Done()
    if not server.node:
        assert "Too many connections" in atf.run_command_error("squeue", fatal=True, xfail=True)
    idle[0].sendall(request(calls.Ping()))
    assert answer(idle[0]) == Done()


def test_requests_that_never_end_take_little_memory(server):
    nearly = memoryview(request(calls.Ping(), (bytes(30 * MIB),)))[:-1]
    with server.growing_at_most(100):
        rests = {server.open(): nearly for _ in range(20)}
        for sock in rests:
            sock.setblocking(False)
        while sum(not rest for rest in rests.values()) < 2:
            for sock, rest in rests.items():
                with contextlib.suppress(BlockingIOError):
                    rests[sock] = rest[sock.send(rest) :]
        for length in range(500):
            server.open(nearly[: length % 8])
        assert server.call(calls.Ping()) == Done()
    assert sum(len(nearly) - len(rest) for rest in rests.values()) < 100 * MIB


def test_a_request_may_come_a_byte_at_a_time(server):
    sock = server.open()
    for byte in request(calls.Ping()):
        sock.send(bytes([byte]))
        server.call(calls.Ping())  # so the server has had its turn
    assert answer(sock) == Done()


def test_what_is_no_request_is_refused_in_words(server):
    for data, why in [
        (b"\xff" * 8, "32 MiB"),
        (b"GET / HTTP/1.0\r\n\r\n", "32 MiB"),
        (bytes(4), "not a request"),
        (encode_frame({"any": "thing"}), "not a request"),
        (request(calls.Ping(), (b"",) * 1000), "not a request"),
    ]:
        assert why in answer(server.open(data)).detail
    with pytest.raises(Refused, match="too large"):
        held_job(bytes(9 * MIB))


def test_a_payload_is_limited_as_a_whole():
    with pytest.raises(Refused) as raised:
        RpcClient().call(calls.SubmitJob(new_token(), JobSpec(hold=True)), JobSubmitted, (bytes(3 * MIB),) * 3)
    assert "6 MiB" in raised.value.detail


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be a second user")
def test_an_ordinary_user_s_request_is_limited():
    with RpcSocket(None) as server:
        sock = server.open(uid=OTHER_UID)
        sock.sendall(request(calls.ListJobHistory(tuple(range(10**6)))))
        assert "1 MiB" in answer(sock).detail


def test_a_command_may_name_more_jobs_than_fit_in_one_request():
    job = held_job()
    targets = JobRef(job), *map(JobRef, range(10**6, 10**6 + 12_000))
    failures = RpcClient().call(calls.KillJobs(targets), JobErrors).failures
    assert tuple(ref for ref, _ in failures) == targets[1:]
    for rpc in calls.ListJobs(calls.JobFilter(targets * 2)), calls.ListJobHistory(tuple(ref.id for ref in targets)):
        assert [each.id for each in RpcClient().list_jobs(rpc).jobs] == [job]


def test_a_job_that_came_with_part_of_a_payload_can_be_read():
    job = RpcClient().call(calls.SubmitJob(new_token(), JobSpec(hold=True)), JobSubmitted, (b"",)).job
    assert RpcClient().call(calls.ReadPayload(JobRef(job)), PayloadReply) == PayloadReply(b"", b"")


@pytest.mark.parametrize("server", [None], indirect=True)  # the same code as a node's, and quicker
def test_answers_that_are_never_read_take_bounded_memory(server):
    reading = request(calls.ReadPayload(JobRef(held_job(b"#!/bin/sh\n" + b"#" * 4 * MIB))))
    with server.growing_at_most(450):
        for _ in range(150):
            server.open(reading).recv(1)
    assert len(server.call(calls.ReadPayload(JobRef(held_job()))).script) == 10


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be a second user")
@pytest.mark.skipif(int(Path("/proc/sys/net/core/somaxconn").read_text()) < 4096, reason="needs a long backlog")
def test_a_flood_of_requests_is_overtaken_by_another_user_s(server):
    submission = calls.SubmitJob(b"", JobSpec(hold=True))
    pid = atf.daemon_pid(server.node)
    os.kill(pid, signal.SIGSTOP)  # so that all of the flood is there first
    try:
        flood = [server.open(request(submission)) for _ in range(2000)]
        latecomer = server.open(request(submission), OTHER_UID)
    finally:
        os.kill(pid, signal.SIGCONT)
    place = answer(latecomer).job
    assert sum(answer(sock).job < place for sock in flood) < 1000
