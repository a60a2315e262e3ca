"""Following jobs: the controller's feed, the Python API, `batchyard logs` and `batchyard wait`."""

import pytest

import atf
from batchyard.client.cluster import Cluster as Connection
from batchyard.client.following import Mirror
from batchyard.client.wire.loop import Loop
from batchyard.sched.model.feed import Log, ReadLog
from batchyard.sched.model.replies import Refused


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(2, [("CPUs", 4), ("Gres", "gpu:2")])
    atf.require_slurm_running()


def test_a_task_s_log_begins_with_its_array_s_submission():
    array = atf.submit_job_sbatch("-W -a 0-1 --wrap true", fatal=True)
    for job in (array, array + 1):
        lines = Connection().call(ReadLog(job), Log).lines
        assert [line.text.split()[0] for line in lines] == ["submitted", "started", "COMPLETED"]
    with pytest.raises(Refused, match="Invalid job id"):
        Connection().call(ReadLog(2**62), Log)


def test_a_mirror_keeps_up_with_jobs_nodes_partitions_and_a_restart():
    loop = Loop()
    mirror = Mirror(Connection(), loop, list, interval=0)

    def until(condition):
        timer = loop.after(60, lambda: pytest.fail(f"the mirror has {mirror.jobs} and {mirror.nodes}"))
        loop.run(until=condition)
        timer.cancel()

    def reasons():
        return sorted(job.reason for job in mirror.jobs.values())

    until(lambda: len(mirror.nodes) == 2)
    array = atf.submit_job_sbatch("-a 0-9 -w node1 --gpus=2 --wrap 'sleep 600'", fatal=True)
    until(lambda: reasons() == ["None", "Resources"] and mirror.nodes["node1"].used_gres)
    assert mirror.jobs[array].pending_tasks == ((1, 9, 1),)
    atf.run_command("scontrol update nodename=node2 state=drain reason=fan", fatal=True)
    until(lambda: "DRAIN" in mirror.nodes["node2"].state)
    atf.run_command("scontrol create partitionname=extra nodes=node2", fatal=True)
    until(lambda: [each.name for each in mirror.partitions] == ["main", "extra"])
    atf.run_command("scontrol reconfigure", fatal=True)
    until(lambda: [each.name for each in mirror.partitions] == ["main"])
    atf.kill_daemon()
    until(lambda: not mirror.connected)
    atf.start_daemons()
    atf.run_command(f"scancel {array}; scontrol update nodename=node2 state=resume", fatal=True)
    until(lambda: not mirror.jobs and [node.state for node in mirror.nodes.values()] == [("IDLE",)] * 2)
    mirror.close()
