"""Translates the #BSUB directives of LSF into sbatch's options."""

from collections.abc import Callable, Iterator

from batchyard.cli.common.console import Console

_OPTIONS: dict[str, Callable[[str], str]] = {
    "-cwd": "--chdir={}".format,
    "-e": "--error={}".format,
    "-J": "--job-name={}".format,
    "-M": lambda size: f"--mem-per-cpu={size}{'K' * size.isdecimal()}",
    "-m": lambda hosts: f"--nodelist={','.join(hosts.split())}",
    "-n": lambda least_and_most: f"--ntasks={least_and_most.rpartition(',')[2]}",
    "-o": "--output={}".format,
    "-q": "--partition={}".format,
    "-W": lambda limit: f"--time={limit}{':00' * (':' in limit)}",  # [hours:]minutes
}


def translate(words: list[str], console: Console) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word == "-x":
            yield "--exclusive"
        elif word in _OPTIONS:
            yield _OPTIONS[word](next(rest, ""))
        elif word.startswith("-"):
            console.warn(f"#BSUB {word} has no equivalent, and is ignored")
