"""sattach, asynchronous steps, the extern step and --wait-for-children."""

import signal
from pathlib import Path

import pexpect
import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("KillWait", 1)
    atf.require_config_parameter("PrologFlags", "Contain")
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()


def terminal(command):
    return pexpect.spawn(command, encoding="utf-8", timeout=60)


def run_script(text):
    atf.make_bash_script("script", text)
    return atf.run_command_output("sbatch --parsable --wait -N2 -o script.out script", fatal=True).strip()


def test_asynchronous_steps_share_files_queue_and_stop_at_a_bad_exit():
    Path("shared").write_text("old\n")
    Path("input").write_text("line\n")
    job = run_script("""
        srun --async -l -i input -o shared cat
        srun --async --parsable -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 600'
        srun --async -Q -N1 -n1 echo last
        swait
    """)
    assert Path("script.out").read_text() == f"Submitted step {job}.0\n{job}.1\n"
    assert sorted(Path("shared").read_text().splitlines()) == ["0: line", "1: line"]
    assert Path(f"slurm-{job}.2.out").read_text() == "last\n"
    assert atf.run_command_output(f"sacct -nP -j {job} -o JobID,State,NTasks").splitlines()[1:] == [
        f"{job}.batch|COMPLETED|1",
        f"{job}.extern|COMPLETED|2",
        f"{job}.0|COMPLETED|2",
        f"{job}.1|CANCELLED|2",
        f"{job}.2|COMPLETED|1",
    ]


def test_sattach_gets_earlier_output_gives_input_and_leaves_the_step_running():
    srun = terminal("srun -N2 -l sh -c 'echo job $SLURM_JOB_ID.; read word; echo got $word; exit $SLURM_PROCID'")
    srun.expect(r"job (\d+)\.")
    step = f"{srun.match[1]}.0"
    assert "\tNode 1 (node2), 1 task(s): 1 \n" in atf.run_command_output(f"sattach --layout {step}")
    interrupted = terminal(f"sattach --input-filter=0 --output-filter=0 {step}")
    interrupted.sendline("first")
    interrupted.expect("\ngot first")
    interrupted.sendintr()
    interrupted.expect(pexpect.EOF)
    interrupted.wait()
    assert interrupted.signalstatus == signal.SIGINT

    result = atf.run_command(f"echo second | sattach -l --output-filter=1 {step}")
    assert result["stdout"].splitlines() == [f"1: job {srun.match[1]}.", "1: got second"]
    assert result["exit_code"] == 1
    srun.expect("1: got second")


def test_sattach_shares_a_terminal():
    srun = terminal("srun --pty sh -c 'echo job $SLURM_JOB_ID.; read word; echo got $word'")
    srun.expect(r"job (\d+)\.")
    sattach = terminal(f"sattach --pty {srun.match[1]}.0")
    sattach.expect("job")
    sattach.sendline("it")
    for command in (sattach, srun):
        command.expect("got it")
        command.expect(pexpect.EOF)
        assert command.wait() == 0


def test_a_signal_for_the_whole_job_reaches_a_task_once():
    atf.make_bash_script("task", "trap 'echo usr1' USR1; trap exit USR2; echo up; while :; do sleep 0.02; done")
    job = atf.submit_job_sbatch("-o signals.out --wrap 'exec srun ./task 2>/dev/null'", fatal=True)
    atf.wait_for_text("signals.out", "up")
    atf.run_command(f"scancel --full -s USR1 {job}", fatal=True)
    atf.wait_for_text("signals.out", "usr1")
    atf.run_command(f"scancel -s USR2 {job}.0", fatal=True)
    atf.wait_for_job_state(job, "DONE", fatal=True)
    assert Path("signals.out").read_text() == "up\nusr1\n"


def test_a_task_can_last_as_long_as_its_children():
    child = "while kill -0 $PARENT 2>/dev/null; do sleep 0.05; done; sleep 0.2; echo child"
    atf.make_bash_script("task", f"PARENT=$$ setsid sh -c '{child}' & exit 4")
    result = atf.run_command("srun -n2 -N1 -l --wait-for-children ./task")
    assert sorted(result["stdout"].splitlines()) == ["0: child", "1: child"]
    assert result["exit_code"] == 4


def test_the_errors_of_one_task_follow_its_output_and_the_nodes_can_tell_what_they_do():
    result = atf.run_command("srun -n2 -l -o 1 sh -c 'echo err >&2'")
    assert (result["stdout"], result["stderr"]) == ("1: err\n", "")
    assert "starting 1 tasks" in atf.run_command_error("srun --slurmd-debug=verbose true")
