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

# These would steer the commands, as when the tests themselves run in a job.
_AMBIENT = r"SLURMD?_|BATCHYARD_(CONF|STEP)|S(ACCT|ALLOC|BATCH|CANCEL|CONTROL|INFO|PRIO|QUEUE|RUN|SHARE)_"
# It also reads the end of its input when pytest is killed.
_GUARD = 'read -r quiet; [ "$quiet" ] && exec 2>/dev/null; exec "$0" down --dir "$1"'


class ClusterFactory:
    """What the fixtures give. Calling it is public."""

    def __init__(self, folders: pytest.TempPathFactory, stack: contextlib.ExitStack) -> None:
        self._folders, self._stack = folders, stack

    def __call__(
        self, *, nodes: int = 1, cpus: int = 4, gpus: int = 0, memory: int = 16384, conf: Sequence[str] = ()
    ) -> "Cluster":
        """Starts a cluster, and points SLURM_CONF and PATH at it.

        CPUs, GPUs and MiB of memory are for each node, and need not exist. `conf` has more lines of slurm.conf.
        """
        from batchyard.client import Cluster, installation

        batchyard, folder = installation.command("batchyard"), self._folders.mktemp("slurm")
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if re.match(_AMBIENT, name)]:
            patch.delenv(name)
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, batchyard, folder], stdin=subprocess.PIPE, start_new_session=True
        )
        self._stack.callback(guard.communicate, b"\n")
        shape = {"dir": folder, "nodes": nodes, "cpus": cpus, "gpus": gpus, "memory": memory}
        options = [f"--{name}={value}" for name, value in shape.items()]
        options += [f"--conf={line}" for line in (conf.splitlines() if isinstance(conf, str) else conf)]
        done = subprocess.run([batchyard, "up", *options], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            assert guard.stdin
            guard.stdin.write(b"quiet")  # it would only complain of the same again
            pytest.fail(f"the cluster did not start: {done.stderr.strip()}", pytrace=False)
        cluster = Cluster(folder)
        patch.setenv("SLURM_CONF", str(cluster.conf))
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        return cluster


def _factory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    with contextlib.ExitStack() as stack:
        yield ClusterFactory(tmp_path_factory, stack)


@pytest.fixture
def slurm_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    """`slurm_cluster(nodes=2, gpus=4)` starts a real cluster for this test, and gives a batchyard.client.Cluster."""
    yield from _factory(tmp_path_factory)


@pytest.fixture(scope="module")
def module_slurm_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ClusterFactory]:
    """As slurm_cluster, but its clusters last until the module's tests have run."""
    yield from _factory(tmp_path_factory)
