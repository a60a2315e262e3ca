"""srun and salloc: streams, signals, layouts and terminals."""

import os
import re
import signal
from pathlib import Path

import pexpect
import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("KillWait", 1)
    atf.require_nodes(3, [("CPUs", 2)])
    atf.require_slurm_running()


def sorted_output(command, **options):
    return sorted(atf.run_command_output(command, fatal=True, **options).splitlines())


def terminal(command):
    return pexpect.spawn(command, encoding="utf-8", timeout=60, dimensions=(30, 100))


def test_streams_stay_apart_and_the_worst_exit_wins():
    result = atf.run_command("srun -N2 -l sh -c 'echo out; echo err >&2; exit $((SLURM_PROCID * 5))'")
    assert sorted(result["stdout"].splitlines()) == ["0: out", "1: out"]
    assert sorted(result["stderr"].splitlines()) == [
        "0: err",
        "1: err",
        "srun: error: node2: task 1: Exited with exit code 5",
    ]
    assert result["exit_code"] == 5


def test_an_unfinished_last_line_does_not_run_into_the_next_label():
    assert sorted_output("srun -n2 -l printf abc") == ["0: abc", "1: abc"]


def test_a_lone_task_s_prompt_shows_before_its_line_ends():
    srun = terminal("srun sh -c 'printf name:; read name; echo hello $name'")
    srun.expect("name:")
    srun.sendline("you")
    srun.expect("hello you")


def test_a_missing_program_and_a_killed_one():
    result = atf.run_command("srun /no/such")
    assert result["exit_code"] == 2 and "execve(): /no/such: No such file or directory" in result["stderr"]
    assert atf.run_command_exit("srun sh -c 'kill -9 $$'") == 137


def test_large_input_reaches_every_task_and_no_line_is_torn():
    atf.run_command(
        "seq 300000 > in; srun -N2 -n3 cat < in | sort -n > out; cat in in in | sort -n | cmp - out", fatal=True
    )


def test_a_closed_pipe_ends_the_step_quietly():
    result = atf.run_command("srun yes | head -1")
    assert (result["stdout"], result["stderr"]) == ("y\n", "")


def test_routing_by_task_and_by_file():
    assert sorted_output("srun -n2 -l -i1 cat", input="x\n") == ["1: x"]
    assert sorted_output("srun -n2 -o0 printenv SLURM_PROCID") == ["0"]
    assert sorted_output("srun -i none cat", input="x\n") == []
    assert sorted_output("srun -o none sh -c 'echo out; echo err >&2' 2>&1") == []
    assert sorted_output("srun -o 12 echo file; sed s/^/in-/ 12") == ["in-file"]
    Path("in0").write_text("a\n")
    Path("in1").write_text("b\n")
    atf.run_command("srun -N2 -l -i in%t -o d/%N.%t cat && srun -N2 -i in0 -o both cat", fatal=True)
    assert [Path(name).read_text() for name in ("d/node1.0", "d/node2.1", "both")] == ["0: a\n", "1: b\n", "a\na\n"]


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("-N2 -n4", "1122"),
        ("-N2 -n4 -m cyclic", "1212"),
        ("-N2 -n6 -O -m plane=2", "112212"),
        ("-m arbitrary -w node3,node1*2", "311"),
        ("-N1-3 -x node2", "13"),
        ("-n3 --spread-job", "123"),
    ],
)
def test_distributions(options, nodes):
    assert sorted_output(f"srun -l {options} printenv SLURMD_NODENAME") == [
        f"{i}: node{n}" for i, n in enumerate(nodes)
    ]


def test_a_narrow_step_knows_its_own_shape_and_its_job_s():
    names = "SLURM_NNODES SLURM_NODEID SLURM_STEP_NODELIST SLURM_NODELIST SLURM_JOB_NUM_NODES"
    assert atf.run_command_output(f"salloc -Q -N3 srun -N1 -r1 printenv {names}").split() == [
        "1",
        "0",
        "node2",
        "node[1-3]",
        "3",
    ]


def test_a_launcher_s_counts_beat_the_inherited_ones():
    command = (
        "salloc -Q -N2 --ntasks-per-node=2 srun -N2 -n2 --external-launcher srun -N1 -n1 -w node2 printenv SLURM_NTASKS"
    )
    assert sorted_output(command) == ["1", "1"]


def test_a_host_file_orders_the_tasks():
    Path("hosts").write_text("node2\nnode1\nnode2\n")
    assert sorted_output("SLURM_HOSTFILE=hosts srun -l printenv SLURMD_NODENAME") == [
        "0: node2",
        "1: node1",
        "2: node2",
    ]


def test_the_count_of_tasks_beats_a_count_per_node_that_is_too_low():
    assert sorted_output("srun -N1 -n2 --ntasks-per-node=1 printenv SLURM_PROCID") == ["0", "1"]


def test_tasks_on_a_whole_node_get_only_their_own_cpus():
    assert sorted_output("srun --exclusive --ntasks-per-node=1 printenv SLURM_CPUS_ON_NODE") == ["1"]


def test_the_caller_s_value_beats_one_that_follows_all():
    command = "env -u TMPDIR A=caller srun --export=ALL,A=1,B=2 sh -c 'echo $A $B $TMPDIR ${SLURM_EXPORT_ENV-unset}'"
    assert sorted_output(command) == ["caller 2 /tmp unset"]


def test_a_closed_input_and_a_missing_terminal():
    assert atf.run_command_output("srun --pty sh -c 'cat; test -t 1 || echo plain' <&-", fatal=True) == "plain\n"


def test_multi_prog():
    Path("plan").write_text("# who\n1-2 echo 'a' %t %o\n* echo rest\n")
    assert sorted_output("srun -l -n3 --multi-prog plan x") == ["0: rest x", "1: a 1 0 x", "2: a 2 1 x"]
    assert "MaxTasksPerNode" in atf.run_command_error("salloc srun -n2000000000 --multi-prog plan", xfail=True)


@pytest.mark.parametrize(("option", "message"), [("-K", "Terminating StepId"), ("-W1", "First task exited")])
def test_one_task_s_end_can_end_the_others(option, message):
    assert message in atf.run_command_error(f"srun -N2 {option} sh -c '[ $SLURM_PROCID = 0 ] && exit 1; sleep 600'")


def test_a_failed_srun_prolog_keeps_the_step_from_running():
    result = atf.run_command("srun --prolog=false echo ran")
    assert (result["stdout"], result["exit_code"]) == ("", 1)
    assert "srun prolog failed rc = 1" in result["stderr"]


def test_like_failures_can_be_reported_once():
    assert atf.run_command_error("SLURM_SRUN_REDUCE_TASK_EXIT_MSG=1 srun -N2 false").count("exit code 1") == 1


def test_cpu_binding():
    cpu = max(os.sched_getaffinity(0))
    assert sorted_output(f"srun --cpu-bind=map_cpu:{cpu} grep Cpus_allowed_list /proc/self/status") == [
        f"Cpus_allowed_list:\t{cpu}"
    ]


def test_task_prolog_and_epilog():
    atf.make_bash_script("before", "echo export A=1; echo unset HOME; echo print hello")
    atf.make_bash_script("after", "echo $SLURM_PROCID > after.out")
    output = atf.run_command_output("srun --task-prolog=./before --task-epilog=./after sh -c 'echo $A${HOME-gone}'")
    assert (output, Path("after.out").read_text()) == ("hello\n1gone\n", "0\n")


def test_signals_are_forwarded_and_two_interrupts_end_the_step():
    atf.make_bash_script("task", "trap 'echo usr1' USR1; echo up; while :; do sleep 0.1; done")
    srun = terminal("srun ./task")
    srun.expect("up")
    srun.kill(signal.SIGUSR1)
    srun.expect("usr1")
    while True:  # on a busy machine two may fall more than a second apart
        srun.sendintr()
        if srun.expect([r"one more within 1 sec to abort\)\s+srun: StepId=\S+ task 0: running", "sending Ctrl-C"]):
            break
    srun.expect(pexpect.EOF)
    assert srun.wait() != 0


def test_quit_on_interrupt_kills_the_tasks_and_cancels_the_job():
    atf.make_bash_script("task", "trap '' INT; echo job $SLURM_JOB_ID.; sleep 600")
    srun = terminal("srun --quit-on-interrupt ./task")
    srun.expect(r"job (\d+)\.")
    job = srun.match[1]
    srun.sendintr()
    srun.expect("task 0: Killed")
    srun.expect(pexpect.EOF)
    atf.wait_for_job_state(job, "CANCELLED", fatal=True, timeout=5)


def test_a_killed_srun_takes_its_job_with_it():
    srun = terminal("srun sh -c 'echo job $SLURM_JOB_ID.; sleep 600'")
    srun.expect(r"job (\d+)\.")
    srun.kill(signal.SIGKILL)
    atf.wait_for_job_state(srun.match[1], "CANCELLED", fatal=True)


def test_a_pending_srun_can_be_interrupted_or_give_up():
    atf.submit_job_sbatch("-N3 --exclusive --wrap 'sleep 600'", fatal=True)
    assert "Requested nodes are busy" in atf.run_command_error("srun -I true", fatal=True, xfail=True)
    srun = terminal("srun true")
    srun.expect(r"job (\d+) queued and waiting for resources")
    job = srun.match[1]
    srun.sendintr()
    srun.expect(f"Job allocation {job} has been revoked")
    atf.wait_for_job_state(job, "CANCELLED", fatal=True)
    atf.cancel_all_jobs()


def test_a_terminal_follows_its_window_and_takes_control_keys():
    srun = terminal("srun --pty env PS1=ready: bash --norc")
    srun.expect("ready:")
    srun.sendline("stty size")
    srun.expect("30 100")
    srun.setwinsize(40, 120)
    srun.sendline("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; sh -c 'echo $((6*7)); exec sleep 600'")
    srun.expect("42\r")
    srun.sendcontrol("z")
    srun.expect("Stopped")
    srun.sendline("kill -9 %1; sh -c 'echo $((7*7)); exec sleep 600'")
    srun.expect("49\r")
    srun.sendintr()
    srun.expect("ready:")
    srun.sendline("exit 4; exit 4")
    srun.expect(pexpect.EOF)
    assert srun.wait() == 4


def test_salloc_runs_a_shell_and_says_when_it_is_revoked():
    salloc = terminal("env SHELL=/bin/sh salloc -N2")
    salloc.expect(r"Granted job allocation (\d+)")
    job = salloc.match[1]
    salloc.sendline("echo $SLURM_JOB_NAME-$(srun echo x | wc -l); scancel $SLURM_JOB_ID")
    salloc.expect("interactive-2")
    salloc.expect(f"Job allocation {job} has been revoked")
    salloc.sendline("exit 0")
    assert salloc.wait() == 0


def test_srun_s_own_messages_start_at_the_left_edge_of_a_raw_terminal():
    srun = terminal("srun --pty sh -c 'echo job $SLURM_JOB_ID.; sleep 600'")
    srun.expect(r"job (\d+)\.")
    atf.run_command(f"scancel {srun.match[1]}", fatal=True)
    srun.expect(pexpect.EOF)
    assert "CANCELLED" in srun.before and not re.search(r"(?<!\r)\n", srun.before)


@pytest.mark.parametrize(
    ("script", "status"), [("kill -9 $$", 0), ("kill $$", 1), ("trap '' HUP; kill -HUP $PPID; read -r line", 0)]
)
def test_salloc_s_status_after_a_signal(script, status):
    assert terminal(f'salloc sh -c "{script}"').wait() == status


def test_salloc_takes_the_terminal_back_from_a_killed_shell():
    shell = terminal("""sh -c 'stty -g; salloc -Q sh -ic "stty raw; kill -9 \\$\\$"; stty -g; read a; echo got $a'""")
    shell.expect(r"(\S+:\S+)\r\n")
    shell.expect_exact(shell.match[1])
    shell.sendline("it")
    shell.expect("got it")


def test_an_allocation_without_a_shell_takes_steps_by_id():
    job = re.search(r"Granted job allocation (\d+)", atf.run_command_error("salloc --no-shell -w node3", fatal=True))[1]
    assert sorted_output(f"srun --jobid={job} printenv SLURMD_NODENAME") == ["node3"]
    atf.cancel_all_jobs()
    assert "already completing or completed" in atf.run_command_error(
        f"srun --jobid={job} true", fatal=True, xfail=True
    )


@pytest.mark.parametrize("option", ["--reservation=night", "--oversubscribe", "--qos=high"])
def test_a_step_warns_of_an_option_that_only_a_job_can_have(option):
    errors = atf.run_command_error(f"salloc srun {option} true", fatal=True)
    assert f"{option.partition('=')[0]} has no effect on a step" in errors
