"""How many random examples and seeds the tests try. FUZZ=5 tries five times as many, as one run of .ci/run does."""

import os


def sample_size(default):
    return default * int(os.environ.get("FUZZ", "1"))
