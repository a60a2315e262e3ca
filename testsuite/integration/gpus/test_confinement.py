"""Under ConstrainDevices a step's GPUs are numbered from 0, and the others cannot be opened."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import atf
from batchyard.daemon.slurmstepd.containment import cgroups

as_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
PROBE = (
    'for n in 0 1 2; do (: < dev/gpu$n) 2>/dev/null && echo -n "$n "; done; echo "sees ${CUDA_VISIBLE_DEVICES-none}"'
)


def namespaces_work():
    return (
        subprocess.run(["unshare", "-m" if os.getuid() == 0 else "-Urm", "true"], capture_output=True).returncode == 0
    )


@pytest.fixture
def cluster():
    """Writes a conf for the files in dev/, and gives the commands that start and then use it."""
    Path("dev").mkdir()
    atf.make_bash_script("probe", PROBE)

    def write(plugin):
        atf.run_command("batchyard up --dir c --cpus 4 --gpus 3 && batchyard down --dir c", fatal=True)
        Path("c/etc/gres.conf").write_text(f"Name=gpu File={Path.cwd()}/dev/gpu[0-2]\n")
        Path("c/etc/cgroup.conf").write_text(f"ConstrainDevices=yes\nCgroupPlugin={plugin}\n")

    yield write
    atf.run_command("batchyard down --dir c")


def check_steps(method):
    atf.run_command("batchyard up --dir c", fatal=True)
    assert f"constrained by {method}" in Path("c/log/slurmd-node1.log").read_text()
    body = """
        ./probe
        srun --exact -n1 --gpus=1 sh -c 'touch up; exec sleep 600' 2>/dev/null &
        until [ -e up ]; do sleep 0.05; done
        srun --exact -n1 --gpus=1 ./probe
        srun --exact -n2 --gpus-per-task=1 ./probe | sort
        srun --exact -n1 --gres=none ./probe
    """
    atf.make_bash_script("job", body)
    atf.run_command(". c/env; sbatch -W -n4 --gpus=3 -o out job && srun ./probe >> out", fatal=True)
    expected = ["0 1 2 sees 0,1,2", "1 sees 0", "1 2 sees 0", "1 2 sees 1", "sees ", "sees "]
    assert Path("out").read_text().splitlines() == expected


@as_root
@pytest.mark.parametrize("version", [cgroups.V2, cgroups.V1])
def test_cgroups(cluster, version):
    try:
        parent = Path(cgroups.parent_for_jobs(version, cgroups.DEVICES))
        for index, minor in enumerate((7, 8, 9)):  # the numbers of /dev/full and the two random devices
            os.mknod(f"dev/gpu{index}", 0o666 | stat.S_IFCHR, os.makedev(1, minor))
        Path("dev/gpu0").open().close()
    except OSError as error:
        pytest.skip(f"cannot try {version} here: {error}")
    cluster(version)
    before = set(parent.glob("batchyard-*-job*"))
    check_steps(version)
    error = atf.run_command_error(". c/env; srun --gpus=1 -i dev/gpu%t -n2 true", fatal=True, xfail=True)
    assert "dev/gpu1: Operation not permitted" in error  # nor does its supervisor open one for it
    assert set(parent.glob("batchyard-*-job*")) <= before


def test_masks(cluster):
    if not namespaces_work():
        pytest.skip("this machine allows no mount namespaces")
    for index in range(3):
        Path(f"dev/gpu{index}").touch()
    cluster("autodetect")
    check_steps("masks")


@as_root
def test_a_node_refuses_to_start_where_nothing_works(cluster):
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    for index in range(3):
        Path(f"dev/gpu{index}").touch()
    cluster("disabled")
    error = atf.run_command_error("setpriv --bounding-set=-sys_admin batchyard up --dir c", fatal=True, xfail=True)
    assert "ConstrainDevices=yes, but" in error and "Operation not permitted" in error
