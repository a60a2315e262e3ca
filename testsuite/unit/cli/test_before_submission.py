"""What sbatch, salloc and srun do before they submit: finding files, refusing values, and listing their options."""

import os
from datetime import datetime
from pathlib import Path

import pytest

from batchyard.cli import entry, sbatch
from batchyard.cli.common.console import Console
from batchyard.cli.submission import command_context
from batchyard.client.submit.batch import build_payload
from batchyard.client.submit.foreign_directives import translate_bsub, translate_pbs
from batchyard.client.submit.job_environment import job_umask, submission_variables
from batchyard.conf.values.times import parse_time
from batchyard.sched.model.environment import unpack
from batchyard.sched.model.filenames import expand
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.step import BATCH_STEP


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN", "SALLOC"))]:
        monkeypatch.delenv(name)


def context(argv=(), **environ):
    return command_context(list(argv), Console("sbatch"))._replace(environ=environ)


def batch(line, **environ):
    return sbatch.read_batch_job(line.split(), context(line.split(), **environ), Console("sbatch"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("noon-tomorrow", "2026-06-16T12:00"),
        ("tomorrowteatime", "2026-06-16T16:00"),
        ("tomorrowT4:30pm", "2026-06-16T16:30"),
        ("18:00-0704", "2026-07-04T18:00"),
        ("10:00-11:00", "2026-06-16T11:00"),
        ("2027-01-02-tomorrow", "2026-06-16T00:00"),
    ],
)
def test_the_parts_of_a_time_come_in_any_order_and_the_last_counts(text, expected):
    now = datetime(2026, 6, 15, 13, 30).timestamp()
    assert parse_time(text, now) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize("text", ["", "-", "noon-", "t10:00", "2027-01-02T03", "12", "123456789", "uts"])
def test_a_part_that_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_time(text, 0)


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ("--no-such-option", 255, "unrecognized option"),
        ("--mem=lots", 255, "Invalid --mem specification"),
        ("-N3-2", 255, "Maximum node count 2 is less than minimum node count 3"),
        ("--nice=2147483646", 255, "out of range"),
        ("--uid=no-such-user", 255, "there is no user no-such-user"),
        ("-n0", 1, 'Invalid numeric value "0" for --ntasks.'),
        ("-d {cause}", 1, "Job dependency problem: '{cause}'"),
        ("-Q -v", 1, "don't specify both"),
    ],
)
def test_a_bad_option_gets_slurms_words_and_status(argv, status, message, capfd, monkeypatch):
    argv = [*argv.split(), "--wrap=true"]
    assert entry.run("sbatch", argv) == status
    assert message in capfd.readouterr().err
    monkeypatch.setenv("SLURM_EXIT_ERROR", "7")
    assert entry.run("sbatch", argv) == 7


def test_help_as_a_value_lists_the_values(capfd):
    assert entry.run("srun", ["--hint=help"]) == 0
    assert "memory_bound" in capfd.readouterr().out


def test_verbose_lists_the_options_of_all_three_sources_but_no_secret(capfd):
    Path("job").write_text("#!/bin/sh\n#SBATCH -N1-2 -t 90 --mem=1G\n")
    batch("-vv -H --mem=2G --notify=json://host/secret job", SBATCH_ACCOUNT="lab")
    lines = [" ".join(line.split()[1:]) for line in capfd.readouterr().err.splitlines()]
    listed = [
        "account : lab",
        "hold : set",
        "mem : 2G",
        "nodes : 1-2",
        "notify : set",
        "time : 01:30:00",
        "verbose : 2",
    ]
    assert lines[2:9] == listed
    assert lines[-1].startswith("debug: propagating UMASK=")


def test_a_script_is_found_here_then_in_the_jobs_directory_and_then_in_the_path():
    for directory in ("path", "work", "."):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "job").write_text(f"#!/bin/sh\n# {directory}\n")
        job = batch("-D work job", PATH=os.path.abspath("path"))
        assert job.script.endswith(f"# {directory}\n".encode())
        assert job.spec.command == os.fsencode(os.path.abspath(f"{directory}/job"))


def test_export_adds_to_an_export_file():
    Path("variables").write_bytes(b"A=1\0")
    job = batch("--export-file=variables --export=B,C=3 --wrap=true")
    variables = unpack(Payload.of(build_payload(job, context(B="2", D="4"), {})).environment)
    assert [variables.get(name) for name in "ABCD"] == ["1", "2", "3", None]


def test_hydra_gets_sruns_arguments_only_if_it_launches_with_srun():
    variables = submission_variables({}, context(HYDRA_BOOTSTRAP="ssh"))
    assert "HYDRA_LAUNCHER_EXTRA_ARGS" not in variables
    assert variables["I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] == "--external-launcher"


def test_a_task_that_has_changed_its_umask_passes_that_on():
    assert job_umask(context(SLURM_UMASK="027")) == 0o027
    assert job_umask(context(SLURM_UMASK="0022", SLURM_STEP_NODELIST="n1")._replace(umask=0o077)) == 0o077


@pytest.mark.parametrize(
    ("line", "requeue", "expedite"),
    [("--no-requeue --requeue=expedite", True, True), ("--requeue=expedite --no-requeue", False, False)],
)
def test_the_last_word_on_requeuing_counts(line, requeue, expedite):
    spec = batch(f"{line} --wrap=true").spec
    assert (spec.requeue, spec.expedite) == (requeue, expedite)


@pytest.mark.parametrize(
    ("translate", "words", "options", "warnings"),
    [
        (translate_pbs, "-l nodes=2:ppn=4+n7:ppn=2", "--nodes=3 --nodelist=n7 --ntasks-per-node=4", 0),
        (translate_pbs, "-l nodes=1:gpus=2,cput=1:00:00", "--nodes=1 --gpus-per-node=2 --time=1:00:00", 0),
        (translate_pbs, "-l walltime=5:00 -l cput=1:00:00", "--time=5:00", 1),
        (translate_pbs, "-l accelerator=true,proc=avx", "--constraint=avx --gpus-per-node=1", 0),
        (translate_pbs, "-a 202701020304.05 -w /tmp", "--begin=2027-01-02T03:04:05 --chdir=/tmp", 0),
        (translate_bsub, "-Jtrain -oo log -W90", "--job-name=train --output=log --time=90", 0),
        (translate_bsub, "-nnodes 2 -env all", "", 2),
    ],
)
def test_other_schedulers_lines(translate, words, options, warnings):
    warned = []
    assert " ".join(translate(words.split(), warned.append)) == options
    assert len(warned) == warnings


@pytest.mark.parametrize(
    ("pattern", "step", "name"), [(b"%a", BATCH_STEP, b"4294967294"), (b"%a", 0, b"0"), (rb"a\\%j", 0, b"a%j")]
)
def test_filename_patterns(pattern, step, name):
    assert expand(pattern, Job(7, JobSpec(), Identity(0, 0), 0), step) == name
