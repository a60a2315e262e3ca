"""The fixtures that come with the package: docs/user/python.md is their manual.

Every run of pytest beside this installation imports this file, so at first it imports nothing that pytest has not.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from batchyard.client import Cluster

# These variables would steer the commands, as when the tests themselves run in a job.
_COMMAND_VARIABLES = r"SLURMD?_|BATCHYARD_(CONF|STEP)|S(ACCT|ALLOC|BATCH|CANCEL|CONTROL|INFO|PRIO|QUEUE|RUN|SHARE)_"
# A shell script that stops the cluster when it reads a line, or the end of its input, as when pytest is killed.
_STOP_SCRIPT = 'read -r quiet; [ "$quiet" ] && exec 2>/dev/null; exec "$0" down --dir "$1"'


class ClusterFactory:
    """What the fixtures give. Calling it is public."""

    def __init__(self, directories: pytest.TempPathFactory, cleanup: contextlib.ExitStack) -> None:
        self._directories = directories
        self._cleanup = cleanup

    def __call__(
        self, *, nodes: int = 1, cpus: int = 4, gpus: int = 0, memory: int = 16384, conf: Sequence[str] = ()
    ) -> "Cluster":
        """Starts a cluster, and points SLURM_CONF and PATH at it.

        CPUs, GPUs and MiB of memory are for each node, and need not exist. `conf` has more lines of slurm.conf.
        """
        from batchyard.client import Cluster, installation

        batchyard = installation.command("batchyard")
        directory = self._directories.mktemp("slurm")
        patch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if re.match(_COMMAND_VARIABLES, name)]:
            patch.delenv(name)
        stopper = subprocess.Popen(
            ["/bin/sh", "-c", _STOP_SCRIPT, batchyard, directory], stdin=subprocess.PIPE, start_new_session=True
        )
        self._cleanup.callback(stopper.communicate, b"\n")
        settings = {"dir": directory, "nodes": nodes, "cpus": cpus, "gpus": gpus, "memory": memory}
        options = [f"--{name}={value}" for name, value in settings.items()]
        options += [f"--conf={line}" for line in (conf.splitlines() if isinstance(conf, str) else conf)]
        done = subprocess.run([batchyard, "up", *options], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            assert stopper.stdin
            stopper.stdin.write(b"quiet")  # `batchyard down` would only complain of the same problem
            pytest.fail(f"the cluster did not start: {done.stderr.strip()}", pytrace=False)
        cluster = Cluster(directory)
        patch.setenv("SLURM_CONF", str(cluster.conf))
        patch.setenv("PATH", str(directory / "bin"), prepend=os.pathsep)
        return cluster


def _cluster_factory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    with contextlib.ExitStack() as cleanup:
        yield ClusterFactory(tmp_path_factory, cleanup)


@pytest.fixture
def slurm_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    """`slurm_cluster(nodes=2, gpus=4)` starts a real cluster for this test, and gives a batchyard.client.Cluster."""
    yield from _cluster_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def module_slurm_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    """As slurm_cluster, but its clusters last until the module's tests have run."""
    yield from _cluster_factory(tmp_path_factory)
