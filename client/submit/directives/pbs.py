"""Translates #PBS directives into sbatch's options."""

import re
from collections.abc import Iterator

from batchyard.cli.common.console import Console

_SAME = {
    "-A": "account",
    "-d": "chdir",
    "-e": "error",
    "-J": "array",
    "-M": "mail-user",
    "-N": "job-name",
    "-o": "output",
    "-p": "nice",
    "-q": "partition",
    "-t": "array",
}
_RESOURCES = {
    "file": "tmp",
    "mem": "mem",
    "mpiprocs": "ntasks-per-node",
    "mppdepth": "cpus-per-task",
    "mppnppn": "ntasks-per-node",
    "mppwidth": "ntasks",
    "naccelerators": "gpus-per-node",
    "ncpus": "mincpus",
    "ngpus": "gpus-per-node",
    "gpus": "gpus-per-node",
    "nice": "nice",
    "nodes": "nodes",
    "pmem": "mem-per-cpu",
    "ppn": "ntasks-per-node",
    "procs": "ntasks",
    "select": "nodes",
    "walltime": "time",
}
_MAIL = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}
_FLAGS = {"-h": "--hold", "-V": "--export=ALL", "-I": "", "-z": ""}


def translate(words: list[str], console: Console) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word in _FLAGS:
            yield from filter(None, [_FLAGS[word]])
            continue
        option, value = word[:2], word[2:] or next(rest, "")
        if option in _SAME:
            yield f"--{_SAME[option]}={value}"
        elif option == "-l":
            yield from _resources(value, console)
        elif option == "-m":
            yield f"--mail-type={','.join(_MAIL.get(letter, letter) for letter in value)}"
        elif option == "-v":
            yield f"--export=ALL,{value}"
        elif option == "-r":
            yield "--requeue" if value == "y" else "--no-requeue"
        elif option == "-W" and value.startswith("depend="):
            yield f"--dependency={value.removeprefix('depend=')}"
        elif option != "-j":  # the two streams are joined unless -e parts them
            console.warn(f"#PBS {option} {value} has no equivalent, and is ignored")


def _resources(text: str, console: Console) -> Iterator[str]:
    asked = dict(item.partition("=")[::2] for item in re.split(r",|:(?=[a-z])", text))
    cpus, ranks = (re.fullmatch("[1-9][0-9]{0,8}", asked.get(name, "")) for name in ("ncpus", "mpiprocs"))
    if cpus and ranks and int(cpus[0]) % int(ranks[0]) == 0:  # the ranks of a node share its CPUs
        yield f"--cpus-per-task={int(cpus[0]) // int(ranks[0])}"
    for name, value in asked.items():
        if name not in _RESOURCES:
            console.warn(f"#PBS -l {name} has no equivalent, and is ignored")
        elif name == "nodes" and not value.isdecimal():
            yield f"--nodelist={value.replace('+', ',')}"
        else:
            yield f"--{_RESOURCES[name]}={value}"
