"""The accelerators whose kernel drivers say enough in /sys. One that has no device file here is not ours to use."""

from collections import Counter

from batchyard.conf.accelerators import AMD, INTEL, NEURON, TPU
from batchyard.daemon.node.detection import system
from batchyard.daemon.node.detection.card import Card, device, ecc_fault

_XGMI = "11"  # the type of a direct link between AMD's GPUs
_INTEL, _GOOGLE = "0x8086", "0x1ae0"
_INTEL_BUILT_IN = "0000:00:02.0"  # a processor's own graphics, which Level Zero counts last
_TPUS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}


def amd() -> list[Card]:
    """ROCm counts in the order of the kernel's topology, in which CPUs are nodes too."""
    folders = system.listing(system.path("/sys/class/kfd/kfd/topology/nodes"), "*")
    nodes = {folder.name: system.table(folder / "properties") for folder in folders}
    names = {node: f"renderD{facts.get('drm_render_minor')}" for node, facts in nodes.items()}
    cards: list[Card] = []
    for folder in folders:
        facts, name = nodes[folder.name], names[folder.name]
        pci, file = system.path(f"/sys/class/drm/{name}/device"), system.path(f"/dev/dri/{name}")
        if not system.number(facts.get("simd_count", "")) or not file.exists():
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
        cards.append(Card(gpu, name, system.near_cpus(pci), peers))
    return cards


def intel() -> list[Card]:
    cards: list[Card] = []
    for pci in sorted(system.path("/sys/bus/pci/devices").glob("*")):
        files = [system.path(f"/dev/dri/{each.name}") for each in pci.glob("drm/renderD*")]
        if system.text(pci / "vendor") == _INTEL and pci.name != _INTEL_BUILT_IN and files and files[0].exists():
            model = f"intel {system.text(pci / 'device').removeprefix('0x')}"
            cards.append(
                Card(device(INTEL, len(cards), model, files=(str(files[0]),)), pci.name, system.near_cpus(pci))
            )
    return cards


def neuron() -> list[Card]:
    """One for each core, since that is what the runtime hands out."""
    cards: list[Card] = []
    for folder in system.listing(system.path("/sys/devices/virtual/neuron_device"), "neuron*"):
        file, cores = system.path(f"/dev/{folder.name}"), system.number(system.text(folder / "core_count"))
        model = system.text(folder / "info/architecture/device_name")
        logical = cores // 2 if cores == 8 else cores  # from Trainium2 on, the runtime pairs them by default
        for core in range(logical if file.exists() else 0):
            cards.append(Card(device(NEURON, len(cards), model, files=(str(file),)), f"{folder.name}/{core}"))
    return cards


def tpu() -> list[Card]:
    """Up to v4 a chip has a driver of its own; later ones go through VFIO."""
    cards: list[Card] = []
    for pci in sorted(system.path("/sys/bus/pci/devices").glob("*")):
        if system.text(pci / "vendor") == _GOOGLE and (model := _TPUS.get(system.text(pci / "device"))):
            names = [each.name for each in pci.glob("accel/accel*")] or [f"vfio/{(pci / 'iommu_group').resolve().name}"]
            if (file := system.path(f"/dev/{names[0]}")).exists():
                cards.append(Card(device(TPU, len(cards), model, files=(str(file),)), pci.name, system.near_cpus(pci)))
    return cards
