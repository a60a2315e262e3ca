"""Personal clusters on a machine whose GPUs are not theirs alone."""

import os
import subprocess
from pathlib import Path

import pytest
from stand_in import DRIVER_NOT_LOADED, VERSION_MISMATCH, Machine

import atf
from batchyard.client.rpc_client import RpcClient
from batchyard.conf.location import find_real_slurm_conf
from batchyard.sched.model.calls import ListNodes
from batchyard.sched.model.replies import NodesReply

GIB = 1 << 30
SHOW = "printenv SLURM_STEP_GPUS"
SMALL = "--mem=10"


class Owner:
    """Of one personal cluster."""

    def __init__(self, state):
        self.state = Path(state).absolute()

    def run(self, command, **options):
        return atf.run_command(f"export XDG_STATE_HOME={self.state}; {command}", **{"fatal": True, **options})

    def output(self, command):
        return self.run(command)["stdout"]

    def start(self, *conf):
        return self.run(" ".join(["batchyard up", *(f"--conf {line}" for line in conf)]))

    def hold_gpu(self, name):
        self.run(f"sbatch {SMALL} --gpus=1 -o {name} --wrap 'echo $SLURM_JOB_GPUS; exec sleep 600'")

    def wait_for(self, command, text):
        atf.repeat_until(lambda: self.output(command), lambda shown: text in shown, fatal=True)


@pytest.fixture
def owners(monkeypatch):
    if os.path.exists("/etc/batchyard/slurm.conf") or find_real_slurm_conf():
        pytest.skip("this machine has a system-wide cluster")
    monkeypatch.delenv("SLURM_CONF")
    both = Owner("first"), Owner("second")
    yield both
    for owner in both:
        owner.run("batchyard down")
    assert not any("Traceback" in log.read_text() for log in Path().glob("*/batchyard/[!.]*/log/*"))


@pytest.fixture
def owner(owners):
    return owners[0]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine(Path.cwd() / "machine", monkeypatch)
    machine.leave_container()
    return machine


def install(machine, count):
    """The UUIDs are unique, since clusters lock their GPUs against all others on the real machine."""
    return [machine.nvidia("NVIDIA GeForce RTX 4090", f"GPU-{os.urandom(6).hex()}", minor) for minor in range(count)]


@pytest.fixture
def outsider():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process.pid
        process.kill()


def test_a_job_waits_for_a_gpu_that_is_in_use_outside_but_not_for_a_desktop(machine, owner, outsider):
    busy, desktop = install(machine, 2)
    machine.tell(busy, processes=[outsider, 90, 9 * GIB])
    machine.tell(desktop, processes=[outsider, 0, GIB // 4], graphics=[outsider, 0, GIB // 4])
    owner.start("JobAcctGatherFrequency=1")
    assert owner.output(f"srun --gpus=1 {SHOW}") == "1\n"
    owner.run(f"sbatch {SMALL} --gpus=2 -o out --wrap 'echo $SLURM_JOB_GPUS'")
    assert f"process {outsider} (sleep)" in owner.output("batchyard why 2")
    assert f"process {outsider} (sleep)" in owner.output("COLUMNS=200 batchyard top")
    machine.tell(busy, processes=[])
    assert atf.wait_for_text("out") == "0,1\n"


def test_a_job_s_own_process_is_not_outside_use(machine, owner):
    (handle,) = install(machine, 1)
    owner.start("JobAcctGatherFrequency=1")
    owner.run(f"sbatch {SMALL} --gpus=1 -o out --wrap 'echo $$; exec sleep 600'")
    machine.tell(handle, processes=[int(atf.wait_for_text("out")), 90, 9 * GIB], busy=90)
    cluster = RpcClient(str(next(owner.state.glob("batchyard/[!.]*/etc/slurm.conf"))))

    def use():
        return cluster.call(ListNodes(), NodesReply).nodes[0].facts.use

    atf.repeat_until(use, lambda seen: seen and seen[0].busy == 90, fatal=True)
    assert "GresUsedOutside" not in owner.output("scontrol show node")


def test_two_clusters_never_hand_out_the_same_gpu(machine, owners):
    install(machine, 2)
    first, second = owners
    first.hold_gpu("a")
    second.hold_gpu("b")
    assert (atf.wait_for_text("a"), atf.wait_for_text("b")) == ("0\n", "1\n")
    second.run(f"sbatch -O {SMALL} --gpus=1 -o c --wrap 'echo $SLURM_JOB_GPUS'")
    second.wait_for("scontrol show node", f"gpu0(the personal cluster of uid {os.getuid()}")
    second.run("scancel 1")
    assert atf.wait_for_text("c") == "1\n"
    second.run(f"sbatch {SMALL} --gpus=2 -o d --wrap 'echo $SLURM_JOB_GPUS'")
    assert "the personal cluster of uid" in second.output("batchyard why 3")
    first.run("scancel 1")
    assert atf.wait_for_text("d") == "0,1\n"


def test_two_clusters_that_race_for_one_gpu_take_turns(machine, owners):
    install(machine, 1)
    for owner in owners:
        owner.start()
    body = "mkdir held || touch clash; sleep 0.02; rmdir held"
    loop = f"for n in 1 2 3 4 5 6; do srun {SMALL} --gpus=1 sh -c '{body}' || touch failed; done"
    atf.run_command("".join(f"(export XDG_STATE_HOME={each.state}; {loop}) & " for each in owners) + "wait", fatal=True)
    assert not Path("clash").exists() and not Path("failed").exists()


def test_a_narrowed_first_start_is_reported_and_its_gpus_stay_first(machine, owner):
    install(machine, 4)
    first = owner.run(f"CUDA_VISIBLE_DEVICES=2,3 srun --gpus=2 {SHOW}")
    assert first["stdout"] == "2,3\n"
    assert "2 of this machine's 4" in first["stderr"] and "sees only the GPUs that it asks for" in first["stderr"]
    owner.run("batchyard down")
    second = owner.run(f"srun --gpus=2 {SHOW}")
    assert second["stdout"] == "2,3\n" and "found other accelerators" in second["stderr"]
    assert owner.output(f"srun --gpus=4 {SHOW}") == "0,1,2,3\n"


def test_gpus_that_were_not_found_at_first_are_found_later_and_not_forgotten(machine, owner):
    machine.amd("", gib=8, target=100306)  # a processor's own graphics
    install(machine, 2)
    machine.tell(0, init=DRIVER_NOT_LOADED)
    (machine.root / "proc/driver").rename("unloaded")
    assert "the driver does not start" in owner.run("srun true")["stderr"]
    owner.run("batchyard down")
    machine.tell(0, init=None)
    Path("unloaded").rename(machine.root / "proc/driver")
    assert "amd" not in owner.run("srun true")["stderr"]
    assert owner.output(f"srun --gpus=2 {SHOW}") == "0,1\n"
    owner.run("batchyard down")
    machine.tell(0, init=VERSION_MISMATCH)
    assert "gpu 0,1 cannot be used for now: the driver and its libraries differ" in owner.run("srun true")["stderr"]
    machine.tell(0, init=None)
    assert owner.output(f"scontrol reconfigure; srun --gpus=2 {SHOW}") == "0,1\n"


def test_a_gres_that_was_edited_by_hand_stays(machine, owner):
    install(machine, 2)
    owner.run("srun true; batchyard down")
    (conf,) = owner.state.glob("batchyard/[!.]*/etc/slurm.conf")
    conf.write_text(conf.read_text().replace("4090:2", "4090:1"))
    assert " 1 GPUs" in owner.run("srun true")["stderr"]
