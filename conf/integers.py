"""Whole numbers as every parser here reads them: ASCII digits, and small enough for the wire and the store."""

LARGEST = 2**63 - 1


def is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit()


def whole(text: str) -> int:
    """Unlike int(), refuses signs, blanks, underscores and other scripts' digits."""
    if not is_digits(text):
        raise ValueError(f"{text!r} is not a whole number")
    digits = text.lstrip("0") or "0"
    return bounded(int(digits[:20]))  # any 20 digits are too many, and int() is slow on thousands


def bounded(number: int) -> int:
    if number > LARGEST:
        raise ValueError("the number is too large")
    return number
