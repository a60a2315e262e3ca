"""The spec and the payload of a rerun: those that the job had, with the options that its user gives now.

The stored script runs again. So does the stored environment, for as long as there is one; after MinJobAge a new one is
made from the caller's (exports.py).
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues
from batchyard.client.submit import exports, notify, retry, snapshot
from batchyard.client.submit.batch import SBATCH_OPTIONS, merge_fields
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.exports import BatchProgram, ExportRule
from batchyard.client.submit.job_environment import option_variables, pack_environment, select_exported
from batchyard.client.submit.job_spec import build_job_spec
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.codec import decoder, encode
from batchyard.conf.records import Record
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.model import environment
from batchyard.sched.model.environment import Variables
from batchyard.sched.model.job import JobKind, JobSpec
from batchyard.sched.model.payload import Payload
from batchyard.sched.model.rerun import StoredSubmission
from batchyard.sched.model.validation import without_overridden

# The options of sbatch that a rerun does not take, and why.
_REFUSED_OPTIONS = {
    "array": "name the tasks with the job, as in 7_[1-3]",
    "wrap": "a rerun runs the script that the job had",
    "ignore-pbs": "the script's directives are not read again",
    "export-file": "give the variables with --export",
    "wait": "follow it with `batchyard wait`",
    "test-only": "ask `sbatch --test-only`",
    "parsable": "the ids stay the same",
    "clusters": "the job stays in its cluster",
    "uid": "the job keeps its owner",
    "gid": "the job keeps its owner",
    "usage": "ask for --help",
    "version": "ask `batchyard --version`",
}
_GRES_FIELDS = ("gres_per_job", "gres_per_node", "gres_per_socket", "gres_per_task")

_decode_program = decoder(BatchProgram)


class RerunOptions(NamedTuple):
    """The options of a rerun."""

    values: OptionValues = {}
    fields: RecordFields = {}
    snapshot_taker: snapshot.SnapshotTaker | None = None  # under --snapshot


NO_CHANGES = RerunOptions()


class Resubmission(NamedTuple):
    spec: JobSpec
    payload: Payload
    script_path: bytes  # of the file that was submitted; empty if there was none
    has_callers_environment: bool
    has_old_snapshot: bool
    has_lost_its_urls: bool  # those of its --notify were deleted with its environment


def read_changes(values: OptionValues, context: SubmitContext) -> RerunOptions:
    for name, reason in _REFUSED_OPTIONS.items():
        if name in values:
            raise Failure(f"a rerun does not take --{name}: {reason}")
    SBATCH_OPTIONS.check_support(values, context.warn)
    fields = merge_fields(from_script={}, from_environment={}, given=values)
    if fields.get("export", "").upper() in ("NONE", "NIL"):
        raise Failure("a rerun's --export can only add variables to those that the job had")
    return RerunOptions(values, fields, snapshot.SnapshotTaker(context) if "snapshot" in values else None)


def resubmit(old: JobSpec, stored: StoredSubmission, changes: RerunOptions, context: SubmitContext) -> Resubmission:
    """Raises Failure with a text that goes on from the job's id."""
    if stored.program is None or stored.script is None:
        raise Failure("its script is no longer stored, since an earlier batchyard took the job")
    program = _changed_program(_decode_program(stored.program), changes)
    variables = _environment(program, stored, changes, context)
    targets = _notify_targets(old, stored, changes, context)
    spec = replace(_changed_spec(old, changes, context), notify=bool(targets))
    if changes.snapshot_taker:
        spec, arguments, variables = changes.snapshot_taker.retake(
            spec, list(map(os.fsdecode, program.argv)), variables
        )
        program = replace(program, argv=tuple(map(os.fsencode, arguments)))
    elif old.snapshot:
        snapshot.restore_copy(old.snapshot)
        variables = snapshot.adapt_environment(variables, old.snapshot)
    payload = Payload(encode(program), pack_environment(variables), stored.script, targets)
    return Resubmission(
        spec,
        payload,
        script_path=_script_path(old.command),
        has_callers_environment=stored.environment is None,
        has_old_snapshot=bool(old.snapshot and not changes.snapshot_taker),
        has_lost_its_urls=old.notify and not targets,
    )


def _script_path(command: bytes) -> bytes:
    """A recorded command joins the path and the arguments with spaces, and the path may have some itself."""
    words = command.split(b" ")
    prefixes = (b" ".join(words[:count]) for count in range(1, len(words) + 1))
    return next(filter(os.path.isfile, prefixes), b"")


# The spec


def _changed_spec(old: JobSpec, changes: RerunOptions, context: SubmitContext) -> JobSpec:
    """What an administrator had granted the job is not carried over, just as a copy of it would not have that."""
    old = replace(old, hold=False, priority=None, site_factor=0, nice=max(0, old.nice), submit_host=context.host)
    if not changes.fields:
        return old
    old_fields = _fields_of(old)
    if _names_gpus(changes.fields):
        old_fields = _without_gpus(old_fields)
    if "nodelist" in changes.fields:
        old_fields.pop("layout", None)
    fields = without_overridden(old_fields, changes.fields) | changes.fields
    environ = {name: value for name, value in context.environ.items() if name != "SLURM_HOSTFILE"}
    spec = build_job_spec(JobKind.BATCH, fields, context._replace(environ=environ), old.name, command=())
    return replace(spec, command=old.command, submit_line=old.submit_line)


def _fields_of(spec: JobSpec) -> RecordFields:
    """The fields from which `build_job_spec` would make this spec again."""
    fields = _set_fields(spec) | _set_fields(spec.request) | retry.fields_of(spec.retry)
    if spec.container:
        fields |= {f"container_{name}": value for name, value in _set_fields(spec.container).items()}
    if spec.request.select:
        fields["selector"] = spec.request.select[0]
    if fallbacks := spec.request.select[1:]:
        fields["fallbacks"] = fallbacks
    return fields


def _set_fields(record: Record) -> RecordFields:
    """Those that differ from their defaults."""
    defaults = asdict(type(record)())
    return {name: value for name, value in asdict(record).items() if value != defaults[name]}


def _names_gpus(fields: RecordFields) -> bool:
    items = [item for name in (*_GRES_FIELDS, "gpus_per_node") for item in fields.get(name, ())]
    return any(item.name in (GPU, *SHARED_GRES) for item in items)


def _without_gpus(fields: RecordFields) -> RecordFields:
    """A new number of GPUs replaces the old one, by whichever options the two are given."""
    others = {
        name: tuple(item for item in fields.get(name, ()) if item.name not in (GPU, *SHARED_GRES))
        for name in _GRES_FIELDS
    }
    return fields | others | {"by_gpus_per_node": False, "gres_text": ""}


# The payload


def _changed_program(program: BatchProgram, changes: RerunOptions) -> BatchProgram:
    for name in ("propagate", "oom_kill_step"):
        if name in changes.fields:
            program = replace(program, **{name: changes.fields[name]})
    if "get-user-env" in changes.values:
        program = replace(program, login_environment=True)
    if program.export_rule:
        program = replace(program, export_rule=_changed_rule(program.export_rule, changes))
    return program


def _changed_rule(rule: ExportRule, changes: RerunOptions) -> ExportRule:
    """The items of a new --export follow those of the old, and so win."""
    fields = changes.fields
    if "export" in fields:
        rule = replace(rule, export=rule.export + b"," + os.fsencode(fields["export"]))
        fields = fields | {"export": os.fsdecode(rule.export)}
    submission = environment.unpack(rule.submission) | option_variables(fields)
    if "dependency_text" in fields:
        submission["SLURM_JOB_DEPENDENCY"] = fields["dependency_text"]
    return replace(rule, submission=environment.pack(submission))


def _environment(
    program: BatchProgram, stored: StoredSubmission, changes: RerunOptions, context: SubmitContext
) -> Variables:
    callers = environment.without_job_variables(dict(context.environ))
    rule = program.export_rule
    if stored.environment is None:
        if not rule:
            raise Failure("its environment is no longer stored, and an earlier batchyard did not record its --export")
        variables, missing = exports.rebuild_environment(rule, callers)
        if missing:
            raise Failure(f"it was given {_list_names(missing)}, which is no longer stored: set it, or use --export")
        return variables

    variables = environment.unpack(stored.environment)
    if "export" in changes.fields:
        variables |= select_exported(callers, changes.fields["export"]).variables
    if not rule:
        return variables | option_variables(changes.fields)
    if "export" in changes.fields:
        variables |= exports.assignments_of(os.fsdecode(rule.export))
    if changes.fields:
        variables |= environment.unpack(rule.submission)
    return variables


def _list_names(names: Sequence[str]) -> str:
    first, *others = names
    return f"the variable {first} and {len(others)} more" if others else f"the variable {first}"


def _notify_targets(old: JobSpec, stored: StoredSubmission, changes: RerunOptions, context: SubmitContext) -> bytes:
    urls = changes.values.get("notify")
    if urls is None and old.notify:
        if stored.notify:
            return stored.notify
        urls = SBATCH_OPTIONS.from_environment(context.environ, context).get("notify")
    return notify.pack_targets(urls, context.environ) if urls else b""
