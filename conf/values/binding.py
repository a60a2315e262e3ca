"""The values of --cpu-bind, --gpu-bind and --tres-bind.

A binding is `[verbose,]TYPE[:VALUE,...]`. A value may be repeated with `*COUNT`.
"""

import re

from batchyard.conf.records import Record
from batchyard.conf.values.gres import SHARED_GRES, is_gres_name

# For each resource: the names of the types that a user may write, and the kind of Binding that each means.
_CPU_BIND_TYPES = {
    "none": "none",
    "no": "none",
    "rank": "threads",
    "threads": "threads",
    "cores": "cores",
    "sockets": "sockets",
    "map_cpu": "map",
    "mask_cpu": "mask",
    "map_ldom": "map",
    "mask_ldom": "mask",
}
_DEVICE_BIND_TYPES = {
    "none": "none",
    "closest": "closest",
    "per_task": "per_task",
    "single": "single",
    "map": "map",
    "map_gpu": "map",
    "mask": "mask",
    "mask_gpu": "mask",
}
_SHARED_GRES_BIND_TYPES = {"none": "none", "per_task": "per_task"}

# The values of CpuBind in slurm.conf, and the kind that each means. Each socket counts as one NUMA domain.
CPU_BIND_DEFAULTS = {"none": "none", "socket": "sockets", "ldom": "sockets", "core": "cores", "thread": "threads"}

_KINDS_WITH_LIST = ("map", "mask")
_KINDS_WITH_COUNT = ("per_task", "single")
_VERBOSITY_WORDS = {"v": True, "verbose": True, "q": False, "quiet": False}
_MAX_REPEATS = 4096
_MAX_VALUE = 2**20  # but a mask may be larger


class Binding(Record, frozen=True):
    kind: str = ""  # empty leaves the default
    values: tuple[int, ...] = ()
    verbose: bool = False
    counts_sockets: bool = False  # the values of a map or mask are NUMA domains, and not CPUs


def parse_cpu_binding(text: str) -> Binding:
    binding = _parse_binding(text, _CPU_BIND_TYPES)
    if binding.kind in _KINDS_WITH_LIST and not binding.values:
        raise ValueError("the list is empty")
    return binding


def parse_cpu_bind_default(text: str) -> str:
    """CpuBind, as a kind of binding."""
    kind = CPU_BIND_DEFAULTS.get(text.lower().removesuffix("s"))
    if not kind:
        raise ValueError(f"'{text}' is not one of {', '.join(CPU_BIND_DEFAULTS)}")
    return kind


def parse_tres_binding(text: str) -> dict[str, Binding]:
    """By the name of each resource, from such as `gres/gpu:verbose,map:0,1+gres/nic:closest`."""
    bindings = {}
    for item in filter(None, text.split("+")):
        tres, _, binding = item.partition(":")
        name = tres.removeprefix("gres/")
        if not (tres.startswith("gres/") and is_gres_name(name) and binding):
            raise ValueError(f"'{item}' is not gres/NAME:TYPE")
        bindings[name] = _parse_binding(binding, _SHARED_GRES_BIND_TYPES if name in SHARED_GRES else _DEVICE_BIND_TYPES)
    return bindings


def _parse_binding(text: str, types: dict[str, str]) -> Binding:
    name = ""
    items: list[str] = []
    verbose = False
    for word in filter(None, text.split(",")):
        if word.lower() in _VERBOSITY_WORDS:
            verbose = _VERBOSITY_WORDS[word.lower()]
        elif items:  # the list has begun, and its commas separate values
            items.append(word)
        else:
            name, *items = word.replace("=", ":").split(":", 1)
            name = name.lower()

    kind = types.get(name) or types.get(f"{name}s", "")  # the singular is taken too, as in `core`
    if name and not kind:
        raise ValueError(f"'{name}' is not one of {', '.join(types)}")
    takes_values = kind in _KINDS_WITH_LIST or kind in _KINDS_WITH_COUNT
    if items and not takes_values:
        raise ValueError(f"{name} takes no list")
    if takes_values and not items:
        raise ValueError(f"{name} needs a list, as in {name}:1")
    if kind in _KINDS_WITH_LIST and items == [""]:  # Slurm takes this, and binds nothing
        return Binding(kind, (), verbose)

    values: list[int] = []
    for item in items:
        is_hex = kind == "mask" or (name in _CPU_BIND_TYPES and item.lower().startswith("0x"))  # not a GPU's number
        values += _parse_repeated_value(item, is_hex)
    if kind != "map" and 0 in values:
        raise ValueError(f"{name} cannot be 0")
    if kind in _KINDS_WITH_COUNT and len(values) > 1:
        raise ValueError(f"{name} takes one number")
    if kind != "mask" and max(values, default=0) > _MAX_VALUE:
        raise ValueError(f"{max(values)} is out of range")
    return Binding(kind, tuple(values), verbose, counts_sockets=name.endswith("_ldom"))


def _parse_repeated_value(item: str, is_hex: bool) -> list[int]:
    digits = "(?:0x)?[0-9a-f]{1,2048}" if is_hex else "[0-9]{1,18}"
    match = re.match(rf"(?P<value>{digits})(?:\*(?P<repeats>[0-9]{{1,18}}))?", item, re.IGNORECASE | re.ASCII)
    valid_length = match.end() if match else 0
    if not match or valid_length < len(item):
        raise ValueError(f"Failed to validate {item}, offending character is {item[valid_length : valid_length + 1]}")
    repeats = int(match["repeats"] or 1)
    if not 0 < repeats <= _MAX_REPEATS:
        raise ValueError(f"'{item}' is out of range")
    return [int(match["value"], 16 if is_hex else 10)] * repeats
