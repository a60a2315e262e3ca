"""Signals by name or number."""

import signal

from batchyard.conf.values.integers import is_digits, parse_whole_number


def parse_signal(text: str) -> int:
    """Read USR1, SIGUSR1, usr1 or 10. The number 0 is the null signal."""
    if is_digits(text):
        number = parse_whole_number(text)
        if number < signal.NSIG:
            return number
    name = "SIG" + text.upper().removeprefix("SIG")
    if name in signal.Signals.__members__:
        return int(signal.Signals[name])
    raise ValueError(f"{text!r} is not a signal: write a name such as USR1, or a number below {signal.NSIG}")


def signal_name(number: int) -> str:
    """`USR1`, or the number of a signal that has no name."""
    try:
        return signal.Signals(number).name.removeprefix("SIG")
    except ValueError:
        return str(number)
