"""What the RPC server remembers of the name service's answers."""

import os
import pwd

import pytest

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common import identities
from batchyard.daemon.common.identities import IdentityCache, PeerCredentials

ALICE = PeerCredentials(1000, 100, (100, 200))


class FakeNameService:
    """A name service whose entries a test changes, and the cache in front of it."""

    def __init__(self):
        self.names = {1000: "alice", 100: "users", 200: "lab"}
        self.asked = []
        self.loop = EventLoop()
        self.cache = IdentityCache(self.loop)

    def look_up(self, number):
        self.asked.append(number)
        return self.names[number]

    def identify(self, peer=ALICE):
        found = []
        self.cache.identify(peer, found.append)
        self.loop.run(until=lambda: not self.cache._waiting)
        return found[0]


@pytest.fixture
def service(monkeypatch):
    service = FakeNameService()
    monkeypatch.setattr(identities, "_DATABASES", dict.fromkeys(identities._DATABASES, service.look_up))
    return service


def test_a_name_is_asked_for_once(service):
    first = service.identify()
    assert (first.name, first.group_names) == ("alice", ("users", "lab"))
    assert service.identify() is first and service.asked == [1000, 100, 200]


def test_a_failed_look_up_is_repeated_for_the_next_rpc(service):
    del service.names[1000]
    assert service.identify().name == "1000"
    service.names[1000] = "alice"
    assert service.identify().name == "alice" and service.asked == [1000, 100, 200, 1000]


def test_an_old_name_serves_through_an_outage_and_until_it_is_renewed(service, monkeypatch):
    monkeypatch.setattr(identities, "_NAME_LIFETIME", -1)
    service.identify()
    del service.names[1000]
    assert [service.identify().name for _ in range(2)] == ["alice", "alice"]
    service.names[1000] = "alicia"
    service.identify()
    assert service.identify().name == "alicia"


def test_rpcs_that_wait_keep_their_order(service):
    order = []
    for number in range(5):
        service.cache.identify(ALICE, lambda _, number=number: order.append(number))
    service.loop.run(until=lambda: len(order) == 5)
    assert order == [0, 1, 2, 3, 4]


def test_groups_that_the_socket_cannot_tell_come_from_the_name_service(service):
    user = pwd.getpwuid(0)
    service.names[0] = user.pw_name
    assert service.identify(PeerCredentials(0, 7, None)).groups == tuple(os.getgrouplist(user.pw_name, 7))
