"""Past a limit comes one clear line. Each command here runs under a cap on its memory and its CPU time."""

import re
from pathlib import Path

import pytest

import atf

MIB = 1 << 20
HEAD = "ClusterName=x\nSlurmctldHost=h\n"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_slurm_running()


def refusal(command):
    capped = f"ulimit -v 500000 -t 10; export BATCHYARD_ACCELERATE=0; {command}"
    result = atf.run_command(capped)
    assert result["exit_code"] in (1, 255)  # the second for a bad option
    said = result["stdout"] + result["stderr"]
    assert max(map(len, said.splitlines())) < 2100
    return said


COMMANDS = {
    "sbatch /dev/zero": "limit of 4 MiB",
    "yes | sbatch": "limit of 4 MiB",
    "sbatch --export-file=/dev/zero --wrap true": "6 MiB",
    "sbatch --array=0-999999999999 --wrap true": "MaxArraySize=1001",
    "sbatch --array=0-999999999:2,1-999999999:2 --wrap true": "100000 members",
    "sbatch -w 'n[1-999999999]' --wrap true": "at most 1048576 names",
    "scontrol show hostnames 'r[1-9999]n[1-9999]'": "at most 1048576 names",
    f"sbatch -w '{'n' * 200}[1-200000]' --wrap true": "Message too large",
    f"sbatch -C '{'(' * 1000}a{')' * 1000}' --wrap true": "nests at most",
    f"sbatch --gres={'gpu,' * 10_000}gpu --wrap true": "at most 64",
    "sbatch -w 'n[1-200000]' --wrap true": "512 KiB",
    f"sbatch --begin={'1' * 100_000} --wrap true": "is not a time",
}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:40])
def test_commands(command):
    assert COMMANDS[command] in refusal(command)


@pytest.mark.parametrize("header", ["#SBATCH -J " + "a''" * MIB, "#PBS -l x\n" * 400_000], ids=["long", "many"])
def test_directives(header):
    Path("job").write_text(f"#!/bin/sh\n{header}\ntrue\n")
    assert "limit of 128 KiB" in refusal("sbatch --quiet job")


def test_a_script_of_the_largest_size_runs():
    Path("job").write_text("#!/bin/sh\n".ljust(4 * MIB - 8, "#") + "\nexit 7\n")
    assert atf.run_command_exit("sbatch --wait job") == 7


CONFS = {
    "form a cycle": lambda: {"slurm.conf": "Include a", "a": "Include slurm.conf"},
    "nest at most 32 deep": lambda: {"slurm.conf": "Include 0"} | {str(n): f"Include {n + 1}" for n in range(50)},
    "20,000 files": lambda: {"slurm.conf": "Include a\n" * 200, "a": "Include b\n" * 200, "b": ""},
    "500,000 lines": lambda: {"slurm.conf": "\n" * 10 * MIB},
    "67,108,864 bytes": lambda: {"slurm.conf": "Include a\n" * 1000, "a": "#" * MIB},
    "a line has at most": lambda: {"slurm.conf": "a " * 10 * MIB},
    "after 1000 errors": lambda: {"slurm.conf": "stray\n" * 2000},
    "not a regular file": lambda: {"slurm.conf": "Include /dev/zero"},
    "at most 1048576 names": lambda: {"slurm.conf": "NodeName=n[1-999999999]"},
    "items in lists": lambda: {"slurm.conf": "Prolog=/a\n" * 10_000},
}


@pytest.mark.parametrize("limit", CONFS)
def test_conf_files(limit):
    for name, text in CONFS[limit]().items():
        Path(name).write_text(HEAD * (name == "slurm.conf") + text)
    assert re.search(rf"(?m)^\S+: .*{limit}", refusal("batchyard check ."))
