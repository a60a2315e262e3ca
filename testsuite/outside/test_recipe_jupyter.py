"""The recipe for Jupyter: its owner can use the job's GPU, and other users can learn nothing."""

import contextlib
import http.client
import json
import os
import stat
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
from outside.recipe_page import save_recipe, submit, wait_for_output
from outside.tools import TIMEOUT, needs

import atf

pytestmark = [needs("jupyterlab", "websocket"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]

# The tests may run as root, and Jupyter must look for no news or extensions.
SETTINGS = {
    "ServerApp": {"allow_root": True},
    "LabApp": {
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
        "news_url": None,
    },
}


class Server(NamedTuple):
    job_id: int
    link_file: Path
    port: int
    token: str

    def request(self, method, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            response.body = response.read()
            return response

    def evaluate(self, expression):
        """What a new kernel prints for the expression."""
        import websocket

        kernel = json.loads(self.request("POST", f"/api/kernels?token={self.token}").body)
        url = f"ws://127.0.0.1:{self.port}/api/kernels/{kernel['id']}/channels?token={self.token}"
        message = {
            "channel": "shell",
            "header": {"msg_id": "1", "msg_type": "execute_request", "session": "test", "version": "5.3"},
            "parent_header": {},
            "metadata": {},
            "content": {"code": f"import os; print({expression}, end='')", "silent": False},
        }
        with contextlib.closing(websocket.create_connection(url, TIMEOUT, http_no_proxy=["*"])) as channels:
            channels.send(json.dumps(message))
            replies = map(json.loads, channels)
            return next(reply["content"]["text"] for reply in replies if reply["msg_type"] == "stream")

    def processes(self):
        """Jupyter itself, and then its kernels."""
        [listener] = [each for each in psutil.net_connections() if each.laddr.port == self.port and not each.raddr]
        process = psutil.Process(listener.pid)
        return [process, *process.children(recursive=True)]


@pytest.fixture
def server():
    (Path.home() / ".jupyter").mkdir(exist_ok=True)
    (Path.home() / ".jupyter/jupyter_server_config.json").write_text(json.dumps(SETTINGS))
    job_id = submit(f"umask 022; {save_recipe('Jupyter on a node')}")
    link_file = Path(wait_for_output(job_id, r"open the link in (.*)\n")[1])
    wait_for_output(job_id, "is running at")
    link = urlsplit(link_file.read_text().strip())
    [token] = parse_qs(link.query)["token"]
    return Server(job_id, link_file, link.port, token)


def test_only_the_owner_can_use_the_server(server):
    assert server.request("GET", "/api/kernels").status == 403
    assert server.request("GET", "/api/kernels?token=wrong").status == 403
    assert server.request("GET", f"/lab?token={server.token}").status == 200
    assert server.evaluate("os.environ['SLURM_JOB_ID'], os.environ['CUDA_VISIBLE_DEVICES']") == f"{server.job_id} 0"

    jupyter, *kernels = processes = server.processes()
    assert [each.laddr for each in jupyter.net_connections() if not each.raddr] == [("127.0.0.1", server.port)]
    # A kernel keeps one TCP port, which only receives, and only from the processes that it forks.
    assert [each.laddr.ip for kernel in kernels for each in kernel.net_connections()] == ["127.0.0.1"]
    runtime_directory = Path(jupyter.environ()["JUPYTER_RUNTIME_DIR"])
    sockets = [Path(each.laddr) for kernel in kernels for each in kernel.net_connections("unix") if each.laddr]
    assert {path.parent for path in sockets} == {runtime_directory}
    assert stat.S_IMODE(runtime_directory.stat().st_mode) & 0o077 == 0

    assert server.token not in str([process.cmdline() for process in (*jupyter.parents(), *processes)])
    assert server.token not in atf.run_command_output(f"scontrol -d show job {server.job_id}", fatal=True)
    holders = atf.run_command_output(f"grep -rlF -D skip {server.token} {atf.cluster_path.parent}").splitlines()
    assert holders == [os.fspath(server.link_file)]
    assert stat.S_IMODE(server.link_file.stat().st_mode) == 0o600

    atf.run_command(f"scancel {server.job_id}", fatal=True)
    atf.wait_for_job_state(server.job_id, "CANCELLED", fatal=True)
    atf.repeat_until(lambda: not server.link_file.exists() and not runtime_directory.exists(), fatal=True)


def test_shutting_down_ends_the_job(server):
    server.request("POST", f"/api/shutdown?token={server.token}")
    atf.wait_for_job_state(server.job_id, "COMPLETED", fatal=True)
    assert not server.link_file.exists()
