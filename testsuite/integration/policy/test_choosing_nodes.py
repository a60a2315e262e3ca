"""Features, labels, weights, load and placements."""

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")
NODES = {
    "west": {"Gres": "gpu:A100:1", "Labels": "region=us-west4", "Features": "rack1,ib"},
    "spot": {"Gres": "gpu:b200:1", "Labels": "market=spot", "Features": "rack2,ib"},
    "east": {"Gres": "tpu:1", "Labels": "market=on-demand,region=us-east4", "Features": "rack2"},
    "heavy": {"Weight": 9, "CPUs": 4, "Features": "rack3"},
}


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu,tpu")
    atf.require_config_parameter(
        "NodeName", {name: {"NodeHostname": "localhost", "CPUs": 3, **each} for name, each in NODES.items()}
    )
    atf.require_config_parameter(
        "PartitionName", {"main": {"Nodes": "ALL", "Default": "YES"}, "even": {"Nodes": "ALL", "LLN": "YES"}}
    )
    atf.require_slurm_running()


def nodes_of(options):
    """Of each task, sorted."""
    return " ".join(sorted(atf.run_command_output(f"srun {options} printenv SLURMD_NODENAME", fatal=True).split()))


def where(job):
    atf.wait_for_job_state(job, "RUNNING", fatal=True)
    return atf.get_job_parameter(job, "NodeList")


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("--select accelerator=a100", "west"),
        ("--select 'accelerator=!A100 market=spot'", "spot"),
        ("--select 'region=in(us-west4, us-central2)'", "west"),
        ("--select 'accelerator=!in(A100) region=!in(us-east4, us-west4)'", "spot"),
        ("--select 'accelerator=tpu,region=us-east4'", "east"),
        ("--select 'node=heavy'", "heavy"),
        ("--select 'market=!spot' -N3", "east heavy west"),
        ("--select accelerator=none --fallback accelerator=a100 --fallback accelerator=tpu", "west"),
        ("--select accelerator=none --fallback accelerator=neither --fallback ''", "east"),
        ("--select accelerator=a100 --fallback accelerator=b200", "west"),
        ("--select accelerator=a100 --fallback node=heavy -c4", "heavy"),
        ("--gres=gpu:b200", "spot"),
        ("-C 'rack2&ib'", "spot"),
        ("-C 'rack1|rack2&ib' -N2", "spot west"),
        ("-C '[rack1|rack2]' -N2", "east spot"),
        ("-C 'ib&[rack3|rack1]'", "west"),
        ("-C 'rack3*1' -N2", "east heavy"),
        ("-C '[ib*1&rack2*2]'", "east spot west"),
        ("--prefer rack3 -C ib", "heavy"),
        ("-c4", "heavy"),
        ("-n3 --placement=pack", "east east east"),
        ("-n4 --placement=strict-pack", "heavy heavy heavy heavy"),
        ("-n5 --placement=spread", "east east heavy spot west"),
        ("-n3 --placement=strict-spread", "east spot west"),
    ],
)
def test_the_nodes_that_are_chosen(options, nodes):
    assert nodes_of(options) == nodes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-C '[rack1|rack3]' -N2", "no one choice in the brackets"),
        ("-C 'ib*3'", "needs 3 nodes of one kind"),
        ("-n5 --placement=strict-pack", "room for 4"),
        ("-n5 --placement=strict-spread", "room for 4"),
        ("-n2 -N2 --placement=strict-pack", "on one node"),
        ("--select region", "is not KEY=VALUE"),
        ("--fallback a=b", "needs a --select"),
        ("--select a=b --fallback-after=1", "needs a --fallback"),
        ("--sel a=b", "unrecognized option"),
    ],
)
def test_refusals(options, cause):
    assert cause in atf.run_command_error(f"sbatch {options} --wrap true", fatal=True, xfail=True)


def test_a_job_that_no_node_matches_warns_and_waits_for_a_label():
    result = atf.run_command("sbatch --parsable --select zone=a --fallback zone=b --wrap 'sleep 600'", fatal=True)
    job = int(result["stdout"])
    assert "warning: no nodes that match 'zone=a' or 'zone=b'" in result["stderr"]
    assert atf.get_job_parameter(job, "Reason") == "NoMatchingNodes"
    assert nodes_of("") == "east"
    atf.run_command("scontrol update NodeName=heavy Labels=zone=b", fatal=True)
    assert where(job) == "heavy"
    atf.kill_daemon()
    atf.start_daemons()
    assert atf.run_command_output("sinfo -h -n heavy,west -N -p main -O Labels:").split() == [
        "zone=b",
        "accelerator=A100,region=us-west4",
    ]


def test_a_job_waits_for_busy_nodes_and_falls_back_when_they_leave_service():
    atf.start_job("-w west -c3")
    job = atf.queue_job("--select node=west --fallback node=spot", "Resources")
    atf.run_command("scontrol update NodeName=west State=DRAIN Reason=test", fatal=True)
    assert where(job) == "spot"
    atf.run_command("scontrol update NodeName=west State=RESUME", fatal=True)


def test_a_job_moves_on_from_nodes_that_stay_busy():
    atf.start_job("-w west -c3")
    assert where(atf.start_job("--select node=west --fallback node=spot --fallback-after=0:01")) == "spot"


def test_steps_select_and_place_within_their_job():
    job = atf.start_job("-w east,spot --ntasks-per-node=3")
    assert nodes_of(f"--jobid={job} -n1 --select node=west --fallback market=spot") == "spot"
    assert nodes_of(f"--jobid={job} -n3 --placement=strict-pack") == "east east east"
    assert nodes_of(f"--jobid={job} -n2 --placement=strict-spread") == "east spot"


def test_a_preference_gives_way_when_its_nodes_are_busy():
    atf.start_job("-w heavy -c4")
    assert nodes_of("--prefer rack3 -C rack1") == "west"


def test_jobs_fill_the_lightest_nodes_in_turn_unless_the_partition_balances_load():
    assert [where(atf.start_job("")) for _ in range(4)] == ["east", "east", "east", "spot"]
    atf.cancel_all_jobs()
    assert [where(atf.start_job("-p even")) for _ in range(6)] == ["east", "spot", "west"] * 2


def test_tasks_that_waited_for_a_job_are_balanced_whichever_node_that_ran_on():
    first = atf.start_job("-w east")
    array = atf.submit_job_sbatch(f"-p even -a 1-6 -d afterany:{first} --wrap 'sleep 600'", fatal=True)
    atf.run_command(f"scancel {first}", fatal=True)
    listed = f"squeue -h -t R -j {array} -o %N"
    atf.repeat_until(lambda: len(atf.run_command_output(listed).split()) == 6, fatal=True)
    assert sorted(atf.run_command_output(listed).split()) == sorted(["east", "spot", "west"] * 2)


def test_a_job_submitted_by_a_job_chooses_its_nodes_afresh():
    inner = "sbatch -Q --wait -o inner --gres=gpu:b200 --wrap 'printenv SLURMD_NODENAME'; cat inner"
    assert atf.run_batch("--select accelerator=a100 --gpus=0.5", inner) == "spot\n"


def test_a_node_with_no_free_cpu_is_passed_over_but_takes_a_step_that_holds_nothing():
    job = atf.start_job("-w east -c3 --gres=tpu")
    atf.run_command(f"srun --jobid={job} sleep 600 &> /dev/null &")
    atf.wait_for_step(job, 0, fatal=True)
    assert atf.run_command_output("sinfo -h -n east -p main -O CPUsState,GresUsed").split() == [
        "3/0/0/3",
        "tpu:1(IDX:0)",
    ]
    assert (nodes_of(""), nodes_of(f"--jobid={job} --overlap -n1")) == ("spot", "east")
