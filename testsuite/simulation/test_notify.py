"""When the core has a `--notify` message sent."""

from functools import partial

import pytest
from simulation.accounting_rig import gpu
from simulation.test_dependencies import FAILURE, DependencyRig

from batchyard.sched.model import events, node_reports
from batchyard.sched.model.job import JobRef
from batchyard.sched.model.retry import RetryPolicy
from batchyard.sched.model.summary import IDLE_GPU_SECONDS
from batchyard.sched.model.telemetry import GpuUtilization


class NotifyRig(DependencyRig):
    def __init__(self):
        self.sent = []
        super().__init__()

    def observe(self, effect):
        if isinstance(effect, events.SendNotification):
            self.sent.append((effect.about, effect.title))

    def measure(self, *idle_since):
        use = tuple(GpuUtilization(device, idle_since=since) for device, since in enumerate(idle_since))
        self.handle(node_reports.GpuUtilizationMeasured("a", use))


def test_an_array_gets_one_message_after_its_last_retry():
    rig = NotifyRig()
    sweep = rig.add(array="0-3", name="sweep", notify=True, retry=RetryPolicy(1))
    rig.finish(rig.add())
    rig.end_jobs(sweep, FAILURE)
    rig.wait(4)
    rig.end_jobs(f"{sweep}_0-2")
    assert not rig.sent
    rig.end_jobs(sweep, FAILURE)
    assert rig.sent == [(JobRef(sweep), f"Array {sweep} (sweep) has ended: not all of its tasks have completed")]


def test_a_job_that_can_never_start_gets_one_message():
    rig = NotifyRig()
    parent = rig.add()
    rig.add(f"afterok:{parent}", name="waits", notify=True)
    rig.add(f"afterok:{parent}", name="killed", notify=True, kill_on_invalid_dependency=True)
    rig.finish(parent, FAILURE)
    rig.restart()
    assert [title for _, title in rig.sent] == [
        "Job 2 (waits) cannot start: its dependency can never be met",
        "Job 3 (killed) has ended: CANCELLED",
    ]


@pytest.mark.parametrize("failure_comes_last", [False, True])
def test_an_array_gets_one_message_when_only_tasks_that_can_never_start_are_left(failure_comes_last):
    rig = NotifyRig()
    parent = rig.add(array="0-3")
    paired = rig.add(f"aftercorr:{parent}", array="0-3", name="paired", notify=True)
    rig.end_jobs(f"{parent}_0", FAILURE)
    rig.end_jobs(f"{parent}_1")
    rig.restart()
    ends = [partial(rig.end_jobs, paired), partial(rig.end_jobs, parent, FAILURE)]
    for end in ends if failure_comes_last else reversed(ends):
        assert not rig.sent
        end()
    rig.restart()
    rig.cancel(f"{paired}_2")
    title = f"Array {paired} (paired) cannot go on: its pending tasks' dependency can never be met"
    assert rig.sent == [(JobRef(paired), title)]


def test_only_a_long_idle_spell_of_its_own_gpu_is_reported_and_only_once():
    rig = NotifyRig()
    rig.measure(rig.now - 10**5, rig.now - 10**5)  # idleness from before the job does not count
    job = rig.add(name="train", notify=True, nodelist=("a",), gres_per_node=gpu(1))
    (held,) = rig.cluster.jobs[job].placement[0].gres[0].indexes
    rig.wait(IDLE_GPU_SECONDS - 1)
    rig.measure(*(0 if device == held else 1 for device in range(4)))
    rig.wait(2 * IDLE_GPU_SECONDS + 7)
    rig.measure(*[rig.now] * 4)
    rig.wait(IDLE_GPU_SECONDS - 1)
    assert not rig.sent
    rig.wait(1)
    assert rig.sent == [(JobRef(job), f"Job {job} (train) has held a GPU idle for 30 minutes")]
    rig.restart()
    rig.measure(*[1] * 4)
    rig.wait(2 * IDLE_GPU_SECONDS)
    assert len(rig.sent) == 1


def test_an_array_of_idle_tasks_is_reported_once():
    rig = NotifyRig()
    rig.add(array="0-2", notify=True, nodelist=("a",), gres_per_node=gpu(1))
    rig.measure(*[rig.now] * 4)
    rig.wait(2 * IDLE_GPU_SECONDS)
    assert len(rig.sent) == 1
