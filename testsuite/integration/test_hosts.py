"""A node on another host, which here is a network namespace of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import atf

pytestmark = pytest.mark.skipif(os.getuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
HEAD, FAR = (f"batchyard-{os.getpid()}-{name}" for name in ("head", "far"))


@pytest.fixture(scope="module", autouse=True)
def setup():
    if subprocess.run(["ip", "netns", "add", HEAD], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces")
    try:
        atf.run_command(f"ip netns add {FAR} && ip -n {HEAD} link add wire type veth peer wire netns {FAR}", fatal=True)
        for number, host in enumerate((HEAD, FAR), start=1):
            ip = f"ip -n {host}"
            atf.run_command(
                f"{ip} addr add 192.0.2.{number}/24 dev wire && {ip} link set wire up && {ip} link set lo up",
                fatal=True,
            )
        atf.require_config_parameter("SlurmctldHost", "head(192.0.2.1)")
        atf.require_config_parameter("SlurmctldPort", 6817)
        atf.require_config_parameter("SrunPortRange", "60001-60010")
        atf.require_nodes(2, [("CPUs", 2)])
        atf.cluster.current.write()
        atf.cluster.current.started = True
        # The far node starts first, before there is a controller or a key.
        atf.run_command(
            f"ip netns exec {FAR} slurmd -N node2 && ip netns exec {HEAD} batchyard up --dir {atf.cluster_path}",
            fatal=True,
        )
        yield
    finally:
        atf.run_command(
            f"ip netns exec {HEAD} batchyard down --dir {atf.cluster_path}; ip netns del {HEAD}; ip netns del {FAR}"
        )


@pytest.mark.parametrize("host", [HEAD, FAR], ids=["head", "far"])
def test_streams_and_exits_cross_between_hosts(host):
    atf.run_command("seq 1000000 > in", fatal=True)
    result = atf.run_command(f"ip netns exec {host} srun -N2 sh -c 'cat; exit $SLURM_NODEID' < in > out")
    assert result["exit_code"] == 1 and Path("out").stat().st_size == 2 * Path("in").stat().st_size
    atf.run_command("sort -n out | uniq | cmp - in", fatal=True)


def test_a_job_on_the_far_host_uses_that_host_s_door():
    atf.run_command(
        f"ip netns exec {HEAD} sbatch -W -w node2 -o out --wrap 'srun squeue -h -o %N; sacct -nX'", fatal=True
    )
    assert Path("out").read_text().startswith("node2\n")
