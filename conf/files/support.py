"""The three classes of everything that a site can configure: it works, ignoring it is harmless, or it is a loss.

A setting is a loss if ignoring it drops a protection, a limit or a record that the site asked for, or changes what a
job gets or what runs with it. Tuning that changes only speed, logs or which of several fitting nodes is chosen is
harmless, and so is a request for what happens anyway. A loss stops the daemons until it is listed in AcceptLoss.
"""

from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from batchyard.conf.values.integers import is_digits


class Label(StrEnum):
    WORKS = "works"
    HARMLESS = "harmless"
    ACCEPTED = "accepted loss"
    LOSS = "loss"


class Support(NamedTuple):
    label: Label
    why: str = ""  # the reason that it is harmless, or the consequence of the loss


# By the value as Slurm's manual spells it. `name=#` takes a whole number.
ValueSupport = Mapping[str, Support]

WORKS = Support(Label.WORKS)


def harmless(reason: str) -> Support:
    return Support(Label.HARMLESS, reason)


def loss(consequence: str) -> Support:
    return Support(Label.LOSS, consequence)


def each(names: str, support: Support) -> dict[str, Support]:
    return dict.fromkeys(names.split(), support)


OFF = harmless("it turns nothing on")
RETIRED = harmless("it was retired from Slurm")
UNKNOWN = loss("it is not known, so it is ignored")  # it may be a misspelt protection


def find_value(table: ValueSupport, item: str) -> str | None:
    """The table's spelling of an item such as `bf_window=60` or `task/cgroup`. A plugin's prefix may be left out."""
    spellings = _spellings(tuple(table))
    name, equals, argument = item.lower().partition("=")
    name = name.rpartition("/")[2]
    if exact := spellings.get(name + equals + argument):
        return exact
    if is_digits(argument) and (numbered := spellings.get(f"{name}=#")):
        return numbered
    # A flag that works is looked up as it is spelt, so an argument would turn it off.
    by_name = spellings.get(name)
    return by_name if by_name and table[by_name].label is not Label.WORKS else None


@cache
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    return {name.lower().rpartition("/")[2]: name for name in names}
