"""Translates the directives of other schedulers into sbatch's options: #PBS, and LSF's #BSUB."""

import re
from collections.abc import Callable, Iterable, Iterator

from batchyard.client.options import Warn

# PBS

_PBS_OPTIONS = {  # those whose value sbatch takes as it is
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
_PBS_RESOURCES = {  # the names in the list of -l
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
_PBS_MAIL_TYPES = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}
_PBS_FLAGS = {"-h": ["--hold"], "-V": ["--export=ALL"], "-I": [], "-z": []}


def translate_pbs(words: Iterable[str], warn: Warn) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word in _PBS_FLAGS:
            yield from _PBS_FLAGS[word]
            continue
        option = word[:2]
        value = word[2:] or next(rest, "")
        if option in _PBS_OPTIONS:
            yield f"--{_PBS_OPTIONS[option]}={value}"
        elif option == "-l":
            yield from _translate_pbs_resources(value, warn)
        elif option == "-m":
            yield f"--mail-type={','.join(_PBS_MAIL_TYPES.get(letter, letter) for letter in value)}"
        elif option == "-v":
            yield f"--export=ALL,{value}"
        elif option == "-r":
            yield "--requeue" if value == "y" else "--no-requeue"
        elif option == "-W" and value.startswith("depend="):
            yield f"--dependency={value.removeprefix('depend=')}"
        elif option != "-j":  # -j joins the two streams, which sbatch does anyway unless -e parts them
            warn(f"#PBS {option} {value} has no equivalent, and is ignored")


def _translate_pbs_resources(text: str, warn: Warn) -> Iterator[str]:
    resources = {}
    for item in re.split(r",|:(?=[a-z])", text):  # a colon before a digit is part of a time
        name, _, value = item.partition("=")
        resources[name] = value
    cpus = _positive_count(resources.get("ncpus", ""))
    ranks = _positive_count(resources.get("mpiprocs", ""))
    if cpus and ranks and cpus % ranks == 0:  # the ranks of a node share its CPUs
        yield f"--cpus-per-task={cpus // ranks}"
    for name, value in resources.items():
        if name not in _PBS_RESOURCES:
            warn(f"#PBS -l {name} has no equivalent, and is ignored")
        elif name == "nodes" and not value.isdecimal():
            yield f"--nodelist={value.replace('+', ',')}"
        else:
            yield f"--{_PBS_RESOURCES[name]}={value}"


def _positive_count(text: str) -> int | None:
    return int(text) if re.fullmatch("[1-9][0-9]{0,8}", text) else None


# LSF

_BSUB_OPTIONS: dict[str, Callable[[str], str]] = {
    "-cwd": lambda directory: f"--chdir={directory}",
    "-e": lambda path: f"--error={path}",
    "-J": lambda name: f"--job-name={name}",
    "-M": lambda size: f"--mem-per-cpu={size}K" if size.isdecimal() else f"--mem-per-cpu={size}",
    "-m": lambda hosts: f"--nodelist={','.join(hosts.split())}",
    "-n": lambda min_and_max: f"--ntasks={min_and_max.split(',')[-1]}",
    "-o": lambda path: f"--output={path}",
    "-q": lambda queue: f"--partition={queue}",
    "-W": lambda limit: f"--time={limit}:00" if ":" in limit else f"--time={limit}",  # LSF has [hours:]minutes
}


def translate_bsub(words: Iterable[str], warn: Warn) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word == "-x":
            yield "--exclusive"
        elif word in _BSUB_OPTIONS:
            yield _BSUB_OPTIONS[word](next(rest, ""))
        elif word.startswith("-"):
            warn(f"#BSUB {word} has no equivalent, and is ignored")


TRANSLATORS = {"#PBS": translate_pbs, "#BSUB": translate_bsub}  # by the prefix of their lines
