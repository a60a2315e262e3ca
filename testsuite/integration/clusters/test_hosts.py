"""A controller, two nodes and a login host: network namespaces, each with its own address, conf, key and spool."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import atf

pytestmark = pytest.mark.skipif(os.getuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

CONF = """\
# The copy on {name}
ClusterName=hosts
SlurmctldHost=head(192.0.2.1)
SrunPortRange=60001-60010
SlurmdParameters=config_overrides
SelectTypeParameters=CR_CPU
ReturnToService=1
GresTypes=gpu
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/pid
SlurmdPidFile={directory}/pid
NodeName=node[1-2] CPUs=2 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
"""
PING_THROUGH_LOCAL_DAEMON = """
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.calls import Ping
from batchyard.sched.model.replies import Done, Refused
try:
    RpcClient(retry_seconds=0).call(Ping(), Done)
except Refused as refused:
    exit(refused.detail)
"""
STRANGER = """
import os, zmq
from batchyard.conf.files.load import load
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import read_keys
from batchyard.sched.model.node_reports import Heartbeat
config = load(os.environ["SLURM_CONF"]).config
keys, context = read_keys(config), zmq.Context()
for pair in (None, zmq.curve_keypair(), (keys.client, keys.client_secret)):
    with context.socket(zmq.DEALER) as peer:
        peer.linger, peer.routing_id = 0, b"stranger"
        if pair:
            peer.curve_serverkey, peer.curve_publickey, peer.curve_secretkey = keys.server, *pair
        poller = zmq.Poller()
        poller.register(peer, zmq.POLLIN)
        poller.register(peer.get_monitor_socket(zmq.EVENT_DISCONNECTED), zmq.POLLIN)
        peer.connect(link.endpoint(config, listening=False))
        peer.send(link.encode_envelope(b"session", 1, Heartbeat("stranger")))
        print("answered" if peer in dict(poller.poll()) else "dropped")
"""


class Host:
    def __init__(self, name, daemon):
        self.name, self.daemon, self.namespace = name, daemon, f"batchyard-{os.getpid()}-{name}"

    @property
    def directory(self):
        return atf.cluster_path / self.name

    @property
    def log(self):
        return atf.cluster_path / "log" / self.name

    def line(self, command):
        return f"nsenter --net=/run/netns/{self.namespace} env SLURM_CONF={self.directory}/slurm.conf {command}"

    def run(self, command, **options):
        return atf.run_command(self.line(command), **options)

    def output(self, command):
        return self.run(command, fatal=True, quiet=True)["stdout"]

    def write_conf(self, old="", new=""):
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "slurm.new").write_text(
            CONF.format(name=self.name, directory=self.directory).replace(old, new)
        )
        (self.directory / "slurm.new").replace(self.directory / "slurm.conf")

    def start(self, wrapper=""):
        self.run(f"{wrapper} {self.daemon} -L {self.log}", fatal=True)

    def copy_key(self):
        shutil.copy(HEAD.directory / "batchyard.key", self.directory)

    def power_off(self):
        def pids():
            return atf.run_command_output(f"ip netns pids {self.namespace}", quiet=True).split()

        while found := pids():
            for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
                for pid in found:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), number)

    def plug(self, plugged):
        atf.run_command(
            f"ip -n {HEAD.namespace} link set {self.name} {'master switch' if plugged else 'nomaster'}", fatal=True
        )


HEAD, LOGIN = Host("head", "slurmctld"), Host("login", "sackd")
NODE1, NODE2 = (Host(name, f"slurmd -N {name}") for name in ("node1", "node2"))
HOSTS = HEAD, NODE1, NODE2, LOGIN


def wait_for_nodes(*states):
    atf.repeat_until(lambda: HEAD.output("sinfo -hN -o %T").split(), list(states).__eq__, fatal=True)


def wait_for_runs(job, *states):
    atf.repeat_until(lambda: HEAD.output(f"sacct -nDXP -j {job} -o State").split(), list(states).__eq__, fatal=True)


@contextlib.contextmanager
def node_timeout(seconds):
    HEAD.write_conf("GresTypes", f"SlurmdTimeout={seconds}\nGresTypes")
    HEAD.output("scontrol reconfigure")
    try:
        yield
    finally:
        HEAD.write_conf()
        HEAD.output("scontrol reconfigure")


@pytest.fixture(scope="module", autouse=True)
def setup():
    with contextlib.ExitStack() as stack:
        for number, host in enumerate(HOSTS, start=1):
            if subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True).returncode:
                pytest.skip("this machine allows no network namespaces")
            stack.callback(atf.run_command, f"ip netns del {host.namespace}")
            stack.callback(host.power_off)
            ip, hub, device = f"ip -n {host.namespace}", f"ip -n {HEAD.namespace}", "switch" if host is HEAD else "wire"
            wire = f"{host.name} up master switch type veth peer wire netns {host.namespace}"
            atf.run_command(f"{hub} link add {'switch type bridge' if host is HEAD else wire}", fatal=True)
            atf.run_command(
                f"{ip} addr add 192.0.2.{number}/24 dev {device} && {ip} link set {device} up && {ip} link set lo up",
                fatal=True,
            )
            host.write_conf()
        NODE2.start()  # before there is a controller or a key
        HEAD.start()
        for host in (NODE1, NODE2, LOGIN):
            host.copy_key()
        NODE1.start()
        LOGIN.start()
        wait_for_nodes("idle", "idle")
        yield


@pytest.mark.parametrize("host", [LOGIN, NODE1], ids=["login", "node"])
def test_streams_and_exits_cross_between_hosts(host):
    atf.run_command("seq 1000000 > in", fatal=True)
    result = host.run("srun -N2 sh -c 'cat; exit $SLURM_NODEID' < in > out")
    assert result["exit_code"] == 1 and Path("out").stat().st_size == 2 * Path("in").stat().st_size
    atf.run_command("sort -n out | uniq | cmp - in", fatal=True)


def test_sattach_reaches_a_step_on_other_hosts():
    command = NODE1.line("srun -N2 sh -c 'echo $SLURM_JOB_ID; read word; echo got $word'")
    with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as srun:
        job = srun.stdout.readline().strip()
        Path("word").write_text("it\n")
        assert sorted(LOGIN.output(f"sattach {job}.0 < word").splitlines()) == [job, job, "got it", "got it"]
        assert srun.wait() == 0


def test_sbcast_reaches_other_hosts():
    Path("source").write_bytes(os.urandom(3 << 20))
    assert LOGIN.output("salloc -N2 sh -c 'sbcast source copy && srun --bcast echo ran'") == "ran\nran\n"
    assert Path("copy").read_bytes() == Path("source").read_bytes()


def knowing_head_as(address):
    """A wrapper that runs a command with an /etc/hosts of its own."""
    Path(address).write_text(f"127.0.0.1 localhost\n{address} head\n")
    return f"unshare -m sh -c 'mount --bind {address} /etc/hosts && exec \"$@\"' sh"


def test_srun_works_on_a_head_whose_own_name_is_a_loopback_address_there():
    """A second cluster on two of the hosts, whose conf gives the controller's name and no address."""
    on_head, on_node = knowing_head_as("127.0.1.1"), knowing_head_as("192.0.2.1")
    head, node = Host("named-head", "slurmctld"), Host("named-node", "slurmd -N node1")
    head.namespace, node.namespace = HEAD.namespace, NODE1.namespace
    for host in (head, node):
        host.write_conf("head(192.0.2.1)", "head\nSlurmctldPort=6900")
    head.start(on_head)
    try:
        shutil.copy(head.directory / "batchyard.key", node.directory)
        node.start(on_node)
        assert head.output(f"{on_head} srun -w node1 printenv SLURM_LAUNCH_NODE_IPADDR") == "192.0.2.1\n"
    finally:
        head.output(f"{on_head} scontrol shutdown")


def test_a_job_uses_its_own_host_s_rpc_server():
    LOGIN.output("sbatch -W -w node2 -o out --wrap 'srun squeue -h -o %N; sacct -nX'")
    assert Path("out").read_text().startswith("node2\n")


def test_ranks_on_two_hosts_meet_through_pmi():
    body = """
        ask() { echo "$1" >&$PMI_FD; read -r reply <&$PMI_FD; }
        ask "cmd=init pmi_version=1 pmi_subversion=1"
        ask "cmd=put kvsname=x key=k$PMI_RANK value=$(ip netns identify)"
        ask "cmd=barrier_in"
        ask "cmd=get kvsname=x key=k$((1 - PMI_RANK))"; echo "${reply##*=}"
        ask "cmd=finalize"
    """
    atf.make_bash_script("rank", body)
    assert sorted(LOGIN.output("srun --mpi=pmi2 -l -N2 ./rank").splitlines()) == [
        f"0: {NODE2.namespace}",
        f"1: {NODE1.namespace}",
    ]


@pytest.mark.skipif(not shutil.which("mpicc.mpich"), reason="needs MPICH")
def test_an_mpi_program_spans_two_hosts():
    Path("sum.c").write_text(
        """#include <mpi.h>
        #include <stdio.h>
        int main() {
            int rank, sum;
            MPI_Init(0, 0);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Reduce(&rank, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
            if (rank)
                return MPI_Barrier(MPI_COMM_WORLD);
            printf("%d\\n", sum);
            fflush(stdout);
            return MPI_Abort(MPI_COMM_WORLD, 0); // over TCP, MPICH 4.0's MPI_Finalize may hang under any launcher
        }"""
    )
    atf.run_command("mpicc.mpich -o sum sum.c", fatal=True)
    atf.make_bash_script("rank", "exec ip netns exec $(ip netns identify) ./sum")  # for its own /sys/class/net
    assert LOGIN.run("UCX_TLS=tcp,self srun --mpi=pmi2 -N2 -n4 ./rank")["stdout"].startswith("6\n")


def test_reconfiguring_under_load_disturbs_no_job_and_a_broken_conf_is_refused():
    with ThreadPoolExecutor(3) as pool:
        steps = [pool.submit(LOGIN.output, f"srun -N2 echo {number}") for number in range(9)]
        steps[0].result()
        HEAD.write_conf("ReturnTo", "RetrunTo")
        assert "ReturnToService" in LOGIN.run("scontrol reconfigure", fatal=True, xfail=True)["stderr"]
        assert re.search(r"ReturnToService *= 1", LOGIN.output("scontrol show config"))
        HEAD.write_conf()
        steps[4].result()
        NODE1.write_conf("ReturnTo", "RetrunTo")
        refusal = NODE1.run("scontrol reconfigure", fatal=True, xfail=True)["stderr"]
        assert re.search(r"node1 refused it: .*unknown key RetrunToService", refusal)
        atf.wait_for_text(NODE1.log, "keeping the old configuration")
        NODE1.write_conf()
    assert [step.result() for step in steps] == [f"{number}\n" * 2 for number in range(9)]


def test_a_node_with_other_devices_gets_no_jobs_until_its_conf_is_put_right():
    words = "Configuration differs from the controller's in Gres"
    NODE2.write_conf("gpu:2", "gpu:1")
    with node_timeout(8):
        wait_for_nodes("idle", "inval")
        HEAD.output("scontrol update NodeName=node2 State=RESUME")
        assert HEAD.output("sinfo -h -n node2 -o %T/%E") == f"inval/{words}\n"
        assert words in NODE2.run("sbatch --wrap true", fatal=True, xfail=True)["stderr"]
        atf.wait_for_text(NODE2.log, words)
        NODE2.write_conf()  # which it finds at its next heartbeat
        wait_for_nodes("idle", "idle")
    NODE2.output("srun -w node2 true")


def wait_for_complaint(words):
    atf.wait_for_text(LOGIN.log, words)
    assert words in LOGIN.run(f"{sys.executable} -Pc '{PING_THROUGH_LOCAL_DAEMON}'")["stderr"]


def test_a_host_with_a_wrong_key_is_told_so_and_joins_once_it_has_the_right_one():
    LOGIN.power_off()
    (LOGIN.directory / "batchyard.key").write_text("wrong" * 10)
    LOGIN.start()
    wait_for_complaint("refuses this host's batchyard.key")
    LOGIN.copy_key()
    LOGIN.output("sinfo")


def test_a_host_with_another_protocol_is_told_so():
    LOGIN.power_off()
    newer = "import batchyard.client.transport.codec as c; c.PROTOCOL = 999; "
    newer += "import batchyard.daemon.slurmd.sackd as s; s.main()"
    LOGIN.output(f"{sys.executable} -Pc '{newer}' -L {LOGIN.log}")
    wait_for_complaint("and this host 999")
    atf.wait_for_text(HEAD.log, "it speaks protocol 999")
    LOGIN.power_off()
    LOGIN.start()


def test_a_second_sackd_and_the_options_that_do_not_apply_are_refused():
    assert "already serving" in LOGIN.run("sackd", fatal=True, xfail=True)["stderr"]
    assert "no configless mode" in LOGIN.run("sackd --conf-server head", fatal=True, xfail=True)["stderr"]


def test_the_controller_s_port_answers_only_the_holder_of_the_key():
    assert LOGIN.output(f"{sys.executable} -Pc '{STRANGER}'").split() == ["dropped", "dropped", "answered"]


def start_jobs_on_node1():
    """One that may be requeued and one that may not. Gives their ids, and the processes of their first runs."""
    body = 'echo $$ >> pids; [ "$SLURM_RESTART_COUNT" ] || exec sleep 600'
    jobs = [LOGIN.output(f"sbatch --parsable {how} --wrap '{body}'").strip() for how in ("--requeue", "--no-requeue")]
    assert HEAD.output("squeue -h -o %N").split() == ["node1"] * 2
    return *jobs, [psutil.Process(int(pid)) for pid in atf.wait_for_text("pids", count=2).split()]


def test_a_partitioned_node_s_jobs_move_on_and_their_old_copies_are_killed_when_it_returns():
    requeued, failed, old_copies = start_jobs_on_node1()
    with node_timeout(4):
        NODE1.plug(False)
        wait_for_runs(requeued, "REQUEUED", "COMPLETED")
        wait_for_runs(failed, "NODE_FAIL")
        wait_for_nodes("down*", "idle")
        assert all(process.is_running() for process in old_copies)
        NODE1.plug(True)
        wait_for_nodes("idle", "idle")
        assert not any(process.is_running() for process in old_copies)
    wait_for_runs(failed, "NODE_FAIL")


def test_a_rebooted_node_s_jobs_are_requeued_or_fail_and_none_starts_twice():
    requeued, failed, _ = start_jobs_on_node1()
    NODE1.power_off()
    for directory in (NODE1.directory / "spool").glob("job*"):  # nothing there was synced
        shutil.rmtree(directory)
    Path("boot_id").write_text(f"{uuid.uuid4()}\n")
    NODE1.start("unshare -m sh -c 'mount --bind boot_id /proc/sys/kernel/random/boot_id && exec \"$@\"' sh")
    wait_for_runs(requeued, "REQUEUED", "COMPLETED")
    wait_for_runs(failed, "NODE_FAIL")
    assert len(Path("pids").read_text().split()) == 3


@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs OpenSSH's server")
def test_the_ssh_example_launches_a_node_and_terminates_it():
    here = Path.cwd()
    here.chmod(0o700)
    Path("/run/sshd").mkdir(exist_ok=True)
    atf.run_command("ssh-keygen -q -t ed25519 -N '' -f key", fatal=True)
    options = f"-o AuthorizedKeysFile={here}/key.pub -o StrictModes=no -o UsePAM=no -o 'SetEnv XDG_RUNTIME_DIR={here}'"
    LOGIN.run(f"/usr/sbin/sshd -f /dev/null -h {here}/key -o PidFile={here}/pid {options}", fatal=True)
    login = f"ssh -F /dev/null -i {here}/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    atf.make_bash_script("provider", f'SSH="{login}" exec {Path(__file__).parents[3]}/docs/ssh-provider.sh "$1"')
    kind = f"NodeType=spare CPUs=7 MaxNodes=1 IdleTime=1 Provider=command Program={here}/provider"
    HEAD.write_conf("Part", f'{kind} ProviderOptions=192.0.2.4 SetupCommands="touch {here}/set-up"\nPart')
    try:
        HEAD.output("scontrol reconfigure")
        assert "192.0.2.4/" in HEAD.output("srun -c7 ip -brief address") and Path("set-up").exists()
        atf.repeat_until(lambda: HEAD.output("sinfo -hn spare1 -o %T"), "idle~\n".__eq__, fatal=True)
        assert not list(here.glob(".batchyard-*.pid")) and not (HEAD.directory / "pid-spare1").exists()
    finally:
        os.kill(int(Path("pid").read_text()), signal.SIGTERM)
        HEAD.write_conf()
        HEAD.output("scontrol reconfigure")
