"""Whole numbers as every parser here reads them: ASCII digits, and small enough for the wire and the store."""

from collections.abc import Iterable

MAX_INTEGER = 2**63 - 1


def is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit()


def parse_whole_number(text: str) -> int:
    """Unlike int(), refuses signs, blanks, underscores and other scripts' digits."""
    if not is_digits(text):
        raise ValueError(f"{text!r} is not a whole number")
    digits = text.lstrip("0") or "0"
    return check_range(int(digits[:20]))  # any 20 digits are too many, and int() is slow on thousands


def check_range(number: int) -> int:
    if number > MAX_INTEGER:
        raise ValueError("the number is too large")
    return number


def integer_parameter(flags: Iterable[str], name: str, default: int) -> int:
    text = dict(flag.partition("=")[::2] for flag in flags).get(name, "")
    return min(parse_whole_number(text), 2**31 - 1) if is_digits(text) else default
