"""What a replay came to."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from msgspec.structs import astuple

from batchyard.cli.simulate.replay import Fate, Outcome
from batchyard.client.views.escaping import printable
from batchyard.conf.records import Config, Record
from batchyard.conf.values.times import format_elapsed

SHORTEST = 10  # seconds; a shorter job's slowdown is worked out as if it ran this long
_MOST_REFUSALS = 5


class Spread(Record, frozen=True, omit_defaults=False):
    mean: float
    median: float
    p95: float
    most: float


class UserReport(Record, frozen=True, omit_defaults=False):
    user: str
    jobs: int
    share: float  # of the GPU time that was used, or else of the CPU time
    wait: Spread


class Report(Record, frozen=True, omit_defaults=False):
    """Times are in seconds, and utilisation is a fraction, or None where there is nothing to measure."""

    jobs: dict[str, int]  # by final state
    refused: dict[str, int]  # by cause
    makespan: float
    utilisation: dict[str, float | None]
    utilisation_while_waiting: dict[str, float | None]
    wait: Spread
    bounded_slowdown: Spread
    users: list[UserReport]


def summarise(outcome: Outcome, config: Config) -> Report:
    fates = list(outcome.fates.values())
    ran, by_user = [fate for fate in fates if fate.start], dict[str, list[Fate]]()
    for fate in ran:
        by_user.setdefault(fate.entry.user, []).append(fate)
    cpus = sum(node.hardware.cpus for node in config.nodes)
    gpus = sum(device.name == "gpu" for node in config.nodes for device in node.hardware.devices)
    span = max((fate.end for fate in ran), default=0) - min((fate.submit for fate in ran), default=0)
    cpu_time, gpu_time = sum(fate.cpu_seconds for fate in ran), sum(fate.gpu_seconds for fate in ran)

    def used(cpu_seconds: float, gpu_seconds: float, seconds: float) -> dict[str, float | None]:
        totals = {"cpu": (cpu_seconds, cpus), "gpu": (gpu_seconds, gpus)}
        return {name: part / (count * seconds) if count and seconds else None for name, (part, count) in totals.items()}

    def share(mine: list[Fate]) -> float:
        return sum(fate.gpu_seconds if gpu_time else fate.cpu_seconds for fate in mine) / (gpu_time or cpu_time or 1)

    users = [UserReport(user, len(mine), share(mine), _waits(mine)) for user, mine in by_user.items()]
    return Report(
        dict(Counter(fate.state.value for fate in fates).most_common()),
        dict(outcome.refusals.most_common()),
        span,
        used(cpu_time, gpu_time, span),
        used(outcome.waiting_cpu_seconds, outcome.waiting_gpu_seconds, outcome.waiting_seconds),
        _waits(ran),
        _spread([max(1, (fate.end - fate.submit) / max(fate.entry.run_time, SHORTEST)) for fate in ran]),
        sorted(users, key=lambda each: -each.share),
    )


def _waits(fates: list[Fate]) -> Spread:
    return _spread([fate.start - fate.submit for fate in fates])


def _spread(values: list[float]) -> Spread:
    ordered = sorted(values) or [0]
    return Spread(fmean(ordered), ordered[len(ordered) // 2], ordered[len(ordered) * 95 // 100], ordered[-1])


def lines(report: Report) -> Iterator[str]:
    def row(label: str, *cells: str) -> str:
        return f"{label:26}" + "".join(f"{cell:>13}" for cell in cells)

    def percent(fraction: float | None) -> str:
        return "-" if fraction is None else f"{fraction:.1%}"

    counts = [f"{count:,} {state.lower()}" for state, count in report.jobs.items()]
    counts += [f"{sum(report.refused.values()):,} refused"] * bool(report.refused)
    yield f"Jobs: {', '.join(counts)}, over {format_elapsed(report.makespan)}"
    for cause, count in list(report.refused.items())[:_MOST_REFUSALS]:
        yield printable(f"  {count:,} refused: {cause}")
    yield from ("", row("utilisation", "CPUs", "GPUs"), row("  overall", *map(percent, report.utilisation.values())))
    yield row("  while jobs were waiting", *map(percent, report.utilisation_while_waiting.values()))
    yield from ("", row("", "mean", "median", "95%", "most"), row("wait", *map(format_elapsed, astuple(report.wait))))
    yield row("bounded slowdown", *(f"{value:.2f}" for value in astuple(report.bounded_slowdown)))
    yield from ("", row("user", "jobs", "share", "mean wait", "95% wait"))
    for each in report.users:
        waits = map(format_elapsed, (each.wait.mean, each.wait.p95))
        yield row(printable(each.user), f"{each.jobs:,}", percent(each.share), *waits)
