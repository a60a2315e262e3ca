"""Following jobs: the controller's feed, the Python API, `batchyard logs` and `batchyard wait`."""

import os
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from textwrap import indent

import pexpect
import psutil
import pytest

import atf
from batchyard.client import Batch, Cluster, Error, State
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport import local_rpc
from batchyard.client.transport.channel import FrameReader, encode_frame
from batchyard.client.transport.codec import PROTOCOL, decoder, encode
from batchyard.client.transport.loop import EventLoop
from batchyard.client.watch import ClusterMirror
from batchyard.sched.model import job as core
from batchyard.sched.model.feed import JobLog, ReadJobChanges, ReadJobLog
from batchyard.sched.model.replies import Refused

MANUAL = Path(__file__).parents[3] / "docs/user/python.md"
*EXAMPLES, FIXTURE_EXAMPLE = re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text())
UNTIL_TOLD = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("SchedulerParameters", "requeue_delay=0")
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(2, [("CPUs", 4), ("Gres", "gpu:2")])
    atf.require_slurm_running()


def test_a_task_s_log_begins_with_its_array_s_submission():
    array = atf.submit_job_sbatch("-W -a 0-1 --wrap true", fatal=True)
    for job in (array, array + 1):
        lines = RpcClient().call(ReadJobLog(job), JobLog).lines
        assert [line.text.split()[0] for line in lines] == ["submitted", "started", "COMPLETED"]
    with pytest.raises(Refused, match="Invalid job id"):
        RpcClient().call(ReadJobLog(2**62), JobLog)


def test_a_mirror_keeps_up_with_jobs_nodes_partitions_and_a_restart():
    loop = EventLoop()
    mirror = ClusterMirror(RpcClient(), loop, list, interval=0)

    def until(condition):
        timer = loop.after(60, lambda: pytest.fail(f"the mirror has {mirror.jobs} and {mirror.nodes}"))
        loop.run(until=condition)
        timer.cancel()

    def reasons():
        return sorted(job.reason for job in mirror.jobs.values())

    until(lambda: len(mirror.nodes) == 2)
    array = atf.submit_job_sbatch("-a 0-9 -w node1 --gpus=2 --wrap 'sleep 600'", fatal=True)
    until(lambda: reasons() == ["None", "Resources"] and mirror.nodes["node1"].used_gres)
    assert mirror.jobs[array].pending_tasks == ((1, 9, 1),)
    atf.run_command("scontrol update nodename=node2 state=drain reason=fan", fatal=True)
    until(lambda: "DRAIN" in mirror.nodes["node2"].state)
    atf.run_command("scontrol create partitionname=extra nodes=node2", fatal=True)
    until(lambda: [each.name for each in mirror.partitions] == ["main", "extra"])
    atf.run_command("scontrol reconfigure", fatal=True)
    until(lambda: [each.name for each in mirror.partitions] == ["main"])
    atf.kill_daemon()
    until(lambda: not mirror.connected)
    atf.start_daemons()
    atf.run_command(f"scancel {array}; scontrol update nodename=node2 state=resume", fatal=True)
    until(lambda: not mirror.jobs and [node.state for node in mirror.nodes.values()] == [("IDLE",)] * 2)
    mirror.close()


def test_the_manual_s_examples_run():
    exec(compile("".join(EXAMPLES), MANUAL.name, "exec"), {})


def test_every_state_of_the_core_is_public():
    assert set(State) == {*core.JobState, "COMPLETING", "CONFIGURING"}


def test_the_wire_and_the_plugin_do_not_import_the_api():
    code = "import sys, batchyard.client.pytest_plugin; print(*sorted(m for m in sys.modules if 'batchyard.' in m))"
    imported = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert imported.split() == ["batchyard.client", "batchyard.client.pytest_plugin"]


def test_events_resume_after_any_one_and_across_a_restart():
    cluster = Cluster()
    start, array = cluster.cursor(), cluster.submit(Batch(UNTIL_TOLD, array=[0, 1, 5], options=["--hold"]))
    stream = cluster.events(start)
    seen = [next(stream)]
    cluster.cancel(f"{array}_5")  # such a record leaves memory at once
    atf.run_command(f"scontrol release {array}", fatal=True)
    seen += [next(stream) for _ in range(5)]
    atf.kill_daemon()
    Path("go").touch()
    atf.start_daemons()
    while sum(event.job.finished for event in seen) < 3:
        seen.append(next(stream))
    states = {
        task: [e.job.state for e in seen if e.job.task == task and e.job.state != "COMPLETING"] for task in (0, 1, 5)
    }
    ran = ["PENDING", "RUNNING", "COMPLETED"]
    assert states == {0: ran, 1: ran, 5: ["PENDING", "CANCELLED"]}
    assert all(event.job.end_time is None and event.job.exit_code is None for event in seen if not event.job.finished)
    cursors = [start, *(event.cursor for event in seen)]
    for place, cursor in enumerate(cursors):
        assert [event.cursor for event in cluster.events(cursor, idle_timeout=0)] == cursors[place + 1 :]


def test_many_jobs_keep_their_order_and_fill_several_pages():
    cluster, began = Cluster(), datetime.now(UTC)
    start = cluster.cursor()
    ids = cluster.submit_many(Batch("true", name=f"n{n}", options=["-H"]) for n in range(300))
    assert [(job.id, job.name, job.reason) for job in cluster.query()] == [
        (each, f"n{n}", "JobHeldUser") for n, each in enumerate(ids)
    ]
    with pytest.raises(TimeoutError, match="300 of 300"):
        cluster.wait(*ids, timeout=0.01)
    cluster.cancel(*cluster.query())
    cluster.cancel(ids[0])
    assert {(job.state, job.exit_code) for job in cluster.wait(*ids)} == {(State.CANCELLED, None)}
    assert [event.job.id for event in cluster.events(start, idle_timeout=0)] == ids + ids
    assert not cluster.query() and [job.id for job in cluster.query(user=os.getuid(), since=began)] == ids


def test_a_reader_at_a_node_s_socket_is_sent_no_more_than_it_asks_for(monkeypatch):
    monkeypatch.setattr(local_rpc, "_candidate_addresses", lambda name: [f"{name}/node"])
    cluster = Cluster()
    start = cluster.cursor()
    with local_rpc.connect_to_local_daemon(str(cluster.conf)) as stalled:
        stalled.sendall(encode_frame(local_rpc.RpcRequest(PROTOCOL, encode(ReadJobChanges(int(start))))))
        stalled.settimeout(60)
        cluster.wait(cluster.submit(Batch("true", array=range(20))))
        frames, answers = FrameReader(decoder(local_rpc.RpcResponse)), []
        while not (answers and answers[-1].last):
            answers += frames.receive(stalled)
    page, _ = (response.answer for response in answers)
    assert {change.state for change in page.changes} == {"PENDING", "RUNNING"}
    assert sum(event.job.finished for event in cluster.events(str(page.last), idle_timeout=0)) == 20


def test_a_batch_means_what_sbatch_would():
    cluster = Cluster()
    atf.make_bash_script("job.sh", '#SBATCH -J own --gpus=2\necho "$SLURM_JOB_NAME $CUDA_VISIBLE_DEVICES $A $1"')
    with pytest.warns(UserWarning, match=r"#SBATCH lines of ./job.sh do not count"):
        ids = cluster.submit_many(
            [
                Batch(Path("job.sh"), env={"A": "a"}, args=["$b"]),
                Batch("\n" + indent(Path("job.sh").read_text(), "    "), name="given"),
                Batch(["./job.sh", "x  y"]),
                Batch("echo $BATCHYARD_GPU_SHARE; squeue -hj $SLURM_JOB_ID -o %l", gpus=2 / 3, time="1:30:00"),
            ]
        )
    outputs = [job.stdout.read_text() for job in cluster.wait(*ids)]
    assert outputs == ["own 0,1 a $b\n", "given 0,1  \n", "job.sh   x  y\n", "0.666666\n1:30:00\n"]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda c: c.submit_many([Batch("true"), Batch("#SBATCH --bogus")]), "batch 1: unrecognized option '--bogus'"),
        (lambda c: c.submit(Batch("#SBATCH --test-only")), "--test-only cannot be used"),
        (lambda c: c.submit(Batch("true", options=["stray"])), "'stray' is not one of sbatch's options"),
        (lambda c: c.submit(Batch("true", env={"A=B": ""})), "cannot be set"),
        (lambda c: c.wait(99999), "there is no job 99999"),
        (lambda c: c.cancel(99999), "there is no job 99999"),
        (lambda c: c.jobs("1.0"), "not a job's id"),
        (lambda c: c.events("99999999"), "not a cursor of this cluster"),
        (lambda c: Cluster("missing.conf").query(), "missing.conf is missing"),
    ],
)
def test_what_cannot_be_done_is_an_error(attempt, words):
    cluster = Cluster()
    before = cluster.cursor()
    with pytest.raises(Error, match=words):
        attempt(cluster)
    assert cluster.cursor() == before


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda c: c.submit("true"), "is a Batch, and not a str"),
        (lambda c: c.submit(Batch("true", time=5)), "time is a timedelta"),
        (lambda c: c.wait(["1", "2"]), r"put \* before the list"),
    ],
)
def test_a_wrong_type_is_named(attempt, words):
    with pytest.raises(TypeError, match=words):
        attempt(Cluster())


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_private_data_hides_other_users_jobs():
    atf.set_config_parameter("PrivateData", "jobs,nodes")
    cluster, loop = Cluster(), EventLoop()
    start, hidden = cluster.cursor(), cluster.submit(Batch("true", options=["-H"]))
    os.seteuid(61101)  # which is what the daemon is told
    try:
        updates = []
        mirror = ClusterMirror(RpcClient(), loop, lambda: updates.append(dict(mirror.jobs)), interval=0)
        loop.run(until=lambda: updates)
        assert not list(cluster.events(start, idle_timeout=0))
        for attempt in (lambda: cluster.wait(hidden), lambda: RpcClient().call(ReadJobLog(int(hidden)), JobLog)):
            with pytest.raises((Error, Refused), match="Invalid job id"):
                attempt()
        os.seteuid(0)
        atf.run_command(f"scontrol update jobid={hidden} name=other", fatal=True)
        os.seteuid(61101)
        loop.run(until=lambda: len(updates) > 1)
        assert not any(updates) and not mirror.nodes
    finally:
        os.seteuid(0)
        cluster.cancel(hidden)
        atf.set_config_parameter("PrivateData", None)


def follow(arguments):
    return pexpect.spawn("batchyard", arguments.split(), encoding="utf-8", timeout=60)


def test_logs_follows_a_job_from_the_queue_through_truncation_and_requeueing():
    Path("out").write_text("stale\n")
    os.utime("out", (0, 0))
    body = f"echo run ${{SLURM_RESTART_COUNT:-0}}; {UNTIL_TOLD}; echo a longer line >out"
    job = Cluster().submit(Batch(f"{body}; {UNTIL_TOLD.replace('go', 'end')}; exit 3", output="out", options=["-H"]))
    assert "has not started yet" in atf.run_command_error(f"batchyard logs {job}", fatal=True, xfail=True)
    logs = follow(f"logs -f {job}")
    for line, then in [
        (f"`batchyard why {job}` says what for", f"scontrol release {job}"),
        ("run 0", f"scontrol requeue {job}"),
        ("run 1", "touch go"),
        ("a longer line", "touch end"),
        ("FAILED: exit code 3", ""),
    ]:
        logs.expect_exact(line)
        assert not re.search("stale|run [01]|longer", logs.before)
        atf.run_command(then, fatal=True)
    assert logs.read().strip() == "" and logs.wait() == 0


def test_logs_labels_an_array_and_finds_stderr_and_steps():
    cluster = Cluster()
    body = "seq 3; printf e$SLURM_ARRAY_TASK_ID >&2; mkdir -p sub; cd sub; srun -n2 -o %j-%t printenv SLURM_PROCID"
    body += "; srun -n1 true"
    array = cluster.submit(Batch(body, array="0-1%1", error="%a.err", ntasks=2))
    assert atf.run_command_output(f"batchyard logs -fe {array}", fatal=True) == f"{array}_0: e0\n{array}_1: e1\n"
    assert atf.run_command_output(f"batchyard logs -n2 {array}_1", fatal=True) == "2\n3\n"
    assert atf.run_command_output(f"batchyard logs {array}_1.0", fatal=True) == f"{array}-0: 0\n{array}-1: 1\n"
    assert f"try `batchyard logs {array}_1`" in atf.run_command_error(f"batchyard logs {array}_1.1", xfail=True)
    os.remove(f"slurm-{array}_0.out")
    os.mkfifo(f"slurm-{array}_0.out")
    missing = atf.run_command(f"batchyard logs -n1 {array}", fatal=True, xfail=True)
    assert missing["stdout"] == f"{array}_1: 3\n" and "Not a regular file" in missing["stderr"]


def test_logs_shows_a_file_that_tasks_share_once_and_unlabelled():
    Cluster().wait(array := Cluster().submit(Batch("echo line", array="0-2%1", output="%A.out")))
    assert atf.run_command_output(f"batchyard logs -f {array}", fatal=True) == "line\n"


def test_logs_names_the_task_and_keeps_its_label_before_a_progress_bar():
    array = Cluster().submit(Batch(rf"printf '1%%\r99%%\n'; {UNTIL_TOLD}", array="0-1%1"))
    early = atf.run_command_error(f"batchyard logs {array}_1", fatal=True, xfail=True)
    assert f"job {array}_1 has not started" in early
    piped = atf.run_command_output(f"batchyard logs -f {array} | head -c1; echo ${{PIPESTATUS[0]}}", fatal=True)
    assert piped == f"{array[0]}141\n"  # though the job writes no more
    Path("go").touch()
    assert follow(f"logs -f -n{2**70} {array}").read().split() == [f"{array}_0:", "99%", f"{array}_1:", "99%"]


def test_wait_shows_a_bar_or_lines_and_fails_if_a_job_did():
    array = Cluster().submit(
        Batch(f"[ $SLURM_ARRAY_TASK_ID = 1 ] && exit 2; {UNTIL_TOLD}", array=range(3), name="[b]\a")
    )
    bar = follow(f"wait {array}")
    bar.expect_exact(f"{array}_1 ([b]\\x07) FAILED: exit code 2")
    bar.expect_exact("1/3")
    atf.kill_daemon()
    bar.expect_exact("the controller is away")
    Path("go").touch()
    atf.start_daemons()
    assert "2 completed, 1 failed" in bar.read() and bar.wait() == 1
    piped = atf.run_command_output(f"batchyard wait {array}_0 '{array}_[0,2]'", fatal=True)
    assert piped == f"{array}_0 ([b]\\x07) COMPLETED\n{array}_2 ([b]\\x07) COMPLETED\n2 completed\n"


def test_a_submission_starts_the_personal_cluster(monkeypatch, capsys):
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("XDG_STATE_HOME", os.getcwd())
    try:
        cluster = Cluster()
        assert cluster.wait(cluster.submit(Batch("true")))[0].state is State.COMPLETED
        assert "started your personal cluster" in capsys.readouterr().err
    finally:
        atf.run_command("batchyard down", fatal=True)


def test_the_fixture_gives_a_cluster_and_stops_it_even_if_pytest_is_killed():
    killed = (
        "def test_killed(slurm_cluster):\n    slurm_cluster().submit(Batch('sleep 600'))\n    os.kill(os.getpid(), 9)"
    )
    restored = f"def test_restored():\n    assert os.environ['SLURM_CONF'] == {os.environ['SLURM_CONF']!r}"
    refused = "def test_refused(slurm_cluster):\n    slurm_cluster(nodes=0)"
    Path("test_tool.py").write_text("\n".join(["import os", FIXTURE_EXAMPLE, refused, restored, killed]))
    line = f"exec {sys.executable} -m pytest -sv -p no:hypothesispytest --basetemp=base test_tool.py"
    done = atf.run_command(line)
    assert done["exit_code"] == -signal.SIGKILL and done["stdout"].count("PASSED") == 2
    assert done["stdout"].count("FAILED") == 1 and not done["stderr"]

    def left():
        return [
            p for p in psutil.process_iter(["cmdline"]) if f"{os.getcwd()}/base" in " ".join(p.info["cmdline"] or ())
        ]

    atf.repeat_until(left, lambda processes: not processes, fatal=True)
    assert len(list(Path("base").glob("slurm[0-9]/log/slurmctld.log"))) == 2
