"""The values of --cpu-bind, --gpu-bind and --tres-bind."""

from batchyard.conf.records import Record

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
_GPU_KINDS = {
    "none": "none",
    "closest": "closest",
    "per_task": "per_task",
    "single": "single",
    "map": "map",
    "map_gpu": "map",
    "mask": "mask",
    "mask_gpu": "mask",
}
_WITH_VALUES = ("map", "mask", "per_task", "single")
_MOST_REPEATS = 4096


class Binding(Record, frozen=True):
    kind: str = ""  # empty leaves the default
    values: tuple[int, ...] = ()
    verbose: bool = False


def parse_cpu_binding(text: str) -> Binding:
    return _parse(text, _CPU_KINDS)


def parse_gpu_binding(tres_bind: str) -> Binding:
    """Reads the GPUs' part of a --tres-bind, such as `gres/gpu:verbose,map:0,1`."""
    binding = Binding()
    for item in filter(None, tres_bind.split("+")):
        name, _, text = item.partition(":")
        if name != "gres/gpu":
            raise ValueError(f"only gres/gpu can be bound, not '{name}'")
        binding = _parse(text, _GPU_KINDS)
    return binding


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
    numbers = tuple(number for value in values for number in _numbers(value, 16 if kind == "mask" else 10))
    if kind != "map" and 0 in numbers:
        raise ValueError(f"{name} cannot be 0")
    return Binding(kind, numbers, verbose)


def _numbers(value: str, base: int) -> list[int]:
    number, _, repeats = value.partition("*")
    try:
        parsed, times = int(number, 16 if number.startswith("0x") else base), int(repeats or 1)
    except ValueError:
        raise ValueError(f"'{value}' is not a number") from None
    if parsed < 0 or not 0 < times <= _MOST_REPEATS or (base == 10 and parsed > 2**20):
        raise ValueError(f"'{value}' is out of range")
    return [parsed] * times
