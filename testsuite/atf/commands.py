"""Running commands, and waiting for conditions."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from batchyard.cli.batchyard import main as batchyard
from batchyard.cli.common.console import Console
from batchyard.client import installation

TIMEOUT = 60
_MAX_POLL_INTERVAL = 0.25


def run_command(command, fatal=False, xfail=False, timeout=TIMEOUT, input=None, env_vars=None, quiet=False):
    """Runs a line of bash. With `fatal`, the test fails if it fails, or under `xfail` if it succeeds."""
    line = f"{env_vars} {command}" if env_vars else command
    pipe = subprocess.PIPE
    stdin = subprocess.DEVNULL if input is None else pipe
    with subprocess.Popen(
        ["bash", "-c", line], stdin=stdin, stdout=pipe, stderr=pipe, errors="surrogateescape", start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        except subprocess.TimeoutExpired as expired:  # a process outside the group may hold the pipes open for ever
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"`{line}` ran for more than {timeout} s: {expired.stdout!a} {expired.stderr!a}")
    if not quiet:
        tail = ascii(stdout[-2000:] + stderr[-2000:]).replace("\\n", "\n")
        print(f"$ {line}\n{tail} [{process.returncode}]")
    assert "Traceback (most recent call last)" not in stderr, stderr
    if fatal and bool(process.returncode) != bool(xfail):
        pytest.fail(f"`{line}` exited {process.returncode}: {stderr!a}")
    return {"command": line, "exit_code": process.returncode, "stdout": stdout, "stderr": stderr}


def run_command_output(command, **options):
    return run_command(command, **options)["stdout"]


def run_command_error(command, **options):
    return run_command(command, **options)["stderr"]


def run_command_exit(command, **options):
    return run_command(command, **options)["exit_code"]


def run_batchyard(*arguments):
    """Runs `batchyard up` or `down` in this process, and raises if it fails.

    It is for a test that only needs a cluster: importing the command anew takes longer than most tests do.
    """
    words = list(map(str, arguments))
    print("$ batchyard", *words, flush=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [installation.command("batchyard"), *words])  # it finds the daemons beside itself
        patch.setattr(sys, "stdout", sys.__stdout__)  # a Textual app under test puts one there that takes no bytes
        assert batchyard.main(words, Console("batchyard")) == 0


def require_other_users():
    """Skips the test unless it can run the commands as other users."""
    if os.getuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")
    # setpriv still has root's rights when it opens a program, so the command is left for `env` to open.
    line = "setpriv --reuid=61101 --regid=61101 --clear-groups env sbatch -V"
    if subprocess.run(line, shell=True, capture_output=True).returncode:
        pytest.skip("other users cannot run this Python")


def make_bash_script(path, body):
    Path(path).write_text(f"#!/bin/bash\n{textwrap.dedent(body)}\n")
    Path(path).chmod(0o755)


def repeat_until(probe, condition=bool, timeout=TIMEOUT, poll_interval=0.05, fatal=False):
    """Calls `probe` until its result meets the condition.

    Most probes start a command, so they come less often the longer the wait has been.
    """
    began = time.monotonic()
    while not condition(seen := probe()):
        if (waited := time.monotonic() - began) > timeout:
            if fatal:
                pytest.fail(f"the condition did not hold within {timeout} s; last seen: {seen!r}")
            return False
        time.sleep(max(poll_interval, min(waited / 8, _MAX_POLL_INTERVAL)))
    return True


def wait_for_file(path, **options):
    return repeat_until(Path(path).exists, **options)


def wait_for_text(path, text="\n", count=1):
    """Gives the file's content once it holds the text this often."""

    def read():
        with contextlib.suppress(FileNotFoundError):
            return Path(path).read_text(errors="surrogateescape")
        return ""

    repeat_until(read, lambda content: content.count(text) >= count, fatal=True)
    return read()
