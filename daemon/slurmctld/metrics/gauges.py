"""A page of gauges, in text that is both OpenMetrics 1.0 and Prometheus's older format."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from batchyard.sched.state.slicing import Work

T = TypeVar("T")

MIB = 1 << 20
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Gauge(NamedTuple, Generic[T]):
    name: str  # `{}` stands for whose it is, such as `user_`
    help: str
    read: Callable[[T], float]


class Section(Generic[T]):
    """Some gauges, each with a sample for every thing that is added."""

    def __init__(self, gauges: Iterable[Gauge[T]], whose: str = "", label: str = "") -> None:
        self._label, self._families = label, list[tuple[str, Gauge[T], list[str]]]()
        for gauge in gauges:
            name = gauge.name.format(whose and f"{whose}_")
            self._families.append((name, gauge, [f"# HELP {name} {gauge.help}\n# TYPE {name} gauge\n"]))

    def add(self, thing: T, value: str = "") -> "Section[T]":
        labels = f'{{{self._label}="{value.translate(_ESCAPES)}"}}' if self._label else ""
        for name, gauge, lines in self._families:
            number = gauge.read(thing)
            lines.append(f"{name}{labels} {number if type(number) is int else _spell(number)}\n")
        return self

    def texts(self) -> Iterable[bytes]:
        return ("".join(lines).encode(errors="replace") for _, _, lines in self._families)


def _spell(number: float) -> str:
    return f"{number:.6f}".rstrip("0").removesuffix(".")


def render(*sections: Section[Any]) -> Work[bytes]:
    texts = []
    for section in sections:
        for text in section.texts():
            texts.append(text)
            yield
    return b"".join([*texts, b"# EOF\n"])
