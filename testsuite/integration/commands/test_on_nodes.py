"""The commands that act on the nodes of a running job: sbcast, srun --bcast and --mem-bind, and scontrol listpids."""

import os
import shutil
from pathlib import Path

import pytest

import atf


@pytest.fixture(scope="module")
def job():
    """It has two nodes, and its step 0 runs only on the second."""
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()
    pids = atf.module_tmp_path / "pids"
    task = "sleep 600 & echo $$ $!; wait"
    atf.make_bash_script(atf.module_tmp_path / "job", f"srun -N1 -n1 -wnode2 sh -c '{task}'")
    job = atf.submit_job_sbatch(f"-N2 -n4 -o {pids} {atf.module_tmp_path}/job", fatal=True)
    atf.wait_for_text(pids)
    return job


def test_a_file_arrives_whole_and_replaces_another_only_by_force(job):
    data = os.urandom(50_000) + bytes(50_000)
    Path("source").write_bytes(data)
    os.chmod("source", 0o751)
    os.utime("source", (1000, 2000))
    atf.run_command(f"sbcast -j{job} --preserve --compress --size=16k source copy", fatal=True)
    assert (os.stat("copy").st_mode & 0o7777, os.stat("copy").st_mtime) == (0o751, 2000)
    assert Path("copy").read_bytes() == data

    Path("source").write_text("new")
    result = atf.run_command(f"sbcast -j{job}.0 source copy")
    assert (result["exit_code"], result["stderr"]) == (17, "sbcast: error: REQUEST_FILE_BCAST(node2): File exists\n")
    with open("copy", "rb") as reader:
        atf.run_command(f"sbcast -j{job} -wnode1 --force source copy", fatal=True)
        assert reader.read() == data  # whoever has the old file open keeps all of it
    assert Path("copy").read_text() == "new" and os.stat("copy").st_mtime > 2000
    assert sorted(os.listdir()) == ["copy", "source"]
    assert atf.run_command_output(f"sacct -nP -j{job} -oJobID").split() == [str(job), f"{job}.batch", f"{job}.0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-j{job} missing copy", "Can't open `missing`: No such file or directory"),
        ("-j{job} -wnode3 /bin/sh copy", "Not all nodes in --nodelist/-w 'node3' are in job"),
        ("-j{job}.7 /bin/sh copy", "lookup error: Invalid job id specified"),
        ("-j{job} /bin/sh directory/", "Target filename cannot be a directory."),
    ],
)
def test_a_bad_broadcast_gets_one_line(job, arguments, message):
    [line] = atf.run_command_error(f"sbcast {arguments.format(job=job)}", xfail=True, fatal=True).splitlines()
    assert message in line


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_srun_runs_the_copy_with_its_libraries(job):
    options = f"--jobid={job} --overlap -N1 -n1 -wnode1 --bcast --send-libs --bcast-exclude=none"
    maps = atf.run_command_output(f"srun {options} cat /proc/self/maps", fatal=True)
    [copy] = Path.cwd().glob(f"slurm_bcast_{job}.*_node1")
    assert f"{copy}\n" in maps and f"{copy}_libs/libc." in maps


def test_scontrol_lists_the_processes_of_a_node(job):
    task, child = (atf.module_tmp_path / "pids").read_text().split()
    rows = [line.split() for line in atf.run_command_output(f"scontrol listpids {job} node2", fatal=True).splitlines()]
    assert rows[1:] == [[task, str(job), "0", "0", "0"], [child, str(job), "0", "-", "-"]]
    assert atf.run_command_output("scontrol liststeps node1").split() == ["JOBID", "STEPID", str(job), "batch"]
    assert atf.run_command_output("scontrol listjobs").split() == ["JOBID", str(job)]
    assert atf.run_command_output(f"scontrol pidinfo {child}").startswith(f"Slurm JobId={job}.0 ends at ")
    assert atf.run_command_error(f"scontrol pidinfo {os.getpid()}") == "Failed to locate job for requested pid\n"
    assert f"Active Steps             = {job}.0\n" in atf.run_command_output(
        "SLURMD_NODENAME=node2 scontrol show slurmd"
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="needs a kernel with NUMA")
def test_a_task_s_memory_is_bound(job):
    task = "sh -c 'echo $SLURM_MEM_BIND; head -1 /proc/self/numa_maps'"
    command = f"SLURM_MEM_BIND=verbose srun --jobid={job} --overlap -N1 -n1 --mem-bind=map_mem:0 {task}"
    result = atf.run_command(command, fatal=True)
    variable, _address, policy, *_ = result["stdout"].split()
    assert (variable, policy) == ("verbose,map_mem:0", "bind:0")
    assert result["stderr"].startswith("mem-bind=MAP - node")
