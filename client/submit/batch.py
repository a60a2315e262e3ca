"""A batch job, as sbatch and the Python API make it: a script, a JobSpec, and the payload that runs the script.

Its options come from three sources. The command line beats the SBATCH_* variables, which beat the script's directives.
"""

import os
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.options import CommandLine, OptionTable, OptionValues
from batchyard.client.submit import components, notify
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.exports import BatchProgram, export_rule
from batchyard.client.submit.job_environment import (
    het_option_variables,
    job_umask,
    pack_environment,
    read_export_file,
    select_exported,
    submission_variables,
)
from batchyard.client.submit.job_options import SBATCH, options_of, record_fields
from batchyard.client.submit.job_spec import STREAMS, build_job_spec, check_operands
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.submit.program_paths import find_script
from batchyard.client.submit.script import normalize_script, read_directives, read_script
from batchyard.client.transport.codec import encode
from batchyard.sched.model.environment import Variables, without_job_variables
from batchyard.sched.model.filenames import DEV_NULL
from batchyard.sched.model.job import JobKind, JobSpec
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.snapshot import COPY_PATH
from batchyard.sched.model.validation import without_overridden

SBATCH_OPTIONS = OptionTable(options_of(SBATCH), options_first=True)


class BatchComponent(NamedTuple):
    spec: JobSpec
    values: OptionValues  # the options from all three sources
    fields: RecordFields  # what those options set


class BatchJob(NamedTuple):
    """Of a heterogeneous job, `spec`, `values` and `fields` are those of the first component."""

    spec: JobSpec
    script: bytes
    arguments: list[str]  # of the script
    values: OptionValues  # the options from all three sources
    fields: RecordFields  # what those options set
    adapt_variables: Callable[[Variables], Variables] = dict  # a snapshot turns their paths to its copy
    later_components: tuple[BatchComponent, ...] = ()

    @property
    def later_specs(self) -> tuple[JobSpec, ...]:
        return tuple(component.spec for component in self.later_components)


def build_batch_job(
    command_lines: list[CommandLine], context: SubmitContext, read_text: Callable[[], bytes] | None = None
) -> BatchJob:
    """The script is --wrap's command; or else what `read_text` gives; or else the file that the first operand names.

    With `read_text`, the first operand only names the job, and may be left out. There is a command line for each
    component, as `split_options` gives them.
    """
    given, operands = command_lines[-1]
    check_operands(operands, context)
    from_environment = SBATCH_OPTIONS.from_environment(context.environ, context)

    command: list[str] = []  # as the job's record shows it, if the script is a file
    if "wrap" in given:
        if operands:
            raise Failure("Script arguments not permitted with --wrap option")
        name = "wrap"
        script = os.fsencode(f"#!/bin/sh\n{given['wrap']}\n")
        from_script: list[OptionValues] = []
    else:
        name = operands[0] if operands else "sbatch"
        if read_text:
            script = normalize_script(read_text(), "the script", context.warn)
        else:
            path = find_script(name, os.fsdecode(given.get("chdir", b"")), context)
            script = normalize_script(read_script(context.resolve(path), name), name, context.warn)
            command = [context.absolute_path(path), *operands[1:]]
        ignore_foreign = bool((from_environment | given).get("ignore-pbs"))
        from_script = read_directives(SBATCH_OPTIONS, script, name, context, ignore_foreign)

    recorded_context = context._replace(argv=notify.without_urls(context.argv))
    from_command_line = [line.values for line in command_lines]
    built = []
    for values, fields in _merge_sources(from_script, from_environment, from_command_line, context):
        spec = build_job_spec(JobKind.BATCH, fields | {"notify": "notify" in values}, recorded_context, name, command)
        built.append(BatchComponent(spec, values, fields))
    first, *later = built
    return BatchJob(first.spec, script, operands[1:], first.values, first.fields, later_components=tuple(later))


def _merge_sources(
    from_script: list[OptionValues],
    from_environment: OptionValues,
    from_command_line: list[OptionValues],
    context: SubmitContext,
) -> Iterator[tuple[OptionValues, RecordFields]]:
    """The options and the fields of each component. What it takes over from the previous one counts least."""
    of_whole_script = components.options_of_whole_command(from_script)
    of_whole_command = components.options_of_whole_command(from_command_line)
    no_options: OptionValues = {}
    previous = no_options
    for in_script, given in zip_longest(from_script, from_command_line, fillvalue=no_options):
        given = given | of_whole_command
        own = in_script | from_environment | given
        SBATCH_OPTIONS.check_support(own, context.warn)
        if previous is not no_options and "mail-type" in own:
            context.warn("--mail-type has no effect on the later components of a heterogeneous job")
        defaults = components.propagated_options(previous, own) | in_script | of_whole_script
        previous = defaults | from_environment | given
        yield previous, merge_fields(defaults, from_environment, given)


def merge_fields(from_script: OptionValues, from_environment: OptionValues, given: OptionValues) -> RecordFields:
    """A variable gives way to an option that excludes it, such as --mem to --mem-per-cpu, even in the script."""
    script_fields = record_fields(SBATCH_OPTIONS, from_script)
    given_fields = record_fields(SBATCH_OPTIONS, given)
    environment_fields = record_fields(SBATCH_OPTIONS, from_environment)
    fields = script_fields | without_overridden(environment_fields, script_fields | given_fields) | given_fields
    if fields.get("requeue") == "expedite":  # only now, since a later --no-requeue undoes both
        fields |= {"requeue": True, "expedite": True}
    for stream in STREAMS:
        if fields.get(stream, b"").lower() == b"none":
            fields[stream] = DEV_NULL
    return fields


def needs_snapshot(job: BatchJob) -> bool:
    """Whether to pass it to snapshot.py, which is slow to import. A job that is to run in a copy always needs to."""
    return "snapshot" in job.values or bool(COPY_PATH.match(job.spec.work_dir))


def build_payload(job: BatchJob, context: SubmitContext, extra_variables: Variables) -> tuple[bytes, ...]:
    """The encoded Program, the packed environment and the script itself; and the targets of --notify, if it has any."""
    environ = without_job_variables(dict(context.environ))
    export = job.fields.get("export", "NIL" if "export-file" in job.values else "ALL")
    exported, includes_all = select_exported(environ, export)
    from_file = read_export_file(job.values["export-file"], context) if "export-file" in job.values else {}
    submission = submission_variables(job.fields, context)
    submission |= het_option_variables([job.fields, *(component.fields for component in job.later_components)])
    variables = job.adapt_variables(exported | from_file | submission | extra_variables)

    # As in Slurm, a job that is not given all the submitter's variables starts from the user's login environment.
    implies_login = not includes_all and export.upper() != "NIL"
    program = BatchProgram(
        argv=tuple(map(os.fsencode, job.arguments)),
        umask=job_umask(context),
        limits=context.resource_limits,
        propagate=job.fields.get("propagate", ()),
        oom_kill_step=job.fields.get("oom_kill_step"),
        login_environment=implies_login or "get-user-env" in job.values,
        export_rule=export_rule(export, exported, from_file | extra_variables, submission),
    )
    targets = notify.pack_targets(job.values["notify"], context.environ) if job.spec.notify else b""
    return Payload(encode(program), pack_environment(variables), job.script, targets).blobs
