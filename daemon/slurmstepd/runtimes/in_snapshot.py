"""Turns a container to the frozen copy of a job of `sbatch --snapshot`, so that no mount shows it the live code."""

import os

from msgspec.structs import replace

from batchyard.client.errors import Failure
from batchyard.client.snapshot import lifetime
from batchyard.client.snapshot.git import Git
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ShimRequest
from batchyard.sched.model import environment
from batchyard.sched.model.container import ContainerMount
from batchyard.sched.model.snapshot import Snapshot, is_within


def enter_snapshot(request: ShimRequest, snapshot: Snapshot) -> ShimRequest:
    """Make sure that the copy exists, and return the request with the copy's paths. Raises OSError."""
    work_dir = os.path.realpath(request.work_dir)
    manifest_fd = os.open(snapshot.manifest, os.O_RDWR)  # it stays open, since its lock keeps the copy
    try:
        lifetime.enter(snapshot, manifest_fd, work_dir, Git(environment.unpack(request.environment)))
    except Failure as failure:
        raise OSError(": ".join(failure.lines)) from None

    def in_copy(path: bytes) -> bytes:
        real_path = os.path.realpath(path)
        return snapshot.path_in_copy(real_path) if is_within(real_path, snapshot.work_tree) else path

    container = request.container
    mounts = [replace(mount, source=in_copy(mount.source)) for mount in container.mounts]
    mounts.append(ContainerMount(snapshot.work_tree, snapshot.work_tree))  # the copy is in it, and has links into it
    container = replace(container, mounts=tuple(mounts), work_dir=container.work_dir and in_copy(container.work_dir))
    return replace(request, container=container, work_dir=snapshot.path_in_copy(work_dir))
