"""sbatch: submits a script."""

import os
from dataclasses import dataclass

from batchyard.cli.common import allocation
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.submit import inheritance
from batchyard.client.submit.directives.header import read_header
from batchyard.client.submit.directives.script import checked_script, read_script
from batchyard.client.submit.job_options import options_of
from batchyard.client.submit.job_spec import check_operands, command_line, fields_of, job_spec, record, unrivalled
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport import bulk
from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import Program
from batchyard.sched.model import calls, environment
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import JobKind, JobSpec
from batchyard.sched.model.replies import AnyAnswer, JobEnded, Refusal

COMMAND = Command(
    "sbatch",
    "Usage: sbatch [OPTIONS] [script [args...]]",
    options_of("sbatch"),
    operands="executable [args...]",
    options_first=True,
    epilogue="Options may also stand in the script, on #SBATCH lines before its first command.",
)


@dataclass
class Batch:
    """What sbatch was asked to do."""

    values: OptionValues
    fields: RecordFields
    spec: JobSpec
    script: bytes
    arguments: list[str]


def main(argv: list[str], console: Console) -> int:
    if argv == [bulk.FLAG]:
        from batchyard.client.submit.bulk import main

        return main(console)
    batch = read_batch(argv, console)
    values, cluster = batch.values, allocation.cluster_for(batch.fields, console)
    if "test-only" in values:
        return allocation.show_forecast(cluster, calls.WillRun(batch.spec), console)
    job = allocation.submit(cluster, batch.spec, console, "Batch job submission failed", payload(batch, {}))
    if "parsable" in values or not values.get("quiet"):
        write_lines([str(job) if "parsable" in values else f"Submitted batch job {job}"])
    return _wait(cluster, job) if values.get("wait") else 0


def read_batch(argv: list[str], console: Console, text: bytes | None = None) -> Batch:
    """The command line beats the environment, which beats the script. Given its text, the operand only names it."""
    given, operands = COMMAND.scan(argv)
    COMMAND.exit_if_help_requested(given)
    check_operands(operands)
    ambient = COMMAND.from_environment(os.environ)
    console.verbosity = -1 if "quiet" in given else (ambient | given).get("verbose", 0)
    if "wrap" in given:
        if operands:
            raise Failure("Script arguments not permitted with --wrap option")
        name, script, scripted = "wrap", os.fsencode(f"#!/bin/sh\n{given['wrap']}\n"), OptionValues()
    else:
        path = operands[0] if operands else None
        name = "sbatch" if path is None else path
        script = read_script(path, console) if text is None else checked_script(text, None, console)
        scripted = read_header(COMMAND, script, name, console, bool((ambient | given).get("ignore-pbs")))
    values = scripted | ambient | given
    COMMAND.check_support(values, console.warn)
    from_script, from_line = fields_of(COMMAND, scripted), fields_of(COMMAND, given)
    fields = from_script | unrivalled(fields_of(COMMAND, ambient), from_script | from_line) | from_line
    fields |= {
        stream: DEV_NULL for stream in ("stdin", "stdout", "stderr") if fields.get(stream, b"").lower() == b"none"
    }
    command = command_line([os.path.abspath(name), *operands[1:]]) if operands and text is None else b""
    spec = job_spec(JobKind.BATCH, fields, console, name, argv, command=command)
    return Batch(values, fields, spec, script, operands[1:])


def payload(batch: Batch, added: environment.Variables) -> tuple[bytes, ...]:
    values, fields = batch.values, batch.fields
    environ, export = environment.without_job_variables(dict(os.environ)), fields.get("export", "ALL")
    variables, everything = inheritance.exported(environ, "NIL" if "export-file" in values else export)
    if "export-file" in values:
        with open(values["export-file"], "rb") as file:
            variables |= environment.unpack(inheritance.checked_size(file.read(inheritance.MAX_ENVIRONMENT + 1)))
    variables |= inheritance.submission_variables(environ, fields) | added
    login = "get-user-env" in values or not (everything or export.upper() == "NIL" or "export-file" in values)
    settings = inheritance.process_settings()
    if (umask := environ.get("SLURM_UMASK", "")) and set(umask) <= set("01234567"):
        settings["umask"] = int(umask, 8) & 0o777
    program = record(
        Program,
        settings,
        argv=tuple(map(os.fsencode, batch.arguments)),
        login_environment=login,
        propagate=fields.get("propagate", ()),
    )
    return encode(program), inheritance.checked_size(environment.pack(variables)), batch.script


def _wait(cluster: RpcClient, job: int) -> int:
    loop, answers = EventLoop(), list[AnyAnswer]()
    Subscription(cluster, loop, calls.WaitForJob(job), answers.append)
    loop.run(until=lambda: answers)
    if isinstance(answer := answers[0], Refusal):
        raise Failure(f"Job {job} can no longer be waited for: {answer.message}")
    assert isinstance(answer, JobEnded)
    return 1 if answer.exit.signal else answer.exit.code
