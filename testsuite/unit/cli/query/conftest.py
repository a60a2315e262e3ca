"""A fake controller, and the commands run against it in this process."""

import time
from dataclasses import dataclass, field

import pytest
from unit.cli.query.records import NOW, USAGE, job, node, started, step

from batchyard.cli import entry, sacct
from batchyard.cli.common import query
from batchyard.conf.records import Gres, PartitionConf, Settings
from batchyard.sched.model import replies
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.resources import GresAllocation, ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, PROLOG_STEP


@dataclass
class FakeController:
    """Answers every listing with all that it has, and records the RPCs."""

    capture: pytest.CaptureFixture
    job_records: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    nodes: list = field(default_factory=list)
    partitions: list = field(default_factory=lambda: [PartitionConf("main", default=True)])
    failures: tuple = ()
    rpcs: list = field(default_factory=list)
    errors: str = ""

    def list_jobs(self, call):
        self.rpcs.append(call)
        return replies.JobsReply(self.job_records, self.steps)

    def call(self, call, expected):
        self.rpcs.append(call)
        return {
            replies.NodesReply: replies.NodesReply(self.nodes, self.partitions),
            replies.ConfigReply: replies.ConfigReply("/c", Settings(cluster_name="yard"), (), (), 1, NOW),
            replies.JobErrors: replies.JobErrors(self.failures),
            replies.ExpectedStarts: replies.ExpectedStarts(
                [replies.ExpectedStart(2, NOW + 60, 1, ("n1", "n2"), "main")]
            ),
            replies.Done: replies.Done(),
        }[expected]

    def __call__(self, program, *argv, status=0):
        code = entry.run(program, list(argv))
        output, self.errors = self.capture.readouterr()
        assert code == status, self.errors
        return output.splitlines()

    def fields(self, *argv):
        return dict(word.split("=", 1) for word in " ".join(self("scontrol", *argv)).split() if "=" in word)


@pytest.fixture
def cluster(monkeypatch, capsys):
    controller = FakeController(capsys)
    monkeypatch.setattr(query, "RpcClient", lambda: controller)
    monkeypatch.setattr(sacct, "HistoryClient", lambda: controller)
    monkeypatch.setattr(time, "time", lambda: NOW)
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%s")
    return controller


@pytest.fixture
def busy_cluster(cluster):
    """A job with steps, an array with one task running, and a cancelled job."""
    cluster.job_records = [
        started(
            1,
            time_limit=600,
            spec={"request": ResourceRequest(ntasks=2, mem_per_cpu=1024, gres_per_node=(Gres("gpu"),))},
        ),
        job(2, array_id=2, pending_tasks=((1, 4, 1),), reason="JobArrayTaskLimit", spec={"array_throttle": 1}),
        started(3, array_id=2, task_id=0),
        started(4, state=JobState.CANCELLED, completing=True, cancelled_by=1000, end_time=NOW - 5, exit=Exit(0, 15)),
    ]
    cluster.steps = [step(1, 0, usage=USAGE), step(1, BATCH_STEP), step(1, PROLOG_STEP)]
    cluster.nodes = [node("n1", "MIXED", used_cpus=2, used_gres=(GresAllocation("gpu", "a100", 1, (1,)),))]
    return cluster
