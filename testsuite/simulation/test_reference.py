"""The core against the reference scheduler: some seeds, and proof that the seeds can fail."""

import pytest
from sampling import sample_size
from simulation.reference.seeds import play

from batchyard.sched.scheduler import preempt
from batchyard.sched.scheduler.backfill import BackfillPlanner
from batchyard.sched.state.pending_queue import PendingQueue
from batchyard.sched.state.timeline import Timeline


@pytest.mark.parametrize("seed", [*range(sample_size(4)), 606, 4069, 4111])
def test_the_core_does_what_the_reference_would(seed):
    play(seed)


def _nothing(*_):
    return None


@pytest.mark.parametrize(
    ("owner", "name", "broken", "finding", "first_seed"),
    [
        (PendingQueue, "unblock", _nothing, "could start|could be backfilled", 0),
        (Timeline, "note_freed", _nothing, "could start|could be backfilled", 0),
        (BackfillPlanner, "add", _nothing, "which has no backfill reservation", 0),
        (preempt, "start_ready_nominees", lambda _: True, "has not started|waits for no victim", 17),
    ],
    ids=[
        "a blocked class never wakes",
        "freed resources go unseen",
        "no backfill reservations",
        "nominees are forgotten",
    ],
)
def test_the_seeds_notice_broken_logic(monkeypatch, owner, name, broken, finding, first_seed):
    """The search starts at a seed that has noticed it before, which saves time for as long as that one still does."""
    monkeypatch.setattr(owner, name, broken)
    findings = []
    for seed in range(first_seed, 100):
        try:
            play(seed)
        except AssertionError as error:  # what is broken may show in other ways too
            if any(words in str(error) for words in finding.split("|")):
                return
            findings.append(error)
    pytest.fail(f"only {findings}")
