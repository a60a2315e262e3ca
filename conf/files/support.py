"""The support level of everything that a site can configure: it works, ignoring it is harmless, or it is a loss.

A setting is a loss if ignoring it drops a protection, a limit or a record that the site asked for, or changes what a
job gets or what runs with it. Tuning that changes only speed, logs or which of several fitting nodes is chosen is
harmless, and so is a request for what happens anyway. A loss stops the daemons until it is listed in AcceptLoss.

To classify a setting is to record its level. The user docs call the levels classes.
"""

from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from batchyard.conf.values.integers import is_digits


class SupportLevel(StrEnum):
    WORKS = "works"
    HARMLESS = "harmless"
    ACCEPTED = "accepted loss"
    LOSS = "loss"


class Support(NamedTuple):
    level: SupportLevel
    reason: str = ""  # why it is harmless, or the consequence of the loss

    @property
    def is_loss(self) -> bool:
        """A loss that has been accepted does not count."""
        return self.level is SupportLevel.LOSS


# By the value as Slurm's manual spells it. `name=#` takes a whole number, `name=#-#` a range,
# and `name=TEXT` any text.
SupportByValue = Mapping[str, Support]


def harmless(reason: str) -> Support:
    return Support(SupportLevel.HARMLESS, reason)


def loss(consequence: str) -> Support:
    return Support(SupportLevel.LOSS, consequence)


def same_support(names: str, support: Support) -> dict[str, Support]:
    """One entry of a table for each of the names, which are separated by blanks."""
    return dict.fromkeys(names.split(), support)


WORKS = Support(SupportLevel.WORKS)
OFF = harmless("it turns nothing on")
RETIRED = harmless("it was retired from Slurm")
UNKNOWN = loss("it is not known, so it is ignored")  # it may be a misspelt protection


def find_spelling(table: SupportByValue, item: str) -> str | None:
    """The table's spelling of an item such as `bf_window=60` or `task/cgroup`. A plugin's prefix may be left out."""
    spellings = _spellings_by_bare_name(tuple(table))
    full_name, equals, argument = item.lower().partition("=")
    _, _, name = full_name.rpartition("/")
    if exact := spellings.get(name + equals + argument):
        return exact
    if is_digits(argument) and f"{name}=#" in spellings:
        return spellings[f"{name}=#"]
    if argument and f"{name}=text" in spellings:
        return spellings[f"{name}=text"]
    if argument and f"{name}=#-#" in spellings:  # the key's own parser checks the range
        return spellings[f"{name}=#-#"]
    # The code looks a working flag up as it is spelt, so with an argument that flag would not work.
    by_name = spellings.get(name)
    return by_name if by_name and table[by_name].level is not SupportLevel.WORKS else None


@cache
def _spellings_by_bare_name(spellings: tuple[str, ...]) -> dict[str, str]:
    return {spelling.lower().split("/")[-1]: spelling for spelling in spellings}
