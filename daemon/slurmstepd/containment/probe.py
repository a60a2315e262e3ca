"""Finds out which ways of confining a step work on this machine, by trying each as a step would."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.client.transport.codec import decoder, encode
from batchyard.daemon.slurmstepd.containment import cgroups, masks
from batchyard.daemon.slurmstepd.containment.cgroups import DEVICES, V2
from batchyard.daemon.slurmstepd.containment.confinement import MASKS, StepConfinement
from batchyard.daemon.slurmstepd.context import CgroupHierarchy, NodeContext
from batchyard.daemon.slurmstepd.run import describe
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import StepKey

_TRIAL = StepKey(0, 0, 0)  # no job has this id
_DEVICE = "/dev/zero"


def with_controller(context: NodeContext, controller: str, methods: Iterable[str]) -> tuple[str, NodeContext]:
    """The first method that is seen to work, and the context that uses it. Raises OSError with the reason of each."""
    reasons = []
    for method in methods:
        try:
            _run_trial(_using(replace(context, hierarchies=(), confinement=""), controller, method))
            return method, _using(context, controller, method)
        except OSError as error:
            reasons.append(f"{method}: {describe(error)}")
            if method == MASKS and (restriction := masks.user_namespace_restriction()):
                reasons.append(restriction)
    raise OSError("; ".join(reasons))


def _using(context: NodeContext, controller: str, method: str) -> NodeContext:
    if controller == DEVICES:
        context = replace(context, confinement=method)
    if method == MASKS:
        return context
    folder = cgroups.own_cgroup(method, controller, context.scope)
    if method == V2 and controller != DEVICES:
        cgroups.hand_down(folder, controller)
    shared = (name for each in context.hierarchies if each.folder == folder for name in each.controllers)
    others = (each for each in context.hierarchies if each.folder != folder)
    return replace(context, hierarchies=(*others, CgroupHierarchy(method, folder, (*shared, controller))))


def _run_trial(context: NodeContext) -> None:
    """In a process of its own, since neither a namespace nor a cgroup can be left again."""
    trial = subprocess.run([sys.executable, "-P", "-m", __name__], input=encode(context), capture_output=True)
    StepConfinement(context, _TRIAL).remove()
    if trial.returncode:
        raise OSError(os.fsdecode(trial.stderr).strip() or f"its trial ended with status {trial.returncode}")


def _try(context: NodeContext) -> str | None:
    confinement = StepConfinement(context, _TRIAL)
    try:
        confinement.make(Resources(), Resources(), [_DEVICE])
        for folder in confinement.folders:
            cgroups.join(folder)
    except OSError as error:
        return describe(error)
    with contextlib.suppress(PermissionError), open(_DEVICE):
        return "a denied device could still be opened" if context.confinement else None
    return None


if __name__ == "__main__":
    sys.exit(_try(decoder(NodeContext)(sys.stdin.buffer.read())))
