"""ConstrainDevices: puts the devices that a step does not hold out of its reach."""

import contextlib
import os
import sys
import zlib

from batchyard.daemon.step import cgroups, masks
from batchyard.daemon.step.context import Context, entry_name
from batchyard.sched.model.step import StepKey

MASKS = "masks"


def _folder(method: str, spool: str, name: str) -> str:
    return os.path.join(cgroups.own_cgroup(method), f"batchyard-{zlib.crc32(os.fsencode(spool)):08x}-{name}")


def confine(context: Context, key: StepKey, held: set[str]) -> str | None:
    """Returns the cgroup that each task must join, if that is the method."""
    files = {path for device in context.devices for path in device.files} if context.confinement else set()
    if not (denied := sorted(filter(os.path.exists, files - held))):
        return None
    if context.confinement == MASKS:
        masks.mask(denied)
        return None
    folder = _folder(context.confinement, context.spool, entry_name(key))
    cgroups.create(context.confinement, folder, denied)
    return folder


def remove(context: Context, key: StepKey) -> None:
    if context.confinement not in ("", MASKS):
        cgroups.remove(_folder(context.confinement, context.spool, entry_name(key)))


def choose(files: list[str], plugin: str, spool: str) -> str:
    """The first method that is seen to work. Raises OSError with the reason of each if none does."""
    import subprocess

    present = list(filter(os.path.exists, files))
    versions = [version for version in (cgroups.V2, cgroups.V1) if plugin in (version, "autodetect")]
    by_cgroup = os.getuid() == 0 and all(map(masks.is_device, present))
    reasons = []
    for method in [*versions * by_cgroup, MASKS]:
        # In a process of its own, since neither a namespace nor a cgroup can be left again.
        trial = subprocess.run([sys.executable, "-P", "-m", __name__, method, spool], capture_output=True, text=True)
        with contextlib.suppress(OSError):
            if method != MASKS:
                cgroups.remove(_folder(method, spool, "trial"))
        if not trial.returncode:
            return method
        reasons.append(f"{method}: {trial.stderr.strip()}")
    raise OSError("; ".join(reasons))


def _try(method: str, spool: str, device: str = "/dev/zero") -> str | None:
    try:
        if method == MASKS:
            masks.mask([device])
        else:
            cgroups.create(method, folder := _folder(method, spool, "trial"), [device])
            cgroups.join(folder)
    except OSError as error:
        return error.strerror or str(error)
    with contextlib.suppress(PermissionError), open(device):
        return "a denied device could still be opened"
    return None


if __name__ == "__main__":
    sys.exit(_try(*sys.argv[1:]))
