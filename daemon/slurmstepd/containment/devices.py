"""Denies devices to a cgroup: by a BPF filter in v2, and by the devices controller in v1."""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import cgroups

_PROG_LOAD, _PROG_ATTACH, _TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 5, 8, 15, 6, 2
_LOAD_WORD, _AND, _MOVE, _JUMP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95


def deny(version: str, folder: str, paths: Iterable[str]) -> None:
    devices = {(stat.S_ISBLK(s.st_mode), os.major(s.st_rdev), os.minor(s.st_rdev)) for s in map(os.stat, paths)}
    if version == cgroups.V2:
        _attach_filter(folder, devices)
        return
    for block, major, minor in devices:
        cgroups.write(folder, "devices.deny", f"{'b' if block else 'c'} {major}:{minor} rwm")


def _attach_filter(folder: str, devices: set[tuple[bool, int, int]]) -> None:
    def instruction(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
        return struct.pack("BBhi", code, source << 4 | target, offset, value)

    def verdict(allowed: int) -> list[bytes]:
        return [instruction(_MOVE, 0, value=allowed), instruction(_EXIT)]

    # Registers 2, 3 and 4 take the kind, major and minor of the device that is being opened.
    program = [instruction(_LOAD_WORD, 2 + word, 1, 4 * word) for word in range(3)] + [
        instruction(_AND, 2, value=0xFFFF)
    ]
    for block, major, minor in devices:
        for word, value in enumerate((1 if block else 2, major, minor)):
            program.append(instruction(_JUMP_UNLESS_EQUAL, 2 + word, offset=4 - word, value=value))
        program += verdict(0)
    program += verdict(1)
    code, licence = ctypes.create_string_buffer(b"".join(program)), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    with contextlib.ExitStack() as stack:
        stack.callback(
            os.close,
            loaded := linux.bpf(_PROG_LOAD, struct.pack("IIQQ", _TYPE_CGROUP_DEVICE, len(program), *addresses)),
        )
        stack.callback(os.close, cgroup := os.open(folder, os.O_RDONLY))
        linux.bpf(_PROG_ATTACH, struct.pack("IIII", cgroup, loaded, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
