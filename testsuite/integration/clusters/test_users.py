"""Several users on a cluster that root runs, and a cluster of an ordinary user."""

import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import atf

pytestmark = pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
ALICE = "setpriv --reuid=61101 --regid=61101 --groups=61200 env HOME=$PWD/home"
BOB = "setpriv --reuid=61102 --regid=61102 --clear-groups"
NASTY = "\x1b]0;x\x07\x9b2J\r\nforged $(touch pwned)`touch pwned`'; DROP TABLE jobs; --\"%s%n"
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|^forged", re.MULTILINE)


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_other_users()
    atf.make_bash_script(atf.module_tmp_path / "mail", f'echo "$*" >> {atf.module_tmp_path}/mails')
    atf.require_config_parameter("MailProg", atf.module_tmp_path / "mail")
    atf.require_config_parameter("SlurmctldDebug", "debug")
    atf.require_nodes(1, [("CPUs", 4)])
    atf.require_slurm_running()


@pytest.fixture
def job():
    """One of Alice's, which is running a step."""
    submit = f"SECRET=hunter2 {ALICE} sbatch --parsable -o started --wrap 'srun sh -c \"echo $$; exec sleep 600\"'"
    job = int(atf.run_command_output(submit, fatal=True))
    atf.wait_for_text("started")
    yield job
    atf.run_command(f"{ALICE} scancel {job}", fatal=True)
    atf.wait_for_job_state(job, "CANCELLED", fatal=True)


def test_a_job_runs_as_its_submitter():
    identity = "sh -c 'id -u; id -G'"
    assert atf.run_command_output(f"{ALICE} srun {identity}", fatal=True) == "61101\n61101 61200\n"
    atf.run_command(f'{ALICE} sbatch -W -o new/out --wrap "{identity}"', fatal=True)
    assert Path("new/out").read_text() == "61101\n61101 61200\n"
    assert Path("new").stat().st_uid == Path("new/out").stat().st_uid == 61101


def test_a_broadcast_is_written_with_the_rights_of_the_job_s_user_alone(job):
    Path("source").write_text("data")
    Path("closed").mkdir(0o755)
    atf.run_command(f"sbcast -j{job} source copy", fatal=True)
    assert Path("copy").stat().st_uid == 61101
    assert "Permission denied" in atf.run_command_error(f"sbcast -j{job} source closed/copy")
    for command in (f"sbcast -j{job} source other", "sbcast -Z -wnode1 source other", f"scontrol listpids {job}"):
        assert "Access/permission denied" in atf.run_command_error(f"{BOB} {command}")


def test_an_account_s_job_has_its_name_and_cannot_claim_another():
    nobody = pwd.getpwnam("nobody")
    line = f"USER=root LOGNAME=root SLURM_JOB_USER=root setpriv --reuid=nobody --regid={nobody.pw_gid} --init-groups"
    output = atf.run_command_output(f"{line} srun sh -c 'id -un; echo $SLURM_JOB_USER; squeue -h -o %u'", fatal=True)
    assert output == "nobody\n" * 3
    for option in ("--uid=0", "--gid=0"):
        atf.run_command(f"{line} sbatch {option} --wrap true", fatal=True, xfail=True)


def test_supplementary_groups_open_a_directory_to_the_job_and_to_its_output():
    Path("team").mkdir(0o770)
    atf.run_command("chown :61200 team && chmod 770 team", fatal=True)
    atf.run_command(f"{ALICE} sbatch -W -o team/out --wrap 'touch team/made'", fatal=True)
    atf.run_command(f"{BOB} sbatch -W -o team/other --wrap true", fatal=True, xfail=True)
    assert sorted(os.listdir("team")) == ["made", "out"]


@pytest.mark.parametrize(
    "command",
    [
        "sbatch -W -o link0 --wrap 'echo lost'",
        "sbatch -W -o /dev/null -e hard --open-mode=append --wrap 'echo lost >&2'",
        "sbatch -W -o dangling --wrap true",
        "sbatch -W -o directory/new/out --wrap true",
        "sbatch -W -i link0 -o out --wrap cat",
        "sbatch -W -i /proc/self/environ -o out --wrap cat",
        "srun -o link0 echo lost",
        "srun -l -o link%t echo lost",
        "srun -i link%t cat",
    ],
)
def test_files_are_opened_with_the_user_s_rights(command):
    Path("private").mkdir(0o750)  # open to root's group, which the supervisor must drop too
    Path("private/precious").write_text("kept")
    Path("private/precious").chmod(0o660)
    Path("hard").hardlink_to("private/precious")
    for link, target in {"link0": "private/precious", "dangling": "private/made", "directory": "private"}.items():
        Path(link).symlink_to(target)
    assert "kept" not in atf.run_command_output(f"{ALICE} {command}", fatal=True, xfail=True)
    assert os.listdir("private") == ["precious"] and Path("hard").read_text() == "kept"


@pytest.mark.parametrize("options", ["", "--unbuffered"])
def test_a_task_can_open_its_own_streams_by_name(options):
    line = f"{ALICE} srun {options} sh -c 'cat /dev/stdin > /dev/stdout; echo two > /dev/stderr'"
    result = atf.run_command(line, input="one\n", fatal=True)
    assert (result["stdout"], result["stderr"]) == ("one\n", "two\n")


def test_nothing_of_the_daemons_reaches_a_job():
    secrets = [*atf.cluster_path.glob("*/batchyard.key"), atf.cluster_path / "state/batchyard.db"]
    assert len(secrets) == 2
    body = f"""
        for file in {" ".join(map(str, secrets))} /proc/$PPID/environ /proc/$PPID/fd/0; do cat $file; done 2> /dev/null
        kill -0 $PPID 2> /dev/null && echo its supervisor
        grep CapPrm /proc/self/status
        ls /proc/self/fd
    """
    atf.make_bash_script("job", body)
    expected = ["CapPrm:", "0" * 16, "0", "1", "2", "3"]  # the last is the directory that ls reads
    atf.run_command(f"{ALICE} sbatch -W -o out job", fatal=True)
    assert Path("out").read_text().split() == expected
    assert atf.run_command_output(f"{ALICE} srun --mpi=none ./job", fatal=True).split() == expected


def test_one_user_cannot_touch_another_s_job(job):
    for command in (
        f"scancel {job}",
        f"scancel -s KILL {job}",
        f"scancel {job}.0",
        f"srun --jobid={job} --overlap true",
        f"sstat -j {job}",
        f"scontrol update JobId={job} Comment=mine",
        f"scontrol update StepId={job}.0 TimeLimit=1",
        f"scontrol write batch_script {job} -",
        f"scontrol notify {job} hello",
        *(f"scontrol {verb} {job}" for verb in ("hold", "release", "requeue", "suspend", "top")),
    ):
        assert "permission denied" in atf.run_command_error(f"{BOB} {command}"), command
    assert atf.get_job_parameter(job, "JobState") == "RUNNING"


def test_one_user_cannot_read_another_s_script_or_environment(job):
    everywhere = f"grep -rlas -D skip hunter2 {atf.cluster_path}; cat {atf.cluster_path}/spool/*/job*/*"
    assert atf.run_command_output(f"{BOB} sh -c '{everywhere}'") == ""
    assert "hunter2" in atf.run_command_output(f"{ALICE} sacct -j {job} --env-vars", fatal=True)
    for command in (f"sacct -a -j {job} --env-vars", f"sacct -a -j {job} --batch-script", "squeue --json"):
        assert not re.search("hunter2|#!/bin/sh", atf.run_command_output(f"{BOB} {command}"))


def test_only_an_administrator_administers(job):
    for command in (
        "scontrol update NodeName=node1 State=DRAIN Reason=no",
        "scontrol update PartitionName=main State=DOWN",
        "scontrol create PartitionName=mine Nodes=node1",
        "scontrol delete PartitionName=main",
        f"scontrol update JobId={job} Nice=-5",
        f"scontrol suspend {job}",
        "sbatch --nice=-5 --wrap true",
        "scontrol reconfigure",
        "scontrol shutdown",
    ):
        assert "permission denied" in atf.run_command_error(f"{ALICE} {command}", fatal=True, xfail=True), command


def test_slurm_user_administers_and_root_s_node_still_runs_each_job_as_its_owner():
    admin = f"setpriv --reuid=nobody --regid={pwd.getpwnam('nobody').pw_gid} --clear-groups"
    atf.run_command("batchyard up --dir c && batchyard down --dir c && chown -R nobody c/{state,run,log}", fatal=True)
    atf.run_command("sed -i /^SlurmUser=/d c/etc/slurm.conf; echo SlurmUser=nobody >> c/etc/slurm.conf", fatal=True)
    try:
        atf.run_command("find c -name batchyard.key -exec chown nobody {} + && batchyard up --dir c", fatal=True)
        assert atf.run_command_output(f". c/env; {ALICE} srun id -u", fatal=True) == "61101\n"
        drain = "scontrol update NodeName=node1 State=DRAIN Reason=mine"
        assert "permission denied" in atf.run_command_error(f". c/env; {ALICE} {drain}")
        atf.run_command(f". c/env; {admin} {drain}", fatal=True)
    finally:
        atf.run_command("batchyard down --dir c")


def test_private_data(job):
    of_jobs = ["squeue -h", "squeue -hs", "squeue -h -u 61101", "sacct -na", f"sacct -na -j {job}", "sacct -a --json"]
    of_jobs += ["scontrol show job", f"scontrol show job {job}", "scontrol show step", "squeue --json"]
    marks = dict.fromkeys(of_jobs, rf'(?m)(^ *|Id=|"job_id": ){job}\b')
    marks |= dict.fromkeys(["sinfo -hN", "scontrol show node", "scontrol show partition"], "node1")

    def seen_by(user):
        return [bool(re.search(marks[line], atf.run_command_output(f"{user} {line}", quiet=True))) for line in marks]

    assert all(seen_by(BOB))
    atf.set_config_parameter("PrivateData", "jobs,nodes,partitions")
    try:
        assert not any(seen_by(BOB)) and all(seen_by(""))
        assert seen_by(ALICE) == [True] * 10 + [False] * 3
        assert "61101" not in atf.run_command_error(f"{BOB} scancel {job}")
        atf.run_command(f"{BOB} srun true", fatal=True)
    finally:
        atf.set_config_parameter("PrivateData", None)


def submit_nasty(monkeypatch):
    monkeypatch.setenv("TEXT", NASTY)
    options = " ".join(f'--{name}="$TEXT"' for name in ("job-name", "comment", "account", "wckey", "extra"))
    submit = f'{ALICE} sbatch --parsable -W {options} --mail-type=END -o "/proc/$TEXT" --wrap true'
    return int(atf.run_command_output(submit))


def test_names_and_comments_are_only_text(monkeypatch):
    job = submit_nasty(monkeypatch)
    atf.run_command(f'{ALICE} srun -J "$TEXT" true', fatal=True)
    for command in (
        "squeue -t all -o %all",
        'squeue -t all -n "$TEXT" -O Name:99,Comment:99,StdOut:199',
        f"scontrol -d show job {job}",
        "sacct -a -P -o ALL",
        'sacct -a --name="$TEXT" -o JobName%99,Comment%99',
    ):
        output = atf.run_command_output(command, fatal=True, quiet=True)
        assert "DROP TABLE jobs" in output and not CONTROLS.search(output), command
    logs = "".join(path.read_bytes().decode() for path in atf.cluster_path.glob("log/*"))
    assert "DROP TABLE jobs" in logs and not CONTROLS.search(logs)
    assert "$(touch pwned)" in atf.wait_for_text(atf.module_tmp_path / "mails", f"Job_id={job} ")
    assert not Path("pwned").exists() and not Path("/pwned").exists()


@pytest.mark.parametrize("command", ["cat ../mails", "squeue -t all --json", "sacct -a --json"])
def test_mail_and_json_hold_no_control_character(monkeypatch, command):
    atf.wait_for_text(atf.module_tmp_path / "mails", f"Job_id={submit_nasty(monkeypatch)} ")
    output = atf.run_command_output(command, fatal=True, quiet=True)
    assert "DROP TABLE jobs" in output and not CONTROLS.search(output)


def test_an_ordinary_user_s_cluster_masks_devices_and_serves_nobody_else():
    if atf.run_command_exit(f"{ALICE} unshare -Urm true"):
        pytest.skip("this machine allows no user namespaces")
    try:
        atf.run_command(f"{ALICE} batchyard up --dir c --cpus 2 --gpus 2 --constrain-devices", fatal=True)
        atf.make_bash_script("job", "srun sh -c 'id -u; cat c/dev/node1/gpu[01]' 2>&1")
        atf.run_command(f". c/env; {ALICE} sbatch -W --gpus=1 -o out job")
        assert Path("out").read_text().startswith("61101\ncat: c/dev/node1/gpu1: Permission denied\n")
        atf.run_command(f". c/env; {BOB} scontrol ping", fatal=True, xfail=True)
    finally:
        atf.run_command(f"{ALICE} batchyard down --dir c", fatal=True)


def test_a_command_in_a_user_namespace_says_at_once_that_it_cannot_trust_the_daemon():
    if subprocess.run(f"{BOB} unshare --map-current-user true", shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    for command in ("srun true", "sbatch --wrap true", "squeue"):
        error = atf.run_command_error(f"{BOB} unshare --map-current-user {command}", fatal=True, xfail=True)
        assert "cannot be authenticated from inside a container" in error
