"""Whole numbers as every parser here reads them: ASCII digits, and small enough for the wire and the store."""

from collections.abc import Iterable

MAX_INTEGER = 2**63 - 1


def is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit()


def parse_whole_number(text: str) -> int:
    """Unlike int(), this refuses signs, blanks, underscores and other scripts' digits."""
    if not is_digits(text):
        raise ValueError(f"{text!r} is not a whole number")
    digits = text.lstrip("0") or "0"
    return check_range(int(digits[:20]))  # any 20 digits are too many, and int() is slow on thousands


def check_range(number: int) -> int:
    """The number itself, unless it is too large to send or store."""
    if number > MAX_INTEGER:
        raise ValueError("the number is too large")
    return number


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def integer_parameter(parameters: Iterable[str], name: str, default: int) -> int:
    """The value of `name=N` in a list such as SlurmctldParameters. The last one counts."""
    text = ""
    for parameter in parameters:
        key, _, value = parameter.partition("=")
        if key == name:
            text = value
    return min(parse_whole_number(text), 2**31 - 1) if is_digits(text) else default
