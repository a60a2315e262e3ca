"""Gives each test module its directories, its environment and, if it asks, its cluster."""

import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from atf import cluster, jobs

_CLEARED_VARIABLES = re.compile(
    r"SLURM|BATCHYARD_(CONF|STEP)|S(ACCT|ALLOC|BATCH|CANCEL|CONTROL|INFO|PRIO|QUEUE|RUN)_"
    r"|CUDA_|ROCR_|HIP_|ZE_|GPU_DEVICE_|NEURON_|TPU_"
    r"|(COLUMNS|LINES|COLORTERM|NO_COLOR|FORCE_COLOR|TTY_COMPATIBLE|LANGUAGE)$"
)
_FIXED_VARIABLES = {"LC_ALL": "C.UTF-8", "TZ": "UTC", "TERM": "xterm"}  # so that no test depends on who runs it


def pytest_addoption(parser):
    parser.addoption("--constrain-devices", action="store_true", help="run the clusters with ConstrainDevices=yes")


def pytest_configure():
    """Sets the time zone before the test modules are imported, since some work out times on import."""
    os.environ.update(_FIXED_VARIABLES)
    time.tzset()


@pytest.fixture(scope="module", autouse=True)
def _module_cluster(request):
    # Not beneath pytest's own directory, which other users could not enter.
    root = Path(tempfile.mkdtemp(prefix="atf-")).resolve()
    root.chmod(0o755)
    (root / "tmp").mkdir()
    cluster.current = cluster.Cluster(root, request.config.getoption("--constrain-devices"))
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(_CLEARED_VARIABLES.match, list(os.environ)):
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(root / "cluster/etc/slurm.conf"))
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # ahead of any real Slurm
        patch.chdir(root / "tmp")
        try:
            yield
        finally:
            cluster.current.stop()
    logs = "".join(path.read_text(errors="replace") for path in root.glob("cluster/log/*"))
    shutil.rmtree(root, ignore_errors=True)
    assert "Traceback" not in logs, logs[logs.find("Traceback") :][:4000]


@pytest.fixture(autouse=True)
def _test_directory(_module_cluster, monkeypatch):
    directory = Path(tempfile.mkdtemp(dir=cluster.current.root / "tmp"))
    directory.chmod(0o777)
    monkeypatch.chdir(directory)


@pytest.fixture
def empty_queue():
    """Cancels the jobs that a test leaves."""
    yield
    jobs.cancel_all_jobs()
