"""`sbatch --snapshot`: what a job sees, where its files end up, and the life of its copy."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import atf
from batchyard.client import Batch, Cluster, Error, State
from batchyard.client.snapshot.lifetime import IDLE_SECONDS

GIT = "git -c user.name=a -c user.email=a@b -c protocol.file.allow=always"
STORE = Path(f".git/batchyard-{os.getuid()}")
ALICE = "setpriv --reuid=61101 --regid=61101 --clear-groups env HOME=$PWD"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(1, [("CPUs", 4)])
    atf.require_slurm_running()


@pytest.fixture(autouse=True)
def project(monkeypatch):
    """Each test runs at the top of a work tree that has one commit."""
    Path("home/me/project").mkdir(parents=True)
    monkeypatch.chdir("home/me/project")
    Path(".gitignore").write_text("data/\noutputs/\n*.pt\n")
    shell(f"git init -q; echo 'echo one' >train.sh; git add .; {GIT} commit -qm a")


def shell(line):
    return atf.run_command_output(f"set -e; {line}", fatal=True)


def submit(command, options=""):
    return Cluster().submit(Batch(f"set -e\n{command}", snapshot=True, options=options.split()))


def finish(job_id):
    """Releases the job, and gives its log."""
    if Cluster().jobs(job_id)[0].reason == "JobHeldUser":
        shell(f"scontrol release {job_id}")
    [job] = Cluster().wait(job_id, timeout=60)
    assert job.state is State.COMPLETED, job.stdout.read_text()
    return job.stdout.read_text(errors="surrogateescape")


def run(command, options=""):
    return finish(submit(command, options))


def until(name):
    """A line that waits for a live file."""
    return f"until [ -e {Path.cwd().parents[2] / name} ]; do sleep 0.02; done"


def tell(name):
    (Path.cwd().parents[2] / name).touch()


def copies():
    return sorted((STORE / "copies").iterdir())


def make_idle():
    then = time.time() - IDLE_SECONDS - 1
    for copy in copies():
        os.utime(copy / "used", (then, then))


def test_later_edits_change_nothing_and_git_is_left_alone():
    shell("echo 'echo two' >train.sh; echo new >new.txt; echo x >gone; git add gone; rm gone")
    state = "git status --short; git for-each-ref; git worktree list; git count-objects; cksum .git/index"
    shell("git status")
    before = shell(f"GIT_OPTIONAL_LOCKS=0 bash -c '{state}'")
    script = "cd $SLURM_SUBMIT_DIR; srun sh train.sh; cat new.txt; ls; git rev-parse HEAD; git diff --name-only"
    job_id = shell(f"sbatch --parsable -H --snapshot -o ../log --wrap '{script}'").strip()
    assert shell(f"GIT_OPTIONAL_LOCKS=0 bash -c '{state}'") == before
    assert STORE.stat().st_mode & 0o777 == 0o700
    commit = shell("git rev-parse HEAD").strip()
    shell("echo 'echo three' >train.sh; rm new.txt; mkdir more; touch later.py more/a.yaml")
    shell(f"git add .; {GIT} commit -qm b")
    assert finish(job_id).split() == ["two", "new", "new.txt", "train.sh", commit, "train.sh"]
    assert atf.get_job_parameter(job_id, "WorkDir") == str(Path.cwd())
    assert f"commit {commit[:7]}" in shell(f"batchyard why {job_id}")


def test_links_modes_odd_names_and_submodules_are_kept():
    odd = os.fsdecode(b"-a \n\xff*")
    Path(odd).write_text("odd\n")
    shell(
        f"git clone -q . ../library; {GIT} submodule -q add ../library lib; git init -q nested; echo nested >nested/f;"
        "printf '#!/bin/sh\\necho tool' >a.out; chmod +x a.out; ln -s $PWD/train.sh absolute; ln -s train.sh relative;"
        "echo far >../../../far; ln -s ../../../far far; echo beside >../beside"
    )
    script = (
        "cat ./-a* nested/f far ../beside; ./a.out; sh absolute; sh relative; sh lib/train.sh; git status >/dev/null"
    )
    job_id = submit(script, "-H")
    shell('for f in ./-a* nested/f a.out train.sh lib/train.sh; do echo false >"$f"; done')
    assert finish(job_id).split() == ["odd", "nested", "far", "beside", "tool", "one", "one", "one"]


@pytest.mark.parametrize("make", ["git init -q ../other; cp train.sh ../other", "git worktree add -q ../other"])
def test_a_repository_without_a_commit_and_a_linked_work_tree(make, monkeypatch):
    shell(make)
    monkeypatch.chdir("../other")
    before = shell("git status --short")
    job_id = submit("sh train.sh", "-H")
    assert shell("git status --short") == before
    shell("git clean -qfdx; echo false >train.sh")
    assert finish(job_id) == "one\n"


def test_ignored_files_are_live_even_if_they_come_later():
    shell("mkdir src outputs; touch src/a.py; echo old >src/weights.pt")
    job_id = submit("cat weights.pt ../data/set ../runs/x.pt; sh ../train.sh; echo made >../outputs/a", "-H -D src")
    shell("mkdir data runs; echo new >src/weights.pt; echo set >data/set; echo x >runs/x.pt; echo false >train.sh")
    assert finish(job_id).split() == ["new", "set", "x", "one"]
    assert Path("outputs/a").read_text() == "made\n"
    assert Path(f"src/slurm-{job_id}.out").exists()


@pytest.mark.parametrize(
    ("directory", "script"), [("outputs/7", "../../train.sh"), ("../../..", "$SLURM_SUBMIT_DIR/train.sh")]
)
def test_a_working_directory_that_is_not_frozen(directory, script):
    shell("mkdir -p outputs/7")
    job_id = submit(f"sh {script}; echo made >made", f"-H -D {directory}")
    shell("echo false >train.sh")
    assert finish(job_id) == "one\n"
    assert Path(directory, "made").read_text() == "made\n"
    assert not Path(directory, "made").is_symlink()


def test_new_files_show_while_jobs_run_and_move_when_the_last_has_ended():
    slow = submit(
        f"mkdir -p outputs scratch; echo a >outputs/a; echo b >b.tmp; {until('go')}; mv b.tmp b; rmdir scratch"
    )
    atf.wait_for_text("outputs/a")
    run("echo c >outputs/c; echo d >../d; ln -s $PWD/outputs/c latest")
    assert Path("outputs/c").read_text() == "c\n"
    shell("echo 'echo two' >train.sh; cd outputs; sbatch -W --snapshot -o e --wrap 'sh ../train.sh'")
    assert Path("outputs/e").read_text() == "two\n"  # following the link has not tied the job to the older snapshot
    assert "outputs" not in shell("git status --short")
    tell("go")
    finish(slow)
    shutil.rmtree(STORE)
    assert shell("cat outputs/a b outputs/c ../d latest").split() == ["a", "b", "c", "d", "c"]
    assert not os.path.lexists("b.tmp") and not os.path.lexists("scratch")


def test_a_cancelled_job_s_files_are_returned():
    job_id = submit("echo partial >result; echo started; exec sleep 600")
    atf.wait_for_text(f"slurm-{job_id}.out")
    Cluster().cancel(job_id)
    Cluster().wait(job_id, timeout=60)
    assert Path("result").read_text() == "partial\n" and not Path("result").is_symlink()


def test_nothing_is_overwritten_and_the_copy_is_mended():
    shell("echo old >last.pt; mkdir src; echo code >src/a.py")
    writes = "echo job >notes; echo false >>train.sh; echo new >tmp; mv tmp last.pt; rm -r src"
    job_id = submit(writes, "-H")
    later = submit("sh train.sh; cat src/a.py last.pt", "-H")
    shell("echo mine >notes")
    log = finish(job_id)
    assert shell("cat notes train.sh last.pt src/a.py") == "mine\necho one\nnew\ncode\n"
    kept = [f"notes.job{job_id}", f"train.sh.job{job_id}", f"last.pt.before-job{job_id}"]
    assert [Path(name).read_text() for name in kept] == ["job\n", "echo one\nfalse\n", "old\n"]
    assert all(name in log for name in kept)
    assert finish(later).split() == ["one", "code", "new"]


def test_live_files_follow_a_job_s_renames_and_removals():
    shell("mkdir outputs data; echo old >outputs/a; ln -s data/x latest.pt; ln -s $PWD/lock.pt data/own")
    shell("for name in 1 2 3 best lock; do echo $name >$name.pt; done")
    changes = "mv best.pt outputs; mv outputs old; mv 2.pt 3.pt; mv 1.pt 2.pt; rm lock.pt; ln -sf data/y latest.pt"
    later = "test ! -e lock.pt; mkdir outputs; echo new >outputs/a; echo 0 >1.pt; cat old/a 2.pt"
    job_id = submit(f"{changes}; {until('go')}; {later}")
    atf.repeat_until(lambda: Path("old/best.pt").exists() and Path("3.pt").read_text() == "2\n", fatal=True)
    tell("go")
    log = finish(job_id)
    shutil.rmtree(STORE)
    assert log.split()[-2:] == ["old", "1"]
    assert shell("cat old/a old/best.pt outputs/a 1.pt 2.pt 3.pt").split() == ["old", "best", "new", "0", "1", "2"]
    assert sorted(map(str, Path().glob("*before*"))) == [f"{name}.pt.before-job{job_id}" for name in (3, "lock")]
    assert shell("find . -type l -printf '%p %l\\n' | sort").splitlines() == [
        f"./data/own {Path.cwd()}/lock.pt",
        "./latest.pt data/y",
    ]


def test_other_jobs_see_a_job_s_files_before_and_after_they_move():
    shell("mkdir results; echo old >last.pt")
    slow = submit(f"echo started; {until('go')}")
    atf.wait_for_text(f"slurm-{slow}.out")
    run("echo new >tmp; mv tmp last.pt; mkdir -p outputs/run; echo a >outputs/run/a; echo b >results/b; touch made.py")
    resolved = shell("realpath last.pt outputs/run/a results/b").split()
    assert [Path(path).read_text() for path in resolved] == ["new\n", "a\n", "b\n"]
    reader = submit("cat made.py", f"-d afterok:{slow}")
    tell("go")
    finish(reader)
    assert [Path(path).read_text() for path in resolved] == ["new\n", "a\n", "b\n"]
    assert shell("find * -type l") == ""


def test_a_sweep_shares_one_copy_whatever_its_jobs_write():
    shell("mkdir results figures; touch figures/.gitkeep; echo 'x = 1' >module.py")
    script = f"{sys.executable} -c 'import module'; mkdir -p new"
    script += "; for d in results figures new .; do echo >$d/r$SLURM_JOB_ID; done"
    for _ in range(2):
        run(f"unset PYTHONDONTWRITEBYTECODE; {script}", "-o logs/%x-%j.txt")
    shell("for i in 1 2 3; do sbatch --snapshot -W --wrap 'cat results/* logs/*' & pids+=($!); done; wait ${pids[@]}")
    assert len(copies()) == 1
    assert [len(os.listdir(name)) for name in ("results", "figures", "new")] == [2, 3, 2]
    assert not Path("__pycache__").exists()

    shell("echo 'echo plot' >new/plot.sh")  # a script is frozen, even among outputs
    job_id = submit("sh new/plot.sh", "-H")
    shell("echo false >new/plot.sh")
    assert finish(job_id) == "plot\n"


def test_python_imports_the_frozen_code():
    shell(f"{sys.executable} -m venv --without-pip env; mkdir src lib")
    shell("echo 'x = 1' | tee src/by_pth.py lib/by_path.py by_hook.py")
    [site] = Path("env").glob("lib/*/site-packages")
    (site / "a.pth").write_text(f"{Path.cwd()}/src\nimport __editable___finder\n")
    (site / "__editable___finder.py").write_text(f"MAPPING = {{'by_hook': '{Path.cwd()}/by_hook'}}")
    Path("lib/sitecustomize.py").write_text("print('customized')")
    Path("src/main.py").write_text(
        "import by_pth, by_path, __editable___finder as f\n"
        "print(by_pth.x, by_path.x, open(f.MAPPING['by_hook'] + '.py').read())"
    )
    Path("run.py").write_text("import main")
    command = [Path.cwd() / "env/bin/python", Path.cwd() / "run.py"]
    job_id = Cluster().submit(Batch(command, snapshot=True, env={"PYTHONPATH": f"{Path.cwd()}/lib"}, options=["-H"]))
    shell("echo 'x = 2' | tee src/by_pth.py lib/by_path.py by_hook.py run.py")
    assert finish(job_id) == "customized\n1 1 x = 1\n\n"
    assert copies()[0].joinpath("files/me/project/env").is_symlink()


def test_a_job_s_jobs_run_from_its_snapshot():
    inner = "--wrap 'sh ../train.sh; touch made'"
    job_id = submit(f"mkdir stage; cd stage; sbatch -W -o a {inner}; sbatch -W -o b --snapshot {inner}", "-H")
    shell("echo false >train.sh")
    finish(job_id)
    assert shell("cat stage/a stage/b stage/made") == "one\none\n"
    assert len(copies()) == 1 and not Path("stage").is_symlink()


def test_an_idle_copy_is_removed_without_loss_and_built_again():
    held = submit("sh train.sh", "-H")
    [idle] = copies()
    unnoticed_change = "touch -r train.sh .gitignore; echo 'echo two' >train.sh; touch -r .gitignore train.sh"
    shell(f"cd {idle}/files/me/project; echo left >left; {unnoticed_change}")
    shell("touch new.py")
    running = submit(f"echo started; {until('go')}; sh train.sh")
    atf.wait_for_text(f"slurm-{running}.out")
    make_idle()
    shell(f"echo false >train.sh; {GIT} commit -q --amend -am b")
    shell("git reflog expire --expire=now --all; git gc -q --prune=now")
    run("true")
    assert not idle.exists() and len(copies()) == 2
    assert shell("cat left train.sh.snapshot") == "left\necho two\n"
    tell("go")
    assert finish(running) == "started\none\n"
    assert finish(held) == "one\n"


def test_a_rerun_has_the_old_snapshot_or_a_new_one():
    job_id = Cluster().submit(Batch(["sh", Path.cwd() / "train.sh"], snapshot=True))
    finish(job_id)
    shell(f"echo 'echo two' >train.sh; rm -r {STORE}/copies/*; batchyard rerun {job_id}")
    assert finish(job_id).split()[-1] == "one"
    shell(f"batchyard rerun --snapshot {job_id}")
    assert finish(job_id).split()[-1] == "two"


def test_a_rerun_in_another_work_tree_freezes_that_one():
    job_id = submit("sh train.sh", f"-o {Path.cwd()}/../log")
    finish(job_id)
    shell("git clone -q . ../other; echo 'echo two' >../other/train.sh")
    shell(f"batchyard rerun --snapshot -H -D ../other {job_id}; echo false >../other/train.sh")
    assert finish(job_id).split()[-1] == "two"


def test_a_job_fails_rather_than_run_live_code():
    job_id = submit("touch ran", "-H")
    shutil.rmtree(STORE)
    shell(f"scontrol release {job_id}")
    [job] = Cluster().wait(job_id, timeout=60)
    assert job.state is State.FAILED and not Path("ran").exists()
    assert "cannot open the job's snapshot" in job.stdout.read_text()


def test_refusals_and_warnings():
    shell("sbatch --snapshot --test-only --wrap true")
    assert not STORE.exists()
    error = atf.run_command_error("cd ..; sbatch --snapshot --wrap true", fatal=True, xfail=True)
    assert error == f"sbatch: error: --snapshot needs a git work tree, and {Path.cwd().parent} is not in one\n"

    shell("truncate -s 3G model.bin; truncate -s 2M small.bin")
    with pytest.raises(Error, match=r"take 3.0 GiB, .* the largest are model.bin \(3.0 GiB\), small.bin \(2.0 MiB\)"):
        submit("true")
    assert copies() == []
    shell("echo 'model.bin -snapshot' >.git/info/attributes")
    assert run("stat -Lc %s model.bin") == f"{3 << 30}\n"

    error = atf.run_command_error("HOME=${PWD%/*} sbatch -W --snapshot --wrap 'cd ~/project && true'", fatal=True)
    assert "the script names ~/project, which is not frozen" in error
    error = atf.run_command_error("mkdir data; sbatch -W --snapshot --wrap 'du data/. .; find data'", fatal=True)
    assert "reaches data through a link, which find may not follow" in error


def test_all_is_done_with_the_user_s_rights():
    atf.require_other_users()
    shell("chown -R 61101:61101 .")
    atf.run_command(f"{ALICE} sbatch -W --snapshot -o log --wrap 'sh train.sh >made; touch ../denied'", fatal=True)
    assert shell("find . ! -uid 61101; cat made") == "one\n"
    assert not os.path.lexists("../denied")
    assert "denied stays there, since it cannot be moved to the work tree: Permission denied" in Path("log").read_text()
