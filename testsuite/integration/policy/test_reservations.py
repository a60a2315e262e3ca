"""Reservations through the commands."""

import getpass
import json

import pytest

import atf

CREATE = f"scontrol create reservation Users={getpass.getuser()}"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    atf.require_config_parameter("Licenses", "cad:3")
    atf.require_nodes(2, [("CPUs", 4)])
    atf.require_slurm_running()


def run(command):
    return atf.run_command_output(command, fatal=True)


def test_a_reservation_from_its_creation_to_its_end():
    assert run(f"{CREATE} Name=lab Start=now Duration=60 Nodes=node2 Licenses=cad:2") == "Reservation created: lab\n"
    assert run("sinfo -hN -o '%N %T %i'").split() == ["node1", "idle", "node2", "reserved", "lab"]
    assert run("sinfo -Th").split()[:2] == ["lab", "ACTIVE"] and "Reserved=2" in run("scontrol show licenses")
    assert run("srun --reservation=lab printenv SLURM_JOB_RESERVATION SLURMD_NODENAME") == "lab\nnode2\n"
    job = atf.submit_job_sbatch("-w node2 --wrap 'sleep 600'", fatal=True)
    assert run("squeue -ho %r") == "ReqNodeNotAvail, May be reserved for other job\n"
    run(f"scontrol update JobId={job} ReservationName=lab Switches=1@5 SiteFactor=3")
    atf.wait_for_job_state(job, "RUNNING", fatal=True)
    assert (run("squeue -hR lab -o %i"), run("squeue -hR other")) == (f"{job}\n", "")
    assert "is in use" in atf.run_command_error("scontrol delete reservation lab")
    run("scontrol update Reservation=lab Nodes=+node1,-node2 Flags+=maint,purge_comp=10:30 Accounts-=a,b")
    run("scontrol update Reservation=lab Duration+=30")
    assert "Duration=01:30:00" in run("scontrol show res lab") and "PURGE_COMP=00:10:30" in run("scontrol show res")
    atf.kill_daemon()
    atf.start_daemons()
    (shown,) = json.loads(run("scontrol --json show reservation lab"))["reservations"]
    assert (shown["node_list"], shown["accounts"], shown["flags"]) == (
        "node1",
        "-a,-b",
        ["MAINT", "SPEC_NODES", "PURGE_COMP"],
    )
    assert "+MAINTENANCE+RESERVED" in run("scontrol show node node1")
    run("scancel -R lab")
    atf.wait_for_job_state(job, "CANCELLED", fatal=True)
    run("scontrol update Reservation=lab EndTime=now")
    atf.repeat_until(lambda: run("scontrol show res"), lambda text: text.startswith("No reservations"), fatal=True)
    past = run("sacctmgr -nP show reservation Names=lab Nodes=node1 format=name,nodenames,tres,unused").split("|")
    assert past[:3] == ["lab", "node1", "cpu=4,license/cad=2"] and float(past[3]) > 0


def test_cores_that_repeat():
    name = run(f"{CREATE} Start=2100-01-01T09:00 Duration=1:30:00 NodeCnt=2 TRESPerNode=cpu=1 Flags=weekly").split()[-1]
    run(f"scontrol update Reservation={name} Skip")
    shown = run(f"scontrol show reservation={name}")
    assert "StartTime=2100-01-08T09:00:00 EndTime=2100-01-08T10:30:00 Duration=01:30:00\n" in shown
    assert "NodeCnt=2 CoreCnt=2" in shown and "NodeName=node2 CoreIDs=0\n" in shown
    run(f"scontrol delete ReservationName={name}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("NodeCnt=3", "Error creating the reservation: Requested nodes are busy"),
        ("Nodes=node9", "there is no node node9"),
        ("NodeCnt=1 Flags=daily,weekly", "DAILY and WEEKLY exclude each other"),
        ("NodeCnt=1 Flags=sometimes", "sometimes is not a flag"),
        ("Licenses=cad", "ANY_NODES"),
        ("TRES=mem=5", "is not cpu=N"),
        ("NodeCnt=1 Users=no-such-user", "Invalid user"),
    ],
)
def test_refusals(words, message):
    result = atf.run_command(f"{CREATE} Start=now Duration=5 {words}")
    assert result["exit_code"] == 1 and message in result["stderr"]
