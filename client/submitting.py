"""Submits batches through one run of sbatch, so that options, #SBATCH lines and variables mean what they do there."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from math import ceil
from textwrap import dedent
from typing import Any

from batchyard.client import installation
from batchyard.client.public import Batch, Error, StrPath
from batchyard.client.transport.bulk import FLAG, Order, Receipt
from batchyard.client.transport.codec import decoder, encode
from batchyard.conf.values.ranges import format_ids

_decode = decoder(Receipt)


def _gpus(gpus: float | str) -> str:
    """A share has six decimals. It is rounded down, so that three thirds fit on one card."""
    return str(gpus) if isinstance(gpus, str) or gpus < 1e-4 else re.sub(r"(?<=\.\d{6})\d+", "", str(gpus))


def _time(time: timedelta | str) -> str:
    if not isinstance(time, timedelta | str):  # Slurm would read a number as minutes, and Python's users as seconds
        raise TypeError(f"time is a timedelta, or text such as '1:30:00', and not {time!r}")
    return time if isinstance(time, str) else f"0:{ceil(time.total_seconds())}"


_SAME = "partition", "account", "nodes", "ntasks", "cpus_per_task", "mem", "dependency"
# By field, sbatch's option and how to spell its value.
_OPTIONS: dict[str, tuple[str, Callable[[Any], str]]] = {
    **{name: (name.replace("_", "-"), str) for name in _SAME},
    **{name: (name, os.fspath) for name in ("chdir", "output", "error")},
    "name": ("job-name", str),
    "gpus": ("gpus", _gpus),
    "time": ("time", _time),
    "array": ("array", lambda tasks: tasks if isinstance(tasks, str) else format_ids(tasks)),
}


def submit(conf: str | None, batches: Iterable[Batch]) -> Receipt:
    """With no conf it is the personal cluster, which is started if need be."""
    orders = list(map(_order, batches))
    if not orders:
        return Receipt([], {}, [])
    environ = {name: value for name, value in os.environ.items() if name not in ("SLURM_CONF", "BATCHYARD_CONF")}
    environ |= {"SLURM_CONF": conf} if conf else {}
    sbatch = [str(installation.command("sbatch")), FLAG]
    done = subprocess.run(sbatch, input=encode(orders), capture_output=True, env=environ)
    said = re.sub(r"(?m)^sbatch: (error: )?", "", done.stderr.decode(errors="replace"))
    if done.returncode:
        raise Error(": ".join(said.splitlines()) or f"sbatch has ended with the status {done.returncode}")
    for line in said.splitlines():
        print(f"batchyard: {line}", file=sys.stderr)
    receipt: Receipt = _decode(done.stdout)
    return receipt


def _order(batch: Batch) -> Order:
    if not isinstance(batch, Batch):
        raise TypeError(f"what is submitted is a Batch, and not a {type(batch).__name__}")
    name: StrPath
    text: bytes | None
    match command := batch.command:
        case str():
            if re.match(r"\s+#!", command):  # as in triple quotes
                command = dedent(command).lstrip()
            name, text = "wrap", os.fsencode(command if command.startswith("#!") else f"#!/bin/sh\n{command}\n")
        case os.PathLike():
            name, text = command, None
        case [first, *_]:
            line = shlex.join(os.fspath(word) for word in command)
            name, text = first, os.fsencode(f'#!/bin/sh\nexec {line} "$@"\n')
        case _:
            raise Error(f"a command is a str, a Path or a list of words, and not {command!r}")
    if odd := [key for key, value in batch.env.items() if not key or "=" in key or "\0" in f"{key}{value}"]:
        raise Error(f"env: {odd[0]!r} cannot be set to that")
    environment = {os.fsencode(key): os.fsencode(value) for key, value in batch.env.items()}
    options = _words("options", batch.options) + _words("options", list(_options(batch)))
    return Order(options, _words("command", [name])[0], text, _words("args", batch.args), environment)


def _options(batch: Batch) -> Iterator[str]:
    for name, (option, spell) in _OPTIONS.items():
        if (value := getattr(batch, name)) is not None:
            yield f"--{option}={spell(value)}"


def _words(what: str, words: Sequence[StrPath]) -> tuple[bytes, ...]:
    if isinstance(words, str):
        raise TypeError(f"{what} is a list of words, and not one str")
    encoded = tuple(map(os.fsencode, words))
    if any(b"\0" in word for word in encoded):
        raise Error(f"{what} cannot hold a NUL character")
    return encoded
