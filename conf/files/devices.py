"""Generic resources: slurm.conf says how many a node has, and gres.conf says which they are."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.files.global_keys.setting_keys import gres_name
from batchyard.conf.files.keys import Key, Pair, Table, Values
from batchyard.conf.files.problems import Report, did_you_mean
from batchyard.conf.files.values import HOSTS, MAX_16, NAME, Kind, choice, choices, ids, integer, split
from batchyard.conf.records import Amount, Device, GresCounter, Record
from batchyard.conf.values import hostlist
from batchyard.conf.values.gres import parse_gres
from batchyard.conf.values.integers import check_range
from batchyard.conf.values.sizes import format_count, parse_count, parse_memory

MAX_DEVICES = 1024  # of one name on one node
_SHARES = {"shard": "shards", "mps": "mps"}  # the parts of a GPU, and the fields of Device that count them

_DESCRIBED = ("type", "cores", "links", "memory")
_EVERYWHERE = ("explicit", "one_sharing", "all_sharing")  # flags that one line sets for all nodes
_DETECTORS = choice("off", "full", "nrt", "nvidia", "nvml", "oneapi", "rsmi")
_LINKS = Kind(lambda text: tuple(-1 if item == "-1" else integer(item) for item in text.replace(" ", "").split(",")))
_FLAGS = choices(
    *("CountOnly", "env_uuid", "explicit", "one_sharing", "all_sharing"),
    *("nvidia_gpu_env", "amd_gpu_env", "intel_gpu_env", "opencl_env", "no_gpu_env"),
)

GRES = Table(
    "gres.conf",
    "",
    Key("AutoDetect", _DETECTORS, "off", "autodetect"),
    Key("Cores", ids(MAX_16), field="cores", aliases=("CPUs",)),
    Key("Count", Kind(parse_count), field="count"),
    Key("File", HOSTS, field="files"),
    Key("Flags", _FLAGS, field="flags"),
    Key("Links", _LINKS, field="links"),
    Key("Memory", Kind(parse_memory), field="memory", note="ours: a GPU's memory, for --gpu-mem without AutoDetect"),
    Key("MultipleFiles", HOSTS, field="files"),
    Key("Name", Kind(lambda text: gres_name(NAME.parse(text))), field="name"),
    Key("NodeName", HOSTS, field="nodes"),
    Key("Type", Kind(str.strip), field="type"),
)


class Entry(Record, frozen=True):
    """A line of gres.conf, without its nodes."""

    device: Device  # what its resources have in common
    files: tuple[tuple[str, ...], ...]  # of each device
    count: int


class GresConf:
    def __init__(self, lines: Iterable[list[Pair]], report: Report) -> None:
        self._report = report
        self._entries: defaultdict[str, list[Entry]] = defaultdict(list)  # by node; "" stands for all of them
        self._detectors: dict[str, str] = {}
        self._lines = [(line[0].place, GRES.read_line(line, report), line) for line in lines]
        for place, values, line in self._lines:
            if all(GRES[pair.key].name in values for pair in line if pair.key in GRES and pair.value):
                with report.catching(place):
                    self._add(values)

    def entries(self, node: str) -> tuple[Entry, ...]:
        return (*self._entries.get("", ()), *self._entries.get(node, ()))

    def detector(self, node: str) -> str:
        return self._detectors.get(node) or self._detectors.get("", "off")

    def leaves_gpus_open(self, node: str) -> bool:
        """It neither lists the node's GPUs, nor forbids detecting them."""
        stated = self._detectors.get(node) or self._detectors.get("")
        return stated != "off" and not any(entry.device.name == "gpu" for entry in self.entries(node))

    def warn_of_unused(self, nodes: Iterable[str], names: Iterable[str]) -> None:
        """Slurm skips lines for other nodes and resources in silence, which hides slips."""
        known_nodes, known_names = set(nodes), set(names)
        for place, values, _ in self._lines:
            if (name := values.value("Name")) and name not in known_names:
                self._report.warn(place, f"no node has {name} in its Gres{did_you_mean(name, known_names)}")
            if strangers := [node for node in values.value("NodeName", ()) if node not in known_nodes]:
                self._report.warn(place, f"slurm.conf has no node {hostlist.compress(strangers)}")

    def _add(self, values: Values) -> None:
        nodes = values.value("NodeName", [""])
        if detector := values.value("AutoDetect"):
            for node in nodes:
                if self._detectors.setdefault(node, detector) != detector:
                    raise ValueError(f"AutoDetect is already {self._detectors[node]} for {node or 'all nodes'}")
        if "Name" not in values:
            if values.keys() - {"NodeName", "AutoDetect"}:
                raise ValueError("the line needs a Name, such as Name=gpu")
            return
        entry = _entry(values)
        for node in nodes:
            self._entries[node].append(entry)
        if flags := tuple(flag for flag in entry.device.flags if flag in _EVERYWHERE):
            self._entries[""].append(Entry(Device(entry.device.name, flags=flags), (), 0))


def parse_offers(text: str) -> tuple[GresCounter, ...]:
    """A node's `Gres=name[:type][:no_consume]:count,...`."""
    counts: dict[tuple[str, str, bool], Amount] = {}
    for item in filter(str.strip, text.split(",")):
        words = item.strip().split(":")
        kept = [word for word in words if word.lower() != "no_consume"]
        for gres in parse_gres(":".join(kept)):
            identity = gres_name(gres.name), gres.type, kept != words
            counts[identity] = counts.get(identity, 0) + gres.count
            check_range(int(counts[identity]))
    return tuple(GresCounter(name, type, count, free) for (name, type, free), count in counts.items() if count)


def format_offers(offers: Iterable[GresCounter]) -> str:
    return ",".join(
        ":".join(filter(None, (offer.name, offer.type, "no_consume" * offer.no_consume, format_count(offer.count))))
        for offer in offers
    )


def equip(
    offers: Sequence[GresCounter], entries: Sequence[Entry], detected: bool
) -> tuple[tuple[Device, ...], tuple[GresCounter, ...]]:
    """A node's devices and counters. With `detected`, the node finds the GPUs that gres.conf leaves out."""
    devices: list[Device] = []
    counters: list[GresCounter] = []
    by_name: dict[str, tuple[list[GresCounter], list[Entry]]] = defaultdict(lambda: ([], []))
    for offer in offers:
        by_name[offer.name][0].append(offer)
    for entry in entries:
        by_name[entry.device.name][1].append(entry)
    for name, (wanted, described) in by_name.items():
        consumed = not any(offer.no_consume for offer in wanted)
        if name in DEVICE_NAMES and not consumed:
            raise ValueError(f"a {name} cannot be no_consume")
        indexed = name in DEVICE_NAMES or (consumed and any(entry.files for entry in described))
        if (indexed or name in _SHARES) and any(offer.count % 1 for offer in wanted):
            raise ValueError(f"a node has a whole number of {name}")
        if indexed and name not in _SHARES:
            devices += _choose(wanted, described, detected and name in DEVICE_NAMES)
        else:
            counters += [replace(offer, flags=_flags(described, offer.type)) for offer in wanted]
    for name in _SHARES:
        if total := sum(counter.count for counter in counters if counter.name == name):
            devices = _share_out(devices, name, int(total), entries)
    return tuple(devices), tuple(counters)


def _entry(values: Values) -> Entry:
    if "File" in values and "MultipleFiles" in values:
        raise ValueError("File and MultipleFiles exclude each other")
    files = [(file,) for file in values.value("File", ())]
    if values.value("MultipleFiles"):
        files = [values.value("MultipleFiles")]
    if len(files) > MAX_DEVICES:
        raise ValueError(f"a node has at most {MAX_DEVICES} devices of one name")
    name, count = values.value("Name"), values.value("Count", len(files) or 1)
    if files and name not in _SHARES and count != len(files):
        raise ValueError(f"Count is {count}, but the files make {len(files)} device(s)")
    common = {field: value for field, value in GRES.fields(values).items() if field in _DESCRIBED}
    return Entry(Device(name, flags=values.value("Flags", ()), **common), tuple(files), count)


def _flags(entries: Sequence[Entry], type: str) -> tuple[str, ...]:
    """Flags given on one line hold for all resources of that name and type."""
    alike = (entry.device for entry in entries if not type or entry.device.type.lower() in ("", type.lower()))
    return split(",".join(flag for device in alike for flag in device.flags))


def _described(entries: Sequence[Entry]) -> Iterator[Device]:
    seen: set[tuple[str, ...]] = set()
    for entry in entries:
        device = replace(entry.device, flags=_flags(entries, entry.device.type))
        for files in entry.files or [()] * min(entry.count, MAX_DEVICES):
            if files and files in seen:
                raise ValueError(f"gres.conf lists {','.join(files)} twice")
            seen.add(files)
            yield replace(device, files=files)


def _choose(wanted: Sequence[GresCounter], entries: Sequence[Entry], detected: bool) -> list[Device]:
    """The first devices of gres.conf that fit what the node offers, in the order of their files."""
    if sum(offer.count for offer in wanted) > MAX_DEVICES:
        raise ValueError(f"a node has at most {MAX_DEVICES} devices of one name")
    spare = list(_described(entries))
    must_be_described = not detected and any(device.files for device in spare)
    chosen: list[Device] = []
    for offer in sorted(wanted, key=lambda offer: not offer.type):  # an untyped offer takes what is left
        fitting = [device for device in spare if not offer.type or device.type.lower() == offer.type.lower()]
        fitting += [device for device in spare if offer.type and not device.type]
        if len(fitting) < offer.count and must_be_described:
            raise ValueError(f"Gres has {format_offers([offer])}, but gres.conf describes {len(fitting)} of them")
        for device in fitting[: int(offer.count)]:
            spare.remove(device)
            chosen.append(replace(device, type=offer.type or device.type))
        chosen += [Device(offer.name, offer.type, flags=_flags(entries, offer.type))] * (
            int(offer.count) - len(fitting)
        )
    chosen.sort(key=lambda device: (not device.files, [hostlist.sort_key(file) for file in device.files[:1]]))
    return [replace(device, index=index) for index, device in enumerate(chosen)]


def _share_out(devices: list[Device], name: str, total: int, entries: Sequence[Entry]) -> list[Device]:
    """Gives each GPU its shards or MPS shares: by file where gres.conf does so, and otherwise evenly."""
    gpus = sum(device.name == "gpu" for device in devices)
    if not gpus:
        raise ValueError(f"Gres has {name}, but no gpu to share")
    lines = [entry for entry in entries if entry.device.name == name]
    by_file = {files: entry.count // len(entry.files) for entry in lines for files in entry.files}

    def share(gpu: Device) -> int:
        return by_file.get(gpu.files, 0) if by_file else total // gpus + (gpu.index < total % gpus)

    return [replace(device, **{_SHARES[name]: share(device)}) if device.name == "gpu" else device for device in devices]
