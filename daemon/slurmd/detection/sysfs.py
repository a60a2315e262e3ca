"""The accelerators whose kernel drivers say enough in /sys. One whose device file cannot be opened is left out."""

from collections import Counter
from pathlib import Path

from batchyard.conf.accelerators import AMD, INTEL, NEURON, TPU
from batchyard.daemon.slurmd.detection import system
from batchyard.daemon.slurmd.detection.detected import DetectedDevice, make_device, memory_error_fault, reading_key
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

_KFD = "/sys/class/kfd/kfd"  # AMD's compute driver
_XGMI = "11"  # the type of a direct link between AMD's GPUs
_AMD_BUILT_IN_TARGETS = {  # the graphics of Ryzen processors
    *("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}
_MAX_BUILT_IN_MEMORY = 2048  # MiB; a GPU of any other target that has no more is built in too
_INTEL_VENDOR_ID = "0x8086"
_INTEL_BUILT_IN_ADDRESS = "0000:00:02.0"  # a processor's own graphics, which Level Zero counts last
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_MODELS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}


def detect_amd() -> list[DetectedDevice]:
    return list(_amd_gpus_by_topology_node().values())


def amd_readings() -> dict[str, GpuReading]:
    """These tell only who computes on each GPU. The kernel lists no process here that merely draws."""
    found = {}
    for node, gpu in _amd_gpus_by_topology_node().items():
        gpu_id = system.read_number(node / "gpu_id")
        memory_by_pid: dict[int, int | None] = {}
        for file in system.path(f"{_KFD}/proc").glob(f"*/vram_{gpu_id}"):
            if size := system.read_number(file):
                memory_by_pid[int(file.parent.name)] = size
        found[reading_key(gpu.device)] = GpuReading(GpuLoad(), compute=memory_by_pid, same_pids=system.has_host_pids())
    return found


def _amd_gpus_by_topology_node() -> dict[Path, DetectedDevice]:
    """ROCm counts in the order of the kernel's topology, in which CPUs are nodes too."""
    nodes = system.glob_in_order(system.path(f"{_KFD}/topology/nodes"), "*")
    properties = {node.name: system.read_table(node / "properties") for node in nodes}
    render_names = {name: f"renderD{table.get('drm_render_minor')}" for name, table in properties.items()}
    gpus: dict[Path, DetectedDevice] = {}
    for node in nodes:
        is_gpu = system.number_or_zero(properties[node.name].get("simd_count", "")) > 0
        if is_gpu and system.can_open(system.path(f"/dev/dri/{render_names[node.name]}")):
            gpus[node] = _describe_amd_gpu(node, len(gpus), properties[node.name], render_names)
    return gpus


def _describe_amd_gpu(
    node: Path, index: int, properties: dict[str, str], render_names: dict[str, str]
) -> DetectedDevice:
    """`render_names` has the name of each topology node's device file, which serves as its address."""
    render_name = render_names[node.name]
    pci = system.path(f"/sys/class/drm/{render_name}/device")
    version = system.number_or_zero(properties.get("gfx_target_version", ""))
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    unique_id = system.number_or_zero(properties.get("unique_id", ""))
    bank_sizes = (system.read_table(bank).get("size_in_bytes", "") for bank in node.glob("mem_banks/*/properties"))
    memory = system.read_text(pci / "mem_info_vram_total") or next(bank_sizes, "")
    error_counts = (system.read_table(file, ":").get("ue", "") for file in pci.glob("ras/*_err_count"))
    device = make_device(
        AMD,
        index,
        f"{system.read_text(pci / 'product_name') or 'amd'} {target}",
        files=(str(system.path(f"/dev/dri/{render_name}")),),
        uuid=f"GPU-{unique_id:016x}" if unique_id else "",
        memory=system.number_or_zero(memory) >> 20,
        fault=memory_error_fault(sum(map(system.number_or_zero, error_counts))),
    )
    links = map(system.read_table, node.glob("io_links/*/properties"))
    peers = Counter(render_names.get(link.get("node_to", ""), "") for link in links if link.get("type") == _XGMI)
    built_in = target in _AMD_BUILT_IN_TARGETS or 0 < device.memory <= _MAX_BUILT_IN_MEMORY
    return DetectedDevice(device, render_name, system.cpus_near(pci), peers, built_in=built_in)


def detect_intel() -> list[DetectedDevice]:
    gpus: list[DetectedDevice] = []
    for pci in _pci_devices_of(_INTEL_VENDOR_ID):
        files = [system.path(f"/dev/dri/{each.name}") for each in pci.glob("drm/renderD*")]
        if pci.name != _INTEL_BUILT_IN_ADDRESS and files and system.can_open(files[0]):
            model = f"intel {system.read_text(pci / 'device').removeprefix('0x')}"
            device = make_device(INTEL, len(gpus), model, files=(str(files[0]),))
            gpus.append(DetectedDevice(device, pci.name, system.cpus_near(pci)))
    return gpus


def detect_neuron() -> list[DetectedDevice]:
    """A device for each core, since that is what Neuron's runtime hands out."""
    found: list[DetectedDevice] = []
    for chip in system.glob_in_order(system.path("/sys/devices/virtual/neuron_device"), "neuron*"):
        file = system.path(f"/dev/{chip.name}")
        if not file.exists():
            continue
        model = system.read_text(chip / "info/architecture/device_name")
        cores = system.read_number(chip / "core_count")
        logical_cores = cores // 2 if cores == 8 else cores  # from Trainium2 on, they are paired by default
        for core in range(logical_cores):
            device = make_device(NEURON, len(found), model, files=(str(file),))
            found.append(DetectedDevice(device, f"{chip.name}/{core}"))
    return found


def detect_tpu() -> list[DetectedDevice]:
    """Up to v4 a chip has a driver of its own; later ones go through VFIO. A TPU7x chip has two PCI functions."""
    chips: dict[str, DetectedDevice] = {}  # by PCI slot
    for pci in _pci_devices_of(_GOOGLE_VENDOR_ID):
        model = _TPU_MODELS.get(system.read_text(pci / "device"))
        if not model:
            continue
        if own_driver := next(pci.glob("accel/accel*"), None):
            file = system.path(f"/dev/{own_driver.name}")
        else:
            file = system.path(f"/dev/vfio/{(pci / 'iommu_group').resolve().name}")
        if not file.exists():
            continue
        slot, _, _ = pci.name.partition(".")
        chip = chips.get(slot) or DetectedDevice(make_device(TPU, len(chips), model), pci.name, system.cpus_near(pci))
        files = dict.fromkeys((*chip.device.files, str(file)))
        chips[slot] = chip.with_device_fields(files=tuple(files))
    return list(chips.values())


def _pci_devices_of(vendor_id: str) -> list[Path]:
    """In the order of their addresses."""
    devices = sorted(system.path("/sys/bus/pci/devices").glob("*"))
    return [pci for pci in devices if system.read_text(pci / "vendor") == vendor_id]
