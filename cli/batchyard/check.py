"""batchyard check: a label for each line of the conf files, and a verdict."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from batchyard.cli.common.console import write_lines
from batchyard.client.views.escaping import printable
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError, Finding, Place, Problem
from batchyard.conf.files.support import Label, Support
from batchyard.conf.location import find_conf

# What needs attention comes last, beside the verdict.
_LABEL_ORDER = (Label.WORKS, Label.HARMLESS, Label.ACCEPTED, "warning", Label.LOSS, "error")
_QUIET_LABELS = (Label.WORKS, Label.HARMLESS)


class _ReportLine(NamedTuple):
    label: str
    place: Place
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.label}: {self.text}"


@click.command("check", short_help="Say what each line of a configuration does here.")
@click.argument("conf", required=False)
@click.option("-q", "--quiet", is_flag=True, help="Leave out what works and what is harmless.")
def command(conf: str | None, quiet: bool) -> int:
    """Label each line of a configuration, and say whether the daemons would start on it.

    A setting works, is harmless to ignore, or is a loss. A loss counts as an error until it is removed, or listed in
    AcceptLoss in slurm.conf. CONF is a slurm.conf or its folder.
    """
    path = conf or find_conf()
    if os.path.isdir(path):
        path = os.path.join(path, "slurm.conf")
    try:
        config, problems, findings = load(path)
    except ConfError as error:
        config = None
        problems = error.problems
        findings = error.findings

    lines = sorted(_report_lines(problems, findings), key=lambda line: _LABEL_ORDER.index(line.label))
    report = [str(line) for line in lines if not (quiet and line.label in _QUIET_LABELS)]
    losses = _settings_with_label(findings, Label.LOSS)
    if config and not losses:
        counts = [_format_count(len(config.nodes), "node"), _format_count(len(config.partitions), "partition")]
        if accepted := _settings_with_label(findings, Label.ACCEPTED):
            counts.append(_format_count(len(accepted), "accepted loss"))
        write_lines(map(printable, [*report, f"{config.path} is usable: {', '.join(counts)}"]))
        return 0

    counts = []
    if errors := [problem for problem in problems if problem.severity == "error"]:
        counts.append(_format_count(len(errors), "error"))
    if losses:
        counts.append(_format_count(len(losses), "loss"))
        report.append(f"Remove each loss, or accept it in slurm.conf: AcceptLoss={','.join(losses)}")
    write_lines(map(printable, [*report, f"{path} cannot be used: {', '.join(counts)}"]))
    return 1


def _report_lines(problems: Sequence[Problem], findings: Sequence[Finding]) -> Iterator[_ReportLine]:
    """The settings of one line that have the same label and reason are listed together."""
    for problem in problems:
        yield _ReportLine(problem.severity, Place(problem.path, problem.line), problem.message)
    names_by_verdict: dict[tuple[Place, Support], list[str]] = {}
    for finding in findings:
        names_by_verdict.setdefault((finding.place, finding.support), []).append(finding.name)
    for (place, support), names in names_by_verdict.items():
        text = " ".join(names)
        yield _ReportLine(support.label, place, f"{text}: {support.why}" if support.why else text)


def _settings_with_label(findings: Sequence[Finding], label: Label) -> list[str]:
    return list(dict.fromkeys(finding.name for finding in findings if finding.support.label is label))


def _format_count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"
