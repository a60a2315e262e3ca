"""batchyard check: a label for each line of the conf files, and a verdict."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from batchyard.cli.common.console import write_lines
from batchyard.client.views.escaping import printable
from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError, ConfProblem, FilePosition, SupportFinding
from batchyard.conf.files.support import Support, SupportLevel
from batchyard.conf.location import find_conf

# What needs attention comes last, beside the verdict.
_LABEL_ORDER = (SupportLevel.WORKS, SupportLevel.HARMLESS, SupportLevel.ACCEPTED, "warning", SupportLevel.LOSS, "error")
_QUIET_LABELS = (SupportLevel.WORKS, SupportLevel.HARMLESS)


class _ReportLine(NamedTuple):
    label: str
    position: FilePosition
    text: str

    def __str__(self) -> str:
        return f"{self.position}: {self.label}: {self.text}"


@click.command("check", short_help="Say what each line of a configuration does here.")
@click.argument("conf", required=False)
@click.option("-q", "--quiet", is_flag=True, help="Leave out what works and what is harmless.")
def command(conf: str | None, quiet: bool) -> int:
    """Label each line of a configuration, and say whether the daemons would start on it.

    A setting works, is harmless to ignore, or is a loss. A loss counts as an error until it is removed, or listed in
    AcceptLoss in slurm.conf. CONF is a slurm.conf or its directory.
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
    losses = _settings_with_label(findings, SupportLevel.LOSS)
    if config and not losses:
        counts = [_format_count(len(config.nodes), "node"), _format_count(len(config.partitions), "partition")]
        if accepted := _settings_with_label(findings, SupportLevel.ACCEPTED):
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


def _report_lines(problems: Sequence[ConfProblem], findings: Sequence[SupportFinding]) -> Iterator[_ReportLine]:
    """The settings of one line that have the same label and reason are listed together."""
    for problem in problems:
        yield _ReportLine(problem.severity, FilePosition(problem.path, problem.line), problem.message)
    names_by_verdict: dict[tuple[FilePosition, Support], list[str]] = {}
    for finding in findings:
        names_by_verdict.setdefault((finding.position, finding.support), []).append(finding.name)
    for (position, support), names in names_by_verdict.items():
        text = " ".join(names)
        yield _ReportLine(support.level, position, f"{text}: {support.reason}" if support.reason else text)


def _settings_with_label(findings: Sequence[SupportFinding], label: SupportLevel) -> list[str]:
    return list(dict.fromkeys(finding.name for finding in findings if finding.support.level is label))


def _format_count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"
