"""Drives the core with one seed's input, and compares it with the reference.

In testsuite/, `python -m simulation.reference.seeds FIRST COUNT` runs many seeds. `--thorough` reloads and asks every
query about every job after each event, and `--trace` prints what happens.
"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from random import Random

from simulation.reference.checks import Checks
from simulation.reference.cluster import SimulatedCluster
from simulation.reference.conf import random_conf
from simulation.reference.workload import Workload

from batchyard.daemon.slurmctld.main import GC_THRESHOLDS

_IDLE_SECONDS = 800  # after which no begin time, delay or backoff of the workload is still to come
_MAX_ROUNDS = 500


def play(seed, thorough=False, trace=False):
    """Gives the count of each thing that happened."""
    random = Random(seed)
    conf = random_conf(random)
    checks = Checks(Random(seed), thorough)
    sim = SimulatedCluster(conf.config(), random, checks, trace)
    try:
        workload = Workload(sim, conf, random)
        checks.sim = sim
        for _ in range(random.randint(16, 40)):
            workload.give_input()
            sim.settle()
        workload.stop()
        sim.settle()
        _run_until_idle(sim)
        checks.at_the_end()
    except Exception as error:
        error.add_note(f"seed {seed}, at {sim.clock}")
        if trace:
            sim.print_state()
        raise
    return checks.counts


def _run_until_idle(sim):
    for _ in range(_MAX_ROUNDS):
        before = sim.history.changes
        sim.wait(_IDLE_SECONDS)
        if sim.history.changes == before and not (sim.node_events or sim.reservations()):
            return
    raise AssertionError("the jobs never end")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--thorough", action="store_true")
    parser.add_argument("--trace", action="store_true")
    options = parser.parse_args()
    gc.set_threshold(*GC_THRESHOLDS)
    total = Counter()
    failed = []
    for seed in range(options.first, options.first + options.count):
        try:
            total += play(seed, options.thorough, options.trace)
        except Exception:
            failed.append(seed)
            print(traceback.format_exc(limit=None if options.count == 1 else -1), flush=True)
    print(*(f"{number:8} {what}" for what, number in sorted(total.items())), sep="\n")
    passed = options.count - len(failed)
    print(f"{passed} of {options.count} seeds passed, in {time.process_time():.0f} s of CPU", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
