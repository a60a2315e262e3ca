"""Counted generic resources, and licences."""

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")
MANY = [f"kind{number}" for number in range(10_000)]


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", ",".join(["first", "second", "disk", "mirror", "rare", *MANY]))
    atf.require_config_parameter("Licenses", "cad:3,sim")
    gres = {
        "node1": "first:3,disk:ssd:10,disk:hdd:20",
        "node2": "first:3,second:2,mirror:no_consume:4,rare:2",
        "node3": ",".join(f"{name}:2" for name in MANY),
    }
    atf.require_config_parameter(
        "NodeName", {name: {"NodeHostname": "localhost", "CPUs": 4, "Gres": each} for name, each in gres.items()}
    )
    atf.require_config_parameter("Name", {"rare": {"Flags": "explicit"}}, "gres")
    atf.require_slurm_running()


def node_of(options):
    return atf.run_command_output(f"srun {options} printenv SLURMD_NODENAME", fatal=True).strip()


def test_a_job_goes_where_all_its_counters_are():
    assert [node_of(f"--gres={gres}") for gres in ("disk", "second", "first:2,second:1.5")] == [
        "node1",
        "node2",
        "node2",
    ]
    assert "needs 1 second" in atf.run_command_error("srun --gres=second,disk -w node1 true", fatal=True, xfail=True)
    assert "needs 4 first" in atf.run_command_error("srun --gres=first:4 true", fatal=True, xfail=True)
    assert "did you mean second?" in atf.run_command_error("srun --gres=secnd true", fatal=True, xfail=True)


def test_fractions_are_exact():
    atf.start_job("-w node1 --gres=first:2.7")
    assert "busy" in atf.run_command_error("srun -w node1 --gres=first:0.7 --immediate true")
    atf.start_job("-w node1 --gres=first:0.3")
    assert atf.get_node_parameter("node1", "GresUsed") == "first:3,disk:ssd:0,disk:hdd:0"
    atf.cancel_all_jobs()
    assert atf.get_node_parameter("node1", "AllocTRES") == ""


def test_a_request_without_a_type_takes_any():
    atf.start_job("--gres=disk:hdd:15")
    assert atf.get_job_parameter(atf.start_job("--gres=disk:12"), "GRES") == "disk:ssd:10,disk:hdd:2"


def test_no_consume_is_never_used_up():
    for _ in range(2):
        atf.start_job("--gres=mirror:4")
    assert "mirror:0" in atf.get_node_parameter("node2", "GresUsed")


def test_an_explicit_counter_comes_with_a_whole_node_only_when_named():
    job = atf.start_job("-w node2 --exclusive --gres=rare:1,first:1")
    assert set(atf.get_job_parameter(job, "GRES").split(",")) == {"first:3", "second:2", "mirror:4", "rare:1"}


def test_a_step_waits_for_a_counter_of_its_job():
    job = atf.start_job("-n2 --gres=second:1")
    atf.run_command(f"srun --jobid={job} --exact -n1 --gres=second:0.6 sleep 600 &> /dev/null &")
    atf.wait_for_step(job, 0, fatal=True)
    assert "busy" in atf.run_command_error(f"srun --jobid={job} --exact -n1 --gres=second:0.6 --immediate true")
    atf.run_command(f"srun --jobid={job} --exact -n1 --gres=second:0.4 true", fatal=True)


def test_a_node_may_have_ten_thousand_kinds():
    assert node_of("--gres=kind0:2,kind5000,kind9999:0.5") == "node3"
    assert node_of("") == "node1"


def test_licences_are_counted_over_the_cluster_and_keep_nobody_off_the_nodes():
    holder = atf.start_job("-w node1 -L cad:2")
    waiting = atf.queue_job("-w node2 -L cad:3", "Licenses")
    later = atf.queue_job("-L cad", "Priority")  # there is one, but it would starve the earlier job
    atf.start_job("-w node2 -L sim")
    assert "Total=3 Used=2 Free=1" in atf.run_command_output("scontrol show lic cad")
    assert atf.run_command_output("squeue -h -L cad -t PD -o %W").split() == ["cad:3", "cad:1"]
    atf.run_command(f"scancel {waiting} {holder}", fatal=True)
    atf.wait_for_job_state(later, "RUNNING", fatal=True)


def test_any_one_of_several_licences_is_enough_and_is_kept_over_a_restart():
    jobs = [atf.start_job("-L 'sim|cad:3'") for _ in range(2)]
    assert [atf.get_job_parameter(job, "LicensesAlloc") for job in jobs] == ["sim:1", "cad:3"]
    atf.kill_daemon()
    atf.start_daemons()
    atf.queue_job("-L 'sim|cad'", "Licenses")


def test_licences_per_task_add_to_the_job_s():
    job = atf.start_job("-n2 --tres-per-task=license/cad=1 -L cad")
    assert "license/cad=3" in atf.get_job_parameter(job, "AllocTRES")


@pytest.mark.parametrize(
    ("licenses", "cause"), [("cad:4", "there are 3"), ("cam", "no licence cam"), ("'a,b|c'", "not by both")]
)
def test_licences_that_can_never_be_had_are_refused(licenses, cause):
    assert cause in atf.run_command_error(f"sbatch -L {licenses} --wrap true", fatal=True, xfail=True)
