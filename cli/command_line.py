"""Hides the URLs of --notify from `ps`, where any user could read them for as long as `sbatch --wait` runs."""

_OPTION = b"--notify"
_ARG_START = 48  # the number of that field in /proc/self/stat
_FIRST_FIELD_AFTER_NAME = 3


def hide_notify_urls() -> None:
    """Overwrites them in this process's memory. Python has its own copy of the arguments, which stays as it is."""
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")
    for index, word in enumerate(words):
        if index and words[index - 1] == _OPTION:
            words[index] = b"*" * len(word)
        elif word.startswith(_OPTION + b"="):
            words[index] = (_OPTION + b"=").ljust(len(word), b"*")
    with open("/proc/self/stat", "rb") as file:
        _, _, fields = file.read().rpartition(b")")
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(int(fields.split()[_ARG_START - _FIRST_FIELD_AFTER_NAME]))
        memory.write(b"\0".join(words))
