"""Heterogeneous jobs and steps, through sbatch, salloc, srun and the queries."""

from pathlib import Path

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(3, [("CPUs", 4), ("Gres", "gpu:2")])
    atf.require_slurm_running()


def lines(command):
    return atf.run_command_output(command, fatal=True).splitlines()


def test_each_component_of_a_step_has_its_own_command_files_and_resources():
    show = 'sh -c "echo \\$SLURM_PROCID/\\$SLURM_NTASKS \\$SLURM_JOB_ID c\\$SLURM_CPUS_PER_TASK g\\$SLURM_GPUS_ON_NODE"'
    Path("job").write_text(
        "#!/bin/sh\n#SBATCH -n1 -c2 -J pair -o out\n#SBATCH hetjob\n#SBATCH -n2 -N1 --gpus=2\n"
        "echo $SLURM_HET_SIZE $SLURM_JOB_ID_HET_GROUP_1 $SLURM_JOB_NAME_HET_GROUP_1\n"
        f"srun -o first {show} : -o second {show}\n"
        f"srun -n1 --het-group=1 {show}\nexit 3\n"
    )
    result = atf.run_command("sbatch --parsable --wait job")
    job = int(result["stdout"])
    assert result["exit_code"] == 3
    assert Path("out").read_text() == f"2 {job + 1} pair\n0/1 {job} c g2\n"
    assert Path("first").read_text() == f"0/3 {job} c2 g\n"
    assert sorted(Path("second").read_text().splitlines()) == [f"1/3 {job} c g2", f"2/3 {job} c g2"]

    def listed(options):
        return [line.replace(str(job), "N", 1) for line in lines(f"sacct -nP -o jobid {options}")]

    assert listed(f"-j {job}") == ["N+0", "N+0.batch", "N+0.0", "N+1", "N+1.0", "N+1.1"]
    assert listed(f"-X -j {job}+1") == listed(f"-X -j {job + 1}") == ["N+1"]
    assert listed(f"-X -j {job} --whole-hetjob=no") == ["N+0"]
    assert listed(f"-X -j {job}+1 --whole-hetjob") == ["N+0", "N+1"]


def test_only_a_filter_under_ctld_cancels_one_component_of_a_pending_job():
    job = atf.submit_job_sbatch("--hold -J kept : -J dropped --wrap=true", fatal=True)
    assert atf.run_command_exit("scancel --name=dropped") != 0
    assert atf.run_command_exit(f"scancel --ctld {job}+1") != 0
    lines("scancel --ctld --name=dropped")
    lines(f"scontrol release {job}+0")
    assert lines("squeue -h -o '%j %T %r'") == ["kept PENDING WaitingForComponent"]
    explanation = atf.run_command_output(f"batchyard why {job}")
    assert "can never start" in explanation
    assert f"{job}+1 was cancelled" in explanation
    lines(f"scancel {job}")
    assert lines(f"sacct -nXP -o state -j {job}")[0].startswith("CANCELLED")


def test_srun_makes_its_own_job_and_fails_if_any_component_does():
    result = atf.run_command("srun -l -n2 : -n1 sh -c 'read word; echo $word; exit $SLURM_PROCID'", input="hello\n")
    assert sorted(result["stdout"].splitlines()) == ["0: hello", "1: hello", "2: hello"]
    assert result["exit_code"] == 2


def test_commands_name_the_whole_job_or_one_component():
    job = atf.submit_job_sbatch("-t9 : -n2 : -t5 --wrap 'sleep 100'", fatal=True)

    def queue(ids=job):
        return [line.replace(str(job), "N", 1) for line in lines(f"squeue -h -S i -o '%i %t %l' -j {ids}")]

    assert queue() == ["N+0 R 9:00", "N+1 R 9:00", "N+2 R 5:00"]
    atf.run_command(f"scontrol update job={job} TimeLimit=4; scontrol update job={job}+0 TimeLimit=3", fatal=True)
    assert queue(f"{job}+0,{job + 2}") == ["N+0 R 3:00", "N+2 R 4:00"]
    assert f"HetJobId={job} HetJobOffset=1" in lines(f"scontrol show job {job}+1")[0]
    assert "individual component" in atf.run_command_error(f"scontrol suspend {job}+1")
    atf.run_command(f"scancel {job}+1; scontrol suspend {job}", fatal=True)
    assert queue() == ["N+0 S 3:00", "N+2 S 4:00"]
    atf.run_command(f"scancel {job}+0", fatal=True)
    atf.repeat_until(lambda: not queue(), fatal=True)


def test_within_a_single_job_the_components_of_a_step_get_different_nodes():
    job = atf.submit_job_sbatch("-N2 -n4 --wrap 'sleep 100'", fatal=True)
    show = "printenv SLURMD_NODENAME"
    nodes = [line.split()[1] for line in sorted(lines(f"srun --jobid={job} -l {show} : -n2 {show}"))]
    assert nodes[0] != nodes[1] == nodes[2]
    assert lines(f"sacct -nP -o jobid -j {job}.0") == [f"{job}.0+0", f"{job}.0+1"]
    assert "Allocation failure" in atf.run_command_error(f"srun --jobid={job} : : true")
    assert "HetJob allocation" in atf.run_command_error(f"srun --jobid={job} --het-group=0 true")
