"""RestrictedCoresPerGPU: the cores of a node that only a job with one of its GPUs may have."""

from batchyard.conf.records import Hardware
from batchyard.conf.values.gres import GPU


def restricted_cores(hardware: Hardware) -> dict[int, list[int]]:
    """By the position of each GPU: the first of the cores near it that no earlier GPU has.

    A GPU that names no cores is near them all.
    """
    if not hardware.restricted_cores_per_gpu:
        return {}
    left = list(range(hardware.sockets * hardware.cores_per_socket))
    cores_by_gpu = {}
    for position, device in enumerate(hardware.devices):
        if device.name == GPU:
            near = [core for core in left if core in device.cores or not device.cores]
            cores_by_gpu[position] = near[: hardware.restricted_cores_per_gpu]
            left = [core for core in left if core not in cores_by_gpu[position]]
    return cores_by_gpu
