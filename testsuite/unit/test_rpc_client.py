"""When a command on a personal cluster repeats an RPC. The test plays the controller, to time the disconnection."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from batchyard.client import rpc_client
from batchyard.client.transport.channel import encode_frame, listen
from batchyard.client.transport.local_rpc import RpcResponse, Unreachable
from batchyard.conf.location import socket_name
from batchyard.sched.model.calls import Ping
from batchyard.sched.model.replies import Done


@pytest.fixture
def client(tmp_path, monkeypatch):
    conf = tmp_path / "slurm.conf"
    conf.touch()
    monkeypatch.setattr(rpc_client, "find_conf", lambda: str(conf))
    monkeypatch.setattr(rpc_client, "named_conf", lambda: None)
    return rpc_client.RpcClient()


@pytest.fixture
def controller(client):
    with listen("\0" + socket_name(client.conf)) as listener:
        listener.settimeout(30)
        yield listener


def test_an_rpc_that_a_reloading_controller_dropped_is_made_again(client, controller):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.call, Ping(), Done)
        with controller.accept()[0] as dropped:
            request = dropped.recv(4096)
        with controller.accept()[0] as repeated:
            assert repeated.recv(4096) == request
            repeated.sendall(encode_frame(RpcResponse(Done())))
        assert answer.result() == Done()


def test_a_personal_controller_that_has_gone_is_not_waited_for(client, controller, monkeypatch):
    waits = []
    monkeypatch.setattr(rpc_client.time, "sleep", waits.append)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.call, Ping(), Done)
        with controller.accept()[0]:
            controller.close()
        with pytest.raises(Unreachable) as raised:
            answer.result()
    assert "no daemon of" in raised.value.detail
    assert len(waits) <= 1
