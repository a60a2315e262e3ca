"""The memory that a GPU is sold with, which is what people mean by `--gpu-mem=80G`.

A driver reports less. Firmware keeps a little, so an H100 80GB has 81,559 MiB. ECC takes a sixteenth of GDDR memory, so
a 48 GB L40S has 46,068.
"""

import re
from math import ceil

_SOLD_SIZES = (4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 128, 141, 144, 180, 192, 256, 288)  # GiB
_LEAST_PART = 0.92  # of its sold size, that a card reports
_MIG_PROFILE = re.compile(r"\d+g\.(\d+)gb")


def sold_memory(model: str, reported: int) -> int:
    """In MiB, as `reported` is."""
    if profile := _MIG_PROFILE.search(model):
        return int(profile[1]) * 1024
    if reported < 1024:
        return reported
    gib = reported / 1024
    fitting = (size for size in _SOLD_SIZES if size * _LEAST_PART <= gib <= size)
    return next(fitting, ceil(gib)) * 1024
