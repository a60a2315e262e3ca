"""`sbatch --notify` through Apprise to a server on loopback, and the summary in a mail's body."""

import json
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.client import Batch, Cluster

pytest.importorskip("apprise", reason="needs the extra `notify`")

ALICE = "setpriv --reuid=61101 --regid=61101 --clear-groups"
FAILS = f"{sys.executable} -c 'raise ValueError(\\\"loss is NaN\\\")'"


@pytest.fixture(scope="module", autouse=True)
def setup():
    mail = atf.module_tmp_path / "mail"
    atf.make_bash_script(mail, 'cd "$SLURM_JOB_WORK_DIR"; cat > body.new; mv body.new body')
    atf.require_config_parameter("MailProg", mail)
    atf.require_config_parameter("SlurmctldDebug", "debug")
    atf.require_nodes(1, [("CPUs", 4)])
    atf.require_slurm_running()


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.messages = queue.Queue()
        self.url = f"json://127.0.0.1:{self.server_port}/hunter2"

    def next_message(self):
        return self.messages.get(timeout=60)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.messages.put(message | {"uid": uid_of_client(self.client_address[1])})
        self.send_response(403 if "refuse" in self.path else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


def uid_of_client(port):
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    return next(int(row[7]) for row in rows if row[1] == f"0100007F:{port:04X}" and row[3] == "01")


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_array_gets_one_message_and_one_mail_with_its_summary(receiver):
    options = f"-W -J sweep -a 0-2 --mail-type=END --notify={receiver.url}"
    atf.run_command(f'sbatch {options} --wrap "{FAILS}"', fatal=True, xfail=True)
    message = receiver.next_message()
    assert "(sweep) has ended" in message["title"] and message["type"] == "failure"
    assert "ValueError: loss is NaN" in message["message"]
    assert "ValueError: loss is NaN" in atf.wait_for_text("body")
    assert receiver.messages.empty()


def test_the_url_is_shown_nowhere_and_a_failure_is_told(receiver):
    url = f"{receiver.url}/refuse"
    with subprocess.Popen(["sbatch", "-W", "-H", "--parsable", "--notify", url, "--wrap", "true"], stdout=-1) as sbatch:
        job = int(sbatch.stdout.readline())
        assert "hunter2" not in " ".join(psutil.Process(sbatch.pid).cmdline())
        atf.run_command(f"scontrol release {job}", fatal=True)
    problem = "--notify has failed: the json:// URL could not be reached, or refused the message"
    atf.repeat_until(lambda: problem in atf.run_command_output(f"batchyard why {job}"), fatal=True)
    listings = f"scontrol -d show job {job}; squeue -t all --json; sacct -j {job} -P -o ALL; batchyard why {job}"
    assert "hunter2" not in atf.run_command_output(listings, fatal=True, quiet=True)
    assert not any(b"hunter2" in log.read_bytes() for log in atf.cluster_path.rglob("*.log"))


def test_a_job_that_never_ran_and_its_rerun_from_python(receiver):
    cluster = Cluster()
    job = cluster.submit(Batch("true", notify=receiver.url, options=["--hold"]))
    cluster.cancel(job)
    assert receiver.next_message()["title"].endswith("CANCELLED")
    cluster.rerun(job)
    assert receiver.next_message()["type"] == "success"


def test_down_sends_the_messages_of_the_jobs_that_it_cancels(receiver):
    jobs = f"for name in a b c; do sbatch -o $name --notify={receiver.url} --wrap 'echo started; sleep 600'; done"
    try:
        atf.run_command(f'set -e; eval "$(batchyard up --dir lab --cpus 3)"; {jobs}', fatal=True)
        for name in "abc":
            atf.wait_for_text(name)
    finally:
        atf.run_command("batchyard down --dir lab", fatal=True)
    assert receiver.messages.qsize() == 3


@pytest.mark.parametrize("url, problem", [("nosuch://hunter2", "the nosuch:// URL"), ("hunter2", "must be like")])
def test_a_bad_url_is_refused_at_once(url, problem):
    error = atf.run_command_error(f"sbatch --notify={url} --wrap true", fatal=True, xfail=True)
    assert problem in error and "hunter2" not in error


def test_the_summary_is_read_and_sent_with_the_users_rights(receiver):
    atf.require_other_users()
    Path("private").write_text("RuntimeError: only root may read this\n")
    Path("private").chmod(0o600)
    atf.run_command(f"{ALICE} sbatch -o out --notify={receiver.url} --wrap 'ln -sf private out; false'", fatal=True)
    message = receiver.next_message()
    assert message["uid"] == 61101
    assert "only root" not in message["message"]
