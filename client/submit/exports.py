"""How a batch job's environment is made from its submitter's, in a form that outlasts that environment.

An environment is deleted after MinJobAge. A later rerun makes a new one by the same rule, from its caller's variables.
"""

import os
from typing import NamedTuple

from batchyard.client.submit.job_environment import select_exported
from batchyard.client.transport.program import Program
from batchyard.conf.records import Record
from batchyard.sched.model.environment import Variables, pack, unpack


class ExportRule(Record, frozen=True):
    """Its texts are bytes, since they need not be UTF-8."""

    export: bytes = b"ALL"  # the value of --export
    named: tuple[bytes, ...] = ()  # the variables that the job was given by name, and whose values `export` lacks
    submission: bytes = b""  # the packed variables that tell the job of its submission


class BatchProgram(Program, frozen=True):
    """A node reads this as a Program, and so passes over the rule."""

    export_rule: ExportRule | None = None


class RebuiltEnvironment(NamedTuple):
    variables: Variables
    missing: list[str]  # of the named variables, those that the caller does not have


def assignments_of(export: str) -> Variables:
    """The NAME=value items of --export."""
    return select_exported({}, export).variables


def export_rule(export: str, variables: Variables, given: Variables, submission: Variables) -> ExportRule:
    """`variables` are those that --export has selected, and `given` those of --export-file or the Python API."""
    by_name = [name for name in map(str.strip, export.split(",")) if name in variables]
    named = dict.fromkeys([*by_name, *given])
    return ExportRule(os.fsencode(export), tuple(map(os.fsencode, named)), pack(submission))


def rebuild_environment(rule: ExportRule, environ: Variables) -> RebuiltEnvironment:
    export = os.fsdecode(rule.export)
    names = [os.fsdecode(name) for name in rule.named]
    variables = select_exported(environ, export).variables
    variables |= {name: environ[name] for name in names if name in environ}
    variables |= assignments_of(export)
    variables |= unpack(rule.submission)
    return RebuiltEnvironment(variables, missing=[name for name in names if name not in variables])
