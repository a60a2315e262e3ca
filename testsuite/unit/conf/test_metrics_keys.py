"""The conf says why metrics that were asked for are not served."""

import pytest

from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError

BASE = "ClusterName=x\nSlurmctldHost=localhost\nNodeName=a\nPartitionName=p Nodes=a\nMetricsType=metrics/openmetrics\n"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("PrivateData=none", None),
        ("PrivateData=jobs\nMetricsParameters=ignore_private_data", None),
        ("SlurmctldPort=0\nMetricsType=none", None),
        ("SlurmctldPort=0", "SlurmctldPort is 0"),
        ("CommunicationParameters=disable_http", "disable_http"),
        ("PrivateData=usage", "PrivateData needs JWT"),
        ("SlurmctldParameters=owner_only", "owner_only needs JWT"),
        ("MetricsAuthUsers=ann\nMetricsParameters=ignore_private_data", "MetricsAuthUsers needs JWT"),
    ],
)
def test_a_warning_names_the_cause(tmp_path, lines, cause):
    (tmp_path / "slurm.conf").write_text(BASE + lines)
    warnings = list(map(str, load(str(tmp_path / "slurm.conf")).warnings))
    assert [cause in each for each in warnings] == [True] * bool(cause)


@pytest.mark.parametrize("line", ["MetricsType=metrics/statsd", "MetricsParameters=ignore_private"])
def test_an_unknown_value_is_an_error(tmp_path, line):
    (tmp_path / "slurm.conf").write_text(BASE + line)
    with pytest.raises(ConfError, match="is not known"):
        load(str(tmp_path / "slurm.conf"))
