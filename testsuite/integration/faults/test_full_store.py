"""The disk under the controller's store fills up, and is then cleared."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

import atf

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs root, to mount a small file system")
GATED = "echo $$; until [ -e go ]; do sleep 0.05; done; exit 7"


@pytest.fixture(scope="module", autouse=True)
def setup():
    (state := atf.cluster_path / "state").mkdir(parents=True)
    if atf.run_command_exit(f"mount -t tmpfs -o size=4m tmpfs {state}"):
        pytest.skip("this machine allows no mounts")
    try:
        atf.require_nodes(1, [("CPUs", 2)])
        atf.require_slurm_running()
        yield
    finally:
        atf.cluster.current.stop()
        atf.run_command(f"umount --lazy {state}", fatal=True)


def test_changes_are_refused_queries_are_answered_and_results_wait():
    waiters = [
        subprocess.Popen(["sbatch", "-WQ", "-o", "batch", "--wrap", GATED]),
        subprocess.Popen(["srun", "-Q", "-o", "step", "sh", "-c", GATED]),
    ]
    shells = [psutil.Process(int(atf.wait_for_text(name))) for name in ("batch", "step")]
    filler = atf.cluster_path / "state/filler"
    atf.run_command(f"cat /dev/zero > {filler}", fatal=True, xfail=True)
    for _ in range(2):
        error = atf.run_command_error("sbatch --wrap 'touch ran'", fatal=True, xfail=True)
        assert "Unable to save the controller's state" in error and "full" in error
    Path("go").touch()
    atf.repeat_until(lambda: not any(shell.is_running() for shell in shells), fatal=True)
    assert atf.run_command_output("squeue -h -o %T", fatal=True) == "RUNNING\n" * 2
    assert waiters[0].poll() is None
    filler.unlink()
    assert [waiter.wait(60) for waiter in waiters] == [7, 7]
    atf.repeat_until(lambda: atf.run_command_output("sacct -nXP -o State,ExitCode") == "FAILED|7:0\n" * 2, fatal=True)
    assert atf.run_command_output("srun echo ok", fatal=True) == "ok\n" and not Path("ran").exists()
