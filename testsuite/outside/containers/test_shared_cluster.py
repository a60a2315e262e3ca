"""Containers of an ordinary user on a cluster that root runs, and that has no ConstrainDevices."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pexpect
import psutil
import pytest

import atf

engines = pytest.mark.parametrize("engine", ["apptainer", "podman"])
runtimes = pytest.mark.parametrize("runtime", ["apptainer", "podman", "crun"])


@pytest.fixture(scope="module")
def site(start_site):
    site = start_site(is_run_by_root=True)
    site.configure("cgroup.conf", "ConstrainDevices=no\n")
    return site


@pytest.fixture
def podman(site):
    """For what does not depend on the engine, since this one starts sooner."""
    return site.options("podman")


@runtimes
def test_a_gpu_job_runs_on_two_nodes(site, runtime):
    site.check_two_node_gpu_job(runtime)


@runtimes
def test_a_script_takes_signals_and_ends_with_its_own_exit_code(site, runtime):
    Path("job").write_text(
        "#!/bin/sh\n"
        "trap 'echo USR1' USR1\n"
        "trap 'cat /release; exit 3' TERM\n"
        f"setsid sleep 600 &\ntouch {Path.cwd()}/made\necho $1\nwhile true; do sleep 600 & wait $!; done\n"
    )
    job = site.submit(f"-o out {site.options(runtime)} job started")
    atf.wait_for_text("out", "started")
    site.output(f"scancel --full --signal=USR1 {job}")
    atf.wait_for_text("out", "USR1\n")
    site.output(f"scancel {job}")
    site.check_nothing_is_left()
    assert [line for line in Path("out").read_text().split("\n") if line in ("USR1", "one")] == ["USR1", "one"]
    assert site.output(f"sacct -nP -j {job}.batch -o ExitCode").split()[-1] == "3:0"
    assert Path("made").stat().st_uid == site.user.pw_uid


@engines
def test_variables_mounts_and_identity(site, engine):
    Path("data").mkdir(0o777)
    Path("data").chmod(0o777)
    look = "echo $A $B $C $PWD $(id -un); touch /new /rw/new; touch /ro/no || ls $HOME/doc >/dev/null && echo home"
    options = "--container-env=B --container-mounts=./data:/ro:ro,./data:/rw --container-workdir=/rw"
    variables = "env A=job B=job C=job HOME=/usr/share"
    output = site.output(f"{variables} srun {site.options(engine)} {options} sh -ec '{look}'")
    assert output == f"image job job /rw {site.user.pw_name}\nhome\n"
    assert os.listdir("data") == ["new"]

    look = "id -u; pwd; ls -d /new $HOME/doc; touch /other || echo read-only"
    options = "--no-container-mount-home --container-remap-root --container-readonly"
    output = site.output(f"{variables} srun {site.options(engine)} {options} sh -c '{look}'")
    assert output == f"0\n{Path.cwd()}\nread-only\n"


@engines
def test_an_image_is_fetched_once_for_a_node_and_again_when_its_tag_moves(site, registry, make_image, engine):
    site.options(engine)
    image = make_image(work_dir="/workspace")
    options = f"-w node1 --container-engine={engine} --container-image={registry.push(engine, image)}"
    step = f"srun -n2 --overlap {options} sh -c 'echo $(cat /release) $PWD'"
    atf.make_bash_script("steps", f"{step} & {step}; wait")
    assert site.output("salloc -w node1 -n2 ./steps") == "one /workspace\n" * 4
    assert registry.downloads(engine, image) == 1
    registry.push(engine, make_image("two", work_dir="/etc"))
    assert site.output(step) == "two /etc\n" * 2


@engines
def test_a_named_container_keeps_its_changes_on_its_node(site, engine):
    named = f"--container-name={engine}-kept --container-mounts=.:/mnt/here"
    site.output(f"srun -w node1 {site.options(engine)} {named} sh -c 'echo changed > /release'")
    assert site.output(f"srun -w node1 {named} sh -c 'cat /release; echo $A'") == "changed\nimage\n"
    assert f"there is no container named {engine}-kept" in site.run(f"srun -w node2 {named} true")["stderr"]


@engines
@pytest.mark.parametrize("is_own", [True, False])
def test_a_directory_is_an_image_that_stays_as_it_is(site, make_image, engine, is_own):
    make_image().write_directory(Path("root"))
    if is_own:
        subprocess.run(["chown", "-R", f"{site.user.pw_name}:", "root"], check=True)
    options = f"{site.options(engine)} --container-image=./root"
    assert site.output(f"srun {options} sh -c 'cat /release; echo changed > /release'") == "one\n"
    assert Path("root/release").read_text() == "one\n"


def test_a_squashfs_file_has_its_variables_in_etc_environment(site, make_image):
    site.options("apptainer")
    mksquashfs = shutil.which("mksquashfs", path=f"{os.environ['PATH']}:/opt/apptainer/bin")
    make_image().write_directory(Path("root"))
    Path("root/etc/environment").write_text("# a comment\nA=one two\n")
    subprocess.run([mksquashfs, "root", "image.sqsh", "-quiet", "-no-progress"], check=True)
    assert site.output("env A=job srun --container-image=image.sqsh sh -c 'echo $A'") == "one two\n"


def test_a_sif_file_runs_under_apptainer_only(site, podman):
    site.options("apptainer")
    site.output(f"apptainer --silent build image.sif docker-archive:{site.root}/image.tar")
    assert site.output("srun --container-image=image.sif sh -c 'echo $A'") == "image\n"
    assert "need Apptainer" in site.run(f"srun {podman} --container-image=image.sif true")["stderr"]


@engines
def test_a_bad_image_fails_its_job_and_not_its_node(site, registry, engine):
    options = f"{site.options(engine)} --container-image={registry.address}#missing"
    job = site.submit(f"-o out {options} --wrap 'echo ran'")
    atf.wait_for_job_state(job, "FAILED", fatal=True)
    [line] = Path("out").read_text().splitlines()
    assert line.startswith("slurmstepd: error: the container cannot be started on node") and "manifest unknown" in line
    assert atf.get_job_parameter(job, "Restarts") == "0"
    site.check_nothing_is_left()
    assert site.output("sinfo -h -o %t") == "idle\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--container-image=/no/such", "/no/such: No such file or directory"),
        ("--container-image=/etc/hosts", "/etc/hosts is not a SIF file"),
        ("--container-mounts=/no/such:/x", "/no/such, which --container-mounts names, does not exist"),
        ("--container-workdir=/no/such", "its working directory /no/such: No such file or directory"),
    ],
)
def test_a_mistake_gets_one_line(site, podman, options, cause):
    [line] = site.run(f"srun {podman} {options} true", fatal=True, xfail=True)["stderr"].splitlines()
    assert cause in line


def test_one_user_s_umask_does_not_close_the_node_s_containers_to_others(site, podman):
    directory = site.spool / "node2/containers"
    shutil.rmtree(directory, ignore_errors=True)
    site.output(f"sh -c 'umask 077; sbatch -W -w node2 -o out {podman} --wrap umask'")
    assert Path("out").read_text().endswith("0077\n")
    assert (Path("out").stat().st_mode & 0o777, directory.stat().st_mode & 0o777) == (0o600, 0o711)


def test_root_gets_no_container(site, podman):
    assert "never run as root" in atf.run_command_error(f"srun {podman} true", fatal=True, xfail=True)


@pytest.mark.parametrize(("engine", "state"), [("apptainer", "CANCELLED"), ("podman", "TIMEOUT")])
def test_a_fetch_that_hangs_can_be_cancelled_and_reaches_its_time_limit(site, registry, engine, state):
    registry.requests.clear()
    image = f"{site.options(engine)} --container-image={registry.address}#stalled"
    job = site.submit(f"-o out {image} --wrap 'echo ran'")
    atf.repeat_until(lambda: any("/stalled/" in request for request in registry.requests), fatal=True)
    end = {"CANCELLED": f"scancel {job}", "TIMEOUT": f"scontrol update JobId={job} EndTime=now+1"}
    atf.run_command(end[state], fatal=True)
    atf.wait_for_job_state(job, state, fatal=True)
    site.check_nothing_is_left()
    assert "CANCELLED AT" in Path("out").read_text() and "ran\n" not in Path("out").read_text()


def test_an_srun_that_is_terminated_during_a_fetch_ends_its_step(site, registry, podman):
    registry.requests.clear()
    line = f"exec {site.as_user} srun {podman} --container-image={registry.address}#stalled true"
    with subprocess.Popen(line, shell=True, stdin=subprocess.DEVNULL) as srun:
        atf.repeat_until(lambda: any("/stalled/" in request for request in registry.requests), fatal=True)
        srun.terminate()
        assert srun.wait(atf.commands.TIMEOUT) == 128 + signal.SIGTERM
    site.check_nothing_is_left()


def test_task_prologs_and_epilogs_run_outside(site, podman):
    atf.make_bash_script("prolog", "test -e /usr/bin/env && echo export FROM_PROLOG=outside")
    atf.make_bash_script("epilog", "test -e /usr/bin/env && touch done")
    hooks = "--task-prolog=./prolog --task-epilog=./epilog"
    assert site.output(f"srun {hooks} {podman} sh -c 'echo $FROM_PROLOG; cat /release'") == "outside\none\n"
    assert Path("done").exists()


def test_a_task_has_its_input_its_pmi_socket_its_limits_and_its_own_end(site, podman):
    look = 'cat; ulimit -n; echo "cmd=init pmi_version=1 pmi_subversion=1" >&$PMI_FD; head -1 <&$PMI_FD; kill -SEGV $$'
    result = site.run(f"prlimit --nofile=321: srun --mpi=pmi2 {podman} sh -c '{look}'", input="early\n")
    early, limit, answer = result["stdout"].splitlines()
    assert (early, limit) == ("early", "321") and answer.startswith("cmd=response_to_init")
    assert result["exit_code"] == 128 + signal.SIGSEGV and "Segmentation fault" in result["stderr"]


def test_a_shell_has_a_terminal(site, podman):
    shell = pexpect.spawn(f"{site.as_user} srun --pty {podman} sh", timeout=60, encoding="utf-8")
    shell.sendline("test -t 0 && true </dev/tty && echo $(cat /release)$((1 + 1)); exit 4")
    shell.expect("one2")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 4


def test_memory_is_counted_and_limited(site, podman):
    fill = "dd if=/dev/zero of=/dev/null count=1 bs="
    job = int(site.output(f"srun {podman} sh -c 'echo $SLURM_JOB_ID; {fill}100M'"))
    assert 100 <= float(site.output(f"sacct -nP -j {job}.0 --units=M -o MaxRSS").split()[-1].rstrip("M")) < 120
    (site.directory / "etc/cgroup.conf").write_text(
        "ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nMaxSwapPercent=10\n"
    )
    try:
        if atf.run_command_exit("scontrol reconfigure"):
            pytest.skip("this machine cannot constrain memory")
        assert "Out Of Memory" in site.run(f"srun {podman} {fill}400M")["stderr"]
    finally:
        site.configure("cgroup.conf", "ConstrainDevices=no\n")


def test_steps_inherit_an_image_and_the_commands_show_it(site, podman):
    atf.make_bash_script("steps", "srun cat /release; scontrol show job $SLURM_JOB_ID; squeue -h -O Container:200")
    output = site.output(f"salloc {podman} ./steps")
    image = f"{site.root}/image.tar"
    assert output.startswith("one\n") and f"   Container={image}\n" in output and output.split()[-1] == image
    job = output.split()[1].removeprefix("JobId=")
    assert site.output(f"sacct -nP -j {job} -o Container") == f"{image}\n" * 2


def test_a_job_with_a_snapshot_sees_the_frozen_code(site, podman):
    Path("project").mkdir()
    Path("project/code").write_text("frozen\n")
    subprocess.run(["chown", "-R", f"{site.user.pw_name}:", "project"], check=True)
    site.output("git init -q project")
    options = f"--snapshot --hold {podman} --container-mounts=.:/work --wrap 'cat code /work/code; touch /work/made'"
    job = int(site.output(f"env -C project sbatch --parsable -o {Path.cwd()}/out {options}"))
    Path("project/code").write_text("edited\n")
    site.output(f"scontrol release {job}")
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    assert Path("out").read_text().startswith("frozen\n" * 2) and Path("project/made").exists()


@engines
def test_nvidia_s_driver_comes_from_the_node(site, engine):
    Path("libcuda.so.550.1").write_text("driver\n")
    atf.make_bash_script("ldconfig", f"echo '\tlibcuda.so.1 (libc6,x86-64) => {Path.cwd()}/libcuda.so.550.1'")
    Path("nvidia-smi").write_text("#!/bin/sh\ncat ${LD_LIBRARY_PATH#/mine:}/libcuda.so.1\n")
    Path("nvidia-smi").chmod(0o755)
    keep = "--export=ALL,LD_LIBRARY_PATH=/mine --container-env=LD_LIBRARY_PATH"
    command = f"env -u LD_LIBRARY_PATH PATH=$PWD:$PATH srun --gpus=1 {site.options(engine)} {keep} nvidia-smi"
    assert site.output(command) == "driver\n"


def test_the_next_container_removes_what_a_lost_supervisor_has_left(site, podman):
    job = site.submit(f"-w node1 -o out --no-requeue {podman} --wrap 'echo $PPID; sleep 600'")
    psutil.Process(int(atf.wait_for_text("out"))).kill()
    atf.wait_for_job_state(job, "NODE_FAIL", fatal=True)
    site.output(f"srun -w node1 {podman} true")
    site.check_nothing_is_left()


def test_an_image_that_no_step_has_used_for_long_is_removed(site, podman):
    site.output(f"srun -w node1 {podman} true")
    images = site.spool / f"node1/containers/{site.user.pw_uid}/images"
    for cache in images.iterdir():
        os.utime(cache, (0, 0))
    Path("other.tar").write_bytes((site.root / "image.tar").read_bytes())
    site.output(f"srun -w node1 {podman} --container-image=other.tar true")
    assert len(list(images.iterdir())) == 1
    site.check_nothing_is_left()


def test_a_bundle_follows_slurm_s_rules(site):
    options = f"{site.options('crun')} --container-id=mine"
    look = "echo $(cat /release) $A $B ${EXCLUDED-unset} $PWD $SLURM_CONTAINER $SLURM_CONTAINER_ID"
    output = site.output(f"env A=job EXCLUDED=1 salloc {options} sh -c '{look}'")
    assert output == f"one job image unset /workspace {site.root}/bundle mine\n"

    job = site.submit(f"{options} --wrap 'sleep 600'")
    atf.wait_for_job_state(job, "RUNNING", fatal=True)
    assert site.output(f"srun --jobid={job} --overlap ls {site.root}/image.tar /usr/bin/env")  # it is on the node
    [shown] = json.loads(site.output(f"squeue --json -j {job}"))["jobs"]
    assert (shown["container"], shown["container_id"]) == (f"{site.root}/bundle", "mine")
    site.output(f"scancel {job}")
    site.check_nothing_is_left()


def test_other_forms_of_oci_conf(site):
    bundle = site.options("crun")
    site.options("apptainer")
    before = (site.directory / "etc/oci.conf").read_text()
    here = Path.cwd()
    try:
        site.configure(
            "oci.conf",
            f"ContainerPath={here}/job%j\nMountSpoolDir=/workspace\nCreateEnvFile=newline\n"
            f'RunTimeCreate="cp %e {here}/environment; {site.crun} create --bundle %b %n.%u.%j.%s.%t"\n'
            f'RunTimeStart="{site.crun} start %n.%u.%j.%s.%t"\n'
            f'RunTimeDelete="{site.crun} delete --force %n.%u.%j.%s.%t"\n',
        )
        assert site.output(f"env A=job srun {bundle} sh -c 'grep ^A= /workspace/*/environment'") == "A=job\n"
        assert os.listdir() == ["environment"]
        site.check_nothing_is_left()

        site.configure("oci.conf", f'RunTimeRun="crun --root={site.home}/crun run --bundle %b %n.%u.%j.%s.%t"\n')
        assert site.output(f"srun {bundle} cat /release") == "one\n"
        shutil.rmtree(site.home / "crun")  # there was no RunTimeDelete

        site.configure("oci.conf", 'IgnoreFileConfigJson=true\nRunTimeRun="apptainer -s exec --userns %r %@"\n')
        assert site.output(f"srun {bundle}/rootfs cat /release") == "one\n"
        site.configure("oci.conf", "")
        assert "--container needs an oci.conf" in site.run(f"srun {bundle} true")["stderr"]
    finally:
        site.configure("oci.conf", before)
