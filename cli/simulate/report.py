"""The report on a replay: utilisation, waits and slowdowns. Its records are also the JSON output."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from msgspec import field
from msgspec.structs import astuple

from batchyard.cli.simulate.replay import ReplayResult, SimulatedJob
from batchyard.client.views.escaping import printable
from batchyard.conf.records import Config, Record
from batchyard.conf.values.times import format_elapsed

_SLOWDOWN_BOUND = 10  # seconds; a shorter job's slowdown is calculated as if it ran this long
_MAX_REFUSALS_SHOWN = 5

Utilisation = dict[str, float | None]  # a fraction for "cpu" and for "gpu"; None where there is nothing to measure


class SummaryStatistics(Record, frozen=True, omit_defaults=False):
    mean: float
    median: float
    p95: float
    max: float = field(name="most")


class UserReport(Record, frozen=True, omit_defaults=False):
    user: str
    jobs: int
    share: float  # of the GPU time that was used, or else of the CPU time
    wait: SummaryStatistics


class SimulationReport(Record, frozen=True, omit_defaults=False):
    """Times are in seconds."""

    jobs: dict[str, int]  # by final state
    refused: dict[str, int]  # by cause
    makespan: float
    utilisation: Utilisation
    utilisation_while_waiting: Utilisation
    wait: SummaryStatistics
    bounded_slowdown: SummaryStatistics
    users: list[UserReport]


def summarize(result: ReplayResult, config: Config) -> SimulationReport:
    started = [job for job in result.jobs.values() if job.start_time]
    first_submission = min((job.submit_time for job in started), default=0)
    makespan = max((job.end_time for job in started), default=0) - first_submission
    cpu_seconds = sum(job.cpu_seconds for job in started)
    gpu_seconds = sum(job.gpu_seconds for job in started)
    return SimulationReport(
        jobs=dict(Counter(job.state.value for job in result.jobs.values()).most_common()),
        refused=dict(result.refusals.most_common()),
        makespan=makespan,
        utilisation=_utilisation(config, cpu_seconds, gpu_seconds, makespan),
        utilisation_while_waiting=_utilisation(
            config, result.waiting_cpu_seconds, result.waiting_gpu_seconds, result.waiting_seconds
        ),
        wait=_wait_statistics(started),
        bounded_slowdown=_statistics([_bounded_slowdown(job) for job in started]),
        users=_user_reports(started, cpu_seconds, gpu_seconds),
    )


def _utilisation(config: Config, cpu_seconds: float, gpu_seconds: float, seconds: float) -> Utilisation:
    cpus = sum(node.hardware.cpus for node in config.nodes)
    gpus = sum(1 for node in config.nodes for device in node.hardware.devices if device.name == "gpu")
    return {
        "cpu": cpu_seconds / (cpus * seconds) if cpus and seconds else None,
        "gpu": gpu_seconds / (gpus * seconds) if gpus and seconds else None,
    }


def _bounded_slowdown(job: SimulatedJob) -> float:
    return max(1, (job.end_time - job.submit_time) / max(job.traced.run_time, _SLOWDOWN_BOUND))


def _user_reports(started: list[SimulatedJob], cpu_seconds: float, gpu_seconds: float) -> list[UserReport]:
    """Report on each user, with the heaviest first."""
    jobs_by_user: dict[str, list[SimulatedJob]] = {}
    for job in started:
        jobs_by_user.setdefault(job.traced.user, []).append(job)
    reports = []
    for user, jobs in jobs_by_user.items():
        if gpu_seconds:
            share = sum(job.gpu_seconds for job in jobs) / gpu_seconds
        else:
            share = sum(job.cpu_seconds for job in jobs) / (cpu_seconds or 1)
        reports.append(UserReport(user, len(jobs), share, _wait_statistics(jobs)))
    return sorted(reports, key=lambda report: -report.share)


def _wait_statistics(jobs: list[SimulatedJob]) -> SummaryStatistics:
    return _statistics([job.start_time - job.submit_time for job in jobs])


def _statistics(values: list[float]) -> SummaryStatistics:
    ordered = sorted(values) or [0]
    count = len(ordered)
    return SummaryStatistics(
        fmean(ordered), median=ordered[count // 2], p95=ordered[count * 95 // 100], max=ordered[-1]
    )


def format_report(report: SimulationReport) -> Iterator[str]:
    counts = [f"{count:,} {state.lower()}" for state, count in report.jobs.items()]
    if report.refused:
        counts.append(f"{sum(report.refused.values()):,} refused")
    yield f"Jobs: {', '.join(counts)}, over {format_elapsed(report.makespan)}"
    for cause, count in list(report.refused.items())[:_MAX_REFUSALS_SHOWN]:
        yield printable(f"  {count:,} refused: {cause}")

    yield ""
    yield _table_row("utilisation", "CPUs", "GPUs")
    yield _table_row("  overall", *map(_percent, report.utilisation.values()))
    yield _table_row("  while jobs were waiting", *map(_percent, report.utilisation_while_waiting.values()))

    yield ""
    yield _table_row("", "mean", "median", "95%", "most")
    yield _table_row("wait", *map(format_elapsed, astuple(report.wait)))
    yield _table_row("bounded slowdown", *(f"{value:.2f}" for value in astuple(report.bounded_slowdown)))

    yield ""
    yield _table_row("user", "jobs", "share", "mean wait", "95% wait")
    for user in report.users:
        waits = format_elapsed(user.wait.mean), format_elapsed(user.wait.p95)
        yield _table_row(printable(user.user), f"{user.jobs:,}", _percent(user.share), *waits)


def _table_row(label: str, *cells: str) -> str:
    return f"{label:26}" + "".join(f"{cell:>13}" for cell in cells)


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
