"""--x11, with a real X server and client, between hosts that are network namespaces."""

import os
import shutil
import subprocess

import pytest
from integration.clusters import test_hosts
from integration.clusters.test_hosts import LOGIN, NODE1

import atf

pytestmark = [
    test_hosts.pytestmark,
    pytest.mark.skipif(
        not all(map(shutil.which, ["Xvfb", "xauth", "xdpyinfo"])), reason="needs Xvfb, xauth and xdpyinfo"
    ),
]
hosts = test_hosts.setup  # the fixture that makes the hosts, and starts their daemons

SHOW_SIZE = """sh -c 'echo $SLURMD_NODENAME $(xdpyinfo 2>/dev/null | grep -om1 "321x123" || echo none)'"""
# It asks for the server's greeting with a wrong cookie, and prints what comes back.
STRANGER = """
import os, socket, struct
port = 6000 + int(os.environ["DISPLAY"].split(":")[1].split(".")[0])
with socket.create_connection(("127.0.0.1", port)) as display:
    display.sendall(struct.pack("<cxHHHHxx", b"l", 11, 0, 18, 16) + b"MIT-MAGIC-COOKIE-1\\0\\0" + bytes(16))
    try:
        print(display.recv(1))
    except ConnectionResetError:
        print(b"")
"""


@pytest.fixture(scope="module")
def display(hosts):
    """The variables of a user of an X server on the login host. Like ssh's, it listens only on TCP there."""
    authority = atf.module_tmp_path / "authority"
    atf.run_command(f"touch {authority}; xauth -f {authority} add :7 . {os.urandom(16).hex()}", fatal=True)
    options = f":7 -auth {authority} -screen 0 321x123x8 -listen tcp -nolisten unix -nolisten local -nolock -noreset"
    server = subprocess.Popen(LOGIN.line(f"Xvfb {options}").split(), stderr=subprocess.DEVNULL)
    variables = f"DISPLAY=localhost:7 XAUTHORITY={authority}"
    try:
        atf.repeat_until(lambda: LOGIN.run(f"{variables} xdpyinfo", quiet=True)["exit_code"] == 0, fatal=True)
        yield variables
    finally:
        server.terminate()
        server.wait()


def test_tasks_on_other_hosts_reach_the_display(display):
    def seen(command):
        return sorted(LOGIN.output(f"{display} {command} {SHOW_SIZE}").splitlines())

    assert seen("srun -N2") == ["node1 none", "node2 none"]
    assert seen("srun -N2 --x11") == ["node1 321x123", "node2 321x123"]
    assert seen("salloc -N2 --x11=last srun") == ["node1 none", "node2 321x123"]
    assert ":60" not in NODE1.output("ss -ltnH")


def test_a_connection_without_the_cookie_never_reaches_the_server(display):
    assert LOGIN.run(f"{display} srun --x11 python3 -", input=STRANGER, fatal=True)["stdout"] == "b''\n"


def test_without_a_display_nothing_runs():
    result = LOGIN.run("env -u DISPLAY srun --x11 echo ran")
    assert (result["stdout"], result["exit_code"]) == ("", 1)
    assert "No DISPLAY variable set" in result["stderr"]
