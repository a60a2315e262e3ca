"""The accelerators whose kernel drivers say enough in /sys. One whose device file we cannot open is not ours."""

from collections import Counter
from pathlib import Path

from batchyard.conf.accelerators import AMD, INTEL, NEURON, TPU
from batchyard.daemon.slurmd.detection import system
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, device, ecc_fault, identity
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

_XGMI = "11"  # the type of a direct link between AMD's GPUs
_KFD = "/sys/class/kfd/kfd"
_AMD_BUILT_IN = {  # the graphics of Ryzen processors
    *("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}
_MOST_BUILT_IN_MEMORY = 2048  # MiB; a GPU of any other target that has no more is built in too
_INTEL, _GOOGLE = "0x8086", "0x1ae0"
_INTEL_BUILT_IN = "0000:00:02.0"  # a processor's own graphics, which Level Zero counts last
_TPUS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}


def amd() -> list[DetectedDevice]:
    return list(_amd_by_topology_node().values())


def amd_readings() -> dict[str, GpuReading]:
    """Only who computes on each card. The kernel lists no process here that merely draws."""
    found = {}
    for folder, card in _amd_by_topology_node().items():
        files = system.path(f"{_KFD}/proc").glob(f"*/vram_{system.number(system.text(folder / 'gpu_id'))}")
        sizes = {int(file.parent.name): system.number(system.text(file)) for file in files}
        compute: dict[int, int | None] = {pid: size for pid, size in sizes.items() if size}
        found[identity(card.device)] = GpuReading(GpuLoad(), compute=compute, same_pids=system.has_host_pids())
    return found


def _amd_by_topology_node() -> dict[Path, DetectedDevice]:
    """ROCm counts in the order of the kernel's topology, in which CPUs are nodes too."""
    folders = system.listing(system.path(f"{_KFD}/topology/nodes"), "*")
    nodes = {folder.name: system.table(folder / "properties") for folder in folders}
    names = {node: f"renderD{facts.get('drm_render_minor')}" for node, facts in nodes.items()}
    cards: dict[Path, DetectedDevice] = {}
    for folder in folders:
        facts, name = nodes[folder.name], names[folder.name]
        pci, file = system.path(f"/sys/class/drm/{name}/device"), system.path(f"/dev/dri/{name}")
        if not system.number(facts.get("simd_count", "")) or not system.can_open(file):
            continue
        version, unique = (system.number(facts.get(key, "")) for key in ("gfx_target_version", "unique_id"))
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        banks = (system.table(bank).get("size_in_bytes", "") for bank in folder.glob("mem_banks/*/properties"))
        errors = (system.table(count, ":").get("ue", "") for count in pci.glob("ras/*_err_count"))
        gpu = device(
            *(AMD, len(cards), f"{system.text(pci / 'product_name') or 'amd'} {target}"),
            files=(str(file),),
            uuid=f"GPU-{unique:016x}" if unique else "",
            memory=system.number(system.text(pci / "mem_info_vram_total") or next(banks, "")) >> 20,
            fault=ecc_fault(sum(map(system.number, errors))),
        )
        links = map(system.table, folder.glob("io_links/*/properties"))
        peers = Counter(names.get(link.get("node_to", ""), "") for link in links if link.get("type") == _XGMI)
        built_in = target in _AMD_BUILT_IN or 0 < gpu.memory <= _MOST_BUILT_IN_MEMORY
        cards[folder] = DetectedDevice(gpu, name, system.near_cpus(pci), peers, built_in=built_in)
    return cards


def intel() -> list[DetectedDevice]:
    cards: list[DetectedDevice] = []
    for pci in sorted(system.path("/sys/bus/pci/devices").glob("*")):
        files = [system.path(f"/dev/dri/{each.name}") for each in pci.glob("drm/renderD*")]
        is_card = system.text(pci / "vendor") == _INTEL and pci.name != _INTEL_BUILT_IN
        if is_card and files and system.can_open(files[0]):
            model = f"intel {system.text(pci / 'device').removeprefix('0x')}"
            cards.append(
                DetectedDevice(
                    device(INTEL, len(cards), model, files=(str(files[0]),)), pci.name, system.near_cpus(pci)
                )
            )
    return cards


def neuron() -> list[DetectedDevice]:
    """One for each core, since that is what the runtime hands out."""
    cards: list[DetectedDevice] = []
    for folder in system.listing(system.path("/sys/devices/virtual/neuron_device"), "neuron*"):
        file, cores = system.path(f"/dev/{folder.name}"), system.number(system.text(folder / "core_count"))
        model = system.text(folder / "info/architecture/device_name")
        logical = cores // 2 if cores == 8 else cores  # from Trainium2 on, the runtime pairs them by default
        for core in range(logical if file.exists() else 0):
            cards.append(DetectedDevice(device(NEURON, len(cards), model, files=(str(file),)), f"{folder.name}/{core}"))
    return cards


def tpu() -> list[DetectedDevice]:
    """Up to v4 a chip has a driver of its own; later ones go through VFIO. A TPU7x chip has two PCI functions."""
    chips: dict[str, DetectedDevice] = {}
    for pci in sorted(system.path("/sys/bus/pci/devices").glob("*")):
        model = _TPUS.get(system.text(pci / "device"))
        if system.text(pci / "vendor") != _GOOGLE or not model:
            continue
        names = [each.name for each in pci.glob("accel/accel*")] or [f"vfio/{(pci / 'iommu_group').resolve().name}"]
        file = system.path(f"/dev/{names[0]}")
        if not file.exists():
            continue
        slot = pci.name.partition(".")[0]
        chip = chips.get(slot) or DetectedDevice(device(TPU, len(chips), model), pci.name, system.near_cpus(pci))
        chips[slot] = chip.but(files=tuple(dict.fromkeys((*chip.device.files, str(file)))))
    return list(chips.values())
