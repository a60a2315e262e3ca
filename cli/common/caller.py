"""The process that the user started. Under the fork server, a command runs in another one."""

import os

launcher_pid: int | None = None  # the fork server's child sets it


def pid() -> int:
    return launcher_pid or os.getpid()
