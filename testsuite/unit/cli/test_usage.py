"""batchyard usage, over a history that the tests make up."""

import csv
import json
import time
from decimal import Decimal

import pytest

from batchyard.cli.entry import run
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.values.times import format_time
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, Resources
from batchyard.sched.model.step import Step, StepSpec
from batchyard.sched.model.usage import task_usage

HOUR, GIB = 3600, 1 << 30
THEN = int(time.time()) - 100 * HOUR
TWO = GresAllocation("gpu", count=2, indexes=(0, 1))
HALF = GresAllocation("gpu", count=Decimal("0.5"), indexes=(0,), fractions=((0, Decimal("0.5"), 1),))
SHARD = GresAllocation("shard", count=1, indexes=(0,), fractions=((0, 1, 4), (1, 0, 4)))


class History:
    """Each run has 4 CPUs and 8 GiB, and is a page of its own. Times are hours after THEN."""

    def __init__(self):
        self.pages = []

    def job(self, id, user, start, end, *gres, wait=0, run=0, **spec):
        placement = (NodeAllocation("n1", 1, Resources(Bits(0b1111), 8192), gres),)
        start, end = THEN + start * HOUR, end and THEN + end * HOUR
        job = Job(id, JobSpec(**spec), Identity(1, 1, name=user), start - wait, run=run, placement=placement)
        job.state, job.start_time, job.end_time = JobState.COMPLETED if end else JobState.RUNNING, start, end
        self.pages.append(JobsReply([job], []))

    def step(self, start, end, **used):
        job, steps = self.pages[-1].jobs[0], self.pages[-1].steps
        step = Step(job.id, job.run, len(steps), StepSpec(), job.placement, THEN + start * HOUR)
        step.end_time, step.usage = THEN + end * HOUR, task_usage("n1", 0, used)
        steps.append(step)


@pytest.fixture
def history(monkeypatch):
    made = History()
    monkeypatch.setattr(RpcClient, "history_pages", lambda *_: made.pages)
    monkeypatch.setattr(RpcClient, "list_jobs", lambda *_: JobsReply([], []))  # no job has the name that is asked for
    monkeypatch.setenv("COLUMNS", "80")
    return made


@pytest.fixture
def usage(capsys):
    def output(*arguments, status=0):
        assert run("batchyard", ["usage", *arguments]) == status
        return capsys.readouterr()[bool(status)]

    return output


def figures(text, *names):
    return [tuple(row[name] for name in names) for row in json.loads(text)]


def test_shares_count_as_their_fraction(history, usage):
    history.job(1, "u1", 0, 2, HALF, wait=60, account="vision")
    history.job(2, "u2", 0, 2, TWO, wait=10, account="vision")
    history.job(3, "u1", 0, 4, SHARD, wait=180, account="speech")
    waits = "mean_wait_seconds", "longest_wait_seconds"
    assert figures(usage("--json"), "user", "jobs", "gpu_hours", "cpu_hours", *waits) == [
        ("u2", 1, 4, 8, 10, 10),
        ("u1", 2, 2, 24, 120, 180),
    ]
    assert figures(usage("--json", "--by=account"), "account", "gpu_hours") == [("vision", 5), ("speech", 1)]
    assert figures(usage("--json", "--by=job", "-A", "Vision", "-n1"), "job") == [("2",)]


def test_only_the_part_within_the_period_counts(history, usage):
    history.job(1, "u1", 0, 10, TWO, wait=60)
    history.step(0, 10, cpu=10 * HOUR * 1000)
    history.job(2, "u1", 30, 40, TWO)
    period = "-S", format_time(THEN + 8 * HOUR), "-E", format_time(THEN + 20 * HOUR)
    assert figures(usage("--json", *period), "jobs", "gpu_hours", "cpu_efficiency", "mean_wait_seconds") == [
        (1, 4, 0.25, None)
    ]


def test_the_runs_of_a_requeued_job_are_one_job(history, usage):
    history.job(1, "u1", 0, 1, TWO)
    history.job(1, "u1", 2, 4, TWO, run=1)
    assert figures(usage("--json", "1"), "job", "jobs", "gpu_hours") == [("1", 1, 6)]


def test_the_memory_of_steps_adds_up_while_they_overlap(history, usage):
    history.job(1, "u1", 0, 3)
    for start, end, gib in ((0, 3, 1), (0, 1, 2), (1, 2, 3)):
        history.step(start, end, cpu=0, rss=gib * GIB)
    assert figures(usage("--json"), "memory_efficiency", "cpu_efficiency") == [(0.5, 0)]


def test_what_was_not_measured_is_unknown_and_lowers_no_efficiency(history, usage):
    history.job(1, "u1", 0, 1, TWO)
    history.step(0, 1, cpu=HOUR * 1000, rss=GIB, gputime=HOUR * 1000)
    history.job(2, "u1", 0, 3, TWO)
    history.step(0, 3, cpu=3 * HOUR * 1000, rss=GIB)
    history.job(3, "lost", 0, 2, TWO)
    history.step(0, 1, cpu=5, rss=GIB, gputime=5)
    history.step(0, 2)
    history.job(4, "running", 99.5, 0)
    assert figures(usage("--json"), "user", "cpu_efficiency", "gpu_efficiency", "gpu_measured") == [
        ("u1", 0.25, 0.5, 0.25),
        ("lost", None, None, 0),
        ("running", None, None, None),
    ]
    rows = [[word for word in line.split() if word[0] not in "■·"] for line in usage().splitlines()[3:7]]
    assert [[row[0], *row[-3:]] for row in rows] == [
        ["u1", "25%", "12%", "~50%"],
        ["lost", "?", "?", "?"],
        ["running", "?", "?", "-"],
        ["total", "25%", "12%", "~50%"],
    ]


def test_a_name_stays_text(history, usage):
    history.job(1, "u1", 0, 1, name="=[b]\x1b,")
    assert next(csv.DictReader(usage("--csv", "1").splitlines()))["name"] == "'=[b]\\x1b,"
    assert figures(usage("--json", "1"), "name") == [("=[b]\x1b,",)]
    assert "=[b]\\x1b," in usage("1") and " \n" not in usage("1")


def test_an_empty_period_is_no_error(history, usage):
    assert usage().startswith("No job ran from ")
    assert json.loads(usage("--json")) == []
    assert usage("--csv").startswith("user,jobs,gpu_hours,")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("7", "there is no job 7"),
        ("1_3 1_9", "there is no job 1_9"),
        ("7x", "error: Invalid job id 7x"),
        ("x", "you have no job named x"),
        (",", "no job is named"),
        ("7.0", "whole jobs"),
        ("--csv --json", "choose one"),
        ("-S soon", "'soon' is not a time"),
        ("-S now -E now-1day", "after its end"),
    ],
)
def test_bad_input_gets_one_line(history, usage, arguments, complaint):
    history.job(1, "u1", 0, 1)
    history.pages[0].jobs[0].array_id, history.pages[0].jobs[0].task_id = 1, 3
    (line,) = usage(*arguments.split(), status=1).splitlines()
    assert complaint in line
