"""A page of gauges, in text that is both OpenMetrics 1.0 and Prometheus's older format."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from batchyard.sched.state.slicing import Work

T = TypeVar("T")

MIB = 1 << 20
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Gauge(NamedTuple, Generic[T]):
    name: str  # `{}` stands for the scope, such as `user_`
    help: str
    read: Callable[[T], float]


class _MetricFamily(NamedTuple, Generic[T]):
    name: str
    gauge: Gauge[T]
    lines: list[str]


class GaugeGroup(Generic[T]):
    """Gauges that are read from the same kind of subject, and that each get a sample for every subject added."""

    def __init__(self, gauges: Iterable[Gauge[T]], scope: str = "", label: str = "") -> None:
        self._label = label  # tells the subjects apart, if there may be several
        self._families: list[_MetricFamily[T]] = []
        for gauge in gauges:
            name = gauge.name.format(f"{scope}_" if scope else "")
            self._families.append(_MetricFamily(name, gauge, [f"# HELP {name} {gauge.help}\n# TYPE {name} gauge\n"]))

    def add(self, subject: T, label_value: str = "") -> "GaugeGroup[T]":
        labels = ""
        if self._label:
            labels = f'{{{self._label}="{label_value.translate(_LABEL_ESCAPES)}"}}'
        for name, gauge, lines in self._families:
            number = gauge.read(subject)
            lines.append(f"{name}{labels} {number if type(number) is int else _format_float(number)}\n")
        return self

    def texts(self) -> Iterable[bytes]:
        """The text of each gauge, with all of its samples."""
        return ("".join(family.lines).encode(errors="replace") for family in self._families)


def _format_float(number: float) -> str:
    return f"{number:.6f}".rstrip("0").removesuffix(".")


def render(*groups: GaugeGroup[Any]) -> Work[bytes]:
    texts = []
    for group in groups:
        for text in group.texts():
            texts.append(text)
            yield
    return b"".join([*texts, b"# EOF\n"])
