"""What every supervisor of a node knows, and the layout of its folder in the spool."""

import re

from batchyard.conf.records import Device, Record, Settings
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import StepKey

CONTROL, RESULT, SCRIPT = "control", "result", "slurm_script"
MARKER = "BATCHYARD_STEP"  # in each task's environment: its folder, by which it is found if its supervisor is lost


class Context(Record, frozen=True):
    conf: str
    settings: Settings
    spool: str
    node: str = CONTROLLER
    devices: tuple[Device, ...] = ()
    confinement: str = ""  # how other devices are put out of reach, if they are
    cpu_numbers: tuple[int, ...] = ()  # the kernel's number for each of Slurm's CPU ids
    cpus_per_core: int = 1
    cpus_per_socket: int = 1
    commands: str = ""


def entry_name(key: StepKey) -> str:
    return f"job{key.job}.{key.run}.{key.step}"


def entry_key(name: str) -> StepKey | None:
    match = re.fullmatch(r"job(\d+)\.(\d+)\.(-?\d+)", name)
    return StepKey(*map(int, match.groups())) if match else None
