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
    "-w": "chdir",
}
_PBS_RESOURCES = {  # the names in the list of -l
    "file": "tmp",
    "mem": "mem",
    "mpiprocs": "ntasks-per-node",
    "mppdepth": "cpus-per-task",
    "mppnodes": "nodelist",
    "mppnppn": "ntasks-per-node",
    "mppwidth": "ntasks",
    "naccelerators": "gpus-per-node",
    "ncpus": "mincpus",
    "ngpus": "gpus-per-node",
    "gpus": "gpus-per-node",
    "nice": "nice",
    "pmem": "mem-per-cpu",
    "ppn": "ntasks-per-node",
    "proc": "constraint",
    "procs": "ntasks",
    "select": "nodes",
    "walltime": "time",
}
_PBS_CPU_TIMES = ("cput", "pcput")  # they stand in for the time limit only if there is no walltime
_PBS_MAIL_TYPES = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}
_PBS_FLAGS = {"-h": ["--hold"], "-V": ["--export=ALL"], "-I": [], "-z": []}
_PBS_DATE = r"(?:([0-9]{4})([0-9]{2})([0-9]{2}))?([0-9]{2})([0-9]{2})(?:\.([0-9]{2}))?"  # [CCYYMMDD]hhmm[.SS]


def translate_pbs(words: Iterable[str], warn: Warn) -> Iterator[str]:
    words = list(words)
    has_walltime = any("walltime=" in word for word in words)
    rest = iter(words)
    for word in rest:
        if word in _PBS_FLAGS:
            yield from _PBS_FLAGS[word]
            continue
        option = word[:2]
        value = word[2:] or next(rest, "")
        if option in _PBS_OPTIONS:
            yield f"--{_PBS_OPTIONS[option]}={value}"
        elif option == "-a":
            yield f"--begin={_translate_pbs_date(value)}"
        elif option == "-l":
            yield from _translate_pbs_resources(value, has_walltime, warn)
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


def _translate_pbs_date(text: str) -> str:
    """Any other text is left as it is, since Slurm takes its own forms of time here."""
    match = re.fullmatch(_PBS_DATE, text)
    if not match:
        return text
    year, month, day, hour, minute, second = match.groups()
    time_of_day = f"{hour}:{minute}:{second or '00'}"
    return f"{year}-{month}-{day}T{time_of_day}" if year else time_of_day


def _translate_pbs_resources(text: str, has_walltime: bool, warn: Warn) -> Iterator[str]:
    resources: dict[str, str] = {}
    for item in text.split(","):
        if item.startswith("nodes="):
            yield from _translate_pbs_nodes(item.removeprefix("nodes="), warn)
        else:
            resources |= _pbs_assignments(item)
    for name in _PBS_CPU_TIMES:
        if name in resources and not has_walltime:
            resources["walltime"] = resources.pop(name)
    if resources.pop("accelerator", "").lower() == "true":
        resources.setdefault("naccelerators", "1")
    cpus = _positive_count(resources.get("ncpus", ""))
    ranks = _positive_count(resources.get("mpiprocs", ""))
    if cpus and ranks and cpus % ranks == 0:  # the ranks of a node share its CPUs
        yield f"--cpus-per-task={cpus // ranks}"
    yield from _translate_pbs_assignments(resources, warn)


def _pbs_assignments(text: str) -> dict[str, str]:
    items = (item.partition("=") for item in re.split(r":(?=[a-z])", text))  # a colon before a digit is part of a time
    return {name: value for name, _, value in items if name}


def _translate_pbs_assignments(resources: dict[str, str], warn: Warn) -> Iterator[str]:
    for name, value in resources.items():
        if name in _PBS_RESOURCES:
            yield f"--{_PBS_RESOURCES[name]}={value}"
        else:
            warn(f"#PBS -l {name} has no equivalent, and is ignored")


def _translate_pbs_nodes(text: str, warn: Warn) -> Iterator[str]:
    """Groups of nodes, as in 2:ppn=4+node7:gpus=1. Every node gets the most tasks that any group asks for."""
    node_count = 0
    hosts = []
    resources: dict[str, str] = {}
    tasks_per_node = []
    for group in text.split("+"):
        nodes, _, properties = group.partition(":")
        if count := _positive_count(nodes):
            node_count += count
        else:
            node_count += 1
            hosts.append(nodes)
        resources |= _pbs_assignments(properties)
        if tasks := _positive_count(resources.get("ppn", "")):
            tasks_per_node.append(tasks)
    if tasks_per_node:
        resources["ppn"] = str(max(tasks_per_node))
    yield f"--nodes={node_count}"
    if hosts:
        yield f"--nodelist={','.join(hosts)}"
    yield from _translate_pbs_assignments(resources, warn)


def _positive_count(text: str) -> int | None:
    return int(text) if re.fullmatch("[1-9][0-9]{0,8}", text) else None


# LSF

_BSUB_OPTIONS: dict[str, Callable[[str], str]] = {
    "-cwd": lambda directory: f"--chdir={directory}",
    "-e": lambda path: f"--error={path}",
    "-eo": lambda path: f"--error={path}",
    "-J": lambda name: f"--job-name={name}",
    "-M": lambda size: f"--mem-per-cpu={size}K" if size.isdecimal() else f"--mem-per-cpu={size}",
    "-m": lambda hosts: f"--nodelist={','.join(hosts.split())}",
    "-n": lambda min_and_max: f"--ntasks={min_and_max.split(',')[-1]}",
    "-o": lambda path: f"--output={path}",
    "-oo": lambda path: f"--output={path}",
    "-q": lambda queue: f"--partition={queue}",
    "-W": lambda limit: f"--time={limit}:00" if ":" in limit else f"--time={limit}",  # LSF has [hours:]minutes
}
# These options of LSF's must not be taken for a shorter one with its value attached.
_OTHER_BSUB_OPTIONS = ("-env", "-eptl", "-ext", "-extsched", "-Jd", "-mig", "-network", "-nnodes", "-outdir", "-We")


def translate_bsub(words: Iterable[str], warn: Warn) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word == "-x":
            yield "--exclusive"
        elif word in _BSUB_OPTIONS:
            yield _BSUB_OPTIONS[word](next(rest, ""))
        elif word[:2] in _BSUB_OPTIONS and word not in _OTHER_BSUB_OPTIONS:
            yield _BSUB_OPTIONS[word[:2]](word[2:])
        elif word.startswith("-"):
            warn(f"#BSUB {word} has no equivalent, and is ignored")


TRANSLATORS = {"#PBS": translate_pbs, "#BSUB": translate_bsub}  # by the prefix of their lines
