"""ConstrainCores, ConstrainRAMSpace and ConstrainSwapSpace, on whichever cgroup version this machine has for them."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.daemon.slurmstepd.containment import cgroups

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
EAT = "dd if=/dev/zero of=/dev/null count=1 status=none bs="
DETECTED = "slurmstepd: error: Detected 1 oom_kill event in StepId={}. Some of the step tasks have been OOM Killed.\n"


def hierarchy(controller):
    for version in (cgroups.V2, cgroups.V1):
        with contextlib.suppress(OSError):
            directory = cgroups.parent_for_jobs(version, controller)
            offered = version == cgroups.V1 or controller in cgroups.read(directory, "cgroup.controllers").split()
            if offered and os.access(directory, os.W_OK):
                return version, Path(directory)
    pytest.skip(f"this machine gives us no {controller} controller")


def our_cgroups():
    return {path for controller in ("cpuset", "memory") for path in hierarchy(controller)[1].glob("batchyard-*-job*")}


@pytest.fixture(scope="module", autouse=True)
def setup():
    before = our_cgroups()
    for key in ("ConstrainCores", "ConstrainRAMSpace", "ConstrainSwapSpace"):
        atf.require_config_parameter(key, "yes", source="cgroup")
    atf.require_config_parameter("SelectTypeParameters", "CR_CPU_Memory")
    atf.require_config_parameter("KillWait", 1)
    atf.require_nodes(1, [("CPUs", 2), ("RealMemory", 500)])
    atf.require_slurm_running()
    yield
    atf.cancel_all_jobs()
    atf.repeat_until(our_cgroups, before.issuperset, fatal=True)  # a node that reads its conf again makes a trial one


def submit(options, body):
    atf.make_bash_script("job", body)
    job = int(atf.run_command_output(f"sbatch --parsable -W -o out {options} job"))
    return job, atf.run_command_output(f"sacct -nP -j {job} -o State,ExitCode").split()


def test_a_script_that_outgrows_its_memory():
    assert submit("--mem=100", f"{EAT}60M")[1] == ["COMPLETED|0:0"] * 2
    job, states = submit("--mem=100", f"{EAT}150M; true")
    assert states == ["OUT_OF_MEMORY|0:125"] * 2
    assert Path("out").read_text().endswith(DETECTED.format(f"{job}.batch"))
    assert atf.get_job_parameter(job, "Reason") == "OutOfMemory"


@pytest.mark.parametrize("command", [f"{EAT}150M", f"sh -c '{EAT}150M; true'"], ids=["task", "its child"])
def test_srun_reports_it(command):
    result = atf.run_command(f"srun --mem=100 sh -c 'echo $SLURM_JOB_ID; exec \"$@\"' - {command}")
    job = int(result["stdout"])
    assert result["exit_code"] == 253 and DETECTED.format(f"{job}.0") in result["stderr"]
    assert ("srun: error: node1: task 0: Out Of Memory" in result["stderr"]) == command.startswith("dd")
    atf.wait_for_job_state(job, "OUT_OF_MEMORY", fatal=True)


def test_oom_kill_step_ends_the_tasks_that_the_kernel_spared():
    task = f"sh -c '[ $SLURM_PROCID = 0 ] && {EAT}150M; sleep 600'"
    _, states = submit("-n2 --mem=300 --oom-kill-step", f"srun --mem=100 {task}; true")
    assert states == ["COMPLETED|0:0", "COMPLETED|0:0", "OUT_OF_MEMORY|0:125"]


def test_a_step_has_its_own_limit_and_its_job_may_go_on():
    steps = f"srun --mem=50 {EAT}100M; srun --mem=150 {EAT}100M"
    assert submit("--mem=200", steps)[1] == ["COMPLETED|0:0", "COMPLETED|0:0", "OUT_OF_MEMORY|0:125", "COMPLETED|0:0"]
    assert submit("--mem=200", f"srun --mem=50 {EAT}100M")[1] == [
        *("OUT_OF_MEMORY|0:125", "FAILED|253:0", "OUT_OF_MEMORY|0:125")
    ]


def test_the_job_s_limit_holds_for_its_steps_together():
    hold = f"{sys.executable} -c 'import time; held = b\"x\" * (150 << 20); print(flush=True); time.sleep(600)'"
    job = int(atf.run_command_error("salloc --no-shell --mem=250", fatal=True).split("allocation ")[-1].split()[0])
    step = f"srun --jobid={job} --overlap"
    atf.run_command(f"{step} {hold} > held 2>&1 &")
    atf.wait_for_text("held")
    atf.run_command(f"{step} {EAT}150M")
    states = f"sacct -nP -j {job} -o State"
    atf.repeat_until(lambda: "OUT_OF_MEMORY" in atf.run_command_output(states, quiet=True), fatal=True)
    atf.cancel_all_jobs()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_task_cannot_widen_its_cpus():
    widest = "import os; os.sched_setaffinity(0, range(4096)); print(len(os.sched_getaffinity(0)))"
    Path("widest.py").write_text(widest)
    submit("-c1 --mem=200", f"{sys.executable} widest.py")
    assert Path("out").read_text() == "1\n"
    submit("-n2 --mem=200", f"{sys.executable} widest.py; srun --exact -n1 {sys.executable} widest.py")
    assert Path("out").read_text() == "2\n1\n"


def test_the_percentages_reach_the_kernel():
    version, parent = hierarchy("memory")
    files = {
        cgroups.V1: {"limit_in_bytes": 150, "memsw.limit_in_bytes": 175},
        cgroups.V2: {"max": 150, "low": 100, "swap.max": 25},
    }[version]
    atf.set_config_parameter("AllowedRAMSpace", 150, source="cgroup")
    atf.set_config_parameter("AllowedSwapSpace", 25, source="cgroup")
    show = f"cd {parent}/batchyard-*-job$SLURM_JOB_ID.0/step_0 && cat memory.{{{','.join(files)}}}"
    try:
        atf.repeat_until(
            lambda: atf.run_command_output(f"srun --mem=100 bash -c '{show}'", quiet=True).split(),
            [str(size << 20) for size in files.values()].__eq__,
            fatal=True,
        )
    finally:
        atf.set_config_parameter("AllowedRAMSpace", None, source="cgroup")
        atf.set_config_parameter("AllowedSwapSpace", None, source="cgroup")


def test_the_cgroup_finds_a_process_that_has_shed_every_mark():
    atf.make_bash_script("job", "ulimit -x unlimited; (setsid env -i sleep 600 & echo $PPID $!); sleep 600")
    job = atf.submit_job_sbatch("--no-requeue --mem=100 -o out job", fatal=True)
    supervisor, stray = (psutil.Process(int(pid)) for pid in atf.wait_for_text("out").split())
    atf.kill_daemon("node1")
    for process in (supervisor.parent(), supervisor):
        process.send_signal(signal.SIGKILL)
    atf.start_daemons()
    atf.wait_for_job_state(job, "NODE_FAIL", fatal=True)
    assert not stray.is_running() or stray.status() == psutil.STATUS_ZOMBIE


def test_a_node_refuses_to_start_without_the_controller_unless_cgroups_are_disabled():
    missing = {cgroups.V1: cgroups.V2, cgroups.V2: cgroups.V1}[hierarchy("memory")[0]]
    Path("slurm.conf").write_text(
        f"ClusterName=x\nSlurmctldHost=localhost\nSlurmctldPort=0\nSlurmdSpoolDir={Path.cwd()}/spool\nNodeName=a\n"
        f"StateSaveLocation={Path.cwd()}/state\nSlurmdPidFile={Path.cwd()}/pid\n"
    )
    Path("cgroup.conf").write_text(f"ConstrainRAMSpace=yes\nCgroupPlugin={missing}\n")
    error = atf.run_command_error("slurmd -D -N a -f slurm.conf", fatal=True, xfail=True)
    assert f"ConstrainRAMSpace=yes, but memory cannot be constrained here: {missing}: " in error
    Path("cgroup.conf").write_text("ConstrainRAMSpace=yes\nCgroupPlugin=disabled\n")
    assert "loss: CgroupPlugin=disabled" in atf.run_command_output("batchyard check slurm.conf", fatal=True, xfail=True)
    atf.require_config_parameter("AcceptLoss", "CgroupPlugin")
    atf.set_config_parameter("CgroupPlugin", "disabled", source="cgroup")
    atf.wait_for_text(atf.cluster_path / "log/slurmd-node1.log", "ConstrainRAMSpace=yes has no effect")
    atf.require_config_parameter("AcceptLoss", None)
    atf.set_config_parameter("CgroupPlugin", None, source="cgroup")
