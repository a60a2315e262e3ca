"""Following jobs: the controller's feed, the Python API, `batchyard logs` and `batchyard wait`."""

import pytest

import atf
from batchyard.client.cluster import Cluster as Connection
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
        Connection().call(ReadLog(2**63), Log)
