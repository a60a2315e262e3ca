"""The files that sbatch and srun read: batch scripts, and the programs of --multi-prog."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sampling import sample_size

from batchyard.cli.common.console import Console
from batchyard.cli.sbatch import read_batch_job
from batchyard.cli.srun.multiprog import MultiProg
from batchyard.cli.submission import command_context
from batchyard.client.errors import Failure
from batchyard.sched.model.resources import ResourceRequest

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=sample_size(60),
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)


def batch_job(argv):
    console = Console("sbatch")
    return read_batch_job(argv, command_context(argv, console), console)


def read(header, *argv):
    Path("job").write_bytes(os.fsencode(f"#!/bin/sh\n{header}\ntrue\n"))
    return batch_job([*argv, "job"]).spec


def programs(text, ntasks=1, encoding="utf-8"):
    Path("plan").write_bytes(text.encode(encoding))
    return [list(map(bytes.decode, command)) for command in MultiProg("plan", []).commands(ntasks)]


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("", "job"),
        ("#SBATCH-Jx", "x"),
        ("\n# note\n#SBATCH -N1\t-J x", "x"),
        ("#SBATCH -J\n#SBATCH x", "x"),
        ("#SBATCH -J 'a #b'\" c\"\\ d#e", "a #b c d"),
        ("#SBATCH -J $USER~ # it's", "$USER~"),
        ("#SBATCH -J a\n#SBATCH -J b", "b"),
        ("##SBATCH -J x\n# SBATCH -J x\n#sbatch -J x", "job"),
        ("#PBS -N x", "x"),
        ("#BSUB -J x", "x"),
        ("#SBATCH -J x\n#PBS -N y", "x"),
        ("#SBATCH --ignore-pbs\n#PBS -N x\n#BSUB -J x", "job"),
    ],
)
def test_forms_of_directives(header, name, capfd):
    assert (read(header).name, capfd.readouterr().err) == (name, "")


def test_pbs():
    spec = read("#PBS -l select=2:ncpus=4:mpiprocs=2:mem=1gb,walltime=01:30:00\n#PBS -j oe -m ae -p 5 -q long")
    assert spec.request == ResourceRequest(2, 2, ntasks_per_node=2, cpus_per_task=2, min_cpus=4, mem_per_node=1024)
    assert (spec.time_limit, spec.mail_types, spec.nice, spec.partitions) == (5400, ("END", "FAIL"), 5, ("long",))


def test_bsub(capfd):
    spec = read("#BSUB -n 2,4 -M 2048 -x\n#BSUB -W 1:30 -o o.%J -R 'span[hosts=1]'")
    assert spec.request == ResourceRequest(ntasks=4, mem_per_cpu=2, exclusive="NODE")
    assert (spec.time_limit, spec.stdout) == (5400, b"o.%J")
    assert "#BSUB -R has no equivalent" in capfd.readouterr().err


def test_the_command_line_beats_variables_and_they_beat_directives(monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "variable")
    assert (read("#SBATCH -J script").name, read("#SBATCH -J script", "-Jline").name) == ("variable", "line")


def test_kinds_of_memory_clash_except_with_a_variable(monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "1")
    assert read("#SBATCH --mem=5").request == ResourceRequest(mem_per_node=5)
    with pytest.raises(Failure, match="mutually exclusive"):
        read("#SBATCH --mem=5", "--mem-per-cpu=1")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("#SBATCH \u2013N2", r"Invalid directive.*line 2; it holds an en dash"),
        ("#SBATCH -\u2013time=5", r"line 2; it holds an en dash"),
        ("#SBATCH --time\u00a05", r"line 2; it holds a no-break space"),
        ("#SBATCH -J \u201ca b\u201d", r"it holds a curly quote"),
        ("#SBATCH -N 2\n#SBATCH --mem 4 2", r"Invalid directive found in batch script: 2 \(job: line 3\)"),
        ("#SBATCH --time=2h\n#SBATCH -N1", r"Invalid --time specification.*2:00:00.*line 2"),
        ("#SBATCH --mem=1.5G", r"write 1536M"),
        ("#SBATCH -J it's", r"line 2: Unmatched"),
        ("#SBATCH -n1\n#SBATCH hetjobs", r"Invalid directive"),
        ("#PBS -l walltime=soon", r"from a #PBS line"),
    ],
)
def test_refusals(header, message):
    with pytest.raises(Failure) as caught:
        read(header)
    assert re.search(message, caught.value.lines[0])


@pytest.mark.parametrize(
    ("header", "why"),
    [(" #SBATCH -J x", "is indented"), ("cd\n#SBATCH -J x\n#SBATCH -N2", "comes after the first command")],
)
def test_an_ignored_directive_gets_one_warning(header, why, capfd):
    assert read(header).name == "job"
    (warning,) = capfd.readouterr().err.splitlines()
    assert warning.endswith(f"this #SBATCH line is ignored, because it {why}")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_script_from_another_system_is_mended(encoding, newline, capfd):
    text = "#!/bin/sh\n#SBATCH -J x\ntrue\n"
    Path("job").write_text(text, encoding, newline=newline)
    batch = batch_job(["job"])
    assert (batch.script, batch.spec.name, capfd.readouterr().err.count("warning")) == (text.encode(), "x", 1)


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("0 a %t-%o '%t' \\%t", ["a", "0-0", "%t", "%t"]),
        ("0\ta 'b c'd e\\ f ''", ["a", "b cd", "e f", ""]),
        ('0 a "b c" #d', ["a", '"b', 'c"', "#d"]),
        ("# it's \\\n0 a \\\n b", ["a", "b"]),
    ],
)
def test_the_words_of_a_program(line, command):
    assert programs(line) == [command]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_programs_by_task(encoding):
    assert programs("1,3 a %o\r\n\r\n* b %t\r\n", 4, encoding) == [["b", "0"], ["a", "0"], ["b", "2"], ["a", "1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 a", "No executable program specified for task 1"),
        ("0-1 a\n1 b", "task 1 has two programs"),
        ("0 a\n1", "line 2: it names no program"),
        ("* a 'b", "line 1: a quote is not closed"),
        ("* a\0", "not text"),
    ],
)
def test_faulty_programs(text, message):
    with pytest.raises(Failure, match=message):
        programs(text, 2)


def texts(*pieces):
    return st.lists(st.sampled_from([*pieces, *" \n\r'\"\\#,:=-012\u2013"]), max_size=12).map("".join)


@seeded
@given(
    texts("\n#SBATCH ", "\n#PBS ", "\n#BSUB ", "-l ", "-N", "-n ", "-W ", "--", "--mem", "nodes=", "ncpus=", "\udce9")
)
def test_any_header_gives_a_job_or_a_failure(header):
    with contextlib.suppress(Failure):
        assert read(header).name


@seeded
@given(texts("* a ", "0 a ", "%t", "9" * 12))
def test_any_file_of_programs_gives_each_task_one_or_a_failure(text):
    with contextlib.suppress(Failure):
        assert all(programs(text, 2))
