"""Cgroups that deny devices, made only beneath the one that this process is in."""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable

from batchyard.daemon.step import linux

V1, V2 = "cgroup/v1", "cgroup/v2"
_PROG_LOAD, _PROG_ATTACH, _TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 5, 8, 15, 6, 2
_LOAD_WORD, _AND, _MOVE, _JUMP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95


def own_cgroup(version: str) -> str:
    with open("/proc/self/cgroup") as file:
        groups = [line.rstrip("\n").split(":", 2) for line in file]
    with open("/proc/self/mountinfo") as file:
        mounts = [line.split() for line in file]
    for _, controllers, path in groups:
        if "devices" in controllers.split(",") if version == V1 else not controllers:
            for mount in mounts:
                kind, options = mount[-3], mount[-1].split(",")
                right = kind == "cgroup" and "devices" in options if version == V1 else kind == "cgroup2"
                folder = os.path.join(mount[4], os.path.relpath(path, mount[3]))
                if right and os.path.exists(os.path.join(folder, "cgroup.procs")):
                    return os.path.normpath(folder)
    raise OSError("it is not mounted")


def create(version: str, folder: str, denied: Iterable[str]) -> None:
    devices = {(stat.S_ISBLK(s.st_mode), os.major(s.st_rdev), os.minor(s.st_rdev)) for s in map(os.stat, denied)}
    os.makedirs(folder, exist_ok=True)
    if version == V2:
        _attach_filter(folder, devices)
        return
    for block, major, minor in devices:
        with open(os.path.join(folder, "devices.deny"), "w") as file:
            file.write(f"{'b' if block else 'c'} {major}:{minor} rwm")


def join(folder: str) -> None:
    with open(os.path.join(folder, "cgroup.procs"), "w") as file:
        file.write("0")


def remove(folder: str) -> None:
    for path, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(path)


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
