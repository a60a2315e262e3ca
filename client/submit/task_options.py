"""The values of --mpi, --mem-bind and the options of a broadcast, and the variables by which steps inherit some."""

import os
import re

from batchyard.client import values
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.parsers import RecordFields
from batchyard.conf.values.memory_binding import format_memory_binding, parse_memory_binding
from batchyard.sched.model.environment import Variables


def mpi_type(text: str) -> str:
    if re.fullmatch(r"none|pmi2|pmix(_v[0-9]{1,2})?|list", text.lower()):
        return text.lower()
    raise ValueError(f"Invalid MPI type '{text}', --mpi=list for acceptable types")


def memory_binding(text: str, context: SubmitContext | None = None) -> str:
    """The option adds to SLURM_MEM_BIND, so that this can make every binding verbose."""
    inherited = context.environ.get("SLURM_MEM_BIND", "") if context else ""
    return format_memory_binding(parse_memory_binding(f"{inherited},{text}"))


def compression(text: str) -> bool:
    """Whether a broadcast is compressed. An empty text says yes, and so does a variable that is set to 1."""
    return values.one_of("lz4", "none", "1", "0")(text or "lz4") in ("lz4", "1")


def excluded_directories(text: str) -> tuple[str, ...]:
    if text.lower() == "none":
        return ()
    directories = values.parse_list(text)
    for directory in directories:
        if not os.path.isabs(directory):
            raise ValueError(f"{directory!r} is not an absolute path")
    return directories


def inherited_variables(fields: RecordFields) -> Variables:
    variables = {}
    if text := fields.get("mem_bind"):
        binding = parse_memory_binding(text)
        variables["SLURM_MEM_BIND"] = text.removeprefix("quiet,")
        variables["SLURM_MEM_BIND_VERBOSE"] = binding.verbosity
    if "oom_kill_step" in fields:
        variables["SLURM_OOM_KILL_STEP"] = "1" if fields["oom_kill_step"] else "0"
    return variables
