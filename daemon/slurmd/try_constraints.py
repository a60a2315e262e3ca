"""Tries each constraint of cgroup.conf on this machine, as slurmd would. `batchyard init` runs this as a program.

It prints a JSON object: for each key, why the machine cannot enforce it, or null if it can.
"""

import json
import logging
import os
import tempfile

import psutil
from msgspec.structs import replace

from batchyard.conf.records import CgroupConf, Device, Settings
from batchyard.daemon.slurmd import hardware, node_setup
from batchyard.daemon.slurmstepd.context import NodeContext

_TRIALS = {
    "ConstrainCores": CgroupConf(constrain_cores=True),
    "ConstrainDevices": CgroupConf(constrain_devices=True),
    "ConstrainRAMSpace": CgroupConf(constrain_ram_space=True),
    "ConstrainSwapSpace": CgroupConf(constrain_swap_space=True),
}
_ANY_DEVICE = Device("gpu", files=(os.devnull,))  # the other machines may have accelerators, even if this one has none


def _why_unenforceable(context: NodeContext, conf: CgroupConf) -> str | None:
    if os.getuid() != 0 and not conf.constrain_devices:  # a trial would rearrange the cgroup of the user's terminal
        return "only root can try it"
    try:
        node_setup.with_confinement(replace(context, cgroup=conf))
    except node_setup.ConstraintError as error:
        return error.reason
    return None


def main() -> None:
    logging.disable()
    with tempfile.TemporaryDirectory() as spool:
        context = NodeContext(
            conf="",
            settings=Settings(),
            spool=spool,
            devices=(_ANY_DEVICE,),
            cpu_numbers=tuple(cpu.number for cpu in hardware.usable_cpus()),
            memory=psutil.virtual_memory().total >> 20,
        )
        print(json.dumps({key: _why_unenforceable(context, conf) for key, conf in _TRIALS.items()}))


if __name__ == "__main__":
    main()
