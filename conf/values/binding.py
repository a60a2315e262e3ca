"""The values of --cpu-bind, --gpu-bind and --tres-bind."""

import re

from batchyard.conf.records import Record
from batchyard.conf.values.gres import SHARED_GRES, is_gres_name

_CPU_KINDS = {
    "none": "none",
    "no": "none",
    "rank": "threads",
    "threads": "threads",
    "cores": "cores",
    "sockets": "sockets",
    "map_cpu": "map",
    "mask_cpu": "mask",
}
_DEVICE_KINDS = {
    "none": "none",
    "closest": "closest",
    "per_task": "per_task",
    "single": "single",
    "map": "map",
    "map_gpu": "map",
    "mask": "mask",
    "mask_gpu": "mask",
}
_SHARE_KINDS = {"none": "none", "per_task": "per_task"}
_WITH_VALUES = ("map", "mask", "per_task", "single")
_MOST_REPEATS = 4096


class Binding(Record, frozen=True):
    kind: str = ""  # empty leaves the default
    values: tuple[int, ...] = ()
    verbose: bool = False


def parse_cpu_binding(text: str) -> Binding:
    binding = _parse(text, _CPU_KINDS)
    if binding.kind in _WITH_VALUES and not binding.values:
        raise ValueError("the list is empty")
    return binding


def parse_tres_binding(text: str) -> dict[str, Binding]:
    """By the name of each resource, from such as `gres/gpu:verbose,map:0,1+gres/nic:closest`."""
    bindings = {}
    for item in filter(None, text.split("+")):
        tres, _, rest = item.partition(":")
        name = tres.removeprefix("gres/")
        if name == tres or not is_gres_name(name) or not rest:
            raise ValueError(f"'{item}' is not gres/NAME:TYPE")
        bindings[name] = _parse(rest, _SHARE_KINDS if name in SHARED_GRES else _DEVICE_KINDS)
    return bindings


def _parse(text: str, kinds: dict[str, str]) -> Binding:
    name, values, verbose = "", list[str](), False
    for word in filter(None, text.lower().split(",")):
        if word in ("v", "verbose", "q", "quiet"):
            verbose = word.startswith("v")
        elif values:
            values.append(word)
        else:
            name, *values = word.replace("=", ":").split(":", 1)
    kind = kinds.get(name) or kinds.get(f"{name}s", "")
    if name and not kind:
        raise ValueError(f"'{name}' is not one of {', '.join(kinds)}")
    if bool(values) != (kind in _WITH_VALUES):
        raise ValueError(f"{name} takes no list" if values else f"{name} needs a list, as in {name}:1")
    if kind in ("map", "mask") and values == [""]:  # Slurm takes this, and binds nothing
        return Binding(kind, (), verbose)
    # Only a CPU's number may be in hex.
    numbers = tuple(
        n for each in values for n in _numbers(each, kind == "mask" or (name, each[:2]) == ("map_cpu", "0x"))
    )
    if kind != "map" and 0 in numbers:
        raise ValueError(f"{name} cannot be 0")
    if kind in ("per_task", "single") and len(numbers) > 1:
        raise ValueError(f"{name} takes one number")
    if kind != "mask" and max(numbers, default=0) > 2**20:
        raise ValueError(f"{max(numbers)} is out of range")
    return Binding(kind, numbers, verbose)


def _numbers(value: str, in_hex: bool) -> list[int]:
    digits = "(?:0x)?[0-9a-f]{1,2048}" if in_hex else "[0-9]{1,18}"
    if not (match := re.fullmatch(rf"({digits})(?:\*([0-9]{{1,18}}))?", value)):
        raise ValueError(f"'{value}' is not a number")
    if not 0 < (times := int(match[2] or 1)) <= _MOST_REPEATS:
        raise ValueError(f"'{value}' is out of range")
    return [int(match[1], 16 if in_hex else 10)] * times
