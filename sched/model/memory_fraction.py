"""Keeps JAX and PyTorch within a fraction of a GPU, through the variables that cap their allocators.

The user may have set the same variables. A smaller cap of theirs stays, and so do their other allocator options. What
`apply` replaces is kept in the environment, so that `undo` can give a step or a nested job the user's own values.
"""

import re
from collections.abc import Mapping, Sequence

from batchyard.conf.records import Device

# JAX refuses to start if both are set. Every version reads the first, and most scripts set that one.
_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEWER = "XLA_CLIENT_MEM_FRACTION"
# Not PYTORCH_CUDA_ALLOC_CONF: PyTorch before 2.10 fails on this option there, and ignores it here.
_PYTORCH = "PYTORCH_ALLOC_CONF"
_PYTORCH_OPTION = re.compile(r"per_process_memory_fraction\s*:([^,]*)")

_APPLIED_CAP = "BATCHYARD_GPU_MEMORY_FRACTION"
_REPLACED_PREFIX = "BATCHYARD_REPLACED_"  # followed by a variable's name, it keeps the user's value of that variable
_CONTEXT_MEMORY = 512  # MiB that a process holds on a GPU outside its allocator


def format_fraction(fraction: float) -> str:
    return f"{fraction:.9f}".rstrip("0").rstrip(".")


def allocator_fraction(node_devices: Sequence[Device], fractions: Mapping[int, float]) -> float | None:
    """The cap for a process that has these fractions of GPUs, by position, or None if all its GPUs are whole.

    One cap holds for all the GPUs of a process, so the smallest fraction decides.
    """
    caps = []
    for position, fraction in fractions.items():
        if fraction < 1:
            memory = node_devices[position].memory
            overhead = _CONTEXT_MEMORY / memory if memory else 0
            caps.append(max(fraction - overhead, fraction / 2))
    return min(caps, default=None)


def apply(environ: dict[str, str], fraction: float | None) -> dict[str, str]:
    """The environment with the allocators capped at `fraction`. None leaves it as it is."""
    if fraction is None:
        return environ
    cap = format_fraction(fraction)
    capped = _capping_variables(environ, cap)
    replaced = {_REPLACED_PREFIX + name: environ[name] for name in capped if name in environ}
    return environ | capped | replaced | {_APPLIED_CAP: cap}


def undo(environ: dict[str, str]) -> dict[str, str]:
    """The environment as it was before `apply`. A variable that the job has set since is the user's, and stays."""
    if _APPLIED_CAP not in environ:
        return environ
    restored = dict(environ)
    cap = restored.pop(_APPLIED_CAP)
    originals = {}
    for name in (_JAX, _JAX_NEWER, _PYTORCH):
        if _REPLACED_PREFIX + name in restored:
            originals[name] = restored.pop(_REPLACED_PREFIX + name)
    for name, applied in _capping_variables(originals, cap).items():
        if restored.get(name) != applied:
            continue
        if name in originals:
            restored[name] = originals[name]
        else:
            del restored[name]
    return restored


def _capping_variables(environ: dict[str, str], cap: str) -> dict[str, str]:
    """The new values of JAX's variable and of PyTorch's."""
    jax = _JAX_NEWER if environ.get(_JAX_NEWER) else _JAX
    options = environ.get(_PYTORCH, "")
    if _PYTORCH_OPTION.search(options):
        options = _PYTORCH_OPTION.sub(lambda own: f"per_process_memory_fraction:{_smaller_cap(own[1], cap)}", options)
    else:
        options = f"{options.rstrip(', ')},per_process_memory_fraction:{cap}".lstrip(",")
    return {jax: _smaller_cap(environ.get(jax, ""), cap), _PYTORCH: options}


def _smaller_cap(users_cap: str, cap: str) -> str:
    try:
        return users_cap if float(users_cap) <= float(cap) else cap
    except ValueError:
        return cap
