"""An upgrade in place from the last release, under running jobs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import psutil
import pytest

import atf

RELEASE = "9cd4a56"
ROOT = Path(__file__).parents[3]
PACKAGES = ["cli", "client", "conf", "daemon", "sched"]
HISTORY = "sacct -nP -S 1970-01-02 -E now -s CD,F -o JobID,JobName,State,ExitCode,Account,Start,End,NodeList,AllocCPUS"
QUEUE = "squeue -h -r -S i -o '%i %j %T %a %l %N %b %E'"
ASSOCIATIONS = "sacctmgr -nP show assoc format=Account,User,Share,GrpTRES"


class Installation:
    """A virtual environment that borrows this one's libraries, so that no version needs pip or the network."""

    def __init__(self, path):
        venv.create(path, symlinks=True)
        self.bin = path / "bin"
        (self.site_packages,) = path.glob("lib/*/site-packages")
        (self.site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, source):
        package = self.site_packages / "batchyard"
        shutil.rmtree(package, ignore_errors=True)
        for name in PACKAGES:
            shutil.copytree(source / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
        scripts = tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"]
        for command, entry_point in scripts.items():
            module, function = entry_point.split(":")
            script = self.bin / command
            script.write_text(f"#!{self.bin}/python\nfrom {module} import {function}\nraise SystemExit({function}())\n")
            script.chmod(0o755)


@pytest.fixture
def installation(monkeypatch):
    """The release, with a cluster of two nodes running on it."""
    if sys.version_info >= (3, 14):
        pytest.skip(f"the release, commit {RELEASE}, does not start on Python 3.14")
    archive = subprocess.run(f"git archive {RELEASE}", shell=True, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs git, and a clone that has commit {RELEASE}")
    release = Path("release")
    release.mkdir()
    subprocess.run(["tar", "-x"], cwd=release, input=archive.stdout, check=True)
    installation = Installation(Path("venv").resolve())
    installation.install(release)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PATH", str(installation.bin), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_CONF", os.path.abspath("cluster/etc/slurm.conf"))
    run("batchyard up --dir cluster --nodes 2 --cpus 4 --gpus 2")
    yield installation
    run("batchyard down --dir cluster")
    for log in Path("cluster/log").iterdir():
        assert "Traceback" not in log.read_text()


def run(command):
    return atf.run_command_output(command, fatal=True)


def submit(options):
    return run(f"sbatch --parsable {options}").strip()


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    atf.repeat_until(lambda: all(map(is_gone, processes)), fatal=True)


def stop_daemons():
    daemons = [psutil.Process(int(path.read_text())) for path in Path("cluster/run").glob("*.pid")]
    for daemon in daemons:
        daemon.terminate()
    wait_until_gone(daemons)


def test_jobs_and_records_come_through_an_upgrade(installation):
    run("sacctmgr -i add account lab Fairshare=7 GrpTRES=gres/gpu=10")
    run('sacctmgr -i add user "$(id -un)" account=lab')
    run("sbatch --wait --array=0-1 --gpus=0.5 --wrap 'srun true'")
    atf.make_bash_script("task", 'echo began; until [ -e go ]; do sleep 0.1; done; echo "GPU $CUDA_VISIBLE_DEVICES"')
    running = submit("-o running.out -t30 -N2 --gpus-per-node=1 --wrap 'srun ./task; srun -N1 echo later; exit 3'")
    waiting = submit(f"-o waiting.out --export=ALL,KEPT=yes -d afternotok:{running} --wrap 'echo $KEPT'")
    output = Path("running.out")
    atf.repeat_until(lambda: output.exists() and output.read_text() == "began\nbegan\n", fatal=True)
    before = [run(HISTORY), run(QUEUE), run(ASSOCIATIONS)]

    installation.install(ROOT)
    stop_daemons()
    run("batchyard up --dir cluster")
    assert [run(HISTORY), run(QUEUE), run(ASSOCIATIONS)] == before

    Path("go").touch()
    run(f"batchyard wait {waiting}")
    assert run(f"sacct -XnP -j {running} -o State,ExitCode,Restarts") == "FAILED|3:0|0\n"
    assert output.read_text().splitlines() == ["began", "began", "GPU 0", "GPU 0", "later"]
    assert Path("waiting.out").read_text() == "yes\n"
    assert int(submit("--wrap true")) > int(waiting)


def test_down_ends_the_supervisors_of_the_release(installation):
    submit("-o pid --wrap 'echo $$; exec sleep 600'")
    atf.repeat_until(lambda: Path("pid").exists() and Path("pid").read_text(), fatal=True)
    task = psutil.Process(int(Path("pid").read_text()))
    supervisor = task.parent()

    installation.install(ROOT)
    stop_daemons()
    Path("cluster/etc/slurm.conf").write_text("not a conf, so that no daemon can end the job\n")
    run("batchyard down --dir cluster")
    wait_until_gone([task, supervisor])
