"""The three ways to put a device out of a step's reach.

- In cgroup v1, the devices controller.
- In cgroup v2, a BPF filter on the cgroup.
- Masks, which cover the device's file in a mount namespace. They need neither root nor a cgroup. Without root they
  prevent accidents, but are no security boundary.
"""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import cgroups

MASKS = "masks"  # as a value of NodeContext.device_confinement, beside cgroups.V1 and cgroups.V2
_LOCKED_MOUNT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NOEXEC  # a user namespace may not clear these

# The constants of <linux/bpf.h>.
_BPF_PROG_LOAD = 5
_BPF_PROG_ATTACH = 8
_BPF_PROG_TYPE_CGROUP_DEVICE = 15
_BPF_CGROUP_DEVICE = 6
_BPF_F_ALLOW_MULTI = 2
_BPF_DEVCG_DEV_BLOCK = 1
_BPF_DEVCG_DEV_CHAR = 2

# Opcodes.
_LOAD_WORD = 0x61
_AND = 0x57
_MOVE = 0xB7
_JUMP_UNLESS_EQUAL = 0x55
_EXIT = 0x95

# Registers. The kernel passes the address of a bpf_cgroup_dev_ctx, which describes the device that is being opened.
_RESULT = 0
_ARGUMENT = 1
_TYPE = 2
_MAJOR = 3
_MINOR = 4


class _DeviceNumber(NamedTuple):
    is_block: bool
    major: int
    minor: int


def is_device_file(path: str) -> bool:
    """False for the plain file that stands in for a virtual node's GPU."""
    return os.stat(path).st_rdev != 0


def mask(paths: Iterable[str]) -> None:
    """Make these files impossible to open, for this process and all that it starts."""
    linux.unshare_mounts()
    for path in paths:
        # A device cannot be opened through a nodev mount, even by root. A stand-in file is made a device first.
        linux.bind_mount(path if is_device_file(path) else os.devnull, path)
        kept_flags = os.statvfs(path).f_flag & _LOCKED_MOUNT_FLAGS
        linux.mount(None, path, linux.MS_REMOUNT | linux.MS_BIND | linux.MS_NODEV | kept_flags)


def deny_to_cgroup(version: str, cgroup: str, paths: Iterable[str]) -> None:
    denied = {_device_number(path) for path in paths}
    if version == cgroups.V2:
        _attach_filter(cgroup, _filter_program(denied))
        return
    for device in denied:
        device_type = "b" if device.is_block else "c"
        cgroups.write(cgroup, "devices.deny", f"{device_type} {device.major}:{device.minor} rwm")


def _device_number(path: str) -> _DeviceNumber:
    status = os.stat(path)
    return _DeviceNumber(stat.S_ISBLK(status.st_mode), os.major(status.st_rdev), os.minor(status.st_rdev))


def _filter_program(denied: Iterable[_DeviceNumber]) -> list[bytes]:
    """The instructions of a BPF program that returns 0 for a denied device, and 1 for any other."""
    program = [
        _instruction(_LOAD_WORD, _TYPE, _ARGUMENT, offset=0),
        _instruction(_LOAD_WORD, _MAJOR, _ARGUMENT, offset=4),
        _instruction(_LOAD_WORD, _MINOR, _ARGUMENT, offset=8),
        _instruction(_AND, _TYPE, value=0xFFFF),  # the upper half is the kind of access
    ]
    for device in denied:
        device_type = _BPF_DEVCG_DEV_BLOCK if device.is_block else _BPF_DEVCG_DEV_CHAR
        program += [  # each jump leads past the end of these five
            _instruction(_JUMP_UNLESS_EQUAL, _TYPE, offset=4, value=device_type),
            _instruction(_JUMP_UNLESS_EQUAL, _MAJOR, offset=3, value=device.major),
            _instruction(_JUMP_UNLESS_EQUAL, _MINOR, offset=2, value=device.minor),
            _instruction(_MOVE, _RESULT, value=0),
            _instruction(_EXIT),
        ]
    program += [_instruction(_MOVE, _RESULT, value=1), _instruction(_EXIT)]
    return program


def _instruction(opcode: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("BBhi", opcode, source << 4 | target, offset, value)


def _attach_filter(cgroup: str, program: list[bytes]) -> None:
    code = ctypes.create_string_buffer(b"".join(program))
    no_license = ctypes.create_string_buffer(b"")
    load = struct.pack(
        "IIQQ", _BPF_PROG_TYPE_CGROUP_DEVICE, len(program), ctypes.addressof(code), ctypes.addressof(no_license)
    )
    with contextlib.ExitStack() as stack:
        program_fd = linux.bpf(_BPF_PROG_LOAD, load)
        stack.callback(os.close, program_fd)
        cgroup_fd = os.open(cgroup, os.O_RDONLY)
        stack.callback(os.close, cgroup_fd)
        linux.bpf(_BPF_PROG_ATTACH, struct.pack("IIII", cgroup_fd, program_fd, _BPF_CGROUP_DEVICE, _BPF_F_ALLOW_MULTI))
