"""The longest pause of the controller's loop, for every kind of request at its worst legal size."""

from typing import get_args

from batchyard.sched.model import calls
from bench.stalls import requests
from bench.stalls.clusters import BusyCluster, ElasticCluster

LIMIT_MS = 100
CASES = {BusyCluster: requests.ON_A_BUSY_CLUSTER, ElasticCluster: requests.ON_AN_ELASTIC_CLUSTER}


def measure(nodes, jobs, only=""):
    """At a tenth of the size, and at the whole. `only` keeps the requests whose names contain it."""
    rows = {}
    sent = set()
    for divisor in (10, 1):
        for cluster_class, cases in CASES.items():
            chosen = {name: case for name, case in cases.items() if only in name}
            if not chosen:
                continue
            with cluster_class(nodes // divisor, jobs // divisor) as cluster:
                for name, case in chosen.items():
                    longest, costliest = cluster.pauses_of(case)
                    rows.setdefault(name, []).extend([longest.elapsed / 1000, costliest.cpu / 1000])
                    if divisor == 1:
                        cause = f" ({costliest.cause})" if costliest.cpu > 1000 * LIMIT_MS else ""
                        yield name + cause, *rows[name]
                sent |= cluster.sent
    yield "the longest of all", *map(max, zip(*rows.values(), strict=True))
    unsent = set(get_args(calls.AnyCall)) - sent
    assert only or not unsent, f"no case sends {sorted(kind.__name__ for kind in unsent)}"
