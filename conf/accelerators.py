"""The kinds of accelerator, and the variables by which each one's runtime learns what a task may use."""

from collections.abc import Sequence

from batchyard.conf.records import Device, Record


class AcceleratorKind(Record, frozen=True):
    name: str  # of the generic resource
    variable: str  # lists the devices that a process may use
    flag: str = ""  # of gres.conf; it tells the kinds of one name apart
    detectors: tuple[str, ...] = ()  # AutoDetect=full uses the first
    takes_uuids: bool = False
    numbering: tuple[tuple[str, str], ...] = ()  # variables that make the runtime count devices as we do
    none: str = ""  # the value of its variable that leaves a process no device


# Level Zero takes an empty list for all devices, and Neuron and TPU define no meaning for one.
_NO_SUCH_DEVICE = "9999"
_HIP = "HIP_VISIBLE_DEVICES"

NVIDIA = AcceleratorKind(
    "gpu", "CUDA_VISIBLE_DEVICES", "nvidia_gpu_env", ("nvml", "nvidia"), True, (("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),)
)
AMD = AcceleratorKind("gpu", "ROCR_VISIBLE_DEVICES", "amd_gpu_env", ("rsmi",), True)
INTEL = AcceleratorKind(
    *("gpu", "ZE_AFFINITY_MASK", "intel_gpu_env", ("oneapi",)),
    numbering=(("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1"), ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")),
    none=_NO_SUCH_DEVICE,
)
OPENCL = AcceleratorKind("gpu", "GPU_DEVICE_ORDINAL", "opencl_env", none="-1")
NEURON = AcceleratorKind("neuron", "NEURON_RT_VISIBLE_CORES", detectors=("nrt",), none=_NO_SUCH_DEVICE)
TPU = AcceleratorKind("tpu", "TPU_VISIBLE_CHIPS", detectors=("tpu",), none=_NO_SUCH_DEVICE)

KINDS = (NVIDIA, AMD, INTEL, OPENCL, NEURON, TPU)
DEVICE_NAMES = tuple(dict.fromkeys(kind.name for kind in KINDS))  # these have indexes even without a File
DETECTED = {detector: kind for kind in KINDS for detector in kind.detectors}
VARIABLES = (*(kind.variable for kind in KINDS), _HIP, "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # the only numbers of chips for one process


def kinds_of(device: Device) -> list[AcceleratorKind]:
    """Those that its flags name, or else all that it may be."""
    possible = [kind for kind in KINDS if kind.name == device.name]
    return [kind for kind in possible if kind.flag in device.flags] or possible


def visibility_variables(node: Sequence[Device], visible: Sequence[Device], denied: Sequence[Device]) -> dict[str, str]:
    """Names `visible` to their runtimes, which skip the `denied` when they count."""
    found: dict[str, str] = {}
    for kind in KINDS:
        if mine := _named_by(kind, visible):
            skipped = [device.index for device in denied if kind in kinds_of(device)]
            found |= _variables(kind, mine, _named_by(kind, node), skipped)
    if NVIDIA.variable in found:
        found |= _hip_variable(visible)
    if TPU.variable in found and (chips := _chips(visible)) in TPU_BOUNDS and chips < _chips(node):
        found |= {"TPU_CHIPS_PER_HOST_BOUNDS": TPU_BOUNDS[chips], "TPU_HOST_BOUNDS": "1,1,1"}
    return found


def hiding_variables(node: Sequence[Device], visible: Sequence[Device]) -> dict[str, str]:
    """For the node's runtimes that have nothing in `visible`. With its variable unset, a runtime uses every device."""
    in_use = {kind for device in visible for kind in kinds_of(device)}
    hidden = [kind for kind in KINDS if kind not in in_use and _named_by(kind, node)]
    found = {kind.variable: kind.none for kind in hidden}
    if AMD in hidden:
        found[_HIP] = ""  # PyTorch counts ROCR's empty list as one GPU, unless HIP has a list too
    elif NVIDIA in hidden:
        found |= _hip_variable(visible)
    return found


def _hip_variable(visible: Sequence[Device]) -> dict[str, str]:
    """HIP would take CUDA's variable for an index into what ROCR's leaves, unless it has one of its own."""
    count = sum(AMD.flag in device.flags for device in visible)
    return {_HIP: ",".join(map(str, range(count)))} if count else {}


def unusable_reason(node: Sequence[Device], visible: Sequence[Device]) -> str:
    """Why one process cannot use these together, if it cannot."""
    chips = _chips(visible)
    usable = not chips or chips in (*TPU_BOUNDS, _chips(node))
    return "" if usable else f"{chips} TPU chips, but one process can use only 1, 2, 4 or 8"


def _chips(devices: Sequence[Device]) -> int:
    return sum(device.name == TPU.name for device in devices)


def _named_by(kind: AcceleratorKind, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if kind in kinds_of(device) and "no_gpu_env" not in device.flags]


def _variables(
    kind: AcceleratorKind, devices: list[Device], present: list[Device], skipped: list[int]
) -> dict[str, str]:
    devices.sort(key=lambda device: device.index)
    # A gap in the indexes is a card that the conf does not name. Confinement does not deny it, so the renumbering
    # counts it, but a runtime counts it only if the user may open it.
    has_gaps = not {device.index for device in present}.issuperset(range(devices[-1].index))
    wants_uuids = (has_gaps and skipped) or all("env_uuid" in device.flags for device in devices)
    if kind.takes_uuids and wants_uuids and all(device.uuid for device in devices):
        names = [device.uuid for device in devices]
    else:
        names = [str(device.index - sum(index < device.index for index in skipped)) for device in devices]
    likely = kind is NVIDIA or kind.flag in devices[0].flags  # a GPU of no stated make is most often NVIDIA's
    return {kind.variable: ",".join(names), **dict(kind.numbering if likely else ())}
