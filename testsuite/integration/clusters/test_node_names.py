"""A virtual cluster's node names resolve inside its jobs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import atf
from batchyard.daemon.slurmstepd.node_names import HostsEntry, with_nodes

ORDINARY = "setpriv --reuid=61103 --regid=61103 --clear-groups" if os.getuid() == 0 else ""
NAMESPACES = "readlink /proc/self/ns/user /proc/self/ns/mnt"
as_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")


def works(command):
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


class VirtualCluster:
    def __init__(self):
        self.user = ""

    def start(self, user, wrapper="", options=""):
        if user:
            atf.require_other_users()
        if not works(f"{user} unshare {'-Urm' if user or os.getuid() else '-m'} true"):
            pytest.skip("this machine allows no mount namespaces")
        self.user = user
        atf.run_command(f"{wrapper} {user} batchyard up --dir c --nodes 2 --cpus 2 {options}", fatal=True)

    def output(self, command):
        atf.make_bash_script("command", f". c/env; {command}")
        return atf.run_command_output(f"{self.user} ./command", fatal=True)


@pytest.fixture
def cluster():
    yield (started := VirtualCluster())
    atf.run_command(f"{started.user} batchyard down --dir c")


@pytest.fixture
def in_namespace(cluster):
    """An ordinary user's, on a machine where that is the method."""
    cluster.start(ORDINARY)
    if cluster.output(f"srun {NAMESPACES}") == cluster.output(NAMESPACES):
        pytest.skip("the names resolve here without a namespace")
    return cluster


@pytest.mark.parametrize("user", [pytest.param("", marks=as_root), ORDINARY], ids=["root", "ordinary"])
def test_every_name_has_the_address_of_the_host_name_in_scripts_and_steps(cluster, user):
    before = Path("/etc/hosts").read_bytes()
    cluster.start(user)
    look = "import socket, sys; print(*map(socket.gethostbyname, sys.argv[1:]))"
    atf.make_bash_script("look", f"{sys.executable} -Ic '{look}' $(uname -n) node1 node2")
    addresses = cluster.output("sbatch -QW -N2 -o out --wrap './look; srun ./look'; cat out").split()
    assert addresses == addresses[:1] * 9
    assert Path("/etc/hosts").read_bytes() == before


def test_all_nodes_share_one_namespace_also_after_a_reconfiguration(in_namespace):
    assert len(set(in_namespace.output(f"srun -N2 {NAMESPACES}").split())) == 2
    in_namespace.output("echo KillWait=7 >> c/etc/slurm.conf; scontrol reconfigure")
    assert len(set(in_namespace.output(f"srun -N2 {NAMESPACES}").split())) == 2


def test_devices_can_still_be_masked(cluster):
    cluster.start(ORDINARY, options="--gpus 2 --constrain-devices")
    atf.make_bash_script("probe", "for n in 0 1; do cat c/dev/node1/gpu$n 2>/dev/null && echo $n; done; true")
    assert cluster.output("srun -w node1 --gpus=1 ./probe") == "0\n"


def test_the_namespace_gives_a_job_no_more_rights(in_namespace):
    in_namespace.output("echo kept > out; chmod 444 out")
    state = in_namespace.output("sbatch -QW -J second -o out --wrap true; sacct -nXP --name second -o State")
    assert (state, Path("out").read_text()) == ("FAILED\n", "kept\n")


@pytest.mark.skipif(os.environ.get("BATCHYARD_ACCELERATE") == "0", reason="needs the warm process")
def test_commands_in_the_namespace_still_use_the_forkserver(in_namespace):
    """Only a command that runs in its own process imports its module."""
    imports = "srun sh -c 'PYTHONPROFILEIMPORTTIME=1 sinfo -h 2>&1'"
    atf.repeat_until(lambda: "cli.entry" not in in_namespace.output(imports), fatal=True)


@as_root
def test_with_systemd_resolved_an_ordinary_user_s_jobs_get_aliases_and_no_namespace(cluster):
    Path("resolv.conf").write_text("nameserver 127.0.0.53\n")
    Path("nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    Path("hosts").write_text("127.0.0.1 localhost\n")
    atf.make_bash_script("wrapper", 'for name in *.conf hosts; do mount --bind $name /etc/$name; done; exec "$@"')
    cluster.start(ORDINARY, "unshare -m ./wrapper")
    host = os.uname().nodename
    assert cluster.output("srun sh -c 'cat $HOSTALIASES'") == f"node1 {host}\nnode2 {host}\n"
    assert cluster.output("srun readlink /proc/self/ns/user") == cluster.output("readlink /proc/self/ns/user")


def test_a_hosts_file_that_has_the_names_is_left_alone():
    entries = [HostsEntry("127.0.1.1", ["box", "node1"]), HostsEntry("127.0.1.1", ["node2"])]
    assert with_nodes(entries, "box", ["node1", "node2"]) == entries


def test_another_machine_with_a_node_s_name_gives_way():
    entries = [HostsEntry("127.0.1.1", ["box"]), HostsEntry("192.0.2.7", ["node1", "files"])]
    expected = [entries[0], HostsEntry("192.0.2.7", ["files"]), HostsEntry("127.0.1.1", ["node1"])]
    assert with_nodes(entries, "box", ["node1"]) == expected
