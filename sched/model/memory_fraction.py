"""Keeps JAX and PyTorch within a share of a GPU, through the variables that cap their allocators.

The user may have set the same variables. A smaller cap of theirs stays, and so do their other allocator options. What
`apply` replaces is kept in the environment, so that `undo` can give a step or a nested job the user's own values.
"""

import re
from collections.abc import Mapping, Sequence

from batchyard.conf.records import Device

Variables = dict[str, str]

# JAX refuses to start if both are set. Every version reads the first, and most scripts set that one.
_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEWER = "XLA_CLIENT_MEM_FRACTION"
# Not PYTORCH_CUDA_ALLOC_CONF: PyTorch before 2.10 fails on this option there, and ignores it here.
_PYTORCH = "PYTORCH_ALLOC_CONF"
_PYTORCH_OPTION = re.compile(r"per_process_memory_fraction\s*:([^,]*)")

_APPLIED = "BATCHYARD_GPU_MEMORY_FRACTION"
_REPLACED = "BATCHYARD_REPLACED_"  # and the name of a variable: the user's value of it
_CONTEXT_MEMORY = 512  # MiB that a process holds on a GPU outside its allocator


def allocator_fraction(node: Sequence[Device], shares: Mapping[int, float]) -> float | None:
    """The cap for a process with these shares of GPUs, by position, or None if all are whole.

    One cap holds for all the GPUs of a process, so the smallest share decides.
    """
    caps = []
    for position, share in shares.items():
        if share < 1:
            memory = node[position].memory
            context = _CONTEXT_MEMORY / memory if memory else 0
            caps.append(max(share - context, share / 2))
    return min(caps, default=None)


def apply(environ: Variables, fraction: float | None) -> Variables:
    if fraction is None:
        return environ
    text = f"{fraction:.9f}".rstrip("0").rstrip(".")
    capped = _capped(environ, text)
    replaced = {_REPLACED + name: environ[name] for name in capped if name in environ}
    return environ | capped | replaced | {_APPLIED: text}


def undo(environ: Variables) -> Variables:
    """A variable that the job has set since `apply` is the user's, and stays."""
    if _APPLIED not in environ:
        return environ
    restored = dict(environ)
    fraction = restored.pop(_APPLIED)
    names = (_JAX, _JAX_NEWER, _PYTORCH)
    originals = {name: restored.pop(_REPLACED + name) for name in names if _REPLACED + name in restored}
    for name, value in _capped(originals, fraction).items():
        if restored.get(name) != value:
            continue
        if name in originals:
            restored[name] = originals[name]
        else:
            del restored[name]
    return restored


def _capped(environ: Variables, fraction: str) -> Variables:
    jax = _JAX_NEWER if environ.get(_JAX_NEWER) else _JAX
    options = environ.get(_PYTORCH, "")
    if _PYTORCH_OPTION.search(options):
        options = _PYTORCH_OPTION.sub(lambda own: f"per_process_memory_fraction:{_smaller(own[1], fraction)}", options)
    else:
        options = f"{options.rstrip(', ')},per_process_memory_fraction:{fraction}".lstrip(",")
    return {jax: _smaller(environ.get(jax, ""), fraction), _PYTORCH: options}


def _smaller(own: str, fraction: str) -> str:
    try:
        return own if float(own) <= float(fraction) else fraction
    except ValueError:
        return fraction
