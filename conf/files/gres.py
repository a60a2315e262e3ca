"""A node's generic resources: its `Gres=` in slurm.conf says how many it has, and gres.conf says which they are.

Accelerators, and any other resource that has a File, become Devices, each with an index. The rest are only counted.
Shards and MPS shares are counted, and are also divided among the node's GPUs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.files.key_table import ConfLine, Key, KeyTable, ParsedValues
from batchyard.conf.files.problems import ConfReport, FilePosition, did_you_mean
from batchyard.conf.files.value_types import HOSTS, MAX_16, NAME, ValueType, choice, choice_list, id_list, parse_integer
from batchyard.conf.records import Amount, Device, GresCounter, Record
from batchyard.conf.values import hostlist
from batchyard.conf.values.gres import GPU, parse_gres
from batchyard.conf.values.integers import check_range
from batchyard.conf.values.sizes import format_count, parse_count, parse_memory

MAX_DEVICES = 1024  # of one name on one node

_ALL_NODES = ""  # in place of a node's name, for a line without NodeName
_SHARED_GRES_FIELDS = {"shard": "shards", "mps": "mps"}  # the field of Device that counts each
_DEVICE_FIELDS = ("type", "cores", "links", "memory")  # which a line gives to all its devices
_CLUSTER_WIDE_FLAGS = ("explicit", "one_sharing", "all_sharing")  # one line sets these for all nodes
_DETECTORS = choice("off", "full", "nrt", "nvidia", "nvml", "oneapi", "rsmi")
_FLAGS = choice_list(
    *("CountOnly", "env_uuid", "explicit", "one_sharing", "all_sharing"),
    *("nvidia_gpu_env", "amd_gpu_env", "intel_gpu_env", "opencl_env", "no_gpu_env"),
)


def normalize_gres_name(text: str) -> str:
    """The names with a meaning of their own ignore case."""
    return text.lower() if text.lower() in ("gpu", "mps", "nic", "shard") else text


def _parse_links(text: str) -> tuple[int, ...]:
    """The links to each device of the node; -1 marks the device itself."""
    return tuple(-1 if item == "-1" else parse_integer(item) for item in text.replace(" ", "").split(","))


GRES = KeyTable(
    "gres.conf",
    "",
    Key("AutoDetect", _DETECTORS, "off", "autodetect"),
    Key("Cores", id_list(MAX_16), field="cores", aliases=("CPUs",)),
    Key("Count", ValueType(parse_count), field="count"),
    Key("File", HOSTS, field="files"),
    Key("Flags", _FLAGS, field="flags"),
    Key("Links", ValueType(_parse_links), field="links"),
    Key(
        "Memory", ValueType(parse_memory), field="memory", note="ours: a GPU's memory, for --gpu-mem without AutoDetect"
    ),
    Key("MultipleFiles", HOSTS, field="files"),
    Key("Name", ValueType(lambda text: normalize_gres_name(NAME.parse(text))), field="name"),
    Key("NodeName", HOSTS, field="nodes"),
    Key("Type", ValueType(str.strip), field="type"),
)


class GresConfEntry(Record, frozen=True):
    """A line of gres.conf, without its nodes."""

    device: Device  # what its resources have in common
    files: tuple[tuple[str, ...], ...]  # of each device
    count: int


class GresConf:
    """The contents of gres.conf, by node."""

    def __init__(self, lines: Iterable[ConfLine], report: ConfReport) -> None:
        self._report = report
        self._entries: defaultdict[str, list[GresConfEntry]] = defaultdict(list)
        self._detectors: dict[str, str] = {}  # AutoDetect, where it is stated
        self._parsed_lines: list[tuple[FilePosition, ParsedValues]] = []
        for line in lines:
            position = line[0].position
            values = GRES.read_line(line, report)
            self._parsed_lines.append((position, values))
            if GRES.were_all_read(line, values):
                with report.catching(position):
                    self._add_line(values)

    def entries(self, node: str) -> tuple[GresConfEntry, ...]:
        return (*self._entries.get(_ALL_NODES, ()), *self._entries.get(node, ()))

    def detector(self, node: str) -> str:
        return self._stated_detector(node) or "off"

    def may_detect_gpus(self, node: str) -> bool:
        """Whether the file neither lists the node's GPUs, nor forbids detecting them."""
        lists_gpus = any(entry.device.name == GPU for entry in self.entries(node))
        return not lists_gpus and self._stated_detector(node) != "off"

    def warn_of_unused_lines(self, nodes: Iterable[str], gres_names: Iterable[str]) -> None:
        """Slurm skips the lines for other nodes and resources in silence, which hides slips."""
        known_nodes = set(nodes)
        known_names = set(gres_names)
        for position, values in self._parsed_lines:
            name = values.value("Name")
            if name and name not in known_names:
                self._report.warn(position, f"no node has {name} in its Gres{did_you_mean(name, known_names)}")
            if unknown_nodes := [node for node in values.value("NodeName", ()) if node not in known_nodes]:
                self._report.warn(position, f"slurm.conf has no node {hostlist.compress(unknown_nodes)}")

    def _stated_detector(self, node: str) -> str | None:
        return self._detectors.get(node) or self._detectors.get(_ALL_NODES)

    def _add_line(self, values: ParsedValues) -> None:
        nodes = values.value("NodeName", [_ALL_NODES])
        if detector := values.value("AutoDetect"):
            for node in nodes:
                if self._detectors.setdefault(node, detector) != detector:
                    raise ValueError(f"AutoDetect is already {self._detectors[node]} for {node or 'all nodes'}")
        if "Name" not in values:
            if values.keys() - {"NodeName", "AutoDetect"}:
                raise ValueError("the line needs a Name, such as Name=gpu")
            return
        entry = _build_entry(values)
        for node in nodes:
            self._entries[node].append(entry)
        if flags := tuple(flag for flag in entry.device.flags if flag in _CLUSTER_WIDE_FLAGS):
            self._entries[_ALL_NODES].append(GresConfEntry(Device(entry.device.name, flags=flags), files=(), count=0))


def _build_entry(values: ParsedValues) -> GresConfEntry:
    if "File" in values and "MultipleFiles" in values:
        raise ValueError("File and MultipleFiles exclude each other")
    files = [(file,) for file in values.value("File", ())]
    if values.value("MultipleFiles"):  # these are all of one device
        files = [values.value("MultipleFiles")]
    if len(files) > MAX_DEVICES:
        raise ValueError(f"a node has at most {MAX_DEVICES} devices of one name")
    name = values.value("Name")
    count = values.value("Count", len(files) or 1)
    if files and name not in _SHARED_GRES_FIELDS and count != len(files):
        raise ValueError(f"Count is {count}, but the files make {len(files)} device(s)")
    common = {field: value for field, value in GRES.record_fields(values).items() if field in _DEVICE_FIELDS}
    return GresConfEntry(Device(name, flags=values.value("Flags", ()), **common), tuple(files), count)


# The `Gres=` of a node's line


def parse_node_gres(text: str) -> tuple[GresCounter, ...]:
    """Read `name[:type][:no_consume]:count,...`. Repeats of one resource add up."""
    counts: dict[tuple[str, str, bool], Amount] = {}
    for item in text.split(","):
        words = item.strip().split(":")
        other_words = [word for word in words if word.lower() != "no_consume"]
        no_consume = other_words != words
        for gres in parse_gres(":".join(other_words)):
            key = normalize_gres_name(gres.name), gres.type, no_consume
            counts[key] = counts.get(key, 0) + gres.count
            check_range(int(counts[key]))
    return tuple(
        GresCounter(name, type, count, no_consume) for (name, type, no_consume), count in counts.items() if count
    )


def format_node_gres(declared: Iterable[GresCounter]) -> str:
    items = []
    for gres in declared:
        words = [gres.name, gres.type, "no_consume" if gres.no_consume else "", format_count(gres.count)]
        items.append(":".join(word for word in words if word))
    return ",".join(items)


# Matching the two


class NodeGres(NamedTuple):
    devices: tuple[Device, ...]
    counters: tuple[GresCounter, ...]


def build_node_gres(declared: Sequence[GresCounter], entries: Sequence[GresConfEntry], autodetect: bool) -> NodeGres:
    """Match a node's `Gres=` with its entries of gres.conf. With `autodetect`, the node finds what those leave out."""
    declared_by_name: defaultdict[str, list[GresCounter]] = defaultdict(list)
    for gres in declared:
        declared_by_name[gres.name].append(gres)
    entries_by_name: defaultdict[str, list[GresConfEntry]] = defaultdict(list)
    for entry in entries:
        entries_by_name[entry.device.name].append(entry)

    devices: list[Device] = []
    counters: list[GresCounter] = []
    for name in dict.fromkeys([*declared_by_name, *entries_by_name]):
        own_declared = declared_by_name[name]
        own_entries = entries_by_name[name]
        is_accelerator = name in DEVICE_NAMES
        is_shared = name in _SHARED_GRES_FIELDS
        is_consumed = not any(gres.no_consume for gres in own_declared)
        if is_accelerator and not is_consumed:
            raise ValueError(f"a {name} cannot be no_consume")
        has_indexes = is_accelerator or (is_consumed and any(entry.files for entry in own_entries))
        if (has_indexes or is_shared) and any(gres.count % 1 for gres in own_declared):
            raise ValueError(f"a node has a whole number of {name}")
        if has_indexes and not is_shared:
            devices += _choose_devices(own_declared, own_entries, autodetect and is_accelerator)
        else:
            counters += [replace(gres, flags=_flags_of_type(own_entries, gres.type)) for gres in own_declared]

    for name in _SHARED_GRES_FIELDS:
        if total := sum(counter.count for counter in counters if counter.name == name):
            devices = _divide_among_gpus(devices, name, int(total), entries_by_name[name])
    return NodeGres(tuple(devices), tuple(counters))


def _flags_of_type(entries: Sequence[GresConfEntry], type: str) -> tuple[str, ...]:
    """Flags that are given on one line hold for all resources of that name and type."""
    alike = [entry.device for entry in entries if not type or entry.device.type.lower() in ("", type.lower())]
    return tuple(dict.fromkeys(flag for device in alike for flag in device.flags))


def _listed_devices(entries: Sequence[GresConfEntry]) -> Iterator[Device]:
    seen_files: set[tuple[str, ...]] = set()
    for entry in entries:
        device = replace(entry.device, flags=_flags_of_type(entries, entry.device.type))
        if not entry.files:
            yield from [device] * min(entry.count, MAX_DEVICES)
        for files in entry.files:
            if files in seen_files:
                raise ValueError(f"gres.conf lists {','.join(files)} twice")
            seen_files.add(files)
            yield replace(device, files=files)


def _choose_devices(
    declared: Sequence[GresCounter], entries: Sequence[GresConfEntry], autodetect: bool
) -> list[Device]:
    """The first devices of gres.conf that fit what the node declares, indexed in the order of their files."""
    if sum(gres.count for gres in declared) > MAX_DEVICES:
        raise ValueError(f"a node has at most {MAX_DEVICES} devices of one name")
    unchosen = list(_listed_devices(entries))
    must_all_be_listed = not autodetect and any(device.files for device in unchosen)
    chosen: list[Device] = []
    for gres in sorted(declared, key=lambda gres: not gres.type):  # one without a type takes what is left
        count = int(gres.count)
        fitting = _devices_for_type(unchosen, gres.type)[:count]
        unlisted = count - len(fitting)
        if unlisted and must_all_be_listed:
            raise ValueError(f"Gres has {format_node_gres([gres])}, but gres.conf describes {len(fitting)} of them")
        for device in fitting:
            unchosen.remove(device)
            chosen.append(replace(device, type=gres.type or device.type))
        chosen += [Device(gres.name, gres.type, flags=_flags_of_type(entries, gres.type))] * unlisted
    with_files = [device for device in chosen if device.files]
    with_files.sort(key=lambda device: hostlist.sort_key(device.files[0]))
    without_files = [device for device in chosen if not device.files]
    return [replace(device, index=index) for index, device in enumerate(with_files + without_files)]


def _devices_for_type(devices: list[Device], type: str) -> list[Device]:
    """Those that can serve as this type: first those that have it, and then those that have none."""
    if not type:
        return list(devices)
    of_type = [device for device in devices if device.type.lower() == type.lower()]
    return of_type + [device for device in devices if not device.type]


def _divide_among_gpus(devices: list[Device], name: str, total: int, entries: Sequence[GresConfEntry]) -> list[Device]:
    """Give each GPU its shards or MPS shares: by file where gres.conf does so, and otherwise evenly."""
    gpu_count = len([device for device in devices if device.name == GPU])
    if not gpu_count:
        raise ValueError(f"Gres has {name}, but no gpu to share")
    by_files = {files: entry.count // len(entry.files) for entry in entries for files in entry.files}
    even_amount, remainder = divmod(total, gpu_count)

    def amount_for(gpu: Device) -> int:
        if by_files:
            return by_files.get(gpu.files, 0)
        return even_amount + 1 if gpu.index < remainder else even_amount

    field = _SHARED_GRES_FIELDS[name]
    return [replace(device, **{field: amount_for(device)}) if device.name == GPU else device for device in devices]


def add_detected_gres(stated: str, detected: str) -> str:
    """A dynamic node's Gres: what was stated, and the detected resources of other names. Empty stays empty."""
    stated_items = list(filter(None, stated.split(",")))
    stated_names = {item.partition(":")[0] for item in stated_items}
    added = [item for item in detected.split(",") if item and item.partition(":")[0] not in stated_names]
    return ",".join(added + stated_items) if stated_items else ""
