"""Lists of flags in which some have a value, such as SlurmctldParameters."""

from collections.abc import Iterable

from batchyard.conf.integers import is_digits, whole


def number_in(flags: Iterable[str], name: str, default: int) -> int:
    text = dict(flag.partition("=")[::2] for flag in flags).get(name, "")
    return min(whole(text), 2**31 - 1) if is_digits(text) else default
