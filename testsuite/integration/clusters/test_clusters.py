"""The personal cluster, virtual clusters and the batchyard command."""

import os
import re
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.conf.location import find_real_slurm_conf

SLOW_EXIT = """
import atexit, sys, time
if any(word.endswith(("/slurmd", "/slurmctld")) for word in sys.orig_argv):
    atexit.register(time.sleep, 1.5)
"""


def processes_of(directory):
    return [each for each in psutil.process_iter(["cmdline"]) if str(directory) in " ".join(each.info["cmdline"] or [])]


def listening(directory):
    pids = {process.pid for process in processes_of(directory)}
    return [each.laddr for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"]


@pytest.fixture
def home(monkeypatch):
    if os.path.exists("/etc/batchyard/slurm.conf") or find_real_slurm_conf():
        pytest.skip("this machine has a system-wide cluster")
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / "my state"))
    yield Path.cwd() / "my state"
    atf.run_command("batchyard down", fatal=True)


@pytest.fixture
def directory():
    yield Path.cwd() / "c"
    atf.run_command("batchyard down --dir c")


def test_two_first_commands_start_one_personal_cluster(home):
    assert "sbatch" in atf.run_command_error("squeue", fatal=True, xfail=True)
    racers = [
        subprocess.Popen(["srun", "printenv", "SLURM_JOB_ID"], stdin=-3, stdout=-1, stderr=-1, text=True) for _ in "ab"
    ]
    outputs, errors = zip(*(racer.communicate(timeout=60) for racer in racers), strict=True)
    assert sorted(outputs) == ["1\n", "2\n"]
    assert "".join(errors).count("started your personal cluster") == 1
    assert listening(home) == []
    atf.run_command("batchyard down", fatal=True)
    assert processes_of(home) == []
    result = atf.run_command("sbatch --parsable --wait --wrap 'exit 3'")
    assert (result["stdout"], result["exit_code"]) == ("3\n", 3)


def test_down_ends_running_jobs_and_keeps_pending_ones(directory):
    atf.run_command("batchyard up --dir c --cpus 1 --gpus 2", fatal=True)
    assert "stop it first" in atf.run_command_error("batchyard up --dir c --cpus 2", fatal=True, xfail=True)
    atf.run_command(
        ". c/env; sbatch -o first --wrap 'trap \"\" TERM; echo $$; sleep 600'; sbatch -o second --wrap 'echo ran'",
        fatal=True,
    )
    shell = psutil.Process(int(atf.wait_for_text("first")))
    atf.run_command("batchyard down --dir c", fatal=True)
    assert not shell.is_running() and processes_of(directory) == [] and not Path("second").exists()
    atf.run_command("batchyard up --dir c", fatal=True)
    assert atf.wait_for_text("second") == "ran\n"
    assert atf.run_command_output(". c/env; sacct -nXP -j 1 -o State").startswith("CANCELLED")


def test_a_port_is_on_loopback_and_gives_a_stranger_nothing(directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    atf.run_command(f"batchyard up --dir c --nodes 2 --port {port} --conf KillWait=7", fatal=True)
    assert listening(directory) == [("127.0.0.1", port)]
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n" * 10)
    assert "7 sec" in atf.run_command_output(
        ". c/env; srun -N2 true && scontrol show config | grep KillWait", fatal=True
    )
    atf.run_command(". c/env; scontrol shutdown", fatal=True)
    atf.repeat_until(lambda: not processes_of(directory), fatal=True)


def test_virtual_nodes_may_be_larger_than_the_machine_whatever_other_flags_are_given(directory):
    atf.run_command("batchyard up --dir c --memory 900000000 --conf slurmdparameters=allow_ecores", fatal=True)
    shown = atf.run_command_output(". c/env; srun true && scontrol show config | grep SlurmdParameters", fatal=True)
    assert "config_overrides,allow_ecores" in shown


def test_a_bad_line_starts_nothing(directory):
    assert "KillWait" in atf.run_command_error("batchyard up --dir c --conf KilWait=1", fatal=True, xfail=True)
    assert processes_of(directory) == [] and not (directory / "etc/slurm.conf").exists()


def test_a_line_is_added_to_the_other_settings_and_new_nodes_replace_them(directory):
    conf = directory / "etc/slurm.conf"
    atf.run_command("batchyard up --dir c --cpus 3 --gpus 2 --conf KillWait=7 --conf MinJobAge=77", fatal=True)
    assert "stop it first" in atf.run_command_error("batchyard up --dir c --conf KillWait=8", fatal=True, xfail=True)
    atf.run_command("batchyard down --dir c", fatal=True)
    before = conf.read_text()
    assert "KillWait" in atf.run_command_error("batchyard up --dir c --conf KilWait=1", fatal=True, xfail=True)
    assert conf.read_text() == before

    lines = "--conf KillWait=8 --conf 'PartitionName=main MaxTime=5' --conf SlurmdParameters=allow_ecores"
    atf.run_command(f"batchyard up --dir c {lines}", fatal=True)
    atf.run_command(f"batchyard up --dir c {lines}", fatal=True)  # which changes nothing, and so needs no stop
    assert atf.run_command_output(". c/env; sinfo -ho '%P %c %G %l'") == "main* 3 gpu:2 5:00\n"
    shown = " ".join(atf.run_command_output(". c/env; scontrol show config").split())
    assert "KillWait = 8 sec" in shown and "MinJobAge = 77 sec" in shown and "config_overrides,allow_ecores" in shown

    said = atf.run_command_error("batchyard down --dir c && batchyard up --dir c --cpus 1", fatal=True)
    kept = conf.with_suffix(".conf.old")
    assert "MinJobAge" in kept.read_text() and str(kept) in said and "MinJobAge" not in conf.read_text()


def test_up_replaces_daemons_that_are_still_exiting(directory):
    Path("sitecustomize.py").write_text(SLOW_EXIT)
    atf.run_command("PYTHONPATH=$PWD batchyard up --dir c --cpus 1", fatal=True)
    atf.run_command(". c/env; scontrol shutdown && batchyard up --dir c && srun --immediate=30 true", fatal=True)


def test_on_a_personal_cluster_a_job_that_names_no_memory_waits_for_none(home):
    atf.run_command("batchyard up && batchyard down", fatal=True)
    (conf,) = home.glob("batchyard/[!.]*/etc/slurm.conf")
    # As the first release wrote it, but with CPUs enough for two jobs on any machine.
    text = re.sub(r" CPUs=.* RealMemory=\d+", " CPUs=2 RealMemory=1000", conf.read_text())
    conf.write_text(re.sub(r"# A job that names no memory.*", "DefMemPerCPU=500", text))
    atf.run_command("sbatch --mem=1000 --wrap 'sleep 600' && sbatch --mem=1 --wrap true", fatal=True)
    atf.wait_for_job_state(1, "RUNNING", fatal=True)
    assert atf.run_command_output("squeue -hj 2 -o %r; scancel 2") == "Resources\n"
    atf.run_command("srun --immediate=30 true", fatal=True)

    atf.run_command("batchyard down && batchyard up --conf DefMemPerCPU=500", fatal=True)
    assert atf.run_command_output("srun printenv SLURM_MEM_PER_CPU", fatal=True) == "500\n"


def test_down_says_that_it_leaves_the_cluster_that_commands_use(home, directory):
    (directory / "etc").mkdir(parents=True)
    (directory / "env").touch()
    assert f"--dir {directory}" in atf.run_command_error("SLURM_CONF=c/etc/slurm.conf batchyard down", fatal=True)
    assert not atf.run_command_error("batchyard down", fatal=True)


def test_check_reports_every_problem_at_once():
    Path("slurm.conf").write_text("ClusterName=x\nSlurmctldHost=h\nKilWait=1\nNodeName=n CPUs=many\nTreeWidth=5\n")
    lines = atf.run_command_output("batchyard check slurm.conf", fatal=True, xfail=True)
    assert re.search(r"slurm.conf:3: .*KillWait.*\nslurm.conf:4: .*many", lines)
    Path("slurm.conf").write_text("ClusterName=x\nSlurmctldHost=h\nNodeName=n RealMemory=64G\nTreeWidth=5\n")
    report = atf.run_command_output("batchyard check slurm.conf", fatal=True)
    assert "slurm.conf:3" in report and "TreeWidth" in report and "is usable" in report


def test_every_program_gives_slurm_s_version_and_its_help():
    for program in ("sbatch", "salloc", "srun", "slurmctld", "slurmd"):
        assert atf.run_command_output(f"{program} -V; {program} --help | grep -ic ^usage") == "slurm 26.05.3\n1\n"
    assert atf.run_command_output("batchyard --version").startswith("batchyard ")


def test_completion():
    own = 'eval "$(batchyard completion bash)"; COMP_WORDS=(batchyard w) COMP_CWORD=1; _batchyard; echo ${COMPREPLY[*]}'
    assert atf.run_command_output(own, fatal=True) == "wait why\n"
    script = 'eval "$(batchyard completion bash)"; '
    script += "COMP_WORDS=(srun --gpus-per-t); COMP_CWORD=1; _batchyard_srun; echo $COMPREPLY"
    assert atf.run_command_output(script, fatal=True) == "--gpus-per-task=\n"
