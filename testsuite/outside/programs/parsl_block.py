"""Runs two Parsl apps in one job of two nodes, and prints where they ran and how Parsl sees that job."""

import json

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def meet():
    """Waits for the other app, so that one worker cannot run both."""
    import os
    import time
    from pathlib import Path

    node = os.environ["SLURMD_NODENAME"]
    Path(f"{node}.arrived").touch()
    while len(list(Path().glob("*.arrived"))) < 2:
        time.sleep(0.05)
    return node, os.environ["CUDA_VISIBLE_DEVICES"]


provider = SlurmProvider(
    partition="main",
    nodes_per_block=2,
    cores_per_node=2,
    mem_per_node=1,
    gpus_per_node=2,
    exclusive=False,
    cmd_timeout=60,
    launcher=SrunLauncher(),
)
# Without an address, Parsl would ask outside hosts for this one's.
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, strategy_period=0.5)):
    apps = [meet(), meet()]
    places = sorted(app.result() for app in apps)
    states = [status.state.name for status in provider.status(list(provider.resources))]
print(json.dumps({"places": places, "states": states}))
