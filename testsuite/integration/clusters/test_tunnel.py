"""The tunnel that carries a step's streams between hosts, here over loopback."""

import gc
import os
import select
import socket

import pytest
import zmq
from msgspec.structs import replace

from batchyard.client.transport import tunnel
from batchyard.client.transport.channel import listen


@pytest.fixture
def offered():
    """srun's own socket, and how another host reaches it."""
    name = f"\0batchyard-test/{os.urandom(8).hex()}"
    with listen(name) as listener:
        listener.settimeout(60)
        yield listener, tunnel.start_tunnel_server(name, "127.0.0.1", None)


def test_a_peer_without_the_step_s_key_does_not_reach_srun(offered):
    listener, address = offered
    with socket.create_connection((address.address, address.port), timeout=60) as plain:
        plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48))  # ZeroMQ's greeting, without encryption
        assert len(plain.makefile("rb").read()) <= 64  # only the greeting in return, before it is cut off
    key, secret = zmq.curve_keypair()
    with tunnel.connect_to_tunnel(replace(address, client_key=key, client_secret=secret)) as stranger:
        stranger.settimeout(60)
        stranger.sendall(b"stranger")
        assert stranger.recv(1) == b""
    with tunnel.connect_to_tunnel(address) as supervisor:
        supervisor.sendall(b"supervisor")
        assert listener.accept()[0].recv(99) == b"supervisor"


def test_a_stalled_srun_holds_the_far_side_back_and_loses_nothing(offered):
    listener, address = offered
    with tunnel.connect_to_tunnel(address) as supervisor:
        supervisor.setblocking(False)
        sent = 0
        while sent < 64 << 20 and select.select([], [supervisor], [], 0.5)[1]:
            sent += supervisor.send(bytes(64 << 10))
        assert sent < 8 << 20
        supervisor.shutdown(socket.SHUT_WR)
        assert len(listener.accept()[0].makefile("rb").read()) == sent


def test_a_supervisor_gives_up_on_an_srun_that_it_cannot_reach(offered, monkeypatch):
    monkeypatch.setattr(tunnel, "_CONNECT_TIMEOUT", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with tunnel.connect_to_tunnel(replace(offered[1], port=closed.getsockname()[1])) as supervisor:
            supervisor.settimeout(60)
            assert supervisor.recv(1) == b""
    gc.collect()  # which must not wait on what an ended tunnel has left
