"""The system calls that Python's os module lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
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


def bpf(command: int, attributes: bytes) -> int:
    buffer = ctypes.create_string_buffer(attributes, 128)
    return _checked(_libc.syscall(_BPF.get(os.uname().machine, -1), command, buffer, 128), "bpf")
