"""The system calls that Python's os module lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 4096, 16384, 1 << 19
_CAPABILITY_VERSION_3 = 0x20080522
_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def adopt_orphans() -> None:
    _checked(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def set_name(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def mount(source: str | None, target: str, flags: int) -> None:
    encoded = source and os.fsencode(source)
    _checked(_libc.mount(encoded, os.fsencode(target), None, ctypes.c_ulong(flags), None), f"mount {target}")


def unshare_mounts() -> None:
    """Later mounts of this process stay its own. An ordinary user also gets a user namespace, with the same ids."""
    uid, gid = os.getuid(), os.getgid()
    unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0))
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    mount(None, "/", _MS_REC | _MS_SLAVE)


def bind_mount(source: str, target: str) -> None:
    mount(source, target, _MS_BIND)


def setns(fd: int) -> None:
    _checked(_libc.setns(fd, 0), "setns")


def drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    empty_sets = (ctypes.c_uint32 * 6)()
    _checked(_libc.capset(header, empty_sets), "capset")


def bpf(command: int, attributes: bytes) -> int:
    buffer = ctypes.create_string_buffer(attributes, 128)
    return _checked(_libc.syscall(_BPF.get(os.uname().machine, -1), command, buffer, 128), "bpf")
