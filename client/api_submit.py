"""Submits the Python API's batches, through the same library as sbatch, so that options mean what they do there."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from math import ceil
from textwrap import dedent
from typing import Any, NamedTuple

from batchyard.client import installation, values
from batchyard.client.api_records import Batch, Error, StrPath
from batchyard.client.errors import Failure
from batchyard.client.options import CommandLine, Warn
from batchyard.client.process_context import process_context
from batchyard.client.rpc_client import RpcClient, new_token
from batchyard.client.submit import target_cluster
from batchyard.client.submit.batch import SBATCH_OPTIONS, BatchJob, build_batch_job, build_payload, needs_snapshot
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.script import directive_words
from batchyard.client.submit.snapshot import SnapshotTaker
from batchyard.client.transport.local_rpc import is_slurmd_listening
from batchyard.client.views.escaping import printable
from batchyard.conf.location import find_real_slurm_conf
from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.calls import SubmitJob
from batchyard.sched.model.replies import JobSubmitted, Refusal

_CONF_VARIABLES = ("SLURM_CONF", "BATCHYARD_CONF")
_COMMAND_ONLY_OPTIONS = ("help", "usage", "version", "wrap")
_SHELL_HEADER = "#!/bin/sh\n"
_DIRECTIVE_SEARCH_SIZE = 64 << 10  # how far into a program to look for #SBATCH lines


class SubmittedJobs(NamedTuple):
    ids: list[str]
    warnings: list[str]  # each one once


class SbatchArguments(NamedTuple):
    """A Batch, as the arguments that sbatch would be given for it."""

    options: list[str]
    name: str  # the script's file, or what to call its text
    script: bytes | None  # None for a file
    words: list[str]  # the program and its arguments, if the script only executes those
    script_arguments: list[str]
    variables: dict[str, str]  # to add to the job's


def submit_batches(client: RpcClient, conf: str | None, batches: Iterable[Batch]) -> SubmittedJobs:
    """With no conf, the cluster is the personal one, which is started if need be.

    Nothing is submitted unless every batch can be read. If the controller then refuses some, the others stand.
    """
    all_arguments = [sbatch_arguments(batch) for batch in batches]
    if not all_arguments:
        return SubmittedJobs([], [])
    warnings: dict[str, None] = {}  # a set that keeps its order

    def warn(text: str) -> None:
        warnings[values.parse_text(printable(text))] = None

    context = process_context(["sbatch"], warn, os.getpid())
    environ = {name: value for name, value in context.environ.items() if name not in _CONF_VARIABLES}
    if conf:
        environ["SLURM_CONF"] = conf
    context = context._replace(environ=environ)

    snapshots = SnapshotTaker(context)
    jobs = []
    requests = []
    distinct_blobs: dict[bytes, bytes] = {}  # the jobs of a sweep have equal environments, which are held once
    for index, arguments in enumerate(all_arguments):
        try:
            job = _build_job(arguments, context, snapshots)
            payload = build_payload(job, context, arguments.variables)
        except Failure as failure:
            raise _batch_error(
                index, values.parse_text(": ".join(failure.lines)), [None] * len(all_arguments)
            ) from None
        jobs.append(job)
        shared_payload = tuple(distinct_blobs.setdefault(blob, blob) for blob in payload)
        requests.append((SubmitJob(new_token(), job.spec, job.later_specs), shared_payload))

    if not conf and not target_cluster.is_personal_cluster_running(client.conf):
        start_personal_cluster(client.conf, environ)
    for cluster_names in {job.fields.get("clusters", ()) for job in jobs}:
        target_cluster.check_cluster_name(client, cluster_names)

    answers = client.call_each(requests)
    ids = [str(answer.job) if isinstance(answer, JobSubmitted) else None for answer in answers]
    for index, (job, answer) in enumerate(zip(jobs, answers, strict=True)):
        if isinstance(answer, Refusal):
            raise _batch_error(index, ": ".join(filter(None, (answer.message, answer.detail))), ids)
        if isinstance(answer, JobSubmitted) and answer.warning and not job.values.get("quiet"):
            warn(answer.warning)
    return SubmittedJobs([job_id for job_id in ids if job_id], list(warnings))


def _batch_error(index: int, problem: str, ids: Sequence[str | None]) -> Error:
    return Error(f"batch {index}: {problem}" if len(ids) > 1 else problem, ids)


def start_personal_cluster(conf: str, environ: dict[str, str]) -> None:
    """Starting daemons is the batchyard command's job, so this runs it, and passes its messages on."""
    is_partly_running = is_slurmd_listening(conf) or target_cluster.is_controller_running(conf)
    slurm_conf = find_real_slurm_conf()
    if slurm_conf and not is_partly_running:  # a cluster that is partly running was asked for
        raise target_cluster.beside_slurm_failure(slurm_conf)
    command = [str(installation.command("batchyard")), "up"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ)
    messages = done.stderr.decode(errors="replace")
    if done.returncode:
        lines = re.sub(r"(?m)^batchyard: (error: )?", "", messages).splitlines()
        raise Error(": ".join(lines) or f"`batchyard up` has ended with the status {done.returncode}")
    print(messages, end="", file=sys.stderr)


# From sbatch's arguments to a job


def _build_job(arguments: SbatchArguments, context: SubmitContext, snapshots: SnapshotTaker) -> BatchJob:
    given, stray_words = SBATCH_OPTIONS.scan(arguments.options, context)
    if stray_words:
        raise Failure(f"{stray_words[0]!r} is not one of sbatch's options")
    for name in _COMMAND_ONLY_OPTIONS:
        if name in given:
            raise Failure(f"--{name} cannot be used from Python")
    operands = [arguments.name, *arguments.script_arguments]
    context = context._replace(argv=["sbatch", *arguments.options, "--", *operands])
    if "quiet" in given:
        context = context.without_warnings()

    script = arguments.script
    job = build_batch_job([CommandLine(given, operands)], context, read_text=None if script is None else lambda: script)
    for name in ("test-only", "uid", "gid"):  # the script may have these too
        if name in job.values:
            raise Failure(f"--{name} cannot be used from Python")
    if job.values.get("wait"):
        context.warn("--wait has no effect: use Cluster.wait")
    if script:
        _warn_of_ignored_directives(arguments.name, script, context.warn)
    return _freeze(job, arguments.words, snapshots) if needs_snapshot(job) else job


def _freeze(job: BatchJob, words: list[str], snapshots: SnapshotTaker) -> BatchJob:
    """The words of a command that is a list become the script's arguments, whose paths are turned to the copy."""
    if not words:
        return snapshots.freeze(job)
    return snapshots.freeze(job._replace(script=_script_from_words([]), arguments=[*words, *job.arguments]))


def _warn_of_ignored_directives(name: str, script: bytes, warn: Warn) -> None:
    """Batch("./job.sh") and Batch("bash job.sh") run that script as a program, so its #SBATCH lines do not count."""
    first_words = script.removeprefix(_SHELL_HEADER.encode()).split(maxsplit=2)[:2]
    for path in {name, *map(os.fsdecode, first_words)}:
        if os.path.isfile(path) and _has_directives(path):
            warn(f"the #SBATCH lines of {path} do not count, since it is run: submit Path({path!r})")


def _has_directives(path: str) -> bool:
    with contextlib.suppress(OSError, Failure), open(path, "rb") as file:
        return any(directive_words(file.read(_DIRECTIVE_SEARCH_SIZE), path, "#SBATCH"))
    return False


# From a Batch to sbatch's arguments


def _format_gpus(gpus: float | str) -> str:
    """A fraction has six decimals. It is rounded down, so that three thirds fit on one GPU."""
    if isinstance(gpus, str) or gpus < 1e-4:  # Python writes a smaller number with an exponent
        return str(gpus)
    return re.sub(r"(?<=\.\d{6})\d+", "", str(gpus))


def _format_time_limit(time: timedelta | str) -> str:
    if isinstance(time, str):
        return time
    if isinstance(time, timedelta):
        return f"0:{ceil(time.total_seconds())}"
    # Slurm would read a number as minutes, and Python's users as seconds.
    raise TypeError(f"time is a timedelta, or text such as '1:30:00', and not {time!r}")


def _format_array(tasks: Iterable[int] | str) -> str:
    return tasks if isinstance(tasks, str) else format_ids(tasks)


# For each keyword of Batch: sbatch's option, and how to spell its value.
_KEYWORD_OPTIONS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "partition": ("partition", str),
    "account": ("account", str),
    "nodes": ("nodes", str),
    "ntasks": ("ntasks", str),
    "cpus_per_task": ("cpus-per-task", str),
    "mem": ("mem", str),
    "dependency": ("dependency", str),
    "chdir": ("chdir", os.fspath),
    "output": ("output", os.fspath),
    "error": ("error", os.fspath),
    "name": ("job-name", str),
    "gpus": ("gpus", _format_gpus),
    "time": ("time", _format_time_limit),
    "array": ("array", _format_array),
    "retry": ("retry", str),
    "container_image": ("container-image", str),
}


def sbatch_arguments(batch: Batch) -> SbatchArguments:
    if not isinstance(batch, Batch):
        raise TypeError(f"what is submitted is a Batch, and not a {type(batch).__name__}")
    name: StrPath
    script: bytes | None
    words = []
    match command := batch.command:
        case str():
            name = "wrap"
            script = _script_from_text(command)
        case os.PathLike():
            name = command
            script = None
        case [program, *_]:
            name = program
            words = [os.fspath(word) for word in command]
            script = _script_from_words(words)
        case _:
            raise Error(f"a command is a str, a Path or a list of words, and not {command!r}")
    for key, value in batch.env.items():
        if not key or "=" in key or "\0" in f"{key}{value}":
            raise Error(f"env: {key!r} cannot be set to that")
    options = _checked_words("options", batch.options) + _checked_words("options", list(_keyword_options(batch)))
    return SbatchArguments(
        options=options,  # the keywords come last, so they win
        name=_checked_words("command", [name])[0],
        script=script,
        words=words,
        script_arguments=_checked_words("args", batch.args),
        variables={os.fsdecode(key): os.fsdecode(value) for key, value in batch.env.items()},
    )


def _script_from_words(words: list[str]) -> bytes:
    return os.fsencode(f'{_SHELL_HEADER}exec {shlex.join(words)} "$@"\n')


def _script_from_text(text: str) -> bytes:
    if re.match(r"\s+#!", text):  # an indented script, as in triple quotes
        text = dedent(text).lstrip()
    return os.fsencode(text if text.startswith("#!") else f"{_SHELL_HEADER}{text}\n")


def _keyword_options(batch: Batch) -> Iterator[str]:
    for keyword, (option, format_value) in _KEYWORD_OPTIONS.items():
        value = getattr(batch, keyword)
        if value is not None:
            yield f"--{option}={format_value(value)}"
    if batch.snapshot:
        yield "--snapshot"
    for url in [batch.notify] if isinstance(batch.notify, str) else batch.notify or ():
        yield f"--notify={url}"


def _checked_words(keyword: str, words: Sequence[StrPath]) -> list[str]:
    """Words that a real command line could hold."""
    if isinstance(words, str):
        raise TypeError(f"{keyword} is a list of words, and not one str")
    encoded = [os.fsencode(word) for word in words]
    if any(b"\0" in word for word in encoded):
        raise Error(f"{keyword} cannot hold a NUL character")
    return [os.fsdecode(word) for word in encoded]
