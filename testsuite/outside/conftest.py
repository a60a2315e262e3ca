"""What the tests of other people's tools share. `make test-outside` runs them."""

import ctypes
import ipaddress
import os
import socket

import pytest

import atf

_CLONE_NEWNET = 0x40000000
# submitit and Lightning outlast SIGTERM, and then requeue their jobs.
_CLUSTER_OPTIONS = "--nodes 2 --cpus 8 --gpus 4 --conf KillWait=3 --conf SchedulerParameters=requeue_delay=0"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test whose tool is missing")


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        _file, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason}, which --no-skips forbids"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="module")
def private_network():
    """As root, moves this process to a network namespace that has only loopback.

    PyTorch and MPI listen on every address, and the recipes choose ports by job ids, which all test clusters share.
    """
    if os.geteuid():
        yield
        return
    own_address = ipaddress.ip_address(socket.gethostbyname(socket.gethostname()))
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            atf.run_command("ip link set lo up", fatal=True)
            if not own_address.is_loopback:  # the nodes' names resolve to it
                atf.run_command(f"ip address add {own_address} dev lo", fatal=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


@pytest.fixture(scope="module")
def virtual_cluster(private_network):
    """The cluster of the user guide, and an empty home, so that no tool reads or changes the user's settings."""
    home = atf.module_tmp_path / "home"
    home.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        for name in [name for name in os.environ if name.startswith("XDG_")]:
            patch.delenv(name)
        try:
            atf.run_batchyard("up", "--dir", atf.cluster_path, *_CLUSTER_OPTIONS.split())
            yield
        finally:
            atf.run_batchyard("down", "--dir", atf.cluster_path)
