"""What a mirror is sent, from the core's effects."""

from types import SimpleNamespace as Stub

import pytest
from simulation.lab import ANN, BOB, Lab

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmctld.feed.mirrors import MAX_FOLLOWERS, Mirrors
from batchyard.sched.model.events import SaveJob
from batchyard.sched.model.feed import WatchCluster
from batchyard.sched.model.replies import JobsReply, Refused


class Follower:
    def __init__(self, lab, user):
        self.user, self.mark, self.sent = user, b"", []
        listings, callers = Stub(add=lambda _, __, parts: self.sent.extend(parts)), Stub(on_leave=lambda *_: None)
        self.mirrors = Mirrors(Stub(engine=lab, loop=EventLoop(), listings=listings, callers=callers))

    def read(self):
        """Whether it was sent everything, and the jobs."""
        self.mirrors.follow(1, self.user, WatchCluster(self.mark))
        (news, *parts), self.sent = self.sent, []
        self.mark = news.resume_token
        return news.is_full, [job for part in parts if isinstance(part, JobsReply) for job in part.jobs]


def test_a_follower_whose_rights_change_is_sent_everything_again():
    lab = Lab("add account lab", "add user ann,bob Account=lab", private_data=("jobs",))
    own, other, follower = lab.job(ANN), lab.job(BOB), Follower(lab, ANN)
    assert follower.read() == (True, [own])
    for command, seen in (
        ("modify user ann set AdminLevel=Operator", [own, other]),
        ("modify user ann set AdminLevel=None", [own]),
        ("add coordinator Account=lab Names=ann", [own, other]),
    ):
        lab.manage(command)
        assert follower.read() == (True, seen)


def test_changed_jobs_come_with_their_reasons_and_only_to_those_who_may_see_them():
    lab = Lab(private_data=("jobs",))
    follower = Follower(lab, ANN)
    follower.read()
    jobs = [lab.job(owner, nodelist=("c",), ntasks=4) for owner in (BOB, ANN, ANN)]
    follower.mirrors.committed(list(map(SaveJob, jobs)))
    whole, sent = follower.read()
    assert not whole and [(job.id, job.reason) for job in sent] == [(2, "Resources"), (3, "Priority")]


def test_one_user_s_waiting_followers_are_limited():
    follower = Follower(Lab(), ANN)
    for rpc_id in range(2, MAX_FOLLOWERS + 2):
        follower.mark = b""
        follower.read()
        follower.mirrors.follow(rpc_id, ANN, WatchCluster(follower.mark))
    with pytest.raises(Refused, match="Too many"):
        follower.read()
    follower.mirrors.follow(1, BOB, WatchCluster())
    assert follower.sent
