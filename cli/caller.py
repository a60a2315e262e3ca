"""The process that the user started. Under the accelerator, that is not this one."""

import os

launcher: int | None = None


def pid() -> int:
    return launcher or os.getpid()
