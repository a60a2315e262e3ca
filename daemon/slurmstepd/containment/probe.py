"""Finds out which methods of confining a step work on this machine, by trying each as a step would.

A method is a cgroup version or, for devices, masks. Each trial runs this module as a program of its own, since neither
a namespace nor a cgroup can be left again.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.transport.codec import decoder, encode
from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import cgroups
from batchyard.daemon.slurmstepd.containment.cgroups import DEVICES, V2
from batchyard.daemon.slurmstepd.containment.confinement import StepConfinement
from batchyard.daemon.slurmstepd.containment.devices import MASKS
from batchyard.daemon.slurmstepd.context import CgroupHierarchy, NodeContext, describe_error
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import StepKey

_TRIAL_STEP = StepKey(0, 0, 0)  # no job has this id
_TRIAL_DEVICE = "/dev/zero"


class WorkingMethod(NamedTuple):
    name: str
    context: NodeContext  # with that method added


def first_working_method(context: NodeContext, controller: str, methods: Iterable[str]) -> WorkingMethod:
    """For a cgroup controller, such as memory. If none of `methods` works, an OSError gives the reason of each."""
    unconfined = replace(context, hierarchies=(), device_confinement="")
    reasons = []
    for method in methods:
        try:
            _run_trial(_with_method(unconfined, controller, method))
            return WorkingMethod(method, _with_method(context, controller, method))
        except OSError as error:
            reasons.append(f"{method}: {describe_error(error)}")
            if method == MASKS and (restriction := linux.user_namespace_restriction()):
                reasons.append(restriction)
    raise OSError("; ".join(reasons))


def _with_method(context: NodeContext, controller: str, method: str) -> NodeContext:
    if controller == DEVICES:
        context = replace(context, device_confinement=method)
    if method == MASKS:
        return context
    parent = cgroups.parent_for_jobs(method, controller, context.scope)
    if method == V2 and controller != DEVICES:
        cgroups.enable_for_children(parent, controller)
    # Controllers share one hierarchy in v2, and some may in v1.
    sharing = [name for each in context.hierarchies if each.directory == parent for name in each.controllers]
    others = [each for each in context.hierarchies if each.directory != parent]
    return replace(context, hierarchies=(*others, CgroupHierarchy(method, parent, (*sharing, controller))))


def _run_trial(context: NodeContext) -> None:
    trial = subprocess.run([sys.executable, "-P", "-m", __name__], input=encode(context), capture_output=True)
    StepConfinement(context, _TRIAL_STEP).remove()
    if trial.returncode:
        raise OSError(os.fsdecode(trial.stderr).strip() or f"its trial ended with status {trial.returncode}")


def _can_open(path: str) -> bool:
    try:
        with open(path):
            return True
    except PermissionError:
        return False


def main() -> None:
    """Confine this process by the NodeContext on its standard input, and exit with the reason if that fails."""
    context: NodeContext = decoder(NodeContext)(sys.stdin.buffer.read())
    confinement = StepConfinement(context, _TRIAL_STEP)
    try:
        confinement.create(Resources(), Resources(), denied_files=[_TRIAL_DEVICE])
        for cgroup in confinement.cgroups:
            cgroups.join(cgroup)
    except OSError as error:
        sys.exit(describe_error(error))
    if context.device_confinement and _can_open(_TRIAL_DEVICE):
        sys.exit("a denied device could still be opened")


if __name__ == "__main__":
    main()
