"""The value of --mem-bind: `[verbose,][prefer,]TYPE[:VALUE,...]`. A value may be repeated with `*COUNT`."""

import re

from batchyard.conf.records import Record

NONE = "none"
LOCAL = "local"
RANK = "rank"
MAP = "map_mem"
MASK = "mask_mem"
MAX_NUMA_NODES = 1024  # as in the kernel

_TYPES = {"no": NONE, NONE: NONE, LOCAL: LOCAL, RANK: RANK, MAP: MAP, MASK: MASK}
_VERBOSITY_WORDS = {"v": True, "verbose": True, "q": False, "quiet": False}
_PREFER_WORDS = ("p", "prefer")
_VALUE = re.compile(r"(?P<hex_prefix>0x)?(?P<digits>[0-9a-f]{1,256})(?:\*(?P<repeats>[0-9]{1,4}))?")
_MAX_VALUES = 4096


class MemoryBinding(Record, frozen=True):
    type: str = NONE
    values: tuple[int, ...] = ()  # for each task of a node in turn: a NUMA node under MAP, or a mask of them under MASK
    verbose: bool = False
    prefer: bool = False  # other NUMA nodes may be used too

    @property
    def verbosity(self) -> str:
        return "verbose" if self.verbose else "quiet"

    @property
    def type_text(self) -> str:
        return f"{self.type}:" if self.values else self.type

    @property
    def list_text(self) -> str:
        return ",".join(f"{value:x}" if self.type == MASK else str(value) for value in self.values)


def parse_memory_binding(text: str) -> MemoryBinding:
    binding_type = NONE
    items: list[str] = []
    verbose = False
    prefer = False
    for word in filter(None, text.lower().split(",")):
        name, *first_item = word.replace("=", ":").split(":", 1)
        if word in _VERBOSITY_WORDS:
            verbose = _VERBOSITY_WORDS[word]
        elif word in _PREFER_WORDS:
            prefer = True
        elif name in _TYPES:
            binding_type = _TYPES[name]
            items = first_item
        elif items:  # the list has begun, and its commas separate values
            items.append(word)
        else:
            raise ValueError(f"'{word}' is not one of none, local, rank, map_mem:LIST, mask_mem:LIST, prefer, verbose")
    if items and binding_type not in (MAP, MASK):
        raise ValueError(f"{binding_type} takes no list")
    if not items and binding_type in (MAP, MASK):
        raise ValueError(f"{binding_type} needs a list, as in {binding_type}:1")
    return MemoryBinding(binding_type, _parse_values(items, binding_type), verbose, prefer)


def _parse_values(items: list[str], binding_type: str) -> tuple[int, ...]:
    values: list[int] = []
    for item in items:
        match = _VALUE.fullmatch(item)
        is_hex = binding_type == MASK or item.startswith("0x")
        if not match or not (is_hex or match["digits"].isdecimal()):
            raise ValueError(f"'{item}' is not a number")
        value = int(match["digits"], 16 if is_hex else 10)
        repeats = int(match["repeats"] or 1)
        is_in_range = value > 0 if binding_type == MASK else value < MAX_NUMA_NODES
        if not is_in_range or not repeats:
            raise ValueError(f"'{item}' is out of range")
        values += [value] * repeats
        if len(values) > _MAX_VALUES:
            raise ValueError(f"the list has more than {_MAX_VALUES} values")
    return tuple(values)


def format_memory_binding(binding: MemoryBinding) -> str:
    """The text of SLURM_MEM_BIND, which reads back as the same binding."""
    prefer = "prefer," if binding.prefer else ""
    return f"{binding.verbosity},{prefer}{binding.type_text}{binding.list_text}"
