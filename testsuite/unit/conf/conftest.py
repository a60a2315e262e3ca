import pytest

from batchyard.conf.files.load import load

BASE = "ClusterName=Lab\nSlurmctldHost=head\nNodeName=zz\nPartitionName=all Nodes=ALL\n"


@pytest.fixture
def site(tmp_path):
    """Loads four good lines followed by the text, with other `.conf` files beside it. Bytes are the whole file."""

    def write_and_load(text="", **others):
        (tmp_path / "slurm.conf").write_bytes(text if isinstance(text, bytes) else (BASE + text).encode())
        for name, content in others.items():
            (tmp_path / f"{name}.conf").write_text(content)
        return load(str(tmp_path / "slurm.conf"))

    return write_and_load
