"""What a watcher of the cluster is sent, from the core's effects."""

from types import SimpleNamespace as Stub

import pytest
from simulation.accounting_rig import ANN, BOB, AccountingRig

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmctld.event_feed import MAX_WATCHERS_PER_USER, ClusterWatchers
from batchyard.sched.model.events import SaveJob
from batchyard.sched.model.feed import WatchCluster
from batchyard.sched.model.replies import JobsReply, Refused


class Watcher:
    def __init__(self, rig, user):
        self.user = user
        self.resume_token = b""
        self.sent = []
        streamer = Stub(stream=lambda _rpc_id, _rpc, parts: self.sent.extend(parts))
        rpcs = Stub(on_abandoned=lambda *_: None)
        self.server = ClusterWatchers(EventLoop(), Stub(core=rig.core, cluster=rig.core.cluster), rpcs, streamer)

    def read(self):
        """Whether it was sent everything, and the jobs."""
        self.server.watch(1, self.user, WatchCluster(self.resume_token))
        update, *parts = self.sent
        self.sent = []
        self.resume_token = update.resume_token
        return update.is_full, [job for part in parts if isinstance(part, JobsReply) for job in part.jobs]


def test_a_watcher_whose_rights_change_is_sent_everything_again():
    rig = AccountingRig("add account lab", "add user ann,bob Account=lab", private_data=("jobs",))
    own, other, watcher = rig.job(ANN), rig.job(BOB), Watcher(rig, ANN)
    assert watcher.read() == (True, [own])
    for command, seen in (
        ("modify user ann set AdminLevel=Operator", [own, other]),
        ("modify user ann set AdminLevel=None", [own]),
        ("add coordinator Account=lab Names=ann", [own, other]),
    ):
        rig.manage(command)
        assert watcher.read() == (True, seen)


def test_changed_jobs_come_with_their_reasons_and_only_to_those_who_may_see_them():
    rig = AccountingRig(private_data=("jobs",))
    watcher = Watcher(rig, ANN)
    watcher.read()
    jobs = [rig.job(owner, nodelist=("c",), ntasks=4) for owner in (BOB, ANN, ANN)]
    watcher.server.on_commit(list(map(SaveJob, jobs)))
    is_full, sent = watcher.read()
    assert not is_full and [(job.id, job.reason) for job in sent] == [(2, "Resources"), (3, "Priority")]


def test_one_user_s_waiting_watchers_are_limited():
    watcher = Watcher(AccountingRig(), ANN)
    for rpc_id in range(2, MAX_WATCHERS_PER_USER + 2):
        watcher.resume_token = b""
        watcher.read()
        watcher.server.watch(rpc_id, ANN, WatchCluster(watcher.resume_token))
    with pytest.raises(Refused, match="Too many"):
        watcher.read()
    watcher.server.watch(1, BOB, WatchCluster())
    assert watcher.sent
